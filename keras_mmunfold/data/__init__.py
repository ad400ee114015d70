"""tf.data pipelines of degraded patches, built from directories of clean images."""

from keras_mmunfold.data.augmentation import Variation
from keras_mmunfold.data.pipeline import batches, from_folder, patch_source
from keras_mmunfold.data.sources import Source

__all__ = ["Source", "Variation", "batches", "from_folder", "patch_source"]
