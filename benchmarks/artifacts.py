"""Visible artifacts that the papers' metrics do not capture, each measured as a percentage.

Fusion inputs are uint8 RGB frames registered to the fused image. Depth maps are floats in [0, 1].
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import pairwise

import cv2
import numpy as np

from keras_mmunfold.image.depth import DISCONTINUITY_THRESHOLD, compute_morphological_gradient
from keras_mmunfold.metrics.fusion import blur_lab

_BLOTCH_BORDER = 40  # Border that `measure_blotches` excludes, in pixels.
_GHOST_WIDTH = 640  # Width at which `measure_ghosts` compares images, in pixels.


def _blur_gray(image: np.ndarray, sigma: float) -> np.ndarray:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return cv2.GaussianBlur(gray, (0, 0), sigma)


def measure_lost_detail(frames: Iterable[np.ndarray], fused: np.ndarray) -> float:
    """Return the percentage of textured pixels with under half the sharpest frame's energy."""

    def compute_energy(image: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.Laplacian(_blur_gray(image, 0.7), cv2.CV_32F) ** 2, (9, 9))

    max_energy = reduce(np.maximum, map(compute_energy, frames))
    return 100 * float(
        (compute_energy(fused) < max_energy / 2)[max_energy > np.percentile(max_energy, 70)].mean()
    )


def measure_blotches(frames: Iterable[np.ndarray], fused: np.ndarray) -> float:
    """Return the percentage of pixels smooth in every frame that are edges in `fused`."""

    def compute_gradient_norm(image: np.ndarray) -> np.ndarray:
        gradient_y, gradient_x = np.gradient(blur_lab(image, 1.5), axis=(0, 1))
        return np.sqrt((gradient_y**2 + gradient_x**2).sum(axis=-1))

    smooth_mask = (
        cv2.dilate(reduce(np.maximum, map(compute_gradient_norm, frames)), np.ones((21, 21))) < 0.7
    )
    interior = np.s_[_BLOTCH_BORDER:-_BLOTCH_BORDER, _BLOTCH_BORDER:-_BLOTCH_BORDER]
    return 100 * float((compute_gradient_norm(fused) > 1)[interior][smooth_mask[interior]].mean())


def _apply_box_filter(plane: np.ndarray) -> np.ndarray:
    return cv2.blur(plane, (15, 15))


def _correlate_locally(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the normalized cross-correlation of `a` and `b` in 15x15 windows."""
    variance_a, variance_b = (
        np.abs(_apply_box_filter(x * x) - _apply_box_filter(x) ** 2) + 4 for x in (a, b)
    )
    return (_apply_box_filter(a * b) - _apply_box_filter(a) * _apply_box_filter(b) + 4) / np.sqrt(
        variance_a * variance_b
    )


def measure_ghosts(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Return the percentage of moving pixels that disagree with the best-matching frame."""
    size = _GHOST_WIDTH, round(len(fused) * _GHOST_WIDTH / fused.shape[1])
    *grays, result = (
        _blur_gray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), 0.8)
        for image in (*sorted(frames, key=np.mean), fused)
    )
    masked_frames = [
        (gray, (_apply_box_filter(gray) > 15) & (_apply_box_filter(gray) < 240)) for gray in grays
    ]
    motion_mask = np.any(
        [
            (_correlate_locally(a, b) < 0.5) & mask_a & mask_b
            for (a, mask_a), (b, mask_b) in pairwise(masked_frames)
        ],
        axis=0,
    )
    ghost_fractions = [
        float((_correlate_locally(result, gray) < 0.7)[motion_mask & well_exposed_mask].mean())
        for gray, well_exposed_mask in masked_frames
        if (motion_mask & well_exposed_mask).sum() > 0.6 * motion_mask.sum()
    ]
    return 100 * min(ghost_fractions, default=0.0)


def measure_flying_pixels(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Return the percentage of discontinuity pixels far from every nearby ground truth depth."""
    depth_range = compute_morphological_gradient(ground_truth)
    edge_mask = depth_range > DISCONTINUITY_THRESHOLD
    neighborhoods = np.lib.stride_tricks.sliding_window_view(
        np.pad(ground_truth, 2, "edge"), (5, 5)
    )[edge_mask]
    min_distance = np.abs(neighborhoods - result[edge_mask, None, None]).min(axis=(1, 2))
    return 100 * float(
        np.sum(min_distance > 0.15 * depth_range[edge_mask]) / max(len(min_distance), 1)
    )
