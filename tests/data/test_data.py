"""Augmentations match the evaluation's degradations, and datasets are deterministic."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_mmunfold.constants import SAMPLINGS
from keras_mmunfold.data import Source, Variation, batches, patch_source
from keras_mmunfold.data.augmentation import (
    StatelessRng,
    apply_jpeg_compression,
    blur_tensor,
    compute_shot_noise_gain,
    compute_tensor_luminance,
    downsample_tensor,
    random_crop_dihedral,
    shift_tensor,
)
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import compute_luminance
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.models import ModelConfig
from keras_mmunfold.operators.degradation import Degradation

SPECTRAL_CONFIG = ModelConfig("spectral", 4, "published")


@pytest.fixture(scope="module")
def image(photo):
    return np.float32(photo[:64, :96] / 255)


def get_scene_ids(examples):
    """Return the guides' maximum 8-bit values, which these tests use to identify scenes."""
    return {round(float(example["guide"].max()) * 255) for example in examples}


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("scale", [2, 4, 16])
def test_downsampling_matches_degradation(image, sampling, scale):
    expected = Degradation(scale, sampling).degrade_target(image, None)
    np.testing.assert_allclose(downsample_tensor(image, scale, sampling), expected, atol=1e-5)


@given(st.floats(0.3, 3), st.integers(-64, 64), st.integers(-64, 64))
def test_blur_and_shift_match_degradation_in_interior(image, sigma, x_steps, y_steps):
    interior, shift = np.s_[14:-14, 14:-14], (x_steps / 32, y_steps / 32)
    blurred = Degradation(blur=sigma).degrade_target(image, None)
    np.testing.assert_allclose(blur_tensor(image, sigma)[interior], blurred[interior], atol=2e-4)
    shifted = Degradation(shift=shift).degrade_guide(image)
    np.testing.assert_allclose(shift_tensor(image, *shift)[interior], shifted[interior], atol=2e-3)


def test_jpeg_compression_matches_degradation(image):
    expected = Degradation(jpeg=70).degrade_target(image, None)
    assert compute_psnr(expected, apply_jpeg_compression(image, 70)) > 50


def test_tensor_luminance_matches_numpy_luminance(image):
    np.testing.assert_allclose(compute_tensor_luminance(image), compute_luminance(image), atol=1e-6)


def test_add_noise_returns_standard_deviation_of_noise(image):
    noisy, sigma = Variation(noisy=1, noise=(20, 20)).add_noise(image, StatelessRng(0))
    assert np.std(noisy - image) == pytest.approx(20 / 255, rel=0.02) == float(sigma)


def test_shot_noise_gain_matches_degradation(image):
    gaussian_noise, shot_noise = (
        Degradation(noise=20, shot=fraction).degrade_target(image, np.random.default_rng(0)) - image
        for fraction in (0, 0.8)
    )
    gain = compute_shot_noise_gain(image, 0.8)
    np.testing.assert_allclose(gaussian_noise * gain, shot_noise, atol=1e-5)


def test_random_crop_covers_dihedral_group_and_keeps_images_registered():
    ramp = np.arange(144, dtype=np.float32).reshape(12, 12, 1)
    images = {"ramp": ramp, "negated": -ramp}
    crops = [random_crop_dihedral(images, 4, StatelessRng(index)) for index in range(60)]
    assert all(np.array_equal(crop["ramp"], -crop["negated"]) for crop in crops)
    planes = [crop["ramp"][..., 0] for crop in crops]
    strides = {(int(plane[1, 0] - plane[0, 0]), int(plane[0, 1] - plane[0, 0])) for plane in planes}
    assert strides == {
        (y_stride * y_sign, x_stride * x_sign)
        for y_stride, x_stride in ((12, 1), (1, 12))
        for y_sign in (1, -1)
        for x_sign in (1, -1)
    }


def test_batches_depend_only_on_seed_and_index_and_use_no_python_ops(pairs):
    variation = Variation(noisy=0.5, shifted=0.5)
    dataset = patch_source(SPECTRAL_CONFIG, [Source()], variation, 32, pairs)

    def take_guides(**options):
        first_batches = batches(dataset.sample, 4, **options).take(3)
        return np.array([inputs["guide"] for inputs, _ in first_batches])

    expected = take_guides(seed=1)
    np.testing.assert_array_equal(take_guides(seed=1, start=2)[0], expected[2])
    np.testing.assert_array_equal(take_guides(seed=1, shard=(1, 2)), expected[:, 1::2])
    assert not np.array_equal(take_guides(seed=2), expected)
    graph = tf.function(lambda: dataset.sample(StatelessRng(0))).get_concrete_function().graph
    assert "PyFunc" not in str(graph.as_graph_def())


def test_bands_of_one_scene_are_held_out_together(save_image, tmp_path):
    rng = np.random.default_rng(0)
    for scene in range(4):
        save_image(f"{scene}/{scene}_RGB.png", np.full((32, 32, 3), 200 + scene, np.uint8))
        for band_index in range(3):
            pixels = rng.integers(256, size=(32, 32), dtype=np.uint8)
            save_image(f"{scene}/{scene}_ms_{band_index}.png", pixels)
    source = Source(target_pattern="*/*_ms_*", guide_pattern="*/*_RGB")
    dataset = patch_source(ModelConfig("denoise"), [source], Variation(), 16, tmp_path)
    assert get_scene_ids(dataset.take(40)) == {200, 201, 202}
    assert get_scene_ids(dataset.build_validation_set()[0]) == {203}


def test_single_scene_is_split_into_training_and_validation_rows(save_image, tmp_path):
    pixels = np.tile(np.uint8([200] * 48 + [210] * 16)[:, None, None], (1, 32, 3))
    save_image("guide/a.png", pixels)
    save_image("target/a.png", pixels)
    dataset = patch_source(ModelConfig("denoise"), [Source()], Variation(), 16, tmp_path)
    assert get_scene_ids(dataset.take(40)) == {200}
    assert get_scene_ids(dataset.build_validation_set()[0]) == {210}


@pytest.mark.parametrize(
    ("task", "masked_name", "complete_name"),
    [
        ("denoise", "target/a", "guide/a"),
        ("denoise", "guide/a", "target/a"),
        ("exposure", "a/1", "a/2"),
    ],
)
def test_nodata_values_affect_neither_inputs_nor_loss(
    task, masked_name, complete_name, photo, save_image, tmp_path
):
    nodata_mask = np.zeros((32, 32, 1), bool)
    nodata_mask[8:20, 10:22] = True
    clean, alpha = photo[:32, :32], np.uint8(255) * ~nodata_mask

    def take_examples(directory, suffix, pixels, **options):
        masked_image = RasterImage(pixels, **options)
        write_image(tmp_path / f"{directory}/{masked_name}{suffix}", masked_image)
        save_image(f"{directory}/{complete_name}.png", clean // 2)
        dataset = patch_source(ModelConfig(task), [Source(directory)], Variation(), 32, tmp_path)
        return dataset.take(2)

    black_examples, white_examples = (
        take_examples(str(fill), ".png", np.where(nodata_mask, np.uint8(fill), clean), alpha=alpha)
        for fill in (0, 255)
    )
    np.testing.assert_equal(black_examples, white_examples)
    nan_pixels = np.float32(np.where(nodata_mask, np.nan, clean / 255))
    for example in (*black_examples, *take_examples("nan", ".tif", nan_pixels)):
        assert all(np.isfinite(values).all() for values in example.values())
        assert (example["known"] == 0).sum() == nodata_mask.sum()
