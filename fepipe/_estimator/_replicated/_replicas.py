"""Keep the ranks' copies of the seed, the data and the models the same."""

from collections.abc import Sequence

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.digest import digest
from fepipe._core.stateful import StateDict
from fepipe._core.users_code import users_classes
from fepipe._estimator._provenance import describe_data
from fepipe._estimator._system import System
from fepipe._estimator._trace import PerDSTrace, Trace
from fepipe.backends._built import attach, built
from fepipe.backends._collectives import Collectives
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._shared import LAZY_SEED
from fepipe.errors import ConfigError, DataError, RankError
from fepipe.schedule import _items_ever

# Machines of different kinds may round differently.
_DRIFT = 1e-4
# Keras keeps a layer's generator among its buffers.
_SEED = "seed_generator_state"
# These decide when the ranks wait for each other.
_SETTINGS = ("total_epochs", "max_steps", "eval_every", "train_steps_per_epoch", "eval_steps_per_epoch", "log_steps")


def start_alike(system: System, collectives: Collectives) -> None:
    pipeline, models = system.pipeline, system.network.models
    lazy = [getattr(model, LAZY_SEED, None) for model in models]
    own = {"seed": pipeline.seed, "lazy": lazy, "data": describe_data(pipeline), "traces": _joint_traces(system)}
    everyone = collectives.gather(own | {"settings": {name: getattr(system, name) for name in _SETTINGS}})
    lead = everyone[0]
    for rank, other in enumerate(everyone):
        _compare_data(lead["data"], other["data"], rank, quiet=system.rank > 0)
        _compare_definitions(lead, other, rank)
    pipeline.opener.chosen_seed = lead["seed"]
    pipeline.opener.fixed_seed = None if pipeline.opener.fixed_seed is None else lead["seed"]
    for model, seed in zip(models, lead["lazy"], strict=True):
        if seed is not None:
            attach(model, **{LAZY_SEED: seed})
    share_weights([model for model in models if not hasattr(model, LAZY_SEED)], collectives)


def _joint_traces(system: System) -> list[str]:
    """Name those of fepipe's Traces, and of their subclasses, that run on every rank. Many wait for the others."""
    kinds = (type(trace) for trace in _items_ever(system.traces) if not trace.rank_zero_only)
    bases = (next(base for base in kind.__mro__ if base not in users_classes(kind)) for kind in kinds)
    return [base.__name__ for base in bases if issubclass(base, Trace) and base not in (Trace, PerDSTrace)]


def _compare_definitions(lead: StateDict, other: StateDict, rank: int) -> None:
    if lead["traces"] != other["traces"]:
        first, second = (", ".join(each["traces"]) or "none" for each in (lead, other))
        raise ConfigError(
            f"Every rank needs the same of fepipe's Traces, in the same order, but rank 0 has {first} and rank {rank} "
            f"has {second}. Add them on all ranks: they print and write their files on rank 0 alone anyway."
        )
    for name, value in lead["settings"].items():
        if value != other["settings"][name]:
            raise ConfigError(
                f"Every rank needs the same {name.removeprefix('total_')}, but it is {value} on rank 0 and "
                f"{other['settings'][name]} on rank {rank}."
            )


def _compare_data(lead: StateDict, other: StateDict, rank: int, quiet: bool) -> None:
    advice = "Every rank needs the whole of the same data: give each split, shuffle or random array a seed."
    for name in lead.keys() | other.keys():
        first, second = lead.get(name, {}), other.get(name, {})
        if any(first.get(fact) != second.get(fact) for fact in ("length", "content")):
            sizes = f"{first.get('length')} samples on rank 0 and {second.get('length')} on rank {rank}"
            raise DataError(f"{name} is not the same on every rank: it has {sizes}, which differ. {advice}")
        if first != second and not quiet:
            warn(f"{name} seems to hold other samples on rank {rank} than on rank 0. {advice}")


def share_weights(models: Sequence[Model], collectives: Collectives) -> None:
    """Give every rank the weights and buffers of rank 0, unless it has them."""
    for model in (model for model in models if not built(model).is_sharded):
        backend = built(model).backend
        state = backend.state.model_state(model)
        forms, marks = zip(
            *collectives.gather([{k: np.shape(v) for k, v in state.items()}, digest(state)]), strict=True
        )
        if any(form != forms[0] for form in forms):
            raise ConfigError(f"{model.model_name!r} has other layers on some ranks than on rank 0.")
        if len(set(marks)) > 1:
            backend.state.load_model_state(model, collectives.from_rank_zero(lambda state=state: state))  # type: ignore[misc]


def _floats(model: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    dtype = built(model).backend.tensors.dtype
    return {name: tensor for name, tensor in tensors.items() if "float" in dtype(tensor)}


def average_buffers(models: Sequence[Model], collectives: Collectives) -> None:
    """Batch norm's running statistics follow each rank's own samples. Counters become those of rank 0."""
    backend = collectives.backend
    buffers = [live for model in models for name, live in backend.models.buffers(model).items() if _SEED not in name]
    if not buffers:
        return
    values = [np.array(backend.tensors.to_numpy(buffer)) for buffer in buffers]
    marks = collectives.table(*(int(digest(value)[:12], 16) for value in values))
    differing = np.flatnonzero((marks != marks[0]).any(0))
    if len(differing):
        shares = [
            1 / collectives.rank.count if value.dtype.kind == "f" else collectives.rank.number == 0 for value in values
        ]
        means = collectives.sum(np.concatenate([values[n].ravel().astype(np.float64) * shares[n] for n in differing]))
        parts = np.split(means, np.cumsum([values[number].size for number in differing])[:-1])
        for number, part in zip(differing, parts, strict=True):
            backend.graphs.assign(buffers[number], part.reshape(values[number].shape).astype(values[number].dtype))


def drift(models: Sequence[Model], collectives: Collectives) -> tuple[str, str] | None:
    """Return the name of the first weight that differs between ranks, and what was measured."""
    backend = collectives.backend
    models = [model for model in models if not built(model).is_sharded]
    weights = [(model, *entry) for model in models for entry in _floats(model, backend.models.weights(model)).items()]
    if not weights:
        return None
    marks = np.zeros((collectives.rank.count, len(weights), 2))
    for place, (_, _, weight) in enumerate(weights):
        values = np.nan_to_num(backend.tensors.to_numpy(weight).ravel(), posinf=0, neginf=0).astype(np.float64)
        # Signs that follow no pattern of the weights keep changes from cancelling out.
        signs = np.resize(np.random.default_rng(0).choice([-1.0, 1.0], 1021), values.size)
        marks[collectives.rank.number, place] = values @ signs, np.linalg.norm(values)
    marks = collectives.sum(marks)
    gaps = np.abs(marks - marks[0]).max(2) / (marks[:, :, 1].max(0) + 1e-30)
    for place, rank in zip(*np.nonzero(gaps.T > _DRIFT), strict=True):
        model, name, _ = weights[place]
        gap = f"by about {gaps[rank, place]:.2%} of its size"
        return name, f"The weight {name} of {model.model_name!r} differs between ranks 0 and {rank}, {gap}."
    return None


def require_no_drift(system: System, collectives: Collectives) -> None:
    if found := drift(system.network.models, collectives):
        raise RankError(
            f"The replicas have drifted apart by step {system.global_step} (replicas-drifted). {found[1]} Look for an "
            "op or Trace that changes weights, the learning rate or the optimizer on one rank, or from its own samples."
        )
