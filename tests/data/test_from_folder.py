"""The subsets of `from_folder`, its `variation` table, and real triples."""

import numpy as np
import pytest

from keras_mmunfold import InputError
from keras_mmunfold.data import Source, Variation, from_folder, patch_source
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io.formats import write_image
from keras_mmunfold.models import ConfiguredModel, ModelConfig

PUBLISHED = {"architecture": "published", "atoms": (2,), "stages": (1,), "filter_size": 3}


@pytest.fixture(scope="module")
def model():
    return ConfiguredModel(ModelConfig("spectral", 4, **PUBLISHED))


def write_scene(directory, name, scale=4, band_count=2, size=(68, 44), has_truth=True):
    """Write a triple whose target is the block mean of its ground truth, minus 1/16."""
    truth = np.random.default_rng(0).uniform(0.2, 0.9, (*size, band_count)).astype(np.float32)
    blocks = truth.reshape(size[0] // scale, scale, size[1] // scale, scale, band_count)
    images = {"target": blocks.mean(axis=(1, 3)) - 1 / 16, "guide": truth[..., :1]}
    for role, pixels in (images | {"truth": truth} if has_truth else images).items():
        write_image(directory / role / f"{name}.tif", RasterImage(pixels))


def test_validation_subset_is_the_held_out_scene(model, tmp_path):
    for index in range(4):
        pixels = np.full((32, 32, 1), 100 + 40 * index, np.uint8)
        pixels[0, 0] = 0
        for role in ("target", "guide"):
            write_image(tmp_path / role / f"{index}.png", RasterImage(pixels))

    def list_guide_levels(subset):
        dataset = from_folder(tmp_path, model, 8, 16, {}, subset=subset).take(4)
        return {round(255 * np.median(x)) for inputs, _ in dataset for x in inputs["guide"].numpy()}

    assert list_guide_levels("training") == {100, 140, 180}
    assert list_guide_levels("validation") == {220}
    assert len(from_folder(tmp_path, model, 8, 16, subset="validation")) == 2
    with pytest.raises(InputError, match="did you mean 'validation'"):
        from_folder(tmp_path, model, subset="valid")


def test_variation_dictionary_equals_the_dataclass(model, pairs):
    (first, _), (second, _) = (
        next(iter(from_folder(pairs, model, 2, 32, variation)))
        for variation in ({"noisy": 1, "noise": [9, 9]}, Variation(noisy=1, noise=(9, 9)))
    )
    np.testing.assert_array_equal(first["target"], second["target"])
    with pytest.raises(InputError, match="unknown key 'lense'; did you mean 'lens'"):
        from_folder(pairs, model, variation={"lense": 1})


@pytest.mark.parametrize("subset", ["training", "validation"])
def test_triples_keep_the_real_target_registered(subset, model, tmp_path):
    write_scene(tmp_path, "a")  # Three quarters of its height are not a multiple of the scale.
    inputs, ground_truth = next(iter(from_folder(tmp_path, model, 16, 16, subset=subset)))
    count, height, width, _ = ground_truth.shape
    blocks = np.reshape(ground_truth, (count, height // 4, 4, width // 4, 4, 1))
    np.testing.assert_allclose(inputs["target"], blocks.mean(axis=(2, 4)) - 1 / 16, atol=1e-5)
    assert inputs["guide"].shape == (count, height, width, 3)


def test_denoiser_trains_on_gray_triples(tmp_path):
    write_scene(tmp_path, "a", scale=1, band_count=1)
    config = ModelConfig("denoise", **PUBLISHED)
    (example,) = patch_source(config, [Source(kind="triples")], Variation(), 16, tmp_path).take(1)
    assert example["target"].shape == (16, 16, 3)
    np.testing.assert_allclose(example["target"], example["truth"] - 1 / 16, atol=1e-5)


def test_explicit_triples_skip_pairs_without_ground_truth(model, tmp_path):
    write_scene(tmp_path, "a")
    write_scene(tmp_path, "b", size=(32, 32), has_truth=False)
    ((_, ground_truth),) = from_folder(tmp_path, model, 1, 16, subset="validation", kind="triples")
    assert ground_truth.shape == (1, 20, 44, 1)


def test_invalid_triples_raise_input_error(model, pairs, tmp_path):
    write_scene(tmp_path, "a", scale=2)
    for directory, options, message in [
        (tmp_path, {}, r"has shape \(68, 44, 2\), but the model's output .* \(136, 88, 2\)"),
        (tmp_path, {"variation": {"noisy": 1}}, "variation does not apply to triples"),
        (tmp_path, {"zooms": (0.5,)}, r"triples need zooms=\[1\]"),
        (pairs, {"kind": "triples"}, "no image in .*truth has the name of a target"),
    ]:
        with pytest.raises(InputError, match=message):
            from_folder(directory, model, **options)
    triples = Source(kind="triples")
    for config, sources, message in [
        (ModelConfig("depth", 1, "completer"), [triples], "scale 1 cannot train on triples"),
        (model.config, [triples, Source()], "cannot be mixed"),
    ]:
        with pytest.raises(InputError, match=message):
            patch_source(config, sources, Variation(), 16, tmp_path)
