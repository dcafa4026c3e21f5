"""Ops that run a function or remove keys."""

from collections.abc import Callable, Sequence
from typing import Any

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe.ops._op import State
from fepipe.ops._runner import Node, Observer
from fepipe.ops.tensorop._base import TensorOp


class LambdaOp(TensorOp):
    """Call `fn(*inputs)` on the batch's tensors."""

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Names = None,
        outputs: Names = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.fn = checks.function("fn", fn)
        self.in_list = True

    def forward(self, data: list[Any], state: State) -> Any:
        return self.fn(*data)


class Delete(TensorOp):
    """Remove keys."""

    def __init__(self, keys: Names, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(keys, None, mode, ds_id)

    def _removed_keys(self) -> Sequence[str]:
        return self.inputs

    def _execute(self, node: Node, store: dict[str, Any], state: State, observer: Observer | None) -> None:
        for key in self.inputs:
            store.pop(key, None)
