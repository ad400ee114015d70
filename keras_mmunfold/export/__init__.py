"""Exporting a model for TFLite or TF Serving."""

from keras_mmunfold.export.saved_model import export_saved_model
from keras_mmunfold.export.signature import Report
from keras_mmunfold.export.tflite import export_tflite

__all__ = ["Report", "export_saved_model", "export_tflite"]
