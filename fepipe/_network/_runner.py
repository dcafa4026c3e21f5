"""A Network within a run."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from fepipe._network._network import Network, NetworkPlan, set_modes
from fepipe.backends._built import attach, built
from fepipe.backends._protocol import Model
from fepipe.backends._strategy import ONE_PROCESS, StepStrategy
from fepipe.ops._runner import keys_needed, ops_in
from fepipe.ops.tensorop._plan import models_of
from fepipe.ops.tensorop._step import Step, StepOptions
from fepipe.ops.tensorop._update import UpdateOp
from fepipe.schedule import _at_epoch, _items_ever


class NetworkRunner:
    """What the loop, or a prediction, does with a Network during one call."""

    def __init__(self, network: Network, strategy: StepStrategy = ONE_PROCESS) -> None:
        self._network = network
        self._strategy = strategy
        self._steps: dict[Hashable, Step] = {}

    def step(self, plan: NetworkPlan, wanted: Collection[str] | None, options: StepOptions) -> Step:
        """Return the plan's step. A graph is traced again only if something that is fixed inside it has changed."""
        network = self._network
        wanted = None if wanted is None else frozenset(keys_needed(plan.pops, wanted))
        ops = [*(node.op for node in plan.nodes), *plan.slicers]
        name = (plan.mode, *map(id, ops), wanted, options, *map(_fixed_parts, network.models))
        if name not in self._steps:
            options = replace(options, optimise=network.compile and self._strategy.allows_compiling())
            trained = dict.fromkeys((op.loss_name, op.model) for op in _update_ops(network) if op.gradients is None)
            step_plan = plan.step_plan()
            step_type = step_plan.step_type or Step
            self._steps[name] = step_type(step_plan, wanted, options, sorted(network.get_loss_keys()), list(trained))
        if plan.mode != "train":
            set_modes(network, plan.mode)
        self._steps[name].begin(self._strategy)
        return self._steps[name]

    def forget_steps(self) -> None:
        self._steps = {}

    def end_training(self) -> None:
        for model in models_of(_update_ops(self._network)):
            if model.current_optimizer is not None:
                built(model).backend.optimizers.end_training(model.current_optimizer)


def _update_ops(network: Network) -> list[UpdateOp]:
    return [op for op in ops_in(network.ops) if isinstance(op, UpdateOp)]


def _fixed_parts(model: Model) -> tuple[int, ...]:
    return id(model.current_optimizer), *map(id, built(model).backend.models.trainable(model)())


def select_optimizers(network: Network, epoch: int) -> None:
    for model in network.models:
        if hasattr(model.optimizer, "get_current_value"):
            attach(model, current_optimizer=_at_epoch(model.optimizer, epoch))


def require_usable_optimizers(network: Network) -> None:
    updated = models_of(_update_ops(network))
    for model in updated:
        for optimizer in _items_ever([model.optimizer]):
            built(model).backend.optimizers.require_usable(optimizer, model, updated)
