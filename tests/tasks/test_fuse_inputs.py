"""`fuse` honors the labels, alpha band and color space of its frames, or raises an error."""

import dask.array as da
import numpy as np
import pytest
import rioxarray  # noqa: F401  Registers DataArray.rio.
import tifffile
import xarray as xr
from imagecodecs import cms_profile
from PIL import Image, ImageCms
from skimage import data
from test_color_metadata import BT2100_PQ, DISPLAY_P3, SRGB, write_png

import keras_mmunfold as mm
from keras_mmunfold.image.resampling import blur_image

SCENE = data.astronaut()[64:128, 160:240].clip(1, 250)
IS_LEFT = np.arange(80)[:, None] < 40
FRAMES = [np.where(mask, SCENE, blur_image(SCENE, 2)) for mask in (IS_LEFT, ~IS_LEFT)]
CLOUD_MASK = np.uint8(SCENE[..., 0] > 200)


def make_dataarray(pixels, left=500_000, pixel_size=10, crs="EPSG:32633"):
    """Return a georeferenced DataArray with rioxarray's dimension order."""
    y, x = (pixel_size * (np.arange(length) + 0.5) for length in pixels.shape[:2])
    coords = {"y": 20_000 - y, "x": left + x}
    array = xr.DataArray(np.atleast_3d(pixels), coords, ("y", "x", "band"), name="scene")
    return array.transpose("band", ...).rio.write_crs(crs)


@pytest.mark.parametrize(
    "rearrange",
    [
        list,
        lambda frames: [frame.chunk(x=30) for frame in frames],
        lambda frames: [frames[0], frames[1].transpose("x", "band", "y")],
        lambda frames: [frames[0], frames[1].isel(y=slice(None, None, -1))],
        lambda frames: xr.concat(frames, "time"),
        lambda frames: xr.concat(frames, "time").transpose(..., "time"),
    ],
    ids=["list", "dask", "transposed", "flipped", "time-first", "time-last"],
)
def test_dataarray_output_has_the_reference_labels(rearrange):
    frames = rearrange([make_dataarray(frame) for frame in FRAMES])
    expected = make_dataarray(mm.fuse(FRAMES, reference=0))
    xr.testing.assert_identical(mm.fuse(frames, reference=0), expected)


def test_flipped_reference_keeps_its_map_position():
    first, second = map(make_dataarray, FRAMES)
    second = second.isel(y=slice(None, None, -1)).rio.write_transform()
    result = mm.fuse([first, second], reference=1)
    xr.testing.assert_equal(result, make_dataarray(mm.fuse(FRAMES, reference=1)))
    assert result.rio.transform() == first.rio.transform()


def test_maps_and_aligned_frames_are_georeferenced():
    options = {"return_map": True, "return_depth": True, "return_aligned": True}
    result, *extras = mm.fuse([make_dataarray(x).rio.write_nodata(0) for x in FRAMES], **options)
    _, source_map, depth, aligned = mm.fuse(FRAMES, **options)
    expected_extras = source_map, depth, np.moveaxis(aligned, -1, 1)
    for extra, expected in zip(extras, expected_extras, strict=True):
        np.testing.assert_array_equal(extra, expected)
        assert (extra.rio.crs, extra.rio.bounds()) == (result.rio.crs, result.rio.bounds())
    assert extras[0].rio.nodata is None


@pytest.mark.parametrize("model", ["focus", "infrared"])
@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize("location", [{"left": 1_500_000}, {"crs": "EPSG:32733"}])
def test_different_extents_raise_input_error(location, align, model):
    gray = SCENE[..., 1]
    frames = [make_dataarray(gray)[0], make_dataarray(gray, **location)[0]]
    with pytest.raises(mm.InputError, match="frame 0 and frame 1 have different extents"):
        mm.fuse(frames, model, align=align)


def test_extents_are_compared_when_the_first_frame_has_no_coordinates():
    gray = SCENE[..., 1]
    with pytest.raises(mm.InputError, match="frame 1 and frame 2 have different extents"):
        mm.fuse([gray, make_dataarray(gray)[0], make_dataarray(gray, left=0)[0]])


def test_thermal_dataarray_selects_its_window_of_the_visible_image():
    thermal = np.float32(SCENE[8:56, 16:64, 0]).reshape(24, 2, 24, 2).mean(axis=(1, 3))
    thermal = make_dataarray(thermal, left=500_160, pixel_size=20)
    thermal, visible = thermal.assign_coords(y=thermal.y - 80), make_dataarray(SCENE)
    result = mm.fuse([thermal, visible], "infrared", align=False)
    expected = visible[:, 8:56, 16:64]
    xr.testing.assert_equal(result.coords.to_dataset(), expected.coords.to_dataset())
    assert (result.dims, result.dtype) == (visible.dims, visible.dtype)


@pytest.mark.parametrize("attrs", [{"_FillValue": 255}, {"valid_max": 250}])
def test_nodata_attributes_mark_pixels_that_other_frames_fill(attrs):
    frames = [frame[..., 1].copy() for frame in FRAMES]
    frames[0][10:30, 10:30] = frames[1][20:40, 20:40] = 255
    result = mm.fuse([xr.DataArray(x, dims=("y", "x"), attrs=attrs) for x in frames], "focus")
    np.testing.assert_array_equal(result, mm.fuse(frames, "focus", nodata=255))
    assert result.attrs == attrs


@pytest.mark.parametrize(
    "image",
    [
        da.from_array(SCENE),
        xr.DataArray(SCENE),
        make_dataarray(SCENE),
        make_dataarray(SCENE).transpose(..., "band"),
    ],
    ids=["dask", "unnamed", "bands-first", "bands-last"],
)
def test_single_image_raises_input_error(image):
    with pytest.raises(mm.InputError, match="one image"):
        mm.fuse(image, "focus")


@pytest.mark.parametrize("color_count", [1, 3])
@pytest.mark.parametrize(
    "band",
    [CLOUD_MASK, 0 * CLOUD_MASK, 4 + 5 * CLOUD_MASK, np.float32(CLOUD_MASK), SCENE[::-1, :, 0]],
    ids=["mask", "cloudless", "classes", "float-mask", "infrared"],
)
def test_last_band_that_is_not_alpha_raises_input_error(band, color_count):
    with pytest.raises(mm.InputError, match="last band of frame 0 is not alpha"):
        mm.fuse([np.dstack([frame[..., :color_count], band]) for frame in FRAMES], "focus")


def test_cloud_mask_in_a_tiff_stack_raises_an_error(run_cli_expecting_error, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([np.dstack([x, CLOUD_MASK]) for x in FRAMES]))
    assert "4 channels" in run_cli_expecting_error(
        "fuse", tmp_path / "a.tif", "-o", tmp_path / "out.tif"
    )


@pytest.mark.parametrize("convert", [np.uint8, np.int64, lambda x: np.float32(x / 255)])
@pytest.mark.parametrize(
    "alpha",
    [255, 77, 255 * (1 - CLOUD_MASK), np.linspace(0, 255, 80).round()],
    ids=["opaque", "uniform", "cutout", "gradient"],
)
def test_alpha_channel_is_preserved(alpha, convert):
    alpha = np.broadcast_to(alpha, SCENE.shape[:2])
    frames = [convert(np.dstack([frame, alpha])) for frame in FRAMES]
    np.testing.assert_array_equal(mm.fuse(frames, "focus")[..., 3], frames[0][..., 3])


def test_fully_transparent_frame_is_nodata():
    frames = [np.dstack([SCENE, np.full_like(CLOUD_MASK, alpha)]) for alpha in (0, 255)]
    np.testing.assert_allclose(mm.fuse(frames, "focus", align=False), frames[1], atol=1)


def write_frame(path, pixels, color_space):
    """Write a PNG. `color_space` is an ICC profile, a pair of H.273 code points, or None."""
    if isinstance(color_space, tuple):
        return write_png(path, {b"cICP": bytes([*color_space, 0, 1])}, pixels)
    Image.fromarray(pixels).save(path, icc_profile=color_space)
    return path


@pytest.fixture
def write_frames(tmp_path):
    def write_frames(color_spaces, bands=slice(None)):
        return [
            write_frame(tmp_path / f"{index}.png", FRAMES[index][..., bands], color_space)
            for index, color_space in enumerate(color_spaces)
        ]

    return write_frames


@pytest.mark.parametrize(
    ("color_spaces", "bands", "name"),
    [
        ((SRGB, BT2100_PQ), slice(None), "PQ"),
        (((9, 18), BT2100_PQ), slice(None), "HLG"),
        ((None, DISPLAY_P3), slice(None), "primaries=12"),
        ((cms_profile("srgb"), cms_profile("adobergb")), slice(None), "Adobe"),
        ((cms_profile("sgray"), cms_profile("gray", gamma=1.0)), 1, "ICC profile"),
    ],
    ids=["pq", "hlg", "p3", "adobe", "gray"],
)
def test_different_color_spaces_raise_an_error(
    color_spaces, bands, name, write_frames, run_cli_expecting_error, tmp_path
):
    message = run_cli_expecting_error(
        "fuse", *write_frames(color_spaces, bands), "-o", tmp_path / "out.png"
    )
    assert all(part in message for part in ("0.png", "1.png", "color space", name))


@pytest.mark.parametrize(
    ("color_spaces", "bands"),
    [
        ((None, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()), slice(None)),
        ((DISPLAY_P3, cms_profile("displayp3")), slice(None)),
        ((BT2100_PQ, BT2100_PQ), slice(None)),
        ((cms_profile("sgray"), cms_profile("srgb")), 1),
        ((None, b"damaged"), slice(None)),
    ],
    ids=["srgb", "p3", "pq", "gray", "damaged"],
)
def test_equivalent_color_spaces_are_fused(color_spaces, bands, write_frames, run_cli, tmp_path):
    run_cli("fuse", *write_frames(color_spaces, bands), "-o", tmp_path / "out.png")
    expected = mm.fuse([frame[..., bands] for frame in FRAMES])
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), expected)
