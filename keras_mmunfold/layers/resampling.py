"""Padding, cropping, blurring and resampling inside a model.

`Resampler` handles borders as Pillow does, by zero padding and renormalization. The filter
functions replicate the border instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.image.resampling import LUMINANCE, evaluate_keys_kernel
from keras_mmunfold.layers.base import PixelLayer, Shape, Tensor, register_serializable
from keras_mmunfold.layers.filters import (
    BLOCK_AREA,
    apply_conv1x1,
    blocks_to_channels,
    change_spacing,
    concat_channels,
    convolve,
    depth_to_space,
    filter_separable,
    make_gaussian_taps,
    make_ones_like,
    sum_products,
)

_BINOMIAL_3 = np.array([1, 2, 1]) / 4
BINOMIAL_5 = np.array([1, 4, 6, 4, 1]) / 16
# Each interpolation kernel, with its radius in samples.
_KERNELS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    "cubic": (evaluate_keys_kernel, 2),
    "linear": (lambda distance: np.maximum(1 - np.abs(distance), 0), 1),
}


def _is_static(*sizes: Any) -> bool:
    """Return whether all sizes are known at trace time, and not symbolic."""
    return all(isinstance(size, int) for size in sizes)


@register_serializable
class PadToMultiple(PixelLayer):
    """Pads the bottom and right of an image, by default by replicating the last row and column.

    Args:
        multiple: The output height and width are multiples of this, in pixels.
        mirror: Reflect about the last pixel. A noisy image needs this, because replicated noise
            forms stripes and biases the noise estimate downward.
        symmetric: Reflect about the border, so images of different resolutions stay registered
            in the padding. It overrides `mirror`.

    Inputs:
        An image, (N, H, W, C).

    Outputs:
        The padded image, with H and W rounded up to `multiple`.
    """

    def __init__(
        self, multiple: int, mirror: bool = False, symmetric: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.multiple, self.mirror, self.symmetric = multiple, mirror, symmetric

    def call(self, image: Tensor) -> Tensor:
        for axis in (1, 2):
            size = ops.shape(image)[axis]
            if self.multiple == 1 or (_is_static(size) and size % self.multiple == 0):
                continue
            padded_size = (size + self.multiple - 1) // self.multiple * self.multiple
            # Gathering is slow in LiteRT, so gather only the padding.
            indices = ops.arange(size, padded_size)
            source_limit = ops.maximum(2 * size - 2 - indices, 0) if self.mirror else size - 1
            if self.symmetric:
                indices = ops.mod(indices, 2 * size)
                source_limit = 2 * size - 1 - indices
            padding = ops.take(image, ops.minimum(indices, source_limit), axis=axis)
            image = ops.concatenate([image, padding], axis)
        return image

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], None, None, input_shape[3])


def repeat_edges(image: Tensor, before: int, after: int) -> Tensor:
    """Pad by replicating the border, a mode that `ops.pad` lacks.

    Args:
        image: (N, H, W, C).
        before: The padding at the top and left, in pixels.
        after: The padding at the bottom and right, in pixels.

    Returns:
        (N, before + H + after, before + W + after, C).
    """
    if _is_static(*ops.shape(image)):
        # The GPU export rewrites a gather with constant indices as slices, which GPUs support.
        for axis, size in enumerate(image.shape[1:3], start=1):
            image = ops.take(
                image, np.arange(-before, size + after, dtype="int32").clip(0, size - 1), axis
            )
        return image
    for axis in (1, 2):
        first, last = (image[(slice(None),) * axis + (end,)] for end in np.s_[:1, -1:])
        image = ops.concatenate([*[first] * before, image, *[last] * after], axis)
    return image


def crop_like(image: Tensor, reference: Tensor, stride: int = 1) -> Tensor:
    """Crop the bottom and right of an image to the extent of a reference image.

    Args:
        image: A tensor with C channels that covers at least that extent.
        reference: (N, H, W, any).
        stride: The pixel spacing of `image`, in pixels of `reference`.

    Returns:
        (N, ceil(H / stride), ceil(W / stride), C).
    """
    height, width = ((size + stride - 1) // stride for size in ops.shape(reference)[1:3])
    batch, rows, columns, channels = ops.shape(image)
    if _is_static(rows, columns, height, width):
        return image if (rows, columns) == (height, width) else image[:, :height, :width, :]
    # LiteRT's slice copies along the last axis, so merge the columns and channels into one axis.
    flattened = ops.reshape(image, (batch, rows, columns * channels))[
        :, :height, : width * channels
    ]
    return ops.reshape(flattened, (batch, height, width, channels))


@register_serializable
class CropLike(PixelLayer):
    """Removes the padding at the bottom and right of an image.

    Inputs:
        `[image, reference]`: (N, at least H, at least W, C) and (N, H, W, any).

    Outputs:
        The cropped image, (N, H, W, C).
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        return crop_like(*inputs)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (*input_shape[1][:3], input_shape[0][3])


def _make_polyphase_taps(scale: int, cubic: bool) -> np.ndarray:
    """Return interpolation weights of shape (low-resolution neighbors, `scale` phases)."""
    kernel, radius = _KERNELS["cubic" if cubic else "linear"]
    phases = (np.arange(scale) + 0.5) / scale - 0.5
    return kernel(np.arange(-radius, radius + 1)[:, None] - phases)


def _make_deconvolution_taps(scale: int) -> np.ndarray:
    """Return seven taps that invert the blur of bicubic upsampling and then downsampling."""
    upsampling_taps = _make_polyphase_taps(scale, cubic=True)
    round_trip_taps = sum(np.convolve(phase, phase[::-1]) for phase in upsampling_taps.T) / scale
    frequency_response = np.fft.rfft(np.roll(np.pad(round_trip_taps, (0, 55)), -4))
    return np.roll(np.fft.irfft(1 / frequency_response), 3)[:7]


class Resampler:
    """Filters on a low-resolution grid, and resampling between it and the full resolution.

    Borders are zero padded and then renormalized, as in Pillow.

    Args:
        template: An image on the low-resolution grid, (N, h, w, C). Only its size matters.
        scale: The full resolution over the low resolution: 2, 4, 8 or 16.
        radius: The maximum radius of Gaussian windows in low-resolution pixels, or None.
    """

    def __init__(self, template: Tensor, scale: int, radius: int | None = None) -> None:
        self.scale, self.radius = scale, radius
        self._ones_column, self._ones_row = (
            make_ones_like(ops.mean(template, (axis, 3), keepdims=True)) for axis in (2, 1)
        )
        self._ones = self._ones_column * self._ones_row
        self._coverage_cache: dict[bytes, Tensor] = {}
        self._upsampled_ones = {
            cubic: self._upsample_unnormalized(self._ones, cubic) for cubic in (False, True)
        }

    def _compute_coverage(self, taps: np.ndarray) -> Tensor:
        """Return, for each pixel, the sum of the separable kernel's weights inside the image."""
        if (key := taps.tobytes()) not in self._coverage_cache:
            y_coverage = convolve(self._ones_column, taps.reshape(-1, 1, 1, 1))
            x_coverage = convolve(self._ones_row, taps.reshape(1, -1, 1, 1))
            self._coverage_cache[key] = y_coverage * x_coverage
        return self._coverage_cache[key]

    def _upsample_unnormalized(self, plane: Tensor, cubic: bool) -> Tensor:
        taps = _make_polyphase_taps(self.scale, cubic)
        if self.scale < BLOCK_SIZE:  # A block spans two low-resolution pixels along each axis.
            taps = np.hstack([np.pad(taps, ((0, 1), (0, 0))), np.pad(taps, ((1, 0), (0, 0)))])
        return self._apply_polyphase(plane, taps, taps)

    def _apply_polyphase(self, plane: Tensor, y_taps: np.ndarray, x_taps: np.ndarray) -> Tensor:
        """Upsample `plane` to a block image, with taps of shape (neighbors, phases)."""
        size = len(y_taps)
        y_taps, x_taps = (taps.reshape(size, -1, BLOCK_SIZE) for taps in (y_taps, x_taps))
        kernel = np.einsum("iay,jbx->ijabyx", y_taps, x_taps).reshape(size, size, 1, -1)
        phases = convolve(plane, kernel, max(BLOCK_SIZE // self.scale, 1))
        return depth_to_space(phases, y_taps.shape[1])

    def compute_spatial_weight(self, row: int, column: int) -> Tensor:
        """Compute each pixel's Gaussian weight for one of its 3x3 low-resolution neighbors.

        Args:
            row: The neighbor's row in the neighborhood, from 0 to 2.
            column: The neighbor's column, from 0 to 2.

        Returns:
            A block image, (N, H/4, W/4, 16), which is 0 where the neighbor is outside the image.
        """
        offsets = (np.arange(self.scale) - self.scale // 2) / self.scale
        taps = np.zeros((2, 3, self.scale))
        for axis, index in enumerate((row, column)):
            taps[axis, index] = np.exp(-1.5 * (offsets + 1 - index) ** 2)
        return self._apply_polyphase(self._ones, *taps)

    def sum_window(self, *images: Tensor, sigma: float) -> Tensor:
        """Compute Gaussian-weighted local sums, which zero padding attenuates at the border.

        Args:
            *images: Tensors of shape (N, h, w, any).
            sigma: The standard deviation in low-resolution pixels.

        Returns:
            The concatenated sums. Use them in ratios, or with `normalize_border`.
        """
        return filter_separable(concat_channels(*images), make_gaussian_taps(sigma, self.radius))

    def normalize_border(self, sums: Tensor, sigma: float) -> Tensor:
        """Convert local sums to local means.

        Args:
            sums: The result of `sum_window`, (N, h, w, C).
            sigma: The standard deviation that was passed to `sum_window`.

        Returns:
            `sums` divided by the weight of the window inside the image.
        """
        return sums / self._compute_coverage(make_gaussian_taps(sigma, self.radius))

    def blur(self, image: Tensor, sigma: float) -> Tensor:
        """Apply a Gaussian blur on the low-resolution grid.

        Args:
            image: (N, h, w, C).
            sigma: The standard deviation in low-resolution pixels.

        Returns:
            (N, h, w, C).
        """
        return self.normalize_border(self.sum_window(image, sigma=sigma), sigma)

    def deconvolve(self, image: Tensor) -> Tensor:
        """Invert the blur of bicubic upsampling followed by `downsample`.

        Args:
            image: (N, h, w, C).

        Returns:
            An image of that shape whose bicubic upsampling downsamples back to `image`.
        """
        taps = _make_deconvolution_taps(self.scale)
        return filter_separable(image, taps) / self._compute_coverage(taps)

    def downsample(self, image: Tensor) -> Tensor:
        """Downsample with the antialiased bicubic kernel.

        Args:
            image: (N, H, W, C).

        Returns:
            (N, h, w, C).
        """
        taps = _make_polyphase_taps(self.scale, cubic=True)[::-1] / self.scale
        downsampled = filter_separable(image, taps.ravel(), self.scale)
        return downsampled / self._compute_coverage(taps.sum(axis=1))

    def downsample_blocks(self, blocks: Tensor, absolute_taps: bool = False) -> Tensor:
        """Compute `downsample` from a block image, which is faster. It needs `scale` >= 4.

        Args:
            blocks: (N, H/4, W/4, 16 * planes).
            absolute_taps: Use the absolute values of the kernel.

        Returns:
            (N, h, w, planes).
        """
        taps = _make_polyphase_taps(self.scale, cubic=True)[::-1] / self.scale
        taps = np.abs(taps) if absolute_taps else taps
        block_taps, stride = taps.reshape(-1, BLOCK_SIZE), self.scale // BLOCK_SIZE
        plane_identity = np.eye(blocks.shape[-1] // BLOCK_AREA)
        y_kernel = np.einsum("iy,pq,xc->ipyxqc", block_taps, plane_identity, np.eye(BLOCK_SIZE))
        x_kernel = np.einsum("ix,pq->ipxq", block_taps, plane_identity)
        y_kernel = y_kernel.reshape(len(block_taps), 1, blocks.shape[-1], -1)
        x_kernel = x_kernel.reshape(1, len(block_taps), -1, len(plane_identity))
        downsampled = convolve(convolve(blocks, y_kernel, (stride, 1)), x_kernel, (1, stride))
        return downsampled / self._compute_coverage(taps.sum(axis=1))

    def downsample_box(self, blocks: Tensor) -> Tensor:
        """Average a full-resolution plane over the area of each low-resolution pixel.

        Args:
            blocks: The plane as a block image, (N, H/4, W/4, 16).

        Returns:
            (N, h, w, 1).
        """
        box_size = min(self.scale, BLOCK_SIZE)
        axis_matrix = np.kron(np.eye(BLOCK_SIZE // box_size), np.full((box_size, 1), 1 / box_size))
        means = apply_conv1x1(blocks, np.kron(axis_matrix, axis_matrix))
        return change_spacing(depth_to_space(means, BLOCK_SIZE // box_size), box_size, self.scale)

    def compute_weighted_sum(self, weights: Sequence[Tensor], planes: Sequence[Tensor]) -> Tensor:
        """Add full-resolution planes, each multiplied by a bilinearly upsampled weight.

        Args:
            weights: One image of shape (N, h, w, 1) for each plane.
            planes: Block images, (N, H/4, W/4, 16).

        Returns:
            A block image, (N, H/4, W/4, 16).
        """
        upsampled = [self._upsample_unnormalized(weight, cubic=False) for weight in weights]
        return sum_products(upsampled, planes) / self._upsampled_ones[False]

    def upsample(self, plane: Tensor, cubic: bool = True) -> Tensor:
        """Upsample one plane to the full resolution.

        Args:
            plane: (N, h, w, 1).
            cubic: True for bicubic interpolation, False for bilinear.

        Returns:
            A block image, (N, H/4, W/4, 16).
        """
        return self._upsample_unnormalized(plane, cubic) / self._upsampled_ones[cubic]


def blur_replicated(image: Tensor, taps: np.ndarray) -> Tensor:
    """Blur each channel along both axes, with replicated borders.

    Args:
        image: (N, H, W, C).
        taps: The one-dimensional kernel, of odd length.

    Returns:
        (N, H, W, C).
    """
    kernel = np.tile(np.outer(taps, taps)[..., None, None], (1, 1, image.shape[-1], 1))
    padded = repeat_edges(image, len(taps) // 2, len(taps) // 2)
    return ops.depthwise_conv(padded, ops.convert_to_tensor(kernel.astype(np.float32)))


def apply_highpass(image: Tensor) -> Tensor:
    """Subtract a 3x3 binomial blur from an image.

    Args:
        image: (N, H, W, C). Its borders are replicated.

    Returns:
        (N, H, W, C).
    """
    return image - blur_replicated(image, _BINOMIAL_3)


def upsample_to_blocks(
    image: Tensor, scale: int, method: str = "cubic", block_size: int = BLOCK_SIZE
) -> Tensor:
    """Upsample an image to a block image, with replicated borders.

    Args:
        image: (N, h, w, C).
        scale: The upsampling factor.
        method: The interpolation kernel, "cubic" or "linear".
        block_size: The block size of the result in pixels. 1 gives an ordinary image.

    Returns:
        (N, H / block_size, W / block_size, block_size**2 * C).
    """
    kernel, radius = _KERNELS[method]
    stride, blocks_per_sample = max(block_size // scale, 1), max(scale // block_size, 1)
    positions = (np.arange(stride * scale) + 0.5) / scale - 0.5
    taps = kernel(positions - np.arange(-radius, radius + stride)[:, None])
    taps = taps.reshape(len(taps), blocks_per_sample, block_size)
    weights = np.einsum("iay,jbx,cd->ijcabdyx", taps, taps, np.eye(image.shape[-1]))
    weights = weights.reshape(*weights.shape[:3], -1).astype(np.float32)
    phases = ops.conv(repeat_edges(image, radius, radius), ops.convert_to_tensor(weights), stride)
    return depth_to_space(phases, blocks_per_sample)


def downsample_blocks(blocks: Tensor, resampler: Resampler) -> Tensor:
    """Downsample a block image with Pillow's antialiased bicubic kernel, at any scale.

    Args:
        blocks: (N, H/4, W/4, 16 * planes).
        resampler: Defines the low-resolution grid.

    Returns:
        (N, h, w, planes).
    """
    if resampler.scale < BLOCK_SIZE:
        return resampler.downsample(blocks_to_channels(blocks))
    return resampler.downsample_blocks(blocks)


def resample_features(features: Tensor, scale: int, average: bool = False) -> Tensor:
    """Resample low-resolution features to one pixel for each block.

    Args:
        features: (N, h, w, C).
        scale: Their pixel spacing, in full-resolution pixels.
        average: For `scale` < 4, average the pixels in a block instead of stacking their channels.

    Returns:
        (N, H/4, W/4, C), or (4 / scale)**2 * C channels where pixels are stacked.
    """
    if scale == BLOCK_SIZE:
        return features
    if scale > BLOCK_SIZE:
        return upsample_to_blocks(features, scale // BLOCK_SIZE, "linear", block_size=1)
    if average:
        return change_spacing(features, scale, BLOCK_SIZE)
    stride, channels = BLOCK_SIZE // scale, features.shape[-1]
    identity = np.eye(stride * stride * channels).reshape(stride, stride, channels, -1)
    return convolve(features, identity, stride)


def sum_planes(blocks: Tensor) -> Tensor:
    """Add the planes of a block image.

    Args:
        blocks: (N, H/4, W/4, 16 * planes).

    Returns:
        (N, H/4, W/4, 16).
    """
    plane_count = blocks.shape[-1] // BLOCK_AREA
    return apply_conv1x1(blocks, np.tile(np.eye(BLOCK_AREA), (plane_count, 1)))


@register_serializable
class BicubicEnlarge(PixelLayer):
    """Pillow's bicubic upsampling. That of `tf.image.resize` does not convert to TFLite.

    Args:
        scale: The upsampling factor.

    Inputs:
        One plane, (N, h, w, 1).

    Outputs:
        The upsampled plane, (N, H, W, 1).
    """

    def __init__(self, scale: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale

    def call(self, plane: Tensor) -> Tensor:
        return depth_to_space(Resampler(plane, self.scale).upsample(plane), BLOCK_SIZE)


@register_serializable
class Luminance(PixelLayer):
    """Converts RGB to grayscale.

    Inputs:
        An RGB image, (N, H, W, 3).

    Outputs:
        Its luminance, (N, H, W, 1).
    """

    def call(self, rgb: Tensor) -> Tensor:
        return apply_conv1x1(rgb, LUMINANCE[:, None])


def _get_size(image: Tensor) -> tuple[Any, Any]:
    return ops.shape(image)[1:3]


def resize_tensor(image: Tensor, size: tuple[Any, Any], method: str = "bilinear") -> Tensor:
    """Resize an image without antialiasing.

    Args:
        image: (N, H, W, C).
        size: (height, width). Only TensorFlow has symbolic sizes, and only it can resize to one.
        method: "bilinear" or "nearest".

    Returns:
        (N, height, width, C).
    """
    if _is_static(*size):
        return ops.image.resize(image, size, method)
    import tensorflow as tf

    return tf.image.resize(image, size, method)


def halve_resolution(image: Tensor) -> Tensor:
    """Halve the height and width bilinearly, rounding odd lengths up.

    Args:
        image: (N, H, W, channels).

    Returns:
        (N, ceil(H / 2), ceil(W / 2), channels).
    """
    height, width = _get_size(image)
    return resize_tensor(image, ((height + 1) // 2, (width + 1) // 2))


def upsample_to_full_size(image: Tensor, frame: Tensor, method: str = "bilinear") -> Tensor:
    """Upsample an image from the working resolution to that of a frame, if they differ.

    Args:
        image: (N, h, w, C).
        frame: (N, H, W, any). With static sizes, the graph has no branch.
        method: "bilinear" or "nearest".

    Returns:
        (N, H, W, C).
    """
    (batch, rows, columns, channels), (height, width) = ops.shape(image), _get_size(frame)
    if _is_static(rows, height):
        return image if rows == height else resize_tensor(image, (height, width), method)
    resized_x = ops.cond(
        ops.equal(columns, width),
        lambda: image,
        lambda: resize_tensor(image, (rows, width), method),
    )
    # LiteRT resizes one pixel at a time, so reshape each row to a single pixel. This step is
    # outside the branch because LiteRT reallocates a branch's memory on every call.
    resized_xy = resize_tensor(
        ops.reshape(resized_x, (batch, rows, 1, width * channels)), (height, 1), method
    )
    return ops.reshape(resized_xy, (batch, height, width, channels))


@register_serializable
class ToWorkingSize(PixelLayer):
    """Halves the resolution of a frame repeatedly, as `fuse` does before it scores frames.

    With a static input size, the graph has no branch and no loop.

    Args:
        pixels: The maximum pixel count. Halving also stops at a height or width of 1.

    Inputs:
        An image, (N, H, W, C).

    Outputs:
        The image at the working resolution, (N, ceil(H / 2**k), ceil(W / 2**k), C).
    """

    def __init__(self, pixels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pixels = pixels

    def call(self, image: Tensor) -> Tensor:
        def exceeds_limit(image: Tensor) -> Any:
            height, width = _get_size(image)
            return (height * width > self.pixels) & (height > 1) & (width > 1)

        if not _is_static(*_get_size(image)):
            # LiteRT copies a loop's inputs, so the first halving is outside the loop.
            return ops.cond(
                exceeds_limit(image),
                lambda: ops.while_loop(exceeds_limit, halve_resolution, halve_resolution(image)),
                lambda: image,
            )
        while exceeds_limit(image):
            image = halve_resolution(image)
        return image

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], None, None, input_shape[3])
