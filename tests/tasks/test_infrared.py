"""Fusion of a thermal infrared image and a visible image."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.evaluation import score_fusion_scene
from keras_mmunfold.image.resampling import blur_image, resize_image
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.io.discovery import find_scenes
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr

VISIBLE = np.uint8(data.coffee()[:240, 100:420] * 0.6)
HOT_MASK = cv2.circle(np.zeros((240, 320), np.float32), (250, 170), 20, 1, -1)
THERMAL = blur_image(0.2 + 0.3 * VISIBLE[..., 2] / 255 + 0.5 * HOT_MASK, 1).astype(np.float32)


def fuse_pair(thermal, visible=VISIBLE, **options):
    return mm.fuse([thermal, visible], "infrared", **options)


def test_hot_region_is_brightened_and_chroma_is_preserved():
    fused, source_map = fuse_pair(THERMAL, return_map=True)
    change = fused - VISIBLE.astype(float)
    assert change[HOT_MASK > 0].mean() > 60
    assert np.abs(change[:120]).mean() < 15
    assert np.median(np.ptp(change, axis=-1)) <= 1
    assert source_map[170, 250] == 0 < np.median(source_map)


def test_cold_bright_region_keeps_its_brightness_and_color():
    visible, thermal = VISIBLE.copy(), THERMAL + 0.25
    visible[:80], thermal[:80] = (170, 200, 245), 0.1
    red, _, blue = fuse_pair(thermal, visible)[:60].mean(axis=(0, 1))
    assert blue > 200
    assert blue - red > 70


@settings(max_examples=4)
@given(st.floats(3, 3000), st.floats(-50, 9000))
def test_output_is_invariant_to_radiometric_gain_and_offset(gain, offset):
    expected = fuse_pair(20 + 10 * THERMAL, align=False) / 255
    fused = fuse_pair(offset + gain * np.float64(THERMAL), align=False) / 255
    assert compute_psnr(expected, fused) > 45


@pytest.mark.parametrize("shape", [(1, 1), (9, 40), (41, 33)])
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, (3,)), (np.uint16, ()), (float, (4,))])
def test_output_has_the_visible_shape_and_dtype(shape, dtype, channels):
    rng = np.random.default_rng(0)
    visible = rng.uniform(60, 200, (*shape, *channels)).astype(dtype)
    if channels == (4,):
        visible[..., 3] = 255
    fused = fuse_pair(20 + np.atleast_3d(visible)[..., 0] / 20, visible)
    assert (fused.shape, fused.dtype) == (visible.shape, visible.dtype)


def test_thermal_nodata_and_outlier_do_not_affect_distant_pixels():
    temperatures = 20 + 10 * THERMAL
    expected = fuse_pair(temperatures, align=False) / 255
    temperatures[20:30, 20:30], temperatures[40, 60] = -9999, 1e6
    fused = fuse_pair(temperatures, align=False, nodata=-9999) / 255
    assert compute_psnr(expected[70:], fused[70:]) > 45
    assert compute_psnr(expected[20:30, 20:30], fused[20:30, 20:30]) > 30


@pytest.mark.parametrize("reference", [0, 1])
def test_displaced_thermal_image_of_full_resolution_is_only_interpolated(reference, monkeypatch):
    monkeypatch.delattr("keras_mmunfold.tasks.infrared.plan_upscale")
    thermal_window, visible_window = np.s_[8:208, 10:300], np.s_[4:204, 4:294]
    scene = 1 - VISIBLE[..., 2] / np.float32(255)
    thermal = scene[thermal_window].copy()
    thermal[50:53, 60:63] = np.nan
    fused = fuse_pair(thermal, VISIBLE[visible_window], reference=reference)
    window = (thermal_window, visible_window)[reference]
    expected = fuse_pair(scene[window], VISIBLE[window], align=False)
    assert fused.shape == expected.shape
    assert compute_psnr(expected[10:-10, 10:-10] / 255, fused[10:-10, 10:-10] / 255) > 32


def test_low_resolution_thermal_image_is_registered_and_upscaled():
    window = np.s_[40:220, 70:310]
    fused = fuse_pair(resize_image(THERMAL[window][..., None], (45, 60))[..., 0])
    assert np.abs(np.subtract(fused.shape, VISIBLE[window].shape)).max() <= 3
    expected = fuse_pair(THERMAL[window], VISIBLE[window], align=False)
    assert compute_psnr(expected[:170, :230] / 255, fused[:170, :230] / 255) > 26


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([VISIBLE, THERMAL], "infrared image comes first"),
        ([THERMAL, VISIBLE, VISIBLE], "two frames"),
    ],
)
def test_invalid_frames_raise_an_error(frames, message):
    with pytest.raises(ValueError, match=message):
        mm.fuse(frames, "infrared")


def test_radiometric_jpeg_supplies_both_images(real_data, run_cli, tmp_path):
    pytest.importorskip("flyr")
    run_cli(
        "fuse", real_data / "cameras/flir-jpeg", "--model", "infrared", "-o", tmp_path / "fused"
    )
    fused = read_image(tmp_path / "fused/flir_example.jpg").pixels
    assert (fused.dtype, fused.shape[-1]) == (np.uint8, 3)
    assert 400 < len(fused) < 500  # The thermal field of view is 1 / 1.4 of the 640 visible rows.


def test_metrics_match_their_reference_values(real_data):
    task, rows = tasks.find("infrared"), []
    for directory in sorted((real_data / "infrared-visible/test").iterdir()):
        frames = [read_image(path).pixels / 255 for path in sorted(directory.iterdir())]
        rows.append([*task.compute_scores(frames, np.maximum(*frames)).values()])
    np.testing.assert_allclose(np.mean(rows, axis=0), (0.5988, 0.9243, 1.5399), atol=1e-4)


def test_preset_exceeds_all_three_metric_thresholds(real_data):
    network, scenes = open_network("infrared"), find_scenes(real_data / "infrared-visible/test")
    scene_scores = [score_fusion_scene(network, scene).scores for scene in scenes[::4]]
    for name, min_score in (("Qabf", 0.55), ("VIF", 0.78), ("SCD", 1.76)):
        assert np.mean([scores[name] for scores in scene_scores]) > min_score
