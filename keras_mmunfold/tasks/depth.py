"""Guided super-resolution and completion of depth and disparity maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

import cv2
import numpy as np

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.estimation.inputs import Guide, Target
from keras_mmunfold.estimation.measurement import RegisteredPair
from keras_mmunfold.image.depth import (
    DISCONTINUITY_THRESHOLD,
    compute_morphological_gradient,
    estimate_noise_sigma,
    remove_block_artifacts,
    snap_depth_edges,
    suppress_noise,
)
from keras_mmunfold.image.grid import Grid, Window, get_full_window, get_window_size, sample_nearest
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import ensure_channel_axis
from keras_mmunfold.inference.network import Manifest, Network, open_network
from keras_mmunfold.inference.pipeline import Pipeline
from keras_mmunfold.inference.tiling import Tiling
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.sensor import Sensor
from keras_mmunfold.tasks.base import SampleInputs, load_motorcycle
from keras_mmunfold.tasks.upscaling import UpscalePipeline, Upscaling

_MIN_EDGE_DENSITY = 0.5  # With a smaller fraction of valid pixels, a depth map shows no edges.
# Edges are blurred, as in a phone's depth map, if the gradient two pixels from a discontinuity
# exceeds this fraction of the gradient at it.
_BLURRED_EDGE_RATIO = 0.05
# A map is point-sampled if the two gradients next to a discontinuity sum to less than this
# fraction of the gradient at it.
_POINT_SAMPLED_EDGE_RATIO = 0.47

_COMPLETION_PRESET = "depth-x1"
# The completion network was trained to propagate a sample at most this many pixels.
_MAX_PROPAGATION_DISTANCE = 18
_PYRAMID_FACTOR = 4  # The downsampling factor between the levels of coarse-to-fine completion.
# A valid sample is kept unless the network changes it by this fraction of a discontinuity's height.
_MIN_CORRECTION_FRACTION = 0.25

_MAX_SNAP_GAP = 10  # In samples, the widest gap between sparse points that edge snapping spans.
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
# The amplitude of the network's high-frequency artifacts for each unit of scale, in normalized
# depth. They appear where a sample spans several blocks.
_ARTIFACT_AMPLITUDE = 0.0025
# Point samples this far apart leave an edge's position so uncertain that one pass can score below
# bicubic. The mean with a transposed pass, whose errors differ, gains up to 0.6 dB.
_MIN_SELF_ENSEMBLE_SCALE = 16


@dataclass(frozen=True)
class DepthSensor(Sensor):
    """The sensor of a depth map.

    Attributes:
        density: The fraction of pixels that hold a valid sample.
        has_blurred_edges: Whether discontinuities extend over several pixels.
    """

    density: float = 1.0
    has_blurred_edges: bool = False

    @override
    def format_fields(self) -> dict[str, str]:
        fields = super().format_fields()
        edges = ", soft edges" * self.has_blurred_edges
        return {
            "ratio": fields["ratio"],
            "density": f"samples in {self.density:.1%} of the pixels{edges}",
            "offset": fields["offset"],
            "window": fields["window"],
        }


def _has_blurred_edges(plane: np.ndarray) -> bool:
    """Return whether depth typically still changes two pixels from a discontinuity."""
    ratios_by_axis = [np.zeros(0)]
    for lines in (plane, plane.T):
        if lines.shape[1] < 10:
            continue
        gradients = np.lib.stride_tricks.sliding_window_view(np.diff(lines), 9, axis=1)
        gradients = gradients[np.abs(gradients[..., 4]) > DISCONTINUITY_THRESHOLD / 2]
        gradients = gradients[np.abs(gradients).argmax(axis=1) == 4]
        surface_slope = gradients[:, [0, 8]].mean(axis=1, keepdims=True)
        gradients = gradients - surface_slope
        ratios_by_axis.append(gradients[:, [2, 6]].mean(axis=1) / (gradients[:, 4] + 1e-12))
    ratios = np.concatenate(ratios_by_axis)
    return len(ratios) >= 50 and float(np.median(ratios)) > _BLURRED_EDGE_RATIO


def _is_point_sampled(plane: np.ndarray) -> bool:
    """Return whether most discontinuities lie between two adjacent pixels, which no PSF allows."""
    ratios_by_axis = [np.zeros(0)]
    for lines in (plane, plane.T):
        gradients = np.abs(np.diff(lines))
        before, center, after = gradients[:, :-2], gradients[:, 1:-1], gradients[:, 2:]
        is_edge = (center > DISCONTINUITY_THRESHOLD) & (center >= np.maximum(before, after))
        ratios_by_axis.append((before + after)[is_edge] / center[is_edge])
    ratios = np.concatenate(ratios_by_axis)
    return bool(len(ratios)) and float(np.median(ratios)) < _POINT_SAMPLED_EDGE_RATIO


def _measure_samples(pair: RegisteredPair) -> tuple[float, bool]:
    """Return the fraction of valid pixels in a depth map, and whether its edges are blurred."""
    density = 1 - float(pair.target.get_nodata_mask(_read_raw_target(pair.target)).mean())
    if density < _MIN_EDGE_DENSITY:
        return density, False
    return density, _has_blurred_edges(pair.samples[get_full_window(pair.samples.size)][..., 0])


def _read_raw_target(target: Target) -> RasterImage:
    return target.image.read_window(*target.to_image_window(*get_full_window(target.size)))


def _compute_outside_mask(grid: Grid, size: tuple[int, int]) -> np.ndarray:
    """Return a (height, width, 1) mask of the pixels of `grid` outside an image of `size`."""
    outside_y, outside_x = (
        np.abs(coordinates - (length - 1) / 2) > length / 2
        for coordinates, length in zip(grid.compute_coordinates(), size, strict=True)
    )
    return (outside_y | outside_x)[..., None]


def _resample_nodata_mask(pair: RegisteredPair, grid: Grid) -> np.ndarray:
    """Return the target's nodata mask on `grid`. Pixels outside the target are nodata."""
    target = pair.target
    nodata_mask = target.get_nodata_mask(_read_raw_target(target))
    grid = grid.relative_to(pair.target_grid)
    return sample_nearest(nodata_mask, grid) | _compute_outside_mask(grid, target.size)


def _compute_min_values(target: Target) -> np.ndarray:
    """Return a lower bound for each band, which keeps ringing from making a distance <= 0."""
    image = _read_raw_target(target)
    valid_mask, dtype = ~target.get_nodata_mask(image), image.pixels.dtype
    max_value = np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max
    minima = image.pixels.min(axis=(0, 1), where=valid_mask, initial=max_value)
    minima *= valid_mask.any(axis=(0, 1))
    return np.where(minima > 0, np.maximum(minima / 2, minima.dtype.kind != "f"), -np.inf)


def _compute_distance_to_samples(nodata_mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(nodata_mask.astype(np.uint8), cv2.DIST_L2, 3)


def _find_wide_nodata(nodata_mask: np.ndarray) -> np.ndarray:
    """Return the mask of nodata regions over two pixels wide, which inpainting fills poorly."""
    if nodata_mask.all() or not nodata_mask.any():
        return np.zeros_like(nodata_mask)
    interior = (_compute_distance_to_samples(nodata_mask) > 1.5).view(np.uint8)
    return nodata_mask & cv2.dilate(interior, _KERNEL_3X3).view(bool)


class _CompletionInputs(NamedTuple):
    """The preprocessed data of one tile of one band."""

    window: Window
    sparse_depth: np.ndarray
    guide: np.ndarray


class _BandCompletionPipeline(Pipeline[Window, _CompletionInputs, np.ndarray, np.ndarray]):
    """Completes one (height, width) band on the guide's grid, coarse to fine in wide gaps."""

    def __init__(
        self, depth: np.ndarray, nodata_mask: np.ndarray, guide: Guide, network: Network
    ) -> None:
        self._guide, self._network, self._nodata_mask = guide, network, nodata_mask
        self._inpainted = inpaint_nodata(depth[..., None], nodata_mask[..., None])[..., 0]

    @override
    def estimate_parameters(self) -> None:
        # The network reads 0 as nodata, so the offset makes every valid sample positive.
        self._depth_offset = np.float32(0.05) - self._inpainted.min()
        self._sparse_depth = np.where(self._nodata_mask, 0, self._inpainted + self._depth_offset)
        self._distance = _compute_distance_to_samples(self._nodata_mask)
        if self._distance.max() > _MAX_PROPAGATION_DISTANCE and not self._nodata_mask.all():
            self._seed_wide_gaps()

    def _seed_wide_gaps(self) -> None:
        """Insert a lattice of samples into wide gaps, from the next coarser pyramid level."""
        factor, start = _PYRAMID_FACTOR, _PYRAMID_FACTOR // 2
        lattice = np.s_[start::factor, start::factor]
        distance = self._distance[lattice]
        if not distance.size:
            return
        matrix = np.array([[factor, 0, start], [0, factor, start]])
        guide = self._guide.with_grid(self._guide.grid.compose_transform(matrix, distance.shape))
        nodata_mask = distance > max(0.71 * factor, distance.min())
        coarse = _BandCompletionPipeline(
            self._inpainted[lattice], nodata_mask, guide, self._network
        )
        coarse.estimate_parameters()
        seeds = np.maximum(coarse.complete_band() + self._depth_offset, 0.01)
        np.copyto(self._sparse_depth[lattice], seeds, where=distance > _MAX_PROPAGATION_DISTANCE)

    @override
    def preprocess(self, item: Window) -> _CompletionInputs:
        return _CompletionInputs(item, self._sparse_depth[*item, None], self._guide.read(*item))

    @override
    def run_network(self, inputs: _CompletionInputs) -> np.ndarray:
        return self._network(target=inputs.sparse_depth, guide=inputs.guide)

    @override
    def postprocess(self, inputs: _CompletionInputs, outputs: np.ndarray) -> np.ndarray:
        window = inputs.window
        measured, predicted = self._inpainted[window], outputs[..., 0] - self._depth_offset
        excess_distance = self._distance[window] - _MAX_PROPAGATION_DISTANCE
        blur_weight = np.clip(excess_distance / _PYRAMID_FACTOR + 1.5, 0, 1)
        if blur_weight.any():  # Blur the seeded regions, so that the lattice leaves no pattern.
            blurred = cv2.GaussianBlur(predicted, (0, 0), _PYRAMID_FACTOR / 2)
            predicted += blur_weight * (blurred - predicted)
        valid_mask = ~self._nodata_mask[window]
        # Only dense regions show their discontinuities, so only there can one be misplaced.
        is_dense = cv2.blur(valid_mask.astype(np.float32), (5, 5)) > 0.3
        edge_height = compute_morphological_gradient(measured, 13)
        is_corrected = (
            is_dense
            & (edge_height > DISCONTINUITY_THRESHOLD)
            & (np.abs(predicted - measured) > _MIN_CORRECTION_FRACTION * edge_height)
        )
        return np.where(valid_mask & ~is_corrected, measured, predicted)[..., None]

    def complete_band(self) -> np.ndarray:
        """Return the entire completed band, of shape (height, width)."""
        size = self._nodata_mask.shape
        tiling = Tiling(size, self._network.manifest)
        return tiling.stitch_tiles(lambda *window: self.process(window), *get_full_window(size))[
            ..., 0
        ]


def _create_band_pipelines(
    pair: RegisteredPair, network: Network, grid: Grid
) -> list[_BandCompletionPipeline]:
    """Prepare each band's completion on `grid`. Nearest-neighbor resampling invents no depths."""
    samples = pair.samples[get_full_window(pair.samples.size)]
    depth = sample_nearest(samples, grid.relative_to(pair.sensor.samples))
    nodata_mask, guide = _resample_nodata_mask(pair, grid), pair.guide.with_grid(grid)
    pipelines = [
        _BandCompletionPipeline(depth[..., band], nodata_mask[..., band], guide, network)
        for band in range(depth.shape[-1])
    ]
    for pipeline in pipelines:
        pipeline.estimate_parameters()
    return pipelines


class _DepthPipeline(UpscalePipeline):
    """Resamples depth to the output grid without interpolating between two surfaces."""

    supports_edge_snapping = True

    @override
    def estimate_parameters(self) -> None:
        self.min_values = _compute_min_values(self.pair.target)
        self._snap_radius = self._compute_snap_radius() if self.snap_edges else 0
        self.output_margin = self._snap_radius + 1 if self.snap_edges else 0
        super().estimate_parameters()

    def _compute_snap_radius(self) -> int:
        """Return the search radius of edge snapping, in output pixels."""
        density, has_blurred_edges = _measure_samples(self.pair)
        # A blurred edge extends two samples each way, and an edge between sparse points spans
        # their gap. A larger radius distorts real surfaces.
        gap = min(max(density, 1e-6) ** -0.5 - 1, _MAX_SNAP_GAP)
        sample_count = 2 if has_blurred_edges else gap
        spacing = self.output_grid.relative_to(self.pair.target_grid).spacing
        return 2 + int(sample_count * self.pair.sensor.enlarged / spacing)

    def _pad_window(self, rows: slice, columns: slice) -> Window:
        padded_rows, padded_columns = (
            slice(
                max(axis.start - self.output_margin, 0), min(axis.stop + self.output_margin, length)
            )
            for axis, length in zip((rows, columns), self.output_grid.size, strict=True)
        )
        return padded_rows, padded_columns

    @override
    def get_source_windows(self, rows: slice, columns: slice) -> tuple[Window, Window]:
        return super().get_source_windows(*self._pad_window(rows, columns))

    @override
    def compute_normalized_window(self, rows: slice, columns: slice) -> np.ndarray:
        window, working_size = self._pad_window(rows, columns), self.working_grid.size
        working_window = self.output_on_working_grid.get_source_window(working_size, *window)
        stitched = self.stitch_tiles(*working_window)
        grid = self.output_on_working_grid.crop_window(*window)
        grid = grid.relative_to(Grid(working_size).crop_window(*working_window))
        depth = grid.read_array(stitched)
        if grid.is_translation and grid.source_margin:  # Remove the interpolation's overshoot.
            bounds = (extremum(stitched, _KERNEL_3X3) for extremum in (cv2.erode, cv2.dilate))
            depth = np.clip(
                depth, *(sample_nearest(ensure_channel_axis(bound), grid) for bound in bounds)
            )
        elif not grid.is_translation:  # Use the nearest pixel at discontinuities.
            bands = np.moveaxis(stitched, -1, 0)
            edge_heights = np.dstack([compute_morphological_gradient(band) for band in bands])
            is_edge = sample_nearest(edge_heights, grid) > DISCONTINUITY_THRESHOLD
            depth = np.where(is_edge, sample_nearest(stitched, grid), depth)
        if self.snap_edges:
            bands = np.moveaxis(depth, -1, 0)
            depth = np.dstack([snap_depth_edges(band, self._snap_radius) for band in bands])
        top, left = rows.start - window[0].start, columns.start - window[1].start
        return depth[top:, left:][get_full_window(get_window_size((rows, columns)))]

    @override
    def compute_window(self, rows: slice, columns: slice) -> RasterImage:
        """Pixels outside the depth camera's field of view are nodata, even with `fill_holes`."""
        image, target = super().compute_window(rows, columns), self.pair.target
        field_of_view = Grid(target.size).crop_window(*(slice(-2, n + 2) for n in target.size))
        grid = self.output_on_target.crop_window(rows, columns).relative_to(field_of_view)
        outside_mask = _compute_outside_mask(grid, field_of_view.size)
        if not outside_mask.any():
            return image
        nodata: Any = image.pixels.dtype.type(target.image.nodata or 0)
        return replace(image, pixels=np.where(outside_mask, nodata, image.pixels))


class DepthCompletionPipeline(_DepthPipeline):
    """Completes depth on the output grid, with a network of scale 1."""

    @override
    def select_working_grid(self) -> Grid:
        return self.output_grid

    @override
    def estimate_parameters(self) -> None:
        super().estimate_parameters()
        self._band_pipelines = _create_band_pipelines(self.pair, self.network, self.working_grid)

    @override
    def preprocess(self, item: Window) -> list[_CompletionInputs]:
        return [pipeline.preprocess(item) for pipeline in self._band_pipelines]

    @override
    def run_network(self, inputs: list[_CompletionInputs]) -> list[np.ndarray]:
        bands = zip(self._band_pipelines, inputs, strict=True)
        return [pipeline.run_network(band_inputs) for pipeline, band_inputs in bands]

    @override
    def postprocess(self, inputs: list[_CompletionInputs], outputs: list[np.ndarray]) -> np.ndarray:
        bands = zip(self._band_pipelines, inputs, outputs, strict=True)
        return np.dstack(
            [pipeline.postprocess(band_inputs, output) for pipeline, band_inputs, output in bands]
        )


class DepthUpscalePipeline(_DepthPipeline):
    """Completes depth on its own grid and upscales it. The networks were trained without nodata.

    Where a sample spans several blocks, a network copies the guide's texture into noise and leaves
    high-frequency artifacts, so its input and its output are filtered.
    """

    @override
    def estimate_parameters(self) -> None:
        super().estimate_parameters()
        pair, grid = self.pair, self.pair.sensor.samples
        nodata_masks = np.moveaxis(_resample_nodata_mask(pair, grid), -1, 0)
        self._wide_nodata_mask = np.dstack([_find_wide_nodata(mask) for mask in nodata_masks])
        self._completed = None
        if self._wide_nodata_mask.any():
            pipelines = _create_band_pipelines(pair, open_network(_COMPLETION_PRESET), grid)
            self._completed = np.dstack([pipeline.complete_band() for pipeline in pipelines])
        self._uses_filters, self._uses_self_ensemble = self.scale > BLOCK_SIZE, False
        if self._uses_filters:
            bands = np.moveaxis(pair.samples[get_full_window(grid.size)], -1, 0)
            self._noise_sigmas = [estimate_noise_sigma(band) for band in bands]
            if self.scale >= _MIN_SELF_ENSEMBLE_SCALE:
                self._uses_self_ensemble = _is_point_sampled(bands[0])

    @override
    def read_samples(self, window: Window, guide_colors: np.ndarray) -> np.ndarray:
        samples = super().read_samples(window, guide_colors)
        if self._completed is None:
            return samples
        return np.where(self._wide_nodata_mask[window], self._completed[window], samples)

    @override
    def preprocess(self, item: Window) -> tuple[np.ndarray, np.ndarray]:
        low_resolution, guide = super().preprocess(item)
        if self._uses_filters:
            bands = zip(np.moveaxis(low_resolution, -1, 0), self._noise_sigmas, strict=True)
            low_resolution = np.dstack([suppress_noise(band, sigma) for band, sigma in bands])
        return low_resolution, guide

    @override
    def run_network(self, inputs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        upscaled = super().run_network(inputs)
        if not self._uses_self_ensemble:
            return upscaled
        transposed = super().run_network([image.swapaxes(0, 1) for image in inputs])
        return (upscaled + transposed.swapaxes(0, 1)) / 2

    @override
    def postprocess(self, inputs: tuple[np.ndarray, np.ndarray], outputs: np.ndarray) -> np.ndarray:
        if not self._uses_filters:
            return outputs
        amplitude = _ARTIFACT_AMPLITUDE * self.scale
        return np.dstack(
            [remove_block_artifacts(band, amplitude) for band in np.moveaxis(outputs, -1, 0)]
        )


class DepthTask(Upscaling):
    """Super-resolution and completion of depth or disparity, guided by an RGB image."""

    name = "depth"
    networks = {
        "compact": "keras_mmunfold.models.restoration:CompactDepthUpscaler",
        "fast": "keras_mmunfold.models.restoration:DepthUpscaler",
        "completer": "keras_mmunfold.models.restoration:DepthCompletionConfig",
        "published": "keras_mmunfold.models.published:PublishedUpscaler",
        "jcdtl": "keras_mmunfold.models.published:JcdtlUpscaler",
    }
    dataset = "keras_mmunfold.data.depth:DepthDataset"
    loss = "rmse"
    scales = (1, *Upscaling.scales)
    pipeline = DepthUpscalePipeline
    has_few_edges = True

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        rgb, disparity = load_motorcycle()
        rng = np.random.default_rng(0)
        target = Degradation(scale).degrade_target(disparity, rng)
        if scale == 1:  # Sparse points, as from a LiDAR.
            target = target * (rng.random(target.shape) < 0.01)
        return SampleInputs(target, rgb, disparity)

    @override
    def get_nodata_mask(self, image: RasterImage) -> np.ndarray:
        """Treat 0 as nodata too, which depth cameras write where they have no measurement."""
        return image.get_nodata_mask() | (image.pixels == 0)

    @override
    def estimate_sensor(
        self, pair: RegisteredPair, mtfs: Sequence[float], fit_offset: bool
    ) -> RegisteredPair:
        pair = super().estimate_sensor(pair, mtfs, fit_offset)
        sensor, (density, has_blurred_edges) = pair.sensor, _measure_samples(pair)
        if pair.target.image.size == pair.guide.size and not pair.target.image.geo:
            # An RGB-D camera's output keeps its size, with nodata outside the depth camera's view.
            sensor = replace(sensor, window=get_full_window(pair.guide.size))
        sensor = DepthSensor(**vars(sensor), density=density, has_blurred_edges=has_blurred_edges)
        return replace(pair, sensor=sensor)

    @override
    def select_pipeline(self, manifest: Manifest) -> type[UpscalePipeline]:
        return DepthCompletionPipeline if manifest.scale == 1 else self.pipeline
