"""The test phase of JCDTL, on overlapping patches."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mmunfold.constants import BLOCK_SIZE
from keras_mmunfold.layers.base import PixelLayer, Shape, Tensor, register_serializable
from keras_mmunfold.layers.filters import BLOCK_AREA, depth_to_space
from keras_mmunfold.layers.lesita import lesita
from keras_mmunfold.layers.resampling import repeat_edges


@register_serializable
class TransformCoder(PixelLayer):
    """Computes sparse codes of overlapping patches, and predicts the high-resolution patches.

    The patch stride is 4 pixels. Overlapping predictions are averaged to avoid blocking artifacts.
    The weights are zero until `set_solution` assigns them.

    Args:
        layers: The number of transforms that are chained for each image.
        patch: The patch size in pixels, a multiple of 4.

    Inputs:
        `[guide, target]`: the guide's luminance and the upsampled target, both (N, H, W, 1).

    Outputs:
        The predicted image, (N, H, W, 1).
    """

    def __init__(self, layers: int = 3, patch: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers, self.patch = layers, patch

    def build(self, input_shape: list[Shape]) -> None:
        patch_area = self.patch**2
        zeros = keras.initializers.Constant(0.0)
        self.transforms = self.add_weight(
            name="T", shape=(2, self.layers, patch_area, patch_area), initializer=zeros
        )
        self.synthesis = self.add_weight(
            name="synthesis", shape=(2, patch_area, patch_area), initializer=zeros
        )
        self.gamma = self.add_weight(name="gamma", shape=(), initializer=zeros)

    def set_solution(self, solver: Any) -> None:
        """Assign the layer's weights from a solver.

        Args:
            solver: A fitted `solvers.Jcdtl` with the same layer count and patch size.
        """
        self.transforms.assign(np.array(solver.transforms))
        self.synthesis.assign(np.linalg.solve(solver.sharp_transform, np.array(solver.weights)))
        self.gamma.assign(solver.gamma)

    def call(self, inputs: list[Tensor]) -> Tensor:
        patch, blocks_per_patch = self.patch, self.patch // BLOCK_SIZE
        padding, predictions = patch - BLOCK_SIZE, []
        for image_index, plane in enumerate(inputs):
            transform = self.transforms[image_index, 0]
            # As in the paper, the test phase has no ReLU between the transforms.
            for layer_index in range(1, self.layers):
                transform = ops.matmul(self.transforms[image_index, layer_index], transform)
            analysis = ops.reshape(ops.transpose(transform), (patch, patch, 1, -1))
            codes = ops.conv(repeat_edges(plane, padding, padding), analysis, BLOCK_SIZE)
            # Overlap-add as a convolution: each block averages the patches that cover it.
            synthesis = ops.reshape(
                self.synthesis[image_index],
                (blocks_per_patch, BLOCK_SIZE, blocks_per_patch, BLOCK_SIZE, -1),
            )
            synthesis = ops.transpose(ops.flip(ops.flip(synthesis, 0), 2), (0, 2, 4, 1, 3))
            kernel = (
                ops.reshape(synthesis, (blocks_per_patch, blocks_per_patch, -1, BLOCK_AREA))
                / blocks_per_patch**2
            )
            predictions.append(ops.conv(lesita(codes, None, self.gamma / 4), kernel))
        return depth_to_space(predictions[0] + predictions[1], BLOCK_SIZE)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_named_atoms(self) -> dict[str, np.ndarray]:
        """Return the rows of each transform as patches, for visualization.

        Returns:
            Arrays of shape (patch**2, patch, patch), with keys such as "guide, layer 1".
        """
        return {
            f"{image_name}, layer {index + 1}": transform.reshape(-1, self.patch, self.patch)
            for image_name, transforms in zip(
                ("guide", "target"), self.transforms.numpy(), strict=True
            )
            for index, transform in enumerate(transforms)
        }
