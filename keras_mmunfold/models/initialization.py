"""Initial weights: a linear detail transfer, or a warm start from another model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.layers.ccsc import CCSCStage
from keras_mmunfold.models.base import ConfiguredModel
from keras_mmunfold.models.config import ModelConfig
from keras_mmunfold.models.published import PublishedUpscaler

_DETAIL_GAIN = (
    0.25  # Keeps the guide's detail below the target's brightness, so that LeSITA passes it.
)


def initialize_detail_transfer(model: ConfiguredModel, seed: int) -> None:
    """Set the weights so that the output is about the target plus the guide's fine detail.

    The guide reaches the target's codes only through LeSITA. With a large threshold and a positive
    input, LeSITA returns the positive part of its side; with a negative input, the negative part.
    So stage two copies each band of the guide as a pair of atoms, and the last adds the target.
    With the paper's random initialization, almost every unit starts in LeSITA's dead zone.

    Args:
        model: A published upscaler, which is modified in place.
        seed: The seed of the random kernels.

    Raises:
        InputError: `model` has another architecture, or fewer than three stages.
    """
    config = model.config
    if not isinstance(config, PublishedUpscaler) or config.stages[0] < 3:
        raise InputError(
            'initialisation "detail" requires a published upscaler with at least three stages'
        )
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(
            np.full(weight.shape, 1e-4)
            if weight.name == "mu"
            else rng.normal(0, 1e-4, weight.shape)
        )
    stages: list[Any] = [layer for layer in model.layers if isinstance(layer, CCSCStage)]
    first, second, *_, last = stages
    size, pair_count = first.filter_size, (first.atoms - 2) // 2
    impulse = np.pad([[1.0]], size // 2)

    def make_gaussian(sigma: float) -> np.ndarray:
        taps = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
        return np.outer(taps, taps) / taps.sum() ** 2

    def add_kernel(layer: keras.layers.Layer, source: int, atom: int, taps: np.ndarray) -> None:
        kernel = layer.kernel.numpy()
        kernel[:, :, source, atom] += taps
        layer.kernel.assign(kernel)

    decoder = model.get_layer("decoder")
    for pair in range(pair_count):
        band = (
            impulse - make_gaussian(1.8) if pair == 0 else rng.normal(0, 0.7 / size, impulse.shape)
        )
        for atom, sign in ((2 * pair + 2, 1), (2 * pair + 3, -1)):
            add_kernel(first.guide_update.R, 0, atom, -_DETAIL_GAIN * (band - band.mean()))
            add_kernel(second.target_update.R, 0, atom, -sign * make_gaussian(1.0))
            add_kernel(decoder, atom, 0, impulse * (pair == 0) * 0.7 / _DETAIL_GAIN)
    second.target_update.shrink.mu.assign([0.6])
    add_kernel(last.target_update.R, 0, 0, -impulse)
    add_kernel(decoder, 0, 0, impulse)


_LAYER_MISMATCH_MESSAGE = "start_from names a model with other layers than [model] specifies"


def _iterate_width_changes(
    config: ModelConfig, target_config: ModelConfig
) -> Iterator[tuple[ModelConfig, int, int]]:
    """Change one width at a time, and yield the config with the old and the new width."""
    for name in (name for name in target_config.widths if name in config.widths):
        widths, requested = (
            np.array(getattr(candidate, name)) for candidate in (config, target_config)
        )
        for level, (old, new) in enumerate(zip(widths.flat, requested.flat, strict=False)):
            if old and new and new != old:
                widths.flat[level] = new
                config = replace(config, **{name: widths.tolist()})
                yield config, old, new


def _resize_weight(weight: np.ndarray, initial: np.ndarray, old: int, new: int) -> np.ndarray:
    """A resized axis is a concatenation of groups of `old` channels. Copy each group's start."""
    changed = np.not_equal(weight.shape, initial.shape)

    def mask_shared_channels(array: np.ndarray, width: int) -> list[np.ndarray]:
        axes = zip(array.shape, changed, strict=True)
        return [(np.arange(size) % width < min(old, new)) | ~differs for size, differs in axes]

    masks = mask_shared_channels(initial, new)
    if initial.ndim > 1:  # Zero input weights make an added channel a no-op.
        initial[..., ~masks[-2], :] = 0
    initial[np.ix_(*masks)] = weight[np.ix_(*mask_shared_channels(weight, old))]
    return initial


def _get_weights_by_layer(model: ConfiguredModel) -> dict[tuple[str, int], np.ndarray]:
    return {
        (layer.name, index): weight
        for layer in model.layers
        for index, weight in enumerate(layer.get_weights())
    }


def copy_weights(source: ConfiguredModel, destination: ConfiguredModel) -> None:
    """Warm-start a model.

    Args:
        source: The trained model.
        destination: The model to modify. It may differ in scale, `widths` and `additions`.

    Raises:
        InputError: The two have otherwise different layers.
    """
    old, new, target_config = (
        _get_weights_by_layer(source),
        _get_weights_by_layer(destination),
        destination.config,
    )
    for config, before, after in _iterate_width_changes(source.config, target_config):
        initial = _get_weights_by_layer(ConfiguredModel(config))
        old = {
            key: _resize_weight(weight, initial[key], before, after) for key, weight in old.items()
        }
    adds_layers = any(
        getattr(target_config, n) and not getattr(source.config, n, None)
        for n in target_config.additions
    )
    if old.keys() - new.keys() or (new.keys() - old.keys() and not adds_layers):
        raise InputError(_LAYER_MISMATCH_MESSAGE)
    for key, weight in old.items():
        source_shape, target_shape = weight.shape, new[key].shape
        if source_shape != target_shape:
            if (
                not adds_layers
                or source_shape[:-2] != target_shape[:-2]
                or min(np.subtract(target_shape, source_shape)) < 0
            ):
                raise InputError(_LAYER_MISMATCH_MESSAGE)
            weight = np.pad(
                weight, [(0, extra) for extra in np.subtract(target_shape, source_shape)]
            )
        new[key] = weight  # Added channels start with no effect.
    for layer in destination.layers:
        layer.set_weights([new[layer.name, index] for index in range(len(layer.weights))])
