"""The entry point of the `mmunfold` command."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pkgutil import resolve_name

from keras_mmunfold.cli.options import parse_arguments

# The module of this package that defines each command's `run_NAME`.
_COMMAND_MODULES = {
    "demo": "demo",
    "fuse": "fuse",
    **dict.fromkeys(("upscale", "measure", "calibrate", "denoise"), "restore"),
    **dict.fromkeys(("train", "evaluate", "export", "inspect", "models"), "models"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The arguments after the program name. None reads `sys.argv`.

    Returns:
        The exit status: 0 for success, 1 for an error, and 130 for an interrupt.
    """
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    # Imported after parsing, because --help needs neither NumPy nor OpenCV.
    from keras_mmunfold.cli.process import (
        EXPECTED_ERRORS,
        limit_threads,
        report_error,
        suppress_library_output,
    )

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for SIGINT.
    atexit.register(gc.freeze)  # The final garbage collections take 7% of a small command's time.
    command = arguments.command
    try:
        if "threads" in arguments:
            limit_threads(arguments.threads)
        # TensorFlow aborts a disconnected worker from C++, and that message must stay visible.
        with nullcontext() if "TF_CONFIG" in os.environ else suppress_library_output():
            run_command = resolve_name(f"{__package__}.{_COMMAND_MODULES[command]}:run_{command}")
            return run_command(arguments) or 0
    except EXPECTED_ERRORS as error:
        report_error(error)
        return 1
    except KeyboardInterrupt:
        print("mmunfold: interrupted", file=sys.stderr)
        return 130
