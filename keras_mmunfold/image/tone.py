"""Color and tone reproduction for exposure fusion: chroma reconstruction and soft clipping.

A camera's tone curve is close to a logistic curve, and a surface's chroma (RGB minus luminance) is
about proportional to the slope of that curve. Each frame's chroma is divided by the slope at its
luminance. The weighted mean over the frames is multiplied by the slope at the fused luminance.

Some cameras apply the curve to each channel, which shifts the hue of highlights, and others
preserve the hue. The slope is evaluated between those two cases, so that the hue error is small
for both. The mean is arithmetic: in logarithms, a channel that the camera clipped to 0 dominates.

Images are lists of R, G and B planes in [0, 1], and `xp` is NumPy or `keras.ops`, so that the Keras
layers and `fuse` share this module.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras_mmunfold.image.resampling import LUMINANCE

Plane = Any
_DEFAULT_SHOULDER = 0.87  # Fitted on cameras' JPEGs. A pure gamma curve has 0.
_TOE = 0.008  # Below about this level, a channel holds mostly noise.
# 0 preserves the hue, and turns blue skies violet. 1 applies the tone curve per channel, and turns
# beige yellow where only a dark frame shows it. On the training brackets, the CIELAB chroma error
# at 0.5 is about 1% above its minimum.
_PER_CHANNEL_FRACTION = 0.5
# With a small shoulder, the slope does not model the chroma that a clipped channel loses. The
# weight then falls from this level, to 2% at white for a pure gamma curve. It must stay positive.
_CLIPPING_START, _CLIPPING_PENALTY = 0.85, 7.5
# A pixel whose total weight is below this fraction of the weight of one frame at the fused
# luminance takes the remainder from its neighborhood. At 0.4 the chroma error on the training
# brackets is unchanged, and quantization noise of near-black frames is no longer visible.
_MIN_RELATIVE_WEIGHT = 0.4
_NEIGHBORHOOD_LEVELS = 3  # Pyramid levels: a Gaussian with a sigma of about 6 chroma samples.
# For each pyramid level, finest first: the fused luminance keeps this fraction of the frames'
# largest distance from black and from white, up to this margin in normalized luminance.
_HEADROOM_FRACTIONS = (0.35, 0.3, 0.3, 0.4, 0.45, 0.5, 0.5, 0.5)
_MAX_HEADROOMS = (0.03, 0.02, 0.03, 0.08, 0.12, 0.18, 0.22, 0.28)


def compute_plane_luminance(rgb: Sequence[Plane]) -> Plane:
    """Compute the luma of an image.

    Args:
        rgb: The R, G and B planes.

    Returns:
        One plane of the same shape.
    """
    red, green, blue = (float(w) * plane for w, plane in zip(LUMINANCE, rgb, strict=True))
    return red + green + blue


def mark_clipping(frame: Any, xp: Any) -> Any:
    """Amplify clipped values, so that they stay above white when the frame is low-pass filtered.

    Args:
        frame: Normalized pixels of any shape.
        xp: NumPy or `keras.ops`.

    Returns:
        The frame with its values above 0.98 amplified.
    """
    return frame + 1000.0 * xp.maximum(frame - 0.98, 0.0)


def compute_shoulder_statistics(
    first: Sequence[Plane], second: Sequence[Plane], xp: Any
) -> list[Plane]:
    """Measure how saturation changes between two exposures, in their unclipped pixels.

    Args:
        first: The R, G and B planes of one frame, after `mark_clipping`.
        second: Those of another frame.
        xp: NumPy or `keras.ops`.

    Returns:
        The observed squared change, and that expected for a shoulder of 1. `estimate_shoulder`
        takes the means of these two planes, summed over pairs of frames.
    """
    brightest = first[0]
    for plane in (*first[1:], *second):
        brightest = xp.maximum(brightest, plane)
    weight = xp.clip(980.0 - 1000.0 * brightest, 0.0, 100.0)
    first, second = ([xp.minimum(plane, 1.0) for plane in frame] for frame in (first, second))
    luminances = compute_plane_luminance(first), compute_plane_luminance(second)
    observed = expected = 0.0
    for first_plane, second_plane in zip(first, second, strict=True):
        a, b = (
            (first_plane - luminances[0]) * luminances[1],
            (second_plane - luminances[1]) * luminances[0],
        )
        observed = observed + xp.square(b - a)
        expected = expected + xp.square(b * luminances[0] - a * luminances[1])
    return [weight * observed, weight * expected]


def estimate_shoulder(observed: Any, expected: Any, xp: Any) -> Any:
    """Estimate the tone curve's highlight compression.

    Args:
        observed: The summed means of the first plane of `compute_shoulder_statistics`.
        expected: The summed means of its second plane.
        xp: NumPy or `keras.ops`.

    Returns:
        0 if saturation is constant across frames, as under a pure gamma curve. Any change, even
        from noise, raises it toward the default of 0.87.
    """
    return xp.minimum(2.5 * (observed + 1e-5) / (expected + 1e-5), _DEFAULT_SHOULDER)


def _compute_weight(luminance: Plane) -> Plane:
    """Largest at middle gray, and small but positive at black and white."""
    return (luminance + 0.002) * (1.001 - luminance)


def _compute_maximum(rgb: Sequence[Plane], xp: Any) -> Plane:
    return xp.maximum(xp.maximum(rgb[0], rgb[1]), rgb[2])


def compute_weighted_chroma(frame: Sequence[Plane], shoulder: Any, xp: Any) -> list[Plane]:
    """Compute one frame's contribution to the fused chroma.

    Args:
        frame: The R, G and B planes.
        shoulder: The result of `estimate_shoulder`.
        xp: NumPy or `keras.ops`.

    Returns:
        Three planes of weighted, normalized chroma, then the weight. Sum these over the frames.
    """
    luminance = compute_plane_luminance(frame)
    clipping = xp.maximum(_compute_maximum(frame, xp) - _CLIPPING_START, 0.0)
    penalty = _CLIPPING_PENALTY * (_DEFAULT_SHOULDER - shoulder)
    weight = _compute_weight(luminance) * (1.0 - penalty * clipping)
    # The slope is (luminance + _TOE) * (compression - curvature * chroma).
    gain, compression = weight / (luminance + _TOE), 1.0 - shoulder * luminance
    curvature = _PER_CHANNEL_FRACTION * shoulder
    chroma = (plane - luminance for plane in frame)
    return [*(gain * plane / (compression - curvature * plane) for plane in chroma), weight]


def compute_neighborhood_mean(
    image: Plane, reduce: Callable[[Plane], Plane], expand: Callable[[Plane, Plane], Plane]
) -> Plane:
    """Low-pass filter an image with the pyramid operators of the caller's backend.

    Args:
        image: Array or tensor that the operators accept.
        reduce: Downsamples a pyramid level by 2.
        expand: Upsamples its first argument to the size of its second.

    Returns:
        The filtered image, with the same shape.
    """
    pyramid = [image]
    for _ in range(_NEIGHBORHOOD_LEVELS):
        pyramid.append(reduce(pyramid[-1]))
    image = pyramid.pop()
    for level in reversed(pyramid):
        image = expand(image, level)
    return image


def compute_chroma_correction(
    blended: Sequence[Plane],
    luminance: Plane,
    sums: Sequence[Plane],
    neighborhood_sums: Sequence[Plane],
    shoulder: Any,
    xp: Any,
) -> list[Plane]:
    """Compute the correction that replaces the blend's chroma with the fused chroma.

    Args:
        blended: The frames, blended with the weights of the finest pyramid level.
        luminance: The fused luminance.
        sums: `compute_weighted_chroma`, summed over the frames.
        neighborhood_sums: `compute_neighborhood_mean` of `sums`.
        shoulder: The result of `estimate_shoulder`.
        xp: NumPy or `keras.ops`.

    Returns:
        R, G and B planes to add to `blended`. Their luminance is 0.
    """
    luminance = xp.clip(luminance, 0.0, 1.0)
    missing_weight = xp.maximum(_MIN_RELATIVE_WEIGHT * _compute_weight(luminance) - sums[3], 0.0)
    gain = (luminance + _TOE) / (sums[3] + missing_weight)
    neighborhood_weight = missing_weight / neighborhood_sums[3]
    chroma = [gain * (sums[c] + neighborhood_weight * neighborhood_sums[c]) for c in range(3)]
    compression, curvature = 1.0 - shoulder * luminance, _PER_CHANNEL_FRACTION * shoulder
    chroma = [compression * plane / (1.0 + curvature * plane) for plane in chroma]
    luminance_error = compute_plane_luminance(chroma)
    chroma = [plane - luminance_error for plane in chroma]
    # Scale the chroma into the RGB gamut, because clipping a channel would change the hue.
    above = _compute_maximum(chroma, xp) / (1.001 - luminance)
    below = xp.minimum(xp.minimum(chroma[0], chroma[1]), chroma[2]) / (-0.001 - luminance)
    excess = xp.maximum(xp.maximum(above, below), 1.0)
    blended_luminance = compute_plane_luminance(blended)
    return [
        new / excess - (old - blended_luminance) for new, old in zip(chroma, blended, strict=True)
    ]


def _compute_headroom_correction(
    distance: Plane, max_distance: Plane, level: int, xp: Any
) -> Plane:
    """Compute the offset that raises `distance` to its minimum, with a smooth quadratic knee."""
    min_distance = (
        xp.minimum(_HEADROOM_FRACTIONS[level] * max_distance, _MAX_HEADROOMS[level]) + 1e-4
    )
    deficit = xp.maximum(2.0 * min_distance - distance, 0.0)
    knee = xp.minimum(deficit, 2.0 * min_distance)
    return deficit - knee + knee * knee / (4.0 * min_distance)


def soft_clip_level(
    luminance: Plane, min_luminance: Plane, max_luminance: Plane, level: int, xp: Any
) -> Plane:
    """Keep one pyramid level of the fused luminance from clipping where a frame is not clipped.

    Each frequency band comes from the frame with the most contrast, so their sum exceeds the range
    of any frame. Compressing it from coarse to fine leaves headroom for the finer levels.

    Args:
        luminance: The fused luminance, reconstructed up to this level.
        min_luminance: The per-pixel minimum over the frames at this level.
        max_luminance: The per-pixel maximum over the frames at this level.
        level: Pyramid level, from 0 (finest) to 7.
        xp: NumPy or `keras.ops`.

    Returns:
        The compressed luminance.
    """
    shadow_correction = _compute_headroom_correction(luminance, max_luminance, level, xp)
    return (
        luminance
        + shadow_correction
        - _compute_headroom_correction(1.0 - luminance, 1.0 - min_luminance, level, xp)
    )
