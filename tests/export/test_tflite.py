"""TFLite exports: quantization, GPU compatibility, metadata and the example script."""

import json
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from skimage import data
from test_outputs import limit_file_size

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.export import export_tflite
from keras_mmunfold.export.flatbuffer import Graph, Op, Type, simulate_half_precision
from keras_mmunfold.export.signature import Signature, load_check_samples
from keras_mmunfold.inference.network import Network
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.presets import locate_model

EXAMPLE_SCRIPT = Path(__file__).parents[2] / "export/restore_with_litert.py"
TINY_MODEL_PATH = Path(__file__).parents[1].joinpath("compatibility/format-3") / "depth.keras"


def read_usage(path):
    return json.loads(zipfile.ZipFile(path).read("mmunfold.json"))["usage"]


@pytest.fixture(scope="module")
def model():
    return mm.load_model("spectral-x4")


@pytest.mark.long
@pytest.mark.parametrize(
    ("quantize", "max_loss", "min_compression"),
    [("float16", 0.05, 1.7), ("int8", 0.2, 2.5), ("full-int8", 0.2, 2.5)],
)
def test_quantization_reduces_file_size_within_the_loss_limit(
    quantize, max_loss, min_compression, model, pairs, low_resolution, photo, tmp_path
):
    calibration_data = pairs if quantize == "full-int8" else None
    report = export_tflite(model, tmp_path / "model.tflite", quantize, data=calibration_data)
    assert report.loss < max_loss
    float_size = locate_model("spectral-x4", ".tflite").stat().st_size
    assert report.size == report.path.stat().st_size < float_size / min_compression
    images = low_resolution[:45], photo[:180]
    difference = mm.upscale(*images, report.path) - mm.upscale(*images)
    assert 0 < np.abs(difference).mean() < 0.002
    if quantize == "full-int8":  # The stages form one contiguous int8 subgraph.
        graph = Graph(report.path.read_bytes())
        operator_types = [
            (graph.get_builtin_code(op), graph.tensors[op.outputs[0]].type)
            for op in graph.operators
        ]
        assert sum(code in (Op.QUANTIZE, Op.DEQUANTIZE) for code, _ in operator_types) <= 16
        assert operator_types.count((Op.CONV_2D, Type.INT8)) >= 40


@pytest.mark.parametrize("name", ["paper-nir-x4", "jcdtl-nir-x4"])
def test_int8_export_supports_the_published_networks(name, tmp_path):
    report = export_tflite(name, tmp_path / "model.tflite", "int8", size=(64, 96))
    assert report.loss < 0.2
    assert report.size < locate_model(name, ".tflite").stat().st_size / 1.9
    assert read_usage(report.path)["cpu_only_operators"] == []


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "spectral-x4",
        "depth-x8",
        "denoise",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("focus", "exposure")),
    ],
)
def test_static_size_export_supports_gpu_delegate_and_float16(name, tmp_path):
    signature = Signature(mm.load_model(name), (88, 104))
    report = export_tflite(signature.model, tmp_path / "model.tflite", size=signature.size)
    assert abs(report.loss) < 0.01
    assert report.half_loss < 0.2
    assert read_usage(report.path)["cpu_only_operators"] == []
    assert read_usage(report.path)["needs_float32"] is False
    graph = Graph(content := report.path.read_bytes())
    divisions = [op for op in graph.operators if graph.get_builtin_code(op) == Op.DIV]
    channel_counts = [
        (graph.get_shape(op.inputs[1])[-1], graph.get_shape(op.outputs[0])[-1]) for op in divisions
    ]
    assert all(divisor % 4 == 0 or divisor < output for divisor, output in channel_counts)

    float32_interpreter, float16_interpreter = (
        Interpreter(model_content=variant)
        for variant in (content, simulate_half_precision(content))
    )
    assert float32_interpreter.get_signature_list() == {
        "serving_default": {
            "inputs": sorted(signature.image_specs),
            "outputs": [signature.output_name],
        }
    }
    sample, _ = signature.prepare_sample(load_check_samples(signature.model)[1][0])
    for gain, offset in ((1, 0), (0.02, 0), (0, 0), (0, 0.5), (0, 1), (4, 0)):
        images = {key: np.minimum(gain * image + offset, 1) for key, image in sample.items()}
        results = [
            interpreter.get_signature_runner()(**images)[signature.output_name]
            for interpreter in (float32_interpreter, float16_interpreter)
        ]
        assert results[0].shape[1:3] == signature.size
        assert compute_psnr(*results) > 40
        assert gain != 1 or (results[0] != results[1]).any()


@pytest.mark.long
def test_dynamic_size_export_lists_cpu_only_operators(tmp_path):
    report = export_tflite(TINY_MODEL_PATH, tmp_path / "model.tflite")
    assert "SHAPE" in read_usage(report.path)["cpu_only_operators"]


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--size", 256, "--uint8"]], ids=str)
def test_example_script_tiles_and_normalizes_11_bit_input(
    options, model, run_cli, save_image, tmp_path
):
    guide = data.astronaut()[:300, :408]
    target = np.uint16(guide[..., 0].reshape(75, 4, 102, 4).mean(axis=(1, 3)) * 6 + 300)
    path, pair = (
        tmp_path / "model.tflite",
        (save_image("band.png", target), save_image("photo.png", guide)),
    )
    assert (
        "dB lost"
        in run_cli("export", "spectral-x4", "--format", "tflite", "-o", path, *options).out
    )
    subprocess.run([sys.executable, EXAMPLE_SCRIPT, path, *pair, tmp_path / "out.png"], check=True)
    value_range = tasks.find("spectral").estimate_value_range(target[..., None], model.manifest)
    normalized = model(
        {"target": value_range.normalize(target)[None, ..., None], "guide": guide[None] / 255}
    )
    expected, actual = (
        value_range.denormalize(normalized[0], target.dtype),
        read_image(tmp_path / "out.png"),
    )
    assert compute_psnr(expected / 2047, actual.pixels / 2047) > (50 if options else 55)


@pytest.mark.parametrize(("length", "tile_size"), [(1, 256), (256, 256), (257, 256), (1001, 272)])
def test_example_script_tiles_partition_the_axis_and_include_the_halo(length, tile_size):
    spans = list(runpy.run_path(EXAMPLE_SCRIPT)["split_axis"](length, tile_size, 16, 96))
    assert [x for _, span in spans for x in range(span.start, span.stop)] == list(range(length))
    for start, span in spans:
        assert start % 16 == 0
        assert start <= max(span.start - 96, 0)
        assert start + tile_size >= min(span.stop + 96, length)


def test_scalar_option_is_embedded_or_exposed_as_an_input(model, low_resolution, photo, tmp_path):
    images = {"target": low_resolution[:24, :24, None], "guide": photo[:96, :96] / 255}
    blur, batch = np.full((1, 1, 1), 0.25), {name: x[None] for name, x in images.items()}
    expected = model(batch | {"blur": blur[None]})[0]
    assert np.abs(expected - model(batch)[0]).max() > 0.01
    for value, scalar_inputs in ((0.25, {}), ("input", {"blur": blur})):
        path = export_tflite(model, tmp_path / f"{value}.tflite", size=(96, 96), blur=value).path
        np.testing.assert_allclose(
            Network(path.read_bytes())(**images, **scalar_inputs), expected, atol=1e-4
        )
        assert read_usage(path)["cpu_only_operators"] == []
    with pytest.raises(mm.InputError, match="takes no sigma"):
        export_tflite(model, tmp_path / "other.tflite", sigma=0.1)


@pytest.mark.long
def test_full_disk_keeps_the_previous_export(run_cli_expecting_error, tmp_path):
    (path := tmp_path / "model.tflite").write_text("existing")
    with limit_file_size(100_000):
        error_line = run_cli_expecting_error(
            "export", TINY_MODEL_PATH, "--format", "tflite", "--size", 32, "-o", path, "--overwrite"
        )
    assert "no space left" in error_line
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_rejected_export_writes_no_file(model, tmp_path):
    with pytest.raises(ValueError, match="was not written"):
        export_tflite(
            TINY_MODEL_PATH, tmp_path / "model.tflite", "int8", size=(32, 32), max_loss=-5
        )
    with pytest.raises(ValueError, match="pass --data"):
        export_tflite(model, tmp_path / "model.tflite", "full-int8")
    assert not list(tmp_path.iterdir())
