"""One iteration of the method of multipliers, with learned filters: equations (27)-(30).

The paper's Y and Z are `target` and `guide`, A and B are their `codes`, and rho is `multiplier`.
The filters Q, R, S and T keep their names, and `shrink` is LeSITA with the threshold mu.
"""

from functools import partial
from typing import Any, ClassVar, override

import keras
import numpy as np
from keras import ops

from keras_mmunfold.errors import check_choice
from keras_mmunfold.layers.base import (
    Layer,
    Shape,
    Tensor,
    make_kernel_initializer,
    register_serializable,
)
from keras_mmunfold.layers.lesita import LeSITA, lesita

COUPLINGS = ("two-way", "one-way", "none")
# Compact codes are this many times unit scale, which makes their threshold's clip a RELU6.
COMPACT_CODE_SCALE = 12.0
_COMPACT_THRESHOLD = 0.25 * COMPACT_CODE_SCALE
_LINEAR_CONVOLUTION: dict[str, Any] = {"padding": "same", "use_bias": False}


class _Update(Layer):
    """Updates the multiplier and the codes of one image, given the other image's codes.

        rho <- rho + T*A - Y                              (28), (30)
        A   <- lesita(A + S*A + data_term, side=B, mu)    (27), (29)

    A subclass defines the data term. None stands for zero codes, side or multiplier, and a filter
    whose input is zero is not created, because it would receive no gradient.
    """

    DEFAULT_FILTER_SIZE: ClassVar[int]  # Pixels.
    ANALYSIS_FILTER: ClassVar[str]  # The attribute of the filter that maps the image to codes.
    UPDATE_ORDER = ("target", "guide")
    shrink: LeSITA

    def __init__(self, atoms: int, size: int, iterations: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.atoms, self.size, self.iterations = atoms, size, iterations

    def call(
        self, image: Tensor, codes: Tensor = None, side: Tensor = None, multiplier: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        if codes is None:
            data_term = self.compute_initial_data_term(image)
        else:
            residual = self.T(codes) - image
            multiplier = residual if multiplier is None else multiplier + residual  # (28), (30)
            data_term = self.compute_data_term(image, residual, multiplier)
        for _ in range(self.iterations):
            codes = self.apply_proximal_step(codes, data_term, side)  # (27), (29)
        return codes, multiplier

    def apply_proximal_step(self, codes: Tensor, data_term: Tensor, side: Tensor) -> Tensor:
        """Return lesita(A + S*A + data_term, side)."""
        gradient_step = data_term if codes is None else codes + self.S(codes) + data_term
        return self.shrink([gradient_step] if side is None else [gradient_step, side])

    def compute_data_term(self, image: Tensor, residual: Tensor, multiplier: Tensor) -> Tensor:
        """Return the term that is constant over the proximal steps. `residual` is T*A - Y."""
        raise NotImplementedError

    def compute_initial_data_term(self, image: Tensor) -> Tensor:
        """Return the data term for zero codes and a zero multiplier."""
        raise NotImplementedError

    def build_weights(self, channels: int, has_codes: bool, has_side: bool) -> None:
        """Create the weights for an image of `channels` and for the inputs that are not None."""
        raise NotImplementedError

    def _build_threshold(self, has_side: bool) -> None:
        self.shrink.build([(None, None, None, self.atoms)] * (1 + has_side))


class _PublishedUpdate(_Update):
    """A <- lesita(A + S*A - Q*rho - R*Y, side=B, mu)"""

    DEFAULT_FILTER_SIZE, ANALYSIS_FILTER = 7, "R"

    @override
    def compute_data_term(self, image: Tensor, residual: Tensor, multiplier: Tensor) -> Tensor:
        return -self.Q(multiplier) - self.R(image)

    @override
    def compute_initial_data_term(self, image: Tensor) -> Tensor:
        return -self.R(image)

    @override
    def build_weights(self, channels: int, has_codes: bool, has_side: bool) -> None:
        def build_filter(name: str, input_channels: int, output_channels: int) -> Any:
            return self.make_convolution(
                name,
                self.size,
                input_channels,
                output_channels,
                kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
                **_LINEAR_CONVOLUTION,
            )

        if has_codes:
            self.T = build_filter("T", self.atoms, channels)
            self.Q = build_filter("Q", channels, self.atoms)
        if has_codes or self.iterations > 1:
            self.S = build_filter("S", self.atoms, self.atoms)
        self.R = build_filter("R", channels, self.atoms)
        self.shrink = LeSITA(0.2, dtype=self.dtype_policy)
        self._build_threshold(has_side)


class _FastUpdate(_Update):
    """A <- lesita(A + S*A - Q*(rho / 2 + T*A - Y), side=B, mu(A, B))"""

    DEFAULT_FILTER_SIZE, ANALYSIS_FILTER = 3, "Q"

    @override
    def compute_data_term(self, image: Tensor, residual: Tensor, multiplier: Tensor) -> Tensor:
        return self.Q(-0.5 * multiplier - residual)

    @override
    def compute_initial_data_term(self, image: Tensor) -> Tensor:
        return self.Q(image)

    @override
    def build_weights(self, channels: int, has_codes: bool, has_side: bool) -> None:
        def build_filter(name: str, *dimensions: int, gain: float) -> Any:
            initializer = make_kernel_initializer(gain**2)
            return self.make_convolution(
                name, *dimensions, kernel_initializer=initializer, **_LINEAR_CONVOLUTION
            )

        if has_codes:
            self.T = build_filter("T", 1, self.atoms, channels, gain=0.7)
        self.Q = build_filter("Q", self.size, channels, self.atoms, gain=0.3 if has_codes else 1.0)
        if has_codes or self.iterations > 1:
            self.S = build_filter("S", 1, self.atoms, self.atoms, gain=0.1)
        self.shrink = LeSITA(0.05, per_atom=True, adaptive=True, dtype=self.dtype_policy)
        self._build_threshold(has_side)


class _CompactUpdate(_Update):
    """A <- lesita(relu(A + Q*rho), side=B), with biases in T and Q and a fixed threshold."""

    DEFAULT_FILTER_SIZE, ANALYSIS_FILTER = 3, "Q"
    UPDATE_ORDER = ("guide", "target")

    @override
    def apply_proximal_step(self, codes: Tensor, data_term: Tensor, side: Tensor) -> Tensor:
        # Without side information, the ReLU and the bias of Q are the soft threshold.
        codes = ops.relu(data_term if codes is None else codes + data_term)
        return codes if side is None else lesita(codes, side, _COMPACT_THRESHOLD, non_negative=True)

    @override
    def compute_data_term(self, image: Tensor, residual: Tensor, multiplier: Tensor) -> Tensor:
        return self.Q(multiplier)

    @override
    def compute_initial_data_term(self, image: Tensor) -> Tensor:
        return self.Q(image)

    @override
    def build_weights(self, channels: int, has_codes: bool, has_side: bool) -> None:
        if has_codes:
            self.T = self.make_convolution(
                "T", 1, self.atoms, channels, kernel_initializer=make_kernel_initializer(1.0)
            )
        self.Q = self.make_convolution(
            "Q",
            self.size,
            channels,
            self.atoms,
            padding="same",
            kernel_initializer=make_kernel_initializer((0.3 if has_codes else 1.4) ** 2),
            bias_initializer=keras.initializers.Constant(0.1 * COMPACT_CODE_SCALE),
        )


_UPDATE_CLASSES: dict[str, type[_Update]] = {
    "published": _PublishedUpdate,
    "fast": _FastUpdate,
    "compact": _CompactUpdate,
}


@register_serializable
class CCSCStage(Layer):
    """A coupled convolutional sparse coding stage.

    With A and B the codes of the target Y and the guide Z, the published stage computes

        rho1 <- rho1 + T1*A - Y                                     (28)
        A    <- lesita(A - Q1*rho1 + S1*A - R1*Y, side=B, mu1)      (27)
        rho2 <- rho2 + T2*B - Z                                     (30)
        B    <- lesita(B - Q2*rho2 + S2*B - R2*Z, side=A, mu2)      (29)

    The stage that uses a multiplier updates it, so the last stage builds no unused T. The fast
    stage keeps S and R factored as in the derivation, halves the multiplier's step size, uses
    1x1 filters for T and S, and has spatially varying thresholds:

        A <- lesita(A - Q*(rho / 2 + T*A - Y) + S*A, side=B, mu(A, B))

    The compact stage updates B first, rectifies the codes, and has two filters with biases for
    each image. Its threshold is fixed at 3, so its images need a standard deviation of about 12:

        A <- lesita(relu(A + Q*rho), side=B, 3, non_negative=True)

    The layer maps a state dictionary to a state dictionary, so stages can be chained:

        state = {"target": y, "guide": z}
        state = CCSCStage(16)(state)
        state = CCSCStage(16, update_guide=False)(state)
        restored = keras.layers.Conv2D(1, 7, padding="same")(state["target_codes"])

    Args:
        atoms: The number of code channels.
        configuration: "published", "fast" or "compact".
        filter_size: The kernel size in pixels. Defaults to 7 for "published", and otherwise 3.
        iterations: Proximal steps for each multiplier update, the paper's T + 1.
        coupling: "two-way"; "one-way", where B is soft thresholded; or "none", where both are.
        update_guide: False for a last stage whose guide codes are unused.

    Inputs:
        A dictionary. Only the images are required, and a missing entry counts as zero.
        target, guide: (N, H, W, channels). The two channel counts may differ.
        target_codes, guide_codes: (N, H, W, atoms).
        target_multiplier, guide_multiplier: The shape of the corresponding image.

    Outputs:
        That dictionary with the updated codes, and with the multiplier of each updated image
        whose codes were among the inputs.

    Raises:
        InputError: `configuration` or `coupling` is not one of the listed values.
    """

    def __init__(
        self,
        atoms: int = 16,
        configuration: str = "published",
        filter_size: int | None = None,
        iterations: int = 1,
        coupling: str = "two-way",
        update_guide: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("configuration", configuration, _UPDATE_CLASSES)
        check_choice("coupling", coupling, COUPLINGS)
        self.atoms, self.configuration = atoms, configuration
        update_class = _UPDATE_CLASSES[configuration]
        self.filter_size = filter_size or update_class.DEFAULT_FILTER_SIZE
        self.iterations, self.coupling, self.update_guide = iterations, coupling, update_guide
        make_update = partial(
            update_class, atoms, self.filter_size, iterations, dtype=self.dtype_policy
        )
        self.target_update = make_update(name="target_update")
        self.guide_update = make_update(name="guide_update") if update_guide else None

    def _list_updates(self) -> list[tuple[str, str | None, _Update]]:
        """Return (image key, side information key, sublayer) for each update, in order."""
        side_key = None if self.coupling == "none" else "guide_codes"
        updates = [("target", side_key, self.target_update)]
        if self.guide_update is not None:
            side_key = "target_codes" if self.coupling == "two-way" else None
            updates.append(("guide", side_key, self.guide_update))
        return sorted(updates, key=lambda entry: self.target_update.UPDATE_ORDER.index(entry[0]))

    def build(self, input_shape: dict[str, Shape]) -> None:
        state_keys = set(input_shape)
        for image_key, side_key, update in self._list_updates():
            update.build_weights(
                channels=input_shape[image_key][-1],
                has_codes=f"{image_key}_codes" in state_keys,
                has_side=side_key in state_keys,
            )
            update.built = True
            state_keys.add(f"{image_key}_codes")

    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        state = dict(inputs)
        for image_key, side_key, update in self._list_updates():
            state[f"{image_key}_codes"], multiplier = update(
                state[image_key],
                codes=state.get(f"{image_key}_codes"),
                side=state.get(side_key) if side_key else None,
                multiplier=state.get(f"{image_key}_multiplier"),
            )
            if multiplier is not None:
                state[f"{image_key}_multiplier"] = multiplier
        return state

    def compute_output_shape(self, input_shape: dict[str, Shape]) -> dict[str, Shape]:
        shapes = dict(input_shape)
        for image_key, _, _ in self._list_updates():
            if f"{image_key}_codes" in shapes:
                shapes[f"{image_key}_multiplier"] = shapes[image_key]
            shapes[f"{image_key}_codes"] = (*shapes[image_key][:-1], self.atoms)
        return shapes

    def get_named_atoms(self) -> dict[str, np.ndarray]:
        """Return the dominant spatial pattern of each analysis filter, for visualization.

        Returns:
            For each updated image, keyed by "layer name, image key", an array of shape
            (atoms, filter_size, filter_size): the first left singular vector of each atom's
            matrix of pixels x channels.
        """
        named_atoms = {}
        for image_key, _, update in self._list_updates():
            kernel = getattr(update, update.ANALYSIS_FILTER).kernel.numpy()
            matrices = kernel.reshape(-1, *kernel.shape[2:]).transpose(2, 0, 1)
            patterns = np.linalg.svd(matrices, full_matrices=False)[0][:, :, 0]
            named_atoms[f"{self.name}, {image_key}"] = patterns.reshape(-1, *kernel.shape[:2])
        return named_atoms
