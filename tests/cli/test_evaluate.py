"""The scores, the image names and the CSV file of `mmunfold evaluate`."""

import csv
import io
from itertools import product

import numpy as np
import pytest
from PIL import Image
from skimage import data

from keras_mmunfold.evaluation import (
    score_native_pair,
    score_upscaling_pair,
    score_without_reference,
)
from keras_mmunfold.image.resampling import resize_image
from keras_mmunfold.io.discovery import PairPaths
from keras_mmunfold.io.tables import format_csv
from keras_mmunfold.metrics.fidelity import compute_q2n, compute_spatial_distortion
from keras_mmunfold.operators.degradation import Degradation


@pytest.fixture
def write_png(photo, tmp_path):
    def write_png(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo[:64, :80]).save(tmp_path / name)

    return write_png


def test_names_keep_the_targets_letter_case(write_png, run_cli, tmp_path):
    write_png("target/Scene_B5.png")
    write_png("guide/SCENE_b5.png")
    outputs = "--csv", tmp_path / "scores.csv", "--error-maps", tmp_path / "maps"
    assert "Scene_B5" in run_cli("evaluate", "spectral-x4", "--data", tmp_path, *outputs).out
    with (tmp_path / "scores.csv").open() as file:
        assert [row["image"] for row in csv.DictReader(file)] == ["Scene_B5", "mean"]
    assert [path.name for path in (tmp_path / "maps").iterdir()] == ["Scene_B5-errors.png"]


def test_fusion_scenes_keep_their_letter_case(write_png, run_cli, tmp_path):
    write_png("Garden/1.png")
    write_png("Garden/2.png")
    assert "Garden" in run_cli("evaluate", "focus", "--data", tmp_path).out


def test_formula_after_a_semicolon_in_a_file_name_is_escaped(write_png, run_cli, tmp_path):
    write_png("target/x;=1+1;.png")
    write_png("guide/x;=1+1;.png")
    run_cli("evaluate", "spectral-x4", "--data", tmp_path, "--csv", tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text().splitlines()[1].startswith('"x;\'=1+1;",')


def test_no_csv_delimiter_turns_a_name_into_a_formula():
    alphabet = 'x=+-@;,\t\n\r" '
    names = ["".join(chars) for length in range(5) for chars in product(alphabet, repeat=length)]
    for name in ("x;=1+1;", 'x;" "=', *names):
        # The name is also in the header, because history.csv has names there.
        text = format_csv(["step", name], [(name, 0.5)]).decode()
        for delimiter in ",;\t":
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            first_characters = {cell.lstrip()[:1] for row in rows for cell in row}
            assert first_characters.isdisjoint("=+-@"), (name, delimiter)


def test_bands_first_and_bands_last_cubes_have_equal_scores(write_png, photo, run_cli, tmp_path):
    write_png("guide/cube.png")
    (tmp_path / "target").mkdir()
    cube, tables = np.float32(np.tile(photo[:64, :80], 2)[..., :5] / 255), []
    for array in (cube, np.moveaxis(cube, -1, 0)):
        np.save(tmp_path / "target/cube.npy", array)
        tables.append(run_cli("evaluate", "spectral-x4", "--data", tmp_path).out)
    assert tables[0] == tables[1]


@pytest.mark.parametrize(("band_count", "expected"), [(4, 0.61589396), (8, 0.42405651)])
def test_q2n_matches_the_published_implementation(band_count, expected):
    """The values are from PanCollection 0.3.6, a port of the toolbox of Vivone et al."""
    rgb = data.astronaut()[:64, :96].astype(float)
    reference = np.dstack([rgb, rgb[::-1], rgb[:, ::-1]])[..., :band_count] + 50
    result = np.roll(reference, 1, axis=0) + np.roll(reference, 1, axis=2) // 4
    assert compute_q2n(reference, result) == pytest.approx(expected, abs=1e-7)


def test_spatial_distortion_is_the_change_of_the_quality_index(band):
    """The index of x and 2 x is 0.8 for the contrast times 0.8 for the mean."""
    plane = band[..., None]
    assert compute_spatial_distortion(2 * plane, plane, plane, plane) == pytest.approx(1 - 0.64)


def test_distortion_indices_separate_color_errors_from_blur(photo):
    bands, guide = np.float32(photo) + 20, np.float32(photo.mean(axis=-1, keepdims=True)) + 20
    target = Degradation(4, mtf=0.3).degrade_target(bands, None)
    exact, tinted, blurred = (
        score_without_reference(result, target, guide)
        for result in (bands, bands[..., ::-1], resize_image(target, bands.shape))
    )
    assert exact["D_lambda"] < 0.01 < 0.1 < tinted["D_lambda"]
    assert blurred["D_s"] > exact["D_s"]
    assert exact["HQNR"] == pytest.approx((1 - exact["D_lambda"]) * (1 - exact["D_s"]))


@pytest.fixture
def native_pair(photo, save_image):
    target = Degradation(4, mtf=0.3).degrade_target(np.float32(photo) + 20, None)
    guide = np.float32(photo.mean(axis=-1)) + 20
    return PairPaths("a", save_image("target/a.tif", target), save_image("guide/a.tif", guide), "a")


def test_native_pair_is_scored_beside_mtf_glp(native_pair, run_cli, tmp_path):
    run_cli("evaluate", "spectral", "--data", tmp_path, "--csv", tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open() as file:
        row = next(csv.DictReader(file))
    for prefix in ("", "MTF-GLP "):
        assert 0.8 < float(row[f"{prefix}HQNR"]) < 1
        assert 0 < float(row[f"{prefix}D_lambda"]) < 0.05


def test_native_scores_omit_nodata(native_pair, photo, save_image):
    guide = np.float32(photo.mean(axis=-1)) + 20
    guide[:, :64] = np.nan
    scores = score_native_pair("spectral", native_pair._replace(guide=save_image("nan.tif", guide)))
    assert scores["HQNR"] > 0.8


def test_displaced_output_lowers_the_score_unless_the_shift_is_declared(band, photo, save_image):
    paths = save_image("band.tif", band), save_image("rgb.png", photo)
    shifted = save_image("shifted.png", Degradation(shift=(3, 0)).degrade_guide(photo))
    declared = score_upscaling_pair(
        "spectral", PairPaths("a", *paths, "a"), Degradation(4, shift=(3, 0))
    )
    undeclared = score_upscaling_pair(
        "spectral", PairPaths("a", paths[0], shifted, "a"), Degradation(4)
    )
    assert undeclared.scores["PSNR"] < undeclared.scores["bicubic PSNR"] < declared.scores["PSNR"]


def test_output_of_another_size_lowers_the_score(band, photo, save_image):
    zoomed = resize_image(band[24:-24, 32:-32, None], band.shape)
    pair = PairPaths("a", save_image("band.tif", zoomed), save_image("rgb.png", photo), "a")
    result = score_upscaling_pair("spectral", pair, Degradation(4))
    assert result.prediction.shape == zoomed.shape
    assert result.scores["PSNR"] < result.scores["bicubic PSNR"]
