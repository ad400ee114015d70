"""The forward model inside a Keras model, and in its training examples."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.data.augmentation import StatelessRng, Variation
from keras_mmunfold.data.pipeline import patch_source
from keras_mmunfold.data.sources import Source
from keras_mmunfold.data.spectral import simulate_gaussian_psf
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.models import ConfiguredModel, ModelConfig
from keras_mmunfold.models.initialization import copy_weights
from keras_mmunfold.operators.degradation import Degradation

RGB_IMAGE = np.float32(data.astronaut()[32:160, 160:288] / 255)
BAND, GUIDE = RGB_IMAGE[..., :1], RGB_IMAGE[..., [1, 1, 2]]
TINY_CONFIG = ModelConfig("spectral", 4, atoms=(6, 6), channels=(4, 4), stages=(1, 1))


def simulate_target(**degradation_options):
    return Degradation(4, **degradation_options).degrade_target(BAND, None)


def test_blur_input_raises_psnr_to_near_that_of_upscale():
    mtf_values = np.float32([0, 0.2, 0.33]).reshape(3, 1, 1, 1)
    targets = np.stack([simulate_target(mtf=float(blur)) for blur in mtf_values.ravel()])
    model = mm.load_model("spectral-x4")
    images = {"target": targets, "guide": np.stack([GUIDE] * 3)}
    compensated, uncompensated = (
        np.asarray(model(images | {"blur": mtf_values})),
        np.asarray(model(images)),
    )
    np.testing.assert_allclose(compensated[0], uncompensated[0], atol=1e-5)
    for index in (1, 2):
        upscaled = mm.upscale(targets[index], GUIDE, blur=mtf_values[index].item())
        upscale_psnr, compensated_psnr, uncompensated_psnr = (
            compute_psnr(BAND[16:-16, 16:-16], image[16:-16, 16:-16])
            for image in (upscaled, compensated[index], uncompensated[index])
        )
        assert compensated_psnr > max(uncompensated_psnr + 1, upscale_psnr - 2)


def test_simulated_gaussian_psf_is_compensated_to_near_bicubic_samples():
    for seed in range(4):
        target = simulate_gaussian_psf(
            tf.constant(BAND), tf.constant(GUIDE), 4, Variation(), StatelessRng(seed)
        )
        assert 40 < compute_psnr(simulate_target(), target) < 80


def test_feedback_is_initially_neutral_and_has_nonzero_gradient():
    keras.utils.set_random_seed(0)
    baseline, feedback_model = (
        ConfiguredModel(TINY_CONFIG),
        ConfiguredModel(replace(TINY_CONFIG, feedback=True)),
    )
    copy_weights(baseline, feedback_model)
    inputs = {"target": simulate_target()[None], "guide": GUIDE[None]}
    np.testing.assert_allclose(feedback_model(inputs), baseline(inputs), atol=1e-6)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(feedback_model(inputs) - BAND))
    assert np.any(tape.gradient(loss, feedback_model.get_layer("feedback").weights[0].value))


@pytest.mark.parametrize("bands", [1, 5])
def test_native_resolution_pair_downsamples_guide_to_ground_truth_size(bands, save_image, tmp_path):
    high_resolution = np.uint16(8 * data.coffee()[:384, :384].astype(int))
    native_target = Degradation(3).degrade_target(np.float32(high_resolution[..., 1:2]), None)
    save_image("target/scene.tif", np.uint16(native_target.clip(0)))
    save_image("guide/scene.tif", high_resolution[..., [1, 0, 2, 0, 2][:bands]])
    (example,) = patch_source(TINY_CONFIG, [Source()], Variation(), 64, tmp_path).take(1)
    assert example["guide"].shape == (64, 64, 3)
    assert np.corrcoef(example["truth"].ravel(), example["guide"].mean(-1).ravel())[0, 1] > 0.99
