"""Synthetic inputs, timing and Markdown output that the benchmarks share."""

import os
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from skimage import data

from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import blur_image, compute_luminance, resize_image
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.operators.degradation import Degradation

MMUNFOLD = [sys.executable, "-m", "keras_mmunfold"]
SCALES = {"spectral": 4, "depth": 8, "jcdtl-nir-x4": 4} | {f"depth-x{s}": s for s in (1, 4, 8, 16)}


def get_data_directory() -> Path:
    """Return the data set root that MMUNFOLD_DATA names, or exit if it is unset."""
    return Path(os.environ.get("MMUNFOLD_DATA") or sys.exit("set MMUNFOLD_DATA"))


def make_inputs(task: str, height: int, width: int, shift: float = 1.5) -> list[np.ndarray]:
    """Return the two uint8 inputs of `task`, made from a photograph not used in tuning.

    For restoration, the guide is offset by `shift` pixels, so timings include registration.
    """
    rgb_image = data.rocket() if height <= 512 else cv2.resize(data.rocket(), None, fx=3, fy=3)
    rgb_image = np.pad(rgb_image, ((0, height), (0, width), (0, 0)), "symmetric")[
        :height, :width
    ].copy()
    if task == "exposure":
        return [cv2.convertScaleAbs(rgb_image, alpha=gain) for gain in (0.5, 3)]
    if task == "focus":
        blurred, half_width = blur_image(rgb_image, 3), width // 2
        return [
            np.hstack([a[:, :half_width], b[:, half_width:]])
            for a, b in ((rgb_image, blurred), (blurred, rgb_image))
        ]
    degradation = Degradation(SCALES.get(task, 1), noise=25 * (task == "denoise"), shift=(shift, 0))
    ground_truth = (rgb_image if task == "denoise" else rgb_image[..., :1]) / np.float32(255)
    target = degradation.degrade_target(ground_truth, np.random.default_rng(0))
    return [saturate_cast(255 * target, rgb_image.dtype), degradation.degrade_guide(rgb_image)]


def make_cube(rgb_image: np.ndarray, band_count: int) -> np.ndarray:
    """Return a uint16 cube at 1/4 resolution: five endmembers correlated with the RGB colors."""
    rng, colors = np.random.default_rng(0), rgb_image / np.float32(255)
    abundances = np.exp(-8 * np.square(colors[..., None, :] - rng.random((5, 3))).sum(axis=-1))
    abundances *= compute_luminance(colors) / abundances.sum(axis=-1, keepdims=True)
    spectra = cv2.resize(
        rng.uniform(0.1, 1, (5, 8)), (band_count, 5), interpolation=cv2.INTER_CUBIC
    )
    low_resolution = resize_image(abundances, (len(rgb_image) // 4, rgb_image.shape[1] // 4))
    return saturate_cast(20_000 * low_resolution @ spectra, np.dtype(np.uint16))


def prepare_command(
    task: str, images: Sequence[np.ndarray], directory: Path, suffix: str = ".png"
) -> list[str]:
    """Write `images` to `directory` and return the command line that processes them."""
    paths = [str(directory / f"{index}{suffix}") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        write_image(path, RasterImage(image))
    subcommand = {"denoise": "denoise", "focus": "fuse", "exposure": "fuse"}.get(task, "upscale")
    return [
        *MMUNFOLD,
        subcommand,
        *paths,
        "--model",
        task,
        "-o",
        str(directory / f"out{suffix}"),
        "--overwrite",
    ]


def run_process(arguments: Sequence[str | Path]) -> None:
    """Run a subprocess with bytecode caching enabled, and raise if it fails."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run(arguments, check=True, capture_output=True, env=environment)


def measure_seconds(
    function: Callable[[], object], repeat_count: int = 7, is_warm: bool = False
) -> float:
    """Return the median run time, after one warm-up call unless `is_warm`.

    With `repeat_count=0`, return the time of the warm-up call.
    """
    times = timeit.repeat(function, number=1, repeat=repeat_count + (not is_warm))
    return float(np.median(times[-repeat_count:]))


def measure_latency_ms(function: Callable[[], object], repeat_count: int = 7) -> str:
    """Return the median run time as a table cell, in milliseconds."""
    latency_ms = 1000 * measure_seconds(function, repeat_count)
    return f"{latency_ms:.{latency_ms < 100:d}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
