"""Fusion of a thermal infrared image and a visible image of any sizes and fields of view."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import override

import cv2
import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.measurement import MtfSpec, check_registered
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import (
    ImageFormat,
    RasterImage,
    check_same_extent,
    with_nodata,
)
from keras_mmunfold.image.resampling import (
    blur_image,
    compute_luminance,
    ensure_channel_axis,
    resize_image,
    to_rgb,
)
from keras_mmunfold.image.values import (
    ValueRange,
    estimate_measurement_range,
    estimate_photo_range,
    get_full_scale,
    get_sample_stride,
    saturate_cast,
)
from keras_mmunfold.inference.network import Manifest
from keras_mmunfold.metrics.fusion import compute_q_abf, compute_scd, compute_vif, to_gray_levels
from keras_mmunfold.operators.sensor import Sensor
from keras_mmunfold.tasks import open_task_network
from keras_mmunfold.tasks.base import RasterPairs, SampleInputs, load_motorcycle
from keras_mmunfold.tasks.fusion import BlendResult, FrameInputs, Fusion, FusionPipeline
from keras_mmunfold.tasks.stack import Frame, FrameReader, FrameSource, Stack
from keras_mmunfold.tasks.upscaling import (
    Upscaling,
    measure_pair,
    plan_upscale,
    resample_guide_to_output,
    resample_target_to_output,
)

_THERMAL_INDEX, _VISIBLE_INDEX = 0, 1
_UPSCALING_MODEL = "spectral"  # Resamples the thermal image to the visible image's grid.
_MIN_DISPLACEMENT = 1.0  # In pixels. Below this, images of equal size are not resampled.
_MIN_UPSCALING_RATIO = 1.1  # Below this, the thermal image lacks no detail and is interpolated.
_MIN_RELATIVE_CHROMA = 0.01  # Of a color image: the mean channel spread over the value range.
# Normalized. The source map selects the thermal image where the luminance changes by this much.
_MIN_THERMAL_CHANGE = 0.1


class _InfraredPipeline(FusionPipeline):
    """Changes only the visible frame's luminance, and keeps its detail above inference resolution.

    The only item is the visible frame.
    """

    @override
    def estimate_parameters(self) -> None:
        self._thermal = self.stack.compute_gray(self.stack.get_frame(_THERMAL_INDEX))

    @override
    def iter_frames(self) -> Iterable[tuple[int, Frame]]:
        return self.stack.iter_frames([_VISIBLE_INDEX])

    @override
    def preprocess(self, item: tuple[int, Frame]) -> FrameInputs:
        index, frame = item
        visible = to_rgb(self.stack.normalize(frame.downsampled))
        return FrameInputs(index, frame, {"infrared": self._thermal, "visible": visible})

    @override
    def postprocess(self, inputs: FrameInputs, outputs: np.ndarray) -> None:
        self._visible = inputs.frame.pixels
        # The network adds the same luminance change to all three channels.
        change = outputs[..., 1] - inputs.images["visible"][..., 1]
        self._luminance_change = cv2.resize(change, self._visible.shape[1::-1])

    @override
    def finalize(self) -> BlendResult:
        stack, change = self.stack, self._luminance_change
        black_level, scale = stack.value_range.offset, stack.value_range.scale
        pixels = cv2.merge([change * np.float32(scale)] * self._visible.shape[-1])
        pixels = ensure_channel_axis(pixels) + self._visible
        low, high = min(black_level, stack.min_value), max(black_level + scale, stack.max_value)
        pixels.clip(low, high, out=pixels)
        return BlendResult(pixels, lambda: (np.abs(change) < _MIN_THERMAL_CHANGE).astype(np.uint8))


class InfraredTask(Fusion):
    """Infrared-visible fusion: the visible image, with thermal contrast in its luminance."""

    name = "infrared"
    inputs = ("infrared", "visible")
    networks = {"fast": "keras_mmunfold.models.fusion:InfraredFuser"}
    dataset = "keras_mmunfold.data.fusion:InfraredDataset"
    loss = "infrared"
    pipeline = _InfraredPipeline
    max_inference_pixels = 2**21
    motion_models = ()
    is_two_sensor = True

    @override
    def estimate_value_range(self, pixels: np.ndarray, manifest: Manifest) -> ValueRange:
        """Use the dtype's full scale for a display image, and stretch radiometric values."""
        measured, full_scale = estimate_measurement_range(pixels), get_full_scale(pixels.dtype)
        is_display_image = pixels.dtype == np.uint8 or (
            measured.offset > -0.05 * full_scale
            and 0.25 * full_scale < measured.scale < 1.05 * full_scale - measured.offset
        )
        return ValueRange(0.0, full_scale) if is_display_image else measured

    @override
    def prepare_frames(
        self,
        frames: Sequence[FrameSource],
        read: FrameReader,
        manifest: Manifest,
        *,
        align: bool,
        reference: int | None,
        nodata: float | None,
        sensor: Sensor | None,
    ) -> tuple[Sequence[FrameSource], FrameReader]:
        """Register the thermal image, and crop the visible image to its field of view.

        `nodata` applies to the thermal image only.

        Raises:
            InputError: `frames` is neither a thermal and a visible image, in that order and each
                gray or RGB, nor one radiometric JPEG; or the images match nowhere.
        """
        thermal, visible = _read_pair(frames, read)
        _check_pair(thermal, visible)
        if nodata is not None:
            thermal = with_nodata(thermal, nodata)
        if sensor:
            sensor.check_images(thermal, visible)
        value_range = self._select_thermal_range(thermal, manifest, sensor)
        thermal = _normalize_thermal(thermal, value_range)
        sensor = sensor and _normalize_sensor(sensor, thermal, value_range)
        align_to = "target" if reference == _THERMAL_INDEX else "guide"
        thermal_pixels, visible = _resample_to_common_grid(
            thermal, visible, align, align_to, sensor
        )
        return [_make_thermal_frame(thermal_pixels, thermal.name, visible), visible], read

    @override
    def estimate_sensors(
        self, pairs: RasterPairs, manifest: Manifest, blur: MtfSpec, register: bool
    ) -> list[Sensor]:
        task, network = open_task_network(Upscaling, _UPSCALING_MODEL)
        return task.estimate_sensors(pairs, network.manifest, blur, register)

    @override
    def select_reference_frame(self, stack: Stack) -> int:
        return _VISIBLE_INDEX

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        """Simulate a low-light scene whose foreground is warm."""
        visible, disparity = load_motorcycle()
        foreground = np.clip(6 * (disparity - blur_image(disparity, 40)), 0, 1)
        thermal = blur_image(0.25 + 0.6 * foreground - 0.15 * compute_luminance(visible), 1.2)
        return SampleInputs(thermal, 0.45 * visible, visible)

    @override
    def compute_scores(self, frames: Sequence[np.ndarray], fused: np.ndarray) -> dict[str, float]:
        gray_frames, gray_fused = [to_gray_levels(frame) for frame in frames], to_gray_levels(fused)
        return {
            "Qabf": float(compute_q_abf(gray_frames, gray_fused)),
            "VIF": float(compute_vif(gray_frames, gray_fused)),
            "SCD": float(compute_scd(gray_frames, gray_fused)),
        }

    def _select_thermal_range(
        self, thermal: RasterImage, manifest: Manifest, sensor: Sensor | None
    ) -> ValueRange:
        """Return the range of the rig's calibrated values, or else of this image's."""
        if sensor and (ranges := sensor.target_format.ranges):
            bounds = np.array([(x.offset, x.offset + x.scale) for x in ranges])
            return self.estimate_value_range(saturate_cast(bounds, thermal.pixels.dtype), manifest)
        pixels = inpaint_nodata(thermal.pixels, thermal.get_nodata_mask())
        return self.estimate_value_range(pixels, manifest)


def _normalize_thermal(thermal: RasterImage, value_range: ValueRange) -> RasterImage:
    """Return one normalized channel with NaN at nodata. False color becomes its luminance."""
    nodata_mask = thermal.get_nodata_mask()
    pixels = np.where(nodata_mask, 0, thermal.pixels)
    gray = compute_luminance(value_range.normalize(pixels).clip(-0.5, 1.5))
    gray = np.where(nodata_mask.any(axis=-1, keepdims=True), np.float32("nan"), gray)
    return RasterImage(gray, thermal.name, geo=thermal.geo, guide_transform=thermal.guide_transform)


def _normalize_sensor(sensor: Sensor, normalized: RasterImage, value_range: ValueRange) -> Sensor:
    """Convert a sensor to the units of the result of `_normalize_thermal`."""
    band, scale = sensor.select_band(0), value_range.scale or 1
    ranges = [
        ValueRange((x.offset - value_range.offset) / scale, x.scale / scale)
        for x in band.target_format.ranges
    ]
    noise = tuple(sigma / scale for sigma in band.noise)
    return replace(band, target_format=ImageFormat.from_image(normalized, ranges), noise=noise)


def _read_pair(sources: Sequence[FrameSource], read: FrameReader) -> list[RasterImage]:
    """Return the thermal and the visible image, from two sources or one radiometric JPEG."""
    if len(sources) == 1 and isinstance(sources[0], Path):
        from keras_mmunfold.io.camera import read_radiometric

        return list(read_radiometric(sources[0]))
    if len(sources) != 2:
        raise InputError(
            f"expected two frames, the infrared and the visible image, but got {len(sources)}"
        )
    return [source if isinstance(source, RasterImage) else read(source) for source in sources]


def _check_pair(thermal: RasterImage, visible: RasterImage) -> None:
    """Raise an `InputError` if a channel count is unsupported, or the images appear swapped."""
    for image in (thermal, visible):
        if (channel_count := image.pixels.shape[-1]) not in (1, 3):
            raise InputError(
                f"{image.name} has {channel_count} channels; "
                "frames must be gray or RGB, channels last"
            )
    if _has_color(thermal) and not _has_color(visible):
        raise InputError(
            f"{thermal.name} is in color and {visible.name} is gray; the infrared image comes first"
        )


def _has_color(image: RasterImage) -> bool:
    stride = get_sample_stride(image.pixels.shape)
    samples = np.nan_to_num(image.pixels[::stride, ::stride].astype(np.float64))
    return bool(np.ptp(samples, axis=-1).mean() > _MIN_RELATIVE_CHROMA * np.ptp(samples))


def _resample_to_common_grid(
    thermal: RasterImage, visible: RasterImage, align: bool, align_to: str, sensor: Sensor | None
) -> tuple[np.ndarray, RasterImage]:
    """Return the inpainted thermal pixels, and the visible image on the same grid."""
    if sensor is None and np.greater(thermal.size, visible.size).all():
        pixels = resize_image(
            inpaint_nodata(thermal.pixels, thermal.get_nodata_mask()), visible.size
        )
        georeference = thermal.geo and thermal.geo.with_size(thermal.size, visible.size)
        thermal = RasterImage(pixels, thermal.name, geo=georeference)
    is_same_size = thermal.size == visible.size
    is_registered = is_same_size and not (align or sensor)
    if not is_registered:
        pair = measure_pair(thermal, visible, _UPSCALING_MODEL, register=align, sensor=sensor)
        check_registered(pair.sensor, thermal.name, visible.name)
        displacement = pair.target_grid.compute_distance(Grid(thermal.size))
        is_registered = is_same_size and displacement < _MIN_DISPLACEMENT
    if is_registered:
        check_same_extent(thermal, visible)
        return inpaint_nodata(thermal.pixels, thermal.get_nodata_mask()), visible
    if pair.sensor.ratio < _MIN_UPSCALING_RATIO:
        pixels = resample_target_to_output(pair, align_to)
    else:
        result = plan_upscale(pair, _UPSCALING_MODEL, align_to=align_to, fill_holes=True)
        pixels = result.compute_image().pixels
    return pixels, resample_guide_to_output(pair, align_to)


def _make_thermal_frame(normalized: np.ndarray, name: str, visible: RasterImage) -> RasterImage:
    """Give normalized thermal pixels the units, dtype, channels and nodata mask of `visible`."""
    nodata_mask, dtype = visible.get_nodata_mask(), visible.pixels.dtype
    value_range = estimate_photo_range(inpaint_nodata(visible.pixels, nodata_mask))
    # In these dtypes a narrow range indicates a dark image, and not 12-bit data in 16 bits.
    if value_range.scale < get_full_scale(dtype) <= 255:
        value_range = ValueRange(0.0, get_full_scale(dtype))
    pixels = value_range.denormalize(normalized, dtype).repeat(visible.pixels.shape[-1], axis=-1)
    mask = nodata_mask if visible.has_nodata() else None
    return replace(visible, pixels=pixels, name=name, mask=mask)
