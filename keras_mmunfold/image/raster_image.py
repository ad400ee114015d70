"""The image container with its lazy planes, and checks of image sizes and extents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.grid import Window, WindowReader
from keras_mmunfold.image.metadata import BandMetadata, Georeference, Tags
from keras_mmunfold.image.resampling import ensure_channel_axis, make_resize_matrix
from keras_mmunfold.image.values import ValueRange

MAX_BANDS = 1024
MAX_FRAMES = 256
_MAX_PIXELS = 175_000_000
_MAX_SAMPLES = 4_000_000_000  # Pixels times bands.
_MAX_WINDOWED_PIXELS = 40_000_000_000  # For a raster that is only read window by window.
_MIN_ROUNDED_NODATA = 1e9  # Files often store a larger nodata value with only six digits.


def fits_memory(height: int, width: int, band_count: int = 1) -> bool:
    """Test a shape against the limits for an image in memory.

    Args:
        height: Row count.
        width: Column count.
        band_count: Samples per pixel.

    Returns:
        Whether both the pixel count and the sample count are within their limits.
    """
    return height * width <= _MAX_PIXELS and height * width * band_count <= _MAX_SAMPLES


def check_size(
    name: object, height: int, width: int, band_count: int = 1, *, windowed: bool = False
) -> None:
    """Check a shape against the size limits.

    Args:
        name: The image's name or path, for error messages.
        height: Row count.
        width: Column count.
        band_count: Samples per pixel.
        windowed: Whether the image is only read window by window, which allows more pixels.

    Raises:
        InputError: The image is empty or exceeds a limit.
    """
    if min(height, width, band_count) < 1:
        raise InputError(f"{name} has no pixels")
    if height * width > (_MAX_WINDOWED_PIXELS if windowed else _MAX_PIXELS):
        limit = (
            f"{_MAX_WINDOWED_PIXELS // 10**9} gigapixels"
            if windowed
            else f"{_MAX_PIXELS // 10**6} megapixels for an image in memory"
        )
        raise InputError(f"{name} is {width}x{height}; the limit is {limit}")
    if band_count > MAX_BANDS:
        raise InputError(
            f"{name} has {band_count} bands; the limit is {MAX_BANDS}, with bands last"
        )
    if not windowed and not fits_memory(height, width, band_count):
        raise InputError(
            f"{name} is {width}x{height} with {band_count} bands; "
            f"the limit is {_MAX_SAMPLES // 10**9} billion samples"
        )


@dataclass(frozen=True)
class _LazyPlane:
    """An array substitute that reads a window when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: WindowReader
    ndim = 3

    def __getitem__(self, window: Window) -> np.ndarray:
        rows, columns = (
            range(*span.indices(length))
            for span, length in zip(window, self.shape[:2], strict=True)
        )
        if not (rows and columns):
            return np.empty((len(rows), len(columns), self.shape[2]), self.dtype)
        return self.read(*(slice(span[0], span[-1] + 1, span.step) for span in (rows, columns)))


def create_lazy_plane(
    shape: tuple[int, ...], dtype: DTypeLike, read_window: WindowReader
) -> np.ndarray:
    """Create an array substitute whose pixels are read on demand.

    Args:
        shape: (height, width, bands).
        dtype: The dtype that `read_window` returns.
        read_window: Receives row and column slices that lie inside the plane, with an explicit
            start, stop and step.

    Returns:
        An object that supports only `shape`, `ndim`, `dtype` and `[rows, columns]`.
    """
    return cast(np.ndarray, _LazyPlane(shape, np.dtype(dtype), read_window))


def map_lazy_plane(plane: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a per-pixel function: immediately to an array, and on each read to a lazy plane.

    Args:
        plane: (height, width, bands) array or lazy plane.
        function: Maps pixels to pixels. It may change the band count and the dtype.

    Returns:
        The mapped plane, which is lazy if `plane` is.
    """
    if isinstance(plane, np.ndarray):
        return function(plane)
    pixel = function(np.zeros((1, 1, plane.shape[2]), plane.dtype))
    shape = (*plane.shape[:2], pixel.shape[2])
    return create_lazy_plane(
        shape, pixel.dtype, lambda rows, columns: function(plane[rows, columns])
    )


@dataclass(frozen=True)
class RasterImage:
    """An image with its nodata and metadata.

    The planes (pixels, alpha and mask) of a raster file or a Dask array are lazy: `read_window`
    reads a part of them into memory.

    Attributes:
        pixels: (height, width, bands) in the file's dtype and units, with its orientation applied.
        name: The image's name in error messages.
        alpha: (height, width, 1) opacity. Pixels with an alpha of 0 are nodata.
        icc: Serialized ICC profile.
        geo: Mapping from pixels to map coordinates.
        nodata: The pixel value that marks missing data.
        mask: Boolean (height, width, 1) or (height, width, bands) plane, True at nodata.
        bands: The description of each band, or () if the file has none.
        tags: Metadata of the entire image.
        guide_transform: The camera's approximate registration to its RGB image, in the format of
            `compute_relative_transform`.
        transposed_pixels: The pixels under the alternative band axis, if the file declares none.
        gain: The factor by which the file's values were multiplied to increase their bit depth.
        orientation: The EXIF or TIFF orientation that was applied to the raw pixels.
    """

    pixels: np.ndarray
    name: str = "image"
    alpha: np.ndarray | None = None
    icc: bytes | None = None
    geo: Georeference | None = None
    nodata: float | None = None
    mask: np.ndarray | None = None
    bands: tuple[BandMetadata, ...] = ()
    tags: Tags = field(default_factory=Tags)
    guide_transform: np.ndarray | None = None
    transposed_pixels: np.ndarray | None = None
    gain: float = 1.0
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), in pixels."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def dimensions(self) -> str:
        """The size as "WIDTHxHEIGHT", for messages."""
        return f"{self.size[1]}x{self.size[0]}"

    def with_alpha(self) -> np.ndarray:
        """Concatenate the pixels and the alpha plane.

        Returns:
            The pixels, with any alpha as the last band.
        """
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    def get_planes(self) -> dict[str, np.ndarray]:
        """Collect the planes that are present.

        Returns:
            The planes by name: "pixels", and optionally "alpha" and "mask".
        """
        planes = {"pixels": self.pixels, "alpha": self.alpha, "mask": self.mask}
        return {name: plane for name, plane in planes.items() if plane is not None}

    def with_planes(self, planes: Mapping[str, np.ndarray]) -> RasterImage:
        """Replace all planes.

        Args:
            planes: New planes in the format of `get_planes`. An omitted plane is removed.

        Returns:
            A copy with the same metadata.
        """
        return replace(
            self, pixels=planes["pixels"], alpha=planes.get("alpha"), mask=planes.get("mask")
        )

    def read_window(self, rows: slice, columns: slice) -> RasterImage:
        """Read a window into memory.

        Args:
            rows: Row slice, which may have a step.
            columns: Column slice, which may have a step.

        Returns:
            The cropped image. Its metadata, including `geo`, is unchanged.
        """
        return self.with_planes({k: plane[rows, columns] for k, plane in self.get_planes().items()})

    def load(self) -> RasterImage:
        """Read all planes into memory.

        Returns:
            The image without lazy planes.

        Raises:
            InputError: The image exceeds the limits for an image in memory.
        """
        check_size(self.name, *self.pixels.shape)
        return self.read_window(slice(None), slice(None))

    def has_nodata(self) -> bool:
        """Test an in-memory image for nodata, faster than `get_nodata_mask` does.

        Returns:
            False if there is no nodata, and True if there may be some.
        """
        if self.nodata is not None or self.mask is not None:
            return True
        if self.alpha is not None and not self.alpha.all():
            return True
        extremes = self.pixels.dtype.kind == "f" and [self.pixels.min(), self.pixels.max()]
        return bool(extremes and _is_implicit_nodata(np.array(extremes)).any())

    def get_nodata_mask(self) -> np.ndarray:
        """Combine `nodata`, `mask`, zero alpha and non-finite values of an in-memory image.

        Returns:
            A boolean mask with the shape of `pixels`, True at nodata.
        """
        if not self.has_nodata():
            return np.zeros(self.pixels.shape, bool)  # Zero pages are allocated lazily.
        mask = _is_implicit_nodata(self.pixels)
        if self.nodata is not None:
            mask |= is_nodata(self.pixels, self.nodata)
        if self.mask is not None:
            mask |= self.mask
        return mask if self.alpha is None else mask | (self.alpha == 0)


def _describe_dtype(image: RasterImage) -> str:
    return "float" if image.pixels.dtype.kind == "f" else image.pixels.dtype.name


@dataclass(frozen=True)
class ImageFormat:
    """The shape and the units of the images from one camera of a rig.

    Attributes:
        size: (height, width), in pixels.
        band_count: The number of bands, without alpha.
        dtype: The name of an integer dtype, "float", or "" for any.
        ranges: The values that are mapped to [0, 1], for each band or for all. If there are none,
            they are estimated from each image.
    """

    size: tuple[int, int]
    band_count: int
    dtype: str = ""
    ranges: tuple[ValueRange, ...] = ()

    @classmethod
    def from_image(cls, image: RasterImage, ranges: Sequence[ValueRange] = ()) -> ImageFormat:
        """Describe an image.

        Args:
            image: One image of the camera.
            ranges: Its value ranges.

        Returns:
            The format.
        """
        return cls(image.size, image.pixels.shape[-1], _describe_dtype(image), tuple(ranges))

    def check_image(self, image: RasterImage, expectation: str) -> None:
        """Check that an image has this format.

        Args:
            image: The image to check.
            expectation: The words that precede this format in the error message.

        Raises:
            InputError: The image has another size, band count or dtype.
        """
        actual = replace(self.from_image(image), dtype=self.dtype and _describe_dtype(image))
        if actual != replace(self, ranges=()):
            raise InputError(f"{image.name} is {actual}, but {expectation} {self}")

    def __str__(self) -> str:
        bands = f"{self.band_count} band" + "s" * (self.band_count > 1)
        return f"{self.size[1]}x{self.size[0]} with {bands}" + f" of {self.dtype}" * bool(
            self.dtype
        )


def is_nodata(values: np.ndarray, nodata: float) -> np.ndarray:
    """Compare values with a nodata value.

    Args:
        values: Array of any shape.
        nodata: Floats match a magnitude above 1e9 with a relative tolerance of 1e-5.

    Returns:
        A boolean mask with the shape of `values`.
    """
    if values.dtype.kind != "f" or not _MIN_ROUNDED_NODATA < abs(nodata) < np.inf:
        return values == nodata
    low, high = sorted(np.float64(nodata * factor) for factor in (1 - 1e-5, 1 + 1e-5))
    return (values >= low) & (values <= high)


def _is_implicit_nodata(values: np.ndarray) -> np.ndarray:
    """Mask NaN, infinity and the limits of float32, which GIS tools write as nodata."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool)
    return ~(np.abs(values) < np.float32(3.4e38))


def from_array(
    array: object, name: str, has_alpha: bool | None = False, nodata: float | None = None
) -> RasterImage:
    """Validate an array and wrap it in an image.

    Args:
        array: (height, width) or (height, width, bands) integers or floats, optionally masked.
        name: The image's name in error messages.
        has_alpha: Whether the last band is alpha. None means that it is for 2 or 4 bands.
        nodata: The pixel value that marks missing data.

    Returns:
        The image, in native byte order.

    Raises:
        InputError: The dtype, shape or size is not supported.
    """
    pixels = np.asarray(array)
    if pixels.dtype.kind not in "uif":
        raise InputError(f"{name} must be an array of integers or floats, not of {pixels.dtype}")
    if pixels.ndim not in (2, 3):
        raise InputError(f"{name} has shape {pixels.shape}; expected height x width (x channels)")
    pixels = ensure_channel_axis(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))
    check_size(name, *pixels.shape)
    mask = (
        ensure_channel_axis(np.ma.getmaskarray(np.ma.asarray(array)))
        if np.ma.is_masked(array)
        else None
    )
    if has_alpha or (has_alpha is None and pixels.shape[-1] in (2, 4)):
        mask = None if mask is None else mask[..., :-1]
        return RasterImage(pixels[..., :-1], name, pixels[..., -1:], nodata=nodata, mask=mask)
    return RasterImage(pixels, name, nodata=nodata, mask=mask)


def to_array(image: RasterImage, template: object) -> np.ndarray:
    """Convert an image to an array, with any alpha as the last band.

    Args:
        image: An in-memory image.
        template: The array that determines whether the output has a band axis and is masked.

    Returns:
        A (height, width) or (height, width, bands) array.
    """
    pixels = image.with_alpha()
    if isinstance(template, np.ma.MaskedArray):
        mask = np.zeros(pixels.shape, bool)
        if image.mask is not None:
            mask[..., : image.pixels.shape[-1]] = image.mask
        pixels = np.ma.MaskedArray(pixels, mask, fill_value=template.fill_value)
    return pixels if np.ndim(np.asarray(template)) == 3 else pixels[..., 0]


def check_same_size(first: RasterImage, second: RasterImage) -> None:
    """Check that two images have the same height and width.

    Args:
        first: The reference image.
        second: The image to compare.

    Raises:
        InputError: The sizes differ.
    """
    if first.size != second.size:
        raise InputError(
            f"{second.name} is {second.dimensions} but {first.name} is {first.dimensions}; "
            "they must have the same size"
        )


def _build_extent_error(
    first: RasterImage, second: RasterImage, problem: str = "have different extents"
) -> InputError:
    return InputError(
        f"{first.name} and {second.name} {problem}; "
        "reproject them to the same extent and coordinate system, for example with gdalwarp"
    )


def _map_pixels(pixels: np.ndarray, source: Georeference, destination: Georeference) -> np.ndarray:
    """Map rows of (column, row) from the source raster to the destination raster."""
    if source.matrix is None or destination.matrix is None or source.crs != destination.crs:
        from keras_mmunfold.image.projection import project_pixels

        return project_pixels(pixels, source, destination)
    coordinates = pixels @ source.matrix[:, :2].T + (source.matrix[:, 2] - destination.matrix[:, 2])
    return np.linalg.solve(destination.matrix[:, :2], coordinates.T).T


def compute_relative_transform(target: RasterImage, guide: RasterImage) -> np.ndarray | None:
    """Register a target to its guide from their metadata.

    Args:
        target: The image whose pixels are mapped.
        guide: The image whose pixels define the output coordinates.

    Returns:
        The 2x3 scale and translation from target to guide pixel centers. Unless both images are
        georeferenced, this is `target.guide_transform`, which may be None.

    Raises:
        InputError: The extents do not overlap, or a scale and translation leave an error of more
            than one target pixel.
    """
    if not (target.geo and guide.geo):
        return target.guide_transform
    target_size = np.array(target.size[::-1])
    pixels = np.indices((5, 5)).reshape(2, -1).T / 4 * target_size - 0.5
    guide_pixels = _map_pixels(pixels, target.geo, guide.geo)
    overlap_start, footprint_end = np.maximum(guide_pixels.min(0), -0.5), guide_pixels.max(0)
    if not (
        np.minimum(footprint_end, np.array(guide.size[::-1]) - 0.5) - overlap_start >= 0.5
    ).all():
        raise _build_extent_error(target, guide)
    scale, offset = np.transpose([np.polyfit(pixels[:, k], guide_pixels[:, k], 1) for k in (0, 1)])
    if not (np.abs(pixels * scale + offset - guide_pixels) <= scale).all():
        raise _build_extent_error(
            target, guide, "have grids that are rotated, mirrored or distorted"
        )
    return np.column_stack([np.diag(scale), offset]).round(11) + 0.0


def check_same_extent(first: RasterImage, second: RasterImage) -> None:
    """Check that two images have the same extent, if both are georeferenced.

    Args:
        first: The reference image.
        second: The image to compare.

    Raises:
        InputError: The corners differ by more than one pixel of `first`.
    """
    if (
        first.geo
        and second.geo
        and (matrix := compute_relative_transform(first, second)) is not None
    ):
        corners = np.array([[-0.5, -0.5, 1], [first.size[1] - 0.5, first.size[0] - 0.5, 1]])
        corner_errors = corners @ (matrix - make_resize_matrix(first.size, second.size)).T
        if (np.abs(corner_errors) > 1.001 * np.diag(matrix)).any():
            raise _build_extent_error(first, second)


def with_nodata(image: RasterImage, nodata: float) -> RasterImage:
    """Set the nodata value. Pixels that have the file's nodata value are converted to it.

    Args:
        image: An in-memory or lazy image.
        nodata: The new nodata value.

    Returns:
        A copy of the image.

    Raises:
        InputError: The image's dtype cannot represent `nodata`.
    """
    dtype, file_nodata = image.pixels.dtype, image.nodata
    if dtype.kind != "f" and not (
        np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max and nodata % 1 == 0
    ):
        raise InputError(
            f"{image.name} has dtype {dtype}, which cannot represent nodata={nodata:g}"
        )
    if file_nodata is None or file_nodata == nodata:
        return replace(image, nodata=nodata)
    pixels = map_lazy_plane(
        image.pixels, lambda x: np.where(is_nodata(x, file_nodata), dtype.type(nodata), x)
    )
    return replace(image, pixels=pixels, nodata=nodata)


def mark_fused(image: RasterImage) -> RasterImage:
    """Tag an image as an output of `fuse`.

    Args:
        image: The fusion result.

    Returns:
        A copy with `tags.fused` set.
    """
    return replace(image, tags=replace(image.tags, fused=True))


def select_output_georeference(target: RasterImage, guide: RasterImage) -> Georeference | None:
    """Select the georeference of an output that has the guide's size.

    Args:
        target: The input whose extent the output covers.
        guide: The fallback, if the target is not georeferenced.

    Returns:
        The georeference, or None if neither image has one.
    """
    if target.geo and target.size != guide.size:
        return target.geo.with_size(target.size, guide.size)
    return target.geo or guide.geo
