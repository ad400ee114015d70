"""End-to-end latency with default settings, compared with baselines."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from common import (
    MMUNFOLD,
    get_data_directory,
    make_cube,
    make_inputs,
    measure_seconds,
    prepare_command,
    print_table,
    run_process,
)
from peers import HAS_ENFUSE, align_and_enfuse, pansharpen_with_gdal

import keras_mmunfold as mm
from keras_mmunfold.cli.main import main as mmunfold
from keras_mmunfold.evaluation import pansharpen_mtf_glp
from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.io.discovery import list_images
from keras_mmunfold.io.formats import read_image, write_image

Workload = Callable[[], object]
Rows = Iterator[list[str]]
SMALL_SIZE, LARGE_SIZE = (512, 512), (3000, 4000)
TASK_FUNCTIONS = {
    "spectral": mm.upscale,
    "depth": partial(mm.upscale, model="depth"),
    "denoise": mm.denoise,
}


class Baseline(NamedTuple):
    """A competing method. `time_factor` scales its run time to our workload."""

    name: str
    function: Workload
    time_factor: float = 1


def compare_latency(
    name: str, function: Workload, baseline: Baseline, round_count: int = 3, call_count: int = 1
) -> list[str]:
    """Time both methods in alternation, so that drift in machine speed affects them equally."""
    function(), baseline.function()
    timings = [
        [
            measure_seconds(workload, call_count, is_warm=True)
            for workload in (function, baseline.function)
        ]
        for _ in range(round_count)
    ]
    our_ms, baseline_ms = 1000 * np.median(timings, axis=0) * (1, baseline.time_factor)
    return [
        name,
        f"{our_ms:.0f}",
        baseline.name,
        f"{baseline_ms:.0f}",
        f"{baseline_ms / our_ms:.2f}",
    ]


def benchmark_restoration(directory: Path) -> Rows:
    band, rgb_guide = make_inputs("spectral", *SMALL_SIZE)
    normalized_inputs = {"target": band / np.float32(255), "guide": rgb_guide / np.float32(255)}
    paper_baseline = Baseline(
        "The baseline network", partial(open_network("paper-nir-x4"), **normalized_inputs)
    )
    for task, function in TASK_FUNCTIONS.items():
        yield compare_latency(
            f"{task}, 512x512",
            partial(function, *make_inputs(task, *SMALL_SIZE)),
            paper_baseline,
            9,
            3,
        )
    for task, function in TASK_FUNCTIONS.items():
        scaled_baseline = paper_baseline._replace(
            time_factor=np.prod(LARGE_SIZE) / np.prod(SMALL_SIZE)
        )
        yield compare_latency(
            f"{task}, 12 MP", partial(function, *make_inputs(task, *LARGE_SIZE)), scaled_baseline, 5
        )
    for scale in (1, 4, 16):
        upscale_depth = partial(
            TASK_FUNCTIONS["depth"], *make_inputs(f"depth-x{scale}", *SMALL_SIZE)
        )
        yield compare_latency(f"depth x{scale}, 512x512", upscale_depth, paper_baseline, 5)
    sensor = mm.measure(band, rgb_guide)
    network = Baseline(
        "The network alone", partial(open_network("spectral-x4"), **normalized_inputs)
    )
    upscale_frame = partial(mm.upscale, band, rgb_guide, sensor=sensor)
    yield compare_latency("spectral, 512x512, with a sensor", upscale_frame, network, 9, 5)
    for band_count in (31, 128):
        bands = make_cube(rgb_guide, band_count)
        upscale_band = partial(mm.upscale, bands[..., band_count // 2].copy(), rgb_guide)
        yield compare_latency(
            "One band",
            upscale_band,
            Baseline(f"{band_count} bands", partial(mm.upscale, bands, rgb_guide, band_axis=-1)),
            7,
        )
    import_tensorflow = partial(run_process, [sys.executable, "-c", "import tensorflow, keras"])
    run_command = partial(run_process, prepare_command("spectral", [band, rgb_guide], directory))
    yield compare_latency(
        "`mmunfold upscale`, 512x512",
        run_command,
        Baseline("Importing TensorFlow", import_tensorflow),
        5,
    )


def benchmark_pansharpening(directory: Path) -> Rows:
    """Time pansharpening. The CLI runs in this process, as GDAL does."""
    directories = (
        get_data_directory() / "satellite/test" / subdirectory
        for subdirectory in ("target", "guide")
    )
    bands, pan = (
        read_image(subdirectory / "worldview2.tif").pixels for subdirectory in directories
    )
    georeference = Georeference(None, np.array([[1, 0, 0.5], [0, -1, -0.5]]))
    paths = [directory / name for name in ("bands.tif", "pan.tif", "out.tif")]
    for path, pixels in zip(paths, (bands, pan), strict=False):
        write_image(
            path, RasterImage(pixels, geo=georeference.with_size(pan.shape[:2], pixels.shape[:2]))
        )
    name = f"WorldView-2, 8 bands to {pan.shape[1]}x{pan.shape[0]}"
    mtf_glp = Baseline(
        "MTF-GLP", partial(pansharpen_mtf_glp, np.float32(bands), np.float32(pan), 0.3)
    )
    yield compare_latency(name, partial(mm.upscale, bands, pan), mtf_glp)
    arguments = ["upscale", *map(str, paths[:2]), "-o", str(paths[2]), "--overwrite"]
    brovey = Baseline("GDAL's pansharpening", partial(pansharpen_with_gdal, *paths))
    yield compare_latency("The same, file to file", partial(mmunfold, arguments), brovey)


def benchmark_fusion(directory: Path) -> Rows:
    for task in ("exposure", "focus"):
        frames = make_inputs(task, *LARGE_SIZE)
        mertens = Baseline("OpenCV's Mertens", partial(cv2.createMergeMertens().process, frames))
        yield compare_latency(f"{task}, two 12 MP frames", partial(mm.fuse, frames, task), mertens)
    for scene in ("focus/stack", "focus/breathing", "exposure/long/belgium") if HAS_ENFUSE else ():
        paths, task, output = (
            list_images(get_data_directory() / scene),
            scene.split("/")[0],
            directory / "a.tif",
        )
        run_command = partial(
            run_process, [*MMUNFOLD, "fuse", *paths, "--model", task, "-o", output, "--overwrite"]
        )
        hugin = Baseline(
            "align_image_stack and enfuse", partial(align_and_enfuse, paths, task, output)
        )
        yield compare_latency(f"`mmunfold fuse`, {scene}", run_command, hugin, 2)


def main() -> None:
    """Run the benchmarks named on the command line, or all of them."""
    benchmarks = {
        "restoring": benchmark_restoration,
        "pansharpening": benchmark_pansharpening,
        "fusing": benchmark_fusion,
    }
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            row for name in sys.argv[1:] or benchmarks for row in benchmarks[name](Path(directory))
        ]
    print_table(["Job", "ms", "Peer", "Peer's ms", "Times as fast"], rows)


if __name__ == "__main__":
    main()
