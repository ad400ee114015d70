"""Process-wide settings of a command: standard error, threads and TensorFlow."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from tempfile import TemporaryFile

import cv2

from keras_mmunfold.errors import InputError, RegistrationWarning
from keras_mmunfold.inference.threads import get_thread_count, set_threads
from keras_mmunfold.io.tables import escape_unprintable

# The exceptions that a command reports in one line, without a traceback.
EXPECTED_ERRORS = (InputError, OSError, MemoryError)

# Environment variables that native libraries read when they are loaded.
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_CV_CPU_AVX_512F = 13  # OpenCV does not export this constant to Python.

# tifffile logs the errors that it then raises.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def report_error(error: BaseException) -> None:
    """Print an error as one line on standard error.

    Args:
        error: An instance of one of `EXPECTED_ERRORS`.
    """
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    elif isinstance(error, MemoryError):
        message = "out of memory; try a smaller --tile or a smaller image"
    print(f"mmunfold: {escape_unprintable(message)}", file=sys.stderr)


def _show_warning(message: Warning | str, *_details: object) -> None:
    print(f"mmunfold: warning: {escape_unprintable(str(message))}", file=sys.stderr)


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Capture what LiteRT and TensorFlow write to file descriptor 2. `sys.stderr` stays visible.

    Yields:
        Nothing.

    Raises:
        Exception: Any exception of the block. Unless it is one of `EXPECTED_ERRORS`, the captured
            output is printed first.
    """
    sys.stderr.flush()
    with (
        open(os.dup(2), "w", 1, errors="backslashreplace") as original_stderr,
        TemporaryFile() as capture_file,
    ):
        os.dup2(capture_file.fileno(), 2)
        try:
            with (
                redirect_stderr(original_stderr if sys.stderr is sys.__stderr__ else sys.stderr),
                warnings.catch_warnings(),
            ):
                # Pillow warns about malformed EXIF tags.
                warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
                warnings.simplefilter("always", RegistrationWarning)
                warnings.showwarning = _show_warning  # type: ignore[assignment]
                yield
        except Exception as error:
            if not isinstance(error, EXPECTED_ERRORS):
                capture_file.seek(0)
                original_stderr.write(capture_file.read().decode(errors="replace"))
            raise
        finally:
            os.dup2(original_stderr.fileno(), 2)


def limit_threads(requested_count: int | None) -> None:
    """Apply one thread count to every library.

    `set_threads` covers the networks, OpenCV and the file readers. BLAS, OpenMP and TensorFlow
    ignore a container's CPU quota, so they are limited here.

    Args:
        requested_count: The value of `--threads`, or None for all available cores.
    """
    set_threads(requested_count)
    if (thread_count := get_thread_count()) < (os.cpu_count() or 1):
        from threadpoolctl import threadpool_limits

        threadpool_limits(thread_count)
        for name in _THREAD_COUNT_VARIABLES:
            os.environ[name] = str(requested_count or os.environ.get(name, thread_count))


def configure_tensorflow() -> None:
    """Set the environment variables of Keras and TensorFlow. Call it before importing either."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    logging.getLogger("absl").setLevel(logging.ERROR)
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # Reuse the pages of large tensors.
    # oneDNN is faster than TensorFlow's default kernels only with AVX-512.
    has_avx512 = cv2.checkHardwareSupport(_CV_CPU_AVX_512F)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(has_avx512)))
