"""Blind estimation of a target's PSF, subpixel offset and noise from its guide.

The estimate is the forward model under which the downsampled guide best predicts the target's high
frequencies. A sample is a pixel of the target, and an MTF is a gain at their Nyquist frequency.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from keras_mmunfold.estimation.measurement import MAX_UPSAMPLED_RATIO, RegisteredPair
from keras_mmunfold.estimation.regression import (
    BLOCK_LENGTH,
    MAX_INDIVIDUAL_BANDS,
    PatchSample,
    compute_principal_axes,
    fit_injection_gains,
)
from keras_mmunfold.image.grid import to_homogeneous
from keras_mmunfold.image.resampling import (
    PSF,
    PSF_NAMES,
    apply_blur_and_shift,
    convert_mtf_to_sigma,
    make_translation,
)

_CUBE_GROUP_COUNT = 8  # The number of runs of adjacent bands that share a PSF in a cube.
# A guide's own sharpness can account for less sharpening than the minimum. Products that were
# resampled or compensated for their MTF have 0.08 to 0.9.
_MIN_SHARPENING, _MAX_SHARPENING = 0.05, 1.5
_MTF_BOUNDS = 0.02, 0.99
_SIGMA_BOUNDS = sorted(map(convert_mtf_to_sigma, _MTF_BOUNDS))  # In samples.
# The typical difference between two cameras' PSF variances, and the differences that are tried.
# Both are in squared guide pixels.
_TYPICAL_VARIANCE_DIFFERENCE = 0.25
_VARIANCE_DIFFERENCES = np.arange(-4, 9, dtype=np.float32) / 10
_PRIOR_MTF_MEAN, _PRIOR_MTF_STD = 0.3, 0.05  # Most sensors are designed for this MTF.
_ATYPICAL_MTF_ODDS = 0.1  # The density of a prior's uniform part, over that of its normal peak.
_MAX_MTF_CORRECTION = 0.03
_BAND_MTF_STD = 0.025  # Between the bands of one sensor, as published for four satellites.
# The prior standard deviations of a band's sigma and offset around the shared ones, in samples,
# and of its sharpening.
_BAND_SIGMA_STD, _BAND_OFFSET_STD, _BAND_SHARPENING_STD = 0.04, 0.1, 0.2
# In guide pixels. Correcting a band that is offset by less would only resample its values.
_BAND_OFFSET_TOLERANCE = 0.15
_INDEPENDENT_SAMPLES_PER_BLOCK = 20  # Of 64, because the high-pass residuals are correlated.
_MAX_LINEAR_STEP = 4  # In finite differences. After a shorter step, a Jacobian is reused.
_MIN_SHARP_KERNEL_MTF = 0.5  # "box" and "cubic" are tried only if the Gaussian fit exceeds this.
_MIN_EXPLAINED_VARIANCE = 1 / 3  # Below this, differences in content would be estimated as blur.
# A model replaces the default only if it reduces the mean log residual energy by both of these.
_MIN_IMPROVEMENT = 0.02
_MIN_IMPROVEMENT_Z_SCORE = 3.0  # In standard errors.

_NOISE_ENERGY_QUARTILE = 0.70  # The first quartile of the block energies of unit white noise.
_DCT_SIZE = 16  # In samples.
_DCT_BASIS = cv2.dct(np.eye(_DCT_SIZE), flags=cv2.DCT_ROWS).T
# The lowest DCT frequency of the aliasing estimate. A panchromatic guide leaves all color in the
# residual, which hides the aliasing of real training scenes at lower frequencies.
_MIN_DCT_FREQUENCY, _MIN_PANCHROMATIC_DCT_FREQUENCY = 2, 5
_MIN_CORRELATION_LENGTH = 0.3  # Of any scene, in samples.
_ALIASING_LEVELS = np.r_[0, np.geomspace(0.002, 0.06, 24)]


def _compute_canonical_weights(
    guide_high_pass: np.ndarray, target_high_pass: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band weights of the guide and the target for their first canonical correlation."""
    energies, axes = compute_principal_axes(target_high_pass)
    whitening = axes[:, :4] / np.sqrt(energies[:4].clip(0) + 0.01 * energies[0] + 1e-20)
    gains = fit_injection_gains(guide_high_pass, target_high_pass @ whitening.astype(np.float32))
    first_axis = compute_principal_axes(guide_high_pass @ gains)[1][:, 0]
    return gains @ first_axis, (whitening @ first_axis).astype(np.float32)


@dataclass(frozen=True)
class _PsfEstimate:
    psf: PSF
    offset: tuple[float, float] = (0.0, 0.0)
    explained_variance: float = 0.0
    is_measured: bool = False
    mtf_correction: float = 0.0


def _dot_blocks(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first, second)[..., None]


def _compute_energy_floor(blocks: np.ndarray) -> float:
    """Return the energy below which a block is uninformative."""
    return 1e-3 * float(_dot_blocks(blocks, blocks).mean()) + 1e-12


def _regress_out(target: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """Return the residual of each target block after fitting one gain on its guide block."""
    gains = _dot_blocks(guide, target) / (_dot_blocks(guide, guide) + _compute_energy_floor(guide))
    return target - guide * gains


def _compute_block_costs(target: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """Return the log of the fraction of each target block's energy that the guide leaves."""
    residual, floor = _regress_out(target, guide), _compute_energy_floor(target)
    return np.log((_dot_blocks(residual, residual) + floor) / (_dot_blocks(target, target) + floor))


def _is_significantly_better(
    costs: np.ndarray, baseline_costs: np.ndarray, min_improvement: float = _MIN_IMPROVEMENT
) -> bool:
    improvements = baseline_costs - costs
    error_bound = _MIN_IMPROVEMENT_Z_SCORE * improvements.std() / np.sqrt(len(improvements))
    return bool(improvements.mean() > max(min_improvement, error_bound))


class _Parameter(NamedTuple):
    """A parameter of a least-squares fit."""

    initial: float  # It is also the mean of the prior.
    prior_std: float  # 0 fixes the parameter, and infinity frees it.
    unit: float  # The finite difference.
    lower: float
    upper: float


class _PsfObjective:
    """Scores forward models on the first canonical components of the guide and of some bands."""

    def __init__(self, patches: PatchSample, target_high_pass: np.ndarray) -> None:
        self._patches, (planes, guide_high_pass) = patches, patches.regressors
        guide_weights, target_weights = _compute_canonical_weights(
            guide_high_pass, target_high_pass
        )
        self._guide = np.tensordot(guide_weights, planes, 1)
        component = target_high_pass @ target_weights
        self._octave_blocks = self._split_into_rows(component)
        # The highest frequencies and their aliases discriminate best between PSFs.
        self._nyquist_blocks = self._split_into_rows(patches.apply_highpass_filter(component))
        self._energy_floor = _compute_energy_floor(self._nyquist_blocks)

    def _split_into_rows(self, plane: np.ndarray) -> np.ndarray:
        return self._patches.split_into_blocks(plane).reshape(-1, BLOCK_LENGTH**2)

    def _predict_octave(self, plane: np.ndarray, psf: PSF, offset: np.ndarray) -> np.ndarray:
        samples = self._patches.downsample(plane, psf, tuple(offset))
        return self._split_into_rows(self._patches.apply_highpass_filter(samples))

    def _predict_nyquist_blocks(
        self, plane: np.ndarray, psf: PSF, offset: np.ndarray
    ) -> np.ndarray:
        samples = self._patches.downsample(plane, psf, tuple(offset))
        octave = self._patches.apply_highpass_filter(samples)
        return self._split_into_rows(self._patches.apply_highpass_filter(octave))

    def compute_costs(self, psf: PSF, offset: np.ndarray) -> np.ndarray:
        """Return each block's log residual energy fraction near the Nyquist frequency."""
        return _compute_block_costs(
            self._nyquist_blocks, self._predict_nyquist_blocks(self._guide, psf, offset)
        )

    def has_better_shape(self, psf: PSF, default: PSF, offset: np.ndarray) -> bool:
        """Return whether `psf` outperforms `default` when the guide's own blur is also fitted."""
        costs = self._compute_costs_with_guide_blur(psf, offset)
        default_costs = self._compute_costs_with_guide_blur(default, offset)
        return _is_significantly_better(costs, default_costs, 2 * _MIN_IMPROVEMENT)

    def _compute_costs_with_guide_blur(self, psf: PSF, offset: np.ndarray) -> np.ndarray:
        prediction, laplacian = (
            self._predict_octave(plane, psf, offset)
            for plane in (self._guide, np.stack([cv2.Laplacian(x, -1) for x in self._guide]))
        )
        # To first order, a Gaussian blur adds half its variance times the Laplacian.
        trials = (prediction + variance / 2 * laplacian for variance in _VARIANCE_DIFFERENCES)
        return min((_compute_block_costs(self._octave_blocks, t) for t in trials), key=np.mean)

    def compute_explained_variance(self, psf: PSF, offset: np.ndarray) -> float:
        """Return the explained fraction of the target's highest octave in a typical block."""
        prediction = self._predict_octave(self._guide, psf, offset)
        return float(1 - np.exp(_compute_block_costs(self._octave_blocks, prediction).mean()))

    def fit_gaussian(
        self,
        psf: PSF,
        offset: np.ndarray,
        sigma_std: float = 0,
        offset_std: float = 0,
        sharpening_std: float = 0,
    ) -> tuple[PSF, np.ndarray]:
        """Refine a Gaussian PSF and its (x, y) offset in pixels, under priors of these widths.

        Sharpening shows only over a wide band of frequencies, so a sharpened PSF is fitted to the
        entire highest octave.
        """

        def compute_residual(point: np.ndarray) -> np.ndarray:
            trial = self._guide, PSF.from_sigma(point[0], point[3]), point[1:3]
            if psf.sharpening:
                return _regress_out(self._octave_blocks, self._predict_octave(*trial))
            return _regress_out(self._nyquist_blocks, self._predict_nyquist_blocks(*trial))

        max_offset = max(self._patches.spacing, 1.5)
        sigma, x, y, sharpening = self._minimize_cost(
            compute_residual,
            _Parameter(psf.sigma, sigma_std, 0.02, *_SIGMA_BOUNDS),
            *(
                _Parameter(x, offset_std, 0.02 * max_offset, -max_offset, max_offset)
                for x in offset
            ),
            _Parameter(psf.sharpening, sharpening_std, 0.04, 0, _MAX_SHARPENING),
        ).tolist()
        if sigma_std:
            psf = PSF.from_sigma(sigma, sharpening)
            psf = replace(psf, mtf_at_nyquist=min(psf.mtf_at_nyquist, _MTF_BOUNDS[1]))
        return psf, np.array([x, y])

    def fit_blur_and_shift(self, psf: PSF) -> np.ndarray:
        """Return the parameters of `apply_blur_and_shift` that best complement `psf`."""

        def compute_residual(point: np.ndarray) -> np.ndarray:
            guide = np.stack([apply_blur_and_shift(patch, *point) for patch in self._guide])
            return _regress_out(
                self._nyquist_blocks, self._predict_nyquist_blocks(guide, psf, np.zeros(2))
            )

        shift = _Parameter(0, _BAND_OFFSET_TOLERANCE, 0.05, -0.5, 0.5)
        variance = _Parameter(0, _TYPICAL_VARIANCE_DIFFERENCE, 0.05, -0.3, 0.6)
        return self._minimize_cost(compute_residual, variance, shift, shift)

    def _minimize_cost(
        self, compute_residual: Callable[[np.ndarray], np.ndarray], *parameters: _Parameter
    ) -> np.ndarray:
        """Minimize the blocks' log residual energies under the priors, by Gauss-Newton."""
        initial, prior_stds, units, lower, upper = np.array(parameters, float).T
        is_free = prior_stds > 0
        if not is_free.any():
            return initial
        point, deltas, step = initial, np.diag(units)[is_free], np.array([np.inf])
        precisions = (units[is_free] / prior_stds[is_free]) ** 2 / _INDEPENDENT_SAMPLES_PER_BLOCK
        for _ in range(6):
            residual = compute_residual(point)
            if np.abs(step).max() > _MAX_LINEAR_STEP:
                derivatives = np.array([compute_residual(point + d) for d in deltas]) - residual
            weights = 1 / np.sqrt(_dot_blocks(residual, residual) + self._energy_floor)
            jacobian = (derivatives * weights).reshape(len(deltas), -1)
            hessian = jacobian @ jacobian.T + np.diag(precisions + 1e-6)
            gradient = jacobian @ (residual * weights).ravel()
            gradient = gradient + precisions * ((point - initial) / units)[is_free]
            step = np.linalg.solve(hessian, -gradient).clip(-20, 20)
            point = np.where(is_free, np.clip(point + step @ deltas, lower, upper), initial)
            if np.abs(step).max() < 0.5:
                break
        return point


def _compute_prior_correction(mtf: float, mean: float, std: float, spacing: float) -> float:
    """Return how far a prior moves a fitted MTF, which is confounded with the guide's own blur.

    The prior is a mixture of a normal and a uniform distribution, so it leaves a distant MTF alone.
    """
    fit_variance = (_PRIOR_MTF_MEAN * np.pi**2 / 2 * _TYPICAL_VARIANCE_DIFFERENCE / spacing**2) ** 2
    total_variance, difference = fit_variance + std**2, mean - mtf
    likelihood = np.exp(-0.5 * difference**2 / total_variance)
    posterior = likelihood / (likelihood + _ATYPICAL_MTF_ODDS)
    return float(posterior * fit_variance / total_variance * difference)


def estimate_psf(
    patches: PatchSample,
    mtf: float | None = None,
    fit_offset: bool = True,
    assume_sharp_guide: bool = False,
) -> _PsfEstimate:
    """Estimate the PSF and the offset. The default is Pillow's bicubic kernel with no offset.

    Args:
        patches: The target and the guide.
        mtf: The known MTF of a Gaussian PSF, or None to estimate the PSF.
        fit_offset: Whether to estimate a subpixel offset.
        assume_sharp_guide: Whether to attribute all relative blur to the target's PSF.

    Returns:
        An object with `psf`; the (x, y) `offset` in guide pixels; `explained_variance`, the
        fraction of the target's highest octave that the guide predicts; `is_measured`, which is
        False if the data were insufficient and the default was assumed; and `mtf_correction`, the
        amount that the prior added to the fitted MTF.
    """
    default = PSF() if mtf is None else PSF("gaussian", mtf)
    if not patches.has_blocks:
        return _PsfEstimate(default)
    objective, zero_offset = _PsfObjective(patches, patches.target_high_pass), np.zeros(2)
    gaussian, offset = objective.fit_gaussian(
        PSF("gaussian", mtf or 0.4),
        zero_offset,
        sigma_std=np.inf if mtf is None else 0,
        offset_std=np.inf if fit_offset else 0,
    )
    psf = default
    costs = objective.compute_costs(default, offset)
    if mtf is None:
        sharp_kernels = map(
            PSF, PSF_NAMES[2:] if gaussian.mtf_at_nyquist > _MIN_SHARP_KERNEL_MTF else ()
        )
        trials = {c: objective.compute_costs(c, offset) for c in (gaussian, *sharp_kernels)}
        # The Gaussian is penalized for its free parameter.
        best = min(trials, key=lambda c: trials[c].mean() + _MIN_IMPROVEMENT * (c == gaussian))
        # Chromatic aberration makes an RGB guide an unreliable reference for sharpness.
        is_guide_sharp = len(patches.guide) != 3 or assume_sharp_guide
        if _is_significantly_better(trials[best], costs) and (
            is_guide_sharp or objective.has_better_shape(best, default, offset)
        ):
            psf, costs = best, trials[best]
        # Sharpening is the slowest fit, and cannot rescue a guide that explains almost nothing.
        if len(patches.guide) != 3 and (
            objective.compute_explained_variance(psf, offset) > _MIN_EXPLAINED_VARIANCE / 2
        ):
            sharpened, _ = objective.fit_gaussian(
                PSF.from_sigma(gaussian.sigma, 0.1), offset, sigma_std=np.inf, sharpening_std=np.inf
            )
            if sharpened.sharpening > _MIN_SHARPENING and objective.has_better_shape(
                sharpened, psf, offset
            ):
                psf, costs = sharpened, objective.compute_costs(sharpened, offset)
    if offset.any() and not _is_significantly_better(
        costs, objective.compute_costs(psf, zero_offset)
    ):
        offset = zero_offset
    explained_variance = objective.compute_explained_variance(psf, offset)
    if explained_variance < _MIN_EXPLAINED_VARIANCE:
        return _PsfEstimate(default, explained_variance=explained_variance)
    correction = 0.0
    if psf == gaussian and mtf is None and not assume_sharp_guide:
        correction = _compute_prior_correction(
            psf.mtf_at_nyquist, _PRIOR_MTF_MEAN, _PRIOR_MTF_STD, patches.spacing
        )
        correction = min(max(correction, -_MAX_MTF_CORRECTION), _MAX_MTF_CORRECTION)
        psf = PSF("gaussian", psf.mtf_at_nyquist + correction)
    x, y = offset.tolist()
    return _PsfEstimate(psf, (x, y), explained_variance, True, correction)


def _estimate_band_psfs(
    patches: PatchSample, shared: _PsfEstimate, mtfs: Sequence[float], fit_offset: bool
) -> list[PSF]:
    """Refine a shared Gaussian PSF for each band, or for each run of adjacent bands of a cube.

    `mtfs` is empty, or has each band's known MTF.
    """
    band_count = patches.target.shape[-1]
    psfs = [PSF("gaussian", mtf) for mtf in mtfs] or [shared.psf] * band_count
    if band_count == 1 or shared.psf.name != "gaussian" or not shared.is_measured:
        return psfs
    group_count = band_count if band_count <= MAX_INDIVIDUAL_BANDS else _CUBE_GROUP_COUNT
    for bands in np.array_split(np.arange(band_count), group_count):
        objective = _PsfObjective(patches, patches.target_high_pass[..., bands])
        psf, offset = objective.fit_gaussian(
            psfs[bands[len(bands) // 2]],
            np.array(shared.offset),
            sigma_std=0 if mtfs else _BAND_SIGMA_STD,
            offset_std=_BAND_OFFSET_STD * patches.spacing * fit_offset,
            sharpening_std=_BAND_SHARPENING_STD * bool(shared.psf.sharpening),
        )
        if objective.compute_explained_variance(psf, offset) < _MIN_EXPLAINED_VARIANCE:
            continue
        mtf = psf.mtf_at_nyquist + shared.mtf_correction
        if not shared.psf.sharpening:  # The priors describe optics alone.
            mtf += _compute_prior_correction(
                mtf, shared.psf.mtf_at_nyquist, _BAND_MTF_STD, patches.spacing
            )
        mtf = float(np.clip(mtf, *_MTF_BOUNDS))
        shift = offset - shared.offset
        shift *= max(1 - _BAND_OFFSET_TOLERANCE**2 / (float(shift @ shift) + 1e-12), 0)
        x, y = (shift / patches.spacing + 0.0).tolist()
        for band in bands.tolist():
            psfs[band] = replace(psf, mtf_at_nyquist=mtfs[band] if mtfs else mtf, offset=(x, y))
    return psfs


def estimate_blur_and_shift(patches: PatchSample, high_pass: np.ndarray, psf: PSF) -> np.ndarray:
    """Estimate the slight blur and shift of a band against its guide that its PSF leaves.

    Args:
        patches: The target and the guide.
        high_pass: A band of `patches.target_high_pass` or a linear combination of them.
        psf: Its sampling kernel.

    Returns:
        The variance, x and y of `apply_blur_and_shift`, in pixels of `patches.guide_grid`.
    """
    if not patches.has_blocks:
        return np.zeros(3)
    return _PsfObjective(patches, high_pass[..., None]).fit_blur_and_shift(psf)


def _estimate_band_noise(patches: PatchSample, residual: np.ndarray) -> np.ndarray:
    """Estimate each band's white noise from the highest frequencies of the flattest blocks."""
    blocks = patches.split_into_blocks(residual, min_valid_fraction=1)
    if not len(blocks):
        return np.zeros(residual.shape[-1])
    energies = np.square(np.diff(np.diff(blocks, 2, axis=1), 2, axis=2) / 6).mean(axis=(1, 2))
    return np.sqrt(np.quantile(energies, 0.25, axis=0) / _NOISE_ENERGY_QUARTILE)


def estimate_aliasing_level(patches: PatchSample, prediction: np.ndarray, psf: PSF) -> float:
    """Estimate the white part of the unexplained detail, which no scene could give through `psf`.

    Real bands are aliased, resampled and acquired slightly before or after their guide.
    Deconvolving that model error causes ringing. The estimate is the median over blocks of the
    level that maximizes the likelihood of a separable DCT spectrum, with a free scale in each band.

    Args:
        patches: The target and the guide.
        prediction: The target as predicted from the guide, with the shape of `patches.target`.
            Only the first eight bands are used.
        psf: The target's sampling kernel.

    Returns:
        The white power along one axis relative to the power at low frequencies, from 0 to 0.06.
    """
    is_panchromatic = len(patches.guide) == 1 < prediction.shape[-1]
    basis = _DCT_BASIS[_MIN_PANCHROMATIC_DCT_FREQUENCY if is_panchromatic else _MIN_DCT_FREQUENCY :]

    def transform_blocks(image: np.ndarray) -> np.ndarray:
        blocks = np.moveaxis(patches.split_into_blocks(image[..., :8], _DCT_SIZE, 1), -1, 1)
        return (basis @ blocks @ basis.T).reshape(*blocks.shape[:2], len(basis) ** 2)

    spacing, coefficients = patches.spacing, transform_blocks(patches.target)
    if not len(coefficients):
        return 0.0
    power = np.square(_regress_out(coefficients, transform_blocks(prediction)))
    coordinates = np.arange(round((_DCT_SIZE + 10) * spacing))
    forward = psf.build_matrix(5.5 * spacing, spacing, _DCT_SIZE, len(coordinates))
    distances = np.abs(coordinates[:, None] - coordinates)
    covariance = forward @ np.exp(-distances / (_MIN_CORRELATION_LENGTH * spacing)) @ forward.T
    spectrum = np.diag(basis @ covariance @ basis.T) / (covariance.sum() / _DCT_SIZE)

    def compute_negative_log_likelihoods(level: float) -> np.ndarray:
        expected = np.outer(spectrum + level, spectrum + level)
        scales = power @ (1 / expected).ravel()
        return np.log(scales + 1e-20).mean(axis=1) + np.log(expected).mean()

    costs = [compute_negative_log_likelihoods(level) for level in _ALIASING_LEVELS]
    return float(np.median(_ALIASING_LEVELS[np.argmin(costs, axis=0)]))


def measure_sensor(pair: RegisteredPair, mtfs: Sequence[float], fit_offset: bool) -> RegisteredPair:
    """Estimate the PSF, the subpixel offset and the noise of a registered pair.

    Args:
        pair: A target whose bands share one geometry, and its guide.
        mtfs: The known MTF at the Nyquist frequency, for all bands or for each. Empty estimates it.
        fit_offset: Whether to correct the target's position by a fraction of a pixel.

    Returns:
        The pair, with its estimated sensor.
    """
    patches, is_upsampled = PatchSample(pair), pair.target_grid.spacing < MAX_UPSAMPLED_RATIO
    mtf = float(np.median(mtfs)) if mtfs else None
    estimate = estimate_psf(patches, mtf, fit_offset, assume_sharp_guide=is_upsampled)
    band_mtfs = np.broadcast_to(mtfs, patches.target.shape[-1]).tolist() if mtfs else []
    psfs = _estimate_band_psfs(patches, estimate, band_mtfs, fit_offset)

    grid = initial_grid = pair.sensor.samples
    guide_grid = patches.guide_grid
    if any(estimate.offset):
        translation = to_homogeneous(make_translation(*estimate.offset))
        grid = guide_grid.compose_transform(
            translation @ grid.relative_to(guide_grid).matrix, grid.size
        )
    x, y = np.add(pair.sensor.offset, grid.center - initial_grid.center).tolist()

    downsampled_guide = patches.downsample(patches.guide, estimate.psf, estimate.offset)
    gains = fit_injection_gains(
        patches.apply_highpass_filter(downsampled_guide), patches.target_high_pass
    )
    prediction = downsampled_guide @ gains
    noise, aliasing_level = _estimate_band_noise(patches, patches.target - prediction), 0.0
    if downsampled_guide.shape[-1] != 3:
        aliasing_level = estimate_aliasing_level(patches, prediction, estimate.psf)
    sensor = replace(
        pair.sensor,
        filters=tuple(psfs),
        grids=(grid,),
        offset=(x, y),
        noise=tuple((noise * pair.target.band_scales).tolist()),
        fit=estimate.explained_variance,
        mismatch=aliasing_level,
        origin="given" if mtfs else "measured" if estimate.is_measured else "assumed",
    )
    return replace(pair, sensor=sensor)
