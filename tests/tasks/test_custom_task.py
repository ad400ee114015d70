"""A task that another package defines."""

import numpy as np
import pytest
import toy_task

from keras_mmunfold import tasks
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr

RECIPE = """\
model = { task = "red", architecture = "pointwise", scale = 4, bias = false }
training = { steps = 400, patch_size = 16, optimizer = "adam", learning_rate = 0.05 }
"""


@pytest.fixture
def registered_task(monkeypatch):
    monkeypatch.setattr(tasks, "_REGISTRY", dict(tasks._REGISTRY))
    tasks.register(toy_task.RedChannelTask)


def test_custom_task_trains_exports_and_upscales(
    registered_task, pairs, photo, save_image, run_cli, tmp_path
):
    (tmp_path / "toy.toml").write_text(RECIPE)
    run_cli("train", tmp_path / "toy.toml", "--data", pairs, "-o", tmp_path / "run")
    run_cli("export", tmp_path / "run", "--format", "tflite", "-o", tmp_path / "toy.tflite")
    red = photo[..., :1].astype(np.float32)
    target = resize_image(red, (48, 64))
    images = save_image("red.png", np.uint8(target.clip(0, 255))), save_image("photo.png", photo)
    for index, model in enumerate(("run", "toy.tflite")):
        run_cli("upscale", *images, "--model", tmp_path / model, "-o", tmp_path / f"{index}.png")
        result = read_image(tmp_path / f"{index}.png").pixels
        assert compute_psnr(red, result) > compute_psnr(red, resize_image(target, red.shape)) + 3
