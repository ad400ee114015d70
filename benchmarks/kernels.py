"""LiteRT's run time by kernel category in each quantization mode, sampled with Linux perf."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import get_data_directory, make_inputs, measure_seconds, print_table
from quantization import DATASETS

import keras_mmunfold as mm
from keras_mmunfold.data.sources import Source
from keras_mmunfold.export.signature import load_check_samples
from keras_mmunfold.export.tflite import convert_to_tflite

KERNEL_PATTERNS = {  # A kernel belongs to the first category that matches.
    "Integer convolutions": r"q[sd]u?8.*gemm",
    "Quantizing": r"vcvt|rminmax|quantiz",
    "Float convolutions": r"gemm|dwconv",
    "Elementwise": r"xnn_f32_v|binary|univector",
    "Copies": r"copy|memmove|transpose|gather",
    "Other": "",
}


def profile_kernels(function: partial, perf_data_path: Path) -> Counter[str]:
    """Return the fraction of this thread's time spent in each kernel category."""
    options = ["-q", "-e", "cpu-clock", "-t", str(os.getpid()), "-o", str(perf_data_path)]
    with subprocess.Popen(["perf", "record", *options]) as perf:
        deadline = time.perf_counter() + 2.5
        while time.perf_counter() < deadline:
            function()
        perf.send_signal(signal.SIGINT)
    report_command = ["perf", "report", "-i", str(perf_data_path), "--stdio", "--sort", "sym"]
    report = subprocess.run(report_command, check=True, capture_output=True, text=True).stdout
    fractions: Counter[str] = Counter()
    for percent, name in re.findall(r"([\d.]+)%\s+\[.\] (.*)", report):
        category = next(
            category
            for category, pattern in KERNEL_PATTERNS.items()
            if re.search(pattern, name, re.I)
        )
        fractions[category] += float(percent) / 100
    return fractions


def benchmark_preset(name: str, perf_data_path: Path) -> Iterator[list[str]]:
    model = mm.load_model(name)
    task = model.config.task
    calibration, _ = load_check_samples(
        model, get_data_directory(), Source(f"{DATASETS[task]}/train")
    )
    target, guide = (image[None] / np.float32(255) for image in make_inputs(task, 512, 512))
    for mode in ("none", "int8", "full-int8"):
        content = convert_to_tflite(model, mode, calibration=calibration[:8])
        runner = Interpreter(model_content=content, num_threads=1).get_signature_runner()
        function = partial(runner, target=target, guide=guide)
        total_ms, fractions = (
            1000 * measure_seconds(function),
            profile_kernels(function, perf_data_path),
        )
        yield [
            name,
            mode,
            *(f"{total_ms * fractions[category]:.0f}" for category in KERNEL_PATTERNS),
            f"{total_ms:.0f}",
        ]


def main() -> None:
    if not shutil.which("perf"):
        return
    with tempfile.TemporaryDirectory() as directory:
        names = ("spectral-x4", "depth-x8", "denoise")
        print_table(
            ["ms on one core", "Mode", *KERNEL_PATTERNS, "Total"],
            (
                row
                for name in names
                for row in benchmark_preset(name, Path(directory) / "perf.data")
            ),
        )


if __name__ == "__main__":
    main()
