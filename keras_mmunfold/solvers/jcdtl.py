"""Joint coupled deep transform learning (JCDTL). Equation numbers are those of Kanth et al.

Patches and codes are matrices with one column for each patch. The guide's patches A and the
upsampled target's patches B each pass through n square transforms, and the ground truth's patches C
through one. The codes are coupled by Z_C = W_A Z_An + W_B Z_Bn.
"""

from itertools import pairwise

import numpy as np
from scipy import linalg


def _soft_threshold(values: np.ndarray, threshold: float | np.ndarray) -> np.ndarray:
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)


def update_transform(inputs: np.ndarray, codes: np.ndarray, conditioning: float) -> np.ndarray:
    """Solve (3): minimize |T inputs - codes|^2 + conditioning (|T|^2 - log |det T|).

    Args:
        inputs: The layer's input, of shape (dimension, patches).
        codes: The layer's codes, of the same shape.
        conditioning: The weight of the penalty that keeps T well conditioned.

    Returns:
        The transform T, of shape (dimension, dimension).
    """
    identity = np.eye(len(inputs))
    factor = linalg.cholesky(inputs @ inputs.T + conditioning * identity, lower=True)
    inverse = linalg.solve_triangular(factor, identity, lower=True)
    u, singular_values, vt = linalg.svd(inverse @ (inputs @ codes.T))
    scales = singular_values + np.sqrt(singular_values**2 + 2 * conditioning)
    return 0.5 * (vt.T * scales) @ u.T @ inverse


def update_hidden_codes(
    activations: np.ndarray, next_transform: np.ndarray, next_codes: np.ndarray
) -> np.ndarray:
    """Solve (15) or (16): minimize |next_transform Z - next_codes|^2 + |activations - Z|^2.

    Args:
        activations: The layer's transform times its input, of shape (dimension, patches).
        next_transform: The next layer's transform, of shape (dimension, dimension).
        next_codes: The next layer's codes, of shape (dimension, patches).

    Returns:
        The codes Z before their ReLU, of shape (dimension, patches).
    """
    inverse = linalg.inv(np.eye(len(next_transform)) + next_transform.T @ next_transform)
    return inverse @ (next_transform.T @ next_codes + activations)


def _update_last_codes(
    activations: np.ndarray, weights: np.ndarray, residual: np.ndarray, mu: float, gamma: float
) -> np.ndarray:
    """Approximate (18), (19): min |activations - Z|^2 + mu |residual - W Z|^2 + gamma |Z|_1."""
    inverse = linalg.inv(np.eye(len(weights)) + mu * weights.T @ weights)
    threshold = np.maximum(inverse.sum(axis=1, keepdims=True), 0) * gamma / 2
    return _soft_threshold(inverse @ (mu * weights.T @ residual + activations), threshold)


def update_ground_truth_codes(
    activations: np.ndarray, prediction: np.ndarray, mu: float, gamma: float
) -> np.ndarray:
    """Solve (21): minimize |activations - Z|^2 + mu |Z - prediction|^2 + gamma |Z|_1.

    Args:
        activations: The transformed ground truth, of shape (dimension, patches).
        prediction: W_A Z_An + W_B Z_Bn, of the same shape.
        mu: The weight of the coupling term.
        gamma: The weight of the sparsity term.

    Returns:
        The codes Z_C, of the same shape.
    """
    return _soft_threshold((mu * prediction + activations) / (1 + mu), gamma / (2 * (1 + mu)))


def update_weights(
    guide_codes: np.ndarray, target_codes: np.ndarray, ground_truth_codes: np.ndarray
) -> list[np.ndarray]:
    """Solve (24) and (25) jointly: minimize |Z_C - W_A Z_An - W_B Z_Bn|^2.

    Alternating between them would need thousands of iterations, because the guide and the target
    are highly correlated.

    Args:
        guide_codes: Z_An, of shape (dimension, patches).
        target_codes: Z_Bn, of the same shape.
        ground_truth_codes: Z_C, of the same shape.

    Returns:
        W_A and W_B, each of shape (dimension, dimension).
    """
    regressors = np.vstack([guide_codes, target_codes])
    gram = regressors @ regressors.T
    gram += 1e-9 * np.trace(gram) / len(gram) * np.eye(len(gram))
    solution = linalg.cho_solve(linalg.cho_factor(gram), regressors @ ground_truth_codes.T)
    return np.hsplit(solution.T, 2)


class Jcdtl:
    """An alternating solver of problem (7). The defaults are the paper's for near infrared.

    Args:
        guide: The guide's patches A, of shape (dimension, patches).
        target: The upsampled target's patches B, of the same shape.
        sharp: The ground truth's patches C, of the same shape.
        layers: The number n of transforms for the guide and for the target.
        conditioning: The weight of the penalty that keeps each transform well conditioned.
        mu: The weight of the coupling term.
        gamma: The weight of the sparsity term.

    Attributes:
        transforms: The guide's list of transforms, then the target's.
        sharp_transform: The ground truth's transform.
        weights: W_A and W_B.
    """

    def __init__(
        self,
        guide: np.ndarray,
        target: np.ndarray,
        sharp: np.ndarray,
        layers: int = 3,
        conditioning: float = 2.8,
        mu: float = 2.1e-4,
        gamma: float = 4e-3,
    ) -> None:
        self.conditioning, self.mu, self.gamma = conditioning, mu, gamma
        # The identity satisfies the constraint that hidden codes are nonnegative.
        self.transforms = [[np.eye(len(sharp))] * layers for _ in range(2)]
        self.sharp_transform = np.eye(len(sharp))
        # For the guide and the target: the patches, followed by each layer's codes.
        self._codes = [[patches] * (layers + 1) for patches in (guide, target)]
        self._ground_truth = self._ground_truth_codes = sharp
        self.weights = update_weights(guide, target, sharp)

    def _predict_codes(self, modality: int) -> np.ndarray:
        """Return the contribution of the guide (0) or the target (1) to Z_C."""
        return self.weights[modality] @ self._codes[modality][-1]

    def _update_modality(self, modality: int) -> None:
        codes, transforms = self._codes[modality], self.transforms[modality]
        transforms[:] = [update_transform(a, b, self.conditioning) for a, b in pairwise(codes)]
        for k in range(1, len(transforms)):
            activations = transforms[k - 1] @ codes[k - 1]
            codes[k] = np.maximum(update_hidden_codes(activations, transforms[k], codes[k + 1]), 0)
        residual = self._ground_truth_codes - self._predict_codes(1 - modality)
        codes[-1] = _update_last_codes(
            transforms[-1] @ codes[-2], self.weights[modality], residual, self.mu, self.gamma
        )

    def step(self) -> None:
        """Update the transforms and codes of the guide, target and ground truth, then `weights`."""
        for modality in (0, 1):
            self._update_modality(modality)
        self.sharp_transform = update_transform(
            self._ground_truth, self._ground_truth_codes, self.conditioning
        )
        activations = self.sharp_transform @ self._ground_truth
        prediction = self._predict_codes(0) + self._predict_codes(1)
        self._ground_truth_codes = update_ground_truth_codes(
            activations, prediction, self.mu, self.gamma
        )
        guide_codes, target_codes = (codes[-1] for codes in self._codes)
        self.weights = update_weights(guide_codes, target_codes, self._ground_truth_codes)

    def refit_weights(self) -> float:
        """Fit `weights` to the codes that the test phase (26)-(29) computes.

        Returns:
            The mean squared error of the reconstructed training patches.
        """
        test_codes = []
        for codes, transforms in zip(self._codes, self.transforms, strict=True):
            activations = codes[0]
            for transform in transforms:
                activations = transform @ activations
            test_codes.append(_soft_threshold(activations, self.gamma / 2))
        guide_codes, target_codes = test_codes
        expected_codes = self.sharp_transform @ self._ground_truth
        self.weights = update_weights(guide_codes, target_codes, expected_codes)
        prediction = self.weights[0] @ guide_codes + self.weights[1] @ target_codes
        reconstruction = linalg.solve(self.sharp_transform, prediction)
        return float(np.mean(np.square(reconstruction - self._ground_truth)))
