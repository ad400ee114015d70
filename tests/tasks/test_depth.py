"""Depth completion, depth upscaling and their filters."""

import numpy as np
import pytest
import tensorflow as tf
from artifacts import measure_flying_pixels
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.data.augmentation import StatelessRng
from keras_mmunfold.data.depth import DepthVariation
from keras_mmunfold.evaluation import upsample_bicubic
from keras_mmunfold.image.depth import (
    DISCONTINUITY_THRESHOLD,
    compute_morphological_gradient,
    estimate_noise_sigma,
    remove_block_artifacts,
    snap_depth_edges,
    suppress_noise,
)
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.resampling import make_resize_matrix, resize_image, warp_image
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_rmse
from keras_mmunfold.operators.degradation import Degradation

SAMPLE = tasks.find("depth").load_sample_inputs(8)
GUIDE, GROUND_TRUTH = SAMPLE.second[64:320, 128:448], SAMPLE.ground_truth[64:320, 128:448, 0]
PLANE = np.float32(np.add.outer(np.linspace(1, 2, 256), np.linspace(0, 1, 320)))


def complete_depth(depth, guide=GUIDE, **options):
    return mm.upscale(depth, guide, "depth", fill_holes=True, **options)


def draw_sample_mask(density, seed=0, shape=GROUND_TRUTH.shape):
    return np.random.default_rng(seed).random(shape) < density


def inpaint_depth(depth):
    return inpaint_nodata(depth[..., None], depth[..., None] == 0)[..., 0]


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([0.002, 0.01, 0.05]))
def test_sparse_samples_are_preserved_and_completion_beats_inpainting(seed, density):
    valid_mask = draw_sample_mask(density, seed)
    sparse = np.uint16(5000 * GROUND_TRUTH) * valid_mask
    result = complete_depth(sparse)
    np.testing.assert_array_equal(result[valid_mask], sparse[valid_mask])
    assert compute_rmse(5000 * GROUND_TRUTH, result) < 0.85 * compute_rmse(
        5000 * GROUND_TRUTH, inpaint_depth(sparse)
    )
    np.testing.assert_array_equal(mm.upscale(sparse, GUIDE, "depth"), sparse)


def test_completion_along_discontinuities_beats_inpainting():
    target = GROUND_TRUTH * (
        compute_morphological_gradient(GROUND_TRUTH) <= DISCONTINUITY_THRESHOLD
    )
    assert compute_rmse(GROUND_TRUTH, complete_depth(target)) < 0.95 * compute_rmse(
        GROUND_TRUTH, inpaint_depth(target)
    )


@pytest.mark.parametrize(
    "valid_mask",
    [draw_sample_mask(0.01), draw_sample_mask(0.001), np.hypot(*np.ogrid[-128:128, -160:160]) > 70],
)
def test_completed_plane_is_unaffected_by_guide_texture(valid_mask):
    error = np.abs(complete_depth(PLANE * valid_mask) - PLANE)[32:-32, 32:-32]
    assert np.percentile(error, 99) < 0.01


@pytest.mark.parametrize("degradation", ["dilated", "blocks"])
def test_misplaced_edges_are_corrected_and_smooth_regions_are_preserved(degradation):
    if degradation == "dilated":
        target = tf.nn.max_pool2d(GROUND_TRUTH[None, ..., None], 5, 1, "SAME").numpy()[0, ..., 0]
    else:
        target = np.kron(GROUND_TRUTH[2::4, 2::4], np.ones((4, 4), np.float32))
    result = mm.upscale(target, GUIDE, "depth")
    assert compute_rmse(GROUND_TRUTH, result) < 0.9 * compute_rmse(GROUND_TRUTH, target)
    is_smooth = compute_morphological_gradient(target, 25) < DISCONTINUITY_THRESHOLD / 3
    np.testing.assert_allclose(
        result[is_smooth], target[is_smooth], atol=1e-6 if degradation == "dilated" else 0.02
    )


def test_point_sampled_edges_are_not_misregistered(real_data):
    pair = find_pairs(real_data / "depth/test")[27]
    ground_truth, guide = (
        read_image(path).pixels[:368, :456] for path in (pair.target, pair.guide)
    )
    ground_truth = ground_truth / np.float32(255)
    target = Degradation(8, "nearest", holes=0.05).degrade_target(
        ground_truth, np.random.default_rng(0)
    )
    assert compute_rmse(ground_truth, complete_depth(target, guide)) < compute_rmse(
        ground_truth, upsample_bicubic(target, ground_truth.shape)
    )


@pytest.mark.parametrize("index", [8, 13])
def test_tiny_depth_map_is_not_registered(index, real_data):
    pair, degradation = find_pairs(real_data / "depth/test")[index], Degradation(16)
    ground_truth, guide = (
        degradation.crop(read_image(path).pixels) for path in (pair.target, pair.guide)
    )
    target = degradation.degrade_target(ground_truth / np.float32(255), None)
    np.testing.assert_array_equal(
        complete_depth(target, guide), complete_depth(target, guide, register=False)
    )


def test_wide_nodata_in_low_resolution_plane_is_completed():
    target = resize_image(PLANE[..., None], (64, 80))[..., 0]
    target[20:40, 30:55] = 0
    assert np.abs(complete_depth(target) - PLANE)[16:-16, 16:-16].max() < 0.03


def test_tiled_completion_matches_untiled_completion():
    sparse = np.tile(GROUND_TRUTH[:96], 3) * draw_sample_mask(0.01, shape=(96, 960))
    sparse[:, 400:560] = 0
    tiled, untiled = (
        complete_depth(sparse, np.tile(GUIDE[:96], (3, 1)), tile=tile) for tile in (200, 2000)
    )
    np.testing.assert_allclose(tiled, untiled, atol=2e-3)


def test_edge_snapping_removes_flying_pixels_and_preserves_steep_plane(
    pair, run_cli_expecting_error, tmp_path
):
    target = resize_image(GROUND_TRUTH[..., None], (32, 40))[..., 0]
    baseline, snapped = (complete_depth(target, snap_edges=snap) for snap in (False, True))
    assert measure_flying_pixels(GROUND_TRUTH, snapped) < 0.85 * measure_flying_pixels(
        GROUND_TRUTH, baseline
    )
    steep_plane = 8 * PLANE
    np.testing.assert_allclose(snap_depth_edges(steep_plane, 8), steep_plane, atol=1e-5)
    assert "for depth" in run_cli_expecting_error(
        "upscale", *pair, "--snap-edges", "-o", tmp_path / "out.png"
    )


def test_edge_snapping_spans_gaps_between_sparse_samples():
    baseline, snapped = (
        complete_depth(GROUND_TRUTH * draw_sample_mask(0.01), snap_edges=snap)
        for snap in (False, True)
    )
    assert measure_flying_pixels(GROUND_TRUTH, snapped) < 0.95 * measure_flying_pixels(
        GROUND_TRUTH, snap_depth_edges(baseline)
    )


def test_artifact_filter_preserves_discontinuity():
    discontinuous = 0.2 * PLANE + np.float32(0.1) * (np.arange(320) > 100)
    artifacts = np.float32(np.random.default_rng(0).normal(0, 0.003, PLANE.shape))
    assert (
        compute_rmse(discontinuous, remove_block_artifacts(discontinuous + artifacts, 0.02)) < 0.001
    )


def test_evaluate_scores_sparse_input(run_cli, save_image, tmp_path):
    save_image("set/target/a.png", np.uint16(65535 * GROUND_TRUTH))
    save_image("set/guide/a.png", np.uint8(255 * GUIDE))
    options = "--scale", 1, "--holes", 0.99, "--csv", tmp_path / "scores.csv"
    run_cli("evaluate", "depth", "--data", tmp_path / "set", *options)
    *_, model_error, baseline_error = (tmp_path / "scores.csv").read_text().split()[-1].split(",")
    assert float(model_error) < 0.85 * float(baseline_error)


def test_augmentation_generates_occlusion_shadows_and_sparse_masks():
    ground_truth, augmentation = (
        tf.constant(GROUND_TRUTH[..., None]),
        DepthVariation(shadows=1, sparse=1),
    )
    shadow_masks = np.array(
        [
            ~augmentation.draw_dense_mask(ground_truth, StatelessRng(k)).numpy()[..., 0]
            for k in range(6)
        ]
    )
    assert shadow_masks.any(axis=(1, 2)).all()
    assert not shadow_masks[:, compute_morphological_gradient(GROUND_TRUTH, 31) < 0.03].any()
    assert all(
        0.003 < np.mean(augmentation.draw_sparse_mask(ground_truth, StatelessRng(k))) < 0.09
        for k in range(6)
    )


@pytest.mark.parametrize("frame", ["frame-000000", "frame-000400"])
def test_kinect_depth_is_registered_to_wider_rgb_image(frame, real_data):
    depth = read_image(real_data / f"cameras/kinect/target/{frame}.png").pixels[..., 0]
    guide = read_image(real_data / f"cameras/kinect/guide/{frame}.jpg").pixels
    result = mm.upscale(depth, guide, "depth")
    assert result.shape == depth.shape
    assert not result[:, :16].any()
    assert 0.77 < np.count_nonzero(result) / np.count_nonzero(depth) < 0.85  # (525 / 585)^2


def test_fill_holes_leaves_nodata_outside_field_of_view():
    zoom = make_resize_matrix((256, 320), (220, 275)) + np.array([[0, 0, 22], [0, 0, 18]])
    depth = np.uint16(4000 * warp_image(GROUND_TRUTH[..., None], zoom)[..., 0] + 500)
    depth[100:110, 100:110] = 0
    result = complete_depth(depth)
    assert result[30:-30, 34:-34].all()
    assert not result[:10].any()
    assert not result[:, :12].any()


def test_noise_suppression_preserves_plane_and_discontinuity():
    discontinuous = 0.2 * PLANE + np.float32(0.3) * (np.arange(320) > 100)
    noisy = discontinuous + np.float32(np.random.default_rng(0).normal(0, 0.01, PLANE.shape))
    sigma = estimate_noise_sigma(noisy)
    assert sigma == pytest.approx(0.01, rel=0.05)
    assert compute_rmse(discontinuous, suppress_noise(noisy, sigma)) < 0.006
    np.testing.assert_allclose(suppress_noise(PLANE, sigma), PLANE, atol=1e-5)
