"""The Op base class."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fepipe._core.keys import Declaration, Names

if TYPE_CHECKING:
    from fepipe._instrument._events import Subscriber
    from fepipe.ops._runner import Node

State = dict[str, Any]


class Op(Declaration):
    """One step of a Pipeline or Network: it reads keys, computes, and writes keys.

    Args:
        inputs: the keys to read. `forward` gets the bare value for a str, a list for a list, and None for None.
        outputs: the keys to write. A str takes the whole result, and a list takes it apart by position. With no
            outputs the result is dropped, which is the way to write an op that prints or asserts.
        mode: where the op runs, among "train", "eval", "test" and "infer". "!train" means the other three, and
            None means all. Built-in augmentations are random only in training, unless this names other modes.
        ds_id: the named datasets that the op runs on. "!a" means all but "a", and None means all.
    """

    OP_FAMILY = "plain Op"
    ACTIVITY_KIND = "op"

    def __init__(self, inputs: Names = None, outputs: Names = None, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.in_list = not (inputs is None or isinstance(inputs, str))
        self.out_list = not (outputs is None or isinstance(outputs, str))

    def forward(self, data: Any, state: State) -> Any:
        """Compute the outputs from the inputs. `state["mode"]` is the mode."""
        return data

    def __repr__(self) -> str:
        inner = ", ".join(type(op).__name__ for op in self.child_ops())
        name = f"{type(self).__name__}[{inner}]" if inner else type(self).__name__
        inputs, outputs = (", ".join(getattr(self, side, ())) for side in ("inputs", "outputs"))
        return f"{name}({inputs or '()'} -> {outputs or '()'})" if inputs or outputs else f"{name}()"

    def child_ops(self) -> Sequence["Op"]:
        """Return the ops that this one wraps."""
        return ()

    def removed_keys(self) -> Sequence[str]:
        return ()

    def is_left_out(self, mode: str) -> bool:
        """Tell whether it would change nothing in a mode that it runs in."""
        return False

    def follow_channels(self, moved: dict[str, "Op"]) -> None:
        """Keep up a record of the keys whose channels an op has put first, and refuse any that this one would ruin."""
        if not self.child_ops():
            for key in self.outputs:
                moved.pop(key, None)

    def execute_node(self, node: "Node", store: Any, state: State, subscriber: "Subscriber | None") -> None:
        """Read the inputs from the store, run, and write the outputs to it."""
        raise NotImplementedError
