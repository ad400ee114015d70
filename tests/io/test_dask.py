"""Dask arrays and DataArrays give the same results as NumPy arrays, lazily and with coordinates."""

import os
import signal

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_mmunfold as mm


def assert_images_close(result, expected):
    """Assert equal shapes and dtypes, and a PSNR of at least 70 dB."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    error = np.asarray(result, float) - expected
    assert np.sqrt(np.mean(error**2)) < 10**-3.5 * np.ptp(expected)


@pytest.fixture(scope="module")
def multi_tile_case(low_resolution, photo):
    """A target and a guide that span several tiles, and their single-process result."""
    pair = np.tile(low_resolution, (2, 2)), np.roll(np.tile(photo, (2, 2, 1)), 2, axis=1)
    return *pair, mm.upscale(*pair, tile=160)


@settings(max_examples=3)
@given(st.integers(20, 130), st.integers(70, 600))
def test_result_is_independent_of_input_chunks(multi_tile_case, target_chunks, guide_chunks):
    target, guide, expected = multi_tile_case
    pair = da.from_array(target, target_chunks), da.from_array(guide, (guide_chunks, 200, 1))
    result = mm.upscale(*pair, tile=160)
    assert result.npartitions > 1
    assert_images_close(result, expected)


def test_output_window_reads_only_nearby_chunks(multi_tile_case):
    def record_block(block, block_id=None):
        read_block_ids.add(block_id)
        return block

    (target, guide, expected), read_block_ids = multi_tile_case, set()
    guide = da.from_array(guide, (128, 128, 3)).map_blocks(record_block, meta=guide[:0])
    result = mm.upscale(target, guide, tile=160)
    read_block_ids.clear()
    assert_images_close(result[:50, :50], expected[:50, :50])
    assert 0 < len(read_block_ids) < guide.npartitions


@pytest.mark.parametrize("array_format", ["bands first", "alpha", "masked"])
def test_denoise_matches_numpy_for_each_array_format(array_format, photo):
    noisy = np.float32(photo + np.random.default_rng(0).normal(0, 12, photo.shape)) / 255
    noisy = {
        "bands first": np.moveaxis(noisy, -1, 0),
        "alpha": np.dstack([noisy, np.ones_like(noisy[..., 0])]),
        "masked": np.ma.masked_greater(noisy, 1),
    }[array_format]
    result = mm.denoise(da.from_array(noisy, 100, asarray=False), photo).compute()
    expected = mm.denoise(noisy, photo)
    np.testing.assert_array_equal(np.ma.getmaskarray(result), np.ma.getmaskarray(expected))
    assert_images_close(np.ma.filled(result, 0), np.ma.filled(expected, 0))


def make_georeferenced_dataarray(pixels, step, **attributes):
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    centers = [step * (np.arange(length) + 0.5) for length in bands.shape[1:]]
    coords = {"band": np.arange(len(bands)) + 5, "y": 45.1 - centers[0], "x": 7.3 + centers[1]}
    return xr.DataArray(bands, coords, name="reflectance", attrs=attributes)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_dataarray_result_has_the_guide_coordinates(is_lazy, band, low_resolution, photo):
    pixels = np.dstack([low_resolution, 1 - low_resolution])
    pixels[20:22, 20:22] = -9
    target = make_georeferenced_dataarray(pixels, 4e-4, _FillValue=-9, units="1")
    guide = (
        make_georeferenced_dataarray(photo, 1e-4)
        .isel(x=slice(10, None))
        .transpose("x", "band", "y")
    )
    result = mm.upscale(target.chunk(x=20) if is_lazy else target, guide)
    assert (result.dims, result.name, result.attrs) == (target.dims, target.name, target.attrs)
    assert (result.chunks is not None, result.band.values.tolist()) == (is_lazy, [5, 6])
    assert result.x.equals(guide.x) and result.y.equals(guide.y)
    values = np.ma.masked_equal(result.values[0], -9)
    assert values.mask.sum() == 64
    assert np.abs(values - band[:, 10:]).mean() < 0.006


def test_pixel_index_coordinates_do_not_register_the_pair(low_resolution, photo):
    pair = [
        xr.DataArray(x, [np.arange(length) for length in x.shape]) for x in (low_resolution, photo)
    ]
    assert_images_close(mm.upscale(*pair), mm.upscale(low_resolution, photo))


def test_uneven_coordinates_raise_input_error(low_resolution, photo):
    target = make_georeferenced_dataarray(low_resolution, 4.0)
    with pytest.raises(mm.InputError, match="not evenly spaced"):
        mm.upscale(target.assign_coords(x=target.x**2), make_georeferenced_dataarray(photo, 1.0))


@pytest.mark.long
def test_cluster_result_matches_numpy_after_worker_failure(multi_tile_case):
    target, guide, expected = multi_tile_case
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        pair = [array.persist() for array in (da.from_array(target, 50), da.from_array(guide, 200))]
        result = mm.upscale(*pair, tile=160).persist()
        done = wait(client.futures_of(result), timeout=120, return_when="FIRST_COMPLETED").done
        (worker_address, *_), *_ = client.who_has(list(done)).values()
        (nanny,) = (w for w in cluster.workers.values() if w.worker_address == worker_address)
        os.kill(nanny.pid, signal.SIGKILL)
        assert_images_close(result.compute(), expected)
