"""The command-line parser. It imports no numerical library, so that `--help` is fast."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from keras_mmunfold import __version__
from keras_mmunfold.constants import GUIDE_MODES, MAX_SERVED_PIXELS, QUANTIZATIONS, SAMPLINGS

_COLORMAPS = ("inferno", "magma", "plasma", "viridis", "cividis", "turbo", "jet", "hot", "gray")
_MODEL_HELP = "a preset name, a run directory or a model file"
_NODATA_HELP = "the pixel value that marks nodata"
_OVERWRITE_HELP = "replace existing outputs"


def _parse_float_list(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a comma-separated list of numbers") from None


def _parse_size(text: str) -> tuple[int, int]:
    """Convert "WIDTHxHEIGHT", or one number for a square, to (height, width)."""
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT")
    return int(match[2] or match[1]), int(match[1])


def _parse_export_blur(text: str) -> float | str:
    try:
        return text if text == "input" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a number nor 'input'") from None


def _add_output_options(parser: ArgumentParser, output_help: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, help=output_help)
    parser.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)


def _add_image_output_options(parser: ArgumentParser) -> None:
    """Add the options that `cli.output.OutputOptions` applies."""
    _add_output_options(parser, "the output file, or the output directory of a batch")
    parser.add_argument(
        "--bit-depth", type=int, choices=(8, 16), help="bits per sample (default: the input's)"
    )
    parser.add_argument(
        "--format",
        choices=("png", "jpg", "webp", "tif", "npy"),
        help="the file format of a batch's outputs (default: each input's)",
    )
    parser.add_argument(
        "--strip-metadata", action="store_true", help="remove all metadata but the color profile"
    )


def _add_pattern_options(parser: ArgumentParser) -> None:
    for role, example in (("target", "*_nir"), ("guide", "*_rgb")):
        parser.add_argument(
            f"--{role}-pattern",
            metavar="PATTERN",
            help=f"the file name pattern of the {role}s, such as '{example}'",
        )


def _add_pair_options(parser: ArgumentParser, target_metavar: str) -> None:
    """Add the arguments that name a target and its guide."""
    parser.add_argument(
        "images",
        type=Path,
        nargs="+",
        metavar="IMAGE",
        help=f"{target_metavar} and GUIDE, as files or directories; "
        "a radiometric JPEG contains both",
    )
    parser.add_argument(
        "--guide",
        type=Path,
        nargs="+",
        metavar="BAND",
        help=f"one file per guide band; each IMAGE is then a band of {target_metavar}",
    )
    parser.add_argument("--nodata", type=float, metavar="VALUE", help=_NODATA_HELP)


def _add_restoration_options(
    parser: ArgumentParser, target_metavar: str, default_model: str
) -> None:
    """Add the options that `upscale` and `denoise` share."""
    _add_pair_options(parser, target_metavar)
    _add_image_output_options(parser)
    _add_model_option(parser, default_model)
    _add_registration_option(parser)
    _add_sensor_option(parser)
    parser.add_argument(
        "--tile", type=int, help="the tile size in pixels, without the halo (default: the fastest)"
    )
    _add_pattern_options(parser)


def _add_model_option(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--model", default=default, help=f"{_MODEL_HELP} (default: {default})")


def _add_sensor_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sensor",
        type=Path,
        metavar="FILE",
        help="the rig's calibration, which replaces estimation",
    )


def _add_blur_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--blur",
        type=_parse_float_list,
        metavar="GAIN",
        help="the target sensor's MTF at Nyquist, or a comma-separated value per band "
        "(default: estimated)",
    )


def _add_registration_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-register",
        dest="register",
        action="store_false",
        help="skip registration: assume that the two images are aligned",
    )


def _add_demo_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("mmunfold-demo"),
        metavar="DIR",
        help="the output directory (default: mmunfold-demo)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace existing files whose pixels differ"
    )


def _add_upscale_options(parser: ArgumentParser) -> None:
    _add_restoration_options(parser, "TARGET", "spectral")
    parser.add_argument(
        "--colormap",
        choices=_COLORMAPS,
        help="render a single-band output in false color, with a color bar",
    )
    _add_blur_option(parser)
    parser.add_argument(
        "--align-to",
        choices=("guide", "target"),
        default="guide",
        help="the image that the output is registered to (default: guide)",
    )
    parser.add_argument(
        "--scale",
        type=float,
        help="the upsampling factor of the target (default: to the guide's resolution)",
    )
    parser.add_argument(
        "--save-guide",
        type=Path,
        metavar="FILE",
        help="also write the guide, resampled to the output grid",
    )
    parser.add_argument("--fill-holes", action="store_true", help="inpaint nodata pixels")
    parser.add_argument(
        "--snap-edges",
        action="store_true",
        help="depth only: remove flying pixels at depth discontinuities",
    )


def _add_measure_options(parser: ArgumentParser) -> None:
    _add_pair_options(parser, "TARGET")
    _add_model_option(parser, "spectral")
    _add_blur_option(parser)
    _add_registration_option(parser)
    _add_pattern_options(parser)


def _add_calibrate_options(parser: ArgumentParser) -> None:
    _add_measure_options(parser)
    _add_output_options(parser, "the sensor file, in JSON")


def _add_denoise_options(parser: ArgumentParser) -> None:
    _add_restoration_options(parser, "NOISY", "denoise")
    parser.add_argument(
        "--sigma",
        type=float,
        help="the noise standard deviation, in the units of NOISY (default: estimated)",
    )


def _add_fuse_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "frames",
        type=Path,
        nargs="+",
        metavar="FRAME",
        help="the frames, a directory or multi-page TIFF of them, or a directory of such stacks",
    )
    parser.add_argument(
        "--model",
        help="focus, exposure, infrared, a run directory or a model file "
        "(default: focus or exposure, selected from the frames' exposures)",
    )
    _add_image_output_options(parser)
    parser.add_argument(
        "--no-align", dest="align", action="store_false", help="skip frame alignment"
    )
    _add_sensor_option(parser)
    parser.add_argument(
        "--reference",
        type=int,
        metavar="N",
        help="the zero-based index of the frame that the output is registered to",
    )
    parser.add_argument("--map", type=Path, help="write each pixel's source frame index")
    parser.add_argument("--depth", type=Path, help="write a smoothed 16-bit depth map")
    parser.add_argument(
        "--aligned", type=Path, metavar="DIR", help="write the aligned frames to this directory"
    )
    parser.add_argument("--nodata", type=float, metavar="VALUE", help=_NODATA_HELP)


def _add_train_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", help="a TOML recipe, or the name of a preset to fine-tune"
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="the root directory of the recipe's sources"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="RUN", help="the run directory"
    )
    parser.add_argument("--steps", type=int, help="override the step count of every phase")
    _add_pattern_options(parser)


def _add_evaluate_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "--data", type=Path, required=True, help="a directory of image pairs or of fusion scenes"
    )
    _add_pattern_options(parser)
    parser.add_argument("--csv", type=Path, help="also write the table to this CSV file")
    parser.add_argument(
        "--error-maps",
        type=Path,
        metavar="DIR",
        help="write each output and its error map to this directory",
    )
    parser.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
    degradation = parser.add_argument_group("simulated degradation of the pairs")
    degradation.add_argument(
        "--scale", type=int, help="the downsampling factor (default: the model's scale)"
    )
    degradation.add_argument(
        "--blur",
        type=float,
        default=0.0,
        metavar="GAIN",
        help="use a Gaussian PSF with this MTF at Nyquist (default: 0.3 if the guide is larger)",
    )
    degradation.add_argument(
        "--sampling",
        choices=SAMPLINGS,
        default="bicubic",
        help="the downsampling filter (default: bicubic)",
    )
    degradation.add_argument(
        "--sigma",
        type=float,
        help="the noise standard deviation on a 0-255 scale (default: 25 for a denoiser, else 0)",
    )
    degradation.add_argument(
        "--blind", action="store_true", help="do not pass the noise level to the denoiser"
    )
    degradation.add_argument(
        "--holes", type=float, default=0.0, help="the fraction of pixels to set to nodata"
    )
    degradation.add_argument(
        "--shadows", action="store_true", help="set pixels near depth discontinuities to nodata"
    )
    degradation.add_argument(
        "--shift", type=float, default=0.0, help="translate the guide right by this many pixels"
    )
    degradation.add_argument(
        "--guide",
        choices=GUIDE_MODES,
        default="colour",
        help="the guide ablation mode (default: colour, the unmodified guide)",
    )


def _add_export_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--format", choices=("tflite", "saved-model"), required=True)
    _add_output_options(parser, "the .tflite file, or TF Serving's model base directory")
    parser.add_argument("--quantize", choices=QUANTIZATIONS, default="none")
    parser.add_argument(
        "--size",
        type=_parse_size,
        metavar="WxH",
        help="a static output size, for GPU and NPU delegates",
    )
    parser.add_argument(
        "--uint8",
        action="store_true",
        default=None,
        help="use uint8 input and output images instead of float32",
    )
    parser.add_argument(
        "--blur",
        type=_parse_export_blur,
        metavar="GAIN",
        help="the target sensor's MTF at Nyquist, or 'input' to make it a model input "
        "(default: bicubic downsampling)",
    )
    parser.add_argument(
        "--max-pixels",
        type=int,
        metavar="N",
        help=f"the maximum pixel count that a server decodes (default: {MAX_SERVED_PIXELS})",
    )
    parser.add_argument(
        "--data", type=Path, help="a directory of pairs or scenes for calibration and validation"
    )
    _add_pattern_options(parser)
    parser.add_argument(
        "--max-loss",
        type=float,
        default=1.0,
        metavar="DB",
        help="the maximum PSNR loss against the float model, in dB (default: 1)",
    )


def _add_inspect_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "images",
        type=Path,
        nargs="*",
        metavar="IMAGE",
        help="the model's two input images (default: a built-in sample)",
    )
    _add_output_options(parser, "the output directory for the figures")


# For each command, the function that adds its options, and its summary.
_COMMANDS = {
    "demo": (_add_demo_options, "run every task on a built-in sample, and write figures"),
    "upscale": (
        _add_upscale_options,
        "upsample a spectral band or a depth map to the resolution of a guide image",
    ),
    "measure": (
        _add_measure_options,
        "estimate a target's PSF, offset and noise, and its registration to a guide",
    ),
    "calibrate": (
        _add_calibrate_options,
        "estimate one sensor from all pairs of a rig, and save it for --sensor",
    ),
    "denoise": (_add_denoise_options, "denoise an image with a guide, such as a flash photograph"),
    "fuse": (_add_fuse_options, "fuse a focus stack or an exposure bracket"),
    "train": (_add_train_options, "train or fine-tune a model, or resume a run"),
    "evaluate": (_add_evaluate_options, "score a model on ground-truth pairs or fusion scenes"),
    "export": (_add_export_options, "export a model for TFLite or TF Serving, and validate it"),
    "inspect": (_add_inspect_options, "plot a model's atoms, and its sparse codes at each stage"),
    "models": (None, "list the presets"),
}


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse a command line. A usage error, `--help` and `--version` exit the process.

    Args:
        argv: The arguments after the program name.

    Returns:
        The command's options, with its name as `command`.
    """
    parser = ArgumentParser(
        prog="mmunfold",
        description="Guided super-resolution, flash-guided denoising and image fusion.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_options, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if add_options:
            add_options(subparser)
            subparser.add_argument(
                "--threads", type=int, help="the thread count (default: all available cores)"
            )
    # argparse accepts options between positional arguments only in a parser without subparsers.
    if argv and (command := argv[0]) in _COMMANDS:
        subparser = subparsers.choices[command]
        return subparser.parse_intermixed_args(argv[1:], Namespace(command=command))
    return parser.parse_args(argv)
