"""Inference on data that the Estimator was not built with."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core.blame import add_context, did_you_mean, quoted, warn
from fepipe._core.draws import derive_key
from fepipe._core.values import Keys, map_leaves
from fepipe._estimator._system import System
from fepipe._estimator._warmup import name_samples
from fepipe._network._network import NetworkPlan
from fepipe._network._runner import NetworkRunner
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._passes import Pass, SamplePass
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._request import Request
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._conversion import to_numpy
from fepipe.datasets import NumpyDataset
from fepipe.datasets._base import gives_batches
from fepipe.errors import ConfigError, DataError, MissingKeyError
from fepipe.ops._runner import missing_key
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop._step import StepOptions
from fepipe.schedule import _items_at_epoch

INDEX = "sample_index"
_USUAL_BATCH_SIZE = 32


def _pipeline_for(system: System, data: Any, epoch: int, ds_id: str, batch_size: int | None) -> Pipeline:
    """Return the Estimator's Pipeline with other data."""
    pipeline = copy.copy(system.pipeline)
    pipeline.opener = pipeline.opener.for_other_data()
    if isinstance(to_numpy(data), np.ndarray) and pipeline.opener.keys is None and data.dtype != object:
        raise ConfigError("predict needs to know the key of this array. Name it, as in predict({'x': array}).")
    if isinstance(data, list) and data and isinstance(data[0], str | os.PathLike) and pipeline.opener.keys is None:
        raise ConfigError("predict needs to know the key of these values. Name it, as in predict({'x': paths}).")
    known = [name for name in (*pipeline.opener.ds_ids(), *pipeline.opener.member_names()) if name]
    if ds_id and known and ds_id not in known:
        raise ConfigError(f"There is no ds_id={ds_id!r}. Named datasets: {quoted(known)}.{did_you_mean(ds_id, known)}")
    source = sources.named_sources("data", NumpyDataset(data) if isinstance(data, Mapping) else data)[""]
    usual = _USUAL_BATCH_SIZE if sources.is_columnar(source) and takes_ready_batches(pipeline) else None
    pipeline.data, pipeline.batch_size = {"infer": {ds_id: source}}, batch_size or pipeline.batch_size or usual
    pipeline.ops = [copy.copy(op) if isinstance(op, Batch) else op for op in _items_at_epoch(pipeline.ops, epoch)]
    for op in pipeline.ops:
        if isinstance(op, Batch):
            op.batch_size = batch_size or op.batch_size
    if sources.is_loader(source) and batch_size:
        raise ConfigError(
            f"A {type(source).__name__} gives ready batches, so batch_size would do nothing. Leave it out, or pass the "
            "dataset inside it."
        )
    return pipeline


def takes_ready_batches(pipeline: Pipeline) -> bool:
    every = pipeline.opener.every_source()
    return all(sources.is_loader(source) or gives_batches(source) for source in every)


class _Gaps:
    """Notices the samples that a filter or `on_error="skip"` leaves out, after which rows no longer match the data."""

    def __init__(self, opened: Pass, outputs: list[str] | None, plan: NetworkPlan) -> None:
        passes: Any = opened.source_passes()
        self._lengths = {each: each.visits for each in passes if isinstance(each, SamplePass)}
        self._reached = dict.fromkeys(self._lengths, 0)
        self._is_expected = INDEX in (outputs or ())
        self._rows_are_nameless = outputs is not None and set(outputs) <= plan.written
        self._missed = 0

    def note(self, batch: LoadedBatch) -> None:
        if (source := batch.source) in self._reached:
            due = np.arange(self._reached[source], batch.positions[-1] + 1)
            self._miss(np.setdiff1d(due, batch.positions).tolist())
            self._reached[source] += len(due)

    def finish(self) -> None:
        for source, reached in self._reached.items():
            self._lengths[source] = source.reader.reaches(self._lengths[source])
            self._miss(range(reached, self._lengths[source]))
        if self._missed and not self._is_expected:
            total = sum(self._lengths.values())
            warn(f"predict gave {total - self._missed} of {total} samples: the rest were filtered out or skipped.")

    def _miss(self, indices: Sequence[int]) -> None:
        self._missed += len(indices)
        if indices and self._rows_are_nameless and not self._is_expected:
            raise DataError(
                f"Sample {indices[0]} was filtered out or skipped, so the rows of predict would not line up with the "
                f"data. Add {INDEX!r} to outputs to learn each row's sample, or give the filter mode='!infer'."
            )


def predict(
    system: System,
    data: object,
    outputs: list[str] | None,
    batch_size: int | None,
    ds_id: str,
    eager: bool,
    runner: NetworkRunner,
) -> Iterator[Keys]:
    epoch = system.latest_epoch
    pipeline = _pipeline_for(system, data, epoch, ds_id, batch_size)
    plan = NetworkPlan(system.network, "infer", epoch, ds_id)
    request = Request("infer", epoch, ds_id, keep=None if outputs is None else plan.keys_needed(outputs))

    def batches() -> Iterator[Keys]:
        step = runner.step(plan, outputs, StepOptions(eager))
        with pipeline.opener.batches(request) as batches:
            gaps = _Gaps(batches.source, outputs, plan)
            for batch in batches:
                present = [*plan.keys_after(batch.source.keys), INDEX]
                for key in set(outputs or ()) - set(present):
                    raise missing_key("predict(outputs=)", key, present, "infer", plan.hints)
                gaps.note(batch)
                try:
                    result = step(batch.data, epoch, system.progress.step, batch.size)
                    values = step.plan.merged(batch.data, result.outputs)
                    if plan.pops:
                        plan.postprocess(values, derive_key(pipeline.seed, "pops", "infer", batch.number))
                except Exception as error:
                    name_samples(error, batch, "in predict")
                    raise
                # An item that is a whole batch has one position for all its rows.
                indices = np.repeat(batch.positions, batch.size if len(batch.positions) == 1 else 1)
                values.setdefault(INDEX, indices)
                yield {key: map_leaves(to_numpy, values[key]) for key in outputs or values}
        gaps.finish()

    return _with_advice(batches(), system)


def _with_advice(batches: Iterator[Keys], system: System) -> Iterator[Keys]:
    try:
        yield from batches
    except MissingKeyError as error:
        add_context(error, "predict runs in infer mode. Give an op that needs labels mode='!infer'.")
        raise
    finally:
        if not system.is_running:
            system.pipeline.close()
