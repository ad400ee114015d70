"""Checks the documentation's links and runs each code block that has no `needs:` marker."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_mmunfold import Sensor
from keras_mmunfold.image.resampling import blur_image, resize_image
from keras_mmunfold.training.recipe import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "train/README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"(<!-- needs: .*? -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.fixture
def example_directory(pair, pairs, low_resolution, photo, save_image, tmp_path, monkeypatch):
    """Change to a temporary directory with the input files that the examples name."""
    blurred, left_mask = blur_image(photo, 3), np.arange(256)[:, None] < 128
    save_image("depth.png", np.uint16(1000 + 500 * low_resolution))
    save_image(
        "noisy.png", np.uint8(photo * 0.7 + np.random.default_rng(0).uniform(0, 60, photo.shape))
    )
    save_image("near.png", np.where(left_mask, photo, blurred))
    save_image("far.png", np.where(left_mask, blurred, photo))
    save_image("bracket/1.png", photo // 3)
    save_image("bracket/2.png", photo)
    bands = np.uint16(8 * resize_image(np.float32(photo), (48, 64)).clip(0))
    for name in ("multispectral.tif", "scenes/target/a.tif"):
        save_image(name, bands)
    for name in ("panchromatic.tif", "scenes/guide/a.tif"):
        save_image(name, photo.sum(axis=-1, dtype=np.uint16))
    save_image("cube.tif", np.float32(bands @ np.random.default_rng(0).random((3, 31))))
    for index, name in enumerate(("B05", "B06", "B11", "B02", "B03", "B04", "B08")):
        save_image(f"{name}.tif", bands[..., index] if index < 3 else photo[..., index % 3])
    (tmp_path / "pairs").symlink_to(pairs)
    (tmp_path / "export").symlink_to(ROOT / "export")
    monkeypatch.chdir(tmp_path)


def mark_page(page):
    is_long = page.stem in ("deployment", "keras", "training")
    return pytest.param(page, id=page.name, marks=[pytest.mark.long] * is_long)


@pytest.mark.parametrize("page", list(map(mark_page, PAGES)))
def test_page_links_resolve_and_code_blocks_run(page, example_directory, run_cli):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        linked_path = page.parent / (link or page.name)
        assert linked_path.exists()
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", linked_path.read_text(encoding="utf-8").lower(), re.M
            )
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]
    for requirement, language, code in CODE_BLOCK_PATTERN.findall(text):
        if requirement:
            continue
        if language == "python":
            exec(code, {})
        elif language == "json":
            Path("example.json").write_text(code)
            Sensor.load("example.json")
        elif language == "toml":
            Path("recipe.toml").write_text(code)
            read_recipe(Path("recipe.toml"))
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "python":
                    subprocess.run([sys.executable, *arguments], check=True)
                else:
                    assert program.endswith("mmunfold")
                    run_cli(*arguments, *(["--steps", 2] if arguments[0] == "train" else []))
