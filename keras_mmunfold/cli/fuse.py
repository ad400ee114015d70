"""`mmunfold fuse`, for one stack or for a directory of stacks."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_mmunfold.cli.output import BatchItem, OutputOptions, run_batch
from keras_mmunfold.cli.process import EXPECTED_ERRORS
from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.alignment import compute_max_displacement, compute_zoom
from keras_mmunfold.image.raster_image import RasterImage, mark_fused
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.io.atomic import check_output, check_writable
from keras_mmunfold.io.discovery import list_frames, list_images, list_stacks
from keras_mmunfold.io.formats import (
    check_suffix,
    is_tiff,
    is_writable_suffix,
    open_target,
    read_concurrently,
    write_image,
)
from keras_mmunfold.io.tables import escape_unprintable
from keras_mmunfold.io.tiff_stacks import TiffFrame, is_z_stack, list_tiff_frames, read_tiff_frame
from keras_mmunfold.operators.sensor import open_sensor
from keras_mmunfold.tasks.fusion import FusionResult, fuse_images, is_two_sensor_model
from keras_mmunfold.tasks.stack import Stack

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".webp")


class _FusionPaths(NamedTuple):
    """The outputs of one stack: the values of -o, --map, --depth and --aligned."""

    fused_path: Path
    index_map_path: Path | None
    depth_map_path: Path | None
    aligned_directory: Path | None

    def list_aligned_paths(self, frames: Sequence[Path | TiffFrame]) -> list[Path]:
        """List the files of the aligned frames. Each name starts with the frame's index."""
        if not self.aligned_directory:
            return []
        frames = frames if len(frames) > 1 else 2 * [*frames]  # A radiometric JPEG has two frames.
        stems = [(frame if isinstance(frame, Path) else frame.path).stem for frame in frames]
        return [
            self.aligned_directory / f"{index:03}-{stem}{self.fused_path.suffix}"
            for index, stem in enumerate(stems)
        ]

    def list_map_paths(self) -> list[Path]:
        return [path for path in (self.index_map_path, self.depth_map_path) if path]


def _list_frame_sources(paths: Sequence[Path], model: str | None) -> Sequence[Path | TiffFrame]:
    """List the frames of one stack: its files, or the pages of its only file."""
    if is_two_sensor_model(model):
        return paths
    if len(paths) == 1:
        return list_tiff_frames(paths[0]) or paths
    if z_stack := next(filter(is_z_stack, paths), None):
        raise InputError(
            f"{z_stack} is a z-stack, not one frame; pass it alone, "
            "or pass a directory of z-stacks with a directory as -o"
        )
    return paths


def _check_outputs(
    outputs: _FusionPaths,
    input_paths: Sequence[Path],
    aligned_paths: Sequence[Path],
    allow_existing: bool,
) -> None:
    map_paths = outputs.list_map_paths()
    paths = [outputs.fused_path, *map_paths, *aligned_paths]
    for index, path in enumerate(paths):
        check_output(path, input_paths, allow_existing)
        check_suffix(path)
        if path.resolve() in (previous.resolve() for previous in paths[:index]):
            raise InputError(f"{path} is named by more than one of -o, --map, --depth, --aligned")
    for path in map_paths:
        if path.suffix.lower() in _LOSSY_SUFFIXES:
            raise InputError(f"{path}: --map and --depth need a lossless format, such as .png")


def _describe_alignment(stack: Stack) -> Iterator[str]:
    """Yield one line per frame, with its maximum displacement and its zoom."""
    for index, name in enumerate(map(escape_unprintable, stack.names)):
        if (transform := stack.transforms[index]) is not None:
            displacement = compute_max_displacement(transform, stack.reference.size)
            zoom = 1 / compute_zoom(transform) - 1
            yield f"{name}: moved up to {displacement:.1f} px, zoomed {zoom:+.1%}"
        else:
            yield f"{name}: {'the reference' if index == stack.reference_index else 'not moved'}"


def _write_outputs(
    fusion: FusionResult,
    outputs: _FusionPaths,
    aligned_paths: Sequence[Path],
    options: OutputOptions,
    is_batch: bool,
) -> None:
    """Write the outputs. A batch without --overwrite skips the files that exist."""

    def should_write(path: Path) -> bool:
        return options.overwrite or not (is_batch and path.exists())

    def compute_depth_map() -> np.ndarray:
        return saturate_cast(65535 * fusion.estimate_depth_map(), np.dtype(np.uint16))

    for path, compute_map in (
        (outputs.index_map_path, fusion.compute_source_map),
        (outputs.depth_map_path, compute_depth_map),
    ):
        if path and should_write(path):
            image = RasterImage(
                compute_map()[..., None], geo=fusion.image.geo if is_tiff(path) else None
            )
            write_image(path, mark_fused(image), options.overwrite)
    for index, path in enumerate(aligned_paths):
        if should_write(path):
            options.write_output(path, fusion.read_aligned_frame(index))
    if should_write(outputs.fused_path):
        options.write_output(outputs.fused_path, fusion.image)


def _fuse_stack(
    arguments: Namespace, paths: Sequence[Path], outputs: _FusionPaths, is_batch: bool = False
) -> None:
    options = OutputOptions.from_arguments(arguments)
    frames = _list_frame_sources(paths, arguments.model)
    aligned_paths = outputs.list_aligned_paths(frames)
    _check_outputs(outputs, paths, aligned_paths, options.overwrite or is_batch)
    read_file = options.build_frame_reader(paths)
    thermal_path = paths[0] if is_two_sensor_model(arguments.model) else None

    def read_frame(frame: Path | TiffFrame) -> RasterImage:
        if not isinstance(frame, Path):
            return options.prepare_input(read_tiff_frame(frame))
        return open_target(frame, read_file) if frame == thermal_path else read_file(frame)

    fusion = fuse_images(
        # Fusion keeps two frames in memory anyway, so two can be decoded in parallel.
        read_concurrently(paths, read_frame) if len(paths) == 2 else frames,
        arguments.model,
        align=arguments.align,
        reference=arguments.reference,
        nodata=arguments.nodata,
        sensor=open_sensor(arguments.sensor),
        progress=True,
        read=read_frame,
        check=lambda reference: options.check_output_format(outputs.fused_path, reference),
    )
    if arguments.model is None:
        print(f"{escape_unprintable(str(outputs.fused_path))}: selected --model {fusion.task_name}")
    if fusion.stack.is_aligned:
        print(*_describe_alignment(fusion.stack), sep="\n")
    _write_outputs(fusion, outputs, aligned_paths, options, is_batch)


def _is_stack_file(path: Path) -> bool:
    """An unreadable TIFF counts as a stack, so that the batch reports its error."""
    try:
        return bool(list_tiff_frames(path))
    except EXPECTED_ERRORS:
        return True


def _find_stacks(directory: Path, model: str | None) -> dict[Path, list[Path]]:
    """Return the files of each stack, keyed by the subdirectory or the file that contains it."""
    stacks = {directory / name: paths for name, paths in list_stacks(directory).items()}
    if is_two_sensor_model(model):  # A radiometric JPEG contains a thermal and a visible image.
        return stacks or {path: [path] for path in list_frames(directory)}
    with suppress(InputError):  # The directory may contain only subdirectories.
        stacks |= {path: [path] for path in list_images(directory) if _is_stack_file(path)}
    return stacks


def _fuse_batch(arguments: Namespace, stacks: dict[Path, list[Path]]) -> int:
    """Fuse every stack. Each output option names a directory, which gets one entry per stack."""
    check_writable(arguments.output / "result")
    options, items = OutputOptions.from_arguments(arguments), {}
    for stack_path, paths in stacks.items():
        name = stack_path.name if stack_path.is_dir() else stack_path.stem
        outputs = _FusionPaths(
            arguments.output / (name + options.select_suffix(paths[0])),
            arguments.map and arguments.map / f"{name}-map.png",
            arguments.depth and arguments.depth / f"{name}-depth.png",
            arguments.aligned and arguments.aligned / f"{name}-aligned",
        )
        output_paths = [outputs.fused_path, *outputs.list_map_paths()]
        if outputs.aligned_directory:
            frames: Sequence[Path | TiffFrame] = paths
            with suppress(*EXPECTED_ERRORS):  # `_fuse_stack` raises it again, for this stack only.
                frames = _list_frame_sources(paths, arguments.model)
            output_paths += outputs.list_aligned_paths(frames)
        write_outputs = partial(_fuse_stack, arguments, paths, outputs, is_batch=True)
        items[stack_path.name] = BatchItem(output_paths, paths, write_outputs)
    return run_batch(items, arguments.overwrite)


def run_fuse(arguments: Namespace) -> int:
    """Fuse one stack, or every stack of a directory if -o names a directory.

    Args:
        arguments: The parsed options of `mmunfold fuse`.

    Returns:
        The exit status: 1 if a stack of a batch failed, otherwise 0.
    """
    paths, output_path = arguments.frames, arguments.output
    if len(paths) == 1 and paths[0].is_dir():
        is_output_file = is_writable_suffix(output_path.suffix.lower()) and not output_path.is_dir()
        if not is_output_file and (stacks := _find_stacks(paths[0], arguments.model)):
            return _fuse_batch(arguments, stacks)
        paths = list_frames(paths[0])
    outputs = _FusionPaths(output_path, arguments.map, arguments.depth, arguments.aligned)
    _fuse_stack(arguments, paths, outputs)
    return 0
