"""Decoders for cameras' own formats: RAW, HEIC, and FLIR's radiometric JPEG.

pillow-heif is an optional dependency, because its wheels bundle x265 under the GPL.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import BandMetadata, Tags
from keras_mmunfold.image.raster_image import RasterImage, check_size, from_array
from keras_mmunfold.io.conversions import apply_orientation, orient_plane, unpremultiply_alpha
from keras_mmunfold.io.identification import detect_format, translate_decoder_errors
from keras_mmunfold.io.photo import open_photo, read_photo_tags
from keras_mmunfold.io.tags import encode_cicp, read_tiff_exif

if TYPE_CHECKING:
    from rawpy import RawPy

_SRGB_CURVE = (2.4, 12.92)  # The exponent, and the slope of the linear segment.

_UNSUPPORTED_VENDORS = (
    "dji",
    "hik",
    "infiray",
    "autel",
    "seek",
    "testo",
    "fluke",
    "guide",
    "topdon",
)
_EXPORT_HINT = "export its temperatures as a TIFF, and pass the photo as the guide"
_GUIDE_HINT = "pass a guide image explicitly"
# The plausible range of Real2IR, the ratio of the photo's field of view to the thermal image's.
_MIN_FIELD_OF_VIEW_RATIO, _MAX_FIELD_OF_VIEW_RATIO = 0.5, 16
_RECORD_HEADER_BYTES = 32


def _open_raw(path: Path) -> RawPy:
    import rawpy

    raw = rawpy.RawPy()
    try:
        raw.open_file(str(path))
    except rawpy.LibRawError as error:
        raise InputError(f"{path} is damaged, or LibRaw does not support its camera") from error
    check_size(path, raw.sizes.height, raw.sizes.width)
    return raw


def _get_white_balance(raw: RawPy) -> np.ndarray:
    """Return the as-shot RGBG gains, or else the daylight ones, relative to green."""
    as_shot = raw.camera_whitebalance
    gains = np.array(as_shot if min(as_shot[:3]) > 0 else raw.daylight_whitebalance)
    return np.where(gains > 0, gains, gains[1]) / gains[1]


def compute_common_white_balance(paths: Sequence[Path]) -> list[float]:
    """Compute one white balance for the frames of a stack.

    Args:
        paths: One or more camera RAW files.

    Returns:
        The median gains for red, green, blue and the second green, relative to green.
    """
    gains = []
    for path in paths:
        with _open_raw(path) as raw:
            gains.append(_get_white_balance(raw))
    return np.median(gains, axis=0).tolist()


def _get_capture_tags(raw: RawPy) -> dict[int, object]:
    """Return the EXIF tags that LibRaw parsed, without the unset ones."""
    capture = raw.other
    timestamp = capture.timestamp
    tags = {
        Base.ExposureTime: capture.shutter_speed,
        Base.FNumber: capture.aperture,
        Base.ISOSpeedRatings: round(capture.iso_speed),
        Base.FocalLength: capture.focal_length,
        Base.DateTimeOriginal: timestamp.year > 1970 and f"{timestamp:%Y:%m:%d %X}",
    }
    return {tag: value for tag, value in tags.items() if value}


def read_raw(path: Path, white_balance: list[float] | None = None) -> RasterImage:
    """Develop a RAW file with content-independent settings, so that a stack's frames match.

    Args:
        path: The camera RAW file.
        white_balance: The RGBG gains, or None for those in the file.

    Returns:
        A uint16 sRGB image with its EXIF tags.

    Raises:
        InputError: If LibRaw cannot open the file, or it exceeds the size limits.
    """
    with _open_raw(path) as raw:
        pixels = raw.postprocess(
            output_bps=16,
            gamma=_SRGB_CURVE,
            user_wb=white_balance or _get_white_balance(raw).tolist(),
            no_auto_bright=True,
            adjust_maximum_thr=0,
        )
        exif = read_tiff_exif(path)
        exif[IFD.Exif] = _get_capture_tags(raw) | exif.get(IFD.Exif, {})
    return replace(from_array(pixels, str(path)), tags=Tags(exif))


def _open_heif(path: Path) -> Any:
    try:
        import pillow_heif
    except ImportError:
        raise InputError(
            f"{path} requires pillow-heif: pip install 'keras-mmunfold[heic]'"
        ) from None
    return pillow_heif.open_heif(path, convert_hdr_to_8bit=False)


def _get_color_chunks(heif: Any) -> dict[bytes, bytes]:
    """Encode the nclx profile, which pillow-heif reports only if there is no ICC profile."""
    nclx = heif.info.get("nclx_profile")
    return encode_cicp(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else {}


def read_heif_color_chunks(path: Path) -> dict[bytes, bytes]:
    """Read a HEIC file's color encoding without decoding its pixels.

    Args:
        path: The HEIC file.

    Returns:
        The value for `Tags.color_chunks`, which is empty for sRGB or an ICC profile.
    """
    return _get_color_chunks(_open_heif(path))


def read_heif(path: Path) -> RasterImage:
    """Read a HEIC file. The decoder applies the orientation.

    Args:
        path: The HEIC file.

    Returns:
        A uint8 image, or a uint16 one scaled up from 10 or 12 bits, with straight alpha.

    Raises:
        InputError: If pillow-heif is not installed, or the image exceeds the size limits.
    """
    heif = _open_heif(path)
    check_size(path, heif.size[1], heif.size[0])
    metadata_only = Image.Image()
    metadata_only.info = {key: heif.info[key] for key in ("exif", "xmp") if heif.info.get(key)}
    tags = replace(read_photo_tags(metadata_only)[0], color_chunks=_get_color_chunks(heif))
    image = from_array(np.array(heif), str(path), has_alpha=heif.has_alpha)
    if heif.premultiplied_alpha:
        image = unpremultiply_alpha(image)
    return replace(image, icc=heif.info.get("icc_profile"), tags=tags)


def has_flir_records(path: Path) -> bool:
    """Check a JPEG for radiometric data. Only the header is read.

    Args:
        path: The JPEG file.

    Returns:
        Whether it has FLIR's APP1 segments.
    """
    with open_photo(path) as image:
        return any(content.startswith(b"FLIR\0") for _, content in vars(image)["applist"])


def _read_header(path: Path) -> tuple[Tags, int]:
    """Return the tags and the orientation, and reject a file without FLIR records."""
    if detect_format(path) != "Jpeg":
        raise InputError(f"{path} is not a radiometric JPEG; {_GUIDE_HINT}")
    with open_photo(path) as image:
        tags, orientation = read_photo_tags(image)
    if not has_flir_records(path):
        vendor = str(tags.exif.get(Base.Make, "")).strip("\0 ")
        if vendor.lower().startswith(_UNSUPPORTED_VENDORS):
            raise InputError(
                f"{path} is from an unsupported vendor ({vendor}) and has no FLIR records; "
                f"{_EXPORT_HINT}"
            )
        raise InputError(f"{path} contains no temperatures; {_GUIDE_HINT}")
    # FLIR's MakerNote would mark an output as radiometric, although it has no FLIR records.
    tags.exif.get(IFD.Exif, {}).pop(Base.MakerNote, None)
    return tags, orientation


def _compute_guide_transform(
    pip_info: Any, target: RasterImage, guide: RasterImage, orientation: int
) -> np.ndarray | None:
    """Compute the 2x3 affine transform from target to guide pixels, if the camera recorded one.

    In the picture-in-picture record `pip_info`, the thermal field of view is `real_to_ir` times
    narrower than the photo's, and is offset from its center.
    """
    if pip_info is None:
        return None
    if not _MIN_FIELD_OF_VIEW_RATIO <= pip_info.real_to_ir <= _MAX_FIELD_OF_VIEW_RATIO:
        return None
    corners = orient_plane(np.array([[(0, 0), (1, 0)], [(0, 1), (1, 1)]]), orientation)
    axes = np.array([corners[0, 1], corners[1, 0]]) - corners[0, 0]
    width_axis = int(axes[0, 0] != 0)  # The upright axis that was the stored width.
    scale = guide.size[width_axis] / target.size[width_axis] / pip_info.real_to_ir
    centers = [(np.array(image.size[::-1]) - 1) / 2 for image in (target, guide)]
    offset = centers[1] + axes @ (pip_info.offset_x, pip_info.offset_y) - scale * centers[0]
    return np.column_stack([scale * np.eye(2), offset])


def _convert_photo_to_rgb(path: Path, pixels: np.ndarray | None) -> np.ndarray:
    """Convert the embedded photo. flyr returns a PNG's stored samples, in full-range YCbCr."""
    from flyr.records import RecordIndex, extract_flir_app1, parse_flir_records

    with path.open("rb") as file:
        stream = extract_flir_app1(file)
    record = parse_flir_records(stream).get(RecordIndex.EMBEDDED_IMAGE.value)
    if record is None:
        raise InputError(f"{path} contains temperatures but no photo; {_GUIDE_HINT}")
    if pixels is None:
        raise InputError(f"{path} contains a photo that flyr cannot decode; {_GUIDE_HINT}")
    _, _, offset, _ = record
    stream.seek(offset + _RECORD_HEADER_BYTES)
    if stream.read(4) != b"\x89PNG" or pixels.shape[2:] != (3,):
        return pixels
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(Image.frombytes("YCbCr", size, pixels.tobytes()).convert("RGB"))


def _read_thermogram(path: Path) -> tuple[RasterImage, Any, int]:
    """Return the upright temperatures, flyr's thermogram, and the file's orientation."""
    with translate_decoder_errors(path):
        tags, orientation = _read_header(path)
        try:
            import flyr
        except ImportError:
            raise InputError(
                f"{path} requires flyr: pip install 'keras-mmunfold[thermal]'"
            ) from None
        try:
            thermogram = flyr.unpack(str(path))
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{path} has FLIR records that flyr cannot parse ({error!r}); {_EXPORT_HINT}"
            ) from error
        with np.errstate(all="ignore"):  # A value outside the calibration range becomes NaN.
            celsius = thermogram.celsius.astype(np.float32)
    band = BandMetadata("temperature", "°C", color_interpretation="gray")
    target = replace(from_array(celsius, str(path)), tags=tags, bands=(band,))
    return apply_orientation(target, orientation), thermogram, orientation


def read_temperatures(path: Path) -> RasterImage:
    """Read only the temperatures, for use with a guide other than the embedded photo.

    Args:
        path: A FLIR radiometric JPEG.

    Returns:
        One upright float32 band, in degrees Celsius.

    Raises:
        InputError: If the FLIR records are missing or invalid, or flyr is not installed.
    """
    return _read_thermogram(path)[0]


def read_radiometric(path: Path) -> tuple[RasterImage, RasterImage]:
    """Read the temperatures and the embedded photo as an upright pair.

    Args:
        path: A FLIR radiometric JPEG.

    Returns:
        (target, guide). The target is float32 in degrees Celsius, and its `guide_transform` is the
        camera's registration to the photo, if there is a valid one.

    Raises:
        InputError: If the FLIR records or the photo are missing or invalid, or flyr is not
            installed.
    """
    target, thermogram, orientation = _read_thermogram(path)
    with translate_decoder_errors(path):
        optical = _convert_photo_to_rgb(path, thermogram.optical)
    guide = replace(from_array(optical, f"the photo in {path}"), tags=target.tags)
    guide = apply_orientation(guide, orientation)
    guide_transform = _compute_guide_transform(thermogram.pip_info, target, guide, orientation)
    return replace(target, guide_transform=guide_transform), guide
