"""Depth super-resolution and completion on Middlebury, under several degradations."""

from collections.abc import Iterator

import numpy as np
from artifacts import measure_flying_pixels
from common import get_data_directory, print_table

import keras_mmunfold as mm
from keras_mmunfold.evaluation import upsample_bicubic
from keras_mmunfold.image.depth import DISCONTINUITY_THRESHOLD, compute_morphological_gradient
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr, compute_rmse
from keras_mmunfold.operators.degradation import Degradation

DEGRADATIONS = {
    **{f"x{scale}": Degradation(scale) for scale in (4, 8, 16)},
    "x8, box": Degradation(8, "box"),
    "x8, nearest with 5% holes": Degradation(8, "nearest", holes=0.05),
    "x16, nearest with 5% holes": Degradation(16, "nearest", holes=0.05),
    **{f"x{scale}, soft": Degradation(scale, mtf=0.05) for scale in (4, 8)},
}
VALID_MASKS = {
    "1% of the pixels": lambda x: np.random.default_rng(0).random(x.shape) < 0.01,
    "All but the steps": lambda x: compute_morphological_gradient(x) <= DISCONTINUITY_THRESHOLD,
}


def read_pairs(multiple: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each ground truth and guide, cropped to a multiple of `multiple` pixels."""
    crop = Degradation(multiple).crop
    for pair in find_pairs(get_data_directory() / "depth/test"):
        ground_truth, guide = (crop(read_image(path).pixels) for path in (pair.target, pair.guide))
        yield np.maximum(ground_truth[..., :1], 1) / np.float32(255), guide


def score_upsampling(name: str, **overrides: bool) -> list[str]:
    """Return bicubic's RMSE, our RMSE, flying pixels in percent and the minimum PSNR gain."""
    degradation, rows = DEGRADATIONS[name], []
    options = {"fill_holes": True} | overrides
    for ground_truth, guide in read_pairs(degradation.scale):
        low_resolution = degradation.degrade_target(ground_truth, np.random.default_rng(0))
        output = mm.upscale(low_resolution, guide, "depth", **options).clip(0, 1)
        bicubic = upsample_bicubic(low_resolution, ground_truth.shape).clip(0, 1)
        errors = [255 * compute_rmse(ground_truth, image) for image in (bicubic, output)]
        gain = compute_psnr(ground_truth, output) - compute_psnr(ground_truth, bicubic)
        rows.append([*errors, measure_flying_pixels(ground_truth[..., 0], output[..., 0]), gain])
    *means, _ = np.mean(rows, axis=0)
    scores = (*means, np.min(rows, axis=0)[-1])
    return [", ".join([name, *overrides]), *(f"{score:.2f}" for score in scores)]


def score_completion(name: str) -> list[str]:
    """Return the RMSE over the pixels that `VALID_MASKS[name]` removes."""
    errors = []
    for ground_truth, guide in read_pairs(16):
        valid_mask = VALID_MASKS[name](ground_truth[..., 0])
        output = mm.upscale(ground_truth[..., 0] * valid_mask, guide, "depth", fill_holes=True)
        errors.append(255 * compute_rmse(ground_truth[..., 0][~valid_mask], output[~valid_mask]))
    return [name, f"{np.mean(errors):.2f}"]


def main() -> None:
    print_table(["Valid pixels", "RMSE at nodata"], map(score_completion, VALID_MASKS))
    rows = [*map(score_upsampling, DEGRADATIONS), score_upsampling("x8", snap_edges=True)]
    rows += [score_upsampling(f"x{scale}", register=False) for scale in (4, 8)]
    print_table(["Depth", "Bicubic's RMSE", "Ours", "Flying, %", "Minimum gain, dB"], rows)


if __name__ == "__main__":
    main()
