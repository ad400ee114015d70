"""The architectures for multi-focus, multi-exposure and infrared-visible fusion."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_mmunfold import tasks
from keras_mmunfold.constants import (
    BLOCK_SIZE,
    GAIN_LEVELS,
    MAX_INVERSE_TEMPERATURE,
    MIN_EXPOSURE_STEP,
    PYRAMID_LEVELS,
)
from keras_mmunfold.errors import check_range
from keras_mmunfold.layers.base import (
    PixelLayer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.filters import (
    BINOMIAL,
    BLOCK_AREA,
    average_blocks,
    concat_channels,
    depth_to_space,
    filter_to_blocks,
    split_channels,
)
from keras_mmunfold.layers.fusion import FusionPrior, PyramidBlend, SharpestDetail, SharpestPixel
from keras_mmunfold.layers.resampling import Luminance, Resampler, ToWorkingSize, crop_like
from keras_mmunfold.layers.upscaling import GainDecoder
from keras_mmunfold.legacy.channel_blend import ChannelBlend
from keras_mmunfold.legacy.migration import stored_class_name
from keras_mmunfold.models.config import MultigridConfig


@register_serializable
@stored_class_name("_Context")
class _MeanLuminance(ToWorkingSize):
    """The mean of two luminance images, or the optional `context` at the working resolution."""

    def call(self, luminances: list[Tensor], context: Tensor = None) -> Tensor:
        return 0.5 * (luminances[0] + luminances[1]) if context is None else super().call(context)

    def compute_output_shape(self, luminances_shape: Any) -> Shape:
        return luminances_shape[0]


@dataclass(frozen=True)
class FrameScorer(MultigridConfig):
    """Scores each of two aligned frames against the mean of all frames, and blends by the scores.

    If the two belong to a longer stack, the optional `context` input is its mean luminance.

    Attributes:
        difference: Add each pixel's difference from that mean to the features.
    """

    difference: bool = False

    optional_inputs = {"context": (None, None, 1)}

    @abstractmethod
    def build_score_head(self) -> keras.Layer:
        """Create the decoder.

        Returns:
            A layer from `[codes, statistics, frame]` to scores.
        """

    @abstractmethod
    def build_blend_layer(self) -> keras.Layer:
        """Create the output layer.

        Returns:
            A layer from both frames, their downsampled copies and their scores to the fused image.
        """

    def clip_frames(self, frames: Tensor) -> Tensor:
        """Limit frames to the range that the blend layer takes.

        Args:
            frames: (N, H, W, 3).

        Returns:
            By default, `frames`.
        """
        return frames

    def compute_frame_weights(self, means: Tensor) -> Tensor:
        """Weight the frames of a stack.

        Args:
            means: Each frame's mean luminance, in increasing order.

        Returns:
            Weights that sum to 1. By default, they are equal.
        """
        return ops.softmax(0.0 * means)

    def adjust_scores(self, scores: Tensor, weight: Tensor, frame_count: Tensor) -> Tensor:
        """Adapt a frame's scores to a stack of any length.

        Args:
            scores: The scorer's output.
            weight: The frame's entry of `compute_frame_weights`.
            frame_count: The length of the stack, as a float.

        Returns:
            The scores to blend with. By default, they are unchanged.
        """
        return scores

    def merge_scores(self, first: Tensor, second: Tensor) -> Tensor:
        """Compute the scores with which the blend of two images enters the next blend.

        Args:
            first: The scores of one image.
            second: The scores of the other.

        Returns:
            By default, their maximum.
        """
        return ops.maximum(first, second)

    def build_scorer(self) -> keras.Model:
        """Create the submodel that both frames share.

        Returns:
            A model from the one-channel inputs "frame" and "context" to scores.
        """
        inputs = {name: keras.Input((None, None, 1), name=name) for name in ("frame", "context")}
        padded = [self.pad_input(name, image) for name, image in inputs.items()]
        initial = FusionPrior(self.difference, name="prior")(padded)
        codes = self.encode(initial["target"], initial["guide"])["target_codes"]
        scores = self.build_score_head()([codes, initial["statistics"], inputs["frame"]])
        return keras.Model(inputs, scores, name="scorer")

    @override
    def wire(self, first: Tensor, second: Tensor, context: Tensor) -> Tensor:
        task: Any = tasks.find(self.task)
        limit_resolution, scorer = (
            ToWorkingSize(task.max_inference_pixels, name="reduce"),
            self.build_scorer(),
        )
        downsampled = [limit_resolution(first), limit_resolution(second)]
        luminances = [
            Luminance(name=f"grey_{index}")(frame) for index, frame in enumerate(downsampled)
        ]
        context = _MeanLuminance(task.max_inference_pixels, name="mean")(
            luminances, context=context
        )
        scores = [scorer({"frame": luminance, "context": context}) for luminance in luminances]
        return self.build_blend_layer()([first, second, *downsampled, *scores])

    @override
    def get_runtime_submodels(self, model: keras.Model) -> list[keras.Model]:
        """Select the scorer, which lets `fuse` take any number of frames."""
        return [model.get_layer("scorer")]


_TRAINING_SMOOTHING_WEIGHT = 2.0


@keras.saving.register_keras_serializable("keras_mmunfold", "FocusScores")
@stored_class_name("_Scores")
class FocusScoreHead(PixelLayer):
    """Maps `[codes, statistics, frame]` to a focus score for each pixel of the frame.

    Args:
        vote: The weight of the smoothed score that is added to it, outside training.
    """

    def __init__(self, vote: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vote = vote

    def build(self, input_shape: list[Shape]) -> None:
        features = 2 * input_shape[0][-1] + input_shape[1][-1]
        # The selection depends only on differences between frames, so a bias would cancel.
        options = {"use_bias": False, "kernel_initializer": make_kernel_initializer(0.01)}
        self.decode = self.make_convolution("decode", 1, features, BLOCK_AREA, **options)

    def call(self, inputs: list[Tensor], training: bool = False) -> Tensor:
        codes, statistics, frame = inputs
        scores = self.decode(concat_channels(codes, ops.abs(codes), statistics))
        # The smoothed score decides in flat regions, which have no local focus information.
        means, vote = average_blocks(scores), _TRAINING_SMOOTHING_WEIGHT if training else self.vote
        scores = scores + vote * Resampler(means, BLOCK_SIZE).blur(means, 6.0)
        return crop_like(depth_to_space(scores, BLOCK_SIZE), frame)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (input_shape[0][0], None, None, 1)


@dataclass(frozen=True)
class FocusFuser(FrameScorer):
    """Multi-focus fusion that selects the frame with the highest score at each pixel.

    Attributes:
        vote: The weight of the smoothed score in the selection, after training.
    """

    vote: float = _TRAINING_SMOOTHING_WEIGHT

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("vote", self.vote, 0)

    @override
    def build_score_head(self) -> keras.Layer:
        return FocusScoreHead(self.vote, name="scores")

    @override
    def build_blend_layer(self) -> keras.Layer:
        return SharpestPixel(name="fused")


@dataclass(frozen=True)
class SeamlessFuser(FocusFuser):
    """Multi-focus fusion: the sharpest frame's high-pass over a soft blend of the low-passes."""

    @override
    def build_blend_layer(self) -> keras.Layer:
        return SharpestDetail(name="fused")


_MAX_GAIN_CHANGE = 0.6  # The fraction by which a pyramid level's contrast can change.


@keras.saving.register_keras_serializable("keras_mmunfold", "ExposureScores")
@stored_class_name("_Scores")
class ExposureScoreHead(PixelLayer):
    """Maps `[codes, statistics, frame]` to a score per pyramid level, and gains for the finest."""

    def build(self, input_shape: list[Shape]) -> None:
        features = 2 * input_shape[0][-1] + input_shape[1][-1]
        self.decode = self.make_convolution(
            "decode",
            1,
            features,
            PYRAMID_LEVELS + GAIN_LEVELS,
            kernel_initializer=make_kernel_initializer(0.01),
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        codes, statistics, frame = inputs
        scores = self.decode(concat_channels(codes, ops.abs(codes), statistics))
        scores = crop_like(scores, frame, BLOCK_SIZE)
        return concat_channels(
            scores[..., :PYRAMID_LEVELS],
            1.0 + _MAX_GAIN_CHANGE * ops.tanh(scores[..., PYRAMID_LEVELS:]),
        )

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (input_shape[0][0], None, None, PYRAMID_LEVELS + GAIN_LEVELS)


@dataclass(frozen=True)
class ExposureFuser(FrameScorer):
    """Multi-exposure fusion in a Laplacian pyramid.

    Attributes:
        tones: Blend as `fuse` does, through a tone curve, instead of channel by channel.
    """

    tones: bool = False

    @override
    def build_score_head(self) -> keras.Layer:
        return ExposureScoreHead(name="scores")

    @override
    def build_blend_layer(self) -> keras.Layer:
        if self.tones:
            return PyramidBlend(use_log_ratios=False, name="fused")
        return ChannelBlend(name="fused")

    @override
    def compute_frame_weights(self, means: Tensor) -> Tensor:
        """Return each frame's fraction of the exposure range, as `fuse` does."""
        steps = ops.diff(means)
        steps = ops.concatenate([steps[:1], steps, steps[-1:]])
        steps = 0.5 * (steps[1:] + steps[:-1]) + MIN_EXPOSURE_STEP
        return steps / ops.sum(steps)

    @override
    def adjust_scores(self, scores: Tensor, weight: Tensor, frame_count: Tensor) -> Tensor:
        """Sharpen the softmax of the finest levels and add the log weight, as `fuse` does."""
        inverse_temperature = ops.minimum(ops.log2(frame_count), MAX_INVERSE_TEMPERATURE)
        logits = concat_channels(
            inverse_temperature * scores[..., :GAIN_LEVELS], scores[..., GAIN_LEVELS:PYRAMID_LEVELS]
        )
        return concat_channels(logits + ops.log(weight), scores[..., PYRAMID_LEVELS:])

    @override
    def merge_scores(self, first: Tensor, second: Tensor) -> Tensor:
        """Continue a running softmax. The blend has applied the gains, so they become 1."""
        logits = ops.logaddexp(first, second)[..., :PYRAMID_LEVELS]
        return concat_channels(logits, ops.ones_like(first[..., PYRAMID_LEVELS:]))

    @override
    def clip_frames(self, frames: Tensor) -> Tensor:
        return ops.clip(frames, 0.0, 1.0) if self.tones else frames

    @override
    def wire(self, first: Tensor, second: Tensor, context: Tensor) -> Tensor:
        """Clip the frames first, because one outlier would affect the whole pyramid."""
        if not self.tones:
            return super().wire(first, second, context)
        clip = keras.layers.ReLU(max_value=1.0, dtype="float32", name="clip")
        return super().wire(clip(first), clip(second), context)


_DETAIL_GAIN = 32.0  # Keeps the squares of small high-pass values above the float16 underflow.


@register_serializable
@stored_class_name("_Heat")
class _SubtractMean(PixelLayer):
    """Subtracts each image's mean from it."""

    def call(self, infrared: Tensor) -> Tensor:
        return infrared - ops.mean(infrared, (1, 2), keepdims=True)


@register_serializable
@stored_class_name("_Bands")
class _BandDecomposition(PixelLayer):
    """Splits `[thermal, luminance]` into two high-pass bands and a low-pass, with features."""

    def call(self, planes: list[Tensor]) -> dict[str, Any]:
        blocks = [filter_to_blocks(plane, np.ones((1, 1, 1, 1))) for plane in planes]
        smoothed = [filter_to_blocks(plane, BINOMIAL.reshape(3, 3, 1, 1)) for plane in planes]
        means = average_blocks(*blocks)
        resampler = Resampler(means, BLOCK_SIZE)
        levels = resampler.blur(means, 1.0)
        details = [
            [full - lowpass, lowpass - resampler.upsample(level)]
            for full, lowpass, level in zip(blocks, smoothed, split_channels(levels), strict=True)
        ]
        energies = average_blocks(
            *(ops.square(_DETAIL_GAIN * band) for image_bands in details for band in image_bands)
        )
        magnitudes = ops.sqrt(resampler.blur(energies, 0.7) + 0.01)
        contrasts = [
            (a + b) / _DETAIL_GAIN
            for a, b in zip(*map(split_channels, split_channels(magnitudes, 2)), strict=True)
        ]
        target, guide = (
            concat_channels(
                *(band / contrast for band, contrast in zip(image_bands, contrasts, strict=True)),
                3.0 * level,
                magnitude,
            )
            for image_bands, level, magnitude in zip(
                details,
                split_channels(levels),
                split_channels(3.0 * magnitudes / (magnitudes + 1.0) - 1.0, 2),
                strict=True,
            )
        )
        return {"target": target, "guide": guide, "details": details, "levels": levels}


@register_serializable
@stored_class_name("_Brightened")
class _InfraredDecoder(PixelLayer):
    """Maps `[target_codes, guide_codes, bands, visible]` to `visible` with a fused luminance."""

    def build(self, input_shape: list[Any]) -> None:
        codes = (*input_shape[0][:3], input_shape[0][3] + input_shape[1][3])
        self.tone = self.make_convolution(
            "tone", 1, 2 * codes[3], 3, kernel_initializer=make_kernel_initializer(1e-3)
        )
        self.detail = GainDecoder(name="detail")
        blocks = (*codes[:3], BLOCK_AREA)
        self.detail.build([codes, blocks, [blocks] * 4])

    def call(self, inputs: list[Any]) -> Tensor:
        *code_sets, bands, visible = inputs
        codes, (thermal, visible_level) = (
            concat_channels(*code_sets),
            split_channels(bands["levels"]),
        )
        resampler = Resampler(thermal, BLOCK_SIZE)
        # The low-pass gains are blurred, so that block boundaries are invisible.
        gains = split_channels(
            resampler.blur(self.tone(concat_channels(codes, ops.abs(codes))), 1.0)
        )
        level = (0.6 + gains[0]) * thermal + 0.3 * gains[1] * visible_level + 0.1 * gains[2]
        (fine, middle), image_bands = bands["details"]
        correction = self.detail(
            [codes, resampler.upsample(level) + 0.6 * (fine + middle), [fine, middle, *image_bands]]
        )
        return visible + crop_like(correction, visible)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[-1]


@dataclass(frozen=True)
class InfraredFuser(MultigridConfig):
    """Infrared-visible fusion. Both images' codes are decoded into gains on their frequency bands.

    Gains generalize to other cameras better than synthesized pixels. The infrared image is
    centered by its global mean, so the network must not run in tiles.
    """

    bands = (1, 3)
    tuning = {**MultigridConfig.tuning, "patch_size": 128}

    @override
    def wire(self, infrared: Tensor, visible: Tensor) -> Tensor:
        thermal, luminance = _SubtractMean(name="heat")(infrared), Luminance(name="grey")(visible)
        bands = _BandDecomposition(name="prior")(
            [self.pad_input("heat", thermal), self.pad_input("grey", luminance)]
        )
        state = self.encode(bands["target"], bands["guide"], keep_guide=True)
        band_images = {name: bands[name] for name in ("details", "levels")}
        return _InfraredDecoder(name="fused")(
            [state["target_codes"], state["guide_codes"], band_images, visible]
        )
