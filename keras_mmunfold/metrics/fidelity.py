"""Metrics that compare a result with its ground truth, or with the images it was computed from."""

import cv2
import numpy as np

_STUDIO_LUMA_WEIGHTS = np.array([65.481, 128.553, 24.966]) / 255  # ITU-R BT.601.
_QUALITY_BLOCK_SIZE = 32  # In pixels, as in the pansharpening toolbox of Vivone et al.


def compute_rmse(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Compute the root mean square error in float64.

    Args:
        ground_truth: An array of any shape and numeric dtype.
        result: An array that broadcasts against it.

    Returns:
        The error, in the arrays' units.
    """
    return float(np.sqrt(np.mean(np.square(np.subtract(ground_truth, result, dtype=np.float64)))))


def compute_psnr(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Compute the peak signal-to-noise ratio.

    Args:
        ground_truth: An array of any shape, with a peak value of 1.
        result: An array that broadcasts against it.

    Returns:
        The ratio in dB, at most 200.
    """
    return float(-20 * np.log10(max(compute_rmse(ground_truth, result), 1e-10)))


def compute_luma_psnr(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Compute the PSNR of studio-range luma, which the paper reports for denoising.

    Args:
        ground_truth: An array of shape (height, width, 1 or 3), with a peak value of 1.
        result: An array of the same shape.

    Returns:
        The ratio in dB.
    """
    is_rgb = ground_truth.shape[-1] == 3
    weights = _STUDIO_LUMA_WEIGHTS if is_rgb else _STUDIO_LUMA_WEIGHTS.sum(keepdims=True)
    return compute_psnr(ground_truth @ weights, result @ weights)


def compute_sam(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Compute the spectral angle mapper (SAM).

    Args:
        ground_truth: An array of shape (height, width, bands).
        result: An array of the same shape.

    Returns:
        The mean angle in degrees, over the pixels at which neither spectrum is zero.
    """
    ground_truth, result = np.asarray(ground_truth, np.float64), np.asarray(result, np.float64)
    norms = np.linalg.norm(ground_truth, axis=-1) * np.linalg.norm(result, axis=-1)
    cosines = (ground_truth * result).sum(axis=-1)[norms > 0] / norms[norms > 0]
    return float(np.degrees(np.arccos(cosines.clip(-1, 1))).mean())


def compute_ergas(ground_truth: np.ndarray, result: np.ndarray, ratio: float) -> float:
    """Compute Wald's ERGAS. Bands whose mean is zero are omitted.

    Args:
        ground_truth: An array of shape (height, width, bands).
        result: An array of the same shape.
        ratio: The upsampling factor.

    Returns:
        `100 / ratio` times the root mean square, over bands, of the RMSE divided by the mean.
    """
    ground_truth, result = (
        np.asarray(image, np.float64).reshape(-1, image.shape[-1])
        for image in (ground_truth, result)
    )
    errors, means = np.square(result - ground_truth).mean(axis=0), ground_truth.mean(axis=0)
    return float(100 / ratio * np.sqrt(np.mean(errors[means != 0] / means[means != 0] ** 2)))


def compute_local_mean(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Compute the weighted mean of every window that lies entirely inside a plane.

    Args:
        plane: An array of shape (height, width).
        kernel: The 1-D weights, of odd length, which are applied along both axes.

    Returns:
        A float64 plane that is shorter by `len(kernel) - 1` along each axis.
    """
    radius = len(kernel) // 2
    valid = slice(radius, -radius or None)
    return cv2.sepFilter2D(plane, cv2.CV_64F, kernel, kernel)[valid, valid]


def _compute_covariance(mean_product: np.ndarray, product_of_means: np.ndarray) -> np.ndarray:
    """Subtract the moments, giving exactly 0 in constant windows instead of a rounding error."""
    covariance = mean_product - product_of_means
    covariance[np.abs(covariance) <= 1e-13 * np.abs(mean_product)] = 0
    return covariance


def compute_local_variance(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Compute the weighted variance of every window that lies entirely inside a plane.

    Args:
        plane: A float64 array of shape (height, width).
        kernel: The 1-D weights, of odd length, which are applied along both axes.

    Returns:
        A float64 plane that is shorter by `len(kernel) - 1` along each axis.
    """
    return _compute_covariance(
        compute_local_mean(plane * plane, kernel), compute_local_mean(plane, kernel) ** 2
    )


def compute_ssim_map(
    a: np.ndarray, b: np.ndarray, window_size: int, c1: float, c2: float
) -> np.ndarray:
    """Compute the local SSIM in Gaussian windows with a sigma of 1.5 pixels.

    Args:
        a: A float64 array of shape (height, width).
        b: A float64 array of the same shape.
        window_size: The window's odd height and width, in pixels.
        c1: The constant that stabilizes the luminance term.
        c2: The constant that stabilizes the contrast and structure term.

    Returns:
        A float64 plane that is shorter by `window_size - 1` along each axis.
    """
    kernel = cv2.getGaussianKernel(window_size, 1.5)
    mean_a, mean_b = compute_local_mean(a, kernel), compute_local_mean(b, kernel)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance = _compute_covariance(compute_local_mean(a * b, kernel), product)
    variance_sum = _compute_covariance(compute_local_mean(a * a + b * b, kernel), squares)
    return (2 * product + c1) / (squares + c1) * (2 * covariance + c2) / (variance_sum + c2)


def compute_ssim(ground_truth: np.ndarray, result: np.ndarray) -> float:
    """Compute the SSIM of Wang et al., with an 11x11 window unless the image is smaller.

    Args:
        ground_truth: An array of shape (height, width, channels), with a peak value of 1.
        result: An array of the same shape.

    Returns:
        The mean over pixels and channels, at most 1.
    """
    window_size = min(11, (min(ground_truth.shape[:2]) - 1) | 1)
    planes = (
        np.ascontiguousarray(np.moveaxis(image, -1, 0), np.float64)
        for image in (ground_truth, result)
    )
    scores = [
        compute_ssim_map(a, b, window_size, 1e-4, 9e-4).mean() for a, b in zip(*planes, strict=True)
    ]
    return float(np.mean(scores))


def _compute_block_moments(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and covariance matrices of both images' bands in each block without NaN."""
    image = np.dstack([first, second])
    size = min(_QUALITY_BLOCK_SIZE, *image.shape[:2])
    row_count, column_count = (length // size for length in image.shape[:2])
    cropped = image[: row_count * size, : column_count * size]
    blocks = cropped.reshape(row_count, size, column_count, size, -1).swapaxes(1, 2)
    blocks = blocks.reshape(row_count * column_count, size * size, -1)
    blocks = blocks[np.isfinite(blocks).all(axis=(1, 2))].astype(np.float64)
    means = blocks.mean(axis=1)
    blocks -= means[:, None]
    return means, blocks.mT @ blocks / size**2


def _compute_similarity(product: np.ndarray, sum_of_squares: np.ndarray) -> np.ndarray:
    """Return 2 * product / sum_of_squares, which is 1 for two zeros."""
    return np.divide(2 * product, sum_of_squares, np.ones_like(product), where=sum_of_squares > 0)


def _average_blocks(scores: np.ndarray) -> float:
    return float(scores.mean()) if scores.size else np.nan


def _compute_q_index(first: np.ndarray, second: np.ndarray) -> float:
    """Compute the universal image quality index of two planes, averaged over blocks."""
    means, covariances = _compute_block_moments(first, second)
    structure = _compute_similarity(covariances[:, 0, 1], np.linalg.trace(covariances))
    luminance = _compute_similarity(means.prod(axis=1), np.square(means).sum(axis=1))
    return _average_blocks(structure * luminance)


def _build_product_signs(dimension: int) -> np.ndarray:
    """Return s, with e[i] conj(e[j]) = s[i, j] e[i ^ j] in a Cayley-Dickson algebra."""
    signs, conjugation = np.ones((1, 1)), np.ones(1)
    while len(signs) < dimension:  # (a, b) (c, d) = (a c - conj(d) b, d a + b conj(c))
        signs = np.block([[signs, signs.T], [signs * conjugation, -signs.T * conjugation]])
        conjugation = np.r_[conjugation, -np.ones(len(conjugation))]
    return signs * conjugation


def compute_q2n(reference: np.ndarray, result: np.ndarray) -> float:
    """Compute Garzelli and Nencini's Q2n, which treats each spectrum as a hypercomplex number.

    In each 32x32 block, both images are scaled so that each reference band has a mean and a
    standard deviation of 1. Incomplete blocks and those with NaN are omitted.

    Args:
        reference: An array of shape (height, width, bands).
        result: An array of the same shape.

    Returns:
        The mean over blocks, from 0 to 1, or NaN if no block remains.
    """
    means, covariances = _compute_block_moments(reference, result)
    band_count = reference.shape[-1]
    signs, bands = _build_product_signs(band_count), np.arange(band_count)
    scales = np.maximum(np.sqrt(covariances[:, bands, bands]), 1e-8)
    covariances /= np.tile(scales, 2)[:, None] * np.tile(scales, 2)[..., None]
    covariance = np.zeros((len(means), len(signs)))
    for band in bands:
        covariance[:, band ^ bands] += signs[band, bands] * covariances[:, band, band_count:]
    structure = _compute_similarity(
        np.linalg.norm(covariance, axis=1), np.linalg.trace(covariances)
    )
    # The bands that pad the count to a power of two have a normalized mean of 1 in both images.
    result_means = 1 + (means[:, band_count:] - means[:, :band_count]) / scales
    energy = np.square(result_means).sum(axis=1) + len(signs) - band_count
    luminance = _compute_similarity(np.sqrt(len(signs) * energy), len(signs) + energy)
    return _average_blocks(structure * luminance)


def compute_spatial_distortion(
    result: np.ndarray, guide: np.ndarray, lowpass_target: np.ndarray, lowpass_guide: np.ndarray
) -> float:
    """Compute D_s: how much sharpening changes each band's similarity to the panchromatic band.

    Args:
        result: The sharpened image, of shape (height, width, bands). Blocks with NaN are omitted.
        guide: The panchromatic image for each band, of the same shape and in the same units.
        lowpass_target: The upsampled target, of the same shape.
        lowpass_guide: `guide`, downsampled to the target's size and upsampled again.

    Returns:
        The mean absolute difference of the universal image quality indices. 0 is best.
    """
    differences = [
        _compute_q_index(result[..., band], guide[..., band])
        - _compute_q_index(lowpass_target[..., band], lowpass_guide[..., band])
        for band in range(result.shape[-1])
    ]
    return float(np.mean(np.abs(differences)))
