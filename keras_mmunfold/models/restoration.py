"""The architectures for guided super-resolution, depth completion and denoising."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, override

import keras

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.errors import InputError, check_choice, check_range
from keras_mmunfold.layers.base import (
    Layer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.ccsc import COMPACT_CODE_SCALE
from keras_mmunfold.layers.compact import (
    CompactDecoder,
    CompactDepthFeatures,
    CompactSpectralFeatures,
)
from keras_mmunfold.layers.completion import (
    DILATIONS,
    CodesAtPixels,
    CompletionPrior,
    LearnedSolve,
    PixelContext,
    PixelGains,
)
from keras_mmunfold.layers.consistency import Lens, MeasuredMultiplier, WeightedProjection
from keras_mmunfold.layers.denoising import (
    DenoisePrior,
    HideHighlights,
    ShowHighlights,
    WienerDecoder,
)
from keras_mmunfold.layers.filters import depth_to_space
from keras_mmunfold.layers.resampling import CropLike, PadToMultiple
from keras_mmunfold.layers.upscaling import GainDecoder, GuideEvidence, UpscalePrior
from keras_mmunfold.models.config import IMAGES, MultigridConfig, State


@dataclass(frozen=True)
class _FastUpscaler(MultigridConfig):
    """A local regression on the guide, corrected by gains that are decoded from the codes.

    Attributes:
        bilateral: Add the joint bilateral corrections of `UpscalePrior`.
        feedback: Initialize the last stages' multiplier with the measurement residual.
        projections: The number of steps of a `WeightedProjection`, or 0 for none.
        radius: Truncate the regression windows at this many target pixels.
        plateaus: Add the local-extremum corrections of `UpscalePrior`.
    """

    bilateral: bool = False
    feedback: bool = False
    projections: int = 0
    radius: int | None = None

    plateaus: ClassVar[bool] = False
    bands, unitless, additions = (1, 3), True, ("bilateral", "feedback", "projections")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("projections", self.projections, 0, 16)
        check_range("radius", 1 if self.radius is None else self.radius, 1)
        for name in ("bilateral", "projections"):
            if getattr(self, name) and self.scale < BLOCK_SIZE:
                raise InputError(f"{name} requires a scale of at least {BLOCK_SIZE}")
        if self.feedback and not (len(self.stages) > 1 and self.stages[0]):
            raise InputError("feedback requires at least two levels, and a stage on the finest")

    @property
    def _initial_estimate_radius(self) -> int:
        untruncated = super()._initial_estimate_radius
        return min(untruncated, (self.radius + 4) * self.scale) if self.radius else untruncated

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        guide_features = GuideEvidence(self.scale, self.bilateral, self.radius, name="evidence")
        target = self.pad_input("target", target, self.scale)
        initial = UpscalePrior(
            self.scale, self.plateaus, self.bilateral, self.radius, name="prior"
        )([target, guide_features(self.pad_input("guide", guide))])
        decoder = GainDecoder(name="decoder")

        def decode(state: State) -> Tensor:
            return decoder([state["target_codes"], initial["estimate"], initial["corrections"]])

        def add_measurement_residual(state: State) -> State:
            layer = MeasuredMultiplier(self.scale, self.channels[0], name="feedback")
            multiplier = layer([decode(state), target, initial["corrections"][0]])
            if "target_multiplier" in state:
                multiplier = keras.layers.Add()([state["target_multiplier"], multiplier])
            return state | {"target_multiplier": multiplier}

        transform_state = add_measurement_residual if self.feedback else dict
        state = self.encode(initial["target"], initial["guide"], transform_state=transform_state)
        restored = decode(state)
        if self.projections:
            restored = WeightedProjection(self.scale, self.projections, name="projection")(
                [state["target_codes"], restored, target, initial["corrections"][0]]
            )
        return CropLike(name="restored")([restored, guide])


class SpectralUpscaler(_FastUpscaler):
    """The fast architecture for spectral bands. Its optional `blur` input is the sensor's MTF."""

    optional_inputs = {"blur": (1, 1, 1)}

    @override
    def wire(self, target: Tensor, guide: Tensor, blur: Tensor = None) -> Tensor:
        return super().wire(Lens(self.scale, name="lens")(target, blur=blur), guide)

    @override
    def get_runtime_submodels(self, model: keras.Model) -> list[keras.Model]:
        """Split off the guide's features, so that the bands of a cube share them.

        The MTF compensation is omitted, because `upscale` applies an exact one itself.
        """
        layer = model.get_layer("evidence")
        guide_features = dict(zip(layer.output_names, layer.output, strict=True))
        target, padded = model.get_layer("pad_target").input, model.get_layer("restored").input[0]
        with warnings.catch_warnings(action="ignore"):  # Keras expects keys to be tensor names.
            return [
                keras.Model({"guide": model.input["guide"]}, guide_features),
                keras.Model({"target": target, **guide_features}, padded),
            ]


class DepthUpscaler(_FastUpscaler):
    """The fast architecture for depth."""

    plateaus = True


@register_serializable
class CoarseGridCorrection(Layer):
    """Maps `[codes, coarse]` to `codes` plus a learned upsampling of the coarser level's codes."""

    def build(self, input_shape: list[Shape]) -> None:
        atoms, coarse_atoms = (shape[-1] for shape in input_shape)
        self.upsampling = self.make_convolution(
            "upsampling",
            1,
            coarse_atoms,
            4 * atoms,
            kernel_initializer=make_kernel_initializer(0.25),
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        codes, coarse = inputs
        return codes + depth_to_space(self.upsampling(coarse), 2)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


@dataclass(frozen=True)
class _CompactUpscaler(MultigridConfig):
    """A few fixed filters, a V-cycle of compact stages, and a linear decoder.

    Each level encodes two linear analyses of the finer level's target and guide codes.
    """

    configuration = "compact"
    bands, unitless = (1, 3), True
    features_layer: ClassVar[Any]
    initial_gain: ClassVar[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("compact scale", self.scale, (2, 4, 8, 16))
        check_range("the minimum of stages", min(self.stages), 1)

    @property
    def _initial_estimate_radius(self) -> int:
        return 4 * self.scale  # The fixed filters' influence fades within 4 target pixels.

    def _encode_level(self, features: Tensor, level: int = 0) -> Tensor:
        """Return the target and guide codes of `level`, concatenated."""

        def concatenate_codes(state: State, name: str) -> Tensor:
            codes = [state[f"{image}_codes"] for image in IMAGES]
            return keras.layers.Concatenate(name=f"{name}_codes_{level}")(codes)

        state, stride = {}, 2 if level else 1
        for image in IMAGES:
            state[image] = keras.layers.Conv2D(
                self.channels[level],
                stride,
                stride,
                kernel_initializer=make_kernel_initializer(1.0),
                name=f"{image}_analysis_{level}",
            )(features)
            if not level:  # After the convolution, so that an export folds it into the kernel.
                state[image] = COMPACT_CODE_SCALE * state[image]
        state = dict(self.apply_stages(state, level, "down", keep_guide=True))
        codes = concatenate_codes(state, "down")
        if level == len(self.atoms) - 1:
            return codes
        coarse = self._encode_level(codes, level + 1)
        for key in (f"{image}_codes" for image in IMAGES):
            correction = CoarseGridCorrection(name=f"{key}_correction_{level}")
            state[key] = correction([state[key], coarse])
        return concatenate_codes(self.apply_stages(state, level, "up", keep_guide=True), "up")

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        target = PadToMultiple(self.multiple // self.scale, symmetric=True, name="pad_target")(
            target
        )
        padded_guide = PadToMultiple(self.multiple, symmetric=True, name="pad_guide")(guide)
        images = self.features_layer(self.scale, name="features")([target, padded_guide])
        codes = self._encode_level(images["features"])
        restored = CompactDecoder(self.scale, self.initial_gain, name="decoder")(
            [codes, target, images["estimate"], images["contrast"], images["corrections"]]
        )
        return CropLike(name="restored")([restored, guide])


@dataclass(frozen=True)
class CompactDepthUpscaler(_CompactUpscaler):
    """The compact architecture for depth."""

    atoms: tuple[int, ...] = (48, 64, 80, 96)
    stages: tuple[int, ...] = (1, 1, 1, 1)
    channels: tuple[int, ...] = (32, 32, 48, 64)

    features_layer, initial_gain = CompactDepthFeatures, 0.0


@dataclass(frozen=True)
class CompactSpectralUpscaler(_CompactUpscaler):
    """The compact architecture for spectral bands, with an optional `blur` input for the MTF."""

    atoms: tuple[int, ...] = (32, 48, 64)
    stages: tuple[int, ...] = (1, 1, 2)
    channels: tuple[int, ...] = (16, 32, 48)

    features_layer, initial_gain = CompactSpectralFeatures, 0.4
    optional_inputs = {"blur": (1, 1, 1)}

    @override
    def wire(self, target: Tensor, guide: Tensor, blur: Tensor = None) -> Tensor:
        return super().wire(Lens(self.scale, name="lens")(target, blur=blur), guide)

    @override
    def get_runtime_submodels(self, model: keras.Model) -> list[keras.Model]:
        """The model without its MTF compensation, which `upscale` applies itself."""
        inputs = {"target": model.get_layer("pad_target").input, "guide": model.input["guide"]}
        with warnings.catch_warnings(action="ignore"):  # Keras expects keys to be tensor names.
            return [keras.Model(inputs, model.output)]


@dataclass(frozen=True)
class DepthCompletionConfig(MultigridConfig):
    """Depth completion at the guide's resolution. The target is positive, with 0 for nodata."""

    bands, unitless = (1, 3), True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale != 1:
            raise InputError(f"scale is {self.scale}, but must be 1 for a completer")

    @property
    @override
    def reach(self) -> int:
        return super().reach + 2 * sum(DILATIONS)

    @override
    def wire(self, target: Tensor, guide: Tensor) -> Tensor:
        images = [self.pad_input("target", target), self.pad_input("guide", guide)]
        initial = CompletionPrior(name="prior")(images)
        codes = self.encode(initial["target"], initial["guide"])["target_codes"]
        features = CodesAtPixels(name="at_pixels")(codes)
        features = PixelContext([2, 1], name="before")([features, initial["evidence"]])
        correction, relative_correction = LearnedSolve(name="solve")([features, initial])
        features = PixelContext([2], name="after")([features, relative_correction])
        decoder_inputs = [features, initial["estimate"], correction, initial["corrections"]]
        return CropLike(name="restored")([PixelGains(name="decoder")(decoder_inputs), guide])


@dataclass(frozen=True)
class Denoiser(MultigridConfig):
    """Denoises an RGB target with an RGB guide: a regression, decoded gains and a Wiener step.

    Attributes:
        wiener: The number of atoms of a `WienerDecoder`, or 0 for none.
        highlights: Pass through values that are too far outside [0, 1] to be noise.
    """

    wiener: int = 0
    highlights: bool = False

    optional_inputs = {"sigma": (1, 1, 1)}
    widths, additions = (*MultigridConfig.widths, "wiener"), ("wiener", "highlights")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("wiener", self.wiener, 0, 192)

    @override
    def wire(self, target: Tensor, guide: Tensor, sigma: Tensor) -> Tensor:
        if not self.highlights:
            return self._build_denoiser(target, guide, sigma)
        clipped, guide = HideHighlights(name="hide")([target, guide])
        restored = self._build_denoiser(clipped, guide, sigma)
        return ShowHighlights(name="show")([restored, target, clipped])

    @override
    def get_runtime_submodels(self, model: keras.Model) -> list[keras.Model]:
        """Omit the outlier clipping: `denoise` does it with the whole image's noise level."""
        if not self.highlights:
            return [model]
        # Slicing the model's graph would add nodes to its layers that cannot be serialized.
        submodel = type(model)(replace(self, highlights=False))
        submodel.set_weights(model.get_weights())
        return [submodel]

    def _build_denoiser(self, target: Tensor, guide: Tensor, sigma: Tensor) -> Tensor:
        pair = [
            self.pad_input("target", target, mirror=True),
            self.pad_input("guide", guide, mirror=True),
        ]
        initial = DenoisePrior(name="prior")(pair, sigma=sigma)
        codes = self.encode(initial["target"], initial["guide"])["target_codes"]
        decoder = GainDecoder(keep_cells=bool(self.wiener), name="decoder")
        restored = decoder([codes, initial["estimate"], initial["corrections"]])
        if self.wiener:
            restored = WienerDecoder(self.wiener, name="wiener")([codes, restored, initial])
        return CropLike(name="restored")([restored, guide])
