"""Reads GDAL rasters one window at a time, through rasterio.

Every file that a dataset references must be local, so opening a raster makes no network request.
"""

import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import BAD_BAND_ITEM, BandMetadata, Georeference, Tags
from keras_mmunfold.image.projection import PIXEL_CENTER, configure_gdal, reserve_cache
from keras_mmunfold.image.raster_image import (
    RasterImage,
    check_size,
    create_lazy_plane,
    map_lazy_plane,
)
from keras_mmunfold.io.conversions import convert_palette, is_plausible_alpha
from keras_mmunfold.io.identification import IMAGE_SUFFIXES, check_world_file

# Drivers for formats that contain their pixels. The others are network services, or label files
# that may reference one.
_LOCAL_DRIVERS = (
    *("GTiff", "JP2OpenJPEG", "ENVI", "EHdr", "HFA", "NITF", "PCIDSK", "GPKG", "GRIB"),
    *("netCDF", "HDF4", "HDF4Image", "HDF5", "HDF5Image", "BAG", "KEA", "FITS", "VICAR"),
    *("ISIS2", "ISCE", "ROI_PAC", "CEOS", "SAR_CEOS", "FAST", "NDF", "L1B"),
    *("AAIGrid", "GRASSASCIIGrid", "GSAG", "GSBG", "GS7BG", "SAGA", "RST", "RRASTER", "ILWIS"),
    *("PCRaster", "SRTMHGT", "DTED", "USGSDEM", "BT", "HF2", "LAN", "PAux", "GenBin", "RMF"),
    *("PNG", "JPEG", "WEBP", "BMP", "GIF", "PNM", "TGA", "SGI", "EXR", "JPEGXL"),
)
_REMOTE_PATH = re.compile(r"://|/vsi[a-z0-9_]+[/?\\]|^\s*[/\\]{2}", re.IGNORECASE)
_SUBDATASET = re.compile(r'(?:NETCDF|HDF5):"([^"]+)":[\w/ .-]+', re.IGNORECASE)
# XML or JSON, which may describe a network service or a catalog.
_SERVICE_DESCRIPTOR = re.compile(rb'(\xef\xbb\xbf)?\s*(<[?!\w].*</\w+>|\{\s*"\w+"\s*:)', re.DOTALL)
_MAX_VRT_DEPTH = 8  # Levels of nested references.

_ENVI_SCALE_FACTOR_KEY = "reflectance_scale_factor"

_ENVI_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")
_WORLD_FILE_SUFFIX = re.compile(r"\.(\w+w|wld)$", re.IGNORECASE | re.MULTILINE)
_MAX_CHUNK_SAMPLES = 2**22  # Pixels times bands in each chunk of a strided read.
_ALPHA_SAMPLE_ROW_COUNT = 8  # Rows sampled to validate an alpha label.
_GDAL_LOCK = threading.Lock()  # Datasets and rasterio's settings are not thread-safe.


@contextmanager
def _suppress_georeference_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


def open_dataset(path: Path, mode: str, **options: Any) -> Any:
    """Open a rasterio dataset without a warning about a missing georeference.

    Args:
        path: A local file. Its references are not checked.
        mode: The rasterio mode, "r" or "w".
        **options: Keyword arguments of `rasterio.open`.

    Returns:
        The dataset, which the caller must close.
    """
    with _suppress_georeference_warnings():
        return rasterio.open(path.absolute(), mode, **options)


def _read_georeference(dataset: Any) -> Georeference | None:
    (gcps, gcp_crs), matrix, points = dataset.gcps, None, None
    if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
        matrix = np.reshape(tuple(dataset.transform @ PIXEL_CENTER), (3, 3))[:2]
    elif gcps:
        points = np.array(
            [(gcp.col - 0.5, gcp.row - 0.5, gcp.x, gcp.y, gcp.z or 0) for gcp in gcps]
        )
    elif not dataset.rpcs:
        return None
    crs = dataset.crs if points is None else gcp_crs
    rpcs = dataset.rpcs.to_dict() if dataset.rpcs else None
    return Georeference(crs.to_wkt(version="WKT2_2019") if crs else None, matrix, points, rpcs)


def _read_text_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024).partition(b"\0")[0]


def _is_vrt(path: Path) -> bool:
    return b"<VRTDataset" in _read_text_header(path)


def _iterate_vrt_fields(
    element: ElementTree.Element, parent_tag: str = ""
) -> Iterator[tuple[str, str, bool]]:
    """Yield (name, text, is_relative_path) for each XML element and attribute of a VRT.

    GDAL ignores letter case and does not distinguish attributes from elements. The SRS and the
    default metadata domain are descriptive only, so they are skipped.
    """
    tag = element.tag.rpartition("}")[2].lower()
    attributes = {key.lower(): value for key, value in element.attrib.items()}
    is_default_metadata = tag == "metadata" and not attributes.get("domain")
    if parent_tag in ("vrtdataset", "vrtrasterband") and (is_default_metadata or tag == "srs"):
        return
    yield tag, (element.text or "").strip(), attributes.get("relativetovrt") == "1"
    yield from ((key, value, False) for key, value in attributes.items())
    for child in element:
        yield from _iterate_vrt_fields(child, tag)


def _find_referenced_files(path: Path) -> Iterator[Path]:
    """Yield the overviews, masks and VRT sources that GDAL may open with `path`."""
    for suffix in (".ovr", ".OVR", ".msk", ".MSK"):
        if (sidecar := path.with_name(path.name + suffix)).is_file():
            yield sidecar
    aux_path = path.with_name(f"{path.name}.aux.xml")
    if aux_path.is_file() and b"overview_file" in aux_path.read_bytes().lower():
        raise InputError(f"{aux_path} has an OVERVIEW_FILE item, which may be remote; remove it")
    if not _is_vrt(path):
        return
    for name, text, is_relative in _iterate_vrt_fields(ElementTree.parse(path).getroot()):
        is_source = name in ("sourcefilename", "sourcedataset")
        if _REMOTE_PATH.search(text) and not (is_source and _SUBDATASET.fullmatch(text)):
            raise InputError(
                f"{path} references {text}, which is not a local file; download it first"
            )
        if is_source:
            source_name = match[1] if (match := _SUBDATASET.fullmatch(text)) else text
            source = path.parent / source_name if is_relative else Path(source_name)
            if _REMOTE_PATH.search(source_name) or not source.is_file():
                raise InputError(f"{path} references {text}, which is not a local file")
            yield source


def list_local_files(path: Path, depth: int = 0) -> set[Path]:
    """List a raster and the files that it references, recursively.

    Args:
        path: The raster file.
        depth: The number of references that were followed to reach `path`.

    Returns:
        `path` with its VRT sources, overviews and masks.

    Raises:
        InputError: If a reference is remote, missing, a service descriptor, or nested more than
            `_MAX_VRT_DEPTH` levels deep.
    """
    if depth > _MAX_VRT_DEPTH:
        raise InputError(
            f"{path} has a circular reference, or is nested in more than {_MAX_VRT_DEPTH} VRTs"
        )
    if depth and not _is_vrt(path) and _SERVICE_DESCRIPTOR.match(_read_text_header(path)):
        raise InputError(f"{path} describes a service or a catalog, which is unsupported")
    return {path}.union(
        *(list_local_files(source, depth + 1) for source in set(_find_referenced_files(path)))
    )


def _parse_envi_numbers(name: str, field: str, text: str, count: int) -> list[float]:
    try:
        numbers = [float(item) for item in text.strip("{}, \t").split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        expected = "one number" if count == 1 else f"{count} numbers"
        raise InputError(
            f"the header of {name} has {field.replace('_', ' ')} = {text[:40]}; expected {expected}"
        )
    return numbers


def _add_band_item(band: BandMetadata, key: str, value: str) -> BandMetadata:
    return replace(band, items={**band.items, "": {**band.items.get("", {}), key: value}})


def _apply_envi_header(image: RasterImage, header: Mapping[str, str]) -> RasterImage:
    """Add the bad-band list and the reflectance scale factor, which GDAL exposes only as text."""
    header = {key.lower(): value for key, value in header.items()}
    bands, tags = image.bands, image.tags
    if bands and (text := header.get(BAD_BAND_ITEM)):
        band_count = len(bands) + (image.alpha is not None)
        flags = _parse_envi_numbers(image.name, BAD_BAND_ITEM, text, band_count)
        bands = tuple(
            _add_band_item(band, BAD_BAND_ITEM, f"{flag:g}")
            for band, flag in zip(bands, flags, strict=False)
        )
    if text := header.get(_ENVI_SCALE_FACTOR_KEY):
        (factor,) = _parse_envi_numbers(image.name, _ENVI_SCALE_FACTOR_KEY, text, 1)
        if factor > 0 and all((band.scale, band.offset) == (1, 0) for band in bands):
            bands = tuple(replace(band, scale=1 / factor) for band in bands)
        else:  # GDAL has one scale per band, and the data gain values already set it.
            tags = replace(tags, items={**tags.items, _ENVI_SCALE_FACTOR_KEY: text})
    return replace(image, bands=bands, tags=tags)


def _open_local_dataset(path: Path) -> Any:
    list_local_files(path)
    drivers = ["VRT"] if _is_vrt(path) else list(_LOCAL_DRIVERS)
    try:
        with _suppress_georeference_warnings():
            return DatasetReader(str(path.absolute()), driver=drivers)
    except RasterioIOError as error:
        if "not recognized" in str(error) and path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"{path} is in an unsupported format") from None
        raise


def _split_into_chunks(span: slice, chunk_length: int) -> Iterator[slice]:
    """Split a strided slice at the multiples of `chunk_length`."""
    for _, group in groupby(
        range(span.start, span.stop, span.step), lambda index: index // chunk_length
    ):
        indices = list(group)
        yield slice(indices[0], indices[-1] + 1)


def _create_dataset_plane(
    path: Path, dataset: Any, read: Callable[..., object], indexes: list[int], dtype: str
) -> np.ndarray:
    """Create a lazy plane of the bands `indexes`.

    A strided read subsamples full-resolution chunks, because GDAL would use the overviews.
    """
    block_height, block_width = dataset.block_shapes[0]
    blocks_per_chunk = max(_MAX_CHUNK_SAMPLES // (block_height * block_width * len(indexes)), 1)

    def read_window(rows: slice, columns: slice) -> np.ndarray:
        shape = rows.stop - rows.start, columns.stop - columns.start, len(indexes)
        pixels = np.empty(shape, dtype)
        try:
            with _GDAL_LOCK, configure_gdal():
                window = Window.from_slices(rows, columns)
                read(indexes, out=np.moveaxis(pixels, -1, 0), window=window)
        except RasterioIOError as error:
            raise InputError(
                f"{path} is truncated or damaged: {error.__cause__ or error}"
            ) from error
        return pixels

    def read_strided_window(rows: slice, columns: slice) -> np.ndarray:
        if rows.step == columns.step == 1:
            return read_window(rows, columns)
        column_chunks = list(_split_into_chunks(columns, blocks_per_chunk * block_width))
        chunk_height = block_height * max(blocks_per_chunk * block_width // dataset.width, 1)
        return np.vstack(
            [
                np.hstack(
                    [read_window(y, x)[:: rows.step, :: columns.step].copy() for x in column_chunks]
                )
                for y in _split_into_chunks(rows, chunk_height)
            ]
        )

    return create_lazy_plane((*dataset.shape, len(indexes)), dtype, read_strided_window)


def _filter_metadata(items: Mapping[str, str]) -> dict[str, str]:
    """Drop the items that describe this file's statistics or layout, which an output changes."""
    excluded_prefixes = ("STATISTICS_", "TIFFTAG_", "NETCDF_DIM", "Band_")
    return {key: value for key, value in items.items() if not key.startswith(excluded_prefixes)}


def _read_band_metadata(dataset: Any, band_number: int) -> BandMetadata:
    index = band_number - 1
    return BandMetadata(
        dataset.descriptions[index] or "",
        dataset.units[index] or "",
        dataset.scales[index],
        dataset.offsets[index],
        dataset.colorinterp[index].name.replace("palette", "gray"),
        {name: _filter_metadata(dataset.tags(band_number, ns=name)) for name in ("", "IMAGERY")},
    )


def _check_envi_file_size(path: Path, dataset: Any) -> None:
    """Reject a truncated ENVI file, whose missing samples GDAL would read as zeros."""
    header = dataset.tags(ns="ENVI")
    data_bytes = (
        dataset.count * dataset.height * dataset.width * np.dtype(dataset.dtypes[0]).itemsize
    )
    is_uncompressed_envi = dataset.driver == "ENVI" and header.get("file_compression", "0") == "0"
    if (
        is_uncompressed_envi
        and path.stat().st_size < int(header.get("header_offset", 0)) + data_bytes
    ):
        raise InputError(f"{path} is truncated")


def _create_lazy_image(path: Path, dataset: Any) -> RasterImage:
    if not dataset.count:
        names = ", ".join(name.rpartition(":")[2] for name in dataset.subdatasets)
        raise InputError(
            f"{path} contains several subdatasets ({names}); extract one with gdal_translate"
        )
    dtype, indexes = dataset.dtypes[0], list(dataset.indexes)
    if len(set(dataset.dtypes)) > 1 or dtype.startswith("complex"):
        dtypes = " and ".join(set(dataset.dtypes))
        raise InputError(f"{path} has bands of {dtypes}; expected a single real dtype")
    check_size(path, dataset.height, dataset.width, dataset.count, windowed=True)
    _check_envi_file_size(path, dataset)
    alpha = mask = None
    if dataset.count > 1 and dataset.colorinterp[-1] == ColorInterp.alpha:
        alpha = _create_dataset_plane(path, dataset, dataset.read, [indexes.pop()], dtype)
    pixels = _create_dataset_plane(path, dataset, dataset.read, indexes, dtype)
    bands, nodata = tuple(_read_band_metadata(dataset, index) for index in indexes), dataset.nodata
    has_palette = dataset.colorinterp == (ColorInterp.palette,) and dtype == "uint8"
    if has_palette or len(set(map(str, dataset.nodatavals[: len(indexes)]))) > 1:
        nodata = None  # No single value marks nodata in the output bands, so use a mask.
    flags = dataset.mask_flag_enums[: len(indexes)]
    redundant_flags = {
        MaskFlags.all_valid,
        MaskFlags.alpha,
        *[MaskFlags.nodata] * (nodata is not None),
    }
    if any(redundant_flags.isdisjoint(band) for band in flags):
        mask_indexes = [1] if MaskFlags.per_dataset in flags[0] else indexes
        mask = map_lazy_plane(
            _create_dataset_plane(path, dataset, dataset.read_masks, mask_indexes, "uint8"),
            np.logical_not,
        )
    if has_palette:
        entries = dataset.colormap(1)
        colors = convert_palette(
            np.array([entries.get(value, (0,) * 4)[:3] for value in range(256)])
        )
        pixels, bands = map_lazy_plane(pixels, lambda values: colors[values[..., 0]]), ()
    image = RasterImage(pixels, str(path), alpha, nodata=nodata, mask=mask, bands=bands)
    image = replace(
        image, geo=_read_georeference(dataset), tags=Tags(items=_filter_metadata(dataset.tags()))
    )
    if dataset.driver == "ENVI":
        return _apply_envi_header(image, dataset.tags(ns="ENVI"))
    if image.geo is None or _WORLD_FILE_SUFFIX.search("\n".join(dataset.files[1:])):
        check_world_file(path)
    return image


def _convert_alpha_to_band(path: Path, dataset: Any, image: RasterImage) -> RasterImage:
    """Treat alpha as data. By default GDAL labels any fourth uint8 band as alpha, even infrared."""
    with _GDAL_LOCK, configure_gdal():
        last_band = replace(
            _read_band_metadata(dataset, dataset.count), color_interpretation="undefined"
        )
    pixels = _create_dataset_plane(
        path, dataset, dataset.read, list(dataset.indexes), dataset.dtypes[0]
    )
    return replace(image, pixels=pixels, alpha=None, bands=(*image.bands, last_band))


def _sample_nonzero_values(plane: np.ndarray) -> list[np.ndarray]:
    """Return the nonzero values of evenly spaced rows, refining until enough rows have any."""
    height, width = plane.shape[:2]
    step = max(height, 2)
    rows: list[np.ndarray] = []
    while step > 1 and 2 * len(rows) < _ALPHA_SAMPLE_ROW_COUNT:
        step = -(-step // _ALPHA_SAMPLE_ROW_COUNT)
        strip_height = step * max(_MAX_CHUNK_SAMPLES // width, 1)
        rows = [
            row[row != 0]
            for top in range(0, height, strip_height)
            for row in plane[top : top + strip_height : step, :]
            if row.any()
        ]
    return rows


def _is_alpha_label_valid(pixels: np.ndarray, alpha: np.ndarray) -> bool:
    """An all-zero band is alpha in a constant raster, and otherwise data, such as a cloud mask."""
    if rows := _sample_nonzero_values(alpha):
        return is_plausible_alpha(np.concatenate(rows))
    sample = pixels[:: -(-pixels.shape[0] // _ALPHA_SAMPLE_ROW_COUNT), :]
    return bool((sample == sample[0, 0]).all())


def read_raster(path: Path) -> RasterImage:
    """Open a raster with its georeference, nodata value, mask and band metadata.

    Args:
        path: A file for one of `_LOCAL_DRIVERS`, an ENVI header, or a VRT of local files.

    Returns:
        An image with lazy planes, in stored pixel order.

    Raises:
        InputError: If the file is unsupported or truncated, references remote data, has subdatasets
            or mixed or complex dtypes, or exceeds the size limits.
    """
    if path.suffix.lower() == ".hdr":  # GDAL opens ENVI's data file, and locates the header.
        suffixes = (*_ENVI_SUFFIXES, *map(str.upper, _ENVI_SUFFIXES))
        path = next(filter(Path.is_file, map(path.with_suffix, suffixes)), path)
    with _GDAL_LOCK, configure_gdal():
        dataset = _open_local_dataset(path)
        image = _create_lazy_image(path, dataset)
        reserve_cache(dataset)
        # GDAL labels a fourth band as alpha by default, but never as premultiplied alpha.
        structure = dataset.tags(dataset.count, ns="IMAGE_STRUCTURE")
        is_premultiplied = structure.get("ALPHA") == "PREMULTIPLIED"
    alpha = image.alpha if dataset.count == 4 and not is_premultiplied else None
    if alpha is not None and not _is_alpha_label_valid(image.pixels, alpha):
        return _convert_alpha_to_band(path, dataset, image)
    return image


def _has_metadata(band: BandMetadata) -> bool:
    return replace(
        band, color_interpretation=BandMetadata.color_interpretation, items={}
    ) != BandMetadata() or any(band.items.values())


def add_sidecar_metadata(image: RasterImage, path: Path) -> RasterImage:
    """Add GDAL's metadata to pixels from another decoder.

    Args:
        image: The decoded image. It must be in stored pixel order, because GDAL ignores the
            orientation.
        path: The file that `image` was decoded from.

    Returns:
        `image` with the georeference, mask, nodata value and band metadata.
    """
    with _GDAL_LOCK, configure_gdal():
        dataset = _open_local_dataset(path)
        source = _create_lazy_image(path, dataset)
    # GDAL reports a PNG's tRNS chunk as a nodata value, and `image` has it as alpha.
    if dataset.driver == "PNG" and image.alpha is not None and source.alpha is None:
        source = replace(source, nodata=None)
    image = replace(image, geo=source.geo, nodata=source.nodata)
    band_count = image.pixels.shape[-1]
    if len(source.bands) == band_count and any(map(_has_metadata, source.bands)):
        image = replace(image, bands=source.bands)
    if source.mask is not None and source.size == image.size:
        mask = source.mask[:, :]
        mask = mask if mask.shape[-1] == band_count else mask.any(-1, keepdims=True)
        image = replace(image, mask=mask)
    return image
