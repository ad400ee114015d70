"""Upscaling of images with outliers, masked pixels and nodata."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import blur_image, resize_image
from keras_mmunfold.io.formats import read_image, write_image
from keras_mmunfold.metrics.fidelity import compute_psnr

GUIDE = data.astronaut()[:256, 128:384]
GROUND_TRUTH = np.float32(GUIDE @ [0.7, -0.1, 0.25] / 255 + 0.1)
TARGET = resize_image(GROUND_TRUTH[..., None], (64, 64))[..., 0]


def make_distant_mask(row, column, distance=24):
    y, x = np.ogrid[:256, :256]
    return np.maximum(abs(y - 4 * row - 1.5), abs(x - 4 * column - 1.5)) > distance


@given(
    st.integers(0, 63),
    st.integers(0, 63),
    st.sampled_from([3, 30, 1e3, 1e6, 1e30, -1e4]),
    st.sampled_from(["spectral", "depth"]),
)
def test_outlier_is_preserved_and_has_only_local_effect(row, column, value, model):
    target, distant_mask = TARGET.copy(), make_distant_mask(row, column)
    target[row, column] = value
    result = mm.upscale(target, GUIDE, model)
    assert compute_psnr(mm.upscale(TARGET, GUIDE, model)[distant_mask], result[distant_mask]) > 45
    if abs(value) > 10:
        assert result[4 * row + 1, 4 * column + 2] == pytest.approx(value, rel=0.01)


def test_block_of_outliers_has_only_local_effect():
    target, distant_mask = TARGET.copy(), make_distant_mask(32, 32, 30)
    target[31:33, 31:34] = 1e6
    assert (
        compute_psnr(
            mm.upscale(TARGET, GUIDE)[distant_mask], mm.upscale(target, GUIDE)[distant_mask]
        )
        > 45
    )


def test_stuck_pixel_in_thermal_image_has_only_local_effect():
    target, distant_mask = np.uint16(7000 + 500 * TARGET), make_distant_mask(32, 32, 8)
    expected = mm.upscale(target, GUIDE)
    target[32, 32] = 65535
    result = mm.upscale(target, GUIDE)
    assert result.max() == 65535
    assert compute_psnr(expected[distant_mask] / 500, result[distant_mask] / 500) > 45


@pytest.mark.parametrize("star_count", [8, 60])
def test_star_field_background_is_no_worse_than_bicubic(star_count):
    rng, sky = np.random.default_rng(0), np.zeros((256, 256, 1), np.float32)
    sky[*rng.integers(256, size=(2, star_count)), 0] = 10 ** rng.uniform(3, 6, star_count)
    ground_truth = blur_image(sky, 1.0) + 100
    target = resize_image(ground_truth, (64, 64)) + rng.normal(0, 0.5, (64, 64, 1))
    guide = np.uint8(np.clip(20 * np.log1p(ground_truth - 100) + 10, 0, 255))
    background_mask = blur_image(np.float32(sky > 0), 3.0) < 1e-4
    result, baseline = mm.upscale(target, guide), resize_image(target, (256, 256))
    assert (
        np.abs(result - ground_truth)[background_mask].mean()
        < 1.2 * np.abs(baseline - ground_truth)[background_mask].mean()
    )


def test_bright_shapes_on_black_keep_corners_and_lines():
    ground_truth = np.zeros((256, 256, 1), np.float32)
    ground_truth[101:139, 90:131] = ground_truth[30:200, 201:205] = 1
    target = resize_image(ground_truth, (64, 64)) + np.random.default_rng(0).normal(
        0, 1e-3, (64, 64, 1)
    )
    assert compute_psnr(ground_truth, mm.upscale(target, np.uint8(200 * ground_truth))) > 45


@pytest.mark.parametrize("model", ["spectral", "depth"])
@pytest.mark.parametrize("extreme_value", [-3.4028235e38, -3.40282e38, 3.4028235e38])
def test_float32_extremes_are_nodata(extreme_value, model):
    target = TARGET.copy()
    target[32, 32] = extreme_value
    result, expected = (
        mm.upscale(target, GUIDE, model),
        np.where(target == target[32, 32], np.nan, target),
    )
    expected = np.nan_to_num(mm.upscale(expected, GUIDE, model), nan=target[32, 32])
    np.testing.assert_array_equal(result, expected)


@given(st.integers(0, 99), st.sampled_from([1, 2, 4, 7]), st.sampled_from(["spectral", "depth"]))
def test_masked_and_nodata_values_do_not_affect_valid_pixels(seed, bands, model):
    rng = np.random.default_rng(seed)
    target = np.uint16(1000 + 3000 * TARGET[:32, :32, None] ** np.linspace(1, 2, bands))
    nodata_mask = np.broadcast_to(
        np.kron(rng.random((8, 8)) < 0.15, np.ones((4, 4)))[..., None] > 0, target.shape
    )
    expected_mask, guide = nodata_mask.repeat(4, 0).repeat(4, 1), GUIDE[:128, :128]
    masked = mm.upscale(
        np.ma.array(
            np.where(nodata_mask, rng.integers(65536), target).astype(np.uint16), mask=nodata_mask
        ),
        guide,
        model,
    )
    with_nodata_value = mm.upscale(
        np.where(nodata_mask, np.uint16(65535), target), guide, model, nodata=65535
    )
    np.testing.assert_array_equal(masked.mask, expected_mask)
    np.testing.assert_array_equal(masked.filled(65535), with_nodata_value)


def test_masked_guide_values_do_not_affect_output():
    mask = np.zeros(GUIDE.shape, bool)
    mask[60:120, 60:120] = True
    first, second = (
        mm.upscale(TARGET, np.ma.array(np.where(mask, np.uint8(value), GUIDE), mask=mask))
        for value in (0, 255)
    )
    np.testing.assert_array_equal(first, second)


def test_transparent_pixels_are_nodata(save_image, run_cli, tmp_path):
    alpha = np.full((64, 64, 1), 255, np.uint8)
    alpha[20:40, 20:40], results = 0, []
    for hidden_value in (0, 255):
        pixels = np.where(alpha, np.uint8(200 * TARGET[..., None]), np.uint8(hidden_value))
        write_image(tmp_path / "target.png", RasterImage(pixels, alpha=alpha))
        run_cli(
            "upscale",
            tmp_path / "target.png",
            save_image("guide.png", GUIDE),
            "-o",
            tmp_path / f"{hidden_value}.png",
        )
        results.append(read_image(tmp_path / f"{hidden_value}.png"))
    opaque_mask = alpha.repeat(4, 0).repeat(4, 1) > 0
    np.testing.assert_array_equal(results[0].alpha > 0, opaque_mask)
    np.testing.assert_array_equal(results[0].pixels[opaque_mask], results[1].pixels[opaque_mask])


@pytest.mark.parametrize("bands", [1, 3, 6])
def test_channels_first_input_matches_channels_last(bands):
    cube = TARGET[..., None] ** np.linspace(1, 2, bands, dtype=np.float32)
    result = mm.upscale(np.moveaxis(cube, -1, 0), np.moveaxis(GUIDE, -1, 0))
    np.testing.assert_allclose(np.moveaxis(result, 0, -1), mm.upscale(cube, GUIDE), atol=1e-5)


def make_filled_pair():
    """Return a uint16 pair with a slanted border of untagged zeros."""
    fill_mask = np.add.outer(np.arange(256) // 3, np.arange(256)) < 90
    target = np.where(fill_mask[2::4, 2::4], 0, 200 + 2000 * TARGET)
    return np.uint16(target), np.uint16(np.where(fill_mask, 0, 200 + 2000 * GROUND_TRUTH))


def test_shared_border_of_zeros_is_nodata(save_image, run_cli, tmp_path):
    target, guide = make_filled_pair()
    expected = mm.upscale(np.ma.masked_equal(target, 0), np.ma.masked_equal(guide, 0)).filled(0)
    np.testing.assert_array_equal(mm.upscale(target, guide), expected)
    outputs = "-o", tmp_path / "out.png", "--save-guide", tmp_path / "guide.png"
    run_cli("upscale", save_image("a.png", target), save_image("b.png", guide), *outputs)
    np.testing.assert_array_equal(read_image(tmp_path / "out.png").pixels[..., 0], expected)


def test_nodata_option_also_applies_to_the_guide(save_image, run_cli, tmp_path):
    guide, nodata_mask = np.uint16(GUIDE) * 16, np.zeros(GUIDE.shape, bool)
    nodata_mask[100:140, 60:200] = True
    guide[nodata_mask] = 9999
    expected = mm.upscale(TARGET, np.ma.MaskedArray(guide, nodata_mask))
    np.testing.assert_array_equal(mm.upscale(TARGET, guide, nodata=9999), expected)
    inputs = save_image("a.tif", TARGET), save_image("b.png", guide)
    run_cli("upscale", *inputs, "--nodata", 9999, "-o", tmp_path / "out.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "out.tif").pixels[..., 0], expected)
