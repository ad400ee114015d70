"""The fusion layers: the features from which a frame is scored, and the blending of two frames.

`fuse` implements the same blends outside Keras, for any number of frames.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE, GAIN_LEVELS, PYRAMID_LEVELS, PYRAMID_TAPS
from keras_mmunfold.image.resampling import LUMINANCE
from keras_mmunfold.image.tone import (
    compute_chroma_correction,
    compute_neighborhood_mean,
    compute_shoulder_statistics,
    compute_weighted_chroma,
    estimate_shoulder,
    mark_clipping,
    soft_clip_level,
)
from keras_mmunfold.layers.base import PixelLayer, Shape, Tensor, register_serializable
from keras_mmunfold.layers.filters import (
    BINOMIAL,
    apply_conv1x1,
    average_blocks,
    concat_channels,
    depth_to_space,
    filter_to_blocks,
    split_channels,
)
from keras_mmunfold.layers.resampling import (
    Resampler,
    crop_like,
    halve_resolution,
    repeat_edges,
    upsample_to_full_size,
)
from keras_mmunfold.legacy.channel_ratios import compute_ratio_correction
from keras_mmunfold.tasks.focus import FINE_DETAIL_KERNEL, FINE_ENERGY_FLOOR, FINE_SCORE_WEIGHT

_DETAIL_GAIN = 64.0  # Keeps `_ENERGY_FLOOR` above the float16 underflow.
_ENERGY_FLOOR = 0.01  # About the energy of 8-bit quantization noise, after `_DETAIL_GAIN`.
_HIGHPASS = np.pad([[1.0]], 1) - BINOMIAL


def _decompose_plane(plane: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return high-pass and low-pass block images, the energy in three bands, and block means."""
    fine, smooth = (
        filter_to_blocks(plane, kernel.reshape(3, 3, 1, 1))
        for kernel in (_DETAIL_GAIN * _HIGHPASS, BINOMIAL)
    )
    block_means = average_blocks(smooth)
    middle = _DETAIL_GAIN * (smooth - block_means)
    coarse = _DETAIL_GAIN * (
        block_means - Resampler(block_means, BLOCK_SIZE).blur(block_means, 1.0)
    )
    energy = concat_channels(
        average_blocks(ops.square(fine), ops.square(middle)), ops.square(coarse)
    )
    return fine, smooth, energy, block_means


def _normalize_contrast(blocks: Tensor, resampler: Resampler) -> Tensor:
    """Return `blocks` divided by their local RMS, and that RMS mapped to the range -1 to 2."""
    rms = ops.sqrt(resampler.blur(average_blocks(ops.square(blocks)), 1.0) + 10 * _ENERGY_FLOOR)
    return concat_channels(blocks / rms, 3.0 * rms / (rms + 1.5) - 1.0)


@register_serializable
class FusionPrior(PixelLayer):
    """Compares a grayscale frame with the mean of its stack. It has no weights.

    Args:
        difference: Add each pixel's difference from the mean to the features. It shows where a
            defocused foreground object overlaps the background.

    Inputs:
        `[frame, context]`: the frame's luminance and the mean luminance of all frames, both
        (N, H, W, 1), from 0 to 1.

    Outputs:
        A dictionary at one pixel for each 4x4 block, (N, H/4, W/4, channels).
        statistics: The frame's relative band energies, luminance and clipping, 9 channels.
        target, guide: The two inputs of the stages, with 25 and 23 channels. `difference` adds
            17 to each.
    """

    def __init__(self, difference: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.difference = difference

    def call(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        fine, smooth, energy, block_means = _decompose_plane(inputs[0])
        context_fine, context_smooth, context_energy, context_means = _decompose_plane(inputs[1])
        resampler = Resampler(block_means, BLOCK_SIZE)
        frame_rms, context_rms = (
            ops.sqrt(concat_channels(band_energy, resampler.blur(band_energy, 1.5)) + _ENERGY_FLOOR)
            for band_energy in (energy, context_energy)
        )
        contrast = split_channels(frame_rms + context_rms)[0]
        clipping = ops.relu(concat_channels(block_means - 0.9, 0.1 - block_means))
        statistics = concat_channels(
            4.0 * (frame_rms - context_rms) / (frame_rms + context_rms),
            4.0 * block_means - 2.0,
            10.0 * clipping,
        )
        target = [fine / contrast, statistics]
        guide = [
            context_fine / contrast,
            3.0 * context_rms / (context_rms + 1.0) - 1.0,
            4.0 * context_means - 2.0,
        ]
        if self.difference:
            target.append(_normalize_contrast(_DETAIL_GAIN * (smooth - context_smooth), resampler))
            band = context_smooth - resampler.upsample(
                resampler.blur(context_means, 1.0), cubic=False
            )
            guide.append(_normalize_contrast(_DETAIL_GAIN * band, resampler))
        return {
            "statistics": statistics,
            "target": concat_channels(*target),
            "guide": concat_channels(*guide),
        }


def _filter_channels(image: Tensor, kernel: np.ndarray, stride: int) -> Tensor:
    """Apply a (size, size, outputs) kernel to each channel. The result is output-major."""
    dense_kernel = np.einsum("yxo,ab->yxaob", kernel, np.eye(image.shape[-1]))
    dense_kernel = ops.convert_to_tensor(
        dense_kernel.reshape(*dense_kernel.shape[:3], -1).astype(np.float32)
    )
    return ops.conv(image, dense_kernel, stride)


def pyramid_reduce(image: Tensor) -> Tensor:
    """Compute the next coarser level of a Gaussian pyramid.

    Args:
        image: (N, H, W, C).

    Returns:
        (N, ceil(H / 2), ceil(W / 2), C).
    """
    return _filter_channels(
        repeat_edges(image, 1, 2), np.outer(PYRAMID_TAPS, PYRAMID_TAPS)[..., None], 2
    )


def pyramid_expand(image: Tensor, template: Tensor) -> Tensor:
    """Upsample a pyramid level bilinearly to the next finer level.

    Args:
        image: (N, ceil(H / 2), ceil(W / 2), C).
        template: An image of the finer level, (N, H, W, any).

    Returns:
        (N, H, W, C).
    """
    taps = np.array([[0.25, 0], [0.75, 0.75], [0, 0.25]])
    kernel = np.einsum("ia,jb->ijab", taps, taps).reshape(3, 3, 4)
    return crop_like(
        depth_to_space(_filter_channels(repeat_edges(image, 1, 1), kernel, 1), 2), template
    )


def blend_frames(first: Tensor, second: Tensor, alpha: Tensor) -> Tensor:
    """Interpolate linearly between two images.

    Args:
        first: (N, H, W, C).
        second: (N, H, W, C).
        alpha: The weight of `first`, from 0 to 1, (N, H, W, 1).

    Returns:
        `alpha * first + (1 - alpha) * second`.
    """
    return second + alpha * (first - second)


def _compute_luminance(rgb: Tensor) -> Tensor:
    return apply_conv1x1(rgb, LUMINANCE[:, None])


def blend_bands(
    first: Tensor, second: Tensor, *scores: Tensor, is_bounded: bool = True
) -> tuple[Tensor, Tensor]:
    """Blend the Laplacian pyramids of two images.

    Args:
        first: (N, H, W, C).
        second: (N, H, W, C).
        *scores: For each image, (N, H/4, W/4, PYRAMID_LEVELS + GAIN_LEVELS): a logit for each
            band, finest first, and then a gain for each of the finest bands.
        is_bounded: Soft clip each level by the minimum and maximum of the two images. It needs
            C = 1.

    Returns:
        The blend, (N, H, W, C), and the weight of `first` in the finest band, (N, H, W, 1).
    """
    pyramid = [concat_channels(first, second)]
    for _ in range(PYRAMID_LEVELS - 1):
        pyramid.append(pyramid_reduce(pyramid[-1]))
    block_level = BLOCK_SIZE.bit_length() - 1
    gains = [split_channels(frame_scores[..., PYRAMID_LEVELS:]) for frame_scores in scores]
    logits = split_channels((scores[0] - scores[1])[..., :PYRAMID_LEVELS])
    fused: Any = None
    for band, logit in reversed(list(enumerate(logits))):
        logit_and_gains = (
            concat_channels(logit, *(frame_gains[band] for frame_gains in gains))
            if band < GAIN_LEVELS
            else logit
        )
        for level in range(block_level, band, -1):
            logit_and_gains = pyramid_expand(logit_and_gains, pyramid[level - 1])
        for _ in range(block_level, band):
            logit_and_gains = pyramid_reduce(logit_and_gains)
        logit, *band_gains = split_channels(logit_and_gains)
        detail = pyramid[band]
        if fused is not None:
            detail = detail - pyramid_expand(pyramid[band + 1], detail)
        first_detail, second_detail = split_channels(detail, first.shape[-1])
        if band_gains:
            first_detail = first_detail * band_gains[0]
            second_detail = second_detail * band_gains[1]
        alpha = ops.sigmoid(logit)
        blended = blend_frames(first_detail, second_detail, alpha)
        fused = blended if fused is None else blended + pyramid_expand(fused, blended)
        if is_bounded:
            planes = split_channels(pyramid[band])
            fused = soft_clip_level(fused, ops.minimum(*planes), ops.maximum(*planes), band, ops)
    return fused, alpha


def _compute_pair_chroma_correction(
    blended: Sequence[Tensor],
    luminance: Tensor,
    frames: Sequence[Sequence[Tensor]],
    shoulder: Tensor,
) -> list[Tensor]:
    """`compute_chroma_correction` for two frames. Images are lists of RGB planes."""
    first, second = (
        concat_channels(*compute_weighted_chroma(frame, shoulder, ops)) for frame in frames
    )
    sums = first + second
    neighborhood_sums = split_channels(
        compute_neighborhood_mean(sums, pyramid_reduce, pyramid_expand)
    )
    return compute_chroma_correction(
        blended, luminance, split_channels(sums), neighborhood_sums, shoulder, ops
    )


class FrameBlend(PixelLayer):
    """The base class of layers that fuse two frames by their scores.

    Inputs:
        A list of six tensors: both RGB frames, (N, H, W, 3); both at the working resolution,
        (N, h, w, 3); and the scores of both, whose shape the subclass defines.

    Outputs:
        The fused image, (N, H, W, 3).
    """

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


@register_serializable
class SharpestPixel(FrameBlend):
    """Selects each pixel from the frame with the higher score, or by a softmax in training.

    Inputs:
        A list of six tensors: both RGB frames, (N, H, W, 3); both at the working resolution,
        (N, h, w, 3); and the scores of both, (N, h, w, 1).

    Outputs:
        The fused image, (N, H, W, 3).
    """

    def call(self, inputs: list[Tensor], training: bool = False) -> Tensor:
        first, second, _, _, first_score, second_score = inputs
        logit = first_score - second_score
        alpha = ops.sigmoid(logit) if training else ops.clip(1e4 * logit + 0.5, 0.0, 1.0)
        return blend_frames(first, second, upsample_to_full_size(alpha, first, "nearest"))


@register_serializable
class PyramidBlend(FrameBlend):
    """Blends Laplacian pyramids of the luminance, and then computes the chroma.

    A frame's scores hold a logit for each band, and a gain for each of the finest bands.

    Args:
        use_log_ratios: Compute the chroma with `legacy.channel_ratios`, as models that were
            stored without this argument do. With False, compute it as `fuse` does.

    Inputs:
        A list of six tensors: both RGB frames, (N, H, W, 3); both at the working resolution,
        (N, h, w, 3); and the scores of both, (N, h/4, w/4, PYRAMID_LEVELS + GAIN_LEVELS).

    Outputs:
        The fused image, (N, H, W, 3).
    """

    def __init__(self, use_log_ratios: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_log_ratios = use_log_ratios

    def call(self, inputs: list[Tensor]) -> Tensor:
        *frames, first, second, first_scores, second_scores = inputs
        luminance, alpha = blend_bands(
            _compute_luminance(first), _compute_luminance(second), first_scores, second_scores
        )
        blended = blend_frames(first, second, alpha)
        marked = [
            split_channels(pyramid_reduce(mark_clipping(image, ops))) for image in (first, second)
        ]
        shoulder_statistics = compute_shoulder_statistics(marked[0], marked[1], ops)
        observed, expected = (
            ops.mean(plane, (1, 2), keepdims=True) for plane in shoulder_statistics
        )
        shoulder = estimate_shoulder(observed, expected, ops)
        blended_planes, *frame_planes = (
            split_channels(pyramid_reduce(image)) for image in (blended, first, second)
        )
        compute_correction = (
            compute_ratio_correction if self.use_log_ratios else _compute_pair_chroma_correction
        )
        correction = compute_correction(
            blended_planes, pyramid_reduce(luminance), frame_planes, shoulder
        )
        offset = pyramid_expand(concat_channels(*correction), luminance) + (
            luminance - _compute_luminance(blended)
        )
        # Detail above the working resolution uses the weights of the finest band.
        blended = blend_frames(frames[0], frames[1], upsample_to_full_size(alpha, frames[0]))
        return blended + upsample_to_full_size(offset, frames[0])


def _filter_3x3(image: Tensor, taps: np.ndarray = BINOMIAL) -> Tensor:
    """Filter each channel with 3x3 `taps` and replicated borders."""
    kernel = taps[..., None, None] * np.eye(image.shape[-1])
    return ops.conv(repeat_edges(image, 1, 1), ops.convert_to_tensor(kernel.astype(np.float32)))


def _downsample_to_block_grid(image: Tensor) -> Tensor:
    """Downsample to one pixel for each 4x4 block, and then blur."""
    for _ in range(BLOCK_SIZE.bit_length() - 1):
        image = halve_resolution(image)
    return _filter_3x3(image)


@register_serializable
class SharpestDetail(PixelLayer):
    """Selects the high-pass from the frame with the higher score, and blends the low-pass softly.

    In training, the high-pass is blended softly too. For frames above the working resolution,
    `fine_weight * log(energy + fine_floor)` is added to the score, where `energy` is that of the
    finest detail.

    Args:
        fine_weight: The weight of that term, relative to the network's score.
        fine_floor: The energy below which detail has little effect, for values from 0 to 1.

    Inputs:
        A list of six tensors: both RGB frames, (N, H, W, 3); both at the working resolution,
        (N, h, w, 3); and the scores of both, (N, h, w, 1).

    Outputs:
        The fused image, (N, H, W, 3).
    """

    def __init__(
        self,
        fine_weight: float = FINE_SCORE_WEIGHT,
        fine_floor: float = FINE_ENERGY_FLOOR,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fine_weight, self.fine_floor = fine_weight, fine_floor

    def _compute_fine_score(self, frame: Tensor) -> Tensor:
        detail = _filter_3x3(_filter_3x3(_compute_luminance(frame)), FINE_DETAIL_KERNEL)
        energy = _filter_3x3(_filter_3x3(halve_resolution(ops.square(detail))))
        return self.fine_weight * ops.log(energy + self.fine_floor)

    def call(self, inputs: list[Tensor], training: bool = False) -> Tensor:
        first, second, working_first, working_second, first_score, second_score = inputs
        logit = first_score - second_score

        def add_fine_scores() -> Tensor:
            fine_logit = self._compute_fine_score(first) - self._compute_fine_score(second)
            return upsample_to_full_size(
                fine_logit + upsample_to_full_size(logit, fine_logit), first, "nearest"
            )

        exceeds_working_size = ops.shape(first)[1] > ops.shape(logit)[1]
        if isinstance(exceeds_working_size, bool):
            full_logit = add_fine_scores() if exceeds_working_size else logit
        else:
            full_logit = ops.cond(exceeds_working_size, add_fine_scores, lambda: logit)
        alpha = ops.sigmoid(full_logit) if training else ops.clip(1e4 * full_logit + 0.5, 0.0, 1.0)
        lowpass = _downsample_to_block_grid(working_first - working_second)
        detail = first - second - upsample_to_full_size(lowpass, first)
        return (
            second
            + alpha * detail
            + upsample_to_full_size(ops.sigmoid(_downsample_to_block_grid(logit)) * lowpass, first)
        )

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]
