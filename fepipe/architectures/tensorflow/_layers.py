"""Layers that Keras lacks."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from fepipe._core import checks
from fepipe._core.hadamard import hadamard_codes, head_widths, least_distance


@keras.saving.register_keras_serializable("fepipe")
class InstanceNormalization(layers.GroupNormalization):
    """Normalise each channel of each sample by itself. A learned scale starts at 1, and an offset at 0."""

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(epsilon=checks.number("epsilon", epsilon, 0), **kwargs | {"groups": -1})


@keras.saving.register_keras_serializable("fepipe")
class ReflectionPadding2D(layers.Layer):
    """Mirror an image's edges outwards. `padding` is (columns, rows), in that order."""

    def __init__(self, padding: Sequence[int] = (1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding = [checks.whole_number("padding", x, 0) for x in checks.pair("padding", padding, "of counts")]

    def call(self, x: Any) -> Any:
        """Pad a batch of images."""
        columns, rows = self.padding
        return ops.pad(x, [[0, 0], [rows, rows], [columns, columns], [0, 0]], "reflect")

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        return {**super().get_config(), "padding": self.padding}


@keras.saving.register_keras_serializable("fepipe")
class HadamardCode(layers.Layer):
    """As PyTorch's HadamardCode, on one input or a list. Under mixed precision too it computes in full precision."""

    def __init__(
        self, n_classes: int, code_length: int | None = None, max_prob: float = 0.95, power: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": keras.config.floatx()} | kwargs)
        self.labels = hadamard_codes(n_classes, code_length, 16)[:, 1:]
        self.n_classes, self.code_length = n_classes, self.labels.shape[1] + 1
        self.max_prob, self.power = max_prob, power
        self.eps = least_distance(n_classes, self.code_length, max_prob, power)

    def build(self, input_shape: Sequence[Any]) -> None:
        """Make a dense layer for each input."""
        shapes = input_shape if isinstance(input_shape[-1], Sequence) else [input_shape]
        self.heads = [layers.Dense(x, dtype=self.dtype_policy) for x in head_widths(self.code_length, len(shapes))]
        for head, shape in zip(self.heads, shapes, strict=True):
            head.build(shape)

    def call(self, x: Any) -> Any:
        """Return the probability of each class."""
        parts = [head(part) for head, part in zip(self.heads, keras.tree.flatten(x), strict=True)]
        code = ops.expand_dims(ops.tanh(ops.concatenate(parts, -1)), -2)
        distances = ops.maximum(ops.sum(ops.abs(code - ops.cast(self.labels, code.dtype)), -1), self.eps)
        return ops.softmax(-self.power * ops.log(distances))

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        own = {name: getattr(self, name) for name in ("n_classes", "code_length", "max_prob", "power")}
        return {**super().get_config(), **own}
