"""The closed-form initial estimate of the fast upscalers, and the decoder that corrects it."""

from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.layers.base import (
    PixelLayer,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.filters import (
    BLOCK_AREA,
    COLOR_DISTANCE_WEIGHTS,
    DERIVATIVES,
    OPPONENT,
    apply_conv1x1,
    blocks_to_image,
    change_spacing,
    compute_local_gram,
    concat_channels,
    convolve,
    depth_to_space,
    filter_to_blocks,
    rgb_to_opponent_blocks,
    solve_local_ridge,
    split_channels,
    sum_products,
)
from keras_mmunfold.layers.resampling import Resampler

# Standard deviations of Gaussian windows, in target pixels.
_HIGHPASS_SIGMA, _BAND_SIGMA, _NARROW_SIGMA, _WIDE_SIGMA = 0.5, 1.0, 1.0, 2.5
_HIGHPASS_GAIN = 64.0  # Keeps the ridges and the energy floor above the float16 underflow.
_ENERGY_FLOOR = 2e-4  # In units of the squared high-pass, after `_HIGHPASS_GAIN`.
_RIDGE = 1.2e-3  # In the same units.
_RELATIVE_RIDGE = 2e-3  # A fraction of the local energy of the guide's luminance high-pass.
_COLOR_TOLERANCE = 2e-3  # The squared color distance that halves a bilateral weight.
_TRACE_SIZE = 16  # The target's height and width during shape inference, in pixels.


def _sample_guide_colors(guide: Tensor, scale: int) -> Tensor:
    """Return the guide's weighted opponent color at the center of each target pixel."""
    center_tap = np.eye(scale)[scale // 2]
    kernel = np.einsum("y,x,ck->yxck", center_tap, center_tap, OPPONENT * COLOR_DISTANCE_WEIGHTS)
    return convolve(guide, kernel, scale)


def _apply_joint_bilateral(
    target: Tensor, sample_colors: Tensor, guide_planes: list[Tensor], resampler: Resampler
) -> tuple[list[Tensor], Tensor]:
    """Upsample a point-sampled target by joint bilateral filtering of 3x3 samples.

    `sample_colors` is the result of `_sample_guide_colors`, and `guide_planes` are the guide's
    opponent planes as block images. It returns block images: the weighted means for the bilateral
    weights and for their squares, and the color similarity, from 0 to about 1.
    """
    scale = resampler.scale
    samples = change_spacing(concat_channels(sample_colors, target), scale, BLOCK_SIZE)
    weighted_planes = [
        plane * float(weight)
        for plane, weight in zip(guide_planes, COLOR_DISTANCE_WEIGHTS, strict=True)
    ]
    blocks_per_sample = scale // BLOCK_SIZE
    shifts = np.eye(2 * blocks_per_sample + 1)[::blocks_per_sample, :, None, None] * np.eye(4)
    shifted_rows = [convolve(samples, shift[:, None]) for shift in shifts]
    weights, values = [], []
    for y, x in np.ndindex(3, 3):
        *sample_color, value = split_channels(convolve(shifted_rows[y], shifts[x][None]))
        differences = [
            plane - sampled for plane, sampled in zip(weighted_planes, sample_color, strict=True)
        ]
        weights.append(
            resampler.compute_spatial_weight(y, x)
            / (sum_products(differences, differences) + _COLOR_TOLERANCE)
        )
        values.append(value)
    # The factor 0.25 avoids float16 overflow.
    squared_weights = [ops.square(0.25 * weight) for weight in weights]
    totals = [
        sum(kernel_weights[1:], kernel_weights[0]) for kernel_weights in (weights, squared_weights)
    ]
    means = [
        sum_products(kernel_weights, values) / total
        for kernel_weights, total in zip((weights, squared_weights), totals, strict=True)
    ]
    return means, ops.sqrt(totals[0] * (_COLOR_TOLERANCE / 3))


def _compute_highpass(image: Tensor, resampler: Resampler) -> Tensor:
    return _HIGHPASS_GAIN * (image - resampler.blur(image, _HIGHPASS_SIGMA))


def _get_numbered_entries(features: dict[str, Tensor], name: str) -> list[Tensor]:
    """Return `name_0`, `name_1` and so on. An exported signature cannot take nested inputs."""
    return [features[key] for key in sorted(features) if key.startswith(f"{name}_")]


def _make_dynamic_specs(specs: dict[str, Tensor], template: Tensor) -> dict[str, Tensor]:
    """Return `specs` with the batch size of `template` and an unknown height and width.

    Shape inference here uses a static size, because JAX gives all unknown sizes the same symbol.
    """
    return keras.tree.map_structure(
        lambda spec: keras.KerasTensor((template.shape[0], None, None, spec.shape[-1])), specs
    )


def _linearize_srgb(srgb: Tensor) -> Tensor:
    """Approximate the sRGB decoding curve by a polynomial. XNNPACK has no power function."""
    return srgb * (0.0499 + srgb * (0.4428 + srgb * (0.7471 - 0.2454 * srgb)))


def _compute_guide_features(
    guide: Tensor, scale: int, bilateral: bool, radius: int | None
) -> dict[str, Tensor]:
    """Return the dictionary that `GuideEvidence` documents."""
    resampler = Resampler(convolve(guide, np.ones((1, 1, 3, 1)), scale), scale, radius)
    guides = guide, _linearize_srgb(guide)
    opponent_blocks = [rgb_to_opponent_blocks(image) for image in guides]
    planes_by_curve = [split_channels(blocks, BLOCK_AREA) for blocks in opponent_blocks]
    planes = [plane for axis in zip(*planes_by_curve, strict=True) for plane in axis]
    # Filters cost the same for up to 16 channels, so filter all six planes together.
    if scale >= BLOCK_SIZE:
        downsampled = concat_channels(*map(resampler.downsample_blocks, opponent_blocks))
        color_matrix = np.eye(3)
    else:
        downsampled = concat_channels(*map(resampler.downsample, guides))
        color_matrix = OPPONENT
    downsampled = apply_conv1x1(
        downsampled, np.einsum("ck,ab->ackb", color_matrix, np.eye(2)).reshape(6, 6)
    )
    regressors = split_channels(_compute_highpass(downsampled, resampler), 2)
    lowpasses = map(resampler.upsample, split_channels(resampler.deconvolve(downsampled)))
    wide_gram = compute_local_gram(regressors, partial(resampler.sum_window, sigma=_WIDE_SIGMA))
    gram_trace = apply_conv1x1(wide_gram[0] + wide_gram[3] + wide_gram[5], [[1], [0]])
    energy = resampler.normalize_border(gram_trace, _WIDE_SIGMA)
    contrast = ops.sqrt(energy + _ENERGY_FLOOR) * (6 / _HIGHPASS_GAIN) + 0.01
    contrast_blocks = resampler.upsample(contrast, cubic=False)
    blurred = map(
        resampler.upsample,
        split_channels(apply_conv1x1(resampler.blur(downsampled, _BAND_SIGMA), np.eye(6)[:, ::2])),
    )
    feature_lists = {
        "regressor": regressors,
        "wide": wide_gram,
        "narrow": compute_local_gram(
            regressors, partial(resampler.sum_window, sigma=_NARROW_SIGMA)
        ),
        "lost": [plane - lowpass for plane, lowpass in zip(planes, lowpasses, strict=True)],
        "band": [
            (plane - lowpass) / contrast_blocks
            for plane, lowpass in zip(planes_by_curve[0], blurred, strict=True)
        ],
        "cells": planes_by_curve[0] if bilateral else [],
    }
    features = {
        f"{name}_{index}": image
        for name, images in feature_lists.items()
        for index, image in enumerate(images)
    }
    features["statistics"] = concat_channels(
        contrast / (contrast + 0.05), apply_conv1x1(downsampled, np.eye(6, 1)) - 0.8
    )
    if bilateral:
        features["colours"] = _sample_guide_colors(guide, scale)
    return features


@register_serializable
class GuideEvidence(PixelLayer):
    """Computes the guide's features for `UpscalePrior`, which all bands of a target can share.

    Args:
        scale: The guide's size over the target's.
        bilateral: Add the features for joint bilateral upsampling.
        radius: The maximum radius of Gaussian windows in target pixels, or None.

    Inputs:
        An sRGB guide from 0 to 1, (N, H, W, 3).

    Outputs:
        A dictionary, where `name_i` stands for the keys `name_0`, `name_1` and so on.
        regressor_i: 3 of (N, h, w, 2). The downsampled guide's high-pass on each opponent axis,
            in sRGB and linearized.
        wide_i, narrow_i: 6 each of (N, h, w, 2). The regressors' Gram matrix in two windows.
        lost_i: 6 of (N, H/4, W/4, 16). The detail that downsampling removes, in the order of the
            regressors' channels.
        band_i: 3 of (N, H/4, W/4, 16). A high-pass with a lower cutoff, in units of local contrast.
        statistics: (N, h, w, 2). The local contrast and the luminance.
        cells_i: With `bilateral`, 3 of (N, H/4, W/4, 16). The guide's opponent planes.
        colours: With `bilateral`, (N, h, w, 3). The guide's color at each target sample.
    """

    def __init__(
        self, scale: int, bilateral: bool = False, radius: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.scale, self.bilateral, self.radius = scale, bilateral, radius

    def call(self, guide: Tensor) -> dict[str, Tensor]:
        return _compute_guide_features(guide, self.scale, self.bilateral, self.radius)

    def compute_output_spec(self, guide: Tensor) -> dict[str, Tensor]:
        size = _TRACE_SIZE * self.scale
        specs = super().compute_output_spec(keras.KerasTensor((1, size, size, 3)))
        self.output_names = sorted(specs)  # The order in which a functional model lists them.
        return _make_dynamic_specs(specs, guide)


class _GuideRegression(NamedTuple):
    """The target's high-pass, as predicted from the guide."""

    wide: Tensor  # Block image: the prediction of the wide window.
    narrow: Tensor  # Block image: the narrow window's prediction of `residual`.
    residual: Tensor  # (N, h, w, 1): the residual of the wide window.
    linear_weight: Tensor  # (N, h, w, 1): the weight of the linear RGB fit against the sRGB one.


def _regress_on_guide(
    target_highpass: Tensor, guide_features: dict[str, Tensor], resampler: Resampler
) -> _GuideRegression:
    """Fit local gains at the low resolution, and apply them to the guide's full-resolution detail.

    Low-resolution images here have two channels, for the sRGB guide and the linearized one.
    """
    regressors = _get_numbered_entries(guide_features, "regressor")
    guide_details = _get_numbered_entries(guide_features, "lost")

    def fit_gains(
        response: Tensor, gram_name: str, sigma: float, ridge: Tensor, relative_ridge: float
    ) -> list[Tensor]:
        average = partial(resampler.sum_window, sigma=sigma)
        gram = _get_numbered_entries(guide_features, gram_name)
        return solve_local_ridge([response], regressors, average, ridge, relative_ridge, gram)[0]

    response = apply_conv1x1(target_highpass, [[1, 1]])
    wide_gains = fit_gains(response, "wide", _WIDE_SIGMA, _RIDGE, _RELATIVE_RIDGE)
    residuals = response - sum_products(wide_gains, regressors)
    # Where the wide fit is nearly exact, the narrow fit needs little regularization.
    residual_energies = resampler.sum_window(residuals * residuals, sigma=_WIDE_SIGMA)
    narrow_ridge = 0.1 * _RIDGE + 0.3 * residual_energies
    narrow_gains = fit_gains(residuals, "narrow", _NARROW_SIGMA, narrow_ridge, 0)
    # The tone curve with the lower residual matches the sensor better, and gets more weight.
    costs = ops.square(resampler.blur(residuals * residuals, 2 * _WIDE_SIGMA) + _ENERGY_FLOOR)
    curve_weights = apply_conv1x1(costs, [[0, 1], [1, 0]]) / apply_conv1x1(costs, np.ones((2, 2)))
    wide, narrow = (
        resampler.compute_weighted_sum(
            [plane for gain in gains for plane in split_channels(curve_weights * gain)],
            guide_details,
        )
        for gains in (wide_gains, narrow_gains)
    )
    residual = apply_conv1x1(curve_weights * residuals, [[1], [1]])
    return _GuideRegression(wide, narrow, residual, split_channels(curve_weights)[1])


def _compute_residual_statistics(
    highpass: Tensor, regression: _GuideRegression, aliasing: Tensor, resampler: Resampler
) -> tuple[Tensor, list[Tensor]]:
    """Return the target's local contrast, and statistics of the regression's residual.

    Misregistration, a different PSF and box sampling each correlate the residual with one of the
    error patterns: the prediction's first derivatives, its Laplacian, and `aliasing`.
    """
    residual = regression.residual
    patterns = concat_channels(
        convolve(highpass - residual, DERIVATIVES), _compute_highpass(aliasing, resampler)
    )
    squares = concat_channels(highpass * highpass, residual * residual)
    moments = resampler.blur(
        concat_channels(squares, squares, patterns * residual, patterns * patterns), _WIDE_SIGMA
    )
    energies, covariances, pattern_energies = split_channels(moments, 4)
    energy, residual_energy, *_ = split_channels(energies + _ENERGY_FLOOR)
    narrow_energy, narrow_residual_energy = split_channels(
        resampler.blur(squares, _NARROW_SIGMA) + _ENERGY_FLOOR
    )
    contrast = ops.sqrt(energy + narrow_energy) * (4 / _HIGHPASS_GAIN)
    correlations = covariances * ops.rsqrt((pattern_energies + _ENERGY_FLOOR) * residual_energy)
    unexplained_fractions = concat_channels(
        residual_energy / (energy + residual_energy),
        narrow_residual_energy / (energy + narrow_energy),
    )
    return contrast, [
        2.0 * correlations,
        2.0 * ops.sqrt(unexplained_fractions),
        2.0 * narrow_energy / (energy + narrow_energy) - 1.0,
        2.0 * regression.linear_weight - 1.0,
        contrast / (contrast + 0.02),
    ]


def _compute_local_extrema(
    target: Tensor, contrast_blocks: Tensor, resampler: Resampler
) -> tuple[list[Tensor], Tensor]:
    """Return the 3x3 maximum and minimum, and a discontinuity weight in [0, 1], as block images."""
    maximum = resampler.upsample(ops.max_pool(target, 3, 1, "same"), cubic=False)
    minimum = -resampler.upsample(ops.max_pool(-target, 3, 1, "same"), cubic=False)
    # A ramp has a range but no contrast. Its weight is 0, so it does not copy the guide's texture.
    return [maximum, minimum], ops.minimum(5.0 * contrast_blocks / (maximum - minimum + 1e-4), 1.0)


@register_serializable
class UpscalePrior(PixelLayer):
    """Computes an initial estimate of the upsampled target, by local regression on the guide.

    It has no weights.

    Args:
        scale: The guide's size over the target's.
        plateaus: Add two corrections toward the local maximum and minimum, so that the decoder
            can assign a pixel to either side of a depth discontinuity.
        bilateral: Add two corrections toward joint bilateral upsamplings, which suit a target
            with nearest-neighbor sampling. It needs `scale` >= 4.
        radius: The maximum radius of Gaussian windows in target pixels, or None. LiteRT has a
            much faster kernel for radii up to 4.

    Inputs:
        `[target, guide]`: (N, h, w, 1), and either an sRGB image, (N, H, W, 3), or the output of
        `GuideEvidence` for it.

    Outputs:
        A dictionary at one pixel for each 4x4 block, (N, H/4, W/4, channels).
        estimate: The initial estimate as a block image, 16 channels.
        corrections: A list of block images that `GainDecoder` adds with per-pixel gains. The
            first is the local contrast.
        target, guide: The two inputs of the stages, in units of local contrast.
    """

    def __init__(
        self,
        scale: int,
        plateaus: bool = False,
        bilateral: bool = False,
        radius: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale, self.plateaus, self.bilateral, self.radius = scale, plateaus, bilateral, radius

    def call(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        target, guide = inputs
        scale, resampler = self.scale, Resampler(target, self.scale, self.radius)
        if not isinstance(guide, dict):
            guide = _compute_guide_features(guide, scale, self.bilateral, self.radius)
        guide_bands = _get_numbered_entries(guide, "band")
        highpass = _compute_highpass(target, resampler)
        upsampled = resampler.upsample(resampler.deconvolve(target))
        regression = _regress_on_guide(highpass, guide, resampler)
        wide, narrow = regression.wide, regression.narrow
        aliasing = resampler.downsample_box(wide)
        contrast, residual_statistics = _compute_residual_statistics(
            highpass, regression, aliasing, resampler
        )
        statistics = concat_channels(*residual_statistics, guide["statistics"])

        contrast_blocks = resampler.upsample(contrast, cubic=False)
        band = upsampled - resampler.upsample(resampler.blur(target, _BAND_SIGMA))
        upsampled_residual = resampler.upsample(regression.residual * (3 / _HIGHPASS_GAIN))
        estimate = upsampled + wide + narrow
        corrections = [
            contrast_blocks,
            wide,
            narrow,
            upsampled_residual,
            resampler.upsample(aliasing),
            guide_bands[0] * contrast_blocks,
        ]
        target_features = [
            band / contrast_blocks,
            upsampled_residual / contrast_blocks,
            change_spacing(statistics, scale, BLOCK_SIZE),
        ]
        discontinuity_weight: Tensor = 1.0
        if self.plateaus:
            extrema, discontinuity_weight = _compute_local_extrema(
                target, contrast_blocks, resampler
            )
            corrections += [discontinuity_weight * (extremum - estimate) for extremum in extrema]
            target_features += [
                correction / (2.0 * contrast_blocks) for correction in corrections[-2:]
            ]
        else:
            corrections.append(filter_to_blocks(depth_to_space(wide, BLOCK_SIZE), DERIVATIVES))
        guide_features = [wide / contrast_blocks, narrow / contrast_blocks, *guide_bands]
        if self.bilateral:
            bilateral_means, color_similarity = _apply_joint_bilateral(
                target, guide["colours"], _get_numbered_entries(guide, "cells"), resampler
            )
            corrections += [discontinuity_weight * (mean - estimate) for mean in bilateral_means]
            guide_features += [
                *(correction / (2.0 * contrast_blocks) for correction in corrections[-2:]),
                2.0 * color_similarity - 1.0,
            ]
        return {
            "estimate": estimate,
            "corrections": corrections,
            "target": concat_channels(*target_features),
            "guide": concat_channels(*guide_features),
        }

    def compute_output_spec(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        def make_static_spec(name: str, image: Tensor) -> Tensor:
            size, channels = _TRACE_SIZE, image.shape[-1]
            if name == "guide":
                size *= self.scale
            elif channels == BLOCK_AREA:
                size = size * self.scale // BLOCK_SIZE
            return keras.KerasTensor((1, size, size, channels))

        target, guide = inputs
        if isinstance(guide, dict):
            guide = {name: make_static_spec(name, image) for name, image in guide.items()}
        else:
            guide = make_static_spec("guide", guide)
        return _make_dynamic_specs(
            super().compute_output_spec([make_static_spec("target", target), guide]), target
        )


@register_serializable
class GainDecoder(PixelLayer):
    """Decodes codes into a gain for each pixel of each correction, and adds the corrections.

    One correction is the local contrast itself, so its gain is the paper's synthesis from codes.

    Args:
        keep_cells: Return the block image instead of the full-resolution image.

    Inputs:
        `[codes, estimate, corrections]`: (N, H/4, W/4, atoms); a block image of one gray plane or
        three opponent planes, (N, H/4, W/4, 16 or 48); and one block image or a list of them, each
        with a multiple of the estimate's channel count.

    Outputs:
        The grayscale or RGB image, (N, H, W, 1 or 3). With `keep_cells`, the shape of `estimate`.
    """

    def __init__(self, keep_cells: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_cells = keep_cells

    def build(self, input_shape: list[Any]) -> None:
        codes, _, corrections = input_shape
        channel_counts = keras.tree.flatten(
            keras.tree.map_shape_structure(lambda shape: shape[-1], [corrections])
        )
        self.gains = self.make_convolution(
            "gains",
            1,
            2 * codes[-1],
            sum(channel_counts),
            kernel_initializer=make_kernel_initializer(1e-3),
        )

    def call(self, inputs: list[Any]) -> Tensor:
        codes, restored, *corrections = keras.tree.flatten(inputs)
        features, channels, stop = concat_channels(codes, ops.abs(codes)), restored.shape[-1], 0
        for correction in corrections:  # The loop avoids concatenating the corrections.
            channel_slice = slice(stop, stop := stop + correction.shape[-1])
            with keras.name_scope("gains"):
                gains = self.gains.convolution_op(features, self.gains.kernel[..., channel_slice])
                gains = gains + self.gains.bias[channel_slice]
            terms, correction_count = gains * correction, correction.shape[-1] // channels
            if correction_count > 1:
                terms = apply_conv1x1(terms, np.tile(np.eye(channels), (correction_count, 1)))
            restored = restored + terms
        return restored if self.keep_cells else blocks_to_image(restored)
