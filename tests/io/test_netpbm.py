"""PBM, PGM, PPM and PFM files are read as their stored sample values."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_mmunfold import InputError
from keras_mmunfold.io.formats import read_image


@pytest.mark.parametrize("scale", ["-0.003922", "-1", "-2.5e1", "0.003922"])
@pytest.mark.parametrize("band_count", [1, 3])
def test_pfm_scale_selects_only_the_byte_order(scale, band_count, tmp_path):
    expected = np.random.default_rng(0).uniform(1, 200, (5, 7, band_count)).astype(np.float32)
    expected[0, 0] = np.inf
    expected.view(np.uint8)[-1, 0, 0] = ord("\n")  # The first byte after the header.
    content = cv2.imencode(".pfm", expected[..., ::-1])[1].tobytes()
    magic, size, _, raster = content.split(b"\n", 3)
    if float(scale) > 0:
        raster = np.frombuffer(raster, "<f4").astype(">f4").tobytes()
    (path := tmp_path / "disp0.pfm").write_bytes(b"\n".join([magic, size, scale.encode(), raster]))
    np.testing.assert_array_equal(read_image(path).pixels, expected, strict=True)


@pytest.mark.parametrize("maxval", [1, 100, 255, 256, 4095, 65535])
@given(band_count=st.sampled_from([1, 3]), newline=st.sampled_from(["\n", "\r\n"]))
def test_ascii_and_binary_samples_are_not_rescaled(maxval, band_count, newline, tmp_path):
    dtype = np.dtype(np.uint8 if maxval < 256 else np.uint16)
    expected = np.random.default_rng(0).integers(maxval + 1, size=(5, 7, band_count), dtype=dtype)
    header = newline.join(["P%d", "# Created by GIMP", "7 5", str(maxval), ""])
    text_path, binary_path = tmp_path / "text.pnm", tmp_path / "binary.pnm"
    text_header = (header % (2 + band_count // 3)).strip()
    np.savetxt(
        text_path, expected.reshape(5, -1), "%d", newline=newline, header=text_header, comments=""
    )
    raster = expected.astype(dtype.newbyteorder(">")).tobytes()
    binary_path.write_bytes((header % (5 + band_count // 3)).encode() + raster)
    for path in (text_path, binary_path):
        np.testing.assert_array_equal(read_image(path).pixels, expected, strict=True)


def test_ascii_and_binary_pbm_decode_to_0_and_255(tmp_path):
    expected = np.uint8([[255, 0, 255], [0, 0, 255]])
    Image.fromarray(expected > 0).save(tmp_path / "binary.pbm")
    (tmp_path / "text.pbm").write_text("P1\n3 2\n010\n110")
    for name in ("binary.pbm", "text.pbm"):
        np.testing.assert_array_equal(read_image(tmp_path / name).pixels[..., 0], expected)


@pytest.mark.parametrize(
    ("samples", "message"),
    [("50 300", "maxval 100"), ("50.5 7", "'50.5'"), ("50 -7", "'-7'"), ("1 2 3", "3 samples")],
)
def test_ascii_samples_that_contradict_the_header_are_rejected(samples, message, tmp_path):
    (tmp_path / "a.pgm").write_text(f"P2\n2 1\n100\n{samples}\n")
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.pgm")
