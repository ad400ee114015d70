"""Exporting a SavedModel for TF Serving, with signatures for tensors, image files and stacks.

AutoGraph converts the `if` statements on tensors in this module to graph conditionals.
"""

import errno
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import imagecodecs
import keras
import numpy as np
import tensorflow as tf

from keras_mmunfold import tasks
from keras_mmunfold.constants import MAX_SERVED_PIXELS
from keras_mmunfold.data.sources import Source
from keras_mmunfold.errors import check_range
from keras_mmunfold.export.signature import (
    ExportValidator,
    Report,
    Signature,
    load_check_samples,
    trace_model,
)
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.io.atomic import check_writable, create_atomic_path
from keras_mmunfold.layers.resampling import Luminance
from keras_mmunfold.models.base import ConfiguredModel, ModelName, open_model
from keras_mmunfold.models.fusion import FrameScorer
from keras_mmunfold.tasks.fusion import Fusion

_TENSOR_SIGNATURE, _ENCODED_SIGNATURE = "serving_default", "serve_images"
_STACK_SIGNATURE = "fuse_frames"
_WARMUP_SIZE = 128  # The output height and width of the warm-up requests, in pixels.
# The bytes of the EXIF orientation entry that precede its value: little-endian, then big-endian.
_ORIENTATION_PREFIXES = (
    b"\x12\x01\x03\x00\x01\x00\x00\x00",
    b"\x01\x12\x00\x03\x00\x00\x00\x01\x00",
)


def _with_assertion(value: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Return `value` with a control dependency on an assertion of `condition`."""
    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return tf.identity(value)


def _is_png(data: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(data, 0, 4) == b"\x89PNG"


def _read_pixel_count(data: tf.Tensor) -> tf.Tensor:
    """Read the pixel count from the header of a PNG or JPEG file, without decoding it."""
    if _is_png(data):
        size = tf.io.decode_raw(tf.strings.substr(data, 16, 8), tf.int32, little_endian=False)
    else:
        size = tf.image.extract_jpeg_shape(data)[:2]
    return tf.reduce_prod(tf.cast(size, tf.int64))


def _read_exif_orientation(data: tf.Tensor) -> tf.Tensor:
    """Return the value of the file's first EXIF orientation entry, or 0 if it has none."""
    splits = [tf.strings.split(data, prefix, maxsplit=1) for prefix in _ORIENTATION_PREFIXES]
    offsets = [tf.strings.length(split[0]) for split in splits]
    tail = tf.strings.join([splits[0][-1] if offsets[0] < offsets[1] else splits[1][-1], b"\0"])
    value = tf.io.decode_raw(tf.strings.substr(tail, 0, 1), tf.uint8)[0]
    # The offsets are equal only if neither prefix occurs.
    return tf.cast(value, tf.int32) * tf.cast(offsets[0] != offsets[1], tf.int32)


def _apply_exif_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_orientation_in(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == values)

    if is_orientation_in(5, 6, 7, 8):
        image = tf.transpose(image, (1, 0, 2))
    if is_orientation_in(2, 3, 6, 7):
        image = tf.reverse(image, [1])
    if is_orientation_in(3, 4, 7, 8):
        image = tf.reverse(image, [0])
    return image


def _decode_image(data: tf.Tensor, name: str, max_pixels: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Decode an 8-bit or 16-bit PNG or a JPEG to floats in [0, 1], in its EXIF orientation.

    Returns:
        The 1 or 3 color bands, and 0 or 1 alpha bands.
    """
    is_supported = _is_png(data) | tf.io.is_jpeg(data)
    data = _with_assertion(data, is_supported, f"{name} is not a PNG or a JPEG")
    is_within_limit = _read_pixel_count(data) <= max_pixels
    data = _with_assertion(data, is_within_limit, f"{name} has over {max_pixels} pixels")
    if _is_png(data):  # With dtype uint16, the decoder multiplies 8-bit values by 257.
        image = tf.cast(tf.io.decode_png(data, 0, tf.uint16), tf.float32) / 65535
    else:
        image = tf.io.decode_jpeg(data, 0, dct_method="INTEGER_ACCURATE") / 255
    image = _apply_exif_orientation(image, _read_exif_orientation(data))
    color_count = tf.where(tf.shape(image)[-1] < 3, 1, 3)
    return image[..., :color_count], image[..., color_count:]


def _convert_bands(image: tf.Tensor, band_count: int | tf.Tensor) -> tf.Tensor:
    """Convert between gray and RGB. `band_count` is 1 or 3."""
    if tf.shape(image)[-1] > band_count:
        image = tf.image.rgb_to_grayscale(image)
    return tf.broadcast_to(image, tf.concat([tf.shape(image)[:2], [band_count]], 0))


def _append_alpha(image: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Resize `alpha` to `image` bilinearly. Transparent pixels stay fully transparent."""
    if tf.size(alpha) > 0:
        size = tf.shape(image)[:2]
        is_visible = tf.image.resize(alpha, size, "nearest") > 0
        image = tf.concat([image, tf.where(is_visible, tf.image.resize(alpha, size), 0.0)], -1)
    return image


def _encode_png(image: tf.Tensor, input_data: tf.Tensor) -> tf.Tensor:
    """Encode `image` as a PNG with the bit depth of the file `input_data`."""
    if _is_png(input_data) and tf.strings.substr(input_data, 24, 1) == "\x10":
        return tf.io.encode_png(tf.saturate_cast(image * 65535 + 0.5, tf.uint16), 1)
    return tf.io.encode_png(tf.saturate_cast(image * 255 + 0.5, tf.uint8), 1)


def _trace_encoded_function(signature: Signature, tensor_function: Any, max_pixels: int) -> Any:
    """Wrap `tensor_function` so that each image NAME is an encoded file, NAME_bytes.

    The instances of one batch may differ in size.
    """
    specs, output_name = signature.image_specs, signature.output_name
    (first, second), scalar_names = specs, list(signature.scalar_inputs)
    scale = signature.model.manifest.scale
    is_fusion = isinstance(tasks.find(signature.model.manifest.task), Fusion)
    is_single_band = tensor_function.structured_outputs[output_name].shape[-1] == 1

    def run_model(images: dict[str, tf.Tensor], instance: dict[str, tf.Tensor]) -> tf.Tensor:
        inputs = {name: tf.reshape(instance[name], (1, 1, 1, 1)) for name in scalar_names}
        for name, spec in specs.items():
            image = _convert_bands(images[name], spec.shape[-1])[None]
            inputs[name] = tf.ensure_shape(image, spec.shape)
        return tensor_function(**inputs)[output_name][0]

    def process_instance(instance: dict[str, tf.Tensor]) -> tf.Tensor:
        images, alphas = {}, {}
        for name in specs:
            images[name], alphas[name] = _decode_image(instance[f"{name}_bytes"], name, max_pixels)
            if is_fusion:
                message = f"{name} has transparent pixels; crop them, or use mm.fuse"
                is_opaque = tf.reduce_all(alphas[name] > 0)
                images[name] = _with_assertion(images[name], is_opaque, message)
        expected_size = tf.shape(images[first])[:2] * scale
        sizes_match = tf.reduce_all(expected_size == tf.shape(images[second])[:2])
        message = f"{second} must be {scale} times as high and wide as {first}"
        images = {name: _with_assertion(x, sizes_match, message) for name, x in images.items()}
        band_count = tf.shape(images[first])[-1]
        if is_fusion:
            band_count = tf.maximum(band_count, tf.shape(images[second])[-1])
            result = _convert_bands(run_model(images, instance), band_count)
        elif is_single_band:
            bands = tf.map_fn(
                lambda band: run_model(images | {first: band[..., None]}, instance)[..., 0],
                tf.transpose(images[first], (2, 0, 1)),
                parallel_iterations=1,  # Limits peak memory to that of one band.
                infer_shape=False,
            )
            result = _append_alpha(tf.transpose(bands, (1, 2, 0)), alphas[first])
        else:
            result = _convert_bands(run_model(images, instance), band_count)
            result = _append_alpha(result, alphas[first])
        return _encode_png(result, instance[f"{first}_bytes"])

    @tf.function
    def serve_images(**batch: tf.Tensor) -> dict[str, tf.Tensor]:
        encoded_outputs = tf.map_fn(process_instance, batch, fn_output_signature=tf.string)
        return {f"{output_name}_bytes": encoded_outputs}

    dtypes = {f"{name}_bytes": tf.string for name in specs}
    dtypes |= dict.fromkeys(scalar_names, tf.float32)
    return serve_images.get_concrete_function(
        **{name: tf.TensorSpec([None], dtype, name) for name, dtype in dtypes.items()}
    )


def _trace_score_accumulation(
    model: ConfiguredModel, config: FrameScorer
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Return a function that blends each frame into a running image, with running scores."""
    specs = {name: tf.TensorSpec((1, None, None, 1)) for name in ("frame", "context")}
    run_scorer = trace_model(model.get_layer("scorer"), specs, "scores", "score")
    limit_resolution, blend = model.get_layer("reduce"), model.get_layer("fused")

    def accumulate_frames(frames: tf.Tensor, means: tf.Tensor) -> tf.Tensor:
        frames = config.clip_frames(frames)
        weights, luminances = config.compute_frame_weights(means), Luminance()(frames)
        context = limit_resolution(tf.tensordot(weights, luminances, 1)[None])
        frame_count = tf.shape(frames)[0]

        def read_frame(index: Any) -> tuple[tf.Tensor, tf.Tensor]:
            luminance = limit_resolution(luminances[index][None])
            scores = run_scorer(frame=luminance, context=context)["scores"]
            scores = config.adjust_scores(scores, weights[index], tf.cast(frame_count, tf.float32))
            return frames[index][None], scores

        def add_frame(state: Any, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            images, scores = zip(state, read_frame(index), strict=True)
            fused = config.clip_frames(blend([*images, *map(limit_resolution, images), *scores]))
            return (
                tf.ensure_shape(fused, state[0].shape),
                tf.ensure_shape(config.merge_scores(*scores), state[1].shape),
            )

        return tf.foldl(add_frame, tf.range(1, frame_count), read_frame(0), 1)[0]

    return accumulate_frames


def _trace_stack_function(signature: Signature, tensor_function: Any) -> Any:
    """Trace the fusion of one stack, whose frames are the batch, from dark to bright."""
    model, output_name = signature.model, signature.output_name
    spec = tf.TensorSpec((None, None, None, 3), name="frames")

    def fuse_pair(fused: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
        images = dict(zip(model.manifest.inputs, (fused[None], frame[None]), strict=True))
        return tf.ensure_shape(tensor_function(**images)[output_name][0], spec.shape[1:])

    def fold_pairs(frames: tf.Tensor, _means: tf.Tensor) -> tf.Tensor:
        return tf.foldl(fuse_pair, frames, parallel_iterations=1)[None]

    accumulate_frames: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = fold_pairs
    if isinstance(model.config, FrameScorer):
        accumulate_frames = _trace_score_accumulation(model, model.config)

    def fuse_frames(frames: tf.Tensor) -> dict[str, tf.Tensor]:
        frames = _with_assertion(
            frames, tf.shape(frames)[0] > 1, "frames needs at least two images"
        )
        means = tf.reduce_mean(Luminance()(frames), (1, 2, 3))
        order = tf.argsort(means, stable=True)
        return {output_name: accumulate_frames(tf.gather(frames, order), tf.gather(means, order))}

    return tf.function(fuse_frames, autograph=False).get_concrete_function(frames=spec)


def _encode_protobuf_field(field_number: int, payload: bytes) -> bytes:
    """Encode a length-delimited field. TF Serving's own package would pin TensorFlow's version."""
    length, prefix = len(payload), bytearray([field_number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes(prefix) + bytes([length]) + payload


def _encode_prediction_log(signature_name: str, inputs: Mapping[str, object]) -> bytes:
    """Encode a `PredictionLog` whose request has `model_spec.signature_name` and `inputs`."""
    request = _encode_protobuf_field(1, _encode_protobuf_field(3, signature_name.encode()))
    for name, value in inputs.items():
        tensor = tf.make_tensor_proto(value).SerializeToString()
        map_entry = _encode_protobuf_field(1, name.encode()) + _encode_protobuf_field(2, tensor)
        request += _encode_protobuf_field(2, map_entry)
    return _encode_protobuf_field(6, _encode_protobuf_field(1, request))


def _write_warmup_requests(directory: Path, signature: Signature, names: Collection[str]) -> None:
    """Write one request per signature, which TF Serving runs when it loads the model."""
    sample = load_check_samples(signature.model)[1][0]
    size = _WARMUP_SIZE - _WARMUP_SIZE % signature.model.manifest.scale
    tensor_inputs, _ = replace(signature, size=(size, size)).prepare_sample(sample)
    requests: dict[str, dict[str, Any]] = {_TENSOR_SIGNATURE: tensor_inputs}
    if _STACK_SIGNATURE in names:
        requests[_STACK_SIGNATURE] = {"frames": np.concatenate([*tensor_inputs.values()])}
    if _ENCODED_SIGNATURE in names:
        requests[_ENCODED_SIGNATURE] = {
            name: value.ravel() for name, value in signature.scalar_inputs.items()
        }
        for name in signature.image_specs:
            pixels = saturate_cast(255 * tensor_inputs[name][0], np.dtype(np.uint8))
            requests[_ENCODED_SIGNATURE][f"{name}_bytes"] = [bytes(imagecodecs.png_encode(pixels))]
    path = directory / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, inputs in requests.items():
            writer.write(_encode_prediction_log(name, inputs))


def export_saved_model(
    model: ModelName | keras.Model,
    folder: str | PathLike[str],
    *,
    data: str | PathLike[str] | None = None,
    source: Source | None = None,
    max_loss: float = 1.0,
    max_pixels: int = MAX_SERVED_PIXELS,
    **optional: float | str,
) -> Report:
    """Export and validate the next version of a model for TF Serving.

    The version directory is created atomically, so a running server never loads a partial one.

    Args:
        model: A Keras model, a preset name, a run directory or a `.keras` file.
        folder: The model base directory. The first version is written to `folder/1`.
        data: A directory of pairs or scenes for validation, or None for a built-in sample.
        source: The layout of `data`, or None for the default.
        max_loss: The maximum PSNR loss against the float model, in dB.
        max_pixels: The maximum pixel count of a file that the `serve_images` signature accepts.
        **optional: For a scalar input such as `blur`, a constant, or "input" to expose it.

    Returns:
        The version's directory, size, latency and PSNR loss.

    Raises:
        InputError: If an argument is invalid, or the loss exceeds `max_loss`. Nothing is written.
        OSError: If the version cannot be written.
    """
    base_directory = Path(folder)
    versions = [int(path.name) for path in base_directory.glob("*") if path.name.isdecimal()]
    path = base_directory / str(max(versions, default=0) + 1)
    check_range("max_pixels", max_pixels, _WARMUP_SIZE**2)
    check_writable(path)
    model = open_model(model)
    signature = Signature(model, scalar_options=optional, batch_size=None)
    validator = ExportValidator(signature, load_check_samples(model, data, source)[1])
    tensor_function, output_name = signature.trace_function(), signature.output_name
    functions = {_TENSOR_SIGNATURE: tensor_function}
    if not model.manifest.bands:  # PNG and JPEG cannot hold an arbitrary number of bands.
        functions[_ENCODED_SIGNATURE] = _trace_encoded_function(
            signature, tensor_function, max_pixels
        )
    if isinstance(task := tasks.find(model.manifest.task), Fusion) and not task.is_two_sensor:
        functions[_STACK_SIGNATURE] = _trace_stack_function(signature, tensor_function)
    with create_atomic_path(path) as temporary_path:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(tf.Module(), str(temporary_path), functions, options)
            _write_warmup_requests(temporary_path, signature, functions)
        except tf.errors.OpError as error:  # TensorFlow reports a full disk as an OpError.
            raise OSError(errno.EIO, error.message.rpartition("; ")[2]) from error
        loaded_model = tf.saved_model.load(str(temporary_path))
        run_signature = loaded_model.signatures[_TENSOR_SIGNATURE]
        report = validator.validate_export(
            lambda inputs: run_signature(**inputs)[output_name].numpy(), path, max_loss
        )
    byte_count = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return replace(report, size=byte_count)
