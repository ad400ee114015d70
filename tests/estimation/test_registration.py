"""Registration of a target to its guide, for every task that has a guide."""

import warnings
from dataclasses import replace

import cv2
import numpy as np
import pytest
import registration as benchmark
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.image.grid import Grid, to_homogeneous
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.io.camera import read_radiometric
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.tasks.upscaling import measure_pair

pytestmark = pytest.mark.filterwarnings("error::keras_mmunfold.RegistrationWarning")

MOTORCYCLE = tasks.find("depth").load_sample_inputs()
RGB, DEPTH = MOTORCYCLE.second, MOTORCYCLE.ground_truth
SIZE = RGB.shape[:2]
UNRELATED = resize_image(np.float32(data.coffee() / 255), SIZE)
# For each model: its scene, the ratio, and the tolerance in guide pixels.
TASKS = {
    "spectral": (RGB[..., :1], 4, 0.7),
    "depth": (DEPTH, 4, 3.0),
    "denoise": (RGB * np.float32([0.9, 0.7, 0.5]), 1, 1.0),
    "infrared": (np.abs(RGB[..., 1:2] - 0.4), 4, 1.5),
}


def make_grid(ratio, zoom=1.0, x=0.0, y=0.0, angle=0.0):
    """Return a target's grid on `RGB`. With `zoom` below 1, the target has the narrower view."""
    matrix = cv2.getRotationMatrix2D(((SIZE[1] - 1) / 2, (SIZE[0] - 1) / 2), angle, zoom)
    return Grid(SIZE, to_homogeneous(matrix + np.array([[0, 0, x], [0, 0, y]]))).scale_size(
        1 / ratio
    )


@pytest.mark.parametrize("model", TASKS)
@settings(max_examples=4)
@given(st.integers(0, 999))
def test_planted_transform_is_recovered_despite_nodata(model, seed):
    (scene, ratio, tolerance), rng = TASKS[model], np.random.default_rng(seed)
    expected = make_grid(ratio, rng.uniform(0.7, 0.95), *rng.uniform(-10, 10, 2))
    target = expected.read_array(scene).copy()
    target += rng.normal(0, 0.05 * (model == "denoise"), target.shape)
    top, left = rng.integers(np.array(target.shape[:2]) * 3 // 4)
    target[top : top + len(target) // 4, left : left + len(target) // 4] = np.nan
    target[rng.random(target.shape[:2]) < 0.02] = np.nan
    assert mm.measure(target, RGB, model).samples.compute_distance(expected) < tolerance


@pytest.mark.parametrize("model", TASKS)
def test_aligned_pair_does_not_move(model):
    scene, ratio, _ = TASKS[model]
    sensor = mm.measure(resize_image(scene, make_grid(ratio).size), RGB, model)
    assert sensor.samples.compute_distance(make_grid(ratio)) < 1e-9


@pytest.mark.parametrize("model", TASKS)
def test_shift_of_three_pixels_is_corrected(model):
    scene, ratio, _ = TASKS[model]
    sensor = mm.measure(make_grid(ratio, x=3).read_array(scene), RGB, model)
    assert sensor.offset == pytest.approx((3, 0), abs=0.75)


def test_outline_of_shared_nodata_is_no_evidence():
    expected = make_grid(4, x=6, y=-5)
    target, guide = expected.read_array(RGB[..., :1]).copy(), RGB.copy()
    rows, columns = np.indices(target.shape[:2])
    nodata_mask = (rows % 28 < 9) | ((rows + columns) % 36 < 9)
    target[nodata_mask] = guide[nodata_mask.repeat(4, 0).repeat(4, 1)] = np.nan
    assert mm.measure(target, guide).samples.compute_distance(expected) < 1


def test_hot_object_does_not_prevent_registration():
    expected = make_grid(4, 0.8, x=20)
    target = expected.read_array(RGB[..., :1]).copy()
    target[40:52, 60:72] = 500
    assert mm.measure(target, RGB).samples.compute_distance(expected) < 1


def test_target_with_the_wider_field_of_view_is_cropped_to_the_guide():
    window = np.s_[60:380, 120:500]
    target = resize_image(RGB[..., :1], make_grid(2).size)
    result = mm.upscale(target, RGB[window])
    assert compute_psnr(RGB[..., :1][window], result) > 38
    sensor = mm.measure(target, RGB[window])
    np.testing.assert_allclose(sensor.motion, [[2, 0, -119.5], [0, 2, -59.5]], atol=0.3)


@pytest.mark.parametrize("perspective", [0, 1.5e-4])
def test_homography_is_used_only_where_it_fits_better(perspective):
    tilt = np.array([[1, 0, 0], [0, 1, 0], [perspective, 0, 1]])
    expected = make_grid(2, 0.9, angle=1.5).compose_transform(tilt)
    target = expected.read_array(RGB[..., :1])
    sensor = mm.measure(target, RGB)
    assert sensor.samples.is_projective == bool(perspective)
    assert sensor.samples.compute_distance(expected) < 0.5
    interior = np.s_[40:-40, 40:-40]
    assert (
        compute_psnr(RGB[..., :1][sensor.window][interior], mm.upscale(target, RGB)[interior]) > 36
    )


@pytest.mark.parametrize("tile", [None, 128])
def test_bands_with_different_offsets_are_registered_separately(tile):
    offsets = [(0, 0), (11, -4), (-6, 7)]
    target = np.dstack(
        [make_grid(2, 1, *xy).read_array(RGB[..., [k]]) for k, xy in enumerate(offsets)]
    )
    guide = RGB.mean(axis=-1)
    centers = [grid.center - make_grid(2).center for grid in mm.measure(target, guide).grids]
    np.testing.assert_allclose(centers, offsets, atol=0.25)
    result = mm.upscale(target, guide, tile=tile)
    assert compute_psnr(RGB[16:-16, 16:-16], result[16:-16, 16:-16]) > 34


def test_nodata_of_separately_registered_bands_moves_with_each_band():
    bands = [make_grid(4, x=x).read_array(RGB[..., :1]) for x in (0, 8)]
    target = np.ma.MaskedArray(np.dstack(bands), np.zeros((*bands[0].shape[:2], 2), bool))
    target[20:30, 40:50] = np.ma.masked
    mask = mm.upscale(target, RGB).mask
    assert [np.flatnonzero(mask[100, :, k])[[0, -1]].tolist() for k in (0, 1)] == [
        [160, 199],
        [168, 207],
    ]


@pytest.mark.parametrize("model", ["spectral", "depth", "denoise"])
def test_unrelated_guide_moves_nothing_and_warns(model):
    scene, ratio, _ = TASKS[model]
    target = resize_image(scene, make_grid(ratio).size)
    with pytest.warns(mm.RegistrationWarning, match="calibrate the rig"):
        sensor = mm.measure(target, UNRELATED, model)
    assert sensor.is_doubtful
    assert sensor.samples.compute_distance(make_grid(ratio)) < 1e-9
    with pytest.warns(mm.RegistrationWarning) as caught:
        mm.denoise(target, UNRELATED) if model == "denoise" else mm.upscale(
            target, UNRELATED, model
        )
    assert [warning.filename for warning in caught] == [__file__]


def test_overlay_of_unrelated_images_is_refused(
    save_image, run_cli, run_cli_expecting_error, tmp_path
):
    thermal = resize_image(RGB[..., :1], make_grid(4).size)
    with pytest.raises(mm.InputError, match=r"at no zoom or offset.*turn registration off"):
        mm.fuse([thermal, UNRELATED], "infrared")
    assert mm.fuse([thermal, UNRELATED], "infrared", align=False).shape == UNRELATED.shape
    inputs = save_image("thermal.tif", thermal), save_image("photo.tif", UNRELATED)
    command = "upscale", *inputs, "-o", tmp_path / "out.tif"
    assert "at no zoom" in run_cli_expecting_error(*command, "--save-guide", tmp_path / "guide.tif")
    assert not (tmp_path / "out.tif").exists()
    output = run_cli(*command)
    assert "(doubtful)" in output.out
    assert output.err.startswith("mmunfold: warning: ") and output.err.count("\n") == 1


def test_unrelated_images_of_different_aspect_ratios_are_refused():
    with pytest.raises(mm.InputError, match="aspect ratios differ, and they match nowhere"):
        mm.upscale(resize_image(RGB[..., :1], (60, 60)), UNRELATED)


def test_measure_command_reports_the_geometry_of_the_model(save_image, run_cli, tmp_path):
    depth = np.uint16(4000 * make_grid(1, 0.9).read_array(DEPTH))
    inputs = save_image("depth/a.png", depth), save_image("rgb/a.png", np.uint8(255 * RGB))
    used = run_cli("upscale", *inputs, "--model", "depth", "-o", tmp_path / "out.png").out
    directories = (path.parent for path in inputs)
    assert run_cli("measure", *directories, "--model", "depth").out == used
    assert float(used.split(": ")[1].split()[0]) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("scale", [4, 8])
@pytest.mark.usefixtures("real_data")
def test_aligned_real_depth_maps_do_not_move(scale):
    with warnings.catch_warnings(action="ignore", category=mm.RegistrationWarning):
        assert benchmark.count_moved_depth_maps(scale) == 0


@pytest.mark.usefixtures("real_data")
def test_real_thermal_views_are_located_or_flagged():
    with warnings.catch_warnings(action="ignore", category=mm.RegistrationWarning):
        missed_count, unflagged_count = benchmark.locate_thermal_views()
    assert missed_count <= 6
    assert unflagged_count == 0


@pytest.mark.parametrize("name", ["flir_example.jpg", "b60.jpg"])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_wrong_zoom_in_a_flir_file_is_overruled(name, factor, real_data):
    target, guide = read_radiometric(real_data / "cameras/flir-jpeg" / name)
    expected = measure_pair(target, guide).target_grid
    wrong_transform = target.guide_transform * [factor, factor, 1]
    actual = measure_pair(replace(target, guide_transform=wrong_transform), guide).target_grid
    assert actual.compute_distance(expected) < 3


@pytest.mark.usefixtures("real_data")
def test_flir_one_position_is_stable_under_noise():
    pairs = benchmark.read_pairs("cameras/flir-one")
    assert max(benchmark.measure_corner_spread(pair, 4) for pair in pairs) <= 4


@pytest.mark.usefixtures("real_data")
def test_bands_wider_than_their_panchromatic_guide_get_the_right_ratio():
    assert benchmark.measure_ratio_error() <= 0.03


@pytest.mark.usefixtures("real_data")
def test_bands_of_a_multi_lens_camera_coincide_in_the_result():
    target, guide = benchmark.read_multi_lens_pair("rededge", "green.tif")
    assert benchmark.measure_band_distance(resize_image(target, guide.shape)) > 8
    assert benchmark.measure_band_distance(mm.upscale(target, guide)) <= 0.5


def test_shifted_guide_scores_as_the_aligned_one():
    target = Degradation(4).degrade_target(RGB[..., :1], None)
    aligned, shifted = (
        mm.upscale(
            target, Degradation(shift=(x, 0)).degrade_guide(RGB[..., [1, 1, 2]]), align_to="target"
        )
        for x in (0, 3)
    )
    expected, interior = RGB[..., :1], np.s_[:, :-8]
    baseline_psnr = compute_psnr(expected[interior], aligned[interior])
    assert compute_psnr(expected[interior], shifted[interior]) > baseline_psnr - 0.5
