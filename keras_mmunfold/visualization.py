"""Rendering images for display: labeled panels, and false color with a color bar."""

from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_mmunfold.image.metadata import BandMetadata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.resampling import to_rgb
from keras_mmunfold.image.values import ValueRange, saturate_cast

_PANEL_GAP, _LABEL_HEIGHT, _MIN_COLUMN_WIDTH = 6, 26, 160  # In pixels.
# The percentage of pixels that saturate each end of a colormap, so that outliers do not set it.
_CLIP_PERCENTILE = 0.05
_NODATA_COLOR = (128, 128, 128)
_GRAY_COLORMAP_NODATA_COLOR = (255, 0, 255)
_UINT8 = np.dtype(np.uint8)


def draw_panels(panels: Mapping[str, np.ndarray]) -> RasterImage:
    """Draw images in a row, each under its label.

    Args:
        panels: Gray or RGB floats in [0, 1], keyed by label. NaN is drawn as black. Smaller images
            are upsampled to the largest size by nearest neighbor.

    Returns:
        An RGB image of dtype uint8.
    """
    height, width = (max(panel.shape[axis] for panel in panels.values()) for axis in (0, 1))
    stride = max(width, _MIN_COLUMN_WIDTH) + _PANEL_GAP
    canvas = Image.new("RGB", (len(panels) * stride - _PANEL_GAP, height + _LABEL_HEIGHT), "white")
    font = ImageFont.load_default(16)
    for index, (label, panel) in enumerate(panels.items()):
        pixels = saturate_cast(255 * to_rgb(np.nan_to_num(panel, nan=0).astype(np.float32)), _UINT8)
        resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
        canvas.paste(resized, (index * stride, _LABEL_HEIGHT))
        ImageDraw.Draw(canvas).text((index * stride + 4, 3), label, "black", font)
    return RasterImage(np.asarray(canvas))


def apply_colormap(values: np.ndarray, colormap: int = cv2.COLORMAP_INFERNO) -> np.ndarray:
    """Convert one channel to false color.

    Args:
        values: Floats in [0, 1], of shape (height, width) or (height, width, 1).
        colormap: One of OpenCV's `COLORMAP_*` constants.

    Returns:
        RGB floats in [0, 1], of shape (height, width, 3).
    """
    return cv2.applyColorMap(saturate_cast(255 * values, _UINT8), colormap)[..., ::-1] / 255


def compute_ticks(low: float, high: float, max_intervals: int = 8) -> dict[str, float]:
    """Select axis ticks whose spacing is 1, 2 or 5 times a power of ten.

    Args:
        low: The lower limit of the axis.
        high: The upper limit, greater than `low`.
        max_intervals: The maximum number of tick spacings between the limits.

    Returns:
        The tick values in ascending order, keyed by label.
    """
    min_step = (high - low) / max_intervals
    exponent = int(np.floor(np.log10(min_step)))
    step = next(step for k in (1, 2, 5, 10) if (step := k * 10.0**exponent) >= min_step)
    decimals = max(-int(np.floor(np.log10(step) + 1e-9)), 0)
    # Adding 0.0 converts -0.0 to 0.0.
    values = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1) + 0.0
    return {f"{value:.{decimals}f}": value for value in values}


def _build_palette(colormap: str) -> np.ndarray:
    """Return the RGB lookup table of a colormap, as uint8 of shape (256, 3)."""
    ramp = np.arange(256, dtype=np.uint8)[:, None]
    if colormap == "gray":
        return ramp.repeat(3, axis=1)
    return cv2.applyColorMap(ramp, getattr(cv2, f"COLORMAP_{colormap.upper()}"))[:, 0, ::-1]


def _draw_color_bar(
    palette: np.ndarray, low: float, high: float, unit: str, height: int
) -> np.ndarray:
    """Return a vertical color bar with tick labels, as uint8 of shape (height, width, 3)."""
    font_size = max(height // 32, 11)
    font = ImageFont.load_default(font_size)
    ticks = compute_ticks(low, high, min(max(height // 40, 3), 8))
    label_x = 3 * font_size
    width = label_x + int(max(map(font.getlength, [*ticks, unit]))) + font_size
    top, bottom = min(3 * font_size, height // 4), height - 1 - min(font_size, height // 4)
    pixels = np.full((height, width, 3), 255, np.uint8)
    palette_indices = saturate_cast(np.linspace(255, 0, bottom - top + 1), _UINT8)
    pixels[top : bottom + 1, font_size : 2 * font_size] = palette[palette_indices, None]
    draw = ImageDraw.Draw(canvas := Image.fromarray(pixels))
    draw.rectangle((font_size - 1, top - 1, 2 * font_size, bottom + 1), outline="black")
    draw.text((font_size, top // 2), unit, "black", font, "lm")
    for label, value in ticks.items():
        y = round(np.interp(value, (low, high), (bottom, top)))
        draw.line((2 * font_size, y, 2.5 * font_size, y), "black")
        draw.text((label_x, y), label, "black", font, "lm")
    return np.asarray(canvas)


def render_colormap(
    image: RasterImage, colormap: str, value_range: ValueRange | None = None
) -> RasterImage:
    """Render a single-band image in false color, with a color bar on the right.

    Args:
        image: The image. The color bar uses the scale, offset and unit of its band.
        colormap: "gray", or the lowercase name of an OpenCV colormap.
        value_range: The pixel values that the colormap spans. None uses those of `image`.

    Returns:
        An RGB image of dtype uint8. Nodata is gray, or magenta with the "gray" colormap.
    """
    band, nodata_mask = (image.bands or [BandMetadata()])[0], image.get_nodata_mask()[..., 0]
    values = np.where(nodata_mask, 0, image.pixels[..., 0]) * band.scale + band.offset
    valid_values = values.ravel() if nodata_mask.all() else values[~nodata_mask]
    low, high = np.percentile(valid_values, (_CLIP_PERCENTILE, 100 - _CLIP_PERCENTILE)).tolist()
    if value_range:
        bounds = np.array([0, value_range.scale]) + value_range.offset
        low, high = sorted((bounds * band.scale + band.offset).tolist())
    if low == high:
        margin = max(abs(low) / 100, 1)
        low, high = low - margin, high + margin
    palette = _build_palette(colormap)
    colors = palette[saturate_cast((values - low) * (255 / (high - low)), _UINT8)]
    colors[nodata_mask] = _GRAY_COLORMAP_NODATA_COLOR if colormap == "gray" else _NODATA_COLOR
    color_bar = _draw_color_bar(palette, low, high, band.unit, image.size[0])
    return RasterImage(np.hstack([colors, color_bar]), image.name)
