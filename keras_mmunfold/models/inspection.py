"""Figures of a model's atoms and codes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from skimage.util import montage

from keras_mmunfold.layers.base import iterate_sublayers
from keras_mmunfold.layers.ccsc import CCSCStage
from keras_mmunfold.models.base import ConfiguredModel


def draw_atoms(model: ConfiguredModel) -> Figure:
    """Draw the learned filters.

    Args:
        model: A model with C-CSC stages or a transform coder.

    Returns:
        A figure with a montage of atoms for each stage and image.
    """
    atom_sets: dict[str, np.ndarray] = {}
    for layer in iterate_sublayers(model):
        atom_sets |= getattr(layer, "get_named_atoms", dict)()
    columns = min(len(atom_sets), 5) or 1
    rows = -(-len(atom_sets) // columns) or 1
    figure = Figure(figsize=(3 * columns, 3.2 * rows), layout="constrained")
    for index, (title, atoms) in enumerate(atom_sets.items()):
        scaled = atoms / (np.abs(atoms).max(axis=(1, 2), keepdims=True) + 1e-12)
        axes = figure.add_subplot(rows, columns, index + 1, title=title, xticks=[], yticks=[])
        axes.imshow(montage(scaled, fill=np.nan, padding_width=1), cmap="RdBu_r", vmin=-1, vmax=1)
    return figure


def collect_stage_codes(
    model: ConfiguredModel, images: Mapping[str, np.ndarray]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Run a model and record its codes.

    Args:
        model: A model with C-CSC stages.
        images: Its inputs by name, each height x width x channels.

    Returns:
        The target and guide codes after each stage, each height x width x atoms, by layer name.
    """
    codes: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def wrap_call(name: str, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def record_codes(inputs: Any) -> Any:
            state = call(inputs)
            if "guide_codes" in state:  # For a stage that scores two frames, keep the first.
                target_codes, guide_codes = (
                    np.asarray(state[key][0]) for key in ("target_codes", "guide_codes")
                )
                codes.setdefault(name, (target_codes, guide_codes))
            return state

        return record_codes

    stages: list[Any] = [
        layer for layer in iterate_sublayers(model) if isinstance(layer, CCSCStage)
    ]
    for stage in stages:
        stage.call = wrap_call(stage.name, stage.call)
    try:
        model({name: np.asarray(image, np.float32)[None] for name, image in images.items()})
    finally:
        for stage in stages:
            del stage.call
    return codes


def draw_codes(codes: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Draw the codes of each stage.

    Args:
        codes: The result of `collect_stage_codes`.

    Returns:
        A figure with a column for each stage: the mean magnitude of the target and of the guide
        codes, and the fraction of atoms that are equal and nonzero.
    """
    figure = Figure(figsize=(3.4 * len(codes), 9.5), layout="constrained")
    for column, (name, (target_codes, guide_codes)) in zip(
        figure.subplots(3, len(codes), squeeze=False).T, codes.items(), strict=True
    ):
        is_equal = (target_codes == guide_codes) & (target_codes != 0)
        panels = {
            f"{name}\ntarget codes, {np.mean(target_codes == 0):.0%} zero": np.abs(
                target_codes
            ).mean(axis=-1),
            f"guide codes, {np.mean(guide_codes == 0):.0%} zero": np.abs(guide_codes).mean(axis=-1),
            f"equal and not zero, {is_equal.mean():.0%}": is_equal.mean(axis=-1),
        }
        for axes, (title, plane) in zip(column, panels.items(), strict=True):
            axes.imshow(plane, cmap="magma")
            axes.set(title=title, xticks=[], yticks=[])
    return figure
