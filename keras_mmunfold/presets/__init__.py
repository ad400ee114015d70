"""The pretrained models in this directory, and the lookup of a model by name."""

import errno
from os import PathLike
from pathlib import Path

from keras_mmunfold.constants import SCALES
from keras_mmunfold.errors import InputError, check_choice

FAMILIES = ("spectral", "depth")  # Each has a preset for several scales.
PRESETS = {
    **{
        f"spectral-x{s}": f"Infrared, spectral or thermal bands, upscaled {s} times" for s in SCALES
    },
    "depth-x1": "Completion of sparse or incomplete depth at the guide's size",
    **{f"depth-x{s}": f"Depth or disparity, upscaled {s} times" for s in SCALES[1:]},
    "denoise": "Denoising of a no-flash photo, guided by a flash photo",
    "focus": "Multi-focus fusion",
    "exposure": "Multi-exposure fusion",
    "infrared": "Infrared-visible fusion",
    "paper-nir-x4": "Near infrared, by the published network with a luminance guide",
    "jcdtl-nir-x4": "Near infrared, by joint coupled deep transform learning",
}


def select_preset(model: str | PathLike[str], ratio: float) -> str | PathLike[str]:
    """Resolve the name of a preset family.

    Args:
        model: A name in `FAMILIES`, or any other model name or path.
        ratio: The required upscaling factor.

    Returns:
        The family's preset with the smallest scale of at least `ratio`, or else its largest. Any
        other `model` is returned unchanged.
    """
    if model not in FAMILIES:
        return model
    names = {scale: name for scale in (1, *SCALES) if (name := f"{model}-x{scale}") in PRESETS}
    return names[next((scale for scale in names if ratio <= scale), max(names))]


def locate_model(model: str | PathLike[str], suffix: str) -> Path:
    """Find a model's file.

    Args:
        model: A preset name, a run directory or a file path.
        suffix: ".keras" or ".tflite". It selects the file of a preset or a run directory.

    Returns:
        The path of the file.

    Raises:
        InputError: `model` is a family, or a bare name that is neither a preset nor a file.
        FileNotFoundError: The file does not exist.
    """
    if model in PRESETS:
        return Path(__file__).with_name(f"{model}{suffix}")
    if model in FAMILIES:
        raise InputError(f"{model} is a family of presets; specify one, such as {model}-x4")
    path = Path(model)
    if path.is_dir():
        path /= f"model{suffix}"
    elif not path.exists() and path.stem == str(model):
        check_choice("model", str(model), (*FAMILIES, *PRESETS))
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "no such model", str(path))
    return path
