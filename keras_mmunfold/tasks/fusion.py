"""Image fusion: the base task and pipeline, task selection, and the entry point `fuse_images`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import ClassVar, override

import cv2
import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.alignment import MotionModel, reduce_image
from keras_mmunfold.image.layout import get_opaque_value
from keras_mmunfold.image.nodata import write_nodata
from keras_mmunfold.image.raster_image import RasterImage, with_nodata
from keras_mmunfold.image.resampling import blur_image, compute_luminance, to_opencv_dtype, to_rgb
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.inference.network import Manifest, Network
from keras_mmunfold.inference.pipeline import Pipeline
from keras_mmunfold.inference.tiling import Tiling
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.operators.sensor import Sensor
from keras_mmunfold.tasks import ModelSpec, open_task_network
from keras_mmunfold.tasks.base import Task
from keras_mmunfold.tasks.stack import Frame, FrameMismatchError, FrameReader, FrameSource, Stack

# Ratios of the frames' mean luminance. From the darkest frame to the brightest, real focus stacks
# measure up to 1.12, and training brackets 2.7 or more. One stop in sRGB is about 1.37.
_MAX_FOCUS_RATIO, _MIN_BRACKET_RATIO = 1.15, 1.35
# Between frames of adjacent brightness. A third of a stop is 1.11, and the smallest median of a
# training bracket is 1.15. A focus stack with a misfired flash or a fading light stays below this.
_MIN_BRACKET_STEP = 1.06
# Defocus brightens a gamma-encoded dark background, but dims the highlights. Exposure never does.
_HIGHLIGHT_QUANTILE, _MIN_HIGHLIGHT_RATIO = 0.998, 0.99
_CLIPPED_LEVEL = 0.98  # Normalized luminance.
_BLACK_OFFSET = 0.002  # Normalized. Keeps the ratios finite for black frames.
# Aligned training stacks and brackets measure 0.77 or more, and infrared-visible pairs up to 0.53.
_MIN_CORRELATION = 0.65
_MODEL_HINT = 'set model (--model) to "focus", "exposure" or "infrared"'

_MAX_DEPTH_PIXELS = 2**18  # The depth map is smoothed at this pixel count.
_COARSE_LEVEL_WEIGHT = 0.3  # Of each pyramid level of the depth map, relative to the next finer.


@dataclass(frozen=True)
class FrameInputs:
    """The result of `FusionPipeline.preprocess`.

    Attributes:
        index: The frame's index in the stack.
        frame: The aligned frame.
        images: The network's inputs by name, as normalized height x width x channels floats.
    """

    index: int
    frame: Frame
    images: dict[str, np.ndarray]


@dataclass(frozen=True)
class BlendResult:
    """The result of a `FusionPipeline`.

    Attributes:
        pixels: Height x width x channels in the frames' units, in their dtype or as floats.
        compute_source_map: Returns height x width uint8: each pixel's dominant frame index.
    """

    pixels: np.ndarray
    compute_source_map: Callable[[], np.ndarray]


class FusionPipeline(Pipeline[tuple[int, Frame], FrameInputs, np.ndarray, None]):
    """Fuses a stack one frame at a time, so that memory does not grow with the frame count.

    An item is a frame with its index. `postprocess` accumulates it into the pipeline's state, and
    `finalize` converts that state to the result. An instance runs once.

    Args:
        stack: An aligned stack whose reference frame is set.
        network: The network that `run_network` calls.
    """

    def __init__(self, stack: Stack, network: Network) -> None:
        self.stack, self.network = stack, network

    def iter_frames(self) -> Iterable[tuple[int, Frame]]:
        """Read the items to process.

        Returns:
            Each index with its frame, lazily. By default, all frames from dark to bright.
        """
        return self.stack.iter_frames()

    @override
    def run_network(self, inputs: FrameInputs) -> np.ndarray:
        return self.network(**inputs.images)

    @abstractmethod
    def finalize(self) -> BlendResult:
        """Compute the result after the last frame has been processed.

        Returns:
            The fused pixels and their source map.
        """

    def fuse_frames(self) -> BlendResult:
        """Run `estimate_parameters`, then `process` for each frame, then `finalize`.

        Returns:
            The result of `finalize`.
        """
        self.estimate_parameters()
        for item in self.iter_frames():
            self.process(item)
        return self.finalize()


class _PairwisePipeline(FusionPipeline):
    """Folds a network that fuses two RGB images over the stack, from dark to bright."""

    @override
    def estimate_parameters(self) -> None:
        darkest = self.stack.get_frame(self.stack.order[0])
        self._fused = to_rgb(self.stack.normalize(darkest.pixels))
        self._invalid_mask = darkest.invalid_mask

    @override
    def iter_frames(self) -> Iterable[tuple[int, Frame]]:
        return self.stack.iter_frames(self.stack.order[1:])

    @override
    def preprocess(self, item: tuple[int, Frame]) -> FrameInputs:
        index, frame = item
        image = to_rgb(self.stack.normalize(frame.pixels))
        # Each image's invalid pixels are filled from the other image.
        if frame.invalid_mask is not None:
            image = np.where(frame.invalid_mask, self._fused, image)
        if self._invalid_mask is not None:
            self._fused = np.where(self._invalid_mask, image, self._fused)
        first_name, second_name = self.network.manifest.inputs
        return FrameInputs(index, frame, {first_name: self._fused, second_name: image})

    @override
    def run_network(self, inputs: FrameInputs) -> np.ndarray:
        fused = np.empty_like(self._fused)
        for rows, columns in Tiling((fused.shape[0], fused.shape[1]), self.network.manifest).tiles:
            window = rows.outer, columns.outer
            tile = self.network(**{name: image[window] for name, image in inputs.images.items()})
            fused[rows.inner, columns.inner] = tile[rows.inner_in_tile, columns.inner_in_tile]
        return fused

    @override
    def postprocess(self, inputs: FrameInputs, outputs: np.ndarray) -> None:
        self._fused = outputs
        if self._invalid_mask is None or inputs.frame.invalid_mask is None:
            self._invalid_mask = None
        else:
            self._invalid_mask = self._invalid_mask & inputs.frame.invalid_mask

    @override
    def finalize(self) -> BlendResult:
        reference = self.stack.reference.pixels
        fused = self._fused if reference.shape[-1] == 3 else compute_luminance(self._fused)
        pixels = self.stack.value_range.denormalize(fused, reference.dtype)
        return BlendResult(pixels, partial(_find_nearest_frames, self.stack, pixels))


class Fusion(Task):
    """A task that fuses frames of one scene into one image.

    Attributes:
        pipeline: The class that runs the task's networks. See `select_pipeline`.
        max_inference_pixels: Frames are halved to at most this pixel count for the network.
        motion_models: The candidates for alignment, simplest first. The simplest that fits is used.
        is_two_sensor: Whether the inputs are one image from each of two sensors, of any sizes and
            dtypes. `prepare_frames` must then convert them to two compatible frames.
    """

    command = "fuse"
    inputs = ("first", "second")
    output = "fused"
    pipeline: ClassVar[type[FusionPipeline]]
    max_inference_pixels: ClassVar[int]
    motion_models: ClassVar[tuple[MotionModel, ...]] = ("similarity",)
    is_two_sensor: ClassVar[bool] = False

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
        """Convert the inputs to the frames of a `Stack`. By default, this only applies `nodata`.

        Args:
            frames: The images or files that `fuse_images` received.
            read: Decodes an element of `frames` that is not a `RasterImage`.
            manifest: The manifest of the network that will run.
            align: Whether to register the inputs.
            reference: The index of the frame that defines the output's geometry, if specified.
            nodata: The pixel value that marks nodata, if specified.
            sensor: The calibration of a task that `is_two_sensor`, if specified.

        Returns:
            The `sources` and `read` arguments of `Stack`.
        """
        return _apply_nodata(frames, read, nodata)

    def select_reference_frame(self, stack: Stack) -> int:
        """Select the frame that defines the output's geometry when the caller specifies none.

        Args:
            stack: A stack on which `align` has been called.

        Returns:
            The frame's index. By default, that of the medoid frame.
        """
        return stack.find_medoid_frame()

    def select_pipeline(self, network: Network) -> type[FusionPipeline]:
        """Select the pipeline from a network's manifest and signature.

        If the signature takes both of the manifest's inputs, the network fuses two frames itself,
        as the published architecture does. It is then folded over a stack from one sensor.

        Args:
            network: A network of this task.

        Returns:
            The pairwise pipeline in that case, and otherwise the `pipeline` attribute.
        """
        is_pairwise = network.inputs.keys() >= set(network.manifest.inputs)
        return _PairwisePipeline if is_pairwise and not self.is_two_sensor else self.pipeline

    @abstractmethod
    def compute_scores(self, frames: Sequence[np.ndarray], fused: np.ndarray) -> dict[str, float]:
        """Compute the task's quality metrics, which need no ground truth.

        Args:
            frames: The aligned inputs, as height x width x channels floats in [0, 1].
            fused: The result, of the same size and range.

        Returns:
            Each metric's value by name.
        """


@dataclass(frozen=True)
class FusionResult:
    """A fused image, with auxiliary outputs that are computed on request.

    Attributes:
        image: The fused image, with the reference frame's dtype and metadata.
        compute_source_map: Returns height x width uint8: each pixel's dominant frame index.
        stack: The aligned frames and their transforms.
        task_name: The name of the task that ran.
    """

    image: RasterImage
    compute_source_map: Callable[[], np.ndarray]
    stack: Stack
    task_name: str

    def estimate_depth_map(self) -> np.ndarray:
        """Estimate a smooth depth map from the source map.

        Returns:
            Height x width floats, from 0 at one end of the stack to 1 at the other.
        """
        pixels = to_opencv_dtype(np.nan_to_num(self.image.pixels))
        gray = self.stack.normalize(compute_luminance(pixels))[..., 0]
        return _estimate_depth_from_focus(
            self.compute_source_map(), self.stack.estimate_capture_order(), gray
        )

    def read_aligned_frame(self, index: int) -> RasterImage:
        """Read a frame after alignment.

        Args:
            index: The frame's index.

        Returns:
            An image with the fused image's size, dtype and metadata, and without nodata. Outside
            the frame's field of view, its border is replicated.
        """
        pixels, dtype = self.stack.get_frame(index).pixels, self.image.pixels.dtype
        pixels = pixels if pixels.dtype == dtype else saturate_cast(pixels, dtype)
        return replace(self.image, pixels=pixels, alpha=None, mask=None, nodata=None)


def is_two_sensor_model(model: ModelSpec | None) -> bool:
    """Test whether a model fuses the images of two sensors.

    Args:
        model: A fusion preset's name, a path, a network, or None for automatic selection.

    Returns:
        The `is_two_sensor` attribute of the model's task, or False if `model` is None.

    Raises:
        InputError: `model` cannot be opened, or is not a fusion model.
    """
    return model is not None and open_task_network(Fusion, model)[0].is_two_sensor


def fuse_images(
    frames: Sequence[FrameSource],
    model: ModelSpec | None = None,
    *,
    align: bool = True,
    reference: int | None = None,
    nodata: float | None = None,
    sensor: Sensor | None = None,
    progress: bool = False,
    read: FrameReader = read_image,
    check: Callable[[RasterImage], None] | None = None,
) -> FusionResult:
    """Fuse images or files, as `fuse` does arrays.

    Args:
        frames: Gray or RGB images, or the files that contain them.
        model: A preset's name, a path or a network. None selects "focus" or "exposure" from the
            frames' exposures.
        align: Whether to register the frames.
        reference: The index of the frame that defines the output's geometry. By default, the task
            selects it.
        nodata: A pixel value that marks nodata.
        sensor: The calibration of a thermal and a visible camera, which replaces registration.
        progress: Whether to show progress bars.
        read: Decodes an element of `frames` that is not a `RasterImage`.
        check: Called with the reference frame before fusion starts, so that it can raise early.

    Returns:
        The fused image, with the reference frame's metadata, and its auxiliary outputs.

    Raises:
        InputError: `reference` is out of range, the frames are incompatible or cannot be aligned,
            or `model` is None and the frames are neither a focus stack nor an exposure bracket.
    """
    if sensor and not is_two_sensor_model(model):
        raise InputError("sensor is for the infrared model; other frames are from one camera")
    if model is None:
        _check_reference(reference, len(frames))
        frames, read = _apply_nodata(frames, read, nodata)
        stack, task, network = _open_with_selected_task(frames, read, progress, align, reference)
    else:
        task, network = open_task_network(Fusion, model)
        _check_reference(reference, 2 if task.is_two_sensor else len(frames))
        frames, read = task.prepare_frames(
            frames,
            read,
            network.manifest,
            align=align,
            reference=reference,
            nodata=nodata,
            sensor=sensor,
        )
        stack = Stack(frames, task.max_inference_pixels, read, progress)
        _align_stack(stack, task, align, reference)
    if check:
        check(stack.reference)
    blend = task.select_pipeline(network)(stack, network).fuse_frames()
    image = _make_output_image(stack.reference, blend.pixels, stack.compute_nodata_mask())
    return FusionResult(image, blend.compute_source_map, stack, task.name)


def _check_reference(reference: int | None, frame_count: int) -> None:
    if reference is not None and reference not in range(frame_count):
        raise InputError(
            f"reference is {reference!r}, but must be a frame's index, from 0 to {frame_count - 1}"
        )


def _set_nodata(image: RasterImage, nodata: float) -> RasterImage:
    return with_nodata(image, nodata * image.gain)


def _apply_nodata(
    frames: Sequence[FrameSource], read: FrameReader, nodata: float | None
) -> tuple[Sequence[FrameSource], FrameReader]:
    """Set `nodata` on the frames in memory, and return a reader that sets it on the others."""
    if nodata is None:
        return frames, read
    frames = [_set_nodata(x, nodata) if isinstance(x, RasterImage) else x for x in frames]
    return frames, lambda source: _set_nodata(read(source), nodata)


def _align_stack(stack: Stack, task: Fusion, align: bool, reference: int | None) -> None:
    stack.max_inference_pixels = task.max_inference_pixels
    stack.align(task.motion_models if align else ())
    index = task.select_reference_frame(stack) if reference is None else int(reference)
    stack.set_reference_frame(index)


def _make_output_image(
    template: RasterImage, pixels: np.ndarray, nodata_mask: np.ndarray | None
) -> RasterImage:
    """Return `pixels` with the dtype and metadata of `template`, and nodata at `nodata_mask`."""
    if pixels.dtype != template.pixels.dtype:
        pixels = saturate_cast(pixels, template.pixels.dtype)
    if nodata_mask is None:
        return replace(template, pixels=pixels)
    write_nodata(pixels, template.pixels, nodata_mask, template.nodata)
    alpha = template.alpha
    if alpha is not None:
        is_filled = (alpha == 0) & ~nodata_mask.all(axis=-1, keepdims=True)
        alpha = np.where(is_filled, alpha.dtype.type(get_opaque_value(alpha)), alpha)
    mask = None if template.mask is None else nodata_mask
    return replace(template, pixels=pixels, alpha=alpha, mask=mask)


def _open_with_selected_task(
    frames: Sequence[FrameSource],
    read: FrameReader,
    progress: bool,
    align: bool,
    reference: int | None,
) -> tuple[Stack, Fusion, Network]:
    """Align the frames for the task that their exposures indicate, and open its preset."""
    try:
        # The thumbnails do not depend on the pixel limit, so one decoding pass serves both tasks.
        stack = Stack(
            frames, open_task_network(Fusion, "focus")[0].max_inference_pixels, read, progress
        )
        task, network = open_task_network(Fusion, _select_task(stack))
        _align_stack(stack, task, align, reference)
    except FrameMismatchError as error:
        if len(frames) > 2:
            raise
        raise InputError(
            f'{error}. For a thermal and a visible image, set model (--model) to "infrared"'
        ) from None
    _check_same_modality(stack)
    return stack, task, network


def _select_task(stack: Stack) -> str:
    """Return "focus" or "exposure", or raise an `InputError` if the exposures fit neither."""
    planes = np.array([compute_luminance(stack.thumbnails[i]) for i in stack.valid_order])
    is_unclipped = planes.min(axis=0) < _CLIPPED_LEVEL
    samples = planes[:, is_unclipped] if is_unclipped.any() else planes.reshape(len(planes), -1)
    # Exposure scales the raw values. Stretching low-contrast frames would amplify flicker.
    black_level = max(stack.value_range.offset, 0) / (stack.value_range.scale or 1)
    means = np.sort(samples.clip(0).mean(axis=1, dtype=float)) + black_level + _BLACK_OFFSET
    if (ratio := means[-1] / means[0]) <= _MAX_FOCUS_RATIO:
        return "focus"
    darkest, brightest = np.quantile(planes[[0, -1]], _HIGHLIGHT_QUANTILE, axis=(1, 2, 3))
    if ratio < _MIN_BRACKET_RATIO:
        reason = f"focus is at most {_MAX_FOCUS_RATIO} and a bracket at least {_MIN_BRACKET_RATIO}"
    elif np.quantile(means[1:] / means[:-1], 0.5, method="lower") < _MIN_BRACKET_STEP:
        reason = "most frames have about the same exposure as another"
    elif brightest < _MIN_HIGHLIGHT_RATIO * darkest:
        reason = "its highlights are darker"
    else:
        return "exposure"
    darkest_name, brightest_name = (stack.names[stack.valid_order[i]] for i in (0, -1))
    raise InputError(
        f"cannot distinguish a focus stack from an exposure bracket: {brightest_name} is "
        f"{ratio:.2f} times as bright as {darkest_name}, but {reason}; {_MODEL_HINT}"
    )


def _check_same_modality(stack: Stack) -> None:
    """Raise an `InputError` if the aligned frames differ by more than focus or exposure."""
    planes = [compute_luminance(stack.get_aligned_thumbnail(i)) for i in stack.valid_order]
    correlation = np.median([_compute_correlation(*pair) for pair in pairwise(planes)] or 1.0)
    if correlation < _MIN_CORRELATION:
        raise InputError(
            f"{stack.names[0]} and the other frames differ by more than focus or exposure: their "
            f"correlation is {correlation:.2f}, below {_MIN_CORRELATION}; {_MODEL_HINT}"
        )


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the larger of Spearman's and Pearson's correlation, or 1 for a constant image.

    Spearman's is invariant to tone curves, and Pearson's is insensitive to noise in dark regions.
    NaN marks invalid samples.
    """
    is_valid = np.isfinite(first + second)
    samples = np.array([first[is_valid], second[is_valid]], float)
    if not is_valid.any() or np.ptp(samples, axis=1).min() < 1 / 255:
        return 1.0
    ranks = np.array([_compute_ranks(values) for values in samples])
    return max(np.corrcoef(samples)[0, 1], np.corrcoef(ranks)[0, 1])


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values`. Ties get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]


def _find_nearest_frames(stack: Stack, pixels: np.ndarray) -> np.ndarray:
    """Return, for each fused pixel, the index of the frame with the least local L1 distance."""
    fused, min_error = stack.normalize(pixels), np.full(pixels.shape[:2], np.inf, np.float32)
    source_map = np.zeros(min_error.shape, np.uint8)
    for index, frame in stack.iter_frames():
        error = blur_image(np.abs(stack.normalize(frame.pixels) - fused).sum(axis=-1), 2)
        source_map[error < min_error], min_error = index, np.minimum(error, min_error)
    return source_map


def _estimate_depth_from_focus(
    source_map: np.ndarray, capture_order: Sequence[int], gray: np.ndarray
) -> np.ndarray:
    """Return a depth map, from 0 at the first frame of `capture_order` to 1 at its last.

    `source_map` is unreliable where `gray`, the normalized fused image, has no texture. There,
    normalized convolution interpolates the depth from the surrounding textured pixels.
    """
    max_rank = len(capture_order) - 1
    frame_depths = np.argsort(capture_order).astype(np.float32) / np.float32(max_rank)
    energy = np.square(cv2.Laplacian(cv2.GaussianBlur(gray, (3, 3), 0), -1))
    weights = np.square(energy / (energy + np.float32(1e-3))) + np.float32(1e-12)
    sums = reduce_image(np.dstack([weights * frame_depths[source_map], weights]), _MAX_DEPTH_PIXELS)
    sums = _add_coarser_levels(cv2.GaussianBlur(sums, (0, 0), 2))
    depth = sums[..., 0] / sums[..., 1]
    # Smooth the steps of one frame, which are quantization, and keep larger discontinuities.
    range_sigma = min(1 / max_rank, 0.2)
    for _ in range(2):
        depth = cv2.bilateralFilter(depth, -1, range_sigma, max(depth.shape) / 60)
    return cv2.resize(depth.clip(0, 1), source_map.shape[::-1])


def _add_coarser_levels(sums: np.ndarray) -> np.ndarray:
    """Add a Gaussian pyramid's levels with decaying weights. They dominate where `sums` is 0."""
    if min(sums.shape[:2]) < 3:
        return np.zeros_like(sums) + sums.mean(axis=(0, 1))
    coarse = cv2.pyrUp(_add_coarser_levels(cv2.pyrDown(sums)), dstsize=sums.shape[1::-1])
    return sums + _COARSE_LEVEL_WEIGHT * coarse
