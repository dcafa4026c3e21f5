"""Bring back the batch of a past step."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import checks, seeds
from fepipe._core.blame import counted, quoted, warn
from fepipe._core.cluster import this_rank
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import title
from fepipe._core.seeds import SampleRef
from fepipe._core.stateful import StateDict, preserved
from fepipe._core.values import Keys, facts_of
from fepipe._estimator import _provenance as provenance
from fepipe._estimator import _settings as settings
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._handlers import handlers
from fepipe._estimator._migrations import load_upgraded
from fepipe._estimator._route import Route
from fepipe._estimator._system import System
from fepipe._pipeline._inspection import Inspection
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._visits import LoadedBatch
from fepipe.debug._listing import Tabular, TextTable
from fepipe.debug._past._finding import PastRun
from fepipe.errors import CheckpointError, ConfigError, ShapeError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._op_states import OpStates

_MOST_LISTED = 8


def _joined(key: str, values: Sequence[Any]) -> object:
    first = values[0]
    if all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values):
        return {name: _joined(name, [value[name] for value in values]) for name in first}
    if all(isinstance(value, list) for value in values):
        return [row for value in values for row in value]
    if all(
        isinstance(v, np.ndarray) and v.ndim and (v.shape[1:], v.dtype) == (first.shape[1:], first.dtype)
        for v in values
    ):
        return np.concatenate(values)
    raise ShapeError(
        f"This step's {len(values)} batches differ too much in {key!r} to be joined. Read them in .batches."
    )


class PastBatch(Tabular):
    """What the Pipeline gave in one step.

    Attributes:
        batches: one dict of arrays, or one for each batch of an accumulated step, and within it for each rank.
        samples: the SampleRef of each row, through all the batches.
    """

    def __init__(self, pipeline: Pipeline, step: int, batches: Sequence[LoadedBatch]) -> None:
        self.step = step
        self.batches: list[Keys] = [batch.data for batch in batches]
        self.samples: list[SampleRef] = [ref for batch in batches for ref in batch.refs()]
        self._pipeline = pipeline

    @property
    def data(self) -> Keys:
        """The batch, with the keys that the Network and the Traces read. Several batches are joined."""
        if len(self.batches) == 1:
            return self.batches[0]
        keys = dict.fromkeys(key for batch in self.batches for key in batch)
        return {key: _joined(key, [batch.get(key) for batch in self.batches]) for key in keys}

    def inspect(self, row: int = 0, *, verbose: bool = True) -> Inspection:
        """Print `samples[row]` after every op, with the random choices that it had. `.show()` draws the result.

        Ops that come after `Batch` get this sample alone, so their results may differ from those in `data`.
        """
        ref = self.samples[checks.whole_number("row", row, -len(self.samples), len(self.samples) - 1)]
        if self.samples.index(ref) != row % len(self.samples):
            raise ConfigError(f"Item {ref.index} of the dataset is a whole batch. Only its first row can be inspected.")
        with preserved(OpStates(ops_in(self._pipeline.ops))):
            return self._pipeline.inspect(ref, verbose=verbose)

    def tables(self) -> list[TextTable]:
        """Return the tables that it prints as."""
        several = f" in {len(self.batches)} batches, of which the first has" if len(self.batches) > 1 else ""
        keys = [[key, facts_of(value)] for key, value in self.batches[0].items()]
        notes = [f"row {row}: {ref}" for row, ref in enumerate(self.samples[:_MOST_LISTED])]
        notes += ["..."] * (len(self.samples) > _MOST_LISTED)
        heading = f"Step {self.step}: {counted(len(self.samples), 'sample')}{several}"
        return [TextTable(heading, ["key", "value"], keys, notes=notes)]


def _checkpoint(system: System, given: PathLike) -> StateDict:
    path: Path = path_argument("checkpoint", given)
    files = path.glob("checkpoint-*.safetensors") if path.is_dir() else [path] * path.is_file()
    if (latest := max(files, key=lambda file: (len(file.name), file.name), default=None)) is None:
        raise CheckpointError(f"There is no checkpoint in {path}. Name a RestoreWizard's directory, or a file in it.")
    state = load_upgraded(latest, "checkpoint")
    before, now = state["provenance"], provenance.describe_data(system.pipeline)
    training = {name: data for name, data in now.items() if name.startswith("train")}
    changes = [*provenance.changed_samples(before["data"], training), *settings.changed_batches(before, system)]
    if changes:
        raise CheckpointError(
            f"This is not the Estimator that wrote {latest}: {'; '.join(changes)}. Put that back. To see what this "
            f"one gives with that run's seed, pass seed={before['seed']} in place of the checkpoint."
        )
    return state


def _past_run(
    system: System, pipeline: Pipeline, seed: int | None, state: StateDict | None, fit: int | None
) -> PastRun:
    progress, goes_on = system.progress, state is not None or seed is not None
    if state is None:
        route, batches, noted_fit = progress.route, progress.batches, progress.fit
        noted_seed, ranks = route.seed, this_rank().count
        noted_fit = noted_fit if batches else max(system.fits_begun - 1, 0)
    else:
        route, batches, noted_fit = Route.from_text(state.get("route")), state["batches"], state["fit"]
        noted_seed, ranks = state["provenance"]["seed"], state["provenance"]["ranks"]
        if seed not in (None, noted_seed):
            raise ConfigError(f"seed is {seed}, but the checkpoint's is {noted_seed}. Pass one of the two.")
    known = (seed, noted_seed, pipeline.opener.fixed_seed, seeds.deterministic_seed())
    if (seed := next((each for each in known if each is not None), None)) is None:
        raise ConfigError(
            "This Estimator has not trained and has no fixed seed, so the run's is not known. Pass seed=, which is in "
            "the first line of its log, or checkpoint=, the directory of its RestoreWizard."
        )
    pipeline.opener = replace(pipeline.opener, fixed_seed=seed, skipped={})
    fit = noted_fit if fit is None else fit
    # A run that was resumed from an older format has noted nothing of its start.
    if (seed, fit) != (noted_seed, noted_fit) or not route.legs or route.legs[0].first:
        route, batches, goes_on = Route(), 0, True
    return PastRun(system, pipeline.opener, fit, ranks, route, batches, goes_on)


def batch_at(
    estimator: Estimator,
    step: int,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    *,
    fit: int | None = None,
) -> PastBatch:
    """Make the batch of a past training step again, bit-identical. Nothing changes, and no model runs.

    `batch_at(estimator, 100).data` is the batch, and `.inspect(3)` follows its row 3 through the ops. For a run of
    another process, make the Estimator anew, and give `checkpoint` or `seed` unless the script sets the seed.

    - A source that cannot go back raises an error: a stream, generator or `tf.data.Dataset`, a DataLoader with its own
      generator or `persistent_workers`, a Keras `PyDataset` with `on_epoch_end`, a NumpyOp with a `state_dict`.
    - So do data, ops or a batch size that differ from the checkpoint's, and an epoch whose first batch is not what the
      run had, as when an op counts its calls. A seed alone cannot tell these.
    - What a Trace wrote in `on_batch_begin` is missing, with a warning. With a seed alone, a warning also tells if a
      Trace may have skipped an update in a run by steps.
    - With a seed alone, a run of several processes gives the batch that one process would have had. That differs where
      samples are dropped or ops follow `Batch`.
    - Your own ops, `RemoveIf`, `on_error="skip"`, `Pack` and `bucket_by` may move a batch within its epoch. A run and
      its checkpoints keep up to 256 bookmarks, and batches are made from the nearest. With several processes or a
      DataLoader they are made from the epoch's start, and with a seed alone from the run's.

    Args:
        estimator: the one that has run, or one that the same script has made in another process.
        step: as the log counts, from 1. In a run by steps it is an update, which may have several batches.
        seed: that of an unseeded run in another process, from the first line of its log.
        checkpoint: a RestoreWizard's directory, or a checkpoint in it. The step may be before or after it.
        fit: how many calls of `fit` came before the one that is meant. By default it is the latest. An earlier one
            is found from the seed alone.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"batch_at needs the run's Estimator, but got {type(estimator).__name__}.")
    step = checks.whole_number("step", step)
    seed = None if seed is None else checks.whole_number("seed", seed, 0)
    fit = None if fit is None else checks.whole_number("fit", fit, 0)
    system, pipeline = estimator.system, copy.copy(estimator.pipeline)
    with preserved(OpStates(ops_in(pipeline.ops))):
        state = None if checkpoint is None else _checkpoint(system, checkpoint)
        found = _past_run(system, pipeline, seed, state, fit).batches_of(step)
        listeners = [trace for reading, _ in found for trace, _ in handlers(reading.wiring().traces, "on_batch_begin")]
        read = {key for reading, _ in found for key in reading.wiring().plan.inputs}
    for trace in dict.fromkeys(listeners):
        if keys := read.intersection(trace.outputs):
            warn(
                f"{title(trace)} wrote {quoted(keys)} before the Network ran. This is the batch as it was before that."
            )
    return PastBatch(pipeline, step, [part for _, parts in found for part in parts if part and part.size])
