"""Image and band metadata, and georeferences, independent of the file format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_mmunfold.image.resampling import make_resize_matrix

BAD_BAND_ITEM = "bbl"  # The band metadata item for ENVI's bad-band list: 0 is bad, 1 is good.
# The software tag of a fusion output, which excludes the file from later input stacks.
FUSION_SOFTWARE_TAG = "mmunfold fuse"


# Matches a namespace URI followed by a property name.
_EMBEDDED_DATA_PROPERTY = re.compile(
    r"http://ns\.adobe\.com/hdr-gain-map/"  # Ultra HDR.
    r"|http://ns\.apple\.com/(HDRGainMap|pixeldatainfo)/"
    r"|http://ns\.google\.com/photos/(1\.0/(container|depthmap|image)|dd)/"
    r"|http://ns\.google\.com/photos/1\.0/camera/(MotionPhoto|MicroVideo)"
    r"|http://ns\.adobe\.com/xmp/note/HasExtendedXMP"
)
_EMBEDDED_DATA_PREFILTER = re.compile(
    rb"(?i)gain-?map|pixeldatainfo|ns\.google\.com/photos/|HasExtendedXMP"
)


def _remove_embedded_data_references(xmp: bytes) -> bytes:
    """Drop the properties that refer to a gain map, depth map, video or extended XMP packet.

    A packet without them is returned unchanged. One that may have them but is not well-formed
    XML is dropped entirely.
    """
    if not _EMBEDDED_DATA_PREFILTER.search(xmp):
        return xmp
    from xml.dom import XMLNS_NAMESPACE, minidom
    from xml.parsers.expat import ExpatError

    try:
        document = minidom.parseString(xmp.rstrip(b"\0"))
    except ExpatError:
        return b""
    for element in document.getElementsByTagName("*"):
        if _EMBEDDED_DATA_PROPERTY.match(f"{element.namespaceURI}{element.localName}"):
            if element.parentNode:
                element.parentNode.removeChild(element)
            continue
        for attribute in list(element.attributes.values()):
            is_declaration = attribute.namespaceURI == XMLNS_NAMESPACE
            name = f"{attribute.namespaceURI}{attribute.localName}"
            if _EMBEDDED_DATA_PROPERTY.match(attribute.value if is_declaration else name):
                element.removeAttribute(attribute.name)
    return "".join(node.toxml() for node in document.childNodes).encode()


@dataclass(frozen=True)
class BandMetadata:
    """The description of one band.

    Attributes:
        name: Band description, or "" if it has none.
        unit: Physical unit of `raw_value * scale + offset`.
        scale: Multiplier from raw to physical values.
        offset: Physical value of a raw 0.
        color_interpretation: Name of a `rasterio.enums.ColorInterp` member.
        items: GDAL metadata items, by domain.
    """

    name: str = ""
    unit: str = ""
    scale: float = 1.0
    offset: float = 0.0
    color_interpretation: str = "undefined"
    items: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Tags:
    """Metadata that describes the entire image.

    Attributes:
        exif: Values by tag number. The EXIF and GPS directories are nested dictionaries.
        xmp: Serialized XMP packet.
        iptc: Serialized IPTC records.
        dpi: Horizontal and vertical resolution, in pixels per inch.
        color_chunks: The color space as PNG chunks (cICP, sRGB, gAMA, cHRM), by chunk type.
        items: GDAL metadata items.
        fused: Whether to mark the file as an output of `fuse`.
    """

    exif: Mapping[int, Any] = field(default_factory=dict)
    xmp: bytes | None = None
    iptc: bytes | None = None
    dpi: tuple[float, float] | None = None
    color_chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    items: Mapping[str, str] = field(default_factory=dict)
    fused: bool = False

    def build_xmp(self, size: tuple[int, int]) -> bytes | None:
        """Update the XMP packet for an output with orientation 1 and no embedded media.

        Args:
            size: (height, width) of the output.

        Returns:
            The packet, or None if the image has none.
        """
        if not self.xmp:
            return None
        xmp, (height, width) = _remove_embedded_data_references(self.xmp), size
        for names, value in (
            (b"tiff:Orientation", 1),
            (b"tiff:ImageWidth|exif:PixelXDimension", width),
            (b"tiff:ImageLength|exif:PixelYDimension", height),
        ):
            xmp = re.sub(rb"""((?:%b)(?:=["']|>))\d+""" % names, rb"\g<1>%d" % value, xmp)
        return xmp


@dataclass(frozen=True, eq=False)
class Georeference:
    """The georeferencing models that a raster has. Pixel centers are at integer coordinates.

    Attributes:
        crs: Coordinate reference system, as WKT.
        matrix: 2x3 affine transform from (column, row, 1) to (x, y).
        points: Ground control points, as rows of (column, row, x, y, z).
        rpcs: Rational polynomial coefficients, as the arguments of `rasterio.rpc.RPC`.
    """

    crs: str | None = None
    matrix: np.ndarray | None = None
    points: np.ndarray | None = None
    rpcs: Mapping[str, Any] | None = None

    def compose_transform(self, matrix: np.ndarray) -> Georeference:
        """Derive the georeference of another pixel grid.

        Args:
            matrix: 2x3 or 3x3 scale and translation from the new grid's pixels to this raster's.

        Returns:
            The new grid's georeference.
        """
        scale, offset = np.diag(matrix[:2, :2]), matrix[:2, 2]
        result = self
        if self.matrix is not None:
            result = replace(result, matrix=self.matrix @ np.vstack([matrix[:2], [0, 0, 1]]))
        if self.points is not None:
            pixels = (self.points[:, :2] - offset) / scale
            result = replace(result, points=np.hstack([pixels, self.points[:, 2:]]))
        if self.rpcs is not None:
            rpcs = dict(self.rpcs)
            for axis, name in enumerate(("samp", "line")):
                rpcs[f"{name}_off"] = float((rpcs[f"{name}_off"] - offset[axis]) / scale[axis])
                rpcs[f"{name}_scale"] = float(rpcs[f"{name}_scale"] / scale[axis])
            result = replace(result, rpcs=rpcs)
        return result

    def swap_axes(self) -> Georeference:
        """Swap rows and columns.

        Returns:
            The georeference of the transposed raster.
        """
        rpcs = self.rpcs
        if rpcs is not None:
            prefixes = {"samp": "line", "line": "samp"}
            rpcs = {prefixes.get(key[:4], key[:4]) + key[4:]: value for key, value in rpcs.items()}
        return Georeference(
            self.crs,
            None if self.matrix is None else self.matrix[:, [1, 0, 2]],
            None if self.points is None else self.points[:, [1, 0, 2, 3, 4]],
            rpcs,
        )

    def with_size(self, size: tuple[int, int], new_size: tuple[int, int]) -> Georeference:
        """Derive the georeference of the same extent at another resolution.

        Args:
            size: Current (height, width).
            new_size: (height, width) after resizing.

        Returns:
            The resized raster's georeference.
        """
        return self.compose_transform(make_resize_matrix(new_size, size))
