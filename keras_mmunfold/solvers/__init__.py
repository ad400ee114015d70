"""The papers' iterative methods, in NumPy and SciPy."""

from keras_mmunfold.solvers.coupled_coder import (
    Codes,
    code_images,
    convolutional,
    dictionaries_of,
    solve,
    solve_with_side,
)
from keras_mmunfold.solvers.jcdtl import Jcdtl

__all__ = [
    "Codes",
    "Jcdtl",
    "code_images",
    "convolutional",
    "dictionaries_of",
    "solve",
    "solve_with_side",
]
