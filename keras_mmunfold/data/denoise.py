"""Training data for flash-guided denoising."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import numpy as np
import tensorflow as tf

from keras_mmunfold.data.augmentation import (
    StatelessRng,
    Variation,
    apply_jpeg_compression,
    blur_tensor,
    convert_to_gray,
    quantize_to_8_bits,
)
from keras_mmunfold.data.dataset import Example, PairDataset
from keras_mmunfold.data.sources import Photos, Rng, Sample, draw_random_crop, draw_smooth_field
from keras_mmunfold.errors import check_range
from keras_mmunfold.image.resampling import blur_image, to_rgb


def _to_linear(srgb: tf.Tensor) -> tf.Tensor:
    return tf.where(srgb < 0.04045, srgb / 12.92, ((tf.abs(srgb) + 0.055) / 1.055) ** 2.4)


def _to_srgb(linear: tf.Tensor) -> tf.Tensor:
    return tf.where(linear < 0.0031308, 12.92 * linear, 1.055 * tf.abs(linear) ** (1 / 2.4) - 0.055)


@dataclass(frozen=True)
class CameraVariation(Variation):
    """The augmentation settings for denoising.

    Attributes:
        photons: The probability that shot and read noise are added in linear RGB, followed by 8-bit
            sRGB encoding and usually JPEG compression. The example's "sigma" is then 0 (unknown).
        gain: The range of the shot noise's variance at white: the reciprocal of the photon count.

    Raises:
        InputError: If `photons` is outside [0, 1], or `gain` is not positive and nondecreasing.
    """

    photons: float = 0.0
    gain: tuple[float, float] = (2e-4, 1.5e-2)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("photons", self.photons, 0, 1)
        check_range("gain[0]", self.gain[0], 1e-9, self.gain[1])

    @override
    def add_noise(self, clean: tf.Tensor, rng: StatelessRng) -> tuple[tf.Tensor, tf.Tensor]:
        if rng.bernoulli(self.photons):
            noisy, sigma = self._add_photon_noise(clean, rng), tf.constant(0.0)
        else:
            noisy, sigma = super().add_noise(clean, rng)
        return noisy, sigma

    def _add_photon_noise(self, clean: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        gain = tf.exp(rng.uniform(*np.log(self.gain).tolist()))
        read_sigma = gain * tf.exp(rng.uniform(-1.5, 0.8))
        noise = rng.normal(shape=clean.shape)
        if rng.bernoulli(0.3):  # Demosaicing correlates noise across pixels and channels.
            noise += rng.uniform(0, 1.5) * convert_to_gray(noise)
            noise = blur_tensor(noise, rng.uniform(0.4, 0.8))
            noise /= tf.math.reduce_std(noise)
        linear_rgb = tf.maximum(_to_linear(clean), 0)
        sigma = tf.sqrt(gain * linear_rgb + read_sigma * read_sigma)
        noisy = quantize_to_8_bits(_to_srgb(linear_rgb + noise * sigma))
        if rng.bernoulli(0.8):
            quality = 97 - tf.minimum(rng.integers(25), rng.integers(25))
            noisy = apply_jpeg_compression(noisy, quality)
        return noisy


class DenoiseDataset(PairDataset):
    """Noisy RGB targets, each with a guide that shows its scene under different illumination."""

    default_augmentation = CameraVariation(
        noisy=1,
        noise=(2, 80),
        camera=0.1,
        photons=0.3,
        shifted=0.08,
        luminance=0.05,
        useless=0.04,
        relit=0.5,
    )

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        sample = super().read_sample(paths, border)
        return sample | {"truth": to_rgb(sample["truth"])}

    @override
    def synthesize_sample(self, photos: Photos, size: int, rng: Rng) -> Sample:
        """Render one photograph under two illuminants, with random color, falloff and shadows."""
        crop = draw_random_crop(photos, size, rng, rng.uniform(0.6, 1.2))

        def apply_illumination(shadow_sigma: float) -> np.ndarray:
            log_gain = 0.2 * draw_smooth_field(crop.shape, 3, rng) + rng.normal(-0.1, 0.1, 3)
            log_gain += 0.06 * draw_smooth_field(crop.shape, 12, rng)
            if rng.random() < 0.6:
                shadow_mask = draw_smooth_field(crop.shape, 4, rng) > rng.uniform(0.3, 1.5)
                shadow = blur_image(shadow_mask.astype(np.float32), shadow_sigma)
                log_gain += rng.uniform(-0.8, 0.3) * shadow
            gamma = rng.uniform(0.8, 1.3)
            return np.minimum(crop**gamma * np.exp(log_gain), 1).astype(np.float32)

        return {
            "truth": apply_illumination(rng.uniform(1, 5)),
            "guide": apply_illumination(rng.uniform(0.5, 1.5)),
        }

    @override
    def jitter_colors(
        self, ground_truth: tf.Tensor, guide: tf.Tensor, rng: StatelessRng
    ) -> tuple[tf.Tensor, ...]:
        if rng.bernoulli(0.2):
            ground_truth, guide = guide, ground_truth
        if rng.bernoulli(0.3):  # Illumination is additive, so a blend simulates a third illuminant.
            ground_truth += rng.uniform(0, 0.7) * (guide - ground_truth)
        if rng.bernoulli(0.3):
            channel_order = tf.ensure_shape(rng.permutation(3), [3])
            ground_truth = tf.gather(ground_truth, channel_order, axis=2)
            guide = tf.gather(guide, channel_order, axis=2)
        gains = tf.exp(rng.normal(0.06, (2, 3)) + rng.uniform(-0.4, 0.25, (2, 1)))
        ground_truth = tf.minimum(ground_truth * gains[0], 1)
        guide = tf.minimum(guide * gains[1], 1)
        return convert_to_gray(ground_truth) if rng.bernoulli(0.08) else ground_truth, guide

    @override
    def degrade(self, sample: Sample, variation: Variation, rng: StatelessRng) -> Example:
        example = super().degrade(sample, variation, rng)
        # A grayscale image has the same noise in every channel.
        if tf.reduce_all(sample["truth"] == sample["truth"][..., :1]):
            example["target"] = tf.image.grayscale_to_rgb(example["target"][..., :1])
        # Set sigma to 0 in half of the examples, so that the model learns blind denoising.
        return example | {"sigma": example["sigma"] * tf.cast(rng.integers(2), tf.float32)}

    @override
    def make_baseline_augmentation(self) -> Variation:
        mean_sigma = sum(self.variation.noise) / 2
        return type(self.variation)(noisy=1, noise=(mean_sigma, mean_sigma))
