"""Deferred registration of the serializable classes, when a program first imports Keras.

`keras.saving.load_model` finds only registered classes, and inference must not import Keras.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SERIALIZABLE_PACKAGES = ("layers", "models", "training")


def _register_classes() -> None:
    for name in _SERIALIZABLE_PACKAGES:
        import_module(f"{__package__}.{name}")


class _KerasImportHook:
    """Registers the classes once Keras is imported and no related import is in progress."""

    import_depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("keras", "tensorflow") and not name.startswith(f"{__package__}."):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        exec_module = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            self.import_depth += 1
            try:
                exec_module(module)
            finally:
                self.import_depth -= 1
            if not self.import_depth and "keras" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register_classes()

        spec.loader.exec_module = execute_and_register
        return spec


def register_with_keras() -> None:
    """Register the classes now if Keras is loaded, and otherwise after it is imported."""
    if "keras" in sys.modules:
        _register_classes()
    else:
        sys.meta_path.insert(0, _KerasImportHook())
