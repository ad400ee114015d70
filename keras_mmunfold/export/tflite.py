"""Converting a model to a `.tflite` file that uses only built-in operators."""

import errno
import json
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_mmunfold.constants import QUANTIZATIONS
from keras_mmunfold.data.sources import Source
from keras_mmunfold.errors import InputError, check_choice
from keras_mmunfold.export.flatbuffer import (
    Graph,
    adapt_for_gpu,
    list_cpu_only_operators,
    simulate_half_precision,
)
from keras_mmunfold.export.quantization import (
    convert_io_to_uint8,
    quantize_kernels,
    quantize_stages,
)
from keras_mmunfold.export.signature import (
    ExportValidator,
    NamedArrays,
    Report,
    Runner,
    Signature,
    Size,
    load_check_samples,
    trace_model,
)
from keras_mmunfold.inference.network import CONFIG_ENTRY, SPLIT_SIGNATURES
from keras_mmunfold.inference.threads import get_thread_count
from keras_mmunfold.io.atomic import check_output, write_bytes
from keras_mmunfold.models.base import ConfiguredModel, ModelName, open_model

_CALIBRATION_PIXEL_COUNT = 2**20  # At a static size, calibration stops after this many pixels.
_MIN_CALIBRATION_SAMPLES = 8
_MAX_FLOAT16_LOSS = 0.2  # In dB. Above it, the metadata sets `needs_float32`.
_STRETCH_PERCENTILES = (0.2, 99.8)  # Inference maps these percentiles of the target to 0 and 1.


def _convert_functions(functions: Sequence[Any], use_float16_weights: bool = False) -> Graph:
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, tf.Module())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if use_float16_weights:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16]
    graph = Graph(converter.convert())
    # A converter that cannot write its temporary files omits the signatures, without an error.
    if not graph.model.signatureDefs:
        message = "no space left for the converter's temporary files"
        raise OSError(errno.ENOSPC, message, tempfile.gettempdir())
    return graph


def _append_metadata(content: bytes, model: ConfiguredModel, **extra_entries: Any) -> bytes:
    """Append a zip archive with the model description and a checksum. Interpreters ignore it."""
    metadata = {
        "model": model.get_description(),
        **extra_entries,
        "length": len(content),
        "crc32": zlib.crc32(content),
    }
    file = BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(CONFIG_ENTRY), json.dumps(metadata))
    return file.getvalue()


def build_runtime_tflite(model: ConfiguredModel) -> bytes:
    """Convert a model to the `.tflite` that `upscale`, `denoise` and `fuse` run.

    Args:
        model: The model. Each of its runtime submodels becomes one signature.

    Returns:
        The file content. Unlike an export, it takes all of the model's optional inputs.
    """
    functions = []
    for submodel, name in zip(
        model.config.get_runtime_submodels(model), SPLIT_SIGNATURES, strict=False
    ):
        specs = {
            key: tf.TensorSpec((1, *tensor.shape[1:]), name=key)
            for key, tensor in submodel.input.items()
        }
        functions.append(trace_model(submodel, specs, Signature(model).output_name, name))
    return _append_metadata(_convert_functions(functions).serialize_stripped(), model)


def convert_for_inference(model: Path | keras.Model) -> bytes:
    """Open a model, and convert it with `build_runtime_tflite`.

    Args:
        model: A `.keras` file, or a model object, which is not modified.

    Returns:
        The content of the `.tflite` file.
    """
    if isinstance(model, ConfiguredModel):
        # Selecting submodels adds nodes to their layers that cannot be serialized.
        weights, model = model.get_weights(), ConfiguredModel.from_config(model.get_config())
        model.set_weights(weights)
    return build_runtime_tflite(open_model(model))


def convert_to_tflite(
    model: ConfiguredModel,
    quantize: str = "none",
    size: Size | None = None,
    calibration: Sequence[NamedArrays] = (),
    uint8: bool = False,
    **optional: float | str,
) -> bytes:
    """Convert a complete model as `export_tflite` does, without validating or writing it.

    Args:
        model: The model to convert.
        quantize: "none", "float16", "int8" or "full-int8".
        size: A static output (height, width), or None for a dynamic size.
        calibration: The calibration samples of `load_check_samples`, for "full-int8".
        uint8: Whether the input and output images are uint8 instead of float32.
        **optional: For a scalar input such as `blur`, a constant, or "input" to expose it.

    Returns:
        The content of the `.tflite` file.
    """
    signature = Signature(model, size, optional)
    graph = _convert_functions([signature.trace_function()], quantize == "float16")
    if size:
        adapt_for_gpu(graph)
    if quantize == "int8":
        quantize_kernels(graph, model)
    elif quantize == "full-int8":
        if size:
            sample_count = _CALIBRATION_PIXEL_COUNT // (size[0] * size[1])
            calibration = calibration[: max(sample_count, _MIN_CALIBRATION_SAMPLES)]
        quantize_stages(
            graph, model, [signature.prepare_sample(sample)[0] for sample in calibration]
        )
    if uint8:
        convert_io_to_uint8(graph, [*signature.image_specs, signature.output_name])
    return _append_metadata(graph.serialize_stripped(), model)


def _create_runner(content: bytes) -> Runner:
    interpreter = Interpreter(model_content=content, num_threads=get_thread_count())
    run_signature = interpreter.get_signature_runner()
    return lambda inputs: next(iter(run_signature(**inputs).values()))


def _build_usage_metadata(
    model: ConfiguredModel, graph: Graph, report: Report, uint8: bool
) -> dict[str, Any]:
    """Build the metadata's `usage` entry. docs/deployment.md describes each key."""
    manifest, half_loss = model.manifest, report.half_loss
    return {
        "white": 255 if uint8 else 1,
        "stretch_percentiles": _STRETCH_PERCENTILES if manifest.unitless else None,
        "tile_margin": -(-manifest.reach // manifest.multiple) * manifest.multiple,
        "cpu_only_operators": list_cpu_only_operators(graph),
        # The negated comparison is also true for NaN.
        "needs_float32": None if half_loss is None else not half_loss <= _MAX_FLOAT16_LOSS,
    }


def export_tflite(
    model: ModelName | keras.Model,
    path: str | PathLike[str],
    quantize: str = "none",
    *,
    size: Size | None = None,
    uint8: bool = False,
    data: str | PathLike[str] | None = None,
    source: Source | None = None,
    max_loss: float = 1.0,
    overwrite: bool = False,
    **optional: float | str,
) -> Report:
    """Convert a complete model to a `.tflite` file, validate it, and write it atomically.

    Args:
        model: A Keras model, a preset name, a run directory or a `.keras` file.
        path: The output file, which must end in `.tflite`.
        quantize: "none", "float16", "int8" or "full-int8".
        size: A static output (height, width) for GPU and NPU delegates, or None for a dynamic size.
        uint8: Whether the input and output images are uint8 instead of float32.
        data: A directory of pairs or scenes for validation, or None for a built-in sample.
            "full-int8" requires it for calibration.
        source: The layout of `data`, or None for the default.
        max_loss: The maximum PSNR loss against the float model, in dB.
        overwrite: Whether to replace an existing file.
        **optional: For a scalar input such as `blur`, a constant, or "input" to expose it.

    Returns:
        The file's size, latency and PSNR loss.

    Raises:
        InputError: If an argument is invalid, or the loss exceeds `max_loss`. Nothing is written.
        OSError: If `path` exists without `overwrite`, or cannot be written.
    """
    path = Path(path)
    check_choice("quantization", quantize, QUANTIZATIONS)
    if quantize == "full-int8" and data is None:
        raise InputError("full-int8 needs calibration images; pass --data, or use int8")
    if path.suffix != ".tflite":
        raise InputError(f"{path} must end in .tflite")
    check_output(path, overwrite=overwrite)
    model = open_model(model)
    calibration, validation = load_check_samples(model, data, source)
    dtype = "uint8" if uint8 else "float32"
    validator = ExportValidator(Signature(model, size, optional), validation, dtype)
    graph = Graph(convert_to_tflite(model, quantize, size, calibration, uint8, **optional))
    content = graph.serialize()
    report = validator.validate_export(_create_runner(content), path, max_loss)
    if size:
        half_loss = validator.compute_loss(_create_runner(simulate_half_precision(content)))
        report = replace(report, half_loss=half_loss)
    usage = _build_usage_metadata(model, graph, report, uint8)
    content = _append_metadata(content, model, usage=usage)
    write_bytes(path, content, overwrite)
    return replace(report, size=len(content))
