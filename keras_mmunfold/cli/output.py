"""Writing a command's output images, singly or as a resumable batch."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from keras_mmunfold.cli.process import EXPECTED_ERRORS, report_error
from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import BAD_BAND_ITEM, BandMetadata, Tags
from keras_mmunfold.image.raster_image import RasterImage, mark_fused
from keras_mmunfold.image.values import ValueRange
from keras_mmunfold.inference.pipeline import LazyResult, show_progress
from keras_mmunfold.io.conversions import convert_bit_depth, promote_bit_depth
from keras_mmunfold.io.discovery import normalize_filename
from keras_mmunfold.io.formats import (
    Reader,
    build_stack_reader,
    check_format,
    check_suffix,
    find_required_suffix,
    is_tiff,
    is_writable_suffix,
    requires_geotiff,
    write_image,
    write_raster,
)
from keras_mmunfold.io.identification import JPEG_SUFFIXES, PNG_COMPATIBLE_SUFFIXES


def _strip_band_metadata(band: BandMetadata) -> BandMetadata:
    flags = {key: value for key, value in band.items.get("", {}).items() if key == BAD_BAND_ITEM}
    return replace(band, name="", items={"": flags} if flags else {})


def _strip_metadata(image: RasterImage) -> RasterImage:
    """Keep only what interprets the values: color space, scales, bad-band flags and nodata."""
    return replace(
        image,
        geo=None,
        tags=Tags(color_chunks=image.tags.color_chunks),
        bands=tuple(map(_strip_band_metadata, image.bands)),
    )


@dataclass(frozen=True)
class OutputOptions:
    """The command-line options that affect output files.

    Attributes:
        command: The command name. The outputs of "fuse" are marked as fused.
        overwrite: Whether to replace existing files.
        bit_depth: 8 or 16 bits per sample, or None for the input's.
        format: The file extension without the dot, or None for the input's.
        strip_metadata: Whether to remove the metadata that pixel values do not depend on.
        colormap: The colormap to render a single-band output with, or None.
        colormap_range: The values that the colormap spans, or None for those of each image.
        nodata: A nodata value that the input file did not declare, such as `--nodata`, or None.
    """

    command: str = ""
    overwrite: bool = False
    bit_depth: int | None = None
    format: str | None = None
    strip_metadata: bool = False
    colormap: str | None = None
    colormap_range: ValueRange | None = None
    nodata: float | None = None

    @classmethod
    def from_arguments(cls, arguments: Namespace) -> OutputOptions:
        """Collect the output options of a command.

        Args:
            arguments: The parsed command line.

        Returns:
            The options, with defaults for those that the command lacks.
        """
        names = (field.name for field in fields(cls) if field.name in arguments)
        return cls(**{name: getattr(arguments, name) for name in names})

    def select_suffix(self, input_path: Path) -> str:
        """Select the file extension of an output in a batch.

        Args:
            input_path: The input that the output is computed from.

        Returns:
            The extension, with its dot: the input's, unless an option overrides it or that format
            cannot store the output.
        """
        input_suffix = input_path.suffix.lower()
        if self.format or self.colormap:
            return f".{self.format or 'png'}"
        if required_suffix := find_required_suffix(input_path):
            return required_suffix
        if self.bit_depth == 16 and input_suffix in (*JPEG_SUFFIXES, ".webp"):
            return ".tif"
        if is_writable_suffix(input_suffix):
            return input_path.suffix
        return ".png" if input_suffix in PNG_COMPATIBLE_SUFFIXES else ".tif"

    def prepare_input(self, image: RasterImage) -> RasterImage:
        """Validate an input against the options, and promote it to the output's bit depth.

        Args:
            image: A target or a frame.

        Returns:
            The image, with at least `bit_depth` bits per sample.

        Raises:
            InputError: If `colormap` is combined with several bands or with `bit_depth`.
        """
        if self.colormap and (band_count := image.pixels.shape[-1]) > 1:
            raise InputError(f"{image.name} has {band_count} bands; --colormap renders only one")
        if self.colormap and self.bit_depth:
            raise InputError("--colormap always writes 8-bit images; omit --bit-depth")
        return promote_bit_depth(image, self.bit_depth) if self.bit_depth else image

    def build_frame_reader(self, paths: Sequence[Path]) -> Reader:
        """Build the reader of one stack.

        Args:
            paths: All frames of the stack.

        Returns:
            A function that reads one of `paths` and applies `prepare_input`.
        """
        read_frame = build_stack_reader(paths)
        return lambda path: self.prepare_input(read_frame(path))

    def check_output_format(
        self, path: Path, template: RasterImage, size: tuple[int, int] | None = None
    ) -> None:
        """Check, before inference, that the format of `path` can store the output.

        Args:
            path: The output file.
            template: An image with the output's dtype, bands and metadata.
            size: The output's (height, width), or None for that of `template`.

        Raises:
            InputError: If the extension conflicts with `format`, or cannot store the output.
        """
        check_suffix(path)
        if self.format and path.suffix.lower() != f".{self.format}":
            raise InputError(f"{path} does not end in .{self.format}; omit --format")
        converted = replace(self._convert_template(path, template), mask=None)
        check_format(path, converted, size or template.size)

    def write_output(self, path: Path, output: RasterImage | LazyResult) -> None:
        """Apply the options to an output, and write it atomically.

        Args:
            path: The output file.
            output: The image. A `LazyResult` is streamed to a GeoTIFF one window at a time.
        """
        if isinstance(output, LazyResult):
            self.check_output_format(path, output.template, output.size)
            template = self._convert_template(path, output.template)
            if not self.colormap and requires_geotiff(path, template, output.size):
                tiles = (
                    (window, self._convert_output(path, tile))
                    for window, tile in output.compute_tiles(True)
                )
                write_raster(path, template, output.size, tiles, self.overwrite)
                return
            output = output.compute_image(True)
        write_image(path, self._convert_output(path, output), self.overwrite)

    def _convert_output(self, path: Path, image: RasterImage) -> RasterImage:
        if self.colormap:
            from keras_mmunfold.visualization import render_colormap

            tags = replace(image.tags, color_chunks={})  # The colormap is sRGB.
            image = replace(render_colormap(image, self.colormap, self.colormap_range), tags=tags)
        if self.bit_depth:
            image = convert_bit_depth(image, self.bit_depth)
        if self.strip_metadata:
            image = _strip_metadata(image)
        if self.nodata is not None and not is_tiff(path):
            image = replace(image, nodata=None)  # The input file had no nodata tag either.
        return mark_fused(image) if self.command == "fuse" else image

    def _convert_template(self, path: Path, image: RasterImage) -> RasterImage:
        """Convert only the first pixel, which gives the dtype and metadata of the file."""
        return self._convert_output(path, replace(image.read_window(slice(1), slice(1)), mask=None))


class BatchItem(NamedTuple):
    """One image pair or stack of a batch.

    Attributes:
        output_paths: Every file that the item writes.
        input_paths: The files that it reads.
        write_outputs: Computes and writes the outputs; without `overwrite`, only the missing ones.
    """

    output_paths: Sequence[Path]
    input_paths: Sequence[Path]
    write_outputs: Callable[[], object]


def _check_batch_outputs(
    name: str, item: BatchItem, output_counts: Counter[str], input_paths: set[Path]
) -> None:
    for path in item.output_paths:
        if output_counts[normalize_filename(path)] > 1:
            raise InputError(f"{name} and another input have the same name; rename one")
        if path.resolve() in input_paths:
            raise InputError(f"{path} is also an input; choose another output directory")


def run_batch(items: Mapping[str, BatchItem], overwrite: bool) -> int:
    """Process every item, continue after errors, and print a summary.

    Args:
        items: The items, keyed by the name to use in error messages.
        overwrite: Whether to recompute the items whose outputs all exist.

    Returns:
        The exit status: 1 if any item failed, otherwise 0.
    """
    input_paths = {path.resolve() for item in items.values() for path in item.input_paths}
    output_counts = Counter(
        normalize_filename(path) for item in items.values() for path in item.output_paths
    )
    written_count = skipped_count = failed_count = 0
    for name in show_progress(list(items), "image", True):
        item = items[name]
        try:
            _check_batch_outputs(name, item, output_counts, input_paths)
            if not overwrite and all(path.is_file() for path in item.output_paths):
                skipped_count += 1
                continue
            item.write_outputs()
            written_count += 1
        except EXPECTED_ERRORS as error:
            report_error(error)
            failed_count += 1
    print(f"{written_count} written, {skipped_count} already there, {failed_count} failed")
    return int(failed_count > 0)
