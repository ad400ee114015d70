"""Coordinate transformations through GDAL, and the GDAL environment that they run in."""

import weakref
from typing import Any

import cv2
import numpy as np
import rasterio
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine, get_transformer

from keras_mmunfold.image.metadata import Georeference

PIXEL_CENTER = Affine.translation(0.5, 0.5)  # GDAL's origin is the first pixel's corner.

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 2**24, 2**30  # GDAL's default is 5% of physical memory.
_WINDOW_SIZE = 1024  # In pixels. The typical height and width of a read.
# Files that reference a URL are rejected before they are opened. As a second guard, these options
# allow no remote file, and set a proxy without a host, on which curl fails before it connects.
_OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://",
    "GDAL_HTTPS_PROXY": "offline://",
    "AWS_NO_SIGN_REQUEST": "YES",
    "AZURE_NO_SIGN_REQUEST": "YES",
    "GS_NO_SIGN_REQUEST": "YES",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
}

_reserved_bytes: dict[int, int] = {}  # Block cache size by the id of each open dataset.


def reserve_cache(dataset: Any) -> None:
    """Enlarge GDAL's block cache until `dataset` is garbage-collected.

    Many windows read the same strip or large tile, so a full row of those stays decoded.

    Args:
        dataset: An open rasterio dataset.
    """
    height, width = dataset.block_shapes[0]
    cached_width = dataset.width if max(height, width) >= _WINDOW_SIZE else _WINDOW_SIZE
    sample_bytes = np.dtype(dataset.dtypes[0]).itemsize
    _reserved_bytes[id(dataset)] = (
        (height + _WINDOW_SIZE) * cached_width * dataset.count * sample_bytes
    )
    weakref.finalize(dataset, _reserved_bytes.pop, id(dataset), None)


def configure_gdal(**options: str) -> rasterio.Env:
    """Build the environment for a call to GDAL: offline, and with OpenCV's thread count.

    Args:
        **options: Additional GDAL configuration options.

    Returns:
        A context manager that applies the options.
    """
    cache_bytes = min(_MIN_CACHE_BYTES + sum(_reserved_bytes.copy().values()), _MAX_CACHE_BYTES)
    return rasterio.Env(
        GDAL_CACHEMAX=cache_bytes,
        GDAL_NUM_THREADS=cv2.getNumThreads(),
        **_OFFLINE_OPTIONS,
        **options,
    )


def build_profile(geo: Georeference) -> dict[str, Any]:
    """Convert a georeference to the arguments of `rasterio.open`.

    Args:
        geo: The georeference of the new dataset.

    Returns:
        Those of "transform", "gcps" and "rpcs" that exist, most accurate first, and then "crs".
    """
    profile: dict[str, Any] = {}
    if geo.matrix is not None:
        profile["transform"] = Affine(*geo.matrix.ravel()) @ ~PIXEL_CENTER
    if geo.points is not None:
        profile["gcps"] = [
            GroundControlPoint(row + 0.5, column + 0.5, *coordinates)
            for column, row, *coordinates in geo.points.tolist()
        ]
    if geo.rpcs is not None:
        profile["rpcs"] = RPC(**geo.rpcs)
    return profile | {"crs": CRS.from_wkt(geo.crs) if geo.crs else CRS()}


def project_pixels(
    pixels: np.ndarray, source: Georeference, destination: Georeference
) -> np.ndarray:
    """Map pixel coordinates between two rasters. RPCs are evaluated at their mean height.

    Args:
        pixels: (count, 2) rows of (column, row) in the source raster.
        source: The source raster's georeference.
        destination: The destination raster's georeference.

    Returns:
        (count, 2) rows of (column, row) in the destination, all NaN if the reprojection fails.
    """
    heights = np.full(len(pixels), (source.rpcs or destination.rpcs or {}).get("height_off", 0.0))
    with configure_gdal():
        (source_transform, source_crs), (destination_transform, destination_crs) = map(
            _select_transform, (source, destination)
        )
        with get_transformer(source_transform)() as transformer:
            coordinates = transformer.xy(pixels[:, 1], pixels[:, 0], heights)
        if source_crs and destination_crs and source_crs != destination_crs:
            try:
                coordinates = warp.transform(source_crs, destination_crs, *coordinates)
            except Exception:  # GDAL's private error classes: outside the destination's domain.
                return np.full(pixels.shape, np.nan)
        with get_transformer(destination_transform)() as transformer:
            rows, columns = transformer.rowcol(*coordinates, heights, op=np.positive)
    return np.column_stack([columns, rows]) - 0.5


def _select_transform(geo: Georeference) -> tuple[Any, CRS]:
    """Return the most accurate georeferencing model of `geo`, and its CRS."""
    profile = build_profile(geo)
    transform = next(iter(profile.values()))
    return transform, CRS.from_epsg(4326) if isinstance(transform, RPC) else profile["crs"]
