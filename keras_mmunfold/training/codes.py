"""Section V-B of the paper: training the encoder alone on the sparse codes from Algorithm 1."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mmunfold.layers.base import Tensor
from keras_mmunfold.models.published import PublishedDenoiser
from keras_mmunfold.solvers.coupled_coder import code_images

# The initial threshold `mu`, in code units. At the paper's 0.2 almost every unit starts inactive.
_INITIAL_THRESHOLD = 1e-3


def sparse_loss(wanted: Tensor, predicted: Tensor) -> Tensor:
    """Compute equation (31): half the squared error of the sparse codes.

    Args:
        wanted: The expected codes A and B, concatenated to shape (batch, height, width, 2 * atoms).
        predicted: The encoder's output, of the same shape.

    Returns:
        The loss of each image, of shape (batch,).
    """
    return 0.5 * ops.sum(ops.square(wanted - predicted), axis=(1, 2, 3))


def train_encoder(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]],
    dictionaries: tuple[np.ndarray, np.ndarray],
    stages: int = 3,
    epochs: int = 100,
    learning_rate: float = 1e-3,
    **solver_settings: Any,
) -> keras.Model:
    """Train the published encoder to predict the codes that Algorithm 1 computes.

    Args:
        pairs: `(target, guide)` images of shape (height, width, channels), equal across pairs.
        dictionaries: The target's and the guide's filters, of shape (size, size, atoms, channels).
        stages: The number of unfolded iterations.
        epochs: The number of passes over `pairs`.
        learning_rate: Adam's step size.
        **solver_settings: Passed to `solvers.coupled_coder.code_images`.

    Returns:
        A model that maps "target" and "guide" to the codes A and B, concatenated along the last
        axis. Its `history` attribute holds the training loss.
    """
    solutions = [code_images(*pair, dictionaries, **solver_settings) for pair in pairs]
    expected = np.array([np.dstack([codes.target, codes.guide]) for codes in solutions], np.float32)
    targets, guides = (np.array(images, np.float32) for images in zip(*pairs, strict=True))
    images = {"target": targets, "guide": guides}

    filter_size, _, atom_count, _ = dictionaries[0].shape
    config = PublishedDenoiser(
        "denoise", 1, "published", atoms=(atom_count,), stages=(stages,), filter_size=filter_size
    )
    inputs = {
        name: keras.Input((None, None, batch.shape[-1]), name=name)
        for name, batch in images.items()
    }
    state = config.encode(inputs["target"], inputs["guide"], keep_guide=True)
    outputs = ops.concatenate([state["target_codes"], state["guide_codes"]], -1)
    encoder = keras.Model(inputs, outputs)
    for weight in encoder.weights:
        if weight.name == "mu":
            weight.assign([_INITIAL_THRESHOLD])
    encoder.compile(keras.optimizers.Adam(learning_rate), sparse_loss)
    encoder.fit(images, expected, batch_size=8, epochs=epochs, verbose=0)
    return encoder
