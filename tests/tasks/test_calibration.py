"""Calibration of a rig, its sensor file, and the reuse of both."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import registration as benchmark
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.estimation import measurement
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import PSF, blur_image, resize_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.downsampling import Downsampling

GUIDES = [data.astronaut()[y:, x:][:192, :256] for y, x in ((0, 100), (200, 0), (250, 200))]
RIG_GRID = Grid((40, 56), np.array([[4, 0, 21.5], [0, 4, 11.5], [0, 0, 1]]))
WINDOW = np.s_[10:170, 20:244]
HANDWRITTEN = {
    "format": 1,
    "target": {"width": 56, "height": 40, "bands": 1},
    "guide": {"width": 256, "height": 192, "bands": 3},
    "bands": [{"transform": [[4, 0, 21.5], [0, 4, 11.5]], "mtf": 0.3}],
}


def make_scene(guide):
    return np.float32(guide[..., :1]) * 2 + 280


def acquire_target(guide):
    operator = Downsampling.from_grid(PSF("gaussian", 0.3), RIG_GRID, guide.shape)
    return operator.forward(make_scene(guide))


PAIRS = [(acquire_target(guide), guide) for guide in GUIDES]


@pytest.fixture(scope="module")
def sensor():
    return mm.calibrate(PAIRS)


@pytest.fixture
def load_document(tmp_path):
    def load_document(document, encoding="utf-8"):
        (tmp_path / "rig.json").write_text(json.dumps(document), encoding)
        return mm.Sensor.load(tmp_path / "rig.json")

    return load_document


def test_calibration_recovers_geometry_mtf_and_value_range(sensor):
    assert sensor.samples.compute_distance(RIG_GRID) < 0.2
    assert sensor.blur == pytest.approx(0.3, abs=0.04)
    (value_range,) = sensor.target_format.ranges
    assert (value_range.offset, value_range.scale) == pytest.approx((280, 500), abs=25)


def test_pooling_locates_a_rig_whose_single_pairs_are_doubtful():
    rng = np.random.default_rng(0)
    scenes = [blur_image(rng.standard_normal((192, 256, 1), np.float32), 3) for _ in range(16)]
    targets = [RIG_GRID.read_array(scene) for scene in scenes]
    pairs = [
        (rng.normal(target, 3.5 * target.std()), scene)
        for target, scene in zip(targets, scenes, strict=True)
    ]
    with pytest.warns(mm.RegistrationWarning):
        sensors = [mm.measure(*pair) for pair in pairs[:4]]
    assert sum(sensor.is_doubtful for sensor in sensors) >= 3
    assert mm.calibrate(pairs).samples.compute_distance(RIG_GRID) < 2


@pytest.mark.parametrize("model", ["spectral", "depth"])
def test_measured_sensor_reproduces_the_default_result(model, tmp_path):
    mm.measure(*PAIRS[0], model).save(tmp_path / "rig.json")
    result = mm.upscale(*PAIRS[0], model, sensor=tmp_path / "rig.json")
    np.testing.assert_allclose(result, mm.upscale(*PAIRS[0], model), atol=0.01)


def test_sensor_replaces_all_estimation(sensor, monkeypatch):
    denoise_sensor = mm.measure(GUIDES[0] // 2, np.roll(GUIDES[0], 3, axis=1), "denoise")
    for name in ("refine_hypothesis", "search_position"):
        monkeypatch.delattr(measurement, name)
    monkeypatch.delattr("keras_mmunfold.tasks.spectral.measure_sensor")
    blank = np.full_like(GUIDES[0], 128)
    assert mm.upscale(PAIRS[0][0], blank, sensor=sensor).shape == (160, 224, 1)
    assert mm.fuse([PAIRS[0][0], blank], "infrared", sensor=sensor).shape == (160, 224, 3)
    noisy = np.random.default_rng(0).normal(GUIDES[1] / 2, 12)
    shifted = np.roll(GUIDES[1], 3, axis=1)
    denoised, unregistered = (
        mm.denoise(noisy.clip(0).astype(np.uint8), shifted, **options) / 255
        for options in ({"sensor": denoise_sensor}, {"register": False})
    )
    assert compute_psnr(GUIDES[1] / 510, denoised) > compute_psnr(GUIDES[1] / 510, unregistered) + 1


def test_infrared_brightness_does_not_depend_on_the_frame_s_own_range(sensor):
    thermal, visible = PAIRS[0]
    low_contrast = thermal.mean() + 0.2 * (thermal - thermal.mean())

    def measure_contrast(image, **options):
        fused = mm.fuse([image, np.full_like(visible, 90)], "infrared", **options)
        return fused.std()

    assert measure_contrast(low_contrast, sensor=sensor) < 0.5 * measure_contrast(
        thermal, sensor=sensor
    )


def test_saved_sensor_round_trips(sensor, tmp_path):
    sensor.save(tmp_path / "rig.json")
    loaded = mm.Sensor.load(tmp_path / "rig.json")
    assert str(loaded) == str(sensor)
    assert (loaded.filters, loaded.noise) == (sensor.filters, sensor.noise)
    np.testing.assert_allclose(loaded.transforms, sensor.transforms)
    with pytest.raises(FileExistsError):
        sensor.save(tmp_path / "rig.json", overwrite=False)


def test_sharpening_and_shift_round_trip(sensor, tmp_path):
    psf = PSF("gaussian", 1.1, (0.25, -0.125), sharpening=0.5)
    replace(sensor, filters=(psf,)).save(tmp_path / "rig.json")
    assert mm.Sensor.load(tmp_path / "rig.json").filters == (psf,)


@pytest.mark.parametrize("ratio", [2.6, 3, 4, 5])
def test_rotated_target_is_upscaled_at_any_ratio(ratio, load_document):
    transform = [[ratio, -0.03 * ratio, 30], [0.03 * ratio, ratio, 8], [0, 0, 1]]
    scene = make_scene(GUIDES[0])
    blurred = blur_image(scene, PSF("gaussian", 0.35).sigma * ratio)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    target = cv2.warpPerspective(blurred, np.array(transform), (37, 31), flags=flags)
    document = HANDWRITTEN | {
        "target": {"width": 37, "height": 31, "bands": 1},
        "bands": [{"transform": transform, "mtf": 0.35}],
    }
    sensor = load_document(document)
    result = mm.upscale(target, GUIDES[0], sensor=sensor)
    assert compute_psnr(scene[sensor.window][..., 0] / 510, result / 510) > 35


def test_upsampled_target_keeps_its_kernel_through_the_file(tmp_path):
    target = resize_image(resize_image(make_scene(GUIDES[0]), (48, 64)), (192, 256), "bilinear")
    mm.measure(target, GUIDES[0]).save(tmp_path / "rig.json")
    loaded = mm.Sensor.load(tmp_path / "rig.json")
    assert (loaded.enlarged, loaded.upsampling) == (4, "linear")
    result = mm.upscale(target, GUIDES[0], sensor=loaded)
    np.testing.assert_allclose(result, mm.upscale(target, GUIDES[0]), atol=0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_handwritten_file_needs_only_sizes_and_a_transform(encoding, load_document):
    result = mm.upscale(*PAIRS[0], sensor=load_document(HANDWRITTEN, encoding))
    assert compute_psnr(make_scene(GUIDES[0])[WINDOW] / 510, result / 510) > 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "this release reads format 1"),
        ({"windw": [0, 0, 9, 9]}, "did you mean 'window'"),
        ({"window": [200, 0, 100, 100]}, "extent along x is 100"),
        ({"target": {"width": 56, "height": 40}}, "target has no 'bands'"),
        ({"target": {"width": 56.5, "height": 40, "bands": 1}}, "must be an integer"),
        ({"guide": HANDWRITTEN["guide"] | {"ranges": [[9, 0]]}}, "maximum in guide.ranges"),
        ({"bands": HANDWRITTEN["bands"] * 2}, "one for each of 1 bands"),
        ({"bands": [{"transform": [4, 0, 0]}]}, "2x3 or 3x3 finite numbers"),
        ({"bands": [{"transform": [[0, 0, 0], [0, 0, 0]]}]}, "is singular"),
        ({"bands": [{"transform": [[-4, 0, 250], [0, 4, 0]]}]}, "mirrors or rotates"),
        ({"bands": [{"transform": [[4, 0, 900], [0, 4, 0]]}]}, "outside the guide"),
        ({"bands": [HANDWRITTEN["bands"][0] | {"mtf": 30}]}, "from 0.01 to 1"),
    ],
)
def test_invalid_file_is_refused_with_its_cause(change, message, load_document):
    with pytest.raises(mm.InputError, match=f"rig.json is not a valid sensor file: .*{message}"):
        load_document(HANDWRITTEN | change)


@given(
    st.sampled_from([*HANDWRITTEN, "window", "offset", "fit", "enlarged", "origin", "is_doubtful"]),
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("transform"), inner),
    ),
)
def test_any_json_value_loads_or_raises_input_error(load_document, key, value):
    try:
        assert load_document(HANDWRITTEN | {key: value}).target_format.size == (40, 56)
    except mm.InputError as error:
        assert "rig.json" in str(error)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((PAIRS[0][0][:-1], GUIDES[0]), "is 56x39 with 1 band of float, but .* target of 56x40"),
        ((PAIRS[0][0].repeat(3, -1), GUIDES[0]), "with 3 bands"),
        ((PAIRS[0][0], GUIDES[0] / 255), "of float, but .* guide of 256x192 with 3 bands of uint8"),
    ],
)
def test_images_that_do_not_fit_the_sensor_are_refused(pair, message, sensor):
    with pytest.raises(mm.InputError, match=message):
        mm.upscale(*pair, sensor=sensor)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sensor: mm.calibrate([]), "pairs is empty"),
        (lambda sensor: mm.calibrate(PAIRS[0]), r"pairs\[0\] must be a \(target, guide\) tuple"),
        (lambda sensor: mm.calibrate([PAIRS[0], (PAIRS[1][0][1:], GUIDES[1])]), "pair 1 is 56x39"),
        (lambda sensor: mm.calibrate(PAIRS, "focus"), "has no sensor"),
        (lambda sensor: mm.upscale(*PAIRS[0], blur=0.3, sensor=sensor), "blur conflicts"),
        (lambda sensor: mm.fuse(GUIDES, "focus", sensor=sensor), "for the infrared model"),
    ],
)
def test_invalid_call_raises_input_error(call, message, sensor):
    with pytest.raises(mm.InputError, match=message):
        call(sensor)


def test_commands_calibrate_directories_and_reuse_the_file(save_image, run_cli, tmp_path):
    for index, (target, guide) in enumerate(PAIRS):
        save_image(f"targets/{index}.tif", target), save_image(f"guides/{index}.png", guide)
    directories, path = (tmp_path / "targets", tmp_path / "guides"), tmp_path / "rig.json"
    assert "window 224x160+20+10" in run_cli("calibrate", *directories, "-o", path).out
    run_cli("upscale", *directories, "--sensor", path, "-o", tmp_path / "out")
    for index, pair in enumerate(PAIRS):
        result = read_image(tmp_path / f"out/{index}.tif").pixels
        np.testing.assert_allclose(result, mm.upscale(*pair, sensor=path), atol=0.01)
    run_cli("upscale", *directories, "--sensor", path, "--colormap", "gray", "-o", tmp_path / "map")
    color_bars = [read_image(x).pixels[:, 224:] for x in (tmp_path / "map").iterdir()]
    np.testing.assert_array_equal(color_bars, color_bars[:1] * 3)


def test_calibrate_command_saves_no_doubtful_sensor(save_image, run_cli_expecting_error, tmp_path):
    inputs = (
        save_image("a.tif", resize_image(PAIRS[0][0], (48, 64))),
        save_image("b.png", GUIDES[1]),
    )
    assert "at no zoom" in run_cli_expecting_error("calibrate", *inputs, "-o", tmp_path / "a.json")
    assert not (tmp_path / "a.json").exists()


@pytest.mark.usefixtures("real_data")
def test_real_sequence_has_one_size_and_position():
    pairs = benchmark.read_pairs("cameras/flir-one")
    sensor = mm.calibrate(pairs)
    assert sensor.ratio == pytest.approx(7.86, abs=0.1)
    assert len({mm.upscale(*pair, sensor=sensor).shape for pair in pairs}) == 1
