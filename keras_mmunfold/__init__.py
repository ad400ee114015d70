"""Guided super-resolution, guided denoising and image fusion by unfolded coupled sparse coding.

`upscale`, `measure`, `calibrate`, `denoise` and `fuse` run on LiteRT and do not import TensorFlow.
`load_model` and the subpackages `layers`, `models`, `data`, `training` and `export` use Keras. All
of them are imported on first access.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_mmunfold.errors import InputError, RegistrationWarning
from keras_mmunfold.serialization import register_with_keras

if TYPE_CHECKING:
    from keras_mmunfold.api import calibrate, denoise, fuse, measure, upscale
    from keras_mmunfold.inference.threads import set_threads
    from keras_mmunfold.models.base import load_model
    from keras_mmunfold.operators.sensor import Sensor

__version__ = "0.4.0"
__all__ = [
    "InputError",
    "RegistrationWarning",
    "Sensor",
    "calibrate",
    "denoise",
    "fuse",
    "load_model",
    "measure",
    "set_threads",
    "upscale",
]

_DEFINING_MODULES = {
    **dict.fromkeys(("upscale", "measure", "calibrate", "denoise", "fuse"), "api"),
    "Sensor": "operators.sensor",
    "load_model": "models.base",
    "set_threads": "inference.threads",
}
_SUBPACKAGES = ("layers", "models", "data", "training", "export", "solvers")


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        module = import_module(f"{__name__}.{_DEFINING_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]


register_with_keras()
