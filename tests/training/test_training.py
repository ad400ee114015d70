"""Recipes, training runs, checkpoints, and the Keras objects that training uses."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.data import Variation, from_folder
from keras_mmunfold.data.sources import Source
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.metrics.fidelity import compute_psnr, compute_ssim
from keras_mmunfold.models import ConfiguredModel, ModelConfig, read_config
from keras_mmunfold.presets import PRESETS
from keras_mmunfold.training import KernelMuon, Trapezoid, losses, metrics
from keras_mmunfold.training.quantization_aware import enable_fake_quantization
from keras_mmunfold.training.recipe import Recipe, Training, read_recipe
from keras_mmunfold.training.run_directory import RunDirectory, find_checkpoint
from keras_mmunfold.training.trainer import train

RECIPE_DIRECTORY = Path(__file__).parents[2] / "train"
TINY_RECIPE = """\
[model]
task = "spectral"
scale = 4
atoms = [8]
channels = [8]
stages = [2]

[training]
steps = 12
batch_size = 4
patch_size = 32
validate_every = 4

[variation]
noisy = 0.5
"""


@pytest.fixture(scope="module")
def recipe_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="module")
def reference_run(recipe_file, pairs, tmp_path_factory):
    """The directory of an uninterrupted, single-device run of `TINY_RECIPE`."""
    directory = tmp_path_factory.mktemp("run")
    train(read_recipe(recipe_file), pairs, directory)
    return directory


def load_weights(path):
    return np.concatenate([weight.ravel() for weight in mm.load_model(path).get_weights()])


def load_checkpoint_weights(directory):
    return load_weights(directory / "checkpoint.keras")


@pytest.mark.long
def test_interrupted_run_resumes_to_identical_weights(
    recipe_file, pairs, reference_run, tmp_path, monkeypatch
):
    save_checkpoint = RunDirectory.save_checkpoint

    def interrupt_at_step_8(run_directory, model):
        if run_directory.step == 8:
            raise KeyboardInterrupt
        save_checkpoint(run_directory, model)

    recipe = read_recipe(recipe_file)
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", interrupt_at_step_8)
        with pytest.raises(KeyboardInterrupt):
            train(recipe, pairs, tmp_path)
    train(recipe, pairs, tmp_path)
    np.testing.assert_array_equal(
        load_checkpoint_weights(tmp_path), load_checkpoint_weights(reference_run)
    )
    np.testing.assert_array_equal(load_weights(tmp_path), load_weights(reference_run))
    assert (tmp_path / "history.csv").read_text() == (reference_run / "history.csv").read_text()
    assert (tmp_path / "loss.png").stat().st_size > 5000
    with pytest.raises(ValueError, match="another recipe"):
        train(replace(recipe, training=replace(recipe.training, seed=1)), pairs, tmp_path)


@pytest.mark.slow
def test_keep_selects_best_or_last_weights(recipe_file, pairs, tmp_path):
    recipe = read_recipe(recipe_file)
    for keep in ("best", "last"):  # This learning rate diverges, so step 0 scores best.
        training = replace(recipe.training, steps=2, learning_rate=1.0, keep=keep)
        train(replace(recipe, training=training), pairs, tmp_path / keep)
        assert np.array_equal(
            load_weights(tmp_path / keep), load_checkpoint_weights(tmp_path / keep)
        ) == (keep == "last")


@pytest.mark.slow
def test_run_resumes_after_start_from_model_is_replaced(pairs, tmp_path):
    def run_training(atoms, steps, scale=4):
        config = ModelConfig("spectral", scale, atoms=(atoms,), channels=(2,), stages=(1,))
        ConfiguredModel(config).save(tmp_path / "start.keras")
        table = f'[training]\nstart_from = "start.keras"\npatch_size = 32\nsteps = {steps}'
        (tmp_path / "recipe.toml").write_text(table)
        return train(read_recipe(tmp_path / "recipe.toml"), pairs, tmp_path / "run")

    run_training(atoms=3, steps=1)
    assert [row[0] for row in run_training(atoms=2, steps=2).history] == [0, 1, 2]
    assert mm.load_model(tmp_path / "run").config.atoms == (3,)
    with pytest.raises(ValueError, match="another recipe"):
        run_training(atoms=3, steps=3, scale=2)


@pytest.mark.slow
def test_resumed_multi_worker_run_matches_single_worker_run(
    recipe_file, pairs, reference_run, tmp_path
):
    def start_workers(script):
        with socket.socket() as first, socket.socket() as second:
            for listener in (first, second):
                listener.bind(("127.0.0.1", 0))
            addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]
        workers = []
        for index in (0, 1):
            cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            environment = {
                name: value
                for name, value in os.environ.items()
                if not name.lower().endswith("_proxy")
            }
            arguments = "train", recipe_file, "--data", pairs, "-o", tmp_path
            command = [sys.executable, "-c", script, *arguments]
            workers.append(
                subprocess.Popen(command, env=environment | {"TF_CONFIG": json.dumps(cluster)})
            )
        return workers

    main_script = "from keras_mmunfold.cli.main import main; raise SystemExit(main())"
    exit_at_step_8 = (
        "import os; from keras_mmunfold.training.run_directory import RunDirectory\n"
        "save_checkpoint = RunDirectory.save_checkpoint\n"
        "RunDirectory.save_checkpoint = lambda run, model: (\n"
        "    os._exit(9) if run.step == 8 else save_checkpoint(run, model)\n"
        ")\n"
    )
    for script, expected_status in ((exit_at_step_8 + main_script, 9), (main_script, 0)):
        workers = start_workers(script)
        try:
            assert workers[0].wait(240) == expected_status
        finally:
            for worker in workers:
                worker.kill()
    np.testing.assert_allclose(
        load_checkpoint_weights(tmp_path), load_checkpoint_weights(reference_run), atol=2e-3
    )


@pytest.mark.slow
def test_mirrored_strategy_matches_single_device_score(recipe_file, pairs, reference_run, tmp_path):
    script = (
        "import sys, tensorflow as tf; from pathlib import Path\n"
        "devices = [tf.config.LogicalDeviceConfiguration()] * 2\n"
        "cpu = tf.config.list_physical_devices()[0]\n"
        "tf.config.set_logical_device_configuration(cpu, devices)\n"
        "from keras_mmunfold.training import recipe, trainer\n"
        "recipe_path, *directories = map(Path, sys.argv[1:])\n"
        "strategy = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1'])\n"
        "trainer.train(recipe.read_recipe(recipe_path), *directories, strategy)"
    )
    subprocess.run([sys.executable, "-c", script, recipe_file, pairs, tmp_path], check=True)
    actual, expected = (find_checkpoint(path).history[-1][2] for path in (tmp_path, reference_run))
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.long
def test_format_2_checkpoint_resumes_from_saved_weights(tmp_path):
    shutil.copytree(
        Path(__file__).parents[1].joinpath("compatibility/checkpoint-2"),
        tmp_path,
        dirs_exist_ok=True,
    )
    initial_weights = load_checkpoint_weights(tmp_path)
    recipe = read_recipe(tmp_path / "recipe.toml").with_training(steps=3)
    assert [row[0] for row in train(recipe, tmp_path, tmp_path).history] == [0, 2, 3]
    assert 0 < np.abs(load_checkpoint_weights(tmp_path) - initial_weights).max() < 0.01
    assert keras.saving.load_model(tmp_path / "checkpoint.keras").optimizer.iterations == 3


def test_read_recipe_accepts_bom_and_crlf(recipe_file, tmp_path):
    (tmp_path / "windows.toml").write_text(TINY_RECIPE, encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(tmp_path / "windows.toml") == read_recipe(recipe_file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", "did you mean 'batch_size'"),
        ("steps = 12", 'steps = "12"', "in [training], Expected `int`, got `str` - at `steps`"),
        ("scale = 4", "scale = 3", "unknown spectral scale 3"),
        ("noisy = 0.5", "noisy = 5", "from 0 to 1"),
        ("[model]", "[model", "line 1"),
    ],
)
def test_invalid_recipe_error_names_file_and_cause(
    old, new, message, pairs, run_cli_expecting_error, tmp_path
):
    (tmp_path / "invalid.toml").write_text(TINY_RECIPE.replace(old, new))
    error = run_cli_expecting_error(
        "train", tmp_path / "invalid.toml", "--data", pairs, "-o", tmp_path / "run"
    )
    assert "invalid.toml" in error
    assert message in error


@pytest.fixture(scope="module")
def data_directory(pairs, tmp_path_factory):
    """A data directory with subdirectories of pairs, photographs and exposure brackets."""
    root = tmp_path_factory.mktemp("data")
    image = data.coffee()[:160, :160]
    for name in "ab":
        write_image(root / f"photos/{name}.png", RasterImage(image))
        for index, gain in enumerate((0.4, 2)):
            frame = np.uint8(np.minimum(image * float(gain), 255))
            write_image(root / f"scenes/{name}/{index}.png", RasterImage(frame))
    (root / "pairs").symlink_to(pairs)
    return root


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "source", "loss"),
    [
        ("spectral", Source("pairs"), "psnr"),
        ("depth", Source("pairs"), "rmse"),
        ("denoise", Source("pairs"), "psnr"),
        ("focus", Source("photos", "photos"), "selection"),
        pytest.param("exposure", Source("scenes"), "exposure", marks=pytest.mark.slow),
    ],
)
def test_short_run_improves_validation_score(task, source, loss, data_directory, tmp_path):
    config = ModelConfig(task, atoms=(8,), channels=(8,), stages=(1,))
    training = Training(steps=40, patch_size=48, learning_rate=2e-3, loss=loss)
    variation = Variation(noisy=float(task == "denoise"), noise=(20, 30))
    recipe = Recipe(config, training, (source,), variation)
    assert train(recipe, data_directory, tmp_path).compute_validation_gain() > 0.1


@pytest.mark.long
def test_phase_starts_from_previous_phase_weights(recipe_file, pairs, run_cli, tmp_path):
    text = TINY_RECIPE.replace("steps = 12", "learning_rate = 0")
    first_phase = "[[phases]]\nmodel = { atoms = [6] }\ntraining = { learning_rate = 0.003 }"
    (tmp_path / "phased.toml").write_text(text + first_phase)
    output = run_cli(
        "train", tmp_path / "phased.toml", "--data", pairs, "--steps", 4, "-o", tmp_path
    )
    first, last = (find_checkpoint(directory) for directory in (tmp_path / "phase-1", tmp_path))
    assert [checkpoint.recipe["model"]["atoms"] for checkpoint in (first, last)] == [[6], [8]]
    assert first.history[0][2] + 0.1 < first.history[1][2] == pytest.approx(last.history[0][2])
    assert "never exceeded its initial value" in output.err
    assert "best model" not in output.out


@pytest.mark.long
def test_resume_accepts_moved_images_and_rejects_modified_images(
    recipe_file, pairs, reference_run, run_cli_expecting_error, tmp_path
):
    shutil.copytree(pairs, tmp_path / "data")
    shutil.copytree(reference_run, tmp_path / "run")
    assert train(read_recipe(recipe_file), tmp_path / "data", tmp_path / "run").step == 12
    shutil.copy(pairs / "target/0.png", tmp_path / "data/target/1.png")
    for steps in (12, 16):
        options = "--data", tmp_path / "data", "--steps", steps, "-o", tmp_path / "run"
        assert "other images" in run_cli_expecting_error("train", recipe_file, *options)
    np.testing.assert_array_equal(load_weights(tmp_path / "run"), load_weights(reference_run))


@pytest.mark.long
@pytest.mark.parametrize("name", ["checkpoint.keras", "model.keras", "history.csv", "loss.png"])
def test_failed_write_preserves_existing_file(name, recipe_file, reference_run, tmp_path):
    resource = pytest.importorskip("resource")
    shutil.copytree(reference_run, tmp_path, dirs_exist_ok=True)
    run_directory = RunDirectory(tmp_path, read_recipe(recipe_file))
    model = mm.load_model(reference_run)
    write_file = {
        "checkpoint.keras": lambda: run_directory.save_checkpoint(model),
        "model.keras": lambda: run_directory.save_model(model),
    }.get(name, run_directory.save_history)
    write_file()
    contents, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for missing_byte_count in (20, min(200, len(contents) - 1), len(contents) // 2):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(contents) - missing_byte_count, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                write_file()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (tmp_path / name).read_bytes() == contents


@pytest.mark.long
def test_compiled_loss_metrics_and_optimizer_round_trip(data_directory, tmp_path):
    model = ConfiguredModel(ModelConfig("focus", 1, "published", atoms=(4,), stages=(1,)))
    loss, keras_metrics = losses.Selection(), [metrics.PSNR(), metrics.SSIM()]
    model.compile(KernelMuon(Trapezoid(1e-2, 20)), loss, metrics=keras_metrics)
    dataset = from_folder(data_directory / "photos", model, 2, 32, kind="photos").map(loss.label)
    model.fit(dataset, steps_per_epoch=3, verbose=0)
    model.save(tmp_path / "fitted.keras")
    restored, batch = keras.saving.load_model(tmp_path / "fitted.keras"), next(iter(dataset))
    logs = [instance.train_on_batch(*batch, return_dict=True) for instance in (model, restored)]
    assert set(logs[1]) == {"loss", "psnr", "ssim"}
    for expected, actual in zip(model.get_weights(), restored.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.long
def test_metrics_match_evaluation_and_loss_ignores_nodata(photo):
    ground_truth, prediction = np.float32(photo / 255), np.float32(photo // 32 * 32 / 255)
    for metric, compute_score in ((metrics.PSNR(), compute_psnr), (metrics.SSIM(), compute_ssim)):
        expected = compute_score(ground_truth, prediction)
        assert float(metric(ground_truth[None], prediction[None])) == pytest.approx(
            expected, rel=1e-3
        )
    valid_mask = np.ones((1, *ground_truth.shape[:2]), np.float32)
    valid_mask[:, :96] = 0
    expected_loss = np.square(ground_truth - prediction)[96:].mean() / 2
    loss = losses.MSE()(ground_truth[None], prediction[None], valid_mask)
    assert float(loss) == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.slow
def test_bfloat16_training_approximates_float32_training(
    recipe_file, pairs, reference_run, tmp_path
):
    recipe = read_recipe(recipe_file)
    run_directory = train(recipe.with_training(bfloat16=True), pairs, tmp_path)
    difference = load_checkpoint_weights(tmp_path) - load_checkpoint_weights(reference_run)
    assert 0 < np.abs(difference).mean() < 0.01
    assert run_directory.compute_validation_gain() == pytest.approx(
        RunDirectory(reference_run, recipe).compute_validation_gain(), rel=0.3
    )
    assert run_directory.compute_validation_gain() > 0.1
    assert {layer.compute_dtype for layer in mm.load_model(tmp_path).layers} == {"float32"}


@pytest.mark.slow
def test_uncoupled_ablation_trains_despite_unconnected_weights(recipe_file, pairs, tmp_path):
    recipe = read_recipe(recipe_file)
    uncoupled = replace(recipe, model=replace(recipe.model, coupling="none"))
    assert train(uncoupled, pairs, tmp_path).compute_validation_gain() > 0.1


def test_every_preset_has_recipe_that_trains_from_scratch():
    recipes = {path.stem: read_recipe(path) for path in RECIPE_DIRECTORY.glob("*.toml")}
    assert set(PRESETS) <= set(recipes)
    for name in PRESETS:
        recipe, config = recipes[name], read_config(name)
        if config.architecture == "compact":  # Its coarsest levels are pruned after training.
            config = replace(config, atoms=recipe.model.atoms, channels=recipe.model.channels)
        assert (recipe.model, recipe.training.start_from) == (config, None)
    paper_recipes = [read_recipe(path) for path in RECIPE_DIRECTORY.glob("paper/*.toml")]
    assert [recipe.model.architecture for recipe in paper_recipes] == ["published"] * 5


@pytest.mark.long
def test_fake_quantization_applies_to_wiener_gains():
    pytest.importorskip("tf_keras")
    model = ConfiguredModel(
        ModelConfig("denoise", atoms=(4,), channels=(4,), stages=(1,), wiener=8)
    )
    enable_fake_quantization(model)
    for convolution in model.get_layer("wiener").gains:
        shape = 1, 16, 16, convolution.kernel.shape[2]
        features = np.random.default_rng(0).random(shape, np.float32)
        assert len(np.unique(convolution(features))) <= 256


@pytest.mark.long
def test_quantization_aware_training_converges_and_keeps_keras_3(
    recipe_file, pairs, reference_run, tmp_path
):
    pytest.importorskip("tf_keras")
    recipe = read_recipe(recipe_file)
    run_directory = train(recipe.with_training(quantization_aware=True), pairs, tmp_path)
    difference = load_checkpoint_weights(tmp_path) - load_checkpoint_weights(reference_run)
    assert 0 < np.abs(difference).mean() < 0.01
    assert run_directory.compute_validation_gain() == pytest.approx(
        RunDirectory(reference_run, recipe).compute_validation_gain(), rel=0.3
    )
    assert run_directory.compute_validation_gain() > 0.1
    assert "TF_USE_LEGACY_KERAS" not in os.environ
    assert tf.keras.Model is keras.Model


@pytest.mark.parametrize("name", ["selection", "seamless", "exposure", "infrared"])
def test_fusion_loss_without_labels_names_the_remedy(name):
    image = np.zeros((1, 32, 32, 3), np.float32)
    with pytest.raises(mm.InputError, match=r"dataset\.map\(loss\.label\)"):
        losses.LOSSES[name]()(image, image)
