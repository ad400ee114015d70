"""Camera RAW development, bit depth conversion, and EXIF, XMP and IPTC preservation."""

import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import IFD, Base

from keras_mmunfold.io.formats import build_stack_reader, read_image

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<rdf:Description xmp:Rating="4" tiff:Orientation="%d" exif:PixelXDimension="%d"/>'
IPTC = b"\x1c\x02\x19\x00\x06harbor"


def write_dng(path, linear_rgb, neutral=(0.5, 1, 0.7)):
    """Write linear RGB in [0, 1] as the mosaic of a 12-bit Bayer sensor with sRGB primaries."""
    rows, columns = np.indices(linear_rgb.shape[:2])
    sensor_response = linear_rgb * (0.5, 1, 0.7)
    mosaic = np.uint16(sensor_response[rows, columns, rows % 2 + columns % 2] * 4095)
    matrix = np.reshape(
        [3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.204, 1.057], (3, 3)
    )

    def encode_rationals(values):
        return [term for value in np.ravel(values) for term in (round(value * 10000), 10000)]

    tags = [
        (271, "s", 0, "Acme"),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (33434, "2I", 1, (1, 250)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50717, "H", 1, 4095),
        (50721, "2i", 9, encode_rationals(matrix * [[0.5], [1], [0.7]])),
        (50728, "2I", 3, encode_rationals(neutral)),
    ]
    tifffile.imwrite(path, mosaic, photometric="cfa", extratags=tags, metadata=None)
    return path


def decode_srgb(pixels):
    return ((pixels / 65535 + 0.055) / 1.055) ** 2.4


def test_raw_stack_frames_share_white_balance_and_gain(tmp_path):
    gray = np.full((64, 96, 3), 0.1)
    neutral_by_gain = {1: (0.45, 1, 0.8), 2: (0.5, 1, 0.7), 8: (0.6, 1, 0.6)}
    paths = [
        write_dng(tmp_path / f"{gain}.dng", gain * gray, neutral)
        for gain, neutral in neutral_by_gain.items()
    ]
    for gain, frame in zip(neutral_by_gain, map(build_stack_reader(paths), paths), strict=True):
        assert frame.pixels.dtype == np.uint16
        np.testing.assert_allclose(decode_srgb(frame.pixels[32, 48]), [0.1 * gain] * 3, rtol=0.04)


def test_raw_bracket_fuses_to_jpeg_with_exposure_tags(
    photo, run_cli, run_cli_expecting_error, tmp_path
):
    linear_rgb = (photo[:96, :128] / 255) ** 2.2
    frames = [
        write_dng(tmp_path / f"{divisor}.dng", linear_rgb / divisor, (0.5 + divisor / 20, 1, 0.7))
        for divisor in (1, 4)
    ]
    command = "fuse", *frames, "--model", "exposure", "-o", tmp_path / "out.jpg"
    assert "--bit-depth 8" in run_cli_expecting_error(*command)
    run_cli(*command, "--bit-depth", 8)
    with Image.open(tmp_path / "out.jpg") as result:
        assert np.corrcoef(np.ravel(result), photo[:96, :128].ravel())[0, 1] > 0.85
        assert result.getexif()[Base.Make] == "Acme"
        assert result.getexif().get_ifd(IFD.Exif)[Base.ExposureTime] == pytest.approx(1 / 250)


@pytest.mark.parametrize("command", ["upscale", "denoise", "fuse"])
def test_16_bit_output_matches_8_bit_with_finer_quantization(
    command, photo, save_image, run_cli, tmp_path
):
    photo = photo[:96, :128]
    first_input = save_image("a.jpg", photo[::2, ::2] if command == "upscale" else photo // 2)
    options = {"denoise": ("--sigma", 8), "fuse": ("--model", "exposure")}.get(command, ())
    arguments = command, first_input, save_image("b.jpg", photo), *options
    run_cli(*arguments, "-o", tmp_path / "8.png")
    run_cli(*arguments, "-o", tmp_path / "16.png", "--bit-depth", 16)
    output_8_bit, output_16_bit = (
        read_image(tmp_path / f"{bit_depth}.png").pixels for bit_depth in (8, 16)
    )
    assert np.abs(output_16_bit / 257 - output_8_bit).mean() < 0.6
    assert np.mean(output_16_bit % 257 != 0) > 0.8


def test_bit_depth_option_rejects_unnormalized_floats(
    low_resolution, photo, save_image, run_cli_expecting_error, tmp_path
):
    pair = save_image("kelvin.tif", low_resolution + 290), save_image("photo.png", photo)
    assert "would clip" in run_cli_expecting_error(
        "upscale", *pair, "--bit-depth", 8, "-o", tmp_path / "out.png"
    )


@pytest.fixture
def tagged_pair(photo, save_image, tmp_path):
    """A target JPEG with orientation 6, EXIF, GPS, ICC, XMP and IPTC, and its guide."""
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Make: "Acme", IFD.GPSInfo: {1: "N"}})
    exif[IFD.Exif] = {Base.ExifImageWidth: 24, Base.ExifImageHeight: 32}
    exif.update({Base.XResolution: 300, Base.YResolution: 300, Base.ResolutionUnit: 2})
    resource = b"Photoshop 3.0\x008BIM\4\4\0\0" + struct.pack(">I", len(IPTC)) + IPTC + b"\0"
    Image.fromarray(np.rot90(photo[:48:2, :64:2])).save(
        tmp_path / "target.jpg",
        exif=exif,
        icc_profile=ICC,
        xmp=XMP % (6, 24),
        extra=b"\xff\xed" + struct.pack(">H", len(resource) + 2) + resource,
    )
    return tmp_path / "target.jpg", save_image("guide.png", photo[:48, :64])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_output_preserves_xmp_and_iptc_and_updates_dimensions(
    suffix, tagged_pair, run_cli, tmp_path
):
    run_cli("upscale", *tagged_pair, "-o", output := tmp_path / f"out{suffix}")
    tags = read_image(output).tags
    assert tags.dpi == pytest.approx((600, 600))
    assert tags.iptc == (None if suffix == ".webp" else IPTC)
    with Image.open(output) as result:
        assert result.info["xmp"] == XMP % (1, 64)
        assert result.getexif().get_ifd(IFD.GPSInfo) == {1: "N"}
        capture_tags = result.getexif().get_ifd(IFD.Exif)
        assert (
            capture_tags[Base.ExifImageWidth],
            capture_tags[Base.ExifImageHeight],
        ) == result.size
        if suffix in (".jpg", ".tif"):
            assert IptcImagePlugin.getiptcinfo(result) == {(2, 25): b"harbor"}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_strip_metadata_preserves_only_icc_profile(suffix, tagged_pair, run_cli, tmp_path):
    run_cli("upscale", *tagged_pair, "-o", output := tmp_path / f"out{suffix}", "--strip-metadata")
    result = read_image(output)
    assert (result.icc, result.tags) == (ICC, type(result.tags)())
    assert not any(marker in output.read_bytes() for marker in (b"Acme", b"Rating", b"harbor"))


def test_metadata_above_jpeg_segment_limit_is_rejected(
    photo, run_cli, run_cli_expecting_error, tmp_path
):
    Image.fromarray(photo).save(path := tmp_path / "a.webp", xmp=XMP + b" " * 2**16)
    command = "denoise", path, path, "--sigma", 0, "-o", tmp_path / "out.jpg"
    assert "bytes of metadata" in run_cli_expecting_error(*command)
    run_cli(*command, "--strip-metadata")


def test_png_preserves_gamma_and_resolution(photo, save_image, run_cli, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(photo).save(tmp_path / "linear.png", pnginfo=chunks, dpi=(254, 127))
    run_cli("denoise", *[tmp_path / "linear.png"] * 2, "--sigma", 0, "-o", tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as result:
        assert (result.info["gamma"], result.info["dpi"]) == (1, (254, 127))


# EXIF entries as (tag, type, count, value), each with a type that the standard does not allow.
NONSTANDARD_TAGS = [
    (Base.XResolution, 2, 3, b"72\0\0"),
    (Base.Software, 3, 1, b"\7\0\0\0"),
    (Base.Artist, 3, 2, b"\7\0\7\0"),
    (Base.YCbCrPositioning, 4, 1, b"\0\0\1\0"),
    (Base.ResolutionUnit, 7, 4, b"inch"),
    (Base.Orientation, 2, 2, b"1\0\0\0"),
    (Base.ExposureTime, 11, 1, struct.pack("<f", -1)),
    (IFD.GPSInfo, 2, 3, b"no\0\0"),
]


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
@pytest.mark.parametrize("entry", NONSTANDARD_TAGS, ids=lambda entry: entry[0].name)
def test_nonstandard_exif_type_does_not_affect_other_tags(entry, suffix, photo, run_cli, tmp_path):
    entries = b"".join(
        struct.pack("<HHI4s", *tag) for tag in sorted([(271, 2, 4, b"Abc\0"), entry])
    )
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    Image.fromarray(photo[:32, :32]).save(tmp_path / "a.jpg", exif=exif)
    run_cli("denoise", *[tmp_path / "a.jpg"] * 2, "--sigma", 0, "-o", tmp_path / f"out{suffix}")
    with Image.open(tmp_path / f"out{suffix}") as result:
        assert result.getexif()[Base.Make] == "Abc"
