"""Training data for depth upsampling and completion: sensor artifacts and synthetic scenes.

Depth maps have shape (height, width, 1). Lengths are in guide pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, override

import cv2
import numpy as np
import tensorflow as tf

from keras_mmunfold.data.augmentation import StatelessRng, Variation, blur_tensor
from keras_mmunfold.data.dataset import Example, Renderer, UpscalingDataset
from keras_mmunfold.data.sources import (
    Photos,
    Rng,
    Sample,
    draw_random_crop,
    draw_silhouette,
    draw_smooth_field,
)
from keras_mmunfold.errors import check_range
from keras_mmunfold.image.resampling import blur_image
from keras_mmunfold.models import ModelConfig

_LAYER_COUNT = 12  # The maximum number of layers in a rendered scene, including the background.
_SHAPE_WEIGHTS = {  # The unnormalized probability of each layer shape.
    "box": 2,
    "ellipse": 3,
    "polygon": 3,
    "bar": 2,
    "fence": 0.5,
    "ring": 0.6,
    "blobs": 1.2,
}
_CACHED_SAMPLE_COUNT = 4000  # Distinct synthetic samples per source.
_CACHED_SAMPLE_SIZE = 288  # Their minimum height and width, in pixels.
_MIN_VALID_DEPTH = 0.05  # In normalized depth. It is positive because 0 marks nodata.
_VALIDATION_POINT_DENSITY = 0.01  # The fraction of valid pixels in the sparse validation example.
_VALIDATION_EDGE_THRESHOLD = 16 / 255  # The smallest masked discontinuity, in normalized depth.


def _draw_smooth_noise(
    template: tf.Tensor, knot_spacing: int, rng: StatelessRng, channel_count: int = 1
) -> tf.Tensor:
    """Draw noise of `template`'s size that is correlated over about `knot_spacing` pixels."""
    size = template.shape[:2]
    knots = rng.normal(shape=(*(length // knot_spacing + 2 for length in size), channel_count))
    return tf.image.resize(knots, size)


def _make_coordinate_grid(template: tf.Tensor) -> tf.Tensor:
    """Return each pixel's (y, x) coordinates, of shape (height, width, 2)."""
    y, x = (tf.range(length, dtype=tf.float32) for length in template.shape[:2])
    return tf.stack(tf.meshgrid(y, x, indexing="ij"), -1)


def _sample_nearest(depth: tf.Tensor, coordinates: tf.Tensor) -> tf.Tensor:
    max_coordinates = [length - 1.0 for length in depth.shape[:2]]
    indices = tf.round(tf.clip_by_value(coordinates, 0, max_coordinates))
    return tf.gather_nd(depth, tf.cast(indices, tf.int32))


def _dilate_depth(depth: tf.Tensor, kernel_size: int) -> tf.Tensor:
    return tf.nn.max_pool2d(depth[None], kernel_size, 1, "SAME")[0]


def _compute_morphological_gradient(depth: tf.Tensor, kernel_size: int = 5) -> tf.Tensor:
    return _dilate_depth(depth, kernel_size) + _dilate_depth(-depth, kernel_size)


@dataclass(frozen=True)
class DepthVariation(Variation):
    """The augmentation settings for depth. Each field is a probability in [0, 1].

    `sparse`, `lines`, `shadows` and `dropouts` apply only to completion models (scale 1), whose
    input contains nodata.

    Attributes:
        fattened: One side of every discontinuity is dilated by 1 or 2 pixels.
        ragged: Edges are jittered or blocky, and misregistered to the guide by a few pixels.
        soft: Discontinuities are blurred, as in the depth maps of phones.
        distant: The target has noise whose standard deviation grows with the squared distance.
        sparse: Only random points are valid: 0.3% to 8% of the pixels.
        lines: Only scan lines or a lattice of points are valid.
        shadows: Pixels at or next to discontinuities are nodata.
        dropouts: Regions of random shape are nodata.

    Raises:
        InputError: If a probability is outside [0, 1].
    """

    fattened: float = 0.0
    ragged: float = 0.0
    soft: float = 0.0
    distant: float = 0.0
    sparse: float = 0.0
    lines: float = 0.0
    shadows: float = 0.0
    dropouts: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in DepthVariation.__annotations__:
            check_range(name, getattr(self, name), 0, 1)

    def augment_edges(self, depth: tf.Tensor, scale: int, rng: StatelessRng) -> tf.Tensor:
        """Randomly dilate, jitter and blur depth discontinuities.

        Args:
            depth: The ground truth, of shape (height, width, 1).
            scale: The model's upsampling factor, which scales the blur.
            rng: The example's generator.

        Returns:
            A depth map of the same shape.
        """
        if rng.bernoulli(self.fattened):
            sign = tf.sign(rng.uniform(-1, 1))  # Disparity and distance have opposite polarity.
            signed_depth = sign * depth
            if rng.bernoulli(0.6):
                depth = sign * _dilate_depth(signed_depth, 3)
            else:
                depth = sign * _dilate_depth(signed_depth, 5)
        if rng.bernoulli(self.ragged):
            block_size = tf.cast(1 + rng.integers(4) * rng.integers(2), tf.float32)
            block_centers = (_make_coordinate_grid(depth) // block_size + 0.5) * block_size - 0.5
            coordinates = block_centers + rng.normal(1.3, [2])
            jitter = rng.uniform(0, 1.5) * _draw_smooth_noise(depth, 5, rng, 2)
            depth = _sample_nearest(depth, coordinates + jitter)
        if rng.bernoulli(self.soft):
            depth = blur_tensor(depth, rng.uniform(0.4, 1.5 if scale == 1 else 0.7) * scale)
        return depth

    @override
    def add_noise(self, clean: tf.Tensor, rng: StatelessRng) -> tuple[tf.Tensor, tf.Tensor]:
        if rng.bernoulli(self.distant):
            clean += rng.uniform(0, 0.012) * clean * clean * _draw_smooth_noise(clean, 2, rng)
        return super().add_noise(clean, rng)

    def draw_sparse_mask(self, template: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Draw the valid mask of a sparse sensor: random points, scan lines or a lattice.

        Args:
            template: A depth map of shape (height, width, 1). Only its shape is used.
            rng: The example's generator.

        Returns:
            A bool tensor of the same shape, true at valid pixels.
        """
        valid_mask = rng.uniform(shape=template.shape) < tf.exp(rng.uniform(-5.5, -3.4))
        if rng.bernoulli(0.1):
            valid_mask = rng.uniform(shape=template.shape) < rng.uniform(0.03, 0.08)
        if rng.bernoulli(self.lines / max(self.lines + self.sparse, 1e-9)):
            y, x = tf.split(_make_coordinate_grid(template) + rng.uniform(0, 16, [2]), 2, -1)
            slope = rng.normal(0.05) * tf.cast(rng.integers(2), tf.float32)
            y_period = tf.cast(4 + rng.integers(10), tf.float32)
            x_period = tf.cast(1 + rng.integers(6), tf.float32)
            valid_mask = ((y + slope * x) % y_period < 1) & (x % x_period < 1)
        return valid_mask

    def draw_dense_mask(self, depth: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Draw the valid mask of a dense sensor, with occlusion shadows and dropouts.

        Args:
            depth: A normalized depth map of shape (height, width, 1).
            rng: The example's generator.

        Returns:
            A bool tensor of the same shape, true at valid pixels.
        """
        valid_mask, threshold = tf.ones_like(depth, tf.bool), rng.uniform(0.03, 0.09)
        if rng.bernoulli(self.shadows):
            if rng.bernoulli(0.6):
                valid_mask = (
                    _compute_morphological_gradient(depth)
                    if rng.bernoulli(0.75)
                    else _compute_morphological_gradient(depth, 3)
                ) <= threshold
            else:  # The far side of a discontinuity is occluded from an off-axis projector.
                coordinates = _make_coordinate_grid(depth) + rng.normal(4.0, [2])
                difference = _sample_nearest(depth, coordinates) - depth
                valid_mask = tf.sign(rng.uniform(-1, 1)) * difference <= threshold
        if rng.bernoulli(self.dropouts):
            field = _draw_smooth_noise(depth, 14, rng) + 0.3 * _draw_smooth_noise(depth, 3, rng)
            valid_mask &= field < rng.uniform(0.5, 1.5)
            valid_mask &= rng.uniform(shape=depth.shape) > 0.1 * rng.uniform() ** 3
        return valid_mask


def _draw_log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_field(size: int, knot_count: int, rng: Rng) -> np.ndarray:
    return draw_smooth_field((size, size), knot_count, rng)[..., 0]


def _draw_coordinates(size: int, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's y and x offsets from a random center, with a smooth distortion."""
    offsets = np.mgrid[:size, :size].astype(np.float32)
    coarse = (rng.random() < 0.6) * _draw_log_uniform(rng, 1, 14)
    fine = (rng.random() < 0.25) * rng.uniform(0, 2.5)
    for plane in offsets:
        plane += coarse * _draw_field(size, 8, rng) + fine * _draw_field(size, 32, rng)
        plane -= rng.uniform(0, size)
    return offsets[0], offsets[1]


def _draw_signed_distance(y: np.ndarray, x: np.ndarray, rng: Rng) -> np.ndarray:
    """Return the approximate distance in pixels to a random shape's outline, positive inside."""
    size, weights = len(y), np.array(list(_SHAPE_WEIGHTS.values()))
    angle = rng.normal(0, 0.08) if rng.random() < 0.25 else rng.uniform(0, np.pi)
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))
    u, v = x * cosine + y * sine, y * cosine - x * sine
    half_width, half_height = (_draw_log_uniform(rng, 10, size / 2) for _ in range(2))
    bar_width, period = _draw_log_uniform(rng, 0.7, 6), rng.uniform(12, 60)
    box = np.minimum(half_width - np.abs(u), half_height - np.abs(v))
    ellipse = (1 - np.hypot(u / half_width, v / half_height)) * min(half_width, half_height)
    match rng.choice(list(_SHAPE_WEIGHTS), p=weights / weights.sum()):
        case "box":
            return box
        case "ellipse":
            return ellipse
        case "polygon":
            normals = (rng.uniform(0, 1.6, 4) + np.arange(4) * np.pi / 2).astype(np.float32)
            edges = [u * np.cos(normal) + v * np.sin(normal) for normal in normals]
            return np.min([_draw_log_uniform(rng, 8, size / 2.5) - edge for edge in edges], axis=0)
        case "bar":
            return np.minimum(bar_width - np.abs(u), size / 2 - np.abs(v))
        case "fence":
            return np.minimum(bar_width - np.abs(u % period - period / 2), box + 25)
        case "ring":
            return np.minimum(ellipse, 2 * bar_width + 2 - ellipse)
    return np.minimum(9 * (_draw_field(size, 16, rng) - rng.uniform(-0.6, 0.9)), ellipse + 30)


def _draw_surface(y: np.ndarray, x: np.ndarray, distance: np.ndarray, rng: Rng) -> np.ndarray:
    """Return a shape's relative disparity: a slope, a bevel and a smooth field."""
    slope_y, slope_x = (rng.normal(size=2) * _draw_log_uniform(rng, 2e-5, 8e-4)).tolist()
    bevel_gain = (rng.random() < 0.5) * _draw_log_uniform(rng, 3e-4, 4e-3)
    field_gain = (rng.random() < 0.5) * _draw_log_uniform(rng, 5e-4, 8e-3)
    curvature = bevel_gain * np.sqrt(distance.clip(0, 60)) + field_gain * _draw_field(
        len(y), 8, rng
    )
    return slope_y * y + slope_x * x + curvature


def _draw_texture(
    photos: Photos, background: np.ndarray, distance: np.ndarray, rng: Rng
) -> np.ndarray:
    """Return a shape's RGB. It may have the background's mean color, and a shaded edge."""
    texture = draw_random_crop(photos, len(distance), rng)
    if rng.random() < 0.5:
        texture = texture[..., rng.permutation(3)]
    texture_mean = texture.mean(axis=(0, 1))
    mean = background.mean(axis=(0, 1)) if rng.random() < 0.15 else texture_mean
    contrast = rng.uniform(0.25, 1) ** 2
    texture = mean * _draw_log_uniform(rng, 0.6, 1.4) + (texture - texture_mean) * contrast
    edge_falloff = np.exp(-np.clip(distance / _draw_log_uniform(rng, 1.5, 12), 0, 20))
    return texture * (1 - (rng.random() < 0.5) * rng.uniform(0, 0.5) * edge_falloff[..., None])


def _draw_shadow(distance: np.ndarray, rng: Rng) -> np.ndarray:
    """Return the gain that a shape's soft, offset shadow applies to the background."""
    offset = np.roll(distance, rng.integers(-8, 9, 2), (0, 1))
    coverage = 0.5 + 0.5 * np.tanh(offset / (2 * _draw_log_uniform(rng, 0.7, 6)))
    return 1 - (rng.random() < 0.5) * rng.uniform(0, 0.5) * coverage[..., None]


def render_depth_scene(photos: Photos, size: int, rng: Rng) -> Sample:
    """Render a layered scene of textured shapes with exact disparity.

    The two images differ in edge width and are misregistered by up to about a pixel, as measured
    pairs are.

    Args:
        photos: The photographs that supply the textures.
        size: The scene's height and width, in pixels.
        rng: The sample's generator.

    Returns:
        Disparity as "truth", of shape (size, size, 1), and RGB as "guide", both in [0, 1].
    """
    disparity_step, layer_probability = _draw_log_uniform(rng, 0.015, 0.12), rng.uniform(0.35, 1)
    color_edge_width, depth_edge_width = rng.uniform(0.8, 2.2), _draw_log_uniform(rng, 0.2, 1.6)
    misalignment = (rng.random() < 0.6) * rng.uniform(0, 0.7)
    disparity, color = np.zeros((size, size), np.float32), np.full((size, size, 3), 0.5, np.float32)
    level = 0.0
    for index in range(_LAYER_COUNT):
        level += disparity_step * rng.uniform(0, 1.4) ** 2
        if index and rng.random() > layer_probability:
            continue
        y, x = _draw_coordinates(size, rng)
        distance = _draw_signed_distance(y, x, rng) if index else np.full_like(y, 1e3)
        surface = level + _draw_surface(y, x, distance, rng)
        visibility = np.clip((surface - disparity) * 2000 + 0.5, 0, 1) if index else 1
        jitter = misalignment * (rng.normal() + 0.6 * _draw_field(size, 64, rng))
        depth_alpha = np.clip((distance + jitter) / depth_edge_width + 0.5, 0, 1) * visibility
        color_alpha = (np.clip(distance / color_edge_width + 0.5, 0, 1) * visibility)[..., None]
        texture = _draw_texture(photos, color, distance, rng)
        color = color * _draw_shadow(distance, rng) * (1 - color_alpha) + texture * color_alpha
        disparity += depth_alpha * (surface - disparity)
    disparity -= disparity.min()
    disparity /= max(float(disparity.max()), 1)
    disparity += rng.random() * (1 - disparity.max())
    color += rng.uniform(0, 0.008) * rng.standard_normal(color.shape, np.float32)
    return {"truth": disparity[..., None], "guide": color.clip(0, 1)}


def _draw_faded_texture(photos: Photos, size: int, rng: Rng) -> np.ndarray:
    """Return a crop of a photograph, blended with a random uniform color."""
    texture = draw_random_crop(photos, size, rng, rng.uniform(0.7, 2.5))
    color = np.float32(rng.uniform(0.1, 0.8) + rng.normal(0, 0.1, 3))
    return color + (texture - color) * np.float32(rng.choice([0.08, 0.3, 0.7, 1.0]))


def _make_completion_example(
    ground_truth: tf.Tensor, measured: tf.Tensor, valid_mask: tf.Tensor
) -> Example:
    """Offset both maps so that `measured` is positive, and set its invalid pixels to 0."""
    offset = _MIN_VALID_DEPTH - tf.reduce_min(measured)
    return {"target": tf.where(valid_mask, measured + offset, 0.0), "truth": ground_truth + offset}


class DepthDataset(UpscalingDataset):
    """Depth maps with RGB guides: downsampled if the scale exceeds 1, and incomplete at scale 1."""

    default_augmentation = DepthVariation(
        box=0.05,
        nearest=0.15,
        holes=0.12,
        shifted=0.08,
        luminance=0.05,
        useless=0.04,
        relit=0.5,
        sparse=0.4,
        lines=0.1,
        shadows=0.7,
        dropouts=0.4,
    )
    inversion_probability = 0.5

    @classmethod
    @override
    def supports_triples(cls, config: ModelConfig) -> bool:
        """Exclude completion, whose network takes nodata pixels where triples are inpainted."""
        return config.scale > 1

    @override
    def degrade(self, sample: Sample, variation: Any, rng: StatelessRng) -> Example:
        ground_truth, guide = sample["truth"], sample["guide"]
        if self.scale > 1:
            distorted = sample | {"truth": variation.augment_edges(ground_truth, self.scale, rng)}
            return super().degrade(distorted, variation, rng) | {"truth": ground_truth}
        if rng.bernoulli(min(variation.sparse + variation.lines, 1)):
            measured, valid_mask = ground_truth, variation.draw_sparse_mask(ground_truth, rng)
        else:
            measured = variation.augment_edges(ground_truth, 1, rng)
            valid_mask = variation.draw_dense_mask(measured, rng)
        measured, _ = variation.add_noise(measured, rng)
        example = _make_completion_example(ground_truth, measured, valid_mask)
        return example | {"guide": variation.augment_guide(guide, rng)}

    @override
    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        if self.scale > 1:
            return super().make_validation_examples(sample, rng)
        depth = sample["truth"]
        sparse_mask = rng.uniform(shape=depth.shape) < _VALIDATION_POINT_DENSITY
        dense_mask = _compute_morphological_gradient(depth) <= _VALIDATION_EDGE_THRESHOLD
        baseline_examples = [
            _make_completion_example(depth, depth, valid_mask) | {"guide": sample["guide"]}
            for valid_mask in (sparse_mask, dense_mask)
        ]
        return [*baseline_examples, self.degrade(sample, self.variation, rng)]

    @override
    def jitter_colors(
        self, ground_truth: tf.Tensor, guide: tf.Tensor, rng: StatelessRng
    ) -> tuple[tf.Tensor, ...]:
        channel_order = tf.ensure_shape(rng.permutation(3), [3])
        return super().jitter_colors(ground_truth, tf.gather(guide, channel_order, axis=2), rng)

    @override
    def get_renderer(self, source_kind: str) -> Renderer:
        return render_depth_scene if source_kind == "rendered" else self.synthesize_sample

    @override
    def build_sample_generator(self, photos: Photos, render: Renderer) -> Callable[[int], Sample]:
        """Cache and reuse the samples, because rendering one takes longer than training on it."""

        @lru_cache(_CACHED_SAMPLE_COUNT)
        def render_sample(seed: int) -> Sample:
            size = max(_CACHED_SAMPLE_SIZE, self.patch_size)
            sample = render(photos, size, np.random.default_rng(seed))
            return sample | {"guide": np.asarray(sample["guide"] * 255 + 0.5, np.uint8)}

        return lambda seed: render_sample(seed % _CACHED_SAMPLE_COUNT)

    @override
    def synthesize_sample(self, photos: Photos, size: int, rng: Rng) -> Sample:
        """Render overlapping textured shapes, each a slanted, curved surface with a soft shadow."""
        y, x = np.mgrid[:size, :size, :1][:2].astype(np.float32) / size - 0.5

        def draw_slanted_surface(level: float) -> np.ndarray:
            slope = (rng.normal(0, 0.15, 2) * rng.random(2)).astype(np.float32)
            knot_count = int(rng.integers(3, 24))
            field = draw_smooth_field(x.shape, knot_count, rng)
            amplitude = 0.12 * rng.random() ** 2 / knot_count
            return level + slope[0] * x + slope[1] * y + field * amplitude

        color = _draw_faded_texture(photos, size, rng)
        depth, has_hard_edges = draw_slanted_surface(0.25), rng.random() < 0.7
        # In measured pairs, depth edges are shifted and jittered relative to color edges.
        shift_sigma, jitter = rng.uniform(0, 0.6), rng.uniform(0, 0.7) * (rng.random() < 0.6)
        coordinates = np.dstack([x + 0.5, y + 0.5]) * size
        coordinates += jitter * draw_smooth_field(x.shape, int(size / rng.uniform(1.5, 6)), rng, 2)
        for level in np.sort(rng.uniform(0.25, 0.85, rng.integers(6, 22))):
            supersampled_mask = draw_silhouette(2 * size, rng)
            mask = cv2.resize(supersampled_mask, (size, size), interpolation=cv2.INTER_AREA)
            color_alpha = mask[..., None] / np.float32(255)
            shift = rng.normal(0, shift_sigma, 2).astype(np.float32)
            map_x, map_y = np.dsplit(coordinates + shift, 2)
            depth_alpha = cv2.remap(
                color_alpha, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
            )[..., None]
            depth_mask = depth_alpha > 0.5
            edge_distance = cv2.distanceTransform(np.uint8(depth_mask), cv2.DIST_L2, 5)[..., None]
            bevel_width = rng.uniform(3, 30)
            bevel = np.sqrt(1 - (1 - np.minimum(edge_distance / bevel_width, 1)) ** 2)
            bevel = blur_image(bevel, 0.8)
            surface = draw_slanted_surface(float(level))
            surface = surface + bevel * (bevel_width * 0.002 * rng.choice([0, rng.random()]))
            visibility = (surface > depth).astype(np.float32)
            coverage = depth_mask if has_hard_edges else depth_alpha
            depth = depth + visibility * coverage * (surface - depth)
            color_alpha *= visibility
            shadow_offset = rng.integers(-5, 6, 2)
            shadow = np.roll(cv2.blur(color_alpha, (9, 9)), shadow_offset, (0, 1))[..., None]
            texture = _draw_faded_texture(photos, size, rng)
            if rng.random() < 0.25:  # Objects often have the same color as their background.
                background_mean = np.float32(cv2.mean(color, supersampled_mask[::2, ::2])[:3])
                texture += background_mean - np.float32(cv2.mean(texture)[:3])
            texture *= 1 - rng.uniform(0, 0.4) * (1 - bevel)
            color *= 1 - rng.uniform(0, 0.4) * shadow
            color += color_alpha * (texture - color)
        color = blur_image(color, rng.uniform(0.3, 0.8))
        color += rng.standard_normal(color.shape, np.float32) * rng.uniform(0, 0.012)
        if rng.random() < 0.6:
            depth = np.rint(depth * 255) / 255
        return {"truth": depth.astype(np.float32), "guide": np.clip(color, 0, 1)}
