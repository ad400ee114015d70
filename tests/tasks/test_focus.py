"""The quality of multi-focus fusion and of its depth map."""

import cv2
import numpy as np
import pytest
from artifacts import measure_blotches, measure_lost_detail
from skimage import data
from stacks import measure_breathing_psnr, measure_handheld_distance, read_stack

import keras_mmunfold as mm
from keras_mmunfold.estimation.alignment import warp_inverse
from keras_mmunfold.image.resampling import blur_image, halve_image
from keras_mmunfold.io.discovery import list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.tasks.focus import FocusTask

SCENE = data.astronaut()[:320, :384]


def make_slanted_stack(scene, frame_count):
    """Return a focus stack of a plane whose depth increases from top to bottom."""
    blurred = np.stack([blur_image(scene, 1.2 * step) for step in range(frame_count)])
    rows = np.arange(len(scene))
    depths = rows * frame_count // len(scene)
    return [blurred[np.abs(depths - focus), rows] for focus in range(frame_count)]


def zoom_frame(frame, zoom):
    center = (np.array(frame.shape[1::-1]) - 1) / 2
    return warp_inverse(frame, np.vstack([cv2.getRotationMatrix2D(center, 0, 1 / zoom), [0, 0, 1]]))


def read_frames(directory):
    return [read_image(path).pixels for path in sorted(directory.glob("*.jpg"))]


def test_artifact_metrics_detect_a_seam_and_a_blur():
    uniform = np.full((160, 160, 3), 120, np.uint8)
    with_seam = np.hstack([uniform[:, :80], uniform[:, 80:] + 30])
    assert measure_blotches([uniform], uniform) == 0
    assert measure_blotches([uniform], with_seam) > 3
    assert measure_lost_detail([SCENE], SCENE) == 0
    assert measure_lost_detail([SCENE], blur_image(SCENE, 2)) > 90


def test_color_drift_causes_no_low_frequency_artifacts():
    rng, scene = np.random.default_rng(0), SCENE.copy()
    scene[:, 150:] = np.linspace((220, 200, 150), (180, 170, 140), 320)[:, None]
    gains = [(1, 1, 1), (1.07, 1, 0.88), (0.93, 0.95, 1.1), (1, 1.05, 0.9)]
    frames = [
        np.uint8(np.clip(frame * gain + rng.normal(0.5, 2, frame.shape), 0, 255))
        for frame, gain in zip(make_slanted_stack(scene, 4), gains, strict=True)
    ]
    fused, aligned = mm.fuse(frames, return_aligned=True)
    assert measure_blotches(frames, fused) < 0.05
    assert np.ptp(aligned[:, :, 200:].mean(axis=(1, 2)), axis=0).max() < 2


def test_fine_detail_is_preserved_with_inference_at_quarter_resolution(monkeypatch):
    monkeypatch.setattr(FocusTask, "max_inference_pixels", 80 * 96)
    blurred, checkerboard = blur_image(SCENE, 1), (np.indices((320, 384, 1)) // 24).sum(0) % 2
    frames = [np.where(checkerboard == parity, SCENE, blurred) for parity in (0, 1)]
    assert measure_lost_detail(frames, mm.fuse(frames)) < 2


def test_bright_subject_has_no_halo_on_a_textureless_background():
    rng = np.random.default_rng(0)
    mask = cv2.circle(np.zeros((256, 256), np.float32), (128, 128), 50, 1, -1)
    radiance = (0.6 + 0.4 * data.gravel()[:256, :256] / 255) ** 2.2 * mask + 0.004 * (1 - mask)
    frames = []
    for radius in (0, 5, 10, 15, 20):
        psf = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
        encoded = 255 * cv2.filter2D(radiance, -1, psf / psf.sum()) ** (1 / 2.2)
        frames.append(np.uint8(np.clip(encoded + rng.normal(0.5, 1.2, encoded.shape), 0, 255)))
    annulus = np.abs(np.hypot(*(np.indices((256, 256)) - 128)) - 63) < 10
    assert mm.fuse(frames)[annulus].mean() - frames[0][annulus].mean() < 1


def test_output_has_the_field_of_view_that_every_frame_covers():
    frames = make_slanted_stack(SCENE, 5)
    zoomed = [zoom_frame(frame, 1 + 0.04 * index) for index, frame in enumerate(frames)]
    shuffled = [zoomed[index] for index in (2, 4, 0, 3, 1)]
    assert compute_psnr(zoom_frame(mm.fuse(frames), 1.16) / 255, mm.fuse(shuffled) / 255) > 35


def test_depth_map_of_a_shuffled_stack_is_smooth_and_accurate():
    frames = make_slanted_stack(SCENE, 6)
    _, depth = mm.fuse([frames[index] for index in (0, 3, 5, 1, 4, 2)], return_depth=True)
    ground_truth = (np.arange(320) * 6 // 320 / 5)[:, None]
    assert np.abs(depth - ground_truth).mean() < 0.05
    assert np.abs(np.diff(depth, axis=0)).max() < 0.08


def test_real_color_drift_causes_no_low_frequency_artifacts(real_data):
    frames = [frame[::2, ::2] for frame in read_frames(real_data / "focus/flicker")]
    assert measure_blotches(frames, mm.fuse(frames)) <= 0.05


def test_real_detail_is_preserved_at_any_inference_resolution(real_data, monkeypatch):
    frames = [frame[200:800, 1000:1800] for frame in read_frames(real_data / "focus/stack")]
    fused, frames = mm.fuse(frames, return_aligned=True)
    assert measure_lost_detail(frames, fused) <= 2
    # The same downsampling factor as for 17-megapixel frames.
    monkeypatch.setattr(FocusTask, "max_inference_pixels", 150 * 200)
    assert measure_lost_detail(frames, mm.fuse(frames, align=False)) <= 2


def test_focus_breathing_in_a_real_stack_is_corrected(real_data):
    frames = [halve_image(frame) for frame in read_frames(real_data / "focus/stack")]
    zoomed = list(map(zoom_frame, frames, np.linspace(1, 1.16, len(frames)), strict=True))
    expected, fused = (mm.fuse(x, reference=0)[64:-64, 85:-85] / 255 for x in (frames, zoomed))
    assert compute_psnr(expected, fused) >= 38


@pytest.mark.long
@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", ["breathing", "flicker"])
def test_zoomed_real_stack_matches_its_unzoomed_result(name):
    assert measure_breathing_psnr(read_stack(name)) >= 38


@pytest.mark.usefixtures("real_data")
def test_real_handheld_stack_is_aligned_within_one_pixel():
    assert measure_handheld_distance() <= 1


@pytest.mark.long
def test_registered_pair_with_faint_defocused_texture_is_not_refused(real_data):
    from keras_mmunfold.data.fusion import LayeredScene
    from keras_mmunfold.data.sources import split_train_validation

    paths = split_train_validation(list_images(real_data / "general100"))[1]
    textures = [read_image(path).pixels for path in paths]
    scene = LayeredScene.draw_random(textures, 384, np.random.default_rng([2, 27]))
    frames = [np.rint(255 * scene.render_frame(depth)) / 255 for depth in scene.depths[[0, -1]]]
    np.testing.assert_array_equal(mm.fuse(frames), mm.fuse(frames, align=False))
