"""Training data for guided super-resolution of spectral bands."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, override

import numpy as np
import tensorflow as tf

from keras_mmunfold.data.augmentation import (
    StatelessRng,
    Variation,
    apply_separable_operator,
    blur_tensor,
    downsample_tensor,
    shift_tensor,
)
from keras_mmunfold.data.dataset import Example, UpscalingDataset
from keras_mmunfold.data.sources import Photos, Rng, Sample, draw_random_crop, draw_smooth_field
from keras_mmunfold.errors import InputError, check_range
from keras_mmunfold.estimation.inputs import Guide, Target, to_rgb_guide
from keras_mmunfold.estimation.measurement import register_pair
from keras_mmunfold.estimation.psf import measure_sensor
from keras_mmunfold.estimation.regression import (
    apply_highpass_filter,
    fit_injection_gains,
    fit_pseudo_rgb,
)
from keras_mmunfold.image.grid import Grid, get_full_window, has_same_aspect_ratio
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import PSF, blur_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.downsampling import AxisDownsampling

# The estimated MTF at the target's Nyquist frequency.
_MTF_VALUES = 0.12, 0.18, 0.24, 0.27, 0.3, 0.33, 0.36, 0.45, 0.65, 0.9
_MTF_ERROR_RATIOS = 0.96, 1.0, 1.0, 1.04  # The true MTF divided by the estimated MTF.
_SAMPLING_OFFSETS = 0.0, 0.0, 0.5, -0.25  # In guide pixels.
# Indices into `_build_operator_table`, after the true operators.
_ESTIMATED_FORWARD, _TRANSPOSED_PSEUDO_INVERSE = -2, -1
# A resampled guide pixel is nodata if nodata pixels contribute more than this fraction of it.
_MAX_NODATA_FRACTION = 0.05


@cache
def _build_operator_table(length: int, scale: int) -> np.ndarray:
    """Return 1-D operators, of shape (offsets, MTF values, operators, length // scale, length).

    The operators are the true forward operator for each of `_MTF_ERROR_RATIOS`, then the estimated
    forward operator, then the transpose of its pseudo-inverse.
    """

    def build_downsampling(mtf: float, offset: float) -> AxisDownsampling:
        origin = (scale - 1) / 2 + offset
        return AxisDownsampling(PSF("gaussian", mtf), origin, scale, length // scale, length)

    def build_matrices(mtf: float, offset: float) -> list[np.ndarray]:
        estimated = build_downsampling(mtf, offset)
        return [
            *(build_downsampling(mtf * ratio, offset).forward for ratio in _MTF_ERROR_RATIOS),
            estimated.forward,
            estimated.pseudo_inverse.T,
        ]

    return np.array(
        [[build_matrices(mtf, offset) for mtf in _MTF_VALUES] for offset in _SAMPLING_OFFSETS]
    )


def simulate_gaussian_psf(
    ground_truth: tf.Tensor, guide: tf.Tensor, scale: int, variation: Variation, rng: StatelessRng
) -> tf.Tensor:
    """Compute the network's input for a sensor with a random Gaussian PSF.

    The ground truth is downsampled with the true PSF, and noise is added. The result is converted
    to bicubic samples with a slightly inaccurate PSF estimate. That conversion repeats the
    preprocessing of `tasks.spectral` in TensorFlow, with the same matrices but one gain for the
    whole patch.

    Args:
        ground_truth: The clean band, of shape (height, width, 1).
        guide: The guide, of shape (height, width, 3).
        scale: The downsampling factor.
        variation: Supplies the noise settings.
        rng: The example's generator.

    Returns:
        A float32 target of shape (height // scale, width // scale, 1).
    """
    mtf_index, error_index = rng.integers(len(_MTF_VALUES)), rng.integers(len(_MTF_ERROR_RATIOS))
    tables = [tf.constant(_build_operator_table(size, scale)) for size in ground_truth.shape[:2]]
    y_operators, x_operators = (
        table[rng.integers(len(_SAMPLING_OFFSETS)), mtf_index] for table in tables
    )
    target = apply_separable_operator(
        y_operators[error_index], x_operators[error_index], ground_truth
    )
    target, _ = variation.add_noise(target, rng)
    downsampled_guide = apply_separable_operator(
        y_operators[_ESTIMATED_FORWARD], x_operators[_ESTIMATED_FORWARD], guide
    )
    guide_highpass, target_highpass = (
        tf.cast(tf.reshape(image - blur_tensor(image, 0.8), (-1, image.shape[-1])), tf.float64)
        for image in (downsampled_guide, target)
    )
    gains = tf.cast(tf.linalg.lstsq(guide_highpass, target_highpass, 1e-5), tf.float32)
    upsampled_residual = apply_separable_operator(
        tf.transpose(y_operators[_TRANSPOSED_PSEUDO_INVERSE]),
        tf.transpose(x_operators[_TRANSPOSED_PSEUDO_INVERSE]),
        target - tf.tensordot(downsampled_guide, gains, 1),
    )
    return downsample_tensor(upsampled_residual + tf.tensordot(guide, gains, 1), scale)


def _simulate_panchromatic_guide(
    ground_truth: tf.Tensor, guide: tf.Tensor, rng: StatelessRng
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return one of the four bands as the ground truth, and their weighted mean as the guide.

    The other three bands are slightly misregistered in that mean.
    """
    bands = tf.concat([ground_truth, guide], -1)
    band_mask = tf.one_hot(0 if rng.bernoulli(0.35) else 1 + rng.integers(3), 4)
    weights = rng.uniform(0.1, 1, [4]) * [1.5, 1, 1, 0.6]
    shifted = shift_tensor(bands, *tf.unstack(rng.normal(0.25, [2])))
    weighted = (shifted + band_mask * (bands - shifted)) * weights
    panchromatic = tf.reduce_sum(weighted, -1, keepdims=True) / tf.reduce_sum(weights)
    return tf.reduce_sum(bands * band_mask, -1, keepdims=True), tf.tile(panchromatic, [1, 1, 3])


@dataclass(frozen=True)
class SpectralVariation(Variation):
    """The augmentation settings for spectral bands. Each field is a probability in [0, 1].

    Attributes:
        lens: The target is sampled with a Gaussian PSF whose MTF estimate has a small error.
        panchromatic: The guide is a single band: a weighted mean of the target and other bands.
        softened: The guide is slightly blurred or sharpened relative to the ground truth.

    Raises:
        InputError: If a probability is outside [0, 1].
    """

    lens: float = 0.0
    panchromatic: float = 0.0
    softened: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lens", "panchromatic", "softened"):
            check_range(name, getattr(self, name), 0, 1)


class SpectralDataset(UpscalingDataset):
    """Low-resolution spectral bands with high-resolution RGB guides."""

    default_augmentation = SpectralVariation(
        box=0.05, noisy=0.15, shifted=0.08, luminance=0.05, useless=0.04, relit=0.5, lens=0.3
    )

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        """Read a pair, downsample the guide to the target's size, and register as in `upscale`."""
        target_image, guide_image = map(read_image, paths)
        target_size, guide_size = target_image.size, guide_image.size
        if not has_same_aspect_ratio(target_size, guide_size) or guide_size < target_size:
            raise InputError(
                f"{guide_image.name} is {guide_image.dimensions} but {target_image.name} is "
                f"{target_image.dimensions}; a guide must have its target's aspect ratio, and be "
                "at least as large"
            )
        target = Target(
            target_image,
            estimate_range=lambda band: self.task.estimate_value_range(band, self.manifest),
        )
        degradation = Degradation(min(self.scale, 4))
        ground_truth = degradation.crop(target[get_full_window(target_size)])
        window = get_full_window(ground_truth.shape)
        grid = Grid(guide_size).with_size(target_size).crop_window(*window)
        guide = Guide(guide_image)
        bands = guide.with_grid(grid).read_bands(*window)
        if not guide.is_gray_or_rgb:
            gains = fit_injection_gains(
                apply_highpass_filter(bands), apply_highpass_filter(ground_truth)
            )
            bands = fit_pseudo_rgb(bands, gains.sum(axis=1))(bands)
        low_resolution = degradation.degrade_target(ground_truth, np.random.default_rng(0))
        guide = Guide(RasterImage(to_rgb_guide(bands)))
        pair = register_pair(Target(RasterImage(low_resolution)), guide)
        sensor = measure_sensor(pair, (), fit_offset=True).sensor
        if sensor.window == window:
            guide = guide.with_grid(sensor.samples.with_size(grid.size))
        guide_nodata_fraction = grid.read(
            lambda *slices: guide_image.read_window(*slices).get_nodata_mask().astype(np.float32),
            guide_size,
            *window,
        )
        nodata_mask = np.dstack(
            [target_image.get_nodata_mask()[window], guide_nodata_fraction > _MAX_NODATA_FRACTION]
        )
        sample = {"truth": ground_truth, "guide": guide.read_all()}
        return self.mask_and_crop_border(sample, nodata_mask, border)

    @override
    def degrade(self, sample: Sample, variation: Any, rng: StatelessRng) -> Example:
        ground_truth, guide = sample["truth"], sample["guide"]
        if rng.bernoulli(variation.panchromatic):
            ground_truth, guide = _simulate_panchromatic_guide(ground_truth, guide, rng)
        if rng.bernoulli(variation.softened):
            guide += rng.uniform(-0.5, 0.5) * (guide - blur_tensor(guide, 0.7))
        example = super().degrade({"truth": ground_truth, "guide": guide}, variation, rng)
        target, guide = example["target"], example["guide"]
        if rng.bernoulli(variation.lens):
            target = simulate_gaussian_psf(ground_truth, guide, self.scale, variation, rng)
        return example | {"target": target}

    @override
    def synthesize_sample(self, photos: Photos, size: int, rng: Rng) -> Sample:
        """Synthesize a band as a spatially varying sum of RGB channels, with a random gamma."""
        guide = draw_random_crop(photos, size, rng, rng.uniform(0.5, 1))
        mean_weights, amplitude = rng.dirichlet([0.4] * 3), rng.uniform(0, 0.3)
        weights = mean_weights + amplitude * draw_smooth_field(guide.shape, 4, rng, 3)
        band = (guide ** np.float32(rng.choice([1, 2.2])) * weights).sum(axis=-1, keepdims=True)
        band = blur_image(band.astype(np.float32), float(rng.choice([0, rng.uniform(0.3, 0.7)])))
        return {"truth": band, "guide": guide}
