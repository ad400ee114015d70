"""Infrared-visible fusion: scores against a per-pixel maximum baseline, and speed."""

import numpy as np
from common import get_data_directory, measure_seconds, print_table

import keras_mmunfold as mm
from keras_mmunfold import tasks
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.io.discovery import find_scenes
from keras_mmunfold.io.formats import read_image


def main() -> None:
    scenes = find_scenes(get_data_directory() / "infrared-visible/test")
    pairs = [[read_image(path).pixels for path in scene.frames] for scene in scenes]
    methods = {
        "ours": lambda pair: mm.fuse(pair, "infrared", align=False),
        "maximum": lambda pair: np.maximum(*pair),
    }
    task, rows = tasks.find("infrared"), []
    for name, method in methods.items():
        scores = [
            [*task.compute_scores([x / 255 for x in p], method(p) / 255).values()] for p in pairs
        ]
        rows.append([name, *(f"{score:.3f}" for score in np.mean(scores, axis=0))])
    print_table(["Method", "Qabf", "VIF", "SCD"], rows)

    thermal, visible = (image[:512, :512] for image in pairs[0])
    baseline_network, guide = open_network("paper-nir-x4"), visible.repeat(3, -1) / 255
    baseline_seconds = measure_seconds(
        lambda: baseline_network(target=guide[::4, ::4, :1], guide=guide)
    )
    durations = {
        label: measure_seconds(
            lambda align=align: mm.fuse([thermal, visible], "infrared", align=align)
        )
        for label, align in (("registered first", True), ("as they are", False))
    }
    print_table(
        ["512x512", "ms", "Speedup over the baseline"],
        (
            [label, f"{1000 * duration:.0f}", f"{baseline_seconds / duration:.1f}"]
            for label, duration in durations.items()
        ),
    )


if __name__ == "__main__":
    main()
