"""DataArrays keep their CRS, grid, nodata and encoding, as rioxarray and CF define them."""

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rioxarray.enum import Convention

import keras_mmunfold as mm

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

GUIDE_TRANSFORM = Affine(10, 0, 500_000, 0, -10, 20_000)
TARGET_TRANSFORM = GUIDE_TRANSFORM @ Affine.scale(4)


@pytest.fixture(scope="module")
def guide(photo):
    return photo[:96, :128]


@pytest.fixture(scope="module")
def target(low_resolution):
    return low_resolution[:24, :32]


@pytest.fixture(scope="module")
def expected(band):
    return band[:96, :128]


@pytest.fixture(scope="module")
def noisy(expected):
    return np.float32(expected + np.random.default_rng(0).normal(0, 0.05, expected.shape))


@pytest.fixture(params=[None, 20], ids=["numpy", "dask"])
def chunks(request):
    return request.param and {"x": request.param}


@pytest.fixture
def open_geotiff(tmp_path, chunks):
    """Write pixels with rasterio, and open the file with rioxarray."""

    def open_geotiff(pixels, transform=None, crs="EPSG:32633", masked=False, **profile):
        bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
        count, height, width = bands.shape
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tif"
        arguments = "GTiff", width, height, count, crs, transform, bands.dtype
        with rasterio.open(path, "w", *arguments, **profile) as dataset:
            dataset.write(bands)
        return rioxarray.open_rasterio(path, chunks=chunks, masked=masked)

    return open_geotiff


def make_dataarray(pixels, step, origin=(0, 0), dims=("lat", "lon")):
    """A DataArray whose coordinates both ascend from `origin`."""
    coords = {
        dim: start + step * (np.arange(length) + 0.5)
        for dim, start, length in zip(dims, origin, pixels.shape, strict=False)
    }
    return xr.DataArray(pixels, coords, (*dims, "band")[: pixels.ndim])


def assert_restored(result, expected):
    assert np.abs(np.squeeze(np.asarray(result)) - expected).mean() < 0.01


def test_result_on_the_guides_grid_has_the_guides_crs(open_geotiff, target, guide, expected):
    southern_transform = Affine.translation(0, 10_000_000) @ GUIDE_TRANSFORM
    target = open_geotiff(target, TARGET_TRANSFORM)
    guide = open_geotiff(guide, southern_transform, "EPSG:32733")
    result = mm.upscale(target, guide)
    assert (result.rio.crs, result.rio.transform()) == ("EPSG:32733", southern_transform)
    assert_restored(result, expected)
    assert mm.measure(target, guide).fit > 0.9
    assert mm.upscale(target, guide, align_to="target").rio.crs == "EPSG:32633"
    assert target.rio.crs == target.copy().rio.crs == "EPSG:32633"


@pytest.mark.parametrize("function", [mm.upscale, mm.measure, mm.denoise])
def test_equal_coordinates_in_different_crs_raise_input_error(function, open_geotiff, noisy, guide):
    with pytest.raises(mm.InputError, match="different extents"):
        function(
            open_geotiff(noisy, GUIDE_TRANSFORM), open_geotiff(guide, GUIDE_TRANSFORM, "EPSG:32733")
        )


def test_target_without_georeferencing_takes_the_guides(open_geotiff, target, noisy, guide):
    guide = open_geotiff(guide, GUIDE_TRANSFORM)
    for function, pixels in ((mm.upscale, target), (mm.denoise, noisy)):
        result = function(open_geotiff(pixels, crs=None), guide)
        assert (result.rio.crs, result.rio.transform()) == ("EPSG:32633", GUIDE_TRANSFORM)


@settings(max_examples=12)
@given(
    st.sampled_from([("lat", "lon"), ("y", "x")]),
    st.sampled_from([1, 0.25]),
    st.lists(st.sampled_from([1, -1]), min_size=4, max_size=4),
)
def test_axis_directions_do_not_change_the_result(target, guide, expected, dims, step, directions):
    target = make_dataarray(target, 4 * step, dims=dims)[:: directions[0], :: directions[1]]
    guide = make_dataarray(guide, step, dims=dims)[:: directions[2], :: directions[3]]
    result = mm.upscale(target, guide)
    assert_restored(result[:: directions[0], :: directions[1]], expected)
    xr.align(result.sortby(list(dims)), guide.sortby(list(dims)), join="exact")


def test_one_degree_grids_with_opposite_latitudes_are_registered(
    chunks, target, noisy, guide, expected
):
    def make_input(pixels, step):
        array = make_dataarray(pixels, step, origin=(-48, 0))
        return array.chunk(lon=20) if chunks else array

    descending_guide = make_input(guide, 1)[::-1]
    assert mm.measure(make_input(target, 4), descending_guide).fit > 0.9
    assert_restored(mm.upscale(make_input(target, 4), descending_guide), expected)
    result = mm.denoise(make_input(noisy, 1), descending_guide)
    xr.testing.assert_allclose(result, mm.denoise(make_input(noisy, 1), make_input(guide, 1)))


def test_cf_units_identify_the_dimensions(target, guide, expected):
    arrays = [make_dataarray(x, step, dims=("j", "i")) for x, step in ((target, 1), (guide, 0.25))]
    for array in arrays:
        array.j.attrs["units"], array.i.attrs["units"] = "degrees_north", "degrees_east"
    result = mm.upscale(arrays[0][:, :24].T, arrays[1])
    assert (result.dims, result.i.attrs) == (("i", "j"), {"units": "degrees_east"})
    assert_restored(result.T, expected[:, :96])


def test_different_longitude_ranges_raise_input_error(target, guide):
    with pytest.raises(mm.InputError, match=r"longitudes .* one range"):
        mm.upscale(make_dataarray(target, 11.25), make_dataarray(guide, 11.25 / 4, (0, -180)))


def test_cropped_pixel_indices_do_not_register_the_pair(target, guide, expected, tmp_path):
    arrays = []
    for index, (pixels, margin) in enumerate(((np.uint8(255 * target), 2), (guide, 8))):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        arrays.append(rioxarray.open_rasterio(tmp_path / f"{index}.png")[..., margin:])
    assert_restored(mm.upscale(*arrays) / 255, expected[:, 8:])


def test_control_points_are_scaled(open_geotiff, target, guide):
    corners = [(0, 0), (0, 32), (24, 0), (24, 32)]
    gcps = [GroundControlPoint(*corner, *(TARGET_TRANSFORM @ corner[::-1])) for corner in corners]
    target = open_geotiff(target, gcps=gcps)
    result = mm.upscale(target, guide)
    np.testing.assert_allclose(
        [(p.row, p.col, p.x, p.y) for p in result.rio.get_gcps()],
        [(4 * p.row, 4 * p.col, p.x, p.y) for p in gcps],
        atol=0.3,
    )
    assert result.rio.crs == "EPSG:32633"
    assert [(p.row, p.col) for p in target.copy().rio.get_gcps()] == corners


def test_rpcs_are_scaled(open_geotiff, target, guide):
    constant, longitude, latitude = np.eye(20)[:3].tolist()
    rpcs = RPC(
        *(0, 100, 45, 0.01, constant, latitude, 11.5, 12),
        *(7, 0.01, constant, longitude, 15.5, 16),
    )
    result = mm.upscale(open_geotiff(target, crs=None, rpcs=rpcs), guide).rio.get_rpcs()
    assert (result.line_scale, result.samp_scale) == pytest.approx((48, 64), abs=0.1)
    assert (result.line_off, result.samp_off) == pytest.approx((47.5, 63.5), abs=0.3)


@pytest.mark.parametrize("first_column", [0, 8])
def test_rotated_transform_is_kept(first_column, open_geotiff, target, noisy, guide, expected):
    transform = GUIDE_TRANSFORM @ Affine.rotation(20)
    guide = open_geotiff(guide, transform)[..., first_column:]
    result = mm.upscale(open_geotiff(target, transform @ Affine.scale(4)), guide)
    assert result.rio.transform().almost_equals(transform @ Affine.translation(first_column, 0))
    np.testing.assert_allclose(result.xc, guide.xc)
    assert_restored(result, expected[:, first_column:])
    if not first_column:
        assert mm.denoise(open_geotiff(noisy, transform), guide).rio.transform() == transform


@pytest.mark.parametrize("function", [mm.upscale, mm.denoise])
def test_grid_mapping_and_encoded_nodata_survive_saving(
    function, open_geotiff, target, noisy, guide, tmp_path
):
    pixels, transform = (
        (target, TARGET_TRANSFORM) if function is mm.upscale else (noisy, GUIDE_TRANSFORM)
    )
    pixels = np.int16(10_000 * pixels)
    pixels[5, 5] = -9999
    array = open_geotiff(pixels, transform, masked=True, nodata=-9999)
    array = array.rename(spatial_ref="crs").rio.write_grid_mapping("crs")
    result = function(array, open_geotiff(guide, GUIDE_TRANSFORM))
    assert (result.rio.grid_mapping, result.rio.encoded_nodata) == ("crs", -9999)
    assert result.name is None
    result.rio.to_raster(tmp_path / "result.tif")
    with rasterio.open(tmp_path / "result.tif") as dataset:
        assert (dataset.crs, dataset.transform) == ("EPSG:32633", GUIDE_TRANSFORM)
        assert (dataset.dtypes, dataset.nodata) == (("int16",), -9999)
        assert (dataset.read() == -9999).sum() == (16 if function is mm.upscale else 1)


def test_packed_encoding_does_not_wrap_around(guide, tmp_path):
    edge = np.zeros((24, 32), np.float32)
    edge[:, 15:] = 1
    encoding = {"dtype": "int16", "scale_factor": 1 / 65534, "add_offset": 0.5}
    source = make_dataarray(edge, 0.4).rename("albedo")
    source.encoding = encoding | {"_FillValue": -32768}
    source.to_netcdf(tmp_path / "source.nc", engine="scipy")
    result = mm.upscale(xr.load_dataarray(tmp_path / "source.nc"), make_dataarray(guide, 0.1))
    result.to_netcdf(tmp_path / "result.nc", engine="scipy")
    saved = xr.load_dataarray(tmp_path / "result.nc")
    assert saved.encoding["dtype"] == np.int16
    np.testing.assert_allclose(saved, result, atol=1e-4)


def test_zarr_convention_attributes_are_rewritten(target, guide):
    arrays = [
        make_dataarray(pixels, step, dims=("y", "x"))
        .rio.write_crs(32633, convention=Convention.ZARR)
        .rio.write_transform(convention=Convention.ZARR)
        for pixels, step in ((target, 40), (guide, 10))
    ]
    assert mm.upscale(*arrays).attrs == arrays[1].attrs


@pytest.mark.parametrize("function", [mm.upscale, mm.denoise])
@pytest.mark.parametrize(
    "attrs",
    [
        {"missing_value": -9},
        {"missing_value": -9, "_FillValue": np.float32(-8)},
        {"missing_value": np.float32([-8, -9])},
    ],
)
def test_missing_value_is_nodata(function, attrs, chunks, target, noisy, guide):
    array = xr.DataArray((target if function is mm.upscale else noisy).copy(), dims=("y", "x"))
    array[5:7, 5:7] = np.nan
    expected = function(array, guide).fillna(-9)
    array = array.fillna(-9).assign_attrs(attrs)
    result = function(array.chunk(chunks) if chunks else array, guide)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_nodata_argument_adds_to_the_attribute(target, guide):
    array = xr.DataArray(target.copy(), dims=("y", "x"), attrs={"_FillValue": -9})
    array[5, 5], array[15, 15] = -9, -8
    result = mm.upscale(array, guide, nodata=-8)
    assert [int((result == value).sum()) for value in (-9, -8)] == [16, 16]


def test_dataset_raises_input_error(target, guide):
    with pytest.raises(mm.InputError, match="is a Dataset"):
        mm.upscale(make_dataarray(target, 4).to_dataset(name="band"), guide)


@pytest.mark.parametrize(
    "attrs", [{"valid_range": [0, 2]}, {"valid_max": 2.0}, {"valid_min": 0, "valid_max": 2}]
)
def test_values_outside_the_valid_range_are_nodata(attrs, target, guide, chunks):
    flagged = target.copy()
    flagged[8:12, 8:12], flagged[8:12, 12:16] = 5, 6
    array = xr.DataArray(flagged, dims=("y", "x"), attrs=attrs)
    result = mm.upscale(array.chunk(chunks) if chunks else array, guide).to_numpy()
    expected = mm.upscale(np.where(flagged > 2, np.nan, flagged), guide)
    np.testing.assert_allclose(np.where(result > 2, np.nan, result), expected, atol=1e-3)
    assert set(result[result > 2]) == {5, 6}


@pytest.mark.parametrize("valid_range", [np.int16([0, 2000]), np.float32([200, 220])])
def test_valid_range_of_packed_data_is_applied(valid_range, target, guide, tmp_path):
    packed = np.int16(1000 * target)
    packed[8:12, 8:12] = 30_000
    attrs = {"scale_factor": 0.01, "add_offset": 200.0, "valid_range": valid_range}
    xr.DataArray(packed, dims=("y", "x"), attrs=attrs).to_netcdf(tmp_path / "a.nc")
    result = mm.upscale(xr.load_dataarray(tmp_path / "a.nc"), guide, fill_holes=True)
    assert 200 <= result.min() < result.max() < 212


def test_result_saturates_at_the_valid_range(target, guide):
    array = xr.DataArray(target.clip(0.3, 0.6), dims=("y", "x"), attrs={"valid_range": [0.3, 0.6]})
    np.testing.assert_array_equal(
        mm.upscale(array, guide), mm.upscale(array.to_numpy(), guide).clip(0.3, 0.6)
    )


def test_valid_range_in_other_units_raises_input_error(target, guide):
    celsius = xr.DataArray(30 * target, dims=("y", "x"), attrs={"valid_range": [150, 400]})
    with pytest.raises(mm.InputError, match=r"the target .* valid_range"):
        mm.upscale(celsius, guide)
