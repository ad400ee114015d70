"""The papers' ablation studies, trained with the same short schedule."""

import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

from common import get_data_directory, print_table
from quality import score_dataset

from keras_mmunfold.data.sources import Source
from keras_mmunfold.models.config import ModelConfig
from keras_mmunfold.training.recipe import Recipe, Training, read_recipe
from keras_mmunfold.training.trainer import train

RECIPE_DIRECTORY = Path(__file__).parents[1] / "train"
JCDTL_RECIPE = read_recipe(RECIPE_DIRECTORY / "jcdtl-nir-x4.toml")


def train_and_score(recipe: Recipe, dataset: str) -> list[str]:
    """Train `recipe` and return its test PSNR and the training time in seconds."""
    with tempfile.TemporaryDirectory() as run_directory, redirect_stdout(StringIO()):
        start = time.perf_counter()
        train(recipe, get_data_directory(), Path(run_directory))
        duration = time.perf_counter() - start
        return [f"{score_dataset(run_directory, dataset)['PSNR'].mean():.2f}", f"{duration:.0f}"]


def ablate_unfolding(stage_count: int, coupling: str) -> list[object]:
    model = ModelConfig(
        "spectral", 4, atoms=(32,), stages=(stage_count,), channels=(32,), coupling=coupling
    )
    training = Training(steps=800, patch_size=64, learning_rate=3e-3, validate_every=800)
    return [
        stage_count,
        coupling,
        *train_and_score(Recipe(model, training, JCDTL_RECIPE.sources), "nir"),
    ]


def ablate_jcdtl(dataset: str, scale: int, layer_count: int) -> list[object]:
    model = replace(JCDTL_RECIPE.model, scale=scale, stages=(layer_count,))
    recipe = replace(JCDTL_RECIPE, model=model)
    if dataset == "cave":  # The paper's weights for multispectral data.
        weights = replace(JCDTL_RECIPE.jcdtl, conditioning=4.4, mu=1e-4, gamma=4e-4)
        recipe = replace(recipe, sources=(Source("cave/train"),), jcdtl=weights)
    return [f"{dataset} x{scale}", layer_count, *train_and_score(recipe, dataset)]


def main() -> None:
    settings = [
        *((stage_count, "two-way") for stage_count in range(5)),
        (3, "one-way"),
        (3, "none"),
    ]
    print_table(
        ["Stages", "Coupling", "PSNR", "Seconds"],
        (ablate_unfolding(*setting) for setting in settings),
    )
    first_phase = read_recipe(RECIPE_DIRECTORY / "spectral-x4.toml").phases[0]
    model = replace(first_phase.model, atoms=(48,), channels=(32,), stages=(0,))
    zero_stage_recipe = replace(
        first_phase, model=model, training=replace(first_phase.training, steps=2000)
    )
    print_table(
        ["Model", "PSNR", "Seconds"],
        [["spectral-x4's first phase, no stages", *train_and_score(zero_stage_recipe, "nir")]],
    )
    datasets = (("nir", 16), ("cave", 4))
    print_table(
        ["JCDTL", "Layers", "PSNR", "Seconds"],
        (ablate_jcdtl(*s, n) for s in datasets for n in (1, 2, 3)),
    )


if __name__ == "__main__":
    main()
