"""Normalized views of the target and the guide, read by window so that their size is unlimited."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, override

import cv2
import numpy as np

from keras_mmunfold.image.grid import Grid, Window, get_full_window, get_window_size, sample_nearest
from keras_mmunfold.image.nodata import compute_percentile_range, find_outliers, inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage, map_lazy_plane
from keras_mmunfold.image.resampling import interpolate_image, to_rgb
from keras_mmunfold.image.values import (
    ValueRange,
    estimate_measurement_range,
    estimate_photo_range,
    get_sample_stride,
)

_OUTLIER_THRESHOLD = 50.0  # In normalized units. A larger magnitude is always an outlier.
_MAX_MAGNITUDE = 1e30  # In normalized units. Sums of such values are finite in float32.
# The sample for a value range grows until it has this many valid values, or this many in all.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 2**11, 2**22
# Next to fill, data is at least this fraction as bright as a few pixels further in. A black object
# that the optics imaged has a gradual edge.
_MIN_FILL_EDGE_RATIO = 0.7
_MAX_RGB_PEAK_RATIO = 30  # Three bands whose peaks differ by a larger factor have different units.


class ReducedWindow(NamedTuple):
    """A window of an image at a lower resolution.

    Attributes:
        pixels: Normalized float32 values of shape (height, width, bands), with nodata inpainted.
        valid_mask: A boolean array of shape (height, width), which is False where most is nodata.
        grid: The position of these pixels in the image.
    """

    pixels: np.ndarray
    valid_mask: np.ndarray
    grid: Grid


def _to_resizable(pixels: np.ndarray) -> np.ndarray:
    """Convert to a dtype that OpenCV resizes, without losing precision."""
    is_supported = pixels.dtype in (np.uint8, np.uint16, np.float32)
    return pixels if is_supported else pixels.astype(np.float64)


class NormalizedImage(ABC):
    """The base class of `Target` and `Guide`.

    Attributes:
        image: The image in its own units.
    """

    image: RasterImage

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The view's (height, width)."""

    @abstractmethod
    def _normalize_window(self, window: RasterImage) -> np.ndarray:
        """Return float32 values of a limited range, with nodata inpainted."""

    @abstractmethod
    def _find_valid_pixels(self, window: RasterImage) -> np.ndarray | None:
        """Return a (height, width) mask, or None if `window` has no nodata."""

    def read_reduced(self, window: Window, factor: int) -> ReducedWindow:
        """Read a window of the image, downsampled. The cost depends only on the result's size.

        Args:
            window: Rows and columns of the image, whichever part of it the view shows.
            factor: The size of the result's pixels, in those of the image.

        Returns:
            The mean of at least 3x3 pixels, or of all, in each block of `factor` by `factor`.
        """
        stride = max(factor // 3, 1)
        source = self.image.read_window(*(slice(x.start, x.stop, stride) for x in window))
        matrix = np.array([[stride, 0, window[1].start], [0, stride, window[0].start], [0, 0, 1.0]])
        height, width = (max(length // factor, 1) for length in get_window_size(window))
        grid = Grid(source.size, matrix).with_size((height, width))
        if (valid_mask := self._find_valid_pixels(source)) is None:
            # Normalization is faster after downsampling, which only nodata would spread in.
            pixels = interpolate_image(_to_resizable(source.pixels), grid.size, cv2.INTER_AREA)
            normalized = self._normalize_window(RasterImage(pixels))
            return ReducedWindow(normalized, np.ones(grid.size, bool), grid)
        pixels = interpolate_image(self._normalize_window(source), grid.size, cv2.INTER_AREA)
        valid_fraction = interpolate_image(valid_mask.astype(np.float32), grid.size, cv2.INTER_AREA)
        return ReducedWindow(pixels, valid_fraction > 0.5, grid)


class _PreprocessedWindow(NamedTuple):
    normalized: np.ndarray  # With nodata and outliers inpainted.
    excess: np.ndarray | None  # What inpainting subtracted from outliers, in the image's units.


class Target(NormalizedImage):
    """A float32 view of an image, in which each band's robust range is mapped to [0, 1].

    `target[rows, columns]` reads a window with nodata and outliers inpainted.

    Args:
        image: The image to normalize.
        find_nodata: Returns the boolean nodata mask of a window of the image.
        estimate_range: Returns the range of one band's valid values, given as shape (1, count).
        value_ranges: The known range of each band, which replaces that estimate.

    Attributes:
        top_left: The (row, column) of the view's first pixel in the image.
        band_offsets: For each band, the value that maps to 0.
        band_scales: For each band, the width of its value range. It is 0 for a constant band.
        divisor: `band_scales`, with 1 in place of 0.
    """

    def __init__(
        self,
        image: RasterImage,
        find_nodata: Callable[[RasterImage], np.ndarray] = RasterImage.get_nodata_mask,
        estimate_range: Callable[[np.ndarray], ValueRange] = estimate_measurement_range,
        value_ranges: Sequence[ValueRange] = (),
    ) -> None:
        self.image, self.get_nodata_mask = image, find_nodata
        self._size, self.top_left = image.size, (0, 0)
        if value_ranges:
            self._set_ranges(value_ranges, [value_range.scale for value_range in value_ranges])
            self._is_band_valid = np.ones(len(value_ranges), bool)
            return
        stride = get_sample_stride(image.size)
        while True:  # A strided sample may miss most of the points of a sparse image.
            sample = image.read_window(*[slice(None, None, stride)] * 2)
            nodata_mask = find_nodata(sample)
            valid_count = nodata_mask.size - np.count_nonzero(nodata_mask)
            if (
                stride == 1
                or valid_count >= _MIN_SAMPLE_COUNT
                or nodata_mask.size > _MAX_SAMPLE_COUNT
            ):
                break
            stride = max(stride // 4, 1)
        self._is_band_valid = ~nodata_mask.all(axis=(0, 1))
        self._fit_ranges(sample.pixels, nodata_mask, estimate_range)
        outlier_mask = self._find_outliers(self._normalize_and_inpaint(sample.pixels, nodata_mask))
        if outlier_mask is not None:
            self._fit_ranges(sample.pixels, nodata_mask | outlier_mask, estimate_range)

    def _fit_ranges(
        self,
        pixels: np.ndarray,
        invalid_mask: np.ndarray,
        estimate_range: Callable[[np.ndarray], ValueRange],
    ) -> None:
        planes = (np.moveaxis(x, -1, 0).copy() for x in (pixels, ~invalid_mask))
        bands = [plane[valid_mask][None] for plane, valid_mask in zip(*planes, strict=True)]
        ranges = [estimate_range(band) if band.size else ValueRange(0.0, 1.0) for band in bands]
        self._set_ranges(ranges, [compute_percentile_range(band) for band in bands])
        self._outlier_thresholds[[not band.size for band in bands]] = np.inf

    def _set_ranges(self, ranges: Sequence[ValueRange], percentile_ranges: Sequence[float]) -> None:
        dtype = np.result_type(self.image.pixels.dtype, np.float32)
        self.band_offsets = np.array([value_range.offset for value_range in ranges], dtype)
        self.band_scales = np.array([value_range.scale for value_range in ranges], dtype)
        self.divisor = np.where(self.band_scales > 0, self.band_scales, 1)
        self._percentile_ranges = np.array(percentile_ranges) / self.divisor
        self._outlier_thresholds = np.float32(_OUTLIER_THRESHOLD) * (self.band_scales > 0)

    def _normalize_and_inpaint(
        self, pixels: np.ndarray, nodata_mask: np.ndarray, guide: np.ndarray | None = None
    ) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            normalized = (pixels - self.band_offsets) / self.divisor
            normalized = normalized.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        return inpaint_nodata(normalized.astype(np.float32, copy=False), nodata_mask, guide)

    def _find_outliers(self, normalized: np.ndarray) -> np.ndarray | None:
        return find_outliers(normalized, self._percentile_ranges, self._outlier_thresholds)

    @override
    def _normalize_window(self, window: RasterImage) -> np.ndarray:
        """Compress values beyond the usual range, so that a lamp or a fire does not dominate."""
        normalized = self._normalize_and_inpaint(window.pixels, self.get_nodata_mask(window))
        spread = np.where(self._percentile_ranges > 0, self._percentile_ranges, 1)
        return np.arcsinh(normalized.clip(-1, 2) * (0.5 / spread).astype(np.float32))

    @override
    def _find_valid_pixels(self, window: RasterImage) -> np.ndarray | None:
        if not (nodata_mask := self.get_nodata_mask(window)).any():
            return None
        bands = self._is_band_valid if self._is_band_valid.any() else slice(None)
        return ~nodata_mask[..., bands].any(axis=-1)

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self._size

    @property
    def shape(self) -> tuple[int, int, int]:
        """The view's (height, width, bands)."""
        return *self.size, len(self.band_scales)

    @property
    def value_ranges(self) -> tuple[ValueRange, ...]:
        """The range of each band that is mapped to [0, 1]."""
        offsets, scales = self.band_offsets.tolist(), self.band_scales.tolist()
        return tuple(map(ValueRange, offsets, scales, strict=True))

    def select_bands(self, bands: Sequence[int]) -> Target:
        """Restrict the view to some bands.

        Args:
            bands: Their indices.

        Returns:
            A view with the same normalization, whose image has only those bands.
        """
        view, image, bands = copy.copy(self), self.image, list(bands)
        planes = {
            name: map_lazy_plane(plane, lambda x: x[..., bands]) if plane.shape[-1] > 1 else plane
            for name, plane in image.get_planes().items()
        }
        view.image = replace(image.with_planes(planes), bands=())
        view.band_offsets, view.band_scales = self.band_offsets[bands], self.band_scales[bands]
        view.divisor, view._is_band_valid = self.divisor[bands], self._is_band_valid[bands]
        view._percentile_ranges = self._percentile_ranges[bands]
        view._outlier_thresholds = self._outlier_thresholds[bands]
        return view

    def crop_window(self, rows: slice, columns: slice) -> Target:
        """Restrict the view to a window.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            A view with the same normalization.
        """
        view = copy.copy(self)
        view.top_left = self.top_left[0] + rows.start, self.top_left[1] + columns.start
        view._size = rows.stop - rows.start, columns.stop - columns.start
        return view

    def to_image_window(self, rows: slice, columns: slice) -> tuple[slice, slice]:
        """Convert a window of this view to the coordinates of the image.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            The image's rows and columns.
        """
        top, left = self.top_left
        return (
            slice(top + rows.start, top + rows.stop),
            slice(left + columns.start, left + columns.stop),
        )

    def read_without_outliers(
        self, rows: slice, columns: slice, guide: np.ndarray | None = None
    ) -> _PreprocessedWindow:
        """Read a normalized window, with nodata and outliers inpainted.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.
            guide: The guide at the window's pixels, which preserves edges in inpainted regions.

        Returns:
            A named tuple of the float32 window, of shape (height, width, bands), and `excess`: each
            outlier minus its replacement in the image's units, or None if there is no outlier.
        """
        window = self.image.read_window(*self.to_image_window(rows, columns))
        nodata_mask = self.get_nodata_mask(window)
        normalized = self._normalize_and_inpaint(window.pixels, nodata_mask, guide)
        if (outlier_mask := self._find_outliers(normalized)) is None:
            return _PreprocessedWindow(normalized, None)
        inpainted = inpaint_nodata(normalized, outlier_mask | nodata_mask, guide)
        with np.errstate(over="ignore", invalid="ignore"):
            excess = window.pixels - (inpainted * self.band_scales + self.band_offsets)
        return _PreprocessedWindow(inpainted, np.where(outlier_mask & ~nodata_mask, excess, 0))

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        return self.read_without_outliers(*window).normalized

    def read_valid_mask(self, rows: slice, columns: slice) -> np.ndarray | None:
        """Find the pixels of a window that have data in every band that is not entirely nodata.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            A boolean array of shape (height, width), or None if the window has no nodata.
        """
        return self._find_valid_pixels(self.image.read_window(*self.to_image_window(rows, columns)))

    def denormalize(self, normalized: np.ndarray) -> np.ndarray:
        """Convert normalized values to the image's units.

        Args:
            normalized: An array of shape (..., bands). It may be overwritten.

        Returns:
            A float array of the same shape.
        """
        values = normalized.astype(self.band_scales.dtype, copy=False)
        # Whole rows of factors vectorize, and a short band axis does not.
        repeats = (values.shape[-2], 1) if values.ndim > 1 else 1
        values *= np.tile(self.band_scales, repeats)
        values += np.tile(self.band_offsets, repeats)
        return values


def _estimate_guide_ranges(sample: RasterImage) -> list[ValueRange]:
    """Return one range for a gray or RGB image, and otherwise one for each band."""
    pixels, nodata_mask = sample.pixels, sample.get_nodata_mask()
    if pixels.shape[-1] == 1 or (pixels.shape[-1] == 3 and pixels.dtype == np.uint8):
        return [estimate_photo_range(inpaint_nodata(pixels, nodata_mask))]
    ranges = [
        estimate_measurement_range(pixels[..., k][~nodata_mask[..., k]][None])
        for k in range(pixels.shape[-1])
    ]
    peaks = [abs(r.offset + r.scale) for r in ranges if r.scale] or [0.0]
    if len(ranges) == 3 and max(peaks) <= _MAX_RGB_PEAK_RATIO * min(peaks):
        return [estimate_photo_range(inpaint_nodata(pixels, nodata_mask))]
    return [ValueRange(r.offset - 0.1 * r.scale, 1.25 * r.scale) for r in ranges]


def to_rgb_guide(bands: np.ndarray) -> np.ndarray:
    """Convert normalized bands to the RGB input of a network.

    Args:
        bands: A float32 array of shape (height, width, bands). Of four bands, the first three are
            used. Any other count but three is averaged to gray.

    Returns:
        An array of shape (height, width, 3). It is clipped to [-0.25, 1.5], because a network's
        tone curve is a polynomial that is not monotonic far outside [0, 1].
    """
    return to_rgb(np.clip(bands[..., :3] if bands.shape[-1] == 4 else bands, -0.25, 1.5))


class Guide(NormalizedImage):
    """A float32 view of an image, normalized to about [0, 1] and resampled on a grid.

    Args:
        image: The image to normalize.
        value_ranges: The known ranges, which are otherwise estimated from the image.

    Attributes:
        grid: The view's pixels in the image's coordinates. Initially it is the identity.
        value_ranges: One range for a gray or RGB image, and otherwise one for each band.
        is_gray_or_rgb: Whether the bands are gray or RGB, and so share one value range.
    """

    def __init__(self, image: RasterImage, value_ranges: Sequence[ValueRange] = ()) -> None:
        self.image, self.grid = image, Grid(image.size)
        strided = slice(None, None, get_sample_stride(image.size))
        self.value_ranges = tuple(
            value_ranges or _estimate_guide_ranges(image.read_window(strided, strided))
        )
        self.is_gray_or_rgb = len(self.value_ranges) == 1

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self.grid.size

    def with_grid(self, grid: Grid) -> Guide:
        """Resample the image lazily on another grid.

        Args:
            grid: The new pixels, in the coordinates of the image and not of this view.

        Returns:
            A view with the same normalization.
        """
        view = copy.copy(self)
        view.grid = grid
        return view

    def with_size(self, size: tuple[int, int]) -> Guide:
        """Resize the view lazily.

        Args:
            size: The new (height, width).

        Returns:
            A view of the same extent.
        """
        return self.with_grid(self.grid.with_size(size))

    @override
    def _find_valid_pixels(self, window: RasterImage) -> np.ndarray | None:
        if not window.has_nodata() or not (nodata_mask := window.get_nodata_mask()).any():
            return None
        return ~nodata_mask.any(axis=-1)

    def _read_source_window(self, rows: slice, columns: slice) -> np.ndarray:
        return self._normalize_window(self.image.read_window(rows, columns))

    @override
    def _normalize_window(self, window: RasterImage) -> np.ndarray:
        pixels = window.pixels
        if window.has_nodata():
            pixels = inpaint_nodata(pixels, window.get_nodata_mask())
        if self.is_gray_or_rgb:
            normalized = self.value_ranges[0].normalize(pixels)
        else:
            normalized = np.dstack(
                [
                    band_range.normalize(pixels[..., k])
                    for k, band_range in enumerate(self.value_ranges)
                ]
            )
        # Clip to [-1, 3] so that outliers do not dominate a least-squares fit.
        return normalized if pixels.dtype == np.uint8 else np.clip(normalized, -1, 3)

    def read_bands(self, rows: slice, columns: slice) -> np.ndarray:
        """Read every band of a window.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            A float32 array of shape (height, width, bands).
        """
        return self.grid.read(self._read_source_window, self.image.size, rows, columns)

    def read_valid_mask(self, rows: slice, columns: slice) -> np.ndarray | None:
        """Find the pixels of a window whose nearest image pixel has data in every band.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            A boolean array of shape (height, width), or None if the window has no nodata.
        """
        source = self.grid.get_source_window(self.image.size, rows, columns)
        if (valid_mask := self._find_valid_pixels(self.image.read_window(*source))) is None:
            return None
        source_grid = Grid(get_window_size(source)).crop_window(*source)
        grid = self.grid.crop_window(rows, columns).relative_to(source_grid)
        return sample_nearest(valid_mask, grid)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Read a window as RGB, converted by `to_rgb_guide`.

        Args:
            rows: Rows of this view, with explicit bounds.
            columns: Columns of this view, with explicit bounds.

        Returns:
            A float32 array of shape (height, width, 3).
        """
        return to_rgb_guide(self.read_bands(rows, columns))

    def read_all(self) -> np.ndarray:
        """Read the entire view as RGB.

        Returns:
            A float32 array of shape (height, width, 3).
        """
        return self.read(*get_full_window(self.size))


def _has_zero_fill(image: RasterImage) -> bool:
    """Return whether a region that is 0 in every band covers a corner and has an abrupt edge."""
    corners = image.read_window(*(slice(None, None, max(length - 1, 1)) for length in image.size))
    if image.nodata is not None or corners.pixels.any(axis=-1).all():
        return False
    stride = get_sample_stride(image.size)
    is_zero = ~image.read_window(*[slice(None, None, stride)] * 2).pixels.any(axis=-1)
    boundary = np.argwhere(is_zero & cv2.dilate(np.uint8(~is_zero), np.ones((3, 3))).view(bool))
    ratios = []
    for center in stride * boundary[:: len(boundary) // 16 + 1]:
        window = (slice(max(x - stride - 5, 0), x + stride + 6) for x in center)
        brightness = np.abs(image.read_window(*window).pixels, dtype=np.float64).sum(axis=-1)
        distance = cv2.distanceTransform(np.uint8(brightness != 0), cv2.DIST_C, 3)
        if (is_inner := distance == 4).any():
            ratios.append(np.median(brightness[distance == 1]) / np.median(brightness[is_inner]))
    return bool(ratios) and bool(np.median(ratios) > _MIN_FILL_EDGE_RATIO)


def mark_shared_fill(target: RasterImage, guide: RasterImage) -> tuple[RasterImage, RasterImage]:
    """Recognize the untagged zeros with which a satellite product pads the area outside its swath.

    Args:
        target: The low-resolution image.
        guide: The high-resolution image.

    Returns:
        The images, with a nodata value of 0 if both have such a border.
    """
    if _has_zero_fill(target) and (guide.nodata == 0 or _has_zero_fill(guide)):
        return replace(target, nodata=0), replace(guide, nodata=0)
    return target, guide
