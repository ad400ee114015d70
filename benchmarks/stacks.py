"""Artifacts in fused focus stacks, compared with enfuse."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
from artifacts import measure_blotches, measure_lost_detail
from common import get_data_directory, print_table
from peers import HAS_ENFUSE, run_enfuse
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.estimation.alignment import warp_inverse
from keras_mmunfold.image.resampling import blur_image
from keras_mmunfold.io.discovery import list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr

STACKS = ("stack", "breathing", "flicker")


def read_stack(name: str) -> np.ndarray:
    return np.stack(
        [read_image(p).pixels for p in list_images(get_data_directory() / "focus" / name)]
    )


def fuse_stack(name: str, model: str = "focus") -> tuple[np.ndarray, np.ndarray]:
    """Return the fused image and the frames after geometric and photometric alignment."""
    fused, aligned = mm.fuse(read_stack(name), model, return_aligned=True)
    return fused, aligned


def measure_tiled_detail_loss(frames: np.ndarray, model: str = "focus") -> tuple[float, float]:
    """Return the lost detail of a 1 MP crop alone, and inside a 5x4 mosaic of mirrored copies."""
    crops = frames[:, 300:1200, 500:1700]
    tiled = np.pad(crops, ((0, 0), (1800, 900), (2400, 2400), (0, 0)), "symmetric")
    fused_in_mosaic = np.asarray(mm.fuse(tiled, model, align=False))[1800:2700, 2400:3600]
    fused_crop = np.asarray(mm.fuse(crops, model, align=False))
    return measure_lost_detail(crops, fused_crop), measure_lost_detail(
        crops, np.ascontiguousarray(fused_in_mosaic)
    )


def measure_breathing_psnr(frames: np.ndarray, model: str = "focus") -> float:
    """Return the PSNR between fusions with and without 0 to 16% zoom, in the common area."""
    height, width = frames.shape[1:3]
    zoomed = [
        warp_inverse(
            frame,
            np.vstack([cv2.getRotationMatrix2D((width / 2, height / 2), 0, 1 / zoom), [0, 0, 1]]),
        )
        for frame, zoom in zip(frames, np.linspace(1, 1.16, len(frames)), strict=True)
    ]
    interior = np.s_[height // 12 : -height // 12, width // 12 : -width // 12]
    unzoomed, breathing = (np.asarray(mm.fuse(f, model, reference=0)) for f in (frames, zoomed))
    return compute_psnr(unzoomed[interior] / 255, breathing[interior] / 255)


def measure_feature_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distances in pixels between matching SIFT features of two uint8 frames."""
    sift = cv2.SIFT.create(contrastThreshold=0.02)
    (first_points, first_descriptors), (second_points, second_descriptors) = (
        sift.detectAndCompute(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), None)
        for frame in (first, second)
    )
    offsets = [
        np.subtract(first_points[best.queryIdx].pt, second_points[best.trainIdx].pt)
        for best, runner_up in cv2.BFMatcher().knnMatch(first_descriptors, second_descriptors, k=2)
        if best.distance < 0.7 * runner_up.distance
    ]
    return np.linalg.norm(offsets, axis=1)


def measure_handheld_distance() -> float:
    """Return the median distance left between the first and last frames of `focus/handheld`."""
    frames = fuse_stack("handheld")[1]
    return float(np.median(measure_feature_distances(frames[0], frames[-1])))


def render_halo_scene(
    seed: int, size: int = 512
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Render bright objects on a dark background that is out of focus in every frame.

    Returns seven frames, the halo-free ground truth and the background mask around the objects.
    """
    rng = np.random.default_rng(seed)
    background = cv2.resize(data.coffee(), (size, size)) / np.float32(255)
    background = (0.04 + rng.uniform(0, 0.2) * blur_image(background, 12)) ** 2.2
    texture = np.pad(data.gravel(), (0, size), "symmetric")[:size, :size, None] / np.float32(255)
    object_masks = [np.zeros((size, size), np.uint8) for _ in range(3)]
    for index, object_mask in enumerate(object_masks):
        center = np.array([0.2 + 0.3 * index, rng.uniform(0.3, 0.7)]) * size
        axes = rng.uniform([0.04, 0.15], [0.12, 0.4]) * size
        cv2.ellipse(object_mask, (center, axes, rng.uniform(-15, 15)), 255, -1)
    luminance, blur_per_depth = (0.65 + 0.3 * texture) ** 2.2, rng.uniform(2, 4) * size / 512

    def render_frame(focus: float | None) -> np.ndarray:
        scene = background
        for depth, object_mask in zip((1, 3, 5), object_masks, strict=True):
            layer = (
                np.dstack([luminance, np.ones_like(luminance)])
                * blur_image(object_mask / 255, 0.6)[..., None]
            )
            if focus is not None and (radius := round(abs(depth - focus) * blur_per_depth)):
                disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
                layer = cv2.filter2D(layer, -1, disk / disk.sum())
            scene = scene * (1 - layer[..., 1:]) + layer[..., :1]
        return 255 * scene.clip(0) ** (1 / 2.2)

    frames = [render_frame(focus) + rng.normal(0.5, 1.2, (size, size, 3)) for focus in range(7)]
    distance = cv2.distanceTransform(255 - np.max(object_masks, axis=0), cv2.DIST_L2, 5)
    ring_mask = (distance > 2) & (distance < 5 * blur_per_depth)
    return [f.clip(0, 255).astype(np.uint8) for f in frames], render_frame(None), ring_mask


def measure_halo(fused: np.ndarray, ground_truth: np.ndarray, ring_mask: np.ndarray) -> float:
    """Return the mean absolute low-pass error inside `ring_mask`, in gray levels."""
    return float(np.abs(blur_image(fused - ground_truth, 1.5))[ring_mask].mean())


def benchmark_artifacts() -> Iterator[tuple[str, str, str]]:
    baseline = partial(run_enfuse, task="focus") if HAS_ENFUSE else None
    for name in STACKS:
        fused, frames = fuse_stack(name)
        results = [fused, *([baseline(list(frames))] if baseline else [])]
        for metric in (measure_blotches, measure_lost_detail):
            our_score, *baseline_scores = (f"{metric(frames, result):.2f}" for result in results)
            yield f"{metric.__name__} on {name}, %", our_score, "".join(baseline_scores)
        if name == "stack":
            for size, detail_loss in zip((1, 22), measure_tiled_detail_loss(frames), strict=True):
                yield f"lost_detail of a crop of it in {size} MP, %", f"{detail_loss:.2f}", ""
        yield (
            f"{name} zoomed by 0 to 16%, dB",
            f"{measure_breathing_psnr(read_stack(name)):.1f}",
            "",
        )
    yield "handheld, first to last frame, px", f"{measure_handheld_distance():.2f}", ""
    scenes = [render_halo_scene(seed) for seed in range(6)]
    halo_errors = (
        [measure_halo(np.asarray(fuse(frames)), *references) for frames, *references in scenes]
        for fuse in filter(None, (mm.fuse, baseline))
    )
    our_score, *baseline_scores = (f"{np.mean(errors):.2f}" for errors in halo_errors)
    yield "halo on synthetic scenes, grey levels", our_score, "".join(baseline_scores)


def main() -> None:
    print_table(["Fault", "Ours", "enfuse, on our aligned frames"], benchmark_artifacts())


if __name__ == "__main__":
    main()
