"""Turn a crash, or a value that is not finite, into a finding."""

import re
import traceback
from dataclasses import replace

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.files import is_library_file
from fepipe._core.values import Keys, batch_length, is_floats, leaves
from fepipe._estimator._state import random_state
from fepipe._pipeline._iterator import BatchIterator
from fepipe.debug._check._findings import Finding, found
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.debug._nan._search import search
from fepipe.errors import DisconnectedLossError, NonFiniteError
from fepipe.ops._runner import Node, walk
from fepipe.ops.tensorop._op_states import own_generators

# What fepipe and the frameworks say of bugs that have a code.
_MESSAGES = {
    "device-mismatch": r"same device|different devices|not on the expected device|meta tensor|is on (meta|cpu|cuda)",
    "broadcast": r"would broadcast|Using a target size|Target size .* must be the same",
    "not-probabilities": r"expects probabilities|elements of input should be between 0 and 1",
    "loss-mismatch": r"is out of range|cross-entropy needs|of target should be between|Target \S+ is out of bounds"
    r"|label value of \S+ which is outside",
    "inputs-unscaled": r"seem to be scaled already",
    "batch-norm": r"more than 1 value per channel",
    "not-updated": r"Unknown variable: ",
    "kept-graph": r"backward through the graph a second time",
}
_SHAPES = re.compile(r"prediction has shape \((\d+).* target \((\d+)|batch_size \((\d+)\).*batch_size \((\d+)\)")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def code_of(error: BaseException) -> str:
    message = str(error)
    if isinstance(error, DisconnectedLossError):
        return "no-gradient"
    if isinstance(error, NonFiniteError):
        return "non-finite"
    if (shapes := _SHAPES.search(message)) and len({int(size) for size in shapes.groups() if size}) > 1:
        return "samples-dropped"
    return next((code for code, pattern in _MESSAGES.items() if re.search(pattern, message)), "step-failed")


def crashed(error: BaseException) -> Finding:
    story = _COLOURS.sub("", "".join(traceback.format_exception_only(error))).strip().removeprefix("fepipe.errors.")
    frames = traceback.extract_tb(error.__traceback__)
    own = [f"{frame.filename}:{frame.lineno}" for frame in frames if not is_library_file(frame.filename)]
    declared = re.findall(r"declared at (.+?:\d+)\)", story)
    source = own[-1] if own else next(iter(declared), None)
    level = None if isinstance(error, Warning) else "error"
    return found(code_of(error), story, op=getattr(error, "fepipe_op", None), source=source, level=level, is_root=True)


def _keys_with_nan(batch: Keys) -> list[str]:
    return [key for key, value in batch.items() if any(is_floats(x) and np.isnan(x).any() for x in leaves(value))]


def crashed_on(batch: Keys, error: BaseException) -> Finding:
    """A loss that refuses a NaN blames the range of the prediction, so the batch is looked at first."""
    finding = crashed(error)
    if finding.code in ("not-probabilities", "loss-mismatch") and (keys := _keys_with_nan(batch)):
        evidence = f"The batch holds NaN in {quoted(keys)}, and the step fails: {finding.evidence}"
        return replace(finding, code="non-finite", evidence=evidence, key=keys[0], fix="Fill in the missing values.")
    return finding


def non_finite(probe: FullProbe, batch: Keys, when: str, mode: str = "train") -> Finding:
    """Search a step that is not finite with the present weights."""
    ops = [node.op for node in walk(probe.nodes)]
    loaded = probe.loaded_batches(mode)
    place = next((n for n, each in enumerate(loaded) if each.data is batch), None)
    before = BatchIterator.state_following(loaded[place - 1]) if place else None
    samples = [] if place is None else loaded[place].refs()
    random = random_state(probe.backend, own_generators(ops))
    request = replace(probe.request(mode), peek=True)
    incident = Incident(request, before, 0, batch, batch_length(batch), samples, random, {})
    if (result := search(Rerun(probe.pipeline, probe.network, incident))) is None:
        return found("non-finite", f"A loss or a gradient was not finite {when}, and is finite when it is run again.")
    return told(result[0], when, result[1], bool(_keys_with_nan(batch)))


def told(report: NaNReport, when: str, node: Node | None, is_root: bool) -> Finding:
    lines = report.sample_lines()
    guilty = f" Samples: {'; '.join(lines)}." if lines else ""
    evidence = f"{report.headline.rpartition(' (')[0]}, {when}.{guilty} {report.cause}"
    where = {"layer": report.layer, "key": report.key, "source": report.source}
    return found("non-finite", evidence, node, fix=report.remedy, is_root=is_root, **where)
