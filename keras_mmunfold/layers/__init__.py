"""Keras layers for custom models, written on `keras.ops`.

Tensors are channels-last. In shapes, N is the batch size, H x W is the full resolution, and
h x w is the resolution of a low-resolution target, H / scale x W / scale.

A *block image* is the space-to-depth form of one or more planes. It holds each 4x4 block of a plane
as 16 channels in row-major order, one plane after another: (N, H/4, W/4, 16 * planes).
"""

from keras_mmunfold.layers.ccsc import CCSCStage
from keras_mmunfold.layers.denoising import DenoisePrior, WienerDecoder
from keras_mmunfold.layers.fusion import FusionPrior
from keras_mmunfold.layers.lesita import LeSITA, lesita
from keras_mmunfold.layers.transform_coder import TransformCoder
from keras_mmunfold.layers.upscaling import GainDecoder, GuideEvidence, UpscalePrior

__all__ = [
    "CCSCStage",
    "DenoisePrior",
    "FusionPrior",
    "GainDecoder",
    "GuideEvidence",
    "LeSITA",
    "TransformCoder",
    "UpscalePrior",
    "WienerDecoder",
    "lesita",
]
