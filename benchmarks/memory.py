"""Run time per pixel and peak memory of the CLI."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import check_output

import numpy as np
from common import MMUNFOLD, make_inputs, prepare_command, print_table

from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io.formats import write_raster

# A child's peak RSS includes its parent's, so a minimal process launches the command.
WRAPPER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_scene(directory: Path, size: int) -> list[Path]:
    """Write a uint16 band and an RGB guide at 4x its resolution, tiled from one photograph."""
    band, rgb_guide = make_inputs("spectral", 2048, 2048)
    guide_georeference = Georeference(None, np.array([[10, 0, 5], [0, -10, -5]]))
    paths = [directory / "band.tif", directory / "guide.tif"]
    for path, pixels, length in zip(
        paths, (band * np.uint16(40), rgb_guide), (size // 4, size), strict=True
    ):
        tile = RasterImage(pixels, geo=guide_georeference.with_size((size, size), (length, length)))
        slices = [
            slice(start, min(start + len(pixels), length))
            for start in range(0, length, len(pixels))
        ]
        windows = (
            ((y, x), tile.read_window(slice(y.stop - y.start), slice(x.stop - x.start)))
            for y in slices
            for x in slices
        )
        write_raster(path, tile, (length, length), windows)
    return paths


def profile_command(name: str, arguments: Sequence[str | Path], pixel_count: int) -> list[str]:
    """Run a command and return its megapixels, nanoseconds per pixel and peak RSS in MB."""
    start = time.perf_counter()
    peak_kb = int(check_output([sys.executable, "-c", WRAPPER, *arguments]).split()[-1])
    nanoseconds = 1e9 * (time.perf_counter() - start) / pixel_count
    return [name, f"{pixel_count / 1e6:.0f}", f"{nanoseconds:.0f}", f"{peak_kb / 1024:.0f}"]


def benchmark_rasters(directory: Path) -> Iterator[list[str]]:
    for size in (3456, 16384):
        arguments = (
            "upscale",
            *write_scene(directory, size),
            "-o",
            directory / "out.tif",
            "--overwrite",
        )
        yield profile_command("spectral, tiled GeoTIFF", [*MMUNFOLD, *arguments], size**2)


def benchmark_photos(directory: Path) -> Iterator[list[str]]:
    for task in ("spectral", "depth", "denoise", "focus", "exposure"):
        for height, width in ((1936, 2592), (6192, 8256)):
            arguments = prepare_command(task, make_inputs(task, height, width), directory, ".tif")
            yield profile_command(task, arguments, height * width)
    for task in ("focus", "exposure"):
        arguments = prepare_command(task, make_inputs(task, 1936, 2592) * 12, directory, ".tif")
        yield profile_command(f"{task}, 24 frames", arguments, 1936 * 2592)


def main() -> None:
    """Run the benchmarks named on the command line, or all of them."""
    benchmarks = {"rasters": benchmark_rasters, "photos": benchmark_photos}
    with tempfile.TemporaryDirectory() as directory:
        rows = (
            row for name in sys.argv[1:] or benchmarks for row in benchmarks[name](Path(directory))
        )
        print_table(["Job", "Result, MP", "ns a pixel", "Peak, MB"], rows)


if __name__ == "__main__":
    main()
