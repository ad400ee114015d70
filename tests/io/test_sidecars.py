"""GDAL sidecar files and raster metadata, on reading and on overwriting."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.ExifTags import Base
from rasterio.transform import Affine, get_transformer
from test_rasters import GUIDE_TRANSFORM, TARGET_TRANSFORM, make_gcps, make_rpcs, write_dataset

from keras_mmunfold import InputError
from keras_mmunfold.io.formats import open_image, read_image, write_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

GRAY = np.random.default_rng(0).integers(1, 256, (12, 17), np.uint8)
GUIDE_WORLD_FILE = "10\n0\n0\n-10\n500005\n4099995\n"
TARGET_WORLD_FILE = "40\n0\n0\n-40\n500020\n4099980\n"


def write_statistics(path):
    """Create the .aux.xml that GIS software writes when it displays a file."""
    with rasterio.open(path) as dataset:
        dataset.stats()
    assert path.with_name(f"{path.name}.aux.xml").is_file()


def write_oriented(path, pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[Base.Orientation] = orientation
    options = {"quality": 100} if path.suffix == ".jpg" else {}
    image.save(path, exif=image.getexif(), **options)
    return np.asarray(ImageOps.exif_transpose(image))


def set_scale(dataset):
    dataset.scales, dataset.offsets, dataset.units = [0.5], [-10], ["K"]


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_georeferenced_png_and_jpeg_preserve_mask_and_scale(
    name, low_resolution, photo, save_image, run_cli, tmp_path
):
    valid_mask = np.ones(low_resolution.shape, bool)
    valid_mask[5:8, 5:8] = False

    def set_scale_and_mask(dataset):
        set_scale(dataset)
        dataset.write_mask(valid_mask)

    source = write_dataset(
        tmp_path / "source.tif",
        np.uint8(low_resolution * 255),
        TARGET_TRANSFORM,
        configure=set_scale_and_mask,
    )
    rasterio.shutil.copy(source, tmp_path / name)
    run_cli("upscale", tmp_path / name, save_image("photo.png", photo), "-o", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as result:
        assert (result.transform, result.scales, result.offsets) == (
            GUIDE_TRANSFORM,
            (0.5,),
            (-10,),
        )
        np.testing.assert_array_equal(
            result.read_masks(1) > 0, valid_mask.repeat(4, 0).repeat(4, 1)
        )
        assert not any(key.startswith("EXIF_") for key in result.tags())


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_georeferenced_png_and_jpeg_preserve_nodata(name, tmp_path):
    pixels = np.uint8([[0, 200]]).repeat(8, 0).repeat(8, 1)
    rasterio.shutil.copy(
        write_dataset(tmp_path / "b.tif", pixels, GUIDE_TRANSFORM, nodata=0), tmp_path / name
    )
    np.testing.assert_array_equal(
        read_image(tmp_path / name).get_nodata_mask()[..., 0], pixels == 0
    )


def test_batch_writes_geotiff_only_for_georeferenced_inputs(photo, save_image, run_cli, tmp_path):
    write_statistics(unreferenced := save_image("inputs/unreferenced.png", photo[:32, :32]))
    rasterio.shutil.copy(
        write_dataset(tmp_path / "a.tif", GRAY, GUIDE_TRANSFORM), unreferenced.with_name("map.png")
    )
    run_cli(
        "denoise",
        unreferenced.parent,
        unreferenced.parent,
        "--sigma",
        0,
        "-o",
        tmp_path / "results",
    )
    assert list_names(tmp_path / "results") == {"unreferenced.png", "map.tif"}


def test_pixel_is_point_does_not_shift_control_points(
    low_resolution, photo, save_image, run_cli, tmp_path
):
    target = write_dataset(
        tmp_path / "a.tif",
        low_resolution,
        gcps=make_gcps(TARGET_TRANSFORM, 48, 64),
        configure=lambda dataset: dataset.update_tags(AREA_OR_POINT="Point"),
    )
    run_cli("upscale", target, save_image("photo.png", photo), "-o", tmp_path / "out.tif")
    with rasterio.open(target) as source, rasterio.open(tmp_path / "out.tif") as result:
        expected = [(4 * gcp.col, 4 * gcp.row) for gcp in source.gcps[0]]
        np.testing.assert_allclose(
            [(gcp.col, gcp.row) for gcp in result.gcps[0]], expected, atol=1e-6
        )


@pytest.mark.parametrize("orientation", range(2, 9))
def test_aux_xml_does_not_disable_tiff_orientation(orientation, tmp_path):
    expected = write_oriented(path := tmp_path / "a.tif", GRAY, orientation)
    write_statistics(path)
    np.testing.assert_array_equal(read_image(path).pixels[..., 0], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "miniswhite"},
        {"imagej": True, "colormap": np.uint16(np.outer([257, 99, 0], np.arange(256)))},
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_aux_xml_does_not_change_tiff_values(options, dtype, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GRAY.astype(dtype), **options)
    expected = read_image(path).pixels
    write_statistics(path)
    np.testing.assert_array_equal(read_image(path).pixels, expected)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("name", ["world.jpg", "world.png", "world.tif", "gcps.tif", "rpcs.tif"])
def test_orientation_preserves_pixel_map_coordinates(name, orientation, tmp_path):
    path, pixels = tmp_path / name, np.zeros_like(GRAY)
    pixels[2, 5] = 255
    expected = write_oriented(path, pixels, orientation)
    if path.stem == "world":
        path.with_suffix(".wld").write_text(GUIDE_WORLD_FILE)
    else:
        with rasterio.open(path, "r+") as dataset:
            if path.stem == "gcps":
                dataset.gcps = make_gcps(GUIDE_TRANSFORM, 12, 17), rasterio.CRS.from_epsg(32633)
            else:
                dataset.rpcs = make_rpcs(12, 17)
    write_image(tmp_path / "out.tif", image := read_image(path))

    def locate_peak(path):
        with rasterio.open(path) as dataset:
            row, column = np.unravel_index(dataset.read(1).argmax(), dataset.shape)
            with get_transformer(
                dataset.rpcs or dataset.gcps[0] or dataset.transform
            )() as transformer:
                return transformer.xy(row, column, 100)

    np.testing.assert_allclose(image.pixels[..., 0], expected, atol=3)
    assert locate_peak(tmp_path / "out.tif") == pytest.approx(locate_peak(path), abs=1e-4)


SLICES = st.builds(slice, st.integers(0, 12), st.integers(0, 20), st.integers(1, 5))


@given(SLICES, SLICES, st.integers(1, 8))
def test_oriented_raster_window_matches_array_slice(tmp_path, rows, columns, orientation):
    expected = write_oriented(path := tmp_path / "a.tif", GRAY, orientation)
    path.with_suffix(".tfw").write_text(GUIDE_WORLD_FILE)
    window = open_image(path).read_window(rows, columns)
    np.testing.assert_array_equal(window.pixels[..., 0], expected[rows, columns])


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_oriented_target_pairs_with_a_north_up_guide(
    name, low_resolution, band, photo, run_cli, tmp_path
):
    write_oriented(target := tmp_path / name, np.uint8(low_resolution * 255), 6)
    target.with_suffix(".wld").write_text(TARGET_WORLD_FILE)
    run_cli(
        "upscale",
        target,
        write_dataset(tmp_path / "b.tif", photo, GUIDE_TRANSFORM),
        "-o",
        tmp_path / "out.tif",
    )
    with rasterio.open(tmp_path / "out.tif") as result:
        assert result.transform.almost_equals(GUIDE_TRANSFORM)
        assert np.abs(result.read(1) / 255 - band).mean() < 0.01


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    "content",
    [
        GUIDE_WORLD_FILE.encode("utf-8-sig"),
        GUIDE_WORLD_FILE.encode("utf-16"),
        GUIDE_WORLD_FILE.replace("500005", "500 005").encode(),
        GUIDE_WORLD_FILE.replace("\n", " ").encode(),
        b"10\n0\n0\n-10\n",
    ],
)
def test_world_file_that_gdal_would_misread_is_rejected(name, content, save_image):
    (path := save_image(name, GRAY)).with_suffix(".wld").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.wld.*six numbers"):
        read_image(path)


def test_world_file_may_have_decimal_commas_and_crlf(save_image):
    path = save_image("a.png", GRAY)
    path.with_suffix(".pgw").write_bytes(b" 0,5\r\n0\r\n0\r\n-0,5\r\n1,5E+02\r\n7\r\n\r\n")
    assert read_image(path).geo.matrix.tolist() == [[0.5, 0, 150], [0, -0.5, 7]]


def write_envi(directory, pixels, header_lines):
    write_dataset(directory / "cube.dat", pixels, TARGET_TRANSFORM, driver="ENVI")
    with (directory / "cube.hdr").open("a") as header:
        header.write(header_lines)
    return directory / "cube.hdr"


def test_envi_reflectance_scale_and_bad_bands_are_preserved(
    low_resolution, photo, save_image, run_cli, tmp_path
):
    cube = np.int16(np.dstack([low_resolution, low_resolution / 2, 1 - low_resolution]) * 9000)
    target = write_envi(tmp_path, cube, "reflectance scale factor = 10000.0\nbbl = {1, 0,\n 1.0}\n")
    pair = target, save_image("photo.png", photo)
    for options in ((), ("--strip-metadata", "--overwrite")):
        run_cli("upscale", *pair, "-o", tmp_path / "out.tif", *options)
        with rasterio.open(tmp_path / "out.tif") as result:
            assert result.scales == pytest.approx([1e-4] * 3)
            assert [result.tags(index)["bbl"] for index in result.indexes] == ["1", "0", "1"]


def test_envi_pair_may_have_upper_case_suffixes(tmp_path):
    write_envi(tmp_path, GRAY, "")
    for suffix in (".hdr", ".dat"):
        (tmp_path / f"cube{suffix}").rename(tmp_path / f"cube{suffix.upper()}")
    np.testing.assert_array_equal(read_image(tmp_path / "cube.HDR").pixels[..., 0], GRAY)


def test_envi_gains_take_precedence_over_the_reflectance_scale(tmp_path):
    lines = "data gain values = {0.5}\nReflectance Scale Factor = 100\n"
    image = read_image(write_envi(tmp_path, GRAY, lines))
    assert (image.bands[0].scale, image.tags.items["reflectance_scale_factor"]) == (0.5, "100")


@pytest.mark.parametrize(
    "line", ["bbl = {1, 0}", "bbl = {yes}", "reflectance scale factor = 10,000"]
)
def test_malformed_envi_field_error_includes_field_name(line, tmp_path):
    with pytest.raises(InputError, match=line.partition(" =")[0]):
        read_image(write_envi(tmp_path, GRAY, f"{line}\n"))


@pytest.mark.parametrize("suffix", [".npy", ".png", ".jpg"])
@pytest.mark.parametrize("options", [(), ("--bit-depth", 8), ("--strip-metadata",)])
def test_format_without_band_scales_is_rejected(suffix, options, run_cli_expecting_error, tmp_path):
    source = write_dataset(tmp_path / "a.tif", GRAY, crs=None, configure=set_scale)
    message = run_cli_expecting_error(
        "denoise", source, source, "-o", tmp_path / f"out{suffix}", *options
    )
    assert "band scale" in message and ".tif" in message


@pytest.mark.parametrize(("dtype", "bit_depth"), [(np.uint8, 16), (np.uint16, 8)])
def test_bit_depth_conversion_is_not_a_band_scale(dtype, bit_depth, run_cli, tmp_path):
    source = write_dataset(tmp_path / "a.tif", GRAY.astype(dtype), GUIDE_TRANSFORM)
    options = "--sigma", 0, "--strip-metadata", "--bit-depth", bit_depth
    run_cli("denoise", source, source, *options, "-o", tmp_path / "out.png")
    assert read_image(tmp_path / "out.png").pixels.itemsize == bit_depth // 8


@pytest.mark.parametrize(
    ("name", "world_name"),
    [("out.tif", "out.tfw"), ("out.png", "out.PGW"), ("out.jpg", "out.jpgw"), ("o.webp", "o.wld")],
)
def test_overwrite_removes_the_sidecars_of_the_output(
    name, world_name, photo, save_image, run_cli, tmp_path
):
    source, output = save_image("a.png", photo[:32, :32]), save_image(name, photo[:8, :8])
    (tmp_path / world_name).write_text(GUIDE_WORLD_FILE)
    write_statistics(output)
    for suffix in (".ovr", ".msk", ".msk.ovr", ".ovr.aux.xml"):
        write_dataset(tmp_path / (name + suffix), GRAY, crs=None, driver="GTiff")
    run_cli("denoise", source, source, "--sigma", 0, "-o", output, "--overwrite")
    assert list_names(tmp_path) == {"a.png", name}


def test_overwrite_removes_rpc_files_and_erdas_overviews(tmp_path):
    options = {"crs": None, "rpcs": make_rpcs(12, 17), "rpb": "yes", "rpctxt": "yes"}
    output = write_dataset(tmp_path / "out.tif", GRAY, profile="baseline", **options)
    with rasterio.Env(USE_RRD="YES", TIFF_USE_OVR="YES"), rasterio.open(output, "r+") as dataset:
        dataset.build_overviews([2])
    assert list_names(tmp_path) >= {"out.RPB", "out_RPC.TXT", "out.aux"}
    write_image(output, read_image(write_dataset(tmp_path / "a.tif", GRAY, GUIDE_TRANSFORM)))
    assert list_names(tmp_path) == {"a.tif", "out.tif"}


@pytest.mark.parametrize(
    ("source_name", "world_name"), [("a.png", "a.wld"), ("a.png", "a.pgw"), ("a.tiff", "a.tfw")]
)
def test_overwrite_keeps_the_sidecars_of_other_files(
    source_name, world_name, save_image, run_cli, tmp_path
):
    source, output = save_image(source_name, GRAY), save_image("a.tif", GRAY)
    (tmp_path / world_name).write_text(GUIDE_WORLD_FILE)
    write_statistics(source)
    expected = list_names(tmp_path)
    run_cli("denoise", source, source, "--sigma", 0, "-o", output, "--overwrite")
    assert list_names(tmp_path) == expected


def test_overwrite_keeps_unrelated_files_with_a_sidecar_suffix(save_image, tmp_path):
    save_image("out.tif", GRAY)
    (tmp_path / "out.tab").write_text("name\tvalue\n")
    (tmp_path / "out.aux").write_text("\\relax\n")
    save_image("out.tif", GRAY)
    assert list_names(tmp_path) == {"out.tif", "out.tab", "out.aux"}


def test_output_whose_sidecar_is_an_input_is_rejected(
    save_image, run_cli_expecting_error, tmp_path
):
    output = save_image("out.tif", GRAY)
    source = write_dataset(tmp_path / "out.tif.ovr", GRAY, crs=None, driver="GTiff")
    command = "denoise", source, source, "-o", output, "--overwrite"
    assert "out.tif.ovr is an input" in run_cli_expecting_error(*command)


def test_orphaned_sidecar_is_removed_only_with_overwrite(
    save_image, run_cli, run_cli_expecting_error, tmp_path
):
    source = save_image("a.png", GRAY)
    write_dataset(tmp_path / "out.tif.ovr", GRAY, Affine.scale(2), driver="GTiff")
    command = "denoise", source, source, "--sigma", 0, "-o", tmp_path / "out.tif"
    assert "out.tif.ovr" in run_cli_expecting_error(*command)
    run_cli(*command, "--overwrite")
    assert list_names(tmp_path) == {"a.png", "out.tif"}


def test_failed_write_keeps_the_sidecars(save_image, tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError

    write_statistics(save_image("out.png", GRAY))
    monkeypatch.setattr("keras_mmunfold.io.photo.write_png", raise_error)
    with pytest.raises(OSError, match=r"out\.png"):
        save_image("out.png", GRAY)
    assert list_names(tmp_path) == {"out.png", "out.png.aux.xml"}
