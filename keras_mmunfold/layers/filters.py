"""Fixed filters and local regression, as operations that every backend and XNNPACK can run.

A block image holds each 4x4 block of a plane as 16 channels, one plane after another.
Convolutions on block images are dense, unlike those on single planes.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations_with_replacement, product

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.layers.base import Tensor

BLOCK_AREA = BLOCK_SIZE**2
# Orthonormal luminance, red-blue and green-magenta axes, as columns.
OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]).T / np.sqrt([3, 2, 6])
# Weights of those axes in a color distance. Shading changes only the luminance, whereas an object
# boundary also changes the chroma.
COLOR_DISTANCE_WEIGHTS = (1.0, 2.0, 2.0)

# The x derivative, the y derivative and the negative Laplacian / 4, as a (3, 3, 1, 3) kernel.
DERIVATIVES = np.array(
    [
        [[0, 0, 0], [-0.5, 0, 0.5], [0, 0, 0]],
        [[0, -0.5, 0], [0, 0, 0], [0, 0.5, 0]],
        [[0, -0.25, 0], [-0.25, 1, -0.25], [0, -0.25, 0]],
    ]
).transpose(1, 2, 0)[:, :, None]
BINOMIAL = np.outer([1, 2, 1], [1, 2, 1]) / 16

# Maps several images to their windowed means, concatenated along the channel axis.
type WindowAverage = Callable[..., Tensor]


def make_ones_like(template: Tensor) -> Tensor:
    """Create ones without `ones_like`, which fixes the image size in an exported graph.

    Args:
        template: A finite tensor.

    Returns:
        Ones with the shape and dtype of `template`.
    """
    return ops.minimum(ops.abs(template) + 1.0, 1.0)


def convolve(image: Tensor, kernel: object, stride: int | tuple[int, int] = 1) -> Tensor:
    """Cross-correlate an image with a constant kernel, with "same" zero padding.

    Args:
        image: (N, H, W, C), float32.
        kernel: An array-like of shape (kernel height, kernel width, C, output channels).
        stride: In pixels, for both axes or as (y, x).

    Returns:
        (N, ceil(H / stride), ceil(W / stride), output channels).
    """
    return ops.conv(image, ops.convert_to_tensor(np.asarray(kernel, np.float32)), stride, "same")


def apply_conv1x1(image: Tensor, matrix: object) -> Tensor:
    """Multiply every pixel by a constant matrix.

    Args:
        image: (N, H, W, C), float32.
        matrix: An array-like of shape (C, output channels).

    Returns:
        (N, H, W, output channels).
    """
    return convolve(image, np.asarray(matrix)[None, None])


def split_channels(image: Tensor, group_size: int = 1) -> list[Tensor]:
    """Split an image into groups of consecutive channels.

    Args:
        image: (N, H, W, C).
        group_size: The channel count of each group, a divisor of C.

    Returns:
        C / group_size images of shape (N, H, W, group_size).
    """
    group_count = image.shape[-1] // group_size
    if group_count == 1:
        return [image]
    if group_size < BLOCK_AREA:  # For few channels, XNNPACK multiplies faster than it copies.
        return [
            apply_conv1x1(image, selection)
            for selection in np.hsplit(np.eye(group_count * group_size), group_count)
        ]
    if split_count := next((n for n in (4, 3, 2) if group_count % n == 0), None):
        parts = ops.split(image, split_count, axis=-1)
    else:  # XNNPACK supports only even splits, into at most 4 outputs.
        parts = [
            apply_conv1x1(image, selection)
            for selection in np.hsplit(np.eye(group_count * group_size), [group_size])
        ]
    return [group for part in parts for group in split_channels(part, group_size)]


def concat_channels(*images: Tensor) -> Tensor:
    """Concatenate images along the channel axis.

    Args:
        *images: One or more tensors of shape (N, H, W, any).

    Returns:
        (N, H, W, total channels).
    """
    if len(images) > 5:
        # XNNPACK accepts at most 5 inputs. A nested concatenation copies its inputs twice, so nest
        # the consecutive images that have the fewest channels.
        count = min(len(images) - 4, 5)
        start = np.convolve([image.shape[-1] for image in images], np.ones(count), "valid").argmin()
        nested = concat_channels(*images[start : start + count])
        return concat_channels(*images[:start], nested, *images[start + count :])
    return images[0] if len(images) == 1 else ops.concatenate(images, axis=-1)


def depth_to_space(image: Tensor, size: int) -> Tensor:
    """Rearrange channels into spatial blocks (pixel shuffle).

    Args:
        image: (N, h, w, size**2 * C).
        size: The block size in pixels.

    Returns:
        (N, h * size, w * size, C).
    """
    if size == 1:
        return image
    if keras.backend.backend() != "tensorflow":
        return ops.nn.depth_to_space(image, size)
    import tensorflow as tf

    # Keras implements this with reshapes, which would fix the image size in an exported graph.
    return tf.nn.depth_to_space(image, size)


def filter_to_blocks(image: Tensor, filters: np.ndarray) -> Tensor:
    """Filter an image and convert the result to a block image, in one strided convolution.

    Args:
        image: (N, H, W, C), with H and W multiples of 4.
        filters: (size, size, C, planes), with an odd size. The padding is zero.

    Returns:
        The block image, (N, H/4, W/4, 16 * planes).
    """
    size = len(filters)
    kernel = np.zeros(
        (BLOCK_SIZE + size - 1, BLOCK_SIZE + size - 1, *filters.shape[2:], BLOCK_SIZE, BLOCK_SIZE)
    )
    for y, x in np.ndindex(BLOCK_SIZE, BLOCK_SIZE):
        kernel[y : y + size, x : x + size, ..., y, x] = filters
    return convolve(image, kernel.reshape(*kernel.shape[:3], -1), BLOCK_SIZE)


def blocks_to_image(blocks: Tensor) -> Tensor:
    """Convert a block image to a full-resolution grayscale or RGB image.

    Args:
        blocks: One gray plane, (N, H/4, W/4, 16), or three opponent planes, (N, H/4, W/4, 48).

    Returns:
        The grayscale image, (N, H, W, 1), or the RGB image, (N, H, W, 3).
    """
    if (channels := blocks.shape[-1]) > BLOCK_AREA:  # `depth_to_space` expects interleaved planes.
        blocks = apply_conv1x1(
            blocks,
            np.einsum("pq,ck->kpqc", np.eye(BLOCK_AREA), OPPONENT).reshape(channels, channels),
        )
    return depth_to_space(blocks, BLOCK_SIZE)


def blocks_to_channels(blocks: Tensor) -> Tensor:
    """Convert a block image to a full-resolution image with one channel for each plane.

    Args:
        blocks: (N, H/4, W/4, 16 * planes).

    Returns:
        (N, H, W, planes).
    """
    channels = blocks.shape[-1]
    order = np.arange(channels).reshape(-1, BLOCK_AREA).T.ravel()
    return depth_to_space(apply_conv1x1(blocks, np.eye(channels)[:, order]), BLOCK_SIZE)


def rgb_to_opponent_blocks(rgb: Tensor) -> Tensor:
    """Convert an RGB image to a block image in the `OPPONENT` color space.

    Args:
        rgb: (N, H, W, 3).

    Returns:
        (N, H/4, W/4, 48).
    """
    return filter_to_blocks(rgb, OPPONENT[None, None])


def average_blocks(*images: Tensor) -> Tensor:
    """Compute the mean of each 4x4 block of each plane.

    Args:
        *images: Block images, (N, H/4, W/4, 16 * planes).

    Returns:
        (N, H/4, W/4, total planes).
    """
    mean_weights = np.full((BLOCK_AREA, 1), 1 / BLOCK_AREA)
    return concat_channels(
        *(
            apply_conv1x1(blocks, np.kron(np.eye(blocks.shape[-1] // BLOCK_AREA), mean_weights))
            for blocks in images
        )
    )


def change_spacing(image: Tensor, spacing: int, new_spacing: int) -> Tensor:
    """Resample an image by box averaging or by pixel repetition.

    Args:
        image: (N, H / spacing, W / spacing, C).
        spacing: The distance between its pixels, in full-resolution pixels.
        new_spacing: That distance in the result, a multiple or a divisor of `spacing`.

    Returns:
        (N, H / new_spacing, W / new_spacing, C).
    """
    if new_spacing > spacing:
        return ops.average_pool(image, new_spacing // spacing, new_spacing // spacing)
    repeats = spacing // new_spacing
    return depth_to_space(concat_channels(*[image] * repeats**2), repeats)


def filter_separable(image: Tensor, taps: np.ndarray, stride: int = 1) -> Tensor:
    """Filter each channel along both axes, with zero padding.

    Args:
        image: (N, H, W, C).
        taps: The one-dimensional kernel.
        stride: The subsampling factor along both axes.

    Returns:
        (N, ceil(H / stride), ceil(W / stride), C).
    """
    kernel = np.tile(taps[:, None, None, None], (1, 1, image.shape[-1], 1)).astype(np.float32)
    if stride == 1:
        for axis_kernel in (kernel, kernel.swapaxes(0, 1)):
            image = ops.depthwise_conv(image, ops.convert_to_tensor(axis_kernel), padding="same")
        return image
    # A depthwise filter cannot stride along one axis.
    dense_kernel = kernel * np.eye(image.shape[-1])
    return convolve(
        convolve(image, dense_kernel, (stride, 1)), dense_kernel.swapaxes(0, 1), (1, stride)
    )


def make_gaussian_taps(sigma: float, max_radius: int | None = None) -> np.ndarray:
    """Create a one-dimensional Gaussian kernel, truncated at 2.5 standard deviations.

    Args:
        sigma: The standard deviation in pixels.
        max_radius: A further limit on the radius in pixels, or None.

    Returns:
        An odd number of taps that sum to 1.
    """
    radius = min(int(2.5 * sigma + 0.5), max_radius or 2**16)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()


def sum_gaussian_window(*images: Tensor, sigma: float) -> Tensor:
    """Compute Gaussian-weighted local sums.

    Zero padding attenuates the sums at the border, so use them only in ratios.

    Args:
        *images: Tensors of shape (N, H, W, any).
        sigma: The standard deviation of the window, in pixels.

    Returns:
        The concatenated sums, (N, H, W, total channels).
    """
    return filter_separable(concat_channels(*images), make_gaussian_taps(sigma))


def _compute_moments(pairs: Iterable[Sequence[Tensor]], average: WindowAverage) -> list[Tensor]:
    """Return the local mean of each pair's product."""
    products = [first * second for first, second in pairs]
    means = average(*products)
    return split_channels(means, means.shape[-1] // len(products))


def compute_local_gram(regressors: Sequence[Tensor], average: WindowAverage) -> list[Tensor]:
    """Compute the local Gram matrix, which regressions on the same regressors can share.

    Args:
        regressors: Images of one shape.
        average: The window function.

    Returns:
        The upper triangle in row-major order, with one image for each entry.
    """
    return _compute_moments(combinations_with_replacement(regressors, 2), average)


def solve_local_ridge(
    responses: Sequence[Tensor],
    regressors: Sequence[Tensor],
    average: WindowAverage,
    ridge: Tensor,
    relative_ridge: float = 0.0,
    gram: Sequence[Tensor] | None = None,
) -> list[list[Tensor]]:
    """Solve a ridge regression in a window around every pixel, in closed form.

    Each channel is a separate problem. The ridge makes the normal equations positive definite, so
    Gaussian elimination needs no pivoting.

    Args:
        responses: The images to predict, (N, H, W, C).
        regressors: The images to predict them from, of the same shape.
        average: The window function. It may also downsample.
        ridge: A positive number or image that is added to the diagonal of the Gram matrix.
        relative_ridge: The fraction of the first regressor's local energy to add to `ridge`.
        gram: The result of `compute_local_gram`, or None to compute it here.

    Returns:
        For each response, one coefficient image for each regressor.
    """
    regressor_count = len(regressors)
    columns = [*regressors, *responses]
    pairs = [
        *combinations_with_replacement(range(regressor_count), 2),
        *product(range(regressor_count), range(regressor_count, len(columns))),
    ]
    precomputed_moments = gram or []
    remaining_moments = _compute_moments(
        ((columns[i], columns[j]) for i, j in pairs[len(precomputed_moments) :]), average
    )
    moments = dict(zip(pairs, [*precomputed_moments, *remaining_moments], strict=True))
    if relative_ridge:
        ridge = ridge + relative_ridge * moments[0, 0]
    factors = {}
    for i in range(regressor_count):
        pivot = moments[i, i] + ridge
        for j in range(i + 1, len(columns)):
            factors[i, j] = moments[i, j] / pivot
        for j, k in pairs:
            if j > i:
                moments[j, k] = moments[j, k] - factors[i, j] * moments[i, k]
    solutions = []
    for response_index in range(regressor_count, len(columns)):
        solution: dict[int, Tensor] = {}
        for i in reversed(range(regressor_count)):
            value = factors[i, response_index]
            for j, coefficient in solution.items():
                value = value - factors[i, j] * coefficient
            solution[i] = value
        solutions.append([solution[i] for i in range(regressor_count)])
    return solutions


def sum_products(first_factors: Sequence[Tensor], second_factors: Sequence[Tensor]) -> Tensor:
    """Compute the elementwise dot product of two sequences of tensors.

    Args:
        first_factors: One or more tensors.
        second_factors: The same number of tensors, which broadcast with them.

    Returns:
        The sum of the pairwise products.
    """
    first, *rest = (a * b for a, b in zip(first_factors, second_factors, strict=True))
    return sum(rest, first)
