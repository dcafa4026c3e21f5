"""FastEstimator's functions for trying slicers by hand, and its defaults for the sliding window."""

import inspect
from collections.abc import Sequence
from typing import Any

from fepipe import slicers
from fepipe._core.values import Keys
from fepipe._network._slicing import cut
from fepipe.backends._conversion import cast, dtype_name
from fepipe.backends._protocol import Tensor

_SIGNATURE = inspect.signature(slicers.SlidingSlicer.__init__)


class SlidingSlicer(slicers.SlidingSlicer):
    """By default it leaves out a last window that does not fit, and it averages whole numbers as floats."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **(kwargs if len(args) > 2 else {"pad_mode": "drop", **kwargs}))

    __init__.__signature__ = _SIGNATURE.replace(  # type: ignore[attr-defined]
        parameters=[p.replace(default="drop") if p.name == "pad_mode" else p for p in _SIGNATURE.parameters.values()]
    )

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        as_floats = self.unslice_mode == "avg" and "float" not in dtype_name(slices[0])
        return super()._unslice_batch(cast(slices, "float32") if as_floats else slices, key)


def forward_slicers(slicers: Sequence[slicers.Slicer], data: Keys) -> list[Keys]:
    return [data | piece for piece in cut(slicers, data, lambda value: value)]


def reverse_slicers(slicers: Sequence[slicers.Slicer], data: Sequence[Keys], original_data: Keys) -> Keys:
    joined = {key: original_data.get(key, value) for key, value in data[0].items()}
    for slicer in slicers:
        for key in joined.keys() & slicer.unslice_inputs:
            joined[key] = slicer.unslice_batches([piece[key] for piece in data], key)
    return joined
