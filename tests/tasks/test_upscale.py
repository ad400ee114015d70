"""`mm.upscale`: quality, units, registration, tiling and thread safety."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data
from threadpoolctl import threadpool_info, threadpool_limits

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.image.grid import Grid, get_window_size
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import make_translation, resize_image
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.inference.tiling import Tiling
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.tasks.upscaling import measure_pair, plan_upscale

DTYPES = [np.uint8, np.uint16, np.int16, np.int32, np.float16, np.float32, np.float64]


def resize_bicubic(plane, shape):
    return resize_image(plane[..., None], shape)[..., 0]


@pytest.mark.parametrize("ratio", [1.3, 2, 3, 4, 5.7, 8, 11, 16])
def test_psnr_exceeds_bicubic_at_any_ratio(ratio, band, photo):
    target = resize_bicubic(band, (round(192 / ratio), round(256 / ratio)))
    assert (
        compute_psnr(band, mm.upscale(target, photo))
        > compute_psnr(band, resize_bicubic(target, band.shape)) + 3
    )


def test_target_at_guide_resolution_is_unchanged(band, photo):
    np.testing.assert_allclose(mm.upscale(band, photo), band, atol=1e-4)


@given(
    st.integers(1, 21),
    st.integers(1, 21),
    st.sampled_from([1, 2, 3, 4, 7, 16]),
    st.sampled_from([(), (1,), (3,), (5,)]),
    st.sampled_from([(), (1,), (3,), (4,)]),
    st.sampled_from(DTYPES),
    st.sampled_from(["spectral", "depth"]),
)
def test_output_has_guide_size_and_target_bands_and_dtype(
    height, width, ratio, bands, guide_bands, dtype, model
):
    rng = np.random.default_rng(0)
    target = rng.uniform(80, 120, (height, width, *bands)).astype(dtype)
    guide = rng.integers(256, size=(height * ratio, width * ratio, *guide_bands), dtype=np.uint8)
    result = mm.upscale(target, guide, model)
    assert (result.shape, result.dtype) == ((*guide.shape[:2], *bands), dtype)
    assert result.mean(dtype=float) == pytest.approx(target.mean(dtype=float), abs=8)


@pytest.mark.parametrize(("gain", "offset"), [(40, 273.15), (1e-6, 0), (3000, -5000), (1e12, 0)])
def test_output_is_equivariant_to_gain_and_offset(gain, offset, low_resolution, photo):
    result = mm.upscale(low_resolution.astype(float) * gain + offset, photo)
    np.testing.assert_allclose(
        (result - offset) / gain, mm.upscale(low_resolution, photo), atol=2e-4
    )


def test_12_bit_data_in_uint16_matches_float_output(low_resolution, photo):
    result = mm.upscale(np.uint16(low_resolution * 4095 + 0.5), photo.astype(np.uint16) * 16)
    assert compute_psnr(mm.upscale(low_resolution, photo).clip(0), result / 4095) > 55


@pytest.mark.parametrize("model", ["spectral", "depth", "paper-nir-x4", "jcdtl-nir-x4"])
def test_constant_target_gives_constant_output(model, photo):
    assert (mm.upscale(np.full((48, 64), 293.15), photo, model) == 293.15).all()


def test_nan_is_preserved_and_does_not_propagate(low_resolution, photo):
    target = low_resolution.copy()
    target[10:14, 20:23] = target[40, 50] = np.nan
    result = mm.upscale(target, photo)
    nodata_mask = np.kron(np.isnan(target), np.ones((4, 4))) > 0
    np.testing.assert_array_equal(np.isnan(result), nodata_mask)
    assert compute_psnr(mm.upscale(low_resolution, photo)[~nodata_mask], result[~nodata_mask]) > 42
    assert np.isfinite(mm.upscale(target, photo, fill_holes=True)).all()


def test_nan_in_guide_gives_finite_output(low_resolution, photo):
    guide = photo / 255
    guide[50:60, 50:60] = np.nan
    assert np.isfinite(mm.upscale(low_resolution, guide)).all()


def test_bands_are_independent(low_resolution, photo):
    result = mm.upscale(
        np.dstack([low_resolution, 1000 * low_resolution[::-1]]), photo, register=False
    )
    np.testing.assert_allclose(
        result[..., 0], mm.upscale(low_resolution, photo, register=False), atol=1e-5
    )


@pytest.mark.parametrize("shift", [(3, 0), (-2.5, 1.5), (6, -7)])
def test_align_to_registers_output_to_guide_or_target(shift, low_resolution, band, photo):
    guide, interior = Degradation(shift=shift).degrade_guide(photo), np.s_[12:-12, 12:-12]
    unregistered_psnr = compute_psnr(
        band[interior], mm.upscale(low_resolution, guide, register=False)[interior]
    )
    shifted = Degradation(shift=shift).degrade_guide(band[..., None])[..., 0]
    assert (
        compute_psnr(shifted[interior], mm.upscale(low_resolution, guide)[interior])
        > unregistered_psnr + 6
    )
    assert (
        compute_psnr(band[interior], mm.upscale(low_resolution, guide, align_to="target")[interior])
        > unregistered_psnr + 6
    )


def test_aligned_guide_is_not_resampled(low_resolution, photo):
    np.testing.assert_array_equal(
        mm.upscale(low_resolution, photo), mm.upscale(low_resolution, photo, register=False)
    )


@pytest.mark.parametrize("guide_mode", ["unrelated", "black"])
def test_uninformative_guide_is_no_worse_than_bicubic(guide_mode, low_resolution, band, photo):
    result = mm.upscale(low_resolution, Degradation(guide=guide_mode).degrade_guide(photo))
    assert compute_psnr(band, result) > compute_psnr(
        band, resize_bicubic(low_resolution, band.shape)
    )


@pytest.mark.parametrize(
    ("model", "ratio", "tile", "shift"),
    [
        ("spectral", 2, 300, 0),
        ("spectral", 4, 200, 2.5),
        ("spectral", 5.5, 400, 0),
        ("spectral", 16, 500, 0),
        ("depth", 4, 64, 0),
        ("depth", 8, None, 2.5),
        ("depth", 16, 128, 0),
        pytest.param("paper-nir-x4", 4, 400, 0, marks=pytest.mark.long),
        ("jcdtl-nir-x4", 4, 150, 0),
    ],
)
def test_tiled_output_matches_untiled_output(model, ratio, tile, shift):
    guide = np.hstack([data.astronaut()[:192], data.coffee()[:192], data.rocket()[200:392, :488]])
    target = resize_bicubic(
        np.float32(guide @ [0.7, -0.1, 0.25] / 255 + 0.1), (round(192 / ratio), round(1600 / ratio))
    )
    guide = Degradation(shift=(shift, 0)).degrade_guide(guide)
    untiled = mm.upscale(target, guide, model, tile=4000)
    tiled = mm.upscale(target, guide, model, tile=tile)
    column_errors = np.sqrt(np.square(tiled - untiled).mean(axis=0))
    assert compute_psnr(untiled, tiled) > 70
    assert column_errors.max() < 1 / 255  # No seam is visible.


def test_translated_output_grid_keeps_one_tile_shape():
    manifest, shapes = open_network("depth-x8").manifest, set()
    tiling = Tiling((16, 3200), manifest, 400, margin=6)

    def process_tile(*window):
        shapes.add(get_window_size(window))
        return np.zeros((*get_window_size(window), 1))

    shifted = Grid((16, 3200)).compose_transform(make_translation(1.5, 0))
    for window in tiling.get_windows_on(shifted):
        tiling.stitch_tiles(process_tile, *shifted.get_source_window(shifted.size, *window))
    assert len(shapes) == 1


def test_tiles_are_stitched_along_both_axes():
    guide = data.astronaut()
    target = resize_bicubic(np.float32(guide[..., 0] / 255), (128, 128))
    assert compute_psnr(mm.upscale(target, guide), mm.upscale(target, guide, tile=128)) > 75


def test_multiband_output_matches_single_band_outputs(low_resolution, photo):
    cube = np.dstack([low_resolution, low_resolution**2, low_resolution[::-1]])
    expected = [mm.upscale(cube[..., band], photo, register=False) for band in range(3)]
    np.testing.assert_allclose(
        mm.upscale(cube, photo, register=False), np.dstack(expected), atol=1e-5
    )


def test_concurrent_calls_match_sequential_calls(low_resolution, photo):
    input_pairs = [(low_resolution[: 8 * k], photo[: 32 * k]) for k in (1, 2, 3, 4, 5, 6)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: mm.upscale(*inputs), input_pairs))
    for inputs, result in zip(input_pairs, results, strict=True):
        np.testing.assert_array_equal(result, mm.upscale(*inputs))


@pytest.mark.parametrize("scale", [4, 8, 16])
def test_depth_psnr_exceeds_bicubic_on_real_scene(scale):
    sample = tasks.find("depth").load_sample_inputs(scale)
    baseline = resize_image(sample.first, sample.ground_truth.shape)
    assert (
        compute_psnr(sample.ground_truth, mm.upscale(sample.first, sample.second, "depth"))
        > compute_psnr(sample.ground_truth, baseline) + 1
    )


def test_depth_nodata_is_preserved_and_does_not_propagate():
    sample = tasks.find("depth").load_sample_inputs(8)
    depth = np.uint16(2000 + 3000 * sample.first[..., 0])
    nodata_mask = np.random.default_rng(0).random(depth.shape) < 0.05
    result = mm.upscale(np.where(nodata_mask, 0, depth), sample.second, "depth")
    np.testing.assert_array_equal(result == 0, np.kron(nodata_mask, np.ones((8, 8))) > 0)
    assert result[result > 0].min() > 1800
    in_meters = mm.upscale(np.where(nodata_mask, np.nan, depth / 1000), sample.second, "depth")
    np.testing.assert_allclose(np.nan_to_num(in_meters) * 1000, result, atol=15)


def test_guide_texture_is_not_copied_onto_planar_depth(photo):
    ramp = np.float32(np.add.outer(np.linspace(1, 2, 192), np.linspace(0, 1, 256)))
    result = mm.upscale(resize_bicubic(ramp, (24, 32)), photo, "depth")
    assert np.abs(result - ramp)[48:-48, 48:-48].max() < 0.01


@pytest.mark.parametrize(
    ("target", "guide", "model", "message"),
    [
        ((64, 64), (16, 16), "spectral", "swapped"),
        ((30, 40), (90, 160), "spectral", "aspect ratios"),
        ((16, 16), (128, 128), "spectral-x4", "up to 4 times"),
        ((16, 16), (64, 64), "denoise", "is a denoise model"),
        ((16, 16), (64, 64), "spectrl", "did you mean 'spectral'"),
        ((0, 16), (64, 64), "spectral", "no pixels"),
        ((16,), (64, 64), "spectral", "has shape"),
    ],
)
def test_invalid_input_raises_value_error(target, guide, model, message):
    with pytest.raises(ValueError, match=message):
        mm.upscale(np.ones(target), np.ones(guide), model)


@given(st.integers(1, 5000), st.none() | st.integers(16, 1000), st.sampled_from([2, 16]))
def test_tiles_cover_each_pixel_once_with_full_halo_and_equal_shapes(length, tile, scale):
    manifest = open_network(f"spectral-x{scale}").manifest
    spans = sorted(
        (rows for rows, _ in Tiling((length, 16), manifest, tile).tiles),
        key=lambda span: span.inner.start,
    )
    assert np.concatenate([np.r_[span.inner] for span in spans]).tolist() == list(range(length))
    assert len({span.length for span in spans[:-1]}) <= 1
    for outer, inner in spans:
        assert outer.start % manifest.multiple == 0
        assert outer.start <= max(inner.start - manifest.reach, 0)
        assert outer.stop >= min(inner.stop + manifest.reach, length)


def test_blas_thread_count_is_restored_after_concurrent_calls(low_resolution, photo):
    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        before = threadpool_info()
        list(pool.map(lambda k: mm.upscale(low_resolution[: 8 * k], photo[: 32 * k]), (1, 4, 2)))
        assert threadpool_info() == before


@pytest.mark.parametrize(("model", "ratio"), [("spectral", 4), ("depth", 4), ("depth", 1)])
def test_pickled_pipeline_computes_the_same_window(model, ratio, band, photo):
    target = RasterImage(resize_image(band[..., None], (192 // ratio, 256 // ratio)))
    result = plan_upscale(measure_pair(target, RasterImage(photo), model), model)
    unpickled, window = pickle.loads(pickle.dumps(result)), np.s_[10:50, 20:70]
    np.testing.assert_array_equal(
        unpickled.compute_window(*window).pixels, result.compute_window(*window).pixels
    )
