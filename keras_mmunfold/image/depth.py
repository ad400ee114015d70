"""Filters for float32 depth maps that are normalized so that most values lie in [0, 1]."""

from itertools import product

import cv2
import numpy as np

# In normalized depth. A smaller range within a 5x5 window is not a discontinuity.
DISCONTINUITY_THRESHOLD = 16 / 255
# Cost weights of a snapping candidate's slope, and of its distance in pixels.
_SLOPE_COST, _DISTANCE_COST = 2.0, 0.02
_CHECKERBOARD = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6  # Has unit norm.
_HIGHPASS = (np.diag([0, 1, 0]) - np.outer([1, 2, 1], [1, 2, 1]) / 16).astype(np.float32)
_HALF_NORMAL_QUARTILE = 0.3186  # The lower quartile of |x| for a standard normal x.


def compute_morphological_gradient(depth: np.ndarray, kernel_size: int = 5) -> np.ndarray:
    """Compute the local maximum minus the local minimum.

    Args:
        depth: (height, width) depth map.
        kernel_size: Width of the square window, in pixels.

    Returns:
        (height, width) local range, in the units of `depth`.
    """
    return cv2.morphologyEx(
        depth, cv2.MORPH_GRADIENT, np.ones((kernel_size, kernel_size), np.uint8)
    )


def remove_block_artifacts(depth: np.ndarray, range_sigma: float) -> np.ndarray:
    """Remove a network's low-amplitude block artifacts with a bilateral filter.

    Args:
        depth: (height, width) depth map.
        range_sigma: Amplitude of the artifacts, in depth units. Larger edges are preserved.

    Returns:
        The filtered depth map.
    """
    return cv2.bilateralFilter(depth, 5, range_sigma, 1.5)


def estimate_noise_sigma(depth: np.ndarray) -> float:
    """Estimate white noise from the lower quartile of the response to a 3x3 checkerboard.

    Args:
        depth: (height, width) depth map.

    Returns:
        The standard deviation in depth units, or 0 if the map is smaller than 3x3.
    """
    coefficients = cv2.filter2D(depth, -1, _CHECKERBOARD)[1:-1, 1:-1]
    quartile = np.quantile(np.abs(coefficients), 0.25) if coefficients.size else 0.0
    return float(quartile) / _HALF_NORMAL_QUARTILE


def suppress_noise(depth: np.ndarray, sigma: float) -> np.ndarray:
    """Wiener-filter the high-pass component. Planar surfaces are unchanged.

    Args:
        depth: (height, width) depth map.
        sigma: Standard deviation of the white noise, in depth units.

    Returns:
        The filtered depth map.
    """
    padded = np.pad(depth, 1, "reflect", reflect_type="odd")
    highpass = cv2.filter2D(padded, -1, _HIGHPASS)[1:-1, 1:-1]
    noise_energy = float(np.square(_HIGHPASS).sum()) * sigma**2
    energy = cv2.blur(highpass * highpass, (3, 3))
    return depth - highpass * np.minimum(noise_energy / (np.abs(energy) + 1e-12), 1)


def snap_depth_edges(depth: np.ndarray, radius: int = 2) -> np.ndarray:
    """Give each flying pixel at a discontinuity the closest depth of a neighboring surface.

    A pixel is on a surface if the slope beside it is near zero. A steep plane has no such pixels,
    so it is unchanged.

    Args:
        depth: (height, width) depth map.
        radius: Search radius, in pixels.

    Returns:
        A copy of `depth` with the flying pixels replaced.
    """
    padded = np.pad(depth, radius + 1, "reflect", reflect_type="odd")
    slope = np.zeros_like(padded)
    for plane, output in ((padded, slope), (padded.T, slope.T)):
        difference = np.abs(np.diff(plane, axis=0))
        np.maximum(output[1:-1], np.minimum(difference[1:], difference[:-1]), out=output[1:-1])
    inner = slice(radius + 1, -radius - 1)
    local_range = compute_morphological_gradient(depth, 2 * radius + 1)
    is_flying = (compute_morphological_gradient(depth) > 0.3 * DISCONTINUITY_THRESHOLD) & (
        slope[inner, inner] > 0.1 * local_range / radius
    )
    rows, columns = np.nonzero(is_flying)
    pixel_depth, edge_height = depth[rows, columns], local_range[rows, columns]
    best, min_cost = pixel_depth, np.full(len(pixel_depth), np.inf, np.float32)
    offsets = sorted({round(radius * fraction) for fraction in (-1, -0.5, -0.25, 0, 0.25, 0.5, 1)})
    for y, x in product(offsets, offsets):
        neighbors = rows + radius + 1 + y, columns + radius + 1 + x
        deviation = (
            np.abs(padded[neighbors] - pixel_depth) + _SLOPE_COST * radius * slope[neighbors]
        )
        cost = deviation / edge_height + _DISTANCE_COST * np.hypot(y, x)
        best, min_cost = (
            np.where(cost < min_cost, padded[neighbors], best),
            np.minimum(cost, min_cost),
        )
    result = depth.copy()
    result[rows, columns] = best
    return result
