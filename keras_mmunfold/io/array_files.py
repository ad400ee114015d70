"""Codecs for array files: NumPy's .npy and MATLAB's .mat."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.image.raster_image import RasterImage, check_size, from_array
from keras_mmunfold.image.resampling import squeeze_channel_axis

# A .npy file has no metadata, but its header may be padded. This length marks a fusion result.
_FUSED_HEADER_BYTES = 7 * 64 - 10
_FUSED_PREFIX = b"\x93NUMPY\1\0" + struct.pack("<H", _FUSED_HEADER_BYTES)


def read_npy(path: Path) -> RasterImage:
    """Read a .npy file. Pickled objects are not loaded.

    Args:
        path: A file with a 2-D or 3-D array.

    Returns:
        The image with bands last. `transposed_pixels` is the bands-first interpretation, as in
        PyTorch and rasterio, and `infer_band_axes` selects one of the two.
    """
    memory_mapped = from_array(np.load(path, mmap_mode="r", allow_pickle=False), str(path))
    image = RasterImage(np.array(memory_mapped.pixels), str(path))
    return replace(image, transposed_pixels=np.moveaxis(image.pixels, 0, -1))


def is_fused_npy(path: Path) -> bool:
    """Check whether `fuse` wrote a .npy file.

    Args:
        path: The .npy file.

    Returns:
        Whether its header has the length that marks a fusion result.
    """
    with path.open("rb") as file:
        return file.read(len(_FUSED_PREFIX)) == _FUSED_PREFIX


def write_npy(file: BinaryIO, image: RasterImage) -> None:
    """Write a (height, width, bands) array, or (height, width) for one band.

    Args:
        file: A binary file open for writing.
        image: An image in memory. Its alpha becomes the last band.
    """
    pixels = np.ascontiguousarray(squeeze_channel_axis(image.with_alpha()))
    if not image.tags.fused:
        np.save(file, pixels)
        return
    header = repr(np.lib.format.header_data_from_array_1_0(pixels))
    file.write(_FUSED_PREFIX + f"{header:{_FUSED_HEADER_BYTES - 1}}\n".encode())
    file.write(pixels.data)


def _find_image_variable(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Return the name of the only 2-D or 3-D variable, ignoring scalars and vectors."""
    names = [name for name, shape in shapes.items() if len(shape) in (2, 3) and min(shape[:2]) > 1]
    if len(names) != 1:
        content = f"several images ({', '.join(names)})" if names else "no image"
        raise InputError(f"{path} contains {content}; expected exactly one 2-D or 3-D variable")
    check_size(path, *shapes[names[0]])
    return names[0]


def read_matlab(path: Path) -> RasterImage:
    """Read a .mat file, through h5py from version 7.3 on and through SciPy otherwise.

    Args:
        path: A file with one (height, width) or (height, width, bands) variable.

    Returns:
        That variable, in its MATLAB dtype.

    Raises:
        InputError: If there is not exactly one such variable, or it exceeds the size limits.
    """
    import h5py
    import scipy.io

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            datasets = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
            # MATLAB is column-major, so HDF5 has the axes in reverse order.
            shapes = {name: dataset.shape[::-1] for name, dataset in datasets.items()}
            pixels = datasets[_find_image_variable(path, shapes)][()].T
    else:
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path, appendmat=False)}
        name = _find_image_variable(path, shapes)
        variables = scipy.io.loadmat(path, appendmat=False, variable_names=[name], mat_dtype=True)
        pixels = variables[name]
    return from_array(pixels.copy(), str(path))
