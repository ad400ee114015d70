"""Fusion metrics, which compare a result with its input frames and need no ground truth.

A gray plane is a float64 array of shape (height, width) with values from 0 to 255, as
`to_gray_levels` returns. A function with an `xp` parameter also accepts batches of planes as
tensors: training passes `keras.ops` and its own filters to get a differentiable score.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from keras_mmunfold.metrics.fidelity import (
    compute_local_mean,
    compute_local_variance,
    compute_ssim_map,
)

_Array = Any  # A NumPy array or a Keras tensor.

GRAY_WEIGHTS = np.array([0.298936, 0.587043, 0.114021])
_SPATIAL_AXES = (-2, -1)
_MEF_WINDOW_SIZE = 11  # In pixels.
_MEF_SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001])
MIN_METRIC_SIZE = 4 * _MEF_WINDOW_SIZE  # In pixels. The coarsest scale then holds one window.


def to_gray_levels(image: np.ndarray) -> np.ndarray:
    """Quantize an image to the gray plane that these metrics take.

    Args:
        image: An array of shape (height, width, 1 or 3), with values from 0 to 1.

    Returns:
        A float64 array of shape (height, width), with integer values from 0 to 255.
    """
    quantized = np.rint(image.astype(np.float64) * 255)
    return np.floor((quantized @ GRAY_WEIGHTS if image.shape[-1] == 3 else quantized[..., 0]) + 0.5)


def _compute_entropy(*planes: np.ndarray) -> float:
    """Return the joint entropy in bits, after stretching each plane to 256 levels."""
    symbols = np.zeros(planes[0].size, np.int64)
    for plane in planes:
        stretched = (plane - plane.min()) / (np.ptp(plane) or 1) * 255
        symbols = 256 * symbols + np.floor(stretched + 0.5).astype(np.int64).ravel()
    probabilities = np.bincount(symbols) / symbols.size
    probabilities = probabilities[probabilities > 0]
    return float(-(probabilities * np.log2(probabilities)).sum())


def compute_q_mi(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Compute the normalized mutual information of Hossny et al.

    Args:
        frames: The inputs, as gray planes.
        fused: The result, as a gray plane.

    Returns:
        The sum of the frames' scores. Higher is better.
    """
    entropy_sums = [_compute_entropy(frame) + _compute_entropy(fused) for frame in frames]
    return sum(
        2 * (1 - _compute_entropy(frame, fused) / (entropy_sum or 1))
        for frame, entropy_sum in zip(frames, entropy_sums, strict=True)
    )


def compute_q_y(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Compute the structural similarity score of Yang et al.

    Args:
        frames: Exactly two inputs, as gray planes.
        fused: The result, as a gray plane.

    Returns:
        The score, at most 1. Higher is better.
    """
    a, b = frames
    kernel = cv2.getGaussianKernel(7, 1.5)
    ssim_ab, ssim_a, ssim_b = (
        compute_ssim_map(*pair, 7, 2e-16, 2e-16) for pair in ((a, b), (a, fused), (b, fused))
    )
    variance_a, variance_b = (compute_local_variance(frame, kernel) for frame in frames)
    total = variance_a + variance_b
    weight = np.divide(variance_a, total, out=np.full_like(total, 0.5), where=total != 0)
    weighted_ssim = weight * ssim_a + (1 - weight) * ssim_b
    return float(np.where(ssim_ab >= 0.75, weighted_ssim, np.maximum(ssim_a, ssim_b)).mean())


def _compute_mef_ssim_map(
    frames: Sequence[_Array],
    fused: _Array,
    xp: Any,
    local_mean: Callable[..., _Array],
    floor: float,
) -> _Array:
    """Return the local SSIM between `fused` and the desired patch, a weighted sum of the frames."""
    count, size = len(frames), _MEF_WINDOW_SIZE
    box_kernel, gaussian_kernel = np.full(size, 1 / size), cv2.getGaussianKernel(size, 1.5).ravel()
    frame_pairs = [(i, j) for i in range(count) for j in range(i, count)]

    def compute_covariances(
        planes: Sequence[_Array], kernel: np.ndarray, pairs: list[tuple[int, int]]
    ) -> dict[tuple[int, int], _Array]:
        means = [local_mean(plane, kernel) for plane in planes]
        return {
            (i, j): local_mean(planes[i] * planes[j], kernel) - means[i] * means[j]
            for i, j in pairs
        }

    def compute_sum_variance(weights: Sequence[_Array], covariances: Any) -> _Array:
        terms = (
            (2 - (i == j)) * weights[i] * weights[j] * covariances[i, j] for i, j in frame_pairs
        )
        return xp.maximum(sum(terms), 0.0)

    box_covariances = compute_covariances(frames, box_kernel, frame_pairs)
    norms = [size * xp.sqrt(xp.maximum(box_covariances[k, k], 0.0)) for k in range(count)]
    norm_of_sum = size * xp.sqrt(compute_sum_variance([1.0] * count, box_covariances))
    consistency = xp.clip((norm_of_sum + 1e-12) / (sum(norms) + 1e-12), 0.0, 0.95)
    exponent = xp.minimum(xp.tan(np.pi / 2 * consistency), 10.0)
    contrasts = [norm + floor for norm in norms]
    max_contrast = xp.max(xp.stack(contrasts), axis=0)
    weights = [xp.power(contrast / max_contrast, exponent) / contrast for contrast in contrasts]
    desired_norm = size * xp.sqrt(compute_sum_variance(weights, box_covariances))
    gain = max_contrast / (desired_norm + 0.1 * floor**3)
    weights = [weight * gain for weight in weights]

    all_pairs = frame_pairs + [(k, count) for k in range(count + 1)]
    covariances = compute_covariances([*frames, fused], gaussian_kernel, all_pairs)
    covariance = sum(weight * covariances[k, count] for k, weight in enumerate(weights))
    stabilizer = (0.03 * 255) ** 2
    variance_sum = compute_sum_variance(weights, covariances) + covariances[count, count]
    return (2 * covariance + stabilizer) / (variance_sum + stabilizer)


def _halve_plane(plane: np.ndarray) -> np.ndarray:
    """Average 2x2 blocks. Unlike `halve_image`, this keeps float64 and rounds odd lengths up."""
    return cv2.blur(plane, (2, 2), anchor=(0, 0), borderType=cv2.BORDER_REFLECT)[::2, ::2]


def compute_mef_ssim(
    frames: Sequence[_Array],
    fused: _Array,
    xp: Any = np,
    local_mean: Callable[..., _Array] = compute_local_mean,
    halve_plane: Callable[[_Array], _Array] = _halve_plane,
    floor: float = 0.001,
) -> _Array:
    """Compute the three-scale MEF-SSIM of Ma, Zeng and Wang for exposure fusion.

    Args:
        frames: The inputs, as gray planes of at least `MIN_METRIC_SIZE` along each axis.
        fused: The result, as a gray plane.
        xp: The array namespace: NumPy or `keras.ops`.
        local_mean: The equivalent of `compute_local_mean` for that namespace.
        halve_plane: Averages 2x2 blocks in that namespace.
        floor: The minimum contrast of a patch, in gray levels. For float32 inputs it must exceed
            their rounding error.

    Returns:
        The score of each plane, at most 1. Higher is better.
    """
    score = 1.0
    for weight in _MEF_SCALE_WEIGHTS / _MEF_SCALE_WEIGHTS.sum():
        ssim_map = _compute_mef_ssim_map(frames, fused, xp, local_mean, floor)
        score = score * xp.maximum(xp.mean(ssim_map, axis=_SPATIAL_AXES), 1e-3) ** float(weight)
        frames, fused = [halve_plane(frame) for frame in frames], halve_plane(fused)
    return score


def compute_scd(frames: Sequence[_Array], fused: _Array, xp: Any = np) -> _Array:
    """Compute the sum of the correlations of differences (SCD) of Aslantas and Bendes.

    Args:
        frames: Exactly two inputs, as gray planes.
        fused: The result, as a gray plane.
        xp: The array namespace: NumPy or `keras.ops`.

    Returns:
        The score of each plane, at most 2. Higher is better.
    """

    def compute_correlation(*planes: _Array) -> _Array:
        a, b = (plane - xp.mean(plane, _SPATIAL_AXES, keepdims=True) for plane in planes)
        variance_product = xp.mean(a * a, _SPATIAL_AXES) * xp.mean(b * b, _SPATIAL_AXES)
        return xp.mean(a * b, _SPATIAL_AXES) / xp.sqrt(variance_product + 1e-9)

    first, second = frames
    return compute_correlation(first, fused - second) + compute_correlation(second, fused - first)


def compute_vif(
    frames: Sequence[_Array],
    fused: _Array,
    xp: Any = np,
    local_mean: Callable[..., _Array] = compute_local_mean,
) -> _Array:
    """Compute the pixel-domain visual information fidelity (VIF) of Sheikh and Bovik.

    Args:
        frames: The inputs, as gray planes.
        fused: The result, as a gray plane.
        xp: The array namespace: NumPy or `keras.ops`.
        local_mean: The equivalent of `compute_local_mean` for that namespace.

    Returns:
        The score of each plane, summed over the frames. Higher is better.
    """
    planes = [*frames, fused]
    preserved_information, frame_information = [0.0] * len(frames), [1e-9] * len(frames)
    for scale, window_size in enumerate((17, 9, 5, 3)):
        kernel = cv2.getGaussianKernel(window_size, window_size / 5).ravel()
        if scale:
            planes = [local_mean(plane, kernel)[..., ::2, ::2] for plane in planes]
        means = [local_mean(plane, kernel) for plane in planes]
        *frame_variances, fused_variance = (
            xp.maximum(local_mean(plane * plane, kernel) - mean * mean, 0.0)
            for plane, mean in zip(planes, means, strict=True)
        )
        for k, variance in enumerate(frame_variances):
            mean_product = local_mean(planes[k] * planes[-1], kernel)
            covariance = xp.maximum(mean_product - means[k] * means[-1], 0.0)
            explained = xp.minimum(covariance * covariance / (variance + 1e-6), fused_variance)
            snr = explained / (fused_variance - explained + 2)
            preserved_information[k] += xp.sum(xp.log1p(snr), _SPATIAL_AXES)
            frame_information[k] += xp.sum(xp.log1p(variance / 2), _SPATIAL_AXES)
    return sum(
        preserved / total
        for preserved, total in zip(preserved_information, frame_information, strict=True)
    )


def compute_sobel(plane: _Array, xp: Any = np) -> tuple[_Array, _Array]:
    """Compute unnormalized Sobel gradients with zero padding.

    Args:
        plane: An array of shape (..., height, width).
        xp: The array namespace: NumPy or `keras.ops`.

    Returns:
        The rightward and the upward gradient, each of the shape of `plane`.
    """
    padded = xp.pad(plane, [(0, 0)] * (len(plane.shape) - 2) + [(1, 1), (1, 1)])
    dx, dy = padded[..., 2:] - padded[..., :-2], padded[..., :-2, :] - padded[..., 2:, :]
    return (
        dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :],
        dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:],
    )


def compute_edge_preservation(
    magnitude_ratio: _Array, angle_difference: _Array, xp: Any = np
) -> _Array:
    """Compute the per-pixel edge preservation value of Q_AB/F.

    Args:
        magnitude_ratio: The smaller of two gradient magnitudes divided by the larger.
        angle_difference: The absolute difference of their orientations, in radians.
        xp: The array namespace: NumPy or `keras.ops`.

    Returns:
        Values from 0 (lost) to nearly 1 (preserved), of the inputs' shape.
    """
    orientation_similarity = 1 - angle_difference / (np.pi / 2)
    magnitude_term = 1 + xp.exp(-15 * (magnitude_ratio - 0.5))
    orientation_term = 1 + xp.exp(-22 * (orientation_similarity - 0.8))
    return 0.9994 * 0.9879 / (magnitude_term * orientation_term)


def _compute_polar_gradient(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, y = compute_sobel(plane)
    return np.hypot(x, y), np.where(x == 0, np.pi / 2, np.arctan(y / np.where(x == 0, 1, x)))


def compute_q_abf(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Compute the edge preservation score Q_AB/F of Xydeas and Petrovic.

    Args:
        frames: The inputs, as gray planes.
        fused: The result, as a gray plane.

    Returns:
        The fraction of the frames' gradient magnitude that is preserved, from 0 to 1.
    """
    fused_magnitude, fused_angle = _compute_polar_gradient(fused)
    preserved, total = 0.0, 1e-9
    for magnitude, angle in map(_compute_polar_gradient, frames):
        larger = np.maximum(np.maximum(magnitude, fused_magnitude), 1e-9)
        ratio = np.minimum(magnitude, fused_magnitude) / larger
        # For equal magnitudes, the reference implementation uses the magnitude instead of 1.
        ratio = np.where(magnitude == fused_magnitude, fused_magnitude, ratio)
        preservation = compute_edge_preservation(ratio, np.abs(angle - fused_angle))
        preserved += (magnitude * preservation).sum()
        total += magnitude.sum()
    return preserved / total


def blur_lab(image: np.ndarray, sigma: float) -> np.ndarray:
    """Blur an RGB image and convert it to CIELAB.

    Args:
        image: An array of shape (height, width, 3), with values from 0 to 255.
        sigma: The Gaussian's standard deviation, in pixels.

    Returns:
        A float32 array of the same shape, with L from 0 to 100.
    """
    blurred = cv2.GaussianBlur(image.astype(np.float32) / 255, (0, 0), sigma)
    return cv2.cvtColor(blurred, cv2.COLOR_RGB2Lab)


def measure_clipping(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Measure avoidable clipping in an exposure fusion.

    Args:
        frames: The inputs, each of shape (height, width, 3), with values from 0 to 255.
        fused: The result, of the same shape and range.

    Returns:
        The percentage of pixels that are white or black in `fused` but well exposed in a frame.
    """
    *blurred_frames, result = (
        cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1) for image in (*frames, fused)
    )
    peaks = (frame.max(axis=-1) for frame in blurred_frames)
    is_well_exposed = np.any([(peak > 20) & (peak < 235) for peak in peaks], axis=0)
    is_clipped = (result.min(axis=-1) >= 250) | (result.max(axis=-1) <= 4)
    return 100 * float((is_clipped & is_well_exposed).mean())


def _compare_pixel_pairs(image: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower chroma, chroma ratio and hue difference in degrees of pairs along `axis`."""
    distance = min(image.shape[1] // 12, image.shape[axis] - 1)
    _, a, b = cv2.split(blur_lab(image, image.shape[1] / 256))
    chroma, hue = (x.swapaxes(0, axis) for x in (np.hypot(a, b) + 1e-3, np.arctan2(b, a)))
    min_chroma = np.minimum(chroma[distance:], chroma[:-distance])
    max_chroma = np.maximum(chroma[distance:], chroma[:-distance])
    hue_difference = np.abs((np.degrees(hue[distance:] - hue[:-distance]) + 180) % 360 - 180)
    return min_chroma, max_chroma / min_chroma, hue_difference


def measure_split_color(frames: Sequence[np.ndarray], fused: np.ndarray) -> float:
    """Measure color inconsistency in an exposure fusion.

    Args:
        frames: The RGB inputs, each of shape (height, width, 3), with values from 0 to 255.
        fused: The result, of the same shape and range.

    Returns:
        The percentage of pixel pairs, a twelfth of the width apart, that have the same color in the
        brightest frame but different colors in `fused`.
    """
    brightest, fractions = max(frames, key=np.mean), []
    for axis in (0, 1):
        min_chroma, chroma_ratio, hue_difference = _compare_pixel_pairs(brightest, axis)
        _, fused_chroma_ratio, fused_hue_difference = _compare_pixel_pairs(fused, axis)
        is_same_in_frame = (min_chroma > 20) & (hue_difference < 10) & (chroma_ratio < 1.5)
        is_different_in_fused = (fused_hue_difference > 20) | (fused_chroma_ratio > 2.5)
        fractions.append((is_same_in_frame & is_different_in_fused).mean())
    return 100 * float(np.mean(fractions))
