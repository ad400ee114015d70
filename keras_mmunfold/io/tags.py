"""Encodes and decodes image metadata: EXIF, through Pillow, and color spaces.

`Tags.color_chunks` stores a color space that has no ICC profile as PNG chunks: cICP for the ITU-T
H.273 code points of PNG, HEIC and AVIF, and gAMA and cHRM. JPEG, WebP and TIFF outputs receive an
equivalent ICC profile.
"""

import struct
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import Tags
from keras_mmunfold.image.raster_image import RasterImage

CAMERA_TAGS = (Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright)
_CAPTURE_TAGS = (  # TIFF/EP, and therefore DNG, stores these in IFD0, not in the EXIF IFD.
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.DateTimeOriginal),
    *(Base.FocalLength, Base.Flash, Base.LensModel),
)
_INCH, _CENTIMETER = 2, 3  # Values of ResolutionUnit.
MAX_EXIF_BYTES = 65500  # The capacity of a JPEG segment, excluding its header.

_BT709, _SRGB = 1, 13  # H.273 code points.
_UNSPECIFIED_CODE_POINTS = (0, 2, 3)  # 0 and 3 are reserved.
_D65 = (0.3127, 0.3290)
# H.273 table 2, in the order of cHRM: the CIE xy of white, red, green and blue.
_CHROMATICITIES: dict[int, tuple[float, ...]] = {
    _BT709: (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    4: (0.310, 0.316, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),  # BT.470 System M.
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),  # BT.601, 625 lines.
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),  # BT.601, 525 lines.
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020.
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # DCI-P3.
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3.
}
# H.273 table 3, as arguments of `imagecodecs.cms_profile`.
_TRANSFER_CURVES: dict[int, dict[str, Any]] = {
    **{code: {"transferfunction": "rec709"} for code in (_BT709, 6, 14, 15)},
    4: {"gamma": 2.2},
    5: {"gamma": 2.8},
    8: {"gamma": 1.0},
    _SRGB: {"transferfunction": "srgb"},
}
_HDR_TRANSFER_NAMES = {16: "PQ", 18: "HLG"}
PNG_FIXED_POINT_SCALE = 100_000  # gAMA and cHRM store their values multiplied by this.
_SRGB_GAMMA = 2.2  # The gamma that encoders declare in gAMA for sRGB.
_GAMMA_TOLERANCE = 0.01  # Absolute difference of the exponent.
_CHROMATICITY_TOLERANCE = 1e-3  # In CIE xy.
_PROBE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # Fractions of full scale, for comparing color spaces.
_MAX_COLOR_DIFFERENCE = 2.0  # CIE76 delta E, just below the smallest noticeable difference.


def convert_exif_to_dict(exif: Image.Exif) -> dict[int, Any]:
    """Convert Pillow's EXIF object to dictionaries that do not depend on the open file.

    Args:
        exif: The EXIF of an open Pillow image.

    Returns:
        The values by tag number, with the EXIF, GPS and interoperability IFDs as nested
        dictionaries.
    """
    values = dict(exif)
    for directory in (IFD.Exif, IFD.GPSInfo):
        values.pop(directory, None)
        if entries := dict(exif.get_ifd(directory)):
            values[directory] = entries
    if IFD.Interop in values.get(IFD.Exif, ()):
        values[IFD.Exif][IFD.Interop] = dict(exif.get_ifd(IFD.Interop))
    return values


def read_tiff_exif(path: Path) -> dict[int, Any]:
    """Read the camera, capture and GPS tags of a TIFF, without its layout tags.

    Args:
        path: A TIFF or a camera RAW file.

    Returns:
        The values by tag number, with nested IFDs. Empty unless the file is a classic TIFF.
    """
    exif = Image.Exif()
    with path.open("rb") as file:
        if file.read(4) not in (b"II*\0", b"MM\0*"):  # Pillow reads no EXIF from a BigTIFF.
            return {}
        file.seek(0)
        exif.load_from_fp(file)
        values: dict[int, Any] = {tag: exif[tag] for tag in CAMERA_TAGS if tag in exif}
        capture_tags: dict[int, Any] = {tag: exif[tag] for tag in _CAPTURE_TAGS if tag in exif}
        capture_tags |= exif.get_ifd(IFD.Exif)
        capture_tags.pop(IFD.Interop, None)
        directories = {IFD.Exif: capture_tags, IFD.GPSInfo: exif.get_ifd(IFD.GPSInfo)}
    return values | {tag: entries for tag, entries in directories.items() if entries}


def get_dpi(values: Mapping[int, Any]) -> tuple[float, float] | None:
    """Get the resolution from EXIF or TIFF tags.

    Args:
        values: The tag values by number.

    Returns:
        (x, y) in dots per inch, or None if the resolution is missing or invalid.
    """
    try:
        factor = {_INCH: 1, _CENTIMETER: 2.54}[values.get(Base.ResolutionUnit, _INCH)]
        x_dpi, y_dpi = (factor * float(values[t]) for t in (Base.XResolution, Base.YResolution))
    except KeyError, TypeError, ValueError:
        return None
    return (x_dpi, y_dpi) if x_dpi > 0 and y_dpi > 0 else None


def _encode_exif(values: Mapping[int, Any]) -> bytes:
    exif = Image.Exif()
    exif.update(values)
    return exif.tobytes()


def _filter_encodable_tags(
    values: Mapping[int, Any], directory: int | None = None
) -> dict[int, Any]:
    """Drop the tags that Pillow cannot encode because the vendor used a nonstandard type."""
    encodable = {}
    for tag, value in values.items():
        if directory is None and isinstance(value, dict):
            encodable[tag] = _filter_encodable_tags(value, tag)
            continue
        try:
            _encode_exif({tag: value} if directory is None else {directory: {tag: value}})
        except AttributeError, TypeError, ValueError, ArithmeticError, struct.error:
            continue
        encodable[tag] = value
    return encodable


def build_exif_values(tags: Tags, size: tuple[int, int]) -> dict[int, Any]:
    """Update an input's EXIF values for an upright output.

    Args:
        tags: The input's metadata.
        size: The output's (height, width) in pixels.

    Returns:
        The encodable values by tag number, with the output's dimensions and resolution and no
        orientation. MakerNote is dropped if they exceed `MAX_EXIF_BYTES`.
    """
    (height, width), values = size, _filter_encodable_tags(tags.exif)
    values.pop(Base.Orientation, None)
    capture_tags = values.get(IFD.Exif, {})
    for entries, dimensions in (
        (values, {Base.ImageWidth: width, Base.ImageLength: height}),
        (capture_tags, {Base.ExifImageWidth: width, Base.ExifImageHeight: height}),
    ):
        entries.update({tag: value for tag, value in dimensions.items() if tag in entries})
    if tags.dpi:
        x_dpi, y_dpi = tags.dpi
        values |= {Base.XResolution: x_dpi, Base.YResolution: y_dpi, Base.ResolutionUnit: _INCH}
    if len(_encode_exif(values)) > MAX_EXIF_BYTES:
        capture_tags.pop(Base.MakerNote, None)
    return values


def build_exif(tags: Tags, size: tuple[int, int]) -> bytes:
    """Serialize the EXIF for an upright output.

    Args:
        tags: The input's metadata.
        size: The output's (height, width) in pixels.

    Returns:
        The payload of a JPEG APP1 segment, or no bytes if the input has no EXIF.
    """
    return _encode_exif(build_exif_values(tags, size)) if tags.exif else b""


def encode_cicp(primaries: int, transfer: int, is_full_range: bool = True) -> dict[bytes, bytes]:
    """Encode the H.273 code points of decoded RGB as a cICP chunk.

    Args:
        primaries: The code point of the color primaries. Unspecified means BT.709.
        transfer: The code point of the transfer function. Unspecified means sRGB.
        is_full_range: Whether the values use the full range instead of the video range.

    Returns:
        The value for `Tags.color_chunks`, which is empty for full-range sRGB.
    """
    primaries = _BT709 if primaries in _UNSPECIFIED_CODE_POINTS else primaries
    transfer = _SRGB if transfer in _UNSPECIFIED_CODE_POINTS else transfer
    if (primaries, transfer) == (_BT709, _SRGB) and is_full_range:
        return {}
    return {b"cICP": bytes([primaries, transfer, 0, is_full_range])}


def describe_png_only_color(chunks: Mapping[bytes, bytes]) -> str | None:
    """Describe a color encoding that only PNG can store, because it has no ICC equivalent.

    Args:
        chunks: The value of `Tags.color_chunks`.

    Returns:
        A phrase for error messages, or None if an ICC profile can represent the encoding.
    """
    if b"cICP" not in chunks:
        return None
    primaries, transfer, _, is_full_range = chunks[b"cICP"]
    if transfer in _HDR_TRANSFER_NAMES:
        return f"the {_HDR_TRANSFER_NAMES[transfer]} transfer function"
    if primaries in _CHROMATICITIES and transfer in _TRANSFER_CURVES and is_full_range:
        return None
    return f"cICP primaries={primaries}, transfer={transfer}, full_range={is_full_range}"


def _unpack_fixed_point(chunk: bytes) -> tuple[float, ...]:
    return tuple(value / PNG_FIXED_POINT_SCALE for (value,) in struct.iter_unpack(">I", chunk))


def resolve_icc_profile(image: RasterImage) -> bytes | None:
    """Resolve the color space by PNG's precedence: cICP, ICC, sRGB, then gAMA and cHRM.

    Args:
        image: An image for whose color chunks `describe_png_only_color` returns None.

    Returns:
        A profile built from the chunks, or `image.icc` if they declare sRGB or do not apply.
    """
    chunks, band_count = image.tags.color_chunks, image.pixels.shape[-1]
    if not chunks or band_count not in (1, 3):
        return image.icc
    chromaticities, curve = _CHROMATICITIES[_BT709], _TRANSFER_CURVES[_SRGB]
    if cicp := chunks.get(b"cICP"):
        chromaticities, curve = _CHROMATICITIES[cicp[0]], _TRANSFER_CURVES[cicp[1]]
    elif image.icc or b"sRGB" in chunks:
        return image.icc
    else:
        declared = _unpack_fixed_point(chunks.get(b"cHRM", b""))
        if len(declared) == len(chromaticities) and all(declared[1::2]):
            chromaticities = declared
        (exponent,) = _unpack_fixed_point(chunks.get(b"gAMA", bytes(4)))
        if exponent and abs(1 / exponent - _SRGB_GAMMA) > _GAMMA_TOLERANCE:
            curve = {"gamma": 1 / exponent}
    has_srgb_primaries = np.allclose(
        chromaticities, _CHROMATICITIES[_BT709], atol=_CHROMATICITY_TOLERANCE
    )
    if has_srgb_primaries and curve == _TRANSFER_CURVES[_SRGB]:
        return image.icc

    import imagecodecs

    if band_count == 1:
        return imagecodecs.cms_profile("gray", whitepoint=chromaticities[:2], **curve)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=chromaticities[:2], primaries=chromaticities[2:], **curve
    )


def _convert_probe_to_lab(image: RasterImage) -> np.ndarray:
    """Convert fixed colors to CIELAB. As in viewers, a missing or invalid profile means sRGB."""
    import imagecodecs

    band_count = image.pixels.shape[-1]
    probe = np.array([list(product(_PROBE_LEVELS, repeat=band_count))])

    def convert_to_lab(profile: bytes) -> np.ndarray:
        is_gray = imagecodecs.cms_info(profile)["colorspace"] == "gray"
        pixels = probe[..., 0] if is_gray else probe.repeat(3 // band_count, axis=-1)
        lab_profile = imagecodecs.cms_profile("lab4")
        intent = imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC
        return imagecodecs.cms_transform(pixels, profile, lab_profile, planar=False, intent=intent)

    if profile := resolve_icc_profile(image):
        with suppress(imagecodecs.CmsError, ValueError):
            return convert_to_lab(profile)
    return convert_to_lab(imagecodecs.cms_profile("srgb"))


def _describe_color_space(image: RasterImage) -> str:
    import imagecodecs

    chunks = image.tags.color_chunks
    if cicp := chunks.get(b"cICP"):
        return describe_png_only_color(chunks) or f"cICP primaries={cicp[0]}, transfer={cicp[1]}"
    if image.icc:
        with suppress(imagecodecs.CmsError, ValueError):
            return f"the ICC profile {imagecodecs.cms_info(image.icc).get('description', '')!r}"
    elif resolve_icc_profile(image):
        return "PNG's gAMA and cHRM"
    return "sRGB, declared or assumed"


def check_same_color_space(first: RasterImage, second: RasterImage) -> None:
    """Reject two images in which equal pixel values represent visibly different colors.

    Args:
        first: A gray or RGB image.
        second: An image with the same band count.

    Raises:
        InputError: If their color spaces differ by more than `_MAX_COLOR_DIFFERENCE`, or in a cICP
            encoding that has no ICC equivalent.
    """
    chunks = first.tags.color_chunks, second.tags.color_chunks
    if first.icc == second.icc and chunks[0] == chunks[1]:
        return
    if any(map(describe_png_only_color, chunks)):
        is_same = chunks[0].get(b"cICP") == chunks[1].get(b"cICP")
    else:
        differences = _convert_probe_to_lab(first) - _convert_probe_to_lab(second)
        is_same = np.linalg.norm(differences, axis=-1).max() <= _MAX_COLOR_DIFFERENCE
    if not is_same:
        raise InputError(
            f"{second.name} ({_describe_color_space(second)}) and {first.name} "
            f"({_describe_color_space(first)}) differ in color space; "
            "convert all frames to the same one"
        )
