"""Sensor files of each format keep their meaning."""

from pathlib import Path

import numpy as np
import pytest
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.values import ValueRange
from keras_mmunfold.metrics.fidelity import compute_psnr

FORMAT_1 = Path(__file__).parent / "sensor-1"


def test_format_1_keeps_each_band_s_geometry_mtf_noise_and_range():
    sensor = mm.Sensor.load(FORMAT_1 / "calibrated.json")
    assert (sensor.blur, sensor.origin) == ((0.3, 0.4), "given")
    assert (*sensor.noise, sensor.fit) == pytest.approx((4.149, 3.032, 0.941), abs=1e-3)
    assert sensor.target_format.ranges == (ValueRange(0, 3948), ValueRange(0, 3543))
    guide = data.astronaut()[:192, 100:356]
    matrices = np.array(
        [[[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]], [[2, 0, 5.5], [0, 2, -2.5], [3e-4, 0, 1]]]
    )
    bands = [Grid((96, 128), matrices[k]).read_array(np.float32(guide[..., [k]])) for k in (0, 1)]
    result = mm.upscale(np.uint16(16 * np.dstack(bands).clip(0)), guide, sensor=sensor)
    interior = np.s_[16:-16, 16:-16, :2]
    assert compute_psnr(guide[interior] / 255, result[interior] / 4080) > 30


def test_format_1_keeps_prior_upsampling():
    sensor = mm.Sensor.load(FORMAT_1 / "upsampled.json")
    assert (sensor.enlarged, sensor.upsampling, sensor.ratio) == (4, "linear", 4)


def test_format_1_keeps_its_defaults():
    sensor = mm.Sensor.load(FORMAT_1 / "handwritten.json")
    np.testing.assert_allclose(sensor.motion, [[7.8, 0, 24.4], [0, 7.8, -4.1]])
    assert (sensor.blur, sensor.noise, sensor.is_doubtful) == (0.3, (0,), False)
    assert sensor.window == (slice(0, 460), slice(21, 640))
