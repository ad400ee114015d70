"""The forward model of the sensor that produced a target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from keras_mmunfold.image.grid import Grid, Window, get_full_window, get_window_size
from keras_mmunfold.image.raster_image import ImageFormat, RasterImage
from keras_mmunfold.image.resampling import PSF, ensure_channel_axis, make_translation
from keras_mmunfold.operators.downsampling import Downsampling
from keras_mmunfold.operators.sensor_file import (
    read_sensor_fields,
    write_sensor_fields,
)

_MAX_BORDER_SHIFT = 16  # In guide pixels. An uncovered border up to this width is extrapolated.
# In guide pixels, per axis. Grids whose bounds differ by less on average are interchangeable.
_GRID_TOLERANCE = 0.15


def select_guide_window(grids: Sequence[Grid], guide_size: tuple[int, int]) -> Window:
    """Select the part of a guide that a result covers.

    Args:
        grids: The positions of the target's bands, in the guide's coordinates.
        guide_size: The guide's (height, width).

    Returns:
        The entire guide if the bands miss only a narrow border of it, and otherwise the part that
        all bands cover.
    """
    full_window = get_full_window(guide_size)
    if all(
        grid.get_footprint(guide_size, max(_MAX_BORDER_SHIFT, 2 * grid.spacing)) == full_window
        for grid in grids
    ):
        return full_window
    rows, columns = (
        slice(start := max(x.start for x in spans), max(min(x.stop for x in spans), start + 1))
        for spans in zip(*(grid.get_footprint(guide_size) for grid in grids), strict=True)
    )
    return rows, columns


@dataclass(frozen=True)
class Sensor:
    """The PSF, sampling grid and noise that relate a target to the scene in its guide.

    Attributes:
        filters: One PSF for all bands, or one for each band.
        grids: The target's pixel grid in guide coordinates: one for all bands, or one for each.
        window: The rows and columns of the guide that the target covers.
        target_format: The size, band count, dtype and value ranges of the target.
        guide_format: Those of the guide.
        offset: Rightward and downward displacement of the target, in guide pixels, from the
            position that its size or its georeferencing implies.
        noise: Standard deviation of each band, in its units. It is an upper bound, because
            high frequencies that the guide lacks are indistinguishable from noise.
        fit: The fraction of the target's high-pass variance that the guide explains, from 0 to 1.
        mismatch: The target's high-frequency energy in excess of what the PSF can transmit, from
            `estimate_aliasing_level`.
        origin: The source of `blur`: "measured", "given", or "assumed" if the guide explains too
            little of the target to estimate it.
        enlarged: The factor by which the input target had already been upsampled.
        upsampling: The interpolation by which it had been upsampled, one of `UPSAMPLING_NAMES`.
        is_doubtful: Whether the images match nowhere, so that `grids` is only an assumption.
    """

    filters: tuple[PSF, ...]
    grids: tuple[Grid, ...]
    window: Window
    target_format: ImageFormat
    guide_format: ImageFormat
    offset: tuple[float, float] = (0.0, 0.0)
    noise: tuple[float, ...] = ()
    fit: float = 0.0
    mismatch: float = 0.0
    origin: str = "assumed"
    enlarged: int = 1
    upsampling: str = "bicubic"
    is_doubtful: bool = False

    @property
    def samples(self) -> Grid:
        """The pixel grid of the first band, in guide coordinates."""
        return self.grids[0]

    @property
    def ratio(self) -> float:
        """The distance between samples, in guide pixels."""
        return self.samples.spacing

    @property
    def blur(self) -> float | tuple[float, ...]:
        """The MTF at the samples' Nyquist frequency: a number, or one for each band."""
        gains = tuple(psf.compute_mtf_at_nyquist(self.ratio) for psf in self.filters)
        return gains if len(gains) > 1 else gains[0]

    @property
    def sampling(self) -> str:
        """The PSF's kernel: "gaussian" for optics, or "bicubic", "box" or "cubic" for resizing."""
        return self.filters[0].name

    @property
    def motion(self) -> np.ndarray:
        """The 2x3 affine transform from a pixel (x, y, 1) of the first band to guide coordinates.

        It approximates a homography, which `transforms` holds exactly.
        """
        if not self.samples.is_projective:
            return self.samples.matrix[:2]
        pixels = np.c_[Grid(self.samples.size).corners, np.ones(4)]
        return np.linalg.lstsq(pixels, self.samples.corners)[0].T

    @property
    def transforms(self) -> np.ndarray:
        """For each band, the 3x3 transform from a target pixel (x, y, 1) to guide coordinates."""
        matrices = [grid.with_size(self.target_format.size).matrix for grid in self.grids]
        return np.array(matrices * (self.target_format.band_count // len(matrices)))

    @property
    def result_grid(self) -> Grid:
        """The guide's grid in `window`, or the upsampled target's grid if they nearly coincide.

        Chromatic aberration displaces bands by about 0.1 pixels. Correcting an offset that small
        would only resample the measured values.
        """
        window = Grid(get_window_size(self.window)).crop_window(*self.window)
        target_grid = self.samples.scale_size(max(round(self.ratio), 1))
        x, y, _ = window.relative_to(target_grid).matrix @ [
            window.size[1] / 2,
            window.size[0] / 2,
            1,
        ]
        nearest = target_grid.compose_transform(
            make_translation(round(x - window.size[1] / 2), round(y - window.size[0] / 2)),
            window.size,
        )
        distance = np.abs(np.subtract(nearest.compute_bounds(), window.compute_bounds())).mean()
        return nearest if distance < _GRID_TOLERANCE else window

    def shrink(self, image: np.ndarray) -> np.ndarray:
        """Apply the forward model: filter with the PSF, and sample on the target's grid.

        Args:
            image: (height, width) or (height, width, bands) high-resolution image of `window`,
                such as a result of `upscale`.

        Returns:
            A float32 image with the target's height and width, and the bands of `image`.
        """
        bands = ensure_channel_axis(np.asarray(image, np.float32))
        count = max(len(self.filters), len(self.grids))
        downsampled = []
        for index, group in enumerate(np.dsplit(bands, count)):
            sensor = self.select_band(index)
            samples = sensor.samples.relative_to(self.result_grid)
            if samples.is_rotated:
                aligned_grid = samples.scale_size(self.ratio)
                group = aligned_grid.read_array(group)
                samples = samples.relative_to(aligned_grid)
            operator = Downsampling.from_grid(sensor.filters[0], samples, group.shape)
            downsampled.append(operator.forward(group))
        return np.dstack(downsampled).reshape(*self.samples.size, *np.shape(image)[2:])

    def check_images(self, target: RasterImage, guide: RasterImage) -> None:
        """Check that a pair can be from this sensor's rig.

        Args:
            target: The image that the sensor describes.
            guide: Its guide.

        Raises:
            InputError: An image has another size, band count or dtype than the rig's.
        """
        self.target_format.check_image(target, "the sensor was calibrated for a target of")
        self.guide_format.check_image(guide, "the sensor was calibrated for a guide of")

    def select_band(self, index: int) -> Sensor:
        """Restrict the sensor to one band.

        Args:
            index: The band's index.

        Returns:
            A sensor with the same window.
        """

        def select[Value](values: tuple[Value, ...]) -> tuple[Value, ...]:
            return values[index : index + 1] if len(values) > 1 else values

        ranges = select(self.target_format.ranges)
        return replace(
            self,
            filters=select(self.filters),
            grids=select(self.grids),
            noise=select(self.noise),
            target_format=replace(self.target_format, band_count=1, ranges=ranges),
        )

    def save(self, path: str | PathLike[str], overwrite: bool = True) -> None:
        """Write the sensor as a JSON file, atomically.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.

        Raises:
            OSError: The file cannot be written.
        """
        write_sensor_fields(Path(path), vars(self), overwrite)

    @staticmethod
    def load(path: str | PathLike[str]) -> Sensor:
        """Read a sensor file, which `save` or a person wrote.

        Args:
            path: The JSON file.

        Returns:
            The sensor.

        Raises:
            InputError: The file is no valid sensor file, or a later release wrote it.
            OSError: The file cannot be read.
        """
        fields = read_sensor_fields(Path(path))
        fields.setdefault(
            "window", select_guide_window(fields["grids"], fields["guide_format"].size)
        )
        return Sensor(**fields)

    def format_fields(self) -> dict[str, str]:
        """Describe the estimates, for the one-line summary that `str` returns.

        Returns:
            Text for the keys "ratio", "psf", "offset", "window" and "fit", in that order.
        """
        mtfs = np.atleast_1d(self.blur)
        mtf_range = f"{mtfs.min():.2f}" + f" to {mtfs.max():.2f}" * bool(np.ptp(mtfs))
        reason = ": the guide cannot tell" * (self.origin == "assumed")
        rows, columns = self.window
        height, width = get_window_size(self.window)
        geometry = f"{width}x{height}+{columns.start}+{rows.start}"
        offset = "offset {:+.2f}, {:+.2f}".format(*np.round(self.offset, 2) + 0.0)
        if len(self.grids) > 1:
            distance = max(math.dist(a.center, b.center) for a in self.grids for b in self.grids)
            offset += f", bands up to {distance:.1f} pixels apart"
        return {
            "ratio": f"{self.ratio:.3g} times" + ", already enlarged" * (self.enlarged > 1),
            "psf": f"blur {mtf_range} ({self.sampling}, {self.origin}{reason})",
            "offset": offset,
            "window": f"window {geometry}" + " (doubtful)" * self.is_doubtful,
            "fit": f"the guide explains {self.fit:.0%} of the detail",
        }

    def __str__(self) -> str:
        return "; ".join(self.format_fields().values())


SensorSpec = Sensor | str | PathLike[str] | None


def open_sensor(sensor: SensorSpec) -> Sensor | None:
    """Resolve the `sensor` option.

    Args:
        sensor: A sensor, the path of a sensor file, or None.

    Returns:
        The sensor, or None.
    """
    return sensor if sensor is None or isinstance(sensor, Sensor) else Sensor.load(sensor)


def concatenate_sensors(sensors: Sequence[Sensor], target_format: ImageFormat) -> Sensor:
    """Invert `Sensor.select_band`.

    Args:
        sensors: One sensor for each band.
        target_format: The format of the target with all its bands.

    Returns:
        The sensor of all bands.
    """
    return replace(
        sensors[0],
        filters=tuple(sensor.filters[0] for sensor in sensors),
        grids=tuple(sensor.samples for sensor in sensors),
        target_format=target_format,
        noise=tuple(sigma for sensor in sensors for sigma in sensor.noise),
        fit=float(np.mean([sensor.fit for sensor in sensors])),
        mismatch=max(sensor.mismatch for sensor in sensors),
    )
