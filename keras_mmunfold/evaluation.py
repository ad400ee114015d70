"""Scoring a model against ground truth and against classical baselines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_mmunfold import tasks
from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.inputs import Guide
from keras_mmunfold.image.grid import (
    Grid,
    get_full_window,
    get_window_size,
    has_same_aspect_ratio,
    sample_nearest,
)
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage, check_same_size
from keras_mmunfold.image.resampling import blur_image, convert_mtf_to_sigma, resize_image
from keras_mmunfold.image.values import ValueRange, estimate_photo_range
from keras_mmunfold.inference.network import Network, open_network
from keras_mmunfold.io.conversions import infer_band_axes
from keras_mmunfold.io.discovery import PairPaths, ScenePaths, find_pairs, find_scenes
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import (
    compute_ergas,
    compute_luma_psnr,
    compute_psnr,
    compute_q2n,
    compute_rmse,
    compute_sam,
    compute_spatial_distortion,
    compute_ssim,
)
from keras_mmunfold.metrics.fusion import MIN_METRIC_SIZE
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.presets import select_preset
from keras_mmunfold.tasks import ModelSpec, open_task_network
from keras_mmunfold.tasks.denoise import plan_denoise
from keras_mmunfold.tasks.fusion import Fusion, fuse_images
from keras_mmunfold.tasks.upscaling import Upscaling, measure_pair, plan_upscale

# The MTF at Nyquist of a typical satellite. Wald's protocol uses it if the sensor's is unknown.
_DEFAULT_MTF = 0.3
_DEFAULT_DENOISING_SIGMA = 25  # On a 0-255 scale.
_DEFAULT_PRESET_SCALE = 4  # Selects the preset of a family, such as "spectral".
_NODATA_FILL_SIGMA = 0.6  # Of the Gaussian that averages valid neighbors, in target pixels.
_SENSOR_BIT_DEPTHS = (8, 10, 11, 12, 14, 16)


@dataclass(frozen=True)
class EvaluationOptions:
    """How the pairs of a dataset are found and degraded. Fusion scenes use none of these.

    Attributes:
        target_pattern: The file name pattern of the targets; see `find_pairs`.
        guide_pattern: The file name pattern of the guides.
        scale: The downsampling factor, or None for the model's. Denoising ignores it.
        blur: The MTF at Nyquist of a Gaussian PSF that replaces `sampling`, or 0.
        sampling: The downsampling filter, one of `SAMPLINGS`.
        sigma: The noise standard deviation on a 0-255 scale. None is 25 for a denoiser, else 0.
        blind: Whether a denoiser must estimate the noise level itself.
        holes: The fraction of target pixels that are set to nodata.
        shadows: Whether pixels near depth discontinuities are set to nodata.
        shift: The guide's translation to the right, in guide pixels.
        guide: The guide ablation mode, one of `GUIDE_MODES`.
    """

    target_pattern: str | None = None
    guide_pattern: str | None = None
    scale: int | None = None
    blur: float = 0.0
    sampling: str = "bicubic"
    sigma: float | None = None
    blind: bool = False
    holes: float = 0.0
    shadows: bool = False
    shift: float = 0.0
    guide: str = "colour"


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of one image. Images are (height, width, bands) floats with a peak of 1.

    Attributes:
        scores: The values by metric name. A baseline's metrics are prefixed with its name.
        prediction: The model's output.
        baseline_name: The name of the baseline, such as "bicubic".
        baseline: The baseline's output.
        ground_truth: The reference image, or None for a fusion scene that has none.
    """

    scores: dict[str, float]
    prediction: np.ndarray
    baseline_name: str
    baseline: np.ndarray
    ground_truth: np.ndarray | None


@dataclass(frozen=True)
class _DegradedPair:
    """Simulated model inputs, and the ground truth that they were computed from."""

    ground_truth: np.ndarray
    nodata_mask: np.ndarray  # True where the ground truth is unknown.
    target: RasterImage
    guide: RasterImage

    def score_prediction(
        self,
        prediction: np.ndarray,
        baseline_name: str,
        baseline: np.ndarray,
        include_luma: bool = False,
    ) -> EvaluationResult:
        """Score a prediction and a baseline on the full image, without cropping a border."""
        ground_truth = self.ground_truth
        low, high = min(ground_truth.min(), 0), max(ground_truth.max(), 1)
        prediction, baseline = (
            np.where(self.nodata_mask, ground_truth, np.clip(image, low, high))
            for image in (prediction, baseline)
        )
        valid_mask, scores = ~self.nodata_mask.any(axis=-1), {}
        for prefix, image in (("", prediction), (f"{baseline_name} ", baseline)):
            expected, actual = ground_truth[valid_mask], image[valid_mask]
            if include_luma and ground_truth.shape[-1] in (1, 3):
                scores[f"{prefix}luma PSNR"] = compute_luma_psnr(expected, actual)
            scores[f"{prefix}PSNR"] = compute_psnr(expected, actual)
            scores[f"{prefix}SSIM"] = compute_ssim(ground_truth, image)
            scores[f"{prefix}RMSE"] = 255 * compute_rmse(expected, actual)
        return EvaluationResult(scores, prediction, baseline_name, baseline, ground_truth)


def upsample_bicubic(target: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Upsample bicubically, after filling nodata with the mean of its valid neighbors.

    Args:
        target: Floats of shape (height, width, bands), with NaN for nodata.
        size: The output's (height, width). Further entries are ignored.

    Returns:
        The upsampled image, without NaN.
    """
    nodata_mask = np.isnan(target)
    if nodata_mask.any():
        weight = blur_image((~nodata_mask).astype(np.float32), _NODATA_FILL_SIGMA)
        weighted_sum = blur_image(np.nan_to_num(target), _NODATA_FILL_SIGMA)
        neighbor_mean = weighted_sum / np.maximum(weight, 1e-12)
        target = inpaint_nodata(np.where(nodata_mask, neighbor_mean, target), weight < 1e-6)
    return resize_image(target, size)


def pansharpen_mtf_glp(target: np.ndarray, guide: np.ndarray, mtf_at_nyquist: float) -> np.ndarray:
    """Pansharpen by MTF-GLP: inject the guide's high-pass with least-squares gains per band.

    Args:
        target: Floats of shape (height, width, bands), with NaN for nodata.
        guide: Floats of shape (scale * height, scale * width, guide_bands), for an integer scale.
        mtf_at_nyquist: The target sensor's MTF at its Nyquist frequency.

    Returns:
        Floats of shape (scale * height, scale * width, bands).
    """
    degradation = Degradation(len(guide) // len(target), mtf=mtf_at_nyquist)
    upsampled_target, lowpass_guide = (
        resize_image(low_resolution, guide.shape, "lanczos")
        for low_resolution in (
            inpaint_nodata(target, np.isnan(target)),
            degradation.degrade_target(guide, np.random.default_rng(0)),
        )
    )
    return upsampled_target + (guide - lowpass_guide) @ _fit_gains(lowpass_guide, upsampled_target)


def _fit_gains(guide: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the (guide bands, target bands) slopes of a linear regression with an intercept."""
    regressors = guide.reshape(-1, guide.shape[-1]).astype(np.float64)
    responses = target.reshape(len(regressors), -1)
    return np.linalg.lstsq(regressors - regressors.mean(axis=0), responses)[0]


def score_without_reference(
    result: np.ndarray, target: np.ndarray, guide: np.ndarray, mtf_at_nyquist: float = _DEFAULT_MTF
) -> dict[str, float]:
    """Score pansharpening at native resolution, by the protocol of Vivone et al. (2021).

    For a guide of several bands, each target band's least-squares prediction from them serves as
    its panchromatic band.

    Args:
        result: Floats of shape (scale * height, scale * width, bands), with NaN for nodata.
        target: Floats of shape (height, width, bands), without NaN.
        guide: Floats of shape (scale * height, scale * width, guide_bands), without NaN.
        mtf_at_nyquist: The target sensor's MTF at its Nyquist frequency.

    Returns:
        Khan's spectral distortion "D_lambda" and the spatial distortion "D_s", for which 0 is best,
        and "HQNR", the product of their complements. Blocks with nodata are omitted.
    """
    nodata_mask, size = np.isnan(result), result.shape[:2]
    downsampled_guide = resize_image(guide, target.shape)
    if guide.shape[-1] > 1:
        gains = _fit_gains(downsampled_guide, target).astype(np.float32)
        intercepts = (target - downsampled_guide @ gains).mean(axis=(0, 1))
        guide, downsampled_guide = (x @ gains + intercepts for x in (guide, downsampled_guide))
    lowpass_target, lowpass_guide = (
        resize_image(image, size, "lanczos") for image in (target, downsampled_guide)
    )
    lowpass_target = np.where(nodata_mask, np.nan, lowpass_target)
    sigma = len(result) / len(target) * convert_mtf_to_sigma(mtf_at_nyquist)
    planes = np.moveaxis(inpaint_nodata(result, nodata_mask), -1, 0)
    d_lambda = 1 - compute_q2n(lowpass_target, np.dstack([blur_image(x, sigma) for x in planes]))
    d_s = compute_spatial_distortion(
        *np.broadcast_arrays(result, guide, lowpass_target, lowpass_guide)
    )
    return {"D_lambda": d_lambda, "D_s": d_s, "HQNR": (1 - d_lambda) * (1 - d_s)}


def _normalize_for_scoring(image: RasterImage) -> np.ndarray:
    """Convert to floats with a peak of 1.

    The peak of uint8 and uint16 data is that of the smallest sensor bit depth that fits, such as
    2047 for 11 bits stored in 16. Other dtypes use `estimate_photo_range`.
    """
    pixels = image.pixels
    if pixels.dtype not in (np.uint8, np.uint16):
        return estimate_photo_range(pixels, image.nodata).normalize(pixels)
    max_value = pixels.max(where=~image.get_nodata_mask(), initial=0)
    peak = next(2**bits - 1 for bits in _SENSOR_BIT_DEPTHS if max_value < 2**bits)
    return ValueRange(0.0, peak).normalize(pixels)


def _read_pair(pair: PairPaths) -> tuple[RasterImage, RasterImage]:
    return infer_band_axes(read_image(pair.target), read_image(pair.guide))


def _resize_guide(guide: RasterImage, size: tuple[int, int]) -> RasterImage:
    return RasterImage(Guide(guide).with_size(size).read_bands(*get_full_window(size)), guide.name)


def _compute_size_ratio(target: RasterImage, guide: RasterImage) -> int:
    """Return the guide's size over the target's, rounded, or 1 if their aspect ratios differ."""
    is_similar = has_same_aspect_ratio(target.size, guide.size)
    return max(round(guide.size[0] / target.size[0]), 1) if is_similar else 1


def _upscale_to_size(
    model: ModelSpec, target: RasterImage, guide: RasterImage, size: tuple[int, ...], **options: Any
) -> np.ndarray:
    """Upscale to `size`. If registration cropped the output, the missing pixels score as zeros."""
    pair = measure_pair(target, guide, model)
    pixels = plan_upscale(pair, model, fill_holes=True, **options).compute_image().pixels
    if pixels.shape[:2] == get_window_size(pair.sensor.window) and not options:
        spans = zip(pair.sensor.window, guide.size, strict=True)
        pixels = np.pad(
            pixels, [*((span.start, length - span.stop) for span, length in spans), (0, 0)]
        )
    return resize_image(pixels, size)


def _degrade_pair(
    task: tasks.Task, target: RasterImage, guide: RasterImage, degradation: Degradation
) -> _DegradedPair:
    """Simulate model inputs from a target and a guide of equal size, with a fixed noise seed."""
    check_same_size(target, guide)
    if min(target.size) < degradation.scale:
        raise InputError(f"{target.name} is too small to downsample by scale={degradation.scale}")
    nodata_mask = degradation.crop(task.get_nodata_mask(target))
    ground_truth = inpaint_nodata(degradation.crop(_normalize_for_scoring(target)), nodata_mask)
    guide_pixels = degradation.crop(Guide(guide).read_bands(*get_full_window(guide.size)))
    degraded_guide = RasterImage(degradation.degrade_guide(guide_pixels), guide.name)
    degraded_target = RasterImage(
        degradation.degrade_target(ground_truth, np.random.default_rng(0)), target.name
    )
    return _DegradedPair(ground_truth, nodata_mask, degraded_target, degraded_guide)


def score_upscaling_pair(
    model: ModelSpec, pair: PairPaths, degradation: Degradation
) -> EvaluationResult:
    """Degrade a pair, upscale it, and score the output against the original target.

    If the guide is larger than the target, Wald's protocol applies: both images are downsampled
    by their size ratio. The model estimates the MTF, whereas MTF-GLP receives the true value.

    The output is registered to the guide, as by default. It is registered to the target only if the
    guide is offset from the ground truth: by `degradation.shift`, or because it comes from another
    instrument, as a larger or a multispectral guide does.

    Args:
        model: An upscaling network, a preset name or a model path.
        pair: The files of the ground truth and of its guide.
        degradation: The forward model. Under Wald's protocol, the size ratio replaces its scale.

    Returns:
        PSNR, SSIM and RMSE with a bicubic baseline. At scale 1 the scores include the RMSE of
        the simulated nodata pixels, and with several bands ERGAS and SAM with an MTF-GLP baseline.
    """
    target, guide = _read_pair(pair)
    size_ratio = _compute_size_ratio(target, guide)
    is_offset = any(degradation.shift) or size_ratio > 1 or guide.pixels.shape[-1] > 3
    if size_ratio > 1:
        guide = _resize_guide(guide, target.size)
        degradation = replace(degradation, scale=size_ratio, mtf=degradation.mtf or _DEFAULT_MTF)
    task, _ = open_task_network(Upscaling, model)
    degraded = _degrade_pair(task, target, guide, degradation)
    low_resolution, ground_truth = degraded.target.pixels, degraded.ground_truth
    scale = degradation.scale
    options = {"align_to": "target", "scale": scale} if is_offset else {}
    prediction = _upscale_to_size(
        model, degraded.target, degraded.guide, ground_truth.shape, **options
    )
    bicubic = upsample_bicubic(low_resolution, ground_truth.shape[:2])
    result = degraded.score_prediction(prediction, "bicubic", bicubic)
    if scale == 1 and (dropped_mask := np.isnan(low_resolution) & ~degraded.nodata_mask).any():
        for prefix, image in (("", result.prediction), ("bicubic ", result.baseline)):
            rmse = compute_rmse(ground_truth[dropped_mask], image[dropped_mask])
            result.scores[f"{prefix}RMSE in holes"] = 255 * rmse
    if low_resolution.shape[-1] > 1:
        valid_mask = ~degraded.nodata_mask.any(axis=-1)
        mtf_glp = pansharpen_mtf_glp(
            low_resolution, degraded.guide.pixels, degradation.mtf or _DEFAULT_MTF
        )
        for prefix, image in (("", prediction), ("MTF-GLP ", mtf_glp)):
            expected, actual = ground_truth[valid_mask], image[valid_mask]
            result.scores[f"{prefix}ERGAS"] = compute_ergas(expected, actual, scale)
            result.scores[f"{prefix}SAM"] = compute_sam(expected, actual)
    return result


def score_native_pair(
    model: ModelSpec, pair: PairPaths, mtf_at_nyquist: float = _DEFAULT_MTF
) -> dict[str, float]:
    """Upscale a pair as it is, and score the output without a ground truth.

    Args:
        model: An upscaling network, a preset name or a model path.
        pair: The files of the target and of its guide.
        mtf_at_nyquist: The sensor's MTF for the metrics and for MTF-GLP. The model estimates it.

    Returns:
        The scores of `score_without_reference`, with an MTF-GLP baseline. There are none unless the
        target has several bands and the guide is larger.
    """
    target, guide = _read_pair(pair)
    size_ratio = _compute_size_ratio(target, guide)
    if size_ratio == 1 or target.pixels.shape[-1] == 1:
        return {}
    size = size_ratio * target.size[0], size_ratio * target.size[1]
    bands, guide_bands = (
        inpaint_nodata(image.pixels.astype(np.float32), image.get_nodata_mask())
        for image in (target, guide)
    )
    guide_bands, nodata_mask = resize_image(guide_bands, size), np.zeros((*size, 1), bool)
    for image in (target, guide):
        mask = image.get_nodata_mask().any(axis=-1, keepdims=True)
        nodata_mask |= sample_nearest(mask, Grid(image.size).with_size(size))
    results = {
        "": _upscale_to_size(model, target, guide, size),
        "MTF-GLP ": pansharpen_mtf_glp(bands, guide_bands, mtf_at_nyquist),
    }
    return {
        prefix + name: score
        for prefix, result in results.items()
        for name, score in score_without_reference(
            np.where(nodata_mask, np.nan, result.astype(np.float32)),
            bands,
            guide_bands,
            mtf_at_nyquist,
        ).items()
    }


def _score_at_both_resolutions(
    model: ModelSpec, pair: PairPaths, degradation: Degradation
) -> EvaluationResult:
    result = score_upscaling_pair(model, pair, degradation)
    result.scores.update(score_native_pair(model, pair, degradation.mtf or _DEFAULT_MTF))
    return result


def score_denoising_pair(
    network: Network, pair: PairPaths, degradation: Degradation, is_sigma_known: bool = True
) -> EvaluationResult:
    """Add noise to a pair's target, denoise it, and score the output against the original.

    Args:
        network: A denoising network.
        pair: The files of the ground truth and of its guide.
        degradation: The noise model.
        is_sigma_known: Whether a network with a `sigma` input receives the true noise level.

    Returns:
        PSNR, SSIM and RMSE, and luma PSNR for gray or RGB, with the noisy image as the baseline.
    """
    degraded = _degrade_pair(tasks.find(network.manifest.task), *_read_pair(pair), degradation)
    sigma = degradation.noise / 255 if is_sigma_known and "sigma" in network.inputs else None
    prediction = (
        plan_denoise(degraded.target, degraded.guide, sigma, network).compute_image().pixels
    )
    return degraded.score_prediction(prediction, "noisy", degraded.target.pixels, include_luma=True)


def score_fusion_scene(network: Network, scene: ScenePaths) -> EvaluationResult:
    """Fuse a scene and score it. The metrics compare pixel by pixel, so no frame is aligned.

    Args:
        network: A fusion network.
        scene: The files of the frames, and of the ground truth if there is one.

    Returns:
        The task's metrics, and PSNR given a ground truth, with the frames' mean as the baseline.

    Raises:
        InputError: If the frames are smaller than `MIN_METRIC_SIZE` or differ in size.
    """
    task, _ = open_task_network(Fusion, network)
    images = [read_image(path) for path in scene.frames]
    if min(images[0].size) < MIN_METRIC_SIZE:
        raise InputError(
            f"{images[0].name} is smaller than the {MIN_METRIC_SIZE}x{MIN_METRIC_SIZE} pixels "
            "that the fusion metrics need"
        )
    check_same_size(*images[:2])
    prediction = _normalize_for_scoring(fuse_images(images, network, align=False).image)
    frames = [_normalize_for_scoring(image) for image in images]
    baseline, ground_truth = np.mean(np.broadcast_arrays(*frames), axis=0), None
    if scene.reference:
        reference = read_image(scene.reference)
        check_same_size(images[0], reference)
        ground_truth = _normalize_for_scoring(reference)
    scores: dict[str, float] = {}
    for prefix, fused in (("", prediction), ("mean ", baseline)):
        metrics = task.compute_scores(frames, fused)
        if ground_truth is not None:
            metrics["PSNR"] = compute_psnr(ground_truth, fused)
        scores |= {prefix + name: value for name, value in metrics.items()}
    return EvaluationResult(scores, prediction, "mean", baseline, ground_truth)


def _build_degradation(options: EvaluationOptions, scale: int, default_sigma: float) -> Degradation:
    return Degradation(
        scale=scale,
        sampling=options.sampling,
        noise=default_sigma if options.sigma is None else options.sigma,
        holes=options.holes,
        shadows=options.shadows,
        shift=(options.shift, 0),
        guide=options.guide,
    )


def list_evaluation_cases(
    model: str, data_directory: Path, options: EvaluationOptions
) -> dict[str, Callable[[], EvaluationResult]]:
    """List the pairs or scenes of a dataset, without reading their images.

    Args:
        model: A preset name or a model path. Its task determines the protocol.
        data_directory: The dataset; see `find_pairs` and `find_scenes`.
        options: The file name patterns and the simulated degradation.

    Returns:
        For the name of each pair or scene, a function that scores the model on it.
    """
    network = open_network(select_preset(model, options.scale or _DEFAULT_PRESET_SCALE))
    command = tasks.find(network.manifest.task).command
    if command == "fuse":
        scenes = find_scenes(data_directory)
        return {scene.name: partial(score_fusion_scene, network, scene) for scene in scenes}
    if command == "denoise":
        degradation = _build_degradation(options, 1, _DEFAULT_DENOISING_SIGMA)
        score_pair = partial(score_denoising_pair, network, is_sigma_known=not options.blind)
    else:
        degradation = _build_degradation(options, options.scale or network.manifest.scale, 0)
        degradation = replace(degradation, mtf=options.blur)
        score_pair = partial(_score_at_both_resolutions, model)
    pairs = find_pairs(data_directory, options.target_pattern, options.guide_pattern)
    return {pair.name: partial(score_pair, pair, degradation) for pair in pairs}
