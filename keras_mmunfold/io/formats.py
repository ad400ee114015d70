"""Reads and writes images by dispatching to the codec for each format.

An output format that would lose pixel values or metadata is rejected before anything is written.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import cv2
import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.raster_image import RasterImage, check_size, fits_memory
from keras_mmunfold.image.values import get_full_scale
from keras_mmunfold.io.atomic import create_atomic_path, open_atomic_file
from keras_mmunfold.io.identification import (
    JPEG_SUFFIXES,
    TIFF_SUFFIXES,
    detect_format,
    has_sidecar,
    translate_decoder_errors,
)
from keras_mmunfold.io.tags import (
    MAX_EXIF_BYTES,
    build_exif,
    describe_png_only_color,
    resolve_icc_profile,
)

Reader = Callable[[Path], RasterImage]

# Codecs are named as "module:function" in this package, so each library is imported on first use.
_PHOTO_FORMATS = ("Png", "Jpeg", "WebP", "Bmp", "Avif")
_READERS = dict.fromkeys(_PHOTO_FORMATS, "photo:read_photo") | {
    "HEIF": "camera:read_heif",
    "RAW": "camera:read_raw",
    "TIFF": "tiff:read_tiff",
    "NumPy": "array_files:read_npy",
    "MATLAB": "array_files:read_matlab",
    "Netpbm": "photo:read_netpbm",
    "Radiance": "photo:read_radiance",
    "GDAL": "gdal:read_raster",
}
_FUSION_TAG_READERS = dict.fromkeys(_PHOTO_FORMATS, "photo:is_fused_photo") | {
    "TIFF": "tiff:is_fused_tiff",
    "NumPy": "array_files:is_fused_npy",
}
_COLOR_READERS = {"HEIF": "camera:read_heif_color_chunks", "Avif": "photo:read_photo_color_chunks"}
_WRITERS = {
    ".png": "photo:write_png",
    ".webp": "photo:write_webp",
    ".npy": "array_files:write_npy",
    **dict.fromkeys(JPEG_SUFFIXES, "photo:write_jpeg"),
    **dict.fromkeys(TIFF_SUFFIXES, "tiff:write_tiff"),
}


@dataclass(frozen=True)
class _FormatCapabilities:
    """The limits of an output format other than TIFF. None means unrestricted."""

    dtypes: tuple[str, ...] | None = None
    band_counts: tuple[int, ...] | None = None
    supports_alpha: bool = True
    max_size: int = 2**31 - 1  # Height or width, in pixels.
    max_metadata_bytes: int = 2**31 - 1  # Applies to EXIF, XMP and IPTC separately.


_JPEG_CAPABILITIES = _FormatCapabilities(
    ("uint8",), (1, 3), supports_alpha=False, max_size=65500, max_metadata_bytes=MAX_EXIF_BYTES
)
_CAPABILITIES = {
    ".png": _FormatCapabilities(("uint8", "uint16"), (1, 3), max_size=10**6),
    **dict.fromkeys(JPEG_SUFFIXES, _JPEG_CAPABILITIES),
    ".webp": _FormatCapabilities(("uint8",), (3,), max_size=16383),
    ".npy": _FormatCapabilities(),
}


def _load_codec(name: str) -> Callable[..., Any]:
    return resolve_name(f"{__package__}.{name}")


def open_image(path: str | PathLike[str], white_balance: list[float] | None = None) -> RasterImage:
    """Open an image in the format that its content indicates.

    Args:
        path: The image file.
        white_balance: The RGBG gains for a camera RAW file, or None for those in the file.

    Returns:
        The upright image. A GDAL raster has lazy planes, which are read one window at a time.

    Raises:
        InputError: If the file cannot be decoded or exceeds the size limits.
    """
    with translate_decoder_errors(path := Path(path)):
        file_format = detect_format(path)
        read = _load_codec(_READERS[file_format])
        return read(path, white_balance) if file_format == "RAW" else read(path)


def read_image(path: str | PathLike[str], white_balance: list[float] | None = None) -> RasterImage:
    """Read an image into memory.

    Args:
        path: The image file.
        white_balance: The RGBG gains for a camera RAW file, or None for those in the file.

    Returns:
        The upright image, (height, width, bands) in the file's dtype.

    Raises:
        InputError: If the file cannot be decoded or exceeds the size limits.
    """
    return open_image(path, white_balance).load()


def is_radiometric(path: Path) -> bool:
    """Check the header for a FLIR radiometric JPEG.

    Args:
        path: An input file.

    Returns:
        Whether it is one. An unreadable file gives False, and raises its error when it is read.
    """
    with suppress(InputError, OSError), translate_decoder_errors(path):
        return detect_format(path) == "Jpeg" and _load_codec("camera:has_flir_records")(path)
    return False


def open_target(path: Path, read: Reader = open_image) -> RasterImage:
    """Open a target image, which for a FLIR JPEG is its temperatures, not their rendering.

    Args:
        path: The target file.
        read: The reader for every other format.

    Returns:
        `read(path)`, or the temperatures in degrees Celsius.
    """
    return _load_codec("camera:read_temperatures")(path) if is_radiometric(path) else read(path)


def build_stack_reader(paths: Sequence[Path]) -> Reader:
    """Build a reader that develops all RAW frames of a stack with one white balance.

    Args:
        paths: The frames of the stack, in any formats.

    Returns:
        `read_image`, bound to the median white balance if there are RAW frames.
    """
    if raw_paths := [path for path in paths if path.is_file() and detect_format(path) == "RAW"]:
        white_balance = _load_codec("camera:compute_common_white_balance")(raw_paths)
        return partial(read_image, white_balance=white_balance)
    return read_image


def read_concurrently(paths: Sequence[Path], read: Reader = read_image) -> list[RasterImage]:
    """Read images in a thread pool, because decoding dominates the run time for small inputs.

    Args:
        paths: The image files, few enough to be in memory together.
        read: The reader to call on each path.

    Returns:
        The images, in the order of `paths`.
    """
    with ThreadPoolExecutor(cv2.getNumThreads()) as pool:
        return list(pool.map(read, paths))


def list_dataset_files(path: Path) -> set[Path]:
    """List the files that an image is read from.

    Args:
        path: The image file.

    Returns:
        `path`, and for a GDAL dataset also its VRT sources, overviews and masks.
    """
    with translate_decoder_errors(path):
        if detect_format(path) == "GDAL":
            return _load_codec("gdal:list_local_files")(path)
        return {path}


def is_fused(path: Path) -> bool:
    """Check whether `fuse` wrote a file. Only the header is read.

    Args:
        path: The image file.

    Returns:
        Whether it has the fusion software tag.
    """
    with translate_decoder_errors(path):
        codec_name = _FUSION_TAG_READERS.get(detect_format(path))
        return codec_name is not None and _load_codec(codec_name)(path)


def is_tiff(path: Path) -> bool:
    """Check an output path for a TIFF suffix.

    Args:
        path: The output file, which need not exist.

    Returns:
        Whether its suffix, in any letter case, selects TIFF.
    """
    return path.suffix.lower() in TIFF_SUFFIXES


def requires_geotiff(path: Path, image: RasterImage, size: tuple[int, int]) -> bool:
    """Check whether an output must be written window by window through GDAL.

    Args:
        path: The output file.
        image: The template that provides the output's bands and metadata.
        size: The output's (height, width) in pixels.

    Returns:
        Whether it is a TIFF that has GDAL metadata or a mask, or is too large for memory.
    """
    has_gdal_metadata = image.geo or image.bands or image.nodata is not None
    band_count = image.pixels.shape[-1]
    return is_tiff(path) and bool(
        has_gdal_metadata or image.mask is not None or not fits_memory(*size, band_count)
    )


def is_writable_suffix(suffix: str) -> bool:
    """Check whether a suffix selects an output format.

    Args:
        suffix: A suffix with its dot, in any letter case.

    Returns:
        Whether there is a writer for it.
    """
    return suffix.lower() in _WRITERS


def find_required_suffix(path: Path) -> str | None:
    """Find the only output suffix that preserves an input's metadata.

    Args:
        path: The input file.

    Returns:
        ".png" or ".tif", or None if several formats preserve it. An unreadable input gives None,
        and raises its error when it is processed.
    """
    with suppress(InputError, OSError), translate_decoder_errors(path):
        file_format = detect_format(path)
        if file_format in _COLOR_READERS:
            chunks = _load_codec(_COLOR_READERS[file_format])(path)
            return ".png" if describe_png_only_color(chunks) else None
        if file_format in _PHOTO_FORMATS and has_sidecar(path):
            image = open_image(path)
            return ".tif" if requires_geotiff(path.with_suffix(".tif"), image, image.size) else None
    return None


def check_suffix(path: Path) -> None:
    """Reject an output path whose suffix has no writer.

    Args:
        path: The output file.

    Raises:
        InputError: If the suffix is unsupported.
    """
    if not is_writable_suffix(path.suffix):
        raise InputError(f"{path} must end in one of .png, .jpg, .webp, .tif, .npy")


def _uses_icc_only(path: Path) -> bool:
    """Whether the format can declare a color space only through an ICC profile."""
    return path.suffix.lower() not in (".png", ".npy")


def _has_band_scale(image: RasterImage) -> bool:
    """Whether the input declared a scale or offset, apart from the bit depth conversion's gain."""
    return any(band.offset or not math.isclose(band.scale * image.gain, 1) for band in image.bands)


def check_format(path: Path, image: RasterImage, size: tuple[int, int] | None = None) -> None:
    """Reject an output format that cannot store an image without loss.

    Args:
        path: The output file, whose suffix selects the format.
        image: The image, or a template with its dtype, bands and metadata.
        size: The output's (height, width) in pixels. Defaults to that of `image`.

    Raises:
        InputError: If the size, dtype, bands, alpha, mask or metadata exceed the format's limits.
    """
    size, dtype, band_count = size or image.size, image.pixels.dtype.name, image.pixels.shape[-1]
    check_size(path, *size, band_count, windowed=True)
    if _uses_icc_only(path) and (encoding := describe_png_only_color(image.tags.color_chunks)):
        raise InputError(f"{path} cannot hold {encoding}; write a .png instead")
    if (limits := _CAPABILITIES.get(path.suffix.lower())) is None:
        return
    packets = build_exif(image.tags, size), image.tags.xmp or b"", image.tags.iptc or b""
    metadata_bytes = max(map(len, packets))
    is_dtype_unsupported = limits.dtypes and dtype not in limits.dtypes
    conditions = {
        f"{dtype} values": is_dtype_unsupported,
        f"a {band_count}-band image": limits.band_counts and band_count not in limits.band_counts,
        "alpha": image.alpha is not None and not limits.supports_alpha,
        "a mask": image.mask is not None,
        "map coordinates": image.geo is not None,
        "a band scale or offset": _has_band_scale(image),
        "a nodata value": image.nodata is not None and not np.isnan(image.nodata),
        f"{metadata_bytes} bytes of metadata": metadata_bytes > limits.max_metadata_bytes,
        f"a height or width above {limits.max_size} pixels": max(size) > limits.max_size,
        "an image above the in-memory size limit": not fits_memory(*size, band_count),
    }
    if unsupported := [feature for feature, is_unsupported in conditions.items() if is_unsupported]:
        hint = ", or pass --bit-depth 8" if is_dtype_unsupported and dtype == "uint16" else ""
        raise InputError(
            f"{path} cannot hold {' or '.join(unsupported)}; write a .tif instead{hint}"
        )


def _encode_mask(path: Path, image: RasterImage) -> RasterImage:
    """Express the mask as a nodata value, NaN or alpha, if the image and the format allow it."""
    pixels, alpha, mask = image.pixels, image.alpha, image.mask
    if mask is None or not mask.any():
        return replace(image, mask=None)
    is_npy = path.suffix.lower() == ".npy"
    if image.nodata is not None or (is_npy and pixels.dtype.kind == "f"):
        fill_value = pixels.dtype.type(np.nan if image.nodata is None else image.nodata)
        return replace(image, pixels=np.where(mask, fill_value, pixels), mask=None)
    if alpha is None and path.suffix.lower() in (".png", ".webp"):
        alpha = np.full((*image.size, 1), get_full_scale(pixels.dtype), pixels.dtype)
    if alpha is None:
        return image
    return replace(image, alpha=np.where(mask.any(-1, keepdims=True), 0, alpha), mask=None)


def write_raster(
    path: Path,
    template: RasterImage,
    size: tuple[int, int],
    tiles: Iterable[tuple[tuple[slice, slice], RasterImage]],
    overwrite: bool = True,
) -> None:
    """Write a GeoTIFF atomically, one tile at a time.

    Args:
        path: The output file.
        template: The image that provides the dtype, bands and metadata.
        size: The output's (height, width) in pixels.
        tiles: ((rows, columns), image) pairs, in any order, that cover each pixel exactly once.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If TIFF cannot store the image without loss.
        OSError: If the file cannot be written.
    """
    check_format(path, template, size)
    encoded_tiles = ((window, _encode_mask(path, tile)) for window, tile in tiles)
    template = replace(template, icc=resolve_icc_profile(template))
    with create_atomic_path(path, overwrite) as temporary_path:
        _load_codec("geotiff:write_geotiff")(temporary_path, template, size, encoded_tiles)


def write_image(path: str | PathLike[str], image: RasterImage, overwrite: bool = True) -> None:
    """Write an image atomically.

    Args:
        path: The output file, whose suffix selects the format.
        image: An image in memory.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If the suffix is unsupported, or the format cannot store `image` without loss.
        OSError: If the file cannot be written.
    """
    path, (height, width) = Path(path), image.size
    check_suffix(path)
    image = _encode_mask(path, image)
    if requires_geotiff(path, image, image.size):
        full_window = slice(0, height), slice(0, width)
        write_raster(path, image, image.size, [(full_window, image)], overwrite)
        return
    check_format(path, image)
    if _uses_icc_only(path):
        image = replace(image, icc=resolve_icc_profile(image))
    with open_atomic_file(path, overwrite) as file:
        _load_codec(_WRITERS[path.suffix.lower()])(file, image)
