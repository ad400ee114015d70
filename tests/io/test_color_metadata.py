"""Color space tags, premultiplied alpha and gain map metadata."""

import io
import struct
import sys
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import rasterio
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from keras_mmunfold import InputError
from keras_mmunfold.io.formats import read_image, write_image

SRGB, DISPLAY_P3, BT2100_PQ = (1, 13), (12, 13), (9, 16)  # H.273 primaries and transfer.
UNSPECIFIED = (2, 2)
ORANGE = np.full((32, 32, 3), (200, 120, 60), np.uint8)
SOURCE_NAMES = ["a.heic", "a.avif", "a.png"]


def write_png(path, chunks, pixels=ORANGE):
    info = PngImagePlugin.PngInfo()
    for chunk_type, data in chunks.items():
        info.add(chunk_type, data)
    Image.fromarray(pixels).save(path, pnginfo=info)
    return path


def write_with_code_points(path, primaries, transfer):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".heic":
        nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(Image.fromarray(ORANGE)).save(path, quality=-1, chroma=444, **nclx)
    elif path.suffix == ".avif":
        imagecodecs.imwrite(path, ORANGE, primaries=primaries, transfer=transfer)
    else:
        write_png(path, {b"cICP": bytes([primaries, transfer, 0, 1])})
    return path


def read_cicp(path):
    info = imagecodecs.png_info(path.read_bytes())
    return info["primaries"], info["transfer"]


def render_srgb(path):
    """Return the first pixel as a color-managed viewer displays it."""
    with Image.open(path) as image:
        profile = io.BytesIO(image.info["icc_profile"])
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB").getpixel((0, 0))


@pytest.mark.parametrize("name", SOURCE_NAMES)
@pytest.mark.parametrize("code_points", [DISPLAY_P3, BT2100_PQ])
def test_png_output_preserves_cicp(name, code_points, run_cli, tmp_path):
    source, output = write_with_code_points(tmp_path / name, *code_points), tmp_path / "out.png"
    run_cli("denoise", source, source, "--sigma", 0, "--strip-metadata", "-o", output)
    assert read_cicp(output) == code_points


@pytest.mark.parametrize("name", SOURCE_NAMES)
@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".tif"])
def test_display_p3_is_converted_to_icc_profile(name, suffix, tmp_path):
    output = tmp_path / f"out{suffix}"
    write_image(output, read_image(write_with_code_points(tmp_path / name, *DISPLAY_P3)))
    assert render_srgb(output) == pytest.approx((213, 115, 42), abs=3)


@pytest.mark.parametrize("name", SOURCE_NAMES)
@pytest.mark.parametrize("code_points", [SRGB, UNSPECIFIED])
def test_srgb_needs_no_icc_profile(name, code_points, tmp_path):
    write_image(
        tmp_path / "out.jpg", read_image(write_with_code_points(tmp_path / name, *code_points))
    )
    assert read_image(tmp_path / "out.jpg").icc is None


@pytest.mark.parametrize("pixels", [ORANGE[..., [1, 1, 1]], ORANGE[..., 1]])
def test_png_gamma_is_converted_to_icc_profile(pixels, tmp_path):
    source = write_png(tmp_path / "linear.png", {b"gAMA": struct.pack(">I", 100_000)}, pixels)
    write_image(tmp_path / "out.tif", read_image(source))
    assert render_srgb(tmp_path / "out.tif") == pytest.approx((182, 182, 182), abs=1)


@pytest.mark.parametrize("name", SOURCE_NAMES)
def test_pq_is_written_only_as_png(name, run_cli, run_cli_expecting_error, tmp_path):
    source = write_with_code_points(tmp_path / "inputs" / name, *BT2100_PQ)
    message = run_cli_expecting_error("denoise", source, source, "-o", tmp_path / "out.tif")
    assert "PQ" in message and "write a .png" in message
    run_cli("denoise", source.parent, source.parent, "--sigma", 0, "-o", tmp_path / "results")
    assert read_cicp(tmp_path / "results" / "a.png") == BT2100_PQ


def test_colormap_output_has_no_input_color_tags(run_cli, tmp_path):
    source = write_png(tmp_path / "a.png", {b"gAMA": struct.pack(">I", 100_000)}, ORANGE[..., 0])
    guide = write_png(tmp_path / "b.png", {}, ORANGE.repeat(2, 0).repeat(2, 1))
    run_cli("upscale", source, guide, "--colormap", "turbo", "-o", tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as result:
        assert "gamma" not in result.info


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".tif", ".tiff"])
def test_premultiplied_alpha_is_converted_to_straight(suffix, tmp_path):
    straight = Image.fromarray(np.dstack([ORANGE, np.full((32, 32), 128, np.uint8)]))
    premultiplied, path = straight.convert("RGBa"), tmp_path / f"a{suffix}"
    if suffix == ".heic":
        image = pillow_heif.from_bytes("RGBa", straight.size, premultiplied.tobytes())
        image.save(path, quality=-1, chroma=444)
    elif suffix == ".avif":
        straight.save(path, quality=100, subsampling="4:4:4", alpha_premultiplied=True)
    elif suffix == ".tiff":
        tifffile.imwrite(path, np.asarray(premultiplied), extrasamples=["assocalpha"])
    else:
        options = {"count": 4, "dtype": "uint8", "photometric": "rgb", "alpha": "premultiplied"}
        transform = rasterio.Affine.scale(10, -10)
        with rasterio.open(path, "w", "GTiff", 32, 32, transform=transform, **options) as dataset:
            dataset.write(np.moveaxis(np.asarray(premultiplied), -1, 0))
    np.testing.assert_allclose(read_image(path).with_alpha(), np.asarray(straight), atol=4)


ULTRA_HDR_XMP = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
 xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"
 xmlns:GCamera="http://ns.google.com/photos/1.0/camera/" GCamera:MotionPhoto="1" GCamera:BurstID="7"
 xmlns:Container="http://ns.google.com/photos/1.0/container/"
 xmlns:Item="http://ns.google.com/photos/1.0/container/item/">
<Container:Directory><rdf:Seq><rdf:li rdf:parseType="Resource">
<Container:Item Item:Semantic="GainMap" Item:Mime="image/jpeg" Item:Length="700"/>
</rdf:li></rdf:Seq></Container:Directory></rdf:Description></rdf:RDF></x:xmpmeta>"""


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_output_xmp_does_not_reference_a_gain_map_or_video(suffix, run_cli, tmp_path):
    source, output = tmp_path / "a.jpg", tmp_path / f"out{suffix}"
    gain_map = Image.new("L", (8, 8), 128)
    Image.fromarray(ORANGE).save(
        source, "MPO", save_all=True, append_images=[gain_map], xmp=ULTRA_HDR_XMP
    )
    run_cli("denoise", source, source, "--sigma", 0, "-o", output)
    with Image.open(output) as result:
        xmp = result.info["xmp"]
    for name in (b"hdrgm", b"Container", b"GainMap", b"MotionPhoto"):
        assert name not in xmp
    assert sorted(ElementTree.fromstring(xmp)[0][0].attrib.values()) == ["4", "7"]


def test_missing_heic_decoder_error_includes_install_command(tmp_path, monkeypatch):
    source = write_with_code_points(tmp_path / "a.heic", *SRGB)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"keras-mmunfold\[heic\]"):
        read_image(source)
