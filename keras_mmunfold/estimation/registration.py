"""Refinement of a target's position in a guide of another modality, tested on held-out blocks.

The evidence is the correlation of the two images' edge orientations in each block. The blocks form
two folds, as on a checkerboard. A transform is fitted to one fold and scored on the other, so that
it is accepted only on evidence that it was not fitted to. Several pairs of one rig are pooled by
scoring the blocks of them all.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from keras_mmunfold.estimation.inputs import NormalizedImage
from keras_mmunfold.image.grid import Grid, Window, get_window_size, transform_points
from keras_mmunfold.image.resampling import apply_channel_matrix, blur_image, ensure_channel_axis

ImagePairs = Sequence[tuple[NormalizedImage, NormalizedImage]]  # (target, guide)

_UNIT_MATRICES = np.eye(9).reshape(9, 3, 3)
_ZOOM_GENERATORS = [*_UNIT_MATRICES[[2, 5]], _UNIT_MATRICES[0] + _UNIT_MATRICES[4]]
# For each motion model, the change of the 3x3 matrix per unit of each parameter.
MOTION_MODELS = {
    "translation": _UNIT_MATRICES[[2, 5]],
    "zoom": np.array(_ZOOM_GENERATORS),
    "similarity": np.array([*_ZOOM_GENERATORS, _UNIT_MATRICES[3] - _UNIT_MATRICES[1]]),
    "affine": _UNIT_MATRICES[:6],
    "homography": _UNIT_MATRICES[:8],
}
_NESTED_MODELS = ("translation", "zoom", "affine", "homography")  # Those tried for two cameras.

_MAX_LEVEL_SIZE = 160  # In pixels. A larger pyramid level is sampled by 3x3 patches.
_MIN_LEVEL_SIZE = 16  # In pixels, along the shorter axis.
_MAX_LEVEL_RATIO = 4  # Between the resolutions of consecutive pyramid levels.
_MAX_BLOCK_SIZE, _MIN_BLOCK_SIZE = 8, 4  # In pixels of a level.
_MIN_BLOCK_COUNT = 16  # Fewer blocks with data can neither support nor refute a transform.
_MAX_CHANNEL_COUNT = 4  # OpenCV's limit for interpolation. Adjacent bands are averaged down to it.
_MIN_EXPLAINED_VARIANCE = 0.5  # Of the target's high frequencies, by a mix of the guide's channels.
_SKIP_SHIFT_CORRELATION = 0.3  # Images that correlate more are less than a pixel apart.
_MAX_STEP_COUNT = 12
_CONVERGED_DISPLACEMENT = 0.02  # In pixels of a level.
_MAX_FOLD_DISTANCE = 2.0  # In pixels of a level.
_MIN_ZOOM_DISPLACEMENT = 0.25  # In pixels of a level.
# The least relative gains in the held-out score that justify moving a prior, and more parameters.
# Differences between modalities, such as the shading at an object's contour, explain smaller ones.
_MIN_MOVE_GAIN, _MIN_MODEL_GAIN = 0.1, 0.05
_MIN_Z_SCORE = 3.0
_MIN_SHIFT_Z_SCORE = 1.5  # For a starting point, which is tested after its refinement.
_MIN_MODEL_Z_SCORE = 4.0  # It is higher, because several models are tried.
_CONVERGED_GAIN = 0.01


def compute_z_score(values: np.ndarray) -> float:
    """Compare the mean of independent measurements with their spread.

    Args:
        values: One value for each block.

    Returns:
        The mean in standard errors, or 0 for fewer than two values.
    """
    if values.size < 2:
        return 0.0
    return float(values.mean() * np.sqrt(values.size) / (values.std(ddof=1) + 1e-30))


def is_significant(
    improvements: np.ndarray, min_improvement: float = 0.0, min_z_score: float = _MIN_Z_SCORE
) -> bool:
    """Test whether a hypothesis outscores another on evidence that neither was fitted to.

    Args:
        improvements: The difference in score on each held-out block.
        min_improvement: The least mean difference that is accepted.
        min_z_score: The least mean difference that is accepted, in standard errors.

    Returns:
        Whether the mean exceeds both. Fewer than two blocks are never significant.
    """
    z_score = compute_z_score(improvements)
    return z_score > min_z_score and bool(improvements.mean() > min_improvement)


def compute_orientation_field(image: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Compute gradients at twice their angle, which ignores an edge's sign, with unit contrast.

    Args:
        image: A float32 array of shape (height, width, channels), with at most 4 channels.
        valid_mask: A float32 array of shape (height, width) that is 0 where there is no evidence.

    Returns:
        A float32 array of shape (height, width, 2). Its local mean is subtracted, because
        horizontal and vertical edges dominate even unrelated images.
    """
    x, y = cv2.Scharr(image, -1, 1, 0), cv2.Scharr(image, -1, 0, 1)
    cosine, sine = (x - y) * (x + y), 2 * x * y
    if cosine.ndim == 3:
        ones = np.ones((1, image.shape[-1]), np.float32)
        cosine, sine = cv2.transform(cosine, ones), cv2.transform(sine, ones)
    energy = cv2.magnitude(cosine, sine) * valid_mask
    contrast = energy + 0.5 * cv2.blur(energy, (13, 13)) + (0.02 * cv2.mean(energy)[0] + 1e-20)
    gain = valid_mask / contrast
    field = cv2.merge([cosine * gain, sine * gain])
    # The mean is over valid pixels only, or else the mask's outline would correlate with itself.
    weight = valid_mask / (cv2.blur(valid_mask, (7, 7)) + 1e-6)
    return field - cv2.blur(field, (7, 7)) * cv2.merge([weight, weight])


def exclude_border(valid_mask: np.ndarray) -> np.ndarray:
    """Invalidate the outermost pixels, whose gradients are those of the border's padding.

    Args:
        valid_mask: A boolean array of shape (height, width).

    Returns:
        A float32 mask for `compute_orientation_field`.
    """
    interior = np.zeros(valid_mask.shape, np.float32)
    interior[1:-1, 1:-1] = valid_mask[1:-1, 1:-1]
    return interior


def reduce_channels(image: np.ndarray) -> np.ndarray:
    """Average adjacent bands, so that OpenCV can process the image.

    Args:
        image: A float32 array of shape (height, width, bands).

    Returns:
        An array with at most 4 channels.
    """
    if image.shape[-1] <= _MAX_CHANNEL_COUNT:
        return image
    groups = np.array_split(image, _MAX_CHANNEL_COUNT, axis=-1)
    return np.dstack([group.mean(axis=-1) for group in groups])


class Hypothesis(NamedTuple):
    """A position of the target in the guide.

    Attributes:
        grid: The target's pixels, in the guide's coordinates.
        model: The key in `MOTION_MODELS` with which `grid` was fitted, or None for a prior.
        support: The z-score of the two images' correlation, which is about 0 for unrelated images.
            It is NaN if they have too little data to be tested.
        uniformity: The mean of the blocks' correlations over their standard deviation. It is low
            if only a part of the image matches, as the center does under a wrong zoom.
    """

    grid: Grid
    model: str | None = None
    support: float = math.nan
    uniformity: float = 0.0


class _GuidePatch(NamedTuple):
    """The part of a guide around one patch of the target, at up to 4 times its resolution."""

    pixels: np.ndarray
    valid_mask: np.ndarray
    from_guide: np.ndarray  # From the guide's coordinates to those of `pixels`.
    to_target: np.ndarray  # From the target patch's coordinates to the target's.
    interpolation: int

    @classmethod
    def from_image(
        cls, guide: NormalizedImage, grid: Grid, patch: Grid, margin: int
    ) -> _GuidePatch:
        """Read the surroundings of `patch`, for a target at `grid`."""
        on_guide = grid.compose_transform(patch.matrix, patch.size)
        window = on_guide.get_footprint(guide.size, margin * on_guide.spacing)
        reduced = guide.read_reduced(window, max(int(on_guide.spacing / 2), 1))
        oversampling = on_guide.spacing / reduced.grid.spacing
        # Linear interpolation of sparser pixels would favor the offsets at which it blurs most.
        interpolation = cv2.INTER_LINEAR if oversampling > 1.9 else cv2.INTER_CUBIC
        return cls(
            blur_image(reduce_channels(reduced.pixels), 0.4 * oversampling),
            reduced.valid_mask.view(np.uint8),
            np.linalg.inv(reduced.grid.matrix),
            patch.matrix,
            interpolation,
        )

    def warp_pixels(self, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        options = size[::-1], None, self.interpolation | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        transform = self.from_guide @ matrix @ self.to_target
        return ensure_channel_axis(cv2.warpPerspective(self.pixels, transform, *options))

    def warp_valid_mask(self, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        options = size[::-1], None, cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP, cv2.BORDER_CONSTANT
        transform = self.from_guide @ matrix @ self.to_target
        return cv2.warpPerspective(self.valid_mask, transform, *options).view(bool)


def _select_patch_windows(overlap: Window, factor: int, block_size: int) -> list[Window]:
    """Return equal windows of whole blocks: the entire `overlap`, or up to 3x3 spread over it."""
    size = [length // factor for length in get_window_size(overlap)]
    axes = []
    for axis, length in zip(overlap, size, strict=True):
        is_sampled = math.prod(size) > _MAX_LEVEL_SIZE**2 and length > _MAX_LEVEL_SIZE
        count, length = (3, _MAX_LEVEL_SIZE // 3) if is_sampled else (1, length)
        extent = length // block_size * block_size * factor
        spare = axis.stop - axis.start - count * extent
        starts = (
            axis.start + k * extent + spare * (2 * k + 1) // (2 * count) for k in range(count)
        )
        axes.append([slice(start, start + extent) for start in starts])
    return list(product(axes[0], axes[1]))


class _BlockStatistics(NamedTuple):
    """For each block, the match at one transform and its derivatives by an (x, y) shift."""

    scores: np.ndarray  # Twice the mutual information of Gaussian data, or 0 for no correlation.
    correlations: np.ndarray
    gradients: np.ndarray
    hessians: np.ndarray


class _Level:
    """The patches of one pyramid level, stacked vertically, on which transforms are scored.

    Args:
        pairs: The images. All targets have one size, and so have all guides.
        grid: The approximate position of the targets.
        overlap: The part of the targets that the guides cover.
        factor: The level's pixel size, in target pixels.
        search_radius: The largest translation that is searched, in guide pixels.
    """

    def __init__(
        self, pairs: ImagePairs, grid: Grid, overlap: Window, factor: int, search_radius: float
    ) -> None:
        self._grid, self._factor = grid, factor
        size = np.array(get_window_size(overlap)) // factor
        self._block_size = int(np.clip(np.sqrt(size.prod()) / 8, _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE))
        # An edge crosses more of the smaller blocks, which are therefore less independent.
        self._z_inflation = math.sqrt(_MAX_BLOCK_SIZE / self._block_size)
        self._radius = min(
            max(math.ceil(search_radius / factor / grid.spacing), 2), size.min() // 4
        )
        windows = _select_patch_windows(overlap, factor, self._block_size)
        patches = [
            (target.read_reduced(window, factor), guide)
            for target, guide in pairs
            for window in windows
        ]
        self._patch_size = patches[0][0].grid.size
        self._guides = [
            _GuidePatch.from_image(guide, grid, patch.grid, self._radius + 6)
            for patch, guide in patches
        ]
        self.target = np.vstack([patch.pixels for patch, _ in patches])
        self._valid_mask = np.vstack(
            [
                exclude_border(
                    patch.valid_mask & guide.warp_valid_mask(grid.matrix, self._patch_size)
                )
                for (patch, _), guide in zip(patches, self._guides, strict=True)
            ]
        )
        self._is_block_valid = self._split_blocks(self._valid_mask).mean(axis=1) > 0.25

        rows, columns = np.indices([length // self._block_size for length in self._patch_size])
        centers = (np.c_[columns.ravel(), rows.ravel()] + 0.5) * self._block_size - 0.5
        centers = np.vstack([transform_points(centers, patch.grid.matrix) for patch, _ in patches])
        self._fold = np.tile((rows // 2 + columns // 2).ravel() % 2, len(patches)).astype(bool)
        # Steps are solved in coordinates from -1 to 1, where the equations are well conditioned.
        radius, (x, y) = np.ptp(centers) / 2 + 1, centers.mean(axis=0)
        self._to_pixels = np.array([[radius, 0, x], [0, radius, y], [0, 0, 1]])
        self._to_normalized = np.linalg.inv(self._to_pixels)
        self._centers = transform_points(centers, self._to_normalized)
        self._jacobians: dict[str, np.ndarray] = {}
        self._guide_fields: dict[bytes, np.ndarray] = {}
        if self.target.shape[-1] == 1:
            self._mix_guide_channels()
        self.select_target(reduce_channels(self.target))

    def _warp_guides(self, matrix: np.ndarray) -> np.ndarray:
        return np.vstack([guide.warp_pixels(matrix, self._patch_size) for guide in self._guides])

    def _mix_guide_channels(self) -> None:
        """Replace the guides by the combination of their channels that predicts the target, if any.

        Chromatic aberration displaces each channel slightly, so a red band would appear
        misregistered to an image whose red channel it matches.
        """
        if self._guides[0].pixels.shape[-1] == 1:
            return
        guide, target = (
            (image - blur_image(image, 1)).reshape(-1, image.shape[-1])
            for image in (self._warp_guides(self._grid.matrix), self.target)
        )
        gram, moments = guide.T @ guide, guide.T @ target[:, 0]
        weights = np.linalg.solve(
            gram + (1e-4 * np.trace(gram) + 1e-20) * np.eye(len(gram)), moments
        )
        if weights @ moments > _MIN_EXPLAINED_VARIANCE * np.square(target).sum():
            self._guides = [
                patch._replace(pixels=apply_channel_matrix(patch.pixels, weights[:, None]))
                for patch in self._guides
            ]

    def select_target(self, target: np.ndarray) -> None:
        """Score from now on against `target`, which holds channels derived from `self.target`."""
        self._target_field = field = compute_orientation_field(target, self._valid_mask)
        derivatives = (cv2.Sobel(field, -1, x, 1 - x, ksize=1, scale=0.5) for x in (1, 0))
        self._target_blocks = np.stack([self._split_blocks(x) for x in (field, *derivatives)], 1)
        self._moments = (self._target_blocks @ self._target_blocks.mT).astype(np.float64)
        self._statistics: dict[bytes, _BlockStatistics] = {}

    @property
    def is_testable(self) -> bool:
        """Whether enough blocks have data, and neither image is constant."""
        has_edges = self._moments.any() and self._compute_guide_field(self._grid.matrix).any()
        return bool(has_edges and self._is_block_valid.sum() >= _MIN_BLOCK_COUNT)

    def _split_blocks(self, image: np.ndarray) -> np.ndarray:
        """Return one row for each block."""
        size = self._block_size
        blocks = image.reshape(len(image) // size, size, image.shape[1] // size, -1).swapaxes(1, 2)
        return blocks.reshape(-1, size * blocks.shape[-1])

    def _compute_guide_field(self, matrix: np.ndarray) -> np.ndarray:
        if (key := matrix.tobytes()) not in self._guide_fields:
            warped = self._warp_guides(matrix)
            self._guide_fields[key] = compute_orientation_field(warped, self._valid_mask)
        return self._guide_fields[key]

    def compute_statistics(self, matrix: np.ndarray) -> _BlockStatistics:
        """Regress each block of the guide's field, warped by `matrix`, on the target's."""
        if (key := matrix.tobytes()) not in self._statistics:
            guide, moments = self._split_blocks(self._compute_guide_field(matrix)), self._moments
            products = np.matvec(self._target_blocks, guide).astype(np.float64)
            # The floors keep blocks with little structure from outweighing the others.
            target_energy, guide_energy = (
                energy + 0.03 * energy.mean() + 1e-12
                for energy in (moments[:, 0, 0], np.vecdot(guide, guide))
            )
            correlations = products[:, 0] / np.sqrt(target_energy * guide_energy)
            unexplained = 1 - np.square(np.maximum(correlations, 0))
            gains = np.maximum(products[:, :1], 0) / target_energy[:, None]
            weights = gains / (unexplained * guide_energy)[:, None]
            self._statistics[key] = _BlockStatistics(
                -np.log(unexplained),
                correlations,
                weights * (gains * moments[:, 1:, 0] - products[:, 1:]),
                (weights * gains)[..., None] * moments[:, 1:, 1:],
            )
        return self._statistics[key]

    def solve_step(
        self, matrix: np.ndarray, model: str, blocks: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the Gauss-Newton step on `blocks`, and its predicted relative gain in score."""
        statistics = self.compute_statistics(matrix)
        if model not in self._jacobians:
            scale = self._to_pixels[0, 0] / self._factor
            self._jacobians[model] = np.ascontiguousarray(
                scale * compute_motion_jacobian(self._centers, model)
            )
        jacobian = self._jacobians[model][blocks]
        rows = jacobian.reshape(-1, jacobian.shape[-1])
        hessian = rows.T @ (statistics.hessians[blocks] @ jacobian).reshape(rows.shape)
        hessian += (1e-4 * np.trace(hessian) + 1e-9) * np.eye(len(hessian))
        gradient = statistics.gradients[blocks].ravel() @ rows
        step = np.linalg.solve(hessian, gradient)
        if np.abs(rows @ step).max(initial=0) < _CONVERGED_DISPLACEMENT:
            return np.zeros((3, 3)), 0.0
        gain = gradient @ step / (statistics.scores[blocks].sum() + 1e-12)
        return (MOTION_MODELS[model].T @ step).T, float(gain)

    def fit_transform(self, matrix: np.ndarray, model: str, blocks: np.ndarray) -> np.ndarray:
        """Maximize the score of `blocks` approximately, by steps that each increase it."""
        step_size = 1.0
        for _ in range(_MAX_STEP_COUNT):
            step, predicted_gain = self.solve_step(matrix, model, blocks)
            if step_size * predicted_gain < _CONVERGED_GAIN:
                break
            candidate = self._apply_step(matrix, step_size * step)
            before, after = (self.compute_statistics(m).scores[blocks] for m in (matrix, candidate))
            gain = after.sum() / before.sum() - 1
            matrix = candidate if gain > 0 else matrix
            # Detail that only one image has distorts the Hessian. A parabola corrects its scale.
            curvature = (2 * step_size - gain / predicted_gain) / step_size**2
            step_size = 1 / max(curvature, 0.25)
        return matrix

    def polish_transform(self, initial: np.ndarray, model: str) -> np.ndarray:
        """Find where the gradient vanishes, which noise moves less than the highest score."""
        matrix = initial
        for _ in range(_MAX_STEP_COUNT):
            step, predicted_gain = self.solve_step(matrix, model, self._is_block_valid)
            if not predicted_gain:
                break
            matrix = self._apply_step(matrix, step)
        before, after = (self.compute_statistics(m).scores.sum() for m in (initial, matrix))
        return matrix if after > (1 - _MIN_MOVE_GAIN) * before else initial

    def _apply_step(self, matrix: np.ndarray, step: np.ndarray) -> np.ndarray:
        return self._compose_update(
            matrix, self._to_pixels @ (np.eye(3) + step) @ self._to_normalized
        )

    def _compose_update(self, matrix: np.ndarray, update: np.ndarray) -> np.ndarray:
        return Grid(self._grid.size, matrix).compose_transform(update).matrix

    def search_translation(self, blocks: np.ndarray) -> np.ndarray:
        """Return the shift of the initial transform by whole pixels that is best on `blocks`."""
        matrix, radius, size = self._grid.matrix, self._radius, self._block_size
        mask = blocks.reshape(len(self.target) // size, 1, -1, 1).astype(np.float32)
        template = self._target_field.reshape(len(mask), size, mask.shape[2], -1) * mask
        padded = cv2.copyMakeBorder(self._compute_guide_field(matrix), *[radius] * 4, 0)
        correlations = cv2.matchTemplate(
            padded, template.reshape(self._target_field.shape), cv2.TM_CCORR
        )
        x, y = (np.array(cv2.minMaxLoc(correlations)[3]) - radius) * self._factor
        shifted = self._compose_update(matrix, np.array([[1, 0, x], [0, 1, y]]))
        before, after = (self.compute_statistics(m).scores[blocks] for m in (matrix, shifted))
        # Parallel edges score about equally at any shift along them.
        return shifted if is_significant(after - before, min_z_score=_MIN_SHIFT_Z_SCORE) else matrix

    def compute_support(self, *matrices: np.ndarray) -> float:
        """Return the z-score of the correlation under one matrix, or under each fold's."""
        return compute_z_score(self._select_held_out("correlations", matrices)) / self._z_inflation

    def _select_held_out(self, field: str, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Return each valid block's statistic under the matrix fitted to the other fold."""
        first, last = (getattr(self.compute_statistics(matrices[k]), field) for k in (0, -1))
        return np.where(self._fold, last, first)[self._is_block_valid]

    def _cross_validate(self, models: Sequence[str]) -> tuple[str, list[np.ndarray]]:
        """Return the simplest model that no other outscores, and its transform for each fold."""
        folds = self._fold & self._is_block_valid, ~self._fold & self._is_block_valid
        initial = self._grid.matrix
        is_near = self.compute_statistics(initial).correlations.mean() > _SKIP_SHIFT_CORRELATION
        matrices = [initial if is_near else self.search_translation(blocks) for blocks in folds]
        best_model, best_matrices = models[0], matrices
        for model in models:
            matrices = [
                self.fit_transform(matrix, model, blocks)
                for matrix, blocks in zip(matrices, folds, strict=True)
            ]
            # The folds disagree where too few edges determine the model, as in an empty corner.
            if model == models[0] or (
                self._compute_distance(matrices[0], matrices[1]) < _MAX_FOLD_DISTANCE
                and self._outscores(matrices, best_matrices, _MIN_MODEL_GAIN, _MIN_MODEL_Z_SCORE)
            ):
                best_model, best_matrices = model, matrices
            _, gain = self.solve_step(matrices[0], models[-1], self._is_block_valid)
            if gain < _MIN_MODEL_GAIN / 2:  # Not even the most general model could gain enough.
                break
        return best_model, best_matrices

    def _compute_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the largest displacement of a corner, in this level's pixels."""
        grids = (Grid(self._grid.size, matrix) for matrix in (first, second))
        return Grid.compute_distance(*grids) / self._grid.spacing / self._factor

    def refine_hypothesis(self, hypothesis: Hypothesis) -> Hypothesis:
        """Fit the hypothesis, with more parameters if those improve the held-out score."""
        models, initial = _NESTED_MODELS, self._grid.matrix
        model, matrices = self._cross_validate(
            models[models.index(hypothesis.model or models[0]) :]
        )
        if hypothesis.model:  # It only needs a level that has evidence.
            is_accepted = self.compute_support(*matrices) > _MIN_Z_SCORE
        else:
            is_accepted = self._outscores(matrices, [initial], _MIN_MOVE_GAIN, _MIN_Z_SCORE)
        if not is_accepted:
            return self._add_support(hypothesis, [initial])
        matrix = max(*matrices, initial, key=lambda m: self.compute_statistics(m).scores.sum())
        matrix = self.polish_transform(matrix, model)
        if model == "translation" and self._compute_distance(matrix, initial) > 1:
            # Images that are this far apart were never registered, so neither was their zoom.
            zoomed = self.polish_transform(matrix, "zoom")
            if self._compute_distance(zoomed, matrix) > _MIN_ZOOM_DISPLACEMENT:
                model, matrix = "zoom", zoomed
        return self._add_support(Hypothesis(Grid(self._grid.size, matrix), model), matrices)

    def _add_support(self, hypothesis: Hypothesis, matrices: Sequence[np.ndarray]) -> Hypothesis:
        support = self.compute_support(*matrices)
        uniformity = support / math.sqrt(self._is_block_valid.sum())
        return hypothesis._replace(support=support, uniformity=uniformity)

    def _outscores(
        self,
        matrices: Sequence[np.ndarray],
        baselines: Sequence[np.ndarray],
        min_gain: float,
        min_z_score: float,
    ) -> bool:
        scores, baseline = (self._select_held_out("scores", x) for x in (matrices, baselines))
        return is_significant(
            scores - baseline, min_gain * baseline.mean(), min_z_score * self._z_inflation
        )

    def may_be_displaced(self, min_support: float) -> bool:
        """Return whether the initial transform lacks support, or one step would clearly gain."""
        _, gain = self.solve_step(self._grid.matrix, "affine", self._is_block_valid)
        return gain > _MIN_MOVE_GAIN / 3 or self.compute_support(self._grid.matrix) < min_support


def _build_level(pairs: ImagePairs, grid: Grid, factor: int, search_radius: float) -> _Level | None:
    """Return None if the images overlap in too few pixels of the level."""
    overlap = find_overlap(grid, pairs[0][1].size)
    if min(get_window_size(overlap)) < _MIN_LEVEL_SIZE * factor:
        return None
    return _Level(pairs, grid, overlap, factor, search_radius)


def compute_motion_jacobian(points: np.ndarray, model: str) -> np.ndarray:
    """Differentiate the positions of points by the parameters of a transform near the identity.

    Args:
        points: Coordinates (x, y), of shape (count, 2).
        model: A key in `MOTION_MODELS`.

    Returns:
        An array of shape (count, 2, parameters).
    """
    deltas = MOTION_MODELS[model][..., :2] @ points.T + MOTION_MODELS[model][..., 2:]
    return (deltas[:, :2] - deltas[:, 2:] * points.T).T


def find_overlap(grid: Grid, guide_size: tuple[int, int]) -> Window:
    """Find the part of a target that its guide covers.

    Args:
        grid: The target's pixels, in the guide's coordinates.
        guide_size: The guide's (height, width).

    Returns:
        The rows and columns of the target.
    """
    return Grid(guide_size).relative_to(grid).get_footprint(grid.size)


def list_pyramid_factors(pairs: ImagePairs, grid: Grid) -> list[int]:
    """Select the pyramid levels on which a target is registered.

    Args:
        pairs: The images.
        grid: The approximate position of the targets.

    Returns:
        Pixel sizes in target pixels, from coarse to 1. The first level covers the entire overlap
        of the images.
    """
    size = get_window_size(find_overlap(grid, pairs[0][1].size))
    max_factor = max(min(size) // _MIN_LEVEL_SIZE, 1)
    factors = [min(math.ceil(math.sqrt(math.prod(size)) / _MAX_LEVEL_SIZE), max_factor)]
    while factors[-1] > 1:
        factors.append(math.ceil(factors[-1] / _MAX_LEVEL_RATIO))
    return factors


def refine_hypothesis(
    pairs: ImagePairs, hypothesis: Hypothesis, factor: int, search_radius: float = 0
) -> Hypothesis:
    """Refine a position on one pyramid level. A prior moves only if that is clearly better.

    Args:
        pairs: The images of one rig.
        hypothesis: The initial position.
        factor: The level's pixel size, in target pixels.
        search_radius: The largest error of the initial translation, in guide pixels. At least two
            pixels of the level are searched.

    Returns:
        The refined position with its support, or `hypothesis` if the level has too little data.
    """
    level = _build_level(pairs, hypothesis.grid, factor, search_radius)
    return level.refine_hypothesis(hypothesis) if level and level.is_testable else hypothesis


def find_displaced_bands(
    pairs: ImagePairs, grid: Grid, factor: int, min_support: float
) -> list[int]:
    """Screen a target's bands for those that may not be at their common position.

    Args:
        pairs: The images of one rig.
        grid: The position of the targets, from all their bands.
        factor: The pyramid level.
        min_support: The z-score below which a band's position is unconfirmed.

    Returns:
        The indices of the bands that need a registration of their own.
    """
    if (level := _build_level(pairs, grid, factor, 0)) is None:
        return []
    indices = []
    for index in range(level.target.shape[-1]):
        level.select_target(np.ascontiguousarray(level.target[..., index]))
        if level.is_testable and level.may_be_displaced(min_support):
            indices.append(index)
    return indices
