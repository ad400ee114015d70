"""Restores an image of any size with a fixed-size export, using only LiteRT, NumPy and Pillow.

mmunfold export spectral-x4 --format tflite --size 512 -o spectral-x4.tflite
python export/restore_with_litert.py spectral-x4.tflite band.png photo.png restored.png
"""

import argparse
import json
import zipfile
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

DEFAULT_TILE_SIZE = 512  # Tile size in pixels for an export with dynamic input shapes.


def read_pixels(path: str, channel_count: int) -> np.ndarray:
    """Read an image as (height, width, channel_count), applying its EXIF orientation."""
    image = ImageOps.exif_transpose(Image.open(path))
    if not image.mode.startswith("I;16"):
        image = image.convert("RGB" if channel_count == 3 else "L")
    pixels = np.atleast_3d(np.asarray(image))
    return np.broadcast_to(pixels, (*pixels.shape[:2], channel_count))


def estimate_value_range(
    pixels: np.ndarray, percentiles: list[float] | None = None
) -> tuple[float, float]:
    """Return the pixel values that map to the network's input range, as in `mm.upscale`."""
    if percentiles:
        low, high = np.percentile(pixels, percentiles)
        return (low, high) if low < high else (pixels.min(), max(pixels.max(), pixels.min() + 1.0))
    dtype_max, high = np.iinfo(pixels.dtype).max, max(np.percentile(pixels[::8, ::8], 99.8), 1)
    return 0, dtype_max if high >= dtype_max / 4 else dtype_max * 2 ** np.ceil(
        np.log2(high / dtype_max) - 0.01
    )


def split_axis(
    length: int, tile_length: int, multiple: int, halo: int
) -> Iterator[tuple[int, slice]]:
    """Yield each tile's start along one axis and the slice of the output that it fills."""
    covered, last_start = 0, max(-((tile_length - length) // multiple) * multiple, 0)
    if last_start and (tile_length % multiple or tile_length <= 2 * halo):
        raise SystemExit(
            f"tiling requires an export whose --size is a multiple of {multiple} "
            f"and exceeds {2 * halo}"
        )
    while covered < length:
        start = min(max(covered - halo, 0), last_start)
        yield (
            start,
            slice(
                covered, covered := length if start == last_start else start + tile_length - halo
            ),
        )


def extract_tile(image: np.ndarray, origin: Any, tile_size: Any, pad_mode: str) -> np.ndarray:
    """Return the tile at `origin`, padded beyond the right and bottom borders of `image`."""
    rows, columns = (
        np.pad(np.arange(length), (0, tile_length), pad_mode)[start : start + tile_length]
        for length, start, tile_length in zip(image.shape, origin, tile_size, strict=False)
    )
    return image[np.ix_(rows, columns)]


def restore_image(model_path: str, target_path: str, guide_path: str) -> np.ndarray:
    metadata = json.loads(zipfile.ZipFile(model_path).read("mmunfold.json"))
    manifest, usage = metadata["model"]["manifest"], metadata["usage"]
    runner = Interpreter(model_path, num_threads=4).get_signature_runner()
    input_details, scale = runner.get_input_details(), manifest["scale"]
    target, guide = (
        read_pixels(target_path, input_details["target"]["shape"][-1]),
        read_pixels(guide_path, 3),
    )
    if guide.shape[:2] != (scale * target.shape[0], scale * target.shape[1]):
        raise SystemExit(f"the guide must be {scale} times as high and wide as the target")
    tile_size = np.array(
        [
            DEFAULT_TILE_SIZE if tile_length < 0 else tile_length
            for tile_length in input_details["guide"]["shape_signature"][1:3]
        ]
    )
    (low, high), guide_range = (
        estimate_value_range(target, usage["stretch_percentiles"]),
        estimate_value_range(guide),
    )

    def normalize_tile(tile: np.ndarray, low: float, high: float) -> np.ndarray:
        values = (tile[None].astype(np.float32) - low) * (usage["white"] / (high - low))
        return (
            values.astype(np.float32)
            if usage["white"] == 1
            else np.uint8(values.round().clip(0, 255))
        )

    # Pad as the networks do. Edge padding would turn a denoiser's input noise into stripes.
    pad_mode = "edge" if scale > 1 else "reflect"
    dtype = target.dtype if target.shape[2] == 1 else np.uint8  # Pillow has no 16-bit RGB.
    gain = np.iinfo(dtype).max / np.iinfo(target.dtype).max
    result = np.empty((*guide.shape[:2], target.shape[2]), dtype)
    axes = (
        split_axis(guide.shape[k], tile_size[k], manifest["multiple"], usage["tile_margin"])
        for k in (0, 1)
    )
    for (top, rows), (left, columns) in product(*axes):
        (tile,) = runner(
            target=normalize_tile(
                extract_tile(target, (top // scale, left // scale), tile_size // scale, pad_mode),
                low,
                high,
            ),
            guide=normalize_tile(
                extract_tile(guide, (top, left), tile_size, pad_mode), *guide_range
            ),
        )["restored"]
        interior = tile[
            rows.start - top : rows.stop - top, columns.start - left : columns.stop - left
        ]
        values = low + interior * float((high - low) / usage["white"])
        result[rows, columns] = np.rint(gain * values).clip(0, np.iinfo(dtype).max)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "target", "guide", "output"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    pixels = restore_image(arguments.model, arguments.target, arguments.guide)
    with open(arguments.output, "xb") as file:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")


if __name__ == "__main__":
    main()
