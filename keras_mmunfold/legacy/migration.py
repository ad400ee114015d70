"""Migration of earlier releases' files. It does not import Keras, so a `.tflite` opens quickly.

Both `.keras` and `.tflite` files hold a description of their model:

    format 3       {"format", "manifest", "settings"}, and in a `.keras` file the graph
    formats 1, 2   "format" among the settings, which all networks shared; no graph

A model without a graph is built from its settings. Its weights are found by their layers' class
and attribute names, as in any `.keras` file, so the "fast", "published" and "jcdtl" networks keep
those.
"""

from collections.abc import Callable, Collection
from typing import Any

Table = dict[str, Any]

CLASS_NAMES = ("RestorationModel", "FusionModel")  # The model classes of formats 1 and 2.
_IGNORED_SETTINGS = ("atoms", "channels", "iterations", "coupling", "vote")
_IGNORED_IF_DISABLED = ("bilateral", "wiener", "difference")
_FAST_DEPTH_SETTINGS = ("bilateral", "feedback", "projections", "radius")


def drop_obsolete_settings(table: Table, names: Collection[str]) -> Table:
    """Remove the keys that earlier releases accepted and ignored.

    Args:
        table: A `[model]` table.
        names: The settings of its architecture.

    Returns:
        The table without those keys.
    """
    return {
        key: value
        for key, value in table.items()
        if key in names
        or not (key in _IGNORED_SETTINGS or (key in _IGNORED_IF_DISABLED and not value))
    }


def merge_model_table(start_settings: Table, table_in_file: Table) -> Table:
    """Return a recipe's `[model]` table, with defaults from its `start_from` model's settings.

    Up to 0.4.0 the depth upscaler presets were "fast" networks of three levels. A recipe written
    for those gets the compact preset's own layers, and keeps its widths for the first three levels.

    Args:
        start_settings: The settings of the `start_from` model.
        table_in_file: The recipe's `[model]` table.

    Returns:
        The merged table.
    """
    if (start_settings["task"], start_settings["architecture"]) != ("depth", "compact"):
        return start_settings | table_in_file
    table = {key: value for key, value in table_in_file.items() if key not in _FAST_DEPTH_SETTINGS}
    for key, old_value in (("architecture", "fast"), ("stages", [2, 1, 1])):
        if table.get(key) == old_value:
            del table[key]
    for key in ("atoms", "channels"):
        if isinstance(table.get(key), list) and len(table[key]) == 3:
            table[key] = table[key] + start_settings[key][3:]
    return start_settings | table


def _derive_manifest(settings: Table) -> Table:
    """Compute the manifest as releases up to 0.3.0 did."""
    task, scale, stages = settings["task"], settings["scale"], settings["stages"]
    size, multiple = settings.get("filter_size"), max(scale, 4)
    if fast := settings["architecture"] == "fast":
        multiple = max(4 << (len(stages) - 1), scale)
        stage_radius = sum(8 * count << level for level, count in enumerate(stages))
        stage_radius -= 4 * stages[-1] << (len(stages) - 1)
        reach = (size or 3) // 2 * stage_radius + max(14, scale) * (scale if scale > 1 else 4)
    elif settings["architecture"] == "jcdtl":
        reach = (size or 16) + 2 * scale
    else:
        reach = (size or 7) // 2 * 2 * stages[0] * (settings["iterations"] + 1) + 2 * scale
    return {
        "task": task,
        "inputs": ("first", "second") if task in ("focus", "exposure") else ("target", "guide"),
        "scale": scale,
        "multiple": multiple,
        "reach": reach,
        "unitless": fast and scale > 1,
    }


def migrate_description(description: Table) -> Table:
    """Convert a model's description of format 1 or 2.

    Args:
        description: The description in a `.keras` or `.tflite` file.

    Returns:
        A description with "format", "manifest" and "settings".
    """
    settings = {key: value for key, value in description.items() if key != "format"}
    return {
        "format": description["format"],
        "manifest": _derive_manifest(settings),
        "settings": settings,
    }


def restore_legacy_layers(model: Any, description: Table) -> Any:
    """Give a model that was built from old settings the layers that it was trained with.

    Args:
        model: The Keras model, which is modified in place.
        description: Its stored description.

    Returns:
        `model`.
    """
    if description["format"] == 1:  # Denoisers replicated their borders instead of reflecting them.
        for layer in model.layers:
            if hasattr(layer, "mirror"):
                layer.mirror = False
    return model


def stored_class_name[Class: type](name: str) -> Callable[[Class], Class]:
    """Return a decorator that gives a renamed layer class the `__name__` in stored models.

    Keras writes that name into a model's graph, and derives the HDF5 path of its weights from it.

    Args:
        name: The class's name in stored models.

    Returns:
        A class decorator, to apply before `register_serializable`.
    """

    def set_name(cls: Class) -> Class:
        cls.__name__ = name
        return cls

    return set_name
