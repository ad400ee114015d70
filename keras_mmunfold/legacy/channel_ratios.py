"""The chroma of a `PyramidBlend` with `use_log_ratios=True`, as stored models of 0.4.0 compute it.

It inverts the tone curve per channel and averages the log ratios of the channels to the luminance.
Stored models must keep their outputs, so this arithmetic is frozen.
"""

from collections.abc import Sequence

from keras import ops

from keras_mmunfold.image.tone import compute_plane_luminance
from keras_mmunfold.layers.base import Tensor

_TOE, _MAX_SHOULDER = 0.008, 0.87


def _compute_odds(level: Tensor, shoulder: Tensor) -> Tensor:
    """Invert the tone curve: map a display value to relative exposure."""
    return (level + _TOE) / (1.0 - shoulder * level)


def _compute_weighted_log_ratios(frame: Sequence[Tensor], shoulder: Tensor) -> list[Tensor]:
    """Return the weighted log ratios of R, G and B to the luminance, and then the weight."""
    luminance = compute_plane_luminance(frame)
    weight, gray_odds = (
        (luminance + 0.002) * (1.001 - luminance),
        _compute_odds(luminance, shoulder),
    )
    clipping = ops.maximum(ops.maximum(frame[0], frame[1]), ops.maximum(frame[2], 0.85)) - 0.85
    weight = weight * (1.0 - clipping * (7.0 * (_MAX_SHOULDER - shoulder)))
    return [
        *(weight * ops.log(_compute_odds(plane, shoulder) / gray_odds) for plane in frame),
        weight,
    ]


def compute_ratio_correction(
    blended: Sequence[Tensor],
    luminance: Tensor,
    frames: Sequence[Sequence[Tensor]],
    shoulder: Tensor,
) -> list[Tensor]:
    """Compute the chroma correction of a blend. Every plane has the shape (N, h, w, 1).

    Args:
        blended: The RGB planes of the blend.
        luminance: The fused luminance, from 0 to 1.
        frames: The RGB planes of each of the two frames.
        shoulder: The tone curve's shoulder parameter, (N, 1, 1, 1).

    Returns:
        RGB planes of zero luminance that replace the chroma of `blended` when added to it.
    """
    terms = (_compute_weighted_log_ratios(frame, shoulder) for frame in frames)
    *log_ratios, weight = (first + second for first, second in zip(*terms, strict=True))
    ratios = [ops.exp(log_ratio / weight) for log_ratio in log_ratios]

    def apply_tone_curve(gray_odds: Tensor) -> list[Tensor]:
        channels = (gray_odds * ratio for ratio in ratios)
        return [ops.clip((odds - _TOE) / (1.0 + shoulder * odds), 0.0, 1.0) for odds in channels]

    target_odds = _compute_odds(ops.clip(luminance, 0.0, 1.0), shoulder)
    gain = target_odds / _compute_odds(
        compute_plane_luminance(apply_tone_curve(target_odds)), shoulder
    )
    changes = [
        corrected - original
        for corrected, original in zip(apply_tone_curve(target_odds * gain), blended, strict=True)
    ]
    luminance_change = compute_plane_luminance(changes)
    return [change - luminance_change for change in changes]
