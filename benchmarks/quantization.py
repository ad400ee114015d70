"""File size, latency and test score of each exported preset in each quantization mode."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import get_data_directory, make_inputs, measure_seconds, print_table

import keras_mmunfold as mm
from keras_mmunfold import presets, tasks
from keras_mmunfold.constants import QUANTIZATIONS
from keras_mmunfold.data.sources import Source
from keras_mmunfold.export.signature import load_check_samples
from keras_mmunfold.export.tflite import convert_to_tflite
from keras_mmunfold.image.resampling import resize_image, to_rgb
from keras_mmunfold.image.values import normalize_pixels
from keras_mmunfold.inference.network import Network
from keras_mmunfold.io.discovery import PairPaths, find_pairs, find_scenes
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.metrics.fidelity import compute_psnr
from keras_mmunfold.operators.degradation import Degradation

DATASETS = {
    "spectral": "nir",
    "depth": "depth",
    "denoise": "flash",
    "focus": "focus",
    "exposure": "exposure",
}
PRESETS = os.environ.get("PRESETS", "").split() or [
    name
    for name in presets.PRESETS
    if name not in ("infrared", "depth-x1")  # PSNR does not apply to these presets.
]


def compute_delegated_fraction(content: bytes) -> float:
    """Return the fraction of operators that run inside XNNPACK partitions."""
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    operators = interpreter._get_ops_details()
    partitions = [op for op in operators if op["op_name"] == "DELEGATE"]
    producers = {tensor: op for op in operators if op not in partitions for tensor in op["outputs"]}
    delegated_indices = set()
    for partition in partitions:
        pending = list(partition["outputs"])
        while pending:
            op = producers.get(tensor := pending.pop())
            if op and tensor not in partition["inputs"] and op["index"] not in delegated_indices:
                delegated_indices.add(op["index"])
                pending += list(op["inputs"])
    return len(delegated_indices) / (len(operators) - len(partitions))


def compute_network_psnr(network: Network, pair: PairPaths, degradation: Degradation) -> float:
    ground_truth, guide = (
        degradation.crop(normalize_pixels(read_image(p).pixels)) for p in (pair.target, pair.guide)
    )
    target = degradation.degrade_target(ground_truth, np.random.default_rng(0))
    return compute_psnr(ground_truth, network(target=target, guide=to_rgb(guide)).clip(0, 1))


def score_network(network: Network) -> float:
    """Return the mean test score of `network` alone, without pre- or postprocessing."""
    task = network.manifest.task
    if tasks.find(task).command != "fuse":
        degradation = Degradation(network.manifest.scale, noise=50 * (task == "denoise"))
        pairs = find_pairs(get_data_directory() / DATASETS[task] / "test")
        return float(np.mean([compute_network_psnr(network, pair, degradation) for pair in pairs]))
    scores = []
    for scene in find_scenes(get_data_directory() / task / "test"):
        first, second = (to_rgb(normalize_pixels(read_image(path).pixels)) for path in scene.frames)
        fused = network(first=first, second=second).clip(0, 1)
        scores.append(next(iter(tasks.find(task).compute_scores([first, second], fused).values())))
    return float(np.mean(scores))


def export_and_score(name: str) -> list[tuple[bytes, float]]:
    """Return the TFLite content and its score for each quantization mode."""
    model = mm.load_model(name)
    dataset = DATASETS[model.config.task]
    source = Source("general100", "photos") if name == "focus" else Source(f"{dataset}/train")
    calibration, _ = load_check_samples(model, get_data_directory(), source)
    files = (convert_to_tflite(model, mode, calibration=calibration) for mode in QUANTIZATIONS)
    return [(file, score_network(Network(file, threads=1))) for file in files]


def benchmark_exports(name: str, exports: list[tuple[bytes, float]]) -> list[str]:
    files, scores = zip(*exports, strict=True)
    manifest = Network(files[0]).manifest
    first, second = (image / np.float32(255) for image in make_inputs(manifest.task, 512, 512))
    if manifest.scale > 1:
        first = resize_image(first, (512 // manifest.scale,) * 2)
    images = dict(zip(manifest.inputs, (first, second), strict=True))
    # Interleave the modes, so that drift in machine speed affects them equally.
    times = [
        [measure_seconds(partial(Network(file), **images), 2) for file in files] for _ in range(2)
    ]
    return [
        name,
        " / ".join(f"{len(content) / 1e6:.2f}" for content in files),
        " / ".join(f"{1000 * latency:.0f}" for latency in np.min(times, axis=0)),
        " / ".join(f"{100 * compute_delegated_fraction(content):.0f}" for content in files),
        " / ".join(f"{value:.{4 if 'first' in manifest.inputs else 2}f}" for value in scores),
    ]


def main() -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        exports = list(pool.map(export_and_score, PRESETS))  # Finishes before any timing starts.
    print(f"\nEach cell is {' / '.join(QUANTIZATIONS)}.")
    header = ["Preset", "MB", "ms at 512x512", "% of ops on XNNPACK", "Test score"]
    print_table(header, map(benchmark_exports, PRESETS, exports, strict=True))


if __name__ == "__main__":
    main()
