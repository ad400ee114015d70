"""Automatic selection of the task when `fuse` receives no model."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.image.resampling import blur_image
from keras_mmunfold.io import formats
from keras_mmunfold.io.discovery import list_images
from keras_mmunfold.io.formats import open_image
from keras_mmunfold.tasks.exposure import ExposureTask

SCENE = data.astronaut()[:256:2, 100:420:2]
GRAY = SCENE[..., 1]


def apply_exposure(image, stops):
    return np.uint8(np.minimum(image * 2 ** (stops / 2.2), 255))


def make_bracket(stops=(-2, 0, 2)):
    return [apply_exposure(SCENE, stop) for stop in stops]


def make_focus_stack(frame_count=3):
    strip_index = np.arange(160)[:, None] * frame_count // 160
    return [np.where(strip_index == i, SCENE, blur_image(SCENE, 2)) for i in range(frame_count)]


def save_frames(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


@settings(max_examples=8)
@given(st.floats(1, 2.5), st.integers(3, 5), st.sampled_from([1, 16, 1 / 255]))
def test_bracket_selects_exposure(step, frame_count, gain):
    stops = np.random.default_rng(0).permutation(frame_count) - frame_count // 2
    dtype = {1: np.uint8, 16: np.uint16}.get(gain, np.float32)
    frames = [frame.astype(dtype) * gain for frame in make_bracket(step * stops)]
    np.testing.assert_array_equal(mm.fuse(frames), mm.fuse(frames, "exposure"))


@settings(max_examples=5)
@given(st.lists(st.floats(-0.15, 0.15), min_size=2, max_size=5))
def test_flickering_focus_stack_selects_focus(stops):
    frames = list(map(apply_exposure, make_focus_stack(len(stops)), stops, strict=True))
    np.testing.assert_array_equal(mm.fuse(frames), mm.fuse(frames, "focus"))


def test_flicker_of_low_contrast_frames_selects_focus():
    frames = [np.uint8(190 + 0.15 * frame + 4 * i) for i, frame in enumerate(make_focus_stack())]
    np.testing.assert_array_equal(mm.fuse(frames), mm.fuse(frames, "focus"))


def test_bracket_on_a_clipped_background_selects_exposure():
    frames = [
        np.pad(frame[:64, :64], ((64,), (64,), (0,)), constant_values=255)
        for frame in make_bracket()
    ]
    np.testing.assert_array_equal(mm.fuse(frames), mm.fuse(frames, "exposure"))


def test_selected_task_uses_its_inference_resolution(monkeypatch):
    monkeypatch.setattr(ExposureTask, "max_inference_pixels", 6000)
    frames = make_bracket((-2, 2))
    expected = mm.fuse(frames, "exposure", align=False)
    np.testing.assert_array_equal(mm.fuse(frames, align=False), expected)


def make_defocused_lights():
    radiance = np.zeros((192, 192), np.float32)
    radiance[np.ix_(*[np.arange(192) % 48 // 4 == 5] * 2)] = 1
    return [np.uint8(255 * blur_image(radiance, sigma) ** (1 / 2.2)) for sigma in (0.5, 4)]


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (make_bracket((-0.7, 0)), "at most 1.15"),
        ([*make_focus_stack(), apply_exposure(SCENE, -6)], "same exposure"),
        (make_defocused_lights(), "highlights are darker"),
    ],
    ids=["small-step", "misfired-flash", "defocused-lights"],
)
def test_ambiguous_exposures_require_a_model(frames, reason):
    with pytest.raises(mm.InputError, match=f"times as bright as frame .*{reason}.*set model"):
        mm.fuse(frames)
    assert mm.fuse(frames, "focus", align=False).shape == frames[0].shape


@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize(
    "frames",
    [[GRAY, SCENE], [GRAY[::2, ::2], SCENE], [255 - GRAY, GRAY], [GRAY[::-1, ::-1], GRAY]],
    ids=["channels", "size", "inverted", "unrelated"],
)
def test_two_sensors_require_the_infrared_model(frames, align):
    with pytest.raises(mm.InputError, match=r'set model .*"infrared"'):
        mm.fuse(frames, align=align)


def test_explicit_model_overrides_the_exposures(run_cli, tmp_path):
    frames = make_bracket()
    output = tmp_path / "out.png"
    stdout = run_cli(
        "fuse", save_frames(tmp_path / "in", frames), "--model", "focus", "-o", output
    ).out
    assert "selected" not in stdout
    np.testing.assert_array_equal(Image.open(output), mm.fuse(frames, "focus"))


def test_batch_selects_and_prints_a_model_for_each_stack(run_cli, tmp_path):
    stacks = {"exposure": make_bracket(), "focus": make_focus_stack()}
    for name, frames in (stacks | {"ambiguous": make_bracket((-0.7, 0))}).items():
        save_frames(tmp_path / "shoot" / name, frames)
    captured = run_cli("fuse", tmp_path / "shoot", "-o", tmp_path / "out", status=1)
    assert "ambiguous" in captured.err
    for model, frames in stacks.items():
        assert f"{model}.png: selected --model {model}\n" in captured.out
        np.testing.assert_array_equal(
            Image.open(tmp_path / f"out/{model}.png"), mm.fuse(frames, model)
        )


def test_selection_decodes_no_additional_frames(run_cli, tmp_path, monkeypatch):
    directory = save_frames(tmp_path / "in", make_bracket())
    decode_counts = []

    def count_decode(path, *arguments):
        decode_counts[-1][path] += 1
        return open_image(path, *arguments)

    monkeypatch.setattr(formats, "open_image", count_decode)
    for options in ((), ("--model", "exposure")):
        decode_counts.append(Counter())
        run_cli("fuse", directory, "-o", tmp_path / "out.png", "--overwrite", *options)
    assert len(decode_counts[0]) == 3
    assert decode_counts[0] == decode_counts[1]


@pytest.mark.parametrize(
    "scene",
    ["focus/handheld", "focus/triples/01", "exposure/lamps/lamp", "exposure/moving/handheld"],
)
def test_real_scenes_select_their_task(scene, real_data, run_cli, tmp_path):
    stdout = run_cli("fuse", *list_images(real_data / scene), "-o", tmp_path / "out.tif").out
    assert f"selected --model {scene.split('/')[0]}" in stdout
