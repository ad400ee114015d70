"""The TIFF codec, through tifffile. Georeferenced and very large files are delegated to GDAL.

Neither tifffile nor GDAL writes EXIF IFDs, so `append_tiff_tags` adds them to a finished file.
"""

import io
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.layout import has_alpha_band
from keras_mmunfold.image.metadata import FUSION_SOFTWARE_TAG, Tags
from keras_mmunfold.image.raster_image import RasterImage, check_size, fits_memory, from_array
from keras_mmunfold.io.conversions import apply_orientation, convert_palette, unpremultiply_alpha
from keras_mmunfold.io.identification import has_sidecar
from keras_mmunfold.io.tags import CAMERA_TAGS, build_exif_values, get_dpi, read_tiff_exif

_HEADER_BYTES, _IFD_ENTRY_BYTES = 8, 12  # In a classic TIFF.
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25  # Of pixel data, which leaves 32 MiB for metadata.
_COPIED_EXIF_TAGS = (
    *(*CAMERA_TAGS, IFD.Exif, IFD.GPSInfo),
    *(Base.XResolution, Base.YResolution, Base.ResolutionUnit),
)

_Photometric = tifffile.PHOTOMETRIC
_SUPPORTED_PHOTOMETRICS = (
    _Photometric.MINISBLACK,
    _Photometric.MINISWHITE,
    _Photometric.RGB,
    _Photometric.PALETTE,
)
_GDAL_TAGS = (
    *("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag"),
    *("GDAL_METADATA", "GDAL_NODATA"),
)


def read_tiff_tags(path: Path, page: Any) -> Tags:
    """Read the metadata of a TIFF page.

    Args:
        path: The TIFF file.
        page: A tifffile page of that file, which must be open.

    Returns:
        Its EXIF, XMP, IPTC and resolution.
    """

    def read_tag_bytes(code: int) -> bytes | None:
        if (tag := page.tags.get(code)) is None:
            return None
        page.parent.filehandle.seek(tag.valueoffset)
        return page.parent.filehandle.read(tag.valuebytecount)

    x_resolution, y_resolution = page.resolution
    dpi = get_dpi(
        {
            Base.XResolution: x_resolution,
            Base.YResolution: y_resolution,
            Base.ResolutionUnit: page.resolutionunit,
        }
    )
    xmp = (read_tag_bytes(Base.XMLPacket) or b"").rstrip(b"\0") or None
    return Tags(
        read_tiff_exif(path), xmp, read_tag_bytes(Base.IPTCNAA), None if dpi == (1, 1) else dpi
    )


def _count_page_pixels(series: Any) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _infer_axes(series: Any) -> tuple[str, bool]:
    """Return the axes and whether they are ambiguous: tifffile stores any 3-D array as pages."""
    if series.axes not in ("QYX", "IYX"):
        return series.axes, False
    first_size, middle_size, last_size = series.shape
    if series.kind != "shaped":  # Other writers store one page per band.
        return "SYX", first_size != last_size
    return "YXS" if middle_size != last_size and (
        first_size == middle_size or last_size < first_size
    ) else "SYX", True


def check_photometric(path: Path, page: Any) -> None:
    """Reject a photometric interpretation other than gray, RGB or palette.

    Args:
        path: The TIFF file, for the error message.
        page: A tifffile page of that file.

    Raises:
        InputError: If the page is CMYK, CIELAB, YCbCr without JPEG compression, or similar.
    """
    is_jpeg = page.compression == tifffile.COMPRESSION.JPEG  # Its decoder returns RGB.
    if page.photometric not in (*_SUPPORTED_PHOTOMETRICS, *[_Photometric.YCBCR] * is_jpeg):
        name = _Photometric(page.photometric).name
        raise InputError(f"{path} has the unsupported color model {name}; save it as RGB")


def apply_photometric(pixels: np.ndarray, page: Any) -> np.ndarray:
    """Convert stored samples to intensities.

    The palette of an ImageJ file, or of samples wider than 8 bits, is only a display lookup table
    for measurements, so it is not applied.

    Args:
        pixels: The decoded (height, width, samples) array.
        page: The tifffile page that describes it.

    Returns:
        (height, width, bands), with a palette expanded, MinIsWhite inverted, and bilevel samples as
        uint8 0 and 255.
    """
    if (
        page.photometric == _Photometric.PALETTE
        and not page.parent.is_imagej
        and pixels.itemsize == 1
    ):
        palette = page.colormap.T
        lookup_table = convert_palette(palette >> 8 if palette.max() > 255 else palette)
        return lookup_table[pixels[..., 0].view("u1")]
    if page.photometric == _Photometric.MINISWHITE:
        if pixels.dtype.kind == "f":
            black_value = page.tags.valueof("SMaxSampleValue") or max(1, np.nanmax(pixels))
            pixels = pixels.dtype.type(np.max(black_value)) - pixels
        else:
            pixels = 2**page.bitspersample - 1 - pixels if pixels.dtype.kind == "u" else ~pixels
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels


def has_default_alpha_label(series: Any) -> bool:
    """Check whether an alpha label may be tifffile's default for any fourth band.

    Args:
        series: A tifffile series.

    Returns:
        Whether tifffile wrote it and labeled its last band as unassociated alpha.
    """
    labels = series.keyframe.extrasamples[-1:]
    return series.kind == "shaped" and labels == (tifffile.EXTRASAMPLE.UNASSALPHA,)


def _read_pixels(path: Path, tiff: tifffile.TiffFile, main_series: Any) -> RasterImage:
    page, (axes, is_ambiguous) = main_series.keyframe, _infer_axes(main_series)
    matching_series = [
        series
        for series in tiff.series
        if (series.shape, series.dtype) == (main_series.shape, main_series.dtype)
    ]
    spatial_axes = axes.index("Y"), axes.index("X")
    height, width = main_series.shape[spatial_axes[0]], main_series.shape[spatial_axes[1]]
    check_size(
        path, height, width, len(matching_series) * main_series.size // max(height * width, 1)
    )
    check_photometric(path, page)
    arrays = [
        np.moveaxis(series.asarray(maxworkers=cv2.getNumThreads()), spatial_axes, (0, 1)).reshape(
            height, width, -1
        )
        for series in matching_series
    ]
    pixels = apply_photometric(arrays[0] if len(arrays) == 1 else np.dstack(arrays), page)
    extra_sample_type = (
        page.extrasamples[-1] if page.extrasamples else tifffile.EXTRASAMPLE.UNSPECIFIED
    )
    has_alpha = (
        has_alpha_band(pixels, str(path))
        if has_default_alpha_label(main_series)
        else bool(extra_sample_type)
    )
    image = from_array(pixels, str(path), has_alpha)
    if is_ambiguous and len(matching_series) == 1:
        transposed = np.moveaxis(image.pixels, *((0, -1) if axes == "YXS" else (-1, 0)))
        return replace(image, transposed_pixels=transposed)
    return image


def requires_gdal(tiff: tifffile.TiffFile) -> bool:
    """Check whether a TIFF needs GDAL's reader.

    Args:
        tiff: The open file.

    Returns:
        Whether it has GeoTIFF or GDAL tags or a mask, or is too large for memory.
    """
    page = tiff.pages.first
    return (
        any(name in page.tags for name in _GDAL_TAGS)
        or any(series.keyframe.is_mask for series in tiff.series)
        or not fits_memory(page.imagelength, page.imagewidth, page.samplesperpixel)
    )


def _read_unoriented(path: Path, tiff: tifffile.TiffFile, main_series: Any) -> RasterImage:
    """Read in stored pixel order. A sidecar without a georeference does not change the decoder."""
    is_gdal_file = requires_gdal(tiff)
    if not is_gdal_file and not has_sidecar(path):
        return _read_pixels(path, tiff, main_series)
    from keras_mmunfold.io.gdal import add_sidecar_metadata, read_raster

    image = read_raster(path)
    is_single_page = (
        main_series.size <= _count_page_pixels(main_series) * main_series.keyframe.samplesperpixel
    )
    if is_single_page and (is_gdal_file or image.geo):  # GDAL reads only the first page.
        return image
    decoded = replace(_read_pixels(path, tiff, main_series), tags=image.tags)
    return add_sidecar_metadata(decoded, path)


def read_tiff(path: Path) -> RasterImage:
    """Read the largest image of a TIFF. Further pages of the same size become further bands.

    Args:
        path: A TIFF, BigTIFF, GeoTIFF or DNG file.

    Returns:
        The upright image with straight alpha. Its planes are lazy if GDAL reads it.

    Raises:
        InputError: If the file is truncated, has an unsupported photometric interpretation, or
            exceeds the size limits.
    """
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.is_dng:
            from keras_mmunfold.io.camera import read_raw

            return read_raw(path)
        end_offsets = (np.add(page.dataoffsets, page.databytecounts).max() for page in tiff.pages)
        if max(end_offsets) > path.stat().st_size:
            raise InputError(f"{path} is truncated")
        main_series = max(tiff.series, key=_count_page_pixels)
        page = main_series.keyframe
        image = _read_unoriented(path, tiff, main_series)
        tags = replace(read_tiff_tags(path, page), items=image.tags.items)
        image = replace(image, icc=page.iccprofile, tags=tags)
        if page.extrasamples[-1:] == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
            image = unpremultiply_alpha(image)
        return apply_orientation(image, page.tags.valueof("Orientation", 1))


def is_fused_tiff(path: Path) -> bool:
    """Check whether `fuse` wrote a TIFF.

    Args:
        path: The TIFF file.

    Returns:
        Whether its first page has the fusion software tag.
    """
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.software == FUSION_SOFTWARE_TAG


def _build_tag_values(image: RasterImage, size: tuple[int, int]) -> dict[int, Any]:
    tags = image.tags
    values = {
        tag: value
        for tag, value in build_exif_values(tags, size).items()
        if tag in _COPIED_EXIF_TAGS
    }
    values |= {Base.XMLPacket: tags.build_xmp(size), Base.IPTCNAA: tags.iptc}
    values[Base.Software] = tags.fused and FUSION_SOFTWARE_TAG
    return {tag: value for tag, value in values.items() if value}


def _read_ifd_entries(file: BinaryIO, byte_order: str) -> dict[int, bytes]:
    """Read an IFD's raw entries by tag. Their value offsets are relative to the file's start."""
    (entry_count,) = struct.unpack(f"{byte_order}H", file.read(2))
    entries = [file.read(_IFD_ENTRY_BYTES) for _ in range(entry_count)]
    return {struct.unpack_from(f"{byte_order}H", entry)[0]: entry for entry in entries}


def append_tiff_tags(file: BinaryIO, image: RasterImage, size: tuple[int, int]) -> None:
    """Append metadata to a finished TIFF, with a new first IFD that merges old and new entries.

    Args:
        file: The TIFF, open for reading and writing. A BigTIFF is left unchanged.
        image: The image that provides the EXIF, XMP, IPTC and software tags.
        size: The TIFF's (height, width) in pixels.
    """
    file.seek(0)
    header, values = file.read(_HEADER_BYTES), _build_tag_values(image, size)
    if not values or b"*" not in header[2:4]:  # Pillow's IFDs cannot address a BigTIFF.
        return
    byte_order = "<" if header.startswith(b"II") else ">"
    file.seek(*struct.unpack(f"{byte_order}I", header[4:]))
    entries, next_ifd_offset = _read_ifd_entries(file, byte_order), file.read(4)
    new_ifd = ImageFileDirectory_v2(header)
    new_ifd.update(values)
    file.write(bytes(file.seek(0, io.SEEK_END) % 2))  # An IFD starts at an even offset.
    file.write(new_ifd_bytes := new_ifd.tobytes(file.tell()))
    entries |= _read_ifd_entries(io.BytesIO(new_ifd_bytes), byte_order)
    ifd_offset = file.tell()
    file.write(struct.pack(f"{byte_order}H", len(entries)))
    file.write(b"".join(entries[tag] for tag in sorted(entries)) + next_ifd_offset)
    file.seek(4)
    file.write(struct.pack(f"{byte_order}I", ifd_offset))


def write_tiff(file: BinaryIO, image: RasterImage) -> None:
    """Write an uncompressed TIFF without a georeference.

    Args:
        file: A binary file open for reading and writing.
        image: An image in memory, of any dtype and band count.
    """
    pixels, band_count = image.with_alpha(), image.pixels.shape[-1]
    extra_samples = ["unspecified"] * (0 if band_count == 3 else band_count - 1)
    extra_samples += ["unassalpha"] * (image.alpha is not None)
    is_multichannel = pixels.shape[-1] > 1
    tifffile.imwrite(
        file,
        pixels if is_multichannel else pixels[..., 0],
        bigtiff=pixels.nbytes > _MAX_CLASSIC_TIFF_BYTES,
        photometric="rgb" if band_count == 3 else "minisblack",
        planarconfig="contig" if is_multichannel else None,
        extrasamples=extra_samples or None,
        iccprofile=image.icc,
        software=False,
        metadata=None,
    )
    append_tiff_tags(file, image, image.size)
