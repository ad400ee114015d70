"""The dimensions, nodata, encoding and georeferencing of DataArrays, through rioxarray.

Except where a function orders the dimensions, they must be (y, x, band), under any names.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import cf_xarray  # noqa: F401  Registers DataArray.cf.
import numpy as np
import xarray as xr
from affine import Affine
from rioxarray.enum import Convention
from rioxarray.exceptions import MissingSpatialDimensionError, OneDimensionalRaster
from rioxarray.rioxarray import affine_to_coords

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.projection import PIXEL_CENTER, build_profile
from keras_mmunfold.image.values import get_sample_stride

# For dimensions that have no CF attributes.
_Y_NAMES = ("y", "lat", "latitude", "northing", "row", "rows", "line", "height")
_X_NAMES = ("x", "lon", "longitude", "easting", "column", "columns", "col", "sample", "width")
_BAND_NAMES = ("band", "bands", "channel", "channels", "c", "wavelength", "variable")
# Encoding that describes the input's file or shape, and would be wrong for the result.
_STORAGE_KEYS = (
    *("source", "original_shape", "coordinates"),
    *("chunks", "chunksizes", "preferred_chunks", "shards"),
)
_MAX_FLAG_VALUES = 16  # Distinct values outside a valid range. More are measurements, not flags.
# Attributes that describe one pixel grid, of a DataArray or of its coordinates.
_GRID_ATTRIBUTES = (
    *("transform", "res", "GeoTransform", "gcps", "rpcs", "bounds", "actual_range"),
    *("spatial:transform", "spatial:shape", "spatial:bbox"),
)
_CRS_ATTRIBUTES = ("crs", "proj:code", "proj:wkt2", "proj:projjson")
_MAX_SPACING_ERROR = 0.25  # In pixels. It allows for coordinates that were stored as float32.


def _find_spatial_dims(array: xr.DataArray) -> tuple[list[Hashable], list[Hashable]]:
    """The dimensions that are identified as y, and those that are identified as x."""
    try:
        return [array.rio.y_dim], [array.rio.x_dim]
    except MissingSpatialDimensionError:
        cf_names = array.cf.axes | array.cf.coordinates

    def find_dims(cf_keys: tuple[str, str], names: tuple[str, ...]) -> list[Hashable]:
        declared = [name for key in cf_keys for name in cf_names.get(key, ())]
        return [dim for dim in array.dims if dim in declared or str(dim).lower() in names]

    return find_dims(("Y", "latitude"), _Y_NAMES), find_dims(("X", "longitude"), _X_NAMES)


def is_band_dim(dim: Hashable) -> bool:
    """Identify a band dimension by its name.

    Args:
        dim: The dimension's name, in any case.

    Returns:
        Whether it is a conventional name such as "band" or "channel".
    """
    return str(dim).lower() in _BAND_NAMES


def find_frame_dim(stack: xr.DataArray) -> Hashable:
    """Identify the dimension that indexes the frames of a stack.

    Args:
        stack: DataArray with 3 or more dimensions, in any order.

    Returns:
        The first dimension that is not spatial, and preferably not a band dimension either.
    """
    y_dims, x_dims = _find_spatial_dims(stack)
    dims = [dim for dim in stack.dims if dim not in y_dims + x_dims] or stack.dims
    return min(dims, key=is_band_dim) if stack.ndim > 3 else dims[0]


def order_dimensions(
    array: xr.DataArray, other: Any, band_axis: int | None
) -> tuple[xr.DataArray, int | None]:
    """Transpose a DataArray to (y, x, band).

    Args:
        array: DataArray with 2 or 3 dimensions, in any order.
        other: The other image of the pair, or None. Dimensions that both have are spatial.
        band_axis: The band axis of `array`, or None to identify it by name.

    Returns:
        The transposed array and -1, or `array` and None if the band axis is not identified.
    """
    y_dims, x_dims = _find_spatial_dims(array)
    # xarray's default names (dim_0, ...) are positions, so sharing one means nothing.
    shared_dims = [dim for dim in getattr(other, "dims", ()) if not str(dim).startswith("dim_")]
    band_dims: list[Hashable] = []
    if array.ndim == 3:
        candidates = (
            [] if band_axis is None else [array.dims[band_axis]],
            [dim for dim in array.dims if dim not in y_dims + x_dims],
            [dim for dim in array.dims if is_band_dim(dim)],
            [dim for dim in array.dims if dim not in shared_dims],
        )
        band_dims = next((dims for dims in candidates if len(dims) == 1), [])
        if not band_dims:
            return array, None
    spatial_dims = [dim for dim in array.dims if dim not in band_dims]
    spatial_dims.sort(key=lambda dim: (dim in x_dims) - (dim in y_dims))
    return array.transpose(*spatial_dims, *band_dims), -1


def read_nodata_values(array: xr.DataArray) -> list[float]:
    """Read every value that marks nodata. rioxarray reports one, but CF allows several.

    Args:
        array: DataArray with its dimensions in any order.

    Returns:
        The values other than NaN, with `_FillValue` first.
    """
    values = [
        float(value)
        for key in ("_FillValue", "missing_value", "nodata")
        if array.attrs.get(key) is not None
        for value in np.ravel(array.attrs[key])
    ]
    if not values and "_FillValue" not in array.encoding and array.rio.nodata is not None:
        values = [float(array.rio.nodata)]
    return [value for value in values if not np.isnan(value)]


def _list_valid_ranges(array: xr.DataArray) -> list[tuple[float, float]]:
    """The declared range in the array's units: one or two candidates, the most probable first.

    CF declares it in the packed type and units, and xarray does not decode it. Many files instead
    declare a float range in unpacked units.
    """
    attrs, encoding = array.attrs, array.encoding
    declared: list[Any] = [attrs.get("valid_min"), attrs.get("valid_max")]
    if (valid_range := attrs.get("valid_range")) is not None:
        declared = valid_range.split(",") if isinstance(valid_range, str) else list(valid_range)
    if not (limits := [np.asarray(limit) for limit in declared if limit is not None]):
        return []
    low, high = (
        default if limit is None else float(limit)
        for limit, default in zip(declared, (-np.inf, np.inf), strict=True)
    )
    dtype, is_integer = np.dtype(encoding.get("dtype", array.dtype)), limits[0].dtype.kind in "ui"
    if is_integer and str(encoding.get("_Unsigned")).lower() == "true":
        low, high = (x + 256**dtype.itemsize if -np.inf < x < 0 else x for x in (low, high))
    if encoding.keys().isdisjoint(("scale_factor", "add_offset")):
        return [(low, high)]
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    margin = 0.25 * (dtype.kind in "ui")  # In packed units. It absorbs the rounding of decoding.
    first, last = sorted(x * scale + offset for x in (low - margin, high + margin))
    ranges = [(first, last), (low, high)]
    return ranges if is_integer or dtype.kind == "f" else ranges[::-1]


def read_valid_range(
    array: xr.DataArray, name: str, nodata_values: Sequence[float]
) -> tuple[float, float] | None:
    """Read the limits from `valid_range`, or from `valid_min` and `valid_max`.

    Args:
        array: The DataArray, whose values are sampled to check the range.
        name: The image's name in error messages.
        nodata_values: Values to exclude from that check.

    Returns:
        The minimum and maximum in the array's units, or None if it declares neither.

    Raises:
        InputError: The range excludes most of the measurements, as after a change of units.
    """
    if not (ranges := _list_valid_ranges(array)):
        return None
    step = get_sample_stride(array.shape)
    sample = array[::step, ::step].to_numpy()
    sample = sample[np.isfinite(sample) & ~np.isin(sample, nodata_values)]
    for low, high in ranges:
        outside = sample[(sample < low) | (sample > high)]
        if 2 * outside.size <= sample.size or len(np.unique(outside)) <= _MAX_FLAG_VALUES:
            return low, high
    raise InputError(
        f"most values of {name} are outside its valid range, {ranges[0][0]:g} to {ranges[0][1]:g}; "
        "correct or delete its valid_range, valid_min and valid_max attributes"
    )


def _clip_to_encoded_range(pixels: Any, target: xr.DataArray) -> Any:
    """Saturate floats that the encoding packs into integers, which would wrap around when saved."""
    encoding = target.encoding
    dtype = np.dtype(encoding.get("dtype", target.dtype))
    if target.dtype.kind != "f" or dtype.kind not in "ui":
        return pixels
    fill_values = np.ravel([encoding.get("_FillValue", np.nan)]).tolist()
    fill_values += np.ravel([encoding.get("missing_value", np.nan)]).tolist()
    if "_Unsigned" in encoding:
        kind = "u" if str(encoding["_Unsigned"]).lower() == "true" else "i"
        dtype = np.dtype(f"{kind}{dtype.itemsize}")
        fill_values = [np.array(x).astype(dtype) for x in fill_values if not np.isnan(x)]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    limits = np.array([low + (low in fill_values), high - (high in fill_values)], float)
    scale = encoding.get("scale_factor", 1)
    low, high = sorted((limits * scale + encoding.get("add_offset", 0)).tolist())
    step = get_sample_stride(target.shape)
    sample, tolerance = target[::step, ::step].to_numpy(), abs(scale) / 2
    if ((sample < low - tolerance) | (sample > high + tolerance)).any():
        return pixels  # The values were rescaled after loading, so the encoding does not apply.
    return pixels.clip(low, high)


def build_dataarray(pixels: Any, target: xr.DataArray) -> xr.DataArray:
    """Wrap output pixels in a DataArray with the target's metadata.

    Args:
        pixels: NumPy or Dask array with the axes of `target`.
        target: The source of the name, attributes, encoding and coordinates.

    Returns:
        The DataArray. It has spatial coordinates only if its shape is that of `target`.
    """
    spatial_dims = set(target.dims[:2])
    coords = {
        name: coord.variable.copy()
        for name, coord in target.coords.items()
        if pixels.shape == target.shape or spatial_dims.isdisjoint(coord.dims)
    }
    pixels = _clip_to_encoded_range(pixels, target)
    result = xr.DataArray(pixels, coords, target.dims, attrs=dict(target.attrs))
    result.name = target.name  # The constructor would replace None with a Dask array's key.
    result.encoding = {k: v for k, v in target.encoding.items() if k not in _STORAGE_KEYS}
    return result


def build_map(plane: np.ndarray, result: xr.DataArray) -> xr.DataArray:
    """Wrap an auxiliary output in a DataArray.

    Args:
        plane: (height, width) values, one for each pixel of `result`.
        result: The fused image.

    Returns:
        A DataArray with the georeferencing of `result`, but not its other metadata.
    """
    template = result.isel(dict.fromkeys(result.dims[2:], 0), drop=True)
    output = xr.DataArray(plane, template.coords, template.dims)
    if result.rio.grid_mapping in output.coords:
        output.encoding["grid_mapping"] = result.rio.grid_mapping
    return output


def build_stack(frames: np.ndarray, result: xr.DataArray) -> xr.DataArray:
    """Wrap registered frames in a DataArray.

    Args:
        frames: (count, height, width) or (count, height, width, bands) array.
        result: The fused image.

    Returns:
        A DataArray with the metadata of `result`, and a new first dimension named "frame".
    """
    template = result.isel(dict.fromkeys(result.dims[2:], slice(frames.shape[-1])))
    template = template.drop_vars("frame", errors="ignore")
    return template.expand_dims(frame=len(frames)).copy(data=frames)


def _has_numeric_coordinate(array: xr.DataArray, dim: Hashable) -> bool:
    return dim in array.coords and array[dim].dims == (dim,) and array[dim].dtype.kind in "uif"


def _has_longitudes(array: xr.DataArray) -> bool:
    x_dim = array.dims[1]
    is_declared = x_dim in array.cf.coordinates.get("longitude", ())
    return is_declared or str(x_dim).lower() in ("lon", "longitude")


def _get_accessor(array: xr.DataArray) -> Any:
    """rioxarray's accessor for a shallow copy of `array`, with its spatial dimensions set."""
    array = array.copy(deep=False)
    mappings = [
        name
        for name, coord in array.coords.items()
        if not {"crs_wkt", "grid_mapping_name"}.isdisjoint(coord.attrs)
    ]
    if array.rio.grid_mapping not in array.coords and len(mappings) == 1:
        array.encoding["grid_mapping"] = mappings[0]  # Arithmetic and astype drop the encoding.
    return array.rio.set_spatial_dims(x_dim=array.dims[1], y_dim=array.dims[0]).rio


def _is_rotated(transform: Affine) -> bool:
    return bool(transform.b or transform.d)


def _check_even_spacing(array: xr.DataArray, dim: Hashable) -> None:
    values = array[dim].to_numpy().astype(float)
    expected, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    if len(values) > 1 and not np.abs(expected - values).max() < _MAX_SPACING_ERROR * abs(step):
        raise InputError(f"the coordinates of {dim} are not evenly spaced; regrid them")


def _fit_rotated_transform(array: xr.DataArray) -> Affine:
    """The transform of rioxarray's 2-D coordinates. Slicing updates those, but not GeoTransform."""
    rows = []
    for name in ("xc", "yc"):
        values = array[name].transpose(*array.dims[:2])
        origin, right, below = (float(values[index]) for index in ((0, 0), (0, -1), (-1, 0)))
        height, width = values.shape
        rows += [(right - origin) / (width - 1), (below - origin) / (height - 1), origin]
    return Affine(*rows) @ ~PIXEL_CENTER


def _read_transform(array: xr.DataArray) -> Affine | None:
    spatial_dims = array.dims[:2]
    numeric_dims = [dim for dim in spatial_dims if _has_numeric_coordinate(array, dim)]
    array = array.drop_vars(set(spatial_dims) - set(numeric_dims), errors="ignore")
    accessor = _get_accessor(array)
    try:
        transform = accessor.transform()
    except OneDimensionalRaster:  # One row or column has no resolution.
        return None
    if _is_rotated(transform):
        has_coordinates = "xc" in array.coords and "yc" in array.coords and min(accessor.shape) > 1
        return _fit_rotated_transform(array) if has_coordinates else transform
    if len(numeric_dims) < 2:
        return None if transform.is_identity else transform
    for dim in spatial_dims:
        _check_even_spacing(array, dim)
    return accessor.transform(recalc=True)


def _read_georeference(array: xr.DataArray) -> Georeference | None:
    accessor = _get_accessor(array)
    transform, gcps, rpcs = _read_transform(array), accessor.get_gcps(), accessor.get_rpcs()
    matrix = points = None
    if transform is not None and not ((gcps or rpcs) and _has_unit_step(transform)):
        matrix = np.reshape(tuple(transform @ PIXEL_CENTER), (3, 3))[:2]
    elif gcps:
        points = np.array([(p.col - 0.5, p.row - 0.5, p.x, p.y, p.z or 0) for p in gcps])
    elif not rpcs:
        return None
    crs = accessor.crs.to_wkt(version="WKT2_2019") if accessor.crs else None
    return Georeference(crs, matrix, points, rpcs.to_dict() if rpcs else None)


def _has_unit_step(transform: Affine) -> bool:
    return (transform.a, transform.b, transform.d, transform.e) == (1, 0, 0, 1)


def _may_be_indices(array: xr.DataArray, geo: Georeference) -> bool:
    """Whether both coordinates increase by 1, with no metadata that gives them a meaning."""
    if geo.matrix is None or geo.crs or _has_longitudes(array):
        return False
    return _has_unit_step(Affine(*geo.matrix.ravel()))


def _have_same_bounds(first: xr.DataArray, second: xr.DataArray) -> bool:
    """Whether the bounds differ by less than the larger pixel."""
    accessors = [_get_accessor(array) for array in (first, second)]
    bounds = [accessor.bounds(recalc=True) for accessor in accessors]
    pixel_size = np.abs([accessor.resolution(recalc=True) for accessor in accessors]).max()
    return bool(np.abs(np.subtract(*bounds)).max() < pixel_size)


def _are_pixel_indices(
    array: xr.DataArray, geo: Georeference, other: Any, other_geo: Georeference | None
) -> bool:
    """Whether coordinates only number the array's own pixels, and cannot register the pair."""
    if geo.matrix is None or not _may_be_indices(array, geo):
        return False
    if other_geo and other_geo.matrix is not None and not other_geo.crs:
        if _may_be_indices(other, other_geo):
            if array.shape[:2] != other.shape[:2]:
                return True
        elif _have_same_bounds(array, other):  # As after coarsen or a flip.
            return False
    return bool(np.isin(geo.matrix[:, 2], (0, 0.5, 1)).all())


def _check_longitude_ranges(target: xr.DataArray, guide: xr.DataArray) -> None:
    """Reject 0 to 360 against -180 to 180, where cropping to the overlap would lose data."""
    if not all(
        _has_longitudes(x) and _has_numeric_coordinate(x, x.dims[1]) for x in (target, guide)
    ):
        return
    (target_min, target_max), (guide_min, guide_max) = (
        (float(x[x.dims[1]].min()), float(x[x.dims[1]].max())) for x in (target, guide)
    )
    if max(target_max - guide_min, guide_max - target_min) > 360 + 1e-6:
        raise InputError(
            f"the longitudes run from {target_min:g} to {target_max:g} in the first image and "
            f"from {guide_min:g} to {guide_max:g} in the guide; convert both to one range, "
            "such as -180 to 180"
        )


def _match_direction(
    guide: xr.DataArray, guide_geo: Georeference, target_geo: Georeference
) -> tuple[xr.DataArray, Georeference]:
    """Reverse each axis of the guide that runs opposite to the target's."""
    if guide_geo.matrix is None or target_geo.matrix is None:
        return guide, guide_geo
    steps = np.diag(np.linalg.solve(target_geo.matrix[:, :2], guide_geo.matrix[:, :2]))
    flip = np.eye(3)
    for index, dim in enumerate(guide.dims[1::-1]):
        if steps[index] < 0:
            guide = guide.isel({dim: slice(None, None, -1)})
            flip[index, [index, 2]] = -1, guide.sizes[dim] - 1
    return guide, guide_geo.compose_transform(flip)


def read_georeferences(
    target: Any, guide: Any
) -> tuple[Any, tuple[Georeference | None, Georeference | None]]:
    """Read a pair's georeferences, and flip the guide's axes to the target's directions.

    Args:
        target: The target. Only a DataArray can be georeferenced.
        guide: The guide, of any array type.

    Returns:
        The flipped guide, and the target's and the guide's georeferences. One is None if the
        coordinates are missing or are pixel indices.

    Raises:
        InputError: Coordinates are unevenly spaced, or the longitude conventions differ.
    """
    arrays = target, guide
    geos = [_read_georeference(x) if isinstance(x, xr.DataArray) else None for x in arrays]
    target_geo, guide_geo = (
        None if geo is None or _are_pixel_indices(array, geo, other, other_geo) else geo
        for array, geo, other, other_geo in zip(arrays, geos, arrays[::-1], geos[::-1], strict=True)
    )
    if target_geo and guide_geo:
        _check_longitude_ranges(target, guide)
        guide, guide_geo = _match_direction(guide, guide_geo, target_geo)
        guide_geo = replace(guide_geo, crs=guide_geo.crs or target_geo.crs)
    return guide, (target_geo, guide_geo)


def read_frame_georeferences(
    frames: list[Any], preferred_index: int
) -> tuple[list[Any], list[Georeference | None]]:
    """Read the frames' georeferences, and flip their axes to common directions.

    Args:
        frames: Arrays of any type.
        preferred_index: The frame that defines the directions. If it is not georeferenced, the
            first georeferenced frame does.

    Returns:
        The flipped frames, and the georeference or None of each.

    Raises:
        InputError: Coordinates are unevenly spaced, or the longitude conventions differ.
    """
    candidates = frames[preferred_index], *frames
    reference = next((x for x in candidates if read_georeferences(x, x)[1][0]), None)
    pairs = [read_georeferences(reference, frame) for frame in frames]
    return [frame for frame, _ in pairs], [geo for _, (_, geo) in pairs]


def _snap_coordinates(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `reference`'s own values if they differ only by rounding, so that indexes align."""
    matched = reference[np.abs(reference - values[0]).argmin() :][: len(values)]
    tolerance = 0.01 * np.abs(np.diff(reference.astype(float))).min(initial=np.ptp(reference))
    is_match = len(matched) == len(values) and np.abs(matched - values).max() <= tolerance
    return matched if is_match else values


def _build_coordinates(
    result: xr.DataArray, transform: Affine, inputs: list[xr.DataArray]
) -> dict[Hashable, xr.Variable]:
    """Coordinates for `transform`, with the attributes of the first of `inputs` that has any."""
    spatial_dims, (height, width) = result.dims[:2], result.shape[:2]
    values = affine_to_coords(transform, width, height)
    if values["x"].ndim == 2:
        return {f"{name}c": xr.Variable(spatial_dims, values[name]) for name in "xy"}
    coords = {}
    for axis, name in enumerate("yx"):
        references = [x[x.dims[axis]] for x in inputs if _has_numeric_coordinate(x, x.dims[axis])]
        for reference in references[::-1]:
            values[name] = _snap_coordinates(values[name], reference.to_numpy())
        attrs = next((reference.attrs for reference in references if reference.attrs), {})
        attrs = {key: value for key, value in attrs.items() if key not in _GRID_ATTRIBUTES}
        coords[spatial_dims[axis]] = xr.Variable([spatial_dims[axis]], values[name], attrs)
    return coords


def write_georeference(
    result: xr.DataArray, geo: Georeference | None, target: xr.DataArray, guide: Any
) -> xr.DataArray:
    """Replace the georeferencing that a result inherited from its target.

    Args:
        result: The output of `build_dataarray`. Its attributes are modified in place.
        geo: The new georeference. None only removes the attributes of the old grid.
        target: The source of the grid mapping's name and of the metadata convention.
        guide: The source of the dimension names, if `geo` is in the guide's CRS.

    Returns:
        The result with new coordinates and a new grid mapping.
    """
    target_accessor = _get_accessor(target)
    grid_mapping = target_accessor.grid_mapping
    convention = Convention.ZARR if "zarr_conventions" in target.attrs else Convention.CF
    for variable in (result, result.coords.get(grid_mapping, result)):
        for key in _GRID_ATTRIBUTES:
            variable.attrs.pop(key, None)
    if geo is None:
        return result

    profile, spatial_dims = build_profile(geo), set(result.dims[:2])
    crs, transform = profile["crs"] or target_accessor.crs, profile.get("transform")
    inputs = [x for x in (target, guide) if isinstance(x, xr.DataArray)]
    result = result.drop_vars([k for k, c in result.coords.items() if spatial_dims & set(c.dims)])
    if target_accessor.crs and crs != target_accessor.crs:  # The grid and its CRS are the guide's.
        result = result.rename(dict(zip(result.dims[:2], guide.dims[:2], strict=True)))
        inputs = [guide]
    if transform is not None:
        result = result.assign_coords(_build_coordinates(result, transform, inputs))

    accessor = result.rio.set_spatial_dims(x_dim=result.dims[1], y_dim=result.dims[0]).rio
    options = {"grid_mapping_name": grid_mapping, "inplace": True}
    if crs:
        for key in _CRS_ATTRIBUTES:
            result.attrs.pop(key, None)
        accessor.write_crs(crs, convention=convention, **options)
    if transform is not None and (crs or _is_rotated(transform) or grid_mapping in result.coords):
        accessor.write_transform(transform, convention=convention, **options)
    if "gcps" in profile:
        accessor.write_gcps(profile["gcps"], crs, **options)
    if "rpcs" in profile:
        accessor.write_rpcs(profile["rpcs"], **options)
    return result
