"""TensorOp, and the state of the step that it runs in."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fepipe._core.values import Keys
from fepipe._instrument._events import Subscriber
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._strategy import StepStrategy
from fepipe.ops._op import Op, State
from fepipe.ops._runner import Node

if TYPE_CHECKING:
    from fepipe.ops.tensorop._updates import Updates


class StepState(dict[str, Any]):
    """The `state` of a TensorOp.

    Its keys are `mode`, `epoch`, `step`, `batch_size`, `warmup`, `eager`, `req_grad`, `tape`, `deferred` and
    `loss_weights`. On TensorFlow the three numbers are tensors, so that a graph sees them change. An op whose output is
    a mean over tokens or pixels puts their count into `loss_weights`, under that output's key.

    Attributes:
        is_dry_run: the step is only being tried.
        retain: more than one op takes gradients.
        samples: how many samples the step counts for, which is 0 for a padding batch.
        total_samples: how many samples the whole batch has, in all processes.
        updates: takes each UpdateOp's gradients.
        summed_losses: those that add up over the batch, where this process has only a part of it.
    """

    backend: Backend
    strategy: StepStrategy
    is_dry_run: bool
    retain: bool
    summed_losses: Collection[str]
    samples: Tensor
    total_samples: Tensor
    updates: "Updates"
    # For each key that is computed from one loss alone, that loss.
    derived_from: Mapping[str, str]

    def weight_of(self, key: str) -> Tensor | None:
        """Return what a loss weighs against those of other batches, or None where that is its samples."""
        weights = self["loss_weights"]
        if not weights:
            return None
        weight = weights.get(key, weights.get(self.derived_from.get(key)))
        if weight is None or key in self.summed_losses:
            return None
        tensors = self.backend.tensors
        weight = tensors.cast(tensors.detach(weight), "float32") if tensors.is_tensor(weight) else weight
        weight = weight if tensors.is_tensor(weight) else tensors.from_numpy(np.array(weight, np.float32))
        return weight * tensors.constant(self.samples > 0, weight)

    def for_whole_batch(self, key: str, loss: Tensor) -> Tensor:
        """Scale this process's part of a summed loss up to the whole batch, so that the mean over all is the sum."""
        if key not in self.summed_losses:
            return loss
        like = self.backend.tensors.constant
        return loss * like(self.total_samples, loss) / like(self["batch_size"], loss)


class TensorOp(Op):
    """An op of a Network. Subclass it and write `forward`, which gets the framework's tensors with a batch axis.

    `state` has `mode`, `epoch`, `step`, `batch_size`, `warmup`, `eager` and `tape`. An op that takes gradients returns
    True from `fe_retain_graph`, and passes `tape=state["tape"]`. One that runs a model returns it from `get_fe_models`.
    Only `UpdateOp` has loss scaling and NaNTrace's protection. To resume, give it `state_dict` and `load_state_dict`.

    On TensorFlow the step runs as a graph. It is traced once, whatever the batch size, step or learning rate, so
    `state["epoch"]`, `state["step"]` and `state["batch_size"]` are tensors. Python code such as `print` runs only while
    the step is traced. `fit(eager=True)` runs op by op, so that `print` and a debugger work.

    | In a graph, when | Then |
    |---|---|
    | an axis changes its length | one more trace leaves that axis open |
    | an op or a layer reads `x.shape[0]` | one trace for each batch size; `tf.shape(x)[0]` needs none |
    | an op needs other sizes fixed | one trace for each shape; the fifth warns, and after 24 new shapes run eagerly |
    | a Trace changes a setting | one more trace; if that happens often, steps run eagerly |
    | the step uses `np.random` or `random` | it runs eagerly, and says so; `keras.random` keeps the graph |
    | an op changes a number or a string on itself | the same; a `keras.Variable` keeps the graph |
    | an op branches on a tensor | the step is traced with AutoGraph |
    | a model's `call` branches on a tensor | it fails; use `keras.ops.cond` or `eager=True` |
    | the graph fails | the step is tried eagerly, so that the error keeps its type and names the op |

    A setting is an argument of an op, a layer or an optimizer, or a variable or attribute that your code reads. Changes
    inside a list, dict or array count, up to 1,024 entries. After any other change, such as to a library's internals,
    call `system.renew_step()`.

    Attributes:
        mixes_samples: a sample's result is meant to depend on the others in its batch. `check_op` then allows that.
        stops_gradients: it detaches a value on purpose, so `check_op` does not test its gradient.
    """

    OP_FAMILY = "TensorOp"
    ACTIVITY_KIND = "tensorop"
    mixes_samples = False
    stops_gradients = False
    _built_for: str | None = None

    def child_ops(self) -> Sequence["TensorOp"]:
        return ()

    def build(self, framework: str, device: Any = None) -> None:
        """Make what the op needs. A Network calls this once, with "torch" or "tf"."""
        for op in self.child_ops():
            op.build(framework, device)

    def build_once(self, framework: str, device: object) -> None:
        """Call `build`, unless that has been done for this framework: a second call could reset the op's state."""
        if self._built_for != framework:
            self.build(framework, device)
            self._built_for = framework

    def get_fe_models(self) -> set[Model]:
        """Return the models that the op uses."""
        return {model for op in self.child_ops() for model in op.get_fe_models()}

    def get_fe_loss_keys(self) -> set[str]:
        """Return the keys of the losses that the op trains on."""
        return {key for op in self.child_ops() for key in op.get_fe_loss_keys()}

    def fe_retain_graph(self, retain: bool | None = None) -> bool | None:
        """Return anything but None if the op takes gradients, so that they are recorded."""
        answers = (op.fe_retain_graph(retain) for op in self.child_ops())
        return next((answer for answer in answers if answer is not None), None)

    def models_updated_within(self) -> Sequence[Model]:
        """Return the models that the op updates before it ends, whose old weights later gradients may need."""
        return ()

    def transform(self, data: Mapping[str, Any], mode: str = "train") -> Keys:
        """Run this op alone on one batch, eagerly, whatever its `mode` and `ds_id`. No weight changes.

        Args:
            data: arrays or tensors. With no model and no tensor, the op runs on NumPy arrays.

        Returns:
            A new dict with the batch's keys and the op's outputs.
        """
        from fepipe.ops.tensorop._step import run_alone

        return run_alone(self, data, mode)

    def execute_node(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        values = list(map(store.__getitem__, self.inputs))
        returned = self.forward(values if self.in_list else node.argument(values), state)
        if self.outputs and not self.out_list and returned is not None:
            store[self.outputs[0]] = returned
        elif self.outputs:
            store.update(zip(self.outputs, node.results(returned), strict=True))


class OpOfModel(TensorOp):
    """An op that uses the one model in its `model`, or none if that is None."""

    model: Model

    def get_fe_models(self) -> set[Model]:
        return set() if self.model is None else {self.model}

    def begin_steps(self) -> None:
        """Look again at the model, which may have changed since the last run of steps."""
