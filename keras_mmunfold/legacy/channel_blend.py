"""The blend of an exposure model without `tones`, which models of formats 1 and 2 use.

It blends the Laplacian pyramid of each channel. That desaturates the blend of a clipped frame and
a dark a, so the chroma is then replaced by a mean over the frames, weighted toward pixels that
are bright and not clipped.
"""

from collections.abc import Sequence

from keras import ops

from keras_mmunfold.image.resampling import LUMINANCE
from keras_mmunfold.layers.base import Tensor, register_serializable
from keras_mmunfold.layers.filters import concat_channels, split_channels
from keras_mmunfold.layers.fusion import (
    FrameBlend,
    blend_bands,
    blend_frames,
    pyramid_expand,
    pyramid_reduce,
)
from keras_mmunfold.layers.resampling import upsample_to_full_size

# All values are on the scale where black is 0 and white is 1.
_WHITE_LEVEL = 0.99
_KNEE_WIDTH = 0.3  # A frame's weight falls to 0 over this range below `_WHITE_LEVEL`.
_LUMINANCE_OFFSET = 0.2  # Added to the luminance, because tone curves amplify chroma in shadows.
_BLEND_CHROMA_WEIGHT = 3e-4  # The blend keeps its chroma where the frames' weights are below this.


def _compute_luminance(rgb: Sequence[Tensor]) -> Tensor:
    red, green, blue = (float(weight) * plane for weight, plane in zip(LUMINANCE, rgb, strict=True))
    return red + green + blue


def _compute_weighted_chroma(frame: Sequence[Tensor]) -> list[Tensor]:
    """Return three weighted chroma planes and then the weight, to be summed over the frames."""
    luminance = ops.maximum(_compute_luminance(frame), 0.0)
    max_channel = ops.maximum(ops.maximum(frame[0], frame[1]), frame[2])
    weight = ops.square(
        luminance * ops.clip((_WHITE_LEVEL - max_channel) * (1 / _KNEE_WIDTH), 0.0, 1.0)
    )
    chroma_weight = weight / (luminance + _LUMINANCE_OFFSET)
    return [*(chroma_weight * (plane - luminance) for plane in frame), weight]


def _compute_chroma_correction(
    fused: Sequence[Tensor], chroma_sums: Sequence[Tensor]
) -> list[Tensor]:
    """Return RGB offsets for `fused` that preserve its luminance and clip no channel."""
    luminance, (*chroma_planes, weight) = _compute_luminance(fused), chroma_sums
    changes = [
        (chroma * (luminance + _LUMINANCE_OFFSET) - weight * (plane - luminance))
        / (weight + _BLEND_CHROMA_WEIGHT)
        for chroma, plane in zip(chroma_planes, fused, strict=True)
    ]
    overshoot = 1.0
    for change, plane in zip(changes, fused, strict=True):
        white_overshoot = change / ops.maximum(1.0 - plane, 1e-3)
        black_overshoot = change / ops.minimum(0.0 - plane, -1e-3)
        overshoot = ops.maximum(ops.maximum(white_overshoot, black_overshoot), overshoot)
    return [change / overshoot for change in changes]


@register_serializable
class ChannelBlend(FrameBlend):
    """Blends the Laplacian pyramids of R, G and B, and then corrects the chroma.

    Inputs:
        The same six tensors as `PyramidBlend`.

    Outputs:
        The fused RGB image, (N, H, W, 3).
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        *frames, first, second, first_scores, second_scores = inputs
        fused, alpha = blend_bands(first, second, first_scores, second_scores, is_bounded=False)
        frame_chromas = (
            _compute_weighted_chroma(split_channels(pyramid_reduce(frame)))
            for frame in (first, second)
        )
        chroma_sums = [
            first_term + second_term for first_term, second_term in zip(*frame_chromas, strict=True)
        ]
        fused += pyramid_expand(
            concat_channels(
                *_compute_chroma_correction(split_channels(pyramid_reduce(fused)), chroma_sums)
            ),
            fused,
        )
        offset = upsample_to_full_size(fused - blend_frames(first, second, alpha), frames[0])
        return blend_frames(frames[0], frames[1], upsample_to_full_size(alpha, frames[0])) + offset
