"""The Muon optimizer for convolution kernels, and its learning rate schedule."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_mmunfold.layers.base import Tensor, register_serializable

_NEWTON_SCHULZ_ITERATIONS = 5
_MAX_WARMUP_STEPS = 200
_WARMUP_FRACTION, _DECAY_FRACTION = 0.1, 0.7  # Fractions of the total number of steps.


def _orthogonalize_matrix(matrix: Tensor, dtype: str) -> Tensor:
    """Move every singular value toward 1 by Newton-Schulz iteration, computed in `dtype`."""
    x = ops.cast(matrix * ops.rsqrt(ops.sum(matrix * matrix) + 1e-30), dtype)
    identity = ops.eye(matrix.shape[1], dtype=dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = ops.einsum("ij,ik->jk", x, x)
        x = ops.matmul(x, 3.4445 * identity + ops.matmul(gram, 2.0315 * gram - 4.775 * identity))
    return ops.cast(x, matrix.dtype)


@register_serializable
class KernelMuon(keras.optimizers.Optimizer):
    """Muon: updates each kernel with its orthogonalized Nesterov momentum.

    Vectors are updated with their momentum, normalized to the same RMS. This differs from
    `keras.optimizers.Muon`, which uses Adam for every convolution kernel.

    Args:
        learning_rate: A float or a schedule. An update's RMS is about `STEP_RMS` times this.
        dtype: The dtype of the orthogonalization: "float32" or "bfloat16".
        **kwargs: Passed to `keras.optimizers.Optimizer`.
    """

    MOMENTUM, STEP_RMS = 0.92, 0.2

    def __init__(self, learning_rate: Any = 1e-3, dtype: str = "float32", **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.orthogonalization_dtype = dtype

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dtype": self.orthogonalization_dtype}

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.velocities = [
            self.add_variable_from_reference(variable, "velocity") for variable in variables
        ]

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        velocity_variable = self.velocities[self._get_variable_index(variable)]
        velocity = self.MOMENTUM * velocity_variable + gradient
        self.assign(velocity_variable, velocity)
        update = gradient + self.MOMENTUM * velocity
        if len(variable.shape) > 1:
            matrix = ops.reshape(update, (-1, variable.shape[-1]))
            orthogonal_matrix = _orthogonalize_matrix(matrix, self.orthogonalization_dtype)
            update = ops.reshape(orthogonal_matrix, variable.shape)
            inverse_rms = max(matrix.shape) ** 0.5
        else:
            inverse_rms = ops.rsqrt(ops.mean(update * update) + 1e-30)
        self.assign_sub(variable, update * (learning_rate * self.STEP_RMS * inverse_rms))


@register_serializable
class Trapezoid(keras.optimizers.schedules.LearningRateSchedule):
    """A warmup-stable-decay schedule.

    The learning rate rises linearly over the first 10% of the steps (at most 200), and decays
    linearly to zero over the last 70%.

    Args:
        peak: The learning rate between warmup and decay.
        steps: The total number of training steps.
    """

    def __init__(self, peak: float, steps: int) -> None:
        self.peak, self.steps = peak, steps

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        warmup = (step + 1) / min(_MAX_WARMUP_STEPS, _WARMUP_FRACTION * self.steps)
        decay = (self.steps - step) / (_DECAY_FRACTION * self.steps)
        return self.peak * ops.minimum(ops.minimum(warmup, decay), 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps}
