"""Georeferenced rasters: output coordinates, masks, band metadata and windowed I/O."""

import tracemalloc

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC
from rasterio.transform import Affine, RPCTransformer

import keras_mmunfold as mm
from keras_mmunfold.image.raster_image import RasterImage, compute_relative_transform
from keras_mmunfold.io import gdal
from keras_mmunfold.io.conversions import concatenate_bands
from keras_mmunfold.io.formats import open_image, read_image, write_image, write_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

GUIDE_TRANSFORM = Affine(10, 0, 500000, 0, -10, 4100000)
TARGET_TRANSFORM = GUIDE_TRANSFORM @ Affine.scale(4)
NOISE = np.random.default_rng(0).integers(1, 9000, (300, 530, 2), np.uint16)


def write_dataset(path, pixels, transform=None, crs="EPSG:32633", configure=None, **options):
    """Write a raster with rasterio, and call `configure` on the dataset before closing it."""
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    options |= dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(
        path, "w", dtype=bands.dtype, crs=crs, transform=transform, **options
    ) as dataset:
        dataset.write(bands)
        if configure:
            configure(dataset)
    return path


@pytest.fixture
def run_upscale(run_cli, tmp_path):
    """A function that runs `upscale` and returns the open output dataset."""

    def run_upscale(*arguments):
        run_cli("upscale", *arguments, "-o", tmp_path / "out.tif")
        return rasterio.open(tmp_path / "out.tif")

    return run_upscale


@pytest.fixture
def guide(photo, tmp_path):
    return write_dataset(tmp_path / "photo.tif", photo, GUIDE_TRANSFORM)


@pytest.mark.parametrize(("raster_type", "angle"), [("Area", 0), ("Point", 0), ("Area", 20)])
def test_output_has_guide_transform_and_target_metadata(
    raster_type, angle, low_resolution, photo, run_upscale, tmp_path
):
    def set_metadata(dataset):
        dataset.update_tags(AREA_OR_POINT=raster_type)
        dataset.scales = [0.01]

    band, guide_transform = (
        np.int16(low_resolution * 9000),
        GUIDE_TRANSFORM @ Affine.rotation(angle),
    )
    band[5:8, 5:8] = -9999
    target = write_dataset(
        tmp_path / "band.tif",
        band,
        guide_transform @ Affine.scale(4),
        configure=set_metadata,
        nodata=-9999,
    )
    with run_upscale(
        target, write_dataset(tmp_path / "photo.tif", photo, guide_transform)
    ) as result:
        assert result.transform.almost_equals(guide_transform)
        assert (result.crs.to_epsg(), result.nodata, result.scales) == (32633, -9999, (0.01,))
        assert (result.block_shapes, result.compression.name) == ([(256, 256)], "deflate")
        values = result.read(1, masked=True)
    assert values.mask.sum() == values.mask[20:32, 20:32].sum() == 144
    assert values.min() > -500


def test_denoised_output_inherits_guide_georeference(photo, guide, save_image, run_cli, tmp_path):
    run_cli("denoise", save_image("noisy.png", photo), guide, "-o", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as result:
        assert result.transform == GUIDE_TRANSFORM
        assert result.colorinterp == (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def test_landsat_output_uses_panchromatic_grid(band, photo, run_upscale, tmp_path):
    pan_transform = Affine(15, 0, 500007.5, 0, -15, 4099992.5)
    target = write_dataset(
        tmp_path / "b5.tif", band[::2, ::2], Affine(30, 0, 500000, 0, -30, 4100000)
    )
    with run_upscale(
        target, write_dataset(tmp_path / "b8.tif", photo[:-1, :-1], pan_transform)
    ) as result:
        assert (result.transform, result.shape) == (pan_transform, (191, 255))
        assert np.abs(result.read(1) - band[:-1, :-1]).mean() < 0.006


@pytest.mark.parametrize(("left", "top"), [(6, 6), (90, 41)])
def test_output_covers_extent_intersection_on_guide_grid(
    left, top, band, low_resolution, photo, run_upscale, tmp_path
):
    shifted_transform = GUIDE_TRANSFORM @ Affine.translation(left, top)
    target = write_dataset(tmp_path / "band.tif", low_resolution[:40, :50], TARGET_TRANSFORM)
    with run_upscale(
        target, write_dataset(tmp_path / "photo.tif", photo[top:, left:], shifted_transform)
    ) as result:
        assert (result.transform, result.shape) == (shifted_transform, (160 - top, 200 - left))
        assert np.abs(result.read(1) - band[top:160, left:200]).mean() < 0.006


@pytest.mark.parametrize(
    ("transform", "crs", "message"),
    [
        (GUIDE_TRANSFORM @ Affine.translation(256, 0), "EPSG:32633", "different extents"),
        (GUIDE_TRANSFORM, "EPSG:32634", "different extents"),
        (GUIDE_TRANSFORM @ Affine.rotation(10), "EPSG:32633", "rotated"),
        (GUIDE_TRANSFORM @ Affine(1, 0, 0, 0, -1, 192), "EPSG:32633", "mirrored"),
    ],
)
def test_incompatible_georeferences_are_rejected(
    transform, crs, message, low_resolution, photo, run_cli_expecting_error, tmp_path
):
    pair = (
        write_dataset(tmp_path / "a.tif", low_resolution, TARGET_TRANSFORM),
        write_dataset(tmp_path / "b.tif", photo, transform, crs),
    )
    assert message in run_cli_expecting_error("upscale", *pair, "-o", tmp_path / "out.tif")
    assert "map coordinates" in run_cli_expecting_error(
        "upscale", *pair, "-o", tmp_path / "out.npy"
    )


def make_gcps(transform, height, width):
    corners = [(row, column) for row in (0, height) for column in (0, width)]
    return [GroundControlPoint(row, column, *transform @ (column, row)) for row, column in corners]


def test_gcps_are_validated_and_preserved(
    low_resolution, photo, run_upscale, run_cli_expecting_error, tmp_path
):
    target = write_dataset(
        tmp_path / "band.tif", low_resolution, gcps=make_gcps(TARGET_TRANSFORM, 48, 64)
    )
    disjoint_gcps = make_gcps(Affine.translation(0, 1e6) @ GUIDE_TRANSFORM, 192, 256)
    pair = target, write_dataset(tmp_path / "disjoint.tif", photo, gcps=disjoint_gcps)
    assert "different extents" in run_cli_expecting_error(
        "upscale", *pair, "-o", tmp_path / "out.tif"
    )
    overlapping_guide = write_dataset(
        tmp_path / "overlapping.tif", photo, gcps=make_gcps(GUIDE_TRANSFORM, 192, 256)
    )
    with run_upscale(target, overlapping_guide) as result:
        points, crs = result.gcps
        assert (len(points), crs.to_epsg(), result.shape) == (4, 32633, (192, 256))
    for point in points:
        assert GUIDE_TRANSFORM @ (point.col, point.row) == pytest.approx(
            (point.x, point.y), abs=1e-3
        )


def make_rpcs(height, width):
    """Return the RPCs of a nadir view of one fixed extent, at the specified image size."""
    constant_term, longitude_term, latitude_term = np.eye(20)[:3]
    return RPC(
        *(100, 500, 45, 0.01),
        *(constant_term.tolist(), (-latitude_term).tolist(), (height - 1) / 2, height / 2, 7, 0.02),
        *(constant_term.tolist(), longitude_term.tolist(), (width - 1) / 2, width / 2),
    )


def test_rpcs_register_pair_and_are_rescaled_in_output(
    low_resolution, photo, save_image, run_upscale, tmp_path
):
    target = write_dataset(tmp_path / "band.tif", low_resolution, crs=None, rpcs=make_rpcs(48, 64))
    guide = write_dataset(tmp_path / "photo.tif", photo, crs=None, rpcs=make_rpcs(192, 256))
    matrix = compute_relative_transform(open_image(target), open_image(guide))
    np.testing.assert_allclose(matrix, [[4, 0, 1.5], [0, 4, 1.5]], atol=0.01)
    with (
        run_upscale(target, save_image("unreferenced.png", photo)) as result,
        RPCTransformer(result.rpcs) as rpc,
    ):
        assert rpc.rowcol(7.01, 44.995, 100, op=np.positive) == pytest.approx((144, 192))


@pytest.mark.parametrize("name", ["band.png", "band.tif"])
def test_world_file_provides_georeference(
    name, low_resolution, photo, save_image, run_upscale, tmp_path
):
    target = save_image(name, np.uint8(low_resolution * 255))
    target.with_suffix(f".{name[-3]}{name[-1]}w").write_text("40\n0\n0\n-40\n500020\n4099980\n")
    with run_upscale(target, save_image("photo.png", photo)) as result:
        assert result.transform == GUIDE_TRANSFORM


def test_mask_is_preserved_and_excludes_masked_values(low_resolution, guide, run_upscale, tmp_path):
    band, valid_mask = np.uint16(low_resolution * 9000), np.ones(low_resolution.shape, bool)
    band[5:8, 5:8], valid_mask[5:8, 5:8] = 65000, False
    target = write_dataset(
        tmp_path / "band.tif",
        band,
        TARGET_TRANSFORM,
        configure=lambda file: file.write_mask(valid_mask),
    )
    with run_upscale(target, guide) as result:
        values = result.read(1, masked=True)
    assert values.mask.sum() == values.mask[20:32, 20:32].sum() == 144
    assert values.max() < 10000


@pytest.mark.parametrize(
    ("pixel_value", "tag_value"), [(-3.4028235e38, "-3.40282e+38"), (9.969209968e36, "9.9692e+36")]
)
def test_rounded_nodata_tag_matches_nodata_pixels(
    pixel_value, tag_value, low_resolution, guide, run_upscale, tmp_path
):
    band = low_resolution.copy()
    band[5:8, 5:8] = pixel_value
    with run_upscale(
        write_dataset(tmp_path / "band.tif", band, TARGET_TRANSFORM, nodata=float(tag_value)), guide
    ) as result:
        values = result.read(1, masked=True)
    assert values.mask.sum() == 144
    assert np.abs(values).max() < 1.1


def test_envi_band_names_and_wavelengths_are_preserved(
    low_resolution, guide, run_upscale, tmp_path
):
    cube = np.dstack([low_resolution, low_resolution / 2, 1 - low_resolution])
    write_dataset(tmp_path / "cube.dat", cube, TARGET_TRANSFORM, driver="ENVI", interleave="bil")
    with (tmp_path / "cube.hdr").open("a") as header:
        header.write("wavelength units = Nanometers\nwavelength = {700, 800, 900}\n")
    (tmp_path / "cube.dat.aux.xml").unlink(missing_ok=True)
    with run_upscale(tmp_path / "cube.hdr", guide) as result:
        assert [result.tags(index)["wavelength"] for index in result.indexes] == [
            "700",
            "800",
            "900",
        ]
        assert float(result.tags(2, "IMAGERY")["CENTRAL_WAVELENGTH_UM"]) == 0.8
        assert "900" in result.descriptions[2]
        assert ColorInterp.red not in result.colorinterp


def test_single_band_files_are_concatenated(low_resolution, photo, run_upscale, tmp_path):
    target, options = (
        np.uint16(np.dstack([low_resolution, 1 - low_resolution]) * 9000),
        {"reversible": "yes", "quality": 100},
    )
    bands = [
        write_dataset(
            tmp_path / f"B0{index + 5}.jp2", target[..., index], TARGET_TRANSFORM, **options
        )
        for index in (0, 1)
    ]
    guides = [
        write_dataset(tmp_path / f"B0{4 - index}.tif", photo[..., index], GUIDE_TRANSFORM)
        for index in range(3)
    ]
    with run_upscale(*bands, "--guide", *guides) as result:
        assert (result.descriptions, result.transform) == (("B05", "B06"), GUIDE_TRANSFORM)
    np.testing.assert_allclose(read_image(result.name).pixels, mm.upscale(target, photo), atol=1)


def test_differing_nodata_values_become_per_band_mask(tmp_path):
    paths = [
        write_dataset(
            tmp_path / f"{index}.tif", np.uint8([[1, 2, 3]]), GUIDE_TRANSFORM, nodata=index
        )
        for index in (1, 2)
    ]
    nodata_mask = concatenate_bands([open_image(path) for path in paths]).load().get_nodata_mask()
    assert nodata_mask.tolist() == [[[True, False], [False, True], [False, False]]]


def test_fourth_band_is_alpha_only_if_mostly_transparent_or_opaque(photo, tmp_path):
    rgb_nir = np.dstack([photo, photo[::-1, :, 0]])
    np.testing.assert_array_equal(
        read_image(write_dataset(tmp_path / "a.tif", rgb_nir, GUIDE_TRANSFORM)).pixels, rgb_nir
    )
    rgba = np.dstack([photo, np.uint8(photo[..., 0] > 99) * np.uint8(255)])
    np.testing.assert_array_equal(
        read_image(write_dataset(tmp_path / "b.tif", rgba, GUIDE_TRANSFORM)).alpha, rgba[..., 3:]
    )


@pytest.mark.parametrize("rows", [slice(10, 30), slice(20, 39), slice(0, 0)])
def test_sparse_mosaic_preserves_alpha(rows, photo, tmp_path):
    mosaic = np.zeros((300, 256, 4), np.uint8)
    mosaic[rows, :, :3], mosaic[rows, :, 3] = photo[rows], 255
    mosaic[rows, :, 3][-1:] = 100  # A feathered edge.
    image = read_image(write_dataset(tmp_path / "a.tif", mosaic, GUIDE_TRANSFORM))
    np.testing.assert_array_equal(image.alpha, mosaic[..., 3:])


def test_all_zero_cloud_mask_is_not_alpha(photo, tmp_path):
    rgb_and_cloud_mask = np.dstack([photo, 0 * photo[..., 0]])
    np.testing.assert_array_equal(
        read_image(write_dataset(tmp_path / "a.tif", rgb_and_cloud_mask, GUIDE_TRANSFORM)).pixels,
        rgb_and_cloud_mask,
    )


def test_masked_cog_is_read_at_full_resolution(tmp_path):
    valid_mask = NOISE[..., 0] > 900
    options = {
        "driver": "COG",
        "blocksize": 128,
        "configure": lambda file: file.write_mask(valid_mask),
    }
    image = read_image(write_dataset(tmp_path / "a.tif", NOISE, GUIDE_TRANSFORM, **options))
    np.testing.assert_array_equal(image.pixels, NOISE)
    np.testing.assert_array_equal(image.mask[..., 0], ~valid_mask)


def test_palette_is_expanded_to_rgb(tmp_path):
    def set_palette(dataset):
        dataset.write_colormap(1, {0: (0, 0, 0), 1: (9, 8, 7)})

    image = read_image(
        write_dataset(
            tmp_path / "#1 100%!.tif",
            np.uint8([[1, 0]]),
            GUIDE_TRANSFORM,
            configure=set_palette,
            nodata=0,
        )
    )
    assert image.pixels[0, 0].tolist() == [9, 8, 7]
    assert image.get_nodata_mask()[0, :, 0].tolist() == [False, True]


SLICES = st.builds(slice, st.integers(0, 300), st.integers(0, 600), st.integers(1, 70))


@given(SLICES, SLICES, st.booleans())
def test_raster_window_matches_array_slice(tmp_path, monkeypatch, rows, columns, tiled):
    monkeypatch.setattr(gdal, "_MAX_CHUNK_SAMPLES", 2**13)
    image = open_image(write_dataset(tmp_path / "a.tif", NOISE, GUIDE_TRANSFORM, tiled=tiled))
    np.testing.assert_array_equal(image.read_window(rows, columns).pixels, NOISE[rows, columns])


@given(st.integers(40, 400), st.integers(40, 400), st.randoms(use_true_random=False))
def test_write_raster_accepts_tiles_in_any_order(tmp_path, height, width, random):
    mask = np.zeros((300, 530, 1), bool)
    mask[random.randrange(300), random.randrange(530)] = True
    image = RasterImage(NOISE, mask=mask)
    windows = [
        (slice(top, min(top + height, 300)), slice(left, min(left + width, 530)))
        for top in range(0, 300, height)
        for left in range(0, 530, width)
    ]
    random.shuffle(windows)
    write_raster(
        tmp_path / "a.tif",
        image,
        image.size,
        ((window, image.read_window(*window)) for window in windows),
    )
    decoded = read_image(tmp_path / "a.tif")
    np.testing.assert_array_equal(decoded.pixels, NOISE)
    np.testing.assert_array_equal(decoded.mask, mask)


def test_streamed_output_equals_in_memory_output(low_resolution, photo, run_upscale, tmp_path):
    band, guide_pixels = np.tile(low_resolution, (2, 2)), np.tile(photo, (2, 2, 1))
    pair = (
        write_dataset(tmp_path / "a.tif", band, TARGET_TRANSFORM),
        write_dataset(tmp_path / "b.tif", guide_pixels, GUIDE_TRANSFORM, tiled=True),
    )
    with run_upscale(*pair, "--tile", 160) as result:
        np.testing.assert_array_equal(result.read(1), mm.upscale(band, guide_pixels, tile=160))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "f2", "f8"])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_nodata_round_trips_for_each_dtype(dtype, has_alpha, tmp_path):
    pixels, alpha = np.split((NOISE % 100).astype(dtype), 2, axis=-1)
    nodata = np.nan if dtype[0] == "f" else 7
    pixels[0, 0] = nodata
    image = RasterImage(pixels, alpha=alpha if has_alpha else None, nodata=nodata)
    write_image(tmp_path / "a.tif", image)
    decoded = read_image(tmp_path / "a.tif")
    np.testing.assert_array_equal(decoded.with_alpha(), image.with_alpha())
    np.testing.assert_array_equal(decoded.get_nodata_mask(), image.get_nodata_mask())


@pytest.mark.parametrize(("name", "driver"), [("a.jp2", None), ("a.img", "ENVI"), ("a.tif", None)])
def test_truncated_raster_error_includes_filename(
    name, driver, low_resolution, guide, run_cli_expecting_error, tmp_path
):
    target = write_dataset(
        tmp_path / name, np.uint16(low_resolution * 9000), TARGET_TRANSFORM, driver=driver
    )
    target.write_bytes(target.read_bytes()[:-300])
    assert f"{name} is truncated" in run_cli_expecting_error(
        "upscale", target, guide, "-o", tmp_path / "out.tif"
    )


def test_raster_above_memory_limit_supports_windowed_reads(tmp_path):
    options = {"count": 3, "dtype": "uint16", "tiled": True, "sparse_ok": True, "bigtiff": "yes"}
    rasterio.open(tmp_path / "a.tif", "w", height=40000, width=40000, **options).close()
    tracemalloc.start()
    corner = open_image(tmp_path / "a.tif").read_window(slice(-9, None), slice(-9, None))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (corner.size, peak < 2**25) == ((9, 9), True)
    with pytest.raises(ValueError, match="175 megapixels"):
        read_image(tmp_path / "a.tif")


def test_overwrite_removes_stale_overviews(low_resolution, guide, run_upscale, tmp_path):
    for name in ("out.tif", "out.tif.ovr"):
        write_dataset(tmp_path / name, low_resolution, TARGET_TRANSFORM, driver="GTiff")
    with run_upscale(
        write_dataset(tmp_path / "a.tif", low_resolution, TARGET_TRANSFORM), guide, "--overwrite"
    ) as result:
        assert result.overviews(1) == []
