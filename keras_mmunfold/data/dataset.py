"""Base classes that turn a recipe's sources into training and validation examples."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import tensorflow as tf

from keras_mmunfold import tasks
from keras_mmunfold.data.augmentation import (
    StatelessRng,
    Variation,
    compute_tensor_luminance,
    random_crop_dihedral,
)
from keras_mmunfold.data.sources import (
    Photos,
    Rng,
    Sample,
    Sampler,
    Source,
    build_in_memory_sampler,
    build_synthetic_sampler,
    split_train_validation,
)
from keras_mmunfold.errors import InputError, check_choice
from keras_mmunfold.estimation.inputs import Guide, Target
from keras_mmunfold.image.grid import Grid, get_full_window, has_same_aspect_ratio, sample_nearest
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage, check_same_size
from keras_mmunfold.image.resampling import to_rgb
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.io.conversions import infer_band_axes
from keras_mmunfold.io.discovery import (
    find_pairs,
    find_scenes,
    get_single_match,
    group_by_name,
    list_images,
    normalize_filename,
)
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.models import ModelConfig
from keras_mmunfold.tasks.upscaling import UPSAMPLED_TARGET_RATIO, Upscaling

# A model's inputs by name, the ground truth as "truth", and optionally a valid mask as "known".
Example = dict[str, Any]
Renderer = Callable[[Photos, int, Rng], Sample]  # Takes photographs, a size and a generator.

_MAX_VALIDATION_SIZE = 448  # The height and width of a pair's central validation crop, in pixels.
_MAX_VALIDATION_BAND_COUNT = 8  # Per held-out scene.
_SYNTHETIC_VALIDATION_COUNT = 8  # Samples per source of photographs.
_SYNTHETIC_VALIDATION_SIZE = 288  # Their minimum height and width, in pixels.


def find_triples(directory: Path, source: Source) -> list[list[Path]]:
    """Match each pair of a source with the file in `truth/` that has its target's stem.

    Args:
        directory: The source's directory.
        source: Supplies the filename patterns of the targets and the guides.

    Returns:
        `[target, ground_truth, guide]` for each pair that has a ground truth.
    """
    groups = group_by_name(directory, "truth/*")
    truths = {normalize_filename(name): paths for name, paths in groups.items()}
    return [
        [pair.target, get_single_match(matches, "ground truth", pair.target), pair.guide]
        for pair in find_pairs(directory, source.target_pattern, source.guide_pattern)
        if (matches := truths.get(normalize_filename(pair.target.stem)))
    ]


class PatchDataset(ABC):
    """Loads sources into memory once, and builds examples from them with TensorFlow ops.

    The hooks `find_files`, `read_sample` and `synthesize_sample` use NumPy. `crop_patch`,
    `make_example` and `make_validation_examples` use TensorFlow, and an `if` in them may test a
    tensor. Inputs that the network does not take are dropped from an example. If any image has
    nodata pixels, every example has "known", which is 0 at the pixels that the loss must ignore.

    Args:
        config: The model's configuration.
        sources: The image directories, with their sampling weights.
        variation: The augmentation settings. They are converted to the class of
            `default_augmentation`.
        patch_size: The patch's height and width, in output pixels.
        data_directory: The directory that each source's `folder` is relative to.

    Attributes:
        default_augmentation: The settings for fine-tuning. They keep a model that is tuned on
            clean images robust to real sensors.
        min_patch_size: The minimum patch size for fine-tuning, in pixels.
        input_names: The names of the network's required and optional inputs.
        alignment: Every crop starts at a multiple of this, in pixels.
        digest: A SHA-256 digest of the files' contents, independent of their location.

    Raises:
        InputError: If a source has no usable images, or the task does not support its `kind`.
    """

    default_augmentation: ClassVar[Variation] = Variation()
    min_patch_size: ClassVar[int] = 96
    alignment = 1

    def __init__(
        self,
        config: ModelConfig,
        sources: Sequence[Source],
        variation: Any,
        patch_size: int,
        data_directory: Path,
    ) -> None:
        self.config, self.task, self.manifest = config, tasks.find(config.task), config.manifest
        self.scale, self.patch_size, self.sources = config.scale, patch_size, sources
        self.variation = type(self.default_augmentation)(**asdict(variation))
        self.input_names = *self.manifest.inputs, *config.optional_inputs
        self._hash, self._has_nodata = hashlib.sha256(), False
        splits = []
        for source in sources:
            load_source = (
                self._load_scenes if source.kind in ("pairs", "triples") else self._load_photos
            )
            splits.append(load_source(Path(data_directory) / source.folder, source))
        self._samplers, self._validation_samples = zip(*splits, strict=True)
        self.digest = self._hash.hexdigest()

    @classmethod
    def supports_triples(cls, config: ModelConfig) -> bool:
        """Test whether `TripleDataset` can replace this class.

        Args:
            config: The model's configuration.

        Returns:
            False, unless the network takes a target without nodata and a guide.
        """
        return False

    @abstractmethod
    def find_files(self, directory: Path, source: Source) -> list[Sequence[Path]]:
        """List the files of a source of kind "pairs".

        Args:
            directory: The source's directory.
            source: Supplies the filename patterns.

        Returns:
            The paths of each sample. Samples with the same last path belong to one scene, and are
            held out together.
        """

    @abstractmethod
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        """Read one sample.

        Args:
            paths: One entry of `find_files`.
            border: The number of pixels to crop from each edge.

        Returns:
            Normalized arrays of shape (height, width, channels), by name.

        Raises:
            InputError: If a file is unreadable, or the images have incompatible sizes.
        """

    @abstractmethod
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        """Augment and degrade a clean patch.

        Args:
            patch: Float32 tensors of shape (patch_size, patch_size, channels), by name.
            rng: The example's generator.

        Returns:
            The network's inputs, and its expected output as "truth".
        """

    def synthesize_sample(self, photos: Photos, size: int, rng: Rng) -> Sample:
        """Synthesize a sample for a source of kind "photos".

        Args:
            photos: The source's photographs.
            size: The sample's height and width, in pixels.
            rng: The sample's generator.

        Returns:
            Float32 arrays of shape (size, size, channels), by name.

        Raises:
            InputError: If the task does not support synthesis, which is the default.
        """
        raise InputError(
            f"{self.task.name} samples cannot be synthesized from photos; use source kind 'pairs'"
        )

    def get_renderer(self, source_kind: str) -> Renderer:
        """Select the function that synthesizes samples from photographs.

        Args:
            source_kind: The source's `kind`.

        Returns:
            A function with the signature of `synthesize_sample`.

        Raises:
            InputError: If the task does not support `source_kind`.
        """
        check_choice(f"{self.task.name} source kind", source_kind, ("pairs", "photos"))
        return self.synthesize_sample

    def build_sample_generator(self, photos: Photos, render: Renderer) -> Callable[[int], Sample]:
        """Bind a renderer to the training photographs.

        Args:
            photos: The training split of the photographs.
            render: The result of `get_renderer`.

        Returns:
            A deterministic function from a seed to a sample of at least `patch_size` pixels.
        """
        return lambda seed: render(photos, self.patch_size, np.random.default_rng(seed))

    def crop_patch(self, sample: Sample, rng: StatelessRng) -> Sample:
        """Crop a random training patch.

        Args:
            sample: A training sample, as tensors.
            rng: The example's generator.

        Returns:
            Float32 tensors of shape (patch_size, patch_size, channels), by name.
        """
        return random_crop_dihedral(sample, self.patch_size, rng, self.alignment)

    def crop_for_validation(self, sample: Sample) -> Sample:
        """Select the region of a held-out sample to validate on.

        Args:
            sample: A held-out sample, as arrays.

        Returns:
            The cropped arrays; by default the entire sample.
        """
        return sample

    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        """Build the validation examples of one held-out sample.

        Args:
            sample: The result of `crop_for_validation`, as float32 tensors.
            rng: A generator with a fixed seed.

        Returns:
            One or more examples.
        """
        return [self.make_example(sample, rng)]

    def mask_and_crop_border(self, sample: Sample, nodata_mask: np.ndarray, border: int) -> Sample:
        """Add the valid mask to a sample, and crop its border.

        Args:
            sample: Arrays of shape (height, width, channels), by name.
            nodata_mask: The nodata masks of all images, concatenated along the channel axis.
            border: The number of pixels to crop from each edge.

        Returns:
            The cropped arrays and "known": uint8, 255 where every image is valid and 0 elsewhere.
        """
        valid_mask = np.where(nodata_mask.any(axis=-1, keepdims=True), 0, 255).astype(np.uint8)
        interior = slice(border, -border or None)
        images = sample | {"known": valid_mask}
        return {name: image[interior, interior] for name, image in images.items()}

    def sample(self, rng: StatelessRng) -> Example:
        """Draw one training example from a source that is selected by weight.

        Args:
            rng: The example's generator.

        Returns:
            Unbatched float32 tensors, by name.
        """
        source_index = rng.choice([source.weight for source in self.sources])
        branches = [
            lambda sampler=sampler: self._draw_patch(sampler, rng) for sampler in self._samplers
        ]
        patch = tf.switch_case(source_index, branches)
        return self._select_keys(self.make_example(patch, rng), patch)

    def take(self, count: int, seed: int = 0) -> list[Example]:
        """Compute the first training examples, as `tf.data.Dataset.take` does.

        Args:
            count: The number of examples.
            seed: The seed of the training run.

        Returns:
            Unbatched examples, as arrays.
        """
        indices = tf.data.Dataset.range(count)
        examples = indices.map(lambda index: self.sample(StatelessRng(index, seed)))
        return list(examples.as_numpy_iterator())

    def build_validation_set(self) -> list[list[Example]]:
        """Build the deterministic validation examples from the held-out samples.

        Returns:
            For each source, a list of unbatched examples, as arrays.
        """
        to_float = partial(tf.image.convert_image_dtype, dtype=tf.float32)

        def build_examples(index: int, sample: Sample) -> list[Example]:
            crop = tf.nest.map_structure(to_float, self.crop_for_validation(sample))
            crop = self._with_valid_mask(crop)
            examples = [
                self._select_keys(example, crop)
                for example in self.make_validation_examples(crop, StatelessRng(index))
            ]
            return tf.nest.map_structure(np.asarray, examples)

        return [
            [
                example
                for index, sample in enumerate(samples)
                for example in build_examples(index, sample)
            ]
            for samples in self._validation_samples
        ]

    def _draw_patch(self, sampler: Sampler, rng: StatelessRng) -> Sample:
        return self._with_valid_mask(self.crop_patch(sampler(rng), rng))

    def _with_valid_mask(self, sample: Sample) -> Sample:
        return {"known": tf.ones((*sample["truth"].shape[:2], 1))} | sample

    def _select_keys(self, example: Example, sample: Sample) -> Example:
        """Keep the network's inputs and "truth", and add "known" if any image has nodata."""
        selected = {name: example[name] for name in (*self.input_names, "truth") if name in example}
        return selected | {"known": sample["known"][..., 0]} if self._has_nodata else selected

    def _hash_files(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with path.open("rb") as file:
                self._hash.update(hashlib.file_digest(file, "sha256").digest())

    def _load_photos(self, directory: Path, source: Source) -> tuple[Sampler, list[Sample]]:
        """Return the training sampler and the validation samples of a source of photographs."""
        paths = [path for path in list_images(directory) if path.stem not in source.exclude]
        self._hash_files(paths)
        training_photos, validation_photos = split_train_validation(
            [
                inpaint_nodata(image.pixels, image.get_nodata_mask())
                for image in map(read_image, paths)
            ]
        )
        size = max(_SYNTHETIC_VALIDATION_SIZE, self.patch_size)
        render = self.get_renderer(source.kind)
        validation_samples = [
            render(validation_photos, size, np.random.default_rng([1, index]))
            for index in range(_SYNTHETIC_VALIDATION_COUNT)
        ]
        generate_sample = self.build_sample_generator(training_photos, render)
        return build_synthetic_sampler(generate_sample), validation_samples

    def _load_scenes(self, directory: Path, source: Source) -> tuple[Sampler, list[Sample]]:
        """Return the training sampler and the validation samples of a source of kind "pairs"."""
        scenes: dict[Path, list[Sample]] = {}  # A scene has one sample per band.
        for paths in self.find_files(directory, source):
            if any(path.stem in source.exclude for path in paths):
                continue
            self._hash_files(paths)
            sample = self.read_sample(paths, source.border)
            self._has_nodata |= not np.all(sample.get("known", True))
            if np.any(sample.get("known", True)):
                scenes.setdefault(paths[-1], []).append(sample)
        if not scenes:
            raise InputError(f"the images in {directory} contain no valid pixels")
        training_scenes, validation_scenes = split_train_validation(list(scenes.values()))
        min_height = self.patch_size / max(source.zooms)

        def get_split_row(height: int) -> int:
            return height * 3 // 4 // self.alignment * self.alignment

        if len(scenes) == 1 and get_split_row(len(sample["truth"])) >= min_height:
            # With a single scene, hold out the last quarter of its rows.
            (bands,) = scenes.values()
            training_scenes, validation_scenes = [[]], [[]]
            for band in bands:
                row = get_split_row(len(band["truth"]))
                training_scenes[0].append({name: image[:row] for name, image in band.items()})
                validation_scenes[0].append({name: image[row:] for name, image in band.items()})
        validation_samples = [
            band
            for bands in validation_scenes
            for band in bands[:: -(-len(bands) // _MAX_VALIDATION_BAND_COUNT)]
        ]
        training_samples = [band for bands in training_scenes for band in bands]
        sampler = build_in_memory_sampler(training_samples, source, self.patch_size)
        return sampler, validation_samples


class PairDataset(PatchDataset):
    """The base class for restoration tasks.

    A sample has "truth" and an RGB "guide". An example adds the degraded "target".
    """

    @classmethod
    @override
    def supports_triples(cls, config: ModelConfig) -> bool:
        return True

    @override
    def find_files(self, directory: Path, source: Source) -> list[Sequence[Path]]:
        pairs = find_pairs(directory, source.target_pattern, source.guide_pattern)
        return [(pair.target, pair.guide) for pair in pairs]

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        target, guide = infer_band_axes(*map(read_image, paths))
        check_same_size(target, guide)
        nodata_mask = self.task.get_nodata_mask(target)
        ground_truth = inpaint_nodata(target.pixels, nodata_mask)
        ground_truth = self.task.estimate_value_range(ground_truth, self.manifest).normalize(
            ground_truth
        )
        sample = {"truth": ground_truth, "guide": Guide(guide).read_all()}
        return self.mask_and_crop_border(
            sample, np.dstack([nodata_mask, guide.get_nodata_mask()]), border
        )

    def jitter_colors(
        self, ground_truth: tf.Tensor, guide: tf.Tensor, rng: StatelessRng
    ) -> tuple[tf.Tensor, ...]:
        """Apply the photometric augmentation that `Variation.relit` enables.

        Args:
            ground_truth: The clean target, of shape (height, width, channels).
            guide: The guide, of shape (height, width, 3).
            rng: The example's generator.

        Returns:
            The augmented ground truth and guide, with unchanged shapes.
        """
        return ground_truth * rng.uniform(0.7, 1.4), guide * rng.uniform(0.7, 1)

    def degrade(self, sample: Sample, variation: Variation, rng: StatelessRng) -> Example:
        """Simulate the sensor's measurement of a clean sample.

        Args:
            sample: "truth" and "guide", as float32 tensors of one height and width.
            variation: The augmentation settings to apply.
            rng: The example's generator.

        Returns:
            "target", downsampled by `scale`; "guide"; "truth"; and "sigma", the noise's standard
            deviation, of shape (1, 1, 1).
        """
        ground_truth, guide = sample["truth"], variation.augment_guide(sample["guide"], rng)
        target = variation.downsample_target(ground_truth, self.scale, rng)
        target, sigma = variation.add_noise(target, rng)
        return {
            "target": variation.add_nodata(target, guide, rng),
            "guide": guide,
            "sigma": sigma[None, None, None],
            "truth": ground_truth,
        }

    @override
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        ground_truth, guide = patch["truth"], patch["guide"]
        if rng.bernoulli(self.variation.relit):
            ground_truth, guide = self.jitter_colors(ground_truth, guide, rng)
        return self.degrade(patch | {"truth": ground_truth, "guide": guide}, self.variation, rng)

    def make_baseline_augmentation(self) -> Variation:
        """Build the settings of each held-out sample's first validation example.

        The second validation example uses the training settings.

        Returns:
            Settings that describe a fixed sensor; by default noise-free bicubic downsampling.
        """
        return type(self.variation)()

    @override
    def crop_for_validation(self, sample: Sample) -> Sample:
        def get_central_slice(length: int) -> slice:
            size = min(length, _MAX_VALIDATION_SIZE)
            start = (length - size) // 2 // self.alignment * self.alignment
            return slice(start, start + size - size % self.scale)

        rows, columns = map(get_central_slice, sample["truth"].shape[:2])
        return {name: image[rows, columns] for name, image in sample.items()}

    @override
    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        variations = self.make_baseline_augmentation(), self.variation
        return [self.degrade(sample, variation, rng) for variation in variations]


class UpscalingDataset(PairDataset):
    """The base class for guided super-resolution. A one-band network gets one band per example.

    Attributes:
        inversion_probability: The probability that color jitter also inverts the band.
    """

    inversion_probability: ClassVar[float] = 0.1

    @override
    def crop_patch(self, sample: Sample, rng: StatelessRng) -> Sample:
        """Take a random band from the crop, out of two, that has the higher total variation.

        Flat patches provide little training signal.
        """
        first, second = super().crop_patch(sample, rng), super().crop_patch(sample, rng)
        activities = [tf.image.total_variation(crop["truth"][::4, ::4]) for crop in (first, second)]
        patch = first if activities[0] >= activities[1] else second
        return self._select_band(patch, rng.integers(tf.shape(patch["truth"])[-1]))

    def _select_band(self, sample: Sample, band_index: Any) -> Sample:
        if self.config.bands[0] > 1:
            return sample
        names = [name for name in ("truth", "target") if name in sample]
        return sample | {name: tf.gather(sample[name], [band_index], axis=2) for name in names}

    @override
    def jitter_colors(
        self, ground_truth: tf.Tensor, guide: tf.Tensor, rng: StatelessRng
    ) -> tuple[tf.Tensor, ...]:
        band = 1 - ground_truth if rng.bernoulli(self.inversion_probability) else ground_truth
        return super().jitter_colors(band, guide, rng)

    @override
    def crop_for_validation(self, sample: Sample) -> Sample:
        return self._select_band(super().crop_for_validation(sample), 0)


class MultibandDataset(UpscalingDataset):
    """Pairs with all their bands, normalized by the same code as in inference.

    A guide that is larger than its target is downsampled to the target's size (Wald's protocol).
    """

    default_augmentation = Variation(box=0.05, blurred=0.5, noisy=0.15, shifted=0.08, relit=0.5)
    inversion_probability = 0.0

    def _normalize_pair(self, target: RasterImage, guide: RasterImage) -> tuple[Target, Guide]:
        if not has_same_aspect_ratio(target.size, guide.size) or guide.size < target.size:
            raise InputError(
                f"{guide.name} is {guide.dimensions} but {target.name} is {target.dimensions}; "
                "a guide must have its target's aspect ratio, and be at least as large"
            )
        if isinstance(self.task, Upscaling):
            return self.task.normalize_pair(target, guide, self.manifest)
        pixels = inpaint_nodata(target.pixels, target.get_nodata_mask())
        value_ranges = [self.task.estimate_value_range(pixels, self.manifest)] * pixels.shape[-1]
        return Target(target, value_ranges=value_ranges), Guide(guide)

    def _read_views(self, ground_truth: Target, guide: Guide) -> tuple[Sample, np.ndarray]:
        """Return the sample and its nodata mask, at the size of `ground_truth`."""
        window, guide = get_full_window(ground_truth.size), guide.with_size(ground_truth.size)
        read_guide = guide.read_bands if self.manifest.bands else guide.read
        nodata_mask = ground_truth.get_nodata_mask(ground_truth.image)
        if (valid_mask := guide.read_valid_mask(*window)) is not None:
            nodata_mask = np.dstack([nodata_mask, ~valid_mask])
        return {"truth": ground_truth[window], "guide": read_guide(*window)}, nodata_mask

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        views = self._normalize_pair(*infer_band_axes(*map(read_image, paths)))
        return self.mask_and_crop_border(*self._read_views(*views), border)

    @override
    def degrade(self, sample: Sample, variation: Variation, rng: StatelessRng) -> Example:
        if self.scale > 1:
            return super().degrade(sample, variation, rng)
        ground_truth = sample["truth"]
        samples = variation.downsample_target(ground_truth, UPSAMPLED_TARGET_RATIO, rng)
        example = super().degrade(sample | {"truth": samples}, replace(variation, blurred=0), rng)
        target = tf.image.resize(example["target"], ground_truth.shape[:2], "bicubic")
        return example | {"target": target, "truth": ground_truth}


class TripleDataset(MultibandDataset):
    """Real (target, guide, ground truth) triples, which are only cropped, flipped and transposed.

    A sample holds its target at the ground truth's size, with each pixel repeated `scale` times
    along both axes. The ground truth is normalized with the target's value ranges.
    """

    default_augmentation = Variation()

    @property
    def alignment(self) -> int:  # type: ignore[override]
        """The scale, so that a crop holds entire target pixels."""
        return self.scale

    @override
    def find_files(self, directory: Path, source: Source) -> list[Sequence[Path]]:
        if set(source.zooms) != {1} or source.border % self.scale:
            raise InputError(f"triples need zooms=[1] and a border divisible by {self.scale}")
        if not (triples := find_triples(directory, source)):
            raise InputError(f"no image in {directory / 'truth'} has the name of a target")
        return [*triples]

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        target_image, truth_image, guide_image = map(read_image, paths)
        truth_image, _ = infer_band_axes(truth_image, guide_image)
        target, guide = self._normalize_pair(*infer_band_axes(target_image, guide_image))
        is_upsampled = self.scale == 1 and bool(self.manifest.bands)
        size = guide.size if is_upsampled else Grid(target.size).scale_size(self.scale).size
        if truth_image.pixels.shape != (*size, target.shape[-1]):
            raise InputError(
                f"{truth_image.name} has shape {truth_image.pixels.shape}, but the model's output "
                f"for {target_image.name} has shape {(*size, target.shape[-1])}"
            )
        ground_truth = Target(truth_image, target.get_nodata_mask, value_ranges=target.value_ranges)
        sample, nodata_mask = self._read_views(ground_truth, guide)
        grid, pixels = Grid(target.size).with_size(size), target[get_full_window(target.size)]
        sample["target"] = grid.read_array(pixels) if is_upsampled else sample_nearest(pixels, grid)
        if self.config.bands[0] == 3:
            sample |= {name: to_rgb(sample[name]) for name in ("truth", "target")}
        target_mask = sample_nearest(target.get_nodata_mask(target.image), grid)
        return self.mask_and_crop_border(sample, np.dstack([nodata_mask, target_mask]), border)

    @override
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        return patch | {"target": patch["target"][:: self.scale, :: self.scale]}

    @override
    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        return [self.make_example(sample, rng)]


class StackDataset(PatchDataset):
    """The base class for focus and exposure fusion.

    A sample has "truth" and "frames": all RGB frames, sorted by increasing mean and concatenated
    along the channel axis. An example has two frames, "first" and "second", and their mean
    luminance, "context".

    Attributes:
        full_context_probability: The probability that "context" averages all frames of the stack.
    """

    full_context_probability: ClassVar[float] = 0.0
    min_patch_size = 128

    @override
    def find_files(self, directory: Path, source: Source) -> list[Sequence[Path]]:
        scenes = find_scenes(directory)
        return [[*filter(None, [scene.reference]), *scene.frames] for scene in scenes]

    @override
    def read_sample(self, paths: Sequence[Path], border: int) -> Sample:
        images = [read_image(path) for path in paths]
        for image in images:
            check_same_size(images[0], image)
        nodata_masks = [image.get_nodata_mask() for image in images]
        frames = [
            to_rgb(normalize_pixels(inpaint_nodata(image.pixels, nodata_mask)))
            for image, nodata_mask in zip(images, nodata_masks, strict=True)
        ]
        if paths[0].stem.lower() == "reference":
            ground_truth = frames.pop(0)
        else:
            ground_truth = self.estimate_ground_truth(frames, paths[0].parent)
        sample = {"truth": ground_truth, "frames": np.dstack(sorted(frames, key=np.mean))}
        return self.mask_and_crop_border(sample, np.dstack(nodata_masks), border)

    def estimate_ground_truth(self, frames: Sequence[np.ndarray], directory: Path) -> np.ndarray:
        """Compute a substitute for the ground truth of a scene that has no reference image.

        Args:
            frames: Normalized arrays of shape (height, width, 3).
            directory: The scene's directory, for error messages.

        Returns:
            An array of shape (height, width, 3), in [0, 1].

        Raises:
            InputError: If the task requires a reference image, which is the default.
        """
        raise InputError(f"{directory} needs a ground-truth image with the name 'reference'")

    def draw_frame_indices(self, frame_count: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        """Select the two frames of an example.

        Args:
            frame_count: The number of frames in the stack.
            rng: The example's generator.

        Returns:
            Two distinct indices, as an int32 tensor.
        """
        return rng.permutation(frame_count)[:2]

    def degrade_frames(self, clean: Example, rng: StatelessRng) -> Example:
        """Simulate camera artifacts. The default adds none.

        Args:
            clean: "first", "second" and "truth", each of shape (height, width, 3).
            rng: The example's generator.

        Returns:
            An example with the same keys and shapes.
        """
        return clean

    @override
    def make_example(self, patch: Sample, rng: StatelessRng) -> Example:
        indices = self.draw_frame_indices(tf.shape(patch["frames"])[-1] // 3, rng)
        return self._make_pair_example(patch, indices, self.full_context_probability, rng)

    @override
    def make_validation_examples(self, sample: Sample, rng: StatelessRng) -> list[Example]:
        last_index = sample["frames"].shape[-1] // 3 - 1
        return [self._make_pair_example(sample, [0, last_index], 0, rng)]

    def _make_pair_example(
        self, sample: Sample, indices: tf.Tensor, full_context_probability: float, rng: StatelessRng
    ) -> Example:
        size = sample["truth"].shape[:2]
        frames = tf.reshape(sample["frames"], (*size, -1, 3))
        first, second = tf.gather(frames, indices[0], axis=2), tf.gather(frames, indices[1], axis=2)
        clean = {"first": first, "second": second, "truth": tf.reshape(sample["truth"], (*size, 3))}
        example = self.degrade_frames(clean, rng)
        mean = (example["first"] + example["second"]) / 2
        if rng.bernoulli(full_context_probability):
            remaining_sum = tf.reduce_sum(frames, 2) - first - second
            mean = (2 * mean + remaining_sum) / tf.cast(tf.shape(frames)[2], tf.float32)
        return example | {"context": compute_tensor_luminance(mean)}
