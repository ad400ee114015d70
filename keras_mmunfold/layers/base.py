"""The base classes and type aliases of all layers, and traversal of nested layers."""

from collections.abc import Iterator
from inspect import signature
from typing import Any

import keras

type Tensor = Any  # A tensor of the active Keras backend.
type Shape = tuple[Any, ...]

register_serializable = keras.saving.register_keras_serializable("keras_mmunfold")


class Layer(keras.layers.Layer):
    """A layer whose config holds every `__init__` argument, read from the attribute of that name.

    The config includes defaults, so changing a default does not change a stored model.
    """

    def __init__(self, **kwargs: Any) -> None:  # Hides Keras's own arguments from `get_config`.
        super().__init__(**kwargs)

    def get_config(self) -> dict[str, Any]:
        names = signature(type(self).__init__).parameters.keys() - {"self", "kwargs"}
        return super().get_config() | {name: getattr(self, name) for name in sorted(names)}

    def make_convolution(
        self, name: str, kernel_size: int, input_channels: int, output_channels: int, **kwargs: Any
    ) -> Any:
        """Create a trainable convolution with this layer's dtype policy.

        Args:
            name: The name of the sublayer.
            kernel_size: The height and width of the kernel, in pixels.
            input_channels: The channel count that the kernel is built for.
            output_channels: The number of filters.
            **kwargs: Further arguments of `keras.layers.Conv2D`.

        Returns:
            A `keras.layers.Conv2D` that is already built.
        """
        layer = keras.layers.Conv2D(
            output_channels, kernel_size, name=name, dtype=self.dtype_policy, **kwargs
        )
        layer.build((None, None, None, input_channels))
        return layer


class PixelLayer(Layer):
    """A layer that processes pixel values, in float32 regardless of the global dtype policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)


def make_kernel_initializer(variance_gain: float) -> keras.initializers.Initializer:
    """Create a random initializer for a convolution kernel.

    Args:
        variance_gain: The expected ratio of the output variance to the input variance.

    Returns:
        A fan-in variance scaling initializer.
    """
    return keras.initializers.VarianceScaling(variance_gain)


def iterate_sublayers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Traverse nested layers depth first.

    Args:
        layer: A model, or a layer that holds sublayers in public attributes or in lists there.

    Yields:
        Every sublayer in pre-order, once for each reference to it.
    """
    attributes = [value for name, value in vars(layer).items() if not name.startswith("_")]
    members = [
        member for value in attributes for member in (value if isinstance(value, list) else [value])
    ]
    for sublayer in layer.layers if isinstance(layer, keras.Model) else members:
        if isinstance(sublayer, keras.Layer):
            yield sublayer
            yield from iterate_sublayers(sublayer)


def list_convolutions(model: keras.Model) -> list[keras.layers.Conv2D]:
    """List the trainable convolutions of a model.

    Args:
        model: The model to search, at any depth.

    Returns:
        The `Conv2D` layers in traversal order, without duplicates.
    """
    unique_layers = dict.fromkeys(iterate_sublayers(model))
    return [layer for layer in unique_layers if isinstance(layer, keras.layers.Conv2D)]
