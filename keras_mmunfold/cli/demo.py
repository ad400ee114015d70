"""`mmunfold demo`: comparison figures of every task on its built-in sample."""

from argparse import Namespace
from typing import NamedTuple

import cv2
import numpy as np

from keras_mmunfold import tasks
from keras_mmunfold.api import denoise, fuse, upscale
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import resize_image, to_rgb
from keras_mmunfold.io.atomic import check_output
from keras_mmunfold.io.formats import read_image, write_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.visualization import apply_colormap, draw_panels

_CROP_SIZE = 176  # Height and width of each crop in the overview, in pixels.
_CROP_GAP = 6  # Between the input crop and the output crop, in pixels.

_Panels = dict[str, np.ndarray]  # Float images in [0, 1], keyed by label.


class _TaskFigure(NamedTuple):
    """A task's panels. The overview shows crops of the first panel and of the output."""

    title: str
    crop_origin: tuple[int, int]  # (top, left), in pixels of the largest panel.
    panels: _Panels

    def crop_panel(self, label_prefix: str) -> np.ndarray:
        """Crop the first panel whose label starts with `label_prefix`."""
        panel = next(x for label, x in self.panels.items() if label.startswith(label_prefix))
        size = max(image.shape[:2] for image in self.panels.values())
        top, left = self.crop_origin
        resized = resize_image(to_rgb(panel), size, "nearest")
        return resized[top : top + _CROP_SIZE, left : left + _CROP_SIZE]


def _label_with_psnr(ground_truth: np.ndarray, **images: np.ndarray) -> _Panels:
    """Label each image with its name and PSNR, and append the ground truth."""
    panels = {
        f"{name}, {compute_psnr(ground_truth, image.clip(0, 1)):.1f} dB": image
        for name, image in images.items()
    }
    return panels | {"truth": ground_truth}


def _colorize_depth(panels: _Panels) -> _Panels:
    return {label: apply_colormap(panel, cv2.COLORMAP_TURBO) for label, panel in panels.items()}


def _build_upscaling_panels(task_name: str, scale: int) -> _Panels:
    sample = tasks.find(task_name).load_sample_inputs(scale)
    bicubic = resize_image(sample.first, sample.ground_truth.shape)
    output = upscale(sample.first, sample.second, task_name)
    scored_panels = _label_with_psnr(sample.ground_truth, bicubic=bicubic, ours=output)
    return {f"input, 1/{scale} size": sample.first} | scored_panels


def _build_completion_panels() -> _Panels:
    sample = tasks.find("depth").load_sample_inputs(1)
    output = upscale(sample.first, sample.second, "depth", fill_holes=True)
    nearest = inpaint_nodata(sample.first, sample.first == 0)
    dilated_points = cv2.dilate(sample.first, np.ones((3, 3)))[..., None]
    scored_panels = _label_with_psnr(sample.ground_truth, nearest=nearest, ours=output)
    return {"input, 1% of the pixels": dilated_points} | scored_panels


def _build_denoising_panels() -> _Panels:
    sample = tasks.find("denoise").load_sample_inputs()
    output = denoise(sample.first, sample.second)
    scored_panels = _label_with_psnr(sample.ground_truth, input=sample.first, ours=output)
    return scored_panels | {"flash guide": sample.second}


def _build_fusion_panels(task_name: str, first_label: str, second_label: str) -> _Panels:
    sample = tasks.find(task_name).load_sample_inputs()
    return {
        first_label: sample.first,
        second_label: sample.second,
        "ours": np.asarray(fuse([sample.first, sample.second], task_name)),
        "original": sample.ground_truth,
    }


def _render_figures() -> dict[str, RasterImage]:
    """Return the overview and one figure per task, keyed by file stem."""
    figures = {
        "spectral": _TaskFigure("A band, x4", (40, 90), _build_upscaling_panels("spectral", 4)),
        "depth": _TaskFigure(
            "Depth, x8", (40, 300), _colorize_depth(_build_upscaling_panels("depth", 8))
        ),
        "completion": _TaskFigure(
            "Depth points", (60, 40), _colorize_depth(_build_completion_panels())
        ),
        "denoise": _TaskFigure("No flash", (110, 220), _build_denoising_panels()),
        "focus": _TaskFigure(
            "A focus stack", (0, 340), _build_fusion_panels("focus", "near focus", "far focus")
        ),
        "exposure": _TaskFigure(
            "A bracket", (170, 150), _build_fusion_panels("exposure", "dark", "bright")
        ),
    }
    gap = np.ones((_CROP_GAP, _CROP_SIZE, 3))
    overview_columns = {
        figure.title: np.vstack([figure.crop_panel(""), gap, figure.crop_panel("ours")])
        for figure in figures.values()
    }
    infrared_panels = _build_fusion_panels("infrared", "simulated heat", "photo at dusk")
    return {
        "overview": draw_panels(overview_columns),
        **{name: draw_panels(figure.panels) for name, figure in figures.items()},
        "infrared": draw_panels(infrared_panels),
    }


def run_demo(arguments: Namespace) -> None:
    """Write the figures and print their paths. A file with identical pixels is left unchanged.

    Args:
        arguments: The parsed options of `mmunfold demo`.
    """
    for name, figure in _render_figures().items():
        path = arguments.output / f"{name}.png"
        has_content = path.is_file() and path.stat().st_size
        if not (has_content and np.array_equal(read_image(path).pixels, figure.pixels)):
            check_output(path, overwrite=arguments.overwrite)
            write_image(path, figure, arguments.overwrite)
        print(path)
