"""Writes a tiled, compressed GeoTIFF incrementally, through rasterio."""

import base64
import errno
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioIOError
from rasterio.windows import Window

from keras_mmunfold.image.metadata import BandMetadata
from keras_mmunfold.image.projection import build_profile, configure_gdal
from keras_mmunfold.image.raster_image import RasterImage, is_nodata
from keras_mmunfold.io.gdal import open_dataset
from keras_mmunfold.io.tiff import append_tiff_tags

_Tiles = Iterable[tuple[tuple[slice, slice], RasterImage]]
_Blocks = Iterator[tuple[Window, np.ndarray, np.ndarray]]
_BLOCK_SIZE = 256  # The height and width of a GeoTIFF block, in pixels.
_RGB = ("red", "green", "blue")


def _split_into_blocks(span: slice, length: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each block that `span` intersects along an axis of `length` pixels.

    An item is the block, the intersection relative to the block, and the same relative to `span`.
    """
    for block_start in range(span.start - span.start % _BLOCK_SIZE, span.stop, _BLOCK_SIZE):
        block_stop = block_start + _BLOCK_SIZE
        start, stop = max(block_start, span.start), min(block_stop, span.stop)
        yield (
            slice(block_start, min(block_stop, length)),
            slice(start - block_start, stop - block_start),
            slice(start - span.start, stop - span.start),
        )


def _assemble_blocks(tiles: _Tiles, size: tuple[int, int]) -> _Blocks:
    """Yield each block with its nodata mask once complete. GDAL would store a partial one twice."""
    pending: dict[tuple[int, int], tuple[np.ndarray, np.ndarray, int]] = {}
    for (rows, columns), tile in tiles:
        pixels = tile.with_alpha()
        for (y, block_y, tile_y), (x, block_x, tile_x) in product(
            _split_into_blocks(rows, size[0]), _split_into_blocks(columns, size[1])
        ):
            shape = y.stop - y.start, x.stop - x.start
            block, nodata_mask, missing_count = pending.pop((y.start, x.start), None) or (
                np.empty((*shape, pixels.shape[-1]), pixels.dtype),
                np.zeros(shape, bool),
                shape[0] * shape[1],
            )
            block[block_y, block_x] = pixels[tile_y, tile_x]
            if tile.mask is not None:
                nodata_mask[block_y, block_x] = tile.mask[tile_y, tile_x].any(-1)
            if missing_count := missing_count - nodata_mask[block_y, block_x].size:
                pending[y.start, x.start] = block, nodata_mask, missing_count
            else:
                yield Window.from_slices(y, x), block, nodata_mask


def _list_output_bands(template: RasterImage) -> list[BandMetadata]:
    band_count = template.pixels.shape[-1]
    colors = {1: ("gray",), 3: _RGB}.get(band_count, ["undefined"] * band_count)
    bands = template.bands or [BandMetadata(color_interpretation=color) for color in colors]
    return [*bands, *[BandMetadata(color_interpretation="alpha")] * (template.alpha is not None)]


def _build_creation_options(template: RasterImage, size: tuple[int, int]) -> dict[str, Any]:
    bands, dtype = _list_output_bands(template), template.pixels.dtype
    options = {
        "driver": "GTiff",
        "height": size[0],
        "width": size[1],
        "count": len(bands),
        "dtype": np.float32 if dtype == np.float16 else dtype,
        "nodata": template.nodata,
        "photometric": "rgb"
        if tuple(band.color_interpretation for band in bands[:3]) == _RGB
        else "minisblack",
        "tiled": True,
        "blockxsize": _BLOCK_SIZE,
        "blockysize": _BLOCK_SIZE,
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 3 if dtype.kind == "f" else 2,
        "bigtiff": "if_safer",
    }
    return options | (build_profile(template.geo) if template.geo else {})


def _write_metadata(dataset: Any, template: RasterImage) -> None:
    bands, tags = _list_output_bands(template), template.tags
    dataset.colorinterp = [ColorInterp[band.color_interpretation] for band in bands]
    dataset.descriptions = [band.name for band in bands]
    dataset.units = [band.unit for band in bands]
    dataset.scales = [band.scale for band in bands]
    dataset.offsets = [band.offset for band in bands]
    for index, band in enumerate(bands, 1):
        for domain, items in band.items.items():
            dataset.update_tags(index, domain, **items)
    items = dict(tags.items)
    if template.geo and template.geo.points is not None:
        # Under PixelIsPoint, GDAL 3.12 adds half a pixel to control points on writing and again
        # on reading. The default, PixelIsArea, stores the same positions without a shift.
        items.pop("AREA_OR_POINT", None)
    dataset.update_tags(**items)
    if template.icc:
        profile = base64.b64encode(template.icc).decode()
        dataset.update_tags(ns="COLOR_PROFILE", SOURCE_ICC_PROFILE=profile)


def _compute_checksum(block: np.ndarray, valid_mask: np.ndarray | None) -> int:
    mask = b"" if valid_mask is None or valid_mask.all() else np.packbits(valid_mask).tobytes()
    return zlib.crc32(mask, zlib.crc32(block.data))


def _write_blocks(dataset: Any, blocks: _Blocks) -> dict[Window, int]:
    """Write the blocks and their masks, and return the checksum of each."""
    checksums, unmasked_windows = {}, []
    for window, block, nodata_mask in blocks:
        if dataset.nodata is not None:  # Readers compare exactly, and the tag may be rounded.
            block[is_nodata(block, dataset.nodata)] = dataset.nodata
        bands = np.ascontiguousarray(np.moveaxis(block, -1, 0), dataset.dtypes[0])
        dataset.write(bands, window=window)
        if nodata_mask.any():
            dataset.write_mask(~nodata_mask, window)
        else:
            unmasked_windows.append(window)
        checksums[window] = _compute_checksum(bands, ~nodata_mask)
    if len(unmasked_windows) < len(checksums):  # The file has a mask, which must cover every block.
        for window in unmasked_windows:
            dataset.write_mask(np.ones((window.height, window.width), bool), window)
    return checksums


def _verify_checksums(path: Path, checksums: dict[Window, int]) -> bool:
    """Read the file back, because GDAL only logs a write that fails while it closes a file."""
    with open_dataset(path, "r", driver="GTiff") as dataset:
        has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        for window, checksum in checksums.items():
            valid_mask = dataset.read_masks(1, window=window) if has_mask else None
            if _compute_checksum(dataset.read(window=window), valid_mask) != checksum:
                return False
    return True


def write_geotiff(
    path: Path,
    template: RasterImage,
    size: tuple[int, int],
    tiles: _Tiles,
) -> None:
    """Write a GeoTIFF from tiles, and verify it.

    Args:
        path: The output file.
        template: The image that provides the dtype, bands and metadata.
        size: The output's (height, width) in pixels.
        tiles: ((rows, columns), image) pairs, in any order, that cover each pixel exactly once.

    Raises:
        OSError: If writing fails, or the file does not match the checksums of its blocks.
    """
    is_complete = False
    with (
        suppress(RasterioIOError),
        configure_gdal(GDAL_PAM_ENABLED="NO", GDAL_TIFF_INTERNAL_MASK="YES"),
    ):
        with open_dataset(path, "w", **_build_creation_options(template, size)) as dataset:
            _write_metadata(dataset, template)
            checksums = _write_blocks(dataset, _assemble_blocks(tiles, size))
        is_complete = _verify_checksums(path, checksums)
    with path.open("r+b" if is_complete else "ab") as file:
        if not is_complete:
            file.write(bytes(2**16))  # Raises the underlying error, such as ENOSPC.
            file.flush()
            raise OSError(errno.EIO, "the GeoTIFF was written incompletely")
        append_tiff_tags(file, template, size)
