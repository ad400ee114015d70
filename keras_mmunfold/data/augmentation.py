"""Random augmentations and sensor degradations, as TensorFlow ops.

Images are float32 tensors of shape (height, width, channels), nominally in [0, 1]. The degradations
match `operators.degradation`, which evaluation uses and which must not import TensorFlow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from keras_mmunfold.errors import check_range
from keras_mmunfold.image.resampling import LUMINANCE

_KernelFunction = Callable[[tf.Tensor], tf.Tensor]  # Maps distances in pixels to weights.
# TensorFlow's names for Pillow's resampling filters, where they differ.
_RESIZE_METHODS = {"box": "area", "lanczos": "lanczos3"}
# The normalized intensity at which shot noise has its nominal variance.
_SHOT_NOISE_REFERENCE_LEVEL = 0.4


class StatelessRng:
    """The random number generator of one example.

    Values depend only on `example_index`, `seed` and the order of the calls, so a run resumes
    exactly. Each call takes the next stream when it is traced: adding, removing or reordering
    calls changes every later value.

    Args:
        example_index: The example's position in the dataset, as an integer or a scalar tensor.
        seed: The seed of the training run.
    """

    def __init__(self, example_index: Any, seed: int = 0) -> None:
        self._example_index = tf.cast(example_index, tf.int64)
        self._stream_indices = count(seed << 16)

    def _create_seed(self) -> tf.Tensor:
        return tf.stack([self._example_index, next(self._stream_indices)])

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: Any = ()) -> tf.Tensor:
        """Draw from a uniform distribution.

        Args:
            low: The inclusive lower bound.
            high: The exclusive upper bound.
            shape: The output shape; a scalar by default.

        Returns:
            A float32 tensor.
        """
        return tf.random.stateless_uniform(shape, self._create_seed(), low, high)

    def normal(self, sigma: Any = 1.0, shape: Any = ()) -> tf.Tensor:
        """Draw from a zero-mean Gaussian distribution.

        Args:
            sigma: The standard deviation.
            shape: The output shape; a scalar by default.

        Returns:
            A float32 tensor.
        """
        return tf.random.stateless_normal(shape, self._create_seed(), stddev=sigma)

    def integers(self, stop: Any, shape: Any = ()) -> tf.Tensor:
        """Draw integers uniformly from [0, `stop`).

        Args:
            stop: The exclusive upper bound.
            shape: The output shape; a scalar by default.

        Returns:
            An int32 tensor.
        """
        return tf.random.stateless_uniform(shape, self._create_seed(), 0, stop, tf.int32)

    def bernoulli(self, probability: float) -> Any:
        """Draw a condition for an `if` statement.

        Args:
            probability: The probability of true, in [0, 1].

        Returns:
            A scalar bool tensor, or a Python bool if `probability` is 0 or 1. A Python bool uses
            no stream and adds no branch to the graph.
        """
        return self.uniform() < probability if 0 < probability < 1 else bool(probability)

    def choice(self, weights: Sequence[float]) -> tf.Tensor:
        """Draw from a categorical distribution.

        Args:
            weights: The unnormalized probability of each category.

        Returns:
            An index into `weights`, as a scalar int32 tensor.
        """
        thresholds = np.cumsum(weights, dtype=np.float32)[:-1] / np.float32(sum(weights))
        return tf.reduce_sum(tf.cast(self.uniform() >= thresholds, tf.int32))

    def permutation(self, length: Any) -> tf.Tensor:
        """Draw a permutation of `range(length)`.

        Args:
            length: The number of elements.

        Returns:
            An int32 tensor of shape (length,).
        """
        return tf.argsort(self.uniform(shape=[length]))


def random_crop_dihedral(
    images: dict[str, Any], size: int, rng: StatelessRng, alignment: int = 1
) -> dict[str, tf.Tensor]:
    """Apply one random square crop and one of the eight dihedral symmetries to every image.

    Args:
        images: Float or uint8 images by name, all of one height and width.
        size: The height and width of the crop, in pixels.
        rng: The example's generator.
        alignment: The crop's first row and column are multiples of this.

    Returns:
        The crops by name: float32, of shape (size, size, channels). uint8 is scaled to [0, 1].
    """
    height, width, _ = tf.unstack(tf.shape(next(iter(images.values()))))

    def draw_axis_indices(length: tf.Tensor) -> tf.Tensor:
        # Draw beyond the valid range and clip; otherwise image borders would be undersampled.
        max_start, margin = length - size, size // 3
        start = tf.clip_by_value(rng.integers(max_start + 2 * margin + 1) - margin, 0, max_start)
        return start // alignment * alignment + tf.where(
            rng.bernoulli(0.5), tf.range(size), tf.range(size)[::-1]
        )

    flat_indices = draw_axis_indices(height)[:, None] * width + draw_axis_indices(width)
    flat_indices = tf.where(rng.bernoulli(0.5), flat_indices, tf.transpose(flat_indices))

    def crop_image(image: tf.Tensor) -> tf.Tensor:
        pixels = tf.reshape(image, (height * width, image.shape[-1] or -1))
        return tf.image.convert_image_dtype(tf.gather(pixels, flat_indices), tf.float32)

    return {name: crop_image(image) for name, image in images.items()}


def compute_tensor_luminance(rgb: tf.Tensor) -> tf.Tensor:
    """Compute luminance with the weights of `image.resampling.compute_luminance`.

    Args:
        rgb: An image of shape (height, width, 3).

    Returns:
        An image of shape (height, width, 1).
    """
    return tf.tensordot(rgb, LUMINANCE[:, None], 1)


def convert_to_gray(image: tf.Tensor) -> tf.Tensor:
    """Replace every channel with the luminance of RGB, or the mean of any other channel count.

    Args:
        image: An image of shape (height, width, channels).

    Returns:
        An image of the same shape, with equal channels.
    """
    channel_count = image.shape[-1] or 3
    if channel_count == 3:
        return tf.image.grayscale_to_rgb(compute_tensor_luminance(image))
    return tf.tile(tf.reduce_mean(image, -1, keepdims=True), [1, 1, channel_count])


def apply_separable_operator(
    y_matrix: tf.Tensor, x_matrix: tf.Tensor, image: tf.Tensor
) -> tf.Tensor:
    """Multiply an image by one matrix along each spatial axis.

    Args:
        y_matrix: The vertical operator, of shape (output_height, height).
        x_matrix: The horizontal operator, of shape (output_width, width).
        image: An image of shape (height, width, channels).

    Returns:
        An image of shape (output_height, output_width, channels).
    """
    return tf.einsum("xw,ywc->yxc", x_matrix, tf.einsum("yh,hwc->ywc", y_matrix, image))


def _resample_separable(image: tf.Tensor, kernel: _KernelFunction, y: Any, x: Any) -> tf.Tensor:
    """Filter `image` with a separable `kernel` at the subpixel coordinates `y` and `x`."""

    def build_matrix(coordinates: Any, length: int) -> tf.Tensor:
        coordinates = tf.clip_by_value(tf.cast(coordinates, tf.float32), 0, length - 1)
        taps = kernel(tf.abs(coordinates[:, None] - tf.range(length, dtype=tf.float32)))
        return taps / tf.reduce_sum(taps, 1, keepdims=True)

    y_matrix, x_matrix = build_matrix(y, image.shape[0]), build_matrix(x, image.shape[1])
    return apply_separable_operator(y_matrix, x_matrix, image)


def _make_gaussian_kernel(sigma: Any) -> _KernelFunction:
    # Truncate the tails, because multiplying denormal numbers is slow.
    return lambda distance: tf.where(
        distance < 4 * sigma + 1, tf.exp(-0.5 * tf.square(distance / sigma)), 0.0
    )


def _evaluate_cubic_kernel(distance: tf.Tensor) -> tf.Tensor:
    """Evaluate OpenCV's cubic interpolation kernel (a = -0.75)."""
    outer_lobe = -0.75 * (distance - 1) * tf.square(tf.minimum(distance - 2, 0))
    return tf.where(distance < 1, (1.25 * distance - 2.25) * distance * distance + 1, outer_lobe)


def blur_tensor(image: tf.Tensor, sigma: Any) -> tf.Tensor:
    """Apply a Gaussian blur, with the kernel renormalized at the borders.

    Args:
        image: An image of static shape (height, width, channels).
        sigma: The standard deviation, in pixels.

    Returns:
        An image of the same shape.
    """
    y, x = np.arange(image.shape[0]), np.arange(image.shape[1])
    return _resample_separable(image, _make_gaussian_kernel(sigma), y, x)


def shift_tensor(image: tf.Tensor, shift_x: Any, shift_y: Any) -> tf.Tensor:
    """Translate an image by bicubic interpolation, replicating its borders.

    Args:
        image: An image of static shape (height, width, channels).
        shift_x: The displacement to the right, in pixels.
        shift_y: The displacement downward, in pixels.

    Returns:
        An image of the same shape.
    """
    y, x = (tf.range(length, dtype=tf.float32) for length in image.shape[:2])
    return _resample_separable(image, _evaluate_cubic_kernel, y - shift_y, x - shift_x)


def downsample_tensor(image: tf.Tensor, scale: int, sampling: str = "bicubic") -> tf.Tensor:
    """Downsample an image with antialiasing, as Pillow does.

    Args:
        image: An image of static shape (height, width, channels).
        scale: The downsampling factor.
        sampling: The filter: "bicubic", "bilinear", "box", "lanczos" or "nearest".

    Returns:
        An image of shape (height // scale, width // scale, channels).
    """
    size = [length // scale for length in image.shape[:2]]
    return tf.image.resize(image, size, _RESIZE_METHODS.get(sampling, sampling), antialias=True)


def compute_shot_noise_gain(clean: tf.Tensor, shot_fraction: Any) -> tf.Tensor:
    """Compute the per-pixel factor that makes Gaussian noise signal-dependent.

    Args:
        clean: The noise-free image.
        shot_fraction: The fraction of the noise variance that is proportional to intensity.

    Returns:
        Multipliers of the noise's standard deviation, of the shape of `clean`.
    """
    shot_variance = shot_fraction * tf.maximum(clean, 0) / _SHOT_NOISE_REFERENCE_LEVEL
    return tf.sqrt(1 - shot_fraction + shot_variance)


def quantize_to_8_bits(image: tf.Tensor) -> tf.Tensor:
    """Clip an image to [0, 1] and round it to multiples of 1/255.

    Args:
        image: A float32 tensor of any shape.

    Returns:
        A float32 tensor of the same shape.
    """
    return tf.round(tf.clip_by_value(image, 0, 1) * 255) / 255


def apply_jpeg_compression(image: tf.Tensor, quality: Any) -> tf.Tensor:
    """Encode an image as JPEG and decode it.

    Args:
        image: An image of shape (height, width, 1 or 3).
        quality: The JPEG quality, an integer from 0 to 100.

    Returns:
        An image of the same shape, in [0, 1].
    """
    decoded = tf.image.adjust_jpeg_quality(quantize_to_8_bits(image), quality, "INTEGER_ACCURATE")
    return tf.ensure_shape(decoded, image.shape)


def _inpaint_pixels(image: tf.Tensor, valid_mask: tf.Tensor, guide: tf.Tensor) -> tf.Tensor:
    """Fill isolated nodata pixels from their 3x3 neighbors, weighted by similarity in `guide`."""
    stacked = tf.concat([valid_mask, image, guide], -1)
    neighbors = tf.image.extract_patches(stacked[None], [1, 3, 3, 1], [1] * 4, [1] * 4, "SAME")
    neighbors = tf.reshape(neighbors, (*image.shape[:2], 9, -1))
    is_valid, values, colors = tf.split(neighbors, [1, image.shape[-1], guide.shape[-1]], -1)
    squared_distance = tf.reduce_sum(tf.square(colors - guide[:, :, None]), -1, keepdims=True)
    spatial_weights = tf.constant([0.5, 1, 0.5, 1, 0, 1, 0.5, 1, 0.5])[:, None]
    weights = is_valid * spatial_weights / (squared_distance + 0.002)
    means = tf.math.divide_no_nan(tf.reduce_sum(weights * values, 2), tf.reduce_sum(weights, 2))
    return tf.where(valid_mask > 0, image, means)


@dataclass(frozen=True)
class Variation:
    """The augmentation settings: a recipe's `[variation]` table.

    Every field except `noise` and `shift` is a probability in [0, 1]. A task with further
    augmentations subclasses this, and sets an instance as its dataset's `default_augmentation`.

    Attributes:
        box: The target is downsampled with a box filter instead of bicubic.
        nearest: The target is downsampled by nearest neighbor instead of bicubic.
        blurred: The target is downsampled with a random wider or narrower PSF.
        noisy: The target has additive Gaussian noise.
        noise: The range of that noise's standard deviation, in units of 1/255 of the full range.
        camera: The noisy target is clipped and quantized, and may be JPEG-compressed. Its noise
            may be signal-dependent and spatially correlated.
        holes: Up to 10% of the target's pixels are nodata.
        shifted: The guide is misregistered.
        shift: The maximum misregistration along each axis, in guide pixels.
        luminance: The guide is grayscale.
        useless: The guide is uninformative: rotated by 180 degrees, or black.
        relit: The patch gets brightness and color jitter.

    Raises:
        InputError: If a probability is outside [0, 1], or `noise` is negative or decreasing.
    """

    box: float = 0.0
    nearest: float = 0.0
    blurred: float = 0.0
    noisy: float = 0.0
    noise: tuple[float, float] = (0.0, 8.0)
    camera: float = 0.0
    holes: float = 0.0
    shifted: float = 0.0
    shift: float = 1.0
    luminance: float = 0.0
    useless: float = 0.0
    relit: float = 0.0

    def __post_init__(self) -> None:
        for name in Variation.__annotations__.keys() - {"noise", "shift"}:
            check_range(name, getattr(self, name), 0, 1)
        check_range("noise[0]", self.noise[0], 0, self.noise[1])

    def downsample_target(self, image: tf.Tensor, scale: int, rng: StatelessRng) -> tf.Tensor:
        """Downsample an image with a random PSF.

        Args:
            image: The ground truth, of shape (height, width, channels).
            scale: The downsampling factor. At 1 the image is at most blurred.
            rng: The example's generator.

        Returns:
            An image of shape (height // scale, width // scale, channels).
        """
        samplings = "box", "nearest", "lanczos", "bicubic", "bilinear"
        bicubic_probability = max(1 - self.box - self.nearest - self.blurred, 0)
        category = rng.choice([self.box, self.nearest, self.blurred, bicubic_probability])
        sampling_index = category
        if category == 2:  # `blurred`: any filter except "nearest", usually after a Gaussian blur.
            sampling_index = tf.gather([0, 2, 3, 4], rng.integers(4))
            if rng.bernoulli(0.7):
                image = blur_tensor(image, scale * rng.uniform(0.1, 0.45))
        if scale == 1:
            return image
        branches = [partial(downsample_tensor, image, scale, name) for name in samplings]
        return tf.switch_case(sampling_index, branches)

    def add_noise(self, clean: tf.Tensor, rng: StatelessRng) -> tuple[tf.Tensor, tf.Tensor]:
        """Add random sensor noise.

        Args:
            clean: The noise-free image, of shape (height, width, channels).
            rng: The example's generator.

        Returns:
            The noisy image, and the noise's scalar standard deviation in the image's units.
        """
        sigma, noise = tf.constant(0.0), tf.zeros_like(clean)
        if rng.bernoulli(self.noisy):
            sigma, noise = rng.uniform(*self.noise) / 255, rng.normal(shape=clean.shape)
        noisy = clean + sigma * noise
        if rng.bernoulli(self.camera):
            sigma *= 0.6
            if rng.bernoulli(0.5):  # Demosaicing correlates noise spatially.
                noise = blur_tensor(noise, rng.uniform(0.4, 0.8))
                noise = tf.math.divide_no_nan(noise, tf.math.reduce_std(noise))
            if rng.bernoulli(0.7):
                noise *= compute_shot_noise_gain(clean, rng.uniform(0.3, 0.95))
            noisy = quantize_to_8_bits(clean + sigma * noise)
            if rng.bernoulli(0.5 if clean.shape[-1] in (1, 3) else 0):  # JPEG is gray or RGB.
                noisy = apply_jpeg_compression(noisy, 60 + rng.integers(38))
        return noisy, sigma

    def add_nodata(self, target: tf.Tensor, guide: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Drop random pixels and inpaint them, as preprocessing does before inference.

        Args:
            target: An image of shape (height, width, channels).
            guide: The guide image, at any resolution.
            rng: The example's generator.

        Returns:
            An image of the shape of `target`.
        """
        if rng.bernoulli(self.holes):
            size = target.shape[:2]
            valid_mask = tf.cast(rng.uniform(shape=(*size, 1)) >= rng.uniform(0, 0.1), tf.float32)
            target = _inpaint_pixels(target, valid_mask, tf.image.resize(guide, size))
        return target

    def augment_guide(self, guide: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Randomly shift the guide, convert it to grayscale or make it uninformative.

        Args:
            guide: An image of shape (height, width, channels).
            rng: The example's generator.

        Returns:
            An image of the same shape.
        """
        if rng.bernoulli(self.shifted):
            guide = shift_tensor(guide, *tf.unstack(rng.uniform(-self.shift, self.shift, [2])))
        if rng.bernoulli(self.luminance):
            guide = convert_to_gray(guide)
        if rng.bernoulli(self.useless):
            guide = tf.zeros_like(guide) if rng.bernoulli(0.25) else tf.reverse(guide, [0, 1])
        return guide
