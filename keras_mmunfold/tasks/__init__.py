"""The task registry, which finds a task by its name or by its network.

Another package adds a task with `register`, or with an entry point in the group
`keras_mmunfold.tasks` that names a subclass of `Task`.
"""

from functools import cache
from os import PathLike
from pkgutil import resolve_name

from keras_mmunfold import presets
from keras_mmunfold.errors import InputError, check_choice
from keras_mmunfold.inference.network import KerasModel, Network, open_network
from keras_mmunfold.tasks.base import Task

ModelSpec = str | PathLike[str] | Network | KerasModel

# A task's module is imported on first use, which keeps the command's startup time short.
_REGISTRY: dict[str, str | type[Task]] = {
    "spectral": f"{__name__}.spectral:SpectralTask",
    "depth": f"{__name__}.depth:DepthTask",
    "denoise": f"{__name__}.denoise:DenoiseTask",
    "focus": f"{__name__}.focus:FocusTask",
    "exposure": f"{__name__}.exposure:ExposureTask",
    "infrared": f"{__name__}.infrared:InfraredTask",
    "custom": f"{__name__}.upscaling:CustomTask",
}


def register(task: type[Task]) -> None:
    """Add a task to the registry.

    Args:
        task: The task's class. It replaces any registered task with the same `name`.
    """
    _REGISTRY[task.name] = task


@cache
def _read_entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=__name__)}


def list_task_names() -> list[str]:
    """List the available tasks.

    Returns:
        The names of the registered tasks, then those of installed entry points.
    """
    return list(_REGISTRY | _read_entry_points())


def find(name: str) -> Task:
    """Import and instantiate a task.

    Args:
        name: One of `list_task_names()`.

    Returns:
        A new instance of the task.

    Raises:
        InputError: If no task has this name.
    """
    if name not in _REGISTRY:
        check_choice("task", name, list_task_names())
    entry = _REGISTRY.get(name) or _read_entry_points()[name]
    return (resolve_name(entry) if isinstance(entry, str) else entry)()


def open_task_network[TaskType: Task](
    task_type: type[TaskType], model: ModelSpec, ratio: float = 4
) -> tuple[TaskType, Network]:
    """Open a model for inference, and find its task.

    Args:
        task_type: The class that the model's task must be an instance of.
        model: A preset's name, a preset family's name, a path, an open network or a Keras model.
        ratio: For a preset family, selects the preset with the smallest scale of at least this.

    Returns:
        The task and the network.

    Raises:
        InputError: If the task is no `task_type`, or the network has a fixed input size or takes
            8-bit inputs.
    """
    network = open_network(presets.select_preset(model, ratio) if isinstance(model, str) else model)
    task = find(network.manifest.task)
    if not isinstance(task, task_type):
        raise InputError(
            f"{network.name} is a {task.name} model; "
            f"it is for {task.command}, not {task_type.command}"
        )
    # The check creates an interpreter, which is wasted if another preset of the family runs.
    if model not in presets.FAMILIES:
        network.check_resizable()
    return task, network
