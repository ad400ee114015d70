"""Detection and replacement of nodata and outliers, so that they do not propagate in filters."""

import cv2
import numpy as np

from keras_mmunfold.image.values import saturate_cast

# Inverse squared distances of a pixel's 8 neighbors.
_NEIGHBOR_WEIGHTS = np.array([[0.5, 1, 0.5], [1, 0, 1], [0.5, 1, 0.5]])
# A point is an outlier if it differs from the local median by this many percentile ranges.
_POINT_OUTLIER_THRESHOLD = 6.0
_CHEBYSHEV_DISTANCES = np.abs(np.mgrid[-4:5, -4:5]).max(axis=0)  # From a 9x9 window's center.
_PSF_SUPPORT = np.ones((5, 5), np.uint8)


def _gather_neighborhoods(image: np.ndarray, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    """Gather the zero-padded 3x3 neighborhood of each index, as the last two axes."""
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)][: image.ndim])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[indices]


def inpaint_nodata(
    image: np.ndarray, nodata_mask: np.ndarray, guide: np.ndarray | None = None
) -> np.ndarray:
    """Fill nodata from the surrounding valid pixels.

    A pixel with valid neighbors gets their weighted mean, and any other the nearest valid value.

    Args:
        image: (height, width, bands) pixels.
        nodata_mask: Boolean mask with the shape of `image`.
        guide: (height, width, channels) normalized guide. Neighbors of a similar color get more
            weight, which preserves edges.

    Returns:
        The inpainted pixels in the dtype of `image`, or `image` itself if it has no nodata.
    """
    if not nodata_mask.any():
        return image
    filled = np.where(nodata_mask, 0, image).astype(np.result_type(image, np.float32), copy=False)
    for band in range(image.shape[-1]):
        is_missing, plane = nodata_mask[..., band], filled[..., band]
        if is_missing.all() or not is_missing.any():
            continue
        mask = is_missing.astype(np.uint8)
        distance, nearest = cv2.distanceTransformWithLabels(
            mask, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        plane[is_missing] = plane[~is_missing][nearest[is_missing] - 1]
        boundary = np.nonzero(is_missing & (distance < 1.5))
        weights = _gather_neighborhoods(~is_missing, boundary) * _NEIGHBOR_WEIGHTS
        if guide is not None:
            color_distance = np.square(
                _gather_neighborhoods(guide, boundary) - guide[boundary][..., None, None]
            ).sum(axis=1)
            weights = weights / (color_distance + 0.002)
        plane[boundary] = (weights * _gather_neighborhoods(plane, boundary)).sum(
            axis=(1, 2)
        ) / weights.sum(axis=(1, 2))
    return saturate_cast(filled, image.dtype)


def write_nodata(
    result: np.ndarray, source: np.ndarray, nodata_mask: np.ndarray, nodata: float | None
) -> None:
    """Copy the source's nodata pixels into `result`, in place.

    Args:
        result: Output pixels. A valid one that equals `nodata` changes to an adjacent value.
        source: Input pixels, with the shape of `result`.
        nodata_mask: Boolean mask of the nodata in `source`, with the same shape.
        nodata: The nodata value, or None if there is none.
    """
    if nodata is not None and (collisions := result == nodata).any():
        if result.dtype.kind == "f":
            result[collisions] = np.nextafter(result[collisions], np.inf)
        else:
            result[collisions] = nodata + (1 if nodata < np.iinfo(result.dtype).max else -1)
    np.copyto(result, source, where=nodata_mask)


def reflect_into_nodata(image: np.ndarray, nodata_mask: np.ndarray) -> np.ndarray:
    """Fill nodata by reflection about the nearest valid pixel, which preserves noise statistics.

    Args:
        image: (height, width, bands) pixels.
        nodata_mask: Boolean (height, width, 1) or (height, width, bands) mask.

    Returns:
        The filled pixels, or `image` itself if it has no nodata. A band without valid pixels is 0.
    """
    if not nodata_mask.any():
        return image
    if nodata_mask.shape[-1] > 1 and (nodata_mask != nodata_mask[..., :1]).any():
        return np.dstack(
            [
                reflect_into_nodata(image[..., [k]], nodata_mask[..., [k]])
                for k in range(nodata_mask.shape[2])
            ]
        )
    is_missing = nodata_mask[..., 0]
    if is_missing.all():
        return np.zeros_like(image)
    _, labels = cv2.distanceTransformWithLabels(
        is_missing.astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    nearest = np.argwhere(~is_missing)[labels[is_missing] - 1]
    reflected = np.clip(2 * nearest - np.argwhere(is_missing), 0, np.subtract(is_missing.shape, 1))
    filled = image.copy()
    filled[is_missing] = image[*np.where(is_missing[*reflected.T][:, None], nearest, reflected).T]
    return filled


def compute_percentile_range(values: np.ndarray) -> float:
    """Compute the 95th minus the 5th percentile or, if that is 0, the 99.8th minus the 0.2th.

    Args:
        values: Finite values of any shape.

    Returns:
        The range in the units of `values`, or 0 for an empty array.
    """
    # NumPy sorts floats faster than 8-bit integers.
    ordered = np.sort(values.astype(np.result_type(values, np.float32)), axis=None)
    for trim_count in (round(fraction * len(ordered)) for fraction in (0.05, 0.002)):
        if ordered.size and (
            difference := float(ordered[-1 - trim_count]) - float(ordered[trim_count])
        ):
            return difference
    return 0.0


def _find_point_outliers(plane: np.ndarray, percentile_range: float) -> np.ndarray:
    """Mask isolated extreme points. Lines and corners are excluded."""
    median = cv2.medianBlur(plane, 5)
    deviation = np.abs(plane - median)
    is_peak = deviation > _POINT_OUTLIER_THRESHOLD * percentile_range
    if not is_peak.any():
        return is_peak
    indices = np.nonzero(is_peak)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(plane, 4, "reflect"), _CHEBYSHEV_DISTANCES.shape
    )
    window_deviations = np.abs(windows[indices] - median[indices][:, None, None])
    ring_deviation = np.min(
        [window_deviations[:, ring == _CHEBYSHEV_DISTANCES].max(axis=1) for ring in (2, 3, 4)],
        axis=0,
    )
    is_peak[indices] = ring_deviation < 0.5 * deviation[indices]
    # The sensor's PSF spreads a point over its neighbors, possibly with negative lobes.
    return is_peak | (
        cv2.dilate(is_peak.view(np.uint8), _PSF_SUPPORT).view(bool) & (deviation > percentile_range)
    )


def find_outliers(
    image: np.ndarray, percentile_ranges: np.ndarray, max_magnitudes: np.ndarray
) -> np.ndarray | None:
    """Find stuck pixels, glints and stars, whose ringing would dominate a filter's output.

    Args:
        image: (height, width, bands) float32 pixels.
        percentile_ranges: `compute_percentile_range` of each band.
        max_magnitudes: For each band, the absolute value above which a region of any size is an
            outlier.

    Returns:
        A boolean mask with the shape of `image`, or None if there are no outliers.
    """
    outlier_mask = np.abs(image) > max_magnitudes
    for band in np.flatnonzero(
        np.ptp(image, axis=(0, 1)) > _POINT_OUTLIER_THRESHOLD * percentile_ranges
    ):
        outlier_mask[..., band] |= _find_point_outliers(
            np.ascontiguousarray(image[..., band]), percentile_ranges[band]
        )
    return outlier_mask if outlier_mask.any() else None
