"""Noise estimation from a single image.

`measure_noise` estimates the noise as a function of brightness from the most homogeneous regions.
Demosaicing and JPEG compression attenuate the highest frequencies, so it reports the white noise
that would have the same power at middle frequencies.

That estimate is a lower bound. A camera's denoiser and JPEG quantization remove the noise from some
blocks and leave it in others, and noise may vary across the frame. `estimate_white_variance` and
`estimate_unexplained_variance` detect the excess, with one value for each block of 4x4 pixels.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from keras_mmunfold.image.raster_image import RasterImage

NOISE_BLOCK_SIZE = 4  # Block size in pixels for chroma noise and for local noise estimates.
# Two orthonormal columns that are orthogonal to gray.
CHROMA_AXES = (np.array([[1, 0, -1], [1, -2, 1]]).T / np.sqrt([2, 6])).astype(np.float32)

# Sampling.
_OVERVIEW_PIXELS = 2**14
_PATCH_SIZE = 64  # In pixels.
_MAX_PATCH_COUNT = 48
_JPEG_BLOCK_SIZE = 16  # In pixels. Patches are aligned to this grid.

# Global estimates. Energy is measured in regions of 2x2 DCT blocks.
_DCT_SIZE = 8  # In pixels.
_DCT_BASIS = np.cos(np.pi * np.outer(np.arange(_DCT_SIZE), np.arange(_DCT_SIZE) + 0.5) / _DCT_SIZE)
_DCT_BASIS /= np.linalg.norm(_DCT_BASIS, axis=1, keepdims=True)
_FREQUENCIES = np.add.outer(np.arange(_DCT_SIZE), np.arange(_DCT_SIZE)).ravel()
_MID_FREQUENCY_BASIS = np.kron(_DCT_BASIS, _DCT_BASIS)[(_FREQUENCIES >= 3) & (_FREQUENCIES <= 6)].T
_DETRENDED_BASIS = np.kron(_DCT_BASIS, _DCT_BASIS)[_FREQUENCIES >= 2].T  # Omits mean and slopes.
_MIN_REGIONS_PER_BIN = 40
_MAX_BRIGHTNESS_BINS = 8
_CLUSTER_ENERGY_RATIO = 1.35  # Homogeneous regions have at most this multiple of their mean energy.
# Shot noise grows with brightness to the power of 0.5. Faster growth than this is texture.
_MAX_GROWTH_EXPONENT = 0.6
_MEDIAN_ABS_DIFFERENCE = 0.954  # Of two independent standard normal variables.

# Local estimates.
_SECOND_DIFFERENCE = np.array([1, -2, 1], np.float32) / 6**0.5  # Has unit norm.
_CHECKERBOARD_WINDOW = (5, 5)  # In blocks.
_RESIDUAL_WINDOW = (9, 9)  # In blocks. Results on flash/train are the same from 7 to 11.
# Blocks are weighted by 1 / (texture variance + this), so an edge does not hide adjacent noise.
_TEXTURE_OFFSET = 0.5 / 255**2
# Texture variance is at least this fraction of the noisy image's block variance. That preserves
# texture where the guide is defocused. Where the guide is black or saturated, the fraction is 1.
_MIN_TEXTURE_FRACTION = 0.1
_GUIDE_BLACK, _GUIDE_WHITE = 0.02, 0.96  # Block means beyond these have clipped channels.


@dataclass(frozen=True)
class NoiseModel:
    """Noise as a piecewise linear function of brightness, in the image's units.

    Attributes:
        brightness: The knots, in ascending order.
        sigmas: The standard deviation at each knot.
        chroma_sigma: The standard deviation of low-frequency chroma noise, in excess of what white
            noise of `sigmas` contributes to it.
    """

    brightness: np.ndarray
    sigmas: np.ndarray
    chroma_sigma: float = 0.0

    @classmethod
    def from_sigma(cls, sigma: float) -> NoiseModel:
        """Create a model of white noise that is independent of brightness.

        Args:
            sigma: The standard deviation.

        Returns:
            A model with one knot.
        """
        return cls(np.zeros(1), np.array([sigma], float))

    @property
    def median_sigma(self) -> float:
        """The median of `sigmas`."""
        return float(np.median(self.sigmas))

    def compute_sigmas(self, brightness: np.ndarray) -> np.ndarray:
        """Evaluate the model by a 256-entry table, which is much faster than `np.interp`.

        Args:
            brightness: A plane of values in the model's units.

        Returns:
            The float32 standard deviation at each pixel.
        """
        low, high = self.brightness[[0, -1]].tolist()
        table = np.interp(np.linspace(low, high, 256), self.brightness, self.sigmas)
        indices = (brightness - low) * (255 / (high - low + 1e-12)) + 0.5
        return cv2.LUT(indices.clip(0, 255).astype(np.uint8), table.astype(np.float32))

    def to_normalized_units(self, offset: float, scale: float) -> NoiseModel:
        """Convert the model to normalized units.

        Args:
            offset: The value that maps to 0.
            scale: The difference between the values that map to 1 and to 0.

        Returns:
            The noise model of `(image - offset) / scale`.
        """
        return NoiseModel(
            (self.brightness - offset) / scale, self.sigmas / scale, self.chroma_sigma / scale
        )


def _read_floats(image: RasterImage, rows: slice, columns: slice) -> np.ndarray:
    """Read a window as floats, with NaN for nodata."""
    window = image.read_window(rows, columns)
    values = window.pixels.astype(np.result_type(window.pixels, np.float32))
    if window.has_nodata():
        values[window.get_nodata_mask()] = np.nan
    return values


def sample_overview_and_patches(image: RasterImage) -> tuple[np.ndarray, np.ndarray]:
    """Read a representative sample of bounded size.

    Args:
        image: An image of any size. It is read by windows.

    Returns:
        A strided overview of shape (height, width, bands), and up to 48 full-resolution patches of
        shape (count, height, width, bands). Both are floats in the image's units, with NaN for
        nodata.
    """
    size = np.array(image.size)
    stride = max(math.isqrt(int(size.prod()) // _OVERVIEW_PIXELS), 1)
    overview = _read_floats(image, *(slice(0, length, stride) for length in image.size))

    # A mosaic may be mostly nodata or a constant fill value, so patches avoid both.
    bands = np.moveaxis(overview, -1, 0).copy()  # NumPy reduces a short last axis slowly.
    valid_mask = ~np.isnan(bands).all(axis=0)
    usable_mask = valid_mask & (bands != np.roll(bands, 1, axis=2)).any(axis=0)
    rows, columns = np.nonzero(usable_mask if usable_mask.any() else np.ones_like(valid_mask))
    patch_size = np.minimum(size, _PATCH_SIZE)
    tops, lefts = (
        np.minimum(
            np.arange(0, length, stride) // patch_length * patch_length,
            (length - patch_length) // _JPEG_BLOCK_SIZE * _JPEG_BLOCK_SIZE,
        )
        for length, patch_length in zip(size, patch_size, strict=True)
    )
    starts = np.unique(tops[rows] * size[1] + lefts[columns])
    # A golden-ratio sequence selects the patches, because a fixed stride could select one column.
    sort_keys = np.arange(len(starts)) * 0.618034 % 1
    patches = [
        _read_floats(image, slice(top, top + patch_size[0]), slice(left, left + patch_size[1]))
        for start in np.sort(starts[sort_keys.argsort()[:_MAX_PATCH_COUNT]])
        for top, left in [divmod(int(start), image.size[1])]
    ]
    return overview, np.stack(patches)


def _measure_regions(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the mid-frequency energy of each region of 2x2 DCT blocks."""
    patch_count, height, width, band_count = patches.shape
    row_count, column_count = height // (2 * _DCT_SIZE), width // (2 * _DCT_SIZE)
    cropped = patches[:, : 2 * _DCT_SIZE * row_count, : 2 * _DCT_SIZE * column_count]
    shape = patch_count, row_count, 2, _DCT_SIZE, column_count, 2, _DCT_SIZE, band_count
    blocks = cropped.reshape(shape).transpose(0, 1, 4, 7, 2, 5, 3, 6)
    blocks = blocks.astype(np.result_type(patches, np.float32), "C").reshape(-1, _DCT_SIZE**2)
    offsets = blocks[:, :1].copy()
    with np.errstate(over="ignore", invalid="ignore"):
        blocks -= offsets  # A constant block then has an energy of exactly 0.
        # Squares are float64, because the data's units may be anywhere in float32's range.
        coefficients = (blocks @ _MID_FREQUENCY_BASIS.astype(blocks.dtype)).astype(np.float64)
        means = offsets[:, 0] + blocks @ np.full(_DCT_SIZE**2, 1 / _DCT_SIZE**2, blocks.dtype)
        coefficients = coefficients.reshape(-1, 4 * band_count * _MID_FREQUENCY_BASIS.shape[1])
        energies = np.vecdot(coefficients, coefficients) / coefficients.shape[1]
        return means.reshape(-1, 4 * band_count).mean(axis=1, dtype=np.float64), energies


def _select_homogeneous_regions(energies: np.ndarray) -> np.ndarray:
    """Return a mask of the lowest cluster of energies. Texture can only increase an energy."""
    cluster_mean = np.sort(energies)[len(energies) // 20]
    for _ in range(3):
        cluster_mean = energies[energies <= _CLUSTER_ENERGY_RATIO * cluster_mean].mean()
    return energies <= _CLUSTER_ENERGY_RATIO * cluster_mean


def _estimate_sigma_from_differences(patches: np.ndarray) -> float:
    """Estimate the noise from adjacent pixels, for patches with too few complete regions."""
    differences = np.concatenate([np.abs(np.diff(patches, axis=axis)).ravel() for axis in (1, 2)])
    differences = differences[~np.isnan(differences)]
    return np.median(differences) / _MEDIAN_ABS_DIFFERENCE if differences.size else 0.0


def _estimate_chroma_sigma(patches: np.ndarray, white_sigma: float) -> float:
    """Estimate the low-frequency chroma noise that white noise of `white_sigma` cannot explain."""
    patch_count, height, width, band_count = patches.shape
    extent = NOISE_BLOCK_SIZE * _DCT_SIZE
    if band_count != 3 or min(height, width) < extent:
        return 0.0
    cropped = patches[:, : height // extent * extent, : width // extent * extent]
    downsampled = compute_block_means(cropped.reshape(-1, *cropped.shape[2:]))
    blocks = downsampled.reshape(patch_count, -1, _DCT_SIZE, width // extent, _DCT_SIZE, 3)
    coefficients = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(-1, _DCT_SIZE**2) @ _DETRENDED_BASIS
    coefficients = coefficients.reshape(-1, 3, _DETRENDED_BASIS.shape[1])
    chroma, luma = CHROMA_AXES.T @ coefficients, coefficients.mean(axis=1, keepdims=True)
    # Chroma that correlates with luminance is scene content, so it is projected out.
    chroma -= chroma @ luma.mT / (luma @ luma.mT + 1e-300) * luma
    energies = np.square(chroma).mean(axis=(1, 2))
    energies = energies[energies > (0.1 * white_sigma) ** 2]  # Excludes nodata and saturation.
    if len(energies) < 16:
        return 0.0
    variance = energies[_select_homogeneous_regions(energies)].mean()
    return max(variance - (1.5 * white_sigma / NOISE_BLOCK_SIZE) ** 2, 0.0) ** 0.5


def measure_noise(patches: np.ndarray) -> NoiseModel:
    """Estimate the noise as a function of brightness.

    Args:
        patches: An array of shape (count, height, width, bands), with NaN for nodata.

    Returns:
        A model in the units of `patches`.
    """
    brightness, energies = _measure_regions(patches)
    is_valid = np.isfinite(energies)
    if is_valid.sum() < 4:
        return NoiseModel.from_sigma(_estimate_sigma_from_differences(patches.astype(np.float64)))
    is_nonzero = is_valid & (energies > 0)  # Saturated and synthetic regions have no noise.
    indices = np.flatnonzero(is_nonzero if is_nonzero.sum() >= 4 else is_valid)
    bin_count = np.clip(len(indices) // _MIN_REGIONS_PER_BIN, 1, _MAX_BRIGHTNESS_BINS)
    bins = np.array_split(indices[brightness[indices].argsort()], bin_count)
    bins = [members[_select_homogeneous_regions(energies[members])] for members in bins]
    knots = np.array([brightness[members].mean() for members in bins])
    sigmas = np.sqrt([energies[members].mean() for members in bins])

    log_signals = np.log(knots - min(knots[0], 0) + sigmas.min() + 1e-300)
    max_ratios = np.exp(_MAX_GROWTH_EXPONENT * np.abs(np.subtract.outer(log_signals, log_signals)))
    is_unclipped = sigmas >= 0.15 * np.quantile(sigmas, 0.75)
    sigmas = np.minimum(sigmas, (sigmas * max_ratios)[:, is_unclipped].min(axis=1))
    with np.errstate(over="ignore", invalid="ignore"):
        return NoiseModel(knots, sigmas, _estimate_chroma_sigma(patches, float(np.median(sigmas))))


def compute_block_means(image: np.ndarray) -> np.ndarray:
    """Average each block. Partial blocks at the border are completed by reflection.

    Args:
        image: A float array of shape (height, width) or (height, width, channels).

    Returns:
        An array with one pixel for each block. A channel axis of length 1 is dropped.
    """
    bottom, right = (-length % NOISE_BLOCK_SIZE for length in image.shape[:2])
    if bottom or right:
        image = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REFLECT)
    return cv2.resize(
        image, None, fx=1 / NOISE_BLOCK_SIZE, fy=1 / NOISE_BLOCK_SIZE, interpolation=cv2.INTER_AREA
    )


def upsample_blocks(
    blocks: np.ndarray, shape: tuple[int, ...], interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Interpolate block values at the pixels of an image.

    Args:
        blocks: An array with one pixel for each block.
        shape: The image's shape, of which the height and the width are used.
        interpolation: A `cv2.INTER_*` flag.

    Returns:
        An array of that height and width. A channel axis of length 1 is dropped.
    """
    pixels = cv2.resize(
        blocks, None, fx=NOISE_BLOCK_SIZE, fy=NOISE_BLOCK_SIZE, interpolation=interpolation
    )
    return pixels[: shape[0], : shape[1]]


def average_channels(image: np.ndarray) -> np.ndarray:
    """Compute the unweighted mean of the channels.

    Args:
        image: A float32 array of shape (height, width, channels).

    Returns:
        A newly allocated array of shape (height, width).
    """
    return cv2.transform(image, np.full((1, image.shape[-1]), 1 / image.shape[-1], np.float32))


def compute_block_moments(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute block statistics of the channel mean.

    Args:
        image: A float32 array of shape (height, width, channels).

    Returns:
        Two planes with one pixel for each block: the mean and the variance.
    """
    gray = average_channels(image)
    mean = compute_block_means(gray)
    return mean, np.maximum(compute_block_means(np.square(gray, out=gray)) - mean * mean, 0)


def estimate_white_variance(noisy: np.ndarray) -> np.ndarray:
    """Estimate white noise from the response to a checkerboard at the Nyquist frequency.

    Args:
        noisy: A float32 array of shape (height, width, channels). The estimate uses the chroma of
            an RGB image, and otherwise the first channel.

    Returns:
        A plane with the noise variance of each block.
    """
    is_rgb = noisy.shape[-1] == 3
    plane = cv2.transform(noisy, _SECOND_DIFFERENCE[None]) if is_rgb else noisy[..., 0]
    response = cv2.sepFilter2D(plane, -1, _SECOND_DIFFERENCE, _SECOND_DIFFERENCE)
    magnitude = compute_block_means(np.abs(response, out=response))
    return np.square(cv2.blur(magnitude, _CHECKERBOARD_WINDOW)) * (np.pi / 2)


def estimate_unexplained_variance(
    residual_energy: np.ndarray, noisy_variance: np.ndarray, guide: np.ndarray
) -> np.ndarray:
    """Estimate noise of any spectrum as the residual energy in excess of the guide's texture.

    Scene texture appears in both images and noise in only one, so energy that the network removes
    where the guide is flat is noise.

    Args:
        residual_energy: Each block's mean square of the network's input minus its output.
        noisy_variance: Each block's variance in the network's input.
        guide: The guide at full resolution, from 0 to 1.

    Returns:
        A plane with the noise variance of each block.
    """
    guide_mean, guide_variance = compute_block_moments(guide)
    is_clipped = (guide_mean < _GUIDE_BLACK) | (guide_mean > _GUIDE_WHITE)
    minimum = np.where(is_clipped, noisy_variance, _MIN_TEXTURE_FRACTION * noisy_variance)
    texture_variance = np.maximum(guide_variance, minimum)
    weights = 1 / (texture_variance + _TEXTURE_OFFSET)
    excess = cv2.blur(weights * (residual_energy - texture_variance), _RESIDUAL_WINDOW)
    return np.maximum(excess / cv2.blur(weights, _RESIDUAL_WINDOW), 0)
