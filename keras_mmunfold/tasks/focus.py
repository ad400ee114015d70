"""Multi-focus fusion of any number of frames. The layer `SharpestDetail` does the same for two.

The detail layer is copied from the frame with the highest score, which preserves its sharpness.
The low-pass base layer is blended by a softmax of the scores, which avoids seams where scores are
close. Where one frame's score dominates, the output equals that frame.
"""

from collections.abc import Sequence
from typing import override

import cv2
import numpy as np

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.estimation.alignment import reduce_image, reduce_mask
from keras_mmunfold.image.resampling import blur_image, compute_luminance, interpolate_image
from keras_mmunfold.image.values import saturate_cast
from keras_mmunfold.metrics.fusion import compute_q_mi, compute_q_y, to_gray_levels
from keras_mmunfold.tasks.base import SampleInputs, load_motorcycle
from keras_mmunfold.tasks.fusion import BlendResult, FrameInputs, Fusion, FusionPipeline
from keras_mmunfold.tasks.stack import Frame, Stack

# A large frame is downsampled for the network, so the log energy of its full-resolution Laplacian
# is added to its score. The factor of 16 keeps that energy from underflowing in float16.
FINE_DETAIL_KERNEL = 16 * np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)
FINE_ENERGY_FLOOR = (16 / 255) ** 2  # About the noise energy of a low-noise photograph.
FINE_SCORE_WEIGHT = 3.0  # The score per natural-log unit of energy.
_INVALID_PENALTY = np.float32(1000)  # Subtracted from the score at invalid pixels.


def _smooth_image(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (3, 3), 0, borderType=cv2.BORDER_REPLICATE).reshape(image.shape)


def _downsample_to_blocks(image: np.ndarray) -> np.ndarray:
    """Return a smoothed image with one pixel for each of the network's blocks."""
    row_count, column_count = (-(-length // BLOCK_SIZE) for length in image.shape[:2])
    return _smooth_image(reduce_image(image, row_count * column_count))


class _FocusAccumulator:
    """A running argmax of the frames' detail layers, and a running softmax of their base layers."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._is_empty = True

    def add_frame(self, index: int, frame: Frame, scores: np.ndarray) -> None:
        """Accumulate a frame, given the network's scores at the size of `frame.downsampled`."""
        pixels = frame.pixels
        base = _downsample_to_blocks(self._stack.clip_outliers(frame.downsampled))
        logits = _downsample_to_blocks(scores)
        if pixels.shape != frame.downsampled.shape:
            fine_scores = self._compute_fine_scores(pixels)
            scores = fine_scores + interpolate_image(scores, fine_scores.shape)
        if frame.invalid_mask is not None and frame.downsampled_invalid_mask is not None:
            is_invalid = frame.downsampled_invalid_mask.astype(np.float32)
            logits = logits - _INVALID_PENALTY * _downsample_to_blocks(is_invalid)
            scores = scores - _INVALID_PENALTY * reduce_mask(frame.invalid_mask, scores.shape)
        upsampled_base = interpolate_image(base, pixels.shape)
        if self._is_empty:
            self._is_empty = False
            self._max_scores = scores.copy()
            self._source_map = np.full(scores.shape, index, np.uint8)
            self._selected_pixels, self._selected_base = pixels.copy(), upsampled_base.copy()
            self._blended_base, self._log_sum_exp = base.astype(np.float32), logits
            return
        is_sharper = scores > self._max_scores
        np.maximum(self._max_scores, scores, out=self._max_scores)
        np.copyto(self._source_map, np.uint8(index), where=is_sharper)
        mask = interpolate_image(is_sharper.view(np.uint8), pixels.shape, cv2.INTER_NEAREST_EXACT)
        cv2.copyTo(pixels, mask, self._selected_pixels)
        cv2.copyTo(upsampled_base, mask, self._selected_base)
        self._log_sum_exp = np.logaddexp(self._log_sum_exp, logits)
        self._blended_base += np.exp(logits - self._log_sum_exp) * (base - self._blended_base)

    def compute_pixels(self) -> np.ndarray:
        """Return the selected pixels, with their base layer replaced by the blended one."""
        pixels, selected_base = self._selected_pixels, self._selected_base
        base = interpolate_image(saturate_cast(self._blended_base, pixels.dtype), pixels.shape)
        if pixels.dtype.kind == "f":
            pixels = pixels + (base - selected_base)
        else:  # Both differences saturate, and at most one of them is nonzero.
            increase = cv2.subtract(base, selected_base)
            decrease = cv2.subtract(selected_base, base)
            pixels = cv2.subtract(cv2.add(pixels, increase), decrease).reshape(pixels.shape)
        return pixels.clip(self._stack.min_value, self._stack.max_value, out=pixels)

    def compute_source_map(self) -> np.ndarray:
        """Return the index of the frame with the highest score, at full resolution."""
        shape = self._selected_pixels.shape
        return interpolate_image(self._source_map, shape, cv2.INTER_NEAREST_EXACT)[..., 0]

    def _compute_fine_scores(self, pixels: np.ndarray) -> np.ndarray:
        """Return the score of the full-resolution Laplacian's energy, at half resolution."""
        gray = _smooth_image(self._stack.normalize(compute_luminance(pixels)))
        laplacian = cv2.filter2D(gray, -1, FINE_DETAIL_KERNEL, borderType=cv2.BORDER_REPLICATE)
        energy = reduce_image(np.square(laplacian, out=laplacian), laplacian.size - 1)
        energy = _smooth_image(_smooth_image(energy))
        return (
            np.float32(FINE_SCORE_WEIGHT)
            * np.log(energy + np.float32(FINE_ENERGY_FLOOR))[..., None]
        )


class _FocusPipeline(FusionPipeline):
    """Scores each frame's sharpness relative to the stack's mean luminance."""

    @override
    def estimate_parameters(self) -> None:
        self.stack.match_colors()
        self._mean_gray = self.stack.compute_mean_gray()
        self._accumulator = _FocusAccumulator(self.stack)

    @override
    def preprocess(self, item: tuple[int, Frame]) -> FrameInputs:
        index, frame = item
        images = {"frame": self.stack.compute_gray(frame), "context": self._mean_gray}
        return FrameInputs(index, frame, images)

    @override
    def postprocess(self, inputs: FrameInputs, outputs: np.ndarray) -> None:
        self._accumulator.add_frame(inputs.index, inputs.frame, outputs)

    @override
    def finalize(self) -> BlendResult:
        return BlendResult(self._accumulator.compute_pixels(), self._accumulator.compute_source_map)


class FocusTask(Fusion):
    """Multi-focus fusion: an all-in-focus image from a focus stack."""

    name = "focus"
    networks = {
        "seamless": "keras_mmunfold.models.fusion:SeamlessFuser",
        "fast": "keras_mmunfold.models.fusion:FocusFuser",
        "published": "keras_mmunfold.models.published:PublishedFuser",
    }
    dataset = "keras_mmunfold.data.fusion:FocusDataset"
    loss = "seamless"
    pipeline = _FocusPipeline
    max_inference_pixels = 3 * 2**19

    @override
    def select_reference_frame(self, stack: Stack) -> int:
        return stack.find_best_covered_frame()

    @override
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        image, disparity = load_motorcycle()
        foreground = blur_image((disparity > 0.5).astype(np.float32), 1.0)
        defocus = blur_image(image, 2.5) - image
        return SampleInputs(image + (1 - foreground) * defocus, image + foreground * defocus, image)

    @override
    def compute_scores(self, frames: Sequence[np.ndarray], fused: np.ndarray) -> dict[str, float]:
        gray_frames, gray_fused = [to_gray_levels(frame) for frame in frames], to_gray_levels(fused)
        q_y = compute_q_y(gray_frames, gray_fused) if len(frames) == 2 else float("nan")
        return {"Q_MI": compute_q_mi(gray_frames, gray_fused), "Q_Y": q_y}
