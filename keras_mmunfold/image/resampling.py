"""Resizing, warping, PSF sampling and channel conversion of (height, width, channels) images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from PIL import Image

LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # BT.601 weights of R, G and B.
# Optical blur, Pillow's antialiased bicubic, block means, and OpenCV's cubic, which aliases.
PSF_NAMES = ("gaussian", "bicubic", "box", "cubic")

_STRIP_LENGTH = 48  # In pixels. A banded matrix is multiplied in strips of about this length.
_NEGLIGIBLE_WEIGHT = 1e-5  # The band of a matrix ends at smaller weights than this.
_MIN_BATCHED_CHANNELS = 8  # From here, one matrix product per row is faster than a transposition.
_MAX_THREE_TAP_VARIANCE = 0.6  # In squared pixels. Beyond it, the center tap is hardly the largest.
_MIN_SAMPLED_SIGMA = 0.6  # In pixels. A narrower Gaussian is undersampled by the pixel grid.
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


def ensure_channel_axis(image: np.ndarray) -> np.ndarray:
    """Add the channel axis that OpenCV drops from single-channel images.

    Args:
        image: (height, width) or (height, width, channels) array.

    Returns:
        A (height, width, channels) view.
    """
    return image[..., None] if image.ndim == 2 else image


def squeeze_channel_axis(image: np.ndarray) -> np.ndarray:
    """Remove a channel axis of length 1.

    Args:
        image: (height, width, channels) array.

    Returns:
        A (height, width) view for one channel, and otherwise `image`.
    """
    return image[..., 0] if image.shape[-1] == 1 else image


def resize_image(image: np.ndarray, size: tuple[int, ...], sampling: str = "bicubic") -> np.ndarray:
    """Resize with antialiasing, using Pillow.

    Args:
        image: (height, width, channels) array.
        size: Output (height, width, ...).
        sampling: Name of a `PIL.Image.Resampling` filter.

    Returns:
        The float32 image, or `image` itself if it already has that size.
    """
    if image.shape[:2] == size[:2]:
        return image
    method = Image.Resampling[sampling.upper()]
    bands = [
        Image.fromarray(np.ascontiguousarray(band, np.float32)) for band in image.transpose(2, 0, 1)
    ]
    return np.stack(
        [np.asarray(band.resize((size[1], size[0]), method)) for band in bands], axis=-1
    )


def interpolate_image(
    image: np.ndarray, size: Sequence[int], method: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Resize using OpenCV, which is faster than `resize_image` but does not antialias.

    Args:
        image: (height, width) or (height, width, channels) array.
        size: Output (height, width, ...).
        method: OpenCV interpolation flag.

    Returns:
        The resized image, with the same dtype and number of axes.
    """
    if image.shape[:2] == tuple(size[:2]):
        return image
    resized = cv2.resize(image, (size[1], size[0]), interpolation=method)
    return resized.reshape(*size[:2], *image.shape[2:])


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian low-pass filter.

    Args:
        image: (height, width) or (height, width, channels) array.
        sigma: Standard deviation in pixels. 0 returns `image` itself.

    Returns:
        The filtered image, with the same shape.
    """
    return cv2.GaussianBlur(image, (0, 0), sigma).reshape(image.shape) if sigma else image


def apply_blur_and_shift(image: np.ndarray, variance: float, x: float, y: float) -> np.ndarray:
    """Blur or sharpen slightly, and shift by a fraction of a pixel, with three taps on each axis.

    Args:
        image: A float32 array of shape (height, width) or (height, width, bands).
        variance: Of the blur, in squared pixels, up to 0.6. A negative value sharpens.
        x: The rightward offset of the sampling positions, in pixels.
        y: The downward offset.

    Returns:
        An array of the same shape, or `image` itself if all parameters are 0. The outermost pixels
        are unchanged, because a PSF that replicates the border would magnify any change there.
    """
    if not (variance or x or y):
        return image
    variance = min(variance, _MAX_THREE_TAP_VARIANCE)
    x_kernel, y_kernel = (
        np.array([(variance - shift) / 2, 1 - variance, (variance + shift) / 2], np.float32)
        for shift in (x, y)
    )
    filtered = cv2.sepFilter2D(image, -1, x_kernel, y_kernel).reshape(image.shape)
    filtered[[0, -1]], filtered[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return filtered


def apply_guided_filter(
    plane: np.ndarray, guide: np.ndarray, size: int, ridge: float
) -> np.ndarray:
    """Apply the guided filter of He et al., which makes a plane locally linear in its guide.

    Args:
        plane: A float32 array of shape (height, width).
        guide: An array of the same shape.
        size: The height and width of the windows, in pixels.
        ridge: The variance of `guide` below which a window is smoothed.

    Returns:
        The filtered plane.
    """
    average = partial(cv2.blur, ksize=(size, size))
    plane_mean, guide_mean = average(plane), average(guide)
    slopes = average(plane * guide) - plane_mean * guide_mean
    slopes /= average(guide * guide) - guide_mean * guide_mean + ridge
    return average(slopes) * guide + average(plane_mean - slopes * guide_mean)


def apply_channel_matrix(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Multiply each pixel by a matrix, as a 1x1 convolution does.

    Args:
        image: (height, width, input channels) float array.
        matrix: (input channels, output channels) weights.

    Returns:
        (height, width, output channels) array.
    """
    if max(matrix.shape) <= 4:  # OpenCV is faster than BLAS for up to 4 channels.
        return ensure_channel_axis(cv2.transform(image, matrix.T))
    return (image.reshape(-1, len(matrix)) @ matrix).reshape(*image.shape[:2], -1)


def compute_luminance(image: np.ndarray) -> np.ndarray:
    """Compute the luma of RGB, or the mean of any other number of channels.

    Args:
        image: (height, width, channels) array.

    Returns:
        (height, width, 1) array.
    """
    if image.shape[-1] == 1:
        return image
    if image.shape[-1] == 3:
        return cv2.transform(image, LUMINANCE[None])[..., None]
    return image.mean(axis=-1, keepdims=True)


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert to three channels.

    Args:
        image: (height, width, channels) array.

    Returns:
        `image` itself if it has three channels, and otherwise its luminance in all three.
    """
    return (
        image
        if image.shape[-1] == 3
        else cv2.cvtColor(compute_luminance(image), cv2.COLOR_GRAY2RGB)
    )


def warp_image(
    image: np.ndarray, matrix: np.ndarray, size: tuple[int, ...] | None = None
) -> np.ndarray:
    """Apply an affine or projective warp with cubic interpolation, replicating the border.

    Args:
        image: (height, width) or (height, width, channels) array.
        matrix: 2x3 or 3x3 transform from an output pixel (x, y, 1) to coordinates in `image`.
        size: Output (height, width, ...). None keeps the size.

    Returns:
        (height, width, channels) array.
    """
    height, width = (size or image.shape)[:2]
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    if image.ndim == 3 and image.shape[-1] > 4:  # OpenCV's channel limit for interpolation.
        return np.dstack(
            [warp_image(image[..., k : k + 4], matrix, size) for k in range(0, image.shape[-1], 4)]
        )
    options = (width, height), None, flags, cv2.BORDER_REPLICATE
    if matrix[2:, :2].any():
        return ensure_channel_axis(cv2.warpPerspective(image, matrix, *options))
    return ensure_channel_axis(cv2.warpAffine(image, matrix[:2], *options))


def make_translation(x: float, y: float) -> np.ndarray:
    """Build a translation matrix.

    Args:
        x: Rightward offset, in pixels.
        y: Downward offset, in pixels.

    Returns:
        2x3 float64 matrix.
    """
    return np.array([[1, 0, x], [0, 1, y]], np.float64)


def make_resize_matrix(size: tuple[int, ...], source_size: tuple[int, ...]) -> np.ndarray:
    """Build the transform with which `warp_image` resizes an image.

    Args:
        size: Output (height, width, ...).
        source_size: Input (height, width, ...).

    Returns:
        2x3 matrix from output to input pixel centers.
    """
    y, x = source_size[0] / size[0], source_size[1] / size[1]
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])


def to_opencv_dtype(image: np.ndarray) -> np.ndarray:
    """Convert to a dtype that every OpenCV function supports.

    Args:
        image: Array of any numeric dtype.

    Returns:
        `image` itself if it is uint8 or uint16, and otherwise its values as float32.
    """
    return image if image.dtype in (np.uint8, np.uint16) else image.astype(np.float32, copy=False)


def halve_image(image: np.ndarray) -> np.ndarray:
    """Downsample by averaging 2x2 blocks. An odd last row or column is dropped.

    Args:
        image: (height, width, channels) array.

    Returns:
        RGB for three channels, and otherwise one channel of luminance.
    """
    height, width = image.shape[0] // 2, image.shape[1] // 2
    even = to_opencv_dtype(image[: 2 * height, : 2 * width])
    even = even if even.shape[-1] == 3 else to_opencv_dtype(compute_luminance(even))
    return ensure_channel_axis(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA))


def evaluate_keys_kernel(x: np.ndarray, a: float = -0.5) -> np.ndarray:
    """Evaluate Keys's cubic convolution kernel.

    Args:
        x: Distances from the center, in samples.
        a: The kernel's parameter: -0.5 in Pillow, and -0.75 in OpenCV.

    Returns:
        Weights with the shape of `x`.
    """
    x = np.minimum(np.abs(x), 2)
    return np.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))


def _evaluate_lanczos_kernel(x: np.ndarray) -> np.ndarray:
    """Evaluate the four-lobe Lanczos kernel."""
    return np.sinc(x) * np.sinc(np.minimum(np.abs(x) / 4, 1))


def shift_subpixel(image: np.ndarray, x: float, y: float) -> np.ndarray:
    """Shift with a Lanczos kernel, since a cubic has a phase error at high frequencies.

    Args:
        image: (height, width) or (height, width, channels) array.
        x: Rightward offset of the sampling positions, as a fraction of a pixel.
        y: Downward offset of the sampling positions, as a fraction of a pixel.

    Returns:
        The resampled image, with the same shape.
    """
    x_kernel, y_kernel = (_evaluate_lanczos_kernel(np.arange(-4, 5) - offset) for offset in (x, y))
    shifted = cv2.sepFilter2D(
        image,
        -1,
        x_kernel / x_kernel.sum(),
        y_kernel / y_kernel.sum(),
        borderType=cv2.BORDER_REPLICATE,
    )
    return shifted.reshape(image.shape)


def convert_mtf_to_sigma(mtf_at_nyquist: float) -> float:
    """Convert a Gaussian PSF's MTF to its width.

    Args:
        mtf_at_nyquist: Gain at the samples' Nyquist frequency, in (0, 1].

    Returns:
        The standard deviation, in samples.
    """
    return float(np.sqrt(-2 * np.log(mtf_at_nyquist)) / np.pi)


def convert_sigma_to_mtf(sigma: float) -> float:
    """Convert a Gaussian PSF's width to its MTF.

    Args:
        sigma: Standard deviation, in samples.

    Returns:
        The gain at the samples' Nyquist frequency.
    """
    return float(np.exp(-0.5 * (np.pi * sigma) ** 2))


@dataclass(frozen=True)
class PSF:
    """A sensor's separable point spread function.

    Attributes:
        name: The kernel, one of `PSF_NAMES`.
        mtf_at_nyquist: The gain of a "gaussian" kernel at the samples' Nyquist frequency.
        offset: The (x, y) displacement of the kernel from its sample's center, in samples. It
            models the misregistration of one band against the others.
        sharpening: The weight s of a filter [-s, 1 + 2 s, -s] on the samples of a "gaussian"
            kernel, such as a satellite product's MTF compensation. `mtf_at_nyquist` includes it.
    """

    name: str = "bicubic"
    mtf_at_nyquist: float = 1.0
    offset: tuple[float, float] = (0.0, 0.0)
    sharpening: float = 0.0

    @classmethod
    def from_sigma(cls, sigma: float, sharpening: float = 0.0) -> PSF:
        """Create a "gaussian" kernel from its width.

        Args:
            sigma: The standard deviation before any sharpening, in samples.
            sharpening: The weight of the sharpening filter.

        Returns:
            The PSF.
        """
        mtf = convert_sigma_to_mtf(sigma) * (1 + 4 * sharpening)
        return cls("gaussian", mtf, sharpening=sharpening)

    @property
    def sigma(self) -> float:
        """The standard deviation of a "gaussian" kernel before any sharpening, in samples."""
        return convert_mtf_to_sigma(self.mtf_at_nyquist / (1 + 4 * self.sharpening))

    def _compute_radius(self, spacing: float) -> int:
        radius_in_samples = 4 * self.sigma + bool(self.sharpening) if self.name == "gaussian" else 2
        return int(radius_in_samples * spacing) + 4

    def _compute_weights(self, distance: np.ndarray, spacing: float) -> np.ndarray:
        """Compute the unnormalized weights of pixels at `distance` pixels from a sample."""
        if self.name == "bicubic":
            return evaluate_keys_kernel(distance / spacing)
        if self.name == "box":
            return np.clip((spacing + 1) / 2 - np.abs(distance), 0, 1)
        if self.name == "cubic":
            return evaluate_keys_kernel(distance, -0.75)
        if self.sharpening:
            gaussian = PSF.from_sigma(self.sigma)
            left, center, right = (
                gaussian._compute_weights(distance + k * spacing, spacing) for k in (-1, 0, 1)
            )
            return center + self.sharpening * (2 * center - left - right)
        sigma = spacing * self.sigma
        if sigma < _MIN_SAMPLED_SIGMA:  # Integrate the Lanczos interpolant by quadrature instead.
            x = distance[..., None] - sigma * _HERMITE_NODES
            return _evaluate_lanczos_kernel(x) @ _HERMITE_WEIGHTS
        return np.exp(-0.5 * np.minimum(distance / sigma, 6) ** 2)

    def compute_mtf_at_nyquist(self, spacing: float) -> float:
        """Compute the MTF of any kernel at the samples' Nyquist frequency.

        Args:
            spacing: Distance between samples, in pixels.

        Returns:
            The gain, relative to that at zero frequency.
        """
        if self.name == "gaussian":
            return self.mtf_at_nyquist
        spacing = max(spacing, 2)  # At a spacing of 1, the cosine is 0 at every tap.
        distance = np.arange(-self._compute_radius(spacing), self._compute_radius(spacing)) + 0.5
        weights = self._compute_weights(distance, spacing)
        return float(weights @ np.cos(np.pi * distance / spacing) / weights.sum())

    def build_matrix(
        self, origin: float, spacing: float, sample_count: int, pixel_count: int
    ) -> np.ndarray:
        """Build the sampling matrix of one axis.

        Fractional origins and spacings are exact, and need no additional resampling.

        Args:
            origin: Pixel coordinate of the first kernel's center, including `offset`.
            spacing: Distance between samples, in pixels.
            sample_count: Length of the output axis.
            pixel_count: Length of the input axis.

        Returns:
            (sample_count, pixel_count) float32 matrix whose rows sum to 1.
        """
        centers = np.clip(
            origin + spacing * np.arange(sample_count)[:, None], -0.5, pixel_count - 0.5
        )
        radius = self._compute_radius(spacing)
        pixels = np.rint(centers).astype(int) + np.arange(-radius, radius + 1)
        weights = self._compute_weights(pixels - centers, spacing)
        if self.name == "bicubic":  # Pillow drops taps outside the image; others replicate.
            weights *= (pixels >= 0) & (pixels < pixel_count)
        weights /= weights.sum(axis=1, keepdims=True)
        entries = pixels.clip(0, pixel_count - 1) + pixel_count * np.arange(sample_count)[:, None]
        dense = np.bincount(entries.ravel(), weights.ravel(), sample_count * pixel_count)
        return dense.reshape(sample_count, pixel_count).astype(np.float32)


class BandedMatrix:
    """A matrix that is negligible outside a band, split into the dense blocks that cover the band.

    Args:
        matrix: (output length, input length) weights.

    Attributes:
        shape: The shape of `matrix`.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self.shape, self._dtype, self._blocks = matrix.shape, matrix.dtype, []
        step = max(_STRIP_LENGTH * len(matrix) // max(matrix.shape), 1)
        for start in range(0, len(matrix), step):
            rows = slice(start, start + step)
            is_used = (np.abs(matrix[rows]) > _NEGLIGIBLE_WEIGHT).any(axis=0)
            columns = slice(is_used.argmax(), len(is_used) - is_used[::-1].argmax())
            self._blocks.append((rows, columns, matrix[rows, columns].copy()))

    def multiply_along_y(self, image: np.ndarray) -> np.ndarray:
        """Multiply each column of an image by the matrix.

        Args:
            image: (input length, width, channels) array.

        Returns:
            (output length, width, channels) array.
        """
        flat = image.reshape(len(image), -1)
        result = np.empty((self.shape[0], flat.shape[1]), np.result_type(self._dtype, image))
        for rows, columns, block in self._blocks:
            np.matmul(block, flat[columns], out=result[rows])
        return result.reshape(-1, *image.shape[1:])

    def multiply_along_x(self, image: np.ndarray) -> np.ndarray:
        """Multiply each row of an image by the matrix.

        Args:
            image: (height, input length, channels) array.

        Returns:
            (height, output length, channels) array.
        """
        (height, width, channels), dtype = image.shape, np.result_type(self._dtype, image)
        if channels >= _MIN_BATCHED_CHANNELS:
            result = np.empty((height, self.shape[0], channels), dtype)
            for rows, columns, block in self._blocks:
                np.matmul(block, image[:, columns], out=result[:, rows])
            return result
        lines = image.swapaxes(1, 2).reshape(-1, width)
        result = np.empty((len(lines), self.shape[0]), dtype)
        for rows, columns, block in self._blocks:
            np.matmul(lines[:, columns], block.T, out=result[:, rows])
        return np.ascontiguousarray(result.reshape(height, channels, -1).swapaxes(1, 2))


def apply_separable_matrices(
    y_matrix: np.ndarray | BandedMatrix, x_matrix: np.ndarray | BandedMatrix, image: np.ndarray
) -> np.ndarray:
    """Multiply an image by a banded matrix along each spatial axis.

    Args:
        y_matrix: (output height, height) weights. A `BandedMatrix` is faster to reuse.
        x_matrix: (output width, width) weights.
        image: (height, width) or (height, width, channels) array.

    Returns:
        An array of the output height and width, with the channel axis of `image`.
    """
    y_banded, x_banded = (
        matrix if isinstance(matrix, BandedMatrix) else BandedMatrix(matrix)
        for matrix in (y_matrix, x_matrix)
    )
    bands = ensure_channel_axis(image)
    # The pass along x is the slower one, so it runs on the smaller image.
    if y_matrix.shape[0] < len(image):
        result = x_banded.multiply_along_x(y_banded.multiply_along_y(bands))
    else:
        result = y_banded.multiply_along_y(x_banded.multiply_along_x(bands))
    return result.reshape(*result.shape[:2], *image.shape[2:])
