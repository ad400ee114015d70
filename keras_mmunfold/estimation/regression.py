"""Regression of a target's high frequencies on its guide's, over patches or in local windows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from keras_mmunfold.estimation.measurement import MAX_RATIO, RegisteredPair
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import PSF, apply_channel_matrix, blur_image
from keras_mmunfold.image.values import estimate_measurement_range

MAX_INDIVIDUAL_BANDS = 16  # A target with more bands is a cube.
_CUBE_PATCH_LENGTH = 32  # In samples. The many bands of a cube average out the noise.

_MIN_PATCH_VALID_FRACTION = 0.9  # A patch with fewer valid pixels is replaced if possible.
_MAX_CANDIDATES_PER_AXIS = 7  # Replacements are selected from a grid of patches of this size.
_MAX_NODATA_WEIGHT = 0.01  # A sample is invalid if guide nodata has this weight in its PSF.
_NODATA_PSF = PSF("gaussian", 0.1)  # It is wider than nearly any PSF that is estimated.
_PATCH_HALO = 3  # In samples. This much of the guide around a patch covers the PSF and the offset.
BLOCK_LENGTH = 8  # In samples. Each block has its own gain from the guide to the target.

_GAIN_WINDOW_SIGMA = 1.2  # In samples. From 0.8 to 2, the training scenes score within 1%.
_MAX_LOCAL_GAIN = 3.0  # A larger gain amplifies the guide's noise where it misses an edge.
_MIN_ENERGY = 1e-10  # In squared normalized units. It is below the quantization noise of 16 bits.
_MAX_FILTERED_BANDS = 128  # OpenCV's limit on the channel count.
_LUMINANCE_RANGE = 0.4  # Of a pseudo-RGB guide. The headroom keeps bright roofs from clipping.
_CHROMA_BASIS = np.array([[1, 0, -1], [1, -2, 1]], np.float32) / np.sqrt(
    [[2], [6]], dtype=np.float32
)


# Most patches have the same subpixel phase, and most trials change only one axis.
_get_psf_matrix = lru_cache(16)(PSF.build_matrix)


def _apply_lowpass_filter(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (5, 5), 0.8).reshape(image.shape)


def apply_highpass_filter(image: np.ndarray, valid_mask: np.ndarray | None = None) -> np.ndarray:
    """Extract the highest octave, which best predicts how images relate above Nyquist.

    Args:
        image: A float32 array of shape (height, width) or (height, width, bands).
        valid_mask: A boolean array of shape (height, width). Other pixels have no effect on the
            result, which is 0 there. None uses all pixels.

    Returns:
        An array of the same shape and dtype.
    """
    if image.ndim == 3 and image.shape[-1] > _MAX_FILTERED_BANDS:
        chunks = np.array_split(image, -(-image.shape[-1] // _MAX_FILTERED_BANDS), axis=-1)
        return np.dstack([apply_highpass_filter(chunk, valid_mask) for chunk in chunks])
    if valid_mask is None:
        return image - _apply_lowpass_filter(image)
    weights = valid_mask.astype(np.float32).reshape(valid_mask.shape + (1,) * (image.ndim - 2))
    masked = image * weights
    return masked - _apply_lowpass_filter(masked) * (
        weights / (_apply_lowpass_filter(weights) + 1e-20)
    )


def _compute_moments(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean product of each band of `first` with each band of `second`."""
    first, second = (image.reshape(-1, image.shape[-1]) for image in (first, second))
    return (first.T @ second).astype(np.float64) / len(first)


def fit_injection_gains(guide_high_pass: np.ndarray, target_high_pass: np.ndarray) -> np.ndarray:
    """Fit each target band as a linear combination of the guide's bands, by ridge regression.

    Args:
        guide_high_pass: The regressors, of shape (..., guide bands).
        target_high_pass: The responses at the same pixels, of shape (..., target bands).

    Returns:
        A float32 matrix of shape (guide bands, target bands).
    """
    gram = _compute_moments(guide_high_pass, guide_high_pass)
    gram += (1e-4 * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    cross_moments = _compute_moments(guide_high_pass, target_high_pass)
    return np.linalg.solve(gram, cross_moments).astype(np.float32)


def fit_local_gains(
    prediction: np.ndarray, target: np.ndarray, valid_mask: np.ndarray | None = None
) -> np.ndarray:
    """Fit the gain from a prediction's high frequencies to a band's, around each sample.

    The ridge draws the gain toward 1, and equals the local residual energy. So the gain is 0 where
    the band is flat, and 1 where the window cannot determine it.

    Args:
        prediction: The band as predicted by scene-wide gains, of shape (height, width).
        target: The measured band, of the same shape.
        valid_mask: A boolean array of the same shape, or None if all samples are valid.

    Returns:
        A float32 array of the same shape, which is 0 at invalid samples.
    """
    x, y = (apply_highpass_filter(plane, valid_mask) for plane in (prediction, target))
    xx, xy, yy = (blur_image(product, _GAIN_WINDOW_SIGMA) for product in (x * x, x * y, y * y))
    xx += _MIN_ENERGY
    ridge = np.maximum(yy - xy * xy / xx, 0)
    gains = np.clip((xy + ridge) / (xx + ridge), -_MAX_LOCAL_GAIN, _MAX_LOCAL_GAIN)
    return gains if valid_mask is None else gains * valid_mask


def compute_principal_axes(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the principal axes of an image's bands, without centering them.

    Args:
        image: An array of shape (..., bands).

    Returns:
        The mean energy along each axis in descending order, and a float32 matrix of shape
        (bands, bands) whose columns are the axes. Each column has a nonnegative sum.
    """
    energies, axes = np.linalg.eigh(_compute_moments(image, image))
    axes *= np.where(axes.sum(axis=0) < 0, -1, 1)
    return energies[::-1], axes[:, ::-1].astype(np.float32)


@dataclass(frozen=True)
class ChannelTransform:
    """An affine map between the channels of two images. Call it on an image to apply it.

    Attributes:
        matrix: An array of shape (input channels, output channels).
        offset: An array of shape (output channels,).
    """

    matrix: np.ndarray
    offset: np.ndarray

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return apply_channel_matrix(image, self.matrix) + self.offset


def _fit_normalization(image: np.ndarray, matrix: np.ndarray) -> ChannelTransform:
    """Rescale `matrix` so that most values in each channel of `image @ matrix` are in [0, 1]."""
    ranges = [estimate_measurement_range(image @ column) for column in matrix.T]
    offsets, scales = np.array([(x.offset, x.scale or 1) for x in ranges], np.float32).T
    return ChannelTransform(matrix / scales, -offsets / scales)


def fit_pseudo_rgb(guide: np.ndarray, gains: np.ndarray) -> ChannelTransform:
    """Fit a map from a multiband guide to the RGB image that a network expects.

    Luminance is the guide weighted by `gains`. Chroma is the residual's two principal components.

    Args:
        guide: Samples of the guide, as floats of shape (height, width, bands).
        gains: The band weights that best predict the target, of shape (bands,).

    Returns:
        A float32 transform from the guide's bands to RGB from about 0 to 1.
    """
    luminance = _fit_normalization(guide, gains[:, None])
    centered = (guide - guide.mean(axis=(0, 1))).reshape(-1, guide.shape[-1])
    projection = centered @ luminance.matrix
    residual_matrix = np.eye(len(gains)) - luminance.matrix @ (projection.T @ centered) / (
        np.square(projection).sum() + 1e-12
    )
    residual_axes = compute_principal_axes(centered @ residual_matrix)[1][:, :2]
    chroma_matrix = 0.2 * residual_matrix @ residual_axes @ _CHROMA_BASIS
    offset = 0.15 + _LUMINANCE_RANGE * luminance.offset - guide.mean(axis=(0, 1)) @ chroma_matrix
    matrix = _LUMINANCE_RANGE * luminance.matrix + chroma_matrix
    return ChannelTransform(matrix.astype(np.float32), offset.astype(np.float32))


class _Span(NamedTuple):
    """The extent of a patch along one axis."""

    target: slice
    guide: slice  # It includes the halo.
    origin: float  # The center of the first sample, in pixels from the start of `guide`.


def _distribute_spans(
    grid: Grid,
    guide_size: tuple[int, int],
    axis: int,
    max_length: int,
    max_count: int,
    is_dense: bool,
) -> list[_Span]:
    """Distribute patches evenly along an axis of `grid`. Dense ones extend to both of its ends."""
    origin, spacing = grid.matrix[1 - axis, [2, 1 - axis]].tolist()
    target_length, guide_length = grid.size[axis], guide_size[axis]
    length = min(int(np.clip(160 / spacing, 24, 96)), max_length)
    if target_length <= 1.4 * length:
        count, length = 1, target_length
    else:
        count = int(np.clip(target_length / (1.66 * length), 2, max_count))
        length = min(target_length // count, length)
    extent = min(int((length + 2 * _PATCH_HALO) * spacing) + 4, guide_length)
    starts = (2 * np.arange(count) + 1) * target_length // (2 * count) - length // 2
    if is_dense:
        count = min(-(-target_length // length), _MAX_CANDIDATES_PER_AXIS)
        starts = np.linspace(0, target_length - length, count).astype(int)
    spans = []
    for start in starts.tolist():
        center = origin + (start + (length - 1) / 2) * spacing
        first = min(max(int(center - extent / 2 + 1), 0), guide_length - extent)
        patch_origin = round(origin + start * spacing - first, 9)
        spans.append(
            _Span(slice(start, start + length), slice(first, first + extent), patch_origin)
        )
    return spans


def combine_valid_masks(
    sample_mask: np.ndarray | None,
    guide_mask: np.ndarray | None,
    downsample: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray | None:
    """Find the samples that are valid, and whose PSF covers only valid pixels of the guide.

    Args:
        sample_mask: The boolean mask of the valid samples, or None if all are valid.
        guide_mask: The boolean mask of the valid guide pixels, or None if all are valid.
        downsample: Applies the forward model to a float32 array with the shape of `guide_mask`.

    Returns:
        A boolean mask of the samples, or None if both masks are None.
    """
    if guide_mask is None:
        return sample_mask
    is_covered = np.abs(downsample((~guide_mask).astype(np.float32))) < _MAX_NODATA_WEIGHT
    return is_covered if sample_mask is None else is_covered & sample_mask


def _stack_masks(masks: list[np.ndarray | None], shape: tuple[int, ...]) -> np.ndarray | None:
    """Stack the valid masks of patches of one `shape`. None stands for a mask of only True."""
    if all(mask is None for mask in masks):
        return None
    return np.stack([np.ones(shape, bool) if mask is None else mask for mask in masks])


class PatchSample:
    """A few patches of a pair, which make estimation cost the same at any image size.

    The patches avoid nodata. Arrays at the target's resolution hold them one below the other.

    Args:
        pair: The registered target and guide.
        max_length: An upper bound on the nominal height and width of a patch, in samples.
        max_count: The largest number of patches along an axis, at least 2.

    Attributes:
        target: The normalized samples, of shape (height, width, bands).
        guide: The guide with halos, of shape (bands, patches, guide height, guide width).
        valid_mask: The boolean (height, width) mask of the samples that take part in a fit. It
            excludes nodata in either image, and two rows that separate adjacent patches.
        guide_grid: The grid on which the guide is read. The guide is resampled only if the target
            is rotated or the ratio exceeds `MAX_RATIO`.
        spacing: The vertical distance between samples, in pixels of `guide_grid`.
    """

    def __init__(self, pair: RegisteredPair, max_length: int = 96, max_count: int = 3) -> None:
        if pair.samples.shape[-1] > MAX_INDIVIDUAL_BANDS:
            max_length = min(max_length, _CUBE_PATCH_LENGTH)
        grid, self.guide_grid = pair.sensor.samples, Grid(pair.guide.size)
        if grid.is_rotated or grid.spacing > MAX_RATIO:
            self.guide_grid = grid.scale_size(min(grid.spacing, MAX_RATIO))
        grid, guide = grid.relative_to(self.guide_grid), pair.guide.with_grid(self.guide_grid)
        self._x_spacing, self.spacing = grid.matrix.diagonal()[:2].tolist()

        def list_patches(is_dense: bool) -> list[tuple[_Span, _Span]]:
            rows, columns = (
                _distribute_spans(grid, guide.size, axis, max_length, max_count, is_dense)
                for axis in (0, 1)
            )
            return list(product(rows, columns))

        def read_masks(y: _Span, x: _Span) -> tuple[np.ndarray | None, np.ndarray | None]:
            return (
                pair.samples.read_valid_mask(y.target, x.target),
                guide.read_valid_mask(y.guide, x.guide),
            )

        patches = list_patches(is_dense=False)
        masks = [read_masks(*patch) for patch in patches]
        if min(map(_compute_valid_fraction, masks)) < _MIN_PATCH_VALID_FRACTION:
            candidates = list_patches(is_dense=True)
            masks = [read_masks(*patch) for patch in candidates]
            indices = _select_valid_patches(list(map(_compute_valid_fraction, masks)), len(patches))
            patches, masks = [candidates[k] for k in indices], [masks[k] for k in indices]
        self._patches = patches
        self._block_masks: dict[tuple[int, float], np.ndarray] = {}
        self.target = np.vstack([pair.samples[y.target, x.target] for y, x in patches])
        windows = [guide.read_bands(y.guide, x.guide).transpose(2, 0, 1) for y, x in patches]
        self.guide = np.empty((len(windows[0]), len(windows), *windows[0].shape[1:]), np.float32)
        np.stack(windows, axis=1, out=self.guide)

        self._shape = len(patches), len(self.target) // len(patches), self.target.shape[1]
        valid_mask = combine_valid_masks(
            _stack_masks([mask for mask, _ in masks], self._shape[1:]),
            _stack_masks([mask for _, mask in masks], self.guide.shape[2:]),
            lambda plane: self.downsample(plane, _NODATA_PSF).reshape(self._shape),
        )
        valid_mask = np.ones(self._shape, bool) if valid_mask is None else valid_mask
        valid_mask[:-1, -2:] = False
        self.valid_mask = valid_mask.reshape(self.target.shape[:2])

    def downsample(
        self, planes: np.ndarray, psf: PSF, offset: tuple[float, float] = (0, 0)
    ) -> np.ndarray:
        """Apply a forward model to planes at the pixels of `guide`.

        Args:
            planes: An array with the shape of `guide`, or of one of its bands.
            psf: The sampling kernel.
            offset: The samples' (x, y) displacement, in pixels of `guide_grid`.

        Returns:
            The values at the pixels of `target`, with any band axis last.
        """

        def stack_matrices(axis: int, spacing: float) -> np.ndarray:
            shift = offset[1 - axis] + psf.offset[1 - axis] * spacing
            sizes = self._shape[1 + axis], planes.shape[axis - 2]
            origins = [patch[axis].origin + shift for patch in self._patches]
            return np.stack([_get_psf_matrix(psf, origin, spacing, *sizes) for origin in origins])

        y_matrices, x_matrices = stack_matrices(0, self.spacing), stack_matrices(1, self._x_spacing)
        samples = (y_matrices @ planes @ x_matrices.mT).reshape(-1, *self.target.shape[:2])
        return samples[0] if planes.ndim == 3 else np.ascontiguousarray(np.moveaxis(samples, 0, -1))

    def apply_highpass_filter(self, image: np.ndarray) -> np.ndarray:
        """Extract the highest octave from the valid samples.

        Args:
            image: An array at the pixels of `target`, with an optional band axis.

        Returns:
            An array of the same shape, which is 0 outside `valid_mask`.
        """
        return apply_highpass_filter(image, self.valid_mask)

    def split_into_blocks(
        self, image: np.ndarray, size: int = BLOCK_LENGTH, min_valid_fraction: float = 0.5
    ) -> np.ndarray:
        """Cut the patches into square blocks.

        Args:
            image: An array at the pixels of `target`, with an optional band axis.
            size: The height and width of a block, in samples.
            min_valid_fraction: Blocks with a smaller fraction of valid samples are omitted.

        Returns:
            An array of shape (blocks, size, size), followed by the band axis of `image`.
        """
        patch_count, row_count, column_count = np.floor_divide(self._shape, (1, size, size))

        def split_array(array: np.ndarray) -> np.ndarray:
            bands = array.shape[2:]
            patches = array.reshape(*self._shape, *bands)
            cropped = patches[:, : row_count * size, : column_count * size]
            blocks = cropped.reshape(patch_count, row_count, size, column_count, size, *bands)
            return blocks.swapaxes(2, 3).reshape(-1, size, size, *bands)

        if (key := (size, min_valid_fraction)) not in self._block_masks:
            fractions = split_array(self.valid_mask).mean(axis=(1, 2))
            self._block_masks[key] = fractions >= min_valid_fraction
        return split_array(image)[self._block_masks[key]]

    @property
    def has_blocks(self) -> bool:
        """Whether any block has enough valid samples to fit a PSF to."""
        return bool(len(self.split_into_blocks(self.valid_mask)))

    @cached_property
    def target_high_pass(self) -> np.ndarray:
        """The highest octave of `target`."""
        return self.apply_highpass_filter(self.target)

    @cached_property
    def regressors(self) -> tuple[np.ndarray, np.ndarray]:
        """Planes like `guide` that predict the target, and the high-pass of their samples."""
        planes = self.guide
        if len(planes) <= 3:  # Gray and RGB guides are gamma-encoded, and most sensors are linear.
            planes = np.concatenate([planes, planes * planes])
        return planes, self.apply_highpass_filter(self.downsample(planes, PSF()))


def _compute_valid_fraction(masks: tuple[np.ndarray | None, ...]) -> float:
    return min(1.0 if mask is None else float(mask.mean()) for mask in masks)


def _select_valid_patches(valid_fractions: list[float], count: int) -> list[int]:
    """Return the indices of `count` patches, spread evenly over those with the least nodata."""
    threshold = min(sorted(valid_fractions)[-count], _MIN_PATCH_VALID_FRACTION)
    eligible = np.flatnonzero(np.greater_equal(valid_fractions, threshold))
    return eligible[np.linspace(0, len(eligible) - 1, count).round().astype(int)].tolist()
