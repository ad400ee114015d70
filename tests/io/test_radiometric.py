"""FLIR radiometric JPEGs, and the colormap rendering of measurements."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

import keras_mmunfold as mm
from keras_mmunfold.image.metadata import BandMetadata
from keras_mmunfold.image.raster_image import RasterImage, compute_relative_transform
from keras_mmunfold.io.camera import read_radiometric
from keras_mmunfold.io.formats import read_image
from keras_mmunfold.visualization import compute_ticks, render_colormap

R1, B, R2, OFFSET = 17000.0, 1430.0, 0.05, -300  # The constants of Planck's law for one camera.
THERMAL_WINDOW = slice(16, 144), slice(52, 220)  # The thermal field of view, in photo pixels.


def prepend_image_header(size, data):
    return struct.pack("<HHH26x", 2, size[1], size[0]) + data


def write_flir_jpeg(
    path, celsius, photo, orientation=1, make="FLIR Systems AB", photo_format="JPEG"
):
    """Write a JPEG with FLIR records, in the layout that ExifTool documents."""
    camera_info = bytearray(900)
    struct.pack_into("<6f4xf", camera_info, 32, 1, 0, 293, 293, 293, 1, 0.5)
    struct.pack_into("<3f12x5f", camera_info, 88, R1, B, 1, 0.0066, 0.0126, -0.0023, -0.0067, 1.9)
    struct.pack_into("<if", camera_info, 776, OFFSET, R2)
    counts = R1 / R2 / np.expm1(B / (celsius + 273.15)) - OFFSET
    records = {
        1: prepend_image_header(celsius.shape, np.rint(counts).astype("<u2").tobytes()),
        32: camera_info,
    }
    records[42] = struct.pack("<f6h", 256 / 168, 8, -16, 0, 0, 0, 0)
    if photo is not None:
        image = Image.fromarray(photo)
        if photo_format != "JPEG":
            image = Image.frombytes("RGB", image.size, image.convert("YCbCr").tobytes())
        encoded = io.BytesIO(image.tobytes() if photo_format == "DAT" else b"")
        if photo_format != "DAT":
            image.save(encoded, photo_format, quality=90)
        records[14] = prepend_image_header(photo.shape, encoded.getvalue())
    content, offset = b"FFF\0" + struct.pack(">16x3I32x", 100, 64, len(records) + 2), 64 + 32 * 6
    for record_type, data in records.items():
        content += struct.pack(">H10xII12x", record_type, offset, len(data))
        offset += len(data)
    content = b"FLIR\0\1\0\0" + content.ljust(64 + 32 * 6, b"\0") + b"".join(records.values())
    exif = Image.Exif()
    exif.update({Base.Make: make, Base.Orientation: orientation})
    segment = b"\xff\xe1" + struct.pack(">H", len(content) + 2) + content
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(path, exif=exif, extra=segment)
    return path


@pytest.fixture
def celsius(band):
    return 15 + 20 * band[THERMAL_WINDOW].reshape(32, 4, 42, 4).mean(axis=(1, 3))


def test_temperatures_are_registered_by_camera_metadata(celsius, photo, tmp_path):
    target, guide = read_radiometric(write_flir_jpeg(tmp_path / "a.jpg", celsius, photo))
    np.testing.assert_allclose(target.pixels[..., 0], celsius, atol=0.03)
    np.testing.assert_allclose(
        compute_relative_transform(target, guide), [[4, 0, 53.5], [0, 4, 17.5]], atol=1e-3
    )


def test_guide_transform_accounts_for_orientation(celsius, photo, tmp_path):
    pair = read_radiometric(write_flir_jpeg(tmp_path / "a.jpg", celsius, photo, orientation=6))
    np.testing.assert_allclose(
        compute_relative_transform(*pair), [[4, 0, 49.5], [0, 4, 53.5]], atol=1e-3
    )


def test_file_and_directory_inputs_produce_degrees_celsius(celsius, band, photo, run_cli, tmp_path):
    path = write_flir_jpeg(tmp_path / "targets" / "a.jpg", celsius, photo)
    run_cli("upscale", path, "-o", tmp_path / "single.tif")
    result = read_image(tmp_path / "single.tif")
    assert (result.size, result.bands[0].unit) == ((128, 168), "°C")
    assert result.tags.exif[Base.Make] == "FLIR Systems AB"
    assert np.abs(result.pixels[..., 0] - (15 + 20 * band[THERMAL_WINDOW])).mean() < 0.3
    run_cli("upscale", path.parent, "-o", tmp_path / "batch")
    np.testing.assert_array_equal(read_image(tmp_path / "batch" / "a.tif").pixels, result.pixels)
    run_cli("upscale", path.parent, "-o", tmp_path / "batch", "--colormap", "inferno")
    assert read_image(tmp_path / "batch" / "a.png").pixels.shape[::2] == (128, 3)


def test_explicit_guide_upscales_the_temperatures(
    celsius, band, photo, save_image, run_cli, tmp_path
):
    path = write_flir_jpeg(tmp_path / "targets" / "a.jpg", celsius, None)
    guide = save_image("guides/a.png", photo[THERMAL_WINDOW])
    run_cli("upscale", path, guide, "-o", tmp_path / "single.tif")
    result = read_image(tmp_path / "single.tif")
    assert np.abs(result.pixels[..., 0] - (15 + 20 * band[THERMAL_WINDOW])).mean() < 0.3
    assert result.bands[0].unit == "°C"
    run_cli("upscale", path.parent, guide.parent, "-o", tmp_path / "batch")
    np.testing.assert_array_equal(read_image(tmp_path / "batch" / "a.tif").pixels, result.pixels)


def test_explicit_photo_is_fused_with_the_temperatures(
    celsius, photo, save_image, run_cli, tmp_path
):
    path = write_flir_jpeg(tmp_path / "a.jpg", celsius, photo)
    guide = save_image("photo.png", photo[THERMAL_WINDOW])
    run_cli("fuse", path, guide, "--model", "infrared", "-o", tmp_path / "out.png")
    expected = mm.fuse([read_radiometric(path)[0].pixels, photo[THERMAL_WINDOW]], "infrared")
    np.testing.assert_array_equal(read_image(tmp_path / "out.png").pixels, expected)


def test_unusable_single_input_raises_specific_error(
    celsius, photo, save_image, run_cli_expecting_error, tmp_path, monkeypatch
):
    exif, output_option = Image.Exif(), ("-o", tmp_path / "out.tif")
    exif[Base.Make] = "DJI"
    Image.fromarray(photo).save(tmp_path / "drone.jpg", exif=exif)
    assert "unsupported vendor (DJI)" in run_cli_expecting_error(
        "upscale", tmp_path / "drone.jpg", *output_option
    )
    assert "no temperatures" in run_cli_expecting_error(
        "upscale", save_image("ordinary.jpg", photo), *output_option
    )
    assert "pass a guide image" in run_cli_expecting_error(
        "upscale", save_image("ordinary.png", photo), *output_option
    )
    without_photo = write_flir_jpeg(tmp_path / "no-photo.jpg", celsius, None)
    assert "no photo" in run_cli_expecting_error("upscale", without_photo, *output_option)
    monkeypatch.setitem(sys.modules, "flyr", None)
    assert "[thermal]" in run_cli_expecting_error("upscale", without_photo, *output_option)


def test_embedded_png_is_converted_from_ycbcr(celsius, photo, tmp_path):
    photo = photo[:64, :96]  # The PNG must fit into one JPEG segment.
    _, guide = read_radiometric(
        write_flir_jpeg(tmp_path / "a.jpg", celsius, photo, photo_format="PNG")
    )
    np.testing.assert_allclose(guide.pixels, photo, atol=3)


def test_real_ycbcr_photo_is_converted_to_rgb(real_data):
    _, guide = read_radiometric(real_data / "cameras/flir-jpeg/b60.jpg")
    red, green, blue = guide.pixels[:60, :60].mean(axis=(0, 1))
    assert red + 20 < green < blue - 20


def test_undecodable_embedded_photo_is_not_reported_as_missing(
    celsius, photo, run_cli_expecting_error, tmp_path
):
    path = write_flir_jpeg(tmp_path / "a.jpg", celsius, photo[:64, :96], photo_format="DAT")
    assert "cannot decode" in run_cli_expecting_error("upscale", path, "-o", tmp_path / "out.tif")


def test_flir_records_are_read_regardless_of_make_tag(celsius, photo, tmp_path):
    target, _ = read_radiometric(write_flir_jpeg(tmp_path / "a.jpg", celsius, photo, make="DJI"))
    np.testing.assert_allclose(target.pixels[..., 0], celsius, atol=0.03)


def test_unparsable_flir_records_raise_specific_error(celsius, run_cli_expecting_error, tmp_path):
    path = write_flir_jpeg(tmp_path / "a.jpg", celsius, None, make="DJI")
    declared, truncated = (struct.pack(">3I", 100, 64, entry_count) for entry_count in (5, 2))
    path.write_bytes(path.read_bytes().replace(declared, truncated))
    message = run_cli_expecting_error("upscale", path, "-o", tmp_path / "out.tif")
    assert "FLIR records that flyr cannot parse" in message and "TIFF" in message


def test_upscale_preserves_mean_temperature_of_real_file(real_data, run_cli, tmp_path):
    run_cli("upscale", real_data / "cameras/flir-jpeg/flir_example.jpg", "-o", tmp_path / "out.tif")
    assert read_image(tmp_path / "out.tif").pixels.mean() == pytest.approx(29.12, abs=0.15)


def test_colorbar_labels_align_with_their_colors(monkeypatch):
    labels = {}
    monkeypatch.setattr(
        "PIL.ImageDraw.ImageDraw.text",
        lambda _, position, text, *__: labels.update({text: position[1]}),
    )
    pixels = np.tile(np.arange(401, dtype=np.uint16), (400, 1))[..., None]
    image = RasterImage(pixels, nodata=0, bands=(BandMetadata(unit="m", scale=0.01),))
    rendered = render_colormap(image, "viridis").pixels.astype(int)
    assert list(labels)[:3] == ["m", "0.5", "1.0"]
    for label in ("1.0", "3.5"):
        assert (
            np.abs(rendered[labels[label], 401 + 18] - rendered[0, int(100 * float(label))]).max()
            <= 4
        )
    assert rendered[0, 0].tolist() == [128] * 3


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [(-0.011, 0.021, "-0.01 0.00 0.01 0.02"), (480, 3900, "1000 2000 3000"), (0.5, 4.4, "1 2 3 4")],
)
def test_colorbar_ticks_are_round_numbers(low, high, labels):
    assert list(compute_ticks(low, high, 4)) == labels.split()


def test_colormap_renders_depth_nodata_as_gray(
    low_resolution, photo, save_image, run_cli, tmp_path
):
    depth = np.uint16(1000 + 500 * low_resolution)
    depth[8:16, 8:16] = 0
    pair = save_image("depth.png", depth), save_image("photo.png", photo)
    run_cli("upscale", *pair, "--model", "depth", "--colormap", "turbo", "-o", tmp_path / "out.png")
    assert (read_image(tmp_path / "out.png").pixels[36:60, 36:60] == 128).all()


def test_colormap_rejects_multiband_input(pair, run_cli_expecting_error, tmp_path):
    options = "--colormap", "turbo", "-o", tmp_path / "out.png"
    assert "only one" in run_cli_expecting_error("upscale", pair[1], pair[1], *options)
