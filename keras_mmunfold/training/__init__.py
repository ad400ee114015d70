"""Losses, metrics and an optimizer for `compile`, and the implementation of `mmunfold train`."""

from keras_mmunfold.training import losses, metrics
from keras_mmunfold.training.optimizer import KernelMuon, Trapezoid

__all__ = ["KernelMuon", "Trapezoid", "losses", "metrics"]
