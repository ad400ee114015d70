"""`mmunfold fuse` on multi-page TIFFs."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import data

import keras_mmunfold as mm
from keras_mmunfold.image.resampling import blur_image

SHARP_IMAGE = data.immunohistochemistry()[:64, :96]


def make_stack(frame_count=4, is_rgb=False):
    """Return a focus stack in which each frame is sharp in one vertical strip."""
    sharp = SHARP_IMAGE if is_rgb else SHARP_IMAGE[..., :1]
    strip_index = np.arange(96)[:, None] * frame_count // 96
    blurred = blur_image(sharp, 2)
    return np.squeeze([np.where(strip_index == i, sharp, blurred) for i in range(frame_count)])


def write_with_pillow(path, stack, **options):
    first, *remaining = map(Image.fromarray, stack)
    first.save(path, save_all=True, append_images=remaining, **options)


def write_with_axes(path, stack, **options):
    axes, photometric = ("ZYXS", "rgb") if stack.ndim == 4 else ("ZYX", "minisblack")
    tifffile.imwrite(path, stack, photometric=photometric, metadata={"axes": axes}, **options)


def write_appended(path, stack):
    for frame in stack:
        tifffile.imwrite(path, frame, append=True)
    tifffile.imwrite(path, stack[0, ::4, ::4], append=True, subfiletype=1)  # A thumbnail.


WRITERS = {
    "pillow": write_with_pillow,
    "lzw": lambda path, stack: write_with_pillow(path, stack, compression="tiff_lzw"),
    "appended": write_appended,
    "imagej": lambda path, stack: write_with_axes(path, stack, imagej=True, byteorder=">"),
    "one-ifd": lambda path, stack: write_with_axes(path, stack, imagej=True, truncate=True),
    "ome": lambda path, stack: write_with_axes(path, stack, ome=True, bigtiff=True),
}


@pytest.mark.parametrize("is_rgb", [False, True], ids=["gray16", "rgb8"])
@pytest.mark.parametrize("writer", WRITERS)
def test_pages_are_frames(writer, is_rgb, run_cli, tmp_path):
    stack = make_stack(3, is_rgb)
    stack = stack if is_rgb else np.uint16(stack) * 16
    WRITERS[writer](tmp_path / "stack.tif", stack)
    run_cli("fuse", tmp_path / "stack.tif", "--model", "focus", "-o", tmp_path / "out.tif")
    np.testing.assert_array_equal(
        tifffile.imread(tmp_path / "out.tif"), mm.fuse(stack, "focus"), strict=True
    )


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZCYX", {"imagej": True}),
        ("CZYX", {"ome": True, "photometric": "minisblack"}),
        ("ZSYX", {"ome": True, "photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_three_channel_planes_are_rgb(axes, options, run_cli, tmp_path):
    stack = make_stack(2, is_rgb=True)
    planes = np.moveaxis(stack, -1, 1 - axes.index("Z"))
    tifffile.imwrite(tmp_path / "stack.tif", planes, metadata={"axes": axes}, **options)
    run_cli("fuse", tmp_path / "stack.tif", "-o", tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), mm.fuse(stack, "focus"))


def test_photometric_interpretation_orientation_and_resolution_apply(run_cli, tmp_path):
    stack = make_stack()
    tags = {"resolution": (5000, 5000), "extratags": [("Orientation", "H", 1, 3)]}
    tifffile.imwrite(tmp_path / "in.tif", ~stack[:, ::-1, ::-1], photometric="miniswhite", **tags)
    run_cli("fuse", tmp_path / "in.tif", "-o", tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), mm.fuse(stack, "focus"))
        assert tiff.pages.first.resolution == (5000, 5000)


def test_batch_of_tiffs_writes_every_output(run_cli, tmp_path):
    stacks = {"a": make_stack(), "b.ome": make_stack(2, is_rgb=True), "c": make_stack(5)}
    (tmp_path / "in/c").mkdir(parents=True)
    write_with_pillow(tmp_path / "in/a.tif", stacks["a"])
    write_with_axes(tmp_path / "in/b.ome.tif", stacks["b.ome"])
    write_with_axes(tmp_path / "in/c/stack.tif", stacks["c"], imagej=True)
    Image.fromarray(SHARP_IMAGE).save(tmp_path / "in/overview.tif")
    (tmp_path / "in/damaged.tif").write_bytes(b"II*\0 damaged")
    output_directory = tmp_path / "out"
    command = (
        "fuse",
        tmp_path / "in",
        "-o",
        output_directory,
        "--map",
        output_directory,
        "--depth",
        output_directory,
        "--aligned",
        output_directory,
    )
    captured = run_cli(*command, status=1)
    assert captured.out.endswith("3 written, 0 already there, 1 failed\n")
    assert "damaged.tif" in captured.err
    for name, stack in stacks.items():
        fused, source_map, depth, aligned = mm.fuse(
            stack, "focus", return_map=True, return_depth=True, return_aligned=True
        )
        np.testing.assert_array_equal(tifffile.imread(output_directory / f"{name}.tif"), fused)
        np.testing.assert_array_equal(Image.open(output_directory / f"{name}-map.png"), source_map)
        np.testing.assert_allclose(
            Image.open(output_directory / f"{name}-depth.png"), 65535 * depth, atol=1
        )
        aligned_paths = sorted((output_directory / f"{name}-aligned").iterdir())
        np.testing.assert_array_equal(list(map(tifffile.imread, aligned_paths)), aligned)
    assert run_cli(*command, status=1).out.endswith("0 written, 3 already there, 1 failed\n")


@pytest.mark.parametrize(
    ("axes", "shape", "layout"),
    [("TZYX", (2, 4), "T=2, Z=4"), ("ZCYX", (4, 2), "Z=4, C=2"), ("CYX", (8,), "C=8")],
)
def test_hyperstack_error_lists_axes(axes, shape, layout, run_cli_expecting_error, tmp_path):
    planes = make_stack(8).reshape(*shape, 64, 96)
    tifffile.imwrite(tmp_path / "in.tif", planes, imagej=True, metadata={"axes": axes})
    assert layout in run_cli_expecting_error(
        "fuse", tmp_path / "in.tif", "-o", tmp_path / "out.tif"
    )


def test_multiple_ome_images_are_rejected(run_cli_expecting_error, tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as tiff:
        for _ in range(2):
            tiff.write(make_stack(5), metadata={"axes": "ZYX"})
    assert "2 OME images" in run_cli_expecting_error(
        "fuse", tmp_path / "in.ome.tif", "-o", tmp_path / "out.tif"
    )


def test_z_stacks_of_three_planes_are_not_read_as_rgb_frames(run_cli_expecting_error, tmp_path):
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path in paths:
        write_with_axes(path, make_stack(3), imagej=True)
    assert "is a z-stack" in run_cli_expecting_error(
        "fuse", *paths, "--model", "focus", "-o", tmp_path / "out.tif"
    )


@pytest.mark.parametrize("fraction", [0.5, 0.6, 0.95])
@pytest.mark.parametrize("writer", WRITERS)
def test_truncated_stack_is_rejected(writer, fraction, run_cli_expecting_error, tmp_path):
    WRITERS[writer](path := tmp_path / "stack.tif", make_stack(6))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "truncated" in run_cli_expecting_error(
        "fuse", path, "--model", "focus", "-o", tmp_path / "out.tif"
    )
