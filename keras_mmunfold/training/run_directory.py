"""The files of a training run: its checkpoint, model and history.

Only this module knows the checkpoint formats. Format 2 is the compiled model as Keras saves it,
with `run.json` added to the archive. Format 1 is an `.npz` file of a header, the weights and the
optimizer's variables.
"""

import json
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_mmunfold.errors import InputError
from keras_mmunfold.io.atomic import check_writable, create_atomic_path, write_bytes
from keras_mmunfold.io.tables import format_csv
from keras_mmunfold.training.recipe import Recipe, build_fine_tuning_recipe, parse_recipe_tables

CHECKPOINT_FORMAT = 2
_CHECKPOINT_FILENAME = "checkpoint.keras"
_FORMAT_1_FILENAME = "checkpoint.npz"
_HEADER_FILENAME = "run.json"
_MUTABLE_SETTINGS = "steps", "validate_every", "start_from"  # These may change on resuming.


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file and its header.

    Attributes:
        path: The file's location.
        recipe: The result of `Recipe.to_tables`.
        history: The rows of `RunDirectory.history`.
        data_digest: The `PatchDataset.digest` of the training images, if it was recorded.
    """

    path: Path
    recipe: dict[str, Any]
    history: list[list[float]]
    data_digest: str | None = None

    def restore_model(self, model: keras.Model) -> None:
        """Load the weights and the optimizer's state.

        Args:
            model: A compiled model whose optimizer is built.
        """
        model.load_weights(self.path)

    def write_model(self, model: keras.Model) -> None:
        """Write a model and this header to `path`.

        Args:
            model: The compiled model that is being trained.
        """
        model.save(self.path)
        header = {
            "format": CHECKPOINT_FORMAT,
            "recipe": self.recipe,
            "history": self.history,
            "data": self.data_digest,
        }
        with zipfile.ZipFile(self.path, "a") as archive:
            archive.writestr(_HEADER_FILENAME, json.dumps(header))


class _Format1Checkpoint(Checkpoint):
    @override
    def restore_model(self, model: keras.Model) -> None:
        with np.load(self.path) as archive:
            for index, variable in enumerate([*model.weights, *model.optimizer.variables]):
                variable.assign(archive[f"arr_{index}"])


def find_checkpoint(directory: Path) -> Checkpoint | None:
    """Read the header of a run's checkpoint.

    Args:
        directory: The run directory, which need not exist.

    Returns:
        The checkpoint, or None if there is none.

    Raises:
        InputError: If the checkpoint is corrupt, or its format is newer than `CHECKPOINT_FORMAT`.
    """
    candidates = directory / _CHECKPOINT_FILENAME, directory / _FORMAT_1_FILENAME
    path = next((candidate for candidate in candidates if candidate.exists()), None)
    if path is None:
        return None
    try:
        if path.name == _FORMAT_1_FILENAME:
            with np.load(path) as arrays:
                header = json.loads(str(arrays["header"]))
            return _Format1Checkpoint(path, header["recipe"], header["progress"]["history"])
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER_FILENAME))
    except Exception as error:  # NumPy and zipfile raise many unrelated exception types.
        raise InputError(f"{path} is damaged: {error}") from error
    if header["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{path} is from a later release; upgrade keras-mmunfold")
    return Checkpoint(path, header["recipe"], header["history"], header.get("data"))


def _resolve_resumed_recipe(recipe: Recipe, saved_tables: dict[str, Any]) -> Recipe | None:
    """Return the saved recipe with `recipe`'s mutable settings, or None if the two conflict."""
    mutable_settings = {name: getattr(recipe.training, name) for name in _MUTABLE_SETTINGS}
    saved = parse_recipe_tables(saved_tables).with_training(**mutable_settings)
    recipe, start_from = replace(recipe, phases=()), mutable_settings["start_from"]
    saved_start_from = saved_tables["training"].get("start_from", start_from)
    if recipe != saved and start_from and saved_start_from == start_from:
        # A run keeps the settings that it inherited from `start_from`, even if an upgrade has
        # changed that preset.
        default = build_fine_tuning_recipe(start_from).with_training(**mutable_settings)
        inherited = default.model.to_dict()
        overrides = {
            name: value
            for name, value in recipe.model.to_dict().items()
            if name in ("task", "scale") or value != inherited.get(name)
        }
        if recipe.training == default.training and recipe.variation == default.variation:
            recipe = replace(recipe, training=saved.training, variation=saved.variation)
        if overrides.items() <= saved.model.to_dict().items():
            recipe = replace(recipe, model=saved.model)
    return saved if parse_recipe_tables(recipe.to_tables()) == saved else None


class RunDirectory:
    """The output directory of a new or resumed training run.

    Every file is replaced atomically, so terminating the process never corrupts one.

    Args:
        path: The directory, which need not exist.
        recipe: The requested recipe.
        is_chief: Whether this is the chief worker. Only the chief writes to `path`.

    Attributes:
        recipe: The effective recipe, which for a resumed run derives from the checkpoint's.
        model_path: The location of `model.keras`.
        checkpoint: The checkpoint to resume from, or None for a new run.
        history: One row per validation: the step, the loss, and each source's score in dB.

    Raises:
        InputError: If `path` contains a checkpoint of a different recipe, or a model without a
            checkpoint.
    """

    def __init__(self, path: Path, recipe: Recipe, is_chief: bool = True) -> None:
        self.path, self.recipe, self.is_chief = path, recipe, is_chief
        self.model_path, self.checkpoint = path / "model.keras", find_checkpoint(path)
        self.history = [*self.checkpoint.history] if self.checkpoint else []
        self._data_digest: str | None = None
        check_writable(self.model_path)
        if self.checkpoint:
            if not (resumed_recipe := _resolve_resumed_recipe(recipe, self.checkpoint.recipe)):
                raise InputError(
                    f"{path} contains a run of another recipe; choose another output directory"
                )
            self.recipe = resumed_recipe
        elif self.model_path.exists() or (path / "model.tflite").exists():
            raise InputError(
                f"{path} contains a model but no checkpoint; choose another output directory"
            )

    @property
    def step(self) -> int:
        """The step of the latest validation, or 0."""
        return int(self.history[-1][0]) if self.history else 0

    def compute_mean_score(self, scores: list[float]) -> float:
        """Average validation scores with the sources' weights.

        Args:
            scores: One score per source, in dB.

        Returns:
            The weighted mean, in dB.
        """
        return float(np.average(scores, weights=[source.weight for source in self.recipe.sources]))

    def compute_validation_gain(self) -> float:
        """Compute the improvement in the validation score.

        Returns:
            The best later score minus the first score, in dB; infinity if there is only one score.
        """
        initial_score, *later_scores = (self.compute_mean_score(row[2:]) for row in self.history)
        return max(later_scores, default=np.inf) - initial_score

    def set_data_digest(self, digest: str) -> None:
        """Record which images the run trains on.

        Args:
            digest: The dataset's `digest`.

        Raises:
            InputError: If the checkpoint has a different digest.
        """
        if self.checkpoint and self.checkpoint.data_digest not in (None, digest):
            raise InputError(
                f"{self.path} was trained on other images; to continue with these images, "
                "choose another output directory and set start_from to this one"
            )
        self._data_digest = digest

    def save_checkpoint(self, model: keras.Model) -> None:
        """Write `checkpoint.keras`.

        Every worker must call this, because reading the model's metrics is a collective operation.

        Args:
            model: The compiled model that is being trained.
        """
        with ExitStack() as stack:
            if self.is_chief:
                path = stack.enter_context(create_atomic_path(self.path / _CHECKPOINT_FILENAME))
            else:
                path = Path(stack.enter_context(TemporaryDirectory()), _CHECKPOINT_FILENAME)
            checkpoint = Checkpoint(path, self.recipe.to_tables(), self.history, self._data_digest)
            checkpoint.write_model(model)

    def save_model(self, model: keras.Model) -> None:
        """Write `model.keras`, and delete `model.tflite`, which is then out of date.

        Args:
            model: The uncompiled float32 model.
        """
        if self.is_chief:
            with create_atomic_path(self.model_path) as temporary_path:
                model.save(temporary_path)
            (self.path / "model.tflite").unlink(missing_ok=True)

    def save_history(self) -> None:
        """Write `history` to `history.csv`, and plot it in `loss.png`."""
        if not self.is_chief:
            return
        names = [source.folder for source in self.recipe.sources]
        write_bytes(self.path / "history.csv", format_csv(["step", "loss", *names], self.history))
        steps, losses, *source_scores = np.transpose(self.history)
        figure = Figure(figsize=(9, 3.5), layout="tight")
        loss_axes, score_axes = figure.subplots(1, 2)
        loss_axes.plot(steps, losses, marker=".")
        loss_axes.set(xlabel="step", ylabel="training loss")
        lines = [
            score_axes.plot(steps, scores - scores[0], marker=".")[0] for scores in source_scores
        ]
        score_axes.set(xlabel="step", ylabel="validation gain (dB)")
        for text in score_axes.legend(lines, names).get_texts():
            text.set_parse_math(False)
        figure.savefig(buffer := BytesIO(), format="png", dpi=90)
        write_bytes(self.path / "loss.png", buffer.getvalue())
