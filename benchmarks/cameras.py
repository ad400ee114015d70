"""Exposure fusion compared with enfuse, and denoising under realistic camera noise."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from artifacts import measure_ghosts
from common import get_data_directory, print_table
from peers import HAS_ENFUSE, run_enfuse
from PIL import Image

import keras_mmunfold as mm
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.io.discovery import find_pairs, list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.metrics.fusion import (
    compute_mef_ssim,
    measure_clipping,
    measure_split_color,
    to_gray_levels,
)
from keras_mmunfold.tasks.fusion import fuse_images

UINT8 = np.dtype(np.uint8)


def score_mef_ssim(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    *grays, result = (to_gray_levels(image / 255) for image in (*frames, fused))
    return compute_mef_ssim(grays, result)


def score_bracket(
    scene_path: Path, align: bool, *metrics: Callable[..., float]
) -> list[list[float]]:
    """Return our score and enfuse's for each metric. Both fuse the same aligned frames."""
    paths = list_images(scene_path)
    fusion = fuse_images(paths, "exposure", align=align)
    frames = [fusion.read_aligned_frame(index).pixels for index in range(len(paths))]
    results = [fusion.image.pixels, *([run_enfuse(frames, "exposure")] if HAS_ENFUSE else [])]
    return [[metric(frames, result) for result in results] for metric in metrics]


def benchmark_brackets() -> Iterator[list[str]]:
    root = get_data_directory() / "exposure"
    for metric, scenes in (
        (measure_ghosts, ("moving/pingpong", "moving/dynamic")),
        (measure_clipping, ("long/belgium", "long/lamp")),
    ):
        for scene_path in scenes:
            (scores,) = score_bracket(root / scene_path, True, metric)
            yield [f"{metric.__name__}, {scene_path}, %", *(f"{x:.2f}" for x in scores)]
    test_scores = np.array(
        [score_bracket(s, False, measure_split_color, score_mef_ssim) for s in root.glob("test/*")]
    )
    yield ["split_colour, worst of test, %", *(f"{x:.2f}" for x in test_scores[:, 0].max(axis=0))]
    yield ["MEF-SSIM, mean of test", *(f"{x:.4f}" for x in test_scores[:, 1].mean(axis=0))]


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    Image.fromarray(saturate_cast(image, UINT8)).save(file := BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def add_sensor_noise(rgb_image: np.ndarray, gain: float, read_sigma: float) -> np.ndarray:
    """Add shot and read noise in linear RGB, then encode as sRGB and JPEG at quality 92."""
    rng, x = np.random.default_rng(0), rgb_image / 255
    x = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    x = np.clip(rng.poisson(x / gain) * gain + rng.normal(0, read_sigma, x.shape), 0, 1)
    return compress_jpeg(
        255 * np.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055), 92
    )


def add_phone_noise(rgb_image: np.ndarray) -> np.ndarray:
    """Add correlated noise, then compress as JPEG at quality 90.

    The noise has a sigma of 3 gray levels and is blurred by 0.7 pixels in luma and 4 in chroma.
    """
    rng, image = np.random.default_rng(0), cv2.cvtColor(rgb_image.astype("f"), cv2.COLOR_RGB2YCrCb)
    for channel, blur_sigma in enumerate((0.7, 4, 4)):
        noise = cv2.GaussianBlur(rng.standard_normal(rgb_image.shape[:2]), (0, 0), blur_sigma)
        image[..., channel] += 3 * noise / noise.std()
    return compress_jpeg(cv2.cvtColor(image, cv2.COLOR_YCrCb2RGB), 90)


NOISE_MODELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "a = 0.001, b = 0.001": partial(add_sensor_noise, gain=0.001, read_sigma=0.001),
    "a = 0.008, b = 0.005": partial(add_sensor_noise, gain=0.008, read_sigma=0.005),
    "Colour blotches": add_phone_noise,
    "No noise and no JPEG": np.copy,
}


def benchmark_denoising(model: str = "denoise") -> Iterator[list[str]]:
    pairs = find_pairs(get_data_directory() / "flash/test")
    image_pairs = [
        [read_image(path).pixels for path in (pair.target, pair.guide)] for pair in pairs
    ]
    for name, degrade in NOISE_MODELS.items():
        results = ((x, mm.denoise(degrade(x), guide, model=model)) for x, guide in image_pairs)
        yield [
            name,
            f"{np.mean([compute_psnr(x / 255, result / 255) for x, result in results]):.2f}",
        ]


def main() -> None:
    print_table(["Brackets", "Ours", "enfuse"], benchmark_brackets())
    print_table(["Flash and Ambient", "RGB PSNR"], benchmark_denoising())


if __name__ == "__main__":
    main()
