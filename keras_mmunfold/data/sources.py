"""Sources of clean samples: their recipe table, their samplers, and primitives for synthesis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import cv2
import msgspec
import numpy as np
import tensorflow as tf

from keras_mmunfold.data.augmentation import StatelessRng
from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.image.resampling import ensure_channel_axis, to_rgb
from keras_mmunfold.image.values import normalize_pixels

# One scene's clean images by name, including "truth". Each has shape (height, width, channels),
# and is either float or uint8, where 255 represents 1.
Sample = dict[str, Any]
Sampler = Callable[[StatelessRng], Sample]
Rng = np.random.Generator
Photos = Sequence[np.ndarray]

_MIN_VALIDATION_STRIDE = 7  # In items.
_MAX_VALIDATION_COUNT = 8  # In items.


@dataclass(frozen=True)
class Source:
    """One `[[sources]]` table of a recipe.

    Attributes:
        folder: The directory of the images, relative to the data directory.
        kind: "pairs" for registered pairs or fusion scenes, "triples" for real pairs with a ground
            truth in `truth/`, "photos" for photographs to synthesize samples from, or "rendered"
            for photographs that texture layered depth scenes.
        weight: The sampling weight, relative to the other sources.
        zooms: The resize factors at which each pair is used.
        border: The number of pixels to crop from each edge.
        exclude: Filename stems. A scene that contains one of these files is skipped.
        target_pattern: A glob pattern for the targets; see `io.discovery.find_pairs`.
        guide_pattern: The corresponding pattern for the guides.

    Raises:
        InputError: If `kind` is unknown, or `weight`, `border` or a zoom is out of range.
    """

    folder: str = "."
    kind: str = "pairs"
    weight: float = 1.0
    zooms: tuple[float, ...] = (1.0,)
    border: int = 0
    exclude: tuple[str, ...] = ()
    target_pattern: str | None = None
    guide_pattern: str | None = None

    def __post_init__(self) -> None:
        check_choice("source kind", self.kind, ("pairs", "triples", "photos", "rendered"))
        check_range("weight", self.weight, 1e-6)
        check_range("border", self.border, 0)
        check_range("min(zooms)", min(self.zooms, default=0), 0.05)


def convert_table[Table](table_class: type[Table], table: Any, table_name: str) -> Table:
    """Validate a table of settings, and convert it to a dataclass.

    Args:
        table_class: The dataclass.
        table: A dictionary of its fields.
        table_name: The table's name in error messages.

    Returns:
        An instance of `table_class`.

    Raises:
        InputError: If a key is unknown, or a value is invalid.
    """
    valid_keys = [entry.name for entry in fields(table_class)]  # type: ignore[arg-type]
    try:
        for key in msgspec.convert(table, dict[str, Any]):
            check_choice("key", key, valid_keys)
        return msgspec.convert(table, table_class)
    except ValueError as error:
        raise InputError(f"in [{table_name}], {str(error).replace('`$.', '`')}") from error


def split_train_validation[Item](items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Hold out every seventh item for validation, with a larger stride to keep at most eight.

    Args:
        items: At least one item, in a deterministic order.

    Returns:
        The training items and the validation items. A single item is in both lists.
    """
    if len(items) == 1:
        return list(items), list(items)
    stride = max(_MIN_VALIDATION_STRIDE, -(-len(items) // _MAX_VALIDATION_COUNT))
    validation_indices = range(min(3, len(items) - 1), len(items), stride)
    training_items = [item for index, item in enumerate(items) if index not in validation_indices]
    return training_items, [items[index] for index in validation_indices]


def _zoom_image(image: np.ndarray, zoom: float) -> np.ndarray:
    size = max(round(image.shape[1] * zoom), 1), max(round(image.shape[0] * zoom), 1)
    return ensure_channel_axis(cv2.resize(image, size, interpolation=cv2.INTER_AREA))


def _build_image_lookup(images: Sequence[np.ndarray]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Store images of different sizes in a tensor list, which a graph indexes without copying."""
    channel_counts = {image.shape[-1] for image in images}
    spec = {"element_shape": [-1, -1, channel_counts.pop() if len(channel_counts) == 1 else -1]}
    spec["element_dtype"] = tf.as_dtype(images[0].dtype)
    with tf.device("CPU"):
        handle = tf.raw_ops.EmptyTensorList(max_num_elements=-1, **spec)
        for image in images:
            handle = tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=image)
    return lambda index: tf.raw_ops.TensorListGetItem(input_handle=handle, index=index, **spec)


def build_in_memory_sampler(samples: Sequence[Sample], source: Source, patch_size: int) -> Sampler:
    """Build a sampler over every combination of sample and zoom that can contain a patch.

    Args:
        samples: The training samples, as arrays.
        source: Supplies the zooms, and the directory name for error messages.
        patch_size: The minimum height and width after zooming, in pixels.

    Returns:
        A function that draws one zoomed sample uniformly, using only TensorFlow ops.

    Raises:
        InputError: If `patch_size` exceeds the size of every zoomed sample.
    """
    candidates = [
        (sample, zoom)
        for sample in samples
        for zoom in source.zooms
        if round(min(sample["truth"].shape[:2]) * zoom) >= patch_size
    ]
    if not (candidate_count := len(candidates)):
        raise InputError(
            f"patch_size={patch_size} exceeds the size of every image in {source.folder!r}; "
            "lower patch_size"
        )
    lookups = {
        name: _build_image_lookup([_zoom_image(sample[name], zoom) for sample, zoom in candidates])
        for name in samples[0]
    }

    def draw_sample(rng: StatelessRng) -> Sample:
        index = rng.integers(candidate_count)
        return {name: get_image(index) for name, get_image in lookups.items()}

    return draw_sample


def build_synthetic_sampler(generate_sample: Callable[[int], Sample]) -> Sampler:
    """Wrap a NumPy sample generator for use in a TensorFlow graph.

    Args:
        generate_sample: A deterministic function from an integer seed to a sample of arrays.

    Returns:
        A function that generates one sample from a random seed.
    """
    template = generate_sample(0)
    dtypes = [image.dtype for image in template.values()]
    # More than three channels represent frames or bands, whose count may vary between samples.
    shapes = {
        name: (None, None, image.shape[-1] if image.shape[-1] <= 3 else None)
        for name, image in template.items()
    }

    def draw_sample(rng: StatelessRng) -> Sample:
        seed = rng.integers(2**31 - 1)
        images = tf.numpy_function(
            lambda value: [*generate_sample(int(value)).values()], [seed], dtypes, False
        )
        return {
            name: tf.ensure_shape(images[index], shapes[name])
            for index, name in enumerate(template)
        }

    return draw_sample


def draw_smooth_field(
    shape: Sequence[int], knot_count: int, rng: Rng, channel_count: int = 1
) -> np.ndarray:
    """Draw a smooth random field of approximately unit variance.

    Args:
        shape: The output's height and width. Further entries are ignored.
        knot_count: The number of independent values along each axis.
        rng: The sample's generator.
        channel_count: The number of independent fields.

    Returns:
        A float32 array of shape (height, width, channel_count).
    """
    knots = rng.standard_normal((knot_count, knot_count, channel_count), np.float32)
    field = cv2.resize(knots, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
    return ensure_channel_axis(field)


def draw_random_crop(photos: Photos, size: int, rng: Rng, zoom: float = 1.0) -> np.ndarray:
    """Draw a square crop from a random photograph.

    Args:
        photos: Images of shape (height, width, channels).
        size: The output's height and width, in pixels.
        rng: The sample's generator.
        zoom: The magnification. It is increased if the photograph is too small for the crop.

    Returns:
        A normalized float32 RGB array of shape (size, size, 3).
    """
    image = photos[int(rng.integers(len(photos)))]
    crop_size = max(min(round(size / zoom), *image.shape[:2]), 1)
    top, left = (rng.integers(length - crop_size + 1) for length in image.shape[:2])
    crop = to_rgb(normalize_pixels(image[top : top + crop_size, left : left + crop_size]))
    interpolation = cv2.INTER_AREA if crop_size > size else cv2.INTER_LINEAR
    return cv2.resize(crop, (size, size), interpolation=interpolation)


def draw_silhouette(size: int, rng: Rng) -> np.ndarray:
    """Draw a random shape: line segments, or a polygon or blob that may be perforated.

    Args:
        size: The output's height and width, in pixels.
        rng: The sample's generator.

    Returns:
        A uint8 mask of shape (size, size): 255 inside the shape and 0 outside.
    """
    mask = np.zeros((size, size), np.uint8)
    center, radius = rng.uniform(0, size, 2), size * np.exp(rng.uniform(-3.2, -0.9))
    shape_selector = rng.random()
    if shape_selector < 0.2:  # Nearly parallel line segments.
        mean_angle = rng.uniform(0, np.pi)
        for _ in range(rng.integers(1, 5)):
            angle = mean_angle + rng.normal(0, 0.3)
            half_segment = 2 * radius * np.array([np.cos(angle), np.sin(angle)])
            midpoint = center + rng.normal(0, 0.4 * radius, 2)
            endpoints = np.asarray([midpoint - half_segment, midpoint + half_segment], np.int32)
            thickness = int(size * np.exp(rng.uniform(-5.3, -3.3))) + 1
            cv2.polylines(mask, [endpoints], False, 255, thickness)
        return mask
    if shape_selector < 0.55:  # A polygon.
        vertex_count = rng.integers(3, 7)
        positions = np.arange(vertex_count) + rng.uniform(-0.3, 0.3, vertex_count)
        angles, radii = positions * 2 * np.pi / vertex_count, np.ones(vertex_count)
    else:  # A blob whose log-radius is a random Fourier series.
        angles, orders = np.linspace(0, 2 * np.pi, 200), np.arange(2, 16)[:, None]
        phases = rng.uniform(0, 7, orders.shape)
        harmonics = np.cos(orders * angles + phases) * rng.normal(size=orders.shape)
        radii = np.exp(rng.uniform(0, 0.7) * (harmonics / orders ** rng.uniform(1, 2)).sum(axis=0))
    rotation = float(rng.choice([np.pi / 4, rng.uniform(0, np.pi)], p=[0.3, 0.7]))
    points = np.stack([np.cos(angles + rotation), np.sin(angles + rotation)], 1) * radii[:, None]
    distortion = np.eye(2) + rng.normal(0, 0.3) * np.diag([1, -1]) + rng.normal(0, 0.15, (2, 2))
    cv2.fillPoly(mask, [np.int32(center + radius * (points @ distortion))], 255)
    if rng.random() < 0.2:
        field = draw_smooth_field(mask.shape, int(rng.integers(8, 30)), rng)[..., 0]
        mask[field > rng.uniform(0, 1)] = 0
    return mask
