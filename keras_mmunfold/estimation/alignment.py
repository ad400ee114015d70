"""Alignment of frames that differ in exposure or focus.

A transform is a 3x3 matrix that maps pixel coordinates (x, y, 1) of a fixed frame to those of a
moving frame. Sizes are (height, width).

A pair is aligned coarse to fine, by Gauss-Newton steps on a band-pass pyramid. Each block has its
own gain and blur, and is weighted by its correlation, which suppresses clipped and moving regions.
Frames of equal exposure are compared in linear light, where defocus does not displace an edge.

The estimate starts as the identity. A hypothesis (a search peak, a refinement on a finer level or a
more complex motion model) replaces it only if it is significantly better on held-out blocks.

The two ends of a focus stack or bracket may share no detail, so `AlignmentTree` aligns each frame
to its most similar neighbor, and checks each such edge in a cycle of three frames.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

from keras_mmunfold.estimation.registration import (
    MOTION_MODELS,
    compute_motion_jacobian,
    is_significant,
)
from keras_mmunfold.image.grid import to_homogeneous, transform_points
from keras_mmunfold.image.resampling import interpolate_image, make_resize_matrix

MotionModel = Literal["similarity", "homography"]

_GRAY_LEVELS = np.linspace(0, 1, 256)
_GAMMA = 2.2
_MIN_ALIGNMENT_SIZE = 32  # In pixels, along the shorter axis.
_COARSEST_LEVEL_PIXELS = 2**13
# A larger ratio of mean linear luminance indicates a bracket. Defocus preserves that mean.
_BRACKET_EXPOSURE_RATIO = 1.3
_NOISE_VARIANCE = 0.3**2  # In squared gray levels.
_MIN_DETAIL_ENERGY = 10 * _NOISE_VARIANCE  # A block with less is no evidence.
_MIN_TEXTURED_FRACTION = 0.02  # Fraction of the blocks that must have detail in both frames.
_BLOCK_ROWS = 8  # The rows of each block that are compared.
_FILTER_SIZE = 9  # In pixels of the pyramid level. The band-pass filter's support.
# Of a block and the filter's support around it. This excludes the outline of a nodata region and of
# the frame.
_MAX_NODATA_FRACTION = 0.1
_RESIDUAL_FLOOR = 0.03  # Added to a block's unexplained variance fraction, to bound its weight.
_CONVERGED_DISPLACEMENT = 0.02  # In pixels of the pyramid level.
_STEP_BUDGET = 2**19  # Pixels times Gauss-Newton steps for one level, within 3 to 15 steps.
_LEVEL_UNCERTAINTY = 2.0  # In pixels of the next finer level, per unit of sqrt(1 - correlation).
# Mean decreases in log residual, for a new transform and for a more complex motion model. They and
# the z-score were chosen on training brackets and synthetic focus stacks with planted transforms.
_MIN_IMPROVEMENT, _MIN_MODEL_IMPROVEMENT = 0.02, 0.05
_MIN_Z_SCORE = 4.0  # In standard errors, which assume independence although blocks overlap.
_SKIP_SEARCH_CORRELATION = 0.85  # Above this, no search is run.
_SEARCH_ZOOMS = 1.07 ** np.arange(-4, 5)
_SEARCH_ANGLES = (-12, -6, 0, 6, 12)  # In degrees.
_SEARCH_PEAK_COUNT = 2

_COARSE_ALIGNMENT_PIXELS = 2**15
_SHARPNESS_MAP_SIZE = 48  # In pixels.
# Neighboring frames correlate at 0.6 or more, and frames of different scenes at less than 0.2.
_MIN_NEIGHBOR_CORRELATION = 0.3
# Distance per unit of log zoom. Zoom varies with focus (focus breathing), so it distinguishes a
# frame that is focused in front of a surface from one that is focused behind it.
_ZOOM_DISTANCE_WEIGHT = 30
_MAX_CYCLE_ERROR = 1.0  # In pixels of the coarse planes.
_MAX_MATCH_ATTEMPTS = 4  # Candidate neighbors that are tried for each frame.


class FrameAlignmentError(Exception):
    """A frame matches no other. `args` holds its index and that of the most similar frame."""


def make_point_grid(size: Sequence[int], count: int) -> np.ndarray:
    """Return evenly spaced points that include the four corner pixels of an image.

    Args:
        size: The image's (height, width).
        count: The number of points along each axis.

    Returns:
        Coordinates (x, y), of shape (count * count, 2).
    """
    x, y = (np.linspace(0, length - 1, count) for length in (size[1], size[0]))
    return np.dstack(np.meshgrid(x, y)).reshape(-1, 2)


def compute_max_displacement(transform: np.ndarray, size: Sequence[int]) -> float:
    """Compute the largest displacement of an image's corners, edge midpoints and center.

    Args:
        transform: A 3x3 matrix.
        size: The image's (height, width).

    Returns:
        The Euclidean distance in pixels.
    """
    points = make_point_grid(size, 3)
    return float(np.linalg.norm(transform_points(points, transform) - points, axis=1).max())


def compute_zoom(transform: np.ndarray) -> float:
    """Compute the isotropic scale factor of a transform.

    Args:
        transform: A 3x3 matrix.

    Returns:
        The ratio of a length in the moving frame to that length in the fixed frame.
    """
    return float(np.sqrt(abs(np.linalg.det(transform[:2, :2] / transform[2, 2]))))


def rescale_transform(
    transform: np.ndarray, size: Sequence[int], new_size: Sequence[int]
) -> np.ndarray:
    """Convert a transform to another resolution.

    Args:
        transform: A 3x3 matrix between two frames of `size`.
        size: The frames' current (height, width).
        new_size: Their (height, width) after resizing.

    Returns:
        The 3x3 matrix between the resized frames.
    """
    scaling = to_homogeneous(make_resize_matrix(tuple(new_size), tuple(size)))
    return np.linalg.inv(scaling) @ transform @ scaling


def reduce_image(image: np.ndarray, max_pixels: int) -> np.ndarray:
    """Halve an image repeatedly, rounding odd lengths up.

    Args:
        image: An array of shape (height, width) or (height, width, channels).
        max_pixels: Halving stops at this pixel count or below, or when an axis has length 1.

    Returns:
        The downsampled image, of the same dtype. This is `image` itself if it is small enough.
    """
    while image.shape[0] * image.shape[1] > max_pixels and min(image.shape[:2]) > 1:
        image = interpolate_image(image, [(length + 1) // 2 for length in image.shape[:2]])
    return image


def reduce_mask(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Downsample a mask as `reduce_image` downsamples its image.

    Args:
        mask: A boolean array of shape (height, width).
        size: The (height, width) that `reduce_image` produced.

    Returns:
        A boolean array of `size`, which is True where a contributing pixel was True.
    """
    return reduce_image(mask.view(np.uint8) * np.uint8(255), size[0] * size[1]) > 0


def warp_inverse(
    image: np.ndarray,
    transform: np.ndarray,
    interpolation: int = cv2.INTER_CUBIC,
    border_mode: int = cv2.BORDER_REPLICATE,
) -> np.ndarray:
    """Resample a moving frame at the pixels of the fixed frame.

    Args:
        image: The moving frame, of shape (height, width) or (height, width, channels).
        transform: The affine or projective 3x3 matrix from the fixed frame to the moving one.
        interpolation: A `cv2.INTER_*` flag.
        border_mode: A `cv2.BORDER_*` flag.

    Returns:
        An array of the shape and dtype of `image`.
    """
    options = image.shape[1::-1], None, interpolation | cv2.WARP_INVERSE_MAP, border_mode
    if transform[2, :2].any():
        return cv2.warpPerspective(image, transform, *options).reshape(image.shape)
    return cv2.warpAffine(image, transform[:2] / transform[2, 2], *options).reshape(image.shape)


class _Plane(NamedTuple):
    luminance: np.ndarray  # uint8.
    nodata: np.ndarray | None  # uint8. Each pixel's nodata fraction, times 255.

    def reduce(self, max_pixels: int) -> _Plane:
        nodata = None if self.nodata is None else reduce_image(self.nodata, max_pixels)
        return _Plane(reduce_image(self.luminance, max_pixels), nodata)


class _BandPassLevel(NamedTuple):
    band_pass: np.ndarray
    local_mean: np.ndarray
    nodata: np.ndarray | None  # As in `_Plane`.


class _BlockComparison(NamedTuple):
    """The comparison of two frames under one transform. Each array has a row for each block."""

    is_valid: np.ndarray  # Whether the block is inside both frames and free of nodata.
    energy: np.ndarray  # The moving frame's mean square, in squared gray levels.
    correlation: np.ndarray  # With the fixed frame, given the best gain and blur.
    gradient_products: np.ndarray  # Mean products with the fixed frame's x and y gradients.


def _build_tone_tables(histograms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return lookup tables that map two frames to their midway histogram.

    The tables are constant where either frame clips. The output has the lower of the two contrasts,
    so that the noise of a black frame is not amplified.
    """
    cdfs = [(np.cumsum(counts) - counts / 2) / counts.sum() for counts in histograms]
    low, high = max(cdf[2] for cdf in cdfs), min(cdf[252] for cdf in cdfs)

    def invert_cdfs(quantiles: np.ndarray) -> np.ndarray:
        return np.array([np.interp(quantiles.clip(low, high), cdf, _GRAY_LEVELS) for cdf in cdfs])

    contrasts = invert_cdfs(np.linspace(0.001, 0.999, 256)).std(axis=1) + 1e-4
    return [invert_cdfs(cdf).sum(axis=0) * contrasts.min() / contrasts.sum() for cdf in cdfs]


def _build_pyramid(plane: _Plane, table: np.ndarray) -> list[_BandPassLevel]:
    """Return the band-pass pyramid of a plane after a lookup table, coarsest level first."""
    image = cv2.LUT(plane.luminance, table.astype(np.float32))
    nodata = plane.nodata
    pyramid: list[_BandPassLevel] = []
    while True:
        local_mean = cv2.blur(image, (_FILTER_SIZE, _FILTER_SIZE))
        band_pass = cv2.GaussianBlur(image, (3, 3), 0) - local_mean
        pyramid.insert(0, _BandPassLevel(band_pass, local_mean, nodata))
        if image.size <= _COARSEST_LEVEL_PIXELS or min(image.shape) < _MIN_ALIGNMENT_SIZE:
            return pyramid
        size = [length // 2 for length in image.shape]
        image = interpolate_image(image, size, cv2.INTER_AREA)
        nodata = None if nodata is None else interpolate_image(nodata, size, cv2.INTER_AREA)


class _LevelAligner:
    """Aligns one pyramid level of two frames. Transforms are in pixels of `frame_size`."""

    def __init__(
        self,
        fixed: _BandPassLevel,
        moving: _BandPassLevel,
        frame_size: Sequence[int],
        is_bracket: bool,
    ) -> None:
        self._levels, self.is_bracket = (fixed, moving), is_bracket
        self._size = height, width = fixed.band_pass.shape
        self._to_frame = to_homogeneous(make_resize_matrix(self._size, tuple(frame_size)))
        self._from_frame = np.linalg.inv(self._to_frame)
        is_small = height * width <= _COARSE_ALIGNMENT_PIXELS or min(self._size) < 64
        self._block_size = size = 8 if is_small else 16
        self._max_steps = int(np.clip(_STEP_BUDGET / (height * width), 3, 15))
        # The grid is inset, because the filter's response at the border is no evidence.
        counts = (np.array(self._size) - 6) // size
        top, left = (self._size - counts * size) // 2
        # The band is oversampled, so every other row of a large block suffices.
        row_step = size // _BLOCK_ROWS
        self._window = np.s_[
            top : top + counts[0] * size : row_step, left : left + counts[1] * size
        ]
        rows, columns = np.indices(counts).reshape(2, -1)
        self._centers = (np.c_[columns, rows] + 0.5) * size + (left - 0.5, top - 0.5)
        self._is_first_fold = (rows + columns) % 2 == 0
        self._is_fixed_valid = _make_block_validator(fixed, size)(self._centers)
        self._is_moving_valid = _make_block_validator(moving, size)

        band = fixed.band_pass
        gradients = (cv2.Sobel(band, -1, x, 1 - x, ksize=1, scale=0.5) for x in (1, 0))
        planes = [plane[self._window] for plane in (band, cv2.Laplacian(band, -1), *gradients)]
        self._basis = self._split_blocks(cv2.merge(planes))
        brightness = _sample_points(fixed.local_mean, self._centers).astype(float)
        self._energy_scale = self._compute_gray_level_slope(brightness) ** 2 / (size * _BLOCK_ROWS)
        gram = self._basis.mT @ self._basis * self._energy_scale[:, None, None]
        self._fixed_energy = gram[:, 0, 0]
        # The first two basis planes model a change of gain and blur. Projecting them out of the
        # gradients keeps the boundary of a defocus blur from being estimated as motion.
        self._inverse_gram = np.linalg.inv(gram[:, :2, :2] + _NOISE_VARIANCE * np.eye(2))
        self._projection = gram[:, 2:, :2] @ self._inverse_gram
        self._structure_tensors = gram[:, 2:, 2:] - self._projection @ gram[:, :2, 2:]
        # Steps are solved in coordinates from -1 to 1, where the equations are well conditioned.
        radius = max(self._size) / 2
        to_pixels = np.array([[radius, 0, width / 2], [0, radius, height / 2], [0, 0, 1]])
        self._denormalize = self._to_frame @ to_pixels
        self._normalize = np.linalg.inv(self._denormalize)
        points = transform_points(self._centers, np.linalg.inv(to_pixels))
        # Block displacements per unit parameter, of shape (blocks, 2, parameters).
        self._jacobians = {
            model: radius * compute_motion_jacobian(points, model)
            for model in get_args(MotionModel)
        }
        # By transform. Fits and tests compare the same transforms repeatedly.
        self._statistics: dict[bytes, _BlockComparison] = {}

    def _compute_gray_level_slope(self, brightness: np.ndarray) -> np.ndarray:
        """Return the derivative of the 8-bit gray level with respect to the pyramid's values."""
        exponent = 1.0 if self.is_bracket else 1 / _GAMMA
        return 255 * exponent * (brightness + 1e-3) ** (exponent - 1)

    def _split_blocks(self, window: np.ndarray) -> np.ndarray:
        """Return an array of shape (blocks, pixels), or (blocks, pixels, channels)."""
        size = self._block_size
        blocks = window.reshape(
            len(window) // _BLOCK_ROWS, _BLOCK_ROWS, window.shape[1] // size, -1
        )
        return blocks.swapaxes(1, 2).reshape(-1, _BLOCK_ROWS * size, *window.shape[2:])

    def _compare_blocks(self, transform: np.ndarray) -> _BlockComparison:
        if (key := transform.tobytes()) not in self._statistics:
            transform = self._from_frame @ transform @ self._to_frame
            moving = warp_inverse(self._levels[1].band_pass, transform, cv2.INTER_LINEAR)
            blocks = self._split_blocks(moving[self._window])
            centers = transform_points(self._centers, transform)
            is_valid = self._is_fixed_valid & self._is_moving_valid(centers)
            energy = np.vecdot(blocks, blocks) * self._energy_scale
            products = np.vecmat(blocks, self._basis) * self._energy_scale[:, None]
            nuisance = products[:, :2]
            explained = np.einsum("bi,bij,bj->b", nuisance, self._inverse_gram, nuisance)
            correlation = np.sqrt(explained / (energy + _NOISE_VARIANCE)) * np.sign(products[:, 0])
            gradient_products = products[:, 2:] - np.matvec(self._projection, nuisance)
            self._statistics[key] = _BlockComparison(
                is_valid, energy, correlation, gradient_products
            )
        return self._statistics[key]

    def compute_correlation(self, transform: np.ndarray) -> float:
        """Return the blocks' mean correlation, or NaN if the frames share too little detail."""
        blocks = self._compare_blocks(transform)
        energy = np.minimum(self._fixed_energy, blocks.energy)[blocks.is_valid]
        if np.sum(energy > _MIN_DETAIL_ENERGY) <= _MIN_TEXTURED_FRACTION * len(energy):
            return float("nan")
        confidence = energy / (energy + energy.mean())
        return float(np.average(blocks.correlation[blocks.is_valid], weights=confidence))

    def refine(
        self, transform: np.ndarray, model: MotionModel, fold: np.ndarray | None = None
    ) -> np.ndarray:
        """Take Gauss-Newton steps on all blocks, or one step on the blocks of `fold`."""
        block_mask, max_steps = (True, self._max_steps) if fold is None else (fold, 1)
        jacobian, fixed_energy = self._jacobians[model], self._fixed_energy + _NOISE_VARIANCE
        tensor_jacobian = self._structure_tensors @ jacobian
        flat_jacobian = jacobian.reshape(-1, jacobian.shape[-1])
        for _ in range(max_steps):
            blocks = self._compare_blocks(transform)
            explained = (blocks.is_valid & block_mask) * blocks.correlation.clip(0) ** 2
            weights = explained / (1 + _RESIDUAL_FLOOR - explained)
            norm = np.sqrt(fixed_energy * (blocks.energy + _NOISE_VARIANCE))
            if not self.is_bracket:
                # Downweight the low-contrast boundary of a defocus blur relative to the true edge.
                linear_energy = norm / self._energy_scale
                weights *= linear_energy / (linear_energy + 6 * linear_energy.mean())
            weighted = tensor_jacobian * (weights / fixed_energy)[:, None, None]
            hessian = flat_jacobian.T @ weighted.reshape(flat_jacobian.shape)
            hessian += (1e-4 * np.trace(hessian) + 1e-6) * np.eye(len(hessian))
            gradient = (
                blocks.gradient_products * (weights / norm)[:, None]
            ).ravel() @ flat_jacobian
            step = np.linalg.solve(hessian, -gradient)
            if np.abs(flat_jacobian @ step).max() < _CONVERGED_DISPLACEMENT:
                break
            update = np.eye(3) + np.tensordot(step, MOTION_MODELS[model], 1)
            transform = transform @ self._denormalize @ update @ self._normalize
        return transform

    def compute_improvements(
        self, current: np.ndarray, candidate: np.ndarray, block_mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return the decrease in log residual of each valid block that has detail."""
        before, after = self._compare_blocks(current), self._compare_blocks(candidate)
        energy = np.minimum(self._fixed_energy, np.maximum(before.energy, after.energy))
        is_evidence = before.is_valid & after.is_valid & (energy > _MIN_DETAIL_ENERGY)
        residuals = [1 + _RESIDUAL_FLOOR - x.correlation.clip(0) ** 2 for x in (before, after)]
        return np.log(residuals[0] / residuals[1])[is_evidence & block_mask]

    def is_supported(
        self,
        current: np.ndarray,
        candidate: np.ndarray,
        model: MotionModel,
        min_improvement: float,
    ) -> bool:
        """Cross-validate: refit `candidate` on each half of a checkerboard, and score the other."""
        if not is_significant(
            self.compute_improvements(current, candidate), min_improvement, _MIN_Z_SCORE
        ):
            return False  # It fails even on the blocks that it was fitted to.
        improvements = [
            self.compute_improvements(current, self.refine(candidate, model, ~fold), fold)
            for fold in (self._is_first_fold, ~self._is_first_fold)
        ]
        return is_significant(np.concatenate(improvements), min_improvement, _MIN_Z_SCORE)

    def compute_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the largest distance between two transforms, in pixels of this level."""
        update = self._from_frame @ np.linalg.solve(first, second) @ self._to_frame
        return compute_max_displacement(update, self._size)

    def is_brightness_worse(self, current: np.ndarray, candidate: np.ndarray) -> bool:
        """Return whether the local means, which defocus preserves and no fit uses, favor `current`.

        The blur boundaries of an isolated round subject match each other under a false zoom.
        """
        if self.is_bracket:
            return False
        fixed, moving = (level.local_mean for level in self._levels)
        expected, errors, is_valid = _sample_points(fixed, self._centers), [], True
        for transform in (current, candidate):
            points = transform_points(self._centers, self._from_frame @ transform @ self._to_frame)
            error = (_sample_points(moving, points) - expected) * self._compute_gray_level_slope(
                expected
            )
            errors.append(error**2 + _MIN_DETAIL_ENERGY)
            is_valid = is_valid & self._compare_blocks(transform).is_valid
        return is_significant(np.log(errors[1] / errors[0])[is_valid])

    def search_similarities(self) -> list[np.ndarray]:
        """Search zoom, rotation and translation exhaustively for the highest correlations."""
        planes = (
            band * self._compute_gray_level_slope(mean) * (1 if nodata is None else nodata < 128)
            for band, mean, nodata in self._levels
        )
        fixed, moving = (
            plane / np.sqrt(cv2.blur(plane * plane, (9, 9)) + _MIN_DETAIL_ENERGY)
            for plane in planes
        )
        height, width = self._size
        pad_y, pad_x = height // 3, width // 3
        padded = cv2.copyMakeBorder(moving, pad_y, pad_y, pad_x, pad_x, cv2.BORDER_CONSTANT)
        candidates = []
        for zoom, angle in product(_SEARCH_ZOOMS, _SEARCH_ANGLES):
            matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
            template = cv2.warpAffine(fixed, matrix, (width, height))
            _, peak, _, location = cv2.minMaxLoc(cv2.matchTemplate(padded, template, cv2.TM_CCORR))
            matrix[:, 2] += np.subtract(location, (pad_x, pad_y))
            candidates.append((peak / (np.linalg.norm(template) + 1e-6), to_homogeneous(matrix)))
        candidates.sort(key=lambda candidate: -candidate[0])
        return [self._to_frame @ x @ self._from_frame for _, x in candidates[:_SEARCH_PEAK_COUNT]]


def _sample_points(plane: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate a plane at points (x, y). The result is 0 outside the plane."""
    x, y = np.ascontiguousarray(points.T[:, None], np.float32)
    return cv2.remap(plane, x, y, cv2.INTER_LINEAR)[0]


def _make_block_validator(
    level: _BandPassLevel, block_size: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that tells which block centers (x, y) are clear of nodata and borders."""
    support = block_size + _FILTER_SIZE
    margin = (0.5 - _MAX_NODATA_FRACTION) * support - 0.5
    upper_bounds = np.array(level.band_pass.shape[::-1]) - 1 - margin
    nodata = None if level.nodata is None else cv2.blur(level.nodata, (support, support))

    def is_valid(centers: np.ndarray) -> np.ndarray:
        is_inside = ((centers >= margin) & (centers <= upper_bounds)).all(axis=-1)
        if nodata is None:
            return is_inside
        return is_inside & (_sample_points(nodata, centers) < 255 * _MAX_NODATA_FRACTION)

    return is_valid


def _build_aligners(
    fixed: _Plane, moving: _Plane, frame_size: Sequence[int]
) -> list[_LevelAligner]:
    """Return aligners for the three finest pyramid levels, with the coarsest first."""
    planes, samples = (fixed, moving), np.s_[::3, ::3]
    is_valid = np.ones(fixed.luminance[samples].shape, bool)
    for nodata in (plane.nodata for plane in planes if plane.nodata is not None):
        is_valid &= nodata[samples] < 128
    histograms = [
        np.bincount(plane.luminance[samples][is_valid], minlength=256) + 1e-9 for plane in planes
    ]
    darker, brighter = sorted(counts @ _GRAY_LEVELS**_GAMMA for counts in histograms)
    is_bracket = bool(brighter > _BRACKET_EXPOSURE_RATIO * darker)
    tables = _build_tone_tables(histograms) if is_bracket else [_GRAY_LEVELS**_GAMMA] * 2
    pyramids = (pyramid[-3:] for pyramid in map(_build_pyramid, planes, tables, strict=True))
    return [_LevelAligner(a, b, frame_size, is_bracket) for a, b in zip(*pyramids, strict=True)]


def _refine_transform(
    levels: Sequence[_LevelAligner], initial: np.ndarray, models: Sequence[MotionModel]
) -> tuple[np.ndarray, MotionModel, Sequence[_LevelAligner]]:
    """Refine a transform coarse to fine, with the simplest model that held-out blocks support.

    Returns the transform, its model, and the levels that it was fitted on.
    """
    best, model, uncertainty = initial, models[0], np.inf
    for index, level in enumerate(levels):
        candidate = level.refine(best, model)
        correlation = level.compute_correlation(candidate)
        # An update that exceeds the coarser level's uncertainty has matched a blur boundary.
        has_diverged = (
            not level.is_bracket and level.compute_distance(best, candidate) > uncertainty
        )
        if np.isnan(correlation) or has_diverged:
            return best, model, levels[:index]
        best, uncertainty = candidate, _LEVEL_UNCERTAINTY * np.sqrt(1 - correlation)
        for complex_model in models[models.index(model) + 1 :]:
            candidate = level.refine(best, complex_model)
            if level.is_supported(best, candidate, complex_model, _MIN_MODEL_IMPROVEMENT):
                best, model = candidate, complex_model
    return best, model, levels


def _select_transform(
    levels: Sequence[_LevelAligner],
    current: np.ndarray,
    hypothesis: np.ndarray,
    models: Sequence[MotionModel],
) -> np.ndarray:
    """Refine `hypothesis`. Return it if held-out blocks support it, and otherwise `current`."""
    candidate, model, fitted_levels = _refine_transform(levels, hypothesis, models)
    is_supported = any(
        level.is_supported(current, candidate, model, _MIN_IMPROVEMENT) for level in fitted_levels
    )
    is_accepted = is_supported and not levels[0].is_brightness_worse(current, candidate)
    return candidate if is_accepted else current


def _estimate_transform(
    levels: Sequence[_LevelAligner], initial: np.ndarray, model: MotionModel
) -> np.ndarray:
    """Select among `initial`, its refinement and the refined peaks of a global search."""
    best = _select_transform(levels, initial, initial, [model])
    if levels[-1].compute_correlation(best) <= _SKIP_SEARCH_CORRELATION:  # False for NaN.
        for peak in levels[0].search_similarities():
            best = _select_transform(levels, best, peak, [model])
    return best


def _repair_cycle(
    planes: Sequence[_Plane],
    transforms: Sequence[np.ndarray],
    frame_size: Sequence[int],
    model: MotionModel,
) -> Sequence[np.ndarray]:
    """Check the transforms from one plane to two others against a direct estimate between those.

    If the cycle does not close, one transform is replaced by the path through the other two edges,
    provided that this is significantly better over the blocks of both affected pairs.
    """
    center, first, second = planes
    to_first, to_second = transforms
    levels = _build_aligners(first, second, frame_size)
    composed = to_second @ np.linalg.inv(to_first)
    direct = _estimate_transform(levels, composed, model)
    if levels[-1].compute_distance(composed, direct) < _MAX_CYCLE_ERROR:
        return transforms
    repairs = np.linalg.solve(direct, to_second), direct @ to_first
    closing_improvements = levels[-1].compute_improvements(composed, direct)
    best, best_improvement = transforms, 0.0
    for index, (plane, repair) in enumerate(zip((first, second), repairs, strict=True)):
        level = _build_aligners(center, plane, frame_size)[-1]
        improvements = np.r_[
            closing_improvements, level.compute_improvements(transforms[index], repair)
        ]
        if is_significant(improvements, _MIN_IMPROVEMENT) and improvements.sum() > best_improvement:
            best = (to_first, repair) if index else (repair, to_second)
            best_improvement = improvements.sum()
    return best


def _remove_isolated_nodata(mask: np.ndarray) -> np.ndarray:
    """Return a uint8 mask without the gaps of a pixel or two, which inpainting fills accurately."""
    return cv2.morphologyEx(mask * np.uint8(255), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))


def _compute_sharpness_map(plane: np.ndarray) -> np.ndarray:
    response = cv2.convertScaleAbs(cv2.Laplacian(plane, cv2.CV_16S, ksize=3))
    size = _SHARPNESS_MAP_SIZE, _SHARPNESS_MAP_SIZE
    return interpolate_image(response, size, cv2.INTER_AREA).astype(np.float32)


def _find_shortest_edge(distances: np.ndarray, in_tree: np.ndarray) -> tuple[int, int] | None:
    """Return the shortest finite edge (parent, child) that leaves the tree: one step of Prim's.

    `scipy.sparse.csgraph` is not used: it takes longer to import than NumPy, it treats the zero
    distance between duplicate frames as a missing edge, and `_align_coarsely` removes edges while
    the tree grows.
    """
    outgoing = np.where(in_tree[:, None] & ~in_tree, distances, np.inf)
    return divmod(int(outgoing.argmin()), len(in_tree)) if np.isfinite(outgoing.min()) else None


class AlignmentTree:
    """Aligns frames along a minimum spanning tree of their dissimilarities.

    The tree is built twice: from the unaligned frames, and again after their coarse alignment.

    Args:
        planes: The frames' luminance, as uint8 arrays of one shape (height, width).
        models: The motion models to consider, simplest first. If empty, no frame is aligned.
        nodata_masks: For each plane, None or a boolean array of its shape that is True at nodata.
            Those pixels must be inpainted.

    Attributes:
        size: The planes' (height, width).
        root_index: The frame with the least total distance to the other frames. The
            sharper frame wins a tie.
        transforms: For each frame, the 3x3 matrix from the root to it, in pixels of the planes.

    Raises:
        FrameAlignmentError: A frame has detail but matches no other frame.
    """

    def __init__(
        self,
        planes: Sequence[np.ndarray],
        models: Sequence[MotionModel],
        nodata_masks: Sequence[np.ndarray | None] | None = None,
    ) -> None:
        self.size = planes[0].shape
        self._sharpness_maps = [_compute_sharpness_map(plane) for plane in planes]
        self._log_exposures = np.log([cv2.mean(plane)[0] + 2 for plane in planes])
        self.transforms = [np.eye(3)] * len(planes)
        sharpness = np.mean(self._sharpness_maps, axis=(1, 2))
        total_distances = self._compute_distances().sum(axis=1).round(6)
        self.root_index = int(np.lexsort([-sharpness, total_distances])[0])
        if not models or min(self.size) < _MIN_ALIGNMENT_SIZE:
            return
        frames = [
            _Plane(plane, None if mask is None else _remove_isolated_nodata(mask))
            for plane, mask in zip(planes, nodata_masks or [None] * len(planes), strict=True)
        ]
        self._align_coarsely([x.reduce(_COARSE_ALIGNMENT_PIXELS) for x in frames], models[0])
        coarse_transforms = list(self.transforms)
        for parent, child in self._edges:
            initial = coarse_transforms[child] @ np.linalg.inv(coarse_transforms[parent])
            levels = _build_aligners(frames[parent], frames[child], self.size)
            if np.allclose(initial, np.eye(3)):
                transform = _select_transform(levels, np.eye(3), initial, models)
            else:  # Held-out blocks of the coarse planes have already supported this motion.
                transform = _refine_transform(levels, initial, models)[0]
            self.transforms[child] = transform @ self.transforms[parent]

    def sort_frames(self) -> list[int]:
        """Order the frames along the longest path of the tree.

        Returns:
            Every frame's index, from one end of the stack to the other.
        """
        distances = self._compute_distances()
        path_lengths, visited = np.zeros_like(distances), [self.root_index]
        for parent, child in self._edges:
            path_lengths[child, visited] = path_lengths[parent, visited] + distances[parent, child]
            path_lengths[visited, child] = path_lengths[child, visited]
            visited.append(child)
        first, last = divmod(int(path_lengths.argmax()), len(path_lengths))
        positions = path_lengths[first] - path_lengths[last] + 1e-3 * path_lengths[first]
        return np.argsort(positions, kind="stable").tolist()

    @cached_property
    def _edges(self) -> list[tuple[int, int]]:
        """The (parent, child) edges of the minimum spanning tree, from the root outward."""
        distances, edges = self._compute_distances(), []
        in_tree = np.arange(len(distances)) == self.root_index
        while edge := _find_shortest_edge(distances, in_tree):
            edges.append(edge)
            in_tree[edge[1]] = True
        return edges

    def _compute_distances(self) -> np.ndarray:
        """Return the pairwise dissimilarity in local sharpness, exposure and zoom."""
        aligned_maps = [
            warp_inverse(plane, rescale_transform(t, self.size, plane.shape), cv2.INTER_LINEAR)
            for plane, t in zip(self._sharpness_maps, self.transforms, strict=True)
        ]
        log_maps = np.log(np.maximum(aligned_maps, 0) + 2).reshape(len(aligned_maps), -1)
        focus = np.array([np.abs(log_maps - row).mean(axis=1) for row in log_maps], np.float64)
        log_zooms = _ZOOM_DISTANCE_WEIGHT * np.log([compute_zoom(t) for t in self.transforms])
        features = self._log_exposures, log_zooms
        return focus + sum(np.abs(feature - feature[:, None]) for feature in features)

    def _align_coarsely(self, planes: Sequence[_Plane], model: MotionModel) -> None:
        """Grow a tree over downsampled planes, skipping edges whose frames do not correlate."""
        if min(planes[0].luminance.shape) < _MIN_ALIGNMENT_SIZE / 2:
            return
        distances = self._compute_distances()
        candidate_distances, in_tree = distances.copy(), np.arange(len(planes)) == self.root_index
        links: dict[int, tuple[int, np.ndarray]] = {}  # By child: its parent, and the transform.
        failed_correlations: list[list[float]] = [[] for _ in planes]
        while edge := (
            _find_shortest_edge(candidate_distances, in_tree)
            or _find_shortest_edge(distances, in_tree)
        ):
            parent, child = edge
            transform = np.eye(3)
            if np.isfinite(candidate_distances[edge]):
                levels = _build_aligners(planes[parent], planes[child], self.size)
                transform = _estimate_transform(levels, np.eye(3), model)
                correlation = levels[-1].compute_correlation(transform)
                if not correlation >= _MIN_NEIGHBOR_CORRELATION:  # NaN also fails.
                    failed_correlations[child].append(correlation)
                    can_retry = len(failed_correlations[child]) < _MAX_MATCH_ATTEMPTS
                    candidate_distances[parent if can_retry else slice(None), child] = np.inf
                    continue
            elif not np.isnan(failed_correlations[child]).all():
                raise FrameAlignmentError(child, parent)
            # A frame without detail, such as a black one, inherits its parent's transform.
            links[child], in_tree[child] = (parent, transform), True
        self._repair_links(links, planes, model)
        for child, (parent, transform) in links.items():
            self.transforms[child] = transform @ self.transforms[parent]

    def _repair_links(
        self, links: dict[int, tuple[int, np.ndarray]], planes: Sequence[_Plane], model: MotionModel
    ) -> None:
        """Check each link in a cycle with its parent's link, or with a sibling's at the root."""
        children = list(links)
        for child in children[1:]:
            parent, to_child = links[child]
            is_root = parent == self.root_index
            neighbor = children[0] if is_root else parent
            source, transform = links[neighbor]
            third, to_third = (
                (neighbor, transform) if is_root else (source, np.linalg.inv(transform))
            )
            cycle = [planes[index] for index in (parent, child, third)]
            to_child, to_third = _repair_cycle(cycle, (to_child, to_third), self.size, model)
            links[child] = parent, to_child
            links[neighbor] = source, to_third if is_root else np.linalg.inv(to_third)
