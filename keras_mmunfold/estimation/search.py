"""An exhaustive search for a target's zoom and translation in its guide."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from keras_mmunfold.estimation.inputs import NormalizedImage, ReducedWindow
from keras_mmunfold.estimation.registration import (
    ImagePairs,
    compute_orientation_field,
    exclude_border,
    reduce_channels,
)
from keras_mmunfold.image.grid import Grid, get_full_window, to_homogeneous
from keras_mmunfold.image.resampling import interpolate_image, make_translation

MAX_ZOOM = 2.06  # The largest ratio of one image's field of view to the other's.
_LOG_ZOOM_STEP = 0.02
_TEMPLATE_SIZE = 80  # In pixels. The target is downsampled to about this height and width.
_MIN_FIELD_SIZE = 16  # In template pixels. A smaller guide matches anywhere by chance.
# The narrower image may extend beyond the wider by this fraction of its size, along each axis.
_MAX_OVERHANG = 0.15
# The cameras of a rig point in about one direction. A score is divided by 1 plus this times the
# distance between the images' centers, in units of the narrower image's size.
_ECCENTRICITY_PENALTY = 0.75
MIN_RIVAL_DISTANCE = 0.1  # Of the target's size. Peaks whose corners are closer are the same match.


class SearchResult(NamedTuple):
    """The best match of a search.

    Attributes:
        grid: The target's pixels, in the guide's coordinates.
        peak_ratio: Its score over that of the best match at another position.
    """

    grid: Grid
    peak_ratio: float


def _read_overview(image: NormalizedImage, min_size: float) -> ReducedWindow:
    factor = max(int(math.sqrt(math.prod(image.size)) / min_size), 1)
    overview = image.read_reduced(get_full_window(image.size), factor)
    return overview._replace(pixels=reduce_channels(overview.pixels))


def _compute_resized_field(overview: ReducedWindow, size: tuple[int, int]) -> np.ndarray:
    valid_mask = interpolate_image(
        overview.valid_mask.view(np.uint8), size, cv2.INTER_NEAREST_EXACT
    )
    pixels = interpolate_image(overview.pixels, size, cv2.INTER_AREA)
    return compute_orientation_field(pixels, exclude_border(valid_mask))


def _find_peaks(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x, the y and the height of each local maximum, interpolated by parabolas."""
    is_peak = (scores > 0) & (scores == cv2.dilate(scores, np.ones((5, 5), np.uint8)))
    y, x = np.nonzero(is_peak)
    padded, heights, positions = np.pad(scores, 1, "reflect"), scores[y, x], []
    for dx, dy, position in ((1, 0, x), (0, 1, y)):
        before, after = padded[y + 1 - dy, x + 1 - dx], padded[y + 1 + dy, x + 1 + dx]
        shift = (after - before) / (2 * (2 * scores[y, x] - before - after) + 1e-12)
        heights = heights + shift * (after - before) / 4
        positions.append(position + shift)
    return positions[0], positions[1], heights


def search_position(pairs: ImagePairs, max_zoom: float = MAX_ZOOM) -> SearchResult | None:
    """Locate a target in its guide. Either image may have the wider field of view.

    The score is the normalized correlation of edge orientations times the square root of the
    overlap, summed over the pairs.

    Args:
        pairs: The images of one rig. All targets have one size, and so have all guides.
        max_zoom: The largest ratio of the guide's field of view to the target's.

    Returns:
        The best match, or None if nothing correlates.
    """
    target_size = pairs[0][0].size
    targets = [_read_overview(target, 2 * _TEMPLATE_SIZE) for target, _ in pairs]
    guides = [_read_overview(guide, 1.5 * max_zoom * _TEMPLATE_SIZE) for _, guide in pairs]
    scale = min(_TEMPLATE_SIZE / math.sqrt(math.prod(targets[0].grid.size)), 1)
    template_grid = targets[0].grid.scale_size(scale)
    template_size = np.array(template_grid.size)
    templates = [_compute_resized_field(target, template_grid.size) for target in targets]

    size_ratios = template_size / guides[0].grid.size
    low, high = np.log([size_ratios.min() / MAX_ZOOM, size_ratios.max() * max_zoom])
    peaks = [np.zeros((0, 8))]  # Score, index in `grids`, (x, y) offset, and bounds.
    grids: list[Grid] = []
    for guide_scale in np.exp(np.arange(low, high, _LOG_ZOOM_STEP)):
        guide_grid = guides[0].grid.scale_size(guide_scale)
        if min(guide_grid.size) < _MIN_FIELD_SIZE:
            continue
        min_size = np.minimum(template_size, guide_grid.size)
        overhang = _MAX_OVERHANG * min_size
        top, left = (np.maximum(template_size - guide_grid.size, 0) + overhang).astype(int).tolist()
        scores = np.zeros((1, 1), np.float32)
        for template, guide in zip(templates, guides, strict=True):
            field = _compute_resized_field(guide, guide_grid.size)
            padded = cv2.copyMakeBorder(field, top, top, left, left, cv2.BORDER_CONSTANT)
            if template.any():
                scores = scores + cv2.matchTemplate(padded, template, cv2.TM_CCORR_NORMED)
        x, y, heights = _find_peaks(scores)
        offsets = np.c_[x - left, y - top]
        eccentricity = (offsets + (template_size - guide_grid.size)[::-1] / 2) / min_size[::-1]
        heights /= 1 + _ECCENTRICITY_PENALTY * np.linalg.norm(eccentricity, axis=1)
        spacing = guide_grid.matrix.diagonal()[:2]
        bounds = np.c_[offsets * spacing, (offsets + template_size[::-1]) * spacing]
        peaks.append(np.c_[heights, np.full(len(x), len(grids)), offsets, bounds])
        grids.append(guide_grid)

    if not len(table := np.vstack(peaks)):
        return None
    best = table[table[:, 0].argmax()]
    on_guide = grids[int(best[1])].compose_transform(
        make_translation(*best[2:4]), template_grid.size
    )
    extent = math.sqrt(math.prod(on_guide.size)) * on_guide.spacing
    is_rival = np.abs(table[:, 4:] - best[4:]).max(axis=1) > MIN_RIVAL_DISTANCE * extent
    grid = on_guide.compose_transform(np.linalg.inv(template_grid.matrix), target_size)
    # Rounding the resized guide's height and width stretched it slightly.
    origin = grid.center - grid.spacing * (np.array(target_size[::-1]) - 1) / 2
    grid = Grid(target_size, to_homogeneous(np.c_[grid.spacing * np.eye(2), origin]))
    return SearchResult(grid, float(best[0] / table[is_rival, 0].max(initial=1e-6)))
