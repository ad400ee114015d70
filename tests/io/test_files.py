"""Decoding of each format variant, write-read round trips, and rejection of invalid files."""

import struct
import subprocess
import sys
import zlib
from functools import partial

import cv2
import h5py
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import scipy.io
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

import keras_mmunfold as mm
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.io.formats import read_image, write_image

RGB = np.random.default_rng(0).integers(256, size=(12, 17, 3), dtype=np.uint8)
RGB16 = np.random.default_rng(1).integers(65536, size=(12, 17, 3), dtype=np.uint16)
CUBE = np.random.default_rng(2).normal(size=(12, 17, 8)).astype(np.float32)
GRAY, ALPHA = RGB[..., :1], RGB[::-1, :, 1:2]
PALETTE = Image.fromarray(RGB).quantize(32)
ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def make_pillow_writer(pixels, **options):
    return lambda path: Image.fromarray(pixels.squeeze()).save(path, **options)


def write_page_per_band(path):
    for band in np.moveaxis(CUBE, -1, 0):
        tifffile.imwrite(path, band, append=True)


def make_opencv_writer(pixels):
    return lambda path: cv2.imwrite(path, pixels[..., ::-1])


def write_thumbnail_first(path):
    tifffile.imwrite(path, RGB[::4, ::4], subfiletype=1, metadata=None)
    tifffile.imwrite(path, RGB16, append=True, metadata=None)


def make_min_is_white_writer(values, bit_depth):
    """The writer packs the bits itself, because tifffile writes only whole bytes."""

    def write(path):
        rows = np.unpackbits(np.asarray(2**bit_depth - 1 - values, ">u2").view("u1"), axis=-1)
        packed = np.packbits(rows[..., 16 - bit_depth :].reshape(len(values), -1), axis=-1)
        tifffile.imwrite(path, packed, photometric="miniswhite", metadata=None)
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages[0].tags["BitsPerSample"].overwrite(bit_depth)
            file.pages[0].tags["ImageWidth"].overwrite(values.shape[1])

    return write


def write_zero_resolution(path):
    tifffile.imwrite(path, RGB)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["XResolution"].overwrite((0, 0))


def write_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["cube"], file["wavelengths"] = CUBE.T, np.ones((8, 1))
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def make_avif_writer(pixels, bit_depth):
    return lambda path: imagecodecs.imwrite(path, pixels, level=100, bitspersample=bit_depth)


COLORMAP_8_BIT = np.zeros((3, 256), np.uint16)
COLORMAP_8_BIT[:, :32] = np.reshape(PALETTE.getpalette(), (-1, 3)).T
IMAGEJ_LUT = np.uint16([np.arange(256) * 257, np.arange(256) * 99, np.zeros(256)])
FOUR_BANDS, MANY_BANDS = np.dstack([RGB16, RGB16[::-1, :, :1]]), np.tile(CUBE[:, :12], 4)
BINARY_ALPHA = np.uint8(ALPHA > 80) * np.uint8(255)
FLOAT_RGB = np.float32(RGB // 32 + 1) / 8  # Multiples of 1/8 are exact in Radiance's RGBE.
# (writer, expected pixels, expected alpha) by file name.
VARIANTS = {
    "gray.png": (make_pillow_writer(GRAY), GRAY, None),
    "gray-alpha.png": (make_pillow_writer(np.dstack([GRAY, ALPHA])), GRAY, ALPHA),
    "rgba.png": (make_pillow_writer(np.dstack([RGB, ALPHA])), RGB, ALPHA),
    "palette.png": (PALETTE.save, np.asarray(PALETTE.convert("RGB")), None),
    "gray-palette.png": (Image.fromarray(GRAY[..., 0]).convert("P").save, GRAY, None),
    "16-bit.png": (lambda path: imagecodecs.imwrite(path, RGB16), RGB16, None),
    "16-bit-gray.PNG": (make_pillow_writer(RGB16[..., :1]), RGB16[..., :1], None),
    "png-content.jpg": (make_pillow_writer(RGB, format="PNG"), RGB, None),
    "lossless.webp": (make_pillow_writer(RGB, lossless=True), RGB, None),
    "lzw.tif": (make_tiff_writer(RGB16, compression="lzw", photometric="rgb"), RGB16, None),
    "planar.tif": (
        make_tiff_writer(np.moveaxis(RGB16, -1, 0), photometric="rgb", planarconfig="separate"),
        RGB16,
        None,
    ),
    "big.tiff": (
        make_tiff_writer(RGB16, bigtiff=True, byteorder=">", photometric="rgb"),
        RGB16,
        None,
    ),
    "bands.tif": (
        make_tiff_writer(CUBE, photometric="minisblack", planarconfig="contig"),
        CUBE,
        None,
    ),
    "stack.tif": (make_tiff_writer(np.moveaxis(CUBE, -1, 0), photometric="minisblack"), CUBE, None),
    "bands-last.tif": (make_tiff_writer(CUBE, photometric="minisblack"), CUBE, None),
    "pages.tif": (write_page_per_band, CUBE, None),
    "rgba.tif": (make_pillow_writer(np.dstack([RGB, ALPHA])), RGB, ALPHA),
    "palette.tif": (PALETTE.save, np.asarray(PALETTE.convert("RGB")), None),
    "min-is-white.tif": (make_tiff_writer(~GRAY[..., 0], photometric="miniswhite"), GRAY, None),
    "four-bands.tif": (make_tiff_writer(FOUR_BANDS), FOUR_BANDS, None),
    "binary-alpha.tif": (make_tiff_writer(np.dstack([RGB, BINARY_ALPHA])), RGB, BINARY_ALPHA),
    "more-bands-than-rows.tif": (make_tiff_writer(MANY_BANDS), MANY_BANDS, None),
    "byte-palette.tif": (
        make_tiff_writer(np.asarray(PALETTE), colormap=COLORMAP_8_BIT),
        np.asarray(PALETTE.convert("RGB")),
        None,
    ),
    "imagej.tif": (make_tiff_writer(GRAY[..., 0], imagej=True, colormap=IMAGEJ_LUT), GRAY, None),
    "thumbnail-first.tif": (write_thumbnail_first, RGB16, None),
    "min-is-white-4.tif": (make_min_is_white_writer(GRAY >> 4, 4), GRAY >> 4, None),
    "min-is-white-12.tif": (
        make_min_is_white_writer(RGB16[..., :1] >> 4, 12),
        RGB16[..., :1] >> 4,
        None,
    ),
    "min-is-white-float.tif": (
        make_tiff_writer(1 - FLOAT_RGB[..., 0], photometric="miniswhite"),
        FLOAT_RGB[..., :1],
        None,
    ),
    "zero-resolution.tif": (write_zero_resolution, RGB, None),
    "big.btf": (make_tiff_writer(RGB16, bigtiff=True), RGB16, None),
    "tiff-content.png": (make_tiff_writer(RGB16), RGB16, None),
    "png-content.tif": (make_pillow_writer(RGB, format="PNG"), RGB, None),
    "16-bit.pgm": (make_opencv_writer(RGB16[..., :1]), RGB16[..., :1], None),
    "ascii.pgm": (lambda path: path.write_text("P2 2 1 255 7 9"), np.uint8([[[7], [9]]]), None),
    "16-bit.ppm": (make_opencv_writer(RGB16), RGB16, None),
    "color.pfm": (make_opencv_writer(CUBE[..., :3]), CUBE[..., :3], None),
    "radiance.hdr": (make_opencv_writer(FLOAT_RGB), FLOAT_RGB, None),
    "16-bit.jp2": (lambda path: imagecodecs.imwrite(path, RGB16), RGB16, None),
    "cube.mat": (lambda path: scipy.io.savemat(path, {"cube": CUBE, "nm": range(8)}), CUBE, None),
    "cube-73.mat": (write_matlab_73, CUBE, None),
    "lossless.avif": (make_avif_writer(RGB, 8), RGB, None),
    "cube.npy": (lambda path: np.save(path, np.asfortranarray(CUBE.astype(">f4"))), CUBE, None),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_format_variant_decodes_to_source_array(name, tmp_path):
    write, pixels, alpha = VARIANTS[name]
    write(tmp_path / name)
    image = read_image(tmp_path / name)
    np.testing.assert_array_equal(image.pixels, pixels, strict=True)
    np.testing.assert_array_equal(image.alpha, alpha)


def test_jpeg_with_tif_suffix_is_detected_by_content(tmp_path):
    for name in ("a.jpg", "a.tif"):
        make_pillow_writer(RGB, format="JPEG")(tmp_path / name)
    np.testing.assert_array_equal(
        *(read_image(tmp_path / name).pixels for name in ("a.jpg", "a.tif"))
    )


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_10_bit_samples_are_scaled_to_uint16(suffix, tmp_path):
    ramp = np.tile(np.arange(0, 1024, 8, dtype=np.uint16)[:, None] + 3, (64, 1, 3))
    if suffix == ".avif":
        make_avif_writer(ramp, 10)(tmp_path / "a.avif")
    else:
        heif = pillow_heif.from_bytes("RGB;16", (128, 64), (ramp << 6).tobytes())
        heif.save(tmp_path / "a.heic", quality=-1, chroma=444)
    np.testing.assert_allclose(read_image(tmp_path / f"a{suffix}").pixels, ramp * 64.06, atol=100)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_heic_and_avif_apply_orientation_and_preserve_metadata(suffix, photo, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Acme"})
    pillow_image, path = Image.fromarray(np.rot90(photo[:64, :96])), tmp_path / f"a{suffix}"
    encoder = pillow_heif.from_pillow(pillow_image) if suffix == ".heic" else pillow_image
    encoder.save(path, exif=exif.tobytes(), icc_profile=ICC, quality=90)
    image = read_image(path)
    assert np.abs(image.pixels - photo[:64, :96].astype(float)).mean() < 4
    assert (image.icc, image.tags.exif) == (ICC, {ExifTags.Base.Make: "Acme"})


@pytest.mark.parametrize("suffix", [".tif", ".tiff", ".npy"])
@pytest.mark.parametrize("bands_first", [False, True])
def test_band_axis_is_inferred_from_guide_shape(
    suffix, bands_first, low_resolution, photo, save_image, run_cli, tmp_path
):
    cube = low_resolution[:12, :16, None] * np.linspace(0.5, 1, 14, dtype=np.float32)
    write_without_metadata = partial(tifffile.imwrite, metadata=None)
    write = {".npy": np.save, ".tif": tifffile.imwrite, ".tiff": write_without_metadata}[suffix]
    write(tmp_path / f"cube{suffix}", np.moveaxis(cube, -1, 0) if bands_first else cube)
    guide = save_image("photo.png", photo[:48, :64])
    run_cli("upscale", tmp_path / f"cube{suffix}", guide, "-o", tmp_path / "out.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npy"), mm.upscale(cube, photo[:48, :64]), atol=1e-4
    )


def test_ambiguous_band_axis_is_rejected(photo, save_image, run_cli_expecting_error, tmp_path):
    tifffile.imwrite(tmp_path / "cube.tif", np.ones((16, 16, 16), np.float32))
    pair = tmp_path / "cube.tif", save_image("photo.png", photo[:64, :64])
    assert "first or its last axis" in run_cli_expecting_error(
        "upscale", *pair, "-o", tmp_path / "out.tif"
    )


def test_unsupported_format_and_multi_image_mat_raise_specific_errors(tmp_path):
    make_pillow_writer(RGB)(tmp_path / "a.qoi")
    with pytest.raises(ValueError, match=r"a\.qoi is in an unsupported format"):
        read_image(tmp_path / "a.qoi")
    scipy.io.savemat(tmp_path / "a.mat", {"hsi": CUBE, "rgb": RGB})
    with pytest.raises(ValueError, match=r"several images \(hsi, rgb\)"):
        read_image(tmp_path / "a.mat")


def test_read_neither_emits_nor_disables_decompression_bomb_warning(save_image):
    script = (
        "import sys, warnings; from PIL import Image; Image.MAX_IMAGE_PIXELS = 150\n"
        "from keras_mmunfold.io.formats import read_image\n"
        "read_image(sys.argv[1]); print('read', file=sys.stderr); Image.open(sys.argv[1])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, save_image("a.png", RGB)], capture_output=True
    )
    assert process.stderr.startswith(b"read") and b"DecompressionBombWarning" in process.stderr


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".npy"])
def test_mask_round_trips_through_format_nodata_encoding(suffix, tmp_path):
    pixels, mask = np.float32(RGB) if suffix == ".npy" else RGB, ALPHA < 80
    write_image(tmp_path / f"out{suffix}", RasterImage(pixels, mask=mask))
    decoded = read_image(tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(decoded.get_nodata_mask(), mask.repeat(3, axis=-1))
    np.testing.assert_array_equal(decoded.pixels[~mask[..., 0]], pixels[~mask[..., 0]])
    with pytest.raises(ValueError, match="cannot hold a mask"):
        write_image(tmp_path / "out.jpg", RasterImage(RGB, mask=mask))


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.one_of(
        st.tuples(st.just(".png"), st.sampled_from(["u1", "u2"]), st.sampled_from([1, 3])),
        st.tuples(st.just(".webp"), st.just("u1"), st.just(3)),
        st.tuples(
            st.just(".tif"), st.sampled_from(["u1", "u2", "i2", "f4", "f8"]), st.integers(1, 6)
        ),
    ),
    st.booleans(),
)
def test_write_read_round_trip_is_lossless(tmp_path, height, width, output_format, has_alpha):
    suffix, dtype, band_count = output_format
    samples = (
        np.random.default_rng(0).uniform(0, 250, (height, width, band_count + 1)).astype(dtype)
    )
    image = RasterImage(samples[..., 1:], alpha=samples[..., :1] if has_alpha else None)
    write_image(tmp_path / f"out{suffix}", image)
    decoded = read_image(tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(decoded.pixels, image.pixels, strict=True)
    np.testing.assert_array_equal(decoded.alpha, image.alpha)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_orientation_is_applied(orientation, suffix, tmp_path):
    image = Image.fromarray(RGB)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / f"oriented{suffix}", exif=image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_image(tmp_path / f"oriented{suffix}").pixels, expected)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_oriented_input_preserves_icc_profile_and_exif(
    suffix, photo, save_image, run_cli, tmp_path
):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Acme"})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 6400}
    Image.fromarray(np.rot90(photo)).save(tmp_path / "noisy.jpg", exif=exif, icc_profile=ICC)
    output = tmp_path / f"out{suffix}"
    run_cli("denoise", tmp_path / "noisy.jpg", save_image("flash.png", photo), "-o", output)
    with Image.open(output) as result:
        tags = dict(result.getexif()) | result.getexif().get_ifd(ExifTags.IFD.Exif)
        assert result.info["icc_profile"] == ICC
        assert np.abs(np.asarray(result, float) - photo).mean() < 6
    assert (tags[ExifTags.Base.Make], tags[ExifTags.Base.ISOSpeedRatings]) == ("Acme", 6400)
    assert tags.get(ExifTags.Base.Orientation, 1) == 1


def test_output_preserves_uint16_and_alpha(low_resolution, photo, save_image, run_cli, tmp_path):
    target = np.uint16(np.dstack([low_resolution, low_resolution / 2, 1 - low_resolution]) * 60000)
    alpha = np.full((48, 64, 1), 40000, np.uint16)
    imagecodecs.imwrite(tmp_path / "16-bit.png", np.dstack([target, alpha]))
    run_cli(
        "upscale",
        tmp_path / "16-bit.png",
        save_image("photo.png", photo),
        "-o",
        tmp_path / "out.png",
    )
    result = read_image(tmp_path / "out.png")
    np.testing.assert_array_equal(result.pixels, mm.upscale(target, photo), strict=True)
    assert (result.alpha == 40000).all()


@pytest.mark.parametrize(
    ("pixels", "suffix", "message"),
    [
        (RGB16, ".jpg", "uint16"),
        (CUBE[..., :1], ".png", "float32"),
        (RGB[..., :2], ".png", "2-band"),
    ],
)
def test_unsupported_dtype_or_band_count_is_rejected_before_writing(
    pixels, suffix, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        write_image(tmp_path / f"out{suffix}", RasterImage(pixels))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".npy"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.6])
def test_truncated_file_error_includes_filename(suffix, fraction, photo, save_image):
    path = save_image(f"truncated{suffix}", photo)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"truncated\{suffix} is (empty|truncated)"):
        read_image(path)


@pytest.mark.parametrize("size", [13300, 60000])
def test_pixel_limit_is_checked_from_header(size, save_image):
    path = save_image("huge.png", GRAY)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(ValueError, match="175 megapixels"):
        read_image(path)


def test_band_limit_is_enforced(tmp_path):
    make_tiff_writer(
        np.zeros((2, 2, 1100), np.uint8), photometric="minisblack", planarconfig="contig"
    )(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="1100 bands"):
        read_image(tmp_path / "a.tif")


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(ValueError, match=r"objects\.npy"):
        read_image(tmp_path / "objects.npy")


def test_npy_and_heic_do_not_import_unrelated_decoders(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(tmp_path / "a.heic")
    script = (
        "import sys; from keras_mmunfold.io.formats import read_image, write_image\n"
        "write_image('a.npy', read_image('a.heic')); read_image('a.npy')\n"
        "print(sorted({'h5py', 'rawpy', 'scipy'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == "[]"
