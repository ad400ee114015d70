"""The compact upscalers: their arithmetic, training data, exports and stored recipes."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.data import from_folder
from keras_mmunfold.data.depth import render_depth_scene
from keras_mmunfold.export import export_tflite
from keras_mmunfold.export.flatbuffer import Graph, Op, Type
from keras_mmunfold.export.tflite import build_runtime_tflite
from keras_mmunfold.image.depth import compute_morphological_gradient
from keras_mmunfold.inference.network import Network
from keras_mmunfold.layers import lesita
from keras_mmunfold.models import ConfiguredModel, ModelConfig, read_config
from keras_mmunfold.presets import locate_model
from keras_mmunfold.training.recipe import read_recipe
from keras_mmunfold.training.trainer import train

COMPATIBILITY_DIRECTORY = Path(__file__).parents[1] / "compatibility"
MODEL_DIRECTORY = COMPATIBILITY_DIRECTORY / "format-3/compact"
# The outputs of the independent implementation that trained the presets.
EXPECTED_OUTPUTS = np.load(MODEL_DIRECTORY / "outputs.npz")
RGB_GUIDE = np.float32(data.astronaut()[100:180, 200:312] / 255)


def make_inputs(scale):
    return {"target": np.roll(RGB_GUIDE, 1, 0)[::scale, ::scale, :1] ** 2, "guide": RGB_GUIDE}


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS.files)
def test_keras_model_matches_the_reference_implementation(name):
    model = mm.load_model(MODEL_DIRECTORY / f"{name}.keras" if name.startswith("tiny") else name)
    batch = {key: image[None] for key, image in make_inputs(model.config.scale).items()}
    np.testing.assert_allclose(model(batch)[0, ::3, ::3], EXPECTED_OUTPUTS[name], atol=1e-5)


@pytest.mark.long
def test_spectral_tflite_matches_the_reference_implementation():
    network = Network(
        build_runtime_tflite(mm.load_model(MODEL_DIRECTORY / "tiny-spectral-x2.keras"))
    )
    restored = network(**make_inputs(2))
    np.testing.assert_allclose(restored[::3, ::3], EXPECTED_OUTPUTS["tiny-spectral-x2"], atol=1e-5)


@given(st.floats(0, 3), st.floats(0, 3), st.floats(0, 1))
def test_non_negative_lesita_equals_lesita_on_non_negative_inputs(code, side, threshold):
    arguments = np.float32([code]), np.float32([side]), threshold
    np.testing.assert_allclose(lesita(*arguments, non_negative=True), lesita(*arguments), atol=1e-6)


@pytest.mark.parametrize("threshold_shape", [(), (6,), (5, 6)])
def test_non_negative_lesita_gradient_matches_finite_differences(threshold_shape):
    rng = np.random.default_rng(0)
    inputs = [*rng.uniform(0, 2, (2, 5, 6)), rng.uniform(0.1, 0.4, threshold_shape)]
    gradients = tf.test.compute_gradient(
        lambda *x: lesita(*x, non_negative=True), list(map(tf.constant, inputs)), delta=1e-6
    )
    for analytic, numeric in zip(*gradients, strict=True):
        assert np.abs(analytic).sum() > 0
        np.testing.assert_allclose(analytic, numeric, atol=1e-5)


def test_lesita_is_fused_into_the_presets_subtractions():
    graph = Graph(locate_model("depth-x8", ".tflite").read_bytes())
    float_operators = {
        graph.get_builtin_code(operator)
        for operator in graph.operators
        if graph.tensors[operator.outputs[0]].type == Type.FLOAT32
        and graph.get_shape(operator.outputs[0])[-1] > 1
    }
    assert not float_operators & {Op.MINIMUM, Op.MAXIMUM, Op.RELU, Op.RELU6}


@pytest.mark.long
def test_full_int8_loses_at_most_a_tenth_of_a_decibel(real_data, tmp_path):
    path = tmp_path / "model.tflite"
    report = export_tflite("depth-x8", path, "full-int8", data=real_data / "depth/train-sharp")
    assert report.loss <= 0.1
    graph = Graph(path.read_bytes())
    outputs = [
        (graph.get_builtin_code(op), graph.tensors[op.outputs[0]].type) for op in graph.operators
    ]
    assert outputs.count((Op.CONV_2D, Type.INT8)) >= 20


@given(st.integers(0, 999))
def test_rendered_scene_is_normalized_and_deterministic(photo, seed):
    first, second = (render_depth_scene([photo], 96, np.random.default_rng(seed)) for _ in range(2))
    np.testing.assert_equal(first, second)
    for image, channel_count in ((first["truth"], 1), (first["guide"], 3)):
        assert (image.shape, image.dtype) == ((96, 96, channel_count), np.float32)
        assert 0 <= image.min() < image.max() <= 1


def test_rendered_depth_edges_coincide_with_color_edges():
    flat_colors = [np.full((96, 96, 3), value, np.uint8) for value in (30, 120, 220)]
    scenes = [render_depth_scene(flat_colors, 96, np.random.default_rng(k)) for k in range(8)]
    depth_edges = (
        np.array([compute_morphological_gradient(scene["truth"][..., 0]) for scene in scenes])
        > 0.05
    )
    color_edges = np.array(
        [compute_morphological_gradient(scene["guide"][..., 1]) for scene in scenes]
    )
    assert color_edges[depth_edges].mean() > 3 * color_edges[~depth_edges].mean()


@pytest.mark.long
def test_fit_on_rendered_scenes_reduces_the_loss(pairs):
    keras.utils.set_random_seed(0)
    config = ModelConfig("depth", 4, "compact", atoms=(8,), channels=(8,), stages=(2,))
    model = ConfiguredModel(config)
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    dataset = from_folder(pairs / "guide", model, patch_size=48, kind="rendered").take(2).cache()
    losses = model.fit(dataset, epochs=15, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]


def test_rendered_source_for_another_task_raises_input_error(pairs):
    model = mm.load_model(MODEL_DIRECTORY / "tiny-spectral-x2.keras")
    with pytest.raises(mm.InputError, match="spectral source kind 'rendered'"):
        from_folder(pairs / "guide", model, kind="rendered")


def test_recipe_for_a_previous_depth_preset_starts_from_the_compact_one(tmp_path):
    (path := tmp_path / "recipe.toml").write_text("""
[model]
architecture = "fast"
atoms = [32, 48, 64]
stages = [2, 1, 1]
projections = 3

[training]
start_from = "depth-x4"

[[phases]]
model = { projections = 0 }
""")
    recipe = read_recipe(path)
    expected = read_config("depth-x4").to_dict() | {"atoms": [32, 48, 64, 1]}
    assert recipe.model.to_dict() == recipe.phases[0].model.to_dict() == expected


@pytest.mark.long
def test_run_from_a_previous_depth_preset_resumes_with_its_own_layers(tmp_path):
    shutil.copytree(COMPATIBILITY_DIRECTORY / "checkpoint-2/depth-x8", tmp_path, dirs_exist_ok=True)
    recipe = read_recipe(tmp_path / "recipe.toml").with_training(steps=3)
    history = train(recipe, COMPATIBILITY_DIRECTORY / "checkpoint-2", tmp_path).history
    assert [row[0] for row in history] == [0, 2, 3]
    config = read_config(tmp_path)
    assert (config.architecture, config.projections, config.radius) == ("fast", 3, 3)
