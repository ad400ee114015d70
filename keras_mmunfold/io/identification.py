"""Identifies an image file: its format, its suffix and the GDAL sidecar files that belong to it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_mmunfold.errors import InputError

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos"),
    *(".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srw", ".x3f"),
)
# Read-only formats that PNG can replace without loss.
PNG_COMPATIBLE_SUFFIXES = (".bmp", ".pbm", ".pgm", ".ppm", ".pnm")
# Formats that often accompany an image of the same stem, as its original, header or metadata.
COMPANION_SUFFIXES = (*_RAW_SUFFIXES, ".heic", ".heif", ".hif", ".hdr", ".mat", ".vrt")
# The suffixes that count as images when a directory is listed.
IMAGE_SUFFIXES = (
    *(*TIFF_SUFFIXES, *JPEG_SUFFIXES, *PNG_COMPATIBLE_SUFFIXES, *COMPANION_SUFFIXES),
    *(".png", ".webp", ".avif", ".npy", ".pfm", ".jp2", ".j2k", ".ntf", ".nc"),
    *(".img", ".bil", ".bip", ".bsq"),
)

# Magic numbers by format name. The formats that Pillow reads use the names of its plugins.
_FORMAT_SIGNATURES = {
    "Png": rb"\x89PNG\r\n",
    "Jpeg": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "Bmp": rb"BM....\0{4}",
    "Avif": rb"....ftyp(.{4}){0,8}avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "NumPy": rb"\x93NUMPY",
    "MATLAB": rb"MATLAB \d\.\d MAT-file",
    "Netpbm": rb"P[1-6fF]\s+[#\d]",
    "Radiance": rb"#\?(RADIANCE|RGBE)",
}

# The output formats for which GDAL reads sidecars.
_GDAL_OUTPUT_SUFFIXES = (*TIFF_SUFFIXES, *JPEG_SUFFIXES, ".png", ".webp")
# Sidecar suffixes that are appended to the image's full name, so they identify one image.
_NAME_SUFFIXES = (
    *(".aux.xml", ".aux", ".rrd"),
    *(base + nested for base in (".ovr", ".msk") for nested in ("", ".ovr", ".aux.xml")),
)
# Sidecar suffixes that are appended to the image's stem, so any image with that stem may own them.
_GEOREFERENCE_SUFFIXES = (".tab", ".rpb", ".rpc", "_rpc.txt")
_STEM_SUFFIXES = (*_GEOREFERENCE_SUFFIXES, ".aux", ".rrd")
# Unrelated formats use these suffixes too, so a sidecar's content must match its signature.
_SIDECAR_SIGNATURES = {
    ".tab": rb'(?is)\s*!table.*type\s+"raster"',
    ".aux": rb"EHFA_HEADER_TAG",
    ".rrd": rb"EHFA_HEADER_TAG",
    ".rpc": rb"(?s).*LINE_OFF",
}
_WORLD_FILE_NUMBER = re.compile(rb"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def detect_format(path: Path) -> str:
    """Detect a file's format from its magic number. Only camera RAW is detected by suffix.

    Args:
        path: An existing file.

    Returns:
        A key of `_FORMAT_SIGNATURES`, "RAW", or "GDAL" for any other file.
    """
    with path.open("rb") as file:
        header = file.read(64)
    matches = (
        name
        for name, signature in _FORMAT_SIGNATURES.items()
        if re.match(signature, header, re.DOTALL)
    )
    file_format = next(matches, "GDAL")
    is_raw = file_format in ("TIFF", "GDAL") and path.suffix.lower() in _RAW_SUFFIXES
    return "RAW" if is_raw else file_format


@contextmanager
def translate_decoder_errors(path: Path) -> Iterator[None]:
    """Convert decoder exceptions to an `InputError` that names the file.

    Args:
        path: The file that the `with` block decodes.

    Yields:
        None, once `path` is known to be a nonempty file.

    Raises:
        InputError: If `path` is a directory or is empty, or if the block raises anything but
            `PermissionError` or `MemoryError`.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, not an image")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        yield
    except InputError, PermissionError, MemoryError:
        raise
    except Exception as error:  # The decoders have no common exception type.
        raise InputError(f"{path} is truncated, damaged or not an image: {error}") from error


def _find_siblings(path: Path, prefix: str, suffixes: Iterable[str]) -> list[Path]:
    """Return the existing siblings of `path` named `prefix` plus a lower- or upper-case suffix."""
    names = (prefix + cased for suffix in suffixes for cased in (suffix, suffix.upper()))
    return [sibling for sibling in map(path.with_name, names) if sibling.is_file()]


def _get_world_file_suffixes(path: Path) -> tuple[str, ...]:
    """Return the world file suffixes for `path`, in GDAL's search order."""
    suffix = path.suffix.lower()
    jpeg_suffixes = (".jpw",) if suffix in JPEG_SUFFIXES else ()
    return f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", *jpeg_suffixes, ".wld"


def has_sidecar(path: Path) -> bool:
    """Check for a sidecar that may provide a georeference, a mask or band metadata.

    Args:
        path: The image file.

    Returns:
        Whether such a file exists. Its content is not read.
    """
    return bool(
        _find_siblings(path, path.stem, (*_get_world_file_suffixes(path), *_GEOREFERENCE_SUFFIXES))
        or _find_siblings(path, path.name, (".aux.xml", ".msk"))
    )


def check_world_file(path: Path) -> None:
    """Reject a malformed world file, which GDAL would ignore or misread silently.

    Args:
        path: The image file, which need not have a world file.

    Raises:
        InputError: If the first six nonblank lines of its world file are not ASCII numbers.
    """
    for world_file in _find_siblings(path, path.stem, _get_world_file_suffixes(path))[:1]:
        lines = [line for line in map(bytes.strip, world_file.read_bytes().splitlines()) if line]
        invalid = [line for line in lines[:6] if not _WORLD_FILE_NUMBER.fullmatch(line)]
        if invalid or len(lines) < 6:
            cause = f"the line {repr(invalid[0][:40])[1:]}" if invalid else f"{len(lines)} lines"
            raise InputError(
                f"{world_file} has {cause}; a world file must be six numbers, one per line, "
                "in ASCII without a byte order mark"
            )


def _has_sidecar_signature(path: Path) -> bool:
    if (signature := _SIDECAR_SIGNATURES.get(path.suffix.lower())) is None:
        return True
    with path.open("rb") as file:
        return bool(re.match(signature, file.read(4096)))


def _find_stem_sidecars(path: Path) -> list[Path]:
    return _find_siblings(path, path.stem, (*_get_world_file_suffixes(path), *_STEM_SUFFIXES))


def find_owned_sidecars(path: Path) -> list[Path]:
    """Find the sidecars that become stale when an output file is replaced.

    Args:
        path: The output file, which need not exist.

    Returns:
        The sidecars that describe `path` and cannot belong to another file in its directory.
    """
    if path.suffix.lower() not in _GDAL_OUTPUT_SUFFIXES:
        return []
    sidecars = _find_siblings(path, path.name, _NAME_SUFFIXES)
    if candidates := _find_stem_sidecars(path):
        sidecar_names = {file.name.casefold() for file in (*candidates, *sidecars)}
        shared_names = {
            sidecar.name.casefold()
            for sibling in path.parent.iterdir()
            if sibling.stem.casefold() == path.stem.casefold()
            and sibling.name.casefold() not in sidecar_names
            and sibling.suffix.lower() != ".prj"
            and sibling.is_file()
            and sibling.name != path.name
            for sidecar in _find_stem_sidecars(sibling)
        }
        sidecars += [file for file in candidates if file.name.casefold() not in shared_names]
    return list(filter(_has_sidecar_signature, sidecars))
