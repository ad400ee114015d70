"""Training recipes: frozen dataclasses and their TOML representation."""

import tomllib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from keras_mmunfold import tasks
from keras_mmunfold.data.augmentation import Variation
from keras_mmunfold.data.pipeline import get_dataset_class
from keras_mmunfold.data.sources import Source, convert_table
from keras_mmunfold.errors import InputError, check_choice
from keras_mmunfold.legacy.migration import merge_model_table
from keras_mmunfold.models import ModelConfig, read_config
from keras_mmunfold.training.losses import LOSSES

_PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
_NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Training:
    """A recipe's `[training]` table.

    Attributes:
        steps: The number of optimizer steps.
        batch_size: The number of examples per step, summed over all devices.
        patch_size: The patch's height and width, in output pixels.
        optimizer: "muon" for `KernelMuon`, or "adam".
        learning_rate: The peak of the `Trapezoid` schedule.
        weight_decay: The decoupled weight decay coefficient.
        loss: A key of `losses.LOSSES`.
        seed: Determines the initial weights and the sequence of examples.
        validate_every: The number of steps between validations and checkpoints.
        start_from: A preset name or model path to copy the initial weights from.
        initialisation: Without `start_from`, "random", or "detail" for weights that transfer the
            guide's high frequencies.
        quantization_aware: Whether to simulate 8-bit quantization.
        bfloat16: Whether to use mixed precision.
        keep: Whether `model.keras` holds the "best" weights on validation or the "last".
    """

    steps: _PositiveInt = 1000
    batch_size: _PositiveInt = 4
    patch_size: _PositiveInt = 96
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: _NonNegativeFloat = 1e-3
    weight_decay: _NonNegativeFloat = 0.03
    loss: str = "psnr"
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    validate_every: _PositiveInt = 250
    start_from: str | None = None
    initialisation: Literal["random", "detail"] = "random"
    quantization_aware: bool = False
    bfloat16: bool = False
    keep: Literal["best", "last"] = "best"


@dataclass(frozen=True)
class _JcdtlWeights:
    """A recipe's `[jcdtl]` table: lambda (`conditioning`), mu and gamma of JCDTL's equation (7)."""

    conditioning: Annotated[float, msgspec.Meta(gt=0)] = 2.8
    mu: _NonNegativeFloat = 2.1e-4
    gamma: _NonNegativeFloat = 4e-3


@dataclass(frozen=True)
class Recipe:
    """The complete configuration of a training run.

    Attributes:
        model: The network's configuration.
        training: The optimization settings.
        sources: The image directories, with their sampling weights.
        variation: The augmentation settings.
        jcdtl: The regularization weights, used only by JCDTL models.
        phases: Runs that precede this one. Each run starts from the previous run's model.

    Raises:
        InputError: If the loss is unknown or does not apply to the task, or `sources` is empty.
    """

    model: ModelConfig
    training: Training = field(default_factory=Training)
    sources: tuple[Source, ...] = (Source(),)
    variation: Variation = field(default_factory=Variation)
    jcdtl: _JcdtlWeights = field(default_factory=_JcdtlWeights)
    phases: tuple[Recipe, ...] = ()

    def __post_init__(self) -> None:
        loss, task = self.training.loss, self.model.task
        check_choice("loss", loss, LOSSES)
        if not set(LOSSES[loss].required_inputs) <= set(tasks.find(task).inputs):
            raise InputError(f"the loss {loss!r} does not apply to {task} models")
        if not self.sources:
            raise InputError("the recipe needs at least one [[sources]] table")

    def with_training(self, **changes: Any) -> Recipe:
        """Copy the recipe with different `[training]` settings.

        Args:
            **changes: Fields of `Training`.

        Returns:
            The validated copy. Its phases are unchanged.

        Raises:
            InputError: If a key is unknown, or a value is invalid.
        """
        training = convert_table(Training, asdict(self.training) | changes, "training")
        return replace(self, training=training)

    def to_tables(self) -> dict[str, Any]:
        """Serialize every setting except `phases`.

        Returns:
            JSON-compatible tables that `parse_recipe_tables` accepts.
        """
        return asdict(replace(self, phases=())) | {"model": self.model.to_dict()}


@dataclass(frozen=True)
class _RecipeTables:
    """The top-level structure of a recipe file, before its tables are validated."""

    model: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    sources: tuple[dict[str, Any], ...] = ({},)
    variation: dict[str, Any] = field(default_factory=dict)
    jcdtl: dict[str, Any] = field(default_factory=dict)
    phases: tuple[dict[str, Any], ...] = ()


def parse_recipe_tables(document: dict[str, Any]) -> Recipe:
    """Validate and convert the tables of a recipe.

    Args:
        document: A parsed TOML file, or the result of `Recipe.to_tables`.

    Returns:
        The recipe. Each phase inherits the settings that it does not override.

    Raises:
        InputError: If a key is unknown, or a value is invalid.
    """
    tables = convert_table(_RecipeTables, document, "recipe")
    config = ModelConfig(**tables.model)
    variation_class = type(get_dataset_class(config).default_augmentation)

    def parse_phase(overrides: dict[str, Any]) -> Recipe:
        merged = asdict(replace(tables, phases=()))
        for name, table in overrides.items():
            can_merge = isinstance(table, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | table if can_merge else table
        return parse_recipe_tables(merged)

    return Recipe(
        config,
        convert_table(Training, tables.training, "training"),
        tuple(convert_table(Source, source, "sources") for source in tables.sources),
        convert_table(variation_class, tables.variation, "variation"),
        convert_table(_JcdtlWeights, tables.jcdtl, "jcdtl"),
        tuple(map(parse_phase, tables.phases)),
    )


def read_recipe(path: Path) -> Recipe:
    """Read a recipe file.

    With `start_from`, the `[model]` table overrides that model's configuration. A relative
    `start_from` is looked up in the recipe's directory first.

    Args:
        path: A TOML file in UTF-8.

    Returns:
        The validated recipe.

    Raises:
        InputError: If the file is not valid TOML or not a valid recipe.
    """
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        tables = convert_table(_RecipeTables, document, "recipe")
        if start_from := convert_table(Training, tables.training, "training").start_from:
            if (sibling_path := path.parent / start_from).exists():
                start_from = str(sibling_path)
            document["training"]["start_from"] = start_from
            document["model"] = merge_model_table(read_config(start_from).to_dict(), tables.model)
            for phase in document.get("phases", ()):
                if isinstance(phase.get("model"), dict):
                    phase["model"] = merge_model_table(document["model"], phase["model"])
        elif not tables.model:
            raise InputError("the recipe needs a [model] table, or start_from under [training]")
        return parse_recipe_tables(document)
    except (InputError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from error


def build_fine_tuning_recipe(preset: str) -> Recipe:
    """Build the recipe of `mmunfold train PRESET`: a short fine-tuning run on the data directory.

    Args:
        preset: A preset name or model path.

    Returns:
        A recipe that starts from `preset`. A model with a closed-form trainer cannot be fine-tuned,
        so its recipe trains from scratch, which takes about a minute.
    """
    config = read_config(preset)
    if config.trainer:
        return Recipe(config, Training(**config.tuning))
    dataset_class = get_dataset_class(config)
    defaults: dict[str, Any] = {
        "loss": tasks.find(config.task).loss,
        "patch_size": max(dataset_class.min_patch_size, 16 * config.scale),
    }
    training = Training(**defaults | dict(config.tuning), start_from=preset)
    return Recipe(config, training, variation=dataset_class.default_augmentation)
