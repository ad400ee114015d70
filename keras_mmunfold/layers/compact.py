"""The fixed filters that precede the stages of a compact upscaler, and its decoder."""

from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.layers.base import (
    PixelLayer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.ccsc import COMPACT_CODE_SCALE
from keras_mmunfold.layers.filters import (
    BLOCK_AREA,
    apply_conv1x1,
    compute_local_gram,
    concat_channels,
    depth_to_space,
    filter_to_blocks,
    solve_local_ridge,
    split_channels,
    sum_products,
)
from keras_mmunfold.layers.resampling import (
    BINOMIAL_5,
    Resampler,
    apply_highpass,
    blur_replicated,
    downsample_blocks,
    resample_features,
    sum_planes,
    upsample_to_blocks,
)

_CONTRAST_FLOOR = 0.002  # Half a gray level of 255, so that flat regions have finite features.
_HALF_CONTRAST = 0.04  # The contrast that the bounded contrast features map to 0.5.
_MOMENT_GAIN = 256.0  # Keeps the products of small details above the float16 underflow.
_INITIAL_RIDGES = (3e-4, 3e-3)  # Absolute, and relative to the trace of the Gram matrix.


class _CompactFeatures(PixelLayer):
    """Computes the features that both compact upscalers share. A subclass adds two predictions."""

    def __init__(self, scale: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale

    def predict_details(self, images: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Return two block images of detail to add to `estimate`, and low-resolution features."""
        raise NotImplementedError

    def decompose_guide(self, blocks: Tensor, resampler: Resampler) -> tuple[Tensor, Tensor]:
        """Return the downsampled guide, and the residual of its upsampling as a block image."""
        downsampled = downsample_blocks(blocks, resampler)
        return downsampled, blocks - upsample_to_blocks(downsampled, self.scale)

    def call(self, inputs: list[Tensor]) -> dict[str, Any]:
        (target, guide), scale = inputs, self.scale
        resampler = Resampler(target, scale)
        guide_blocks = filter_to_blocks(guide, np.eye(3)[None, None])
        downsampled_guide, guide_residual = self.decompose_guide(guide_blocks, resampler)
        target_highpass, guide_highpass = apply_highpass(target), apply_highpass(downsampled_guide)
        estimate = upsample_to_blocks(target, scale)

        target_contrast = (
            4.0 * blur_replicated(ops.abs(target_highpass), BINOMIAL_5) + _CONTRAST_FLOOR
        )
        contrast = resample_features(target_contrast, scale, average=True)
        channels = guide_residual.shape[-1]
        guide_magnitude = apply_conv1x1(
            ops.abs(guide_residual), np.full((channels, 1), 2 / channels)
        )
        guide_contrast = blur_replicated(guide_magnitude, BINOMIAL_5) + 4 * _CONTRAST_FLOOR
        inverse_contrast, inverse_guide_contrast = 1.0 / contrast, 1.0 / guide_contrast
        normalized_residual = guide_residual * inverse_guide_contrast

        details, statistics = self.predict_details(
            {
                "resampler": resampler,
                "target": target,
                "target_highpass": target_highpass,
                "estimate": estimate,
                "guide_blocks": guide_blocks,
                "guide_residual": guide_residual,
                "guide_highpass": guide_highpass,
            }
        )
        predictions = [detail * inverse_contrast for detail in details]
        statistics = concat_channels(
            *(image / target_contrast for image in (2.0 * target_highpass, *statistics)),
            2.0 * target - 1.0,
            2.0 * downsampled_guide - 1.0,
            target_contrast / (target_contrast + _HALF_CONTRAST),
        )
        features = [
            normalized_residual,
            *predictions,
            resample_features(statistics, scale),
            resample_features(guide_highpass, scale) * (2.0 * inverse_guide_contrast),
            guide_contrast / (guide_contrast + _HALF_CONTRAST),
        ]
        if scale > BLOCK_SIZE:
            features.append(upsample_to_blocks(2.0 * target_highpass, scale) * inverse_contrast)
        return {
            "features": concat_channels(*features),
            "estimate": estimate,
            "contrast": contrast,
            "corrections": [*predictions, normalized_residual],
        }

    def compute_output_spec(self, inputs: list[Tensor]) -> dict[str, Any]:
        """Trace static sizes, since JAX and PyTorch cannot relate the inputs' unknown ones."""
        static_inputs = [
            keras.KerasTensor((1, size, size, image.shape[-1]), image.dtype)
            for image, size in zip(inputs, (16, 16 * self.scale), strict=True)
        ]
        return keras.tree.map_structure(
            lambda x: keras.KerasTensor((inputs[0].shape[0], None, None, x.shape[-1]), x.dtype),
            super().compute_output_spec(static_inputs),
        )


@register_serializable
class CompactDepthFeatures(_CompactFeatures):
    """Predicts offsets toward the maximum and the minimum of each 3x3 target neighborhood.

    Args:
        scale: The guide's size over the target's.

    Inputs:
        `[target, guide]`: (N, h, w, 1) and RGB, (N, H, W, 3).

    Outputs:
        A dictionary at one pixel for each 4x4 block, (N, H/4, W/4, channels).
        features: The input of the stages, in units of local contrast.
        estimate: The bicubic upsampling of the target, 16 channels.
        contrast: The local contrast of the target, 1 channel.
        corrections: Block images for the decoder to weight, in units of `contrast`: the two
            predictions, 16 channels each, and the guide's high-pass, 48 channels.
    """

    @override
    def predict_details(self, images: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
        target = images["target"]
        extrema = (sign * ops.max_pool(sign * target, 3, 1, "same") for sign in (1.0, -1.0))
        half_estimate = 0.5 * images["estimate"]
        return [
            upsample_to_blocks(0.5 * extremum, self.scale, "linear") - half_estimate
            for extremum in extrema
        ], []


@register_serializable
class CompactSpectralFeatures(_CompactFeatures):
    """Predicts detail by local ridge regression on the guide and on its square (near linear RGB).

    Args:
        scale: The guide's size over the target's.

    Inputs:
        `[target, guide]`: (N, h, w, 1) and RGB, (N, H, W, 3).

    Outputs:
        A dictionary at one pixel for each 4x4 block, (N, H/4, W/4, channels).
        features: The input of the stages, in units of local contrast.
        estimate: The bicubic upsampling of the target, 16 channels.
        contrast: The local contrast of the target, 1 channel.
        corrections: Block images for the decoder to weight, in units of `contrast`: the two
            predictions, 16 channels each, and the guide's high-pass, 48 channels.
    """

    def build(self, input_shape: list[Shape]) -> None:
        # A quarter of the logarithm of each regression's absolute and relative ridge.
        self.log_ridges = [
            self.add_weight(
                name=f"log_ridge_{index}",
                shape=(1,),
                initializer=keras.initializers.Constant(np.log(ridge).item() / 4),
            )
            for index, ridge in enumerate(2 * _INITIAL_RIDGES)
        ]

    def _fit_regression(
        self, index: int, response: Tensor, regressors: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the coefficients and the residual of regression `index`."""

        def average_products(*products: Tensor) -> Tensor:
            return blur_replicated(_MOMENT_GAIN * concat_channels(*products), BINOMIAL_5)

        gram = compute_local_gram(regressors, average_products)
        absolute_ridge, relative_ridge = (
            ops.exp(4.0 * log_ridge) for log_ridge in self.log_ridges[2 * index : 2 * index + 2]
        )
        ridge = absolute_ridge + relative_ridge * (gram[0] + gram[3] + gram[5])
        (coefficients,) = solve_local_ridge(
            [response], regressors, average_products, ridge, gram=gram
        )
        return concat_channels(*coefficients), response - sum_products(coefficients, regressors)

    @override
    def predict_details(self, images: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
        squared = images["guide_blocks"] * images["guide_blocks"]
        downsampled, squared_residual = self.decompose_guide(squared, images["resampler"])
        guides = [
            (images["guide_highpass"], images["guide_residual"]),
            (apply_highpass(downsampled), squared_residual),
        ]
        details, statistics = [], []
        for index, (highpass, residual) in enumerate(guides):
            regressors = split_channels(highpass)
            coefficients, fit_error = self._fit_regression(
                index, images["target_highpass"], regressors
            )
            gains = upsample_to_blocks(coefficients, self.scale, "linear")
            details.append(sum_planes(gains * residual))
            statistics += [4.0 * fit_error, 8.0 * blur_replicated(ops.abs(fit_error), BINOMIAL_5)]
        return details, statistics


@register_serializable
class CompactDecoder(PixelLayer):
    """Decodes codes into an image, then takes one back-projection step toward the target.

    The codes give each pixel a synthesized value, a gain for each correction, and the step size of
    the back-projection.

    Args:
        scale: The output's size over the target's.
        initial_gain: The gain of each one-plane correction before training.

    Inputs:
        `[codes, target, estimate, contrast, corrections]`: (N, H/4, W/4, atoms), (N, h, w, 1), and
        those outputs of `CompactDepthFeatures` or `CompactSpectralFeatures`.

    Outputs:
        The restored image, (N, H, W, 1).
    """

    def __init__(self, scale: int, initial_gain: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.initial_gain = scale, initial_gain

    def build(self, input_shape: list[Any]) -> None:
        def build_head(name: str, channels: int, bias: float = 0.0) -> Any:
            return self.make_convolution(
                name,
                1,
                input_shape[0][-1],
                channels,
                kernel_initializer=make_kernel_initializer(1e-4),
                bias_initializer=keras.initializers.Constant(bias * COMPACT_CODE_SCALE),
            )

        self.synthesis = build_head("synthesis", BLOCK_AREA)
        self.step = build_head("step", BLOCK_AREA, 0.7)
        self.gains = [
            build_head(f"gain_{index}", channels, self.initial_gain * (channels == BLOCK_AREA))
            for index, (*_, channels) in enumerate(input_shape[-1])
        ]
        self.sharpening = self.add_weight(name="sharpening", shape=(1,), initializer="ones")

    def call(self, inputs: list[Any]) -> Tensor:
        codes, target, estimate, contrast, corrections = inputs
        detail = self.synthesis(codes)
        for head, correction in zip(self.gains, corrections, strict=True):
            term = head(codes) * correction
            detail = detail + (term if term.shape[-1] == BLOCK_AREA else sum_planes(term))
        restored = estimate + detail * (contrast / COMPACT_CODE_SCALE)

        residual = target - downsample_blocks(restored, Resampler(target, self.scale))
        residual = (residual + self.sharpening * apply_highpass(residual)) / COMPACT_CODE_SCALE
        restored = restored + self.step(codes) * upsample_to_blocks(residual, self.scale)
        return depth_to_space(restored, BLOCK_SIZE)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (input_shape[0][0], None, None, 1)
