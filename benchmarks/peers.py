"""Wrappers for the third-party baselines: enfuse, align_image_stack and GDAL."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import rasterio
import rasterio.shutil
from common import run_process

from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io.formats import read_image, write_image

HAS_ENFUSE = all(map(shutil.which, ("enfuse", "align_image_stack")))
# The options that the enfuse manual recommends for focus stacks.
_FOCUS_OPTIONS = "--exposure-weight=0 --saturation-weight=0 --contrast-weight=1 --hard-mask"
_ENFUSE_OPTIONS = {"exposure": [], "focus": [*_FOCUS_OPTIONS.split(), "--contrast-window-size=9"]}


def run_enfuse(frames: Sequence[np.ndarray], task: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        *paths, output_path = (f"{directory}/{index}.tif" for index in range(len(frames) + 1))
        for path, frame in zip(paths, frames, strict=True):
            write_image(path, RasterImage(frame))
        run_process(["enfuse", *_ENFUSE_OPTIONS[task], "-o", output_path, *paths])
        return read_image(output_path).pixels


def align_and_enfuse(paths: Sequence[Path], task: str, output_path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        zoom_options = ["-m", "--use-given-order"] if task == "focus" else []
        run_process(["align_image_stack", *zoom_options, "-a", f"{directory}/frame", *paths])
        run_process(
            ["enfuse", *_ENFUSE_OPTIONS[task], "-o", output_path, *Path(directory).glob("frame*")]
        )


def pansharpen_with_gdal(bands_path: Path, pan_path: Path, output_path: Path) -> None:
    """Run GDAL's weighted Brovey on all cores, with our GeoTIFF creation options.

    Both inputs must be georeferenced.
    """

    def format_source(path: Path, band: int) -> str:
        return (
            f"<SourceFilename>{escape(str(path))}</SourceFilename><SourceBand>{band}</SourceBand>"
        )

    with rasterio.open(bands_path) as dataset:
        band_elements = (
            f'<SpectralBand dstBand="{k}">{format_source(bands_path, k)}</SpectralBand>'
            for k in dataset.indexes
        )
    vrt_xml = (
        '<VRTDataset subClass="VRTPansharpenedDataset"><PansharpeningOptions>'
        f"<NumThreads>ALL_CPUS</NumThreads><PanchroBand>{format_source(pan_path, 1)}</PanchroBand>"
        f"{''.join(band_elements)}</PansharpeningOptions></VRTDataset>"
    )
    creation_options = {"tiled": True, "compress": "deflate", "zlevel": 1, "predictor": 2}
    rasterio.shutil.copy(vrt_xml, output_path, "GTiff", num_threads="ALL_CPUS", **creation_options)
