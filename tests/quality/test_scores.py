"""Reference values of the metrics, and the presets' scores on the research data sets."""

import numpy as np
import pytest
from artifacts import measure_flying_pixels
from skimage.metrics import structural_similarity

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.evaluation import (
    score_denoising_pair,
    score_fusion_scene,
    score_upscaling_pair,
    upsample_bicubic,
)
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.inference.network import Network, open_network
from keras_mmunfold.io.discovery import PairPaths, find_pairs, find_scenes
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr, compute_rmse, compute_ssim
from keras_mmunfold.operators.degradation import Degradation


def test_ssim_matches_scikit_image(photo):
    a, b = photo / 255, np.roll(photo, 1, axis=0) / 255
    options = {"gaussian_weights": True, "use_sample_covariance": False}
    expected = structural_similarity(a, b, data_range=1, channel_axis=-1, **options)
    assert compute_ssim(a, b) == pytest.approx(expected, abs=1e-6)


def test_identical_frames_get_maximum_scores_despite_flat_regions(photo):
    image = photo / 255
    image[:50] = 0.4
    assert tasks.find("focus").compute_scores([image, image], image) == pytest.approx(
        {"Q_MI": 2, "Q_Y": 1}
    )
    assert tasks.find("exposure").compute_scores([image, image], image)[
        "MEF-SSIM"
    ] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "scene", "result", "expected"),
    [
        ("focus", "01", "metric-check/01_cnn.png", {"Q_MI": 1.0890, "Q_Y": 0.9851}),
        ("exposure", "507", "test/507/a.png", {"MEF-SSIM": 0.6624}),
        ("exposure", "507", "test/507/b.png", {"MEF-SSIM": 0.8821}),
    ],
)
def test_fusion_metrics_match_reference_implementations(task, scene, result, expected, real_data):
    paths = [real_data / task / result, *(real_data / task / "test" / scene).iterdir()]
    fused, *frames = (normalize_pixels(read_image(path).pixels) for path in paths)
    scores = tasks.find(task).compute_scores(frames, fused)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=5e-4)


def score_dataset(model, directory, **options):
    """Return each metric's per-image scores on the test split in `directory`."""
    network = open_network(model)
    degradation = Degradation(network.manifest.scale, **options)
    is_denoiser = network.manifest.task == "denoise"
    score_pair = score_denoising_pair if is_denoiser else score_upscaling_pair
    rows = [
        score_pair(network, pair, degradation).scores for pair in find_pairs(directory / "test")
    ]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


@pytest.mark.parametrize(
    ("model", "dataset", "options", "bicubic_psnr", "min_score"),
    [
        ("spectral-x2", "nir", {}, 32.19, 42.9),
        ("spectral-x4", "nir", {}, 27.50, 38.8),
        ("spectral-x4", "cave", {}, 30.31, 49.0),
        ("spectral-x8", "cave", {}, 26.59, 46.0),
        ("spectral-x4", "thermal", {}, 30.92, 32.5),
        ("spectral-x4", "nir", {"guide": "luminance"}, 27.50, 36.1),
        ("spectral-x4", "nir", {"sampling": "box"}, 27.50, 37.4),
        ("spectral-x4", "nir", {"mtf": 0.3}, None, 38.0),
        ("spectral-x4", "nir", {"mtf": 0.15}, None, 37.0),
        ("spectral-x4", "nir", {"noise": 5}, 26.86, 35.2),
        ("spectral-x4", "nir", {"shift": (3, 0)}, 27.50, 38.0),
        ("spectral-x4", "nir", {"guide": "unrelated"}, 27.50, 27.5),
        pytest.param("paper-nir-x4", "nir", {}, 27.50, 34.12, marks=pytest.mark.slow),
        ("jcdtl-nir-x4", "nir", {}, 27.50, 34.0),
    ],
)
def test_spectral_presets_meet_minimum_psnr(
    model, dataset, options, bicubic_psnr, min_score, real_data
):
    scores = score_dataset(model, real_data / dataset, **options)
    assert bicubic_psnr is None or scores["bicubic PSNR"].mean() == pytest.approx(
        bicubic_psnr, abs=0.01
    )
    assert scores["PSNR"].mean() >= min_score
    assert (scores["PSNR"] > scores["bicubic PSNR"]).all()


@pytest.mark.parametrize(
    ("name", "mtf_glp_scores", "max_ergas_ratio"),
    [
        ("ikonos", (2.138, 3.26), 0.89),
        ("worldview2", (4.717, 7.96), 0.82),
        ("sentinel2-malmo", (3.138, 1.17), 0.33),
        ("paris", (3.181, 2.58), 0.66),
    ],
)
def test_satellite_ergas_is_lower_than_mtf_glp(name, mtf_glp_scores, max_ergas_ratio, real_data):
    pairs = [
        p for dataset in ("satellite", "cube") for p in find_pairs(real_data / dataset / "test")
    ]
    (pair,) = (pair for pair in pairs if pair.name == name)
    scores = score_upscaling_pair("spectral", pair, Degradation(4, mtf=0.3)).scores
    assert (scores["MTF-GLP ERGAS"], scores["MTF-GLP SAM"]) == pytest.approx(
        mtf_glp_scores, abs=0.01
    )
    assert scores["ERGAS"] / scores["MTF-GLP ERGAS"] <= max_ergas_ratio


def test_11_bit_psnr_uses_11_bit_peak(band, photo, save_image):
    guide, degradation = save_image("guide.png", photo), Degradation(4)
    result_11_bit, result_16_bit = (
        score_upscaling_pair(
            "spectral",
            PairPaths("a", save_image(f"{peak}.png", np.uint16(band * peak)), guide, "a"),
            degradation,
        )
        for peak in (2047, 65535)
    )
    assert result_11_bit.scores["bicubic PSNR"] == pytest.approx(
        result_16_bit.scores["bicubic PSNR"], abs=0.01
    )


def test_tflite_export_meets_minimum_psnr_without_pipeline(real_data):
    network = Network(convert_to_tflite(mm.load_model("spectral-x4")))
    degradation, scores = Degradation(4), []
    for pair in find_pairs(real_data / "nir/test"):
        ground_truth, guide = (
            degradation.crop(normalize_pixels(read_image(p).pixels))
            for p in (pair.target, pair.guide)
        )
        restored = network(target=degradation.degrade_target(ground_truth, None), guide=guide)
        scores.append(compute_psnr(ground_truth, restored.clip(0, 1)))
    assert np.mean(scores) >= 38.0


def score_depth(directory, degradation, **options):
    """Return bicubic's RMSE, ours, and our percentage of flying pixels, for each image."""
    rows = []
    for pair in find_pairs(directory):
        ground_truth, guide = (
            degradation.crop(read_image(p).pixels) for p in (pair.target, pair.guide)
        )
        ground_truth = np.maximum(ground_truth[..., :1], 1) / np.float32(255)
        target = degradation.degrade_target(ground_truth, np.random.default_rng(0))
        result = mm.upscale(target, guide, "depth", fill_holes=True, **options)
        images = upsample_bicubic(target, ground_truth.shape), result
        errors = [255 * compute_rmse(ground_truth, image.clip(0, 1)) for image in images]
        rows.append(
            [*errors, measure_flying_pixels(ground_truth[..., 0], result[..., 0].clip(0, 1))]
        )
    return np.transpose(rows)


@pytest.mark.parametrize(
    ("degradation", "max_rmse"),
    [
        (Degradation(4), 1.04),
        (Degradation(8), 1.71),
        (Degradation(16), 3.35),
        (Degradation(4, mtf=0.05), 1.45),
        (Degradation(8, mtf=0.05), 2.45),
        (Degradation(8, "nearest", holes=0.05), 3.1),
        (Degradation(16, "nearest", holes=0.05), 5.1),
    ],
)
def test_depth_presets_meet_maximum_rmse(degradation, max_rmse, real_data):
    bicubic_errors, errors, _ = score_depth(real_data / "depth/test", degradation)
    assert errors.mean() <= max_rmse
    assert (errors < bicubic_errors).all()


@pytest.mark.parametrize(("snap_edges", "max_percent"), [(False, 1.8), (True, 1.2)])
def test_depth_x8_has_few_flying_pixels(snap_edges, max_percent, real_data):
    scores = score_depth(real_data / "depth/test", Degradation(8), snap_edges=snap_edges)
    assert scores[-1].mean() <= max_percent


def test_depth_completion_from_one_percent_meets_maximum_rmse(real_data):
    errors = []
    for pair in find_pairs(real_data / "depth/test"):
        ground_truth, guide = (
            Degradation(16).crop(read_image(p).pixels) for p in (pair.target, pair.guide)
        )
        ground_truth = np.maximum(ground_truth[..., 0], 1) / np.float32(255)
        valid_mask = np.random.default_rng(0).random(ground_truth.shape) < 0.01
        result = mm.upscale(ground_truth * valid_mask, guide, "depth", fill_holes=True)
        errors.append(255 * compute_rmse(ground_truth[~valid_mask], result[~valid_mask]))
    assert np.mean(errors) <= 3.8


@pytest.mark.parametrize(
    ("sigma", "min_score"), [pytest.param(25, 36.3, marks=pytest.mark.slow), (75, 32.3)]
)
def test_denoiser_meets_minimum_luma_psnr(sigma, min_score, real_data):
    assert (
        score_dataset("denoise", real_data / "flash", noise=sigma)["luma PSNR"].mean() >= min_score
    )


@pytest.mark.parametrize(
    ("task", "metric", "min_score"), [("focus", "Q_MI", 1.15), ("exposure", "MEF-SSIM", 0.982)]
)
def test_fusion_presets_meet_minimum_scores(task, metric, min_score, real_data):
    scenes = find_scenes(real_data / task / "test")
    assert (
        np.mean([score_fusion_scene(open_network(task), s).scores[metric] for s in scenes])
        >= min_score
    )
