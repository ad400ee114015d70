"""Quantization-aware training for the full-int8 export. It requires the `qat` extra."""

import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_mmunfold.errors import InputError
from keras_mmunfold.layers.base import Tensor, list_convolutions

_LEGACY_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


def _import_quantizers() -> Any:
    """Import tensorflow-model-optimization without letting it switch `tf.keras` to Keras 2."""
    previous_value = os.environ.get(_LEGACY_KERAS_VARIABLE)
    _ = tf.keras.Model  # Resolve TensorFlow's lazy module to the user's Keras first.
    try:
        import tensorflow_model_optimization as optimization
    except ImportError as error:
        raise InputError('quantization_aware needs the extra: pip install ".[qat]"') from error
    finally:
        os.environ.pop(_LEGACY_KERAS_VARIABLE, None)
        if previous_value is not None:
            os.environ[_LEGACY_KERAS_VARIABLE] = previous_value
    return optimization.quantization.keras.quantizers


def _build_fake_quantizer(quantizer: Any, name: str) -> Callable[[Tensor], Tensor]:
    """Bind `quantizer` to range variables. Each batch overwrites them, so they are not saved."""
    # The per-axis length is dynamic, because a layer may convolve with a slice of its kernel.
    rank = int(quantizer.per_axis)
    ranges = {
        key: tf.Variable(
            tf.zeros([1] * rank),
            shape=[None] * rank,
            trainable=False,
            name=name,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            synchronization=tf.VariableSynchronization.ON_READ,
        )
        for key in ("min_var", "max_var")
    }
    return lambda values: quantizer(values, True, ranges)


def enable_fake_quantization(model: keras.Model) -> None:
    """Make every learned convolution quantize its input, kernel and output to 8 bits.

    Args:
        model: The model to modify in place.

    Raises:
        InputError: If tensorflow-model-optimization is not installed.
    """
    quantizer_class = _import_quantizers().LastValueQuantizer
    kernel_quantizer = quantizer_class(8, per_axis=True, symmetric=True, narrow_range=True)
    activation_quantizer = quantizer_class(8, per_axis=False, symmetric=False, narrow_range=False)

    def wrap_convolution(layer: Any) -> None:
        convolve = layer.convolution_op
        quantize_input = _build_fake_quantizer(activation_quantizer, layer.name)
        quantize_output = _build_fake_quantizer(activation_quantizer, layer.name)
        quantize_kernel = _build_fake_quantizer(kernel_quantizer, layer.name)
        layer.convolution_op = lambda inputs, kernel: quantize_output(
            convolve(quantize_input(inputs), quantize_kernel(tf.convert_to_tensor(kernel)))
        )

    for layer in list_convolutions(model):
        wrap_convolution(layer)
