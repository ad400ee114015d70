"""The quality of multi-exposure fusion and deghosting."""

import cv2
import numpy as np
import pytest
from artifacts import measure_ghosts
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.io.discovery import list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.metrics.fusion import measure_clipping, measure_split_color
from keras_mmunfold.tasks import deghosting
from keras_mmunfold.tasks.exposure import ExposureTask

# Linear radiance.
SCENE = (data.coffee()[60:300, 140:460] / 255) ** 2.2
FOREGROUND = (data.astronaut()[60:170, 190:250] / 255) ** 2.2


def get_white_level(dtype):
    return 1 if dtype is np.float32 else np.iinfo(dtype).max


def render_exposure(radiance, stops, dtype=np.uint8):
    """Return a clipped, gamma-encoded and noisy exposure."""
    encoded = np.clip(radiance * 2.0**stops, 0, 1) ** (1 / 2.2)
    encoded = encoded + np.random.default_rng(abs(stops)).normal(0, 1 / 255, encoded.shape)
    return (encoded.clip(0, 1) * get_white_level(dtype)).astype(dtype)


def render_moving_bracket(columns, stops=(-2, 0, 2), dtype=np.uint8):
    """Return exposures of `SCENE` with `FOREGROUND` at each of `columns`."""
    frames = []
    for column, stop in zip(columns, stops, strict=True):
        radiance = SCENE.copy()
        radiance[70:180, column : column + 60] = FOREGROUND
        frames.append(render_exposure(radiance, stop, dtype))
    return frames


def render_lit_wall(stops):
    """Return a beige wall from a camera that crushes blacks and desaturates highlights."""
    intensity = np.geomspace(0.03, 3, 320)[:, None] * np.ones((96, 1, 1)) * 2.0**stops
    level = (1 - np.exp(-intensity)) ** (1 / 2.2)
    encoded = level * (1 - (1 - level**8) * np.array([0, 0.25, 0.55]))
    return np.uint8(255 * np.clip((encoded - 0.1) / 0.9, 0, 1) + 0.5)


def fuse_bracket(frames, **options):
    return mm.fuse(frames, "exposure", **{"align": False} | options)


def read_frames(directory):
    return [read_image(path).pixels for path in list_images(directory)]


def compute_hue_and_chroma(image):
    """Return the CIELAB hue in degrees, and the chroma."""
    _, a, b = cv2.split(cv2.cvtColor(np.float32(image / 255), cv2.COLOR_RGB2Lab))
    return np.degrees(np.arctan2(b, a)), np.hypot(a, b)


@pytest.mark.parametrize(("reference", "dtype"), [(0, np.uint8), (1, np.uint16), (2, np.float32)])
def test_moving_object_is_taken_from_the_reference_frame(reference, dtype):
    columns, white_level = (20, 110, 150), get_white_level(dtype)
    expected = fuse_bracket(render_moving_bracket([columns[reference]] * 3, dtype=dtype))
    fused = fuse_bracket(render_moving_bracket(columns, dtype=dtype), reference=reference)
    min_psnr = 26 if reference == 2 else 32
    assert compute_psnr(expected / white_level, fused / white_level) > min_psnr


def test_large_frames_are_deghosted_at_full_resolution(monkeypatch):
    monkeypatch.setattr(ExposureTask, "max_inference_pixels", 30_000)
    expected = fuse_bracket(render_moving_bracket([110] * 3))
    fused = fuse_bracket(render_moving_bracket((20, 110, 200)), reference=1)
    assert compute_psnr(expected / 255, fused / 255) > 34


def test_default_reference_is_the_best_exposed_frame():
    frames = render_moving_bracket((20, 110, 200), stops=(-6, 0, 5))
    np.testing.assert_array_equal(fuse_bracket(frames), fuse_bracket(frames, reference=1))


@pytest.mark.parametrize("stops", [(-3, 3), (-2, 0, 2), (-6, -4, -2, 0, 2, 4, 6)])
def test_deghosting_does_not_change_a_static_scene(stops, monkeypatch):
    frames = [render_exposure(SCENE, stop) for stop in stops]
    fused = fuse_bracket(frames)
    monkeypatch.setattr(deghosting, "_estimate_repair", lambda *_: None)
    np.testing.assert_array_equal(fused, fuse_bracket(frames))


def test_high_dynamic_range_scene_is_not_clipped():
    radiance = SCENE * 0.01
    radiance[40:200, 100:220] = SCENE[40:200, 100:220] * 8
    frames = [render_exposure(radiance, stop) for stop in range(-6, 8)]
    assert measure_clipping(frames, fuse_bracket(frames)) < 0.3


def test_color_is_continuous_at_a_clipping_boundary():
    radiance = np.geomspace(0.05, 1, 320)[:, None] * np.ones((120, 1, 1)) * (1, 0.55, 0.12)
    dark = np.uint8(24 + 0.9 * render_exposure(radiance, -7))  # A raised black level, as on film.
    frames = [dark, render_exposure(radiance, 2)]
    assert measure_split_color(frames, fuse_bracket(frames)) < 0.5


def test_wall_keeps_its_hue_where_the_bright_frame_clips():
    hue, _ = compute_hue_and_chroma(fuse_bracket([render_lit_wall(-4), render_lit_wall(3)]))
    expected_hue, _ = compute_hue_and_chroma(render_lit_wall(0))
    assert np.median(hue[:, 200:]) == pytest.approx(np.median(expected_hue[:, 200:]), abs=8)


def test_noise_of_a_nearly_black_frame_leaves_no_color_patches():
    radiance = np.full((128, 256, 3), (1, 0.55, 0.25), np.float32)
    radiance[:, :64] *= 0.03
    noise = cv2.resize(np.random.default_rng(0).normal(0, 1.5, (32, 64, 3)), (256, 128))
    dark = np.uint8(np.clip(10 * radiance ** (1 / 2.2) + noise + 0.5, 0, 255))
    _, chroma = compute_hue_and_chroma(fuse_bracket([dark, render_exposure(radiance, 3)]))
    assert chroma[:, 128:].std() < 2.5


def test_real_wall_keeps_its_hue_where_a_frame_clips(real_data):
    frames = read_frames(real_data / "exposure/lamps/tablelamp")
    hue, chroma = compute_hue_and_chroma(fuse_bracket(frames))
    clipped_wall, unclipped_wall = np.s_[180:260, 112:135], np.s_[30:80, 120:170]
    assert np.median(hue[clipped_wall]) == pytest.approx(np.median(hue[unclipped_wall]), abs=10)
    assert chroma[clipped_wall].mean() < chroma[unclipped_wall].mean()


def test_real_desk_under_a_lamp_has_no_yellow_patches(real_data):
    _, chroma = compute_hue_and_chroma(fuse_bracket(read_frames(real_data / "exposure/lamps/lamp")))
    assert (chroma - cv2.GaussianBlur(chroma, (0, 0), 6))[320:370, 440:500].std() < 1.8


def test_sample_inputs_keep_their_chroma():
    sample = tasks.find("exposure").load_sample_inputs()
    fused, expected = (
        cv2.cvtColor(image, cv2.COLOR_RGB2Lab)[..., 1:]
        for image in (fuse_bracket([sample.first, sample.second]), sample.ground_truth)
    )
    fuel_tank, floor = expected[..., 0] > 40, np.s_[380:, 200:]
    for region, tolerance in ((fuel_tank, 0.15), (floor, 0.3)):
        ratio = np.linalg.norm(fused[region]) / np.linalg.norm(expected[region])
        assert ratio == pytest.approx(1, abs=tolerance)


@given(
    st.tuples(st.integers(0, 119), st.integers(0, 159)),
    st.sampled_from([30, -50, 1e6, 3e38]),
    st.sampled_from([(0,), (1,), (2,), (0, 1, 2)]),
)
def test_outlier_does_not_affect_distant_pixels(position, value, frame_indices):
    frames = [render_exposure(SCENE[::2, ::2], stop, np.float32) for stop in (-2, 0, 2)]
    expected = fuse_bracket(frames)
    for index in frame_indices:
        frames[index][position] = value
    fused = fuse_bracket(frames)
    is_distant = np.hypot(*(np.mgrid[:120, :160] - np.reshape(position, (2, 1, 1)))) > 24
    assert compute_psnr(expected[is_distant], fused[is_distant]) > 45
    if len(frame_indices) == 3:
        np.testing.assert_array_equal(fused[position], np.float32(value))


@given(st.integers(0, 2), st.integers(0, 80), st.integers(0, 110), st.sampled_from([0, 255]))
def test_nodata_in_one_frame_is_filled_from_the_others(index, top, left, fill_value):
    frames = [render_exposure(SCENE[::2, ::2], stop) for stop in (-2, 0, 2)]
    expected = fuse_bracket(frames)
    mask = np.zeros(expected.shape, bool)
    mask[top : top + 40, left : left + 50] = True
    frames[index] = np.ma.MaskedArray(np.where(mask, np.uint8(fill_value), frames[index]), mask)
    assert compute_psnr(expected / 255, np.asarray(fuse_bracket(frames)) / 255) > 32


@pytest.mark.parametrize(("scene", "max_percent"), [("pingpong", 8), ("dynamic", 10)])
def test_real_moving_scenes_are_deghosted(scene, max_percent, real_data):
    frames = read_frames(real_data / "exposure/moving" / scene)
    assert measure_ghosts(frames, fuse_bracket(frames, align=True)) < max_percent


@pytest.mark.parametrize("scene", ["belgium", "lamp"])
def test_real_long_brackets_are_not_clipped(scene, real_data):
    frames = read_frames(real_data / "exposure/long" / scene)
    assert measure_clipping(frames, fuse_bracket(frames)) < 0.3


@pytest.mark.parametrize("scene", ["memorial", "candle"])
def test_real_color_is_continuous_at_clipping_boundaries(scene, real_data):
    frames = read_frames(real_data / "exposure/test" / scene)
    assert measure_split_color(frames, fuse_bracket(frames)) < 0.5


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "gain", "offset"), [(np.uint8, 20, 200), (np.int32, 4095, 0), (np.float64, 40, 280)]
)
def test_masked_and_constant_frames_are_tolerated_in_any_units(dtype, gain, offset, channel_count):
    bracket = render_moving_bracket((20, 110, 200), dtype=np.float32)
    frames = [(gain * frame[::2, ::2, :channel_count] + offset).astype(dtype) for frame in bracket]
    uninformative = [np.ma.masked_array(frames[0], True), np.full_like(frames[0], offset)]
    fused = np.asarray(fuse_bracket(frames + uninformative, reference=1))
    expected = fuse_bracket(frames, reference=1)
    assert np.corrcoef(fused.ravel(), expected.ravel())[0, 1] > 0.9
