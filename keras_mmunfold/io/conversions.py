"""Converts a file's pixel layout to `RasterImage`'s: alpha, orientation, bands and bit depth."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.layout import Layout, LayoutCandidates, classify_band, infer_layouts
from keras_mmunfold.image.metadata import BandMetadata
from keras_mmunfold.image.raster_image import (
    MAX_BANDS,
    RasterImage,
    check_same_extent,
    check_same_size,
    check_size,
    compute_relative_transform,
    create_lazy_plane,
    map_lazy_plane,
)
from keras_mmunfold.image.values import get_full_scale, saturate_cast

_MIN_OPACITY = 1e-6  # A fraction of full scale. Avoids division by zero at transparent pixels.
# (transpose, flip_rows, flip_columns) by EXIF orientation, applied in that order.
_ORIENTATION_OPERATIONS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other orientation is its own inverse.
_UINT8_TO_UINT16_GAIN = 257  # 65535 / 255.
# Float pixels count as normalized if at least half of a sample is in this range (full scale is 1).
_MIN_NORMALIZED_VALUE, _MAX_NORMALIZED_VALUE = -0.1, 1.1
_RANGE_SAMPLE_SIZE = 16  # The maximum height and width of that sample, in pixels.


def is_plausible_alpha(values: np.ndarray) -> bool:
    """Check a band that a file labels as alpha against its values.

    Args:
        values: The band's values, or a sample of them.

    Returns:
        Whether their distribution is consistent with the label.
    """
    return classify_band(values) != "data"


def unpremultiply_alpha(image: RasterImage) -> RasterImage:
    """Convert premultiplied alpha to straight alpha.

    Args:
        image: An image with premultiplied alpha, or without alpha.

    Returns:
        The image divided by its opacity, in the same dtype. Lazy planes stay lazy.
    """
    pixels, alpha = image.pixels, image.alpha
    if alpha is None:
        return image

    def read_window(rows: slice, columns: slice) -> np.ndarray:
        opacity = np.asarray(alpha[rows, columns], np.float32) / get_full_scale(pixels.dtype)
        return saturate_cast(
            pixels[rows, columns] / np.maximum(opacity, _MIN_OPACITY), pixels.dtype
        )

    if isinstance(pixels, np.ndarray):
        return replace(image, pixels=read_window(slice(None), slice(None)))
    return replace(image, pixels=create_lazy_plane(pixels.shape, pixels.dtype, read_window))


def convert_palette(colors: np.ndarray) -> np.ndarray:
    """Convert a palette to a lookup table.

    Args:
        colors: (entries, 3) RGB values in [0, 255].

    Returns:
        (entries, 3) uint8, or (entries, 1) if every entry is gray.
    """
    colors = colors.astype(np.uint8)
    return colors[:, :1] if (colors == colors[:, :1]).all() else colors


def orient_plane(plane: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip a plane as an EXIF orientation specifies.

    Args:
        plane: A (height, width, bands) array or lazy plane, in stored pixel order.
        orientation: The EXIF or TIFF orientation, 1 to 8. An invalid value is treated as 1.

    Returns:
        The upright plane, which is lazy if `plane` is.
    """
    transpose, flip_rows, flip_columns = _ORIENTATION_OPERATIONS.get(
        orientation, _ORIENTATION_OPERATIONS[1]
    )
    if isinstance(plane, np.ndarray):
        plane = plane.swapaxes(0, 1) if transpose else plane
        return np.ascontiguousarray(plane[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1])
    height, width = plane.shape[1::-1] if transpose else plane.shape[:2]

    def read_window(rows: slice, columns: slice) -> np.ndarray:
        if flip_rows:
            rows = slice(height - rows.stop, height - rows.start, rows.step)
        if flip_columns:
            columns = slice(width - columns.stop, width - columns.start, columns.step)
        return orient_plane(
            plane[columns, rows] if transpose else plane[rows, columns], orientation
        )

    return create_lazy_plane((height, width, plane.shape[2]), plane.dtype, read_window)


def apply_orientation(image: RasterImage, orientation: int) -> RasterImage:
    """Apply an EXIF orientation to an image's planes, georeference and resolution.

    Args:
        image: An image in stored pixel order.
        orientation: The EXIF or TIFF orientation, 1 to 8. An invalid value is treated as 1.

    Returns:
        The upright image. Each pixel keeps its map coordinates.
    """
    if orientation == 1 or orientation not in _ORIENTATION_OPERATIONS:
        return image
    transpose, flip_rows, flip_columns = _ORIENTATION_OPERATIONS[orientation]
    image = image.with_planes(
        {name: orient_plane(plane, orientation) for name, plane in image.get_planes().items()}
    )
    geo, tags, transposed_pixels = image.geo, image.tags, image.transposed_pixels
    if geo:  # GDAL ignores the orientation, so a georeference describes the stored pixels.
        flips = np.array([flip_columns, flip_rows])
        offsets = flips * (np.array(image.size[::-1]) - 1)
        geo = geo.swap_axes() if transpose else geo
        geo = geo.compose_transform(np.column_stack([np.diag(1.0 - 2 * flips), offsets]))
    if transpose and tags.dpi:
        tags = replace(tags, dpi=(tags.dpi[1], tags.dpi[0]))
    if transposed_pixels is not None:
        transposed_pixels = orient_plane(transposed_pixels, orientation)
    return replace(
        image, geo=geo, tags=tags, transposed_pixels=transposed_pixels, orientation=int(orientation)
    )


def _invert_orientation(image: RasterImage) -> RasterImage:
    inverse = _INVERSE_ORIENTATIONS.get(image.orientation, image.orientation)
    return replace(apply_orientation(image, inverse), orientation=1)


def match_orientations(target: RasterImage, guide: RasterImage) -> tuple[RasterImage, RasterImage]:
    """Revert a georeferenced pair to stored pixel order if its upright grids are not parallel.

    Args:
        target: The upright target image.
        guide: The upright guide image.

    Returns:
        (target, guide), both unchanged or both in stored pixel order.
    """
    if target.orientation != guide.orientation:
        try:
            compute_relative_transform(target, guide)
        except InputError:
            return _invert_orientation(target), _invert_orientation(guide)
    return target, guide


def _list_layouts(image: RasterImage) -> list[tuple[Layout, np.ndarray]]:
    """List each possible layout of the file's array with its pixels, the reader's default first."""
    pixels, transposed = image.pixels, image.transposed_pixels
    default = Layout.from_shape(pixels.shape)
    if transposed is None or transposed.shape[-1] > MAX_BANDS:
        return [(default, pixels)]
    alternative = Layout.from_shape(transposed.shape)
    if transposed.shape == (*pixels.shape[1:], pixels.shape[0]):
        return [(default, pixels), (alternative._replace(band_axis=0), transposed)]
    return [(default._replace(band_axis=0), pixels), (alternative, transposed)]


def infer_band_axes(target: RasterImage, guide: RasterImage) -> tuple[RasterImage, RasterImage]:
    """Infer the band axis from a pair's shapes, for files that do not declare it.

    Args:
        target: The target image, whose `transposed_pixels` is its alternative layout, if any.
        guide: The guide image, likewise.

    Returns:
        (target, guide) with bands last and without `transposed_pixels`.

    Raises:
        InputError: If the band axis is ambiguous.
    """
    target_pixels, guide_pixels = dict(_list_layouts(target)), dict(_list_layouts(guide))
    target_layout, guide_layout = infer_layouts(
        LayoutCandidates(
            target.name,
            list(target_pixels),
            target_pixels.get,
            [] if target.nodata is None else [target.nodata],
        ),
        LayoutCandidates(
            guide.name,
            list(guide_pixels),
            guide_pixels.get,
            [] if guide.nodata is None else [guide.nodata],
        ),
        "save it as a TIFF with planarconfig='contig' (bands last) or 'separate' (bands first)",
    )
    return (
        replace(target, pixels=target_pixels[target_layout], transposed_pixels=None),
        replace(guide, pixels=guide_pixels[guide_layout], transposed_pixels=None),
    )


def _list_named_bands(image: RasterImage) -> list[BandMetadata]:
    bands = image.bands or [BandMetadata()] * image.pixels.shape[-1]
    default_name = Path(image.name).stem
    return [
        replace(band, name=band.name or default_name, color_interpretation="undefined")
        for band in bands
    ]


def concatenate_bands(images: Sequence[RasterImage]) -> RasterImage:
    """Concatenate images along the band axis, such as the files of a Sentinel-2 or Landsat scene.

    Args:
        images: One or more images of the same size and extent.

    Returns:
        The only image, or a lazy image with the first one's metadata. An unnamed band takes its
        file's stem as its name. Differing nodata values become a per-band mask.

    Raises:
        InputError: If the sizes or extents differ, or the result exceeds the size limits.
    """
    first = images[0]
    if len(images) == 1:
        return first
    for image in images[1:]:
        check_same_size(first, image)
        check_same_extent(first, image)
    bands = tuple(band for image in images for band in _list_named_bands(image))
    shape = *first.size, len(bands)
    dtype = np.result_type(*(image.pixels.dtype for image in images))
    check_size(first.name, *shape, windowed=True)

    def read_pixels(rows: slice, columns: slice) -> np.ndarray:
        return np.dstack([image.pixels[rows, columns] for image in images])

    def read_nodata_mask(rows: slice, columns: slice) -> np.ndarray:
        return np.dstack([image.read_window(rows, columns).get_nodata_mask() for image in images])

    pixels = create_lazy_plane(shape, dtype, read_pixels)
    result = RasterImage(
        pixels,
        first.name,
        geo=first.geo,
        bands=bands,
        tags=first.tags,
        orientation=first.orientation,
    )
    # Compare as strings, so that NaN equals NaN.
    if all(
        str(image.nodata) == str(first.nodata) and len(image.get_planes()) == 1 for image in images
    ):
        return replace(result, nodata=first.nodata)
    return replace(result, mask=create_lazy_plane(shape, bool, read_nodata_mask))


def _rescale_to_dtype(image: RasterImage, dtype: np.dtype) -> RasterImage:
    """Map full scale to that of `dtype`. Band scales compensate, so physical values are kept."""
    gain = get_full_scale(dtype) / get_full_scale(image.pixels.dtype)

    def apply_gain(values: np.ndarray) -> np.ndarray:
        if gain == _UINT8_TO_UINT16_GAIN:
            return np.multiply(values, _UINT8_TO_UINT16_GAIN, dtype=dtype)
        with np.errstate(over="ignore"):
            return saturate_cast(np.nan_to_num(np.multiply(values, gain, dtype=np.float32)), dtype)

    return replace(
        image,
        pixels=map_lazy_plane(image.pixels, apply_gain),
        alpha=None if image.alpha is None else map_lazy_plane(image.alpha, apply_gain),
        nodata=None if image.nodata is None else image.nodata * gain,
        bands=tuple(replace(band, scale=band.scale / gain) for band in image.bands),
        gain=gain,
    )


def promote_bit_depth(image: RasterImage, bit_depth: int) -> RasterImage:
    """Widen an input so that its result is not quantized more coarsely than the output.

    Args:
        image: The input image.
        bit_depth: The output's bits per sample, 8 or 16.

    Returns:
        `image`, converted to uint16 if it is uint8 and `bit_depth` is 16.

    Raises:
        InputError: If `image` is neither uint8, uint16, nor floats mostly within [0, 1].
    """
    dtype = image.pixels.dtype
    if dtype.kind == "f":
        sample = image.read_window(
            *(slice(0, length, -(-length // _RANGE_SAMPLE_SIZE)) for length in image.size)
        )
        values = sample.pixels[~sample.get_nodata_mask()]
        is_out_of_range = (values < _MIN_NORMALIZED_VALUE) | (values > _MAX_NORMALIZED_VALUE)
        if 2 * np.count_nonzero(is_out_of_range) <= values.size:
            return image
    elif dtype in (np.uint8, np.uint16):
        is_too_narrow = bit_depth > 8 * dtype.itemsize
        return _rescale_to_dtype(image, np.dtype(np.uint16)) if is_too_narrow else image
    raise InputError(
        f"{image.name} has {dtype} measurements, which --bit-depth would clip; omit --bit-depth"
    )


def convert_bit_depth(image: RasterImage, bit_depth: int) -> RasterImage:
    """Convert an image to an unsigned integer dtype, preserving zero and full scale.

    Args:
        image: An image in memory.
        bit_depth: The bits per sample, 8 or 16.

    Returns:
        The converted image. Nodata becomes a mask, since valid values may now equal it.
    """
    if image.pixels.dtype == (dtype := np.dtype(f"uint{bit_depth}")):
        return image
    mask = image.get_nodata_mask() if image.has_nodata() else None
    return _rescale_to_dtype(replace(image, nodata=None, mask=mask), dtype)
