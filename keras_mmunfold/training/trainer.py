"""The training loop of `mmunfold train`, on one device, several devices or several machines."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import trange

from keras_mmunfold.data.dataset import Example
from keras_mmunfold.data.pipeline import batches, pack_keras_batch, patch_source
from keras_mmunfold.errors import InputError
from keras_mmunfold.image.resampling import compute_luminance, resize_image
from keras_mmunfold.models import ConfiguredModel, load_model
from keras_mmunfold.models.initialization import copy_weights, initialize_detail_transfer
from keras_mmunfold.solvers.jcdtl import Jcdtl
from keras_mmunfold.training.losses import LOSSES, MSE, ImageLoss
from keras_mmunfold.training.optimizer import KernelMuon, Trapezoid
from keras_mmunfold.training.quantization_aware import enable_fake_quantization
from keras_mmunfold.training.recipe import Recipe, Training
from keras_mmunfold.training.run_directory import RunDirectory

# In output pixels. Patches then start on both odd and even rows and columns of the low-resolution
# image.
_JCDTL_PATCH_STRIDE = 12


def create_default_strategy() -> tf.distribute.Strategy:
    """Select a distribution strategy from the environment.

    Returns:
        A strategy for the cluster in `TF_CONFIG` if that is set, and otherwise for all local GPUs.
        With at most one GPU it is TensorFlow's default strategy.
    """
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def _is_chief(strategy: tf.distribute.Strategy) -> bool:
    return strategy.cluster_resolver is None or bool(strategy.extended.should_checkpoint)


def _fit_multi_worker(
    model: keras.Model,
    dataset: Any,
    *,
    callbacks: list[Any],
    steps_per_epoch: int,
    initial_epoch: int,
    epochs: int,
    verbose: int,
) -> None:
    """Replace `model.fit`, which fails under MultiWorkerMirroredStrategy (keras#20585)."""
    strategy = model.distribute_strategy

    def run_replica_step(inputs: Any, y_true: tf.Tensor, valid_mask: Any = None) -> tf.Tensor:
        with tf.GradientTape() as tape:  # Keras divides the loss by the number of replicas.
            loss = model.loss(y_true, model(inputs, training=True), valid_mask)
        gradients = tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")
        # Clip the global batch's gradient, then divide it, as the optimizer sums over replicas.
        gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
        gradients, _ = tf.clip_by_global_norm(gradients, model.optimizer.global_clipnorm)
        gradients = [gradient / strategy.num_replicas_in_sync for gradient in gradients]
        model.optimizer.apply(gradients, model.trainable_weights)
        return loss

    @tf.function
    def run_step(iterator: Any) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(run_replica_step, next(iterator)), None)

    progress_options = {"verbose": verbose, "epochs": epochs, "steps": steps_per_epoch}
    callback_list = keras.callbacks.CallbackList(
        callbacks, add_progbar=True, model=model, **progress_options
    )
    iterator = iter(dataset)
    callback_list.on_train_begin()
    for epoch in range(initial_epoch, epochs):
        callback_list.on_epoch_begin(epoch)
        loss_sum = 0.0
        for batch_index in range(steps_per_epoch):
            loss_sum += float(run_step(iterator))
            logs = {"loss": loss_sum / (batch_index + 1)}
            callback_list.on_train_batch_end(batch_index, logs)
            if model.stop_training:
                break
        callback_list.on_epoch_end(epoch, logs)
    # A barrier: no worker returns before the chief has written its files.
    strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), None)


def _build_validator(
    model: keras.Model, source_examples: Sequence[Sequence[Example]], loss: ImageLoss
) -> Callable[[], list[float]]:
    """Return a function that computes each source's mean validation score, in dB."""
    specs = {
        name: tf.TensorSpec((None, None, *image.shape[2:]))
        for name, image in source_examples[0][0].items()
    }

    @tf.function(input_signature=[specs], autograph=False)
    def score_example(example: Example) -> tf.Tensor:
        batch = pack_keras_batch({name: image[None] for name, image in example.items()})
        inputs, y_true, *weights = loss.label(*batch)
        return loss.compute_score(y_true, loss.mask_prediction(y_true, model(inputs), *weights))

    return lambda: [
        float(np.mean([score_example(example) for example in examples]))
        for examples in source_examples
    ]


class _CheckpointCallback(keras.callbacks.Callback):
    """Validates and saves after each epoch, and stops `fit` at the recipe's last step.

    `eval_model` is an uncompiled float32 copy of the network outside any distribution strategy, so
    one worker can run and save it without the others.
    """

    def __init__(
        self, run: RunDirectory, eval_model: keras.Model, validator: Callable[[], list[float]]
    ) -> None:
        super().__init__()
        self.run, self.eval_model, self.validator = run, eval_model, validator
        self.step, self.best_score = run.step, -np.inf

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.run.history:
            return self.on_epoch_end(0, {"loss": np.nan})
        if self.run.is_chief and self.run.model_path.exists():
            self.eval_model.set_weights(load_model(self.run.model_path).get_weights())
            self.best_score = self.run.compute_mean_score(self.validator())
        # The previous process may have terminated between the checkpoint and the other files.
        self._save_results(self._validate_current_weights())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not np.isfinite(logs["loss"]):
            raise InputError(f"the loss is not finite at step {self.step}; lower learning_rate")
        self.step += 1
        self.model.stop_training = self.step >= self.run.recipe.training.steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = self._validate_current_weights()
        logs["val_dB"] = self.run.compute_mean_score(scores)
        self.run.history.append([self.step, float(logs["loss"]), *scores])
        self.run.save_checkpoint(self.model)
        self._save_results(scores)

    def _validate_current_weights(self) -> list[float]:
        self.eval_model.set_weights(self.model.get_weights())
        return self.validator()

    def _save_results(self, scores: list[float]) -> None:
        score = self.run.compute_mean_score(scores)
        if score > self.best_score or self.run.recipe.training.keep == "last":
            self.best_score = score
            self.run.save_model(self.eval_model)
        self.run.save_history()


def _extract_patch_columns(image: np.ndarray, patch_size: int) -> np.ndarray:
    """Return the first band's patches as a matrix of shape (patch_size**2, patch_count)."""
    patches = np.lib.stride_tricks.sliding_window_view(image[..., 0], (patch_size, patch_size))
    return patches[::_JCDTL_PATCH_STRIDE, ::_JCDTL_PATCH_STRIDE].reshape(-1, patch_size**2).T


def train_jcdtl(run: RunDirectory, data_directory: Path) -> None:
    """Train a JCDTL model by closed-form updates, without gradients, and save it.

    The recipe's `batch_size` crops of `patch_size` pixels supply the patches, and `steps` is the
    number of iterations.

    Args:
        run: The output directory and its recipe.
        data_directory: The directory that each source's `folder` is relative to.

    Raises:
        InputError: If `patch_size` is smaller than the model's patches.
    """
    recipe, training = run.recipe, run.recipe.training
    config: Any = recipe.model
    if training.patch_size < config.patch:
        raise InputError(f"patch_size must be at least {config.patch}; got {training.patch_size}")
    dataset = patch_source(
        config, recipe.sources, recipe.variation, training.patch_size, data_directory
    )
    examples = dataset.take(training.batch_size, training.seed)
    image_lists = (
        [compute_luminance(example["guide"]) for example in examples],
        [resize_image(example["target"], example["truth"].shape) for example in examples],
        [example["truth"] for example in examples],
    )
    guide, target, ground_truth = (
        np.hstack([_extract_patch_columns(image, config.patch) for image in images], dtype=float)
        for images in image_lists
    )
    solver = Jcdtl(guide, target, ground_truth, config.stages[0], **asdict(recipe.jcdtl))
    for _ in trange(training.steps, unit="iteration", disable=None):
        solver.step()
    loss = solver.refit_weights()
    model = ConfiguredModel(config)
    model.get_layer("transforms").set_solution(solver)
    scores = _build_validator(model, dataset.build_validation_set(), MSE())()
    run.history.append([training.steps, loss, *scores])
    run.save_model(model)
    run.save_history()


def _create_optimizer(training: Training) -> keras.optimizers.Optimizer:
    schedule = Trapezoid(training.learning_rate, training.steps)
    options = {"weight_decay": training.weight_decay or None, "global_clipnorm": 1.0}
    if training.optimizer == "adam":
        return keras.optimizers.Adam(schedule, **options)
    return KernelMuon(schedule, "bfloat16" if training.bfloat16 else "float32", **options)


def _create_initial_model(run: RunDirectory, previous_model_path: Path | None) -> keras.Model:
    """Build the model, and initialize its weights unless a checkpoint will overwrite them."""
    training = run.recipe.training
    keras.utils.set_random_seed(training.seed)
    model = ConfiguredModel(run.recipe.model)
    if run.checkpoint:
        return model
    if start_from := previous_model_path or training.start_from:
        copy_weights(load_model(start_from), model)
    elif training.initialisation == "detail":
        initialize_detail_transfer(model, training.seed)
    return model


def _create_training_model(eval_model: keras.Model, run: RunDirectory) -> keras.Model:
    """Return a compiled copy of `eval_model`, restored from the checkpoint if there is one.

    Quantization-aware training modifies `eval_model` too.
    """
    training = run.recipe.training
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if training.bfloat16 else previous_policy)
    try:
        model = ConfiguredModel(eval_model.config)
    finally:
        keras.config.set_dtype_policy(previous_policy)
    model.set_weights(eval_model.get_weights())
    model.compile(_create_optimizer(training), LOSSES[training.loss](), jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    if run.checkpoint:
        run.checkpoint.restore_model(model)
    if training.quantization_aware:
        enable_fake_quantization(model)
        enable_fake_quantization(eval_model)
    return model


def _train_phase(
    run: RunDirectory,
    data_directory: Path,
    strategy: tf.distribute.Strategy,
    previous_model_path: Path | None,
) -> None:
    """Train by gradient descent from `run.step` to the recipe's last step."""
    recipe, training, device_count = run.recipe, run.recipe.training, strategy.num_replicas_in_sync
    if training.batch_size % device_count:
        raise InputError(
            f"batch_size must be a multiple of the {device_count} devices; "
            f"got {training.batch_size}"
        )
    dataset = patch_source(
        recipe.model, recipe.sources, recipe.variation, training.patch_size, data_directory
    )
    run.set_data_digest(dataset.digest)
    eval_model = _create_initial_model(run, previous_model_path)
    with strategy.scope():
        model = _create_training_model(eval_model, run)
    validator = _build_validator(eval_model, dataset.build_validation_set(), model.loss)

    def build_shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shard = context.input_pipeline_id, context.num_input_pipelines
        shard_batches = batches(dataset.sample, training.batch_size, training.seed, run.step, shard)
        replica_batch_size = training.batch_size // device_count
        return shard_batches.map(model.loss.label).rebatch(replica_batch_size, drop_remainder=True)

    steps_per_epoch = min(training.validate_every, training.steps)
    completed_epochs = max(len(run.history) - 1, 0)
    is_cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    fit = partial(_fit_multi_worker, model) if is_cluster else partial(model.fit, shuffle=False)
    fit(
        strategy.distribute_datasets_from_function(build_shard),
        callbacks=[_CheckpointCallback(run, eval_model, validator)],
        steps_per_epoch=steps_per_epoch,
        initial_epoch=completed_epochs,
        epochs=completed_epochs + len(range(run.step, training.steps, steps_per_epoch)),
        verbose=1 if sys.stdout.isatty() else 2,
    )


def train(
    recipe: Recipe,
    data_directory: Path,
    output_directory: Path,
    strategy: tf.distribute.Strategy | None = None,
) -> RunDirectory:
    """Train a model, or resume training if `output_directory` contains a checkpoint.

    Args:
        recipe: The run's configuration. Its phases train first, in subdirectories `phase-N`.
        data_directory: The directory that each source's `folder` is relative to.
        output_directory: Receives the checkpoint, the history, and `model.keras` for inference.
        strategy: The distribution strategy; by default `create_default_strategy()`.

    Returns:
        The completed run, with its history.

    Raises:
        InputError: If the images are unusable, `output_directory` belongs to a different run, or
            the loss is not finite.
    """
    strategy, previous_model_path = strategy or create_default_strategy(), None
    run = RunDirectory(output_directory, recipe, _is_chief(strategy))
    for phase_number, phase in enumerate(() if run.checkpoint else recipe.phases, 1):
        phase_run = RunDirectory(output_directory / f"phase-{phase_number}", phase, run.is_chief)
        _train_phase(phase_run, data_directory, strategy, previous_model_path)
        previous_model_path = phase_run.model_path
    if recipe.model.trainer:
        resolve_name(recipe.model.trainer)(run, data_directory)
    else:
        _train_phase(run, data_directory, strategy, previous_model_path)
    return run
