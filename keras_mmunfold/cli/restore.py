"""The commands that take a target and a guide: `upscale`, `denoise`, `measure` and `calibrate`."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path

import numpy as np

from keras_mmunfold.cli.output import BatchItem, OutputOptions, run_batch
from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.measurement import check_registered, warn_if_doubtful
from keras_mmunfold.image.raster_image import RasterImage, select_output_georeference, with_nodata
from keras_mmunfold.inference.pipeline import LazyResult
from keras_mmunfold.io.atomic import check_output, check_writable
from keras_mmunfold.io.conversions import concatenate_bands, infer_band_axes, match_orientations
from keras_mmunfold.io.discovery import get_single_match, group_by_name, match_targets_to_guides
from keras_mmunfold.io.formats import (
    check_suffix,
    is_radiometric,
    list_dataset_files,
    open_image,
    open_target,
    read_concurrently,
)
from keras_mmunfold.io.tables import escape_unprintable
from keras_mmunfold.operators.sensor import Sensor, open_sensor
from keras_mmunfold.tasks import open_task_network
from keras_mmunfold.tasks.calibration import calibrate_rig, select_evenly
from keras_mmunfold.tasks.denoise import DenoiseTask, plan_denoise
from keras_mmunfold.tasks.upscaling import (
    Upscaling,
    measure_pair,
    plan_upscale,
    resample_guide_to_output,
)

# Maps a target and its guide to the lazily computed output.
_PairPlanner = Callable[[RasterImage, RasterImage], LazyResult]
# The target's files and the guide's files. A radiometric JPEG embeds its guide, which has none.
_PairFiles = tuple[Sequence[Path], Sequence[Path]]


def _get_pair_files(arguments: Namespace) -> _PairFiles:
    if arguments.guide:
        return arguments.images, arguments.guide
    if len(arguments.images) > 2:
        raise InputError(
            f"expected two images, got {len(arguments.images)}; "
            "with one file per band, list the guide's files after --guide"
        )
    return arguments.images[:1], arguments.images[1:]


def _read_pair(files: _PairFiles, nodata: float | None) -> tuple[RasterImage, RasterImage]:
    """Open the target and the guide. `nodata` applies to both, if the guide's dtype holds it."""
    target_paths, guide_paths = files
    if guide_paths:
        images = read_concurrently(
            [*target_paths, *guide_paths],
            lambda path: open_target(path) if path in target_paths else open_image(path),
        )
        target = concatenate_bands(images[: len(target_paths)])
        guide = concatenate_bands(images[len(target_paths) :])
        target, guide = match_orientations(*infer_band_axes(target, guide))
    else:
        from keras_mmunfold.io.camera import read_radiometric

        target, guide = read_radiometric(target_paths[0])
    if nodata is None:
        return target, guide
    with suppress(InputError):
        guide = with_nodata(guide, nodata)
    return with_nodata(target, nodata), guide


def _rescale_dpi(result: LazyResult, target: RasterImage) -> LazyResult:
    """Multiply the DPI tag by the upsampling factor, which preserves the physical size."""
    if not (dpi := target.tags.dpi):
        return result
    scale_y, scale_x = (new / old for new, old in zip(result.size, target.size, strict=True))
    tags = replace(result.template.tags, dpi=(dpi[0] * scale_x, dpi[1] * scale_y))
    return replace(result, template=replace(result.template, tags=tags))


def _process_pair(
    plan_output: _PairPlanner, options: OutputOptions, files: _PairFiles, output_path: Path
) -> None:
    input_paths = [file for path in chain(*files) for file in list_dataset_files(path)]
    check_output(output_path, input_paths, options.overwrite)
    check_suffix(output_path)
    target, guide = _read_pair(files, options.nodata)
    target = options.prepare_input(target)
    template = replace(target, geo=select_output_georeference(target, guide))
    options.check_output_format(output_path, template)
    result = _rescale_dpi(plan_output(target, guide), target)
    if target.nodata is None:  # Upscaling may have recognized untagged fill.
        options = replace(options, nodata=result.template.nodata)
    options.write_output(output_path, result)


def _select_pair_files(target_path: Path, guide_matches: list[Path] | None) -> _PairFiles:
    if guide_matches is None:
        return [target_path], []
    return [target_path], [get_single_match(guide_matches, "guide", target_path)]


def _process_batch_item(
    plan_output: _PairPlanner,
    options: OutputOptions,
    target_path: Path,
    guide_matches: list[Path] | None,
    output_path: Path,
) -> None:
    _process_pair(plan_output, options, _select_pair_files(target_path, guide_matches), output_path)


def _match_batch_files(arguments: Namespace) -> dict[Path, list[Path] | None]:
    """Map each target to the guides of the same name, or to None if it must embed its guide."""
    (target_directory, *extra_paths), guide_directories = _get_pair_files(arguments)
    if extra_paths or len(guide_directories) > 1:
        raise InputError("expected one directory of targets and one directory of guides")
    target_pattern = arguments.target_pattern or "*"
    if not guide_directories:
        return dict.fromkeys(chain(*group_by_name(target_directory, target_pattern).values()))
    matches = match_targets_to_guides(
        target_directory, target_pattern, guide_directories[0], arguments.guide_pattern or "*"
    )
    return {path: guide_paths for _, target_paths, guide_paths in matches for path in target_paths}


def _process_batch(plan_output: _PairPlanner, options: OutputOptions, arguments: Namespace) -> int:
    target_directory, output_directory = arguments.images[0], arguments.output
    for path in chain(*_get_pair_files(arguments)):
        if output_directory.exists() and path.exists() and output_directory.samefile(path):
            raise InputError(
                f"{output_directory} is also an input; choose another output directory"
            )
    check_writable(output_directory / "result")
    # An output has its target's relative path, without the pattern's literal leading directories.
    prefix_depth = (arguments.target_pattern or "*").partition("*")[0].count("/")
    items = {}
    for path, guide_matches in _match_batch_files(arguments).items():
        has_temperatures = guide_matches is None or is_radiometric(path)
        suffix = options.select_suffix(path.with_suffix(".tif") if has_temperatures else path)
        relative_parts = path.relative_to(target_directory).parts[prefix_depth:]
        output_path = output_directory.joinpath(*relative_parts).with_suffix(suffix)
        items[str(path)] = BatchItem(
            [output_path],
            [path, *(guide_matches or ())],
            partial(_process_batch_item, plan_output, options, path, guide_matches, output_path),
        )
    if not items:
        raise InputError(f"{target_directory} contains no target images")
    return run_batch(items, options.overwrite)


def _process_inputs(plan_output: _PairPlanner, arguments: Namespace, sensor: Sensor | None) -> int:
    """Process one pair, or a directory of pairs, and return the exit status."""
    options = OutputOptions.from_arguments(arguments)
    if sensor and sensor.target_format.ranges:
        options = replace(options, colormap_range=sensor.target_format.ranges[0])
    if arguments.images[0].is_dir():
        return _process_batch(plan_output, options, arguments)
    _process_pair(plan_output, options, _get_pair_files(arguments), arguments.output)
    return 0


def _with_nodata_mask(
    result: LazyResult, find_nodata: Callable[[RasterImage], np.ndarray]
) -> LazyResult:
    """Mask task-specific nodata, such as a depth of 0, so that a colormap does not render it."""

    def compute_masked_window(rows: slice, columns: slice) -> RasterImage:
        tile = result.compute_window(rows, columns)
        return replace(tile, mask=find_nodata(tile))

    return replace(result, compute_window=compute_masked_window)


def _plan_upscaling(
    arguments: Namespace, sensor: Sensor | None, target: RasterImage, guide: RasterImage
) -> LazyResult:
    """Register the pair, print the estimated sensor, and write --save-guide."""
    model = arguments.model
    pair = measure_pair(
        target, guide, model, blur=arguments.blur, register=arguments.register, sensor=sensor
    )
    if arguments.save_guide:
        check_registered(pair.sensor, target.name, guide.name)
    result = plan_upscale(
        pair,
        model,
        tile=arguments.tile,
        align_to=arguments.align_to,
        scale=arguments.scale,
        fill_holes=arguments.fill_holes,
        snap_edges=arguments.snap_edges,
    )
    print(escape_unprintable(f"{target.name}: {pair.sensor}"))
    if arguments.save_guide:
        options = OutputOptions(
            overwrite=arguments.overwrite,
            strip_metadata=arguments.strip_metadata,
            nodata=pair.guide.image.nodata,
        )
        resampled_guide = resample_guide_to_output(pair, arguments.align_to, arguments.scale)
        options.write_output(arguments.save_guide, resampled_guide)
    return _with_nodata_mask(result, pair.target.get_nodata_mask) if arguments.colormap else result


def run_upscale(arguments: Namespace) -> int:
    """Upscale one target, or a directory of targets.

    Args:
        arguments: The parsed options of `mmunfold upscale`.

    Returns:
        The exit status: 1 if a pair of a batch failed, otherwise 0.

    Raises:
        InputError: If `--save-guide` is used in a batch, or equals the output path.
    """
    open_task_network(Upscaling, arguments.model)  # Validate --model before reading any image.
    if path := arguments.save_guide:
        if arguments.images[0].is_dir() or path.resolve() == arguments.output.resolve():
            raise InputError("--save-guide needs a single image pair, and a path other than -o")
        check_output(path, [*arguments.images, *(arguments.guide or ())], arguments.overwrite)
    sensor = open_sensor(arguments.sensor)
    return _process_inputs(partial(_plan_upscaling, arguments, sensor), arguments, sensor)


def _list_pair_files(arguments: Namespace) -> list[_PairFiles]:
    """List the files of one pair, or of each pair in two directories."""
    if not arguments.images[0].is_dir():
        return [_get_pair_files(arguments)]
    if not (matches := _match_batch_files(arguments)):
        raise InputError(f"{arguments.images[0]} contains no target images")
    return list(starmap(_select_pair_files, matches.items()))


def _estimate_sensor(arguments: Namespace, pair_files: Sequence[_PairFiles]) -> Sensor:
    pairs = [_read_pair(files, arguments.nodata) for files in pair_files]
    return calibrate_rig(pairs, arguments.model, blur=arguments.blur, register=arguments.register)


def _print_sensor(sensor: Sensor) -> None:
    print(*sensor.format_fields().values(), sep="\n")
    if sensor.noise:
        print("noise at most", ", ".join(f"{sigma:.3g}" for sigma in sensor.noise))


def run_measure(arguments: Namespace) -> None:
    """Print the estimated registration, PSF and noise level of one pair, or of each of a directory.

    Args:
        arguments: The parsed options of `mmunfold measure`.
    """
    for files in _list_pair_files(arguments):
        sensor, target_name = _estimate_sensor(arguments, [files]), str(files[0][0])
        warn_if_doubtful(sensor, target_name, "its guide")
        if arguments.images[0].is_dir():
            print(escape_unprintable(f"{target_name}: {sensor}"))
        else:
            _print_sensor(sensor)


def run_calibrate(arguments: Namespace) -> None:
    """Estimate one sensor from the pairs of a rig, print it and save it.

    Args:
        arguments: The parsed options of `mmunfold calibrate`.

    Raises:
        InputError: If the targets match their guides nowhere.
    """
    pair_files = _list_pair_files(arguments)
    input_paths = [path for files in pair_files for path in chain(*files)]
    check_output(arguments.output, input_paths, arguments.overwrite)
    sensor = _estimate_sensor(arguments, select_evenly(pair_files))
    if sensor.is_doubtful:
        raise InputError(
            f"{arguments.images[0]} matches its guide at no zoom or offset; add pairs with more "
            "edges in common, or write the sensor file from the cameras' own calibration"
        )
    _print_sensor(sensor)
    sensor.save(arguments.output, arguments.overwrite)


def run_denoise(arguments: Namespace) -> int:
    """Denoise one image, or a directory of images.

    Args:
        arguments: The parsed options of `mmunfold denoise`.

    Returns:
        The exit status: 1 if a pair of a batch failed, otherwise 0.
    """
    open_task_network(DenoiseTask, arguments.model)  # Validate --model before reading any image.
    sensor = open_sensor(arguments.sensor)

    def plan_output(noisy: RasterImage, guide: RasterImage) -> LazyResult:
        sigma = arguments.sigma and arguments.sigma * noisy.gain
        return plan_denoise(
            noisy,
            guide,
            sigma,
            model=arguments.model,
            tile=arguments.tile,
            register=arguments.register,
            sensor=sensor,
        )

    return _process_inputs(plan_output, arguments, sensor)
