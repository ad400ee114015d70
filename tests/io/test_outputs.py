"""Atomic output: a write never loses or truncates a file, or widens its permissions."""

import errno
import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from keras_mmunfold.cli import restore
from keras_mmunfold.image.metadata import Georeference
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io import photo as photo_codecs
from keras_mmunfold.io.atomic import check_output, create_atomic_path, open_atomic_file, write_bytes
from keras_mmunfold.io.formats import read_image, write_image


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write that extends a file beyond `max_bytes` fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_overwrite_replaces_existing_outputs_but_never_inputs(
    pair, run_cli, run_cli_expecting_error, tmp_path
):
    original_bytes, output = pair[0].read_bytes(), tmp_path / "out.png"
    (tmp_path / "link.png").symlink_to(pair[0])
    for path in (pair[0], tmp_path / "link.png"):
        assert "also an input" in run_cli_expecting_error(
            "upscale", *pair, "-o", path, "--overwrite"
        )
    output.write_text("existing")
    assert "--overwrite" in run_cli_expecting_error("upscale", *pair, "-o", output)
    assert (pair[0].read_bytes(), output.read_text()) == (original_bytes, "existing")
    run_cli("upscale", *pair, "-o", output, "--overwrite")
    assert read_image(output).size == (192, 256)


def test_interrupted_write_keeps_the_old_file_and_removes_temporary_files(
    pair, run_cli, tmp_path, monkeypatch
):
    def write_partially(file, image):
        file.write(b"partial")
        raise KeyboardInterrupt

    write_bytes(output := tmp_path / "results" / "out.png", b"old")
    monkeypatch.setattr(photo_codecs, "write_png", write_partially)
    assert "interrupted" in run_cli("upscale", *pair, "-o", output, "--overwrite", status=130).err
    assert (list(output.parent.iterdir()), output.read_text()) == ([output], "old")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tif", "a.npy", "geo.tif", "a.csv"])
@pytest.mark.parametrize("missing_bytes", [1, 200, 9000])
def test_full_disk_raises_os_error_and_keeps_the_old_file(name, missing_bytes, photo, tmp_path):
    path, image = tmp_path / name, RasterImage(photo)
    if name == "geo.tif":
        image = replace(image, geo=Georeference(None, 10 * np.eye(2, 3)), mask=photo < 9)

    def write_output():
        if name == "a.csv":
            write_bytes(path, bytes(10000))
        else:
            write_image(path, image)

    write_output()
    original_bytes = path.read_bytes()
    with (
        pytest.raises(OSError, match=name) as error_info,
        limit_file_size(len(original_bytes) - missing_bytes),
    ):
        write_output()
    assert error_info.value.errno == errno.EFBIG
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], original_bytes)


def test_batch_retries_an_item_that_failed_on_a_full_disk(photo, save_image, run_cli, tmp_path):
    directory = save_image("photos/a.jpg", photo).parent
    command = "denoise", directory, directory, "--sigma", 0, "-o", tmp_path / "out"
    with limit_file_size(20000):
        assert run_cli(*command, status=1).out == "0 written, 0 already there, 1 failed\n"
    assert run_cli(*command).out == "1 written, 0 already there, 0 failed\n"


def test_new_file_follows_the_umask_and_replaced_file_keeps_its_mode(pair, run_cli, tmp_path):
    output, reference_path = tmp_path / "out.png", tmp_path / "reference"
    reference_path.touch()
    run_cli("upscale", *pair, "-o", output)
    assert output.stat().st_mode == reference_path.stat().st_mode
    output.chmod(0o600)
    os.utime(output, (0, 0))
    run_cli("upscale", *pair, "-o", output, "--overwrite")
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    assert output.stat().st_mtime > 0


@pytest.mark.parametrize("supports_hard_links", [True, False])
def test_second_of_two_concurrent_writers_fails(
    supports_hard_links, pair, run_cli_expecting_error, tmp_path, monkeypatch
):
    def reject_link(*_):
        raise PermissionError(errno.EPERM, "hard links are not supported")

    def check_then_write_concurrently(*paths):
        check_output(*paths)
        write_bytes(output, b"concurrent output", overwrite=False)

    output = tmp_path / "out.png"
    monkeypatch.setattr(restore, "check_output", check_then_write_concurrently)
    monkeypatch.setattr(os, "link", os.link if supports_hard_links else reject_link)
    assert "out.png: exists" in run_cli_expecting_error("upscale", *pair, "-o", output)
    assert output.read_bytes() == b"concurrent output"


def test_stale_temporary_directories_are_removed_and_locked_ones_are_kept(tmp_path):
    script = (
        "import os, pathlib; from keras_mmunfold.io.atomic import open_atomic_file\n"
        f"with open_atomic_file(pathlib.Path({str(tmp_path / 'killed')!r})):\n"
        "    os.kill(os.getpid(), 9)"
    )
    with open_atomic_file(tmp_path / "slow") as file:
        subprocess.run([sys.executable, "-c", script])
        assert len(list(tmp_path.iterdir())) == 2
        write_bytes(tmp_path / "quick", b"quick")
        file.write(b"slow")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"quick": "quick", "slow": "slow"}


@pytest.mark.parametrize(("platform", "mode"), [("win32", 0o777), ("linux", 0o700)])
def test_temporary_directory_is_private_except_on_windows(platform, mode, tmp_path, monkeypatch):
    """On Windows, mode 0o700 gives a directory an ACL that its files inherit."""
    modes, mkdir = {}, os.mkdir
    monkeypatch.setattr("keras_mmunfold.io.atomic._acquire_lock", lambda file: None)
    monkeypatch.setattr(
        os,
        "mkdir",
        lambda path, requested_mode: mkdir(path, modes.setdefault(path, requested_mode)),
    )
    monkeypatch.setattr(sys, "platform", platform)
    with create_atomic_path(tmp_path / "out") as temporary_path:
        temporary_path.touch()
    assert modes[temporary_path.parent] == mode
