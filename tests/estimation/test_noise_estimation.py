"""Noise estimation, and its effect on denoising."""

from io import BytesIO

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.estimation.noise import measure_noise
from keras_mmunfold.metrics.fidelity import compute_psnr


def make_flash_pair(height=192, width=256):
    """Return a dim, smooth scene with one edge, and the same scene under flash."""
    y, x = np.mgrid[:height, :width]
    shading = 0.7 + 0.3 * x / width + 0.4 * (np.hypot(y - 60, x - 70) < 30)
    return shading[..., None] * [90, 70, 45], shading[..., None] * [120, 110, 100]


def make_correlated_noise(shape, correlation_length, seed=0):
    """Return noise of unit variance that is equal in all channels."""
    noise = np.random.default_rng(seed).standard_normal(shape[:2])
    noise = cv2.GaussianBlur(noise, (0, 0), correlation_length)
    return (noise / noise.std())[..., None]


def quantize_image(image):
    return np.rint(image).clip(0, 255).astype(np.uint8)


def compress_jpeg(image, quality):
    Image.fromarray(quantize_image(image)).save(file := BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def compute_error_ratio(ground_truth, noisy, result):
    before, after = (np.std((image - ground_truth).mean(axis=-1)) for image in (noisy, result))
    return after / before


def test_mild_correlated_noise_in_a_jpeg_is_reduced():
    ground_truth, guide = make_flash_pair()
    noise = 1.5 * make_correlated_noise(ground_truth.shape, 0.6)
    noisy = compress_jpeg(ground_truth + noise, quality=92)
    result = mm.denoise(noisy, quantize_image(guide))
    assert compute_error_ratio(ground_truth, noisy, result) < 0.6


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(("sigma", "correlation_length"), [(3, 0.7), (4, 1.0), (8, 1.0)])
def test_correlated_noise_is_reduced_when_some_blocks_have_none(
    sigma, correlation_length, channel_count
):
    ground_truth, guide = make_flash_pair()
    ground_truth = ground_truth[..., :channel_count]
    is_noisy = np.kron(np.random.default_rng(1).random((12, 16)) > 0.2, np.ones((16, 16)))
    noise = make_correlated_noise(ground_truth.shape, correlation_length)
    noisy = quantize_image(ground_truth + noise * np.where(is_noisy, sigma, 0.5)[..., None])
    result = mm.denoise(noisy, quantize_image(guide))
    assert compute_error_ratio(ground_truth, noisy, result) < 0.7


def test_faint_texture_that_the_guide_also_shows_is_preserved():
    ground_truth, guide = make_flash_pair()
    texture = 1 + 0.03 * make_correlated_noise(ground_truth.shape, 0.8)
    texture[:, :80] = 1
    image = quantize_image(ground_truth * texture)
    assert compute_psnr(image / 255, mm.denoise(image, quantize_image(guide * texture)) / 255) > 55


@pytest.mark.parametrize("guide_value", [0, 255])
def test_clean_texture_is_preserved_when_the_guide_is_black_or_saturated(guide_value):
    image = data.astronaut()[32:224, 128:384]
    assert compute_psnr(image / 255, mm.denoise(image, np.full_like(image, guide_value)) / 255) > 44


@pytest.mark.parametrize("chroma_sigma", [0, 4])
def test_tiled_result_equals_untiled_result_for_correlated_noise(chroma_sigma):
    ground_truth, guide = make_flash_pair(98, 451)
    image = ground_truth + 1.5 * make_correlated_noise(ground_truth.shape, 1.0)
    for seed, direction in enumerate(([1, 0, -1], [0.5, -1, 0.5]), start=1):
        image += chroma_sigma * make_correlated_noise(ground_truth.shape, 4, seed) * direction
    tiled, untiled = (mm.denoise(image / 255, guide / 255, tile=tile) for tile in (128, 512))
    np.testing.assert_allclose(tiled, untiled, atol=0.5 / 255)


@given(st.integers(-30, 30), st.sampled_from([np.float32, np.float64]))
def test_measured_noise_scales_with_the_units(exponent, dtype):
    patches = np.random.default_rng(0).normal(0.5, 0.02, (4, 64, 64, 3))
    noise = measure_noise((patches * 10.0**exponent).astype(dtype))
    assert noise.median_sigma / 10.0**exponent == pytest.approx(0.02, rel=0.05)


def test_real_phone_noise_is_reduced_and_edges_are_preserved(real_data):
    noisy, guide = (
        np.asarray(Image.open(real_data / "cameras/phone-flash" / role / "bottle.webp"))
        for role in ("target", "guide")
    )
    before, after = (
        image - cv2.GaussianBlur(image, (0, 0), 6)
        for image in (np.float32(noisy), np.float32(mm.denoise(noisy, guide)))
    )
    flat_region, droplet = np.s_[200:260, 470:530], np.s_[310:420, 305:395]
    assert after[flat_region].std() <= 1.5
    assert after[droplet].std() > 0.9 * before[droplet].std()
