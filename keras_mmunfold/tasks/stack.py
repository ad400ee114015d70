"""A stack of frames that are aligned geometrically and photometrically, and read one at a time."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from keras_mmunfold.errors import InputError, check_range
from keras_mmunfold.estimation.alignment import (
    AlignmentTree,
    FrameAlignmentError,
    MotionModel,
    compute_max_displacement,
    make_point_grid,
    reduce_image,
    reduce_mask,
    rescale_transform,
    warp_inverse,
)
from keras_mmunfold.image.grid import transform_points
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import (
    MAX_FRAMES,
    RasterImage,
    check_same_extent,
    check_same_size,
)
from keras_mmunfold.image.resampling import compute_luminance, ensure_channel_axis, to_opencv_dtype
from keras_mmunfold.image.values import estimate_photo_range, saturate_cast
from keras_mmunfold.inference.pipeline import show_progress
from keras_mmunfold.io.tags import check_same_color_space
from keras_mmunfold.io.tiff_stacks import TiffFrame

# Pixel counts of the luminance planes that alignment keeps, for one frame and for all frames.
_MAX_PLANE_PIXELS, _MAX_TOTAL_PLANE_PIXELS = 2**20, 2**25
_THUMBNAIL_SIZE = (96, 96)
# In full-resolution pixels. Below this, the interpolation blur outweighs the misalignment.
_MIN_DISPLACEMENT = 1.0
_ALIGNMENT_PRECISION = 0.2  # In pixels of the luminance planes.
_OUTLIER_BOUNDS = (-0.5, 1.5)  # Normalized. Clipping keeps hot pixels from dominating the scores.

_MIN_COLOR_CHANGE = 1.5 / 255  # Normalized. A smaller mean correction is not applied.
_MIN_OVERLAP_PIXELS = 16  # Of the thumbnails, for a fit of gain and offset.
_RESIDUAL_SCALE = 2 / 255  # Normalized. Pixels with larger residuals are downweighted.
_OFFSET_RIDGE = 1e-3  # Keeps the offset near 0 where a low contrast confounds it with the gain.

FrameSource = RasterImage | Path | TiffFrame
FrameReader = Callable[[Any], RasterImage]  # Decodes the sources that are not in memory.


class FrameMismatchError(InputError):
    """The frames differ in size, dtype or content, as those of two sensors do."""


@dataclass(frozen=True)
class Frame:
    """One frame in its own units, at full resolution and at the resolution of inference.

    Attributes:
        pixels: Height x width x channels, with nodata inpainted.
        downsampled: `pixels`, halved to at most `Stack.max_inference_pixels`, in the same dtype.
        downsampled_invalid_mask: True where a pixel of `downsampled` covers an invalid pixel.
        invalid_mask: Height x width x 1. True at nodata and outside the frame's field of view.
            Either mask may be None if all pixels are valid.
    """

    pixels: np.ndarray
    downsampled: np.ndarray
    downsampled_invalid_mask: np.ndarray | None
    invalid_mask: np.ndarray | None = None


class _FrameSummary(NamedTuple):
    """The data of a frame that stay in memory between passes."""

    name: str
    checksum: int
    extrema: tuple[float, float]
    luminance: np.ndarray
    luminance_nodata_mask: np.ndarray | None
    thumbnail: np.ndarray
    thumbnail_nodata_mask: np.ndarray | None


class Stack:
    """The frames to fuse. At most two are in memory, besides the reference frame.

    The constructor decodes each frame once, for the thumbnails. Call `align` and then
    `set_reference_frame` before requesting frames. Every index refers to `sources`.

    Args:
        sources: From 2 to `MAX_FRAMES` gray or RGB images, or the files that contain them.
        max_inference_pixels: The maximum pixel count of `Frame.downsampled`. The attribute may be
            changed before `align`.
        read: Decodes a source that is not a `RasterImage`.
        progress: Whether each pass over the frames shows a progress bar.

    Attributes:
        names: Each frame's name, for messages.
        order: The indices from dark to bright, so that results do not depend on the input order.
        valid_order: `order` without the frames that are entirely nodata, unless all are.
        value_range: The pixel values that normalize to 0 and 1.
        min_value, max_value: The extrema of all frames' pixel values.
        thumbnails: Each frame, normalized and not aligned, as 96 x 96 x channels floats.
        get_frame: Returns the aligned `Frame` at an index. The last two are cached.
        is_aligned: Whether `align` received any motion model.
        reference_index, reference: The frame that the others are registered to.
        transforms: By index, the 3x3 transform from the reference frame's pixel coordinates to that
            frame's, or None if the frame is not resampled.

    Raises:
        InputError: The frame count is out of range, or the frames are incompatible.
    """

    def __init__(
        self,
        sources: Sequence[FrameSource],
        max_inference_pixels: int,
        read: FrameReader,
        progress: bool = False,
    ) -> None:
        check_range("the number of frames", len(sources), 2, MAX_FRAMES)
        self._sources, self.max_inference_pixels = sources, max_inference_pixels
        self._progress, self._read_source = progress, read
        # A reference cycle would keep the cached frames alive until the garbage collector runs.
        proxy = weakref.proxy(self)
        self._get_decoded_source = lru_cache(2)(lambda index: proxy._decode_source(index))
        self.get_frame = lru_cache(2)(lambda index: proxy._read_aligned_frame(index))

        summaries = list(self._summarize_frames())
        self.names = [summary.name for summary in summaries]
        extrema = np.sort([summary.extrema for summary in summaries], None)
        self.min_value, self.max_value = extrema[[0, -1]]
        self._thumbnail_nodata_masks = [summary.thumbnail_nodata_mask for summary in summaries]
        checksum_order = sorted(range(len(self)), key=lambda index: summaries[index].checksum)
        valid_indices = [
            index for index in checksum_order if not np.all(self._thumbnail_nodata_masks[index])
        ] or checksum_order
        self.value_range = estimate_photo_range(
            np.concatenate([summaries[index].thumbnail for index in valid_indices])
        )
        self.thumbnails = [self.normalize(summary.thumbnail) for summary in summaries]
        self.order = sorted(checksum_order, key=lambda index: float(self.thumbnails[index].mean()))
        self.valid_order = [index for index in self.order if index in valid_indices]
        self._color_matrices: dict[int, np.ndarray] = {}
        self._planes = [self._quantize_plane(summaries[index].luminance) for index in self.order]
        self._plane_masks = [summaries[index].luminance_nodata_mask for index in self.order]

    def __len__(self) -> int:
        return len(self._sources)

    def align(self, motion_models: Sequence[MotionModel]) -> None:
        """Estimate the transforms between the frames. Call this once.

        Args:
            motion_models: The candidates, simplest first. If empty, every transform is identity.

        Raises:
            FrameMismatchError: A frame cannot be registered to any other.
        """
        planes, self._planes, self.is_aligned = self._planes, [], bool(motion_models)
        nodata_masks, self._plane_masks = self._plane_masks, []
        try:
            self._tree = AlignmentTree(planes, motion_models, nodata_masks)
        except FrameAlignmentError as error:
            name, nearest_name = (self.names[self.order[rank]] for rank in error.args)
            raise FrameMismatchError(
                f"{name} does not show the same scene as {nearest_name}, or is displaced too far "
                "to align; remove it, or set align=False (--no-align)"
            ) from None

    def find_medoid_frame(self) -> int:
        """Find the frame with the least total distance to the others.

        Returns:
            Its index. Of two equal candidates, the one with more detail is selected.
        """
        return self.order[self._tree.root_index]

    def find_best_covered_frame(self) -> int:
        """Find the frame whose field of view the other frames cover best.

        Returns:
            Its index. The medoid frame wins a tie.
        """
        size, transforms = self._tree.size, self._tree.transforms
        overshoots = []  # In pixels: how far a candidate's corners lie outside the other frames.
        for candidate in transforms:
            corners = transform_points(make_point_grid(size, 2), np.linalg.inv(candidate))
            points = np.array([transform_points(corners, transform) for transform in transforms])
            overshoots.append(np.maximum(np.maximum(-points, points + 1 - size[::-1]) - 1, 0).sum())
        overshoots[self._tree.root_index] -= 1e-6
        return self.order[int(np.argmin(overshoots))]

    def estimate_capture_order(self) -> list[int]:
        """Order the frames so that neighbors are similar, as they are in a focus sweep.

        Returns:
            All indices from one end of the stack to the other, starting at the lower index.
        """
        indices = [self.order[rank] for rank in self._tree.sort_frames()]
        return indices if indices[0] < indices[-1] else indices[::-1]

    def set_reference_frame(self, index: int) -> None:
        """Compute each frame's transform relative to one frame.

        Args:
            index: The frame whose field of view all aligned frames will have.
        """
        self.reference_index, (self.reference, _) = index, self._read_frame(index)
        tree, size = self._tree, self.reference.size
        reference_to_root = np.linalg.inv(tree.transforms[self.order.index(index)])
        min_displacement = max(_MIN_DISPLACEMENT, _ALIGNMENT_PRECISION * size[0] / tree.size[0])
        self.transforms: dict[int, np.ndarray | None] = {}
        for frame_index, root_to_frame in zip(self.order, tree.transforms, strict=True):
            transform = rescale_transform(root_to_frame @ reference_to_root, tree.size, size)
            is_displaced = compute_max_displacement(transform, size) > min_displacement
            self.transforms[frame_index] = transform if is_displaced else None

    def match_colors(self) -> None:
        """Give the frames that are read from now on the stack's median brightness and color."""
        thumbnails = [self.get_aligned_thumbnail(index) for index in self.order]
        black_level, scale = self.value_range.offset, self.value_range.scale
        for index, correction in zip(self.order, _estimate_gain_offset(thumbnails), strict=True):
            if correction is not None:
                gain, offset = correction.T
                bias = black_level * (1 - gain) + scale * offset
                self._color_matrices[index] = np.c_[np.diag(gain), bias]
        self.get_frame.cache_clear()

    def get_aligned_thumbnail(self, index: int) -> np.ndarray:
        """Align a thumbnail, and downsample it until defocus is negligible.

        Args:
            index: The frame's index.

        Returns:
            24 x 24 x channels normalized floats, with NaN at invalid pixels.
        """
        thumbnail, transform = self.thumbnails[index], self._get_transform(index, _THUMBNAIL_SIZE)
        if transform is not None:
            thumbnail = warp_inverse(thumbnail, transform, cv2.INTER_LINEAR)
        nodata_mask = self._thumbnail_nodata_masks[index]
        invalid_mask = _compute_invalid_mask(nodata_mask, transform, _THUMBNAIL_SIZE)
        if invalid_mask is not None:
            thumbnail = np.where(invalid_mask, np.float32("nan"), thumbnail)
        return reduce_image(thumbnail, 24 * 24)

    def read_preview(self, index: int) -> Frame:
        """Read a frame and align it after downsampling, which is much faster than `get_frame`.

        Args:
            index: The frame's index.

        Returns:
            A frame whose `pixels` also have the resolution of inference.
        """
        frame = self._read_frame(index)[1]
        preview = Frame(frame.downsampled, frame.downsampled, None, frame.downsampled_invalid_mask)
        return self._align_frame(index, preview)

    def iter_frames(
        self, order: Sequence[int] | None = None, full_resolution: bool = True
    ) -> Iterator[tuple[int, Frame]]:
        """Make one pass over the aligned frames.

        Args:
            order: The indices to read. By default, all from dark to bright.
            full_resolution: If False, frames come from `read_preview`.

        Yields:
            Each index with its frame.
        """
        for index in show_progress(order or self.order, "frame", self._progress):
            yield index, self.get_frame(index) if full_resolution else self.read_preview(index)

    def clip_outliers(self, pixels: np.ndarray) -> np.ndarray:
        """Clip the values that would normalize to less than -0.5 or more than 1.5.

        Args:
            pixels: An array in the frames' units.

        Returns:
            An array of the same dtype, which is `pixels` itself if no frame has such values.
        """
        low, high = (self.value_range.offset + x * self.value_range.scale for x in _OUTLIER_BOUNDS)
        if low <= self.min_value and self.max_value <= high:
            return pixels
        bounds = np.clip([low, high], self.min_value, self.max_value).astype(pixels.dtype)
        return pixels.clip(*bounds)

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Clip outliers, and map `value_range` to [0, 1].

        Args:
            pixels: An array in the frames' units.

        Returns:
            Floats of the same shape, within about [-0.5, 1.5].
        """
        return self.value_range.normalize(self.clip_outliers(pixels))

    def compute_gray(self, frame: Frame) -> np.ndarray:
        """Compute the normalized luminance that a network takes.

        Args:
            frame: A frame of this stack.

        Returns:
            One channel of floats, at the resolution of `frame.downsampled`.
        """
        return self.normalize(compute_luminance(frame.downsampled))

    def compute_mean_gray(self) -> np.ndarray:
        """Average `compute_gray` over the frames that are valid at each pixel, in one pass.

        Returns:
            One channel of floats, at the resolution of inference.
        """
        weighted_sum: np.ndarray = np.zeros(1, np.float32)
        weight_sum = np.zeros(1, np.float32)
        for _, frame in self.iter_frames(full_resolution=False):
            mask = frame.downsampled_invalid_mask
            weight = 1 if mask is None else np.float32(1) - np.float32(0.999) * mask
            weighted_sum = weighted_sum + weight * self.compute_gray(frame)
            weight_sum = weight_sum + weight
        return weighted_sum / weight_sum

    def compute_nodata_mask(self) -> np.ndarray | None:
        """Find the samples of the reference frame that are invalid in every frame.

        Returns:
            A boolean mask, or None if the reference frame cannot contain nodata.
        """
        if not self.reference.has_nodata():
            return None
        nodata_mask = self.reference.get_nodata_mask()
        for index in self.order:
            if not nodata_mask.any():
                break
            image = self._read_frame(index)[0]
            nodata_mask &= _compute_invalid_mask(
                image.get_nodata_mask(), self.transforms[index], image.size
            )
        return nodata_mask

    def _summarize_frames(self) -> Iterator[_FrameSummary]:
        """Decode, validate and summarize each frame."""
        first_image = self._read_frame(0)[0]
        max_plane_pixels = min(_MAX_PLANE_PIXELS, _MAX_TOTAL_PLANE_PIXELS // len(self))
        for index in show_progress(range(len(self)), "frame", self._progress):
            image, frame = self._read_frame(index)
            _check_compatible(first_image, image)
            if image.geo and not first_image.geo:  # Later frames must also match its georeference.
                first_image = image
            reduced = reduce_image(frame.downsampled, max_plane_pixels)
            mask = frame.downsampled_invalid_mask
            yield _FrameSummary(
                image.name,
                zlib.crc32(reduced.data),
                (frame.pixels.min(), frame.pixels.max()),
                compute_luminance(reduced),
                _reduce_by_majority(frame.invalid_mask, reduced.shape),
                _make_thumbnail(reduced),
                None if mask is None else _make_thumbnail(mask.astype(np.float32)) > 0.5,
            )

    def _quantize_plane(self, plane: np.ndarray) -> np.ndarray:
        return saturate_cast(255 * self.normalize(plane[..., 0]), np.dtype(np.uint8))

    def _decode_source(self, index: int) -> tuple[RasterImage, Callable[[int], Frame]]:
        """Return the image, and a cached function from a pixel limit to its unaligned frame."""
        source = self._sources[index]
        image = source if isinstance(source, RasterImage) else self._read_source(source)
        pixels, invalid_mask = image.pixels, None
        if image.has_nodata() and (nodata_mask := image.get_nodata_mask()).any():
            pixels = inpaint_nodata(pixels, nodata_mask)
            invalid_mask = np.asarray(nodata_mask.any(-1, keepdims=True))
        pixels = np.ascontiguousarray(to_opencv_dtype(pixels))
        return image, cache(partial(_make_frame, pixels, invalid_mask))

    def _read_frame(self, index: int) -> tuple[RasterImage, Frame]:
        """Return the image and its unaligned frame."""
        image, get_frame = self._get_decoded_source(index)
        return image, get_frame(self.max_inference_pixels)

    def _get_transform(self, index: int, size: Sequence[int]) -> np.ndarray | None:
        """Return a frame's transform for images that were resized to `size`."""
        if (transform := self.transforms[index]) is None:
            return None
        return rescale_transform(transform, self.reference.size, size)

    def _align_frame(self, index: int, frame: Frame) -> Frame:
        pixels, transform = frame.pixels, self._get_transform(index, frame.pixels.shape)
        if (color_matrix := self._color_matrices.get(index)) is not None:
            pixels = ensure_channel_axis(cv2.transform(pixels, color_matrix))
        if transform is not None:
            pixels = warp_inverse(pixels, transform)
        invalid_mask = _compute_invalid_mask(frame.invalid_mask, transform, pixels.shape)
        return _make_frame(pixels, invalid_mask, self.max_inference_pixels)

    def _read_aligned_frame(self, index: int) -> Frame:
        frame = self._read_frame(index)[1]
        is_unchanged = self.transforms[index] is None and index not in self._color_matrices
        return frame if is_unchanged else self._align_frame(index, frame)


def _check_compatible(first_image: RasterImage, image: RasterImage) -> None:
    """Raise an `InputError` unless `image` is a valid frame that matches `first_image`."""
    if (shape := image.pixels.shape)[-1] > 4 >= shape[0]:
        raise InputError(
            f"{image.name} has shape {shape}, which looks channels-first; "
            "convert it to channels-last with np.moveaxis(frame, 0, -1)"
        )
    try:
        check_same_size(first_image, image)
    except InputError as error:
        raise FrameMismatchError(*error.args) from None
    check_same_extent(first_image, image)
    expected, actual = (
        f"{x.pixels.shape[-1]} channels of {x.pixels.dtype}" for x in (first_image, image)
    )
    if shape[-1] not in (1, 3):
        raise InputError(f"{image.name} has {actual}; frames must be gray or RGB")
    if actual != expected:
        raise FrameMismatchError(f"{image.name} has {actual} but {first_image.name} has {expected}")
    check_same_color_space(first_image, image)


def _make_frame(pixels: np.ndarray, invalid_mask: np.ndarray | None, max_pixels: int) -> Frame:
    downsampled = reduce_image(pixels, max_pixels)
    mask = None if invalid_mask is None else reduce_mask(invalid_mask, downsampled.shape)
    return Frame(pixels, downsampled, mask, invalid_mask)


def _reduce_by_majority(mask: np.ndarray | None, size: Sequence[int]) -> np.ndarray | None:
    """Downsample a height x width x 1 mask to a 2D one. Unlike `reduce_mask`, it does not grow."""
    if mask is None:
        return None
    return reduce_image(mask * np.uint8(255), size[0] * size[1])[..., 0] > 127


def _make_thumbnail(image: np.ndarray) -> np.ndarray:
    reduced = reduce_image(image, 16 * _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1])
    return ensure_channel_axis(cv2.resize(reduced, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA))


def _compute_invalid_mask(
    nodata_mask: np.ndarray | None, transform: np.ndarray | None, size: Sequence[int]
) -> np.ndarray | None:
    """Return where an aligned frame of `size` is nodata or outside its source's bounds."""
    if transform is None:
        return nodata_mask
    if nodata_mask is None:
        valid_mask = np.ones((*size[:2], 1), np.uint8)
    else:
        valid_mask = (~nodata_mask).view(np.uint8)
    return warp_inverse(valid_mask, transform, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT) == 0


def _estimate_gain_offset(thumbnails: Sequence[np.ndarray]) -> list[np.ndarray | None]:
    """Fit each thumbnail's colors to those of the medoid thumbnail, scaled to the median color.

    The thumbnails are aligned and normalized, with NaN at invalid pixels, and so small that
    defocus is negligible. Each result is channels x (gain, offset), or None for no correction.
    """
    colors = np.array(thumbnails, np.float64).reshape(len(thumbnails), -1, thumbnails[0].shape[-1])
    valid_masks = np.asarray(np.isfinite(colors).all(axis=-1))
    colors = np.nan_to_num(colors)
    common_mask = valid_masks.all(axis=0)
    means = colors[:, common_mask].sum(axis=1) / max(int(common_mask.sum()), 1)
    medoid_index = np.abs(means - means[:, None]).sum(axis=(1, 2)).round(8).argmin()
    levels = np.maximum(means, _RESIDUAL_SCALE)
    # Two frames can nearly tie as the medoid. The median does not depend on which one wins.
    target = colors[medoid_index] * np.median(levels, axis=0) / levels[medoid_index]
    corrections: list[np.ndarray | None] = []
    for frame_colors, overlap in zip(colors, valid_masks & valid_masks[medoid_index], strict=True):
        if overlap.sum() < _MIN_OVERLAP_PIXELS:
            corrections.append(None)
            continue
        source = frame_colors[overlap]
        correction = _fit_gain_offset(source, target[overlap])
        gain, offset = correction.T
        change = np.abs(source * (gain - 1) + offset).mean(axis=0).max()
        corrections.append(correction if change > _MIN_COLOR_CHANGE else None)
    return corrections


def _fit_gain_offset(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Fit channels x (gain, offset) to pixels x channels by iteratively reweighted regression."""
    regressors = np.stack([source, np.ones_like(source)], axis=-1)
    ridge = np.diag([1e-6, _OFFSET_RIDGE])
    weights = np.ones(len(source))
    for _ in range(8):
        weights = weights / weights.sum()
        gram = np.einsum("p,pbi,pbj->bij", weights, regressors, regressors) + ridge
        moments = np.einsum("p,pbi,pb->bi", weights, regressors, target) + np.array([1e-6, 0])
        coefficients = np.linalg.solve(gram, moments[..., None])[..., 0]
        squared_error = np.square((regressors * coefficients).sum(axis=-1) - target).mean(axis=-1)
        weights = 1 / (squared_error + _RESIDUAL_SCALE**2)
    return coefficients
