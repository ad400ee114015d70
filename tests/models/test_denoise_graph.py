"""The denoising model, called directly in Keras and after conversion to TFLite."""

import numpy as np
import pytest

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.inference.network import Network
from keras_mmunfold.metrics.fidelity import compute_psnr

HIGHLIGHT_INDEX, STUCK_PIXEL_INDEX = np.s_[40:52, 41:53], np.s_[20, 21, 1]


@pytest.fixture(scope="module", params=["keras", "tflite"])
def run_model(request):
    model = mm.load_model("denoise")
    if request.param == "tflite":
        return Network(convert_to_tflite(model))
    return lambda **images: np.array(
        model({name: image[None] for name, image in images.items()})[0]
    )


@pytest.fixture
def images():
    sample = tasks.find("denoise").load_sample_inputs()
    ground_truth, guide = (
        image[100:228, 100:228] for image in (sample.ground_truth, sample.second)
    )
    noise = np.random.default_rng(0).normal(0, 0.03, ground_truth.shape)
    return {"target": np.float32(ground_truth + noise), "guide": guide.copy()}


@pytest.mark.parametrize("name", ["target", "guide"])
@pytest.mark.parametrize(("value", "index"), [(30, HIGHLIGHT_INDEX), (-1e6, STUCK_PIXEL_INDEX)])
def test_outlier_is_preserved_and_does_not_affect_other_pixels(
    run_model, images, name, value, index
):
    baseline = run_model(**images)
    images[name][index] = value
    result = run_model(**images)
    if name == "target":
        np.testing.assert_allclose(result[index], value, rtol=1e-5)
    result[index] = baseline[index]
    assert np.abs(result - baseline).max() < 0.3
    assert compute_psnr(baseline[76:], result[76:]) > 55


def test_denoise_matches_direct_model_call(run_model, images):
    assert compute_psnr(run_model(**images), mm.denoise(*images.values(), register=False)) > 55
