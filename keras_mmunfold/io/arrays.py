"""Conversion of a caller's arrays to images, and of results to the caller's array type.

NumPy arrays, Dask arrays and DataArrays are accepted. Dask and xarray are imported only for those.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.layout import (
    MAX_COLOR_BANDS,
    Layout,
    LayoutCandidates,
    has_alpha_band,
    has_frame_alpha,
    infer_layouts,
)
from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.nodata import write_nodata
from keras_mmunfold.image.raster_image import (
    RasterImage,
    create_lazy_plane,
    from_array,
    is_nodata,
    to_array,
)
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.inference.pipeline import LazyResult

_BAND_AXIS_REMEDY = (
    "pass band_axis=0 or band_axis=-1 for the first image, "
    "or use DataArrays with the dimensions y, x and band"
)


def _is_dataarray(array: object) -> bool:
    return hasattr(array, "dims") and hasattr(array, "coords")


def _is_dask_array(array: object) -> bool:
    return hasattr(array, "dask")


def _check_not_dataset(array: object, name: str) -> None:
    if hasattr(array, "data_vars"):
        raise InputError(f"{name} is a Dataset; select one variable, or call to_dataarray('band')")


def _validate_array(array: Any, name: str) -> Any:
    _check_not_dataset(array, name)
    if not (_is_dataarray(array) or _is_dask_array(array)):
        array = np.asanyarray(array)
    if array.ndim not in (2, 3) or np.isnan(array.shape).any():
        raise InputError(f"{name} has shape {array.shape}; expected height x width (x channels)")
    return array


def _get_values(array: Any) -> Any:
    values = array.data if _is_dataarray(array) else array
    return values if _is_dask_array(values) else np.asanyarray(values)


def _prepare_axes(array: Any, other: Any, band_axis: int | None) -> tuple[Any, list[Layout]]:
    """Order a DataArray's dimensions by name, and list the layouts that remain possible."""
    if _is_dataarray(array):
        from keras_mmunfold.io.xarray import order_dimensions

        array, band_axis = order_dimensions(array, other, band_axis)
    axes = (-1, 0) if band_axis is None else (band_axis,)
    return array, list(dict.fromkeys(Layout.from_shape(array.shape, axis) for axis in axes))


def _move_bands_last(array: Any, layout: Layout) -> Any:
    if layout.band_axis != 0:
        return array
    return (
        array.transpose(*array.dims[1:], ...) if _is_dataarray(array) else array.transpose(1, 2, 0)
    )


def _get_layout_pixels(array: Any, layout: Layout) -> Any:
    return _get_values(_move_bands_last(array, layout))


def _list_nodata_values(array: Any, nodata: float | None = None) -> list[float]:
    values = [] if nodata is None else [nodata]
    if _is_dataarray(array):
        from keras_mmunfold.io.xarray import read_nodata_values

        values += read_nodata_values(array)
    return list(dict.fromkeys(values))


def _mark_nodata(
    image: RasterImage, array: Any, values: Sequence[float]
) -> tuple[RasterImage, tuple[float, float] | None]:
    """Make the first of `values` the nodata value, and mask the others and any invalid values.

    Returns:
        The image, and the valid range that `array`, its source, declares.
    """
    valid_range = None
    if _is_dataarray(array):
        from keras_mmunfold.io.xarray import read_valid_range

        valid_range = read_valid_range(array, image.name, values)
    if valid_range and not values and valid_range[0] > 0:
        values = [0]  # Depth results mark missing pixels with 0, which must not be clipped.
    nodata = values[0] if values else None
    if len(values) < 2 and not valid_range:
        return replace(image, nodata=nodata), None

    def read_mask(rows: slice, columns: slice) -> np.ndarray:
        window = image.read_window(rows, columns)
        masks = [is_nodata(window.pixels, value) for value in values[1:]]
        if valid_range:
            masks += [window.pixels < valid_range[0], window.pixels > valid_range[1]]
        mask = np.any(masks, axis=0)
        return mask if window.mask is None else mask | window.mask

    mask = create_lazy_plane(image.pixels.shape, bool, read_mask)
    is_in_memory = isinstance(image.pixels, np.ndarray)
    return replace(image, nodata=nodata, mask=mask[:, :] if is_in_memory else mask), valid_range


def _clip_to_valid_range(
    image: RasterImage, valid_range: tuple[float, float] | None, nodata: float | None
) -> RasterImage:
    """Saturate a result's overshoot, which would be read as nodata. Nodata pixels are unchanged."""
    if valid_range is None:
        return image
    pixels = saturate_cast(np.clip(image.pixels, *valid_range), image.pixels.dtype)
    write_nodata(pixels, image.pixels, replace(image, nodata=nodata).get_nodata_mask(), nodata)
    return replace(image, pixels=pixels)


def _read_clipped_window(
    result: LazyResult, valid_range: tuple[float, float], rows: slice, columns: slice
) -> RasterImage:
    return _clip_to_valid_range(
        result.compute_window(rows, columns), valid_range, result.template.nodata
    )


class ArrayPair:
    """A target and its guide as the images `target` and `guide`.

    If either input is a Dask array, both images and the result are lazy.

    Args:
        target: NumPy array, Dask array or DataArray with 2 or 3 axes.
        guide: The guide, as any of those types.
        target_name: The target's name in error messages.
        nodata: A nodata value of the target, in addition to those in its attributes.
        band_axis: The target's band axis, 0 or -1. None infers it.
        same_size: Whether the task requires both images to have the same size.

    Raises:
        InputError: An array or `band_axis` is invalid, or the band axis or alpha is ambiguous.
    """

    def __init__(
        self,
        target: Any,
        guide: Any,
        target_name: str,
        nodata: float | None = None,
        band_axis: int | None = None,
        *,
        same_size: bool = False,
    ) -> None:
        if band_axis not in (None, 0, -1, 2):
            raise InputError(f"band_axis is {band_axis!r}, but must be 0 (first) or -1 (last)")
        names = target_name, "the guide"
        target, guide = map(_validate_array, (target, guide), names, strict=True)
        self._dims = target.dims if _is_dataarray(target) else None
        nodata_values = [_list_nodata_values(x, nodata) for x in (target, guide)]

        target, target_layouts = _prepare_axes(target, guide, band_axis)
        guide, guide_layouts = _prepare_axes(guide, target, None)
        layouts = infer_layouts(
            LayoutCandidates(
                names[0], target_layouts, partial(_get_layout_pixels, target), nodata_values[0]
            ),
            LayoutCandidates(
                names[1], guide_layouts, partial(_get_layout_pixels, guide), nodata_values[1]
            ),
            _BAND_AXIS_REMEDY,
            same_size=same_size,
        )
        self._is_bands_first = layouts[0].band_axis == 0
        target, guide = map(_move_bands_last, (target, guide), layouts, strict=True)

        georeferences: Sequence[Georeference | None] = None, None
        if _is_dataarray(target) or _is_dataarray(guide):
            from keras_mmunfold.io.xarray import read_georeferences

            guide, georeferences = read_georeferences(target, guide)
        self._arrays = target, guide

        values = [_get_values(array) for array in self._arrays]
        self._chunked_inputs = []
        if any(map(_is_dask_array, values)):
            from keras_mmunfold.io.dask import ChunkedInput

            self._chunked_inputs = list(map(ChunkedInput.from_array, values))
        images, valid_ranges = [], []
        for index, name in enumerate(names):
            has_alpha = has_alpha_band(values[index], name, nodata_values[index])
            if self._chunked_inputs:
                image = self._chunked_inputs[index].to_image(name, has_alpha)
            else:
                image = from_array(values[index], name, has_alpha)
            image, valid_range = _mark_nodata(image, self._arrays[index], nodata_values[index])
            valid_ranges.append(valid_range)
            images.append(replace(image, geo=georeferences[index]))
        self.target, self.guide = images
        self._valid_range = valid_ranges[0]

    def convert_result(self, result: LazyResult) -> Any:
        """Convert a result to the target's array type.

        Args:
            result: The result of processing `target` and `guide`.

        Returns:
            An array with the target's dtype and axis order, which is lazy if either input is.
        """
        target, guide = self._arrays
        if self._valid_range:
            read_window = partial(_read_clipped_window, result, self._valid_range)
            result = replace(result, compute_window=read_window)
        if self._chunked_inputs:
            from keras_mmunfold.io.dask import build_dask_array

            pixels = build_dask_array(result, self._chunked_inputs)
            pixels = pixels if target.ndim == 3 else pixels[..., 0]
        else:
            pixels = to_array(result.compute_image(), _get_values(target))
        if self._dims is None:
            return np.moveaxis(pixels, -1, 0) if self._is_bands_first else pixels
        from keras_mmunfold.io.xarray import build_dataarray, write_georeference

        output = build_dataarray(pixels, target)
        if result.template.geo is not self.target.geo or output.shape != target.shape:
            output = write_georeference(output, result.template.geo, target, guide)
        return output.transpose(*(output.dims[target.dims.index(dim)] for dim in self._dims))


def _load_array(array: Any) -> Any:
    return array.compute() if hasattr(array, "compute") else array


def _split_frames(frames: Any) -> list[Any]:
    _check_not_dataset(frames, "frames")
    if not hasattr(frames, "ndim"):
        return list(frames)
    shape, is_band_axis = frames.shape, False
    if _is_dataarray(frames) and frames.ndim > 2:
        from keras_mmunfold.io.xarray import find_frame_dim, is_band_dim

        frame_dim = find_frame_dim(frames)
        is_band_axis = is_band_dim(frame_dim) and frames.sizes[frame_dim] <= MAX_COLOR_BANDS
        frames = frames.transpose(frame_dim, ...)
    if len(shape) < 3 or (len(shape) == 3 and (is_band_axis or shape[-1] <= MAX_COLOR_BANDS)):
        raise InputError(f"frames has shape {shape}, which is one image; pass a list of images")
    return list(_load_array(frames))


def _order_axes(frame: Any, first: Any) -> Any:
    """Transpose a DataArray to (y, x, band). Unidentified dimensions get the order of `first`'s."""
    if not _is_dataarray(frame):
        return frame
    from keras_mmunfold.io.xarray import order_dimensions

    if set(frame.dims) == set(getattr(first, "dims", ())):
        frame = frame.transpose(*first.dims)
    return order_dimensions(frame, None, None)[0]


def _read_images(
    frames: list[Any], nodata_arguments: list[float | None]
) -> list[tuple[RasterImage, tuple[float, float] | None]]:
    """Each frame's image and valid range."""
    values = list(map(_get_values, frames))
    has_alphas = list(map(has_frame_alpha, values))
    images = []
    for index, frame in enumerate(frames):
        name, pixels = f"frame {index}", values[index]
        image = from_array(pixels, name, pixels.ndim == 3 and pixels.shape[-1] in (2, 4))
        # An all-zero band is alpha only if that of another frame is.
        if image.alpha is not None and not (
            has_alphas[index] or (any(has_alphas) and not image.alpha.any())
        ):
            raise InputError(
                f"the last band of {name} is not alpha, but data such as a cloud mask or near "
                "infrared; frames must be gray or RGB, so remove that band, and mark any invalid "
                "pixels with NaN or a masked array"
            )
        nodata_values = _list_nodata_values(frame, nodata_arguments[index])
        images.append(_mark_nodata(image, frame, nodata_values))
    return images


class ArrayFrames:
    """The frames of one `fuse` call, as the in-memory list `images`.

    Args:
        frames: A sequence of images, or one array with a frame axis.
        nodata: A nodata value, in addition to those in a DataArray's attributes.
        is_two_sensor: Whether the frames are a thermal image and an RGB image. Then `nodata`
            applies only to the first, and the second is the template of the result.

    Raises:
        InputError: `frames` is a single image, or a frame has an invalid shape, dtype or last band.
    """

    def __init__(self, frames: Any, nodata: float | None, is_two_sensor: bool) -> None:
        inputs = [
            _validate_array(_load_array(frame), f"frame {index}")
            for index, frame in enumerate(_split_frames(frames))
        ]
        self._is_two_sensor = is_two_sensor
        self._dims = [frame.dims if _is_dataarray(frame) else None for frame in inputs]
        self._arrays = ordered = [_order_axes(frame, inputs[0]) for frame in inputs]
        georeferences: list[Georeference | None] = [None] * len(inputs)
        if any(self._dims):
            from keras_mmunfold.io.xarray import read_frame_georeferences

            preferred_index = -1 if is_two_sensor else 0
            self._arrays, georeferences = read_frame_georeferences(ordered, preferred_index)
        self._is_flipped = [a is not b for a, b in zip(self._arrays, ordered, strict=True)]
        nodata_arguments = [None if is_two_sensor and k else nodata for k in range(len(inputs))]
        images = _read_images(self._arrays, nodata_arguments)
        self.images = [
            replace(image, geo=geo) for (image, _), geo in zip(images, georeferences, strict=True)
        ]
        self._valid_ranges = [valid_range for _, valid_range in images]

    def convert_results(
        self,
        fused: RasterImage,
        reference_index: int,
        maps: list[np.ndarray],
        aligned: list[RasterImage],
    ) -> list[Any]:
        """Convert fusion results to the reference frame's array type.

        Args:
            fused: The fused image.
            reference_index: Index of the frame to which the results are registered.
            maps: (height, width) auxiliary outputs, such as a depth map.
            aligned: The registered frames, or an empty list if they were not requested.

        Returns:
            The fused image, then each map, then any registered frames as one stack.
        """
        index = 1 if self._is_two_sensor else reference_index
        template, dims = self._arrays[index], self._dims[index]
        values = list(map(_get_values, self._arrays))
        # A thermal image has no band axis where the RGB image has one.
        array_template = values[index] if dims else max(values, key=np.ndim)
        stacks = (
            [np.stack([to_array(x, np.asarray(array_template)) for x in aligned])]
            if aligned
            else []
        )
        if dims is None:
            array_template = (
                np.ma.asarray(array_template)
                if any(map(np.ma.isMaskedArray, values))
                else array_template
            )
            return [to_array(fused, array_template), *maps, *stacks]
        from keras_mmunfold.io.xarray import (
            build_dataarray,
            build_map,
            build_stack,
            write_georeference,
        )

        fused = _clip_to_valid_range(fused, self._valid_ranges[index], fused.nodata)
        output = build_dataarray(to_array(fused, array_template), template)
        is_same_grid = fused.geo is self.images[index].geo and output.shape == template.shape
        if self._is_flipped[index] or not is_same_grid:
            output = write_georeference(output, fused.geo, template, self._arrays[0])
        results = [
            output,
            *(build_map(plane, output) for plane in maps),
            *(build_stack(stack, output) for stack in stacks),
        ]
        order = [output.dims[template.dims.index(dim)] for dim in dims]
        return [x.transpose(..., *order, missing_dims="ignore") for x in results]
