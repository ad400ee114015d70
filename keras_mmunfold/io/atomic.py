"""Atomic file output: a failed or killed write leaves the previous file intact."""

import errno
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, override

from keras_mmunfold.errors import InputError
from keras_mmunfold.io.identification import find_owned_sidecars

_TEMPORARY_PREFIX = ".mmunfold-"
_LOCK_FILENAME = ".lock"
# The owner of an empty temporary directory has this long to lock it before it counts as stale.
_LOCK_TIMEOUT_SECONDS = 60
_EXISTS_MESSAGE = "exists; replace it with --overwrite"


class _DescriptorlessFile(io.BufferedRandom):
    """Hides its descriptor. Pillow and NumPy would write to it directly, and miss a full disk."""

    @override
    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def _acquire_lock(file: BinaryIO) -> None:
    """Lock `file` until it is closed or the process ends. Raise `OSError` if it is locked."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories of killed processes, which are no longer locked."""
    for directory in parent.glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # The directory is locked, or belongs to another user.
            has_content = any(entry.name != _LOCK_FILENAME for entry in directory.iterdir())
            is_expired = time.time() - directory.stat().st_mtime > _LOCK_TIMEOUT_SECONDS
            if (has_content or is_expired) and not directory.is_symlink():
                with (directory / _LOCK_FILENAME).open("ab") as lock_file:
                    _acquire_lock(lock_file)
                shutil.rmtree(directory)


@contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden, locked directory whose files get the same permissions as in `parent`."""
    _remove_stale_directories(parent)
    directory = parent / f"{_TEMPORARY_PREFIX}{os.urandom(6).hex()}"
    # On Windows, mode 0o700 creates an ACL that the output file would inherit.
    os.mkdir(directory, 0o777 if sys.platform == "win32" else 0o700)
    try:
        with (directory / _LOCK_FILENAME).open("ab") as lock_file:
            with suppress(OSError):  # On a file system without locks, no directory counts as stale.
                _acquire_lock(lock_file)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _link_exclusively(temporary_path: Path, path: Path) -> None:
    """Publish `temporary_path` as `path`, unless another process has created `path` meanwhile."""
    try:
        os.link(temporary_path, path)
    except OSError:  # `path` exists, or the file system has no hard links, as on a memory card.
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, _EXISTS_MESSAGE) from None
        os.replace(temporary_path, path)


def _prepare_replacement(new_path: Path, old_path: Path) -> None:
    """Flush `new_path`, and grant no access to it that `old_path` does not grant."""
    old_status = old_path.stat()
    with new_path.open("r+b") as file:
        os.fsync(file.fileno())  # The new data must be durable before the old file is unlinked.
    shutil.copystat(old_path, new_path)
    os.utime(new_path)
    new_status = new_path.stat()
    if (new_status.st_uid, new_status.st_gid) != (old_status.st_uid, old_status.st_gid):
        try:
            os.chown(new_path, old_status.st_uid if os.geteuid() == 0 else -1, old_status.st_gid)
        except OSError:
            new_path.chmod(old_status.st_mode & 0o707)  # The group differs, so it gets no access.


@contextmanager
def create_atomic_path(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Provide a temporary path that is renamed to `path` if the block succeeds.

    Args:
        path: The destination file or directory. Missing parent directories are created.
        overwrite: Whether to replace an existing file. Its sidecars are then removed, because a
            GIS would apply them to the new image.

    Yields:
        The path at which the block must create the file or directory.

    Raises:
        OSError: If writing fails, or `path` exists without `overwrite`. Its `filename` is `path`.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _create_temporary_directory(path.parent) as temporary_directory:
            yield (temporary_path := temporary_directory / path.name)
            if temporary_path.is_file() and not overwrite:
                _link_exclusively(temporary_path, path)
                return
            if path.is_file():
                _prepare_replacement(temporary_path, path)
            os.replace(temporary_path, path)
            for sidecar in find_owned_sidecars(path):
                sidecar.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def open_atomic_file(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` if the block and every write succeed.

    Args:
        path: The destination file.
        overwrite: Whether to replace an existing file.

    Yields:
        A seekable binary file, open for reading and writing.
    """
    with (
        create_atomic_path(path, overwrite) as temporary_path,
        _DescriptorlessFile(io.FileIO(temporary_path, "w+")) as file,
    ):
        yield file


def write_bytes(path: Path, data: bytes, overwrite: bool = True) -> None:
    """Write a file atomically.

    Args:
        path: The destination file.
        data: Its complete content.
        overwrite: Whether to replace an existing file.
    """
    with open_atomic_file(path, overwrite) as file:
        file.write(data)


def check_writable(path: Path) -> None:
    """Check that the nearest existing ancestor of `path` is a writable directory.

    Args:
        path: A file or directory that will be created.

    Raises:
        OSError: If no file can be created there.
    """
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot be written ({error.strerror})", str(path)) from error


def check_output(path: Path, input_paths: Iterable[Path] = (), overwrite: bool = False) -> None:
    """Check, before any computation, that an output file can be written without losing data.

    Args:
        path: The output file.
        input_paths: Files that must not be replaced, even with `overwrite`.
        overwrite: Whether `path` and its sidecars may exist.

    Raises:
        InputError: If `path` is a directory, or it or one of its sidecars is an input.
        FileExistsError: If `path` or one of its sidecars exists without `overwrite`.
        OSError: If the directory of `path` is not writable.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory; expected an output file")
    existing_inputs = [input_path for input_path in input_paths if input_path.exists()]
    if path.exists():
        if any(map(path.samefile, existing_inputs)):
            raise InputError(f"{path} is also an input; choose another output")
        if not overwrite:
            raise FileExistsError(errno.EEXIST, _EXISTS_MESSAGE, str(path))
    for sidecar in find_owned_sidecars(path):
        if any(map(sidecar.samefile, existing_inputs)):
            raise InputError(
                f"{sidecar} is an input and a sidecar of {path}; choose another output"
            )
        if not overwrite:
            message = f"exists and would be applied to {path.name}; remove it with --overwrite"
            raise FileExistsError(errno.EEXIST, message, str(sidecar))
    check_writable(path)
