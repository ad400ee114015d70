"""Backward compatibility with models and checkpoints from earlier releases.

Each format's directory holds tiny models and their expected outputs.
"""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.layers.resampling import PadToMultiple
from keras_mmunfold.models import ModelConfig
from keras_mmunfold.presets import locate_model
from keras_mmunfold.training.recipe import read_recipe
from keras_mmunfold.training.trainer import train

FIXTURE_DIRECTORY = Path(__file__).parent
NETWORK_DIRECTORY = FIXTURE_DIRECTORY / "format-3/networks"
RGB_BATCH = np.float32(data.astronaut()[100:132, 200:232] / 255)[None]


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def format_directory(request):
    return FIXTURE_DIRECTORY / request.param


def make_odd_sized_batch(manifest):
    """Return a batch of about 203x261 pixels, a size that every network must pad."""
    scale, rgb_image = manifest.scale, np.float32(data.astronaut() / 255)
    height, width = (-(-length // scale) | 1 for length in (203, 261))
    guide = rgb_image[30 : 30 + height * scale, 100 : 100 + width * scale]
    noise = np.float32(np.random.default_rng(0).normal(0, 0.08, rgb_image.shape))
    if scale > 1:
        images = guide[::scale, ::scale, :1] ** 2, guide
    elif manifest.task == "denoise":
        images = guide**2 + noise[:height, :width], guide
    else:
        images = guide**2, (guide + np.roll(guide, 1, 0)) / 2
    return {name: image[None] for name, image in zip(manifest.inputs, images, strict=True)}


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("task", ["spectral", "depth", "denoise", "focus", "exposure"])
def test_stored_model_reproduces_its_output(format_directory, task):
    model = mm.load_model(format_directory / f"{task}.keras")
    config = model.config
    first = RGB_BATCH[:, :: config.scale, :: config.scale, :1] if config.scale > 1 else RGB_BATCH**2
    if "first" in config.manifest.inputs:
        result = model.get_layer("scorer")({"frame": first[..., :1], "context": RGB_BATCH[..., :1]})
    else:
        result = model({"target": first, "guide": RGB_BATCH})
    np.testing.assert_allclose(result, np.load(format_directory / "outputs.npz")[task], atol=1e-4)
    assert model.manifest == config.manifest
    if task in (
        odd_size_outputs := np.load(format_directory / "odd.npz")
    ):  # Format 1 outputs are from 0.1.0.
        result = model(make_odd_sized_batch(model.manifest))[0, ::-9, ::-9]
        # Near-ties between two frames amplify rounding differences between CPUs.
        np.testing.assert_allclose(
            result, odd_size_outputs[task], atol=1e-3 if task == "focus" else 1e-4
        )


def test_stored_tflite_upscales_without_importing_keras(format_directory, tmp_path):
    images = RGB_BATCH[0, ::2, ::2], RGB_BATCH[0]
    np.savez(tmp_path / "images.npz", *images)
    model_path = str(format_directory / "spectral.tflite")
    run_python(f"""import sys, numpy as np, keras_mmunfold as mm
images = np.load({str(tmp_path / "images.npz")!r}).values()
np.save({str(tmp_path / "result.npy")!r}, mm.upscale(*images, {model_path!r}))
assert "keras" not in sys.modules""")
    expected = mm.upscale(*images, format_directory / "spectral.keras")
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), expected, atol=1e-4)


def test_resaved_migrated_model_reproduces_its_output(tmp_path):
    keras.saving.load_model(FIXTURE_DIRECTORY / "format-1/denoise.keras").save(
        tmp_path / "resaved.keras"
    )
    model = mm.load_model(tmp_path / "resaved.keras")
    expected = np.load(FIXTURE_DIRECTORY / "format-1/odd.npz")["denoise"]
    np.testing.assert_allclose(
        model(make_odd_sized_batch(model.manifest))[0, ::-9, ::-9], expected, atol=1e-4
    )


def test_stored_graph_is_independent_of_current_graph_builder(monkeypatch):
    monkeypatch.setattr(ModelConfig, "pad_input", lambda *_, **__: PadToMultiple(64))
    model = mm.load_model(FIXTURE_DIRECTORY / "format-3/denoise.keras")
    assert (model.get_layer("pad_guide").multiple, model.get_layer("pad_guide").mirror) == (8, True)


@pytest.mark.long
@pytest.mark.parametrize(
    "imports",
    ["keras_mmunfold, keras", "tensorflow, keras, keras_mmunfold", "keras_mmunfold.layers, keras"],
)
def test_keras_loads_model_in_any_import_order(imports):
    path = str(locate_model("paper-nir-x4", ".keras"))
    run_python(f"import {imports}; keras.saving.load_model({path!r})")


def write_modified_model(path, modify_config):
    """Copy a stored model to `path`, applying `modify_config` to its config.json."""
    with (
        zipfile.ZipFile(FIXTURE_DIRECTORY / "format-3/depth.keras") as source,
        zipfile.ZipFile(path, "w") as destination,
    ):
        modify_config(config := json.loads(source.read("config.json")))
        destination.writestr("config.json", json.dumps(config))
        destination.writestr("model.weights.h5", source.read("model.weights.h5"))
    return path


@pytest.mark.parametrize(
    "layer_config",
    [
        {"module": "this", "class_name": "Zen"},
        {"module": "keras_hub", "class_name": "Backbone"},
        {"module": "keras.layers", "class_name": "Lambda"},
        {"module": "keras.layers", "class_name": "TFSMLayer"},
        {"module": "keras.utils", "class_name": "function", "config": "get_file"},
        {"module": "this", "class_name": "function", "registered_name": "keras_mmunfold>LeSITA"},
    ],
)
def test_unregistered_layer_raises_input_error(layer_config, tmp_path):
    def inject_layer(config):
        config["config"]["layers"][-1] |= {"registered_name": None} | layer_config

    with pytest.raises(mm.InputError, match=r"modified\.keras.*not a registered layer"):
        mm.load_model(write_modified_model(tmp_path / "modified.keras", inject_layer))
    assert "this" not in sys.modules


def test_loading_ignores_top_level_class_and_compile_config(tmp_path):
    injected = {"module": "this", "class_name": "Zen", "registered_name": "Zen"}
    extra_fields = {"compile_config": {"loss": injected}}
    path = write_modified_model(
        tmp_path / "modified.keras", lambda config: config.update(injected | extra_fields)
    )
    assert mm.load_model(path).config.task == "depth"
    assert "this" not in sys.modules


def test_newer_format_raises_input_error(tmp_path):
    path = write_modified_model(
        tmp_path / "later.keras", lambda config: config["config"].update(format=99)
    )
    with pytest.raises(mm.InputError, match="later release"):
        mm.load_model(path)


@pytest.mark.parametrize(
    "format_directory",
    [FIXTURE_DIRECTORY / "format-1", FIXTURE_DIRECTORY / "format-2"],
    ids=["1", "2"],
)
def test_stored_checkpoint_resumes(format_directory, pairs, tmp_path):
    shutil.copy(format_directory / "checkpoint.npz", tmp_path)
    recipe = read_recipe(format_directory / "recipe.toml")
    progress = train(replace(recipe, training=replace(recipe.training, steps=3)), pairs, tmp_path)
    assert [row[0] for row in progress.history] == [0, 2, 3]


def make_network_inputs(model):
    scale, rgb_image = (
        model.manifest.scale,
        np.float32(data.astronaut()[100:180, 200:296] / 255)[None],
    )
    first = np.roll(rgb_image, 1, 1)[:, ::scale, ::scale, : model.config.bands[0]] ** 2
    return dict(zip(model.manifest.inputs, (first, rgb_image), strict=True))


@pytest.mark.parametrize(
    "path", sorted(NETWORK_DIRECTORY.glob("*.keras")), ids=lambda path: path.stem
)
def test_each_stored_network_reproduces_its_output(path):
    model, expected = mm.load_model(path), np.load(NETWORK_DIRECTORY / "outputs.npz")[path.stem]
    tolerance = (1e-3 if model.manifest.task == "focus" else 1e-4) * np.abs(expected).max()
    output = model(make_network_inputs(model))[0, ::3, ::3]
    np.testing.assert_allclose(output, expected, atol=tolerance)


def test_stored_depth_tflite_reproduces_its_output():
    inputs = make_network_inputs(mm.load_model(NETWORK_DIRECTORY / "depth-x8.keras"))
    target, guide = (batch[0] for batch in inputs.values())
    output = open_network(NETWORK_DIRECTORY / "depth-x8.tflite")(target=target, guide=guide)
    expected = np.load(NETWORK_DIRECTORY / "outputs.npz")["depth-x8"]
    np.testing.assert_allclose(output[::3, ::3], expected, atol=1e-4)
    assert mm.upscale(target + 0.1, guide, NETWORK_DIRECTORY / "depth-x8.tflite").shape == (
        80,
        96,
        1,
    )
