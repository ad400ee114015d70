"""Inference with an exported model on LiteRT, without Keras."""

import hashlib
import json
import os
import threading
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from io import BytesIO
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_mmunfold.errors import InputError
from keras_mmunfold.inference.threads import get_worker_slot
from keras_mmunfold.legacy.migration import migrate_description
from keras_mmunfold.presets import locate_model

# Our `.tflite` files end in a zip archive with this entry, as TFLite's associated files do.
CONFIG_ENTRY = "mmunfold.json"
SPLIT_SIGNATURES = ("guide", "band")  # The signature names of a model that is split in two.
MODEL_FORMAT = 3


def normalize_description(description: dict[str, Any]) -> dict[str, Any]:
    """Check the format of a stored model, and migrate the description of an earlier one.

    Args:
        description: The description in a `.keras` or `.tflite` file.

    Returns:
        A description with "format", "manifest" and "settings".

    Raises:
        InputError: The file's format is newer than `MODEL_FORMAT`.
    """
    if (version := description["format"]) > MODEL_FORMAT:
        raise InputError("it is from a later release; upgrade keras-mmunfold")
    return description if version == MODEL_FORMAT else migrate_description(description)


@dataclass(frozen=True)
class Manifest:
    """How to call a model. Both `.keras` and `.tflite` files store it.

    Attributes:
        task: The name of its task in `keras_mmunfold.tasks`.
        inputs: The names of its input images, in the task's order.
        scale: The output's size over the first input's.
        multiple: The network pads the output's height and width to a multiple of this.
        reach: The effective radius of the receptive field, in output pixels. It is a tile's halo.
        unitless: Whether the first input's own gain and offset are removed before the network.
        bands: The band count of each input, if the network takes the images' own bands. Empty if
            its task converts them.
    """

    task: str
    inputs: tuple[str, ...]
    scale: int = 1
    multiple: int = 1
    reach: int = 0
    unitless: bool = False
    bands: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("inputs", "bands"):  # JSON gives lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))


@runtime_checkable
class KerasModel(Protocol):
    """A `keras.Model`, for modules that must not import Keras."""

    def get_weights(self) -> list[np.ndarray]:
        """Copy the model's weights.

        Returns:
            Their current values.
        """


class _Session:
    """A LiteRT interpreter with its thread pool. It is valid in one process only."""

    def __init__(self, content: bytes, thread_count: int) -> None:
        self.thread_count, self._lock = thread_count, threading.Lock()
        self._interpreter = Interpreter(model_content=content, num_threads=thread_count)
        names = SPLIT_SIGNATURES if len(self._interpreter.get_signature_list()) > 1 else (None,)
        self._runners = [self._interpreter.get_signature_runner(name) for name in names]
        self.inputs = [runner.get_input_details() for runner in self._runners]

    def run_signature(self, index: int, batches: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._lock:
            return self._runners[index](**{name: batches[name] for name in self.inputs[index]})


def _make_batches(images: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(image, np.float32)[None] for name, image in images.items()}


class Network:
    """A `.tflite` model with a manifest. It is thread-safe: each worker slot has an interpreter.

    Args:
        content: The bytes of the file.
        name: The model's name in error messages.
        threads: The thread count of each interpreter. 0 follows `set_threads`.

    Attributes:
        manifest: The manifest in the file.

    Raises:
        InputError: `content` lacks a manifest or fails its checksum.
    """

    def __init__(self, content: bytes, name: str = "the model", threads: int = 0) -> None:
        self.name, self._content, self._thread_count = name, content, threads
        self._sessions: dict[tuple[int, int], _Session] = {}
        try:
            with zipfile.ZipFile(BytesIO(content)) as archive:
                metadata = json.loads(archive.read(CONFIG_ENTRY))
            self.manifest = Manifest(**normalize_description(metadata["model"])["manifest"])
            if metadata["crc32"] != zlib.crc32(memoryview(content)[: metadata["length"]]):
                raise ValueError("its checksum does not match")
        except (zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} is damaged, or is not a keras-mmunfold model: {error}"
            ) from error

    def __reduce__(self) -> tuple[type[Network], tuple[bytes, str, int]]:
        return Network, (self._content, self.name, self._thread_count)

    def _get_session(self) -> _Session:
        """Key by process ID, because a forked child inherits held locks but no threads."""
        worker_index, thread_count = get_worker_slot()
        thread_count, key = self._thread_count or thread_count, (os.getpid(), worker_index)
        session = self._sessions.get(key)
        if session is None or session.thread_count != thread_count:
            session = self._sessions[key] = _Session(self._content, thread_count)
        return session

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """LiteRT's details of each input, by name."""
        signatures = self._get_session().inputs
        return {name: details for inputs in signatures for name, details in inputs.items()}

    def check_resizable(self) -> None:
        """Check that the model takes float32 images of any size.

        Raises:
            InputError: It was exported with a fixed size or with uint8 inputs.
        """
        if not any(-1 in details["shape_signature"] for details in self.inputs.values()):
            raise InputError(f"{self.name} was exported at a fixed size; pass its .keras file")
        if any(details["dtype"] != np.float32 for details in self.inputs.values()):
            raise InputError(f"{self.name} was exported for 8-bit pixels; pass its .keras file")

    def bind_inputs(self, **shared: np.ndarray) -> Callable[..., np.ndarray]:
        """Bind the inputs that several calls share. A split model runs its first signature now.

        Args:
            shared: Height x width x channels arrays, by input name.

        Returns:
            A function from the other inputs to the height x width x channels float32 output.
        """
        batches = _make_batches(shared)
        height = width = None
        if len(self._get_session().inputs) > 1:  # The second signature does not crop its output.
            height, width = shared[self.manifest.inputs[-1]].shape[:2]
            batches |= self._get_session().run_signature(0, batches)

        def run_network(**images: np.ndarray) -> np.ndarray:
            outputs = self._get_session().run_signature(-1, batches | _make_batches(images))
            (output,) = outputs.values()
            return output[0, :height, :width]

        return run_network

    def __call__(self, **images: np.ndarray) -> np.ndarray:
        """Map height x width x channels arrays, by input name, to the float32 output."""
        return self.bind_inputs(**images)()


def _convert_keras_model(model: Path | KerasModel, name: str) -> Network:
    # A string reference, as tasks use for their networks: only this call needs TensorFlow.
    return Network(resolve_name("keras_mmunfold.export.tflite:convert_for_inference")(model), name)


@lru_cache(maxsize=4)
def _load_network(path: Path, file_version: tuple[int, int], name: str) -> Network:
    """`file_version` is only a cache key: the modification time and the size."""
    if path.suffix != ".keras":
        return Network(path.read_bytes(), name)
    return _convert_keras_model(path, name)


# The last conversion of each model object, with the digest of the weights that it holds.
_converted_models: WeakKeyDictionary[KerasModel, tuple[bytes, Network]] = WeakKeyDictionary()


def _convert_model_object(model: KerasModel) -> Network:
    """Convert a model with its current weights, unless they are those of its last conversion."""
    digest = hashlib.sha256(b"".join(x.tobytes() for x in model.get_weights())).digest()
    if (entry := _converted_models.get(model)) is None or entry[0] != digest:
        entry = _converted_models[model] = digest, _convert_keras_model(model, "the Keras model")
    return entry[1]


def open_network(model: str | PathLike[str] | Network | KerasModel) -> Network:
    """Open a model, or return it from a cache. Only a Keras model or its file needs TensorFlow.

    Args:
        model: A preset name, a run directory, a `.tflite` or `.keras` path, an open network, or a
            Keras model.

    Returns:
        The network.
    """
    if isinstance(model, Network):
        return model
    if isinstance(model, KerasModel):
        return _convert_model_object(model)
    try:
        path = locate_model(model, ".tflite")
    except FileNotFoundError:
        path = locate_model(model, ".keras")  # An unfinished run has no .tflite file yet.
    status = path.stat()
    return _load_network(path.resolve(), (status.st_mtime_ns, status.st_size), str(model))
