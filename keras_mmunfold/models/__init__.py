"""The architectures, and the Keras model that holds any of them."""

from keras_mmunfold.models.base import ConfiguredModel, configure_model, load_model, read_config
from keras_mmunfold.models.config import ModelConfig

RestorationModel = FusionModel = ConfiguredModel

__all__ = [
    "ConfiguredModel",
    "FusionModel",
    "ModelConfig",
    "RestorationModel",
    "configure_model",
    "load_model",
    "read_config",
]
