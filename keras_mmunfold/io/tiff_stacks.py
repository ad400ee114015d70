"""Reads a multi-page TIFF, such as a microscope's z-stack, one frame at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.layout import has_frame_alpha
from keras_mmunfold.image.raster_image import RasterImage, check_size, from_array
from keras_mmunfold.io.conversions import apply_orientation, unpremultiply_alpha
from keras_mmunfold.io.identification import detect_format, has_sidecar, translate_decoder_errors

if TYPE_CHECKING:
    from tifffile import TiffFile

_PAGE_AXES = "YXS"  # In tifffile's notation: the rows, columns and samples of one page.


@dataclass(frozen=True)
class TiffFrame:
    """One frame of a multi-page TIFF, not yet decoded.

    Attributes:
        path: The TIFF file.
        index: The frame's index in the file.
        series_index: The index of the tifffile series that contains the frame.
        page_indices: Its page in that series, or one page for each of three channels.
    """

    path: Path
    index: int
    series_index: int
    page_indices: tuple[int, ...]


def _open_tiff(path: Path) -> TiffFile:
    import tifffile  # Imported lazily, to shorten the startup for other formats.

    return tifffile.TiffFile(path)


def _is_tiff(path: Path) -> bool:
    return path.is_file() and detect_format(path) == "TIFF"


def _find_full_size_series(tiff: TiffFile) -> dict[int, Any]:
    """Return the series by index, without thumbnails and masks."""
    images = {i: series for i, series in enumerate(tiff.series) if not series.keyframe.is_mask}
    areas = {i: s.keyframe.imagelength * s.keyframe.imagewidth for i, s in images.items()}
    max_area = max(areas.values())
    return {index: series for index, series in images.items() if areas[index] == max_area}


def _get_stack_axis_sizes(series: Any) -> dict[str, int]:
    """Return the size of each axis along which the series has several pages."""
    axes = zip(series.axes, series.shape, strict=True)
    sizes = [(axis, size) for axis, size in axes if axis not in _PAGE_AXES and size > 1]
    # tifffile names every axis that has no metadata Q.
    return {axis if axis != "Q" else f"Q{i}": size for i, (axis, size) in enumerate(sizes)}


def _check_complete(path: Path, tiff: TiffFile) -> None:
    """Reject a truncated file. tifffile only logs pages beyond its end, and omits them."""
    if tiff.is_imagej and tiff.series[0].kind == "generic":
        raise InputError(f"{path} is truncated, or its ImageJ metadata does not match its pages")
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise InputError(f"{path} is truncated after page {len(tiff.pages)}")


def _group_pages(path: Path, series: Any) -> Iterator[tuple[int, ...]]:
    """Return the page indices of each frame of a series."""
    sizes = _get_stack_axis_sizes(series)
    frame_axes, channel_count = sizes.keys() - {"C"}, sizes.get("C", 1)
    is_gray_or_rgb = channel_count == 1 or (channel_count, series.keyframe.ndim) == (3, 2)
    if len(frame_axes) > 1 or not is_gray_or_rgb:
        layout = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        raise InputError(
            f"{path} has the axes {layout}, but a stack has one axis of frames and C=1 or C=3 "
            "channels; save each channel or time point as its own file, or relabel the axis as Z"
        )
    if series.is_multifile or any(page is None for page in series.pages):
        raise InputError(f"{path} has only part of an OME image; save the stack as one file")
    indices = np.arange(np.prod(list(sizes.values()), dtype=int)).reshape(list(sizes.values()))
    if "C" in sizes:
        indices = np.moveaxis(indices, list(sizes).index("C"), -1)
    return map(tuple, indices.reshape(-1, channel_count).tolist())


def list_tiff_frames(path: Path) -> list[TiffFrame]:
    """List the frames of a multi-page TIFF without decoding them.

    Args:
        path: An input path of any format.

    Returns:
        The frames in file order. Empty unless `path` is a TIFF with several frames.

    Raises:
        InputError: If the file is truncated, has several OME images or only part of one, has
            several frame axes, or has a channel count other than 1 or 3.
    """
    if not _is_tiff(path):
        return []
    with translate_decoder_errors(path), _open_tiff(path) as tiff:
        if tiff.pages.first.is_dng:
            return []
        all_series = _find_full_size_series(tiff)
        if (
            len(all_series) > 1
            and tiff.is_ome
            and any(map(_get_stack_axis_sizes, all_series.values()))
        ):
            raise InputError(f"{path} has {len(all_series)} OME images; save each as its own file")
        _check_complete(path, tiff)
        groups = [(i, pages) for i, s in all_series.items() for pages in _group_pages(path, s)]
    frames = [TiffFrame(path, index, *group) for index, group in enumerate(groups)]
    return frames if len(frames) > 1 else []


def is_z_stack(path: Path) -> bool:
    """Check whether a file's metadata declares several focal planes.

    Args:
        path: An input path of any format.

    Returns:
        Whether it is a TIFF with a Z axis longer than 1.
    """
    if not _is_tiff(path):
        return False
    with translate_decoder_errors(path), _open_tiff(path) as tiff:
        return any("Z" in _get_stack_axis_sizes(series) for series in tiff.series)


def _decode_page(series: Any, page_index: int) -> np.ndarray:
    """Decode a page to a (height, width, samples) array."""
    keyframe = series.keyframe
    if series.is_truncated:  # Above 4 GB, ImageJ writes a directory for the first page only.
        pixels = np.array(series.asarray(out="memmap").reshape(-1, *keyframe.shape)[page_index])
    else:
        pixels = series.asarray(key=page_index)
    pixels = np.moveaxis(pixels, [keyframe.axes.index(axis) for axis in "YX"], (0, 1))
    return pixels.reshape(keyframe.imagelength, keyframe.imagewidth, -1)


def read_tiff_frame(frame: TiffFrame) -> RasterImage:
    """Decode one frame, with the same conversions and metadata as `read_tiff`.

    Args:
        frame: An item from `list_tiff_frames`.

    Returns:
        The upright image, named "path[index]".

    Raises:
        InputError: If the frame cannot be decoded or exceeds the size limits.
    """
    from tifffile import EXTRASAMPLE

    from keras_mmunfold.io.tiff import (
        apply_photometric,
        check_photometric,
        has_default_alpha_label,
        read_tiff_tags,
        requires_gdal,
    )

    path, name = frame.path, f"{frame.path}[{frame.index}]"
    with translate_decoder_errors(path), _open_tiff(path) as tiff:
        series = tiff.series[frame.series_index]
        keyframe: Any = series.keyframe
        check_size(name, keyframe.imagelength, keyframe.imagewidth, keyframe.samplesperpixel)
        check_photometric(path, keyframe)
        pixels = np.dstack([_decode_page(series, index) for index in frame.page_indices])
        pixels = apply_photometric(pixels, keyframe)
        alpha_type = keyframe.extrasamples[-1] if keyframe.extrasamples else None
        is_default_label = has_default_alpha_label(series)
        has_alpha = has_frame_alpha(pixels) if is_default_label else bool(alpha_type)
        image = from_array(pixels, name, has_alpha)
        image = replace(image, icc=keyframe.iccprofile, tags=read_tiff_tags(path, keyframe))
        if requires_gdal(tiff) or has_sidecar(path):
            from keras_mmunfold.io.gdal import add_sidecar_metadata

            image = add_sidecar_metadata(image, path)
        if alpha_type == EXTRASAMPLE.ASSOCALPHA:
            image = unpremultiply_alpha(image)
        return apply_orientation(image, keyframe.tags.valueof("Orientation", 1))
