"""Each task's output for fixed inputs. Run this file to regenerate them after a planned change."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage import data

import keras_mmunfold as mm

GOLDEN_PATH = Path(__file__).with_name("golden-outputs.npz")
PHOTO = np.float32(data.astronaut()[32:224, 128:384] / 255)
BAND = PHOTO @ np.float32([0.7, -0.1, 0.25]) + 0.05


def downsample(image, scale):
    return cv2.resize(image, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)


def shift(image, x):
    matrix, size = np.float32([[1, 0, x], [0, 1, 0]]), image.shape[1::-1]
    return cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def add_noise(image, sigma):
    return image + np.random.default_rng(0).normal(0, sigma, image.shape).astype(np.float32)


def add_nodata(image):
    image = image.copy()
    image[10:16, 20:28] = image[5, 5] = np.nan
    return image


@cache
def load_depth_pair():
    photo, _, disparity = (image[96:288, 256:512] for image in data.stereo_motorcycle())
    return np.nan_to_num(disparity, posinf=20) / 60, photo


def upscale_depth(scale, **options):
    depth, photo = load_depth_pair()
    return mm.upscale(add_nodata(downsample(depth, scale)), photo, "depth", **options)


def complete_depth():
    depth, photo = load_depth_pair()
    points = depth * (np.random.default_rng(0).random(depth.shape) < 0.02)
    return mm.upscale(points, photo, "depth", fill_holes=True)


def fuse_focus_stack():
    blurred, is_left = cv2.GaussianBlur(PHOTO, (0, 0), 3), np.arange(256)[:, None] < 128
    frames = np.where(is_left, PHOTO, blurred), shift(np.where(is_left, blurred, PHOTO), 2)
    return np.dstack(mm.fuse(frames, return_depth=True))


CASES = {
    "spectral-x2": lambda: mm.upscale(downsample(BAND, 2), PHOTO),
    "spectral-shifted": lambda: mm.upscale(downsample(BAND, 4), shift(PHOTO, 2.5), tile=96),
    "spectral-nodata": lambda: mm.upscale(add_nodata(downsample(BAND, 8)), PHOTO),
    "pansharpening": lambda: mm.upscale(downsample(PHOTO, 4), PHOTO.mean(axis=-1), blur=0.3),
    "cube": lambda: mm.upscale(
        downsample(PHOTO, 4) @ np.linspace(0, 0.4, 36).reshape(3, 12), PHOTO
    ),
    "published": lambda: mm.upscale(downsample(BAND, 4), PHOTO, "paper-nir-x4"),
    "jcdtl": lambda: mm.upscale(downsample(BAND, 4), PHOTO, "jcdtl-nir-x4"),
    "depth-x4": lambda: upscale_depth(4, tile=96),
    "depth-x8": lambda: upscale_depth(8, fill_holes=True, snap_edges=True),
    "depth-x16": lambda: upscale_depth(16, fill_holes=True),
    "depth-completion": complete_depth,
    "denoise": lambda: mm.denoise(add_nodata(add_noise(0.7 * PHOTO, 0.05)), shift(PHOTO, 2)),
    "denoise-sigma": lambda: mm.denoise(add_noise(BAND, 0.1), PHOTO, 0.1, tile=96),
    "focus": fuse_focus_stack,
    "exposure": lambda: mm.fuse([np.minimum(gain * PHOTO, 1) for gain in (0.3, 1, 2.5)]),
    "infrared": lambda: mm.fuse([downsample(1 - BAND, 2), PHOTO], "infrared"),
}


def compute_output(name):
    return np.float32(CASES[name]()[1::7, 1::7])


@pytest.mark.parametrize("name", CASES)
def test_output_matches_the_golden_output(name):
    output, expected = compute_output(name), np.load(GOLDEN_PATH)[name]
    assert output.shape == expected.shape
    # Processors round differently, which can flip a per-pixel selection at a few pixels.
    assert np.isclose(output, expected, rtol=0, atol=2e-4, equal_nan=True).mean() > 0.99


if __name__ == "__main__":
    np.savez_compressed(GOLDEN_PATH, **{name: compute_output(name) for name in CASES})
