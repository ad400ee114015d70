"""The commands that manage models: `models`, `train`, `evaluate`, `export` and `inspect`.

Each command imports the evaluation code or TensorFlow only when it runs.
"""

import sys
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_mmunfold import tasks
from keras_mmunfold.cli.process import configure_tensorflow
from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.inputs import Guide
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import to_rgb
from keras_mmunfold.inference.network import Manifest
from keras_mmunfold.inference.pipeline import show_progress
from keras_mmunfold.io.atomic import check_output, open_atomic_file, write_bytes
from keras_mmunfold.io.formats import read_image, write_image
from keras_mmunfold.io.tables import Row, format_csv, format_table
from keras_mmunfold.presets import PRESETS, locate_model
from keras_mmunfold.visualization import apply_colormap, draw_panels

if TYPE_CHECKING:
    from keras_mmunfold.evaluation import EvaluationResult
    from keras_mmunfold.training.recipe import Recipe

_MAX_MAPPED_ERROR = 25  # The absolute error that saturates an error map, on a 0-255 scale.
_MAX_INSPECTED_SIZE = 1024  # `inspect` uses a top-left crop of at most this many pixels per axis.
_COMMON_EXPORT_OPTIONS = ("data", "max_loss", "blur")
_EXPORT_OPTIONS_BY_FORMAT = {
    "tflite": ("quantize", "size", "uint8"),
    "saved-model": ("max_pixels",),
}


def _get_pattern_options(arguments: Namespace) -> dict[str, Any]:
    """Return the file name patterns that were specified, as keyword arguments of `Source`."""
    patterns = {key: getattr(arguments, key) for key in ("target_pattern", "guide_pattern")}
    return {key: pattern for key, pattern in patterns.items() if pattern}


def run_models(_arguments: Namespace) -> None:
    """Print the name, file size and purpose of every preset."""
    rows = [
        (name, f"{locate_model(name, '.tflite').stat().st_size / 1e6:.1f} MB", purpose)
        for name, purpose in PRESETS.items()
    ]
    print(format_table(("preset", "size", "for"), rows))


def _apply_recipe_overrides(recipe: Recipe, arguments: Namespace) -> Recipe:
    """Apply --steps and the file name patterns to a recipe and to each of its phases."""
    if arguments.steps is not None:
        recipe = recipe.with_training(steps=arguments.steps)
    sources = tuple(replace(source, **_get_pattern_options(arguments)) for source in recipe.sources)
    phases = tuple(_apply_recipe_overrides(phase, arguments) for phase in recipe.phases)
    return replace(recipe, sources=sources, phases=phases)


def run_train(arguments: Namespace) -> None:
    """Train a model or resume its run, and write `model.tflite` to the run directory.

    Args:
        arguments: The parsed options of `mmunfold train`.
    """
    configure_tensorflow()
    from keras_mmunfold.export.tflite import build_runtime_tflite
    from keras_mmunfold.models import load_model
    from keras_mmunfold.training.recipe import build_fine_tuning_recipe, read_recipe
    from keras_mmunfold.training.trainer import create_default_strategy, train

    strategy, name, run_path = create_default_strategy(), arguments.recipe, arguments.output
    recipe = build_fine_tuning_recipe(name) if name in PRESETS else read_recipe(Path(name))
    run_directory = train(
        _apply_recipe_overrides(recipe, arguments), arguments.data, run_path, strategy
    )
    if not run_directory.is_chief:
        return
    write_bytes(run_path / "model.tflite", build_runtime_tflite(load_model(run_path)))
    keep = recipe.training.keep
    if run_directory.compute_validation_gain() > 0:
        print(f"The {keep} model is in {run_path}")
    else:
        print(
            "mmunfold: the validation score never exceeded its initial value; "
            f"{run_path} contains the {'initial' if keep == 'best' else 'last'} model; "
            "try a lower learning_rate, more steps or more images",
            file=sys.stderr,
        )


def _render_error_maps(result: EvaluationResult) -> RasterImage:
    """Draw the baseline and the prediction, and their errors if there is a ground truth."""
    panels = {result.baseline_name: result.baseline, "ours": result.prediction}
    if (ground_truth := result.ground_truth) is not None:
        error_maps = {
            f"{name}: error, 0 to {_MAX_MAPPED_ERROR}": apply_colormap(
                np.abs(image - ground_truth).mean(-1) * 255 / _MAX_MAPPED_ERROR
            )
            for name, image in panels.items()
        }
        panels |= {"truth": ground_truth} | error_maps
    return draw_panels(panels)


def _tabulate_scores(scores: dict[str, dict[str, float]]) -> tuple[list[str], list[Row]]:
    """Return a header, and one row per image followed by the mean of the finite scores."""
    metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))
    values = np.ma.masked_invalid(
        [[row.get(metric, np.nan) for metric in metrics] for row in scores.values()]
    )
    table = np.ma.vstack([values, values.mean(axis=0)]).filled(np.nan)
    row_names = [*scores, "mean"]
    return ["image", *metrics], [(name, *row) for name, row in zip(row_names, table, strict=True)]


def run_evaluate(arguments: Namespace) -> None:
    """Print a model's scores on a dataset, and write the requested CSV file and error maps.

    Args:
        arguments: The parsed options of `mmunfold evaluate`.
    """
    from keras_mmunfold.evaluation import EvaluationOptions, list_evaluation_cases

    options = EvaluationOptions(
        **{field.name: getattr(arguments, field.name) for field in fields(EvaluationOptions)}
    )
    cases = list_evaluation_cases(arguments.model, arguments.data, options)
    map_paths = {}
    if map_directory := arguments.error_maps:
        map_paths = {name: map_directory / f"{name.replace('/', '-')}-errors.png" for name in cases}
    for path in filter(None, (arguments.csv, *map_paths.values())):
        check_output(path, overwrite=arguments.overwrite)
    scores = {}
    for name in show_progress(list(cases), "image", True):
        result = cases[name]()
        scores[name] = result.scores
        if map_paths:
            write_image(map_paths[name], _render_error_maps(result), arguments.overwrite)
    header, rows = _tabulate_scores(scores)
    print(format_table(header, rows))
    if arguments.csv:
        write_bytes(arguments.csv, format_csv(header, rows), arguments.overwrite)


def run_export(arguments: Namespace) -> None:
    """Export a model, and print the validation report.

    Args:
        arguments: The parsed options of `mmunfold export`.

    Raises:
        InputError: If an option does not apply to `--format`.
    """
    specified = {key: x for key, x in vars(arguments).items() if x not in (None, "none")}
    for export_format, keys in _EXPORT_OPTIONS_BY_FORMAT.items():
        if export_format != arguments.format and (invalid_keys := specified.keys() & keys):
            option = f"--{min(invalid_keys).replace('_', '-')}"
            raise InputError(f"{option} applies to --format {export_format} only")
    valid_keys = (*_COMMON_EXPORT_OPTIONS, *_EXPORT_OPTIONS_BY_FORMAT[arguments.format])
    options = {key: specified[key] for key in valid_keys if key in specified}
    configure_tensorflow()
    from keras_mmunfold.data.sources import Source
    from keras_mmunfold.export import export_saved_model, export_tflite

    options["source"] = Source(**_get_pattern_options(arguments))
    if arguments.format == "tflite":
        options["overwrite"] = arguments.overwrite
        print(export_tflite(arguments.model, arguments.output, **options))
    else:
        print(export_saved_model(arguments.model, arguments.output, **options))


def _load_inspection_inputs(
    paths: list[Path], manifest: Manifest, band_count: int
) -> dict[str, np.ndarray]:
    """Return the model's normalized inputs by name. Without `paths`, use the built-in sample."""
    scale = manifest.scale
    if not paths:
        return tasks.find(manifest.task).load_sample_inputs(scale).to_network_inputs(manifest)
    if len(paths) != 2:
        raise InputError(
            f"expected no images or two (a target and its guide, or two frames), got {len(paths)}"
        )
    first, second = map(read_image, paths)
    height, width = (min(length, _MAX_INSPECTED_SIZE // scale) for length in first.size)
    pixels = inpaint_nodata(first.pixels, first.get_nodata_mask())[:height, :width]
    normalized = tasks.find(manifest.task).estimate_value_range(pixels, manifest).normalize(pixels)
    resized_guide = Guide(second).with_size((first.size[0] * scale, first.size[1] * scale))
    guide = resized_guide.read(slice(0, height * scale), slice(0, width * scale))
    target = normalized[..., :1] if band_count == 1 else to_rgb(normalized)
    return dict(zip(manifest.inputs, (target, guide), strict=True))


def run_inspect(arguments: Namespace) -> None:
    """Write `atoms.png`, and `codes.png` if the model has sparse codes, and print their paths.

    Args:
        arguments: The parsed options of `mmunfold inspect`.

    Raises:
        InputError: The model is a custom one, whose layers are unknown.
    """
    paths = {name: arguments.output / f"{name}.png" for name in ("atoms", "codes")}
    for path in paths.values():
        check_output(path, arguments.images, arguments.overwrite)
    configure_tensorflow()
    from keras_mmunfold.models import load_model
    from keras_mmunfold.models.inspection import collect_stage_codes, draw_atoms, draw_codes

    model = load_model(arguments.model)
    if model.manifest.bands:
        raise InputError("inspect takes a preset or a trained run, not a custom model")
    figures = {"atoms": draw_atoms(model)}
    inputs = _load_inspection_inputs(arguments.images, model.manifest, model.config.bands[0])
    if codes := collect_stage_codes(model, inputs):
        figures["codes"] = draw_codes(codes)
    for name, figure in figures.items():
        with open_atomic_file(paths[name], arguments.overwrite) as file:
            figure.savefig(file, dpi=90)
        print(paths[name])
