"""The denoiser's layers: outlier clipping, the initial estimate, and the Wiener filter."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.image.values import clip_to_noise_range
from keras_mmunfold.layers.base import (
    Layer,
    PixelLayer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.filters import (
    BINOMIAL,
    BLOCK_AREA,
    apply_conv1x1,
    average_blocks,
    blocks_to_image,
    concat_channels,
    convolve,
    depth_to_space,
    filter_to_blocks,
    rgb_to_opponent_blocks,
    solve_local_ridge,
    split_channels,
    sum_gaussian_window,
    sum_products,
)
from keras_mmunfold.layers.resampling import Resampler

type _Planes = list[Tensor]  # One tensor for each opponent axis.

# Noise standard deviations that set clipping ranges, where black is 0 and white is 1.
_MAX_TARGET_SIGMA, _GUIDE_SIGMA = 0.4, 0.05
# Scaled so that the mean absolute response to Gaussian noise is its standard deviation.
_DIAGONAL_HAAR = np.einsum("y,x,ab->yxab", [1, -1], [1, -1], np.eye(3)) * np.sqrt(np.pi / 8)
_DETAIL_GAIN = 16.0  # Keeps the ridge above the float16 underflow.
_WINDOW_SIZE = 2 * BLOCK_SIZE  # The Wiener filter's window, in pixels.
_HIDDEN_CHANNELS = 48  # The width of the network that predicts the Wiener gains.


@register_serializable
class HideHighlights(PixelLayer):
    """Clips outliers such as light sources and stuck pixels, which the denoiser cannot process.

    The clipping range is [0, 1] plus a noise margin. The target's noise level is estimated from
    the whole image, and the guide's is fixed. `ShowHighlights` restores the outliers.

    Inputs:
        `[target, guide]`: RGB images, both (N, H, W, 3).

    Outputs:
        A list of the two clipped images, of the same shape.
    """

    def call(self, inputs: list[Tensor]) -> list[Tensor]:
        target, guide = inputs
        haar_coefficients = convolve(
            clip_to_noise_range(target, _MAX_TARGET_SIGMA, ops), _DIAGONAL_HAAR, 2
        )
        sigma = apply_conv1x1(
            ops.mean(ops.abs(haar_coefficients), (1, 2), keepdims=True), np.full((3, 3), 1 / 3)
        )
        return [
            clip_to_noise_range(target, sigma, ops),
            clip_to_noise_range(guide, _GUIDE_SIGMA, ops),
        ]

    def compute_output_shape(self, input_shape: list[Shape]) -> list[Shape]:
        return input_shape


@register_serializable
class ShowHighlights(PixelLayer):
    """Restores the target's values where `HideHighlights` clipped them.

    Inputs:
        `[restored, target, clipped]`: the denoiser's output, and the target before and after
        clipping, each (N, H, W, 3).

    Outputs:
        `restored`, with the values of `target` where that differs from `clipped`, (N, H, W, 3).
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        restored, target, clipped = inputs
        outlier_mask = 100.0 * ops.minimum(ops.abs(target - clipped), 0.01)
        return restored + outlier_mask * (target - restored)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


def _estimate_haar_sigma(blocks: Tensor, half_size: int) -> Tensor:
    """Estimate each block's noise sigma from diagonal Haar wavelets of 2 * `half_size` pixels."""
    wavelet = np.kron([[1, -1], [-1, 1]], np.ones((half_size, half_size))) / (2 * half_size)
    count = BLOCK_SIZE // (2 * half_size)
    impulses = np.eye(count**2).reshape(-1, count, count)
    basis = np.stack([np.kron(impulse, wavelet).ravel() for impulse in impulses], axis=1)
    return apply_conv1x1(
        ops.abs(apply_conv1x1(blocks, basis)), np.full((count**2, 1), np.sqrt(np.pi / 2) / count**2)
    )


def _estimate_noise(noisy: _Planes, sigma: Tensor, resampler: Resampler) -> tuple[Tensor, Tensor]:
    """Return each block's noise sigma, (N, H/4, W/4, 1), and noise features for the stages."""
    # Cameras and JPEG filter luminance and chroma noise differently, so measure both at two scales.
    haar_sigmas = concat_channels(
        *(_estimate_haar_sigma(plane, half_size) for half_size in (1, 2) for plane in noisy)
    )
    band_sigmas = resampler.blur(
        apply_conv1x1(haar_sigmas, np.kron(np.eye(2), [[1, 0], [0, 0.5], [0, 0.5]])), 3.0
    )
    noise_sigma = ops.sqrt(
        apply_conv1x1(band_sigmas * band_sigmas, [[1 / 3], [2 / 3], [0], [0]]) + 1e-4
    )
    specified_mask = ops.relu(0.0 - noise_sigma)  # Zeros, without a constant of the image's size.
    if sigma is not None:
        specified_mask = specified_mask + ops.minimum(sigma * 1e4, 1.0)
        noise_sigma = noise_sigma + specified_mask * (ops.sqrt(sigma * sigma + 1e-4) - noise_sigma)
    bounded_sigmas = concat_channels(
        band_sigmas / (band_sigmas + noise_sigma), noise_sigma / (noise_sigma + 0.1)
    )
    return noise_sigma, concat_channels(4.0 * bounded_sigmas - 2.0, specified_mask)


def _subtract_planes(first: _Planes, second: _Planes) -> _Planes:
    return [a - b for a, b in zip(first, second, strict=True)]


def _smooth_blocks(blocks: Tensor) -> Tensor:
    return filter_to_blocks(depth_to_space(blocks, BLOCK_SIZE), BINOMIAL[..., None, None])


class _FrequencyBands(NamedTuple):
    """An image in opponent colors, decomposed from coarse to fine."""

    downsampled: Tensor  # (N, H/4, W/4, 3): the block means, slightly blurred.
    coarse: Tensor  # The lower band-pass of the block means, times `_DETAIL_GAIN`.
    middle: _Planes  # The upper band-pass of the block means, times `_DETAIL_GAIN`.
    lowpass: _Planes  # Block images: the upsampling of `downsampled`.
    detail: _Planes  # Block images: the image minus `lowpass`.


def _decompose_bands(
    images: list[_Planes], means: Tensor, resampler: Resampler
) -> list[_FrequencyBands]:
    """Decompose both images. `means` holds all six planes, which cost no more to filter than 3."""
    blurred = [resampler.blur(means, sigma) for sigma in (0.7, 1.8, 4.0)]
    middle, coarse = (
        split_channels(_DETAIL_GAIN * band, 3)
        for band in (blurred[0] - blurred[1], blurred[1] - blurred[2])
    )
    upsampled = [resampler.upsample(plane) for plane in split_channels(blurred[0])]
    lowpasses = upsampled[:3], upsampled[3:]
    return [
        _FrequencyBands(
            downsampled,
            coarse[index],
            split_channels(middle[index]),
            lowpasses[index],
            _subtract_planes(images[index], lowpasses[index]),
        )
        for index, downsampled in enumerate(split_channels(blurred[0], 3))
    ]


def _regress_on_guide(
    noisy: _FrequencyBands, guide: _FrequencyBands, noise_sigma: Tensor, resampler: Resampler
) -> tuple[_Planes, _Planes]:
    """Return the detail that the guide predicts, and the residual of the middle band's fit."""
    variance = _DETAIL_GAIN**2 * noise_sigma * noise_sigma
    responses, regressors = (
        [_DETAIL_GAIN * plane for plane in bands.detail] for bands in (noisy, guide)
    )
    detail_gains = solve_local_ridge(
        responses,
        regressors,
        lambda *products: sum_gaussian_window(average_blocks(*products), sigma=1.2),
        variance / 150 + 5e-4,
    )
    middle_gains = solve_local_ridge(
        noisy.middle, guide.middle, partial(sum_gaussian_window, sigma=2.0), variance / 600 + 5e-4
    )
    middle_prediction = [sum_products(gains, guide.middle) for gains in middle_gains]
    middle_residual = _subtract_planes(noisy.middle, middle_prediction)
    prediction = [resampler.compute_weighted_sum(gains, guide.detail) for gains in detail_gains]
    return prediction, middle_residual


def _compute_local_contrasts(
    details: list[Tensor], noise_sigma: Tensor, resampler: Resampler
) -> tuple[list[Tensor], Tensor]:
    """Return the local RMS of `details`: the guide's, noisy, predicted and relit luminance detail.

    The second result is the regression gain of the noisy detail on the relit one, in two windows.
    """
    moments = average_blocks(*map(ops.square, details), details[3] * details[1])
    *energies, covariance = split_channels(resampler.blur(moments, 1.0))
    *wide_energies, wide_covariance = split_channels(resampler.blur(moments, 3.0))
    relit_gains = concat_channels(
        covariance / (energies[3] + 0.02 * noise_sigma * noise_sigma),
        wide_covariance / (wide_energies[3] + 0.003 * noise_sigma * noise_sigma),
    )
    return split_channels(ops.sqrt(concat_channels(*energies) + 1e-4)), relit_gains


def _relight_guide(noisy: _FrequencyBands, guide: _FrequencyBands, resampler: Resampler) -> _Planes:
    """Scale the guide's detail to the target's illumination. It is robust to noise."""
    guide_luminance = ops.abs(split_channels(guide.downsampled)[0]) + 0.06
    luminance, *chroma_planes = split_channels(noisy.downsampled)
    ratio = ops.minimum(ops.abs(luminance) / guide_luminance, 2.5)
    gain = resampler.upsample(ratio, cubic=False)
    relit = [gain * plane for plane in guide.detail]
    for index, chroma in enumerate(chroma_planes, start=1):
        chroma_offset = chroma - ratio * split_channels(guide.downsampled)[index]
        chroma_gain = chroma_offset / (guide_luminance + ops.abs(chroma))
        relit[index] = relit[index] + resampler.upsample(chroma_gain, cubic=False) * guide.detail[0]
    return relit


def _compress_range(value: Tensor) -> Tensor:
    """Apply an odd function that is the identity near 0 and grows as a square root."""
    return value * ops.rsqrt(1.0 + 0.25 * ops.abs(value))


@register_serializable
class DenoisePrior(PixelLayer):
    """Computes an initial denoised estimate by local regression on the guide, and the noise level.

    It has no weights.

    Inputs:
        inputs: `[target, guide]`, RGB images from 0 to 1, both (N, H, W, 3).
        sigma: Optional, (N, 1, 1, 1). The noise standard deviation. With None or 0, the local
            estimate is used.

    Outputs:
        A dictionary at one pixel for each 4x4 block, (N, H/4, W/4, channels). Its block images
        have three opponent planes, so 48 channels.
        estimate: The initial estimate, a block image.
        corrections: A list of six block images that `GainDecoder` adds with per-pixel gains.
        target, guide: The two inputs of the stages.
        noisy, low: The target and its low-pass, block images for `WienerDecoder`.
        guide_detail: The guide's high-pass in units of local contrast, a block image.
        level: The noise standard deviation, 1 channel.
    """

    def call(self, inputs: list[Tensor], sigma: Tensor = None) -> dict[str, Tensor]:
        blocks = [rgb_to_opponent_blocks(image) for image in inputs]
        images = [split_channels(image_blocks, BLOCK_AREA) for image_blocks in blocks]
        means = average_blocks(*blocks)
        resampler = Resampler(means, BLOCK_SIZE)
        noise_sigma, noise_statistics = _estimate_noise(images[0], sigma, resampler)
        noisy, guide = _decompose_bands(images, means, resampler)
        predicted, middle_residual = _regress_on_guide(noisy, guide, noise_sigma, resampler)
        relit = _relight_guide(noisy, guide, resampler)
        residual = _subtract_planes(noisy.detail, predicted)
        relit_offset = _subtract_planes(relit, predicted)
        luminances = [planes[0] for planes in (guide.detail, noisy.detail, predicted, relit)]
        (guide_contrast, contrast, predicted_contrast, _), relit_gains = _compute_local_contrasts(
            luminances, noise_sigma, resampler
        )

        # Normalize the target by its noise level, and the guide by its local contrast.
        target_scale, guide_scale = noise_sigma + 0.02, guide_contrast + 0.01
        target_scale_blocks, guide_scale_blocks = (
            resampler.upsample(scale, cubic=False) for scale in (target_scale, guide_scale)
        )
        guide_detail = [plane / guide_scale_blocks for plane in guide.detail]
        corrections = (
            [target_scale_blocks] * 3,
            residual,
            map(_smooth_blocks, residual),
            predicted,
            relit_offset,
            (resampler.upsample(plane / _DETAIL_GAIN) for plane in middle_residual),
        )
        return {
            "noisy": blocks[0],
            "low": concat_channels(*noisy.lowpass),
            "guide_detail": concat_channels(*guide_detail),
            "level": noise_sigma,
            "estimate": concat_channels(
                *(
                    lowpass + detail
                    for lowpass, detail in zip(noisy.lowpass, predicted, strict=True)
                )
            ),
            "corrections": [concat_channels(*planes) for planes in corrections],
            "target": concat_channels(
                *(plane / target_scale_blocks for plane in residual),
                _compress_range(
                    concat_channels(*middle_residual, *noisy.middle, noisy.coarse)
                    * (0.6 / target_scale)
                ),
                noise_statistics,
                4.0 * contrast / (contrast + noise_sigma) - 2.0,
                2.0 * noisy.downsampled - 1.0,
            ),
            "guide": concat_channels(
                *(plane / target_scale_blocks for plane in (predicted[0], relit_offset[0])),
                *guide_detail,
                _compress_range(concat_channels(*guide.middle, guide.coarse) * (0.1 / guide_scale)),
                4.0 * guide_contrast / (guide_contrast + 0.05) - 2.0,
                4.0 * predicted_contrast / (predicted_contrast + contrast) - 1.0,
                2.0 * relit_gains / (1.0 + ops.abs(relit_gains)),
                guide.downsampled,
            ),
        }


def _make_dct_kernel(atoms: int) -> np.ndarray:
    """Return a 2x2 kernel on blocks: the windowed DCT of luminance, then low-frequency chroma."""
    positions = np.arange(_WINDOW_SIZE) + 0.5
    window = np.sin(np.pi * positions / _WINDOW_SIZE)
    basis = np.cos(np.pi * np.outer(np.arange(_WINDOW_SIZE), positions) / _WINDOW_SIZE) * window
    basis *= np.sqrt(4 / _WINDOW_SIZE)
    basis[0] /= np.sqrt(2)
    frequencies = sorted(
        np.ndindex(_WINDOW_SIZE, _WINDOW_SIZE), key=lambda frequency: np.hypot(*frequency)
    )
    atom_keys = [(0, frequency) for frequency in frequencies]
    atom_keys += [(plane, frequency) for frequency in frequencies for plane in (1, 2)]
    kernel = np.zeros((2, 2, 3, BLOCK_SIZE, BLOCK_SIZE, atoms), np.float32)
    for atom, (plane, (y_frequency, x_frequency)) in enumerate(atom_keys[:atoms]):
        patch = np.outer(basis[y_frequency], basis[x_frequency]).reshape(
            2, BLOCK_SIZE, 2, BLOCK_SIZE
        )
        kernel[:, :, plane, ..., atom] = patch.swapaxes(1, 2)
    return kernel.reshape(2, 2, 3 * BLOCK_AREA, atoms)


def _pad_one_block(blocks: Tensor) -> Tensor:
    """Zero pad so that a valid 2x2 convolution has one output for every block corner."""
    return ops.pad(blocks, [(0, 0), (1, 1), (1, 1), (0, 0)])


@register_serializable
class WienerDecoder(Layer):
    """Refines an estimate by Wiener filtering in a learned transform of 8x8 windows at stride 4.

    The estimate is the pilot signal. Where its coefficient is large, the noisy target's coefficient
    is reliable, and where it is small, it is residual noise. The codes adjust the gains, and also
    give a gain for the guide's coefficient.

    Args:
        atoms: The number of transform coefficients for each window, at most 192.

    Inputs:
        `[codes, estimate, prior]`: (N, H/4, W/4, any); a block image in opponent colors,
        (N, H/4, W/4, 48); and the output of `DenoisePrior`.

    Outputs:
        The denoised RGB image, (N, H, W, 3), float32.
    """

    def __init__(self, atoms: int = 80, **kwargs: Any) -> None:
        # Pixel values need float32, even when the gains are computed in lower precision.
        super().__init__(autocast=False, **kwargs)
        self.atoms = atoms

    def build(self, input_shape: list[Shape]) -> None:
        def build_filter(name: str, size: int, *channels: int, variance_gain: float) -> Any:
            return self.make_convolution(
                name,
                size,
                *channels,
                kernel_initializer=make_kernel_initializer(variance_gain),
                padding="same" if size == 3 else "valid",
            )

        def add_kernel(name: str, value: np.ndarray) -> Any:
            return self.add_weight(name=name, shape=value.shape, initializer=lambda *_, **__: value)

        atoms, dct_kernel = self.atoms, _make_dct_kernel(self.atoms)
        self.analysis = add_kernel("analysis", dct_kernel)
        self.synthesis = add_kernel("synthesis", dct_kernel[::-1, ::-1].swapaxes(2, 3).copy())
        self.from_codes = build_filter(
            "from_codes", 2, input_shape[0][-1], _HIDDEN_CHANNELS, variance_gain=0.3
        )
        self.from_spectra = build_filter(
            "from_spectra", 1, 4 * atoms, _HIDDEN_CHANNELS, variance_gain=1.0
        )
        self.context = build_filter(
            "context", 3, _HIDDEN_CHANNELS, _HIDDEN_CHANNELS, variance_gain=0.1
        )
        self.gains = [
            build_filter(f"gains_{index}", 1, _HIDDEN_CHANNELS, atoms, variance_gain=1e-4)
            for index in range(4)
        ]

    def call(self, inputs: list[Any]) -> Tensor:
        codes, estimate, prior = inputs
        noise_sigma, dtype = prior["level"], self.compute_dtype
        residual, pilot, guide = (
            ops.conv(_pad_one_block(ops.cast(blocks, dtype)), ops.cast(self.analysis, dtype))
            for blocks in (
                (prior["noisy"] - estimate) / noise_sigma,
                (estimate - prior["low"]) / noise_sigma,
                prior["guide_detail"],
            )
        )
        noise_fraction = 1.0 / (pilot * pilot + 0.5)
        spectra = concat_channels(
            1.0 - noise_fraction, 0.4 * ops.abs(residual + pilot), ops.abs(guide), residual * guide
        )
        hidden = ops.relu(self.from_spectra(spectra) + self.from_codes(_pad_one_block(codes)))
        hidden = hidden + ops.relu(self.context(hidden))
        residual_gain, noisy_residual_gain, pilot_gain, guide_gain = (
            head(hidden) for head in self.gains
        )
        correction = (
            residual * residual_gain
            + noise_fraction * (residual * noisy_residual_gain + pilot * pilot_gain)
            + guide * guide_gain
        )
        correction = ops.conv(correction, ops.cast(self.synthesis, dtype))
        return blocks_to_image(estimate + ops.cast(correction, "float32") * (0.25 * noise_sigma))
