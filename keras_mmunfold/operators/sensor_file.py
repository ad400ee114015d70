"""The JSON file that stores a rig's `Sensor`. docs/registration.md specifies it."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.image.grid import Grid, Window, get_window_size, to_homogeneous
from keras_mmunfold.image.raster_image import MAX_BANDS, ImageFormat
from keras_mmunfold.image.resampling import PSF, PSF_NAMES
from keras_mmunfold.image.values import ValueRange
from keras_mmunfold.io.atomic import write_bytes

SENSOR_FORMAT = 1
MIN_MTF = 0.01
# Pillow's bicubic, OpenCV's bicubic, bilinear and nearest-neighbor interpolation.
UPSAMPLING_NAMES = ("bicubic", "cubic", "linear", "nearest")

_MAX_FILE_BYTES = 2**21
_MAX_IMAGE_LENGTH = 2**24  # In pixels.


def _serialize_format(image_format: ImageFormat) -> dict[str, Any]:
    (height, width), ranges = image_format.size, image_format.ranges
    table = {"width": width, "height": height, "bands": image_format.band_count}
    optional = {
        "dtype": image_format.dtype,
        "ranges": [[x.offset, x.offset + x.scale] for x in ranges],
    }
    return table | {key: value for key, value in optional.items() if value}


def write_sensor_fields(path: Path, fields: Mapping[str, Any], overwrite: bool) -> None:
    """Write a sensor file atomically, with one line for each key and for each band.

    Args:
        path: The output file.
        fields: The attributes of a `Sensor`.
        overwrite: Whether to replace an existing file.
    """
    bands, columns = [], [fields["grids"], fields["filters"], fields["noise"] or (0.0,)]
    for grid, psf, sigma in islice(zip(*map(cycle, columns), strict=True), max(map(len, columns))):
        matrix = grid.with_size(fields["target_format"].size).matrix[: 2 + grid.is_projective]
        kernel: dict[str, Any] = (
            {"mtf": psf.mtf_at_nyquist} if psf.name == "gaussian" else {"sampling": psf.name}
        )
        extras = {"sharpening": psf.sharpening, "shift": list(psf.offset) * any(psf.offset)}
        kernel |= {key: value for key, value in extras.items() if value}
        bands.append({"transform": matrix.tolist(), **kernel, "noise": sigma})
    y_span, x_span = fields["window"]
    document = {
        "format": SENSOR_FORMAT,
        "target": _serialize_format(fields["target_format"]),
        "guide": _serialize_format(fields["guide_format"]),
        "window": [x_span.start, y_span.start, *get_window_size((x_span, y_span))],
        **{name: fields[name] for name in _OPTIONAL_ATTRIBUTES},
    }
    lines = [f'  "{key}": {json.dumps(value)},' for key, value in document.items()]
    band_lines = ",\n".join(f"    {json.dumps(band)}" for band in bands)
    text = "\n".join(["{", *lines, '  "bands": [', band_lines, "  ]", "}", ""])
    write_bytes(path, text.encode(), overwrite)


def _check_keys(
    name: str, table: Any, required: Collection[str], optional: Collection[str]
) -> None:
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a JSON object")
    for key in table:
        check_choice(f"key of {name}", key, (*required, *optional))
    if missing := [key for key in required if key not in table]:
        raise InputError(f"{name} has no {missing[0]!r}")


def _parse_numbers(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array of finite floats, which must have one of `shapes`."""
    array = np.array(value, object)
    if array.shape not in shapes or not all(
        type(x) in (int, float) and abs(x) < 1e300 for x in array.flat
    ):
        counts = " or ".join("x".join(map(str, shape)) or "1" for shape in dict.fromkeys(shapes))
        raise InputError(f"{name} must hold {counts} finite number" + "s" * (counts != "1"))
    return array.astype(float)


def _parse_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    check_range(name, number := float(_parse_numbers(name, value, ())), low, high)
    return number


def _parse_integer(name: str, value: Any, low: int, high: int) -> int:
    if _parse_number(name, value, low, high) % 1:
        raise InputError(f"{name} is {value}, but must be an integer")
    return int(value)


def _parse_format(name: str, table: Any) -> ImageFormat:
    _check_keys(name, table, ("width", "height", "bands"), ("dtype", "ranges"))
    height, width = (
        _parse_integer(f"{name}.{key}", table[key], 1, _MAX_IMAGE_LENGTH)
        for key in ("height", "width")
    )
    band_count = _parse_integer(f"{name}.bands", table["bands"], 1, MAX_BANDS)
    if dtype := table.get("dtype", ""):
        integer_names = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
        check_choice(f"{name}.dtype", dtype, ("float", *integer_names))
    ranges = []
    if "ranges" in table:
        shapes = (1, 2), (band_count, 2)
        for low, high in _parse_numbers(f"{name}.ranges", table["ranges"], *shapes).tolist():
            check_range(f"the maximum in {name}.ranges", high, low)
            ranges.append(ValueRange(low, high - low))
    return ImageFormat((height, width), band_count, dtype, tuple(ranges))


def _parse_grid(
    name: str, value: Any, target_size: tuple[int, int], guide_size: tuple[int, int]
) -> Grid:
    matrix = to_homogeneous(_parse_numbers(name, value, (2, 3), (3, 3)))
    matrix = matrix / (matrix[2, 2] or 1)
    weights = np.c_[Grid(target_size).corners, np.ones(4)] @ matrix[2]
    if weights.min() <= 0 or not np.linalg.det(matrix):
        raise InputError(f"{name} is singular")
    grid = Grid(target_size, matrix)
    if matrix[0, 0] <= abs(matrix[0, 1]) or matrix[1, 1] <= abs(matrix[1, 0]):
        raise InputError(f"{name} mirrors or rotates by 45 degrees or more; reorient the targets")
    check_range(f"the scale of {name}", grid.spacing, 0.25, 1024)
    low, high = grid.compute_bounds()
    if (high < 0).any() or (low > np.subtract(guide_size, 1)).any():
        raise InputError(f"{name} maps the target outside the guide")
    return grid


def _parse_psf(name: str, band: dict[str, Any]) -> PSF:
    if "mtf" in band and "sampling" in band:
        raise InputError(f"{name} has both 'mtf' and 'sampling'")
    if "mtf" in band:
        x, y = _parse_numbers(f"{name}.shift", band.get("shift", [0, 0]), (2,)).tolist()
        check_range(f"the magnitude of {name}.shift", max(abs(x), abs(y)), 0, 4)
        sharpening = _parse_number(f"{name}.sharpening", band.get("sharpening", 0), 0, 2)
        mtf = _parse_number(f"{name}.mtf", band["mtf"], MIN_MTF, 1 + 4 * sharpening)
        return PSF("gaussian", mtf, (x, y), sharpening)
    if keys := band.keys() & {"sharpening", "shift"}:
        raise InputError(f"{name} has {min(keys)!r}, which needs 'mtf'")
    check_choice(f"{name}.sampling", sampling := band.get("sampling", "bicubic"), PSF_NAMES[1:])
    return PSF(sampling)


def _parse_window(value: Any, guide_size: tuple[int, int]) -> Window:
    left, top, width, height = _parse_numbers("window", value, (4,)).tolist()
    spans = []
    for name, start, extent, length in (
        ("y", top, height, guide_size[0]),
        ("x", left, width, guide_size[1]),
    ):
        start = _parse_integer(f"the window's {name}", start, 0, length - 1)
        extent = _parse_integer(f"the window's extent along {name}", extent, 1, length - start)
        spans.append(slice(start, start + extent))
    return spans[0], spans[1]


def _parse_choice[Value](name: str, value: Any, choices: Sequence[Value]) -> Value:
    check_choice(name, value, choices)
    return choices[choices.index(value)]


# The attributes of `Sensor` that a file may hold under the same name, with their parsers.
_OPTIONAL_ATTRIBUTES: dict[str, Any] = {
    "offset": lambda name, value: tuple(_parse_numbers(name, value, (2,)).tolist()),
    "fit": lambda name, value: _parse_number(name, value, -1, 1),
    "mismatch": lambda name, value: _parse_number(name, value, 0, 1),
    "origin": lambda name, value: _parse_choice(name, value, ("measured", "given", "assumed")),
    "enlarged": lambda name, value: _parse_integer(name, value, 1, 16),
    "upsampling": lambda name, value: _parse_choice(name, value, UPSAMPLING_NAMES),
    "is_doubtful": lambda name, value: _parse_choice(name, value, (False, True)),
}


def _parse_document(document: Any) -> dict[str, Any]:
    if isinstance(document, dict) and document.get("format", SENSOR_FORMAT) != SENSOR_FORMAT:
        raise InputError(
            f"its format is {document['format']!r}, but this release reads format {SENSOR_FORMAT}"
        )
    required = "format", "target", "guide", "bands"
    _check_keys("the file", document, required, ("window", *_OPTIONAL_ATTRIBUTES))
    target, guide = (_parse_format(name, document[name]) for name in ("target", "guide"))
    bands = document["bands"]
    if not isinstance(bands, list) or len(bands) not in (1, target.band_count):
        raise InputError(f"bands must list one entry, or one for each of {target.band_count} bands")
    attributes = {
        name: parse(name, document[name])
        for name, parse in _OPTIONAL_ATTRIBUTES.items()
        if name in document
    }
    sample_size = Grid(target.size).scale_size(1 / attributes.get("enlarged", 1)).size
    grids, psfs, noise = [], [], []
    for index, band in enumerate(bands):
        _check_keys(
            name := f"bands[{index}]",
            band,
            ("transform",),
            ("mtf", "sampling", "noise", "sharpening", "shift"),
        )
        grid = _parse_grid(f"{name}.transform", band["transform"], target.size, guide.size)
        grids.append(grid.with_size(sample_size))
        psfs.append(_parse_psf(name, band))
        noise.append(_parse_number(f"{name}.noise", band.get("noise", 0), 0))
    if all((grid.matrix == grids[0].matrix).all() for grid in grids):
        del grids[1:]
    if "window" in document:
        attributes["window"] = _parse_window(document["window"], guide.size)
    ranges = target.ranges * (target.band_count // (len(target.ranges) or 1))
    return {
        "filters": tuple(psfs if len(set(psfs)) > 1 else psfs[:1]),
        "grids": tuple(grids),
        "target_format": replace(target, ranges=ranges),
        "guide_format": guide,
        "noise": tuple(noise * (target.band_count // len(noise))),
        "origin": "given",
    } | attributes


def read_sensor_fields(path: Path) -> dict[str, Any]:
    """Read and validate a sensor file.

    Args:
        path: The JSON file.

    Returns:
        The attributes of a `Sensor`. "window" is absent if the file has none.

    Raises:
        InputError: The file is no valid sensor file, or a later release wrote it.
    """
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    try:
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(f"it is larger than {_MAX_FILE_BYTES // 2**20} MB")
        return _parse_document(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid sensor file: {error}") from error
