"""Guided super-resolution: the base task, the base pipeline and the choice of the output grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, override

import numpy as np

from keras_mmunfold import presets
from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.estimation.inputs import Guide, Target, mark_shared_fill
from keras_mmunfold.estimation.measurement import (
    MAX_RATIO,
    MtfSpec,
    RegisteredPair,
    check_registered,
    estimate_geometry,
    parse_mtfs,
    warn_if_doubtful,
)
from keras_mmunfold.image.grid import (
    Grid,
    Window,
    get_full_window,
    get_window_size,
    sample_nearest,
    unite_windows,
)
from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.nodata import inpaint_nodata, write_nodata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import make_translation, resize_image
from keras_mmunfold.image.values import (
    ValueRange,
    estimate_measurement_range,
    estimate_photo_range,
    saturate_cast,
)
from keras_mmunfold.inference.network import Manifest, Network
from keras_mmunfold.inference.pipeline import LazyResult, TiledPipeline, concatenate_results
from keras_mmunfold.inference.threads import limit_blas_threads, process_strips
from keras_mmunfold.inference.tiling import Tiling
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.sensor import Sensor, concatenate_sensors
from keras_mmunfold.tasks import ModelSpec, find, open_task_network
from keras_mmunfold.tasks.base import RasterPairs, SampleInputs, Task, load_portrait

_OUTLIER_MARGIN = 8  # The neighborhood radius that outlier detection needs, in target pixels.
# A custom model of scale 1 takes an upsampled target. Simulated ones are downsampled by this first.
UPSAMPLED_TARGET_RATIO = 4


def _sample_bilinear(image: np.ndarray, grid: Grid, steepness: float = 1.0) -> np.ndarray:
    """Resample without ringing. With `steepness` > 1, pixels near a sample take its exact value."""
    taps = []
    for coordinates, length in zip(grid.compute_coordinates(), image.shape, strict=False):
        index = np.floor(coordinates).astype(int)
        weight = np.clip((coordinates - index - 0.5) * steepness + 0.5, 0, 1)[..., None]
        taps.append(
            [(index.clip(0, length - 1), 1 - weight), ((index + 1).clip(0, length - 1), weight)]
        )
    terms = [
        image[y, x] * (y_weight * x_weight) for y, y_weight in taps[0] for x, x_weight in taps[1]
    ]
    return np.sum(terms, axis=0)


class UpscalePipeline(TiledPipeline):
    """Upscales each band of the target with a network that was trained for the target's sensor.

    Tiles are processed on a working grid, in the normalized units of `Target`. `compute_window`
    resamples them to the output grid, and restores the target's units, outliers and nodata.
    A subclass overrides the steps in which its task differs.

    Args:
        pair: The registered target and guide.
        network: Takes one band as `target` and an RGB image as `guide`.
        output_grid: The output's pixels, in guide coordinates.
        template: An image with the output's dtype, band count and metadata.
        tile: The tile size in pixels, without the halo. None selects the fastest.
        fill_holes: Whether nodata pixels keep their interpolated values in the output.
        snap_edges: Whether to snap depth discontinuities. It needs `supports_edge_snapping`.

    Attributes:
        supports_edge_snapping: Whether the class implements `snap_edges`.
        min_halo_samples: A lower bound on the halo, in multiples of the network's scale.
        output_margin: How many output pixels around a window `compute_normalized_window` reads.
        min_values: A lower bound for each band, in the target's units, or None.
        working_grid: The pixels on which the network runs, in guide coordinates.
        guide: The guide, resampled to `working_grid`.
        output_on_target: The output's pixels, in target coordinates.

    Raises:
        InputError: If `snap_edges` is set but not supported.
    """

    supports_edge_snapping: ClassVar[bool] = False
    min_halo_samples: ClassVar[int] = 0
    output_margin: int = 0
    min_values: np.ndarray | None = None

    def __init__(
        self,
        pair: RegisteredPair,
        network: Network,
        output_grid: Grid,
        template: RasterImage,
        *,
        tile: int | None = None,
        fill_holes: bool = False,
        snap_edges: bool = False,
    ) -> None:
        if snap_edges and not self.supports_edge_snapping:
            raise InputError(
                f"snap_edges is for depth, but {network.name} is a {network.manifest.task} model"
            )
        self.pair, self.network, self.scale = pair, network, network.manifest.scale
        self.output_grid, self.template = output_grid, template
        self.tile, self.fill_holes, self.snap_edges = tile, fill_holes, snap_edges

    def select_working_grid(self) -> Grid:
        """Select the pixels on which the network runs.

        Returns:
            A grid in guide coordinates. By default, the target's samples at the network's scale.
        """
        return self.pair.sensor.samples.scale_size(self.scale)

    @override
    def estimate_parameters(self) -> None:
        self.working_grid = self.select_working_grid()
        self.guide = self.pair.guide.with_grid(self.working_grid)
        self.output_on_target = self.output_grid.relative_to(self.pair.target_grid)
        self.output_on_working_grid = output = self.output_grid.relative_to(self.working_grid)
        margin = output.source_margin + self.output_margin * output.spacing
        # Windows are rounded to whole output pixels, which adds up to one of those.
        margin = math.ceil(margin + output.spacing) if margin else 0
        halo = max(self.network.manifest.reach, self.min_halo_samples * self.scale)
        manifest = replace(self.network.manifest, reach=halo)
        self.tiling = Tiling(self.working_grid.size, manifest, self.tile, margin)

    def read_samples(self, window: Window, guide_colors: np.ndarray) -> np.ndarray:
        """Read the low-resolution samples, with nodata and outliers inpainted.

        Args:
            window: Rows and columns of `pair.samples`.
            guide_colors: The guide at each sample, as RGB from 0 to 1, to steer the inpainting.

        Returns:
            A normalized float32 array of shape (height, width, bands).
        """
        samples, target = self.pair.samples, self.pair.target
        if samples is target:
            return target.read_without_outliers(*window, guide_colors).normalized
        return samples[window]

    @override
    def preprocess(self, item: Window) -> Any:
        guide, scale = self.guide.read(*item), self.scale
        center_pixels = (guide[k::scale, k::scale] for k in (scale // 2 - 1, scale // 2))
        guide_colors = (sum(center_pixels) / np.float32(2)).clip(0, 1)
        rows, columns = (slice(axis.start // scale, axis.stop // scale) for axis in item)
        return self.read_samples((rows, columns), guide_colors), guide

    @override
    def run_network(self, inputs: Any) -> Any:
        low_resolution, guide = inputs
        upscale_band = self.network.bind_inputs(guide=guide)
        bands = np.dsplit(low_resolution, low_resolution.shape[-1])
        return np.dstack([upscale_band(target=band) for band in bands])

    @override
    def postprocess(self, inputs: Any, outputs: Any) -> np.ndarray:
        return outputs

    @override
    def get_source_windows(self, rows: slice, columns: slice) -> tuple[Window, Window]:
        pair, grid = self.pair, self.working_grid
        working_window = self.output_on_working_grid.get_source_window(grid.size, rows, columns)
        halo_window = self.tiling.get_source_window(*working_window)
        margin = 2 * _OUTLIER_MARGIN * pair.sensor.enlarged
        halo_grid, size = grid.crop_window(*halo_window), pair.target.size
        halos_on_bands = (halo_grid.relative_to(band.with_size(size)) for band in pair.sensor.grids)
        target_window = unite_windows([halo.get_footprint(size, margin) for halo in halos_on_bands])
        return (
            pair.target.to_image_window(*target_window),
            grid.get_source_window(pair.guide.image.size, *halo_window),
        )

    def compute_normalized_window(self, rows: slice, columns: slice) -> np.ndarray:
        """Stitch tiles and resample them to the output grid.

        Args:
            rows: The window's rows in the output.
            columns: The window's columns in the output.

        Returns:
            A float array of shape (height, width, bands), in the normalized units of `Target`.
        """
        working_size = self.working_grid.size
        return self.output_on_working_grid.read(self.stitch_tiles, working_size, rows, columns)

    @override
    @limit_blas_threads()
    def compute_window(self, rows: slice, columns: slice) -> RasterImage:
        target, normalized = self.pair.target, self.compute_normalized_window(rows, columns)
        grid = self.output_on_target.crop_window(rows, columns)
        target_window = grid.get_footprint(target.size, _OUTLIER_MARGIN)
        grid = grid.relative_to(Grid(get_window_size(target_window)).crop_window(*target_window))
        # Add back what preprocessing removed from outliers. Its detection cannot be reused: it ran
        # on the tiles' windows, and its inpainting may have been steered by the guide.
        if (excess := target.read_without_outliers(*target_window).excess) is not None:
            bands = np.flatnonzero(excess.any(axis=(0, 1)))
            excess = _sample_bilinear(excess[..., bands], grid, 1 / max(1 - grid.spacing, 0.1))
        source = target.image.read_window(*target.to_image_window(*target_window))
        pixels = np.empty(normalized.shape, source.pixels.dtype)

        def convert_strip(strip: slice | None) -> None:
            values = target.denormalize(normalized[strip := strip or slice(None)])
            if excess is not None:
                values[..., bands] += excess[strip]
            if self.min_values is not None:
                np.maximum(values, self.min_values, out=values)
            pixels[strip] = saturate_cast(values, pixels.dtype)

        process_strips(convert_strip, len(pixels), pixels[0].size)
        return self._build_image(pixels, source, grid)

    def _build_image(self, pixels: np.ndarray, source: RasterImage, grid: Grid) -> RasterImage:
        """Combine `pixels` with the alpha, nodata and mask of `source`, resampled to `grid`."""
        alpha = mask = None
        if source.alpha is not None:
            alpha = saturate_cast(_sample_bilinear(source.alpha, grid), source.alpha.dtype)
        if self.fill_holes:
            return RasterImage(pixels, alpha=alpha)
        nodata_mask = self.pair.target.get_nodata_mask(source)
        if source.nodata is not None or nodata_mask.any():
            source_pixels = sample_nearest(source.pixels, grid)
            write_nodata(pixels, source_pixels, sample_nearest(nodata_mask, grid), source.nodata)
            if alpha is not None and source.alpha is not None:
                alpha[sample_nearest(source.alpha, grid) == 0] = 0
        if source.mask is not None:
            mask = sample_nearest(source.mask, grid)
        return RasterImage(pixels, alpha=alpha, mask=mask)


class MultibandPipeline(UpscalePipeline):
    """Runs a network that takes the images' own bands, as `Manifest.bands` counts them.

    Bands that differ in position are resampled onto the first one's grid. A network of scale 1
    receives the target upsampled to the output grid, and one of a single band runs once per band.
    """

    @override
    def select_working_grid(self) -> Grid:
        return self.output_grid if self.scale == 1 else super().select_working_grid()

    @override
    def preprocess(self, item: Window) -> Any:
        grid = self.working_grid.crop_window(*item).scale_size(1 / self.scale)

        def read_band(band: RegisteredPair) -> np.ndarray:
            samples, window = band.samples, get_full_window(grid.size)
            grid_on_band = grid.relative_to(band.sensor.samples)
            return grid_on_band.read(lambda *source: samples[source], samples.size, *window)

        target = np.dstack([read_band(band) for band in self.pair.split_bands()])
        return target, self.guide.read_bands(*item)

    @override
    def run_network(self, inputs: Any) -> Any:
        if self.network.manifest.bands[0] == 1:
            return super().run_network(inputs)
        target, guide = inputs
        return self.network(target=target, guide=guide)


class Upscaling(Task):
    """The base class of tasks that upscale a low-resolution target with a high-resolution guide.

    Attributes:
        pipeline: The class that runs inference.
        ratio_tolerance: A network serves ratios up to its scale times this factor.
        has_few_edges: Whether targets show only contours, so that moving one needs more support.
    """

    command = "upscale"
    scales: ClassVar[tuple[int, ...]] = (2, 4, 8, 16)
    pipeline: ClassVar[type[UpscalePipeline]] = UpscalePipeline
    ratio_tolerance: ClassVar[float] = 1.05
    has_few_edges: ClassVar[bool] = False

    @override
    def estimate_value_range(self, pixels: np.ndarray, manifest: Manifest) -> ValueRange:
        if manifest.unitless or pixels.min() == pixels.max():
            return estimate_measurement_range(pixels)
        return estimate_photo_range(pixels)

    def normalize_pair(
        self,
        target: RasterImage,
        guide: RasterImage,
        manifest: Manifest,
        sensor: Sensor | None = None,
    ) -> tuple[Target, Guide]:
        """Create the normalized views of a pair.

        Args:
            target: The low-resolution image.
            guide: The high-resolution image.
            manifest: Describes the network that receives them.
            sensor: Supplies the value ranges. Those that it lacks are estimated.

        Returns:
            The views of the target and of the guide.
        """
        target, guide = mark_shared_fill(target, guide)
        estimate_range = partial(self.estimate_value_range, manifest=manifest)
        target_ranges = sensor.target_format.ranges if sensor else ()
        return (
            Target(target, self.get_nodata_mask, estimate_range, target_ranges),
            Guide(guide, sensor.guide_format.ranges if sensor else ()),
        )

    def measure_pairs(
        self, pairs: RasterPairs, manifest: Manifest, blur: MtfSpec, register: bool
    ) -> list[RegisteredPair]:
        """Estimate the value ranges and the sensors of one rig's pairs, from samples of them.

        Args:
            pairs: Images of one format.
            manifest: Describes the network that receives them.
            blur: The MTF at the Nyquist frequency, for all bands or for each. None estimates it.
            register: Whether to estimate the targets' position on the guides.

        Returns:
            Each pair with its sensor.
        """
        mtfs = parse_mtfs(blur, pairs[0][0].pixels.shape[-1])
        views = [self.normalize_pair(target, guide, manifest) for target, guide in pairs]
        geometry = estimate_geometry(views, register, has_few_edges=self.has_few_edges)
        fit_offset, measured_pairs = register and not geometry.is_doubtful, []
        for target, guide in views:
            sensor = replace(
                geometry,
                target_format=replace(geometry.target_format, ranges=target.value_ranges),
                guide_format=replace(geometry.guide_format, ranges=guide.value_ranges),
            )
            pair = RegisteredPair.from_sensor(target, guide, sensor)
            if len(bands := pair.split_bands()) == 1:
                measured_pairs.append(self.estimate_sensor(pair, mtfs, fit_offset))
                continue
            sensors = [
                self.estimate_sensor(band, mtfs[k : k + 1] or mtfs, fit_offset).sensor
                for k, band in enumerate(bands)
            ]
            sensor = concatenate_sensors(sensors, sensor.target_format)
            measured_pairs.append(replace(pair, sensor=sensor))
        return measured_pairs

    @override
    def estimate_sensors(
        self, pairs: RasterPairs, manifest: Manifest, blur: MtfSpec, register: bool
    ) -> list[Sensor]:
        measured_pairs = self.measure_pairs(pairs, manifest, blur, register)
        return [pair.get_uncropped_sensor() for pair in measured_pairs]

    def estimate_sensor(
        self, pair: RegisteredPair, mtfs: Sequence[float], fit_offset: bool
    ) -> RegisteredPair:
        """Complete the forward model of a registered pair.

        Args:
            pair: A target whose bands share one geometry, and its guide.
            mtfs: The known MTF at the Nyquist frequency, for all bands or for each, or none.
            fit_offset: Whether the target's position may be corrected by a fraction of a pixel.

        Returns:
            The pair with its sensor. By default, only the geometry is modeled.

        Raises:
            InputError: If `mtfs` has values, but the task does not model the PSF.
        """
        if mtfs:
            raise InputError(f"a {self.name} model takes no blur, but blur={mtfs[0]}; omit it")
        return pair

    def select_pipeline(self, manifest: Manifest) -> type[UpscalePipeline]:
        """Select the pipeline class. Only a task with several pipelines overrides this.

        Args:
            manifest: Describes the network that the pipeline will run.

        Returns:
            By default, `pipeline`.
        """
        return self.pipeline

    def get_max_ratio(self, manifest: Manifest) -> float:
        """Return the largest ratio of the output's size to the target's that a network serves.

        Args:
            manifest: Describes the network.

        Returns:
            By default, its scale times `ratio_tolerance`.
        """
        return self.ratio_tolerance * manifest.scale


class _GeometrySensor(Sensor):
    """A sensor whose PSF was not estimated, so that its summary omits the defaults."""

    @override
    def format_fields(self) -> dict[str, str]:
        fields = super().format_fields()
        return {key: fields[key] for key in ("ratio", "offset", "window")}


class CustomTask(Upscaling):
    """Guided super-resolution by any Keras model whose inputs are named `target` and `guide`."""

    name = "custom"
    networks = {"functional": "keras_mmunfold.models.config:CustomConfig"}
    dataset = "keras_mmunfold.data.dataset:MultibandDataset"
    scales = tuple(range(1, MAX_RATIO + 1))
    pipeline = MultibandPipeline

    @override
    def get_max_ratio(self, manifest: Manifest) -> float:
        return math.inf if manifest.scale == 1 else super().get_max_ratio(manifest)

    @override
    def estimate_sensor(
        self, pair: RegisteredPair, mtfs: Sequence[float], fit_offset: bool
    ) -> RegisteredPair:
        pair = super().estimate_sensor(pair, mtfs, fit_offset)
        return replace(pair, sensor=_GeometrySensor(**vars(pair.sensor)))

    @override
    def normalize_pair(
        self,
        target: RasterImage,
        guide: RasterImage,
        manifest: Manifest,
        sensor: Sensor | None = None,
    ) -> tuple[Target, Guide]:
        """Check the band counts. Ignore the sensor's value ranges, as training does."""
        target_bands, guide_bands = (image.pixels.shape[-1] for image in (target, guide))
        if manifest.bands not in ((target_bands, guide_bands), (1, guide_bands)):
            raise InputError(
                f"the model takes a {manifest.bands[0]}-band target and a {manifest.bands[1]}-band "
                f"guide, but the band counts are {target_bands} for {target.name} and "
                f"{guide_bands} for {guide.name}"
            )
        return super().normalize_pair(target, guide, manifest)

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        """Use a portrait's RGB channels as the bands of both images."""
        degradation = Degradation(scale if scale > 1 else UPSAMPLED_TARGET_RATIO)
        rgb = degradation.crop(load_portrait())
        target = degradation.degrade_target(rgb, np.random.default_rng(0))
        return SampleInputs(target if scale > 1 else resize_image(target, rgb.shape), rgb, rgb)


def _select_output_grid(pair: RegisteredPair, align_to: str, scale: float | None) -> Grid:
    """Return the output's pixels in guide coordinates."""
    check_choice("align_to", align_to, ("guide", "target"))
    grid = pair.sensor.result_grid
    if align_to == "target":
        grid = pair.target_grid.with_size(grid.size)
    if scale is None and pair.target_grid.spacing < MAX_RATIO + 0.5:
        return grid
    check_range("scale", scale := MAX_RATIO if scale is None else scale, 1, MAX_RATIO)
    return grid.with_size(Grid(pair.target.size).scale_size(scale).size)


def _get_nominal_grid(pair: RegisteredPair, output_grid: Grid, align_to: str) -> Grid:
    """Return the grid to report, which drops a guide-aligned output's small subpixel offset."""
    guide_aligned = (
        Grid(output_grid.size).crop_window(*pair.sensor.window).with_size(output_grid.size)
    )
    return guide_aligned if align_to == "guide" else output_grid


def _compute_georeference(
    pair: RegisteredPair, output_grid: Grid, align_to: str
) -> Georeference | None:
    """Derive the output's georeference from the image named by `align_to`, else from the other."""
    target_geo, guide_geo = pair.target.image.geo, pair.guide.image.geo
    if target_geo and (align_to == "target" or not guide_geo):
        top, left = pair.target.top_left
        uncropped_grid = pair.target_grid.compose_transform(make_translation(-left, -top))
        return target_geo.compose_transform(output_grid.relative_to(uncropped_grid).matrix[:2])
    if not guide_geo:
        return None
    return guide_geo.compose_transform(_get_nominal_grid(pair, output_grid, align_to).matrix[:2])


def _open_network_for_ratio(model: ModelSpec, ratio: float) -> tuple[Upscaling, Network]:
    """Open `model`. For a preset family, open the smallest scale that serves `ratio`."""
    family_task = find(str(model)) if model in presets.FAMILIES else None  # They share a name.
    if isinstance(family_task, Upscaling):
        ratio /= family_task.ratio_tolerance
    return open_task_network(Upscaling, model, ratio)


@limit_blas_threads()
def measure_pair(
    target: RasterImage,
    guide: RasterImage,
    model: ModelSpec = "spectral",
    *,
    blur: MtfSpec = None,
    register: bool = True,
    sensor: Sensor | None = None,
) -> RegisteredPair:
    """Estimate the sensor of a pair, or apply a known one.

    Args:
        target: The low-resolution image.
        guide: The high-resolution image.
        model: The upscaling model, whose task decides what is estimated.
        blur: The MTF at the Nyquist frequency, for all bands or for each. None estimates it.
        register: Whether to estimate the target's position on the guide.
        sensor: The rig's calibration, which replaces all estimation.

    Returns:
        The input of `plan_upscale`.

    Raises:
        InputError: If the model does not upscale, `blur` is invalid, the images' geometries are
            incompatible, or `sensor` is for other images.
    """
    task, network = open_task_network(Upscaling, model)
    if sensor is None:
        return task.measure_pairs([(target, guide)], network.manifest, blur, register)[0]
    if blur is not None:
        raise InputError("blur conflicts with sensor, which holds the MTF; pass it to calibrate")
    sensor.check_images(target, guide)
    views = task.normalize_pair(target, guide, network.manifest, sensor)
    return RegisteredPair.from_sensor(*views, sensor)


@limit_blas_threads()
def plan_upscale(
    pair: RegisteredPair,
    model: ModelSpec = "spectral",
    *,
    align_to: str = "guide",
    scale: float | None = None,
    fill_holes: bool = False,
    snap_edges: bool = False,
    tile: int | None = None,
) -> LazyResult:
    """Set up the upscaling of a pair of any size.

    Args:
        pair: The result of `measure_pair` for the same model.
        model: A preset's name, a preset family's name, a path, an open network or a Keras model.
        align_to: The image that the output is registered to, "guide" or "target".
        scale: The output's size over the target's. None uses the guide's pixel size, up to 16.
        fill_holes: Whether nodata pixels keep their interpolated values in the output.
        snap_edges: For depth, whether to assign each pixel at a discontinuity to one surface.
        tile: The tile size in pixels, without the halo. None selects the fastest.

    Returns:
        A lazy output with the target's dtype, units, bands and metadata.

    Raises:
        InputError: If an option is invalid, or the ratio exceeds what the network serves.
    """
    output_grid = _select_output_grid(pair, align_to, scale)
    ratio = pair.sensor.ratio / output_grid.spacing
    task, network = _open_network_for_ratio(model, ratio)
    network_scale = network.manifest.scale
    # The target's height or width may have been rounded down, which inflates the ratio.
    if ratio / (1 + 1 / min(pair.samples.size)) > task.get_max_ratio(network.manifest):
        raise InputError(
            f"{network.name} upscales up to {network_scale} times, but the ratio is {ratio:.3g}"
        )
    template = replace(pair.target.image, geo=_compute_georeference(pair, output_grid, align_to))
    create_pipeline = partial(
        task.select_pipeline(network.manifest),
        tile=tile,
        fill_holes=fill_holes,
        snap_edges=snap_edges,
    )
    results = [
        create_pipeline(bands, network, output_grid, template).build_lazy_result()
        for bands in ([pair] if network.manifest.bands else pair.split_bands())
    ]
    warn_if_doubtful(pair.sensor, pair.target.image.name, pair.guide.image.name)
    return concatenate_results(results)


def resample_target_to_output(pair: RegisteredPair, align_to: str = "guide") -> np.ndarray:
    """Interpolate the target at the pixels of the upscaled output, without a network.

    Args:
        pair: The result of `measure_pair`, for a target whose bands share one position.
        align_to: The image that the output is registered to, "guide" or "target".

    Returns:
        A float array of shape (height, width, bands) in the target's units, with nodata inpainted.
    """
    target, output_grid = pair.target, _select_output_grid(pair, align_to, None)
    window = target.image.read_window(*target.to_image_window(*get_full_window(target.size)))
    pixels = inpaint_nodata(window.pixels.astype(np.float32), target.get_nodata_mask(window))
    return output_grid.relative_to(pair.target_grid).read_array(pixels)


def resample_guide_to_output(
    pair: RegisteredPair, align_to: str = "guide", scale: float | None = None
) -> RasterImage:
    """Resample the guide to the pixels of the upscaled output.

    Args:
        pair: The result of `measure_pair`.
        align_to: The image that the output is registered to, "guide" or "target".
        scale: The output's size over the target's. None uses the guide's pixel size, up to 16.

    Returns:
        An image with the guide's dtype and bands, and the output's size and georeference.

    Raises:
        InputError: If `align_to` or `scale` is invalid, or the registration is doubtful.
    """
    check_registered(pair.sensor, pair.target.image.name, pair.guide.image.name)
    guide, output_grid = pair.guide.image, _select_output_grid(pair, align_to, scale)
    pixels = _get_nominal_grid(pair, output_grid, align_to).read(
        lambda *window: guide.read_window(*window).pixels.astype(np.float32),
        guide.size,
        *get_full_window(output_grid.size),
    )
    resampled = guide.with_planes({"pixels": saturate_cast(pixels, guide.pixels.dtype)})
    return replace(resampled, geo=_compute_georeference(pair, output_grid, align_to))
