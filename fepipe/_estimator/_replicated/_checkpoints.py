"""A checkpoint of several ranks is that of rank 0, and beside it what each of the others has that differs."""

from collections.abc import Iterator, Mapping, Sequence

from fepipe._core.digest import digest
from fepipe._core.keys import Declaration, merges_states
from fepipe._core.stateful import StateDict
from fepipe._estimator._state import named
from fepipe._estimator._system import System
from fepipe._pipeline._iterator import BatchIterator
from fepipe.backends._built import built
from fepipe.backends._collectives import Collectives
from fepipe.backends._stored import copied
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop import UpdateOp
from fepipe.schedule import _items_ever


def _groups(state: StateDict) -> dict[str, StateDict]:
    """Return the dicts of a run's state whose entries may differ from rank to rank."""
    network = state["network"]
    groups = {"place": state["place"], "traces": state["traces"], "pipeline_ops": state["pipeline_ops"]}
    groups |= {"ops": network["ops"], "random": network["random"]}
    return groups | {f"model {number}": model["weights"] for number, model in enumerate(network["models"])}


def _without_weights(system: System, groups: dict[str, StateDict]) -> dict[str, StateDict]:
    for number, model in enumerate(system.network.models):
        weights, entries = built(model).backend.models.weights(model), groups[f"model {number}"]
        same = set(map(id, weights.values()))  # A tied weight has other names too.
        rest = {name: value for name, value in entries.items() if name not in weights and id(value) not in same}
        groups[f"model {number}"] = copied(rest)
    return groups


def of_all_ranks(system: System, collectives: Collectives, state: StateDict) -> StateDict:
    """Every rank must call it."""
    lead, *others = collectives.gather(_without_weights(system, _groups(state)))
    only_lead = {name for name, trace in named(_items_ever(system.traces)).items() if trace.rank_zero_only}  # type: ignore[attr-defined]

    def changes(own: StateDict, first: StateDict) -> StateDict:
        names = (own.keys() | first.keys()) - only_lead
        return {name: own.get(name) for name in sorted(names) if digest(own.get(name)) != digest(first.get(name))}

    return state | {"ranks": [{group: changes(own[group], lead[group]) for group in lead} for own in others]}


def _changed(entries: StateDict, changes: StateDict) -> StateDict:
    return {
        name: value for name, value in (entries | dict(changes)).items() if value is not None or name not in changes
    }


def _pooling(system: System) -> Iterator[tuple[str, str, Declaration]]:
    traces = _items_ever([system.monitor_trace, *system.traces])
    groups = {"traces": named(traces), "ops": named(ops_in(system.network.ops))}
    return ((group, name, owner) for group in groups for name, owner in groups[group].items() if merges_states(owner))


def take_own_part(system: System, state: StateDict) -> bool:
    """Turn a checkpoint into this rank's, in place. Return whether it came from as many ranks as there are now."""
    groups = _groups(state)
    everyone: Sequence[Mapping[str, StateDict]] = [{group: {} for group in groups}, *state.pop("ranks", ())]
    was_sharded, is_sharded = bool(state.get("sharded")), system.strategy.is_sharded
    if len(everyone) == system.world_size and was_sharded == is_sharded:
        for group, changes in everyone[system.rank].items():
            entries = _changed(groups[group], changes) if group != "place" else groups[group] | changes
            groups[group].clear()
            groups[group].update(entries)
        return True
    for group, name, owner in _pooling(system):
        states = [each for changes in everyone if (each := changes[group].get(name, groups[group].get(name)))]
        own = states[system.rank :: system.world_size]
        if isinstance(owner, UpdateOp):  # Sharded gradients have been added up over the ranks already.
            if was_sharded and is_sharded:
                continue
            own = states if is_sharded else states[: not system.rank] if was_sharded else own
        if states:
            groups[group][name] = owner.merge_states(states[0], own)
    position = state["place"]
    if position["data"] is not None:
        batches = state["counters"]["batch_idx"] - position["batches_before"]
        position["data"] = BatchIterator.for_other_ranks(position["data"], batches)
    return False
