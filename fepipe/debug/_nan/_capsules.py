"""A failed step in a file, and its replay in another process."""

import bdb
import pdb
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fepipe._core import checks, store
from fepipe._core.digest import digest
from fepipe._core.files import PathLike
from fepipe._core.seeds import stored_ref
from fepipe._core.stateful import Attributes, StateDict, preserved
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._migrations import load_upgraded
from fepipe._estimator._state import NetworkState, load_network_state, network_state, storable
from fepipe._estimator._warmup import warm_up
from fepipe._instrument._layers import layer_names
from fepipe._network._network import NetworkPlan
from fepipe._network._runner import select_optimizers
from fepipe._pipeline._request import Request
from fepipe.backends._built import built
from fepipe.backends._shared import replacing_methods
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.debug._nan._search import search
from fepipe.debug._nan._upstream import remake_batch
from fepipe.debug._spikes._examining import Jump, SpikeRerun, examine
from fepipe.debug._spikes._report import SpikeReport
from fepipe.errors import CheckpointError
from fepipe.ops._runner import Node, walk

_REQUEST_FIELDS = ("mode", "epoch", "ds_id", "fit", "steps", "share")
_PLAIN_FIELDS = ("data_state", "step", "size", "random", "op_states", "losses", "norms")


def stored_incident(incident: Incident) -> StateDict:
    return {
        "request": {name: getattr(incident.request, name) for name in _REQUEST_FIELDS},
        "samples": [asdict(sample) for sample in incident.samples],
        "batch": storable(incident.batch),
        **{name: getattr(incident, name) for name in _PLAIN_FIELDS},
    }


def incident_from(content: StateDict) -> Incident:
    samples = [stored_ref(sample) for sample in content["samples"]]
    fields: StateDict = content | {"request": Request(**content["request"]), "samples": samples}
    return Incident(**fields)


def save_capsule(path: Path, rerun: Rerun, report: object, weights_clean: bool) -> None:
    if any(built(model).is_sharded for model in rerun.network.models):
        raise CheckpointError("No capsule is saved with --fsdp, since it would have to hold the whole model.")
    content = stored_incident(rerun.incident)
    facts = {"seed": rerun.pipeline.seed, "report": str(report), "weights_clean": weights_clean}
    if isinstance(rerun, SpikeRerun):
        facts["jump"] = asdict(rerun.jump)
    store.save(path, {"incident": content, "network": network_state(rerun.network), **facts}, "capsule")


@dataclass(frozen=True)
class Replay:
    """What came of replaying a capsule. `report` is None when the step is now clean."""

    step: int
    report: NaNReport | SpikeReport | None
    note: str
    is_of_a_spike: bool = False

    @property
    def clean(self) -> bool:
        """Whether the step's losses, gradients and buffers are now finite, or for a spike, within their limits."""
        return self.report is None

    def __str__(self) -> str:
        how = "it no longer jumps" if self.is_of_a_spike else "its losses, gradients and buffers are finite"
        verdict = f"Step {self.step} is now clean: {how}."
        return f"{self.report or verdict}\n{self.note}".strip()


def replay(capsule: PathLike, estimator: Estimator, *, debugger: bool = False) -> Replay:
    """Run a capsule's step again, eagerly, with the Estimator's present code. The Estimator is left as it was.

    The batch is made anew from the dataset where that is possible, so that a fix to the data or the Pipeline counts.
    Make the Estimator with the arguments that the run had, or it may have other data, on which the step is clean too.

    Args:
        capsule: the file with a failed step that NaNTrace or SpikeTrace left in its `save_dir`.
        debugger: if the step still fails, run it once more and open pdb in the layer or op that causes it.
    """
    checks.flag("debugger", debugger)
    stored = load_upgraded(capsule, "capsule")
    if not stored["weights_clean"]:
        raise CheckpointError(
            f"This step cannot be replayed, since its weights are those after it.\n{stored['report']}"
        )
    pipeline, network = estimator.pipeline, estimator.network
    incident = incident_from(stored["incident"])
    request = incident.request
    if not all(network.backend and network.backend.models.weights(model) for model in network.models):
        warm_up(estimator.system, (), [request.mode], [request.epoch])
    optimizers = (Attributes(model, "current_optimizer") for model in network.models)
    with preserved(NetworkState(network), *optimizers, Attributes(pipeline.opener, "fixed_seed")):
        pipeline.opener.fixed_seed = stored["seed"]
        select_optimizers(network, request.epoch)
        load_network_state(network, stored["network"], quiet=True)
        as_stored = incident
        incident, note = _with_fresh_batch(estimator, incident)
        NetworkPlan(network, request.mode, request.epoch, request.ds_id).keys_after(incident.batch)
        if "jump" in stored:
            spike = examine(SpikeRerun(pipeline, network, incident, Jump(**stored["jump"])))
            return Replay(incident.step, spike, note, is_of_a_spike=True)
        rerun = Rerun(pipeline, network, incident)
        report, node = search(rerun) or (None, None)
        if report is None and incident is not as_stored and note and _still_fails(estimator, as_stored):
            note += (
                " On the capsule's own batch the step still fails. If you have repaired neither the data nor the "
                "Pipeline, this is other data: give the script the arguments that the run had."
            )
        if debugger and report is not None:
            _debug(rerun, report, node)
        return Replay(incident.step, report, note)


def _still_fails(estimator: Estimator, incident: Incident) -> bool:
    try:
        return Rerun(estimator.pipeline, estimator.network, incident).fails_on(incident.batch)
    except Exception:  # The Network may no longer take the keys or shapes of that batch.
        return False


def _with_fresh_batch(estimator: Estimator, incident: Incident) -> tuple[Incident, str]:
    loaded = remake_batch(estimator.pipeline, incident)
    if loaded is None:
        return incident, "The batch is the capsule's, because its source cannot be replayed."
    now = storable({key: loaded.data.get(key) for key in incident.batch})
    changed = [key for key in incident.batch if digest(now[key]) != digest(incident.batch[key])]
    note = f"The Pipeline now gives other values than the capsule holds for {', '.join(map(repr, changed))}."
    return replace(incident, batch=loaded.data, size=loaded.size, samples=loaded.refs()), note if changed else ""


def _under_pdb(call: Callable[..., object], *args: object, **kwargs: object) -> object:
    result = pdb.runcall(call, *args, **kwargs)
    if result is None:  # That is the only sign that the user has quit.
        raise bdb.BdbQuit
    return result


def _debug(rerun: Rerun, report: NaNReport, node: Node | None) -> None:
    print(report)
    pipeline, incident = rerun.pipeline, rerun.incident
    replayable = report.repeated and remake_batch(pipeline, incident) is not None
    plan, rows = pipeline.opener.revisit(report.samples[0]) if replayable else (None, None)
    if node is None or (report.op == "Batch" and getattr(node.op, "collate_fn", None) is None):
        sample = incident.batch if rows is None or node is not None else rows.row()
        print("There is no code of an op to step through. `sample` holds the data.")
        pdb.runeval("sample", {"sample": sample, "plan": plan, "report": report})
        return
    layer = dict(layer_names(rerun.backend, rerun.plan.models)).get(report.layer or "")
    if layer is not None:
        entering = rerun.backend.models.wrapping([(layer, _under_pdb)])
    else:
        method = next(name for name in ("fn", "collate_fn", "forward") if getattr(node.op, name, None) is not None)
        entering = replacing_methods(method, [(node.op, _under_pdb)])
    with entering, suppress(bdb.BdbQuit):
        if report.stage != "pipeline":
            rerun.fails_on(incident.batch)
        elif plan is not None and any(each.op is node.op for each in walk(plan.on_samples)):
            pipeline.inspect(report.samples[0], verbose=False)
        else:
            remake_batch(pipeline, incident)
