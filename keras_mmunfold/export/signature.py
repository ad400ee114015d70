"""The inputs and output of an exported model, and its validation against the Keras model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from timeit import repeat
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_mmunfold import tasks
from keras_mmunfold.data.pipeline import detect_triples, get_dataset_class, patch_source
from keras_mmunfold.data.sources import Source
from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.image.values import get_full_scale, normalize_pixels, saturate_cast
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.models.base import ConfiguredModel

_SAMPLE_SCALAR_VALUE = 0.3  # The value of a scalar input in validation and in warm-up requests.
_CALIBRATION_PATCH_COUNT = 96
_MIN_CALIBRATION_PATCH_SIZE = 96  # In pixels.
# In dB, slightly above the PSNR of 8-bit rounding. Without a cap, a near-perfect reference would
# turn a negligible error into a large loss.
_MAX_PSNR = 60.0

Size = tuple[int, int]  # (height, width)
NamedArrays = dict[str, np.ndarray]
Runner = Callable[[NamedArrays], np.ndarray]  # Maps input batches to the output batch.


def trace_model(
    model: keras.Model,
    input_specs: Mapping[str, tf.TensorSpec],
    output_name: str,
    function_name: str,
    constant_inputs: NamedArrays | None = None,
) -> Any:
    """Trace a Keras model, with its weights as graph constants.

    Args:
        model: A functional model with a dictionary of inputs.
        input_specs: The inputs of the traced function, by name.
        output_name: The key of the output, unless the model returns a dictionary.
        function_name: The name that the TFLite converter gives this signature, among several.
        constant_inputs: Optional inputs to embed. Those in neither mapping are passed as None.

    Returns:
        A concrete function that returns a dictionary of tensors.
    """
    weights = model.get_weights()
    # A base `keras.Model` bypasses the processor-specific workarounds of `ConfiguredModel`.
    is_configured = isinstance(model, ConfiguredModel)
    base_model = keras.Model(model.input, model.output) if is_configured else model

    def call_model(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(model.weights, map(tf.constant, weights), strict=True))):
            constants = {key: tf.constant(value) for key, value in (constant_inputs or {}).items()}
            result = base_model(dict.fromkeys(model.input) | constants | inputs)
        return result if isinstance(result, dict) else {output_name: result}

    call_model.__name__ = function_name
    return tf.function(call_model, autograph=False).get_concrete_function(**input_specs)


@dataclass(frozen=True)
class Signature:
    """The inputs and the output of an exported model.

    Attributes:
        model: The model to export.
        size: The output's (height, width), or None for a dynamic size.
        scalar_options: For each optional scalar input, a constant in [0, 1], or "input" to expose
            it as an input of the export.
        batch_size: The batch size, or None for a dynamic one.

    Raises:
        InputError: If `size` is not a multiple of the model's scale, an option is invalid, or
            Keras's backend is not TensorFlow.
    """

    model: ConfiguredModel
    size: Size | None = None
    scalar_options: Mapping[str, float | str] = field(default_factory=dict)
    batch_size: int | None = 1

    def __post_init__(self) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise InputError(
                f"converting a Keras model needs the TensorFlow backend, not {backend}; save the "
                "model, and use its file in a process with KERAS_BACKEND=tensorflow"
            )
        size, scale = self.size, self.model.manifest.scale
        if size and (min(size) < 1 or size[0] % scale or size[1] % scale):
            raise InputError(f"size {size[1]}x{size[0]} must be a positive multiple of {scale}")
        for name, value in self.scalar_options.items():
            if name not in self.model.input or self.model.input[name].shape[1:] != (1, 1, 1):
                raise InputError(f"this {self.model.manifest.task} model takes no {name} input")
            if isinstance(value, str):
                check_choice(name, value, ("input",))
            else:
                check_range(name, value, 0, 1)

    @property
    def output_name(self) -> str:
        """The name of the output, such as "restored"."""
        return tasks.find(self.model.manifest.task).output

    @property
    def image_specs(self) -> dict[str, tf.TensorSpec]:
        """The image inputs by name. The first is smaller than the output by the model's scale."""
        specs = {}
        for index, name in enumerate(self.model.manifest.inputs):
            scale = 1 if index else self.model.manifest.scale
            size = [length // scale for length in self.size] if self.size else [None] * 2
            band_count = self.model.input[name].shape[-1]
            specs[name] = tf.TensorSpec((self.batch_size, *size, band_count), name=name)
        return specs

    @property
    def scalar_inputs(self) -> NamedArrays:
        """A sample value of shape (1, 1, 1, 1) for each scalar that the export takes as input."""
        return {
            name: np.full((1, 1, 1, 1), _SAMPLE_SCALAR_VALUE, np.float32)
            for name, value in self.scalar_options.items()
            if value == "input"
        }

    @property
    def scalar_constants(self) -> NamedArrays:
        """The value, of shape (1, 1, 1, 1), of each scalar that the export embeds."""
        return {
            name: np.full((1, 1, 1, 1), value, np.float32)
            for name, value in self.scalar_options.items()
            if value != "input"
        }

    def trace_function(self) -> Any:
        """Trace the model with this signature.

        Returns:
            A concrete function of float32 batches that returns `{output_name: batch}`.
        """
        specs = self.image_specs | {
            name: tf.TensorSpec((self.batch_size, 1, 1, 1), name=name)
            for name in self.scalar_inputs
        }
        return trace_model(self.model, specs, self.output_name, "restore", self.scalar_constants)

    def prepare_sample(self, sample: NamedArrays) -> tuple[NamedArrays, np.ndarray]:
        """Crop or mirror-pad a sample to `size`, and add a batch axis.

        Args:
            sample: The model's input images and the ground truth, each (height, width, bands).

        Returns:
            The export's inputs by name, and the ground truth, as float32 batches of one image.
        """

        def to_batch(image: np.ndarray, size: Any) -> np.ndarray:
            if self.size:
                padding = [(0, max(size[axis] - image.shape[axis], 0)) for axis in (0, 1)]
                image = np.pad(image, [*padding, (0, 0)], "symmetric")[: size[0], : size[1]]
            return np.ascontiguousarray(image, np.float32)[None]

        images = {
            name: to_batch(sample[name], spec.shape[1:3]) for name, spec in self.image_specs.items()
        }
        return images | self.scalar_inputs, to_batch(sample["truth"], self.size)


@dataclass(frozen=True)
class Report:
    """The validation results of an exported model.

    Attributes:
        path: The `.tflite` file, or the SavedModel's version directory.
        size: Its size in bytes.
        latency: The minimum time of three runs, in seconds.
        pixels: The output's (height, width) at which `latency` was measured.
        loss: The float model's PSNR minus the export's, in dB.
        half_loss: The same loss in simulated float16 arithmetic, or None for a dynamic size.
    """

    path: Path
    size: int
    latency: float
    pixels: Size
    loss: float
    half_loss: float | None = None

    def __str__(self) -> str:
        summary = (
            f"{self.path}: {self.size / 1e6:.2f} MB, {1000 * self.latency:.1f} ms at "
            f"{self.pixels[1]}x{self.pixels[0]}, {self.loss:z.3f} dB lost against the float model"
        )
        if self.half_loss is None:
            return summary
        if np.isnan(self.half_loss):
            return f"{summary}, and needs 32-bit arithmetic"
        return f"{summary}, {self.half_loss:z.3f} in 16-bit arithmetic"


def load_check_samples(
    model: ConfiguredModel, data: str | PathLike[str] | None = None, source: Source | None = None
) -> tuple[list[Any], list[Any]]:
    """Load the calibration samples and the validation samples of an export.

    Args:
        model: The model to export.
        data: A dataset directory, or None for the task's built-in sample.
        source: The layout of `data`, or None for the default.

    Returns:
        Random training patches for calibration (none without `data`), and held-out images for
        validation. Each sample is a dictionary of (height, width, bands) arrays.
    """
    config = model.config
    if data is None:
        sample = tasks.find(config.task).load_sample_inputs(config.scale)
        images = sample.to_network_inputs(model.manifest) | {"truth": sample.ground_truth}
        if bands := model.manifest.bands:  # Repeat the sample's bands up to the model's counts.
            images = {
                name: image.take(range(band_count), -1, mode="wrap")
                for (name, image), band_count in zip(
                    images.items(), (*bands, bands[0]), strict=True
                )
            }
        return [], [images]
    patch_size = max(_MIN_CALIBRATION_PATCH_SIZE, 8 * config.scale)
    patch_size -= patch_size % config.scale
    sources = [detect_triples(config, source or Source(), Path(data))]
    augmentation = get_dataset_class(config, sources).default_augmentation
    patches = patch_source(config, sources, augmentation, patch_size, Path(data))
    return patches.take(_CALIBRATION_PATCH_COUNT), patches.build_validation_set()[0]


def _compute_capped_psnr(ground_truth: np.ndarray, prediction: np.ndarray) -> float:
    return min(compute_psnr(ground_truth, normalize_pixels(prediction)), _MAX_PSNR)


class ExportValidator:
    """Compares the PSNR of an exported model with that of the float Keras model.

    Args:
        signature: The signature of the export.
        samples: The validation samples of `load_check_samples`.
        dtype: The dtype of the export's images. The Keras model's are rounded to it too.
    """

    def __init__(
        self, signature: Signature, samples: Sequence[NamedArrays], dtype: str = "float32"
    ) -> None:
        def to_export_dtype(normalized: np.ndarray) -> np.ndarray:
            full_scale = np.float32(get_full_scale(np.dtype(dtype)))
            return saturate_cast(normalized * full_scale, np.dtype(dtype))

        model = signature.model
        input_names = *signature.image_specs, *signature.scalar_options
        specs = {name: tf.TensorSpec(model.input[name].shape) for name in input_names}
        run_reference = tf.function(model, input_signature=[specs], autograph=False)
        self._cases = []
        for sample in samples:
            inputs, ground_truth = signature.prepare_sample(sample)
            inputs |= {name: to_export_dtype(inputs[name]) for name in signature.image_specs}
            float_inputs = {name: normalize_pixels(batch) for name, batch in inputs.items()}
            reference = run_reference(float_inputs | signature.scalar_constants).numpy()
            reference_psnr = _compute_capped_psnr(ground_truth, to_export_dtype(reference))
            self._cases.append((inputs, ground_truth, reference_psnr))

    def compute_loss(self, run_export: Runner) -> float:
        """Run an export on every sample.

        Args:
            run_export: Runs the exported model.

        Returns:
            The mean PSNR loss against the Keras model, in dB.
        """
        losses = [
            reference_psnr - _compute_capped_psnr(ground_truth, run_export(inputs))
            for inputs, ground_truth, reference_psnr in self._cases
        ]
        return float(np.mean(losses))

    def validate_export(self, run_export: Runner, path: Path, max_loss: float) -> Report:
        """Check an export's PSNR loss, and measure its latency.

        Args:
            run_export: Runs the exported model.
            path: Its destination, for the report and for the error message.
            max_loss: The maximum PSNR loss, in dB.

        Returns:
            A report whose `size` is 0, for the caller to set.

        Raises:
            InputError: If the loss exceeds `max_loss` or is NaN.
        """
        if not (loss := self.compute_loss(run_export)) <= max_loss:
            raise InputError(
                f"{path} was not written: its PSNR loss of {loss:.2f} dB exceeds {max_loss:g} dB; "
                "use a more precise --quantize mode, or increase --max-loss"
            )
        inputs, ground_truth, _ = self._cases[-1]
        latency = min(repeat(lambda: run_export(inputs), number=1, repeat=3))
        return Report(path, 0, latency, ground_truth.shape[1:3], loss)
