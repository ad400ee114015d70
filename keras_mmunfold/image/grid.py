"""Windows, and the sampling grids through which an image is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_mmunfold.image.resampling import (
    PSF,
    apply_separable_matrices,
    blur_image,
    make_resize_matrix,
    make_translation,
    shift_subpixel,
    warp_image,
)

Window = tuple[slice, slice]  # (rows, columns)
WindowReader = Callable[[slice, slice], np.ndarray]

_MATRIX_TOLERANCE = 1e-9  # Matrix entries that differ by less are equal.
_MIN_ANTIALIASED_SPACING = 1.1  # In image pixels. Finer grids are interpolated without a low-pass.


def to_homogeneous(matrix: np.ndarray) -> np.ndarray:
    """Convert a transform to a form that can be multiplied and inverted.

    Args:
        matrix: 2x3 affine or 3x3 projective transform.

    Returns:
        3x3 float64 matrix.
    """
    return np.array([*matrix.tolist(), [0, 0, 1]][:3], float)


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply a projective transform to points.

    Args:
        points: Coordinates (x, y), of shape (count, 2).
        transform: A 3x3 matrix.

    Returns:
        The transformed coordinates, of shape (count, 2).
    """
    homogeneous = points @ transform[:, :2].T + transform[:, 2]
    return homogeneous[:, :2] / homogeneous[:, 2:]


def get_full_window(size: tuple[int, ...]) -> Window:
    """Build the window that covers an entire image.

    Args:
        size: (height, width, ...) of the image.

    Returns:
        Row and column slices with explicit bounds.
    """
    return slice(0, size[0]), slice(0, size[1])


def has_same_aspect_ratio(
    smaller_size: tuple[int, ...], larger_size: tuple[int, ...], tolerance: float = 1.01
) -> bool:
    """Compare two aspect ratios, allowing for rounding of the smaller size.

    Args:
        smaller_size: (height, width), each of which may be off by one pixel.
        larger_size: Exact (height, width).
        tolerance: Largest accepted ratio between the vertical and horizontal scale factors.

    Returns:
        Whether one scale factor relates the sizes.
    """
    min_ratio = np.divide(larger_size, np.add(smaller_size, 1)).max()
    return bool(
        min_ratio
        <= tolerance * np.divide(larger_size, np.maximum(np.subtract(smaller_size, 1), 0.5)).min()
    )


def get_window_size(window: Window) -> tuple[int, int]:
    """Measure a window.

    Args:
        window: Row and column slices with explicit bounds and a step of 1.

    Returns:
        (height, width).
    """
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def unite_windows(windows: Sequence[Window]) -> Window:
    """Compute the bounding box of windows.

    Args:
        windows: Row and column slices with explicit bounds.

    Returns:
        The smallest window that contains them all.
    """
    rows, columns = (
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*windows, strict=True)
    )
    return rows, columns


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first - second).max() <= _MATRIX_TOLERANCE)


def _crop_with_edge_padding(
    image: np.ndarray, origin: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Crop `size` pixels from (y, x) = `origin`, replicating the border outside the image."""
    start = np.clip(origin, 0, np.subtract(image.shape[:2], 1))
    stop = np.clip(origin + size, start + 1, image.shape[:2])
    crop, padding = image[start[0] : stop[0], start[1] : stop[1]], size - (stop - start)
    if not padding.any():
        return crop
    before = np.clip(start - origin, 0, padding)
    widths = [*zip(before, padding - before, strict=True), (0, 0)]
    return np.pad(crop, widths[: image.ndim], "edge")


@dataclass(frozen=True)
class Grid:
    """A sampling grid on an image. Pixel centers are at integer coordinates.

    Attributes:
        size: (height, width) of the grid.
        matrix: 3x3 affine or projective transform from a grid pixel (x, y, 1) to image coordinates.
    """

    size: tuple[int, int]
    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))

    @property
    def center(self) -> np.ndarray:
        """The (x, y) image coordinates of the grid's center."""
        return transform_points((np.array([self.size[::-1]]) - 1) / 2, self.matrix)[0]

    @property
    def corners(self) -> np.ndarray:
        """The (x, y) image coordinates of the grid's outer corners, clockwise from the top left."""
        corners = np.multiply([(0, 0), (1, 0), (1, 1), (0, 1)], self.size[::-1]) - 0.5
        return transform_points(corners, self.matrix)

    @property
    def spacing(self) -> float:
        """The distance between grid pixels at the grid's center, in image pixels."""
        (a, b, c), (d, e, f), (g, h, i) = self.matrix.tolist()
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        weight = g * (self.size[1] - 1) / 2 + h * (self.size[0] - 1) / 2 + i
        return abs(determinant / weight**3) ** 0.5

    @property
    def is_projective(self) -> bool:
        """Whether the transform is a homography that is not affine."""
        return bool(self.matrix[2, 0] or self.matrix[2, 1])

    @property
    def is_rotated(self) -> bool:
        """Whether the transform has a rotation, a shear or a perspective."""
        shear = max(abs(self.matrix[0, 1]), abs(self.matrix[1, 0]))
        return bool(shear > _MATRIX_TOLERANCE) or self.is_projective

    @property
    def is_translation(self) -> bool:
        """Whether the transform is a pure translation."""
        return _are_equal(self.matrix[:, :2], np.eye(3, 2))

    def compose_transform(self, matrix: np.ndarray, size: tuple[int, int] | None = None) -> Grid:
        """Derive a grid from a transform relative to this one.

        Args:
            matrix: 2x3 or 3x3 transform from the new grid's pixels to this grid's.
            size: (height, width) of the new grid. None keeps the size.

        Returns:
            The new grid, on the same image.
        """
        product = self.matrix @ to_homogeneous(matrix)
        return Grid(size or self.size, product / product[2, 2])

    def with_size(self, size: tuple[int, int]) -> Grid:
        """Change the resolution.

        Args:
            size: New (height, width).

        Returns:
            A grid with the same extent.
        """
        return self.compose_transform(make_resize_matrix(size, self.size), size)

    def scale_size(self, factor: float) -> Grid:
        """Multiply the resolution.

        Args:
            factor: Multiplier of the height and width, which are rounded to at least 1.

        Returns:
            A grid with the same extent.
        """
        height, width = (max(round(length * factor), 1) for length in self.size)
        return self.with_size((height, width))

    def crop_window(self, rows: slice, columns: slice) -> Grid:
        """Restrict the grid to a window, which may extend past its border.

        Args:
            rows: Grid rows, with explicit bounds.
            columns: Grid columns, with explicit bounds.

        Returns:
            The window's grid, on the same image.
        """
        return self.compose_transform(
            make_translation(columns.start, rows.start), get_window_size((rows, columns))
        )

    def relative_to(self, other: Grid) -> Grid:
        """Express this grid in the coordinates of another.

        Args:
            other: A grid on the same image.

        Returns:
            A grid whose matrix maps to the pixels of `other`.
        """
        matrix = np.linalg.solve(other.matrix, self.matrix)
        matrix /= matrix[2, 2]
        return Grid(
            self.size,
            np.where(abs(matrix - matrix.round()) < _MATRIX_TOLERANCE, matrix.round(), matrix),
        )

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the bounding box of the grid's outer corners.

        Returns:
            The minimum and the maximum (y, x), in image coordinates.
        """
        coordinates = self.corners[:, ::-1]
        return coordinates.min(axis=0), coordinates.max(axis=0)

    def compute_distance(self, other: Grid) -> float:
        """Compare two positions of one grid.

        Args:
            other: A grid of the same extent, on the same image.

        Returns:
            The largest distance between corresponding corners along either axis, in image pixels.
        """
        return float(np.abs(self.corners - other.corners).max())

    def get_footprint(self, image_size: tuple[int, ...], margin: float = 0) -> Window:
        """Find the image pixels whose centers are inside the grid's bounding box.

        Args:
            image_size: (height, width, ...) of the image.
            margin: Padding of the bounding box, in image pixels.

        Returns:
            A window inside the image, of at least one pixel.
        """
        spans = []
        for low, high, length in zip(*self.compute_bounds(), image_size[:2], strict=True):
            first = math.ceil(min(max(low - margin - 1e-6, 0), length - 1))
            last = math.floor(min(max(high + margin - 1e-6, first), length - 1))
            spans.append(slice(first, last + 1))
        return spans[0], spans[1]

    def get_source_window(self, image_size: tuple[int, ...], rows: slice, columns: slice) -> Window:
        """Find the image pixels that `read` needs for a window of the grid.

        Args:
            image_size: (height, width, ...) of the image.
            rows: Grid rows, with explicit bounds.
            columns: Grid columns, with explicit bounds.

        Returns:
            The window's footprint plus `source_margin`, clipped to the image.
        """
        return self.crop_window(rows, columns).get_footprint(image_size, self.source_margin)

    @property
    def source_margin(self) -> float:
        """The interpolation halo that `read` needs around a footprint, in image pixels."""
        return 0 if self._is_integer_translation else 2 * max(self.spacing, 1) + 3

    @property
    def _is_integer_translation(self) -> bool:
        """Whether the grid's pixels coincide with the image's."""
        return self.is_translation and _are_equal(self.matrix[:2, 2], self.matrix[:2, 2].round())

    def read(
        self, read_window: WindowReader, image_size: tuple[int, ...], rows: slice, columns: slice
    ) -> np.ndarray:
        """Resample the image onto a window of the grid, replicating the image's border.

        Args:
            read_window: Returns the (height, width, bands) pixels of a window of the image.
            image_size: (height, width, ...) of the image.
            rows: Grid rows, with explicit bounds.
            columns: Grid columns, with explicit bounds.

        Returns:
            (rows, columns, bands) pixels, antialiased if the grid is coarser than the image.
        """
        source = self.get_source_window(image_size, rows, columns)
        image, window_grid = read_window(*source), self.crop_window(rows, columns)
        matrix = (
            to_homogeneous(make_translation(-source[1].start, -source[0].start))
            @ window_grid.matrix
        )
        if self.is_translation:
            if not self._is_integer_translation:
                image = shift_subpixel(image, *(matrix[:2, 2] - matrix[:2, 2].round()))
            return _crop_with_edge_padding(
                image, np.rint(matrix[1::-1, 2]).astype(int), window_grid.size
            )
        if self.spacing < _MIN_ANTIALIASED_SPACING:
            return warp_image(image, matrix, window_grid.size)
        if self.is_rotated:
            blurred = blur_image(image, 0.4 * np.sqrt(self.spacing**2 - 1))
            return warp_image(blurred, matrix, window_grid.size)
        (dx, _, x), (_, dy, y) = matrix[:2]
        y_matrix = PSF().build_matrix(y, dy, window_grid.size[0], image.shape[0])
        return apply_separable_matrices(
            y_matrix, PSF().build_matrix(x, dx, window_grid.size[1], image.shape[1]), image
        )

    def read_array(self, image: np.ndarray) -> np.ndarray:
        """Resample an array onto the entire grid, as `read` does.

        Args:
            image: (height, width, bands) pixels.

        Returns:
            (*size, bands) pixels.
        """
        return self.read(lambda y, x: image[y, x], image.shape, *get_full_window(self.size))

    def compute_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the image coordinates of every grid pixel.

        Returns:
            The y and the x coordinates, as arrays that broadcast to `size`.
        """
        y, x = np.ogrid[: self.size[0], : self.size[1]]
        (a, b, c), (d, e, f), (g, h, i) = self.matrix
        if not self.is_rotated:
            return e * y + f, a * x + c
        weight = g * x + h * y + i if self.is_projective else 1
        return (d * x + e * y + f) / weight, (a * x + b * y + c) / weight


def sample_nearest(image: np.ndarray, grid: Grid) -> np.ndarray:
    """Resample with nearest-neighbor interpolation, replicating the borders.

    Args:
        image: An array of shape (height, width, bands), of any dtype.
        grid: The output's pixels, in coordinates of `image`.

    Returns:
        An array of shape (*grid.size, bands), with the dtype of `image`.
    """
    y, x = (
        np.floor(coordinates + 0.5 + 1e-6).astype(int) for coordinates in grid.compute_coordinates()
    )
    if not grid.is_rotated:  # Two 1-D gathers are several times faster than one 2-D gather.
        return image.take(y.ravel(), 0, mode="clip").take(x.ravel(), 1, mode="clip")
    return image[y.clip(0, image.shape[0] - 1), x.clip(0, image.shape[1] - 1)]
