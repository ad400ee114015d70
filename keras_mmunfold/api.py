"""The public functions. Each converts its arrays, and delegates to its model's task."""

from collections.abc import Iterable, Sequence
from os import PathLike

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.measurement import MtfSpec, warn_if_doubtful
from keras_mmunfold.io.arrays import ArrayFrames, ArrayPair
from keras_mmunfold.operators.sensor import Sensor, SensorSpec, open_sensor
from keras_mmunfold.tasks import ModelSpec
from keras_mmunfold.tasks.calibration import calibrate_rig, select_evenly
from keras_mmunfold.tasks.denoise import plan_denoise
from keras_mmunfold.tasks.fusion import fuse_images, is_two_sensor_model
from keras_mmunfold.tasks.upscaling import measure_pair, plan_upscale


def denoise(
    noisy: np.ndarray,
    guide: np.ndarray,
    sigma: float | None = None,
    model: str | PathLike[str] = "denoise",
    *,
    register: bool = True,
    sensor: SensorSpec = None,
    tile: int | None = None,
    nodata: float | None = None,
    band_axis: int | None = None,
) -> np.ndarray:
    """Denoise an image with a clean guide of the same size and field of view.

    Args:
        noisy: Height x width, with any number of bands last or first. The last of 2 or 4 bands is
            alpha if half of its nonzero values are fully opaque. NaN, masked samples and alpha 0
            are nodata, and are returned unchanged.
        guide: Gray or RGB, such as a flash photograph of the same scene.
        sigma: The standard deviation of the noise, in the units of `noisy`. None estimates it,
            which also handles signal-dependent noise.
        model: A preset name, a run directory, or the path of a `.tflite` or `.keras` file.
        register: Register the guide to `noisy` if it is offset or zoomed.
        sensor: A result of `calibrate`, or its file. It replaces the registration.
        tile: The tile size in pixels, without the halo. None selects it by cost.
        nodata: A value that marks nodata in both images.
        band_axis: The band axis of `noisy`, 0 or -1. None infers it from the two shapes.

    Returns:
        An array with the shape, dtype and units of `noisy`. A Dask array or a DataArray as input
        gives the same type.

    Raises:
        InputError: The images differ in size, an option is invalid, or `model` is not a denoiser.
    """
    arrays = ArrayPair(noisy, guide, "the noisy image", nodata, band_axis, same_size=True)
    plan = plan_denoise(
        arrays.target,
        arrays.guide,
        sigma,
        model,
        register=register,
        sensor=open_sensor(sensor),
        tile=tile,
    )
    return arrays.convert_result(plan)


def fuse(
    frames: Sequence[np.ndarray] | np.ndarray,
    model: str | PathLike[str] | None = None,
    *,
    align: bool = True,
    reference: int | None = None,
    nodata: float | None = None,
    sensor: SensorSpec = None,
    return_map: bool = False,
    return_depth: bool = False,
    return_aligned: bool = False,
) -> np.ndarray | tuple[np.ndarray, ...]:
    """Fuse a focus stack, an exposure bracket, or an infrared image and a visible image.

    Args:
        frames: Two or more gray or RGB images of one shape and dtype, in any order. NaN, masked
            values and an alpha of 0 are nodata, which the other frames fill.
            For "infrared", the infrared image and then the visible one, of any sizes and dtypes.
            A DataArray's dimension names, nodata attributes and georeferencing are honored.
        model: "focus", "exposure", "infrared", or the path of a trained model. None selects
            "focus" for frames of equal exposure and "exposure" for a bracket.
        align: Correct camera shake and focus breathing.
        reference: The index of the frame that defines the output's geometry. None selects one.
        nodata: A value that marks nodata.
        sensor: For "infrared": a result of `calibrate`, or its file. It replaces all estimation.
        return_map: Also return, for each pixel, the index of the frame with the largest weight.
        return_depth: Also return depth from focus, from 0 at one end of the stack to 1.
        return_aligned: Also return the aligned frames, stacked along a new first axis.

    Returns:
        An array with the frames' shape, dtype and units, or a tuple of it and the requested
        arrays. If the reference frame is a DataArray, so is each result. No result is lazy.

    Raises:
        InputError: The frames differ in shape, one cannot be aligned, or `model` is None and the
            exposures indicate neither task.
    """
    inputs = ArrayFrames(frames, nodata, is_two_sensor_model(model))
    fusion = fuse_images(
        inputs.images,
        model,
        align=align,
        reference=reference,
        nodata=nodata,
        sensor=open_sensor(sensor),
    )
    maps = [fusion.compute_source_map()] if return_map else []
    if return_depth:
        maps.append(fusion.estimate_depth_map())
    aligned = (
        list(map(fusion.read_aligned_frame, range(len(fusion.stack)))) if return_aligned else []
    )
    results = inputs.convert_results(fusion.image, fusion.stack.reference_index, maps, aligned)
    return results[0] if len(results) == 1 else tuple(results)


def calibrate(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
    model: ModelSpec = "spectral",
    *,
    blur: MtfSpec = None,
    register: bool = True,
    nodata: float | None = None,
    band_axis: int | None = None,
) -> Sensor:
    """Estimate the registration, the MTF, the noise and the value ranges of a rig of two cameras.

    Args:
        pairs: (target, guide) tuples, as for `upscale`, of one size and dtype. Up to 16 evenly
            spaced pairs are used.
        model: The upscaling, denoising or infrared model that the sensor is for.
        blur: The known MTF at the Nyquist frequency, as for `upscale`. None estimates it.
        register: Estimate the targets' position in the guides. Otherwise their extents are equal.
        nodata: A value that marks nodata in both images.
        band_axis: The band axis of the targets, 0 or -1. None infers it from the two shapes.

    Returns:
        A sensor for the `sensor` argument of `upscale`, `denoise` and `fuse`.

    Raises:
        InputError: The pairs differ in format, or the targets are larger than the guides or cannot
            be located in them.

    Warns:
        RegistrationWarning: The images match nowhere. The sensor's `is_doubtful` is then set.
    """
    images = []
    for index, pair in select_evenly(list(enumerate(pairs))):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"pairs[{index}] must be a (target, guide) tuple")
        arrays = ArrayPair(
            *pair, "the target" + f" of pair {index}" * (index > 0), nodata, band_axis
        )
        images.append((arrays.target, arrays.guide))
    sensor = calibrate_rig(images, model, blur=blur, register=register)
    warn_if_doubtful(sensor, "the target", "the guide")
    return sensor


def measure(
    target: np.ndarray,
    guide: np.ndarray,
    model: ModelSpec = "spectral",
    *,
    register: bool = True,
    nodata: float | None = None,
    band_axis: int | None = None,
) -> Sensor:
    """Call `calibrate` on one pair.

    Args:
        target: The low-resolution image, as for `upscale`.
        guide: The high-resolution image, as for `upscale`.
        model: The upscaling, denoising or infrared model that the sensor is for.
        register: Estimate the target's position in the guide. Otherwise their extents are equal.
        nodata: A value that marks nodata in both images.
        band_axis: The band axis of `target`, 0 or -1. None infers it from the two shapes.

    Returns:
        The estimate that `upscale` or `denoise` uses with that model.

    Raises:
        InputError: The target is larger than the guide, or cannot be located in it.
    """
    return calibrate(
        [(target, guide)], model, register=register, nodata=nodata, band_axis=band_axis
    )


def upscale(
    target: np.ndarray,
    guide: np.ndarray,
    model: ModelSpec = "spectral",
    *,
    blur: MtfSpec = None,
    align_to: str = "guide",
    scale: float | None = None,
    nodata: float | None = None,
    band_axis: int | None = None,
    register: bool = True,
    sensor: SensorSpec = None,
    fill_holes: bool = False,
    snap_edges: bool = False,
    tile: int | None = None,
) -> np.ndarray:
    """Super-resolve `target` with `guide`, a higher-resolution image of the same scene.

    Args:
        target: Height x width, with any bands last or first. Integers or floats, in any units.
            NaN and masked values are nodata, and so is 0 for a depth model. In either image,
            the last of 2 or 4 bands is alpha if half of its nonzero values are fully opaque.
        guide: Any number of bands, at least as large as `target`. Its field of view may differ.
        model: "spectral", "depth", a preset name, the path of a trained model, or a Keras model.
        blur: The sensor's MTF at its Nyquist frequency, from 0.01 to 1: a number, or one for each
            band. None estimates it.
        align_to: The image that the output is registered to, "guide" or "target".
        scale: The output's size over the target's. None gives the guide's resolution, up to 16.
        nodata: A value that marks nodata in both images.
        band_axis: The band axis of `target`, 0 or -1. None infers it from the two shapes.
        register: Estimate the target's position in the guide. Otherwise their extents are equal.
        sensor: A result of `calibrate`, or its file. It replaces all estimation.
        fill_holes: Inpaint nodata pixels from their surroundings.
        snap_edges: For depth: move flying pixels onto an adjacent surface, for point clouds.
        tile: The tile size in pixels, without the halo. None selects it by cost.

    Returns:
        An array with the dtype, units and bands of `target`, which covers the overlap of the two
        fields of view. A Dask array or a DataArray as input gives the same type.

    Raises:
        InputError: The target is larger than the guide or cannot be located in it, an option is
            invalid, `sensor` is for other images, or `model` is not an upscaler for this ratio.

    Warns:
        RegistrationWarning: The images match nowhere, and were assumed to be registered.
    """
    arrays = ArrayPair(target, guide, "the target", nodata, band_axis)
    pair = measure_pair(
        arrays.target, arrays.guide, model, blur=blur, register=register, sensor=open_sensor(sensor)
    )
    result = plan_upscale(
        pair,
        model,
        align_to=align_to,
        scale=scale,
        fill_holes=fill_holes,
        snap_edges=snap_edges,
        tile=tile,
    )
    return arrays.convert_result(result)
