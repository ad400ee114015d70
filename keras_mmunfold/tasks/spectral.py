"""Guided super-resolution of infrared, spectral and thermal bands through their estimated sensor.

The networks are trained for one forward operator, B: Pillow's bicubic downsampling at an integer
ratio. Let H be a band's estimated operator, U its regularized pseudo-inverse, y the band, q its
prediction from the guide by scene-wide gains, and a the local gain of that prediction.

1. `preprocess` computes the closed-form estimate x = U y + a (q - U H q), and from it B x.
2. `run_network` upscales B x. Several bands share that work through their principal components.
3. `postprocess` corrects x with the network's output, back-projects for data consistency by
   x <- x + U (y - H x), and keeps positive bands positive.

A plane is a band, or a principal component of a cube. Arrays of planes have that axis first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, override

import cv2
import numpy as np

from keras_mmunfold.estimation.inputs import Target, to_rgb_guide
from keras_mmunfold.estimation.measurement import RegisteredPair
from keras_mmunfold.estimation.psf import estimate_blur_and_shift, measure_sensor
from keras_mmunfold.estimation.regression import (
    MAX_INDIVIDUAL_BANDS,
    ChannelTransform,
    PatchSample,
    apply_highpass_filter,
    combine_valid_masks,
    compute_principal_axes,
    fit_injection_gains,
    fit_local_gains,
    fit_pseudo_rgb,
)
from keras_mmunfold.image.grid import Grid, Window, get_window_size
from keras_mmunfold.image.resampling import (
    PSF,
    apply_blur_and_shift,
    apply_channel_matrix,
    apply_guided_filter,
    blur_image,
    make_translation,
)
from keras_mmunfold.image.values import ValueRange, estimate_measurement_range
from keras_mmunfold.inference.threads import process_strips
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.downsampling import Downsampling
from keras_mmunfold.tasks.base import SampleInputs, load_portrait
from keras_mmunfold.tasks.upscaling import UpscalePipeline, Upscaling

# The ridge of U for each unit of aliasing level. U assumes a smoother scene than that level does.
_RIDGE_PER_ALIASING = 4.0
# The largest fraction of a plane's high-pass energy that is aliasing. What else the guide leaves
# unexplained is the plane's own content, so the ridge shrinks in proportion.
_MAX_ALIASED_ENERGY = 0.2
# A guide that explains less than this fraction of the target's high-pass variance is weak.
_WEAK_GUIDE_FIT = 0.25
_WEAK_GUIDE_MAX_RATIO = 4.2  # A weak guide adds frequencies up to this multiple of the target's.
_MAX_COMPONENTS = 8  # The network upscales at most this many planes.
_MAX_DISCARDED_ENERGY = 1e-4  # The fraction of the high-pass energy that PCA may discard.
# The network's weight in its blend with the closed form, for several bands and a guide that is not
# RGB. These and the guided filter's window size and ridge are fitted on training scenes.
_PANCHROMATIC_NETWORK_WEIGHT, _MULTISPECTRAL_NETWORK_WEIGHT = 0.5, 0.75
_GUIDED_FILTER_PARAMETERS = 5, 1e-5
_HIGHPASS_NOISE_GAIN = 0.64  # The fraction of white noise's variance in the highest octave.
_SINGLE_BAND_PATCHES = 32, 2  # Their length and count per axis. One band has few gains to fit.
_KNEE_FRACTION = 0.4  # Values below this fraction of the darkest adjacent sample are compressed.
_RESAMPLED_KNEE_FRACTION = 0.25  # The same after resampling, as a fraction of a band's dark level.
_DECONVOLUTION_RADIUS = 10  # The support of U's ringing, in target samples.


def _mix_planes(planes: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    """Multiply the leading axis by an (inputs, outputs) matrix. None is the identity."""
    return planes if matrix is None else np.tensordot(matrix.T, planes, 1)


def _select_principal_axes(high_pass: np.ndarray, max_count: int) -> np.ndarray:
    """Return an orthonormal (bands, axes) basis that holds nearly all energy of `high_pass`."""
    energies, axes = compute_principal_axes(high_pass)
    tail_energies = np.cumsum(energies[::-1])[::-1]
    count = (tail_energies > _MAX_DISCARDED_ENERGY * tail_energies[0]).sum()
    return axes[:, : np.clip(count, 1, max_count)]


class _Sampling(NamedTuple):
    """What determines H and U, apart from the grid."""

    psf: PSF
    ridge: float


@dataclass(frozen=True)
class _Planes:
    """The planes of a target, and their scene-wide relations to the guide.

    Attributes:
        axes: The orthonormal (bands, planes) basis of a cube. None if each band is a plane.
        samplings: The PSF and the ridge of each plane.
        gains: From the guide's high frequencies to the planes', of shape (guide bands, planes).
        guide_filters: For each plane, the parameters of `apply_blur_and_shift` for the guide.
    """

    axes: np.ndarray | None
    samplings: list[_Sampling]
    gains: np.ndarray
    guide_filters: np.ndarray

    def from_bands(self, bands: np.ndarray) -> np.ndarray:
        """Convert a (height, width, bands) image to planes."""
        mixed = bands if self.axes is None else apply_channel_matrix(bands, self.axes)
        return np.ascontiguousarray(np.moveaxis(mixed, -1, 0))

    def to_bands(
        self,
        planes: np.ndarray,
        bands: slice,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Convert planes to a (height, width, bands) image, after a linear `transform` of each."""
        if self.axes is None:
            planes = planes[bands]
        if transform:
            planes = np.stack([transform(plane) for plane in planes])
        if self.axes is None:
            return np.moveaxis(planes, 0, -1)
        pixels = planes.reshape(len(planes), -1).T @ self.axes[bands].T
        return pixels.reshape(*planes.shape[1:], -1)


def _fit_planes(
    patches: PatchSample, psfs: Sequence[PSF], ridge: float, fit_filters: bool, spacing: float
) -> _Planes:
    """Fit the planes of a target whose samples are `spacing` working pixels apart."""
    high_pass, axes, plane_psfs = patches.target_high_pass, None, list(psfs)
    if len(psfs) > MAX_INDIVIDUAL_BANDS:
        axes = _select_principal_axes(high_pass, MAX_INDIVIDUAL_BANDS)
        high_pass = high_pass @ axes
        median_psf = sorted(psfs, key=lambda psf: psf.mtf_at_nyquist)[len(psfs) // 2]
        plane_psfs = [replace(median_psf, offset=(0.0, 0.0))] * axes.shape[1]
    guide_high_passes = {
        psf: patches.apply_highpass_filter(patches.downsample(patches.guide, psf))
        for psf in set(plane_psfs)
    }
    gains = np.empty((len(patches.guide), len(plane_psfs)), np.float32)
    filters, samplings = np.zeros((len(plane_psfs), 3)), []
    for index, psf in enumerate(plane_psfs):
        plane = high_pass[..., [index]]
        gains[:, [index]] = fit_injection_gains(guide_high_passes[psf], plane)
        residual = plane - apply_channel_matrix(guide_high_passes[psf], gains[:, [index]])
        aliasing_fraction = (
            _MAX_ALIASED_ENERGY * np.vdot(plane, plane) / (np.vdot(residual, residual) + 1e-12)
        )
        samplings.append(_Sampling(psf, ridge * min(round(float(aliasing_fraction), 2), 1)))
        if fit_filters:
            filters[index] = estimate_blur_and_shift(patches, high_pass[..., index], psf)
    filters *= np.power(spacing / patches.spacing, [2, 1, 1])
    return _Planes(axes, samplings, gains, filters)


@dataclass(frozen=True)
class _Components:
    """The linear combinations of the planes that the network upscales.

    Attributes:
        axes: Their orthonormal (planes, components) basis. None if each plane is a component.
        ranges: For each, the range of values that the network receives as [0, 1].
        pseudo_rgb_transforms: For each, the map from the guide's bands to RGB. Empty for a
            grayscale or RGB guide.
    """

    axes: np.ndarray | None
    ranges: list[ValueRange]
    pseudo_rgb_transforms: list[ChannelTransform]


def _fit_components(patches: PatchSample, planes: _Planes, is_gray_or_rgb: bool) -> _Components:
    """Select the components. A guide of n bands adds most of its detail to only n of them."""
    max_count = _MAX_COMPONENTS
    if len(patches.guide) == 1 or planes.axes is not None:
        max_count = min(len(patches.guide), max_count)
    axes, samples = None, planes.from_bands(patches.target)
    if len(samples) > max_count:
        high_pass = np.moveaxis(planes.from_bands(patches.target_high_pass), 0, -1)
        axes = _select_principal_axes(high_pass, max_count)
    samples, gains = _mix_planes(samples, axes), _mix_planes(planes.gains.T, axes)
    valid_mask = patches.valid_mask if patches.valid_mask.any() else ~patches.valid_mask
    ranges = [ValueRange(0.0, 1.0)] * len(samples)  # Bands are normalized already.
    if axes is not None or planes.axes is not None:
        ranges = [estimate_measurement_range(plane[valid_mask][None]) for plane in samples]
    if is_gray_or_rgb:
        return _Components(axes, ranges, [])
    guide = patches.downsample(patches.guide, planes.samplings[0].psf)[valid_mask][None]
    return _Components(axes, ranges, [fit_pseudo_rgb(guide, column) for column in gains])


@dataclass(frozen=True)
class _Regularization:
    """Regularization strengths, which are all 0 for an ideal pair.

    Attributes:
        noise_variance: For each band, the normalized variance that data consistency tolerates.
        ridge: The ridge of U, which keeps deconvolution from amplifying aliasing into ripples.
        guide_blur_sigma: In pixels, the Gaussian blur of a weak guide, as for a thermal target.
            Without it, text and grilles in the guide are copied into the output.
    """

    noise_variance: np.ndarray
    ridge: float
    guide_blur_sigma: float


def _select_regularization(pair: RegisteredPair, ratio: float) -> _Regularization:
    """Select strengths for a target whose samples are `ratio` working pixels apart."""
    sensor = pair.sensor
    noise_variance = np.square(np.float32((sensor.noise or 0) / pair.target.divisor))
    is_weak_guide = 0 < sensor.fit < _WEAK_GUIDE_FIT
    excess_ratio_squared = max(ratio**2 - _WEAK_GUIDE_MAX_RATIO**2, 0) * is_weak_guide
    return _Regularization(
        noise_variance=noise_variance * (ratio > 1.2),  # Without upsampling, noise is preserved.
        ridge=_RIDGE_PER_ALIASING * sensor.mismatch,
        guide_blur_sigma=0.3 * excess_ratio_squared**0.5,
    )


def _compute_wiener_gain(residual: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
    """Return the fraction of `residual` that is signal, and not noise that the network removed."""
    power = cv2.blur(np.square(residual), (7, 7)).reshape(residual.shape)
    return np.maximum(1 - 1.5 * noise_variance / (power + 1e-20), 0)


def _compute_floors(target: Target) -> np.ndarray:
    """Return each band's normalized bound that keeps it positive, or NaN for a signed band."""
    offsets = target.band_offsets
    # The margin survives rounding to an integer, and the float32 error of denormalization.
    margin = 1e-6 * offsets + (0.501 if target.image.pixels.dtype.kind in "ui" else 0)
    return np.where(offsets >= 0, (margin - offsets) / target.divisor, np.nan).astype(np.float32)


def _compress_shadows(bands: np.ndarray, knees: np.ndarray, floors: np.ndarray) -> None:
    """Map the values below `knees` into (`floors`, `knees`), in place.

    The curve is a hyperbola that joins the identity smoothly. It is strictly increasing, so it
    keeps the texture of shadows. Values are unchanged where a knee is not above its floor.
    """
    indices = np.unravel_index(np.flatnonzero(bands < knees), bands.shape)
    values, knee, floor = (
        bands[indices],
        np.broadcast_to(knees, bands.shape)[indices],
        floors[indices[-1]],
    )
    headroom = knee - floor
    compressed = floor + headroom * headroom / (np.abs(headroom) + (knee - values))
    bands[indices] = np.where(headroom > 0, compressed, values)


class _ClosedForm(NamedTuple):
    """The closed-form estimate of one tile."""

    samples: np.ndarray  # The planes of y.
    valid_mask: np.ndarray | None  # The samples that are valid in both images.
    planes: np.ndarray  # The planes of x.
    components: np.ndarray  # The components of x.


class _SpectralInputs(NamedTuple):
    """The preprocessed data of one tile."""

    target: np.ndarray  # y, of shape (sample rows, sample columns, bands).
    guide: np.ndarray
    operators: dict[_Sampling, Downsampling]  # H and U.
    components: np.ndarray  # The components of B x.
    closed_form: _ClosedForm | None = None  # None if the network's output replaces it.


class SpectralPipeline(UpscalePipeline):
    """Upscales bands through their estimated sensor, in the steps that the module describes."""

    min_halo_samples = _DECONVOLUTION_RADIUS

    @override
    def select_working_grid(self) -> Grid:
        """Return the output grid, padded if that aligns the samples of B with the target's."""
        samples, output, scale = self.pair.sensor.samples, self.output_grid, self.scale
        samples_on_output = samples.relative_to(output)
        if samples_on_output.is_rotated:
            factor = max(round(samples_on_output.spacing), 2)
            output = samples.with_size(tuple(np.multiply(samples.size, factor).tolist()))
            samples_on_output = samples.relative_to(output)
        has_network_scale = abs(samples_on_output.spacing - scale) * max(samples.size) < 1
        phase = np.rint((scale - 1) / 2 - samples_on_output.matrix[:2, 2]).astype(int) % scale
        left, top = (phase * has_network_scale).tolist()
        height, width = (
            -(-(length + padding) // scale) * scale
            for length, padding in zip(output.size, (top, left), strict=True)
        )
        return output.compose_transform(make_translation(-left, -top), (height, width))

    @override
    def estimate_parameters(self) -> None:
        super().estimate_parameters()
        pair, band_count = self.pair, self.pair.samples.shape[-1]
        psfs = pair.sensor.filters * (band_count // len(pair.sensor.filters))
        self._sample_grid = pair.sensor.samples.relative_to(self.working_grid)
        self._regularization = _select_regularization(pair, self._sample_grid.spacing)
        self._floors = _compute_floors(pair.target)

        patches = PatchSample(pair) if band_count > 1 else PatchSample(pair, *_SINGLE_BAND_PATCHES)
        self._is_rgb = pair.guide.is_gray_or_rgb and len(patches.guide) == 3
        self._network_weight = _MULTISPECTRAL_NETWORK_WEIGHT
        if self._is_rgb or band_count == 1:
            self._network_weight = 1.0
        elif len(patches.guide) == 1:
            self._network_weight = _PANCHROMATIC_NETWORK_WEIGHT
        # The network adapts to a guide of another sharpness itself, and aliasing would fit as blur.
        fit_filters = self._network_weight < 1 and not pair.sensor.mismatch
        ridge, spacing = self._regularization.ridge, self._sample_grid.spacing
        self._planes = _fit_planes(patches, psfs, ridge, fit_filters, spacing)
        self._components = _fit_components(patches, self._planes, pair.guide.is_gray_or_rgb)
        self._is_blended = self._network_weight < 1 or self._components.axes is not None

        # Adjacent bands of a cube that have one PSF are back-projected together.
        samplings, starts = self._planes.samplings, list(range(band_count))
        if self._planes.axes is not None:
            samplings = [_Sampling(psf, ridge) for psf in psfs]
            starts = [k for k in starts if not k or psfs[k] != psfs[k - 1]]
        bounds = pairwise([*starts, band_count])
        self._band_groups = [(samplings[start], slice(start, stop)) for start, stop in bounds]

    @override
    def preprocess(self, item: Window) -> _SpectralInputs:
        size, samplings = get_window_size(item), self._planes.samplings
        tile_grid = Grid(size).crop_window(*item)
        target_window = tile_grid.relative_to(self._sample_grid).get_footprint(
            self._sample_grid.size
        )
        target = self.pair.samples[target_window]
        guide = blur_image(self.guide.read_bands(*item), self._regularization.guide_blur_sigma)
        sample_grid = self._sample_grid.crop_window(*target_window).relative_to(tile_grid)
        bicubic = Downsampling.from_grid(PSF(), Grid(size).scale_size(1 / self.scale), size)
        operators = {
            sampling: Downsampling.from_grid(sampling.psf, sample_grid, size, sampling.ridge)
            for sampling in {*samplings, *(sampling for sampling, _ in self._band_groups)}
        }
        planes = self._planes.from_bands(target)
        if not self._is_blended and list(operators.values()) == [bicubic]:
            return _SpectralInputs(target, guide, operators, planes)
        valid_mask = combine_valid_masks(
            self.pair.samples.read_valid_mask(*target_window),
            self.guide.read_valid_mask(*item),
            operators[samplings[0]].forward,
        )
        output = None if self._is_blended else bicubic
        estimate = np.stack(
            [
                self._estimate_plane(k, planes[k], guide, operators[sampling], valid_mask, output)
                for k, sampling in enumerate(samplings)
            ]
        )
        if output:
            return _SpectralInputs(target, guide, operators, estimate)
        components = _mix_planes(estimate, self._components.axes)
        low_resolution = np.stack([bicubic.forward(component) for component in components])
        closed_form = _ClosedForm(planes, valid_mask, estimate, components)
        return _SpectralInputs(target, guide, operators, low_resolution, closed_form)

    @override
    def run_network(self, inputs: _SpectralInputs) -> np.ndarray:
        axes, transforms = self._components.axes, self._components.pseudo_rgb_transforms
        filters = _mix_planes(self._planes.guide_filters, None if axes is None else axes * axes)
        outputs = np.empty((len(inputs.components), *inputs.guide.shape[:2]), np.float32)
        for index, value_range in enumerate(self._components.ranges):
            if transforms or not index:  # The components share a grayscale or RGB guide.
                guide = transforms[index](inputs.guide) if transforms else inputs.guide
                guide = to_rgb_guide(apply_blur_and_shift(guide, *filters[index]))
                upscale_plane = self.network.bind_inputs(guide=guide)
            target = value_range.normalize(inputs.components[index, ..., None])
            outputs[index] = value_range.denormalize(
                upscale_plane(target=target)[..., 0], outputs.dtype
            )
        return outputs

    @override
    def postprocess(self, inputs: _SpectralInputs, outputs: np.ndarray) -> np.ndarray:
        planes = outputs
        if inputs.closed_form:
            planes = self._blend_estimates(inputs.closed_form, outputs, inputs.operators)
        result = np.empty((*planes.shape[1:], inputs.target.shape[-1]), np.float32)
        for sampling, bands in self._band_groups:
            self._back_project(planes, inputs.target, bands, inputs.operators[sampling], result)
        return result

    @override
    def compute_normalized_window(self, rows: slice, columns: slice) -> np.ndarray:
        bands = super().compute_normalized_window(rows, columns)
        if self.output_on_working_grid.source_margin:  # Interpolation overshoots slightly.
            _compress_shadows(bands, self._floors * (1 - _RESAMPLED_KNEE_FRACTION), self._floors)
        return bands

    def _estimate_plane(
        self,
        index: int,
        samples: np.ndarray,
        guide: np.ndarray,
        operator: Downsampling,
        valid_mask: np.ndarray | None,
        output: Downsampling | None,
    ) -> np.ndarray:
        """Return the closed-form estimate of one plane, downsampled by `output` if there is one."""
        prediction = apply_channel_matrix(guide, self._planes.gains[:, [index]])[..., 0]
        prediction = apply_blur_and_shift(prediction, *self._planes.guide_filters[index])
        predicted_samples = operator.forward(prediction)
        gains = fit_local_gains(predicted_samples, samples, valid_mask)
        is_network_shared = self._components.axes is not None
        if is_network_shared and self._is_rgb:  # For other guides, U's ridge suppresses noise.
            samples = samples - self._estimate_noise(index, samples, predicted_samples, gains)
        if output:
            prediction, operator = output.forward(prediction), operator.with_output(output)
        estimate = prediction - operator.pseudo_inverse(predicted_samples)
        estimate *= operator.interpolate(gains)
        estimate += operator.pseudo_inverse(samples)
        # This recovers most of what a network run for each plane would add, unless it is aliased.
        if is_network_shared and not self._regularization.ridge:
            estimate = apply_guided_filter(estimate, prediction, *_GUIDED_FILTER_PARAMETERS)
            estimate += operator.pseudo_inverse(samples - operator.forward(estimate))
        return estimate

    def _estimate_noise(
        self, index: int, samples: np.ndarray, predicted_samples: np.ndarray, gains: np.ndarray
    ) -> np.ndarray:
        """Return the noise in the highest octave of a plane, which U would amplify."""
        axes, variances = self._planes.axes, self._regularization.noise_variance
        variance = _mix_planes(variances, None if axes is None else axes * axes)[index]
        residual = apply_highpass_filter(samples) - gains * apply_highpass_filter(predicted_samples)
        return residual * (1 - _compute_wiener_gain(residual, _HIGHPASS_NOISE_GAIN * variance))

    def _blend_estimates(
        self,
        closed_form: _ClosedForm,
        outputs: np.ndarray,
        operators: dict[_Sampling, Downsampling],
    ) -> np.ndarray:
        """Add the network's correction to each plane, where that plane follows the components."""
        samples, valid_mask, planes, components = closed_form
        axes = self._components.axes
        inverse = None if axes is None else axes.T
        corrections = _mix_planes(outputs - components, inverse)
        projections = _mix_planes(_mix_planes(samples, axes), inverse)
        for index, sampling in enumerate(self._planes.samplings):
            gains = fit_local_gains(projections[index], samples[index], valid_mask)
            weights = operators[sampling].interpolate(self._network_weight * gains)
            planes[index] += weights * corrections[index]
        return planes

    def _back_project(
        self,
        planes: np.ndarray,
        target: np.ndarray,
        bands: slice,
        operator: Downsampling,
        result: np.ndarray,
    ) -> None:
        """Write `bands` of `result`: consistent with the target, and positive if that is."""
        target, floors = target[..., bands], self._floors[bands]
        residual = target - self._planes.to_bands(planes, bands, operator.forward)
        residual *= _compute_wiener_gain(residual, self._regularization.noise_variance[bands])
        darkest = cv2.erode(target, None).reshape(target.shape)
        knees = floors + _KNEE_FRACTION * np.maximum(darkest - floors, 0)

        def write_strip(rows: slice | None) -> None:
            strip = operator.pseudo_inverse(residual, rows)
            strip += self._planes.to_bands(planes[:, rows or slice(None)], bands)
            _compress_shadows(strip, operator.interpolate(knees, rows), floors)
            result[rows or slice(None), :, bands] = strip

        process_strips(write_strip, len(result), result.shape[1] * target.shape[-1])


class SpectralTask(Upscaling):
    """Guided super-resolution of infrared, spectral and thermal bands."""

    name = "spectral"
    networks = {
        "fast": "keras_mmunfold.models.restoration:SpectralUpscaler",
        "compact": "keras_mmunfold.models.restoration:CompactSpectralUpscaler",
        "published": "keras_mmunfold.models.published:PublishedUpscaler",
        "jcdtl": "keras_mmunfold.models.published:JcdtlUpscaler",
    }
    dataset = "keras_mmunfold.data.spectral:SpectralDataset"
    pipeline = SpectralPipeline
    ratio_tolerance = 1.4

    @override
    def estimate_sensor(
        self, pair: RegisteredPair, mtfs: Sequence[float], fit_offset: bool
    ) -> RegisteredPair:
        return measure_sensor(pair, mtfs, fit_offset)

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        """Use a portrait's red channel as the target, and only its green and blue as the guide."""
        rgb = load_portrait()
        red, guide = rgb[..., :1], np.ascontiguousarray(rgb[..., [1, 1, 2]])
        low_resolution = Degradation(scale).degrade_target(red, np.random.default_rng(0))
        return SampleInputs(low_resolution, guide, red)
