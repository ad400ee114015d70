"""Simulation of a sensor's output from a clean image pair, for training and evaluation."""

from dataclasses import dataclass

import cv2
import numpy as np

from keras_mmunfold.constants import GUIDE_MODES, SAMPLINGS
from keras_mmunfold.errors import check_choice, check_range
from keras_mmunfold.image.depth import DISCONTINUITY_THRESHOLD, compute_morphological_gradient
from keras_mmunfold.image.grid import Grid
from keras_mmunfold.image.resampling import (
    PSF,
    blur_image,
    compute_luminance,
    ensure_channel_axis,
    make_translation,
    resize_image,
    warp_image,
)
from keras_mmunfold.operators.downsampling import Downsampling


@dataclass(frozen=True)
class Degradation:
    """The parameters of a simulated sensor. Images are normalized to [0, 1].

    Attributes:
        scale: Downsampling factor of the target, from 1 to 16.
        sampling: The Pillow filter that downsamples the target.
        blur: Sigma of a Gaussian filter before the downsampling, in guide pixels.
        mtf: If not 0, a Gaussian PSF with this gain at the target's Nyquist frequency replaces
            `sampling` and `blur`. It corresponds to the `blur` argument of `upscale`.
        noise: Sigma of Gaussian noise on the downsampled target, in 1/255 of full scale.
        shot: The fraction of the noise variance that is proportional to brightness.
        grain: Sigma, in target pixels, of a Gaussian that correlates the noise as demosaicing does.
        clip: Whether to clip the target to [0, 1] and quantize it to 8 bits.
        jpeg: Quality of a JPEG round trip, or 0 for none.
        holes: The fraction of target pixels that are set to NaN at random.
        shadows: Whether to set pixels within two pixels of a depth discontinuity to NaN.
        shift: Rightward and downward displacement of the guide, in guide pixels.
        guide: "colour", "luminance", "unrelated" (rotated by 180 degrees) or "black".

    Raises:
        InputError: A parameter is outside its range or choices.
    """

    scale: int = 1
    sampling: str = "bicubic"
    blur: float = 0.0
    mtf: float = 0.0
    noise: float = 0.0
    shot: float = 0.0
    grain: float = 0.0
    clip: bool = False
    jpeg: int = 0
    holes: float = 0.0
    shadows: bool = False
    shift: tuple[float, float] = (0.0, 0.0)
    guide: str = "colour"

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, SAMPLINGS)
        check_choice("guide", self.guide, GUIDE_MODES)
        check_range("scale", self.scale, 1, 16)
        check_range("noise", self.noise, 0)
        check_range("blur", self.blur, 0)
        check_range("the gain at the Nyquist frequency", self.mtf, 0, 1)
        check_range("holes", self.holes, 0, 0.999)

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Crop the bottom and right edges to a multiple of `scale`.

        Args:
            image: (height, width, ...) array.

        Returns:
            A view of `image`.
        """
        height, width = (length - length % self.scale for length in image.shape[:2])
        return image[:height, :width]

    def degrade_target(self, ground_truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Apply downsampling, noise, quantization and nodata, in that order.

        Args:
            ground_truth: (height, width, bands) normalized float32 image.
            rng: The source of the noise and of the nodata positions.

        Returns:
            (height // scale, width // scale, bands) target, with NaN for nodata.
        """
        size = (ground_truth.shape[0] // self.scale, ground_truth.shape[1] // self.scale)
        if self.mtf:
            sample_grid = Grid(ground_truth.shape[:2]).with_size(size)
            target = Downsampling.from_grid(
                PSF("gaussian", self.mtf), sample_grid, ground_truth.shape
            ).forward(ground_truth)
        else:
            target = resize_image(blur_image(ground_truth, self.blur), size, self.sampling)
        if self.noise:
            target = target + self._generate_noise(target, rng)
        if self.clip or self.jpeg:
            quantized = np.rint(np.clip(target, 0, 1) * 255).astype(np.uint8)
            if self.jpeg:
                options = [cv2.IMWRITE_JPEG_QUALITY, self.jpeg]
                _, encoded = cv2.imencode(".jpg", quantized[..., ::-1], options)
                decoded = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))
                quantized = ensure_channel_axis(decoded)[..., ::-1]
            target = quantized / np.float32(255)
        if self.shadows:
            gradient = compute_morphological_gradient(target).reshape(target.shape)
            target = np.where(gradient > DISCONTINUITY_THRESHOLD, np.float32("nan"), target)
        if self.holes:
            target = np.where(rng.random((*size, 1)) < self.holes, np.float32("nan"), target)
        return target

    def _generate_noise(self, clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal(clean.shape).astype(np.float32)
        if self.grain:
            noise = blur_image(noise, self.grain)
            noise /= noise.std()
        if self.shot:
            noise *= np.sqrt(1 - self.shot + self.shot * np.maximum(clean, 0) / 0.4)
        return noise * np.float32(self.noise / 255)

    def degrade_guide(self, guide: np.ndarray) -> np.ndarray:
        """Apply the displacement `shift` and the mode `guide`.

        Args:
            guide: (height, width, channels) normalized image.

        Returns:
            A guide of the same size, with one channel in the mode "luminance".
        """
        if any(self.shift):
            guide = warp_image(guide, make_translation(-self.shift[0], -self.shift[1]))
        if self.guide == "luminance":
            return compute_luminance(guide)
        if self.guide == "unrelated":
            return guide[::-1, ::-1]
        return np.zeros_like(guide) if self.guide == "black" else guide
