"""LeSITA, the C-CSC stages and the resampler agree with NumPy and Pillow references."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate

from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.layers import CCSCStage, LeSITA, lesita
from keras_mmunfold.layers.filters import depth_to_space
from keras_mmunfold.layers.resampling import Resampler

code_values = st.floats(-2, 2)


@given(code_values, code_values, st.floats(0, 1))
def test_lesita_equals_brute_force_minimizer(codes, side, threshold):
    candidates = np.linspace(-3, 3, 60001)
    penalty = threshold * (np.abs(candidates) + np.abs(candidates - side))
    expected = candidates[np.argmin((candidates - codes) ** 2 / 2 + penalty)]
    actual = float(lesita(np.float32([codes]), np.float32([side]), threshold)[0])
    assert actual == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("side", [None, np.zeros(41, np.float32)])
def test_lesita_is_soft_threshold_when_side_is_zero(side):
    codes = np.linspace(-2, 2, 41, dtype=np.float32)
    expected = np.sign(codes) * np.maximum(np.abs(codes) - 0.6, 0)
    np.testing.assert_allclose(lesita(codes, side, 0.3), expected, atol=1e-6)


@pytest.mark.parametrize("threshold_shape", [(), (6,), (5, 6)])
def test_lesita_gradient_matches_finite_differences(threshold_shape):
    rng = np.random.default_rng(0)
    inputs = [*rng.normal(size=(2, 5, 6)), rng.uniform(0.1, 0.4, threshold_shape)]
    analytic, numeric = tf.test.compute_gradient(lesita, list(map(tf.constant, inputs)), delta=1e-6)
    for exact, estimate in zip(analytic, numeric, strict=True):
        assert np.abs(exact).sum() > 0
        np.testing.assert_allclose(exact, estimate, atol=1e-5)


def apply_convolution(layer, image):
    kernel = layer.kernel.numpy()
    outputs = [
        sum(correlate(image[..., i], kernel[..., i, o], "same") for i in range(kernel.shape[2]))
        for o in range(kernel.shape[3])
    ]
    return np.dstack(outputs)


def compute_reference_lesita(codes, side, threshold):
    projection = np.clip(codes, np.minimum(side, 0), np.maximum(side, 0))
    return codes - np.clip(codes - projection, -2 * threshold, 2 * threshold)


def test_published_stages_follow_equations_27_to_30():
    rng = np.random.default_rng(0)
    target, guide = rng.random((2, 9, 11, 1), np.float32)
    stages = [CCSCStage(4, filter_size=3) for _ in range(3)]

    def run_stages():
        state = {"target": target[None], "guide": guide[None]}
        for stage in stages:
            state = stage(state)
        return state

    run_stages()
    for weight in (weight for stage in stages for weight in stage.weights):
        weight.assign([0.05] if weight.name == "mu" else rng.normal(0, 0.2, weight.shape))

    def compute_reference_update(update, next_update, codes, side, multiplier, image):
        gradient_step = -apply_convolution(update.R, image)
        if np.any(codes):
            gradient_step += (
                codes - apply_convolution(update.Q, multiplier) + apply_convolution(update.S, codes)
            )
        codes = compute_reference_lesita(gradient_step, side, 0.05)
        if next_update:
            multiplier = multiplier + apply_convolution(next_update.T, codes) - image
        return codes, multiplier

    target_codes = guide_codes = target_multiplier = guide_multiplier = 0
    for stage, next_stage in zip(stages, [*stages[1:], None], strict=True):
        target_codes, target_multiplier = compute_reference_update(
            stage.target_update,
            next_stage and next_stage.target_update,
            target_codes,
            guide_codes,
            target_multiplier,
            target,
        )
        guide_codes, guide_multiplier = compute_reference_update(
            stage.guide_update,
            next_stage and next_stage.guide_update,
            guide_codes,
            target_codes,
            guide_multiplier,
            guide,
        )
    state = run_stages()
    names = ("target_codes", "guide_codes", "target_multiplier", "guide_multiplier")
    for name, expected in zip(
        names, (target_codes, guide_codes, target_multiplier, guide_multiplier), strict=True
    ):
        np.testing.assert_allclose(state[name][0], expected, atol=1e-4)


@pytest.mark.parametrize("iterations", [1, 2])
def test_fast_stages_match_numpy_reference(iterations):
    rng = np.random.default_rng(0)
    target, guide = rng.normal(size=(2, 9, 11, 3)).astype(np.float32)
    stages, state = [], {"target": target[None], "guide": guide[None]}
    for _ in range(3):
        stages.append(stage := CCSCStage(4, "fast", iterations=iterations))
        stage(state)
        stage.set_weights([rng.normal(0, 0.15, weight.shape) for weight in stage.weights])
        state = stage(state)

    def compute_reference_update(update, codes, side, multiplier, image):
        residual = -image
        if np.any(codes):
            residual = residual + apply_convolution(update.T, codes)
            multiplier = multiplier + residual
        data_term = -apply_convolution(update.Q, multiplier / 2 + residual)
        mu, *reweighting_matrices = (weight.squeeze() for weight in update.shrink.get_weights())
        for _ in range(iterations):
            gradient_step = (
                codes + apply_convolution(update.S, codes) + data_term
                if np.any(codes)
                else data_term
            )
            threshold = mu + sum(
                np.abs(operand) @ matrix
                for operand, matrix in zip(
                    (gradient_step, side), reweighting_matrices, strict=False
                )
            )
            codes = compute_reference_lesita(gradient_step, side, np.maximum(threshold, 0))
        return codes, multiplier

    target_codes = guide_codes = target_multiplier = guide_multiplier = 0
    for stage in stages:
        target_codes, target_multiplier = compute_reference_update(
            stage.target_update, target_codes, guide_codes, target_multiplier, target
        )
        guide_codes, guide_multiplier = compute_reference_update(
            stage.guide_update, guide_codes, target_codes, guide_multiplier, guide
        )
    assert 0 < np.mean(target_codes == 0) < 0.9
    names = ("target_codes", "guide_codes", "target_multiplier", "guide_multiplier")
    for name, expected in zip(
        names, (target_codes, guide_codes, target_multiplier, guide_multiplier), strict=True
    ):
        np.testing.assert_allclose(state[name][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("coupling", "target_depends_on_guide", "guide_depends_on_target"),
    [("two-way", True, True), ("one-way", True, False), ("none", False, False)],
)
def test_coupling_sets_the_dependence_of_codes_on_the_other_image(
    coupling, target_depends_on_guide, guide_depends_on_target
):
    keras.utils.set_random_seed(0)
    target, guide, other_image = (
        np.random.default_rng(0).normal(size=(3, 1, 8, 8, 2)).astype(np.float32)
    )
    first, second = (CCSCStage(4, "fast", coupling=coupling) for _ in range(2))

    def compute_codes(name, target, guide):
        return second(first({"target": target, "guide": guide}))[f"{name}_codes"].numpy()

    assert (
        compute_codes("target", target, guide) != compute_codes("target", target, other_image)
    ).any() == target_depends_on_guide
    assert (
        compute_codes("guide", target, guide) != compute_codes("guide", other_image, guide)
    ).any() == guide_depends_on_target


@pytest.mark.parametrize("configuration", ["published", "fast", "compact"])
def test_layers_train_and_reload_in_a_custom_model(configuration, tmp_path):
    inputs = {name: keras.Input((None, None, 1), name=name) for name in ("target", "guide")}
    state = CCSCStage(4, configuration, iterations=2)(CCSCStage(4, configuration)(inputs))
    codes = LeSITA(0.01, per_atom=True)([state["target_codes"], state["guide_codes"]])
    model = keras.Model(inputs, keras.layers.Conv2D(1, 1)(codes))
    batch = dict(zip(inputs, np.random.default_rng(0).random((2, 4, 12, 12, 1)), strict=True))
    model.compile("adam", "mse")
    losses = model.fit(batch, batch["target"], epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "custom.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "custom.keras")(batch), model(batch)
    )


@pytest.mark.parametrize("scale", [2, 4, 8, 16])
def test_resampler_matches_pillow_bicubic(scale):
    image = np.random.default_rng(0).random((96, 64, 1), np.float32)
    downsampled = resize_image(image, (96 // scale, 64 // scale))
    resampler = Resampler(tf.constant(downsampled[None]), scale)
    np.testing.assert_allclose(resampler.downsample(image[None])[0], downsampled, atol=1e-5)
    upsampled = depth_to_space(resampler.upsample(downsampled[None]), 4)[0]
    np.testing.assert_allclose(upsampled, resize_image(downsampled, image.shape), atol=1e-5)
