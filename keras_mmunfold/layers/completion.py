"""Depth completion by edge-aware propagation of samples, which reproduces planes exactly.

A weighted mean of samples of a plane lies on that plane, at the weighted centroid of the samples.
So the propagation also tracks each centroid, and the local slopes extrapolate the mean from there
to the pixel. On a plane, the result is then independent of the weights.

Images are block images, (N, H/4, W/4, 16), unless another shape is stated.
"""

from itertools import product
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.layers.base import (
    Layer,
    PixelLayer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.filters import (
    BLOCK_AREA,
    COLOR_DISTANCE_WEIGHTS,
    OPPONENT,
    apply_conv1x1,
    average_blocks,
    blocks_to_channels,
    blocks_to_image,
    change_spacing,
    concat_channels,
    convolve,
    depth_to_space,
    filter_to_blocks,
    make_ones_like,
    split_channels,
    sum_gaussian_window,
)
from keras_mmunfold.layers.resampling import Resampler

# In pixels. Their sum is the maximum distance that a sample propagates along each axis.
DILATIONS = (16, 8, 4, 2, 1)
_AXES = (0, 1)  # y, x
# The weight of the fallback value, which dominates where the samples' total weight is lower.
_FALLBACK_WEIGHT, _LEARNED_FALLBACK_WEIGHT = 1e-14, 1e-8
_TYPICAL_SLOPE = 2e-3  # Normalized depth per pixel. Much steeper slopes count as discontinuities.
_COLOR_TOLERANCE = 0.1  # The weighted l1 color distance below which two colors count as equal.
# Normalized depth. A dense sample within 2 pixels of a discontinuity this high may be on the wrong
# side of it, so its confidence is halved.
_DISCONTINUITY_HEIGHT = 0.03
_FEATURE_CHANNELS = 16  # The width of the full-resolution decoder.
_PARAMETER_PLANES = 6  # The per-pixel parameters that `LearnedSolve` predicts.
_IDENTITY_KERNEL = np.ones((1, 1, 1, 1))

# By (axis, dilation): the weight between each pixel and the pixel `dilation` further along `axis`.
type _PathWeights = dict[tuple[int, int], Tensor]


class _Propagation(NamedTuple):
    """The weighted mean of the samples that propagate to each pixel."""

    mean: Tensor
    offsets: list[Tensor]  # The (y, x) offset from the pixel to the samples' centroid, in pixels.


def _shift_blocks(blocks: Tensor, axis: int, distance: int) -> Tensor:
    """Return the value `distance` pixels further along `axis`, or 0 outside the image."""
    dilation = max(abs(distance) // BLOCK_SIZE, 1)
    taps = np.zeros((3, BLOCK_SIZE, BLOCK_SIZE), np.float32)
    for index in range(BLOCK_SIZE):
        block_offset, source_index = divmod(index + distance, BLOCK_SIZE)
        taps[1 + block_offset // dilation, source_index, index] = 1
    identity = np.eye(BLOCK_SIZE, dtype=np.float32)
    kernel = np.stack([np.kron(identity, tap) if axis else np.kron(tap, identity) for tap in taps])
    kernel = ops.convert_to_tensor(np.expand_dims(kernel, 1 - axis))
    return ops.conv(blocks, kernel, 1, "same", None, (1, dilation) if axis else (dilation, 1))


def _compute_path_weights(costs: list[Tensor], max_dilation: int) -> _PathWeights:
    """Return exp(-sum of the one-pixel `costs` along the path), for each axis and dilation."""
    weights = {(axis, 1): ops.exp(-costs[axis]) for axis in _AXES}
    for dilation, axis in product(DILATIONS[:0:-1], _AXES):
        if dilation < max_dilation:
            weights[axis, 2 * dilation] = weights[axis, dilation] * _shift_blocks(
                weights[axis, dilation], axis, dilation
            )
    return weights


def _accumulate_neighbors(
    sums: list[Tensor], weights: _PathWeights, with_offsets: bool = False
) -> list[Tensor]:
    """Add each pixel's two weighted neighbors to `sums`, from the largest dilation to the smallest.

    `with_offsets` appends two images: the sums of the first image times its y and x displacement.
    """
    image_count = len(sums)
    for axis, dilation in sorted(weights, key=lambda key: (-key[1], key[0])):
        next_terms = [
            weights[axis, dilation] * _shift_blocks(image, axis, dilation) for image in sums
        ]
        previous_terms = [
            _shift_blocks(weights[axis, dilation] * image, axis, -dilation) for image in sums
        ]
        sums = [
            center + next_term + previous_term
            for center, next_term, previous_term in zip(
                sums, next_terms, previous_terms, strict=True
            )
        ]
        if with_offsets:
            offset_sum = float(dilation) * (next_terms[0] - previous_terms[0])
            if image_count + axis < len(sums):
                sums[image_count + axis] = offset_sum + sums[image_count + axis]
            else:
                sums.append(offset_sum)
    return sums


def _propagate_samples(
    depth: Tensor,
    confidence: Tensor,
    weights: _PathWeights,
    fallback: Tensor,
    fallback_weight: float = _FALLBACK_WEIGHT,
) -> _Propagation:
    """Return the normalized convolution of `depth`, or `fallback` where no sample propagates."""
    weight_sum, depth_sum, *offset_sums = _accumulate_neighbors(
        [confidence, confidence * depth], weights, with_offsets=True
    )
    weight_sum = weight_sum + fallback_weight
    return _Propagation(
        (depth_sum + fallback_weight * fallback) / weight_sum,
        [offset_sum / weight_sum for offset_sum in offset_sums],
    )


def _diffuse_samples(
    estimate: Tensor,
    depth: Tensor,
    pinned_mask: Tensor,
    weights: _PathWeights,
    slopes: list[Tensor],
    iterations: int,
) -> Tensor:
    """Run Jacobi iterations toward the harmonic surface through the pinned samples."""
    weight_sum, *offset_sums = _accumulate_neighbors(
        [make_ones_like(estimate)], weights, with_offsets=True
    )
    free_weight = (1.0 - pinned_mask) / weight_sum
    constant_term = pinned_mask * depth + free_weight * _compute_extrapolation(offset_sums, slopes)
    estimate = estimate + pinned_mask * (depth - estimate)
    for _ in range(iterations):
        estimate = constant_term + free_weight * _accumulate_neighbors([estimate], weights)[0]
    return estimate


def _estimate_slopes(propagation: _Propagation) -> list[Tensor]:
    """Fit robust y and x slopes to the means around each block, each (N, H/4, W/4, 1)."""
    means = average_blocks(propagation.mean, *propagation.offsets)
    ones, moments = make_ones_like(split_channels(means)[0]), 0.0
    for axis in _AXES:
        difference_taps = np.expand_dims(np.array([-1.0, 0, 1]), 1 - axis)[..., None, None]
        dz, *displacement = split_channels(convolve(means, difference_taps * np.eye(3)))
        displacement[axis] = displacement[axis] + 2.0 * BLOCK_SIZE
        dy, dx = displacement
        squared_length = ops.square(dz / _TYPICAL_SLOPE) + dy * dy + dx * dx
        weight = ops.relu(convolve(ones, np.abs(difference_taps)) - 1.0) / (squared_length + 4.0)
        products = dy * dy, dx * dx, dy * dx, dy * dz, dx * dz
        moments = moments + weight * concat_channels(*products)
    yy, xx, xy, yz, xz = split_channels(sum_gaussian_window(moments, sigma=2.5))
    yy, xx = yy + 1e-3, xx + 1e-3
    determinant = yy * xx - xy * xy
    return [(xx * yz - xy * xz) / determinant, (yy * xz - xy * yz) / determinant]


def _compute_extrapolation(offsets: list[Tensor], slopes: list[Tensor]) -> Tensor:
    """Return the depth difference from each centroid to its pixel, given the local slopes."""
    y_slope, x_slope = (apply_conv1x1(slope, np.ones((1, BLOCK_AREA))) for slope in slopes)
    return -(y_slope * offsets[0] + x_slope * offsets[1])


class _GuideAffinity:
    """The guide's color distances at each dilation, and propagation weights derived from them."""

    def __init__(self, rgb: Tensor) -> None:
        self.color_planes = split_channels(
            filter_to_blocks(rgb, OPPONENT[None, None] * COLOR_DISTANCE_WEIGHTS), BLOCK_AREA
        )
        self.color_distances = {
            key: sum(ops.abs(_shift_blocks(plane, *key) - plane) for plane in self.color_planes)
            for key in product(_AXES, DILATIONS)
        }
        self.edges = [self.color_distances[axis, 1] for axis in _AXES]

    def compute_weights(
        self, distance_cost: Any, color_cost: float, max_dilation: int, nonlocal_weight: float = 0.0
    ) -> _PathWeights:
        """Return weights for one-pixel costs of `distance_cost + color_cost * color distance`.

        Two pixels of similar color get up to `nonlocal_weight` more, regardless of the path.
        """
        weights = _compute_path_weights(
            [distance_cost + color_cost * edge for edge in self.edges], max_dilation
        )
        for key in weights if nonlocal_weight else ():
            similarity = 1.0 / (1.0 + ops.square(self.color_distances[key] / _COLOR_TOLERANCE))
            weights[key] = weights[key] + (
                nonlocal_weight * ops.exp(-float(key[1]) * distance_cost) * similarity * similarity
            )
        return weights


def _compute_local_maximum(blocks: Tensor, window_size: int) -> Tensor:
    plane = ops.max_pool(depth_to_space(blocks, BLOCK_SIZE), window_size, 1, "same")
    return filter_to_blocks(plane, _IDENTITY_KERNEL)


def _compute_initial_solutions(
    depth: Tensor, valid_mask: Tensor, dense_weight: Tensor, guide: _GuideAffinity
) -> list[Tensor]:
    """Return the nearest-sample solution, the guided one, that before diffusion, and the slopes.

    The first suits narrow nodata regions. The guided solution gives dense samples next to a
    discontinuity a low confidence, and so moves the discontinuity onto the guide's edge.
    """
    depth_mean, valid_fraction = (
        ops.mean(image, (1, 2, 3), keepdims=True) for image in (depth, valid_mask)
    )
    local_range = _compute_local_maximum(depth, 5) + _compute_local_maximum(
        100.0 * (valid_mask - 1.0) - depth, 5
    )
    confidence = valid_mask / (
        1.0 + ops.square(dense_weight * valid_mask * local_range / _DISCONTINUITY_HEIGHT)
    )
    guided = _propagate_samples(
        depth,
        confidence,
        guide.compute_weights(0.15 + 0.2 * dense_weight, 12.0, 16, 0.6),
        depth_mean / (valid_fraction + 1e-9),
    )
    slopes = _estimate_slopes(guided)
    undiffused_solution = guided.mean + _compute_extrapolation(guided.offsets, slopes)
    guided_solution = _diffuse_samples(
        undiffused_solution,
        depth,
        valid_mask * (1.0 - dense_weight),
        guide.compute_weights(0.15 + 0.5 * dense_weight, 9.0, 4),
        slopes,
        3,
    )
    nearest = _propagate_samples(
        depth, valid_mask, guide.compute_weights(0.4 + 1.1 * dense_weight, 3.0, 8), guided_solution
    )
    nearest_solution = nearest.mean + _compute_extrapolation(nearest.offsets, slopes)
    return [
        _diffuse_samples(
            nearest_solution, depth, valid_mask, guide.compute_weights(0.5, 8.0, 2), slopes, 1
        ),
        guided_solution,
        undiffused_solution,
        slopes,
    ]


def _compute_edge_features(
    depth: Tensor, contrast_blocks: Tensor, edges: Tensor, resampler: Resampler
) -> Tensor:
    """Return each block's mean depth gradient, its concentration, and the guide's edge there."""
    depth_gradients = [
        ops.abs(
            _shift_blocks(depth, axis, 1) - depth * _shift_blocks(make_ones_like(depth), axis, 1)
        )
        / contrast_blocks
        for axis in _AXES
    ]
    products = sum(
        gradient * edge
        for gradient, edge in zip(depth_gradients, split_channels(edges, BLOCK_AREA), strict=True)
    )
    means = average_blocks(
        depth_gradients[0] + depth_gradients[1],
        depth_gradients[0] * depth_gradients[0] + depth_gradients[1] * depth_gradients[1],
        products,
    )
    mean_gradient, mean_square, mean_product = split_channels(resampler.blur(means, 0.7))
    return concat_channels(
        3.0 * mean_gradient,
        mean_square / (mean_gradient + 0.02),
        mean_product / (mean_gradient + 0.02),
    )


def _compute_laplacian(estimate: Tensor, dilation: int) -> Tensor:
    """Return the dilated Laplacian / 4, omitting an axis where a neighbor is outside the image."""
    ones = make_ones_like(estimate)
    return 0.25 * sum(
        _shift_blocks(ones, axis, dilation)
        * _shift_blocks(ones, axis, -dilation)
        * (
            _shift_blocks(estimate, axis, dilation)
            + _shift_blocks(estimate, axis, -dilation)
            - 2.0 * estimate
        )
        for axis in _AXES
    )


def _compute_guide_features(
    guide: _GuideAffinity, resampler: Resampler
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return the guide's edges and colors normalized by its local texture, and that texture."""
    edges = concat_channels(*guide.edges)
    texture = resampler.blur(average_blocks(sum(guide.edges)), 1.0)
    texture_blocks = resampler.upsample(texture + 0.03, cubic=False)
    local_means = (
        resampler.upsample(plane, cubic=False)
        for plane in split_channels(resampler.blur(average_blocks(*guide.color_planes), 1.0))
    )
    color_planes = [
        (plane - mean) / texture_blocks
        for plane, mean in zip(guide.color_planes, local_means, strict=True)
    ]
    return edges / (edges + 0.03 + 0.5 * texture), color_planes, texture


@register_serializable
class CompletionPrior(PixelLayer):
    """Computes an initial estimate of dense depth, by propagating samples between guide edges.

    It has no weights. On a plane, the estimate is exact and every correction is zero.

    Inputs:
        `[target, guide]`: positive depth with 0 for nodata, (N, H, W, 1), and RGB, (N, H, W, 3).

    Outputs:
        A dictionary. The last three lines are for `LearnedSolve`.
        estimate: The initial estimate, (N, H/4, W/4, 16).
        target, guide: The two inputs of the stages, (N, H/4, W/4, 29) and (N, H/4, W/4, 33).
        corrections: Images that `PixelGains` adds with per-pixel gains, (N, H, W, 8).
        evidence: Features for `PixelContext`, (N, H, W, 16).
        depth, known, unit: The target, its valid mask and the local contrast, (N, H/4, W/4, 16).
        slope: A list of the y and x slopes, (N, H/4, W/4, 1).
        changes: A list of the guide's color distances by axis and dilation, (N, H/4, W/4, 16).
    """

    def call(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        depth, guide = filter_to_blocks(inputs[0], _IDENTITY_KERNEL), _GuideAffinity(inputs[1])
        valid_mask = ops.minimum(1e3 * ops.minimum(1e3 * depth, 1.0), 1.0)
        resampler = Resampler(average_blocks(valid_mask), BLOCK_SIZE)
        density = resampler.blur(average_blocks(valid_mask), 2.0)
        dense_weight = resampler.upsample(ops.clip(4.0 * density - 0.2, 0.0, 1.0), cubic=False)
        nearest_solution, guided_solution, undiffused_solution, slopes = _compute_initial_solutions(
            depth, valid_mask, dense_weight, guide
        )
        estimate = guided_solution + dense_weight * (nearest_solution - guided_solution)

        laplacians = [_compute_laplacian(estimate, dilation) for dilation in (1, 2, 4)]
        contrast = 2.0 * ops.sqrt(
            resampler.blur(average_blocks(laplacians[2] * laplacians[2]), 1.5) + 1e-8
        )
        contrast_blocks = resampler.upsample(contrast, cubic=False)
        to_maximum = _compute_local_maximum(estimate, 7) - estimate
        to_minimum = _compute_local_maximum(-estimate, 7) + estimate
        local_range = to_maximum + to_minimum + 1e-4
        # Corrections toward either side of a discontinuity. A ramp has a range but no contrast.
        extremum_offsets = [
            ops.minimum(3.0 * contrast_blocks / local_range, 1.0) * offset
            for offset in (to_maximum, to_minimum)
        ]
        to_nearer_extremum = (
            4.0
            * to_maximum
            * to_minimum
            * (to_minimum - to_maximum)
            / (local_range * local_range)
            * ops.minimum(contrast_blocks / local_range, 0.3)
        )
        offsets = [nearest_solution - guided_solution, undiffused_solution - estimate, *laplacians]

        edges, color_planes, texture = _compute_guide_features(guide, resampler)
        normalized_offsets = [offset / contrast_blocks for offset in offsets]
        pixel_features = concat_channels(
            *(ops.clip(2.0 * image, -4.0, 4.0) for image in normalized_offsets),
            *(0.6 * offset / contrast_blocks - 1.0 for offset in extremum_offsets),
            2.0 * valid_mask,
            2.0 * dense_weight - 1.0,
            2.0 * contrast_blocks / (contrast_blocks + 0.01) - 1.0,
            3.0 * ops.sqrt(ops.abs(guided_solution - undiffused_solution) / local_range + 1e-6)
            - 1.0,
            3.0 * edges - 1.0,
            *color_planes,
        )
        pooled_offsets = (
            *normalized_offsets[:2],
            normalized_offsets[3],
            to_nearer_extremum / contrast_blocks,
        )
        target = concat_channels(
            3.0 * average_blocks(*map(ops.abs, pooled_offsets)),
            *(
                _compute_edge_features(image, contrast_blocks, edges, resampler)
                for image in (nearest_solution, undiffused_solution)
            ),
            concat_channels(
                2.0 * average_blocks(valid_mask) - 1.0, 2.0 * ops.sqrt(density + 1e-6) - 1.0
            ),
            2.0 * contrast / (contrast + 0.01) - 1.0,
            normalized_offsets[3],
        )
        return {
            "estimate": estimate,
            "corrections": blocks_to_channels(
                concat_channels(*offsets, *extremum_offsets, 5.0 * to_nearer_extremum)
            ),
            "evidence": blocks_to_channels(pixel_features),
            "target": ops.clip(target, -6.0, 6.0),
            "guide": concat_channels(3.0 * edges - 1.0, 3.0 * texture / (texture + 0.1) - 1.0),
            "depth": depth,
            "known": valid_mask,
            "unit": contrast_blocks,
            "slope": slopes,
            "changes": [guide.color_distances[key] for key in product(_AXES, DILATIONS)],
        }

    def compute_output_spec(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        channel_counts = dict.fromkeys(("estimate", "depth", "known", "unit"), BLOCK_AREA) | {
            "corrections": 8,
            "evidence": 16,
            "target": BLOCK_AREA + 13,
            "guide": 2 * BLOCK_AREA + 1,
            "slope": [1, 1],
            "changes": [BLOCK_AREA] * len(_AXES) * len(DILATIONS),
        }
        return keras.tree.map_structure(
            lambda channels: keras.KerasTensor((None, None, None, channels)), channel_counts
        )


@register_serializable
class CodesAtPixels(Layer):
    """Projects each block's codes to features, and repeats those at all pixels of the block.

    A convolution on blocks must learn each of the 16 pixel positions separately. For scattered
    samples, which are not aligned with the blocks, full-resolution filters train much faster.

    Inputs:
        Codes, (N, H/4, W/4, atoms).

    Outputs:
        Features, (N, H, W, 16).
    """

    def build(self, input_shape: Shape) -> None:
        self.mixing = self.make_convolution(
            "mixing",
            1,
            2 * input_shape[-1],
            _FEATURE_CHANNELS,
            kernel_initializer=make_kernel_initializer(0.2),
        )

    def call(self, codes: Tensor) -> Tensor:
        return change_spacing(self.mixing(concat_channels(codes, ops.abs(codes))), BLOCK_SIZE, 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], None, None, _FEATURE_CHANNELS)


@register_serializable
class PixelContext(Layer):
    """Adds filtered side inputs to the features, then applies residual 3x3 convolutions.

    Args:
        dilations: The dilation rate of each residual convolution, in pixels.

    Inputs:
        `[features, pixel_features]`: (N, H, W, 16) and (N, H, W, any).

    Outputs:
        The updated features, (N, H, W, 16).
    """

    def __init__(self, dilations: list[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dilations = list(dilations)

    def build(self, input_shape: list[Shape]) -> None:
        def build_filter(name: str, input_channels: int, dilation: int) -> Any:
            options = {
                "dilation_rate": dilation,
                "kernel_initializer": make_kernel_initializer(0.5),
            }
            return self.make_convolution(
                name, 3, input_channels, _FEATURE_CHANNELS, padding="same", **options
            )

        self.seeing = build_filter("seeing", input_shape[1][-1], 1)
        self.context = [
            build_filter(f"context_{index}", _FEATURE_CHANNELS, dilation)
            for index, dilation in enumerate(self.dilations)
        ]

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, pixel_features = inputs
        features = features + self.seeing(pixel_features)
        for layer in self.context:
            features = features + layer(ops.relu(features))
        return features

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


@register_serializable
class PixelGains(PixelLayer):
    """Adds corrections to an estimate, with per-pixel gains that it predicts from features.

    Inputs:
        `[features, estimate, learned_correction, corrections]`: (N, H, W, 16); a block image,
        (N, H/4, W/4, 16); the first output of `LearnedSolve`, (N, H, W, 1), whose initial gain is
        0.5; and (N, H, W, any).

    Outputs:
        The completed depth, (N, H, W, 1).
    """

    def build(self, input_shape: list[Shape]) -> None:
        options = {"kernel_initializer": make_kernel_initializer(1e-3)}
        self.share = self.make_convolution("share", 1, _FEATURE_CHANNELS, 1, **options)
        self.gains = self.make_convolution(
            "gains", 1, _FEATURE_CHANNELS, input_shape[3][-1], **options
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, estimate, learned_correction, corrections = inputs
        weighted_corrections = apply_conv1x1(
            self.gains(features) * corrections, np.ones((corrections.shape[-1], 1))
        )
        return (
            blocks_to_image(estimate)
            + (0.5 + self.share(features)) * learned_correction
            + weighted_corrections
        )

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[2]


@register_serializable
class LearnedSolve(PixelLayer):
    """Propagates the depth samples again, with weights that it predicts from features.

    A plane is unchanged for any weights. Where the samples' total weight is negligible, the
    initial estimate is kept.

    Inputs:
        `[features, prior]`: (N, H, W, any), and the output of `CompletionPrior`.

    Outputs:
        A list of the correction to the initial estimate, and that correction in units of local
        contrast, both (N, H, W, 1).
    """

    def build(self, input_shape: list[Any]) -> None:
        self.weighting = self.make_convolution(
            "weighting",
            1,
            input_shape[0][-1],
            _PARAMETER_PLANES,
            kernel_initializer=make_kernel_initializer(1e-2),
        )

    def call(self, inputs: list[Any]) -> list[Tensor]:
        features, prior = inputs
        blocks = filter_to_blocks(self.weighting(features), np.eye(_PARAMETER_PLANES)[None, None])
        *edge_costs, color_cost, nonlocal_color_cost, confidence, nonlocal_weight = split_channels(
            blocks, BLOCK_AREA
        )
        color_distances = dict(zip(product(_AXES, DILATIONS), prior["changes"], strict=True))
        color_cost = ops.square(3.0 + 2.0 * color_cost)
        nonlocal_color_cost = ops.square(10.0 + 5.0 * nonlocal_color_cost)
        costs = [
            ops.clip(ops.square(0.45 + cost) + color_cost * color_distances[axis, 1], 0.0, 12.0)
            for axis, cost in zip(_AXES, edge_costs, strict=True)
        ]
        weights = _compute_path_weights(costs, DILATIONS[0])
        nonlocal_weight = ops.square(0.5 + nonlocal_weight)
        for (axis, dilation), color_distance in color_distances.items():
            dissimilarity = 1.0 + nonlocal_color_cost * color_distance * color_distance
            weights[axis, dilation] = weights[axis, dilation] + (
                nonlocal_weight * float(np.exp(-0.2 * dilation)) / (dissimilarity * dissimilarity)
            )
        confidence = prior["known"] * ops.exp(ops.clip(2.0 * confidence, -8.0, 4.0))
        propagation = _propagate_samples(
            prior["depth"], confidence, weights, prior["estimate"], _LEARNED_FALLBACK_WEIGHT
        )
        solution = propagation.mean + _compute_extrapolation(propagation.offsets, prior["slope"])
        correction = solution - prior["estimate"]
        normalized_correction = ops.clip(2.0 * correction / prior["unit"], -4.0, 4.0)
        return [blocks_to_image(correction), blocks_to_image(normalized_correction)]

    def compute_output_shape(self, input_shape: list[Any]) -> list[Shape]:
        return [(None, None, None, 1)] * 2
