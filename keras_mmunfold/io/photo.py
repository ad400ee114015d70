"""Codecs for JPEG, PNG, WebP, AVIF, BMP, Radiance HDR and the Netpbm formats.

Pillow decodes them, except for more than 8 bits per sample, which imagecodecs preserves. The PNG
encoder is implemented here to support 16-bit color and all metadata. It compresses with
libdeflate, in half of libpng's time.

Netpbm files are read as their stored sample values. OpenCV divides PFM samples by the header's
scale and rescales ASCII samples to a maxval of 255, so it receives a header for which both are
no-ops.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import imagecodecs
import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.metadata import FUSION_SOFTWARE_TAG, Tags
from keras_mmunfold.image.raster_image import RasterImage, check_size, from_array
from keras_mmunfold.image.resampling import squeeze_channel_axis
from keras_mmunfold.io.conversions import apply_orientation
from keras_mmunfold.io.identification import detect_format, has_sidecar
from keras_mmunfold.io.tags import (
    PNG_FIXED_POINT_SCALE,
    build_exif,
    convert_exif_to_dict,
    encode_cicp,
    get_dpi,
)

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CRC_BYTES = 4
_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By channel count, including alpha.
_PNG_UP_FILTER = 2  # Subtracts the corresponding byte of the previous scanline.
_PNG_IPTC_KEYWORD = "Raw profile type iptc"  # The convention of ImageMagick and ExifTool.
_MAX_IDAT_BYTES = 2**24
_METERS_PER_INCH = 0.0254
_IPTC_RESOURCE_ID = 0x0404  # Among Photoshop's image resources.

_RADIANCE_SIZE = re.compile(rb"\n-Y (\d+) \+X (\d+)")

_COMMENT = rb"#[^\r\n]*+"
_FIELD = rb"(?:\s|%b)++([^\s#]++)" % _COMMENT
_PBM_HEADER = re.compile(rb"(P[14])%b%b()(?:%b)?" % (_FIELD, _FIELD, _COMMENT))
_NETPBM_HEADER = re.compile(rb"(P.)%b%b%b(?:%b)?" % (_FIELD, _FIELD, _FIELD, _COMMENT))
_MAX_MAXVAL = 65535


def open_photo(path: Path) -> ImageFile.ImageFile:
    """Open a file with its Pillow plugin, without decoding the pixels.

    `Image.open` would emit `DecompressionBombWarning` for sizes within this package's limit, and
    that warning can be disabled only for the whole process.

    Args:
        path: A JPEG, PNG, WebP, AVIF or BMP file.

    Returns:
        The Pillow image, which the caller must close.
    """
    plugin_name = detect_format(path)
    return getattr(import_module(f"PIL.{plugin_name}ImagePlugin"), f"{plugin_name}ImageFile")(path)


def _extract_color_chunks(info: Mapping[Any, Any]) -> dict[bytes, bytes]:
    """Rebuild the gAMA, cHRM and sRGB chunks from Pillow's `info`."""
    chunk_values = {
        b"gAMA": [info["gamma"]] if "gamma" in info else (),
        b"cHRM": info.get("chromaticity"),
    }
    chunks = {
        chunk_type: b"".join(
            struct.pack(">I", round(value * PNG_FIXED_POINT_SCALE)) for value in values
        )
        for chunk_type, values in chunk_values.items()
        if values
    }
    return chunks | ({b"sRGB": bytes([info["srgb"]])} if "srgb" in info else {})


def _extract_png_iptc(info: Mapping[Any, Any]) -> bytes | None:
    data = bytes.fromhex("".join(info.get(_PNG_IPTC_KEYWORD, "").split()[2:]))
    if data.startswith(b"8BIM\x04\x04\0\0"):  # Wrapped in a Photoshop resource.
        data = data[12:][: int.from_bytes(data[8:12])]
    return data or None


def read_photo_tags(pillow_image: Image.Image) -> tuple[Tags, int]:
    """Read EXIF, XMP, IPTC, the resolution and PNG's color chunks. Corrupt EXIF is dropped.

    Args:
        pillow_image: An open Pillow image.

    Returns:
        The tags, and the EXIF orientation, which the caller must apply.
    """
    try:
        exif = convert_exif_to_dict(pillow_image.getexif())
    except SyntaxError, struct.error:
        exif = {}
    orientation, info = exif.pop(Base.Orientation, 1), pillow_image.info
    iptc = info.get("photoshop", {}).get(_IPTC_RESOURCE_ID) or _extract_png_iptc(info)
    dpi = get_dpi(exif) or (info["dpi"] if min(info.get("dpi", [0])) > 0 else None)
    return Tags(exif, info.get("xmp"), iptc, dpi, _extract_color_chunks(info)), orientation


def _read_png_cicp(path: Path) -> dict[bytes, bytes]:
    """Return the cICP chunk, which Pillow does not expose, unless it is absent or declares sRGB."""
    with path.open("rb") as file:
        file.seek(len(_PNG_SIGNATURE))
        while True:
            length, chunk_type = struct.unpack(">I4s", file.read(8))
            if chunk_type == b"cICP":
                primaries, transfer, _, is_full_range = file.read(4)
                return encode_cicp(primaries, transfer, bool(is_full_range))
            if chunk_type == b"IDAT":  # cICP must precede the image data.
                return {}
            file.seek(length + _PNG_CRC_BYTES, io.SEEK_CUR)


def read_photo_color_chunks(path: Path) -> dict[bytes, bytes]:
    """Read the H.273 code points of a PNG, or of an AVIF without an ICC profile.

    Args:
        path: A JPEG, PNG, WebP, AVIF or BMP file.

    Returns:
        The cICP entry for `Tags.color_chunks`, or no entry if it is absent or declares sRGB.
    """
    file_format = detect_format(path)
    if file_format == "Avif":
        info = imagecodecs.avif_info(path.read_bytes(), index=0)
        return {} if info["iccprofile"] else encode_cicp(info["primaries"], info["transfer"])
    return _read_png_cicp(path) if file_format == "Png" else {}


def _decode_high_bit_depth(path: Path, pillow_image: ImageFile.ImageFile) -> np.ndarray | None:
    """Decode to uint16 if the file has more than 8 bits per sample, or else return None."""
    if pillow_image.format == "PNG" and ";16" in str(pillow_image.tile[0].args):
        return imagecodecs.png_decode(path.read_bytes())
    if pillow_image.format == "AVIF":
        content = path.read_bytes()
        pixi_box = re.search(rb"pixi\0{4}[\1-\4](.)", content[: 2**16], re.DOTALL)
        if pixi_box and (bit_depth := ord(pixi_box[1])) > 8:
            values = imagecodecs.avif_decode(content, 0)
            # Bit replication maps full scale to 65535.
            return values << (16 - bit_depth) | values >> (2 * bit_depth - 16)
    return None


def read_photo(path: Path) -> RasterImage:
    """Read an image with its metadata, including that of GDAL sidecars.

    Args:
        path: A JPEG, PNG, WebP, AVIF or BMP file.

    Returns:
        The upright gray or RGB image, in uint8 or uint16.
    """
    with open_photo(path) as source:
        check_size(path, source.height, source.width)
        icc = None if source.mode == "CMYK" else source.info.get("icc_profile")
        if (pixels := _decode_high_bit_depth(path, source)) is None:
            mode = "L" if source.mode in ("1", "L", "LA") else "RGB"
            mode += "A" * source.has_transparency_data
            pixels = np.asarray(source if source.mode == mode else source.convert(mode))
            if source.mode == "P" and (pixels[..., :1] == pixels[..., :3]).all():
                pixels, icc = pixels[..., 2:], None  # Optimizers store gray images as palettes.
        tags, orientation = read_photo_tags(source)
    tags = replace(tags, color_chunks={**tags.color_chunks, **read_photo_color_chunks(path)})
    image = replace(from_array(pixels, str(path), has_alpha=None), icc=icc, tags=tags)
    if source.format != "AVIF" and has_sidecar(path):  # rasterio has no AVIF driver.
        from keras_mmunfold.io.gdal import add_sidecar_metadata

        image = add_sidecar_metadata(image, path)
    return apply_orientation(image, orientation)


def is_fused_photo(path: Path) -> bool:
    """Check whether `fuse` wrote a file. Only the header is read.

    Args:
        path: A JPEG, PNG, WebP, AVIF or BMP file.

    Returns:
        Whether its software tag, or a JPEG's comment, is the fusion software tag.
    """
    with open_photo(path) as source:
        if source.format == "WEBP":
            return source.getexif().get(Base.Software) == FUSION_SOFTWARE_TAG
        return (
            source.info.get("Software") == FUSION_SOFTWARE_TAG
            or source.info.get("comment") == FUSION_SOFTWARE_TAG.encode()
        )


def _build_metadata_chunks(image: RasterImage) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and data of each ancillary PNG chunk."""
    tags = image.tags
    if image.icc:
        yield b"iCCP", b"ICC Profile\0\0" + zlib.compress(image.icc)
    yield from tags.color_chunks.items()
    if tags.dpi:
        pixels_per_meter = (min(round(dpi / _METERS_PER_INCH), 2**31 - 1) for dpi in tags.dpi)
        yield b"pHYs", struct.pack(">IIB", *pixels_per_meter, 1)
    if exif := build_exif(tags, image.size):
        yield b"eXIf", exif.removeprefix(b"Exif\0\0")
    if xmp := tags.build_xmp(image.size):
        yield b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp
    if iptc := tags.iptc:
        yield b"tEXt", f"{_PNG_IPTC_KEYWORD}\0\niptc\n{len(iptc):8}\n{iptc.hex()}\n".encode()
    if tags.fused:
        yield b"tEXt", f"Software\0{FUSION_SOFTWARE_TAG}".encode()


def _compress_scanlines(pixels: np.ndarray) -> memoryview:
    """Apply PNG's Up filter and deflate the result."""
    big_endian = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">"))
    rows = big_endian.reshape(len(big_endian), -1).view(np.uint8)
    scanlines = np.full((len(rows), 1 + rows.shape[1]), _PNG_UP_FILTER, np.uint8)
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    return memoryview(imagecodecs.deflate_encode(scanlines, 1))


def write_png(file: BinaryIO, image: RasterImage) -> None:
    """Write a PNG with all metadata.

    Args:
        file: A binary file open for writing.
        image: A gray or RGB image in uint8 or uint16, with or without alpha.
    """
    pixels = image.with_alpha()
    height, width, channel_count = pixels.shape
    color_type = _PNG_COLOR_TYPES[channel_count]
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, color_type)
    compressed = _compress_scanlines(pixels)
    data_chunks: list[tuple[bytes, bytes | memoryview]] = [
        (b"IDAT", compressed[start : start + _MAX_IDAT_BYTES])
        for start in range(0, len(compressed), _MAX_IDAT_BYTES)
    ]
    file.write(_PNG_SIGNATURE)
    chunks = [(b"IHDR", header), *_build_metadata_chunks(image), *data_chunks, (b"IEND", b"")]
    for chunk_type, data in chunks:
        crc = zlib.crc32(data, zlib.crc32(chunk_type))
        file.writelines([struct.pack(">I", len(data)), chunk_type, data, struct.pack(">I", crc)])


def _write_with_pillow(
    file: BinaryIO, image: RasterImage, file_format: str, **options: Any
) -> None:
    pillow_image, tags = Image.fromarray(squeeze_channel_axis(image.with_alpha())), image.tags
    options |= {"exif": build_exif(tags, image.size), "xmp": tags.build_xmp(image.size) or b""}
    pillow_image.save(file, file_format, icc_profile=image.icc, **options)


def _build_iptc_segment(iptc: bytes) -> bytes:
    """Wrap IPTC data in a JPEG APP13 segment."""
    resource = b"8BIM" + struct.pack(">HHI", _IPTC_RESOURCE_ID, 0, len(iptc)) + iptc
    content = b"Photoshop 3.0\0" + resource + bytes(len(iptc) % 2)
    return b"\xff\xed" + struct.pack(">H", len(content) + 2) + content


def write_jpeg(file: BinaryIO, image: RasterImage) -> None:
    """Write a JPEG at quality 95, without chroma subsampling.

    Args:
        file: A binary file open for writing.
        image: A gray or RGB image in uint8, without alpha.
    """
    tags = image.tags
    _write_with_pillow(
        file,
        image,
        "JPEG",
        quality=95,
        subsampling=0,
        dpi=tags.dpi if tags.dpi and max(tags.dpi) < 2**16 - 1 else (0, 0),
        extra=_build_iptc_segment(tags.iptc) if tags.iptc else b"",
        comment=FUSION_SOFTWARE_TAG * tags.fused,
    )


def write_webp(file: BinaryIO, image: RasterImage) -> None:
    """Write a lossless WebP. The format has no IPTC.

    Args:
        file: A binary file open for writing.
        image: An RGB image in uint8, with or without alpha.
    """
    if (tags := image.tags).fused:
        exif = {**tags.exif, Base.Software: FUSION_SOFTWARE_TAG}
        image = replace(image, tags=replace(tags, exif=exif))
    _write_with_pillow(file, image, "WEBP", lossless=True, exact=True, method=1, quality=25)


def _decode_pixels(content: bytes) -> np.ndarray:
    """Decode a gray or RGB image in its stored data type."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the pixel data")
    return pixels[..., ::-1].copy() if pixels.ndim == 3 else pixels


def read_radiance(path: Path) -> RasterImage:
    """Read a Radiance HDR file.

    Args:
        path: The .hdr file.

    Returns:
        A linear RGB image in float32.
    """
    with path.open("rb") as file:
        if size := _RADIANCE_SIZE.search(file.read(4096)):
            check_size(path, int(size[1]), int(size[2]))
    return from_array(_decode_pixels(path.read_bytes()), str(path))


def _decode_ascii_samples(
    path: Path, text: bytes, shape: tuple[int, ...], maxval: int
) -> np.ndarray:
    """Decode P2 or P3 samples. OpenCV would clip, truncate or skip invalid ones silently."""
    text = re.sub(_COMMENT, b"", text)
    if invalid := re.search(rb"(?<!\S)\d*+[^\d\s]\S{0,20}", text):
        sample = invalid[0].decode(errors="replace")
        raise InputError(f"{path} has the sample {sample!r}; expected an unsigned integer")
    if (sample_count := sum(1 for _ in re.finditer(rb"\d+", text))) != np.prod(shape):
        raise InputError(f"{path} has {sample_count} samples; its header declares {np.prod(shape)}")
    header = b"P%d\n%d %d\n%d" % (2 + shape[2] // 3, shape[1], shape[0], _MAX_MAXVAL)
    pixels = _decode_pixels(header + text + b"\n")
    if pixels.max() > maxval:
        raise InputError(f"{path} has the sample {pixels.max()}, which exceeds its maxval {maxval}")
    return pixels.astype(np.min_scalar_type(maxval))


def read_netpbm(path: Path) -> RasterImage:
    """Read an ASCII or binary Netpbm file without rescaling its samples.

    Args:
        path: A PBM, PGM, PPM or PFM file.

    Returns:
        A gray or RGB image in uint8, uint16 or float32. A PBM has the values 0 and 255.

    Raises:
        ValueError: If the header is incomplete, or the samples contradict it.
    """
    content = path.read_bytes()
    if not (header := _PBM_HEADER.match(content) or _NETPBM_HEADER.match(content)):
        raise ValueError("the Netpbm header is incomplete")
    magic, width, height, range_field = header[1], int(header[2]), int(header[3]), header[4]
    band_count = 3 if magic in (b"P3", b"P6", b"PF") else 1
    check_size(path, height, width, band_count)
    if magic in (b"P2", b"P3"):
        shape = height, width, band_count
        pixels = _decode_ascii_samples(path, content[header.end() :], shape, int(range_field))
        return from_array(pixels, str(path))

    row_bytes = -(-width // 8)
    if magic in (b"Pf", b"PF"):  # The sign of the scale gives the byte order.
        range_field = b"-1" if float(range_field) < 0 else b"1"
        row_bytes = width * band_count * 4
    elif range_field:
        row_bytes = width * band_count * (1 if int(range_field) < 256 else 2)
    # One whitespace byte ends the header. CRLF counts as one unless the raster needs the LF.
    offset = header.end() + 1
    if content.startswith(b"\r\n", header.end()) and len(content) - offset > height * row_bytes:
        offset += 1
    lines = filter(None, (magic, b"%d %d" % (width, height), range_field))
    return from_array(_decode_pixels(b"\n".join([*lines, content[offset:], b""])), str(path))
