"""The geometry of a `Sensor`: its estimation from the images, and its application to a pair.

Registration proposes positions, which are the metadata's or the identity and the best match of a
search. It refines each, and accepts one only if the images support it.
"""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from keras_mmunfold.errors import InputError, RegistrationWarning
from keras_mmunfold.estimation.inputs import Guide, Target
from keras_mmunfold.estimation.registration import (
    Hypothesis,
    ImagePairs,
    find_displaced_bands,
    find_overlap,
    list_pyramid_factors,
    refine_hypothesis,
)
from keras_mmunfold.estimation.search import MAX_ZOOM, MIN_RIVAL_DISTANCE, search_position
from keras_mmunfold.image.grid import (
    Grid,
    Window,
    get_full_window,
    has_same_aspect_ratio,
    sample_nearest,
    to_homogeneous,
    unite_windows,
)
from keras_mmunfold.image.raster_image import ImageFormat, compute_relative_transform
from keras_mmunfold.image.resampling import (
    PSF,
    apply_separable_matrices,
    evaluate_keys_kernel,
    make_translation,
)
from keras_mmunfold.operators.sensor import Sensor, select_guide_window
from keras_mmunfold.operators.sensor_file import MIN_MTF

# The MTF at the Nyquist frequency: one value, one for each band, or None to estimate it.
MtfSpec = float | Sequence[float] | np.ndarray | None
_Kernel = Callable[[np.ndarray], np.ndarray]

MAX_RATIO = 16  # In guide pixels per target pixel.
MAX_UPSAMPLED_RATIO = 1.5  # Below this resolution ratio, the target may be upsampled already.

_SEARCH_RADIUS = 12  # In guide pixels, of the translations around a prior position.
_MAX_PARALLAX = 1 / 8  # Of the target's size. A camera's own calibration may be this far off.
_MIN_SEARCH_SIZE = 24  # In target pixels. A smaller target matches anywhere by chance.
_MIN_DISPLACEMENT = 0.2  # In guide pixels. Below this, resampling adds more error than it removes.
_LEVEL_UNCERTAINTY = 0.75  # In pixels of a pyramid level.
# In guide pixels, and in samples. Bands that are closer than either share one position, and the
# offsets of their PSFs model the rest.
_MIN_BAND_DISPLACEMENT, _MIN_BAND_SAMPLE_DISPLACEMENT = 0.5, 0.3
_MAX_LENS_COUNT = 12  # More bands than this are taken to share their optics.
# These z-scores and ratios separate matching from unrelated thermal and depth training pairs.
_MIN_SUPPORT = 2.0
_MIN_BAND_SUPPORT = 4.5
_MIN_SUPPORT_MARGIN = 2.0  # Of a match over an unmoved prior, and of a moved one over a match.
_MIN_CONTOUR_MARGIN = 4.5  # Of a match over a supported prior near it, for a depth map.
_MIN_RIVAL_MARGIN = 1.7  # Of the search's match over the best at another position.
# A prior with this much support throughout the image needs no search.
_CONFIRMED_SUPPORT, _CONFIRMED_MOVED_SUPPORT, _CONFIRMED_UNIFORMITY = 6.0, 10.0, 0.6

_REGISTRATION_REMEDY = (
    "calibrate the rig on several pairs and pass that sensor, or crop the images to one field of "
    "view and turn registration off"
)

_UPSAMPLING_KERNELS: dict[str, _Kernel] = {
    "bicubic": evaluate_keys_kernel,
    "cubic": partial(evaluate_keys_kernel, a=-0.75),
    "linear": lambda x: np.maximum(1 - np.abs(x), 0),
    "nearest": lambda x: 1.0 * ((x > -0.5) & (x <= 0.5)),
}
_DETECTION_CROP_SIZE = 192  # In pixels. Prior upsampling is detected in a central crop.
_INVERSION_HALO = 8  # In samples. More distant pixels barely affect a sample's least-squares fit.
# An octave is empty if it holds less than this fraction of the energy of itself and the next lower.
_EMPTY_OCTAVE_FRACTION = 0.06


@lru_cache(8)
def _build_upsampling_matrix(
    kernel: _Kernel, length: int, sample_count: int, pixels: range
) -> tuple[np.ndarray, int]:
    """Return rows `pixels` of the matrix that upsamples `sample_count` samples to `length`.

    Columns outside their support are omitted. The second result is the first column's index.
    """
    coordinates = (np.array(pixels) + 0.5) * sample_count / length - 0.5
    first, last = max(int(coordinates[0]) - 2, 0), min(int(coordinates[-1]) + 3, sample_count - 1)
    weights = kernel(np.arange(first, last + 1) - coordinates[:, None])
    return weights / weights.sum(axis=1, keepdims=True), first


def _compute_pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
    gram = matrix.T @ matrix
    return np.linalg.solve(gram + 1e-9 * np.eye(len(gram)), matrix.T)


@dataclass(frozen=True)
class _DownsampledTarget:
    """The least-squares samples from which `target` was upsampled. It is sliced like a `Target`."""

    target: Target
    factor: int
    upsampling: str

    @property
    def size(self) -> tuple[int, int]:
        return Grid(self.target.size).scale_size(1 / self.factor).size

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, self.target.shape[-1]

    def _get_source_window(self, rows: slice, columns: slice) -> Window:
        grid = Grid(self.target.size).with_size(self.size).crop_window(rows, columns)
        return grid.get_footprint(self.target.size, _INVERSION_HALO * self.factor)

    def to_image_window(self, rows: slice, columns: slice) -> Window:
        return self.target.to_image_window(*self._get_source_window(rows, columns))

    def read_valid_mask(self, rows: slice, columns: slice) -> np.ndarray | None:
        source_window = self._get_source_window(rows, columns)
        if (valid_mask := self.target.read_valid_mask(*source_window)) is None:
            return None
        grid = Grid(self.target.size).with_size(self.size).crop_window(rows, columns)
        source_grid = Grid(valid_mask.shape).crop_window(*source_window)
        return sample_nearest(valid_mask, grid.relative_to(source_grid))

    def __getitem__(self, window: Window) -> np.ndarray:
        source_window, matrices = self._get_source_window(*window), []
        for requested, source, length, sample_count in zip(
            window, source_window, self.target.size, self.size, strict=True
        ):
            pixels = range(source.start, source.stop)
            upsampling, first = _build_upsampling_matrix(
                _UPSAMPLING_KERNELS[self.upsampling], length, sample_count, pixels
            )
            rows = slice(requested.start - first, requested.stop - first)
            matrices.append(_compute_pseudo_inverse(upsampling)[rows].astype(np.float32))
        return apply_separable_matrices(matrices[0], matrices[1], self.target[source_window])


def _detect_prior_upsampling(target: Target) -> tuple[int, str]:
    """Return the largest factor by which downsampling is nearly lossless, and the kernel's name.

    A sharp image has about as much energy in its highest octave as in the next. In an upsampled
    image, the interpolation kernel explains all the energy of that octave.
    """
    crop = rows, columns = [
        range(max(n - _DETECTION_CROP_SIZE, 0) // 2, min((n + _DETECTION_CROP_SIZE) // 2, n))
        for n in target.size
    ]
    center = target[slice(rows.start, rows.stop), slice(columns.start, columns.stop)]
    plane = center.mean(axis=-1, dtype=np.float64)

    def compute_residual_energy(factor: int, kernel: _Kernel) -> float:
        energy = 1e-12
        for lines, pixels, length in zip((plane, plane.T), crop, target.size, strict=True):
            sample_count = max(round(length / factor), 1)
            upsampling, _ = _build_upsampling_matrix(kernel, length, sample_count, pixels)
            lines = lines[:, ::4]
            projection = upsampling @ (_compute_pseudo_inverse(upsampling) @ lines)
            energy += np.square(lines - projection)[4:-4].sum()
        return energy

    fractions = {}
    for factor in range(2, min(min(target.size) // 8, 16) + 1):
        energy, name = min(
            (compute_residual_energy(factor, kernel), name)
            for name, kernel in _UPSAMPLING_KERNELS.items()
        )
        two_octave_energy = compute_residual_energy(2 * factor, evaluate_keys_kernel)
        fractions[factor, name] = energy / two_octave_energy
    threshold = min(3 * min(fractions.values(), default=1) + 0.01, _EMPTY_OCTAVE_FRACTION)
    candidates = [key for key, fraction in fractions.items() if fraction < threshold]
    return max(candidates, default=(1, "bicubic"))


@dataclass(frozen=True)
class RegisteredPair:
    """A target, its guide and the forward model between them.

    Attributes:
        target: The target, cropped to its overlap with the guide.
        guide: The guide, on the grid of its image.
        sensor: The forward model from the guide's pixels to `samples`.
    """

    target: Target
    guide: Guide
    sensor: Sensor

    @classmethod
    def from_sensor(cls, target: Target, guide: Guide, sensor: Sensor) -> RegisteredPair:
        """Apply a rig's sensor to one of its pairs.

        Args:
            target: The entire target.
            guide: The guide.
            sensor: The sensor of the entire target.

        Returns:
            The pair, whose target and sensor are cropped to the guide's field of view.
        """
        grids = [grid.with_size(target.size) for grid in sensor.grids]
        window = unite_windows([find_overlap(grid, guide.size) for grid in grids])
        # Samples just beyond the guide are kept, so that a small offset does not change the size.
        margin = 2 + _SEARCH_RADIUS / grids[0].spacing
        is_complete = all(
            max(span.start, length - span.stop) <= margin
            for span, length in zip(window, target.size, strict=True)
        )
        if is_complete and not target.image.geo:
            return cls(target, guide, sensor)
        sensor = _with_target_grids(sensor, [grid.crop_window(*window) for grid in grids])
        return cls(target.crop_window(*window), guide, sensor)

    @property
    def samples(self) -> Target | _DownsampledTarget:
        """`target` with any prior upsampling inverted."""
        if self.sensor.enlarged == 1:
            return self.target
        return _DownsampledTarget(self.target, self.sensor.enlarged, self.sensor.upsampling)

    @property
    def target_grid(self) -> Grid:
        """The pixels of `target`'s first band, in the guide's coordinates."""
        return self.sensor.samples.with_size(self.target.size)

    def get_uncropped_sensor(self) -> Sensor:
        """Invert the cropping of `from_sensor`.

        Returns:
            The sensor of the entire target.
        """
        (top, left), size = self.target.top_left, self.target.image.size
        if size == self.target.size:
            return self.sensor
        translation = make_translation(-left, -top)
        grids = [grid.with_size(self.target.size) for grid in self.sensor.grids]
        return _with_target_grids(
            self.sensor, [x.compose_transform(translation, size) for x in grids]
        )

    def split_bands(self) -> list[RegisteredPair]:
        """Separate bands that differ in position.

        Returns:
            One pair for each band if they differ, and otherwise only this pair.
        """
        if len(self.sensor.grids) == 1:
            return [self]
        return [
            RegisteredPair(self.target.select_bands([k]), self.guide, self.sensor.select_band(k))
            for k in range(len(self.sensor.grids))
        ]


def _with_target_grids(sensor: Sensor, grids: Sequence[Grid]) -> Sensor:
    """Replace the sensor's grids, given those of the target before any upsampling is inverted."""
    return replace(sensor, grids=tuple(grid.scale_size(1 / sensor.enlarged) for grid in grids))


def _describe_sizes(target: Target, guide: Guide) -> str:
    return (
        f"{guide.image.name} is {guide.image.dimensions} "
        f"but {target.image.name} is {target.image.dimensions}"
    )


def _get_prior_grid(target: Target, guide: Guide) -> Grid | None:
    """Return the position that the metadata or equal aspect ratios imply, if any."""
    if (matrix := compute_relative_transform(target.image, guide.image)) is not None:
        return Grid(target.size, to_homogeneous(matrix))
    if target.size != guide.size and np.less_equal(guide.size, target.size).all():
        raise InputError(
            f"{_describe_sizes(target, guide)}; are target and guide swapped? "
            "The low-resolution target comes first"
        )
    if has_same_aspect_ratio(target.size, guide.size):
        return Grid(guide.size).with_size(target.size)
    return None


def _refine_coarsely(
    pairs: ImagePairs, hypothesis: Hypothesis, search_radius: float = 0
) -> Hypothesis:
    factor = list_pyramid_factors(pairs, hypothesis.grid)[0]
    return refine_hypothesis(pairs, hypothesis, factor, search_radius)


def _is_preferable(match: Hypothesis, prior: Hypothesis | None, has_few_edges: bool) -> bool:
    """Return whether a search's unique match replaces the refined prior."""
    if prior is None:
        return True
    margin = match.support - prior.support
    if prior.model:
        return margin > -_MIN_SUPPORT_MARGIN
    # A near prior was no rival in the search, and a few contours may fit better by chance.
    size = math.sqrt(math.prod(prior.grid.size)) * prior.grid.spacing
    is_near = match.grid.compute_distance(prior.grid) < MIN_RIVAL_DISTANCE * size
    is_strict = has_few_edges and is_near and prior.support > _MIN_SUPPORT
    return margin > (_MIN_CONTOUR_MARGIN if is_strict else _MIN_SUPPORT_MARGIN)


def _locate_target(
    pairs: ImagePairs, prior: Grid | None, search_radius: float, has_few_edges: bool = False
) -> Hypothesis | None:
    """Select among the prior and the search's match, on the coarsest pyramid level."""
    target_size, guide_size = (image.size for image in pairs[0])
    best, max_zoom = None, MAX_ZOOM
    if prior:
        best = _refine_coarsely(pairs, Hypothesis(prior), search_radius)
        min_support = _CONFIRMED_MOVED_SUPPORT if best.model else _CONFIRMED_SUPPORT
        is_confirmed = best.support > min_support and best.uniformity > _CONFIRMED_UNIFORMITY
        if is_confirmed or math.isnan(best.support):
            return best
        # A camera's own calibration may imply a zoom beyond the default range.
        max_zoom = max(max_zoom, 1.2 * min(np.divide(guide_size, target_size)) / prior.spacing)
    if min(target_size) < _MIN_SEARCH_SIZE or not has_same_aspect_ratio(
        target_size, guide_size, MAX_ZOOM
    ):
        return best
    if (match := search_position(pairs, max_zoom)) is None:
        return best
    candidate = _refine_coarsely(pairs, Hypothesis(match.grid, "zoom"))
    is_unique = candidate.support * (match.peak_ratio - 1) > _MIN_RIVAL_MARGIN
    is_accepted = is_unique and candidate.support > _MIN_SUPPORT
    return candidate if is_accepted and _is_preferable(candidate, best, has_few_edges) else best


def _refine_position(pairs: ImagePairs, located: Hypothesis, min_factor: int) -> Hypothesis:
    """Refine the result of `_locate_target` on the finer pyramid levels."""
    factors = [max(factor, min_factor) for factor in list_pyramid_factors(pairs, located.grid)]
    for coarser_factor, factor in pairwise(dict.fromkeys(factors)):
        if min_factor > 1 and coarser_factor <= 2 * factor:  # It adds noise, and little precision.
            break
        refined = refine_hypothesis(pairs, located, factor)
        # The coarser level would have found a larger move. At this level, it matches one side of
        # edges that are displaced both ways, as a depth camera's dilated contours are.
        max_distance = _LEVEL_UNCERTAINTY * coarser_factor * located.grid.spacing
        is_settled = located.model is None and located.support > _MIN_SUPPORT
        if not is_settled or refined.grid.compute_distance(located.grid) < max_distance:
            located = refined._replace(support=np.fmax(refined.support, located.support))
    return located


def _register_bands(
    pairs: Sequence[tuple[Target, Guide]], common: Hypothesis, min_factor: int
) -> list[Hypothesis]:
    """Return a position for each band if any differs from `common`, and otherwise only that."""
    band_count = pairs[0][0].shape[-1]
    if math.isnan(common.support) or not 1 < band_count <= _MAX_LENS_COUNT:
        return [common]

    def locate_band(index: int) -> Hypothesis:
        band_pairs = [(target.select_bands([index]), guide) for target, guide in pairs]
        located = _locate_target(band_pairs, common.grid, 2 * _SEARCH_RADIUS) or common
        refined = _refine_position(band_pairs, located, min_factor)
        return refined if refined.support > _MIN_BAND_SUPPORT else common

    suspects = find_displaced_bands(pairs, common.grid, min_factor, _CONFIRMED_SUPPORT)
    bands = {index: locate_band(index) for index in suspects}
    tolerance = max(_MIN_BAND_DISPLACEMENT, _MIN_BAND_SAMPLE_DISPLACEMENT * common.grid.spacing)
    if all(x.grid.compute_distance(common.grid) < tolerance for x in bands.values()):
        return [common]
    return [bands.get(index) or locate_band(index) for index in range(band_count)]


def estimate_geometry(
    pairs: Sequence[tuple[Target, Guide]],
    register: bool = True,
    min_factor: int | None = None,
    has_few_edges: bool = False,
) -> Sensor:
    """Locate the targets of one rig in their guides, without estimating the PSF.

    Args:
        pairs: The targets, which must have one format, and their guides, which must have one too.
        register: Whether to use the images' content. Otherwise only sizes and metadata are used.
        min_factor: The pixel size, in the target's pixels, of the finest detail that is compared.
            None detects prior upsampling, and also registers each band.
        has_few_edges: Whether the targets show only the contours of objects, as depth maps do.
            Their blocks are then less independent, and a move needs more support.

    Returns:
        The sensor of the first pair, with Pillow's bicubic kernel as its PSF. If no position is
        supported, it holds the one that sizes and metadata imply, and `is_doubtful` is set.

    Raises:
        InputError: The guide is smaller than the target, or their aspect ratios differ and the
            target is not found.
    """
    target, guide = pairs[0]
    prior, is_georeferenced = _get_prior_grid(target, guide), target.image.geo and guide.image.geo
    located = Hypothesis(prior) if prior else None
    if register and not is_georeferenced:
        search_radius: float = _SEARCH_RADIUS
        if prior and target.image.guide_transform is not None:
            search_radius = _MAX_PARALLAX * max(target.size) * prior.spacing
        located = _locate_target(pairs, prior, search_radius, has_few_edges)
    if located is None:
        cause = "they match nowhere" if register else "registration is off"
        raise InputError(
            f"{_describe_sizes(target, guide)}: their aspect ratios differ, and {cause}; "
            + (_REGISTRATION_REMEDY if register else "crop them to the same field of view")
        )
    enlarged, upsampling = 1, "bicubic"
    if min_factor is None and located.grid.spacing < MAX_UPSAMPLED_RATIO:
        overlap = find_overlap(located.grid, guide.size)
        enlarged, upsampling = _detect_prior_upsampling(target.crop_window(*overlap))

    positions = [located]
    if register and is_georeferenced:  # The metadata is right to a few pixels, for every band.
        positions = [refine_hypothesis(pairs, located, min_factor or enlarged, _SEARCH_RADIUS)]
    elif register:
        positions = [_refine_position(pairs, located, min_factor or enlarged)]
        if min_factor is None:
            positions = _register_bands(pairs, positions[0], enlarged)
    support = np.fmax.reduce([position.support for position in positions])
    # A support of NaN means that there was nothing to test.
    is_supported = not support <= _MIN_SUPPORT
    grids = [position.grid for position in positions]
    nominal = prior or grids[0]
    if not is_supported or max(x.compute_distance(nominal) for x in grids) < _MIN_DISPLACEMENT:
        grids = [nominal]

    window = select_guide_window(grids, guide.size)
    # A displacement from the nominal position is meaningful only if that was about right.
    has_offset = is_georeferenced or window == get_full_window(guide.size)
    x, y = ((grids[0].center - nominal.center) * bool(has_offset)).tolist()
    sensor = Sensor(
        (PSF(),),
        (),
        nominal.get_footprint(guide.size) if is_georeferenced else window,
        ImageFormat.from_image(target.image, target.value_ranges),
        ImageFormat.from_image(guide.image, guide.value_ranges),
        offset=(x, y),
        enlarged=enlarged,
        upsampling=upsampling,
        is_doubtful=not (is_supported or is_georeferenced),
    )
    return _with_target_grids(sensor, grids)


def register_pair(target: Target, guide: Guide, register: bool = True) -> RegisteredPair:
    """Call `estimate_geometry` on one pair, and apply the result to it.

    Args:
        target: The low-resolution image.
        guide: The high-resolution image.
        register: Whether to use the images' content.

    Returns:
        The pair, with Pillow's bicubic kernel as its PSF.
    """
    return RegisteredPair.from_sensor(target, guide, estimate_geometry([(target, guide)], register))


def _describe_mismatch(target_name: str, guide_name: str) -> str:
    return f"{target_name} matches {guide_name} at no zoom or offset, or they share too few edges"


def warn_if_doubtful(sensor: Sensor, target_name: str, guide_name: str) -> None:
    """Issue a `RegistrationWarning` if the images support no position.

    Args:
        sensor: The estimate.
        target_name: The target's name in the message.
        guide_name: The guide's name in the message.
    """
    if sensor.is_doubtful:
        warnings.warn(
            f"{_describe_mismatch(target_name, guide_name)}, so it was not moved; "
            f"{_REGISTRATION_REMEDY}",
            RegistrationWarning,
            skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__),
        )


def check_registered(sensor: Sensor, target_name: str, guide_name: str) -> None:
    """Check that the images support their position, before they are overlaid.

    Args:
        sensor: The estimate.
        target_name: The target's name in the message.
        guide_name: The guide's name in the message.

    Raises:
        InputError: `sensor.is_doubtful` is set.
    """
    if sensor.is_doubtful:
        raise InputError(f"{_describe_mismatch(target_name, guide_name)}; {_REGISTRATION_REMEDY}")


def parse_mtfs(blur: MtfSpec, band_count: int) -> list[float]:
    """Validate the `blur` option.

    Args:
        blur: The MTF at the Nyquist frequency: one value, one for each band, or None.
        band_count: The number of bands in the target.

    Returns:
        The values, of which None has none.

    Raises:
        InputError: The count of values is wrong, or one is outside 0.01 to 1.
    """
    mtfs = [] if blur is None else [float(value) for value in np.ravel(blur)]
    if blur is not None and len(mtfs) not in (1, band_count):
        raise InputError(
            f"blur has {len(mtfs)} values; expected one, or one for each of {band_count} bands"
        )
    if not all(MIN_MTF <= mtf <= 1 for mtf in mtfs):
        raise InputError(
            f"blur is {blur}, but must be from 0.01 to 1: "
            "it is the MTF at the Nyquist frequency, about 0.3 for a satellite"
        )
    return mtfs
