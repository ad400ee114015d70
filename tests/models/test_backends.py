"""Presets on Keras's other backends. A process has one backend, so each runs in a subprocess."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_mmunfold as mm

COMPATIBILITY_DIRECTORY = Path(__file__).parents[1] / "compatibility/format-3"
MODELS = {
    "spectral": "spectral-x8",  # It has the optional `blur` input, and compiles quickly.
    "compact": COMPATIBILITY_DIRECTORY / "compact/tiny-depth-x4.keras",
}


def create_batch(model):
    rng, size = np.random.default_rng(0), 32 // model.manifest.scale
    return {
        "target": rng.random((2, size, size, 1), np.float32),
        "guide": rng.random((2, 32, 32, 3), np.float32),
    }


def record_results(path):
    """Save each model's prediction, and the losses of two training steps of the first."""
    models = {name: mm.load_model(source) for name, source in MODELS.items()}
    results = {name: x.predict(create_batch(x), verbose=0) for name, x in models.items()}
    model = models["spectral"]
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    history = model.fit(create_batch(model), 0.9 * results["spectral"], epochs=2, verbose=0)
    with pytest.raises(mm.InputError, match="needs the TensorFlow backend"):
        mm.upscale(np.ones((8, 8)), np.ones((32, 32)), model)
    if keras.backend.backend() == "torch":  # In-place arithmetic would break its gradients.
        completer = mm.load_model("depth-x1")
        completer.compile("sgd", "mse")
        assert np.isfinite(completer.train_on_batch(create_batch(completer), results["spectral"]))
    np.savez(path, **results, losses=history.history["loss"], backend=keras.backend.backend())


@pytest.mark.long
@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=pytest.mark.slow)])
def test_presets_predict_as_on_tensorflow_and_fit(backend, tmp_path):
    if backend == "torch" and not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    # Unoptimized XLA code compiles faster.
    variables = {"KERAS_BACKEND": backend, "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    path = tmp_path / "results.npz"
    subprocess.run([sys.executable, __file__, path], check=True, env=os.environ | variables)
    results = np.load(path)
    assert results["backend"] == backend
    assert results["losses"][1] < results["losses"][0]
    for name, source in MODELS.items():
        model = mm.load_model(source)
        np.testing.assert_allclose(results[name], model(create_batch(model)), atol=1e-3)


if __name__ == "__main__":
    record_results(sys.argv[1])
