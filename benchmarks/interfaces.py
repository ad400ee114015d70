"""Latency of each task through the Python API, the CLI, Keras, TFLite and SavedModel."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from common import (
    MMUNFOLD,
    SCALES,
    make_cube,
    make_inputs,
    measure_latency_ms,
    prepare_command,
    print_table,
)

import keras_mmunfold as mm
from keras_mmunfold.cli.main import main as mmunfold
from keras_mmunfold.export import export_saved_model
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.inference.network import Network

Images = dict[str, np.ndarray]
PRESETS = {"spectral": "spectral-x4", "depth": "depth-x8"}
TASKS = ("spectral", "depth", "denoise", "focus", "exposure", "jcdtl-nir-x4")
SIZES = {"64x64": (64, 64), "512x512": (512, 512), "12 MP": (3000, 4000)}


def benchmark_task(task: str, directory: Path) -> Iterator[list[str]]:
    model = mm.load_model(PRESETS.get(task, task))
    network, saved_model_path = (
        Network(convert_to_tflite(model)),
        export_saved_model(model, directory / task).path,
    )
    serve = tf.saved_model.load(str(saved_model_path)).signatures["serving_default"]
    graphs = [
        partial(model.predict, verbose=0),
        lambda images: network(**{name: batch[0] for name, batch in images.items()}),
        lambda images: serve(**images),
    ]
    cases = {label: make_inputs(task, *size) for label, size in SIZES.items()}
    if task == "spectral":
        rgb_guide = cases["512x512"][1]
        cases["512x512, 31 bands"] = [np.uint8(make_cube(rgb_guide, 31) // 128), rgb_guide]
    for label, images in cases.items():
        first, second = (image[None] / np.float32(255) for image in images)
        if task in SCALES:  # A graph processes one band per call.
            first, second = first.swapaxes(0, 3), second.repeat(first.shape[-1], axis=0)
        batch = dict(zip(model.config.manifest.inputs, (first, second), strict=True))
        repeat_count = 5 if second.size < 10**6 else int(len(first) > 1)

        def bind_command(suffix: str, images: list[np.ndarray] = images) -> Callable[[], object]:
            return partial(
                mmunfold, prepare_command(task, images, directory, suffix)[len(MMUNFOLD) :]
            )

        def run_graph(graph: Callable[[Images], object], batch: Images = batch) -> None:
            for pair in zip(*batch.values(), strict=True):
                graph({name: image[None] for name, image in zip(batch, pair, strict=True)})

        if "first" in model.config.manifest.inputs:
            function = partial(mm.fuse, images, task)
        else:
            function = partial(mm.upscale if task in SCALES else mm.denoise, *images, model=task)
        yield [
            f"{task}, {label}",
            measure_latency_ms(function, repeat_count),
            measure_latency_ms(bind_command(".tif"), repeat_count),
            measure_latency_ms(bind_command(".png"), repeat_count) if len(first) == 1 else "",
            # Graphs are not tiled, so the first call at each size allocates heavily.
            *(
                measure_latency_ms(partial(run_graph, graph), max(repeat_count, 1))
                for graph in graphs
            ),
        ]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ["ms", "Function", "Command, TIFF", "Command, PNG", "Keras", "TFLite", "SavedModel"],
            (row for task in TASKS for row in benchmark_task(task, Path(directory))),
        )


if __name__ == "__main__":
    main()
