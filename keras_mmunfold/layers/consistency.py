"""Layers that use the forward model H: MTF compensation, and data consistency with H x = y."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.image.resampling import PSF
from keras_mmunfold.layers.base import (
    PixelLayer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.filters import (
    BLOCK_AREA,
    DERIVATIVES,
    apply_conv1x1,
    average_blocks,
    blocks_to_image,
    change_spacing,
    convolve,
    filter_to_blocks,
    make_ones_like,
    split_channels,
)
from keras_mmunfold.layers.resampling import Resampler
from keras_mmunfold.operators.downsampling import AxisDownsampling

_MTF_STEP = 1 / 64  # The spacing of the compensation table, in MTF at the Nyquist frequency.
_MIN_MTF = 0.05  # Table entries below this MTF use the filter for this value.
_COMPENSATION_RADIUS = 7  # Target pixels.
_RESIDUAL_GAIN = 16.0  # The typical ratio of the local contrast to the residual H x - y.
_VARIANCE_FLOOR = 0.01  # The minimum variance of a pixel in the weighted projection.
# A residual of 1 / this times the local contrast halves the projection, as a sign that H is wrong.
_MISMATCH_GAIN = 4.0


def _make_compensation_taps(mtf_at_nyquist: float, scale: int) -> np.ndarray:
    """Return one row of bicubic downsampling times the pseudo-inverse for a Gaussian PSF."""
    radius = _COMPENSATION_RADIUS
    sample_count = 4 * radius + 1
    gaussian, bicubic = (
        AxisDownsampling(psf, (scale - 1) / 2, scale, sample_count, sample_count * scale)
        for psf in (PSF("gaussian", mtf_at_nyquist), PSF())
    )
    return (bicubic.forward @ gaussian.pseudo_inverse)[2 * radius, radius:-radius]


@register_serializable
class Lens(PixelLayer):
    """MTF compensation: converts samples of a Gaussian PSF to those of Pillow's bicubic kernel.

    Args:
        scale: The guide's size over the target's.

    Inputs:
        target: (N, h, w, 1).
        blur: Optional, (N, 1, 1, 1). The MTF at the target's Nyquist frequency, from 0.05 to 1.
            With None or 0, the target is unchanged.

    Outputs:
        The compensated target, (N, h, w, 1).
    """

    def __init__(self, scale: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale

    def call(self, target: Tensor, blur: Tensor = None) -> Tensor:
        if blur is None:
            return target
        radius = _COMPENSATION_RADIUS
        knots = np.arange(1, 1 / _MTF_STEP + 1) * _MTF_STEP
        table = np.array(
            [_make_compensation_taps(max(knot, _MIN_MTF), self.scale) for knot in knots]
        )
        interpolation_weights = ops.relu(1.0 - ops.abs(blur - np.float32(knots)) / _MTF_STEP)
        taps = apply_conv1x1(interpolation_weights, table[:, radius + 1 :])
        # The filter is symmetric: each tap weights the differences between a sample and its two
        # neighbors at that distance.
        identity = np.eye(2 * radius + 1)
        neighbor_pairs = (identity + identity[::-1])[:, radius + 1 :]
        ones = make_ones_like(target)
        for kernel in (neighbor_pairs[:, None, None], neighbor_pairs[None, :, None]):
            differences = convolve(target, kernel) - target * convolve(ones, kernel)
            target = target + apply_conv1x1(differences * taps, np.ones((radius, 1)))
        return target

    def compute_output_shape(self, target_shape: Shape) -> Shape:
        return target_shape


@register_serializable
class MeasuredMultiplier(PixelLayer):
    """Initializes a stage's multiplier from the residual of the constraint H(D * A) = Y.

    The residual passes through a learned filter, which is initialized to zero.

    Args:
        scale: The guide's size over the target's.
        channels: The channel count of the multiplier.

    Inputs:
        `[decoded, target, contrast]`: the image D * A that the current codes give, (N, H, W, 1);
        Y, (N, h, w, 1); and the local contrast as a block image, (N, H/4, W/4, 16).

    Outputs:
        The multiplier, (N, H/4, W/4, channels).
    """

    def __init__(self, scale: int, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.channels = scale, channels

    def build(self, input_shape: list[Shape]) -> None:
        options = {"padding": "same", "use_bias": False, "kernel_initializer": "zeros"}
        self.spread = self.make_convolution("spread", 3, 1, self.channels, **options)

    def call(self, inputs: list[Tensor]) -> Tensor:
        decoded, target, contrast = inputs
        residual = Resampler(target, self.scale).downsample(decoded) - target
        residual = change_spacing(residual, self.scale, BLOCK_SIZE)
        normalized_residual = _RESIDUAL_GAIN * residual / average_blocks(contrast)
        return self.spread(ops.clip(normalized_residual, -4.0, 4.0))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (input_shape[0][0], None, None, self.channels)


@register_serializable
class WeightedProjection(PixelLayer):
    """Iterates x <- x + V H' (y - H x) / |H| V, where the codes give each pixel's variance V.

    An unweighted projection would distribute the residual at a depth discontinuity over the
    adjacent surfaces. This one moves the discontinuity. The codes also give a confidence in H,
    which is bicubic downsampling, because a sensor may have a different PSF.

    Args:
        scale: The guide's size over the target's, at least 4.
        steps: The number of iterations. Each has a learned step size.

    Inputs:
        `[codes, decoded, target, contrast]`: (N, H/4, W/4, atoms); x, (N, H, W, 1);
        y, (N, h, w, 1); and the local contrast as a block image, (N, H/4, W/4, 16).

    Outputs:
        The projected image, (N, H, W, 1).
    """

    def __init__(self, scale: int, steps: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.steps = scale, steps

    def build(self, input_shape: list[Shape]) -> None:
        options = {"kernel_initializer": make_kernel_initializer(1e-2)}
        options["bias_initializer"] = keras.initializers.Constant(0.5)
        self.weighting = self.make_convolution(
            "weighting", 1, input_shape[0][-1], 4 * BLOCK_AREA, **options
        )
        self.lengths = self.add_weight(name="lengths", shape=(self.steps,), initializer="ones")

    def call(self, inputs: list[Tensor]) -> Tensor:
        codes, decoded, target, contrast = inputs
        resampler = Resampler(target, self.scale)
        base_deviation, slope_gain, confidence, mismatch_gain = split_channels(
            self.weighting(codes), BLOCK_AREA
        )
        kernel = np.concatenate([DERIVATIVES[..., :2], np.zeros((3, 3, 1, 1))], -1)
        kernel[1, 1, 0, 2] = 1  # The third filter is the identity.
        x_slope, y_slope, estimate = split_channels(filter_to_blocks(decoded, kernel), BLOCK_AREA)
        # Zero padding creates a false slope at the border.
        valid_count = filter_to_blocks(make_ones_like(decoded), np.ones((3, 3, 1, 1)))
        interior_mask = ops.relu(valid_count - 8.0)
        slope = interior_mask * ops.minimum((ops.abs(x_slope) + ops.abs(y_slope)) / contrast, 4.0)
        variance = (
            base_deviation * base_deviation + ops.square(2.0 * slope_gain * slope) + _VARIANCE_FLOOR
        )
        normalizer = resampler.downsample_blocks(variance, absolute_taps=True)
        initial_residual = target - resampler.downsample_blocks(estimate)
        residual_level = resampler.blur(ops.abs(initial_residual), 1.0)
        mismatch = mismatch_gain * resampler.upsample(residual_level, cubic=False) / contrast
        correction, residual = 0.0, initial_residual
        for step in range(self.steps):
            if step:
                residual = initial_residual - resampler.downsample_blocks(correction)
            correction = correction + variance * resampler.upsample(
                self.lengths[step] * residual / normalizer
            )
        return blocks_to_image(
            estimate + correction * confidence / (1.0 + ops.square(_MISMATCH_GAIN * mismatch))
        )

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[1]
