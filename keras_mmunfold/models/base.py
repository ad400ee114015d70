"""The Keras model that holds any architecture, and its loading without running a file's code."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from os import PathLike
from pathlib import Path
from timeit import repeat
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_mmunfold import tasks
from keras_mmunfold.errors import InputError
from keras_mmunfold.inference.network import MODEL_FORMAT, Manifest, normalize_description
from keras_mmunfold.layers.base import Tensor, register_serializable
from keras_mmunfold.layers.resampling import CropLike, PadToMultiple
from keras_mmunfold.legacy.migration import CLASS_NAMES, restore_legacy_layers
from keras_mmunfold.models.config import IMAGES, ModelConfig
from keras_mmunfold.presets import locate_model

ModelName = str | PathLike[str]

_VALUE_CLASSES = ("__keras_tensor__", "__tuple__", "__slice__", "__ellipsis__")
_GRAPH_CLASSES = ("Functional", "Sequential", "DTypePolicy")
_KERAS_MODULES = tuple(
    f"keras.{name}" for name in ("layers", "initializers", "regularizers", "constraints")
)
_CODE_EXECUTING_LAYERS = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")

_PREFERRED_SCALES = (4, 2, 8, 16)  # In order, for a model that accepts inputs of any size ratio.
_MAX_HALO = 256  # In output pixels. A model with global context gets this halo.
# An output difference below this fraction of the output's peak does not count as influence.
_INFLUENCE_THRESHOLD = 1e-4


@cache
def _is_batch_size_one_slow() -> bool:
    """Time a convolution, because the answer depends on the processor and TensorFlow's defaults.

    Without AVX-512, oneDNN convolves a batch of one hundreds of times slower. It can be disabled
    only before TensorFlow is imported, so the model pads such a batch to two instead.
    """

    def time_convolution(batch_size: int) -> float:
        images, kernel = ops.ones((batch_size, 24, 24, 16)), ops.ones((3, 3, 16, 16))
        return min(repeat(lambda: ops.convert_to_numpy(ops.conv(images, kernel)), number=1))

    return time_convolution(1) > 10 * time_convolution(2)


def _call_with_padded_batch(call_model: Callable[[Any], Tensor], inputs: Any) -> Tensor:
    """Call the model with a batch of one duplicated, and discard the duplicate's output."""
    batch_size = ops.shape(next(x for x in keras.tree.flatten(inputs) if x is not None))[0]
    indices = ops.mod(ops.arange(ops.maximum(batch_size, 2)), batch_size)
    copies = keras.tree.map_structure(lambda x: x if x is None else ops.take(x, indices, 0), inputs)
    return call_model(copies)[:batch_size]


def _build_graph_arguments(config: ModelConfig) -> dict[str, Any]:
    inputs = {
        name: keras.Input((None, None, bands), name=name)
        for name, bands in zip(config.manifest.inputs, config.bands, strict=True)
    }
    for name, shape in config.optional_inputs.items():
        inputs[name] = keras.Input(shape, name=name, optional=True)
    return {"inputs": inputs, "outputs": config.wire(**inputs), "name": config.task}


@register_serializable
class ConfiguredModel(keras.Model):
    """A functional model that is saved with its configuration and its manifest.

    It maps a dictionary of batch x height x width x channels floats in [0, 1] to one such batch.

        model = ConfiguredModel(ModelConfig("spectral", scale=4))
        model.compile("adam", "mse")
        model.fit({"target": low_resolution, "guide": rgb}, ground_truth)

    Args:
        config: The architecture and its settings. It builds the graph, unless the keyword
            arguments include `inputs` and `outputs`.

    Attributes:
        manifest: How inference calls the model. It defaults to that of `config`.
    """

    # Keras saves a subclass's graph only if its constructor takes *args and **kwargs.
    def __init__(self, config: ModelConfig, *args: Any, **kwargs: Any) -> None:
        manifest = kwargs.pop("manifest", config.manifest)
        super().__init__(
            *args, **(kwargs if "inputs" in kwargs else _build_graph_arguments(config) | kwargs)
        )
        self.config, self.manifest = config, manifest
        self._pads_batch = keras.backend.backend() == "tensorflow" and _is_batch_size_one_slow()

    def _add_optional_inputs(self, inputs: Any) -> Any:
        """Set omitted optional inputs to None, because Keras requires a key for each input."""
        if not isinstance(inputs, dict):
            return inputs
        return {spec.name: None for spec in self.input_spec if spec.optional} | inputs

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self._add_optional_inputs(inputs), *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        inputs = self._add_optional_inputs(inputs)  # JAX's `stateless_call` bypasses `__call__`.
        call_model = partial(super().call, training=training, mask=mask)
        return (
            _call_with_padded_batch(call_model, inputs) if self._pads_batch else call_model(inputs)
        )

    @override
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Bypass tf.data for a batch of one: its pipeline takes tens of milliseconds to build."""
        is_single_image = isinstance(x, dict) and all(
            isinstance(images, np.ndarray) and len(images) == 1 for images in x.values()
        )
        if is_single_image and not args and set(kwargs) <= {"verbose", "batch_size"}:
            return self.predict_on_batch(x)
        return super().predict(x, *args, **kwargs)

    def get_description(self) -> dict[str, Any]:
        """Describe the model, as both `.keras` and `.tflite` files store it.

        Returns:
            The format version, the manifest and the settings, as JSON-serializable values.
        """
        manifest, settings = asdict(self.manifest), self.config.to_dict()
        return {"format": MODEL_FORMAT, "manifest": manifest, "settings": settings}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.get_description()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> ConfiguredModel:
        metadata = dict(normalize_description(config))
        settings = ModelConfig(**metadata.pop("settings"))  # Its module registers its layers.
        manifest = Manifest(**metadata.pop("manifest"))
        if "layers" not in metadata:
            return restore_legacy_layers(cls(settings, manifest=manifest), metadata)
        del metadata["format"]
        graph = keras.Model.from_config(metadata, custom_objects)
        (output,) = graph.outputs
        return cls(settings, manifest=manifest, inputs=graph.input, outputs=output, name=graph.name)


keras.saving.get_custom_objects().update(
    {f"keras_mmunfold>{name}": ConfiguredModel for name in CLASS_NAMES}
)


def _get_named_inputs(model: Any) -> dict[str, Any]:
    """Return the `target` and `guide` tensors of a model, after checking its interface."""
    tensors = getattr(model, "inputs", None) or []
    is_keyed = tensors and isinstance(model.input, dict)
    inputs = dict(model.input) if is_keyed else {tensor.name: tensor for tensor in tensors}
    if inputs.keys() != set(IMAGES) or len(model.outputs) != 1:
        raise InputError(
            "model must be a functional Keras model with one output and inputs named 'target' and "
            f"'guide', but its inputs are {sorted(inputs)}"
        )
    for name, tensor in inputs.items():
        if len(tensor.shape) != 4 or tensor.shape[-1] is None:
            raise InputError(
                f"the model's {name} input has shape {tensor.shape}; expected (batch, height, "
                "width, bands) with a static band count"
            )
    return inputs


def _pack_inputs(model: keras.Model, images: dict[str, Any]) -> Any:
    """Arrange images, given by name, in the list or dictionary that `model` was built with."""
    names = {id(tensor): name for name, tensor in _get_named_inputs(model).items()}
    return keras.tree.map_structure(lambda tensor: images[names[id(tensor)]], model.input)


def _call_by_name(model: keras.Model, images: dict[str, Any]) -> Tensor:
    return keras.tree.flatten(model(_pack_inputs(model, images)))[0]


class _ModelProbe:
    """Measures a model's geometry by running it on random images, for an assumed `scale`."""

    def __init__(self, model: keras.Model, bands: dict[str, int], scale: int) -> None:
        self._model, self._bands, self.scale = model, bands, scale
        # In output pixels: a power of two times `scale`, which strides of up to 64 divide.
        self._size = scale * (64 if scale < 4 else 16)
        self._rng = np.random.default_rng(0)

    def _draw_images(self, height: int, width: int) -> list[np.ndarray]:
        """Draw a batch of two pairs. Both images have the output's size."""
        return [self._rng.random((2, height, width, self._bands[x]), np.float32) for x in IMAGES]

    def _run_model(self, target: np.ndarray, guide: np.ndarray) -> np.ndarray | None:
        """Return the output, or None unless the model gives one of the guide's size."""
        images = {"target": target[:, :: self.scale, :: self.scale].copy(), "guide": guide.copy()}
        try:
            output = _call_by_name(self._model, images)
        except Exception:  # Each backend has its own exceptions for incompatible shapes.
            return None
        output = ops.convert_to_numpy(ops.cast(output, "float32"))
        return output if output.shape[:-1] == guide.shape[:-1] else None

    def is_scale_valid(self) -> bool:
        return self._run_model(*self._draw_images(self._size, self._size)) is not None

    def measure_axis(self, axis: int) -> tuple[int, int]:
        """Return the stride and the halo along axis 1 or 2 of a batch, in output pixels."""
        center = -(-_MAX_HALO // self._size) * self._size
        strips = self._draw_images(self._size, 2 * center)

        def run_strips(images: list[np.ndarray]) -> Any:
            output = self._run_model(*(image.swapaxes(axis, 2) for image in images))
            return None if output is None else output.swapaxes(axis, 2)

        if (expected := run_strips(strips)) is None:
            raise InputError(f"the model fails on a non-square guide of {self._size}x{2 * center}")
        tolerance = _INFLUENCE_THRESHOLD * np.abs(expected).max()

        def find_changed_columns(output: np.ndarray, reference: np.ndarray) -> np.ndarray:
            return np.flatnonzero((np.abs(output - reference) > tolerance).any(axis=(0, 1, 3)))

        def swap_right_halves(batch: np.ndarray) -> np.ndarray:
            return np.concatenate([batch[:, :, :center], batch[::-1, :, center:]], axis=2)

        swapped = run_strips([swap_right_halves(strip) for strip in strips])
        columns = find_changed_columns(swapped, swap_right_halves(expected))
        halo = min(int(np.abs(columns + 0.5 - center).max(initial=0) + 0.5), _MAX_HALO)
        valid_strides, stride = [], self.scale
        while stride <= self._size:
            if (shifted := run_strips([strip[:, :, stride:] for strip in strips])) is not None:
                # Only the columns near the new border may change.
                columns = find_changed_columns(shifted, expected[:, :, stride:])
                if columns.max(initial=0) <= halo + stride:
                    return stride, halo
                valid_strides.append(stride)
            stride *= 2
        return min(valid_strides, default=self._size), halo  # No shift is equivariant.


def _measure_config(model: keras.Model, inputs: dict[str, Any]) -> ModelConfig:
    """Measure `model`, which takes any size. `inputs` has the shapes that it was built with."""
    bands = {name: tensor.shape[-1] for name, tensor in inputs.items()}
    if (output_bands := model.outputs[0].shape[-1]) != bands["target"]:
        raise InputError(
            f"the model's output must have its target's band count, {bands['target']}, "
            f"but has {output_bands}"
        )
    target_size, guide_size = (inputs[name].shape[1:3] for name in IMAGES)
    scales = dict.fromkeys((*_PREFERRED_SCALES, *tasks.find("custom").scales))
    is_static = None not in (*target_size, *guide_size)
    probes = (
        _ModelProbe(model, bands, scale)
        for scale in scales
        if not is_static or scale * target_size[0] == guide_size[0]
    )
    if (probe := next((x for x in probes if x.is_scale_valid()), None)) is None:
        raise InputError(
            f"the model must map a target of any size, and a guide 1 to {max(scales)} times as "
            "high and wide, to an output of the guide's size"
        )
    stride, halo = np.max([probe.measure_axis(axis) for axis in (1, 2)], axis=0).tolist()
    return ModelConfig(
        "custom",
        probe.scale,
        "functional",
        **{f"{name}_bands": count for name, count in bands.items()},  # type: ignore[arg-type]
        **{"stride": stride, "halo": halo + stride},  # Only one phase of the stride was measured.
        **{"fixed_size": guide_size if is_static else None},
    )


def configure_model(model: keras.Model) -> ConfiguredModel:
    """Give a Keras model a manifest, by measuring its scale, stride and receptive field.

    Args:
        model: A functional model with channels-last inputs named `target` and `guide`. Its output
            has the guide's size and the target's bands.

    Returns:
        `model` if it is a `ConfiguredModel`. Otherwise, one that pads inputs of any size to the
        stride and shares `model`'s layers, or copies them if its inputs have a static size.

    Raises:
        InputError: `model` has other inputs or outputs, or cannot run at more than one size.
    """
    if isinstance(model, ConfiguredModel):
        return model
    inputs = _get_named_inputs(model)

    def create_inputs() -> dict[str, Any]:
        return {x: keras.Input((None, None, inputs[x].shape[-1]), name=x) for x in IMAGES}

    if any(any(tensor.shape[:3]) for tensor in inputs.values()):
        weights = model.get_weights()
        try:
            model = keras.models.clone_model(model, _pack_inputs(model, create_inputs()))
            model.set_weights(weights)
        except (TypeError, ValueError) as error:
            raise InputError(f"the model cannot be built for any image size: {error}") from error
    else:  # The same layers without the optimizer, which a saved file would otherwise hold.
        model = keras.Model(model.input, model.output)
    config, images = _measure_config(model, inputs), create_inputs()
    padded = {
        name: PadToMultiple(config.multiple // spacing, name=f"pad_{name}")(images[name])
        for name, spacing in zip(IMAGES, (config.scale, 1), strict=True)
    }
    restored = CropLike()([_call_by_name(model, padded), images["guide"]])
    return ConfiguredModel(config, inputs=images, outputs=restored, name=config.task)


def _is_allowed(entry: dict[str, Any]) -> bool:
    name, module = entry["class_name"], str(entry.get("module"))
    if registered_class := keras.saving.get_registered_object(entry.get("registered_name")):
        return isinstance(registered_class, type) and registered_class.__name__ == name
    if name in _VALUE_CLASSES or name in _GRAPH_CLASSES:
        return name in _VALUE_CLASSES or module.partition(".")[0] == "keras"
    is_arithmetic = module.startswith("keras.src.ops.")  # Such as `a + b` between two layers.
    return (
        (is_arithmetic or module in _KERAS_MODULES)
        and name[0].isupper()
        and name not in _CODE_EXECUTING_LAYERS
    )


def _check_classes(value: Any) -> None:
    if isinstance(value, dict):
        if "class_name" in value and not _is_allowed(value):
            raise InputError(f"it names {value['class_name']!r}, which is not a registered layer")
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        _check_classes(child)


@contextmanager
def _open_description(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            description = json.loads(archive.read("config.json"))["config"]
        yield description
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(
            f"{path} is damaged, or is not a keras-mmunfold model: {reason}"
        ) from error


def read_config(model: ModelName) -> ModelConfig:
    """Read a model's settings without building it.

    Args:
        model: A preset name, a run directory or a `.keras` file.

    Returns:
        Its configuration.
    """
    with _open_description(locate_model(model, ".keras")) as description:
        return ModelConfig(**normalize_description(description)["settings"])


def load_model(model: ModelName) -> ConfiguredModel:
    """Load a model without its optimizer.

    The file may use Keras's layers and registered ones. It cannot import a module or run code.

    Args:
        model: A preset name, a run directory or a `.keras` file.

    Returns:
        The uncompiled Keras model. One without a manifest passes through `configure_model`.

    Raises:
        InputError: The file is damaged, is from a later release, or names an unregistered class.
    """
    path = locate_model(model, ".keras")
    with _open_description(path) as description:
        has_manifest = "format" in description
    entry = {"module": "keras.src.models.functional", "class_name": "Functional"}
    if has_manifest:
        read_config(path)  # Imports the task's network, and so registers its layers.
        name = keras.saving.get_registered_name(ConfiguredModel)
        entry = {"class_name": name, "registered_name": name}
    with _open_description(path) as description:
        _check_classes(description)
        loaded = keras.saving.deserialize_keras_object(
            entry | {"config": description}, safe_mode=True
        )
    try:
        loaded.load_weights(path)
    except Exception as error:  # Keras, HDF5 and zipfile each have exceptions of their own.
        raise InputError(f"{path} has damaged weights: {str(error).splitlines()[0]}") from error
    return configure_model(loaded)


def open_model(model: ModelName | keras.Model) -> ConfiguredModel:
    """Apply `load_model` to a name or path, and `configure_model` to a model object.

    Args:
        model: A Keras model, a preset name, a run directory or a `.keras` file.

    Returns:
        The model, with its manifest.
    """
    return load_model(model) if isinstance(model, str | PathLike) else configure_model(model)
