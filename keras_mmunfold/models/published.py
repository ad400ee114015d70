"""The architectures of the two papers: one chain of stages on pixels, and JCDTL."""

from dataclasses import dataclass
from typing import override

import keras

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.errors import InputError, check_range
from keras_mmunfold.layers.base import Tensor
from keras_mmunfold.layers.resampling import BicubicEnlarge, CropLike, Luminance
from keras_mmunfold.layers.transform_coder import TransformCoder
from keras_mmunfold.models.config import ModelConfig, StagedConfig, State


class PublishedConfig(StagedConfig):
    """One level of published stages, whose codes a learned dictionary decodes."""

    configuration = "published"
    tuning = {"optimizer": "adam", "learning_rate": 2e-5}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.stages) != 1 or self.stages[0] < 1:
            raise InputError("a published architecture requires one level, with at least one stage")

    @property
    @override
    def reach(self) -> int:
        filter_count = (
            2 * self.stages[0] * (self.iterations + 1)
        )  # Each half applies T, and Q or S.
        return (self.filter_size or 7) // 2 * filter_count + 2 * self.scale

    def encode(self, target: Tensor, guide: Tensor, keep_guide: bool = False) -> State:
        """Apply the stages.

        Args:
            target: Batch x height x width x channels.
            guide: An image of the same height and width.
            keep_guide: Whether the last stage also updates the guide's codes.

        Returns:
            The state after the last stage.
        """
        return self.apply_stages({"target": target, "guide": guide}, 0, "stage", keep_guide)

    def _decode_codes(self, codes: Tensor, name: str) -> Tensor:
        return keras.layers.Conv2D(
            self.bands[0],
            self.filter_size or 7,
            padding="same",
            use_bias=False,
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
            dtype="float32",
            name=name,
        )(codes)

    def _restore_target(self, target: Tensor, guide: Tensor) -> Tensor:
        state = self.encode(target, Luminance(name="luminance")(guide))
        return self._decode_codes(state["target_codes"], "decoder")


class PublishedUpscaler(PublishedConfig):
    """Super-resolution of a bicubically upsampled target, with a luminance guide."""

    bands = (1, 3)

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        padded_target = self.pad_input("target", target, self.scale)
        upsampled = BicubicEnlarge(self.scale, name="enlarge")(padded_target)
        return CropLike(name="restored")(
            [self._restore_target(upsampled, self.pad_input("guide", guide)), guide]
        )


class PublishedDenoiser(PublishedConfig):
    """Denoising of an RGB target, with a luminance guide."""

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        pair = (
            self.pad_input("target", target, mirror=True),
            self.pad_input("guide", guide, mirror=True),
        )
        return CropLike(name="restored")([self._restore_target(*pair), guide])


class PublishedFuser(PublishedConfig):
    """Fusion by the sum of both frames' decoded codes."""

    @override
    def wire(self, first: Tensor, second: Tensor) -> Tensor:
        state = self.encode(first, second, keep_guide=True)
        decoded = [
            self._decode_codes(state[key], f"{key}_decoder")
            for key in ("target_codes", "guide_codes")
        ]
        return keras.layers.Add(name="fused", dtype="float32")(decoded)


@dataclass(frozen=True)
class JcdtlUpscaler(ModelConfig):
    """Joint coupled deep transform learning, which is trained by closed-form updates.

    Attributes:
        stages: One entry, the number of transform layers.
        filter_size: The patch size in pixels, or None for 16.
    """

    stages: tuple[int] = (3,)
    filter_size: int | None = None

    bands = (1, 3)
    tuning = {"steps": 5, "batch_size": 500}
    trainer = "keras_mmunfold.training.trainer:train_jcdtl"

    def __post_init__(self) -> None:
        check_range("stages", self.stages[0], 1)
        check_range("filter_size", self.patch, BLOCK_SIZE, 32)
        if self.patch % BLOCK_SIZE:
            raise InputError(f"filter_size is {self.patch}, but must be a multiple of {BLOCK_SIZE}")

    @property
    def patch(self) -> int:
        """The patch size in pixels."""
        return self.filter_size or 16

    @property
    @override
    def reach(self) -> int:
        return self.patch + 2 * self.scale

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        planes = [
            Luminance(name="luminance")(self.pad_input("guide", guide)),
            BicubicEnlarge(self.scale, name="enlarge")(
                self.pad_input("target", target, self.scale)
            ),
        ]
        restored = TransformCoder(self.stages[0], self.patch, name="transforms")(planes)
        return CropLike(name="restored")([restored, guide])
