"""Conversion between an image's units and the range [0, 1] on which the networks are trained."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_mmunfold.image.resampling import ensure_channel_axis, halve_image

_Tensor = Any  # A NumPy array or a Keras tensor.

_CHUNK_VALUE_COUNT = 2**18  # A chunk of this many values fits in the CPU cache.
_SAMPLE_PIXEL_COUNT = 2**14  # Enough to estimate a value range.
_RANGE_MARGIN = 0.1  # In normalized units. The networks are reliable this far outside [0, 1].
_NOISE_TAIL_SIGMAS = 5.0  # The largest expected noise amplitude, in standard deviations.


def get_full_scale(dtype: np.dtype) -> float:
    """Get the nominal white level of a dtype.

    Args:
        dtype: An integer or float dtype.

    Returns:
        The maximum of an integer dtype, or 1 for floats.
    """
    return float(np.iinfo(dtype).max) if dtype.kind in "ui" else 1.0


def normalize_pixels(pixels: np.ndarray) -> np.ndarray:
    """Divide pixels by the full scale of their dtype.

    Args:
        pixels: Integer or float array.

    Returns:
        float32 array of the same shape.
    """
    return ValueRange(0.0, get_full_scale(pixels.dtype)).normalize(pixels)


def saturate_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast floats, rounding and saturating for an integer dtype.

    Args:
        values: Float array with at least one axis.
        dtype: Output dtype.

    Returns:
        An array of the same shape, which may be `values` itself.
    """
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    output = np.empty(values.shape, dtype)
    step = max(_CHUNK_VALUE_COUNT * len(values) // max(values.size, 1), 1)
    for start in range(0, len(values), step):
        rounded = np.rint(values[start : start + step])
        output[start : start + step] = np.clip(rounded, limits.min, limits.max, out=rounded)
    return output


@dataclass(frozen=True)
class ValueRange:
    """An affine mapping between an image's units and [0, 1].

    Attributes:
        offset: The value that maps to 0.
        scale: The difference that maps to 1. It is 0 for a constant image.
    """

    offset: float
    scale: float

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Map pixels to the normalized range, without clipping.

        Args:
            pixels: Array in the image's units.

        Returns:
            float32 array of the same shape, which may be `pixels` itself.
        """
        if self.offset:
            pixels = pixels - np.result_type(pixels, np.float32).type(self.offset)
        if self.scale in (0, 1):
            return np.asarray(pixels, np.float32)
        return np.multiply(pixels, 1 / self.scale, dtype=np.float32)

    def denormalize(self, normalized: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Map normalized values back to the image's units.

        Args:
            normalized: Float array.
            dtype: Output dtype. Integers are rounded and saturated.

        Returns:
            An array of the same shape.
        """
        values = np.multiply(normalized, self.scale, dtype=np.result_type(dtype, np.float32))
        values += self.offset
        return saturate_cast(values, dtype)


def get_sample_stride(size: tuple[int, ...]) -> int:
    """Choose a subsampling that leaves enough pixels to estimate a value range.

    Args:
        size: (height, width, ...) of the image.

    Returns:
        The stride of both rows and columns, at least 1.
    """
    return max(int(np.sqrt(size[0] * size[1] / _SAMPLE_PIXEL_COUNT)), 1)


def _compute_trimmed_range(pixels: np.ndarray, nodata: float | None) -> tuple[float, float]:
    """Compute the minimum and maximum of the valid values, excluding hot and dead pixels."""
    step = get_sample_stride(pixels.shape)
    for values, trim_fraction in ((pixels[::step, ::step], 0.002), (pixels, 0.0)):
        values = values.ravel()
        if values.dtype.kind == "f" or nodata is not None:
            values = values[
                np.isfinite(values) & (values != (np.nan if nodata is None else nodata))
            ]
        if not values.size:
            continue
        if trim_fraction:
            values = np.sort(values.astype(np.result_type(values, np.float32)))
            trim_count = round(trim_fraction * values.size)
            values = values[[trim_count, -1 - trim_count]]
        low, high = float(values.min()), float(values.max())
        if low < high or not trim_fraction:
            return low, high
    return 0.0, 0.0


def estimate_measurement_range(pixels: np.ndarray) -> ValueRange:
    """Estimate the range of data with an arbitrary zero, equivariantly to a change of units.

    Args:
        pixels: (height, width, ...) array. Non-finite values are ignored.

    Returns:
        The range from the 0.2th to the 99.8th percentile, or the full range if those are equal.
    """
    low, high = _compute_trimmed_range(pixels, None)
    return ValueRange(low, high - low)


def estimate_photo_range(
    pixels: np.ndarray, nodata: float | None = None, headroom: float = 1.25
) -> ValueRange:
    """Estimate the range of a photograph, preserving its black level and a normal exposure.

    Data that is far darker or brighter than its dtype suggests, such as 12 bits stored in 16, is
    scaled by a power of two. Data far from zero, such as kelvin, is stretched to its own range.

    Args:
        pixels: (height, width) or (height, width, bands) array.
        nodata: A value to ignore, in addition to non-finite values.
        headroom: The largest multiple of full scale that is still a normal exposure.

    Returns:
        The range that maps to [0, 1].
    """
    low, high = _compute_trimmed_range(pixels, nodata)
    full_scale = get_full_scale(pixels.dtype)
    if 0.25 * full_scale <= high <= headroom * full_scale and low > -full_scale:
        return ValueRange(0.0, full_scale)
    if not -0.7 * high < low < 0.6 * high:
        if nodata is None and min(pixels.shape[:2]) >= 32:
            # Noise extends below the black level, so estimate that from 4x4 block means.
            block_means = halve_image(halve_image(ensure_channel_axis(pixels)))
            black_level, _ = _compute_trimmed_range(block_means.min(axis=-1), None)
            low = black_level if low < black_level < high else low
        return ValueRange(low, high - low)
    return ValueRange(0.0, full_scale * 2.0 ** np.ceil(np.log2(high / full_scale) - 0.01))


def clip_to_noise_range(noisy: _Tensor, sigma: _Tensor, xp: Any) -> _Tensor:
    """Clip lamps, stars and stuck pixels to the range on which the denoisers were trained.

    Args:
        noisy: Normalized pixels, with black at 0 and white at 1.
        sigma: Standard deviation of the noise in the same units, broadcastable to `noisy`.
        xp: NumPy or `keras.ops`, so that the Keras layer and `denoise` share this function.

    Returns:
        The pixels, clipped to [0, 1] plus a margin for noise.
    """
    margin = _RANGE_MARGIN + _NOISE_TAIL_SIGMAS * sigma
    return xp.minimum(xp.maximum(noisy, 0.0 - margin), 1.0 + margin)


def compute_outlier_gain(residual: _Tensor, sigma: _Tensor, xp: Any) -> _Tensor:
    """Compute the fraction of a denoiser's residual that is plausibly noise.

    Args:
        residual: The denoiser's input minus its output.
        sigma: Standard deviation of the noise in the same units, broadcastable to `residual`.
        xp: NumPy or `keras.ops`.

    Returns:
        1 for residuals of up to 5 sigma, falling linearly to 0 at 7 sigma.
    """
    return xp.clip(3.5 - 0.5 * xp.abs(residual) / sigma, 0.0, 1.0)
