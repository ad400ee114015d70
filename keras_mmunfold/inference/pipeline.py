"""The inference steps that all tasks share, and results that are computed window by window."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_mmunfold.image.grid import Grid, Window, unite_windows
from keras_mmunfold.image.raster_image import RasterImage, check_size
from keras_mmunfold.inference.threads import prefetch_map

if TYPE_CHECKING:  # At run time, this import would load LiteRT for callers that only write files.
    from keras_mmunfold.inference.tiling import Tiling


def show_progress[Item](items: Sequence[Item], unit: str, show: bool) -> Iterable[Item]:
    """Wrap `items` in a progress bar, which appears only on a terminal and for several items.

    Args:
        items: The sequence to iterate over.
        unit: The bar's label for one item, such as "tile".
        show: False disables the bar.

    Returns:
        An iterable of the same items.
    """
    if not show or len(items) == 1:
        return items
    from tqdm import tqdm

    return tqdm(items, unit=unit, leave=False, disable=None)


@dataclass(frozen=True)
class LazyResult:
    """An output image whose global parameters are estimated and whose pixels are not yet computed.

    Arrays, files and Dask chunks all request their pixels from it, one window at a time.

    Attributes:
        template: An image with the output's dtype, band count and metadata, but other pixels.
        size: The output's height and width in pixels.
        tile_windows: Windows that cover each output pixel once, in the fastest order to compute.
        compute_window: Computes the pixels, alpha and mask of any (rows, columns) of the output.
        get_source_windows: Maps (rows, columns) of the output to the windows of the target and of
            the guide that contain every pixel that `compute_window` reads.
    """

    template: RasterImage
    size: tuple[int, int]
    tile_windows: Sequence[Window]
    compute_window: Callable[[slice, slice], RasterImage]
    get_source_windows: Callable[[slice, slice], tuple[Window, Window]]

    def compute_tiles(self, progress: bool = False) -> Iterator[tuple[Window, RasterImage]]:
        """Compute the `tile_windows` in order, prefetching them on worker threads.

        Args:
            progress: Whether to show a progress bar.

        Yields:
            Each window, and the output image within it.
        """
        tiles = prefetch_map(lambda window: self.compute_window(*window), self.tile_windows)
        yield from zip(show_progress(self.tile_windows, "tile", progress), tiles, strict=True)

    def compute_image(self, progress: bool = False) -> RasterImage:
        """Compute the entire output in memory.

        Args:
            progress: Whether to show a progress bar.

        Returns:
            An image of `size`, with the dtype and metadata of `template`.

        Raises:
            InputError: If the output exceeds the size limit for images in memory.
        """
        check_size("the result", *self.size, self.template.pixels.shape[-1])
        if len(self.tile_windows) == 1:
            return self.template.with_planes(
                self.compute_window(*self.tile_windows[0]).get_planes()
            )
        planes: dict[str, np.ndarray] = {}
        for window, tile in self.compute_tiles(progress):
            for name, plane in tile.get_planes().items():
                if name not in planes:
                    planes[name] = np.zeros((*self.size, plane.shape[-1]), plane.dtype)
                planes[name][window] = plane
        return self.template.with_planes(planes)


def _compute_concatenated_window(
    results: Sequence[LazyResult], rows: slice, columns: slice
) -> RasterImage:
    images = [result.compute_window(rows, columns) for result in results]
    planes = {
        name: np.dstack([image.get_planes()[name] for image in images])
        for name in images[0].get_planes()
    }
    if "alpha" in planes:
        planes["alpha"] = planes["alpha"].min(axis=-1, keepdims=True)
    return images[0].with_planes(planes)


def _unite_source_windows(
    results: Sequence[LazyResult], rows: slice, columns: slice
) -> tuple[Window, Window]:
    windows = [result.get_source_windows(rows, columns) for result in results]
    target_windows, guide_windows = zip(*windows, strict=True)
    return unite_windows(target_windows), unite_windows(guide_windows)


def concatenate_results(results: Sequence[LazyResult]) -> LazyResult:
    """Join results along the band axis.

    Args:
        results: Results of one size. The first one's template has the bands of them all.

    Returns:
        The joined result.
    """
    if len(results) == 1:
        return results[0]
    return replace(
        results[0],
        compute_window=partial(_compute_concatenated_window, results),
        get_source_windows=partial(_unite_source_windows, results),
    )


class Pipeline[Item, Inputs, Outputs, Result](ABC):
    """The inference steps that every task has.

    `estimate_parameters` runs once. `process` then runs the other three steps for each item: a
    tile for restoration, or a frame for fusion.
    """

    @abstractmethod
    def estimate_parameters(self) -> None:
        """Estimate and store everything that depends on the whole input."""

    @abstractmethod
    def preprocess(self, item: Item) -> Inputs:
        """Read and normalize one item.

        Args:
            item: The tile or frame to process.

        Returns:
            The network's inputs, with anything else that `postprocess` needs.
        """

    @abstractmethod
    def run_network(self, inputs: Inputs) -> Outputs:
        """Run the network on one item.

        Args:
            inputs: The result of `preprocess`.

        Returns:
            The network's outputs.
        """

    @abstractmethod
    def postprocess(self, inputs: Inputs, outputs: Outputs) -> Result:
        """Convert the network's outputs to the item's result.

        Args:
            inputs: The result of `preprocess`.
            outputs: The result of `run_network`.

        Returns:
            The item's result.
        """

    def process(self, item: Item) -> Result:
        """Run `preprocess`, `run_network` and `postprocess` on one item.

        Args:
            item: The tile or frame to process.

        Returns:
            The result of `postprocess`.
        """
        inputs = self.preprocess(item)
        return self.postprocess(inputs, self.run_network(inputs))


class TiledPipeline(Pipeline[Any, Any, Any, np.ndarray]):
    """A pipeline that stitches any window of its output from overlapping tiles.

    Dask pickles a pipeline, and several threads compute windows at once. Attributes must therefore
    be picklable, and must not change after `estimate_parameters`, which sets those below.

    Attributes:
        template: An image with the output's dtype, band count and metadata.
        tiling: The tiles of the working grid, on which the network runs.
        output_on_working_grid: The output's pixels, in coordinates of the working grid.
    """

    template: RasterImage
    tiling: Tiling
    output_on_working_grid: Grid

    @abstractmethod
    def compute_window(self, rows: slice, columns: slice) -> RasterImage:
        """Compute one window of the output.

        Args:
            rows: The window's rows in the output.
            columns: The window's columns in the output.

        Returns:
            The pixels, alpha and mask, in the dtype and units of `template`.
        """

    @abstractmethod
    def get_source_windows(self, rows: slice, columns: slice) -> tuple[Window, Window]:
        """Return the input windows that `compute_window` depends on.

        Args:
            rows: The window's rows in the output.
            columns: The window's columns in the output.

        Returns:
            A window of the target and one of the guide, which contain every pixel that is read.
        """

    def process_tile(self, rows: slice, columns: slice) -> np.ndarray:
        """Process one tile. By default, the item that `process` receives is the tile's window.

        Args:
            rows: The tile's rows in the working grid, halo included.
            columns: The tile's columns in the working grid, halo included.

        Returns:
            An array of shape (height, width, bands). Values in the halo are unreliable.
        """
        return self.process((rows, columns))

    def stitch_tiles(self, rows: slice, columns: slice) -> np.ndarray:
        """Process the tiles that cover a window, and stitch them without their halos.

        Args:
            rows: The window's rows in the working grid.
            columns: The window's columns in the working grid.

        Returns:
            An array of shape (height, width, bands), in the units of `process_tile`.
        """
        return self.tiling.stitch_tiles(self.process_tile, rows, columns)

    def build_lazy_result(self) -> LazyResult:
        """Run `estimate_parameters`, and defer all other steps.

        Returns:
            A result that computes its windows with this pipeline.
        """
        self.estimate_parameters()
        grid = self.output_on_working_grid
        windows = self.tiling.get_windows_on(grid)
        return LazyResult(
            self.template, grid.size, windows, self.compute_window, self.get_source_windows
        )
