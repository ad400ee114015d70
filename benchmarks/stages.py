"""PSNR gain of the unfolded stages on NIR x4, at MTF 0.3 at Nyquist and noise sigma 2/255."""

import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from common import get_data_directory, print_table
from quality import score_dataset

import keras_mmunfold as mm
from keras_mmunfold.data.sources import Source
from keras_mmunfold.data.spectral import SpectralVariation
from keras_mmunfold.estimation.regression import apply_highpass_filter, fit_injection_gains
from keras_mmunfold.export.tflite import build_runtime_tflite
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.inference.network import Network
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.models import ModelConfig
from keras_mmunfold.operators.degradation import Degradation
from keras_mmunfold.operators.downsampling import Downsampling
from keras_mmunfold.training.recipe import Recipe, Training
from keras_mmunfold.training.trainer import train

DEGRADATION_OPTIONS = {"mtf": 0.3, "noise": 2}


def score_model(model: str | Network) -> str:
    return f"{score_dataset(model, 'nir', **DEGRADATION_OPTIONS)['PSNR'].mean():.2f}"


def score_closed_form() -> str:
    """Return the mean PSNR of the closed-form initial estimate alone."""
    scores, degradation = [], Degradation(4, **DEGRADATION_OPTIONS)
    for pair in find_pairs(get_data_directory() / "nir/test"):
        ground_truth, guide = (
            degradation.crop(normalize_pixels(read_image(p).pixels))
            for p in (pair.target, pair.guide)
        )
        target = degradation.degrade_target(ground_truth, np.random.default_rng(0))
        estimate = mm.measure(target, guide, register=False)
        operator = Downsampling.from_grid(estimate.filters[0], estimate.samples, guide.shape)
        downsampled_guide = operator.forward(guide)
        gains = fit_injection_gains(
            apply_highpass_filter(downsampled_guide), apply_highpass_filter(target)
        )
        scores.append(
            compute_psnr(
                ground_truth,
                (operator.pseudo_inverse(target - downsampled_guide @ gains) + guide @ gains).clip(
                    0, 1
                ),
            )
        )
    return f"{np.mean(scores):.2f}"


def build_stageless_network() -> Network:
    """Return spectral-x4 with a zeroed decoder, which disables its stages."""
    model = mm.load_model("spectral-x4")
    decoder = model.get_layer("decoder")
    decoder.set_weights([0 * weight for weight in decoder.get_weights()])
    return Network(build_runtime_tflite(model))


def train_and_score(**settings: object) -> str:
    """Train a small two-level model from scratch and return its PSNR."""
    model = ModelConfig("spectral", 4, atoms=(32, 32), channels=(32, 32), stages=(1, 1), **settings)
    training = Training(steps=1500, patch_size=64, learning_rate=3e-3, validate_every=1500)
    augmentation = SpectralVariation(lens=1.0, noisy=1.0, noise=(1, 3))
    with tempfile.TemporaryDirectory() as run_directory, redirect_stdout(StringIO()):
        train(
            Recipe(model, training, (Source("nir/train"),), augmentation),
            get_data_directory(),
            Path(run_directory),
        )
        return score_model(run_directory)


def benchmark_short_runs() -> Iterator[list[str]]:
    yield ["Two-way coupling", train_and_score()]
    yield ["With `feedback`", train_and_score(feedback=True)]
    yield ["No coupling", train_and_score(coupling="none")]


def benchmark_preset() -> Iterator[list[str]]:
    yield ["The closed form alone", score_closed_form()]
    yield ["With the network's local regression", score_model(build_stageless_network())]
    yield ["With its stages: `spectral-x4`", score_model("spectral-x4")]


def main() -> None:
    print_table(["Shipped", "PSNR"], benchmark_preset())
    print_table(["Short runs", "PSNR"], benchmark_short_runs())


if __name__ == "__main__":
    main()
