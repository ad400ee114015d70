"""Multi-exposure fusion of any number of frames. The layer `PyramidBlend` does the same for two."""

import math
from collections.abc import Iterable, Sequence
from typing import override

import cv2
import numpy as np

from keras_mmunfold.constants import (
    BLOCK_SIZE,
    GAIN_LEVELS,
    MAX_INVERSE_TEMPERATURE,
    MIN_EXPOSURE_STEP,
    PYRAMID_LEVELS,
    PYRAMID_TAPS,
)
from keras_mmunfold.image.resampling import (
    compute_luminance,
    ensure_channel_axis,
    interpolate_image,
    to_rgb,
)
from keras_mmunfold.image.tone import (
    compute_chroma_correction,
    compute_neighborhood_mean,
    compute_shoulder_statistics,
    compute_weighted_chroma,
    estimate_shoulder,
    mark_clipping,
    soft_clip_level,
)
from keras_mmunfold.image.values import ValueRange, saturate_cast
from keras_mmunfold.metrics.fusion import (
    compute_mef_ssim,
    measure_clipping,
    measure_split_color,
    to_gray_levels,
)
from keras_mmunfold.tasks.base import SampleInputs, load_motorcycle
from keras_mmunfold.tasks.deghosting import DeghostedBracket
from keras_mmunfold.tasks.fusion import BlendResult, FrameInputs, Fusion, FusionPipeline
from keras_mmunfold.tasks.stack import Frame, Stack

_PYRAMID_KERNEL = np.array(PYRAMID_TAPS, np.float32)
_BLOCK_LEVEL = BLOCK_SIZE.bit_length() - 1  # The pyramid level with the resolution of the scores.
_INVALID_PENALTY = np.float32(100)  # Subtracted from the score at invalid pixels.
# Normalized. A reference frame is penalized for pixels below the first and above the second.
_UNDEREXPOSED_LEVEL, _OVEREXPOSED_LEVEL = 0.3, 0.94


def _reduce_level(image: np.ndarray) -> np.ndarray:
    """Return the next coarser level of a Gaussian pyramid."""
    kernel = _PYRAMID_KERNEL
    low_pass = cv2.sepFilter2D(
        image, -1, kernel, kernel, anchor=(1, 1), borderType=cv2.BORDER_REPLICATE
    )
    return np.ascontiguousarray(low_pass[::2, ::2])


def _expand_level(image: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Upsample by 2, and crop to the size of `template`."""
    return cv2.resize(image, None, fx=2, fy=2)[: template.shape[0], : template.shape[1]]


def _resample_to_level(blocks: np.ndarray, level: int, pyramid: list[np.ndarray]) -> np.ndarray:
    """Resample a plane with one pixel for each block to the size of `pyramid[level]`."""
    for coarser_level in range(_BLOCK_LEVEL, level, -1):
        blocks = _expand_level(blocks, pyramid[coarser_level - 1])
    for _ in range(_BLOCK_LEVEL, level):
        blocks = _reduce_level(blocks)
    return blocks


def _blend_images(first: np.ndarray, second: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return ensure_channel_axis(cv2.blendLinear(first, second, 1 - alpha, alpha))


class _PyramidLevel:
    """One luminance level: a running softmax of the Laplacians, and the Gaussians' extrema."""

    def __init__(self, gaussian: np.ndarray, laplacian: np.ndarray, scores: np.ndarray) -> None:
        self.min_luminance, self.max_luminance, self.laplacian = gaussian, gaussian, laplacian
        self._log_sum_exp = scores

    def add_frame(
        self, gaussian: np.ndarray, laplacian: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Accumulate a frame, and return its softmax weight among the frames so far."""
        self.min_luminance = np.minimum(self.min_luminance, gaussian)
        self.max_luminance = np.maximum(self.max_luminance, gaussian)
        odds = np.exp(np.clip(scores - self._log_sum_exp, -30, 30))
        alpha = odds / (1 + odds)
        self._log_sum_exp = np.maximum(self._log_sum_exp + np.log1p(odds), scores)
        self.laplacian = self.laplacian + alpha * (laplacian - self.laplacian)
        return alpha


class _PyramidAccumulator:
    """Blends Laplacian pyramids of the luminance, and then corrects the chroma.

    Detail above the resolution of inference is blended with the finest level's weights.
    """

    def __init__(self, value_range: ValueRange, frame_count: int, shoulder: float) -> None:
        self._value_range, self._frame_count, self._shoulder = value_range, frame_count, shoulder
        self._pyramid: list[_PyramidLevel] = []
        self._chroma_sums: list[np.ndarray] = []  # At half the resolution of inference.

    def add_frame(self, index: int, frame: Frame, outputs: np.ndarray, weight: float) -> None:
        """Accumulate a frame that represents the fraction `weight` of the exposure range.

        The network's `outputs` have `PYRAMID_LEVELS` score planes, then `GAIN_LEVELS` gain planes.
        """
        planes = cv2.split(outputs)
        invalid_mask = frame.downsampled_invalid_mask
        scores = self._adjust_scores(planes[:PYRAMID_LEVELS], weight, invalid_mask)
        normalized = self._value_range.normalize(frame.downsampled)
        luminance = compute_luminance(normalized)[..., 0]
        alpha = self._accumulate_luminance(luminance, scores, planes[PYRAMID_LEVELS:])
        # With more frames, the errors of rounding to uint8 after each frame would accumulate.
        is_uint8_pair = self._frame_count == 2 and frame.pixels.dtype == np.uint8
        pixels = frame.pixels if is_uint8_pair else np.asarray(frame.pixels, np.float32)
        if alpha is None:
            self._pixels, self._downsampled = pixels, normalized
            self._max_scores = scores[1]
            self._source_map = np.full(scores[1].shape, index, np.uint8)
        else:
            self._pixels = _blend_images(
                self._pixels, pixels, interpolate_image(alpha, pixels.shape)
            )
            self._downsampled = _blend_images(self._downsampled, normalized, alpha)
            self._source_map[scores[1] > self._max_scores] = index
            self._max_scores = np.maximum(self._max_scores, scores[1])
        if normalized.shape[-1] == 3:
            self._accumulate_chroma(_reduce_level(normalized).clip(0, 1), invalid_mask)

    def compute_pixels(self) -> np.ndarray:
        """Return the fused image at full resolution, in the frames' units."""
        black_level, scale = self._value_range.offset, self._value_range.scale
        correction, shape = self._compute_correction() * np.float32(scale), self._pixels.shape
        if self._pixels.dtype == np.uint8:
            correction = interpolate_image(saturate_cast(correction, np.dtype(np.int16)), shape)
            return ensure_channel_axis(cv2.add(self._pixels, correction, dtype=cv2.CV_8U))
        pixels = self._pixels + ensure_channel_axis(interpolate_image(correction, shape))
        return np.clip(pixels, black_level, black_level + scale, out=pixels)

    def compute_source_map(self) -> np.ndarray:
        """Return the index of the frame with the highest score, at full resolution."""
        return interpolate_image(self._source_map, self._pixels.shape, cv2.INTER_NEAREST_EXACT)

    def _adjust_scores(
        self, planes: Sequence[np.ndarray], weight: float, invalid_mask: np.ndarray | None
    ) -> list[np.ndarray]:
        """Apply the softmax temperature, the frame's weight and the penalty for invalid pixels."""
        # The network was trained on pairs. With more frames, its softmax would reduce contrast.
        inverse_temperature = min(math.log2(self._frame_count), MAX_INVERSE_TEMPERATURE)
        scores = list(planes)
        scores[:GAIN_LEVELS] = [inverse_temperature * plane for plane in scores[:GAIN_LEVELS]]
        scores = [plane + math.log(weight) for plane in scores]
        if invalid_mask is not None:
            shape = scores[0].shape
            coverage = interpolate_image(invalid_mask.astype(np.float32), shape, cv2.INTER_AREA)
            penalty = _INVALID_PENALTY * (coverage > 0).reshape(shape)
            scores[: _BLOCK_LEVEL + 1] = [plane - penalty for plane in scores[: _BLOCK_LEVEL + 1]]
        return scores

    def _accumulate_luminance(
        self, luminance: np.ndarray, scores: Sequence[np.ndarray], gains: Sequence[np.ndarray]
    ) -> np.ndarray | None:
        """Return the frame's softmax weight at the finest level, or None for the first frame."""
        gaussians = [luminance]
        for _ in range(PYRAMID_LEVELS - 1):
            gaussians.append(_reduce_level(gaussians[-1]))
        alphas = []
        for level, gaussian in enumerate(gaussians):
            laplacian = gaussian
            if level < PYRAMID_LEVELS - 1:
                laplacian = gaussian - _expand_level(gaussians[level + 1], gaussian)
            if level < GAIN_LEVELS:
                laplacian *= _resample_to_level(gains[level], level, gaussians)
            level_scores = _resample_to_level(scores[level], level, gaussians)
            if level < len(self._pyramid):
                alphas.append(self._pyramid[level].add_frame(gaussian, laplacian, level_scores))
            else:
                self._pyramid.append(_PyramidLevel(gaussian, laplacian, level_scores))
        return alphas[0] if alphas else None

    def _accumulate_chroma(self, half_size: np.ndarray, invalid_mask: np.ndarray | None) -> None:
        planes = compute_weighted_chroma(cv2.split(half_size), self._shoulder, np)
        if invalid_mask is not None:
            weight = np.float32(0.01) + (_reduce_level(invalid_mask.astype(np.float32)) == 0)
            planes = [plane * weight for plane in planes]
        if self._chroma_sums:
            planes = list(map(np.add, self._chroma_sums, planes, strict=True))
        self._chroma_sums = planes

    def _compute_correction(self) -> np.ndarray:
        """Return the normalized output minus the finest level's blend, at inference resolution."""
        luminance = np.zeros_like(self._pyramid[-1].laplacian)
        for index, level in reversed(list(enumerate(self._pyramid))):
            luminance = level.laplacian + _expand_level(luminance, level.laplacian)
            luminance = soft_clip_level(
                luminance, level.min_luminance, level.max_luminance, index, np
            )
        correction = luminance - compute_luminance(self._downsampled)[..., 0]
        if not self._chroma_sums:
            return correction
        blended = cv2.split(_reduce_level(self._downsampled))
        local_sums = [
            compute_neighborhood_mean(plane, _reduce_level, _expand_level)
            for plane in self._chroma_sums
        ]
        chroma = compute_chroma_correction(
            blended, _reduce_level(luminance), self._chroma_sums, local_sums, self._shoulder, np
        )
        return cv2.add(cv2.merge([correction] * 3), _expand_level(cv2.merge(chroma), correction))


def _compute_frame_weights(stack: Stack) -> dict[int, float]:
    """Return each frame's fraction of the exposure range, so that duplicates add no weight."""
    means = np.array([stack.thumbnails[index].mean() for index in stack.order], float)
    steps = np.gradient(means) + MIN_EXPOSURE_STEP
    return dict(zip(stack.order, (steps / steps.sum()).tolist(), strict=True))


def _restore_outliers(fused: np.ndarray, stack: Stack) -> np.ndarray:
    """Restore, in place, the lamps and stuck pixels that are out of range at every exposure."""
    low, high = stack.value_range.offset, stack.value_range.offset + stack.value_range.scale
    for index, exceeds, limit, extremum in (
        (stack.order[0], np.greater, high, stack.max_value),
        (stack.order[-1], np.less, low, stack.min_value),
    ):
        if exceeds(extremum, limit):
            reference = stack.get_frame(stack.reference_index).pixels
            source = stack.get_frame(index).pixels
            np.copyto(fused, source, where=exceeds(reference, limit) & exceeds(source, limit))
    return fused


class _ExposurePipeline(FusionPipeline):
    """Deghosts each frame, and scores its pyramid levels relative to the mean luminance."""

    @override
    def estimate_parameters(self) -> None:
        """Estimate the mean luminance and the tone curve's shoulder, in one pass over previews."""
        stack = self.stack
        self._bracket, self._weights = DeghostedBracket(stack), _compute_frame_weights(stack)
        self._mean_gray: np.ndarray = np.zeros(1, np.float32)
        statistics = np.zeros(2)
        previous_planes: Sequence[np.ndarray] = []
        for index, frame in self._bracket.iter_frames(full_resolution=False):
            normalized = stack.value_range.normalize(frame.downsampled)
            self._mean_gray = self._mean_gray + self._weights[index] * compute_luminance(normalized)
            planes = cv2.split(_reduce_level(mark_clipping(normalized, np)))
            if len(previous_planes) == 3:
                terms = compute_shoulder_statistics(previous_planes, planes, np)
                statistics += [term.mean() for term in terms]
            previous_planes = planes
        shoulder = float(estimate_shoulder(statistics[0], statistics[1], np))
        self._accumulator = _PyramidAccumulator(stack.value_range, len(stack), shoulder)

    @override
    def iter_frames(self) -> Iterable[tuple[int, Frame]]:
        return self._bracket.iter_frames()

    @override
    def preprocess(self, item: tuple[int, Frame]) -> FrameInputs:
        index, frame = item
        images = {"frame": self.stack.compute_gray(frame), "context": self._mean_gray}
        return FrameInputs(index, frame, images)

    @override
    def postprocess(self, inputs: FrameInputs, outputs: np.ndarray) -> None:
        weight = self._weights[inputs.index]
        self._accumulator.add_frame(inputs.index, inputs.frame, outputs, weight)

    @override
    def finalize(self) -> BlendResult:
        pixels = _restore_outliers(self._accumulator.compute_pixels(), self.stack)
        return BlendResult(pixels, self._accumulator.compute_source_map)


class ExposureTask(Fusion):
    """Multi-exposure fusion: a well-exposed image from an exposure bracket."""

    name = "exposure"
    networks = {
        "fast": "keras_mmunfold.models.fusion:ExposureFuser",
        "published": "keras_mmunfold.models.published:PublishedFuser",
    }
    dataset = "keras_mmunfold.data.fusion:ExposureDataset"
    loss = "exposure"
    pipeline = _ExposurePipeline
    max_inference_pixels = 2**20
    motion_models = ("similarity", "homography")

    @override
    def select_reference_frame(self, stack: Stack) -> int:
        """Select the best-exposed frame, because moving objects are taken from it alone."""

        def score_exposure(index: int) -> float:
            thumbnail = stack.thumbnails[index]
            brightness = np.sqrt(np.clip(compute_luminance(thumbnail) / _UNDEREXPOSED_LEVEL, 0, 1))
            overexposed_fraction = (thumbnail > _OVEREXPOSED_LEVEL).mean()
            distance_to_median = abs(stack.order.index(index) / (len(stack) - 1) - 0.5)
            return float(brightness.mean() - overexposed_fraction - 0.24 * distance_to_median)

        return max(stack.order, key=score_exposure)

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        image, _ = load_motorcycle()
        dark, bright = (np.minimum(image * np.float32(2 ** (stops / 2.2)), 1) for stops in (-3, 3))
        return SampleInputs(dark, bright, image)

    @override
    def compute_scores(self, frames: Sequence[np.ndarray], fused: np.ndarray) -> dict[str, float]:
        mef_ssim = compute_mef_ssim([to_gray_levels(x) for x in frames], to_gray_levels(fused))
        *rgb_frames, rgb_fused = (
            to_rgb(saturate_cast(255 * image, np.dtype(np.uint8))) for image in (*frames, fused)
        )
        return {
            "MEF-SSIM": float(mef_ssim),
            "clipped %": measure_clipping(rgb_frames, rgb_fused),
            "split colour %": measure_split_color(rgb_frames, rgb_fused),
        }
