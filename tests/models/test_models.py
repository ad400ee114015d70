"""Model construction, gradients, weight transfer and agreement between Keras and TFLite."""

import os
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.image.resampling import compute_luminance, resize_image
from keras_mmunfold.inference.network import Network, open_network
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.layers.base import list_convolutions
from keras_mmunfold.models import ConfiguredModel, ModelConfig
from keras_mmunfold.models.initialization import copy_weights
from keras_mmunfold.presets import PRESETS

TINY = {"atoms": (6, 8), "channels": (4, 4), "stages": (1, 1)}
PUBLISHED = {"architecture": "published", "atoms": (4,), "stages": (3,), "filter_size": 3}
CONFIGS = [
    ModelConfig("spectral", 4, **TINY),
    ModelConfig("depth", 8, bilateral=True, projections=2, radius=4, **TINY),
    ModelConfig("denoise", wiener=70, **TINY),
    ModelConfig("focus", difference=True, **TINY),
    ModelConfig("exposure", **TINY),
    ModelConfig("spectral", 2, **PUBLISHED),
    ModelConfig("focus", **PUBLISHED),
    ModelConfig("depth", 8, "compact", **TINY),
    ModelConfig("spectral", 2, "compact", **TINY),
]
parametrize_configs = pytest.mark.parametrize(
    "config", CONFIGS, ids=lambda c: f"{c.architecture}-{c.task}"
)


def make_random_batch(config, height, width):
    rng, channel_count = np.random.default_rng(0), config.bands[0]
    output_shape = (2, height * config.scale, width * config.scale)
    images = (
        rng.random((2, height, width, channel_count), np.float32),
        rng.random((*output_shape, 3), np.float32),
    )
    return dict(zip(config.manifest.inputs, images, strict=True)), rng.random(
        (*output_shape, channel_count), np.float32
    )


@parametrize_configs
def test_every_weight_gets_a_gradient(config):
    keras.utils.set_random_seed(0)
    model, (inputs, ground_truth) = ConfiguredModel(config), make_random_batch(config, 16, 16)
    if config.architecture == "published":  # The paper's initialization zeroes most ReLUs.
        for weight in model.weights:
            weight.assign(0.05 * weight if weight.name == "mu" else 10 * weight)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs, training=True) - ground_truth))
    gradients = tape.gradient(loss, model.trainable_variables)
    paths_without_gradient = [
        w.path for w, g in zip(model.weights, gradients, strict=True) if g is None or not np.any(g)
    ]
    assert not paths_without_gradient


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS[0],
        *(pytest.param(CONFIGS[index], marks=pytest.mark.slow) for index in (1, 2, 4)),
        *(pytest.param(CONFIGS[index], marks=pytest.mark.long) for index in (3, 5, 6, 7, 8)),
    ],
    ids=lambda config: f"{config.architecture}-{config.task}",
)
def test_keras_fit_predict_and_reload_at_odd_size(config, tmp_path):
    model = ConfiguredModel(config)
    model.compile("adam", "mse")
    assert np.isfinite(model.fit(*make_random_batch(config, 8, 8), verbose=0).history["loss"]).all()
    inputs, ground_truth = make_random_batch(config, 5, 7)
    predicted = model.predict(inputs, verbose=0)
    assert predicted.shape == ground_truth.shape
    single_inputs = {name: images[1:] for name, images in inputs.items()}
    if config.task == "spectral":
        np.testing.assert_allclose(model.predict(single_inputs), predicted[1:], atol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = (keras.saving.load_model if config.scale > 1 else mm.load_model)(
        tmp_path / "model.keras"
    )
    np.testing.assert_allclose(loaded(inputs), predicted, atol=1e-4)
    assert (loaded.config, loaded.manifest) == (config, config.manifest)


@pytest.mark.parametrize(
    ("index", "setting", "disabled_value"), [(1, "bilateral", False), (2, "wiener", 0)]
)
def test_added_component_initially_preserves_output(index, setting, disabled_value):
    baseline, extended = (
        ConfiguredModel(replace(CONFIGS[index], **{setting: disabled_value})),
        ConfiguredModel(CONFIGS[index]),
    )
    copy_weights(baseline, extended)
    inputs, _ = make_random_batch(baseline.config, 16, 16)
    np.testing.assert_allclose(
        extended(inputs), baseline(inputs), atol=0.02 if setting == "wiener" else 1e-5
    )
    with pytest.raises(ValueError, match="other layers"):
        copy_weights(extended, baseline)


@pytest.mark.parametrize("scale", [4, 16])
def test_back_projection_reduces_residual_and_preserves_constant(scale):
    keras.utils.set_random_seed(0)
    config, sample = (
        ModelConfig("depth", scale, **TINY),
        tasks.find("depth").load_sample_inputs(scale),
    )
    baseline, projected = ConfiguredModel(config), ConfiguredModel(replace(config, projections=3))
    copy_weights(baseline, projected)
    low_resolution, guide = (
        sample.first[None, : 192 // scale, : 256 // scale],
        sample.second[None, :192, :256],
    )

    def compute_residual_std(model, target):
        result = model({"target": target, "guide": guide})[0].numpy()
        return np.std(resize_image(result, target.shape[1:3]) - target[0])

    assert compute_residual_std(projected, low_resolution) < 0.8 * compute_residual_std(
        baseline, low_resolution
    )
    assert compute_residual_std(projected, np.full_like(low_resolution, 0.4)) < 1e-4


@pytest.mark.long
def test_widening_preserves_output_and_narrowing_restores_weights():
    config = ModelConfig("denoise", atoms=(4, 6), channels=(4, 2), stages=(1, 1), wiener=6)
    wide = ConfiguredModel(replace(config, atoms=(6, 9), channels=(6, 2), wiener=9))
    narrow, narrowed, rng = (
        ConfiguredModel(config),
        ConfiguredModel(config),
        np.random.default_rng(0),
    )
    narrow.set_weights([rng.normal(0, 0.1, weight.shape) for weight in narrow.weights])
    copy_weights(narrow, wide)
    inputs, _ = make_random_batch(config, 16, 16)
    np.testing.assert_allclose(wide(inputs), narrow(inputs), atol=1e-5)
    copy_weights(wide, narrowed)
    np.testing.assert_equal(narrowed.get_weights(), narrow.get_weights())


@pytest.mark.parametrize("name", PRESETS)
def test_preset_tflite_matches_keras_model(name):
    model, network = mm.load_model(name), open_network(name)
    config = model.config
    assert model.manifest == network.manifest
    # A preset stores a measured receptive field radius, not the architecture's bound.
    assert replace(model.manifest, reach=config.reach) == config.manifest
    first, second = (
        tasks.find(config.task)
        .load_sample_inputs(config.scale)
        .to_network_inputs(config.manifest)
        .values()
    )
    height, width = 144 // config.scale - 1, 176 // config.scale + 1
    images = first[:height, :width], second[: height * config.scale, : width * config.scale]
    inputs = dict(zip(config.manifest.inputs, images, strict=True))
    if "frame" in network.inputs:
        model, inputs = (
            model.get_layer("scorer"),
            dict(zip(("frame", "context"), map(compute_luminance, images), strict=True)),
        )
    elif config.task == "denoise":
        inputs["sigma"] = np.full((1, 1, 1), 0.1, np.float32)
    expected = model({key: image[None] for key, image in inputs.items()})[0]
    np.testing.assert_allclose(network(**inputs), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("task", ["focus", "exposure"])
def test_fuse_matches_keras_model_for_two_frames(task):
    sample = tasks.find(task).load_sample_inputs()
    first, second = sample.first[:203, :261], sample.second[:203, :261]
    expected = mm.load_model(task)({"first": first[None], "second": second[None]})[0].numpy()
    error = np.abs(mm.fuse([first, second], task, align=False) - expected.clip(0, 1))
    assert np.quantile(error, 0.999) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize("task", ["focus", "exposure"])
def test_keras_and_tflite_downsample_large_frames_like_fuse(task, monkeypatch):
    monkeypatch.setattr(type(tasks.find(task)), "max_inference_pixels", 20_000)
    sample, preset = tasks.find(task).load_sample_inputs(), mm.load_model(task)
    model = ConfiguredModel(preset.config)  # A loaded graph keeps its stored resolution limit.
    model.set_weights(preset.get_weights())
    frames = {"first": sample.first[:400, :524], "second": sample.second[:400, :524]}
    expected = mm.fuse(list(frames.values()), task, align=False)
    for result in (
        model({k: x[None] for k, x in frames.items()})[0],
        Network(convert_to_tflite(model))(**frames),
    ):
        assert np.quantile(np.abs(np.clip(result, 0, 1) - expected), 0.995) < 1e-3


def test_default_config_is_spectral_x4():
    assert ModelConfig() == ModelConfig("spectral", 4)
    assert ModelConfig("denoise").scale == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"atom": [4]}, "did you mean 'atoms'"),
        ({"wiener": 8}, "fast spectral setting 'wiener'"),
        ({"atoms": "many"}, "atoms"),
        ({"scale": 3}, "scale"),
        ({"task": "denoise", "architecture": "jcdtl"}, "choose from"),
        ({"architecture": "published", "atoms": [4, 4], "stages": [1, 1]}, "one level"),
    ],
)
def test_invalid_setting_raises_input_error(settings, message):
    with pytest.raises(mm.InputError, match=message):
        ModelConfig(**settings)


def test_legacy_shared_settings_are_accepted():
    legacy_settings = {
        "atoms": [256],
        "channels": [32, 48, 48],
        "bilateral": False,
        "wiener": 0,
        "vote": 2.0,
    }
    assert ModelConfig(architecture="jcdtl", **legacy_settings) == ModelConfig(architecture="jcdtl")


def test_mixed_precision_keeps_only_gain_convolution_in_float32():
    float32_model = ConfiguredModel(CONFIGS[2])
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        mixed_model = ConfiguredModel(CONFIGS[2])
    finally:
        keras.config.set_dtype_policy("float32")
    mixed_model.set_weights(float32_model.get_weights())
    assert {
        layer.name for layer in list_convolutions(mixed_model) if layer.compute_dtype == "float32"
    } == {"gains"}
    inputs, _ = make_random_batch(CONFIGS[2], 16, 16)
    assert 0 < np.abs(mixed_model(inputs) - float32_model(inputs)).max() < 2e-3


@pytest.mark.long
def test_batch_size_one_avoids_onednn_reference_convolution():
    code = """import keras, keras_mmunfold as mm, numpy as np
model = mm.load_model("paper-nir-x4")
print("predicting", flush=True)
batch = {"target": np.random.rand(2, 6, 8, 1), "guide": np.random.rand(2, 24, 32, 3)}
single = model.predict({name: images[:1] for name, images in batch.items()})
np.testing.assert_allclose(single, model(batch)[:1], atol=1e-5)"""
    avx2_environment = {
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ONEDNN_VERBOSE": "1",
    }
    log = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | avx2_environment, text=True
    )
    if ",convolution," not in log:
        pytest.skip("this TensorFlow has no oneDNN")
    assert ",convolution,ref" not in log.partition("predicting")[2]


def test_inspect_draws_atoms_and_codes(run_cli, tmp_path):
    run_cli("inspect", "paper-nir-x4", "-o", tmp_path)
    for name in ("atoms.png", "codes.png"):
        assert read_image(tmp_path / name).pixels.std() > 20
