"""Flash-guided denoising, which removes no more than the estimated noise from an image."""

from dataclasses import dataclass, replace
from typing import NamedTuple, override

import cv2
import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.inputs import Guide, Target
from keras_mmunfold.estimation.measurement import MtfSpec, estimate_geometry, warn_if_doubtful
from keras_mmunfold.estimation.noise import (
    CHROMA_AXES,
    NOISE_BLOCK_SIZE,
    NoiseModel,
    average_channels,
    compute_block_means,
    compute_block_moments,
    estimate_unexplained_variance,
    estimate_white_variance,
    measure_noise,
    sample_overview_and_patches,
    upsample_blocks,
)
from keras_mmunfold.image.grid import Grid, Window
from keras_mmunfold.image.layout import is_noise_free
from keras_mmunfold.image.nodata import reflect_into_nodata, write_nodata
from keras_mmunfold.image.raster_image import (
    RasterImage,
    check_same_extent,
    check_same_size,
    select_output_georeference,
)
from keras_mmunfold.image.resampling import (
    LUMINANCE,
    apply_channel_matrix,
    compute_luminance,
    ensure_channel_axis,
    to_rgb,
)
from keras_mmunfold.image.values import (
    ValueRange,
    clip_to_noise_range,
    compute_outlier_gain,
    estimate_photo_range,
    get_full_scale,
    saturate_cast,
)
from keras_mmunfold.inference.network import Manifest, Network
from keras_mmunfold.inference.pipeline import LazyResult, TiledPipeline
from keras_mmunfold.inference.threads import limit_blas_threads
from keras_mmunfold.inference.tiling import Tiling
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.sensor import Sensor
from keras_mmunfold.tasks import ModelSpec, open_task_network
from keras_mmunfold.tasks.base import RasterPairs, SampleInputs, Task, load_motorcycle

# Denoising strength rises from 0 to 1 over each range of standard deviations. The first range is
# for estimates from the noisy image alone, which include fine texture. The second is for noise
# that the guide confirms, and costs clean images of flash/train about 1 dB.
_MEASURED_SIGMA_RANGE = 1.0 / 255, 2.8 / 255
_UNEXPLAINED_SIGMA_RANGE = 0.45 / 255, 0.9 / 255
_RESIDUAL_FRACTION = 0.5  # The network removes about this fraction of correlated noise's variance.
_MIN_NORMALIZED_SIGMA = 0.01  # The networks perform poorly below this fraction of the value range.
_MAX_ENERGY_RATIO = 3.0  # The energy of noise in one block may be this many times its variance.
# A pixel whose residual energy is this many variances may have one channel beyond 5 sigmas, where
# `compute_outlier_gain` starts to decrease.
_OUTLIER_ENERGY_RATIO = 5.0**2 / 3
# Temporary arrays of this size stay in the cache. Tile-sized ones spend most time on page faults.
_STRIP_SAMPLES = 2**17

# Low-frequency chroma variation below this normalized sigma may belong to the scene.
_MIN_CHROMA_SIGMA = 0.7 / 255
_CHROMA_ENERGY_RATIO = 5.0  # The chroma noise's total energy over that in the measured band.
_GUIDED_FILTER_SIZE = (11, 11)  # In blocks.
_GUIDED_FILTER_RIDGE = 3e-5  # A variance, in normalized units.
# From chroma coordinates to an RGB difference with zero luminance.
_CHROMA_TO_RGB = CHROMA_AXES.T - (CHROMA_AXES.T @ LUMINANCE)[:, None]


def _apply_box_filter(plane: np.ndarray) -> np.ndarray:
    return cv2.blur(plane, _GUIDED_FILTER_SIZE)


def _apply_guided_filter(
    responses: list[np.ndarray], regressors: list[np.ndarray]
) -> list[np.ndarray]:
    """Apply He, Sun and Tang's guided filter to each plane of `responses`."""
    regressor_count, planes = len(regressors), [*regressors, *responses]
    means = [_apply_box_filter(plane) for plane in planes]
    # Row i of the augmented normal equations, from its diagonal element onward.
    rows = [
        {
            j: _apply_box_filter(planes[i] * planes[j]) - means[i] * means[j]
            for j in range(i, len(planes))
        }
        for i in range(regressor_count)
    ]
    # Gaussian elimination on entire planes is far faster than one LAPACK call for each pixel.
    # The ridge makes the matrix positive definite, so no pivoting is needed.
    for i, row in enumerate(rows):
        pivot = row.pop(i) + _GUIDED_FILTER_RIDGE
        rows[i] = {j: value / pivot for j, value in row.items()}
        for j in range(i + 1, regressor_count):
            for k in rows[j]:
                rows[j][k] -= row[j] * rows[i][k]
    results = []
    for column in range(regressor_count, len(planes)):
        gains: dict[int, np.ndarray] = {}
        for i in reversed(range(regressor_count)):
            gains[i] = rows[i][column] - sum(rows[i][j] * gain for j, gain in gains.items())
        intercept = _apply_box_filter(means[column] - sum(means[i] * gains[i] for i in gains))
        results.append(intercept + sum(planes[i] * _apply_box_filter(gains[i]) for i in gains))
    return results


def _estimate_block_chroma_noise(
    image: np.ndarray, guide: np.ndarray, variance: float
) -> np.ndarray:
    """Estimate the low-frequency chroma noise that a phone's own denoiser and JPEG leave.

    This noise is too wide for the network to distinguish from the scene. A real change of color
    also appears in the guide or in the luminance, so the residual of a local regression on those
    is noise, up to the measured `variance`. `image`, `guide` and the result are RGB block means.
    """
    chroma = apply_channel_matrix(image, CHROMA_AXES)
    regressors = [*cv2.split(guide), compute_luminance(image)[..., 0]]
    residual = chroma - cv2.merge(_apply_guided_filter(list(cv2.split(chroma)), regressors))
    energy = cv2.blur(average_channels(np.square(residual)), (5, 5))
    gain = np.minimum(_CHROMA_ENERGY_RATIO * variance / (energy + 1e-12), 1)
    return apply_channel_matrix(residual * cv2.merge([gain, gain]), _CHROMA_TO_RGB)


def _select_value_range(overview: np.ndarray, dtype: np.dtype, sigma: float) -> ValueRange:
    """Select the normalization range, excluding highlights that would compress the scene's."""
    values = overview[~np.isnan(overview)]
    if not values.size or values.min() == values.max():
        return ValueRange(0.0, 0.0)
    full_scale = get_full_scale(dtype)

    def estimate_range(samples: np.ndarray) -> ValueRange:
        headroom = 1.1 + 3.5 * sigma / full_scale
        normalized = estimate_photo_range(samples / full_scale, headroom=headroom)
        return ValueRange(normalized.offset * full_scale, normalized.scale * full_scale)

    ranks = np.rint(np.multiply((0.05, 0.5, 0.95), values.size - 1)).astype(int)
    low, median, high = np.sort(values)[ranks].tolist()  # The sort is vectorized; quantile is not.
    full_range = estimate_range(np.where(np.isnan(overview), median, overview))
    if sigma >= _MIN_NORMALIZED_SIGMA * full_range.scale or low == high:
        return full_range
    margin = 2 * (high - low)
    is_inlier = (overview >= low - margin) & (overview <= high + margin)
    inlier_range = estimate_range(np.where(is_inlier, overview, median))
    return inlier_range if 3 * inlier_range.scale < full_range.scale else full_range


def _compute_strength(variance: np.ndarray, sigma_range: tuple[float, float]) -> np.ndarray:
    low, high = sigma_range
    return np.clip((np.sqrt(variance) - low) / (high - low), 0, 1)


def _split_rows(image: np.ndarray) -> list[slice]:
    step = max(_STRIP_SAMPLES // image[0].size, 1)
    return [slice(start, start + step) for start in range(0, len(image), step)]


def _repeat_channels(plane: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `plane` with equal channels. NumPy broadcasts slowly along a short last axis."""
    return ensure_channel_axis(cv2.merge([plane] * channel_count))


def _subtract_correction(pixels: np.ndarray, correction: np.ndarray) -> np.ndarray:
    """Return the difference in the dtype of `pixels`, rounded and saturated."""
    if pixels.dtype == np.uint8:
        return cv2.subtract(pixels, correction, dtype=cv2.CV_8U).reshape(pixels.shape)
    return saturate_cast(pixels - correction, pixels.dtype)


@dataclass(frozen=True)
class _BandGroup:
    """The parameters of one band, or of three color bands, that the network denoises together.

    Attributes:
        bands: The group's bands in the image.
        value_range: Maps the image's units to the network's.
        noise: The noise model, in normalized units.
        is_sigma_specified: Whether the caller specified the noise level.
    """

    bands: slice
    value_range: ValueRange
    noise: NoiseModel
    is_sigma_specified: bool

    def normalize_and_clip(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the network's input, and a mask of the samples that were clipped, if any were."""
        with np.errstate(over="ignore"):
            normalized = self.value_range.normalize(pixels)
        sigma = np.float32(self.noise.sigmas.max())
        extremes = np.array([normalized.min(), normalized.max()])
        if (clip_to_noise_range(extremes, sigma, np) == extremes).all():
            return normalized, None
        clipped = clip_to_noise_range(normalized, sigma, np)
        return clipped, clipped != normalized

    def compute_wiener_gain(
        self, noisy: np.ndarray, denoised: np.ndarray, guide: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each block's Wiener gain and noise variance, and a mask of outlier pixels.

        The gain is the fraction of the residual, `noisy - denoised`, that noise explains.
        """
        energy = np.empty(noisy.shape[:2], np.float32)
        for rows in _split_rows(noisy):
            residual = noisy[rows] - denoised[rows]
            energy[rows] = average_channels(np.square(residual, out=residual))
        variance, strength = self._estimate_block_noise(noisy, energy, guide)
        limit = upsample_blocks(_OUTLIER_ENERGY_RATIO * variance, noisy.shape)
        outlier_mask = energy > limit
        block_energy = compute_block_means(np.minimum(energy, limit, out=energy))
        gain = np.minimum(_MAX_ENERGY_RATIO * variance / (block_energy + 1e-20), 1)
        return strength * gain, variance, outlier_mask

    def _estimate_block_noise(
        self, noisy: np.ndarray, energy: np.ndarray, guide: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Return each block's noise variance and denoising strength, given the residual energy."""
        if self.is_sigma_specified:
            shape = [-(-length // NOISE_BLOCK_SIZE) for length in energy.shape]
            return np.full(shape, self.noise.median_sigma**2 + 1e-12, np.float32), 1.0
        brightness, noisy_variance = compute_block_moments(noisy)
        measured = np.maximum(
            np.square(self.noise.compute_sigmas(brightness)), estimate_white_variance(noisy)
        )
        # Limit the energy, so that a stuck pixel does not raise the estimate around it.
        limit = _OUTLIER_ENERGY_RATIO * np.maximum(measured, _MEASURED_SIGMA_RANGE[1] ** 2)
        block_energy = np.minimum(compute_block_means(energy), limit)
        unexplained = estimate_unexplained_variance(block_energy, noisy_variance, guide)
        strength = np.maximum(
            _compute_strength(measured, _MEASURED_SIGMA_RANGE),
            _compute_strength(unexplained, _UNEXPLAINED_SIGMA_RANGE),
        )
        return np.maximum(measured, unexplained / _RESIDUAL_FRACTION) + 1e-12, strength

    def estimate_chroma_noise(
        self, noisy: np.ndarray, denoised: np.ndarray, guide: np.ndarray, gain: np.ndarray
    ) -> np.ndarray | None:
        """Return the low-frequency chroma noise in the image's own units, if any was measured."""
        variance = self.noise.chroma_sigma**2 - _MIN_CHROMA_SIGMA**2
        if variance <= 0:
            return None
        gains, means = _repeat_channels(gain, 3), compute_block_means(noisy)
        denoised_means = means - gains * (means - compute_block_means(denoised))
        chroma = _estimate_block_chroma_noise(denoised_means, compute_block_means(guide), variance)
        chroma *= np.minimum(2 * gains, 1) * np.float32(self.value_range.scale)
        return upsample_blocks(chroma, noisy.shape, cv2.INTER_CUBIC)


def _split_bands(band_count: int) -> list[slice]:
    """Group the first three of three or four bands as RGB. Every other band is its own group."""
    color_count = 3 if band_count in (3, 4) else 1
    return [slice(0, color_count), *(slice(k, k + 1) for k in range(color_count, band_count))]


def _estimate_band_groups(image: RasterImage, sigma: float | None) -> list[_BandGroup]:
    """Estimate the parameters of each group of bands that has noise."""
    overview, patches = sample_overview_and_patches(image)
    groups = []
    for bands in _split_bands(image.pixels.shape[-1]):
        if bands.start and is_noise_free(patches, bands.start):
            continue
        noise = (
            measure_noise(patches[..., bands]) if sigma is None else NoiseModel.from_sigma(sigma)
        )
        value_range = _select_value_range(
            overview[..., bands], image.pixels.dtype, noise.median_sigma
        )
        if value_range.scale:
            noise = noise.to_normalized_units(value_range.offset, value_range.scale)
            groups.append(_BandGroup(bands, value_range, noise, sigma is not None))
    max_sigma = max((group.value_range.scale for group in groups), default=np.inf)
    if sigma is not None and not 0 <= sigma <= max_sigma:
        raise InputError(
            f"sigma is {sigma}, but must be from 0 to {max_sigma:.4g}, in the image's own units"
        )
    return [] if sigma == 0 else groups


def _estimate_geometry(pairs: RasterPairs, register: bool) -> Sensor:
    """Register noisy images to their guides, at up to half their resolution to reduce noise."""
    for noisy, guide in pairs:
        check_same_size(noisy, guide)
    views = [(Target(noisy), Guide(guide)) for noisy, guide in pairs]
    return estimate_geometry(views, register, min_factor=2)


class _BandGroupTile(NamedTuple):
    """One band group of a tile that starts on the block grid."""

    group: _BandGroup
    pixels: np.ndarray  # In the image's dtype and units.
    nodata_mask: np.ndarray
    guide: np.ndarray


class _DenoiseInputs(NamedTuple):
    """A `_BandGroupTile` whose nodata pixels are filled by reflection."""

    group: _BandGroup
    pixels: np.ndarray
    guide: np.ndarray
    normalized: np.ndarray
    clipped_mask: np.ndarray | None


class DenoisePipeline(TiledPipeline):
    """Subtracts the part of the network's residual that the estimated noise explains.

    An item is one band group of one tile, so that temporary arrays do not grow with the band count.

    Args:
        noisy: The image to denoise.
        guide: A clean image, resampled to the pixels of `noisy`.
        network: Takes RGB images as `target` and `guide`, and optionally `sigma`.
        sigma: The noise's standard deviation in the units of `noisy`. None estimates it.
        tile: The tile size in pixels, without the halo. None selects the fastest.
    """

    def __init__(
        self,
        noisy: RasterImage,
        guide: Guide,
        network: Network,
        *,
        sigma: float | None = None,
        tile: int | None = None,
    ) -> None:
        self._noisy, self._guide, self._network = noisy, guide, network
        self._sigma, self._tile = sigma, tile

    @override
    def estimate_parameters(self) -> None:
        noisy = self._noisy
        self.tiling = Tiling(noisy.size, self._network.manifest, self._tile)
        self.output_on_working_grid = Grid(noisy.size)
        self._groups = _estimate_band_groups(noisy, self._sigma)
        self.template = replace(noisy, geo=select_output_georeference(noisy, self._guide.image))

    @override
    def preprocess(self, item: _BandGroupTile) -> _DenoiseInputs:
        group, pixels, nodata_mask, guide = item
        if nodata_mask.any():  # Reflect both images, so that they still correspond.
            pixels = reflect_into_nodata(pixels, nodata_mask)
            guide = reflect_into_nodata(guide, nodata_mask.min(axis=-1, keepdims=True))
        return _DenoiseInputs(group, pixels, guide, *group.normalize_and_clip(pixels))

    @override
    def run_network(self, inputs: _DenoiseInputs) -> np.ndarray:
        images = {"target": to_rgb(inputs.normalized), "guide": inputs.guide}
        if "sigma" in self._network.inputs:  # For a sigma of 0, the network estimates the noise.
            sigma = max(inputs.group.noise.median_sigma, 1e-4) * inputs.group.is_sigma_specified
            images["sigma"] = np.full((1, 1, 1), sigma)
        return self._network(**images)

    @override
    def postprocess(self, inputs: _DenoiseInputs, outputs: np.ndarray) -> np.ndarray:
        """Return the group's pixels in the image's dtype. Values at nodata are undefined."""
        group, pixels, guide, noisy, clipped_mask = inputs
        denoised = outputs if noisy.shape[-1] == 3 else compute_luminance(outputs)
        gain, variance, outlier_mask = group.compute_wiener_gain(noisy, denoised, guide)
        chroma_noise = group.estimate_chroma_noise(noisy, denoised, guide, gain)
        pixel_gain = upsample_blocks(gain * np.float32(group.value_range.scale), noisy.shape)
        result = np.empty(pixels.shape, pixels.dtype)
        for rows in _split_rows(noisy):
            correction = noisy[rows] - denoised[rows]
            y, x = np.divmod(np.flatnonzero(outlier_mask[rows]), noisy.shape[1])
            sigma = np.sqrt(
                variance[(rows.start + y) // NOISE_BLOCK_SIZE, x // NOISE_BLOCK_SIZE, None]
            )
            outlier_gain = compute_outlier_gain(correction[y, x], sigma, np)
            correction *= _repeat_channels(pixel_gain[rows], noisy.shape[-1])
            if chroma_noise is not None:
                correction += chroma_noise[rows]
            correction[y, x] *= outlier_gain
            if clipped_mask is not None:
                correction[clipped_mask[rows]] = 0
            result[rows] = _subtract_correction(pixels[rows], correction)
        return result

    @override
    def process_tile(self, rows: slice, columns: slice) -> np.ndarray:
        source, guide = self.template.read_window(rows, columns), self._guide.read(rows, columns)
        pixels, nodata_mask = source.pixels.copy(), source.get_nodata_mask()
        for group in self._groups:
            bands = np.s_[..., group.bands]
            item = _BandGroupTile(group, pixels[bands], nodata_mask[bands], guide)
            pixels[bands] = self.process(item)
        return pixels

    @override
    @limit_blas_threads()
    def compute_window(self, rows: slice, columns: slice) -> RasterImage:
        source, pixels = self.template.read_window(rows, columns), self.stitch_tiles(rows, columns)
        if source.has_nodata():
            write_nodata(pixels, source.pixels, source.get_nodata_mask(), source.nodata)
        return replace(source, pixels=pixels)

    @override
    def get_source_windows(self, rows: slice, columns: slice) -> tuple[Window, Window]:
        halo_window = self.tiling.get_source_window(rows, columns)
        return halo_window, self._guide.grid.get_source_window(self._guide.image.size, *halo_window)


class DenoiseTask(Task):
    """Denoising of a no-flash image, guided by a flash image of the same scene.

    Attributes:
        pipeline: The class that runs inference.
    """

    name = command = "denoise"
    networks = {
        "fast": "keras_mmunfold.models.restoration:Denoiser",
        "published": "keras_mmunfold.models.published:PublishedDenoiser",
    }
    dataset = "keras_mmunfold.data.denoise:DenoiseDataset"
    pipeline = DenoisePipeline

    @override
    def estimate_sensors(
        self, pairs: RasterPairs, manifest: Manifest, blur: MtfSpec, register: bool
    ) -> list[Sensor]:
        if blur is not None:
            raise InputError(f"a denoise model takes no blur, but blur={blur}; omit it")
        return [_estimate_geometry(pairs, register)]

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        """Simulate dim, warm ambient light, and a flash that falls off with distance."""
        rgb, disparity = load_motorcycle()
        ambient = rgb * np.asarray([0.9, 0.72, 0.5], np.float32)
        noisy = Degradation(noise=35).degrade_target(ambient, np.random.default_rng(0))
        return SampleInputs(noisy, np.minimum(rgb * (0.5 + disparity), 1), ambient)


@limit_blas_threads()
def plan_denoise(
    noisy: RasterImage,
    guide: RasterImage,
    sigma: float | None = None,
    model: ModelSpec = "denoise",
    *,
    register: bool = True,
    sensor: Sensor | None = None,
    tile: int | None = None,
) -> LazyResult:
    """Set up the denoising of an image of any size.

    Args:
        noisy: The image to denoise, with any number of bands.
        guide: A clean image of the same size and extent.
        sigma: The noise's standard deviation in the units of `noisy`. None estimates it.
        model: A preset's name, a path or an open network.
        register: Whether to register the guide to `noisy`.
        sensor: The rig's calibration, which replaces that registration.
        tile: The tile size in pixels, without the halo. None selects the fastest.

    Returns:
        A lazy output with the size, dtype, units and metadata of `noisy`.

    Raises:
        InputError: If the images differ in size or extent, the model is no denoiser, `sigma` or
            `tile` is invalid, or `sensor` is for other images.
    """
    check_same_size(noisy, guide)
    check_same_extent(noisy, guide)
    task, network = open_task_network(DenoiseTask, model)
    if sigma is not None and "sigma" not in network.inputs:
        raise InputError(f"{network.name} has no sigma input, but sigma={sigma}; omit it")
    if sensor:
        sensor.check_images(noisy, guide)
    elif register:
        sensor = _estimate_geometry([(noisy, guide)], register)
    guide_view = Guide(guide, sensor.guide_format.ranges if sensor else ())
    if sensor:
        guide_view = guide_view.with_grid(sensor.samples.with_size(noisy.size))
    result = task.pipeline(noisy, guide_view, network, sigma=sigma, tile=tile).build_lazy_result()
    if sensor:
        warn_if_doubtful(sensor, noisy.name, guide.name)
    return result
