"""Calibration: the estimation of one `Sensor` from several pairs of a rig."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.measurement import MtfSpec
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.raster_image import ImageFormat, compute_relative_transform
from keras_mmunfold.image.resampling import PSF
from keras_mmunfold.image.values import ValueRange
from keras_mmunfold.inference.threads import limit_blas_threads
from keras_mmunfold.operators.sensor import Sensor
from keras_mmunfold.tasks import ModelSpec, open_task_network
from keras_mmunfold.tasks.base import RasterPairs, Task

MAX_PAIR_COUNT = 16  # Limits memory. More pairs add little precision.


def select_evenly[Item](items: Sequence[Item]) -> list[Item]:
    """Select the pairs of a sequence that calibration uses.

    Args:
        items: The pairs, or their files.

    Returns:
        Up to `MAX_PAIR_COUNT` evenly spaced items, including the first and the last.
    """
    indices = np.linspace(0, len(items) - 1, min(len(items), MAX_PAIR_COUNT))
    return [items[round(index)] for index in indices]


def _check_same_rig(pairs: RasterPairs) -> None:
    first_pair = pairs[0]
    for pair in pairs[1:]:
        for image, first in zip(pair, first_pair, strict=True):
            ImageFormat.from_image(first).check_image(image, f"{first.name} is")
        if all(image.geo for image in (*pair, *first_pair)):
            matrices: Any = [compute_relative_transform(*x) for x in (pair, first_pair)]
            if not np.allclose(matrices[0], matrices[1], atol=0.01):
                raise InputError(
                    f"the georeferences of {pair[0].name} and {first_pair[0].name} place them "
                    "differently in their guides, so no single sensor describes both"
                )


def _pool_psfs(psfs: Sequence[PSF]) -> PSF:
    ((name, _),) = Counter(psf.name for psf in psfs).most_common(1)
    rows = [(psf.mtf_at_nyquist, *psf.offset, psf.sharpening) for psf in psfs if psf.name == name]
    mtf, x, y, sharpening = np.median(rows, axis=0).tolist()
    return PSF(name, mtf, (x, y), sharpening)


def _pool_formats(formats: Sequence[ImageFormat]) -> ImageFormat:
    """Return the format whose ranges contain all of those in `formats`."""
    ranges, count = [], max(len(x.ranges) for x in formats)
    for band_ranges in zip(*(x.ranges * (count // len(x.ranges)) for x in formats), strict=True):
        low = min(x.offset for x in band_ranges)
        ranges.append(ValueRange(low, max(x.offset - low + x.scale for x in band_ranges)))
    return replace(formats[0], ranges=tuple(ranges))


def _pool_sensors(sensors: Sequence[Sensor]) -> Sensor:
    """Return the median of each estimate, with value ranges that contain every pair's."""
    if len(sensors) == 1:
        return sensors[0]
    measured = [sensor for sensor in sensors if sensor.origin != "assumed"] or sensors

    def compute_median(get_value: Callable[[Sensor], Any]) -> Any:
        return np.median([get_value(sensor) for sensor in measured], axis=0)

    matrices = compute_median(lambda sensor: [grid.matrix for grid in sensor.grids])
    psf_count = max(len(sensor.filters) for sensor in measured)
    return replace(
        measured[0],
        filters=tuple(
            _pool_psfs([sensor.select_band(index).filters[0] for sensor in measured])
            for index in range(psf_count)
        ),
        grids=tuple(Grid(measured[0].samples.size, matrix) for matrix in matrices),
        target_format=_pool_formats([sensor.target_format for sensor in sensors]),
        guide_format=_pool_formats([sensor.guide_format for sensor in sensors]),
        offset=tuple(compute_median(lambda sensor: sensor.offset).tolist()),
        noise=tuple(compute_median(lambda sensor: sensor.noise).tolist()),
        fit=float(compute_median(lambda sensor: sensor.fit)),
        mismatch=float(compute_median(lambda sensor: sensor.mismatch)),
    )


@limit_blas_threads()
def calibrate_rig(
    pairs: RasterPairs,
    model: ModelSpec = "spectral",
    *,
    blur: MtfSpec = None,
    register: bool = True,
) -> Sensor:
    """Estimate the sensor that several pairs share.

    Args:
        pairs: The (target, guide) images.
        model: The model that the sensor is for. Its task decides what is estimated.
        blur: The MTF at the Nyquist frequency, for all bands or for each. None estimates it.
        register: Whether to estimate the targets' position on the guides.

    Returns:
        The sensor.

    Raises:
        InputError: There is no pair, the pairs differ in format, or the task has no sensor.
    """
    if not pairs:
        raise InputError("pairs is empty; calibration needs at least one (target, guide) pair")
    _check_same_rig(pairs)
    task, network = open_task_network(Task, model)  # type: ignore[type-abstract]
    return _pool_sensors(task.estimate_sensors(pairs, network.manifest, blur, register))
