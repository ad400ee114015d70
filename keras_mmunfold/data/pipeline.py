"""tf.data pipelines that crop, augment and degrade patches on the fly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import tensorflow as tf

from keras_mmunfold import tasks
from keras_mmunfold.data.augmentation import StatelessRng, Variation
from keras_mmunfold.data.dataset import Example, PatchDataset, TripleDataset, find_triples
from keras_mmunfold.data.sources import Source, convert_table
from keras_mmunfold.errors import InputError, check_choice
from keras_mmunfold.io.discovery import find_pairs
from keras_mmunfold.models import ModelConfig, configure_model
from keras_mmunfold.models.config import CustomConfig


def get_dataset_class(config: ModelConfig, sources: Sequence[Source] = ()) -> type[PatchDataset]:
    """Import the dataset class of a model's task.

    Args:
        config: The model's configuration.
        sources: The sources that the dataset will load.

    Returns:
        The `PatchDataset` subclass that the task names, or `TripleDataset` for triples.

    Raises:
        InputError: If the model does not support triples, or they are mixed with other kinds.
    """
    dataset_class = resolve_name(tasks.find(config.task).dataset)
    if "triples" not in (kinds := {source.kind for source in sources}):
        return dataset_class
    if len(kinds) > 1:
        raise InputError("sources of kind 'triples' cannot be mixed with other kinds")
    if not dataset_class.supports_triples(config):
        raise InputError(f"a {config.task} model of scale {config.scale} cannot train on triples")
    return TripleDataset


def patch_source(
    config: ModelConfig, sources: Sequence[Source], variation: Variation, size: int, data: Path
) -> PatchDataset:
    """Load sources into the dataset of a model's task.

    Args:
        config: The model's configuration.
        sources: The image directories, with their sampling weights.
        variation: The augmentation settings.
        size: The patch's height and width, in output pixels.
        data: The directory that each source's `folder` is relative to.

    Returns:
        A dataset whose `sample` method can be passed to `batches`.

    Raises:
        InputError: If `size` is not a multiple of the scale, a source has no usable images, or
            `variation` would degrade triples.
    """
    if size % config.scale:
        raise InputError(f"patch_size must be a multiple of the scale, {config.scale}; got {size}")
    dataset_class = get_dataset_class(config, sources)
    if dataset_class is TripleDataset:
        if asdict(variation) != asdict(type(variation)()):
            raise InputError("variation does not apply to triples, whose targets are real; omit it")
        variation = Variation()
    return dataset_class(config, sources, variation, size, data)


def pack_keras_batch(batch: Example) -> tuple[Any, ...]:
    """Convert a dictionary of batched tensors to the tuple that `keras.Model.fit` takes.

    Args:
        batch: The model's inputs, "truth" and optionally "known".

    Returns:
        `(inputs, ground_truth)`, followed by per-pixel sample weights if "known" is present.
    """
    inputs = {name: value for name, value in batch.items() if name not in ("truth", "known")}
    if "known" in batch:
        return inputs, batch["truth"], batch["known"]
    return inputs, batch["truth"]


def batches(
    sample: Callable[[StatelessRng], Example],
    batch_size: int,
    seed: int = 0,
    start: int = 0,
    shard: tuple[int, int] = (0, 1),
) -> tf.data.Dataset:
    """Build an infinite dataset of batches for `fit`.

    An example depends only on `seed` and its index, so a run resumes exactly.

    Args:
        sample: A function that builds one example, such as `PatchDataset.sample`.
        batch_size: The number of examples per step, summed over all shards.
        seed: The seed of the training run.
        start: The index of the first batch.
        shard: `(index, count)`. The shards partition the examples of every batch.

    Returns:
        A dataset of `pack_keras_batch` tuples, each of `batch_size // count` examples.
    """
    shard_index, shard_count = shard
    indices = tf.data.Dataset.counter(start * batch_size + shard_index, shard_count)
    examples = indices.map(
        lambda index: sample(StatelessRng(index, seed)), num_parallel_calls=tf.data.AUTOTUNE
    )
    shard_batches = examples.batch(batch_size // shard_count, drop_remainder=True)
    return shard_batches.map(pack_keras_batch).prefetch(4)


def detect_triples(config: ModelConfig, source: Source, data: Path) -> Source:
    """Change a source's kind from "pairs" to "triples" if every pair has a ground truth.

    Args:
        config: The model's configuration. It must support triples for the kind to change.
        source: The source.
        data: The directory that its `folder` is relative to.

    Returns:
        The source, or a copy with the new kind.
    """
    directory = data / source.folder
    is_candidate = source.kind == "pairs" and get_dataset_class(config).supports_triples(config)
    if not (is_candidate and (directory / "truth").is_dir()):
        return source
    pairs = find_pairs(directory, source.target_pattern, source.guide_pattern)
    is_complete = len(find_triples(directory, source)) == len(pairs)
    return replace(source, kind="triples") if is_complete else source


def _crop_for_model(example: Example, config: CustomConfig) -> Example:
    """Crop an example to a size that a custom model takes, since it may not pad its inputs."""
    size = example["truth"].shape[:2]
    height, width = config.fixed_size or (length - length % config.stride for length in size)
    if not (0 < height <= size[0] and 0 < width <= size[1]):
        raise InputError(f"a held-out image of {size[1]}x{size[0]} is too small for the model")
    return {
        name: image[: height // spacing, : width // spacing]
        for name, image in example.items()
        for spacing in [config.scale if name == "target" else 1]
    }


def _batch_validation_set(dataset: PatchDataset) -> tf.data.Dataset:
    """Return the validation examples in batches of one, because their sizes differ."""
    (examples,) = dataset.build_validation_set()
    if isinstance(dataset.config, CustomConfig):
        examples = [_crop_for_model(example, dataset.config) for example in examples]
    single_examples = map(tf.data.Dataset.from_tensors, examples)
    return reduce(tf.data.Dataset.concatenate, single_examples).batch(1).map(pack_keras_batch)


def from_folder(
    folder: str | PathLike[str],
    model: Any,
    batch_size: int = 4,
    patch_size: int = 96,
    variation: Variation | Mapping[str, Any] | None = None,
    seed: int = 0,
    subset: str = "training",
    **source: Any,
) -> tf.data.Dataset:
    """Build a dataset for `model.fit` from a directory of clean pairs, real triples or scenes.

    Scenes are held out for validation as in `mmunfold train`. If `truth/` holds a ground truth for
    every target, the default `kind` is "triples".

    Args:
        folder: The directory of the images.
        model: A model from `load_model` or `ConfiguredModel`, or any that `configure_model` takes.
            It determines the task, the scale and the band counts.
        batch_size: The number of examples per batch.
        patch_size: The patch's height and width, in output pixels.
        variation: The augmentation settings, or a recipe's `[variation]` table as a dictionary. By
            default, those of fine-tuning.
        seed: Determines the sequence of examples.
        subset: "training" for an infinite dataset of patches, or "validation" for a finite one of
            the held-out images, in batches of one.
        **source: Fields of `Source`, such as `kind` or `zooms`.

    Returns:
        A dataset of `(inputs, ground_truth)`. If any image has nodata pixels, a third element holds
        sample weights of shape (batch_size, patch_size, patch_size).

    Raises:
        InputError: If `patch_size` does not fit the model, an option is invalid, no image is
            usable, or the images' band counts are not the model's.
    """
    check_choice("subset", subset, ("training", "validation"))
    config, settings = configure_model(model).config, Source(**source)
    if isinstance(config, CustomConfig):
        if config.fixed_size not in (None, (patch_size, patch_size)):
            raise InputError(f"patch_size={patch_size}, but the model takes {config.fixed_size}")
        if patch_size % config.stride and not config.fixed_size:
            raise InputError(
                f"patch_size={patch_size} must be a multiple of the model's stride, {config.stride}"
            )
    if "kind" not in source:
        settings = detect_triples(config, settings, Path(folder))
    default_variation = get_dataset_class(config, [settings]).default_augmentation
    if isinstance(variation, Mapping):
        variation = convert_table(type(default_variation), dict(variation), "variation")
    dataset = patch_source(
        config, [settings], variation or default_variation, patch_size, Path(folder)
    )
    if subset == "validation":
        return _batch_validation_set(dataset)
    return batches(dataset.sample, batch_size, seed)
