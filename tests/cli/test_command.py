"""The `mmunfold` command: imports, error messages, batches and file discovery."""

import csv
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from keras_mmunfold.cli.process import configure_tensorflow
from keras_mmunfold.io.discovery import find_pairs, list_frames, list_images
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.presets import PRESETS, locate_model


def test_inference_commands_do_not_import_tensorflow(pair, pairs, tmp_path):
    target, guide = map(str, pair)
    commands = [
        ["upscale", target, guide, "-o", "up.png"],
        ["denoise", guide, guide, "-o", "clean.png"],
        ["fuse", guide, guide, "--model", "exposure", "-o", "fused.png"],
        ["evaluate", "spectral-x4", "--data", str(pairs)],
        ["models"],
        ["demo"],
    ]
    script = (
        "import sys; from keras_mmunfold.cli.main import main\n"
        f"assert not any(map(main, {commands}))\n"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert all(name in process.stdout for name in PRESETS)
    assert len(list((tmp_path / "mmunfold-demo").glob("*.png"))) == 8


def test_models_command_does_not_import_evaluation():
    script = (
        "import sys; from keras_mmunfold.cli.main import main\n"
        "assert main(['models']) == 0\n"
        "assert 'keras_mmunfold.evaluation' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_errors_name_the_file_and_the_cause(pair, run_cli_expecting_error, tmp_path):
    (target, guide), output_option = pair, ("-o", tmp_path / "out.png")
    corrupt_model = bytearray(locate_model("spectral-x4", ".tflite").read_bytes())
    corrupt_model[100_000] ^= 1
    (tmp_path / "bad.tflite").write_bytes(corrupt_model)
    assert "missing.png: No such file" in run_cli_expecting_error(
        "upscale", tmp_path / "missing.png", guide, *output_option
    )
    assert "swapped" in run_cli_expecting_error("upscale", guide, target, *output_option)
    assert "is a focus model" in run_cli_expecting_error(
        "upscale", *pair, *output_option, "--model", "focus"
    )
    assert "bad.tflite is damaged" in run_cli_expecting_error(
        "upscale", *pair, *output_option, "--model", tmp_path / "bad.tflite"
    )
    assert "cannot be written" in run_cli_expecting_error(
        "upscale", *pair, "-o", target / "out.png"
    )
    assert "out.gif must end in" in run_cli_expecting_error(
        "upscale", *pair, "-o", tmp_path / "out.gif"
    )


def test_batch_matches_names_skips_existing_outputs_and_continues_after_errors(
    low_resolution, photo, save_image, run_cli, tmp_path
):
    for target, guide in (("A.png", "a.TIF"), ("b.tif", "B.jpg"), ("broken.png", "broken.png")):
        save_image(f"targets/{target}", np.uint8(low_resolution * 255))
        save_image(f"guides/{guide}", photo)
    save_image("targets/unmatched.png", np.uint8(low_resolution * 255))
    for name in ("broken.png", ".DS_Store", "._A.png", "notes.txt"):
        (tmp_path / "targets" / name).write_text("junk")
    command = ("upscale", tmp_path / "targets", tmp_path / "guides", "-o", tmp_path / "out")
    captured = run_cli(*command, status=1)
    assert captured.out.endswith("\n2 written, 0 already there, 2 failed\n")
    assert "unmatched.png has no guide" in captured.err
    assert "broken.png is truncated" in captured.err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["A.png", "b.tif"]
    assert run_cli(*command, status=1).out.startswith("0 written, 2 already there")
    assert "also an input" in run_cli(*command[:-1], tmp_path / "targets", status=1).err


@pytest.mark.parametrize(
    ("targets", "guides", "patterns", "expected_names"),
    [
        ("s1/nir.png s2/nir.png", "s1/rgb.png s2/rgb.png", "*/nir */rgb", None),
        ("cd/cd_ms_01.png cd/cd_ms_02.png", "cd/cd_RGB.png", "*/*_ms_* */*_RGB", None),
        ("ir/a.png", "rgb/a.png", "ir/* rgb/*", "a.png"),
        ("ir/caf\u00e9.pgm", "rgb/cafe\u0301.jfif", "ir/* rgb/*", "caf\u00e9.png"),
    ],
)
def test_batch_outputs_keep_the_relative_paths_of_targets(
    targets, guides, patterns, expected_names, photo, run_cli, tmp_path
):
    for names, pixels in ((targets, photo[:64:4, :64:4, 0]), (guides, photo[:64, :64])):
        for path in (tmp_path / "in" / name for name in names.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    (target_pattern, guide_pattern), output_directory = patterns.split(), tmp_path / "out"
    options = (
        "--target-pattern",
        target_pattern,
        "--guide-pattern",
        guide_pattern,
        "-o",
        output_directory,
    )
    run_cli("upscale", tmp_path / "in", tmp_path / "in", *options)
    output_names = sorted(
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.*")
    )
    assert output_names == (expected_names or targets).split()


def test_targets_with_the_same_output_path_both_fail(
    low_resolution, photo, save_image, run_cli, tmp_path
):
    for name in ("a.png", "a.tif"):
        save_image(f"targets/{name}", np.uint8(low_resolution * 255))
    directories = tmp_path / "targets", save_image("guides/a.png", photo).parent
    captured = run_cli("upscale", *directories, "-o", tmp_path / "out", "--format", "png", status=1)
    assert "the same name" in captured.err
    assert captured.out == "0 written, 0 already there, 2 failed\n"


def test_list_images_excludes_raw_and_header_companion_files(tmp_path):
    for name in ("1.JPG", "1.CR2", "2.dng", "3.bil", "3.bil.hdr", "4.hdr", "4.dat"):
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["1.JPG", "2.dng", "3.bil", "4.hdr"]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".npy"])
def test_list_frames_excludes_fused_outputs(suffix, photo, save_image, run_cli, tmp_path):
    frames = [save_image(f"stack/{k}.png", photo[:64, :64] // k) for k in (1, 2)]
    directory = frames[0].parent
    outputs = "-o", directory / f"out{suffix}", "--map", directory / "map.png"
    run_cli("fuse", directory, "--model", "exposure", "--strip-metadata", *outputs)
    assert list_frames(directory) == frames
    assert read_image(directory / f"out{suffix}").size == (64, 64)
    for frame in frames:
        frame.unlink()
    assert len(list_frames(directory)) == 2  # Without other frames, fused outputs are frames.


def test_threads_option_limits_every_thread_pool(pair, tmp_path):
    command = ["upscale", *map(str, pair), "-o", str(tmp_path / "out.png"), "--threads", "1"]
    script = (
        "import os, sys, cv2, threadpoolctl; from keras_mmunfold.cli.main import main\n"
        f"assert main({command}) == 0\n"
        "assert not {'rasterio', 'tifffile', 'rawpy', 'pi_heif', 'dask'} & set(sys.modules)\n"
        "from keras_mmunfold.inference.threads import get_thread_count; import rawpy\n"
        "pool_sizes = {pool['num_threads'] for pool in threadpoolctl.threadpool_info()}\n"
        "assert pool_sizes | {get_thread_count(), cv2.getNumThreads()} == {1}"
    )
    environment = {
        name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")
    }
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_options_are_accepted_between_positional_arguments(pair, run_cli, tmp_path):
    run_cli("upscale", pair[0], "-o", tmp_path / "out.png", pair[1])
    assert read_image(tmp_path / "out.png").size == (192, 256)


@pytest.mark.parametrize("command", ["upscale", "denoise"])
def test_nodata_option_applies_to_formats_without_a_nodata_tag(
    command, band, low_resolution, photo, save_image, run_cli, tmp_path
):
    depth = np.uint16(1000 + 900 * (low_resolution if command == "upscale" else band))
    depth[8:16, 8:16] = 65535
    pair = save_image("kinect.png", depth), save_image("photo.png", photo)
    run_cli(command, *pair, "--nodata", 65535, "-o", tmp_path / "out.png")
    result = read_image(tmp_path / "out.png").pixels
    assert (result == 65535).sum() == 64 * result.size // depth.size
    assert result[result != 65535].max() < 2100


def test_nodata_outside_the_dtype_range_is_rejected(pair, run_cli_expecting_error, tmp_path):
    assert "uint8" in run_cli_expecting_error(
        "upscale", *pair, "--nodata", -9999, "-o", tmp_path / "out.png"
    )


@pytest.mark.parametrize(
    ("targets", "guide", "patterns"),
    [
        (["0004_nir.tiff"], "0004_rgb.tiff", ("*_nir.tiff", "*_rgb.tiff")),
        (["Toys_1_ambient.png"], "toys_1_flash.png", ("*_ambient", "*_flash")),
        (["cd_ms/cd_ms_01.png", "cd_ms/cd_ms_02.png"], "cd_ms/cd_RGB.bmp", ("*/*_ms_*", "*/*_RGB")),
    ],
)
def test_patterns_match_published_dataset_layouts(targets, guide, patterns, tmp_path):
    for name in (*targets, guide):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    pair_paths = [(pair.target, pair.guide) for pair in find_pairs(tmp_path, *patterns)]
    assert pair_paths == [(tmp_path / name, tmp_path / guide) for name in targets]
    assert len({pair.scene for pair in find_pairs(tmp_path, *patterns)}) == 1


def test_evaluate_writes_table_escaped_csv_and_error_maps(pairs, run_cli, tmp_path):
    shutil.copytree(pairs, tmp_path / "data")
    for role in ("target", "guide"):
        (tmp_path / f"data/{role}/4.png").rename(tmp_path / f"data/{role}/=sum(1,2).png")
    outputs = "--csv", tmp_path / "scores.csv", "--error-maps", tmp_path / "maps"
    table = run_cli("evaluate", "spectral-x4", "--data", tmp_path / "data", *outputs).out
    with (tmp_path / "scores.csv").open() as file:
        *rows, mean = csv.DictReader(file)
    assert [row["image"] for row in rows] == ["'0", "'1", "'2", "'3", "'=sum(1,2)"]
    assert float(mean["PSNR"]) == pytest.approx(np.mean([float(row["PSNR"]) for row in rows]))
    assert float(mean["PSNR"]) > float(mean["bicubic PSNR"]) + 5
    assert f"{float(mean['PSNR']):.2f}" in table.splitlines()[-1]
    assert len(list((tmp_path / "maps").iterdir())) == 5


@pytest.mark.parametrize(("has_avx512", "expected"), [(True, "1"), (False, "0")])
def test_onednn_is_enabled_only_with_avx512(has_avx512, expected, monkeypatch):
    monkeypatch.setattr("os.environ", environment := {})
    monkeypatch.setattr("cv2.checkHardwareSupport", lambda _: has_avx512)
    configure_tensorflow()
    assert environment["TF_ENABLE_ONEDNN_OPTS"] == expected
