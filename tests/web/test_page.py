"""The web page's results, and every preset on LiteRT's GPU kernels.

Without a GPU, WebGPU runs on SwiftShader, which is slow but runs the real kernels.
"""

import base64
import io

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from page_actions import download_result, run_images
from PIL import Image

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.export.signature import Signature, load_check_samples
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.presets import PRESETS

RUN_ON_GPU = """async ([url, cases]) => {
  const { compileModel, runModel } = await import("./model.js");
  const model = await compileModel(url), results = [];
  for (const images of cases) {
    const decodeFloats = ([name, text]) =>
      [name, new Float32Array(Uint8Array.fromBase64(text).buffer)];
    const inputs = Object.fromEntries(Object.entries(images).map(decodeFloats));
    const values = await runModel(model, inputs);
    results.push(new Uint8Array(values.buffer).toBase64());
  }
  return [model.options.accelerator, model.isFullyAccelerated, results];
}"""


def load_sample(site_directory, task):
    return (np.asarray(Image.open(site_directory / f"{task}-{n}.png")) for n in ("target", "guide"))


def predict_with_keras(preset, target, guide):
    model, target = mm.load_model(preset), np.atleast_3d(target)
    value_range = tasks.find(model.manifest.task).estimate_value_range(target, model.manifest)
    normalized = model({"target": value_range.normalize(target)[None], "guide": guide[None] / 255})
    return value_range.denormalize(normalized[0].numpy(), target.dtype).squeeze()


@pytest.mark.parametrize(
    ("backend", "width", "task", "preset"),
    [
        ("WebAssembly", 400, "spectral", "spectral-x4"),
        ("WebAssembly", 400, "depth", "depth-x4"),
        ("WebAssembly", 400, "denoise", "denoise"),
        ("WebGPU", 288, "spectral", "spectral-x4"),
        pytest.param("WebGPU", 288, "depth", "depth-x4", marks=pytest.mark.slow),
        pytest.param("WebGPU", 288, "denoise", "denoise", marks=pytest.mark.slow),
    ],
)
def test_downloaded_png_matches_keras_output(
    backend, width, task, preset, site_directory, base_url, page, open_page, save_image
):
    target, guide = load_sample(site_directory, task)
    scale = len(guide) // len(target)
    target, guide = target[: 288 // scale, : width // scale], guide[:288, :width]
    if backend == "WebGPU":
        page = open_page(backend)
    status = run_images(page, task, save_image("a.png", target), save_image("b.png", guide))
    assert status.startswith(f"Restored {guide.shape[1]}x288 pixels on {backend}")
    expected = predict_with_keras(preset, target, guide)
    assert compute_psnr(expected / 255, download_result(page) / 255) > 45
    assert all(r.method == "GET" and base_url in r.url for r in page.requests)


def test_16_bit_depth_keeps_its_units_and_precision(site_directory, page, save_image):
    target, guide = load_sample(site_directory, "depth")
    # The high byte takes at most four values, so an 8-bit decoder would lose the scene.
    target, guide = 3000 + 3 * np.uint16(target[:72, :72]), guide[:288, :288]
    status = run_images(page, "depth", save_image("a.png", target), save_image("b.png", guide))
    assert status.startswith("Restored")
    saved = download_result(page)
    assert saved.dtype == np.uint16
    assert np.abs(saved - predict_with_keras("depth-x4", target, guide).astype(int)).mean() < 1
    displayed = Image.open(io.BytesIO(page.locator("#after").screenshot()))
    assert np.subtract(*np.percentile(displayed.convert("L"), (90, 10))) > 50


def test_guide_of_12_bits_stored_in_16_equals_8_bit_guide(page, pair, photo, save_image):
    results = []
    for guide in (pair[1], save_image("guide12.png", np.uint16(photo * (4095 / 255)))):
        assert run_images(page, "spectral", pair[0], guide).startswith("Restored")
        results.append(download_result(page) / 255)
    assert compute_psnr(*results) > 55


@pytest.mark.parametrize(
    "downsample",
    [
        pytest.param(lambda band: band.crop((0, 0, 256, 188)).resize((64, 47)), id="cropped"),
        pytest.param(lambda band: band.resize((64, 47)), id="stretched"),
        pytest.param(lambda band: band.reduce(4), id="partial-blocks"),
        pytest.param(lambda band: band.resize((52, 39)), id="ratio-of-5"),
    ],
)
def test_download_has_size_of_guide_and_is_registered_to_it(downsample, page, photo, save_image):
    guide = photo[:190]  # 190 is not a multiple of 4.
    target = np.asarray(downsample(Image.fromarray(guide[..., 1])))
    status = run_images(page, "spectral", save_image("a.png", target), save_image("b.png", guide))
    assert status.startswith("Restored 256x190")
    saved = download_result(page)
    assert saved.shape == (190, 256)
    assert compute_psnr(guide[..., 1] / 255, saved / 255) > 33


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("spectral-x4", "depth-x8")))
        for name in PRESETS
    ],
)
def test_preset_on_webgpu_matches_litert_on_cpu(name, site_directory, open_page):
    model = mm.load_model(name)
    signature = Signature(model, (80, 96 + model.manifest.scale))  # Requires padding and cropping.
    (site_directory / f"{name}-small.tflite").write_bytes(
        content := convert_to_tflite(model, size=signature.size)
    )
    sample, _ = signature.prepare_sample(load_check_samples(model)[1][0])
    transforms = (lambda x: x, lambda x: 0.02 * x, lambda x: 0 * x, lambda x: np.minimum(4 * x, 1))
    cases = [{key: transform(image) for key, image in sample.items()} for transform in transforms]
    encoded_cases = [
        {key: base64.b64encode(x).decode() for key, x in case.items()} for case in cases
    ]
    *acceleration, results = open_page("WebGPU").evaluate(
        RUN_ON_GPU, [f"{name}-small.tflite", encoded_cases]
    )
    assert acceleration == ["webgpu", True]
    run = Interpreter(model_content=content).get_signature_runner()
    for case, result in zip(cases, results, strict=True):
        (expected,) = run(**case).values()
        assert (
            compute_psnr(expected.ravel(), np.frombuffer(base64.b64decode(result), np.float32)) > 55
        )
