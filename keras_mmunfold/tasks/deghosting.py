"""Deghosting: makes every frame of an exposure bracket show the reference frame's scene.

Each frame is compared with its neighbor toward the reference frame, whose exposure is nearest.
Where it differs or is invalid, it takes the neighbor's pixels, tone-mapped to its own exposure.
The blend thus receives a static scene, and a scene that is already static is unchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from keras_mmunfold.image.resampling import (
    blur_image,
    compute_luminance,
    ensure_channel_axis,
    interpolate_image,
)
from keras_mmunfold.image.values import ValueRange, get_full_scale, saturate_cast
from keras_mmunfold.tasks.stack import Frame, Stack

_UINT8_LEVELS = np.arange(256)
_BIN_EDGES = np.arange(257) - 0.5
# Above this 8-bit level the tone curve's slope is limited, or noise would become false color.
_SHOULDER_LEVEL, _MAX_SHOULDER_SLOPE = 224, 2.5

_MAX_DETECTION_PIXELS = 2**18  # Motion is detected at about 500 x 500 pixels.
_VARIANCE_WINDOW = (11, 11)
_NOISE_SIGMA = 2.0  # In 8-bit levels. Weaker texture may be noise.
_MIN_DIFFERENCE = 6.0  # In 8-bit levels: the lower bound of the difference threshold.
_STRONG_DIFFERENCE = 3.0  # In multiples of that threshold.
# One minus the local correlation, above which texture may differ, and certainly differs.
_WEAK_DISSIMILARITY, _STRONG_DISSIMILARITY = 0.3, 0.55
# The pixel count and the area fraction of a candidate region that must differ strongly.
_MIN_STRONG_PIXELS, _MIN_STRONG_FRACTION = 30, 0.15
_MAX_GAIN = 6.0  # A region that needs a larger gain would look worse than its ghost.
_MIN_REFIT_FRACTION = 0.01  # If more of the pixels move, the tone mapping is refitted without them.
_SATURATION_LEVEL = 245  # In 8-bit levels.


@dataclass(frozen=True)
class _ToneMapping:
    """Lookup tables of 256 levels x channels between two exposures.

    Attributes:
        curve: The second exposure's level for each level of the first.
        first_to_common, second_to_common: Map each exposure to a common scale that is nowhere
            steeper than either. It amplifies no noise, and is flat where either one is clipped.
    """

    curve: np.ndarray
    first_to_common: np.ndarray
    second_to_common: np.ndarray


def _compute_cdf(image: np.ndarray, channel: int, mask: np.ndarray) -> np.ndarray:
    """Return the fraction of the masked pixels below each of `_BIN_EDGES`."""
    counts = cv2.calcHist([image], [channel], mask, [256], [0, 256]).ravel() + np.float64(1e-3)
    return np.r_[0, counts.cumsum()] / counts.sum()


def _match_histograms(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> _ToneMapping:
    """Match two uint8 images where the boolean `mask` is true. Motion barely changes histograms."""
    tables = []
    for channel in range(first.shape[-1]):
        cdfs = [_compute_cdf(image, channel, mask.view(np.uint8)) for image in (first, second)]
        probabilities = np.unique(cdfs)
        quantiles = [np.interp(probabilities, cdf, _BIN_EDGES) for cdf in cdfs]
        common_scale = np.r_[0, np.minimum(*np.diff(quantiles)).cumsum()]
        to_common = [np.interp(_UINT8_LEVELS, values, common_scale) for values in quantiles]
        curve = np.interp(_UINT8_LEVELS, *quantiles).clip(0, 255)
        ramp = _MAX_SHOULDER_SLOPE * _UINT8_LEVELS[_SHOULDER_LEVEL:]
        curve[_SHOULDER_LEVEL:] = np.minimum.accumulate(curve[_SHOULDER_LEVEL:] - ramp) + ramp
        tables.append([curve, *to_common])
    return _ToneMapping(*np.array(tables, np.float32).transpose(1, 2, 0))


def _apply_lookup_table(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, np.ascontiguousarray(table[None])).reshape(image.shape)


def _make_disk_kernel(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)


def _compute_local_variance(image: np.ndarray) -> np.ndarray:
    mean_square = cv2.sqrBoxFilter(image, -1, _VARIANCE_WINDOW)
    variance = mean_square - np.square(cv2.blur(image, _VARIANCE_WINDOW))
    return compute_luminance(ensure_channel_axis(variance))[..., 0]


class _MotionDetector:
    """Detects motion between two aligned uint8 exposures, where `valid_mask` is true.

    Attributes:
        tone_mapping: From `first` to `second`, fitted on the static pixels.
        alpha: In [0, 1], the weight with which `first` replaces each pixel of `second`.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray, valid_mask: np.ndarray) -> None:
        self._first, self._second, self._valid_mask = first, second, valid_mask
        self.tone_mapping = _match_histograms(first, second, valid_mask)
        motion_mask, difference = self._detect_motion()
        if motion_mask.mean() > _MIN_REFIT_FRACTION:
            self.tone_mapping = _match_histograms(first, second, valid_mask & (motion_mask == 0))
            motion_mask, difference = self._detect_motion()
        self._saturated_mask = np.minimum.reduce(cv2.split(first)) >= _SATURATION_LEVEL
        # Where `first` is saturated only `second` has data, which are kept if they are consistent.
        is_recovered = self._saturated_mask & valid_mask & (difference < 1)
        self._recovered_mask = cv2.erode(is_recovered.view(np.uint8), _make_disk_kernel(2))
        self.alpha = np.zeros(motion_mask.shape, np.float32)
        if motion_mask.any():
            motion_mask = cv2.dilate(motion_mask, _make_disk_kernel(7))
            motion_mask = cv2.erode(motion_mask, _make_disk_kernel(3)).astype(np.float32)
            recovered_weight = cv2.blur(self._recovered_mask.astype(np.float32), (3, 3))
            self.alpha = cv2.GaussianBlur(motion_mask, (9, 9), 2) * (1 - recovered_weight)

    def inpaint_saturated(self) -> np.ndarray:
        """Return the levels to add to the tone-mapped `first`, from nearby recovered pixels."""
        residual = self._second - _apply_lookup_table(self._first, self.tone_mapping.curve)
        weights = self._recovered_mask[..., None].astype(np.float32)
        weighted_sum, weight_sum = (
            cv2.stackBlur(x, (61, 61)).reshape(x.shape) for x in (residual * weights, weights)
        )
        return weighted_sum / (weight_sum.clip(0) + 0.01) * self._saturated_mask[..., None]

    def _detect_motion(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a uint8 motion mask, and the absolute difference divided by its threshold."""
        mapping, valid_mask = self.tone_mapping, self._valid_mask
        first = blur_image(_apply_lookup_table(self._first, mapping.first_to_common), 0.8)
        second = blur_image(_apply_lookup_table(self._second, mapping.second_to_common), 0.8)
        difference = np.maximum.reduce(cv2.split(cv2.absdiff(first, second)))
        sigma = 1.5 * float(np.median((difference * valid_mask)[::4, ::4]))
        difference /= max(_MIN_DIFFERENCE, 3 * sigma)
        variance = _compute_local_variance(first) + _compute_local_variance(second)
        variance = variance + 2 * (_NOISE_SIGMA**2 + sigma**2)
        dissimilarity = _compute_local_variance((first - second) * valid_mask[..., None]) / variance

        # Flare and shadows change a surface's brightness. Only motion also changes its texture.
        is_candidate = ((difference > 1) | (dissimilarity > _WEAK_DISSIMILARITY)) & valid_mask
        if not is_candidate.any():
            return is_candidate.view(np.uint8), difference
        label_count, labels = cv2.connectedComponents(is_candidate.view(np.uint8))
        is_dissimilar = dissimilarity > _STRONG_DISSIMILARITY
        areas, dissimilar_counts, different_counts = (
            np.bincount(labels[is_candidate & mask], minlength=label_count)
            for mask in (is_candidate, is_dissimilar, difference > _STRONG_DIFFERENCE)
        )
        is_moving = dissimilar_counts >= _MIN_STRONG_PIXELS
        is_moving &= dissimilar_counts + different_counts >= _MIN_STRONG_FRACTION * areas
        samples = self._first[is_candidate][None]
        source_sums, mapped_sums = (
            np.bincount(labels[is_candidate], values[0].mean(axis=-1) + 4, label_count)
            for values in (samples, _apply_lookup_table(samples, mapping.curve))
        )
        is_moving &= mapped_sums <= _MAX_GAIN * source_sums
        return is_moving.astype(np.uint8).take(labels), difference


@dataclass(frozen=True)
class _Repair:
    """The replacement of a frame's pixels by a neighbor's, stored at the resolution of detection.

    Attributes:
        alpha: The neighbor's weight, as uint8.
        curve: The tone curve from the neighbor to the frame, as 256 levels x channels.
        offset: The 8-bit levels that are added where the neighbor is saturated, as int16.
    """

    alpha: np.ndarray
    curve: np.ndarray
    offset: np.ndarray

    def repair_pixels(
        self, pixels: np.ndarray, neighbor: np.ndarray, value_range: ValueRange
    ) -> np.ndarray:
        """Return a repaired copy of `pixels`, which may have any resolution."""
        alpha = interpolate_image(self.alpha, pixels.shape, cv2.INTER_LINEAR).ravel()
        pixel_indices = np.flatnonzero(alpha)
        offset = None
        if self.offset.any():
            offset = interpolate_image(self.offset, pixels.shape, cv2.INTER_LINEAR)
        result, alpha = pixels.copy(), alpha[pixel_indices] / np.float32(255)
        for channel, curve in enumerate(self.curve.T):
            indices = pixel_indices * pixels.shape[-1] + channel
            values = 255 * value_range.normalize(neighbor.take(indices)).clip(0, 1)
            bins = values.astype(np.uint8)
            values = curve.take(bins) + (values - bins) * np.diff(curve, append=0).take(bins)
            if offset is not None:
                values += offset.take(indices)
            original = 255 * value_range.normalize(pixels.take(indices))
            blended = np.clip((original + alpha * (values - original)) / 255, 0, 1)
            result.put(indices, value_range.denormalize(blended.astype(np.float32), pixels.dtype))
        return result


def _estimate_repair(
    frame: Frame, neighbor: Frame, value_range: ValueRange, deghost: bool
) -> _Repair | None:
    """Return the repair of invalid pixels and, if `deghost`, of moving ones. None is no change."""
    height, width = frame.downsampled.shape[:2]
    scale = min((_MAX_DETECTION_PIXELS / (height * width)) ** 0.5, 1)
    size = max(round(height * scale), 1), max(round(width * scale), 1)

    def downsample_to_uint8(image: np.ndarray) -> np.ndarray:
        normalized = value_range.normalize(interpolate_image(image, size, cv2.INTER_AREA))
        return saturate_cast(255 * normalized, np.dtype(np.uint8))

    def downsample_mask(mask: np.ndarray | None) -> np.ndarray:
        if mask is None:
            return np.zeros(size, bool)
        return interpolate_image(mask.astype(np.float32), size, cv2.INTER_AREA)[..., 0] > 0

    is_frame_invalid = downsample_mask(frame.downsampled_invalid_mask)
    is_neighbor_invalid = downsample_mask(neighbor.downsampled_invalid_mask)
    valid_mask = ~(is_frame_invalid | is_neighbor_invalid)
    if not valid_mask.any():
        return None
    detector = _MotionDetector(
        downsample_to_uint8(neighbor.downsampled),
        downsample_to_uint8(frame.downsampled),
        valid_mask,
    )
    alpha = np.maximum(detector.alpha * deghost, cv2.dilate(is_frame_invalid.view(np.uint8), None))
    alpha = saturate_cast(255 * alpha * ~is_neighbor_invalid, np.dtype(np.uint8))
    if not alpha.any():
        return None
    offset = detector.inpaint_saturated() * (alpha > 0)[..., None]
    return _Repair(alpha, detector.tone_mapping.curve, saturate_cast(offset, np.dtype(np.int16)))


class DeghostedBracket:
    """A stack's frames, clipped to its value range, with moving and invalid pixels replaced.

    Args:
        stack: An aligned exposure bracket whose reference frame is set.
    """

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._repairs: dict[tuple[int, int], _Repair | None] = {}

    def iter_frames(self, full_resolution: bool = True) -> Iterator[tuple[int, Frame]]:
        """Make one pass: the reference frame, then ever darker frames, then ever brighter ones.

        Args:
            full_resolution: If False, frames come from `Stack.read_preview`.

        Yields:
            Each index with its repaired frame, whose masks still mark the pixels that were invalid.
            An entirely invalid frame is skipped, unless it is the reference frame.
        """
        stack, reference_index = self._stack, self._stack.reference_index
        rank = stack.order.index(reference_index)
        darker, brighter = stack.order[:rank][::-1], stack.order[rank + 1 :]
        read_frame = stack.get_frame if full_resolution else stack.read_preview
        order = [reference_index, *darker, *brighter]
        for index, original in stack.iter_frames(order, full_resolution):
            frame, invalid_mask = self._clip_frame(original), original.downsampled_invalid_mask
            if index == reference_index:
                for neighbor_index in darker[:1] + brighter[:1]:
                    if frame.downsampled_invalid_mask is not None:
                        neighbor = self._clip_frame(read_frame(neighbor_index))
                        frame = self._repair_frame(index, frame, neighbor_index, neighbor)
                reference = previous = index, frame
            else:
                if index in brighter[:1]:
                    previous = reference
                if invalid_mask is not None and invalid_mask.all():
                    continue
                frame = self._repair_frame(index, frame, *previous)
                previous = index, frame
            yield index, replace(frame, downsampled_invalid_mask=invalid_mask)

    def _clip_frame(self, frame: Frame) -> Frame:
        value_range, dtype = self._stack.value_range, frame.pixels.dtype
        if dtype.kind == "u" and value_range == ValueRange(0, get_full_scale(dtype)):
            return frame
        bounds = value_range.denormalize(np.arange(2), dtype)
        return replace(
            frame, pixels=frame.pixels.clip(*bounds), downsampled=frame.downsampled.clip(*bounds)
        )

    def _repair_frame(
        self, index: int, frame: Frame, neighbor_index: int, neighbor: Frame
    ) -> Frame:
        """Repair `frame` from `neighbor`. The repair is estimated once, and reused in each pass."""
        value_range, key = self._stack.value_range, (index, neighbor_index)
        if key not in self._repairs:
            deghost = index != self._stack.reference_index
            self._repairs[key] = _estimate_repair(frame, neighbor, value_range, deghost)
        if (repair := self._repairs[key]) is None:
            return frame
        downsampled = repair.repair_pixels(frame.downsampled, neighbor.downsampled, value_range)
        pixels = downsampled
        if frame.pixels.shape != downsampled.shape:
            pixels = repair.repair_pixels(frame.pixels, neighbor.pixels, value_range)
        mask, neighbor_mask = frame.downsampled_invalid_mask, neighbor.downsampled_invalid_mask
        mask = None if mask is None or neighbor_mask is None else mask & neighbor_mask
        return replace(frame, pixels=pixels, downsampled=downsampled, downsampled_invalid_mask=mask)
