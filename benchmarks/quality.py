"""Scores on the test sets, with default settings."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from common import get_data_directory, print_table

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.data.fusion import LayeredScene, compute_optimal_weight
from keras_mmunfold.data.sources import split_train_validation
from keras_mmunfold.evaluation import score_denoising_pair, score_upscaling_pair
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.inference.network import Network, open_network
from keras_mmunfold.io.discovery import find_pairs, find_scenes, list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation

UPSCALING_CASES: list[tuple[str, str, dict[str, Any]]] = [
    *((f"spectral-x{scale}", "nir", {}) for scale in (2, 4, 8, 16)),
    ("spectral-x4", "cave", {}),
    ("spectral-x8", "cave", {}),
    ("spectral-x4", "thermal", {}),
    ("spectral-x4", "nir", {"guide": "luminance"}),
    ("spectral-x4", "nir", {"guide": "unrelated"}),
    ("paper-nir-x4", "nir", {}),
    ("jcdtl-nir-x4", "nir", {}),
]


def score_dataset(
    model: str | Network, dataset: str, is_sigma_specified: bool = True, **degradation_options: Any
) -> dict[str, np.ndarray]:
    """Return each metric's per-image scores on the test split of `dataset`."""
    network = open_network(model)
    degradation = Degradation(network.manifest.scale, **degradation_options)
    pairs = find_pairs(get_data_directory() / dataset / "test")
    rows = [
        (
            score_denoising_pair(network, pair, degradation, is_sigma_specified)
            if dataset == "flash"
            else score_upscaling_pair(network, pair, degradation)
        ).scores
        for pair in pairs
    ]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def benchmark_upscaling() -> Iterator[list[str]]:
    for model, dataset, degradation_options in UPSCALING_CASES:
        scores = score_dataset(model, dataset, **degradation_options)
        means = (scores[key].mean() for key in ("PSNR", "bicubic PSNR"))
        min_gain = (scores["PSNR"] - scores["bicubic PSNR"]).min()
        description = ", ".join(f"{key} {value}" for key, value in degradation_options.items())
        yield [model, dataset, description, *(f"{value:.2f}" for value in (*means, min_gain))]


def benchmark_denoising() -> Iterator[list[object]]:
    for sigma, guide in (
        (25, "colour"),
        (50, "colour"),
        (75, "colour"),
        (50, "unrelated"),
        (50, "black"),
    ):
        non_blind = score_dataset("denoise", "flash", noise=sigma, guide=guide)
        blind = score_dataset("denoise", "flash", False, noise=sigma) if guide == "colour" else None
        blind_psnr = f"{blind['luma PSNR'].mean():.2f}" if blind else ""
        yield [
            sigma,
            guide,
            f"{non_blind['luma PSNR'].mean():.2f}",
            blind_psnr,
            f"{non_blind['PSNR'].mean():.2f}",
        ]


def fuse_mertens(frames: list[np.ndarray]) -> np.ndarray:
    return cv2.createMergeMertens(1, 1, 1).process([255 * frame for frame in frames]).clip(0, 1)


def fuse_by_laplacian(frames: list[np.ndarray]) -> np.ndarray:
    """Select each pixel from the frame with the higher local Laplacian energy."""
    first, second = (
        cv2.GaussianBlur(cv2.Laplacian(f.mean(-1), -1) ** 2, (0, 0), 4) for f in frames
    )
    return np.where((first > second)[..., None], frames[0], frames[1])


def benchmark_fusion() -> Iterator[list[str]]:
    def format_row(
        label: str, score_pairs: list[tuple[float, float]], baseline: str, digits: int
    ) -> list[str]:
        our_score, baseline_score = np.mean(score_pairs, axis=0)
        return [label, f"{our_score:.{digits}f}", baseline, f"{baseline_score:.{digits}f}"]

    for task, baseline_name, baseline in (
        ("focus", "laplacian_choice", fuse_by_laplacian),
        ("exposure", "mertens", fuse_mertens),
    ):
        scores = []
        for scene in find_scenes(get_data_directory() / task / "test"):
            frames = [normalize_pixels(read_image(path).pixels) for path in scene.frames]
            raw_frames = [read_image(path).pixels for path in scene.frames]
            unaligned = np.asarray(mm.fuse(raw_frames, task, align=False))
            fused, aligned_frames = mm.fuse(raw_frames, task, return_aligned=True)
            # The metrics compare pixels, so each result is scored against its own frames.
            cases = (
                (frames, baseline(frames)),
                (frames, normalize_pixels(unaligned)),
                ([normalize_pixels(frame) for frame in aligned_frames], normalize_pixels(fused)),
            )
            scores.append([tasks.find(task).compute_scores(*case) for case in cases])
        for metric in scores[0][0]:
            for column, alignment in ((1, "frames as they are"), (2, "aligned first")):
                score_pairs = [(row[column][metric], row[0][metric]) for row in scores]
                yield format_row(
                    f"{task}/test, {metric}, {alignment}", score_pairs, baseline_name, 4
                )

    textures = [
        read_image(path).pixels
        for path in split_train_validation(list_images(get_data_directory() / "general100"))[1]
    ]
    score_pairs, oracle_scores = [], []
    for index in range(40):
        layered_scene = LayeredScene.draw_random(textures, 384, np.random.default_rng([2, index]))
        focus_depths = [(), layered_scene.depths[:1], layered_scene.depths[-1:]]
        ground_truth, *frames = (
            layered_scene.render_frame(*focus).repeat(3, -1) for focus in focus_depths
        )
        oracle_mask = compute_optimal_weight(ground_truth, *frames).numpy() > 0.5
        frames = [np.rint(255 * frame) / 255 for frame in frames]
        score_pairs.append(
            (
                compute_psnr(ground_truth, np.asarray(mm.fuse(frames))),
                compute_psnr(ground_truth, fuse_by_laplacian(frames)),
            )
        )
        oracle_scores.append(
            (score_pairs[-1][0], compute_psnr(ground_truth, np.where(oracle_mask, *frames)))
        )
    yield format_row("synthetic 8-bit focus scenes, PSNR", score_pairs, "laplacian_choice", 2)
    yield format_row("the same", oracle_scores, "choosing with knowledge of the truth", 2)

    score_pairs = []
    for scene in split_train_validation(find_scenes(get_data_directory() / "exposure/train"))[1]:
        ground_truth, *frames = (
            normalize_pixels(read_image(p).pixels) for p in (scene.reference, *scene.frames)
        )
        score_pairs.append(
            (
                compute_psnr(ground_truth, np.asarray(mm.fuse(frames, "exposure"))),
                compute_psnr(ground_truth, fuse_mertens(frames)),
            )
        )
    yield format_row(f"{len(score_pairs)} held-out SICE scenes, PSNR", score_pairs, "mertens", 2)


def main() -> None:
    print_table(
        ["Model", "Set", "Sensor", "PSNR", "Bicubic", "Minimum gain"], benchmark_upscaling()
    )
    print_table(
        ["Sigma", "Guide", "Luma PSNR", "With sigma measured", "RGB PSNR"], benchmark_denoising()
    )
    print_table(["Fusion", "Ours", "Peer", "Peer's"], benchmark_fusion())


if __name__ == "__main__":
    main()
