"""Training data for multi-focus, multi-exposure and infrared-visible fusion."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import cv2
import numpy as np
import tensorflow as tf

from keras_mmunfold.data.augmentation import (
    StatelessRng,
    apply_jpeg_compression,
    blur_tensor,
    compute_shot_noise_gain,
    compute_tensor_luminance,
    quantize_to_8_bits,
    shift_tensor,
)
from keras_mmunfold.data.dataset import Example, PatchDataset, StackDataset
from keras_mmunfold.data.sources import (
    Photos,
    Rng,
    Sample,
    Source,
    draw_random_crop,
    draw_silhouette,
    draw_smooth_field,
)
from keras_mmunfold.estimation.inputs import Guide
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import check_same_size
from keras_mmunfold.image.resampling import blur_image, compute_luminance
from keras_mmunfold.io.discovery import find_pairs, find_scenes
from keras_mmunfold.io.formats import read_image

_MAX_DEFOCUS_RADIUS = 28.0  # In pixels.
_SKY_LUMINANCE = 0.65  # The normalized luminance above which a pixel is treated as daytime sky.


def _draw_curve_alpha(size: int, rng: Rng) -> np.ndarray:
    """Return the alpha of thin, intersecting curves that simulate hair."""
    mask, positions = np.zeros((2 * size, 2 * size), np.uint8), np.linspace(-1, 1, 24)[:, None]
    for _ in range(int(np.exp(rng.uniform(0.5, 3.5)))):
        length = size * rng.uniform(0.1, 1)
        midpoint = rng.uniform(0, 2 * size, 2)
        direction, curvature = rng.normal(0, length, (2, 2))
        points = midpoint + positions * direction + 0.3 * positions**2 * curvature
        fixed_points = np.rint(16 * points.astype(np.float32)).astype(np.int32)  # 4 fraction bits.
        thickness = int(rng.choice([1, 1, 2, 3, 5]))
        cv2.polylines(mask, [fixed_points], False, 255, thickness, cv2.LINE_AA, 4)
    return cv2.resize(mask, (size, size), interpolation=cv2.INTER_AREA) / np.float32(255)


def _draw_region_alpha(size: int, rng: Rng) -> np.ndarray:
    """Return the binary alpha of a smooth region, XORed with up to three silhouettes."""
    field = draw_smooth_field((size, size), int(rng.integers(2, 5)), rng)[..., 0]
    mask = field > rng.normal(0.6, 0.6)
    for _ in range(rng.integers(4)):
        mask ^= draw_silhouette(size, rng) > 0
    return mask.astype(np.float32)


def _draw_radiance(photos: Photos, size: int, rng: Rng) -> np.ndarray:
    """Return a photograph's linear luminance, with random contrast, level and specular spots."""
    luminance = compute_luminance(draw_random_crop(photos, size, rng, rng.uniform(0.7, 2)))[..., 0]
    if rng.random() < 0.45:
        level = rng.choice([luminance.mean(), rng.uniform(0.03, 0.2), rng.uniform(0.6, 1)])
        contrast = np.exp(rng.uniform(-4, -0.5))
        luminance = np.float32(level) + np.float32(contrast) * (luminance - luminance.mean())
    radiance = np.square(luminance.clip(0))
    if rng.random() < 0.2:
        highlights = np.zeros_like(radiance)
        for x, y in rng.integers(size, size=(int(rng.integers(1, 25)), 2)):
            radius, intensity = int(rng.integers(4)), np.exp(rng.uniform(-1, 2.5))
            cv2.circle(highlights, (int(x), int(y)), radius, intensity, -1)
        radiance += blur_image(highlights, 0.6)
    return radiance


@dataclass(frozen=True)
class LayeredScene:
    """A grayscale scene of planar layers, which can be rendered at any focus distance.

    Attributes:
        layers: From back to front, arrays of shape (height, width, 2): premultiplied linear
            radiance, and alpha.
        depths: Each layer's depth, in pixels of defocus. A layer's PSF radius is the difference
            between its depth and the focus depth.
        psf_edge_gain: The PSF's intensity at its edge relative to its center, minus 1. At -1 the
            PSF decays to zero at its edge.
    """

    layers: Sequence[np.ndarray]
    depths: np.ndarray
    psf_edge_gain: float

    @classmethod
    def draw_random(cls, photos: Photos, size: int, rng: Rng) -> LayeredScene:
        """Draw a random scene.

        Args:
            photos: The photographs that supply the textures.
            size: The scene's height and width, in pixels.
            rng: The sample's generator.

        Returns:
            A scene of two or three layers.
        """
        layer_count, blur_sigma = int(rng.choice([2, 2, 2, 3])), rng.uniform(0.3, 1.1)
        layers = []
        for index in range(layer_count):
            alpha = np.ones((size, size), np.float32)
            if index:
                draw_alpha = _draw_curve_alpha if rng.random() < 0.25 else _draw_region_alpha
                alpha = draw_alpha(size, rng)
            radiance = _draw_radiance(photos, size, rng)
            layers.append(blur_image(np.dstack([radiance * alpha, alpha]), blur_sigma))
        depths = np.cumsum(np.exp(rng.uniform(0.1, 3.1, layer_count))) * 2 / layer_count
        return cls(layers, depths, float(rng.choice([-1, rng.uniform(-0.5, 0.8)], p=[0.3, 0.7])))

    def render_frame(self, *focus_depths: float) -> np.ndarray:
        """Render one frame.

        Args:
            *focus_depths: One depth renders a frame that is focused there, and none an all-in-focus
                frame. Several approximate the mean of their frames.

        Returns:
            A gamma-encoded float32 array of shape (height, width, 1), in [0, 1].
        """
        radiance = np.zeros(self.layers[0].shape[:2], np.float32)
        for index, (layer, depth) in enumerate(zip(self.layers, self.depths, strict=True)):
            layer = layer if index else layer[..., 0]  # The background is opaque.
            if focus_depths:
                psf = self._compute_mean_psf(np.abs(depth - np.array(focus_depths)))
                layer = cv2.filter2D(layer, -1, psf)
            radiance = radiance + layer[..., 0] - layer[..., 1] * radiance if index else layer
        return np.sqrt(radiance.clip(0, 1))[..., None]

    def _compute_mean_psf(self, radii: np.ndarray) -> np.ndarray:
        """Return the mean of the normalized disk PSFs with these radii, in pixels."""
        radii = radii.clip(0.5, _MAX_DEFOCUS_RADIUS)[:, None, None]
        max_radius = int(radii.max() + 0.5)
        distance = np.hypot(*np.mgrid[-max_radius : max_radius + 1, -max_radius : max_radius + 1])
        disks = np.clip(radii + 0.5 - distance, 0, 1)
        disks *= 1 + self.psf_edge_gain * np.square(distance / (radii + 0.5))
        return (disks / disks.sum(axis=(1, 2), keepdims=True)).mean(axis=0, dtype=np.float32)


def compute_optimal_weight(
    ground_truth: tf.Tensor, first: tf.Tensor, second: tf.Tensor
) -> tf.Tensor:
    """Compute the local least-squares weight for blending two frames into the ground truth.

    Where the frames are nearly equal, a wider neighborhood determines the weight.

    Args:
        ground_truth: The all-in-focus image, of shape (height, width, 3).
        first: A frame of the same shape.
        second: The other frame.

    Returns:
        The weight of `first`, of shape (height, width, 1), in [0, 1].
    """
    difference = first - second
    products = difference * (ground_truth - second), difference * difference
    moments = tf.concat([compute_tensor_luminance(product) for product in products], -1)
    moments = blur_tensor(moments, 0.8) + 0.03 * blur_tensor(moments, 5.0)
    return tf.clip_by_value((moments[..., :1] + 5e-13) / (moments[..., 1:] + 1e-12), 0, 1)


def _add_camera_artifacts(
    frame: tf.Tensor, noise_sigma: tf.Tensor, gain_sigma: tf.Tensor, rng: StatelessRng
) -> tf.Tensor:
    """Add noise, compression, and the residuals of photometric and geometric alignment."""
    size = frame.shape[:2]
    gain = 1 + rng.normal(gain_sigma) + tf.image.resize(rng.normal(gain_sigma / 2, (2, 2, 1)), size)
    shot_noise_gain = compute_shot_noise_gain(compute_tensor_luminance(frame), 0.5)
    frame = frame * gain + rng.normal(noise_sigma, (*size, 1)) * shot_noise_gain
    frame = apply_jpeg_compression(frame, 80 + rng.integers(20)) if rng.bernoulli(0.4) else frame
    if rng.bernoulli(0.4):  # Correcting focus breathing resamples a frame, with a subpixel error.
        frame = shift_tensor(frame, rng.normal(0.3), rng.normal(0.3))
    return quantize_to_8_bits(frame)


class FocusDataset(StackDataset):
    """Pairs of frames from focus stacks.

    A synthetic sample has two frames, and summarizes the other frames of a deep stack in the two
    channels of "remaining_frames": their mean times their fraction of the stack, and that fraction.
    """

    full_context_probability = 0.5

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        sample = super().read_sample(paths, border)
        return sample | {"remaining_frames": np.zeros((*sample["truth"].shape[:2], 2), np.float32)}

    @override
    def synthesize_sample(self, photos: Photos, size: int, rng: Rng) -> Sample:
        scene = LayeredScene.draw_random(photos, size, rng)
        # The background is often beyond the stack's focus range, and defocused in every frame.
        depths = scene.depths[1:] if rng.random() < 0.3 else scene.depths
        first_focus, *other_focuses = rng.permutation(depths) + rng.normal(0, 0.4, len(depths))
        second_focus = first_focus + rng.choice([-1, 1]) * np.exp(rng.uniform(0.2, 3))
        if other_focuses and rng.random() < 0.7:
            second_focus = other_focuses[0]
        fraction = 1 - 2 / int(np.exp(rng.uniform(1.1, 3.4))) if rng.random() < 0.6 else 0.0
        frames = [scene.render_frame(first_focus), scene.render_frame(second_focus)]
        remaining_frames = np.full((size, size, 2), fraction, np.float32)
        if fraction:
            depth_range = np.sort([first_focus, second_focus, *depths])[[0, -1]]
            min_focus, max_focus = depth_range + rng.exponential(3, 2) * (-1, 1)
            remaining_frames[..., :1] *= scene.render_frame(*np.linspace(min_focus, max_focus, 8))
        return {
            "truth": scene.render_frame().repeat(3, -1),
            "frames": np.dstack(frames).repeat(3, -1),
            "remaining_frames": remaining_frames,
        }

    @override
    def degrade_frames(self, clean: Example, rng: StatelessRng) -> Example:
        noise_sigma, gain_sigma = tf.square(rng.uniform(0, 0.15)), 0.04 * rng.uniform() ** 3
        first = _add_camera_artifacts(clean["first"], noise_sigma, gain_sigma, rng)
        second = _add_camera_artifacts(clean["second"], noise_sigma, gain_sigma, rng)
        example = clean | {"first": first, "second": second}
        if "context" in self.input_names:  # Such a network only blends, and cannot remove noise.
            weight = compute_optimal_weight(clean["truth"], clean["first"], clean["second"])
            example["truth"] = second + weight * (first - second)
        return example

    @override
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        example = super().make_example(patch, rng)
        weighted_mean, fraction = tf.split(patch["remaining_frames"], 2, -1)
        noise = rng.normal(0.004 * rng.uniform(), weighted_mean.shape)
        context = (1 - fraction) * example["context"] + weighted_mean + fraction * noise
        return example | {"context": context}


class ExposureDataset(StackDataset):
    """Pairs of frames from exposure brackets."""

    full_context_probability = 0.15

    @override
    def estimate_ground_truth(self, frames: Sequence[np.ndarray], directory: Path) -> np.ndarray:
        """Fuse all frames by Mertens's method, as the reference for brightness and color."""
        return cv2.createMergeMertens(1, 1, 1).process([255 * frame for frame in frames]).clip(0, 1)

    @override
    def draw_frame_indices(self, frame_count: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Select one frame from the darker half and one from the brighter half, in random order."""
        dark_index, bright_offset = tf.unstack(rng.integers(frame_count // 2, [2]))
        return tf.gather([dark_index, frame_count - 1 - bright_offset], rng.permutation(2))


def _make_infrared_example(infrared: tf.Tensor, visible: tf.Tensor) -> Example:
    """Build an example whose "truth" gives only the target tones; no ground truth exists.

    Warm pixels brighten the visible image within its headroom. Cold pixels darken it, but only
    slightly where it is bright, because such pixels are usually daytime sky.
    """
    thermal_contrast = infrared - tf.reduce_mean(infrared)
    luminance = compute_tensor_luminance(visible)
    sky_weight = tf.sigmoid(10 * (luminance - _SKY_LUMINANCE))
    gain = tf.where(thermal_contrast > 0, 1 - 0.6 * luminance, 0.8 - 0.55 * sky_weight)
    target_tones = tf.clip_by_value(visible + gain * thermal_contrast, 0, 1)
    return {"infrared": infrared, "visible": visible, "truth": target_tones}


class InfraredDataset(PatchDataset):
    """Registered thermal and visible images.

    A source has either target and guide pairs, or scenes of two frames whose thermal frame sorts
    first by name. A sample stores the visible image as "truth".
    """

    @override
    def find_files(self, directory: Path, source: Source) -> list[Sequence[Path]]:
        if source.target_pattern or (directory / "target").is_dir():
            pairs = find_pairs(directory, source.target_pattern, source.guide_pattern)
            return [(pair.target, pair.guide) for pair in pairs]
        return [scene.frames[:2] for scene in find_scenes(directory)]

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        thermal, visible = map(read_image, paths)
        check_same_size(thermal, visible)
        infrared = inpaint_nodata(thermal.pixels, thermal.get_nodata_mask())
        infrared = compute_luminance(
            self.task.estimate_value_range(infrared, self.manifest).normalize(infrared)
        )
        sample = {"infrared": infrared, "truth": Guide(visible).read_all()}
        nodata_mask = np.dstack([thermal.get_nodata_mask(), visible.get_nodata_mask()])
        return self.mask_and_crop_border(sample, nodata_mask, border)

    @override
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        """Randomize the contrast and noise of both images, which vary between cameras."""
        infrared, visible = patch["infrared"], patch["truth"]
        infrared_std = tf.math.reduce_std(infrared) + 0.01
        gain = tf.minimum(tf.exp(rng.uniform(-3.2, -1.5)) / infrared_std, 3.0)
        infrared = 0.4 + gain * (infrared - tf.reduce_mean(infrared))
        mean = tf.reduce_mean(visible)
        jittered_mean = mean + rng.uniform() * (rng.uniform(0.15, 0.65) - mean)
        visible = jittered_mean + tf.exp(rng.uniform(-0.4, 0.6)) * (visible - mean)

        def add_noise(image: tf.Tensor) -> tf.Tensor:
            sigma = 0.025 * rng.uniform() ** 3
            return quantize_to_8_bits(image + rng.normal(sigma, (*image.shape[:2], 1)))

        return _make_infrared_example(add_noise(infrared), add_noise(visible))

    @override
    def crop_for_validation(self, sample: Sample) -> Sample:
        return {name: image[:256, :384] for name, image in sample.items()}

    @override
    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        return [_make_infrared_example(sample["infrared"], sample["truth"])]
