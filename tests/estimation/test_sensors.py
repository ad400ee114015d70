"""Estimation of the forward model, and super-resolution with that estimate."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.evaluation import pansharpen_mtf_glp
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import PSF, blur_image, make_translation, resize_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.downsampling import Downsampling

RGB = data.astronaut()[:256, 96:416]
BAND = np.float32(RGB[..., :1] / 255)
GUIDE = np.ascontiguousarray(RGB[..., [1, 1, 2]])  # Omits the red channel, which is `BAND`.


def simulate_target(image, scale=4, **degradation):
    return Degradation(scale, **degradation).degrade_target(image, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["bicubic", "box"])
def test_downsampling_matches_pillow(name):
    operator = Downsampling.from_grid(PSF(name), Grid((256, 320)).with_size((64, 80)), BAND.shape)
    np.testing.assert_allclose(
        operator.forward(BAND), resize_image(BAND, (64, 80), name), atol=1e-5
    )


@given(st.floats(0.1, 0.9), st.sampled_from([1.25, 2, 4, 5]))
def test_gaussian_psf_has_requested_mtf_and_a_right_inverse(mtf, ratio):
    grid = Grid((200, 200)).scale_size(1 / ratio)
    operator = Downsampling.from_grid(PSF("gaussian", mtf), grid, (200, 200))
    phase = np.pi * (np.arange(200) - grid.matrix[0, 2]) / ratio
    response = operator.forward(np.float32(np.tile(np.cos(phase), (200, 1))[..., None]))
    assert np.abs(response[:, 8:-8]).mean() == pytest.approx(mtf, abs=0.1 if ratio < 2 else 0.03)
    downsampled = operator.forward(BAND[:200, :200])
    assert compute_psnr(downsampled, operator.forward(operator.pseudo_inverse(downsampled))) > 65


@given(st.floats(0.12, 0.42), st.floats(-1.5, 1.5), st.floats(-1.5, 1.5), st.sampled_from([2, 4]))
def test_mtf_and_offset_are_estimated_blindly(mtf, x, y, ratio):
    grid = Grid((256, 320)).compose_transform(make_translation(x, y)).scale_size(1 / ratio)
    target = Downsampling.from_grid(PSF("gaussian", mtf), grid, BAND.shape).forward(BAND)
    sensor = mm.measure(target, GUIDE)
    assert sensor.blur == pytest.approx(mtf, abs=0.05)
    assert sensor.offset == pytest.approx((x, y), abs=0.25)
    assert sensor.origin == "measured"


@pytest.mark.parametrize("sampling", ["bicubic", "box"])
def test_resampling_kernel_is_identified(sampling):
    sensor = mm.measure(simulate_target(np.float32(RGB[..., 1:2] / 255), sampling=sampling), RGB)
    assert (sensor.sampling, sensor.offset) == (sampling, (0, 0))


def simulate_bands(psfs):
    """Sample each channel of `RGB` through its own PSF."""
    grid, planes = Grid((256, 320)).scale_size(1 / 4), np.float32(RGB.transpose(2, 0, 1) / 255)
    operators = [Downsampling.from_grid(psf, grid, (256, 320)) for psf in psfs]
    return np.dstack([x.forward(plane) for x, plane in zip(operators, planes, strict=True)])


def test_mtf_is_estimated_for_each_band():
    mtfs = [0.18, 0.3, 0.42]
    sensor = mm.measure(simulate_bands([PSF("gaussian", mtf) for mtf in mtfs]), RGB.mean(axis=-1))
    assert sensor.blur == pytest.approx(mtfs, abs=0.04)


def test_offset_between_bands_is_estimated_and_corrected():
    psfs = [PSF("gaussian", 0.3, (x, 0.0)) for x in (-0.1, 0.0, 0.1)]
    target, guide = simulate_bands(psfs), RGB.mean(axis=-1)
    first, _, last = mm.measure(target, guide).filters
    assert last.offset[0] - first.offset[0] == pytest.approx(0.2, abs=0.06)
    aligned_psnr = compute_psnr(RGB / 255, mm.upscale(simulate_bands(3 * psfs[1:2]), guide))
    assert compute_psnr(RGB / 255, mm.upscale(target, guide)) > aligned_psnr - 1.5


@pytest.mark.parametrize("sharpening", [0, 0.8])
def test_mtf_compensation_is_estimated(sharpening):
    target = simulate_bands(3 * [PSF("gaussian", 0.25, sharpening=sharpening)])
    for psf in mm.measure(target, RGB.mean(axis=-1)).filters:
        assert psf.sharpening == pytest.approx(sharpening, abs=0.15)
        assert psf.mtf_at_nyquist == pytest.approx(0.25, abs=0.04)


def test_patches_avoid_nodata_that_covers_most_of_a_scene():
    guide = np.tile(GUIDE, (5, 4, 1))
    target = simulate_target(np.tile(BAND, (5, 4, 1)), mtf=0.2)
    target[:, :295] = np.nan
    sensor = mm.measure(target, guide, register=False)
    assert (sensor.origin, sensor.blur) == ("measured", pytest.approx(0.2, abs=0.03))


def test_noise_is_estimated_in_target_units():
    sensor = mm.measure(1000 * simulate_target(BAND, noise=5.1), RGB)
    assert sensor.noise == pytest.approx([20], rel=0.15)


def test_unrelated_guide_reports_the_default_psf_as_assumed():
    with pytest.warns(mm.RegistrationWarning):
        sensor = mm.measure(simulate_target(BAND, mtf=0.2), GUIDE[::-1, ::-1])
    assert (sensor.sampling, sensor.origin, sensor.offset) == ("bicubic", "assumed", (0, 0))
    assert "cannot tell" in str(sensor)


@pytest.mark.parametrize("degradation", [{"mtf": 0.3}, {"mtf": 0.15}, {"sampling": "box"}])
def test_other_psfs_score_within_1_db_of_bicubic(degradation):
    bicubic_psnr = compute_psnr(BAND, mm.upscale(simulate_target(BAND), GUIDE))
    result = mm.upscale(simulate_target(BAND, **degradation), GUIDE)
    assert compute_psnr(BAND, result) > bicubic_psnr - 1


def test_blur_option_overrides_the_estimate_for_each_band():
    mtfs = [0.15, 0.4]
    target = np.dstack([simulate_target(BAND, mtf=mtf) for mtf in mtfs])
    matched, swapped = (mm.upscale(target, GUIDE, blur=blur) for blur in (mtfs, mtfs[::-1]))
    for index, mtf in enumerate(mtfs):
        expected = mm.upscale(target[..., index], GUIDE, blur=mtf)
        assert compute_psnr(expected, matched[..., index]) > 45
        assert compute_psnr(expected, swapped[..., index]) < 35


@pytest.mark.parametrize(
    ("degradation", "min_psnr"),
    [({}, 55), ({"mtf": 0.2}, 55), ({"mtf": 0.3, "scale": 2}, 52), ({"mtf": 0.3, "noise": 4}, 35)],
)
def test_downsampled_result_is_consistent_with_the_target(degradation, min_psnr):
    target = simulate_target(BAND, **degradation)
    guide = Degradation(shift=(0.6, -1.2)).degrade_guide(GUIDE)
    downsampled = mm.measure(target, guide).shrink(mm.upscale(target, guide))
    assert compute_psnr(target, downsampled) > min_psnr


@pytest.mark.parametrize("interpolation", [cv2.INTER_CUBIC, cv2.INTER_LINEAR, cv2.INTER_NEAREST])
@pytest.mark.parametrize("scale", [4, 8])
def test_upsampled_target_scores_within_1_db_of_the_original(interpolation, scale):
    target = simulate_target(BAND, scale)
    upsampled = cv2.resize(target, (320, 256), interpolation=interpolation)
    result = mm.upscale(np.uint8(255 * upsampled.clip(0, 1) + 0.5), GUIDE)[..., None] / 255
    assert compute_psnr(BAND, result) > compute_psnr(BAND, mm.upscale(target, GUIDE)) - 1


@pytest.mark.parametrize("size", [(256, 320), (232, 290)])
def test_blurred_target_near_guide_resolution_is_deblurred(size):
    target = resize_image(blur_image(BAND, 1.5), size)
    baseline_psnr = compute_psnr(BAND, resize_image(target, (256, 320)))
    assert compute_psnr(BAND, mm.upscale(target, GUIDE)) > baseline_psnr + 5


@pytest.mark.parametrize("band_count", [2, 4, 9])
def test_every_guide_band_is_used_regardless_of_units(band_count):
    unrelated_bands = [
        data.coffee()[15 * k :, 30 * k :, 1][:256, :320] * 10.0**k for k in range(band_count - 1)
    ]
    guide = np.dstack([*unrelated_bands, 0.01 * BAND + 3])
    assert compute_psnr(BAND, mm.upscale(simulate_target(BAND, mtf=0.3), guide)) > 42


def test_sampling_jitter_is_detected_and_causes_no_ringing():
    """The jitter simulates the resampling of a satellite product."""
    rng, ground_truth = np.random.default_rng(0), np.float32(RGB / 255)
    y, x = np.float32(4 * np.mgrid[:64, :80] + 1.5 + rng.uniform(-1, 1, (2, 64, 80)))
    target = cv2.remap(blur_image(ground_truth, 2.0), x, y, cv2.INTER_LINEAR)
    panchromatic = ground_truth.mean(axis=-1)
    assert mm.measure(simulate_target(ground_truth, mtf=0.3), panchromatic).mismatch == 0
    assert mm.measure(target, panchromatic).mismatch > 0
    baseline = pansharpen_mtf_glp(target, panchromatic[..., None], 0.3)
    result = mm.upscale(target, panchromatic)
    assert compute_psnr(ground_truth, result) > compute_psnr(ground_truth, baseline) + 1


def test_guide_alpha_channel_is_ignored():
    rgba = np.dstack([GUIDE, np.full((256, 320), 255, np.uint8)])
    target = simulate_target(BAND)
    np.testing.assert_array_equal(mm.upscale(target, rgba), mm.upscale(target, GUIDE))


def test_hyperspectral_result_scores_close_to_per_band_results():
    rng, rgb = np.random.default_rng(0), np.float32(RGB / 255)
    abundances = np.dstack([rgb, rgb[..., :1] * rgb[..., 2:], np.sqrt(rgb[..., 1:2])])
    ground_truth = abundances @ np.float32(rng.dirichlet([0.5] * 5, 31).T)
    cube = simulate_target(ground_truth, mtf=0.3)
    joint = mm.upscale(cube, GUIDE, blur=0.3)[..., ::5]
    per_band = np.dstack([mm.upscale(cube[..., k], GUIDE, blur=0.3) for k in range(0, 31, 5)])
    expected = ground_truth[..., ::5]
    assert compute_psnr(expected, joint) > compute_psnr(expected, per_band) - 0.3


@pytest.mark.parametrize("scale", [1, 2, 3, 6])
def test_scale_option_sets_the_output_size(scale):
    result = mm.upscale(simulate_target(BAND), GUIDE, scale=scale)
    assert result.shape == (64 * scale, 80 * scale, 1)
    assert compute_psnr(resize_image(BAND, result.shape), result) > 33


def test_output_scale_is_limited_to_16():
    result = mm.upscale(simulate_target(simulate_target(BAND, 16), 2), GUIDE)
    assert result.shape == (128, 160, 1)
    assert compute_psnr(simulate_target(BAND, 2), result) > 22


@pytest.mark.parametrize(
    "window", [np.s_[30:238, 50:310], np.s_[8:176, 20:228], np.s_[60:220, 40:200]]
)
@pytest.mark.parametrize("model", ["spectral", "depth"])
def test_target_is_located_inside_a_wider_guide(window, model):
    ground_truth = 1.1 - BAND[window]
    target = simulate_target(ground_truth)
    actual_bounds = [(axis.start, axis.stop) for axis in mm.measure(target, GUIDE).window]
    np.testing.assert_allclose(actual_bounds, [(axis.start, axis.stop) for axis in window], atol=1)
    result = mm.upscale(target, GUIDE, model, align_to="target", scale=4)
    baseline = mm.upscale(target, GUIDE[window], model)
    assert compute_psnr(ground_truth, result) > compute_psnr(ground_truth, baseline) - 1.5


def test_cli_prints_the_sensor_and_saves_the_registered_guide(save_image, run_cli, tmp_path):
    target = simulate_target(BAND[32:240, 48:304], mtf=0.3)
    inputs = save_image("band.tif", target), save_image("rgb.png", RGB)
    outputs = "-o", tmp_path / "out.tif", "--save-guide", tmp_path / "guide.png"
    (line,) = run_cli("upscale", *inputs, *outputs).out.splitlines()
    for stdout in (line, run_cli("measure", *inputs).out):
        assert "blur 0.30 (gaussian, measured)" in stdout
        assert "window 256x208+48+32" in stdout
    np.testing.assert_array_equal(read_image(tmp_path / "guide.png").pixels, RGB[32:240, 48:304])
    stdout = run_cli("upscale", *inputs, *outputs, "--blur", 0.2, "--overwrite").out
    assert "blur 0.20 (gaussian, given)" in stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blur": 1.5}, "from 0.01 to 1"),
        ({"blur": [0.3, 0.3]}, "one for each of 1 bands"),
        ({"blur": 0.3, "model": "depth"}, "takes no blur"),
        ({"scale": 40}, "from 1 to 16"),
        ({"align_to": "guid"}, "did you mean 'guide'"),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        mm.upscale(simulate_target(BAND), GUIDE, **options)


def test_target_at_guide_resolution_has_high_mtf(band, photo):
    assert mm.measure(band, photo).blur > 0.45
