"""The coupled sparse coder and JCDTL, checked against generic minimizers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy.optimize import linprog

import keras_mmunfold as mm
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.solvers import (
    code_images,
    convolutional,
    dictionaries_of,
    solve,
    solve_with_side,
)
from keras_mmunfold.solvers.coupled_coder import apply_coupled_prox
from keras_mmunfold.solvers.jcdtl import (
    update_ground_truth_codes,
    update_hidden_codes,
    update_transform,
    update_weights,
)
from keras_mmunfold.training.codes import train_encoder


def make_sparse_problem(measurement_count, seed=0, code_count=120, nonzero_count=14):
    """Return sparse codes, side information that differs in two entries, and a dictionary."""
    rng = np.random.default_rng(seed)
    codes, support = np.zeros(code_count), rng.permutation(code_count)[:nonzero_count]
    codes[support] = rng.choice([-1, 1], nonzero_count) * rng.uniform(0.5, 2, nonzero_count)
    side = codes.copy()
    side[support[:2]] = 0
    return codes, side, rng.normal(size=(measurement_count, code_count))


def sum_squares(values):
    return np.square(values).sum()


@given(st.floats(-2, 2), st.floats(-2, 2), st.floats(0, 1), st.floats(0, 3))
def test_coupled_prox_equals_brute_force_minimizer_for_any_kappa(u, side, mu, kappa):
    v = np.linspace(-3, 3, 60001)
    expected = v[np.argmin((v - u) ** 2 / 2 + mu * (np.abs(v) + kappa * np.abs(v - side)))]
    assert apply_coupled_prox(u, side, mu, kappa) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kappa", [0.3, 1, 2])
def test_objective_equals_linear_program_optimum(kappa):
    codes, side, dictionary = make_sparse_problem(12)
    measurements, identity = dictionary @ codes, np.eye(120)
    # The variables p, q, r and s are nonnegative, with codes = p - q and codes - side = r - s.
    constraints = np.block(
        [[dictionary, -dictionary, np.zeros((12, 240))], [identity, -identity, -identity, identity]]
    )
    costs = np.repeat([1, 1, kappa, kappa], 120)
    expected = linprog(costs, A_eq=constraints, b_eq=np.concatenate([measurements, side])).fun
    solution = solve_with_side(measurements, dictionary, side, kappa=kappa, iterations=5000)
    assert solution.converged
    assert solution.history[-1].objective == pytest.approx(expected, rel=0.01)


def test_side_information_reduces_required_measurement_count():
    def find_min_measurement_count(kappa):
        for count in range(15, 70, 5):
            codes, side, dictionary = make_sparse_problem(count)
            solution = solve_with_side(dictionary @ codes, dictionary, side, kappa=kappa)
            if np.allclose(solution.target, codes, atol=0.02):
                return count

    assert find_min_measurement_count(kappa=1) <= find_min_measurement_count(kappa=0) - 10


def test_solve_recovers_both_sparse_codes():
    codes, side, phi_y = make_sparse_problem(40)
    phi_z = make_sparse_problem(70, seed=1)[2]
    solution = solve(phi_y @ codes, phi_z @ side, phi_y, phi_z, kappa=0.8, iterations=3000)
    assert solution.converged
    assert solution.history[-1].target_residual < 1e-4 < solution.history[0].target_residual
    np.testing.assert_allclose([solution.target, solution.guide], [codes, side], atol=0.01)


def test_convolution_operator_matches_keras_and_has_correct_adjoint():
    rng = np.random.default_rng(0)
    filters, codes, image = (rng.normal(size=shape) for shape in ((5, 3, 4, 2), (9, 8, 4), 144))
    operator = convolutional(filters, (9, 8))
    actual = operator @ codes.ravel()
    expected = ops.conv(codes[None], filters, padding="same")
    np.testing.assert_allclose(actual, np.ravel(expected), atol=1e-5)
    assert image @ actual == pytest.approx(operator.rmatvec(image) @ codes.ravel())


def test_code_images_reduces_residual_with_trained_dictionaries(band, photo):
    dictionaries = dictionaries_of(mm.load_model("paper-nir-x4"))
    codes = code_images(band[:24, :24], photo[:24, :24, 1] / 255, dictionaries, iterations=60)
    assert codes.target.shape == codes.guide.shape == (24, 24, 16)
    assert codes.history[-1].target_residual < codes.history[0].target_residual / 3


@pytest.mark.long
def test_encoder_training_on_solver_codes_reduces_loss():
    rng = np.random.default_rng(0)
    filters = rng.normal(size=(3, 3, 2, 1)) / 3
    codes = rng.normal(size=(16, 288)) * (rng.random((16, 288)) < 0.05)
    images = [(convolutional(filters, (12, 12)) @ row).reshape(12, 12, 1) for row in codes]
    encoder = train_encoder(
        [(image, image) for image in images], (filters, filters), 2, 60, 0.01, iterations=40
    )
    losses = encoder.history.history["loss"]
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("variable", ["transform", "hidden_codes", "ground_truth_codes", "weights"])
def test_exact_jcdtl_update_minimizes_its_subproblem(variable):
    rng = np.random.default_rng(0)
    (a, b, c), transform = rng.normal(size=(3, 6, 50)), rng.normal(size=(6, 6))
    minimizer, compute_cost = {
        "transform": (
            update_transform(a, b, 2.8),
            lambda x: sum_squares(x @ a - b) + 2.8 * (sum_squares(x) - np.linalg.slogdet(x)[1]),
        ),
        "hidden_codes": (
            update_hidden_codes(a, transform, b),
            lambda x: sum_squares(transform @ x - b) + sum_squares(a - x),
        ),
        "ground_truth_codes": (
            update_ground_truth_codes(a, b, 0.5, 0.4),
            lambda x: sum_squares(a - x) + 0.5 * sum_squares(x - b) + 0.4 * np.abs(x).sum(),
        ),
        "weights": (
            np.array(update_weights(a, b, c)),
            lambda x: sum_squares(c - x[0] @ a - x[1] @ b),
        ),
    }[variable]
    min_cost = compute_cost(minimizer)
    for sigma in (1e-4, 1e-2, 1):
        for delta in rng.normal(0, sigma, (10, *minimizer.shape)):
            assert min_cost < min(compute_cost(minimizer + delta), compute_cost(minimizer - delta))


@pytest.mark.slow
def test_jcdtl_trained_on_five_pairs_outperforms_bicubic_without_block_artifacts(
    pairs, low_resolution, photo, run_cli, tmp_path
):
    run_cli("train", "jcdtl-nir-x4", "--data", pairs, "-o", tmp_path, "--steps", 1)
    ground_truth = np.float32(photo[..., :1] / 255)
    target = resize_image(ground_truth, low_resolution.shape)
    error = mm.upscale(target, photo, tmp_path) - ground_truth
    bicubic = resize_image(target, ground_truth.shape)
    assert compute_psnr(error, 0) > compute_psnr(ground_truth, bicubic) + 3
    error_gradients = np.abs(np.diff(error, axis=1)).mean(axis=(0, 2))
    assert error_gradients[15::16].mean() < 1.3 * error_gradients.mean()
