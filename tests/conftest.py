"""Shared fixtures and test ordering."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies
from skimage import data
from threadpoolctl import threadpool_limits

from keras_mmunfold import set_threads
from keras_mmunfold.cli.main import main
from keras_mmunfold.cli.process import configure_tensorflow
from keras_mmunfold.image.raster_image import from_array
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.operators.degradation import Degradation

configure_tensorflow()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Two xdist workers share the cores, and idle TensorFlow threads busy-wait.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
gc.set_threshold(100_000, 50, 100)  # Traced graphs are millions of objects.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These run first, so that the xdist workers finish at about the same time.
SLOWEST_FILES = (
    "training/test_training.py",
    "quality/test_scores.py",
    "export/test_tflite.py",
    "models/test_models.py",
    "test_docs.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.long)
    slowest_paths = {Path(__file__).parent / name for name in SLOWEST_FILES}
    items.sort(key=lambda item: item.path not in slowest_paths)


@pytest.fixture(autouse=True, scope="session")
def initialized_hypothesis():
    """Hypothesis's first run does a full garbage collection, which is slow after graph tracing."""
    given(strategies.none())(lambda _: None)()


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    set_threads(1)
    threadpool_limits(1)


@pytest.fixture(scope="session")
def real_data():
    if "MMUNFOLD_DATA" not in os.environ:
        pytest.skip("MMUNFOLD_DATA is not set to the research data directory")
    return Path(os.environ["MMUNFOLD_DATA"])


@pytest.fixture(scope="session")
def photo():
    return data.astronaut()[32:224, 128:384].copy()


@pytest.fixture(scope="session")
def band(photo):
    """A float32 band that is a linear combination of the RGB channels of `photo`."""
    return np.float32(photo @ [0.7, -0.1, 0.25] / 255 + 0.05)


@pytest.fixture(scope="session")
def low_resolution(band):
    """`band` downsampled by 4."""
    return Degradation(4).degrade_target(band[..., None], None)[..., 0]


@pytest.fixture
def save_image(tmp_path):
    def save_image(name, pixels):
        write_image(tmp_path / name, from_array(pixels, name))
        return tmp_path / name

    return save_image


@pytest.fixture
def pair(save_image, low_resolution, photo):
    return save_image("band.png", np.uint8(low_resolution * 255)), save_image("photo.png", photo)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A directory of five 128x128 target and guide pairs."""
    directory = tmp_path_factory.mktemp("pairs")
    for index in range(5):
        guide = data.coffee()[40 * index :, 80 * index :][:128, :128]
        write_image(directory / f"guide/{index}.png", from_array(guide, "guide"))
        write_image(directory / f"target/{index}.png", from_array(guide[..., 0], "target"))
    return directory


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI, asserts its exit status and returns its output."""

    def run_cli(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run_cli


@pytest.fixture
def run_cli_expecting_error(run_cli):
    """Return a function that runs a failing command and returns its one-line error message."""

    def run_cli_expecting_error(*arguments):
        (line,) = run_cli(*arguments, status=1).err.splitlines()
        return line

    return run_cli_expecting_error
