"""Keras losses for restoration and fusion, and their names in recipes.

Images are batches of shape (batch, height, width, channels), nominally in [0, 1]. Every loss
computes one value per image.
"""

from typing import Any, ClassVar, override

import keras
import numpy as np
from keras import ops

from keras_mmunfold.errors import InputError
from keras_mmunfold.layers.base import Tensor, register_serializable
from keras_mmunfold.metrics.fusion import (
    GRAY_WEIGHTS,
    compute_edge_preservation,
    compute_mef_ssim,
    compute_scd,
    compute_sobel,
    compute_vif,
)

__all__ = [
    "LOSSES",
    "MSE",
    "RMSE",
    "Exposure",
    "FusionLoss",
    "ImageLoss",
    "Infrared",
    "LogMSE",
    "Seamless",
    "Selection",
]


def compute_mean_square(images: Tensor) -> Tensor:
    """Compute the mean of the squared values of each image.

    Args:
        images: A batch of shape (batch, height, width, channels).

    Returns:
        A tensor of shape (batch,).
    """
    return ops.mean(ops.square(images), axis=(1, 2, 3))


def to_decibels(error: Tensor) -> Tensor:
    """Convert an error to a score for which higher is better.

    Args:
        error: Non-negative values. A mean squared error gives the PSNR for a peak of 1.

    Returns:
        `-10 * log10(error)`, in dB, at most 120.
    """
    return -10.0 * ops.log10(error + 1e-12)


class ImageLoss(keras.losses.Loss):
    """The base class of the losses.

    A `sample_weight` of shape (batch, height, width) is a valid mask: where it is 0, the prediction
    is replaced with the ground truth.

    Attributes:
        required_inputs: The model inputs that the loss reads. `label` appends them to `y_true`.
    """

    required_inputs: ClassVar[tuple[str, ...]] = ()

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        if sample_weight is not None and ops.ndim(sample_weight) == 3:
            y_pred, sample_weight = self.mask_prediction(y_true, y_pred, sample_weight), None
        return super().__call__(y_true, y_pred, sample_weight)

    def label(
        self, inputs: dict[str, Tensor], ground_truth: Tensor, *weights: Tensor
    ) -> tuple[Any, ...]:
        """Build the `y_true` that this loss takes. Pass this method to `tf.data.Dataset.map`.

        Args:
            inputs: The model's batched inputs, by name.
            ground_truth: The expected output.
            *weights: The batch's sample weights, if any.

        Returns:
            `(inputs, y_true, *weights)`, where `y_true` is `ground_truth` and the
            `required_inputs`, concatenated along the channel axis.
        """
        images = [ground_truth, *(inputs[name] for name in self.required_inputs)]
        return inputs, ops.concatenate(images, -1), *weights

    def mask_prediction(self, y_true: Tensor, y_pred: Tensor, valid_mask: Tensor = None) -> Tensor:
        """Replace the prediction with the ground truth at nodata pixels.

        Args:
            y_true: The labels from `label`.
            y_pred: The model's output.
            valid_mask: 1 at valid pixels and 0 elsewhere, of shape (batch, height, width). None
                means that all pixels are valid.

        Returns:
            A tensor of the shape of `y_pred`.
        """
        if valid_mask is None:
            return y_pred
        ground_truth = y_true[..., : y_pred.shape[-1]]
        return ground_truth + valid_mask[..., None] * (y_pred - ground_truth)

    def compute_score(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Compute the validation score, which is the PSNR by default.

        Args:
            y_true: The labels from `label`.
            y_pred: The model's output.

        Returns:
            Scores in dB, of shape (batch,). Higher is better.
        """
        return to_decibels(compute_mean_square(y_pred - y_true[..., : y_pred.shape[-1]]))


@register_serializable
class MSE(ImageLoss):
    """The mean squared error of each image."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return compute_mean_square(y_pred - y_true)


@register_serializable
class RMSE(ImageLoss):
    """The root-mean-square error of each image, times 30 to match the other losses' gradients."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return 30.0 * ops.sqrt(compute_mean_square(y_pred - y_true) + 1e-8)


@register_serializable
class LogMSE(ImageLoss):
    """The logarithm of each image's mean squared error, which maximizes the mean PSNR.

    Images have equal weight regardless of their error, up to a PSNR of about 47 dB.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return ops.log(compute_mean_square(y_pred - y_true) + 2e-5)


class FusionLoss(ImageLoss):
    """The base class of losses that also read the input frames.

    The validation score is the loss in dB. Calling the loss raises `InputError` if `y_true` was not
    built by `label`.
    """

    required_inputs = ("first", "second")

    def compute_loss(self, ground_truth: Tensor, prediction: Tensor, *frames: Tensor) -> Tensor:
        """Compute the loss from the unpacked labels.

        Args:
            ground_truth: The expected output, of shape (batch, height, width, 3).
            prediction: The model's output, of the same shape.
            *frames: The `required_inputs`, of the same shape.

        Returns:
            The loss of each image, of shape (batch,).
        """
        raise NotImplementedError

    def _check_labels(self, y_true: Tensor, y_pred: Tensor) -> None:
        if y_true.shape[-1] == y_pred.shape[-1]:
            raise InputError(
                f"{self.name} needs the input frames in y_true; fit on dataset.map(loss.label)"
            )

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        self._check_labels(y_true, y_pred)
        ground_truth, *frames = ops.split(y_true, 1 + len(self.required_inputs), -1)
        return self.compute_loss(ground_truth, y_pred, *frames)

    @override
    def compute_score(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return to_decibels(self.call(y_true, y_pred))


def _compute_differences(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vertical and horizontal forward differences."""
    return images[:, 1:] - images[:, :-1], images[:, :, 1:] - images[:, :, :-1]


@register_serializable
class Selection(FusionLoss):
    """The focus fusion loss: the squared error, divided by the difference between the frames.

    The division penalizes selecting the wrong frame even where the frames are similar.
    """

    @override
    def compute_loss(self, ground_truth: Tensor, prediction: Tensor, *frames: Tensor) -> Tensor:
        difference = ops.mean(ops.abs(frames[0] - frames[1]), axis=-1, keepdims=True)
        error = prediction - ground_truth
        selection_error = ops.mean(ops.square(error) / (difference + 0.008), axis=(1, 2, 3))
        # The second term is the loss in PSNR, which is concentrated at foreground edges.
        return 100.0 * selection_error + 0.08 * ops.log(1.0 + compute_mean_square(error) / 5e-6)


@register_serializable
class Seamless(Selection):
    """`Selection` plus a seam penalty.

    A seam is a gradient between 4x4 blocks that exceeds that of both frames, in a smooth region.
    """

    @override
    def compute_loss(self, ground_truth: Tensor, prediction: Tensor, *frames: Tensor) -> Tensor:
        gray_images = [ops.mean(image, -1, keepdims=True) for image in (prediction, *frames)]
        blocks = 255.0 * ops.average_pool(ops.concatenate(gray_images, -1), 4)
        seam_penalty = 0.0
        for gradients in _compute_differences(blocks):
            max_gradient = ops.max(ops.abs(gradients[..., 1:]), axis=-1)
            excess = ops.relu(ops.abs(gradients[..., 0]) - max_gradient)
            seam_penalty += ops.mean(excess / (1.0 + ops.square(0.5 * max_gradient)), axis=(1, 2))
        return super().compute_loss(ground_truth, prediction, *frames) + 0.5 * seam_penalty


def _to_centered_gray(images: Tensor) -> Tensor:
    """Convert RGB to zero-centered 8-bit gray levels, of shape (batch, height, width)."""
    return 255.0 * (ops.sum(images * GRAY_WEIGHTS.astype(np.float32), -1) - 0.5)


def _compute_local_mean(planes: Tensor, taps: np.ndarray) -> Tensor:
    """Filter a batch as `metrics.fidelity` does, with banded matrices, which are fastest here."""

    def build_banded_matrix(length: int) -> Tensor:
        offsets = ops.arange(length)[:, None] - ops.arange(length - len(taps) + 1)[None]
        padded_taps = ops.convert_to_tensor(np.pad(taps, 1).astype(np.float32))
        return ops.take(padded_taps, ops.clip(offsets + 1, 0, len(taps) + 1))

    _, height, width = ops.shape(planes)
    y_matrix, x_matrix = build_banded_matrix(height), build_banded_matrix(width)
    return ops.matmul(ops.transpose(y_matrix), ops.matmul(planes, x_matrix))


def _downsample_by_two(planes: Tensor) -> Tensor:
    return ops.average_pool(planes[..., None], 2, padding="same")[..., 0]


def _compute_halo_penalty(frames: list[Tensor], fused: Tensor) -> Tensor:
    """Penalize low-frequency gradients, in gray levels, that are steeper than in both frames."""
    blocks = ops.average_pool(ops.stack([fused, *frames], axis=-1), 8)
    penalty = 0.0
    for gradients in _compute_differences(blocks):
        max_gradient = ops.maximum(ops.maximum(gradients[..., 1], gradients[..., 2]), 0.0)
        min_gradient = ops.minimum(ops.minimum(gradients[..., 1], gradients[..., 2]), 0.0)
        clipped = ops.clip(gradients[..., 0], 1.3 * min_gradient, 1.3 * max_gradient)
        masking = 1.0 + 0.25 * (max_gradient - min_gradient)  # Halos are less visible in texture.
        penalty += ops.mean(ops.abs(gradients[..., 0] - clipped) / masking, axis=(1, 2))
    return penalty


@register_serializable
class Exposure(FusionLoss):
    """The exposure fusion loss: 1 - MEF-SSIM, plus penalties for what MEF-SSIM does not measure.

    These are brightness and color errors, values outside [0, 1], and halos.
    """

    @override
    def compute_loss(self, ground_truth: Tensor, prediction: Tensor, *frames: Tensor) -> Tensor:
        clipped = ops.clip(prediction, 0.0, 1.0)
        *gray_frames, fused = (_to_centered_gray(image) for image in (*frames, clipped))
        mef_ssim = compute_mef_ssim(
            gray_frames, fused, ops, _compute_local_mean, _downsample_by_two, floor=1.0
        )
        clipping_error = ops.mean(ops.abs(prediction - clipped), axis=(1, 2, 3))
        color_error = compute_mean_square(clipped - ground_truth)
        halo_penalty = _compute_halo_penalty(gray_frames, fused)
        return 20.0 * (1.0 - mef_ssim + 0.4 * color_error + clipping_error + 0.015 * halo_penalty)


def _compute_smooth_qabf(frames: list[Tensor], fused: Tensor) -> Tensor:
    """Compute Qabf with an orientation difference that is continuous at vertical gradients."""
    fused_x, fused_y = compute_sobel(fused, ops)
    fused_magnitude = ops.sqrt(fused_x * fused_x + fused_y * fused_y + 1.0)
    weighted_sum, weight_sum = 0.0, 0.0
    for frame in frames:
        frame_x, frame_y = compute_sobel(frame, ops)
        magnitude = ops.sqrt(frame_x * frame_x + frame_y * frame_y + 1.0)
        ratio = ops.minimum(magnitude, fused_magnitude) / ops.maximum(magnitude, fused_magnitude)
        cross_product = fused_x * frame_y - fused_y * frame_x
        dot_product = fused_x * frame_x + fused_y * frame_y
        angle = ops.arctan(ops.abs(cross_product) / (ops.abs(dot_product) + 1.0))
        # Exclude the border, where padding creates false edges.
        preservation = compute_edge_preservation(ratio, angle, ops)[:, 1:-1, 1:-1]
        weight = magnitude[:, 1:-1, 1:-1]
        weighted_sum += ops.sum(weight * preservation, (1, 2))
        weight_sum += ops.sum(weight, (1, 2))
    return weighted_sum / weight_sum


@register_serializable
class Infrared(FusionLoss):
    """The infrared-visible fusion loss.

    It is the deficit of a weighted sum of Qabf, VIF and SCD, plus the low-frequency error relative
    to the target tones in `y_true`, plus a penalty for values outside [0, 1].
    """

    required_inputs = ("infrared", "visible")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        self._check_labels(y_true, y_pred)
        target_tones, infrared, visible = ops.split(y_true, [3, 4], -1)
        clipped = ops.clip(y_pred, 0.0, 1.0)
        frames = [255.0 * (infrared[..., 0] - 0.5), _to_centered_gray(visible)]
        fused = _to_centered_gray(clipped)
        score = _compute_smooth_qabf(frames, fused)
        score += 0.4 * compute_vif(frames, fused, ops, _compute_local_mean)
        score += 0.2 * compute_scd(frames, fused, ops)
        tone_error = compute_mean_square(ops.average_pool(y_pred - target_tones, 4))
        clipping_error = ops.mean(ops.abs(y_pred - clipped), axis=(1, 2, 3))
        return 2.2 - score + 30.0 * tone_error + 2.0 * clipping_error


LOSSES: dict[str, type[ImageLoss]] = {
    "mse": MSE,
    "rmse": RMSE,
    "psnr": LogMSE,
    "selection": Selection,
    "seamless": Seamless,
    "exposure": Exposure,
    "infrared": Infrared,
}
