"""Arrays and files get the same band axis and alpha band, or the same error."""

import dask.array as da
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import keras_mmunfold as mm
from keras_mmunfold.io.arrays import ArrayPair
from keras_mmunfold.io.formats import read_image

AMBIGUOUS_AXIS = "first or its last axis"


def make_cube(guide, scale, band_count):
    """A bands-last cube of the guide's scene."""
    height, width = (length // scale for length in guide.shape[:2])
    band = guide[..., 0].reshape(height, scale, width, scale).mean(axis=(1, 3)) / 255
    return np.float32(band[..., None] * np.linspace(0.5, 1, band_count))


def compute_rmse(first, second):
    return np.sqrt(np.mean((np.float64(first) - second) ** 2))


@pytest.fixture(scope="module")
def clean(photo):
    return photo[:64, :80]


@pytest.fixture(scope="module")
def noisy(clean):
    return np.uint8(np.clip(clean + np.random.default_rng(0).normal(0, 15, clean.shape), 0, 255))


@pytest.fixture(scope="module")
def cloud_mask():
    mask = np.zeros((64, 80), np.uint8)
    mask[10:30, 20:50] = 1
    return mask


@pytest.mark.parametrize("function", [mm.upscale, mm.measure])
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, xr.DataArray])
@pytest.mark.parametrize("band_count", [31, 32, 33])
def test_ambiguous_band_axis_raises_input_error(function, wrap, band_count, photo):
    guide = photo[:128, :128]
    cube = np.moveaxis(make_cube(guide, 4, band_count), -1, 0)
    with pytest.raises(mm.InputError, match=f"{AMBIGUOUS_AXIS}.*band_axis=0"):
        function(wrap(cube), guide)


@pytest.mark.parametrize("wrap", [np.asarray, xr.DataArray])
def test_band_axis_resolves_an_ambiguous_cube(wrap, photo):
    guide = photo[:64, :64]
    cube = make_cube(guide, 4, 16)
    expected = mm.upscale(cube, guide, band_axis=-1)
    result = mm.upscale(wrap(np.moveaxis(cube, -1, 0)), guide, band_axis=0)
    np.testing.assert_allclose(np.moveaxis(np.asarray(result), 0, -1), expected, atol=1e-5)
    assert compute_rmse(expected[..., -1], guide[..., 0] / 255) < 0.01
    with pytest.raises(mm.InputError, match="band_axis is 1"):
        mm.upscale(cube, guide, band_axis=1)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, xr.DataArray])
def test_cube_with_equal_axes_is_read_bands_last_if_it_matches_the_guide(wrap, photo):
    guide = photo[:64, :64]
    cube = make_cube(guide, 4, 16)
    expected = mm.upscale(cube, guide, band_axis=-1)
    np.testing.assert_allclose(mm.upscale(wrap(cube), guide), expected, atol=1e-5)


@pytest.mark.parametrize("size", [8, 32, 128])
@pytest.mark.parametrize("sign", [1, -1])
def test_cube_with_equal_axes_is_accepted_only_with_bands_last(size, sign, photo):
    guide = np.tile(photo, (3, 2, 1))[: 4 * size, : 4 * size]
    cube = sign * make_cube(guide, 4, size)
    cube[0, 0], cube[1, 1] = np.nan, -9999
    np.testing.assert_array_equal(ArrayPair(cube, guide, "cube", -9999).target.pixels, cube)
    with pytest.raises(mm.InputError, match=AMBIGUOUS_AXIS):
        ArrayPair(np.moveaxis(cube, -1, 0), guide, "cube", -9999)


@pytest.mark.parametrize("content", ["noise", "constant", "nodata", "bands first with a gradient"])
def test_cube_with_equal_axes_and_inconclusive_content_raises_input_error(content, photo):
    noise = np.random.default_rng(0).random((32, 32, 32))
    guide = 0.2 * photo[:128, :128] + np.linspace(0, 200, 128)[:, None, None]
    cube = {
        "noise": noise,
        "constant": np.ones_like(noise),
        "nodata": np.full_like(noise, np.nan),
        "bands first with a gradient": noise + np.arange(32)[:, None, None],
    }[content]
    with pytest.raises(mm.InputError, match=AMBIGUOUS_AXIS):
        mm.measure(cube, guide)


@pytest.mark.parametrize(("suffix", "write"), [(".npy", np.save), (".tif", tifffile.imwrite)])
def test_command_and_function_agree_on_a_nearly_cubic_array(
    suffix, write, photo, save_image, run_cli, run_cli_expecting_error, tmp_path
):
    guide, path = photo[:64, :64], tmp_path / f"cube{suffix}"
    cube = make_cube(guide, 4, 15)
    arguments = "upscale", path, save_image("guide.png", guide), "-o", tmp_path / "result.npy"
    write(path, np.moveaxis(cube, -1, 0))
    assert AMBIGUOUS_AXIS in run_cli_expecting_error(*arguments)
    write(path, cube)
    run_cli(*arguments)
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), mm.upscale(cube, guide), atol=1e-4)


@given(st.integers(8, 12), st.integers(8, 12), st.integers(1, 14), st.booleans(), st.booleans())
def test_band_axis_is_never_misread(photo, height, width, band_count, is_first, is_guide_first):
    guide = photo[: 4 * height, : 4 * width]
    cube = make_cube(guide, 4, band_count)
    target = np.moveaxis(cube, -1, 0) if is_first else cube
    try:
        sensor = mm.measure(
            target, np.moveaxis(guide, -1, 0) if is_guide_first else guide, register=False
        )
    except mm.InputError as error:
        assert AMBIGUOUS_AXIS in str(error)
        assert band_count > 4
    else:
        assert (sensor.samples.size, len(sensor.noise)) == ((height, width), band_count)
        assert sensor.fit > 0.9


def test_default_dimension_names_do_not_identify_the_band_axis(clean, noisy):
    result = mm.denoise(xr.DataArray(np.moveaxis(noisy, -1, 0)), xr.DataArray(clean[..., 1]))
    np.testing.assert_array_equal(result.transpose(..., "dim_0"), mm.denoise(noisy, clean[..., 1]))


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("color_count", [1, 3])
def test_cloud_mask_is_not_alpha(wrap, dtype, color_count, clean, noisy, cloud_mask):
    colors = noisy[..., :color_count].astype(dtype)
    result = np.asarray(mm.denoise(wrap(np.dstack([colors, cloud_mask])), clean))
    np.testing.assert_array_equal(result[..., :-1], mm.denoise(colors, clean))
    np.testing.assert_array_equal(result[..., -1], cloud_mask)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("library", ["rasterio", "tifffile"])
@pytest.mark.parametrize("cloud_value", [0, 1])
def test_cloud_mask_in_a_file_is_not_alpha(library, cloud_value, noisy, cloud_mask, tmp_path):
    pixels, path = np.dstack([noisy, cloud_value * cloud_mask]), tmp_path / "scene.tif"
    if library == "tifffile":
        tifffile.imwrite(path, pixels)
    else:
        transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
        with rasterio.open(path, "w", "GTiff", 80, 64, 4, None, transform, "uint8") as dataset:
            dataset.write(np.moveaxis(pixels, -1, 0))
    np.testing.assert_array_equal(read_image(path).pixels, pixels)


def test_binary_float_band_raises_input_error(clean, noisy, cloud_mask):
    image = np.dstack([noisy / 255, cloud_mask])
    with pytest.raises(mm.InputError, match=r"the noisy image .* alpha or a mask"):
        mm.denoise(image, clean)
    with pytest.raises(mm.InputError, match=r"the guide .* alpha or a mask"):
        mm.upscale(noisy[::4, ::4], image)


def test_nodata_at_full_scale_is_not_alpha(clean, noisy):
    image = np.dstack([noisy, noisy[..., 0]]).clip(1, 254)
    image[:, 30:] = 255
    result = mm.denoise(image, clean, nodata=255)
    errors = [compute_rmse(x[:, :30, 3], clean[:, :30, 0]) for x in (result, image)]
    assert errors[0] < 0.6 * errors[1]


def test_transparent_pixels_of_an_upscaled_array_do_not_affect_the_result(clean):
    target = np.dstack([clean[2::4, 2::4], np.full((16, 20), 255, np.uint8)])
    results = []
    for hidden_value in (0, 255):
        target[4:8, 4:8] = *[hidden_value] * 3, 0
        results.append(mm.upscale(target, clean))
    is_visible = results[0][..., 3] > 0
    assert np.count_nonzero(~is_visible) == 16 * 16
    np.testing.assert_array_equal(results[0][is_visible], results[1][is_visible])


@pytest.mark.parametrize("sigma", [None, 15])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_noise_free_band_is_returned_unchanged(sigma, dtype, clean, noisy, cloud_mask):
    rows, columns = np.indices(cloud_mask.shape)
    for band in (cloud_mask, rows // 8 + columns // 20, np.rint(0.7 * rows + 1.3 * columns)):
        result = mm.denoise(np.dstack([noisy, band]).astype(dtype), clean, sigma)
        np.testing.assert_array_equal(result[..., -1], band)


@pytest.mark.parametrize("band_count", [16, 17])
def test_ambiguous_npy_file_raises_input_error(
    band_count, photo, save_image, run_cli_expecting_error, tmp_path
):
    np.save(tmp_path / "cube.npy", np.moveaxis(make_cube(photo[:64, :64], 4, band_count), -1, 0))
    inputs = tmp_path / "cube.npy", save_image("guide.png", photo[:64, :64])
    assert AMBIGUOUS_AXIS in run_cli_expecting_error(
        "upscale", *inputs, "-o", tmp_path / "result.npy"
    )


def test_binary_float_band_from_tifffile_raises_input_error(noisy, cloud_mask, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([noisy / 255, cloud_mask]), photometric="rgb")
    with pytest.raises(mm.InputError, match="alpha or a mask"):
        read_image(tmp_path / "a.tif")
