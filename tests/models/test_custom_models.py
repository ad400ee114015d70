"""Keras models that were built without a `ModelConfig`, in training, inference and export."""

import json
import re
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.data import from_folder
from keras_mmunfold.evaluation import EvaluationOptions, list_evaluation_cases
from keras_mmunfold.export import export_saved_model, export_tflite
from keras_mmunfold.image.raster_image import from_array
from keras_mmunfold.image.resampling import make_translation, resize_image
from keras_mmunfold.inference.network import Network
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.layers import CCSCStage
from keras_mmunfold.models import ConfiguredModel, ModelConfig, configure_model

GUIDE = data.astronaut()[:128, 128:256].sum(axis=-1, keepdims=True, dtype=np.uint16)
MIXING = np.random.default_rng(0).uniform(0.5, 3, (3, 4))
TRUTH = np.uint16(data.astronaut()[:128, 128:256] @ MIXING + 300)
TARGET = np.uint16(resize_image(np.float32(TRUTH), (32, 32)).round())


def create_inputs(target_shape=(None, None, 4), guide_shape=(None, None, 1)):
    return keras.Input(target_shape, name="target"), keras.Input(guide_shape, name="guide")


def build_upscaler(scale=4, stride=1, inputs=None):
    """Bilinear upsampling plus a residual that has a radius of 2 pixels if `stride` is 1."""
    keras.utils.set_random_seed(0)
    target, guide = inputs or create_inputs()
    upsampled = layers.UpSampling2D(scale, interpolation="bilinear")(target)
    features = layers.Conv2D(8, 3, stride, padding="same")(layers.Concatenate()([upsampled, guide]))
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    residual = layers.Conv2D(target.shape[-1], 3, padding="same", kernel_initializer=initializer)
    return keras.Model([guide, target], upsampled + layers.UpSampling2D(stride)(residual(features)))


@pytest.fixture(scope="module")
def model():
    return build_upscaler()


@pytest.fixture(scope="module")
def triples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("triples")
    for name, pixels in {"target": TARGET, "guide": GUIDE, "truth": TRUTH}.items():
        for stem in "ab":
            write_image(directory / f"{name}/{stem}.tif", from_array(pixels, name))
    return directory


@pytest.mark.parametrize(
    ("scale", "stride", "min_halo", "max_halo"), [(4, 1, 4, 8), (3, 1, 3, 6), (2, 8, 9, 24)]
)
def test_scale_stride_and_halo_are_measured(scale, stride, min_halo, max_halo):
    manifest = configure_model(build_upscaler(scale, stride)).manifest
    assert (manifest.scale, manifest.bands) == (scale, (4, 1))
    assert manifest.multiple == max(scale, stride)
    assert min_halo <= manifest.reach <= max_halo


def test_global_context_gets_the_maximum_halo():
    target, guide = create_inputs()
    context = layers.GlobalAveragePooling2D(keepdims=True)(guide)
    configured = configure_model(keras.Model([target, guide], (target + guide) * context))
    assert configured.manifest.multiple == 1
    assert configured.manifest.reach >= 256


def test_invalid_interface_raises_input_error():
    target, guide = create_inputs()
    other = keras.Input((None, None, 1), name="pan")
    for inputs, output, message in [
        ([target, other], target + other, r"inputs named 'target' and 'guide'.*'pan'"),
        ([target, guide], layers.Concatenate()([target, guide]), "band count, 4, but has 5"),
        ([target, guide], layers.AveragePooling2D(2)(target + guide), "output of the guide's size"),
    ]:
        with pytest.raises(mm.InputError, match=message):
            mm.upscale(TARGET, GUIDE, keras.Model(inputs, output))


def test_band_count_mismatch_raises_input_error(model, pairs):
    message = "4-band target and a 1-band guide, but the band counts are {} for .* and 3 for"
    with pytest.raises(mm.InputError, match=message.format(1)):
        from_folder(pairs, model)
    with pytest.raises(mm.InputError, match=message.format(4)):
        mm.upscale(TARGET, GUIDE.repeat(3, -1), model)


def test_upscale_passes_the_inputs_of_from_folder(model, triples, monkeypatch):
    ((expected, ground_truth),) = from_folder(triples, model, subset="validation")
    recorded, run_network = {}, Network.__call__
    monkeypatch.setattr(
        Network, "__call__", lambda self, **x: recorded.update(x) or run_network(self, **x)
    )
    result = mm.upscale(TARGET, GUIDE, model, register=False)
    for name in ("target", "guide"):
        np.testing.assert_allclose(recorded[name], expected[name][0], atol=1e-6)
    assert (result.shape, result.dtype) == (TRUTH.shape, np.uint16)
    # The error of `predict` in normalized units is that of `upscale` in the target's units.
    normalized_error = model.predict_on_batch(expected)[0] - ground_truth.numpy()[0]
    gains = np.ptp(TRUTH, axis=(0, 1)) / np.ptp(ground_truth[0], axis=(0, 1))
    np.testing.assert_allclose(np.float32(result) - TRUTH, normalized_error * gains, atol=0.6)


def test_tiles_match_one_pass_of_a_strided_model():
    strided_model, target, guide = build_upscaler(4, 16), TARGET[:31, :29], GUIDE[:124, :116]
    one_pass, tiled = (
        mm.upscale(np.float32(target), guide, strided_model, register=False, tile=tile)
        for tile in (512, 16)
    )
    assert one_pass.shape == (124, 116, 4)
    np.testing.assert_allclose(tiled, one_pass, atol=0.01)


def test_bands_at_different_positions_are_registered_together(model):
    target = np.float32(TARGET)
    sensor = mm.measure(target, GUIDE, model, register=False)
    expected = mm.upscale(target, GUIDE, model, sensor=sensor)
    target[..., 2] = np.roll(target[..., 2], -1, axis=1)
    grid = sensor.samples
    grids = grid, grid, grid.compose_transform(make_translation(1, 0)), grid
    result = mm.upscale(target, GUIDE, model, sensor=replace(sensor, grids=grids))
    np.testing.assert_allclose(result[:, 16:-16], expected[:, 16:-16], atol=0.05)


def test_single_band_model_with_static_inputs_takes_any_image(triples):
    static_model = build_upscaler(inputs=create_inputs((8, 8, 1), (32, 32, 1)))
    assert mm.upscale(TARGET, GUIDE, static_model).shape == TRUTH.shape
    with pytest.raises(mm.InputError, match=r"patch_size=96, but the model takes \(32, 32\)"):
        from_folder(triples, static_model)
    for subset in ("training", "validation"):
        inputs, ground_truth = next(iter(from_folder(triples, static_model, 1, 32, subset=subset)))
        assert static_model(inputs).shape == ground_truth.shape == (1, 32, 32, 1)


@pytest.mark.long
def test_ccsc_model_of_scale_one_receives_an_upsampled_target(triples, tmp_path):
    inputs = dict(zip(("target", "guide"), create_inputs(), strict=True))
    codes = CCSCStage(8, "fast", update_guide=False)(inputs)["target_codes"]
    residual = layers.Conv2D(4, 1, kernel_initializer="zeros")(codes)
    ccsc_model = keras.Model(inputs, inputs["target"] + residual)
    for kind, patch_size in (("triples", 32), ("pairs", 16)):
        dataset = from_folder(triples, ccsc_model, 2, patch_size, {}, kind=kind)
        batch, ground_truth = next(iter(dataset))
        assert 0 < np.abs(batch["target"] - ground_truth).mean() < 0.15
    ccsc_model.save(tmp_path / "ccsc.keras")
    result = mm.upscale(np.float32(TARGET), GUIDE, tmp_path / "ccsc.keras", register=False)
    bicubic = resize_image(np.float32(TARGET), GUIDE.shape)
    assert np.abs(result - bicubic).mean() < 0.01 * bicubic.mean()


@pytest.mark.long
def test_upscale_uses_the_current_weights_of_a_preset(low_resolution, photo):
    preset = mm.load_model("paper-nir-x4")
    before = mm.upscale(low_resolution, photo, preset)
    np.testing.assert_allclose(before, mm.upscale(low_resolution, photo, "paper-nir-x4"), atol=1e-5)
    preset.set_weights([0.9 * weight for weight in preset.get_weights()])
    assert np.abs(mm.upscale(low_resolution, photo, preset) - before).max() > 1e-3


@pytest.mark.long
def test_upscale_leaves_a_split_model_saveable(low_resolution, photo, tmp_path):
    split_model = ConfiguredModel(ModelConfig("spectral", atoms=(8,), channels=(8,), stages=(0,)))
    assert mm.upscale(low_resolution, photo, split_model).shape == photo.shape[:2]
    split_model.save(tmp_path / "split.keras")
    assert mm.load_model(tmp_path / "split.keras").config == split_model.config


def test_saved_file_is_evaluated(model, triples, tmp_path):
    model.save(tmp_path / "custom.keras")
    cases = list_evaluation_cases(str(tmp_path / "custom.keras"), triples, EvaluationOptions())
    scores = cases["a"]().scores
    assert abs(scores["PSNR"] - scores["bicubic PSNR"]) < 3
    assert scores.keys() >= {"ERGAS", "HQNR"}


def test_configured_copy_of_a_compiled_model_reloads(tmp_path):
    compiled_model = build_upscaler()
    compiled_model.compile("adam", "mse")
    configured = configure_model(compiled_model)
    configured.save(tmp_path / "configured.keras")
    assert mm.load_model(tmp_path / "configured.keras").manifest == configured.manifest


def test_every_augmentation_takes_any_band_count(model, triples):
    variation = dict.fromkeys(("camera", "noisy", "holes", "luminance", "shifted", "relit"), 1)
    inputs, ground_truth = next(iter(from_folder(triples, model, 8, 16, variation, kind="pairs")))
    assert model(inputs).shape == ground_truth.shape == (8, 16, 16, 4)


def test_saved_file_with_a_lambda_layer_is_refused(tmp_path):
    target, guide = create_inputs()
    output = layers.Lambda(lambda x: 2 * x)(target + guide)
    keras.Model([target, guide], output).save(tmp_path / "lambda.keras")
    with pytest.raises(mm.InputError, match="'Lambda', which is not a registered layer"):
        mm.load_model(tmp_path / "lambda.keras")


@pytest.mark.long
def test_both_exports_match_the_model(model, triples, tmp_path):
    ((inputs, _),) = from_folder(triples, model, subset="validation").as_numpy_iterator()
    expected = model.predict_on_batch(inputs)
    for quantize, size in (("none", None), ("full-int8", (128, 128))):
        path = tmp_path / f"{quantize}.tflite"
        export_tflite(model, path, quantize, size=size, data=triples if size else None)
        output = Interpreter(str(path)).get_signature_runner()(**inputs)["restored"]
        np.testing.assert_allclose(output, expected, atol=0.02 if size else 1e-5)
    metadata = json.loads(zipfile.ZipFile(path).read("mmunfold.json"))
    assert metadata["model"]["manifest"]["bands"] == [4, 1]
    loaded_model = tf.saved_model.load(export_saved_model(model, tmp_path / "served").path)
    output = loaded_model.signatures["serving_default"](**inputs)["restored"]
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("error:Gradients do not exist")
def test_manual_example_goes_from_a_directory_to_an_int8_file(triples, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/keras.md").read_text(encoding="utf-8")
    code = re.search(r"four-band pairs -->\n```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) < 30
    shutil.copytree(triples, tmp_path / "satellite", ignore=shutil.ignore_patterns("truth"))
    monkeypatch.chdir(tmp_path)
    exec(code, variables := {})
    assert len(variables["model"].history.history["val_loss"]) == 2
    assert list(tmp_path.glob("logs/validation/events*"))
    interpreter = Interpreter("pansharpen.tflite")
    assert np.int8 in {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    inputs, _ = next(variables["validation"].as_numpy_iterator())
    output = interpreter.get_signature_runner()(**inputs)["restored"]
    np.testing.assert_allclose(output, variables["model"](inputs), atol=0.01)
