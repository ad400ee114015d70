"""Each preset's error against the distance from a tile boundary, on training images."""

from collections.abc import Iterator

import numpy as np
from common import get_data_directory, print_table

from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.values import estimate_measurement_range, normalize_pixels
from keras_mmunfold.inference.network import Network, open_network
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.operators.degradation import Degradation

DATASETS = {
    "spectral": ("nir/train", "thermal/train"),
    "depth": ("depth/train-sharp", "depth/train-rendered"),
    "denoise": ("flash/train",),
}
PRESETS = (
    *(f"spectral-x{scale}" for scale in (2, 4, 8, 16)),
    *(f"depth-x{scale}" for scale in (4, 8, 16)),
    "denoise",
)
DISTANCES = (24, 32, 40, 48, 64, 96, 128)
HEIGHT, WIDTH, BOUNDARY_X = 224, 416, 192


def generate_inputs(network: Network) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    task, scale = network.manifest.task, network.manifest.scale
    degradation = Degradation(scale, noise=50 * (task == "denoise"))
    for dataset in DATASETS[task]:
        pairs = find_pairs(get_data_directory() / dataset)
        for pair in pairs[:: len(pairs) // 4]:
            paths = pair.target, pair.guide
            ground_truth, guide = (
                normalize_pixels(read_image(x).pixels[:HEIGHT, :WIDTH]) for x in paths
            )
            if task != "denoise":
                ground_truth = inpaint_nodata(ground_truth[..., :1], ground_truth[..., :1] == 0)
                ground_truth = estimate_measurement_range(ground_truth).normalize(ground_truth)
            if ground_truth.shape[:2] == (HEIGHT, WIDTH):
                yield degradation.degrade_target(ground_truth, np.random.default_rng(0)), guide


def measure_halo(name: str) -> list[str]:
    """Return the RMS and maximum error in gray levels, for the 8 columns after each distance."""
    network, errors = open_network(name), []
    options = {"sigma": np.zeros((1, 1, 1))} if "sigma" in network.inputs else {}
    for target, guide in generate_inputs(network):
        expected = network(target=target, guide=guide, **options)[:, BOUNDARY_X:]
        target = target[:, BOUNDARY_X // network.manifest.scale :]
        errors.append(
            255 * (network(target=target, guide=guide[:, BOUNDARY_X:], **options) - expected)
        )
    strips = (np.concatenate(errors)[:, distance : distance + 8] for distance in DISTANCES)
    cells = (f"{np.sqrt(np.mean(x * x)):.2f} / {np.abs(x).max():.1f}" for x in strips)
    return [name, str(network.manifest.reach), *cells]


def main() -> None:
    print_table(["Preset", "Halo", *map(str, DISTANCES)], map(measure_halo, PRESETS))


if __name__ == "__main__":
    main()
