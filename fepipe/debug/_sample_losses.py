"""Find each sample's loss from what a step has kept of the ops behind that loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe._core.blame import add_context
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, leaves, map_leaves
from fepipe.backends._conversion import to_number
from fepipe.debug._check._attributes import UsersAttributes, UsersGlobals
from fepipe.errors import ConfigError
from fepipe.ops._runner import Node
from fepipe.ops.tensorop._inner_keys import unfused, why_not_again, writer_of
from fepipe.ops.tensorop._losses import LossOp
from fepipe.ops.tensorop._plan import StepPlan
from fepipe.ops.tensorop._step import dry_run

# What half precision may lose in a sum.
_ROUNDING = 0.02


class SampleLosses:
    """A sample's loss is what it would have as a batch of its own.

    The built-in losses tell that within the step. Any other op runs again, on one sample at a time.

    Args:
        kept: the step's inner values.
        trusted: the ops that have been seen to take a mean or sum over the samples. Others are tested, and added.
    """

    def __init__(self, plan: StepPlan, kept: Keys, size: int, epoch: int, step: int, trusted: set[int]) -> None:
        self._plan = plan
        self._nodes = unfused(plan.nodes)
        self._kept = kept
        self._size = size
        self._counters = epoch, step, 1
        self._trusted = trusted

    def of(self, key: str, is_trained: bool) -> np.ndarray:
        node = writer_of(key, self._nodes)
        try:
            if node is None:
                raise ConfigError("No TensorOp writes it.")
            values = [to_number(each) for each in self._each(node, key)]
            if not (is_trained or isinstance(node.op, LossOp)) and any(np.size(each) > 1 for each in values):
                raise ConfigError(
                    f"{key!r} is not a loss: it has several numbers for each sample, and no UpdateOp trains on it. "
                    f"Name a loss before ':samples', or ask for {key!r} itself."
                )
            return np.array([np.mean(each) for each in values])
        except Exception as error:
            add_context(error, f"That happened while the loss of each sample was found, for '{key}:samples'.")
            raise

    def _has_rows(self, value: object) -> bool:
        return tuple(getattr(value, "shape", ()))[:1] == (self._size,)

    def _each(self, node: Node, key: str) -> list[Any]:
        """Return what the op would write under this key, for each sample."""
        seen = self._kept[node.number]
        whole = seen["outputs"].get(key)
        if key == node.op.outputs[0] and self._has_rows(seen.get("samples")):
            return list(to_number(seen["samples"])[:, None] if self._has_rows(whole) else to_number(seen["samples"]))
        if self._has_rows(whole):
            return [self._row(whole, row) for row in range(self._size)]
        if reason := why_not_again(self._plan, node):
            raise ConfigError(
                f"{key!r} has no value for each sample, and cannot be computed again, since {reason}. Name a loss "
                "that comes before it, or compute the loss from the model's predictions in an op of its own."
            )
        columns = {name: self._column(node, name) for name in seen["inputs"]}
        owners = [node.op, getattr(node.op, "fn", None)]
        alone = StepPlan([node], self._plan.backend, self._plan.mode)
        with preserved(UsersAttributes(owners), UsersGlobals(owners)), dry_run(alone, wanted=[key]) as step:
            batches = ({name: column[row] for name, column in columns.items()} for row in range(self._size))
            found = [step(batch, *self._counters).outputs[key] for batch in batches]
        reduces = any(len(getattr(leaf, "shape", ())) for leaf in leaves(seen["inputs"]))
        if reduces and whole is not None and not len(whole.shape):
            self._require_mean_or_sum(node, key, float(to_number(whole)), np.array(list(map(to_number, found))))
        return found

    def _column(self, node: Node, name: str) -> list[Any]:
        """Return one input of an op, for each sample."""
        seen = self._kept[node.number]
        value, attached = seen["inputs"][name], seen["attached"][name]
        writer = writer_of(name, self._nodes[: self._nodes.index(node)])
        if writer is not None and not any(map(self._has_rows, leaves(value))):
            return self._each(writer, name)
        column = [self._row(value, row) for row in range(self._size)]
        if attached and self._plan.backend:
            for row, own in enumerate(column):
                self._plan.backend.hooks.attach(own, self._row(attached, row))
        return column

    def _row(self, value: Any, row: int) -> Any:
        if isinstance(value, Mapping):
            return {key: self._row(item, row) for key, item in value.items()}
        is_by_sample = isinstance(value, list) and len(value) == self._size and not all(map(self._has_rows, value))
        if is_by_sample:
            return value[row : row + 1]
        return map_leaves(lambda leaf: leaf[row : row + 1] if self._has_rows(leaf) else leaf, value)

    def _require_mean_or_sum(self, node: Node, key: str, whole: float, each: np.ndarray) -> None:
        """A mean with weights, as over tokens, lies between the least and the greatest."""
        each = each[np.isfinite(each)]
        if id(node.op) in self._trusted or len(each) < 2 or not np.isfinite(whole):
            return
        slack = _ROUNDING * abs(whole) + 1e-6
        if not (each.min() - slack <= whole <= each.max() + slack or abs(each.sum() - whole) <= slack):
            raise ConfigError(
                f"{key!r} of {node} is not a mean or sum over the samples: it is {whole:.4g} for the batch, and from "
                f"{each.min():.4g} to {each.max():.4g} for its samples alone. Have the op give one value for each "
                "sample, of which the UpdateOp takes the mean."
            )
        self._trusted.add(id(node.op))
