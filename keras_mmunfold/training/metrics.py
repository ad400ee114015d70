"""Keras metrics that match `metrics.fidelity`, for images in [0, 1]."""

from typing import Any

import keras
import tensorflow as tf

from keras_mmunfold.layers.base import Tensor, register_serializable
from keras_mmunfold.training.losses import compute_mean_square, to_decibels


class _MeanScore(keras.metrics.Mean):
    """The mean over images of a subclass's `_compute_scores`."""

    def __init__(self, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name or type(self).__name__.lower(), **kwargs)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        # `ImageLoss.label` may have appended input frames to the ground truth.
        ground_truth = tf.cast(y_true[..., : y_pred.shape[-1]], self.dtype)
        scores = self._compute_scores(ground_truth, tf.cast(y_pred, self.dtype))
        super().update_state(scores, sample_weight)


@register_serializable
class PSNR(_MeanScore):
    """The mean peak signal-to-noise ratio over images, in dB, for a peak of 1."""

    def _compute_scores(self, ground_truth: Tensor, prediction: Tensor) -> Tensor:
        return to_decibels(compute_mean_square(prediction - ground_truth))


@register_serializable
class SSIM(_MeanScore):
    """The mean structural similarity over images, for a dynamic range of 1."""

    def _compute_scores(self, ground_truth: Tensor, prediction: Tensor) -> Tensor:
        return tf.image.ssim(ground_truth, prediction, 1.0)
