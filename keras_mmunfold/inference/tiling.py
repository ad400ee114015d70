"""Division of an image into overlapping tiles, and stitching of their outputs."""

from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from keras_mmunfold.errors import check_range
from keras_mmunfold.image.grid import Grid, Window, WindowReader, get_window_size
from keras_mmunfold.inference.network import Manifest

# A pixel of a tile with this many pixels costs twice as much as one of a tiny tile, because the
# network's tensors outgrow the cache. Fitted to the presets on two cores.
_CACHE_PIXELS = 1_000_000
# The cost of a tile apart from its pixels, in pixels: Python, and the dispatch of each operator.
_OVERHEAD_PIXELS = 6_000
_MAX_TILE = 512  # Limits memory: a network needs up to 900 bytes for each pixel of a tile.
# A window may extend this many pixels into a halo, since a resampling kernel's tails weigh little.
_FREE_MARGIN = 6


class Span(NamedTuple):
    """A tile's extent along one axis, in image pixels.

    Attributes:
        outer: The pixels that it reads, halo included.
        inner: The pixels for which its output is used.
    """

    outer: slice
    inner: slice

    @property
    def length(self) -> int:
        """The number of pixels in `outer`."""
        return self.outer.stop - self.outer.start

    @property
    def inner_in_tile(self) -> slice:
        """`inner`, relative to the start of `outer`."""
        return slice(self.inner.start - self.outer.start, self.inner.stop - self.outer.start)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _split_axis(length: int, tile: int, overlap: int, multiple: int) -> list[Span]:
    """Return spans of one outer length, except the last when `length` is no multiple.

    Neighbors share at least `overlap` pixels, which is a multiple of `multiple`.
    """
    if length <= tile + overlap:
        return [Span(slice(0, length), slice(0, length))]
    steps = -(-(length - overlap) // multiple)
    count = -(-steps // max(tile // multiple, 1))
    stride = -(-steps // count)
    starts = [min(index * stride, steps - stride) * multiple for index in range(count)]
    bounds = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        Span(slice(start, min(start + stride * multiple + overlap, length)), slice(*inner))
        for start, inner in zip(starts, pairwise(bounds), strict=True)
    ]


@lru_cache(16)
def _select_tile_size(size: tuple[int, int], overlap: int, multiple: int) -> tuple[int, int]:
    """Return the tile height and width, without overlap, of the least total cost.

    The thread count is ignored, so that a result does not depend on the machine.
    """

    def list_options(length: int) -> list[tuple[int, int, int]]:
        """Each distinct span count and span length, with a tile size that gives them."""
        options = {}
        for tile in range(_MAX_TILE, 0, -max(multiple, 16)):
            spans = _split_axis(length, tile, overlap, multiple)
            options[len(spans), spans[0].length] = tile
        return [(*key, tile) for key, tile in options.items()]

    def estimate_cost(options: tuple[tuple[int, int, int], ...]) -> float:
        (row_count, height, _), (column_count, width, _) = options
        pixels, tile_count = height * width, row_count * column_count
        return tile_count * (pixels * (1 + pixels / _CACHE_PIXELS) + _OVERHEAD_PIXELS)

    rows, columns = min(product(*map(list_options, size)), key=estimate_cost)
    return rows[2], columns[2]


class Tiling:
    """Computes any window of an image from tiles, whose halos are discarded.

    Args:
        size: The image's height and width.
        manifest: Its `reach` is the halo, and tiles start on multiples of its `multiple`.
        tile: The tile size in pixels, without the halo. None selects height and width by cost.
        margin: How many pixels the windows of `get_windows_on` read beyond a tile's inner part.

    Attributes:
        tiles: The rows and columns of each tile, grouped by shape with the largest first. A change
            of shape costs LiteRT as much as a tile, and more if it must allocate.
    """

    def __init__(
        self, size: tuple[int, int], manifest: Manifest, tile: int | None = None, margin: int = 0
    ) -> None:
        self._size, self._multiple = size, manifest.multiple
        self._halo, self._margin = manifest.reach, margin
        halo = manifest.reach + max(margin - _FREE_MARGIN, 0)
        self._overlap = _round_up(2 * halo, self._multiple)
        if tile is None:
            self._tile_size = _select_tile_size(size, self._overlap, self._multiple)
        else:
            check_range("tile", tile, 16)
            self._tile_size = tile, tile
        self._planned_spans = [
            _split_axis(length, tile_size, self._overlap, self._multiple)
            for length, tile_size in zip(size, self._tile_size, strict=True)
        ]
        self.tiles = sorted(
            product(*self._planned_spans), key=lambda spans: [-x.length for x in spans]
        )

    def _add_halo(self, start: int, stop: int, axis: int) -> slice:
        start = max(start - self._halo, 0) // self._multiple * self._multiple
        return slice(start, min(_round_up(stop + self._halo, self._multiple), self._size[axis]))

    def _find_spans(self, window: slice, axis: int) -> list[Span]:
        """Prefer a planned span that contains `window`, because planned spans share a shape."""
        for span in self._planned_spans[axis]:
            if max(span.inner.start - window.start, window.stop - span.inner.stop) <= self._margin:
                return [Span(span.outer, window)]
        count = -(-(window.stop - window.start) // (self._tile_size[axis] + self._overlap))
        bounds = np.linspace(window.start, window.stop, count + 1).astype(int).tolist()
        return [Span(self._add_halo(*inner, axis), slice(*inner)) for inner in pairwise(bounds)]

    def get_windows_on(self, grid: Grid) -> list[Window]:
        """Map the tiles to another grid.

        Args:
            grid: An axis-aligned grid, whose matrix leads to the tiled image's pixels.

        Returns:
            Windows that cover `grid` once, each about one tile, in the order of `tiles`.
        """

        def map_span(span: Span, axis: int) -> slice:
            step, origin = grid.matrix[1 - axis, [1 - axis, 2]]
            ends = [
                (end - 0.5 - origin) / step + 0.5 for end in (span.inner.start, span.inner.stop)
            ]
            start, stop = np.clip(np.rint(ends), 0, grid.size[axis]).astype(int).tolist()
            is_last = span.inner.stop == self._size[axis]
            return slice(start if span.inner.start else 0, grid.size[axis] if is_last else stop)

        windows = [(map_span(rows, 0), map_span(columns, 1)) for rows, columns in self.tiles]
        return [window for window in windows if min(get_window_size(window)) > 0]

    def get_source_window(self, rows: slice, columns: slice) -> Window:
        """Find the pixels that `stitch` reads.

        Args:
            rows: The rows of the requested window.
            columns: Its columns.

        Returns:
            The bounding window of its tiles, halos included.
        """
        spans = self._find_spans(rows, 0), self._find_spans(columns, 1)
        rows, columns = (slice(axis[0].outer.start, axis[-1].outer.stop) for axis in spans)
        return rows, columns

    def stitch_tiles(self, compute_tile: WindowReader, rows: slice, columns: slice) -> np.ndarray:
        """Compute a window from the tiles that cover it.

        Args:
            compute_tile: Maps a tile's rows and columns, halo included, to its output.
            rows: The rows of the requested window.
            columns: Its columns.

        Returns:
            The height x width x channels output in that window.
        """
        outputs = [
            [
                [compute_tile(y.outer, x.outer)[y.inner_in_tile, x.inner_in_tile]]
                for x in self._find_spans(columns, 1)
            ]
            for y in self._find_spans(rows, 0)
        ]
        return outputs[0][0][0] if len(outputs) == len(outputs[0]) == 1 else np.block(outputs)
