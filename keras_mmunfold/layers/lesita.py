"""LeSITA, the proximal operator that couples two sets of sparse codes."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_mmunfold.layers.base import Layer, Shape, Tensor, register_serializable


def _sum_broadcast_axes(gradient: Tensor, operand: Tensor) -> Tensor:
    """Reduce `gradient` to the shape of an `operand` of equal rank that was broadcast."""
    axes = [axis for axis, size in enumerate(operand.shape) if size == 1]
    return ops.sum(gradient, axis=axes, keepdims=True) if axes else gradient


@ops.custom_gradient
def _lesita(codes: Tensor, side: Tensor, max_step: Tensor) -> tuple[Tensor, Callable[..., Any]]:
    """Return LeSITA for `max_step` = 2 * threshold, and its gradient function."""
    # The penalty is constant between 0 and `side`. Move toward that interval by at most `max_step`.
    projection = ops.maximum(ops.minimum(codes, side), ops.minimum(ops.maximum(codes, side), 0.0))
    result = ops.maximum(ops.minimum(projection, codes + max_step), codes - max_step)

    def compute_gradients(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        upstream = args[0] if upstream is None else upstream
        # Signs serve as masks: they are several times faster than comparisons and casts.
        saturation_sign = ops.sign(projection - result)
        projected_gradient = upstream * ops.abs(ops.sign(projection - codes) - saturation_sign)
        step_gradient = _sum_broadcast_axes(upstream * saturation_sign, max_step)
        return (
            upstream - projected_gradient,
            projected_gradient * ops.abs(ops.sign(projection)),
            step_gradient,
        )

    return result, compute_gradients


@ops.custom_gradient
def _lesita_non_negative(
    codes: Tensor, side: Tensor, max_step: Tensor
) -> tuple[Tensor, Callable[..., Any]]:
    """Return LeSITA of non-negative inputs, and its gradient function."""
    # With a constant `max_step` of 6, TFLite fuses this clip into the subtraction as a RELU6.
    step = ops.minimum(ops.relu(codes - side), max_step)

    def compute_gradients(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        upstream = args[0] if upstream is None else upstream
        unsaturated = upstream * ops.sign(max_step - step)
        side_gradient = unsaturated * ops.sign(step)
        step_gradient = _sum_broadcast_axes(unsaturated - upstream, max_step)
        return upstream - side_gradient, side_gradient, step_gradient

    return codes - step, compute_gradients


if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    _lesita, _lesita_non_negative = tf.function(_lesita), tf.function(_lesita_non_negative)


def _apply_shrinkage(
    codes: Tensor, side: Tensor, max_step: Tensor, non_negative: bool = False
) -> Tensor:
    """Select the operator, and expand `max_step` to the rank of `codes`."""
    if side is None:
        return codes - ops.maximum(ops.minimum(codes, max_step), 0.0 - max_step)
    for _ in range(len(codes.shape) - len(max_step.shape)):
        max_step = ops.expand_dims(max_step, 0)
    operator = _lesita_non_negative if non_negative else _lesita
    return operator(codes, ops.convert_to_tensor(side, codes.dtype), max_step)


def lesita(codes: Tensor, side: Tensor, threshold: Tensor, non_negative: bool = False) -> Tensor:
    """Apply the proximal operator of an l1 penalty with side information.

    Under TensorFlow this runs as a `tf.function` with a `tf.custom_gradient`.

    Args:
        codes: A floating-point tensor of any shape.
        side: The side information, of the same shape. None stands for zero, which gives soft
            thresholding by `2 * threshold`.
        threshold: A non-negative number or tensor that broadcasts to the shape of `codes`.
        non_negative: Compute `codes - clip(codes - side, 0, 2 * threshold)`, which takes half as
            many operations and is equal wherever `codes` and `side` are non-negative.

    Returns:
        The minimizer over v of (v - codes)^2 / 2 + threshold * (|v| + |v - side|), elementwise,
        with the shape and dtype of `codes`.
    """
    codes = ops.convert_to_tensor(codes)
    return _apply_shrinkage(
        codes, side, 2.0 * ops.convert_to_tensor(threshold, codes.dtype), non_negative
    )


@register_serializable
class LeSITA(Layer):
    """`lesita` with a learned threshold.

    Args:
        threshold: The initial value of the threshold mu.
        per_atom: Learn one threshold for each channel instead of a single one.
        adaptive: Use the threshold `relu(mu + W1 |codes| + W2 |side|)` at each pixel, which is
            reweighted l1 with learned weights.

    Inputs:
        `[codes, side]`, both (N, H, W, atoms), or `[codes]` for soft thresholding. Without
        `adaptive`, any rank is accepted.

    Outputs:
        The thresholded codes, of the same shape.

    Raises:
        ValueError: `threshold` is negative.
    """

    def __init__(
        self, threshold: float = 0.2, per_atom: bool = False, adaptive: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if threshold < 0:
            raise ValueError(f"threshold must be non-negative, got {threshold}")
        self.threshold, self.per_atom, self.adaptive = threshold, per_atom, adaptive

    def build(self, input_shape: list[Shape]) -> None:
        atoms = input_shape[0][-1]
        self.mu = self.add_weight(
            name="mu",
            shape=(atoms if self.per_atom else 1,),
            initializer=keras.initializers.Constant(self.threshold),
        )
        if self.adaptive:
            self.reweighting = [
                self.add_weight(
                    name=name,
                    shape=(1, 1, atoms, atoms),
                    initializer=keras.initializers.VarianceScaling(0.15),
                )
                for name in ("W1", "W2")[: len(input_shape)]
            ]

    def call(self, inputs: list[Tensor]) -> Tensor:
        codes, side = (*inputs, None)[:2]
        if not self.adaptive:
            return lesita(codes, side, ops.abs(self.mu))
        max_step = 2.0 * self.mu  # Doubling the weights saves a pass over the image.
        for operand, kernel in zip(inputs, self.reweighting, strict=True):
            max_step = ops.conv(ops.abs(operand), 2.0 * kernel) + max_step
        return _apply_shrinkage(codes, side, ops.relu(max_step))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]
