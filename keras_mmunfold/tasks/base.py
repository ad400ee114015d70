"""The base class of all tasks, and the sample images that tasks build their demo inputs from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from keras_mmunfold.errors import InputError
from keras_mmunfold.estimation.measurement import MtfSpec
from keras_mmunfold.image.nodata import inpaint_nodata
from keras_mmunfold.image.raster_image import RasterImage
from keras_mmunfold.image.values import ValueRange, estimate_photo_range, normalize_pixels
from keras_mmunfold.inference.network import Manifest
from keras_mmunfold.operators.sensor import Sensor

RasterPairs = Sequence[tuple[RasterImage, RasterImage]]  # (target, guide)


@dataclass(frozen=True)
class SampleInputs:
    """Sample data for a task: float arrays of shape (height, width, bands), from about 0 to 1.

    Attributes:
        first: The first of `Task.inputs`, such as the target.
        second: The second of `Task.inputs`, such as the guide.
        ground_truth: The ideal output.
    """

    first: np.ndarray
    second: np.ndarray
    ground_truth: np.ndarray

    def to_network_inputs(self, manifest: Manifest) -> dict[str, np.ndarray]:
        """Name the two inputs for a network.

        Args:
            manifest: Supplies the network's input names.

        Returns:
            `first` and `second`, keyed by input name and without a batch axis.
        """
        return dict(zip(manifest.inputs, (self.first, self.second), strict=True))


class Task(ABC):
    """A restoration or fusion problem, with its networks, training data and input conventions.

    Classes that need Keras are named as "module:attribute", so that inference never imports it.

    Attributes:
        name: The task's name in manifests and recipes.
        command: The function and subcommand that run it: "upscale", "denoise" or "fuse".
        inputs: The names of its networks' two input images.
        output: The name of its networks' output image.
        scales: The ratios of the output's size to the first input's that a network may have.
        networks: For each architecture name, the `ModelConfig` subclass that builds it.
        dataset: The dataset class that generates its training examples.
        loss: The name of the loss for fine-tuning.
    """

    name: ClassVar[str]
    command: ClassVar[str]
    inputs: ClassVar[tuple[str, str]] = ("target", "guide")
    output: ClassVar[str] = "restored"
    scales: ClassVar[tuple[int, ...]] = (1,)
    networks: ClassVar[Mapping[str, str]]
    dataset: ClassVar[str]
    loss: ClassVar[str] = "psnr"

    @abstractmethod
    def load_sample_inputs(self, scale: int = 1) -> SampleInputs:
        """Build deterministic inputs from images that no model was trained on.

        Args:
            scale: The ratio of the ground truth's size to the first input's.

        Returns:
            The two inputs and the ground truth.
        """

    def get_nodata_mask(self, image: RasterImage) -> np.ndarray:
        """Find the nodata samples of an input.

        Args:
            image: An input image, or a window of one.

        Returns:
            A boolean array of shape (height, width, bands) that is True at nodata.
        """
        return image.get_nodata_mask()

    def estimate_value_range(self, pixels: np.ndarray, manifest: Manifest) -> ValueRange:
        """Estimate how to normalize the first input.

        Args:
            pixels: Samples of the first input, in its own units.
            manifest: Describes the network that receives them.

        Returns:
            The range of values that is mapped to [0, 1].
        """
        return estimate_photo_range(pixels)

    def estimate_sensors(
        self, pairs: RasterPairs, manifest: Manifest, blur: MtfSpec, register: bool
    ) -> list[Sensor]:
        """Register the pairs of one rig jointly, and estimate the rest of each pair's sensor.

        Args:
            pairs: Images of one format.
            manifest: Describes the network that the sensors are for.
            blur: The MTF at the Nyquist frequency, for all bands or for each. None estimates it.
            register: Whether to estimate the targets' position on the guides.

        Returns:
            One sensor for each pair.

        Raises:
            InputError: If the task's inputs do not come from two cameras, which is the default.
        """
        raise InputError(f"a {self.name} model takes frames of one camera, so it has no sensor")


def load_portrait() -> np.ndarray:
    """Load a crop of scikit-image's astronaut image, which no model was trained on.

    Returns:
        A float32 RGB array of shape (384, 384, 3), from 0 to 1.
    """
    from skimage import data

    return normalize_pixels(data.astronaut()[:384, 48:432])


def load_motorcycle() -> tuple[np.ndarray, np.ndarray]:
    """Load a crop of scikit-image's Middlebury 2014 stereo pair, which no model was trained on.

    Returns:
        A float32 RGB array of shape (448, 576, 3) from 0 to 1, and its inpainted disparity, of
        shape (448, 576, 1) from 0.1 to 0.9.
    """
    from skimage import data

    rgb, _, disparity = data.stereo_motorcycle()
    disparity = disparity[..., None].astype(np.float32)
    disparity = inpaint_nodata(disparity, ~np.isfinite(disparity))
    disparity = 0.1 + 0.8 * (disparity - disparity.min()) / np.ptp(disparity)
    window = np.s_[32:480, 128:704]
    return normalize_pixels(rgb[window]), disparity[window]
