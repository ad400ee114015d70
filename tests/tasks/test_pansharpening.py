"""Pansharpening at native resolution: flat bands, positivity, nodata and shared network runs."""

import numpy as np
import pytest
from sensors import (
    WORLDVIEW_FULL_SCALE,
    compute_border_distance,
    measure_border_effect,
    measure_flat_block,
    read_scene,
    read_worldview_crop,
)
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.image.resampling import blur_image, resize_image
from keras_mmunfold.inference.network import Network
from keras_mmunfold.metrics.fidelity import compute_psnr, compute_rmse
from keras_mmunfold.operators.degradation import Degradation

RGB = np.float32(data.astronaut()[:256, 96:416] / 255)
PANCHROMATIC = RGB.mean(axis=-1)


def simulate_target(image, **degradation):
    return Degradation(4, mtf=0.3, **degradation).degrade_target(image, np.random.default_rng(0))


def mix_bands(band_count):
    abundances = np.dstack([RGB, RGB[..., :1] * RGB[..., 2:], np.sqrt(RGB[..., 1:2])])
    return abundances @ np.float32(np.random.default_rng(0).dirichlet([0.5] * 5, band_count).T)


@pytest.fixture(scope="module")
def worldview(real_data):
    """The target, the guide and the result of the WorldView-2 crop."""
    target, guide = read_worldview_crop(real_data)
    return target, guide, mm.upscale(target, guide)


@pytest.mark.parametrize(
    ("band_count", "guide"),
    [(1, RGB), (4, PANCHROMATIC), (4, mix_bands(4)), (20, RGB)],
    ids=["one band", "panchromatic", "multispectral", "cube"],
)
def test_guide_texture_is_not_injected_into_a_flat_region(band_count, guide):
    ground_truth = mix_bands(band_count)
    ground_truth[64:192, 64:192] = 0.1
    result = mm.upscale(simulate_target(ground_truth), guide)
    assert result[96:160, 96:160].std(axis=(0, 1)).max() < 0.002


def test_flat_block_in_a_real_scene_stays_flat(real_data):
    assert measure_flat_block(*read_scene(real_data, "sentinel2-malmo")) <= 6


def test_real_water_gets_no_stripes(real_data):
    target, guide = read_scene(real_data, "sentinel2-t39rvj", "train")
    images = mm.upscale(np.float32(target), guide), resize_image(target, guide.shape)
    result_ripple, bicubic_ripple = (
        (image - blur_image(image, 1.5))[20:80, 170:240, 4:].std() for image in images
    )
    assert result_ripple < 2 * bicubic_ripple
    assert images[0].min() > 0


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
@pytest.mark.parametrize("options", [{}, {"align_to": "target"}, {"scale": 3}])
@pytest.mark.parametrize("band_count", [1, 3, 20])
def test_positive_bands_stay_positive(band_count, options, dtype):
    target = simulate_target(2000 * mix_bands(band_count) ** 3) + 1
    guide = Degradation(shift=(1.5, 0)).degrade_guide(PANCHROMATIC[:128, :128, None])
    assert mm.upscale(target[:32, :32].astype(dtype), guide, **options).min() > 0


def test_shadows_are_compressed_and_not_clipped():
    target = simulate_target(RGB**3) + 0.001
    unconstrained = mm.upscale(target - 1, PANCHROMATIC) + 1
    shadows = mm.upscale(target, PANCHROMATIC)[unconstrained < 0]
    assert len(shadows) > 100
    assert shadows.min() > 0
    assert len(np.unique(shadows)) > 0.9 * len(shadows)


def test_real_bands_keep_their_range_and_their_vegetation_index(worldview):
    target, _, result = worldview
    assert result.min() > 0
    assert (result <= target.min()).mean() <= 0.003
    assert result.max() < 2 * WORLDVIEW_FULL_SCALE
    target_fraction, result_fraction = (
        ((x[..., 6] - x[..., 4]) / (x[..., 6] + x[..., 4]) > 0.99).mean() for x in (target, result)
    )
    assert result_fraction <= target_fraction


def test_nodata_border_in_the_guide_has_no_distant_effect(worldview):
    assert measure_border_effect(*worldview) <= 20


@pytest.mark.parametrize("nodata", [None, 0])
def test_zero_fill_does_not_affect_the_sensor_or_the_result(nodata, real_data):
    target, guide = read_scene(real_data, "sentinel2-malmo")
    target, guide = target[:160, :160], guide[:320, :320]
    distance = compute_border_distance(guide)
    filled = (
        target * (compute_border_distance(target, 2) > 0)[..., None],
        guide * (distance > 0)[..., None],
    )
    expected_mtfs = mm.measure(target, guide).blur
    assert mm.measure(*filled, nodata=nodata).blur == pytest.approx(expected_mtfs, abs=0.02)
    result = mm.upscale(*filled, nodata=nodata)
    assert compute_rmse(mm.upscale(target, guide)[distance > 40], result[distance > 40]) < 20
    assert not result[distance < -2].any()


def test_three_bands_alone_match_the_same_bands_among_eight(real_data):
    (target, guide), bands = read_worldview_crop(real_data), [4, 2, 1]
    expected = mm.upscale(target, guide)[..., bands]
    result = mm.upscale(target[..., bands], guide)
    assert compute_rmse(expected, result) <= 0.002 * WORLDVIEW_FULL_SCALE


@pytest.mark.parametrize(
    ("band_count", "guide", "expected_count"),
    [(8, PANCHROMATIC, 1), (128, RGB, 3)],
    ids=["panchromatic", "cube"],
)
def test_bands_share_network_runs(band_count, guide, expected_count, monkeypatch):
    bind_inputs, runs = Network.bind_inputs, []

    def bind_and_count(network, **shared):
        run_network = bind_inputs(network, **shared)
        return lambda **images: runs.append(images) or run_network(**images)

    monkeypatch.setattr(Network, "bind_inputs", bind_and_count)
    mm.upscale(simulate_target(mix_bands(band_count)), guide, band_axis=-1)
    assert len(runs) == expected_count


def test_noisy_cube_scores_close_to_per_band_results():
    ground_truth = mix_bands(31)
    cube = simulate_target(ground_truth, noise=4)
    per_band = np.dstack([mm.upscale(cube[..., k], RGB) for k in (0, 15, 30)])
    joint, expected = mm.upscale(cube, RGB)[..., ::15], ground_truth[..., ::15]
    assert compute_psnr(expected, joint) > compute_psnr(expected, per_band) - 0.5


@pytest.mark.parametrize(("band_count", "guide"), [(4, PANCHROMATIC), (40, RGB)], ids=["4", "40"])
def test_tiled_bands_match_untiled_bands(band_count, guide):
    target = simulate_target(mix_bands(band_count))
    assert compute_psnr(mm.upscale(target, guide), mm.upscale(target, guide, tile=96)) > 60


def test_tiled_real_scene_matches_untiled_scene(worldview):
    target, guide, result = worldview
    tiled = mm.upscale(target, guide, tile=160)
    assert compute_psnr(result / WORLDVIEW_FULL_SCALE, tiled / WORLDVIEW_FULL_SCALE) > 60


def test_cube_is_identical_for_any_thread_count():
    target = simulate_target(mix_bands(40))
    expected = mm.upscale(target, RGB)
    mm.set_threads(2)
    try:
        np.testing.assert_allclose(mm.upscale(target, RGB), expected, atol=1e-5)
    finally:
        mm.set_threads(1)
