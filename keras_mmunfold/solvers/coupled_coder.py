"""Algorithm 1: coupled sparse coding by the method of multipliers.

It solves (12) by alternating between the target's codes a and the guide's codes b:

    minimize |a|_1 + |b|_1 + kappa |a - b|_1    subject to    Phi_y a = y,  Phi_z b = z

Each iteration takes proximal gradient steps (21) on the augmented Lagrangian, then updates the
Lagrange multiplier (17).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from keras_mmunfold.errors import InputError, check_range
from keras_mmunfold.image.resampling import ensure_channel_axis

_STRIP_PIXELS = 2**13  # A strip with one plane for each filter tap fits in the CPU cache.
_CHUNK_LENGTH = 2**15  # This many codes fit in the CPU cache.


class Iteration(NamedTuple):
    """The solver's state after one iteration.

    Attributes:
        objective: The value of the objective function.
        target_residual: |Phi_y a - y| / |y|.
        guide_residual: |Phi_z b - z| / |z|, or 0 if the guide's codes are fixed.
        change: The norm of the codes' update relative to their norm, for whichever of a and b
            changed more.
    """

    objective: float
    target_residual: float
    guide_residual: float
    change: float


@dataclass(frozen=True)
class Codes:
    """The result of coupled sparse coding.

    Attributes:
        target: The target's codes a.
        guide: The guide's codes b, of the same shape.
        history: One entry for each iteration.
        converged: Whether the residuals and the change fell below `tolerance`.
    """

    target: np.ndarray
    guide: np.ndarray
    history: list[Iteration]
    converged: bool


@dataclass(frozen=True)
class _SolverSettings:
    """The keyword arguments that `solve` documents."""

    kappa: float = 1.0
    iterations: int = 500
    steps: int = 5
    penalty: float = 5.0
    tolerance: float = 1e-4

    def __post_init__(self) -> None:
        for name, minimum in (("kappa", 0), ("iterations", 1), ("steps", 1), ("penalty", 1e-9)):
            check_range(name, getattr(self, name), minimum)


class _ConvolutionOperator(LinearOperator):
    """A convolutional dictionary. Matrix products with one row per tap are faster than FFTs."""

    def __init__(self, filters: np.ndarray, size: tuple[int, ...]) -> None:
        self._size = height, width = size[:2]
        kernel_height, kernel_width, atom_count, channel_count = filters.shape
        shape = height * width * channel_count, height * width * atom_count
        super().__init__(filters.dtype, shape)
        # Each code's impulse response, of shape (channels, kernel height, kernel width, atoms).
        self._atoms = filters[::-1, ::-1].transpose(3, 0, 1, 2)
        self._padding = (0, 0), (kernel_height // 2,) * 2, (kernel_width // 2,) * 2
        stride = max(_STRIP_PIXELS // width, 1)
        self._strips = [slice(top, min(top + stride, height)) for top in range(0, height, stride)]

    @property
    def squared_norm(self) -> float:
        """The largest power gain at any frequency, which closely bounds the squared norm."""
        fft_size = [16 * length for length in self._atoms.shape[1:3]]
        spectrum = np.fft.rfft2(self._atoms, fft_size, (1, 2)).transpose(1, 2, 0, 3)
        return float(np.linalg.eigvalsh(spectrum @ spectrum.conj().mT).max())

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        channel_count, kernel_height, kernel_width, atom_count = self._atoms.shape
        (height, width), codes = self._size, vector.reshape(*self._size, atom_count)
        padded_width, dtype = width + kernel_width - 1, np.result_type(self, vector)
        image = np.zeros((channel_count, height + kernel_height - 1, padded_width), dtype)
        matrix = self._atoms.reshape(-1, atom_count)
        for rows in self._strips:
            taps = matrix @ codes[rows].reshape(-1, atom_count).T
            taps = taps.reshape(channel_count, kernel_height, kernel_width, -1, width)
            row_sums = np.zeros((channel_count, kernel_height, taps.shape[3], padded_width), dtype)
            for x in range(kernel_width):
                row_sums[..., x : x + width] += taps[:, :, x]
            for y in range(kernel_height):
                image[:, rows.start + y : rows.stop + y] += row_sums[:, y]
        top, left = kernel_height // 2, kernel_width // 2
        return image[:, top : top + height, left : left + width].transpose(1, 2, 0).ravel()

    def _rmatvec(self, vector: np.ndarray) -> np.ndarray:
        image = np.pad(vector.reshape(*self._size, -1).transpose(2, 0, 1), self._padding)
        taps = sliding_window_view(image, self._size, (1, 2))
        matrix = self._atoms.reshape(-1, self._atoms.shape[-1])
        codes = np.empty((*self._size, matrix.shape[1]), np.result_type(self, vector))
        for rows in self._strips:
            columns = taps[..., rows, :].reshape(len(matrix), -1)
            np.matmul(columns.T, matrix, out=codes[rows].reshape(-1, matrix.shape[1]))
        return codes.ravel()


def convolutional(filters: np.ndarray, size: tuple[int, ...]) -> _ConvolutionOperator:
    """Build the Toeplitz operator of a convolutional dictionary.

    Args:
        filters: A kernel of shape (height, width, atoms, channels). As in Keras, it is not flipped,
            and the borders are zero padded.
        size: The image's (height, width).

    Returns:
        A SciPy `LinearOperator` from flattened codes of shape (*size, atoms) to a flattened image
        of shape (*size, channels).

    Raises:
        InputError: `filters` is not four-dimensional, or its height or width is even.
    """
    if filters.ndim != 4 or not filters.shape[0] % 2 or not filters.shape[1] % 2:
        raise InputError(
            f"filters has shape {filters.shape}; "
            "expected (height, width, atoms, channels) with an odd height and width"
        )
    return _ConvolutionOperator(filters.astype(np.result_type(filters, np.float32)), size)


def dictionaries_of(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Extract the dictionaries T1 and T2 from the last stage of a model that has both.

    Args:
        model: A Keras model of a published architecture.

    Returns:
        The target's filters and the guide's, each of shape (height, width, atoms, channels).

    Raises:
        InputError: No stage has both dictionaries.
    """
    stages: list[tuple[Any, Any]] = [
        (getattr(layer, "target_update", None), getattr(layer, "guide_update", None))
        for layer in model.layers
    ]
    complete_stages = [
        stage for stage in stages if all(hasattr(update, name) for update in stage for name in "TR")
    ]
    if not complete_stages:
        raise InputError(
            "model has no stage with both dictionaries; "
            "expected a published architecture with at least 3 stages"
        )
    target_update, guide_update = complete_stages[-1]
    return target_update.T.kernel.numpy(), guide_update.T.kernel.numpy()


def apply_coupled_prox(values: np.ndarray, side: np.ndarray, mu: float, kappa: float) -> np.ndarray:
    """Apply the proximal operator of the coupled L1 penalty, which is LeSITA at kappa = 1.

    Args:
        values: The operator's argument u.
        side: The side information: the other modality's codes, of the same shape.
        mu: The step size.
        kappa: The weight of the coupling term.

    Returns:
        The v that minimizes (v - u)^2 / 2 + mu (|v| + kappa |v - side|), elementwise.
    """
    shifted = values - np.sign(side) * (mu * (1 - kappa))
    # This is the median of `shifted`, `side` and 0.
    median = np.maximum(np.minimum(shifted, side), np.minimum(np.maximum(shifted, side), 0))
    return np.maximum(np.minimum(median, values + mu * (1 + kappa)), values - mu * (1 + kappa))


def _estimate_squared_norm(dictionary: Any) -> float:
    """Return the squared operator norm, by power iteration unless the operator provides it."""
    if isinstance(dictionary, _ConvolutionOperator):
        return dictionary.squared_norm
    vector = np.random.default_rng(0).standard_normal(dictionary.shape[1])
    for _ in range(30):
        vector = dictionary.rmatvec(dictionary.matvec(vector / np.linalg.norm(vector)))
    return float(np.linalg.norm(vector))


def _compute_relative_norm(difference: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(difference) / (np.linalg.norm(reference) + 1e-30))


class _ModalityState:
    """The codes and the Lagrange multiplier of one image."""

    def __init__(self, image: np.ndarray, dictionary: Any, penalty: float) -> None:
        self.image, self.dictionary = np.ravel(image), aslinearoperator(dictionary)
        if self.dictionary.shape[0] != self.image.size:
            raise InputError(
                f"the dictionary has {self.dictionary.shape[0]} rows, "
                f"but the image has {self.image.size} values"
            )
        if not np.isfinite(self.image).all():
            raise InputError("the image contains NaN or infinity")
        self.image = self.image.astype(np.result_type(self.image, self.dictionary, np.float32))
        self.codes = np.zeros(self.dictionary.shape[1], self.image.dtype)
        self.multiplier, self.residual = np.zeros_like(self.image), -self.image
        # The paper's eta. Dividing by the data's scale makes `penalty` independent of its units.
        self.penalty = penalty / float(np.abs(self.dictionary.rmatvec(self.image)).max() or 1.0)
        # The paper's 1 / L.
        self.step_size = 1 / (1.05 * self.penalty * _estimate_squared_norm(self.dictionary))

    def run_iteration(self, side: np.ndarray, kappa: float, step_count: int) -> tuple[float, float]:
        """Update the codes and the multiplier. Return the relative residual and change."""
        previous_codes = self.codes.copy()
        for _ in range(step_count):
            gradient_step = self.dictionary.rmatvec(
                self.step_size * (self.multiplier + self.penalty * self.residual)
            )
            for start in range(0, len(side), _CHUNK_LENGTH):
                chunk = slice(start, start + _CHUNK_LENGTH)
                values = self.codes[chunk] - gradient_step[chunk]
                self.codes[chunk] = apply_coupled_prox(values, side[chunk], self.step_size, kappa)
            self.residual = self.dictionary.matvec(self.codes) - self.image
        self.multiplier += self.penalty * self.residual
        return (
            _compute_relative_norm(self.residual, self.image),
            _compute_relative_norm(self.codes - previous_codes, self.codes),
        )


def _run_solver(
    target: _ModalityState,
    guide: _ModalityState | None,
    side: np.ndarray,
    settings: _SolverSettings,
) -> Codes:
    """Alternate between the modalities. If `guide` is None, `side` is constant."""
    if side.shape != target.codes.shape:
        raise InputError(
            f"the target has {target.codes.size} codes, but the side information has {side.size}"
        )
    history: list[Iteration] = []
    kappa, converged = settings.kappa, False
    while len(history) < settings.iterations and not converged:
        target_residual, target_change = target.run_iteration(side, kappa, settings.steps)
        guide_residual = guide_change = objective = 0.0
        if guide:
            guide_residual, guide_change = guide.run_iteration(target.codes, kappa, settings.steps)
            side, objective = guide.codes, np.abs(guide.codes).sum()
        objective += np.abs(target.codes).sum() + kappa * np.abs(target.codes - side).sum()
        change = max(target_change, guide_change)
        history.append(Iteration(float(objective), target_residual, guide_residual, change))
        converged = max(target_residual, guide_residual, change) < settings.tolerance
    return Codes(target.codes, side, history, converged)


def solve(y: np.ndarray, z: np.ndarray, phi_y: Any, phi_z: Any, **settings: Any) -> Codes:
    """Solve (12) for the codes of both images.

    Args:
        y: The target, which is flattened.
        z: The guide, which is flattened.
        phi_y: The target's dictionary: a matrix or SciPy operator of shape (y.size, codes).
        phi_z: The guide's dictionary, of shape (z.size, codes).
        **settings: Any of the following.
            `kappa` (1): the weight of the coupling term.
            `iterations` (500): the maximum number of multiplier updates, the paper's K + 1.
            `steps` (5): the proximal steps per iteration, the paper's T + 1.
            `penalty` (5): the augmented Lagrangian's weight, relative to the data's scale.
            `tolerance` (1e-4): the solver stops once both relative residuals and the relative
            change of the codes are below it.

    Returns:
        The codes as vectors, and the convergence history.

    Raises:
        InputError: The shapes are inconsistent, an image is not finite, or a setting is out of
            range.
    """
    config = _SolverSettings(**settings)
    target = _ModalityState(y, phi_y, config.penalty)
    guide = _ModalityState(z, phi_z, config.penalty)
    return _run_solver(target, guide, guide.codes, config)


def solve_with_side(y: np.ndarray, phi: Any, side: np.ndarray, **settings: Any) -> Codes:
    """Solve (13) for the codes of one image, given those of the other.

    Args:
        y: The image, which is flattened.
        phi: Its dictionary: a matrix or SciPy operator of shape (y.size, side.size).
        side: The side information: the other image's codes.
        **settings: The settings of `solve`.

    Returns:
        The image's codes as `target`, the flattened `side` as `guide`, and the convergence history.

    Raises:
        InputError: The shapes are inconsistent, `y` is not finite, or a setting is out of range.
    """
    config = _SolverSettings(**settings)
    return _run_solver(_ModalityState(y, phi, config.penalty), None, np.ravel(side), config)


def code_images(
    target: np.ndarray,
    guide: np.ndarray,
    dictionaries: tuple[np.ndarray, np.ndarray],
    **settings: Any,
) -> Codes:
    """Solve (11) for the convolutional codes of two images.

    Args:
        target: An array of shape (height, width) or (height, width, channels).
        guide: An array of the same height and width.
        dictionaries: The target's filters and the guide's, as `convolutional` takes them.
        **settings: The settings of `solve`.

    Returns:
        Codes of shape (height, width, atoms). They are computed in float32 if the images and the
        dictionaries are float32.

    Raises:
        InputError: The shapes are inconsistent, an image is not finite, or a setting is out of
            range.
    """
    size = ensure_channel_axis(target).shape[:2]
    codes = solve(
        target, guide, *(convolutional(filters, size) for filters in dictionaries), **settings
    )
    return replace(
        codes, target=codes.target.reshape(*size, -1), guide=codes.guide.reshape(*size, -1)
    )
