"""A task and a network as another package would define them: upscaling an image's red channel."""

from dataclasses import dataclass

import keras

from keras_mmunfold.data.augmentation import downsample_tensor
from keras_mmunfold.data.dataset import PairDataset
from keras_mmunfold.models import ModelConfig
from keras_mmunfold.tasks.base import SampleInputs, load_portrait
from keras_mmunfold.tasks.upscaling import Upscaling


class RedChannelTask(Upscaling):
    name = "red"
    networks = {"pointwise": f"{__name__}:PointwiseConfig"}
    dataset = f"{__name__}:RedChannelDataset"

    def load_sample_inputs(self, scale=1):
        rgb = load_portrait()
        return SampleInputs(rgb[::scale, ::scale, :1], rgb, rgb[..., :1])


class RedChannelDataset(PairDataset):
    def degrade(self, sample, variation, rng):
        red = sample["guide"][..., :1]
        return {
            "target": downsample_tensor(red, self.scale),
            "guide": sample["guide"],
            "truth": red,
        }


@dataclass(frozen=True)
class PointwiseConfig(ModelConfig):
    bias: bool = True

    bands, reach = (1, 3), 0

    def wire(self, target, guide):
        upsample = keras.layers.Conv2DTranspose(
            1, self.scale, self.scale, kernel_initializer="zeros"
        )
        guide_projection = keras.layers.Conv2D(1, 1, use_bias=self.bias, kernel_initializer="zeros")
        return keras.layers.Add()([upsample(target), guide_projection(guide)])
