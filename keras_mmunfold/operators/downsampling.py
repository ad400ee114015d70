"""The forward operator H from an image to a sensor's samples, and its pseudo-inverse U."""

import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import PSF, BandedMatrix, apply_separable_matrices

# In samples. The length of the exponential image covariance K that the pseudo-inverse assumes.
_CORRELATION_LENGTH = 3.0
_MIN_RIDGE = 1e-4  # Relative to the image variance.


class AxisDownsampling:
    """H and U along one axis. `forward` is H, as a (sample_count, pixel_count) float32 matrix.

    Args:
        psf: The sensor's point spread function.
        origin: Pixel coordinate of the first sample's center.
        spacing: Distance between samples, in pixels.
        sample_count: Length of the low-resolution axis.
        pixel_count: Length of the high-resolution axis.
        ridge: Additional regularization of U, relative to the image variance.
    """

    def __init__(
        self,
        psf: PSF,
        origin: float,
        spacing: float,
        sample_count: int,
        pixel_count: int,
        ridge: float = 0.0,
    ) -> None:
        self.forward = psf.build_matrix(origin, spacing, sample_count, pixel_count)
        self._origin, self._spacing = origin, spacing
        self._ridge = _MIN_RIDGE + ridge
        self._banded_matrices: dict[str, BandedMatrix] = {}

    def get_banded_matrix(self, name: str) -> BandedMatrix:
        """Get a matrix in the form that is fastest to apply.

        Args:
            name: "forward", "pseudo_inverse" or "interpolation".

        Returns:
            That attribute, converted once.
        """
        if name not in self._banded_matrices:
            self._banded_matrices[name] = BandedMatrix(getattr(self, name))
        return self._banded_matrices[name]

    @cached_property
    def interpolation(self) -> np.ndarray:
        """Linear interpolation of the samples, as a (pixel_count, sample_count) float32 matrix."""
        sample_count, pixel_count = self.forward.shape
        positions = ((np.arange(pixel_count) - self._origin) / self._spacing).astype(np.float32)
        distances = positions.clip(0, sample_count - 1)[:, None] - np.arange(
            sample_count, dtype=np.float32
        )
        return np.maximum(1 - np.abs(distances), 0)

    @cached_property
    def pseudo_inverse(self) -> np.ndarray:
        """U = K H' (H K H' + ridge)^-1, as a (pixel_count, sample_count) float32 matrix.

        It gives the most probable image for the samples. Rows sum to 1, to preserve constants.
        """
        sample_count, pixel_count = self.forward.shape
        decay = np.exp(
            -np.minimum(np.arange(pixel_count) / (_CORRELATION_LENGTH * self._spacing), 30)
        )
        mirrored = np.concatenate([decay[:0:-1], decay])
        covariance = np.lib.stride_tricks.sliding_window_view(mirrored, pixel_count)[::-1].copy()
        cross_covariance = self.forward @ covariance
        inverse = np.linalg.solve(
            cross_covariance @ self.forward.T + self._ridge * np.eye(sample_count), cross_covariance
        ).T
        inverse /= inverse.sum(axis=1, keepdims=True)
        # Zeroing negligible weights keeps the matrix banded.
        return np.where(np.abs(inverse) > 1e-7, inverse, 0).astype(np.float32)


# Most tiles, and most images of a batch, have the same operators.
_get_axis_operator = lru_cache(64)(AxisDownsampling)


@lru_cache(16)
def _compose_axes(axis: AxisDownsampling, output: AxisDownsampling) -> AxisDownsampling:
    composed = copy.copy(axis)
    composed.pseudo_inverse = output.forward @ axis.pseudo_inverse
    composed.interpolation = output.forward @ axis.interpolation
    composed._banded_matrices = {}
    return composed


@dataclass(frozen=True)
class Downsampling:
    """The separable operators H and U for one window of a high-resolution image.

    Attributes:
        y_axis: The vertical operators.
        x_axis: The horizontal operators.
    """

    y_axis: AxisDownsampling
    x_axis: AxisDownsampling

    @classmethod
    def from_grid(
        cls, psf: PSF, sample_grid: Grid, image_size: tuple[int, ...], ridge: float = 0.0
    ) -> Downsampling:
        """Build the operators for a sampling grid.

        Args:
            psf: The sensor's point spread function.
            sample_grid: The samples' positions on the image. It must not be rotated.
            image_size: (height, width, ...) of the high-resolution image.
            ridge: Additional regularization of U, relative to the image variance.

        Returns:
            The operators, whose matrices are cached.
        """
        (dx, _, x), (_, dy, y) = sample_grid.matrix[:2].round(9).tolist()
        x, y = x + psf.offset[0] * dx, y + psf.offset[1] * dy
        return cls(
            _get_axis_operator(psf, y, dy, sample_grid.size[0], image_size[0], ridge),
            _get_axis_operator(psf, x, dx, sample_grid.size[1], image_size[1], ridge),
        )

    def forward(self, image: np.ndarray) -> np.ndarray:
        """Apply H: filter with the PSF, and sample.

        Args:
            image: (height, width) high-resolution image, with an optional band axis.

        Returns:
            The samples, with the band axis of `image`.
        """
        return self._apply_matrices("forward", image)

    def pseudo_inverse(self, samples: np.ndarray, rows: slice | None = None) -> np.ndarray:
        """Apply U: upsample so that `forward` approximately reproduces the samples.

        Args:
            samples: (sample rows, sample columns) array, with an optional band axis.
            rows: The rows of the result to compute. None computes all.

        Returns:
            The high-resolution image, with the band axis of `samples`.
        """
        return self._apply_matrices("pseudo_inverse", samples, rows)

    def interpolate(self, samples: np.ndarray, rows: slice | None = None) -> np.ndarray:
        """Upsample bilinearly, which does not overshoot as `pseudo_inverse` does.

        Args:
            samples: (sample rows, sample columns) array, with an optional band axis.
            rows: The rows of the result to compute. None computes all.

        Returns:
            The high-resolution image, with the band axis of `samples`.
        """
        return self._apply_matrices("interpolation", samples, rows)

    def with_output(self, output: Downsampling) -> Downsampling:
        """Fold another operator into the upsampling, which avoids the high-resolution image.

        Args:
            output: An operator for the same high-resolution image.

        Returns:
            Operators whose `pseudo_inverse` and `interpolate` are followed by `output.forward`.
        """
        return Downsampling(
            _compose_axes(self.y_axis, output.y_axis), _compose_axes(self.x_axis, output.x_axis)
        )

    def _apply_matrices(
        self, name: str, image: np.ndarray, rows: slice | None = None
    ) -> np.ndarray:
        y_matrix = getattr(self.y_axis, name)[rows] if rows else self.y_axis.get_banded_matrix(name)
        return apply_separable_matrices(y_matrix, self.x_axis.get_banded_matrix(name), image)
