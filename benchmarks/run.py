"""Regenerates the results in docs/benchmarks.md and docs/papers.md, as Markdown tables.

python benchmarks/run.py [SECTION...]

Run it on an idle machine. Some sections need MMUNFOLD_DATA; train/README.md has its layout.
Rows that need enfuse or Linux perf are skipped if that program is missing.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from keras_mmunfold.cli.process import configure_tensorflow

SECTIONS = (
    "quality",
    "sensors",
    "registration",
    "depth",
    "stacks",
    "infrared",
    "cameras",
    "halo",
    "speed",
    "interfaces",
    "learning",
    "memory",
    "quantization",
    "kernels",
    "ablations",
    "stages",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    sections = parser.parse_args().sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    configure_tensorflow()
    for section in sections:  # One process per section, so memory use is isolated.
        print(f"\n## {section}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{section}.py")], check=True)


if __name__ == "__main__":
    main()
