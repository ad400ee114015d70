"""Behavior that focus and exposure fusion share, through `fuse` and the command."""

import itertools
import weakref

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.image.resampling import blur_image, make_translation, warp_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.tasks.fusion import fuse_images

SCENE = data.astronaut()[:320, :384]
parametrize_model = pytest.mark.parametrize("model", ["focus", "exposure"])


def make_frames(model, frame_count=3, scene=SCENE):
    """Return an exposure bracket, or a focus stack with one sharp strip in each frame."""
    if model == "exposure":
        gains = np.geomspace(0.3, 2.5, frame_count)
        return [np.uint8(np.minimum(scene * gain, 255)) for gain in gains]
    strip_index = np.arange(scene.shape[1])[:, None] * frame_count // scene.shape[1]
    return [np.where(strip_index == i, scene, blur_image(scene, 2.5)) for i in range(frame_count)]


def encode_nodata(frame, nodata_mask, encoding, fill_value):
    """Mark nodata in one of four encodings. A mask or an alpha channel covers `fill_value`."""
    nodata_mask = np.broadcast_to(nodata_mask[..., None], frame.shape)
    filled = np.where(nodata_mask, np.float32(fill_value), frame)
    if encoding == "masked":
        return np.ma.masked_array(filled, nodata_mask)
    if encoding == "alpha":
        return np.dstack([filled, np.float32(~nodata_mask[..., 0])])
    return np.where(nodata_mask, np.float32({"nan": np.nan, "nodata": -9999}[encoding]), frame)


@pytest.mark.parametrize("frame_count", [2, 3, 12])
def test_focus_output_is_sharp_and_matches_its_source_map(frame_count):
    frames = make_frames("focus", frame_count)
    fused, source_map = mm.fuse(frames, return_map=True)
    assert compute_psnr(SCENE / 255, fused / 255) > 37
    selected = np.take_along_axis(np.stack(frames), source_map[None, ..., None], axis=0)[0]
    assert np.mean(fused == selected) > 0.9
    assert compute_psnr(selected / 255, fused / 255) > 48


@pytest.mark.parametrize("frame_count", [2, 7])
def test_exposure_output_preserves_the_structure_of_every_frame(frame_count):
    frames = [frame / 255 for frame in make_frames("exposure", frame_count)]
    fused = mm.fuse(frames, "exposure")
    metrics = tasks.find("exposure").compute_scores(frames, fused)
    assert metrics["MEF-SSIM"] > 0.95
    assert 0.3 < fused.mean() < 0.7


def test_region_saturated_in_one_frame_keeps_its_color():
    scene = SCENE / 255
    scene[:120] = 1.2, 1.7, 2.6
    sky = mm.fuse([scene * 0.2, np.minimum(scene, 1)], "exposure")[:100].mean(axis=(0, 1))
    assert sky[2] / sky[0] > 1.5


@parametrize_model
def test_output_is_invariant_to_frame_order(model):
    frames = make_frames(model)
    frames[0] = warp_image(frames[0], make_translation(3, 1))
    expected, *outputs = (mm.fuse(list(order), model) for order in itertools.permutations(frames))
    for output in outputs:
        np.testing.assert_array_equal(output, expected)


@parametrize_model
def test_aligned_frames_are_not_resampled(model):
    frames = make_frames(model)
    np.testing.assert_array_equal(mm.fuse(frames, model), mm.fuse(frames, model, align=False))


@parametrize_model
def test_alignment_corrects_translation_rotation_and_zoom(model):
    frames, interior = make_frames(model), np.s_[30:-30, 30:-30]
    transforms = [
        cv2.getRotationMatrix2D((100, 200), angle, zoom)
        for angle, zoom in ((1.5, 1.02), (0, 1), (-1, 0.98))
    ]
    handheld = list(map(warp_image, frames, transforms, strict=True))
    static = mm.fuse(frames, model)
    candidates = [warp_image(static, transform)[interior] / 255 for transform in transforms]

    def compute_best_psnr(align):
        fused = mm.fuse(handheld, model, align=align)[interior] / 255
        return max(compute_psnr(expected, fused) for expected in candidates)

    # Without alignment, deghosting replaces a bracket's misaligned frames with the reference.
    min_psnr = 36 if model == "exposure" else max(compute_best_psnr(align=False) + 8, 31)
    assert compute_best_psnr(align=True) > min_psnr


@parametrize_model
def test_uint16_output_matches_uint8_output(model):
    frames = make_frames(model)
    fused = mm.fuse([frame.astype(np.uint16) * 257 for frame in frames], model)
    assert fused.dtype == np.uint16
    assert compute_psnr(mm.fuse(frames, model) / 255, fused / 65535) > 50


@parametrize_model
def test_high_resolution_output_matches_low_resolution_output(model):
    frames = make_frames(model, 2)
    upsampled = [cv2.resize(x, None, fx=6, fy=6, interpolation=cv2.INTER_CUBIC) for x in frames]
    fused = cv2.resize(mm.fuse(upsampled, model), (384, 320), interpolation=cv2.INTER_AREA)
    assert compute_psnr(mm.fuse(frames, model) / 255, fused / 255) > 24


@parametrize_model
def test_decoded_frames_in_memory_do_not_grow_with_frame_count(model, save_image):
    frames = make_frames(model, 12, SCENE[:64, :96])
    paths = [save_image(f"{index}.png", frame) for index, frame in enumerate(frames)]
    references, live_counts = [], []

    def read_and_count(path):
        image = read_image(path)
        references.append(weakref.ref(image.pixels))
        live_counts.append(sum(reference() is not None for reference in references))
        return image

    fuse_images(paths, model, align=False, read=read_and_count)
    assert max(live_counts) <= 6


@given(
    st.integers(1, 50),
    st.integers(1, 50),
    st.sampled_from([(), (1,), (3,), (4,)]),
    st.sampled_from([np.uint8, np.uint16, np.int32, np.float32, np.float64]),
    st.sampled_from(["focus", "exposure"]),
)
def test_output_has_the_input_shape_and_dtype(height, width, channels, dtype, model):
    frame = np.random.default_rng(0).uniform(60, 200, (height, width, *channels)).astype(dtype)
    if channels == (4,):
        frame[..., 3] = 255
    fused = mm.fuse([frame, frame, frame], model)
    assert (fused.shape, fused.dtype) == (frame.shape, dtype)
    assert fused.mean() == pytest.approx(frame.mean(), abs=10)


@parametrize_model
def test_output_nodata_is_the_intersection_of_input_nodata(model):
    frames = [frame / 255 for frame in make_frames(model, 2)]
    frames[0][10:30, 10:30] = frames[1][20:40, 20:40] = np.nan
    np.testing.assert_array_equal(np.isnan(mm.fuse(frames, model)), np.isnan(frames).all(axis=0))


@parametrize_model
@settings(max_examples=10)
@given(
    st.integers(0, 999),
    st.sampled_from(["masked", "alpha", "nan", "nodata"]),
    st.sampled_from([1, 3]),
)
def test_values_at_nodata_pixels_do_not_affect_the_output(model, seed, encoding, channel_count):
    rng = np.random.default_rng(seed)
    scene = SCENE[:128, 150:300]
    frames = [np.float32(x[..., :channel_count] / 255) for x in make_frames(model, 3, scene)]
    nodata_masks = np.zeros((3, 128, 150), bool)
    for mask, (y, x) in zip(nodata_masks, rng.integers(0, 100, (3, 2)), strict=True):
        mask[y : y + 25, x : x + 40] = mask[60:70, 60:70] = True
    expected_mask = nodata_masks.all(axis=0)

    def fuse_with_fill(fill_value):
        pairs = zip(frames, nodata_masks, strict=True)
        encoded = [encode_nodata(frame, mask, encoding, fill_value) for frame, mask in pairs]
        return mm.fuse(encoded, model, nodata=-9999 if encoding == "nodata" else None)

    low_fill, high_fill = fuse_with_fill(0), fuse_with_fill(500)
    output_masks = {
        "masked": np.ma.getmaskarray(low_fill)[..., 0],
        "alpha": low_fill[..., -1] == 0,
        "nan": np.isnan(low_fill[..., 0]),
        "nodata": low_fill[..., 0] == -9999,
    }
    np.testing.assert_array_equal(output_masks[encoding], expected_mask)
    low_fill, high_fill, expected = (
        np.asarray(image)[~expected_mask, :channel_count]
        for image in (low_fill, high_fill, mm.fuse(frames, model))
    )
    np.testing.assert_array_equal(low_fill, high_fill)
    assert np.median(np.abs(low_fill - expected)) < 0.03


@parametrize_model
def test_shared_nodata_does_not_prevent_alignment(model):
    frames = [np.float32(frame / 255) for frame in make_frames(model, 2)]
    frames[0] = warp_image(frames[0], make_translation(5, -3))
    expected = mm.fuse(frames, model, reference=1, return_aligned=True)[1]
    for frame in frames:
        frame[:, 150:] = frame[140:170] = np.nan
    aligned = mm.fuse(frames, model, reference=1, return_aligned=True)[1]
    interior = np.s_[0, 20:120, 20:130]
    assert compute_psnr(expected[interior], aligned[interior]) > 35


@parametrize_model
def test_transparent_borders_from_align_image_stack_are_filled(model):
    frames = make_frames(model)
    rgba = [np.dstack([frame, np.full(frame.shape[:2], 255, np.uint8)]) for frame in frames]
    rgba[0][:12] = rgba[1][:, -12:] = rgba[2][-12:] = 0
    expected = mm.fuse(frames, model, reference=0)
    fused = mm.fuse(rgba, model, reference=0)
    assert fused[..., 3].min() == 255
    for border in (np.s_[:12], np.s_[:, -12:], np.s_[-12:]):
        assert fused[border][..., :3].mean() == pytest.approx(expected[border].mean(), rel=0.25)


@parametrize_model
@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([1e6, -1e6, 1e30, 65535]), st.sampled_from([1, 3]))
def test_outlier_does_not_affect_distant_pixels(model, seed, value, channel_count):
    rng = np.random.default_rng(seed)
    frames = [frame[..., :channel_count] for frame in make_frames(model, 3, SCENE[:160, 130:330])]
    full_scale = 4080 if value == 65535 else 1
    frames = [np.uint16(x) * 16 if full_scale > 1 else np.float32(x / 255) for x in frames]
    expected, (y, x) = mm.fuse(frames, model) / full_scale, rng.integers(0, 160, 2)
    for frame in frames[rng.integers(3) :]:
        frame[y, x] = value
    is_distant = np.hypot(*(np.mgrid[:160, :200] - np.reshape([y, x], (2, 1, 1)))) > 24
    assert compute_psnr(expected[is_distant], mm.fuse(frames, model)[is_distant] / full_scale) > 45


def test_highlight_above_the_value_range_is_preserved():
    frames = [np.float32(frame / 255) for frame in make_frames("focus")]
    for frame in frames:
        frame[100:112, 100:112] = 30
    np.testing.assert_allclose(mm.fuse(frames)[100:112, 100:112], 30, rtol=0.01)


@parametrize_model
@given(st.integers(5, 12))
def test_multispectral_frames_raise_an_error(model, channel_count):
    with pytest.raises(ValueError, match=f"frame 0 has {channel_count} channels"):
        mm.fuse([np.zeros((40, 40, channel_count))] * 2, model)


@parametrize_model
def test_output_is_registered_to_the_reference_frame(model):
    frames, interior = make_frames(model), np.s_[:, 30:-30]
    shifted = [np.roll(frame, 6 * index, axis=1) for index, frame in enumerate(frames)]
    expected = np.roll(mm.fuse(frames, model, reference=2), 12, axis=1)
    fused = mm.fuse(shifted, model, reference=2)
    assert compute_psnr(expected[interior] / 255, fused[interior] / 255) > 31


@parametrize_model
def test_error_names_the_unrelated_frame(model, save_image, run_cli_expecting_error, tmp_path):
    paths = [save_image(f"{index}.png", frame) for index, frame in enumerate(make_frames(model))]
    unrelated = save_image("unrelated.png", data.coffee()[:320, :384])
    message = run_cli_expecting_error(
        "fuse", unrelated, *paths, "--model", model, "-o", tmp_path / "out.png"
    )
    assert "unrelated.png does not show the same scene" in message


def test_cli_fuses_a_directory_and_writes_the_source_map(save_image, run_cli, tmp_path):
    frames = make_frames("focus")
    for index, frame in enumerate(frames):
        save_image(f"stack/{index + 9}.png", frame)
    paths = output_path, map_path = tmp_path / "out.png", tmp_path / "map.png"
    run_cli("fuse", tmp_path / "stack", "--model", "focus", "-o", output_path, "--map", map_path)
    for path, expected in zip(paths, mm.fuse(frames, return_map=True), strict=True):
        np.testing.assert_array_equal(read_image(path).pixels.squeeze(), expected)


def test_cli_ignores_previous_outputs_in_the_input_directory(save_image, run_cli, tmp_path):
    for index, frame in enumerate(make_frames("exposure")):
        directory = save_image(f"bracket/{index}.png", frame).parent
    for name in ("first", "second"):
        maps = "--map", directory / f"{name}-map.png", "--depth", directory / f"{name}-depth.png"
        run_cli("fuse", directory, "--model", "exposure", "-o", directory / f"{name}.png", *maps)
    first, second = (read_image(directory / f"{name}.png").pixels for name in ("first", "second"))
    np.testing.assert_array_equal(first, second)


def test_cli_prints_displacements_and_writes_aligned_frames(save_image, run_cli, tmp_path):
    frames = make_frames("focus")
    paths = [
        save_image(f"{i}.png", np.roll(frame, 7 * (i == 1), 0)) for i, frame in enumerate(frames)
    ]
    options = "--reference", 0, "--aligned", tmp_path / "aligned", "--depth", tmp_path / "depth.png"
    stdout = run_cli("fuse", *paths, "--model", "focus", "-o", tmp_path / "out.tif", *options).out
    reference, shifted, static = (line.split(": ")[1] for line in stdout.splitlines())
    assert (reference, static) == ("the reference", "not moved")
    assert float(shifted.split()[3]) == pytest.approx(7, abs=0.5)
    aligned = read_image(tmp_path / "aligned/001-1.tif").pixels
    assert compute_psnr(frames[1][:-10] / 255, aligned[:-10] / 255) > 35
    assert np.ptp(read_image(tmp_path / "depth.png").pixels) > 60000


def test_cli_applies_the_nodata_option(save_image, run_cli, tmp_path):
    frames = [np.uint16(frame) * 16 for frame in make_frames("focus", 2)]
    frames[0][50:90, 50:90] = 65535
    paths = [save_image(f"{index}.png", frame) for index, frame in enumerate(frames)]
    run_cli("fuse", *paths, "--model", "focus", "-o", tmp_path / "out.png", "--nodata", 65535)
    assert read_image(tmp_path / "out.png").pixels.max() < 4096


def test_batch_continues_after_a_failure_and_resumes(save_image, run_cli, tmp_path):
    for name, scene in (("a", SCENE[:100, :150]), ("b.2", SCENE[100:200, :150])):
        for index, frame in enumerate(make_frames("focus", 2, scene)):
            save_image(f"shoot/{name}/{index}.png", frame)
    save_image("shoot/damaged/0.png", SCENE).with_name("1.png").write_text("no image")
    directory = tmp_path / "shoot/fused"
    command = "fuse", tmp_path / "shoot", "--model", "focus", "-o", directory, "--depth", directory
    assert run_cli(*command, status=1).out.endswith("2 written, 0 already there, 1 failed\n")
    (directory / "a.png").unlink()
    assert run_cli(*command, status=1).out.endswith("1 written, 1 already there, 1 failed\n")
    assert {path.stem for path in directory.iterdir()} == {"a", "a-depth", "b.2", "b.2-depth"}
    assert compute_psnr(SCENE[:100, :150] / 255, read_image(directory / "a.png").pixels / 255) > 37


@pytest.mark.parametrize(
    ("option", "filename"),
    [("--depth", "a-depth.png"), ("--map", "a-map.png"), ("--aligned", "a-aligned/001-1.png")],
)
def test_rerun_of_a_batch_writes_only_the_missing_outputs(
    option, filename, save_image, run_cli, tmp_path
):
    for index, frame in enumerate(make_frames("focus", 2, SCENE[:64, :96])):
        save_image(f"shoot/a/{index}.png", frame)
    output_directory = tmp_path / "fused"
    command = "fuse", tmp_path / "shoot", "--model", "focus", "-o", output_directory
    run_cli(*command)
    (output_directory / "a.png").write_text("retouched")
    for _ in range(2):  # The option is new, and then its output has been deleted.
        assert "1 written" in run_cli(*command, option, output_directory).out
        assert read_image(output_directory / filename).size == (64, 96)
        assert "1 already there" in run_cli(*command, option, output_directory).out
        (output_directory / filename).unlink()
    assert (output_directory / "a.png").read_text() == "retouched"


@pytest.mark.parametrize("reference", [-1, 2, 0.5, "near.png"])
def test_invalid_reference_raises_an_error(reference):
    with pytest.raises(ValueError, match="index, from 0 to 1"):
        mm.fuse([SCENE, SCENE], reference=reference)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([SCENE], "number of frames is 1"),
        ([SCENE] * 257, "from 2 to 256"),
        (SCENE, "one image"),
        ([SCENE.transpose(2, 0, 1)] * 2, "frame 0 has shape .3, 320, 384., which looks channels-f"),
        ([SCENE, SCENE[1:]], "same size"),
        ([SCENE, SCENE / 255], "float64"),
    ],
)
def test_invalid_frames_raise_an_error(frames, message):
    with pytest.raises(ValueError, match=message):
        mm.fuse(frames)


def test_published_architecture_fuses_pairwise_from_dark_to_bright(tmp_path):
    from keras_mmunfold.models import ConfiguredModel, ModelConfig

    model = ConfiguredModel(ModelConfig("focus", architecture="published", atoms=(4,), stages=(1,)))
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.04, weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    dark, middle, bright = (np.float32(SCENE[:40, :50] * gain / 255) for gain in (0.6, 0.8, 1))
    fused, source_map = mm.fuse([bright, dark, middle], tmp_path / "model.keras", return_map=True)
    pair = model({"first": dark[None], "second": middle[None]}).numpy()
    assert fused.std() > 0.005
    np.testing.assert_allclose(fused, model({"first": pair, "second": bright[None]})[0], atol=1e-4)
    assert source_map.shape == (40, 50)
