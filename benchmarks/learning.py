"""Run time of the solver, training and export, through the Python API and the CLI."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
from common import MMUNFOLD, make_inputs, print_table, run_process

import keras_mmunfold as mm
from keras_mmunfold.export import export_saved_model, export_tflite
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import compute_luminance
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.solvers import code_images, dictionaries_of
from keras_mmunfold.training.recipe import build_fine_tuning_recipe
from keras_mmunfold.training.trainer import train

STEP_COUNT = 200


def time_call(function: Callable[[], object]) -> str:
    """Call `function` once with stdout suppressed, and return its run time in seconds."""
    start = time.perf_counter()
    with redirect_stdout(StringIO()):
        function()
    return f"{time.perf_counter() - start:.2f}"


def generate_rows(directory: Path) -> Iterator[list[str]]:
    dictionaries = dictionaries_of(mm.load_model("paper-nir-x4"))
    for size in (64, 512):
        images = (
            compute_luminance(x / np.float32(255)) for x in make_inputs("exposure", size, size)
        )
        planes = [image[..., 0] for image in images]
        solve = partial(code_images, *planes, dictionaries, kappa=0.5, iterations=10)
        yield [f"Solver, 10 iterations, {size}x{size}", time_call(solve), ""]

    pairs_directory, rgb_image = directory / "pairs", make_inputs("spectral", 512, 1024)[1]
    for index in range(5):
        guide = rgb_image[:, 128 * index :][:, :512]
        write_image(pairs_directory / f"guide/{index}.png", RasterImage(guide))
        write_image(pairs_directory / f"target/{index}.png", RasterImage(guide[..., :1]))
    for preset, step_count in (("spectral-x4", STEP_COUNT), ("jcdtl-nir-x4", 5)):
        recipe = build_fine_tuning_recipe(preset)
        recipe = replace(recipe, training=replace(recipe.training, steps=step_count))
        options = [
            "--data",
            str(pairs_directory),
            "--steps",
            str(step_count),
            "-o",
            str(directory / preset),
        ]
        yield [
            f"Training {preset}, {step_count} steps on five pairs",
            time_call(partial(train, recipe, pairs_directory, directory / f"{preset}-function")),
            time_call(partial(run_process, [*MMUNFOLD, "train", preset, *options])),
        ]

    exports = {
        "tflite": partial(export_tflite, "spectral-x4", directory / "function.tflite"),
        "saved-model": partial(export_saved_model, "spectral-x4", directory / "function"),
    }
    for export_format, function in exports.items():
        options = ["--format", export_format, "-o", str(directory / f"command.{export_format}")]
        run_command = partial(run_process, [*MMUNFOLD, "export", "spectral-x4", *options])
        yield [
            f"Export of spectral-x4, {export_format}",
            time_call(function),
            time_call(run_command),
        ]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ["Seconds", "Function", "Command, with start-up"], generate_rows(Path(directory))
        )


if __name__ == "__main__":
    main()
