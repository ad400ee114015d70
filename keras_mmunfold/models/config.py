"""The base classes of architectures: their settings, and how they build a graph."""

from abc import ABCMeta
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, override

import keras
import msgspec

from keras_mmunfold import tasks
from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.inference.network import Manifest
from keras_mmunfold.layers.base import (
    Layer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.ccsc import COUPLINGS, CCSCStage
from keras_mmunfold.layers.filters import depth_to_space
from keras_mmunfold.layers.resampling import PadToMultiple
from keras_mmunfold.legacy.migration import drop_obsolete_settings, stored_class_name


class _ArchitectureDispatch(ABCMeta):
    """Makes `ModelConfig(...)` return the architecture's subclass, as `Path(...)` does."""

    def __call__(
        cls,
        task: str = "spectral",
        scale: int | None = None,
        architecture: str = "fast",
        **settings: Any,
    ) -> Any:
        task_definition = tasks.find(str(task))
        check_choice(f"{task} architecture", architecture, list(task_definition.networks))
        config_class = resolve_name(task_definition.networks[architecture])
        names = [field.name for field in fields(config_class)]
        table = drop_obsolete_settings(settings, names)
        for name in table:
            check_choice(f"{architecture} {task} setting", name, names)
        if scale is None:
            scale = 4 if 4 in task_definition.scales else task_definition.scales[0]
        check_choice(f"{task} scale", scale, task_definition.scales)
        table |= {"task": task, "scale": scale, "architecture": architecture}
        try:
            return msgspec.convert(table, config_class)
        except msgspec.ValidationError as error:
            raise InputError(str(error).replace("`$.", "`")) from error


@dataclass(frozen=True)
class ModelConfig(metaclass=_ArchitectureDispatch):
    """The `[model]` table of a recipe. Each architecture is a subclass with its settings as fields.

        ModelConfig("spectral", 4, architecture="published", atoms=(16,), stages=(3,))

    Attributes:
        task: A task name in `keras_mmunfold.tasks`.
        scale: The output's size over the first input's. The default is 4 for upscaling.
        architecture: A key of that task's `networks`.
        bands: The channel count of each of the task's inputs.
        optional_inputs: The shape of each optional input, without the batch axis.
        unitless: Whether the network is equivariant to the first input's gain and offset.
        tuning: The `[training]` values that `mmunfold train PRESET` uses.
        trainer: A closed-form training function, as "module:name", or None for gradient descent.
        widths: The settings that are channel counts, which a warm start may change.
        additions: The settings that a warm start may enable. Each only adds layers, or appends
            channels.

    Raises:
        InputError: A setting is unknown, or has an invalid type or value.
    """

    task: str = "spectral"
    scale: int = 4
    architecture: str = "fast"

    bands: ClassVar[tuple[int, ...]] = (3, 3)
    optional_inputs: ClassVar[Mapping[str, Shape]] = {}
    unitless: ClassVar[bool] = False
    tuning: ClassVar[Mapping[str, Any]] = {"optimizer": "muon", "learning_rate": 2e-4}
    trainer: ClassVar[str | None] = None
    widths: ClassVar[tuple[str, ...]] = ()
    additions: ClassVar[tuple[str, ...]] = ()

    def wire(self, *args: Any, **inputs: Any) -> Tensor:
        """Build the graph from registered layers.

        Returns:
            The output tensor, for the input tensors that are passed by name.
        """
        raise NotImplementedError

    @property
    def reach(self) -> int:
        """The effective radius of the receptive field, in output pixels."""
        raise NotImplementedError

    @property
    def multiple(self) -> int:
        """The network pads the output's height and width to a multiple of this."""
        return max(self.scale, BLOCK_SIZE)

    def get_runtime_submodels(self, model: keras.Model) -> list[keras.Model]:
        """Select the submodels that `upscale`, `denoise` or `fuse` runs.

        Args:
            model: A model with this configuration.

        Returns:
            One model, or two that run in sequence. The first of two maps the inputs that several
            calls share to a dictionary. The second takes those entries by name with its own inputs,
            and may leave its output padded.
        """
        return [model]

    def pad_input(self, name: str, image: Tensor, spacing: int = 1, mirror: bool = False) -> Tensor:
        """Pad an input at the bottom and right, to the size that the strides require.

        Args:
            name: The input's name. The layer is named `pad_NAME`.
            image: Batch x height x width x channels.
            spacing: The size of its pixels, in output pixels.
            mirror: Reflect the border instead of replicating it.

        Returns:
            The padded image.
        """
        return PadToMultiple(self.multiple // spacing, mirror, name=f"pad_{name}")(image)

    @property
    def manifest(self) -> Manifest:
        """How inference calls a model with this configuration."""
        inputs = tasks.find(self.task).inputs
        return Manifest(self.task, inputs, self.scale, self.multiple, self.reach, self.unitless)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the settings.

        Returns:
            The fields that are not None, as JSON or TOML values.
        """
        values = {name: value for name, value in asdict(self).items() if value is not None}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
        }


State = dict[str, Tensor]
IMAGES = ("target", "guide")


@dataclass(frozen=True)
class CustomConfig(ModelConfig):
    """The properties that `configure_model` measures on a model that was built without a config.

    Attributes:
        target_bands: The band count of the target and of the output.
        guide_bands: The band count of the guide.
        stride: The period of the model's shift equivariance, in output pixels.
        halo: The radius of its receptive field, in output pixels.
        fixed_size: The output's (height, width), if the model's own inputs have a static size.
    """

    target_bands: int = 1
    guide_bands: int = 3
    stride: int = 1
    halo: int = 0
    fixed_size: tuple[int, int] | None = None

    unitless = True

    @override
    def wire(self, *args: Any, **inputs: Any) -> Tensor:
        raise InputError("a custom model has no recipe; build it in Keras, and train it with fit")

    @property
    @override
    def bands(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.target_bands, self.guide_bands

    @property
    @override
    def reach(self) -> int:
        return self.halo

    @property
    @override
    def multiple(self) -> int:
        return self.stride

    @property
    @override
    def manifest(self) -> Manifest:
        return replace(super().manifest, bands=self.bands)


@dataclass(frozen=True)
class StagedConfig(ModelConfig):
    """An architecture with C-CSC stages.

    Attributes:
        atoms: The number of code channels at each level, finest first. Each halves the resolution.
        stages: The number of stages at each level.
        filter_size: The kernel size of `CCSCStage`, or None for its default.
        iterations: The number of proximal steps in a stage.
        coupling: The `coupling` of `CCSCStage`.
        configuration: The `configuration` of `CCSCStage`.
    """

    atoms: tuple[int, ...] = (16,)
    stages: tuple[int, ...] = (3,)
    filter_size: int | None = None
    iterations: int = 1
    coupling: str = "two-way"

    configuration: ClassVar[str]
    widths: ClassVar[tuple[str, ...]] = ("atoms",)

    def __post_init__(self) -> None:
        check_choice("coupling", self.coupling, COUPLINGS)
        check_range("iterations", self.iterations, 1)
        check_range("the minimum of atoms", min(self.atoms, default=0), 1)
        check_range("the minimum of stages", min(self.stages, default=-1), 0)
        check_range("filter_size", self.filter_size or 1, 1, 32)
        if len(self.atoms) != len(self.stages):
            raise InputError("atoms and stages need one entry for each level")
        if (self.filter_size or 1) % 2 == 0:
            raise InputError(f"filter_size is {self.filter_size}, but must be odd")

    def apply_stages(self, state: State, level: int, name: str, keep_guide: bool) -> State:
        """Apply the stages of one level.

        Args:
            state: The dictionary that `CCSCStage` takes.
            level: The level's index, from 0 for the finest.
            name: The prefix of the layer names.
            keep_guide: Whether the last stage also updates the guide's codes.

        Returns:
            The state after the last stage.
        """
        count = self.stages[level]
        for index in range(count):
            state = CCSCStage(
                self.atoms[level],
                self.configuration,
                self.filter_size,
                self.iterations,
                self.coupling,
                update_guide=keep_guide or index < count - 1,
                name=f"{name}_{level}_{index}",
            )(state)
        return state


@register_serializable
@stored_class_name("_Refine")
class _CoarseToFineAdd(Layer):
    """Maps `[fine, coarse]` codes to `fine` plus a learned upsampling of `coarse`."""

    def build(self, input_shape: Any) -> None:
        fine, coarse = (shape[-1] for shape in input_shape)
        self.spread = self.make_convolution(
            "spread",
            1,
            coarse,
            4 * fine,
            use_bias=False,
            kernel_initializer=make_kernel_initializer(0.25),
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        fine, coarse = inputs
        return fine + depth_to_space(self.spread(coarse), 2)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]


@dataclass(frozen=True)
class MultigridConfig(StagedConfig):
    """A V-cycle of stages on 4x4 blocks.

    Each coarser level encodes the codes of the finer one, and returns a correction to them before
    the finer level's second set of stages.

    Attributes:
        channels: The channel count of the images that each level encodes.
    """

    atoms: tuple[int, ...] = (48, 64, 64)
    stages: tuple[int, ...] = (1, 1, 1)
    channels: tuple[int, ...] = (32, 48, 48)

    configuration = "fast"
    widths: ClassVar[tuple[str, ...]] = ("atoms", "channels")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("the minimum of channels", min(self.channels, default=0), 1)
        if len(self.channels) != len(self.atoms):
            raise InputError("atoms and channels need one entry for each level")

    @property
    @override
    def multiple(self) -> int:
        return max(BLOCK_SIZE << (len(self.atoms) - 1), self.scale)

    @property
    def reach(self) -> int:
        """A distance in output pixels beyond which the measured influence is at most 1e-4."""
        visits = [2] * (len(self.stages) - 1) + [1]
        stage_radius = sum(
            visits[level] * count * (BLOCK_SIZE << level) for level, count in enumerate(self.stages)
        )
        return (self.filter_size or 3) // 2 * stage_radius + self._initial_estimate_radius

    @property
    def _initial_estimate_radius(self) -> int:
        spacing = (
            self.scale if self.scale > 1 else BLOCK_SIZE
        )  # The unit of the regression windows.
        return max(14, spacing) * spacing

    def encode(
        self,
        target: Tensor,
        guide: Tensor,
        keep_guide: bool = False,
        transform_state: Callable[[State], State] = dict,
    ) -> State:
        """Run one V-cycle.

        Args:
            target: The target's features, batch x block rows x block columns x channels.
            guide: The guide's features, on the same grid.
            keep_guide: Whether the last stage also updates the guide's codes.
            transform_state: Applied to the finest level's state after the coarse-grid correction.

        Returns:
            The state after the last stage.
        """
        return self._run_v_cycle(target, guide, 0, keep_guide, transform_state)

    def _run_v_cycle(
        self,
        target: Tensor,
        guide: Tensor,
        level: int,
        keep_guide: bool,
        transform_state: Callable[[State], State] = dict,
    ) -> State:
        stride = 2 if level else 1
        concatenated = keras.layers.Concatenate(name=f"both_{level}")([target, guide])
        state = {
            image: keras.layers.Conv2D(
                self.channels[level],
                stride,
                stride,
                kernel_initializer=make_kernel_initializer(1.0),
                name=f"{image}_analysis_{level}",
            )(source)
            for image, source in zip(IMAGES, (concatenated, guide), strict=True)
        }
        if not self.stages[level]:
            return {f"{image}_codes": state[image] for image in IMAGES}
        if level == len(self.atoms) - 1:
            return self.apply_stages(state, level, "stage", keep_guide)
        state = dict(self.apply_stages(state, level, "stage", keep_guide=True))
        coarse = self._run_v_cycle(state["target_codes"], state["guide_codes"], level + 1, True)
        for key in (f"{image}_codes" for image in IMAGES):
            state[key] = _CoarseToFineAdd(name=f"{key}_refine_{level}")([state[key], coarse[key]])
        return self.apply_stages(transform_state(state), level, "return", keep_guide)
