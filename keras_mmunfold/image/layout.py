"""Inference of the band axis and of the alpha band, for arrays and files that declare neither."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.grid import has_same_aspect_ratio
from keras_mmunfold.image.resampling import ensure_channel_axis, resize_image
from keras_mmunfold.image.values import get_full_scale

# An axis up to this long, opposite a longer one, holds bands rather than rows or columns.
MAX_COLOR_BANDS = 4  # RGBA.
_MAX_GUIDE_BANDS = 16  # A multispectral camera. No useful guide is this few pixels high or wide.
_ALPHA_SAMPLE_PIXELS = 2**20
# In pixels. A cube and its guide are subsampled to about these heights before they are correlated.
_CUBE_SAMPLE_HEIGHT, _GUIDE_SAMPLE_HEIGHT = 128, 512
# The difference in absolute correlation by which a cube's bands-last layout must be the better one.
_MIN_CORRELATION_MARGIN = 0.4


class Layout(NamedTuple):
    """One interpretation of an array's axes.

    Attributes:
        size: (height, width).
        band_count: Length of the band axis, or 1 for a 2-D array.
        band_axis: 0 for bands first, or -1 for bands last.
    """

    size: tuple[int, int]
    band_count: int
    band_axis: int = -1

    @classmethod
    def from_shape(cls, shape: Sequence[int], band_axis: int = -1) -> Layout:
        """Interpret an array's shape.

        Args:
            shape: A shape with 2 or 3 axes.
            band_axis: 0 or -1. It is ignored for 2 axes.

        Returns:
            The layout with that band axis.
        """
        if len(shape) == 2:
            return cls((shape[0], shape[1]), 1)
        size = (shape[1], shape[2]) if band_axis == 0 else (shape[0], shape[1])
        return cls(size, shape[band_axis], band_axis)


class LayoutCandidates(NamedTuple):
    """The possible layouts of one image.

    Attributes:
        name: The image's name in error messages.
        layouts: The layouts, with the default first.
        get_pixels: Returns the bands-last pixels of a layout, which may be lazy. It is called only
            for a target whose three axes are equal, and for its guide. None rejects such a target.
        nodata_values: Values to ignore in those pixels.
    """

    name: str
    layouts: Sequence[Layout]
    get_pixels: Callable[[Layout], Any] | None = None
    nodata_values: Sequence[float] = ()


def _select_plausible_layouts(layouts: Sequence[Layout], is_guide: bool) -> list[Layout]:
    """Discard or demote the layouts that would make an image a few pixels high or wide."""
    if colors := [x for x in layouts if x.band_axis == -1 and x.band_count <= MAX_COLOR_BANDS]:
        return colors
    if is_guide:
        return [x for x in layouts if x.band_count <= _MAX_GUIDE_BANDS] or list(layouts)
    return sorted(layouts, key=lambda layout: layout.band_count > MAX_COLOR_BANDS)


def _is_compatible(target: Layout, guide: Layout, same_size: bool) -> bool:
    if same_size:
        return target.size == guide.size
    return min(np.subtract(guide.size, target.size)) >= 0 and has_same_aspect_ratio(
        target.size, guide.size
    )


def _has_exact_aspect_ratio(target: Layout, guide: Layout) -> bool:
    return target.size[0] * guide.size[1] == target.size[1] * guide.size[0]


def _subsample_pixels(pixels: Any, step: int) -> np.ndarray:
    """Read every `step`-th row and column of an array, a lazy plane or a Dask array."""
    sample = pixels[::step, ::step]
    return sample.compute() if hasattr(sample, "dask") else sample


def _compute_band_mean(image: LayoutCandidates, layout: Layout, height: int) -> np.ndarray | None:
    """Average the bands of about `height` rows, or return None if no valid pixels are available."""
    if image.get_pixels is None or (pixels := image.get_pixels(layout)).dtype.kind not in "uif":
        return None
    sample = ensure_channel_axis(_subsample_pixels(pixels, max(layout.size[0] // height, 1)))
    sample = np.ma.masked_where(np.isin(sample, image.nodata_values), sample)
    mean = np.ma.masked_invalid(sample).mean(axis=-1, dtype=np.float64)
    return mean.filled(mean.mean()) if mean.count() else None


def _compute_correlation(plane: np.ndarray, guide: np.ndarray) -> float:
    """Correlate a plane with the downsampled guide, in absolute value, or return 0 if constant.

    Row and column means are removed first. The wrong layout averages over a spatial axis, which
    leaves stripes that would correlate with any brightness gradient in the guide.
    """
    planes = np.stack([plane, resize_image(guide[..., None], plane.shape)[..., 0]])
    for axis in (1, 2):
        planes -= planes.mean(axis=axis, keepdims=True)
    norm = np.linalg.norm(planes, axis=(1, 2)).prod()
    return float(abs(np.vdot(*planes)) / norm) if norm else 0.0


def _is_bands_last_cube(
    target: LayoutCandidates, guide: LayoutCandidates, pairs: Sequence[tuple[Layout, Layout]]
) -> bool:
    """Whether the only ambiguity is a target with three equal axes whose content is bands last."""
    layout, guide_layout = pairs[0]
    layouts = [layout._replace(band_axis=axis) for axis in (-1, 0)]
    if set(pairs) != {(x, guide_layout) for x in layouts}:
        return False
    last, first = (_compute_band_mean(target, x, _CUBE_SAMPLE_HEIGHT) for x in layouts)
    guide_mean = _compute_band_mean(guide, guide_layout, _GUIDE_SAMPLE_HEIGHT)
    if last is None or first is None or guide_mean is None:
        return False
    margin = _compute_correlation(last, guide_mean) - _compute_correlation(first, guide_mean)
    return margin >= _MIN_CORRELATION_MARGIN


def infer_layouts(
    target: LayoutCandidates, guide: LayoutCandidates, remedy: str, *, same_size: bool = False
) -> tuple[Layout, Layout]:
    """Select the layouts in which a target and its guide have the same aspect ratio.

    If several are compatible, bands last is accepted in two cases: only it has exactly the guide's
    aspect ratio, or the target's three axes are equal and its band mean correlates with the guide
    clearly better than that of bands first.

    Args:
        target: The target's possible layouts.
        guide: The guide's possible layouts.
        remedy: Instructions that end the error message.
        same_size: Whether to require equal sizes instead of equal aspect ratios.

    Returns:
        The target's and the guide's layout. These are the defaults if none are compatible, because
        the guide may have a wider field of view.

    Raises:
        InputError: The band axis is ambiguous.
    """
    pairs = list(
        product(
            _select_plausible_layouts(target.layouts, is_guide=False),
            _select_plausible_layouts(guide.layouts, is_guide=True),
        )
    )
    compatible = [pair for pair in pairs if _is_compatible(*pair, same_size)]
    if len(compatible) <= 1:
        return (compatible or pairs)[0]
    target_layouts, guide_layouts = (
        dict.fromkeys(column) for column in zip(*compatible, strict=True)
    )
    name, layouts = (
        (target.name, target_layouts) if len(target_layouts) > 1 else (guide.name, guide_layouts)
    )
    exact = [pair for pair in compatible if _has_exact_aspect_ratio(*pair)]
    if len(exact) == 1 and exact[0][0 if layouts is target_layouts else 1].band_axis == -1:
        return exact[0]
    if _is_bands_last_cube(target, guide, compatible):
        return next(pair for pair in compatible if pair[0].band_axis == -1)
    options = " or ".join(f"{x.band_count} bands of {x.size[1]}x{x.size[0]}" for x in layouts)
    raise InputError(
        f"{name} is ambiguous: its first or its last axis may be the band axis ({options}); "
        f"{remedy}"
    )


def _is_full_scale(value: float, dtype: np.dtype) -> bool:
    dtype_maximum = 1 if dtype.kind == "f" else np.iinfo(dtype).max
    return value == dtype_maximum or value in (2**bits - 1 for bits in range(8, 17))


def classify_band(band: np.ndarray) -> Literal["alpha", "data", "ambiguous"]:
    """Classify a band as alpha if at least half of its nonzero values are fully opaque.

    Fully opaque is the dtype's maximum (1 for floats), or 2**n - 1 for n of 8 or more bits.

    Args:
        band: Values of any shape. Masked and non-finite values are ignored.

    Returns:
        "alpha", "data", or "ambiguous" for a float band of only 0 and 1, because binary alpha and
        a cloud mask have the same values.
    """
    values = np.ma.compressed(band)
    values = values[np.isfinite(values)]
    if not values.any():
        return "data"
    maximum = values.max().item()
    opaque_count, nonzero_count = np.count_nonzero(values == maximum), np.count_nonzero(values)
    if not _is_full_scale(maximum, values.dtype) or 2 * opaque_count < nonzero_count:
        return "data"
    is_binary = opaque_count == nonzero_count < values.size
    return "ambiguous" if is_binary and maximum == 1 else "alpha"


def get_opaque_value(alpha: np.ndarray) -> float:
    """Infer the value that means fully opaque.

    Args:
        alpha: An alpha plane.

    Returns:
        The full scale of its bit depth, such as 255 for 8-bit data in any dtype.
    """
    if _is_full_scale(maximum := alpha.max().item(), alpha.dtype):
        return maximum
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _sample_alpha_candidate(pixels: Any) -> np.ndarray | None:
    """A subsample of the image, or None if it does not have 2 or 4 numeric bands."""
    if pixels.ndim != 3 or pixels.shape[-1] not in (2, 4) or pixels.dtype.kind not in "uif":
        return None
    step = max(int(np.sqrt(pixels.shape[0] * pixels.shape[1] / _ALPHA_SAMPLE_PIXELS)), 1)
    return _subsample_pixels(pixels, step)


def _exceeds_unit_range(sample: np.ndarray) -> bool:
    """Whether the color bands show that 1 is not full scale."""
    return bool(np.ma.median(np.ma.masked_invalid(sample[..., :-1])) > 1)


def has_alpha_band(pixels: Any, name: str, nodata_values: Sequence[float] = ()) -> bool:
    """Infer whether the last of 2 or 4 bands is alpha.

    Args:
        pixels: NumPy or Dask array with its bands last.
        name: The image's name in error messages.
        nodata_values: Values to ignore in the last band.

    Returns:
        Whether the band is alpha. It is False for any other band count.

    Raises:
        InputError: The band could equally be alpha or a mask that is data.
    """
    if (sample := _sample_alpha_candidate(pixels)) is None:
        return False
    band = sample[..., -1]
    band_type = classify_band(np.ma.masked_where(np.isin(band, nodata_values), band))
    if band_type != "ambiguous":
        return band_type == "alpha"
    if _exceeds_unit_range(sample):
        return False
    raise InputError(
        f"the last band of {name} holds only 0.0 and 1.0, so it may be alpha or a mask such as a "
        "cloud mask; remove that band, and set any transparent pixels to NaN"
    )


def has_frame_alpha(pixels: np.ndarray) -> bool:
    """Infer whether the last of a fusion frame's 2 or 4 bands is alpha.

    Fusion cannot process that band as data. Unlike `has_alpha_band`, this therefore also accepts a
    float band of 0 and 1, a uniform opacity, and a noise-free band that reaches half of full scale,
    such as a gradient.

    Args:
        pixels: Array with its bands last.

    Returns:
        Whether the band is alpha. It is False for any other band count.
    """
    if (sample := _sample_alpha_candidate(pixels)) is None:
        return False
    band = sample[..., -1]
    if (band_type := classify_band(band)) != "data":
        return band_type == "alpha" or not _exceeds_unit_range(sample)
    values = np.ma.masked_invalid(band).compressed()
    if not values.any():
        return False
    maximum, limit = values.max().item(), get_full_scale(values.dtype)
    if values.min() == maximum:
        return True
    is_in_range = _is_full_scale(maximum, values.dtype) or limit / 2 <= maximum <= limit
    return is_in_range and is_noise_free(np.ma.filled(sample.astype(np.float32), np.nan)[None], -1)


def is_noise_free(patches: np.ndarray, band_index: int) -> bool:
    """Detect a synthetic band, such as a mask or class labels, which must not be denoised.

    Args:
        patches: (count, height, width, bands) floats, with NaN for nodata.
        band_index: The band to test.

    Returns:
        Whether the band is binary, or is smooth to within rounding and smoother than the others.
    """
    values = patches[..., band_index]
    values = values[np.isfinite(values)]
    if len(np.unique(values)) <= 2:
        return True
    differences = np.abs(np.diff(np.diff(patches, axis=1), axis=2)).reshape(-1, patches.shape[-1])
    differences = differences[np.isfinite(differences).all(axis=1) & differences.any(axis=1)]
    if not len(differences):
        return False
    roughness = np.median(differences, axis=0)
    # The second differences of a smooth ramp that was rounded to integers, or to 8 bits.
    rounding = 1.0 if (values == values.round()).all() else 1.01 / 255 * np.abs(values).max()
    return bool(roughness[band_index] <= min(rounding, np.delete(roughness, band_index).mean() / 2))
