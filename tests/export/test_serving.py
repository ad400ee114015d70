"""The exported SavedModel, and the example clients against local mock servers that run it."""

import base64
import io
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from PIL import Image, ImageOps
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig
from test_outputs import limit_file_size

import keras_mmunfold as mm
from keras_mmunfold.constants import MAX_SERVED_PIXELS
from keras_mmunfold.export import export_saved_model
from keras_mmunfold.export.saved_model import _trace_stack_function
from keras_mmunfold.export.signature import Signature
from keras_mmunfold.image.resampling import blur_image
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "export"
TINY_MODEL_PATH = Path(__file__).parents[1].joinpath("compatibility/format-3") / "spectral.keras"
NETWORK_DIRECTORY = TINY_MODEL_PATH.with_name("networks")


@pytest.fixture(scope="module")
def model():
    return mm.load_model("spectral-x4")


@pytest.fixture(scope="module")
def export_path(model, tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("serving")
    (base_directory / "9").mkdir()
    report = export_saved_model(model, base_directory, max_pixels=10**5)
    assert report.path == base_directory / "10"
    assert abs(report.loss) < 0.01
    return report.path


@pytest.fixture(scope="module")
def loaded_model(export_path):
    return tf.saved_model.load(str(export_path))


@pytest.fixture
def float_inputs(pair):
    return {
        name: np.float32(read_image(path).pixels[None] / 255)
        for name, path in zip(("target", "guide"), pair, strict=True)
    }


@pytest.fixture
def expected(model, float_inputs):
    return model(float_inputs).numpy()[0]


def assert_png_matches(content, expected):
    np.testing.assert_allclose(
        imagecodecs.png_decode(content), 255 * expected[..., 0].clip(0, 1), atol=0.6
    )


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="loads the shared library of the Linux wheel")
def test_c_api_loader_runs_both_signatures(export_path, pair, float_inputs, expected, tmp_path):
    saved_model = SavedModel.FromString((export_path / "saved_model.pb").read_bytes())

    def run_signature(signature, inputs):
        definition = saved_model.meta_graphs[0].signature_def[signature]
        np.savez(
            tmp_path / "request.npz",
            **{definition.inputs[name].name: value for name, value in inputs.items()},
        )
        (output,) = definition.outputs.values()
        loader = Path(__file__).with_name("c_api_loader.py")
        arguments = export_path, tmp_path / "request.npz", output.name, tmp_path / "result.npy"
        subprocess.run([sys.executable, loader, *arguments], check=True)
        return np.load(tmp_path / "result.npy")

    np.testing.assert_allclose(
        run_signature("serving_default", float_inputs)[0], expected, atol=1e-4
    )
    files = {
        f"{name}_bytes": np.fromfile(path, np.uint8)
        for name, path in zip(float_inputs, pair, strict=True)
    }
    assert_png_matches(run_signature("serve_images", files).tobytes(), expected)


@pytest.mark.long
def test_signatures_capture_no_variables(loaded_model):
    assert [len(function.variables) for function in loaded_model.signatures.values()] == [0, 0]


@pytest.mark.long
def test_batch_may_mix_sizes_bit_depths_and_formats(loaded_model, low_resolution, photo):
    targets = [np.uint16(low_resolution * 65535), np.uint8(low_resolution[:9, :7] * 255)]
    guides = [imagecodecs.png_encode(photo), imagecodecs.jpeg8_encode(photo[:36, :28].copy(), 98)]
    results = loaded_model.signatures["serve_images"](
        target_bytes=tf.constant([bytes(imagecodecs.png_encode(target)) for target in targets]),
        guide_bytes=tf.constant(list(map(bytes, guides))),
    )["restored_bytes"]
    output_16_bit, output_8_bit = (imagecodecs.png_decode(result) for result in results.numpy())
    assert (output_16_bit.dtype, output_8_bit.dtype, output_8_bit.shape) == (
        np.uint16,
        np.uint8,
        (36, 28),
    )
    assert np.abs(output_16_bit / 65535 - mm.upscale(low_resolution, photo)).mean() < 0.002


def serve_pair(loaded_model, target, guide, **save_options):
    def encode_image(image):
        if isinstance(image, Image.Image):
            image.save(file := io.BytesIO(), **{"format": "PNG"} | save_options)
            return file.getvalue()
        return image

    files = {"target_bytes": [encode_image(target)], "guide_bytes": [encode_image(guide)]}
    (results,) = loaded_model.signatures["serve_images"](
        **{k: tf.constant(v) for k, v in files.items()}
    ).values()
    return imagecodecs.png_decode(results.numpy()[0])


@pytest.mark.long
@pytest.mark.parametrize("band_count", [2, 3, 4])
def test_every_target_band_is_returned(band_count, loaded_model, photo):
    guide = Image.fromarray(photo[:32, :48])
    color_count = 1 if band_count == 2 else 3
    colors = photo[2:32:4, 2:48:4, :color_count]
    alpha = np.full((8, 12, 1), 200, np.uint8)
    alpha[:2] = 0
    result = serve_pair(
        loaded_model, Image.fromarray(np.dstack([colors, alpha])[..., :band_count]), guide
    )
    assert result.shape == (32, 48, band_count)
    for index in range(color_count):
        expected = serve_pair(loaded_model, Image.fromarray(colors[..., index]), guide)
        np.testing.assert_array_equal(result[..., index], expected)
    if band_count != 3:
        assert (result[:8, :, -1] == 0).all() and (result[10:, :, -1] == 200).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "file_format"), [("P", "PNG"), ("1", "PNG"), ("RGB", "JPEG"), ("CMYK", "JPEG")]
)
def test_pixel_formats_match_their_rgb_or_gray_conversion(mode, file_format, loaded_model, photo):
    guide = bytes(imagecodecs.png_encode(photo[:32, :48].copy()))
    Image.fromarray(photo[2:32:4, 2:48:4]).convert(mode).save(file := io.BytesIO(), file_format)
    expected = serve_pair(
        loaded_model, Image.open(file).convert("L" if mode == "1" else "RGB"), guide
    )
    np.testing.assert_allclose(
        np.int16(serve_pair(loaded_model, file.getvalue(), guide)), expected, atol=4
    )


def load_tiny_signature(task, directory):
    path = export_saved_model(TINY_MODEL_PATH.with_stem(task), directory).path
    return tf.saved_model.load(str(path)).signatures["serve_images"]


def encode_png(pixels):
    return tf.constant([bytes(imagecodecs.png_encode(pixels.copy()))])


@pytest.mark.long
def test_served_denoiser_returns_the_targets_bands(photo, tmp_path):
    serve_images, guide = load_tiny_signature("denoise", tmp_path), photo[:32, :48]
    for target in (guide[..., 0], np.dstack([guide, guide[..., 0]])):
        outputs = serve_images(target_bytes=encode_png(target), guide_bytes=encode_png(guide))
        result = imagecodecs.png_decode(outputs["restored_bytes"].numpy()[0])
        assert result.shape == target.shape
    np.testing.assert_array_equal(result[..., 3], target[..., 3])


@pytest.mark.long
def test_served_fusion_keeps_gray_and_rejects_transparency(photo, tmp_path):
    serve_images, rgb = load_tiny_signature("focus", tmp_path), photo[:32, :48]
    for second in (rgb[..., 0], rgb):
        outputs = serve_images(first_bytes=encode_png(rgb[..., 0]), second_bytes=encode_png(second))
        assert imagecodecs.png_decode(outputs["fused_bytes"].numpy()[0]).shape == second.shape
    transparent = np.dstack([rgb, 255 * np.tri(32, 48, dtype=np.uint8)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="second has transparent pixels"):
        serve_images(first_bytes=encode_png(rgb), second_bytes=encode_png(transparent))


def create_stack(name, photo):
    rgb = np.float32(photo[:64, :96] / 255)
    if name.startswith("exposure"):
        return np.stack([(gain * rgb).clip(0, 1) for gain in (1, 0.3, 2)])
    thirds = np.arange(96)[:, None] // 32
    return np.stack([np.where(thirds == index, rgb, blur_image(rgb, 2)) for index in range(3)])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "min_psnr"),
    [pytest.param("focus-seamless", 45, marks=pytest.mark.slow), ("exposure-tones", 33)],
)
def test_accumulated_scores_match_fuse(name, min_psnr, photo):
    model_path, frames = NETWORK_DIRECTORY / f"{name}.keras", create_stack(name, photo)
    fuse_frames = _trace_stack_function(Signature(mm.load_model(model_path)), None)
    (fused,) = fuse_frames(frames=tf.constant(frames))["fused"].numpy()
    assert compute_psnr(mm.fuse(list(frames), model_path, align=False), fused) > min_psnr


@pytest.mark.long
def test_fusion_export_takes_a_stack(photo, tmp_path):
    model_path, frames = NETWORK_DIRECTORY / "focus-published.keras", create_stack("focus", photo)
    path = export_saved_model(model_path, tmp_path).path
    signatures = tf.saved_model.load(path).signatures
    (fused,) = signatures["fuse_frames"](frames=frames)["fused"].numpy()
    assert compute_psnr(mm.fuse(list(frames), model_path, align=False), fused) > 45
    records = tf.data.TFRecordDataset(str(path / "assets.extra/tf_serving_warmup_requests"))
    logs = [prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records]
    assert {log.predict_log.request.model_spec.signature_name for log in logs} == {*signatures}
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least two images"):
        signatures["fuse_frames"](frames=frames[:1])


@pytest.mark.long
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, loaded_model, photo):
    exif, file_format = Image.Exif(), "PNG" if orientation in (3, 5) else "JPEG"
    exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
    files, oriented_images = [], []
    for pixels in (photo[:32:4, :48:4, 0], photo[:32, :48]):
        Image.fromarray(pixels).save(file := io.BytesIO(), file_format, exif=exif, subsampling=0)
        files.append(file.getvalue())
        oriented_images.append(
            Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open(file))))
        )
    np.testing.assert_allclose(
        np.int16(serve_pair(loaded_model, *files)),
        serve_pair(loaded_model, *oriented_images),
        atol=2,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "file_format", "message"),
    [
        ((400, 400), "PNG", "guide has over 100000 pixels"),
        ((400, 400), "JPEG", "guide has over 100000 pixels"),
        ((32, 32), "GIF", "is not a PNG or a JPEG"),
        ((32, 36), "PNG", "guide must be 4 times as high and wide as target"),
    ],
)
def test_invalid_file_raises_an_error_that_names_the_input(
    size, file_format, message, loaded_model
):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        serve_pair(loaded_model, Image.new("L", (8, 8)), Image.new("RGB", size), format=file_format)


@pytest.mark.long
def test_export_command_validates_data_format_and_max_loss(
    run_cli_expecting_error, pairs, tmp_path
):
    command = "export", TINY_MODEL_PATH, "--format", "saved-model", "-o", tmp_path
    assert "missing" in run_cli_expecting_error(*command, "--data", tmp_path / "missing")
    assert "--size applies to --format tflite" in run_cli_expecting_error(*command, "--size", 64)
    assert "not written" in run_cli_expecting_error(
        *command, "--data", pairs, "--blur", "input", "--max-loss", -1
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_full_disk_creates_no_version_directory(run_cli_expecting_error, tmp_path):
    with limit_file_size(100_000):
        error_line = run_cli_expecting_error(
            "export", TINY_MODEL_PATH, "--format", "saved-model", "-o", tmp_path
        )
    assert str(tmp_path) in error_line
    assert not list(tmp_path.iterdir())


def run_request(loaded_model, request):
    inputs = {name: tf.constant(tf.make_ndarray(value)) for name, value in request.inputs.items()}
    return loaded_model.signatures[request.model_spec.signature_name](**inputs)


@pytest.mark.long
def test_warmup_requests_parse_as_prediction_logs_and_run(export_path, loaded_model):
    records = tf.data.TFRecordDataset(str(export_path / "assets.extra/tf_serving_warmup_requests"))
    logs = [prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records]
    outputs = [name for log in logs for name in run_request(loaded_model, log.predict_log.request)]
    assert outputs == ["restored", "restored_bytes"]


@pytest.mark.long
def test_server_configuration_parses():
    config = text_format.Parse(
        (EXAMPLES_DIRECTORY / "models.config").read_text(), ModelServerConfig()
    )
    assert config.model_config_list.config[0].name == "spectral-x4"


@pytest.mark.skipif(sys.platform == "win32", reason="runs a shell script")
def test_serve_script_pins_a_release_and_scales_the_timeout(tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "docker").chmod(0o755)

    def run_script(*arguments):
        command = [EXAMPLES_DIRECTORY / "serve.sh", tmp_path, *arguments]
        environment = {"PATH": f"{tmp_path}:{os.defpath}"}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    docker_arguments = run_script().stdout.split()
    assert "tensorflow/serving:2.22.0" in docker_arguments
    assert f"--rest_api_timeout_in_ms={30_000 + MAX_SERVED_PIXELS // 100}" in docker_arguments
    assert "--rest_api_timeout_in_ms=1030000" in run_script("100000000").stdout.split()
    assert "must be a positive integer" in run_script("16M").stderr


def run_client(script, port, pair, tmp_path):
    command = [sys.executable, EXAMPLES_DIRECTORY / script, *pair, tmp_path / "out.png"]
    subprocess.run([*command, "--server", f"127.0.0.1:{port}"], check=True, env={"no_proxy": "*"})
    return (tmp_path / "out.png").read_bytes()


@pytest.mark.long
def test_rest_client_restores_an_image(loaded_model, pair, expected, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/spectral-x4:predict"
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            inputs = {
                k: tf.constant([base64.b64decode(v["b64"])])
                for k, v in body["instances"][0].items()
            }
            (results,) = loaded_model.signatures[body["signature_name"]](**inputs).values()
            predictions = [{"b64": base64.b64encode(result).decode()} for result in results.numpy()]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": predictions}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert_png_matches(
            run_client("rest_client.py", server.server_port, pair, tmp_path), expected
        )


@pytest.mark.long
def test_grpc_client_restores_an_image(loaded_model, pair, expected, tmp_path):
    class Servicer(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            outputs = {
                k: tf.make_tensor_proto(v) for k, v in run_request(loaded_model, request).items()
            }
            return predict_pb2.PredictResponse(outputs=outputs)

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert_png_matches(run_client("grpc_client.py", port, pair, tmp_path), expected)
    finally:
        server.stop(None)
