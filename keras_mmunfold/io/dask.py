"""Conversion of Dask arrays to lazy images, and of a `LazyResult` to a Dask array."""

import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import dask
import dask.array as da
import numpy as np

from keras_mmunfold.image.grid import Window
from keras_mmunfold.image.raster_image import (
    RasterImage,
    check_size,
    create_lazy_plane,
    from_array,
    to_array,
)
from keras_mmunfold.inference.pipeline import LazyResult

# Set inside a Dask task: the window and the pixels of each input's block, by the input's key.
_task_blocks: ContextVar[dict[str, tuple[Window, np.ndarray]]] = ContextVar("task_blocks")


@dataclass
class ChunkedInput:
    """An input array that a Dask task reads only through the block that it receives.

    A task that computed its own input would hide that dependency from the scheduler.

    Attributes:
        array: (height, width, bands) Dask array. It is not pickled.
        key: Identifies this input's block inside a task.
    """

    array: Any
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_array(cls, array: Any) -> ChunkedInput:
        """Wrap an array.

        Args:
            array: (height, width) or (height, width, bands) NumPy or Dask array.

        Returns:
            An input with a band axis and a unique key.
        """
        return cls(da.asanyarray(array if array.ndim == 3 else array[..., None]))

    def __getstate__(self) -> dict[str, Any]:
        return {"array": None, "key": self.key}

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Read a window: from the current task's block, or outside a task by computing it.

        Args:
            rows: Row slice with explicit bounds.
            columns: Column slice with explicit bounds.

        Returns:
            (rows, columns, bands) array.

        Raises:
            IndexError: The window exceeds the task's block.
        """
        if self.key not in _task_blocks.get({}):
            return self.array[rows, columns].compute()
        window, block = _task_blocks.get()[self.key]
        block_slices = [
            slice(
                requested.start - available.start, requested.stop - available.start, requested.step
            )
            for requested, available in zip((rows, columns), window, strict=True)
        ]
        if any(
            span.start < 0 or span.stop > length
            for span, length in zip(block_slices, block.shape, strict=False)
        ):
            raise IndexError(f"window {rows, columns} exceeds the declared source window {window}")
        return block[*block_slices]

    def to_image(self, name: str, has_alpha: bool) -> RasterImage:
        """Wrap the array in an image with lazy planes.

        Args:
            name: The image's name in error messages.
            has_alpha: Whether the last band is alpha.

        Returns:
            The image, which has a mask if the chunks are masked arrays.

        Raises:
            InputError: The dtype or the size is not supported.
        """
        size, band_count = self.array.shape[:2], self.array.shape[2]
        check_size(name, *self.array.shape, windowed=True)
        template = from_array(np.zeros((1, 1, band_count), self.array.dtype), name, has_alpha)
        color_bands = slice(0, band_count - has_alpha)

        def create_plane(extract: Any, bands: slice, dtype: Any) -> np.ndarray:
            shape = (*size, bands.stop - bands.start)
            return create_lazy_plane(
                shape,
                dtype,
                lambda *window: np.asarray(extract(self.read(*window))[..., bands], dtype),
            )

        planes = {"pixels": create_plane(np.ma.getdata, color_bands, template.pixels.dtype)}
        if has_alpha:
            planes["alpha"] = create_plane(
                np.ma.getdata, slice(band_count - 1, band_count), template.pixels.dtype
            )
        if np.ma.isMaskedArray(da.utils.meta_from_array(self.array)):
            planes["mask"] = create_plane(np.ma.getmaskarray, color_bands, bool)
        return template.with_planes(planes)


@dataclass(frozen=True)
class _InputBlocks:
    """The rows of one input that each row of output chunks reads, and likewise the columns."""

    key: str
    rows: list[slice]
    columns: list[slice]

    def gather_blocks(self, array: Any) -> Any:
        """Build an array whose chunks are these overlapping blocks of `array`."""
        for axis, spans in enumerate((self.rows, self.columns)):
            parts = [array[(slice(None),) * axis + (span,)].rechunk({axis: -1}) for span in spans]
            array = da.concatenate(parts, axis)
        return array.rechunk({2: -1})


@dataclass(frozen=True)
class _ChunkPlan:
    """The state that all tasks share: the result, its chunk boundaries and its input blocks."""

    result: LazyResult
    rows: list[slice]
    columns: list[slice]
    inputs: list[_InputBlocks]


def _compute_chunk(plan: _ChunkPlan, *blocks: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
    row, column, _ = block_id
    blocks_by_key = {
        source.key: ((source.rows[row], source.columns[column]), block)
        for source, block in zip(plan.inputs, blocks, strict=True)
    }
    token = _task_blocks.set(blocks_by_key)
    try:
        return to_array(plan.result.compute_window(plan.rows[row], plan.columns[column]), blocks[0])
    finally:
        _task_blocks.reset(token)


def _merge_spans(bounds: np.ndarray, axis: int) -> list[slice]:
    """Merge the chunks' (start, stop) along `axis` into one slice per row or column of chunks."""
    starts, stops = bounds[..., 0].min(axis).tolist(), bounds[..., 1].max(axis).tolist()
    return [slice(start, max(stop, start + 1)) for start, stop in zip(starts, stops, strict=True)]


def build_dask_array(result: LazyResult, inputs: list[ChunkedInput]) -> Any:
    """Build a Dask array with one chunk for each window of a result.

    The values therefore do not depend on how the inputs are chunked.

    Args:
        result: The result, whose images come from `inputs`.
        inputs: The target, then the guide.

    Returns:
        (height, width, bands) Dask array with the target's dtype.
    """
    rows, columns = (
        [
            slice(*span)
            for span in sorted(
                {(window[axis].start, window[axis].stop) for window in result.tile_windows}
            )
        ]
        for axis in (0, 1)
    )
    source_windows = [result.get_source_windows(*window) for window in product(rows, columns)]
    bounds = np.reshape(
        [
            (span.start, span.stop)
            for windows in source_windows
            for window in windows
            for span in window
        ],
        (len(rows), len(columns), len(inputs), 2, 2),
    )
    blocks = [
        _InputBlocks(
            source.key, _merge_spans(bounds[:, :, k, 0], 1), _merge_spans(bounds[:, :, k, 1], 0)
        )
        for k, source in enumerate(inputs)
    ]
    target = inputs[0].array
    lengths = [tuple(span.stop - span.start for span in spans) for spans in (rows, columns)]
    return da.map_blocks(
        _compute_chunk,
        dask.delayed(_ChunkPlan(result, rows, columns, blocks), pure=False, traverse=False),
        *(
            input_blocks.gather_blocks(source.array)
            for input_blocks, source in zip(blocks, inputs, strict=True)
        ),
        chunks=(*lengths, (target.shape[2],)),
        meta=da.utils.meta_from_array(target),
        token="mmunfold",
    )
