"""Super-resolution under realistic degradations, wider guides, satellite scenes and cubes."""

from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from common import get_data_directory, print_table

import keras_mmunfold as mm
from keras_mmunfold.evaluation import score_native_pair, score_upscaling_pair
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr, compute_rmse
from keras_mmunfold.operators.degradation import Degradation

# Maps (ground truth, guide) to (expected, output).
Case = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
BICUBIC_X4 = Degradation(4)
WORLDVIEW_FULL_SCALE = 2047


def upscale_on_target_grid(target: np.ndarray, guide: np.ndarray) -> np.ndarray:
    return mm.upscale(target, guide, align_to="target", scale=4)


def downsample(ground_truth: np.ndarray, degradation: Degradation = BICUBIC_X4) -> np.ndarray:
    return degradation.degrade_target(ground_truth, np.random.default_rng(0))


def make_degraded_case(**settings: object) -> Case:
    degradation = Degradation(4, **settings)
    upscale = upscale_on_target_grid if any(degradation.shift) else mm.upscale
    return lambda ground_truth, guide: (
        ground_truth,
        upscale(downsample(ground_truth, degradation), degradation.degrade_guide(guide)),
    )


def upscale_aliased(ground_truth: np.ndarray, guide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    target = cv2.resize(ground_truth, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_CUBIC)
    return ground_truth, mm.upscale(target[..., None], guide)


def upscale_preupsampled(
    ground_truth: np.ndarray, guide: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return ground_truth, mm.upscale(
        resize_image(downsample(ground_truth), ground_truth.shape), guide
    )


def upscale_on_guide_grid(
    ground_truth: np.ndarray, guide: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Upscale on a shifted guide's grid, excluding the three columns without ground truth."""
    shift_image = Degradation(shift=(3, 0)).degrade_guide
    return shift_image(ground_truth)[:, 3:], mm.upscale(
        downsample(ground_truth), shift_image(guide)
    )[:, 3:]


def make_wide_guide_case(is_cropped: bool) -> Case:
    """Return a case whose guide has 1.15 to 1.5 times the field of view, unless `is_cropped`."""
    rng = np.random.default_rng(0)

    def run_case(ground_truth: np.ndarray, guide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = (np.array(ground_truth.shape[:2]) / rng.uniform(1.15, 1.5)).astype(int) // 4 * 4
        top, left = rng.integers(ground_truth.shape[:2] - size + 1)
        window = np.s_[top : top + size[0], left : left + size[1]]
        return ground_truth[window], upscale_on_target_grid(
            downsample(ground_truth[window]), guide[window] if is_cropped else guide
        )

    return run_case


def benchmark_degradations() -> Iterator[list[str]]:
    cases = {
        "Pillow's bicubic": make_degraded_case(),
        "Box averaging": make_degraded_case(sampling="box"),
        "A Gaussian PSF of blur 0.3": make_degraded_case(mtf=0.3),
        "A Gaussian PSF of blur 0.15": make_degraded_case(mtf=0.15),
        "OpenCV's cubic, which aliases": upscale_aliased,
        "Noise of 5/255": make_degraded_case(noise=5),
        "Already enlarged by bicubic": upscale_preupsampled,
        "Guide 3 pixels off, on the target's grid": make_degraded_case(shift=(3, 0)),
        "The same, on the guide's grid": upscale_on_guide_grid,
        "Guide 1.15 to 1.5 times as wide": make_wide_guide_case(False),
        "The same, cropped by hand": make_wide_guide_case(True),
    }
    pairs = [
        [
            BICUBIC_X4.crop(normalize_pixels(read_image(path).pixels))
            for path in (pair.target, pair.guide)
        ]
        for pair in find_pairs(get_data_directory() / "nir/test")
    ]
    for name, run_case in cases.items():
        scores = [
            compute_psnr(ground_truth, x.clip(0, 1))
            for ground_truth, x in (run_case(*pair) for pair in pairs)
        ]
        yield [name, f"{np.mean(scores):.2f}"]


def benchmark_satellites() -> Iterator[list[str]]:
    for dataset in ("satellite", "cube"):
        for pair in find_pairs(get_data_directory() / dataset / "test"):
            scores = score_upscaling_pair("spectral", pair, Degradation(4, mtf=0.3)).scores
            cells = (
                f"{scores[f'{prefix}ERGAS']:.3f} / {scores[f'{prefix}SAM']:.2f}"
                for prefix in ("MTF-GLP ", "")
            )
            yield [pair.name, *cells, f"{scores['ERGAS'] / scores['MTF-GLP ERGAS']:.3f}"]


def read_scene(data_directory: Path, name: str, split: str = "test") -> list[np.ndarray]:
    """Return the target and the guide of a satellite scene."""
    directory = data_directory / "satellite" / split
    return [read_image(directory / role / f"{name}.tif").pixels for role in ("target", "guide")]


def read_worldview_crop(data_directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and columns 20 to 116 of the target as floats, and the guide over them."""
    target, guide = read_scene(data_directory, "worldview2")
    return np.float32(target[20:116, 20:116]), guide[80:464, 80:464]


def measure_flat_block(target: np.ndarray, guide: np.ndarray) -> float:
    """Plant a noisy 64x64 block at (100, 100), and return the worst band's deviation in it.

    A margin of 6 target pixels is excluded, where the PSF mixes the block with its surroundings.
    """
    target, ratio = target.astype(np.float32), len(guide) // len(target)
    target[100:164, 100:164] = np.random.default_rng(0).normal(60, 3, (64, 64, target.shape[-1]))
    interior = slice(106 * ratio, 158 * ratio)
    return float(mm.upscale(target, guide)[interior, interior].std(axis=(0, 1)).max())


def compute_border_distance(image: np.ndarray, ratio: float = 1) -> np.ndarray:
    """Return each pixel's distance right of a slanted line, in pixels `ratio` times as small."""
    y, x = (np.mgrid[: image.shape[0], : image.shape[1]] + 0.5) * ratio
    return (x + 0.4 * y - 150) / np.hypot(1, 0.4)


def measure_border_effect(target: np.ndarray, guide: np.ndarray, result: np.ndarray) -> float:
    """Return the RMS change of `result` over 90 pixels from a nodata border in the guide."""
    distance = compute_border_distance(guide)
    changed = mm.upscale(target, np.ma.array(guide, mask=distance[..., None] < 0))
    return compute_rmse(result[distance > 90], changed[distance > 90])


def benchmark_native_faults() -> Iterator[list[str]]:
    flat_deviation = measure_flat_block(*read_scene(get_data_directory(), "sentinel2-malmo"))
    yield ["Deviation inside a flat block with noise of sigma 3", f"{flat_deviation:.1f}"]
    target, guide = read_worldview_crop(get_data_directory())
    result = mm.upscale(target, guide)
    yield ["Values of 0 or less", f"{np.count_nonzero(result <= 0)}"]
    yield ["Values at or below the input's minimum", f"{(result <= target.min()).mean():.3%}"]
    border_effect = measure_border_effect(target, guide, result)
    yield ["RMS change 90 pixels from a nodata border, DN", f"{border_effect:.1f}"]
    for name, bands in (("red, green and blue", [4, 2, 1]), ("the last three bands", [5, 6, 7])):
        difference = compute_rmse(result[..., bands], mm.upscale(target[..., bands], guide))
        yield [
            f"RMS change of {name} alone, of full scale",
            f"{difference / WORLDVIEW_FULL_SCALE:.4f}",
        ]


def benchmark_native_scores() -> Iterator[list[str]]:
    for pair in find_pairs(get_data_directory() / "satellite/test"):
        scores = score_native_pair("spectral", pair)
        cells = (
            " / ".join(f"{scores[prefix + name]:.3f}" for name in ("D_lambda", "D_s", "HQNR"))
            for prefix in ("MTF-GLP ", "")
        )
        yield [pair.name, *cells]


def main() -> None:
    print_table(
        ["ERGAS / SAM", "MTF-GLP", "Ours", "Our ERGAS over MTF-GLP's"], benchmark_satellites()
    )
    print_table(["At native resolution", "Ours"], benchmark_native_faults())
    print_table(["D_lambda / D_s / HQNR", "MTF-GLP", "Ours"], benchmark_native_scores())
    print_table(["NIR x4", "PSNR"], benchmark_degradations())


if __name__ == "__main__":
    main()
