"""Registration with default settings, on aligned pairs and on real rigs."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations

import cv2
import numpy as np
from common import get_data_directory, print_table

import keras_mmunfold as mm
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.io.discovery import find_pairs, find_scenes
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.operators.degradation import Degradation

Pair = tuple[np.ndarray, np.ndarray]
REDEDGE_P_RATIO = 1.89


def read_pairs(dataset: str) -> list[Pair]:
    return [
        (read_image(pair.target).pixels, read_image(pair.guide).pixels)
        for pair in find_pairs(get_data_directory() / dataset)
    ]


def read_multi_lens_pair(camera: str, guide_name: str) -> Pair:
    directory = get_data_directory() / "cameras" / camera
    bands = [read_image(path).pixels for path in sorted(directory.glob("band*.tif"))]
    return np.dstack(bands), read_image(directory / guide_name).pixels


def count_moved_depth_maps(scale: int) -> int:
    """Count the aligned Middlebury maps that registration moves."""
    degradation, count = Degradation(scale), 0
    for depth, guide in read_pairs("depth/test"):
        target = degradation.degrade_target(degradation.crop(depth).astype(np.float32), None)
        sensor = mm.measure(target, guide := degradation.crop(guide), "depth")
        count += sensor.samples.compute_distance(Grid(guide.shape[:2])) > 1e-6
    return count


def locate_thermal_views(dataset: str = "thermal/test") -> tuple[int, int]:
    """Locate a 60-row view of each photo's middle two thirds.

    Returns the number that are over 20 pixels off, and the number of those that are not flagged.
    """
    flags = []
    for thermal, photo in read_pairs(dataset):
        window = [slice(length // 6, length - length // 6) for length in photo.shape[:2]]
        expected = Grid(photo.shape[:2]).crop_window(*window)
        size = expected.scale_size(60 / expected.size[0]).size
        sensor = mm.measure(resize_image(thermal[*window], size), photo)
        if sensor.samples.compute_distance(expected) > 20:
            flags.append(sensor.is_doubtful)
    return len(flags), flags.count(False)


def count_refused_infrared_pairs() -> int:
    scenes = find_scenes(get_data_directory() / "infrared-visible/test")
    pairs = [[read_image(path).pixels for path in scene.frames] for scene in scenes]
    return sum(mm.measure(*pair).is_doubtful for pair in [*read_pairs("thermal/test"), *pairs])


def measure_ratio_error() -> float:
    """Return the largest error in the ratio among the bands of `cameras/rededge-p`."""
    sensor = mm.measure(*read_multi_lens_pair("rededge-p", "pan.tif"))
    return max(abs(grid.spacing - REDEDGE_P_RATIO) for grid in sensor.grids)


def measure_band_distance(image: np.ndarray) -> float:
    """Return the largest distance between two bands: the median by phase correlation on patches."""
    size, distances = 96, []
    window = cv2.createHanningWindow((size, size), cv2.CV_32F)
    edges = [
        np.sqrt(cv2.magnitude(cv2.Sobel(band, -1, 1, 0), cv2.Sobel(band, -1, 0, 1)))
        for band in cv2.split(image.astype(np.float32))
    ]
    origins = np.mgrid[16 : len(image) - size : size, 16 : image.shape[1] - size : size]
    for planes in combinations(edges, 2):
        shifts = [
            cv2.phaseCorrelate(*(p[y : y + size, x : x + size].copy() for p in planes), window)[0]
            for y, x in origins.reshape(2, -1).T
        ]
        distances.append(np.median(np.linalg.norm(shifts, axis=1)))
    return float(max(distances))


def measure_corner_spread(pair: Pair, trial_count: int = 8) -> float:
    """Return how far the corners of unflagged estimates move under half a gray level of noise."""
    (target, guide), rng = pair, np.random.default_rng(0)
    sensors = [mm.measure(rng.normal(target, 0.5), guide) for _ in range(trial_count)]
    corners = [sensor.samples.corners for sensor in sensors if not sensor.is_doubtful]
    return float(np.ptp(corners, axis=0).max()) if corners else 0.0


def benchmark_registration() -> Iterator[Sequence[str]]:
    moved_counts = (str(count_moved_depth_maps(scale)) for scale in (4, 8, 16))
    yield "Aligned depth maps that are moved, x4 / x8 / x16", " / ".join(moved_counts)
    yield "Thermal views over 20 px off / not flagged", "{} / {}".format(*locate_thermal_views())
    yield "Aligned infrared pairs that are refused", str(count_refused_infrared_pairs())
    yield "RedEdge-P: the worst band's error in the ratio", f"{measure_ratio_error():.3f}"
    for camera, guide_name in (("rededge", "green.tif"), ("rededge-p", "pan.tif")):
        distance = measure_band_distance(mm.upscale(*read_multi_lens_pair(camera, guide_name)))
        yield f"{camera}: distance left between bands, px", f"{distance:.2f}"
    spreads = (f"{measure_corner_spread(pair):.1f}" for pair in read_pairs("cameras/flir-one"))
    yield "FLIR One with fresh noise: movement of the corners, px", " / ".join(spreads)


def main() -> None:
    with warnings.catch_warnings(action="ignore", category=mm.RegistrationWarning):
        print_table(["Registration", "Ours"], benchmark_registration())


if __name__ == "__main__":
    main()
