"""`mm.denoise`: quality, units, outliers, nodata, tiling and thread safety."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.estimation.noise import measure_noise
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import blur_image, compute_luminance
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.tasks.denoise import plan_denoise


@pytest.fixture(scope="module")
def clean_pair():
    sample = tasks.find("denoise").load_sample_inputs()
    return sample.ground_truth[100:356, :320], sample.second[100:356, :320]


def add_noise(ground_truth, **options):
    return Degradation(**options).degrade_target(ground_truth, np.random.default_rng(0))


@pytest.mark.parametrize(("sigma", "min_gain_db"), [(5, 4), (25, 10), (75, 15)])
def test_noise_is_removed_with_specified_or_estimated_sigma(sigma, min_gain_db, clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=sigma)
    specified_psnr, estimated_psnr = (
        compute_psnr(ground_truth, mm.denoise(image, guide, s)) for s in (sigma / 255, None)
    )
    assert specified_psnr > compute_psnr(ground_truth, image) + min_gain_db
    assert estimated_psnr > specified_psnr - 0.5


def test_last_rows_are_denoised_like_interior_rows(clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=50)
    reference, result = (mm.denoise(image[:rows], guide[:rows])[233:241] for rows in (256, 241))
    assert (
        compute_psnr(ground_truth[233:241], result)
        > compute_psnr(ground_truth[233:241], reference) - 1
    )


def test_mean_color_is_preserved(clean_pair):
    ground_truth, guide = clean_pair
    result = mm.denoise(add_noise(ground_truth, noise=50), guide)
    np.testing.assert_allclose(result.mean((0, 1)), ground_truth.mean((0, 1)), atol=0.005)


def test_jpeg_with_camera_noise_and_shifted_guide_is_denoised(clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=20, shot=0.8, grain=0.5, jpeg=85)
    result = mm.denoise(
        np.uint8(image * 255 + 0.5), Degradation(shift=(3, -2)).degrade_guide(guide)
    )
    assert compute_psnr(ground_truth, result / 255) > compute_psnr(ground_truth, image) + 6


def test_unrelated_guide_edges_are_not_copied(clean_pair, photo):
    ramp = np.broadcast_to(np.linspace(0.3, 0.6, 256, dtype=np.float32)[:, None], photo.shape)
    error = mm.denoise(add_noise(ramp, noise=50), photo) - ramp
    edges = np.diff(photo.astype(float), axis=1).ravel()
    assert np.std(np.diff(error, axis=1).ravel()[np.abs(edges) > 40]) < 0.015


@pytest.mark.parametrize(("gain", "offset"), [(255, 0), (4095, 0), (40, 280), (1e-3, 0)])
def test_sigma_is_in_image_units(gain, offset, clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=25)
    result = (mm.denoise(image * gain + offset, guide, gain * 25 / 255) - offset) / gain
    assert (
        compute_psnr(ground_truth, result)
        > compute_psnr(ground_truth, mm.denoise(image, guide, 25 / 255)) - 1
    )


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([(), (1,), (2,), (3,), (4,), (5,)]),
    st.sampled_from([np.uint8, np.uint16, np.int32, np.float32, np.float64]),
)
def test_output_has_input_shape_and_dtype(height, width, channels, dtype):
    rng = np.random.default_rng(0)
    image = rng.uniform(50, 200, (height, width, *channels)).astype(dtype)
    result = mm.denoise(image, rng.random((height, width, 3)))
    assert (result.shape, result.dtype) == (image.shape, dtype)
    assert result.mean() == pytest.approx(image.mean(), abs=15)


def test_nan_and_constant_images_are_preserved(clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=25, holes=0.01)
    np.testing.assert_array_equal(np.isnan(mm.denoise(image, guide)), np.isnan(image))
    assert (mm.denoise(np.full(ground_truth.shape, 90, np.uint8), guide) == 90).all()


def test_output_is_independent_of_tiles_and_windows():
    sample = tasks.find("denoise").load_sample_inputs()
    image = sample.first.copy()
    image[150:260, 180:230] = np.nan
    untiled = np.nan_to_num(mm.denoise(image, sample.second, tile=1000))
    result = plan_denoise(RasterImage(image), RasterImage(sample.second), tile=200)
    assert len(result.tile_windows) > 1
    assert compute_psnr(untiled, np.nan_to_num(result.compute_image().pixels)) > 60
    for window in (np.s_[131:170, 203:377], np.s_[440:448, 0:1]):
        assert (
            compute_psnr(untiled[window], np.nan_to_num(result.compute_window(*window).pixels)) > 60
        )


@pytest.mark.parametrize("size", [96, 256])
@pytest.mark.parametrize("sigma", [None, 10 / 255])
@pytest.mark.parametrize("value", [1.5, 30, 1e4])
def test_highlight_is_preserved_and_scene_is_denoised(value, sigma, size, clean_pair):
    ground_truth, guide = (image[:size, :size].copy() for image in clean_pair)
    ground_truth[40:52, 41:53] = value
    image = add_noise(ground_truth, noise=10)
    result = mm.denoise(image, guide, sigma)
    np.testing.assert_allclose(result[40:52, 41:53], value, atol=max(0.05 * value, 0.15))
    assert (
        compute_psnr(ground_truth[56:], result[56:])
        > compute_psnr(ground_truth[56:], image[56:]) + 5
    )


def test_highlight_in_dim_16_bit_scene_keeps_its_color(clean_pair):
    ground_truth, guide = clean_pair
    image = np.uint16(2000 * add_noise(ground_truth, noise=8).clip(0, 1))
    image[40:52, 41:53] = highlight_color = (12000, 8400, 4800)
    np.testing.assert_allclose(
        mm.denoise(image, guide)[40:52, 41:53] / highlight_color, 1, atol=0.05
    )


@given(
    st.tuples(st.integers(0, 95), st.integers(0, 127)),
    st.sampled_from([4, -50, 65535, 1e6, -1e30, 3e38, -3.4028235e38, -3.40282e38]),
    st.sampled_from([0, 1]),
    st.sampled_from([slice(None), 1]),
)
def test_outlier_is_preserved_and_has_only_local_effect(
    clean_pair, position, value, input_index, bands
):
    pair = [add_noise(clean_pair[0][:96, :128], noise=15), clean_pair[1][:96, :128].copy()]
    expected = mm.denoise(*pair)
    pair[input_index][*position, bands] = value
    result = mm.denoise(*pair)
    distant_mask = np.hypot(*(np.mgrid[:96, :128] - np.reshape(position, (2, 1, 1)))) > 24
    assert compute_psnr(expected[distant_mask], result[distant_mask]) > 55
    if input_index == 0:
        np.testing.assert_array_equal(result[*position, bands], np.float32(value))
    result[position] = expected[position]
    assert np.abs(result - expected).max() < 0.25


def test_stuck_pixel_within_value_range_is_preserved(clean_pair):
    image = np.uint8(100 * add_noise(clean_pair[0], noise=10).clip(0, 1))
    image[50, 60] = 255
    assert (mm.denoise(image, clean_pair[1])[50, 60] == 255).all()


@given(
    st.sampled_from(["mask", "alpha", "nodata"]),
    st.tuples(st.integers(0, 60), st.integers(0, 90)),
    st.integers(1, 50),
    st.sampled_from([0, 65535]),
)
def test_nodata_values_are_preserved_and_do_not_affect_valid_pixels(
    clean_pair, nodata_encoding, corner, size, nodata_value
):
    ground_truth, guide = (image[:96, :128] for image in clean_pair)
    image = np.uint16(65535 * add_noise(ground_truth, noise=15).clip(0.001, 0.999))
    nodata_mask = np.zeros(image.shape, bool)
    nodata_mask[corner[0] :, corner[1] :][:size, :size] = True
    expected = mm.denoise(np.where(nodata_mask, np.nan, image / 65535), guide)
    image[nodata_mask] = nodata_value
    if nodata_encoding == "mask":
        result = mm.denoise(np.ma.MaskedArray(image, nodata_mask), guide)
        np.testing.assert_array_equal(result.mask, nodata_mask)
    elif nodata_encoding == "alpha":
        result = mm.denoise(np.dstack([image, np.uint16(65535 * ~nodata_mask[..., 0])]), guide)[
            ..., :3
        ]
    else:
        result = mm.denoise(image, guide, nodata=nodata_value)
    result = np.asarray(result)
    assert (result[nodata_mask] == nodata_value).all()
    assert compute_psnr(expected[~nodata_mask], result[~nodata_mask] / 65535) > 70


def test_pixels_next_to_nodata_are_denoised(clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=25)
    nodata_mask = np.zeros(image.shape, bool)
    nodata_mask[:, 150:200] = True
    border = np.s_[:, [146, 147, 148, 149, 200, 201, 202, 203]]
    reference, result = (
        mm.denoise(image, guide),
        mm.denoise(np.ma.MaskedArray(image, nodata_mask), guide).data,
    )
    assert (
        compute_psnr(ground_truth[border], result[border])
        > compute_psnr(ground_truth[border], reference[border]) - 2.5
    )


@pytest.mark.parametrize("uses_mask", [True, False])
def test_nodata_values_in_guide_do_not_affect_output(uses_mask, clean_pair):
    image, results = add_noise(clean_pair[0][:96, :128], noise=25), []
    nodata_mask = np.zeros(image.shape, bool)
    nodata_mask[30:60, 40:70] = True
    for nodata_value in (0, np.random.default_rng(0).random(image.shape)):
        guide = np.where(nodata_mask, nodata_value, clean_pair[1][:96, :128])
        rgba = np.uint16(65535 * np.dstack([np.float64(guide), ~nodata_mask[..., 0]]))
        guide = np.ma.MaskedArray(guide, nodata_mask) if uses_mask else rgba
        results.append(mm.denoise(image, guide))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_noise_free_image_is_nearly_unchanged(clean_pair):
    ground_truth, guide = clean_pair
    image = np.uint8(255 * ground_truth + 0.5)
    assert compute_psnr(image / 255, mm.denoise(image, guide) / 255) > 44


def test_low_frequency_chroma_noise_is_removed(clean_pair):
    ground_truth, guide = clean_pair
    chroma_noise = blur_image(
        np.random.default_rng(1).normal(size=ground_truth.shape).astype("f"), 4
    )
    chroma_noise -= compute_luminance(chroma_noise)
    image = add_noise(ground_truth, noise=4, grain=0.6) + chroma_noise * (
        5 / 255 / chroma_noise.std()
    )
    before, after = (
        blur_image(x - ground_truth, 2).std() for x in (image, mm.denoise(image, guide))
    )
    assert after < 0.7 * before


def test_noise_is_estimated_as_function_of_brightness():
    luminance = np.linspace(0.02, 1, 48, dtype=np.float32)[:, None, None, None] * np.ones(
        (64, 64, 3)
    )
    noise = measure_noise(np.random.default_rng(0).poisson(1000 * luminance) / 1000)
    np.testing.assert_allclose(noise.sigmas, np.sqrt(noise.brightness / 1000), rtol=0.2)
    assert noise.chroma_sigma < 0.002


@pytest.mark.parametrize("region_type", ["saturated", "noise_free"])
def test_noise_free_region_does_not_disable_denoising(region_type, clean_pair):
    ground_truth, guide = clean_pair
    image = add_noise(ground_truth, noise=20)
    image[:140] = add_noise(
        np.ones_like(ground_truth) if region_type == "saturated" else ground_truth, noise=0.2
    )[:140]
    assert (
        compute_psnr(ground_truth[160:], mm.denoise(image, guide)[160:])
        > compute_psnr(ground_truth[160:], image[160:]) + 9
    )


@given(st.integers(1, 6), st.sampled_from([np.uint8, np.uint16, np.float32]), st.booleans())
def test_every_band_is_denoised_for_either_band_axis(clean_pair, bands, dtype, is_channels_first):
    ground_truth, guide = (image[:64, :80] for image in clean_pair)
    ground_truth = 0.2 + 0.6 * np.tile(ground_truth, 2)[..., :bands]
    full_scale = 1 if dtype is np.float32 else np.iinfo(dtype).max
    image = (full_scale * add_noise(ground_truth, noise=15).clip(0, 1)).astype(dtype)
    if is_channels_first:
        result = mm.denoise(image.transpose(2, 0, 1), guide.transpose(2, 0, 1)).transpose(1, 2, 0)
    else:
        result = mm.denoise(image, guide)
    for band in np.moveaxis([ground_truth, result / full_scale, image / full_scale], -1, 0):
        assert compute_psnr(band[0], band[1]) > compute_psnr(band[0], band[2]) + 4


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("alpha_pattern", ["opaque", "ramp", "matte", "speckled"])
def test_alpha_channel_is_preserved(alpha_pattern, bands, clean_pair):
    ground_truth, guide = (image[:96, :128] for image in clean_pair)
    image = np.uint8(255 * add_noise(ground_truth, noise=15).clip(0, 1))[..., :bands]
    y, x = np.mgrid[:96, :128]
    alpha = {
        "opaque": 0 * x + 255,
        "ramp": 1 + 0.7 * x + 1.3 * y,
        "matte": np.clip(20 * (45 - np.hypot(y - 48, x - 64)), 0, 255),
        "speckled": 255 * (np.random.default_rng(0).random(x.shape) < 0.7),
    }[alpha_pattern].astype(np.uint8)
    result = mm.denoise(np.dstack([image, alpha]), guide)
    np.testing.assert_array_equal(result[..., -1], alpha)
    ground_truth, result, image = (
        x[alpha > 0][:, :bands] for x in (ground_truth, result / 255, image / 255)
    )
    assert compute_psnr(ground_truth, result) > compute_psnr(ground_truth, image) + 2


def test_concurrent_calls_match_sequential_calls(clean_pair):
    ground_truth, guide = clean_pair
    input_pairs = [
        (add_noise(ground_truth[:rows], noise=25), guide[:rows]) for rows in (40, 90, 64, 130)
    ]
    with ThreadPoolExecutor(4) as pool:
        for inputs, result in zip(
            input_pairs, pool.map(lambda inputs: mm.denoise(*inputs), input_pairs), strict=True
        ):
            np.testing.assert_array_equal(result, mm.denoise(*inputs))


def test_invalid_input_raises_value_error(clean_pair):
    ground_truth, guide = clean_pair
    with pytest.raises(ValueError, match="own units"):
        mm.denoise(ground_truth, guide, sigma=25)
    with pytest.raises(ValueError, match="same size"):
        mm.denoise(ground_truth, guide[1:])
