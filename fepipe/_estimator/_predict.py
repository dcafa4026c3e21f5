"""Inference on data that the Estimator was not built with."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from fepipe._core.blame import add_context, did_you_mean, quoted, warn
from fepipe._core.draws import stream_of
from fepipe._core.keys import runs_in, runs_on
from fepipe._core.values import map_leaves
from fepipe._estimator._system import System
from fepipe._estimator._warmup import name_samples
from fepipe._network._network import NetworkPlan
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._request import Request
from fepipe.backends._conversion import to_numpy
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, MissingKeyError
from fepipe.ops._runner import missing_key
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop._step import StepOptions
from fepipe.schedule import _items_at_epoch

_USUAL_BATCH_SIZE = 32


def _pipeline_for(system: System, data: Any, epoch: int, ds_id: str, batch_size: int | None) -> Pipeline:
    """Return the Estimator's Pipeline with other data, and with no last batch dropped."""
    pipeline = copy.copy(system.pipeline)
    if isinstance(to_numpy(data), np.ndarray) and pipeline._keys is None and data.dtype != object:
        raise ConfigError("predict needs to know the key of this array. Name it, as in predict({'x': array}).")
    known = [name for name in (*pipeline._ds_ids(), *pipeline._member_names()) if name]
    if ds_id and known and ds_id not in known:
        raise ConfigError(f"There is no ds_id={ds_id!r}. Named datasets: {quoted(known)}.{did_you_mean(ds_id, known)}")
    source = sources.named_sources("data", NumpyDataset(data) if isinstance(data, Mapping) else data)[""]
    usual = _USUAL_BATCH_SIZE if sources.is_columnar(source) and _takes_ready_batches(pipeline) else None
    pipeline.data, pipeline.batch_size = {"infer": {ds_id: source}}, batch_size or pipeline.batch_size or usual
    pipeline.ops = [copy.copy(op) if isinstance(op, Batch) else op for op in _items_at_epoch(pipeline.ops, epoch)]
    for op in pipeline.ops:
        if isinstance(op, Batch):
            op.drop_last, op.batch_size = False, batch_size or op.batch_size
    if sources.is_loader(source):
        ready = f"A {type(source).__name__} gives ready batches"
        if batch_size:
            raise ConfigError(f"{ready}, so batch_size would do nothing. Leave it out, or pass the dataset inside it.")
        if ops := [op for op in pipeline.ops if runs_in(op, "infer") and runs_on(op, ds_id) and type(op) is not Batch]:
            warn(f"{ready}, which bypass the Pipeline's ops: {', '.join(map(repr, ops))}. Pass a dataset to run them.")
    return pipeline


def _takes_ready_batches(pipeline: Pipeline) -> bool:
    every = pipeline._every_source()
    return all(sources.is_loader(source) or getattr(source, "_gives_batches", False) for source in every)


def predict(
    system: System, data: Any, outputs: list[str] | None, batch_size: int | None, ds_id: str, eager: bool
) -> Iterator[dict[str, Any]]:
    epoch = system.epoch_idx or system.total_epochs
    pipeline = _pipeline_for(system, data, epoch, ds_id, batch_size)
    plan = NetworkPlan(system.network, "infer", epoch, ds_id)
    source = pipeline.data["infer"][ds_id]
    length = None if sources.is_loader(source) or getattr(source, "_gives_batches", False) else len(source)

    def batches() -> Iterator[dict[str, Any]]:
        step, delivered = system.network._step(plan, outputs, StepOptions(eager)), 0
        request = Request("infer", epoch, ds_id, keep=None if outputs is None else plan.keys_needed(outputs))
        with closing(pipeline._open(request).deliveries()) as deliveries:
            for delivery in deliveries:
                present = plan.keys_after(delivery.source.keys)
                for key in set(outputs or ()) - set(present):
                    raise missing_key("predict(outputs=)", key, present, "infer", plan.hints)
                try:
                    values = step.merged(
                        delivery.data, step(delivery.data, epoch, system.global_step or 0, delivery.size)
                    )
                    if plan.pops:
                        plan.postprocess(values, stream_of(pipeline.seed, "pops", "infer", delivery.number))
                except Exception as error:
                    name_samples(error, delivery, "in predict")
                    raise
                # A filter that asks for replacements would bring the first samples round again.
                count = len(delivery.positions) if length is None else int(np.searchsorted(delivery.positions, length))
                delivered += count
                batch = {key: map_leaves(to_numpy, values[key]) for key in outputs or values}
                if count:
                    yield batch if count == len(delivery.positions) else _first(batch, count)
        if length is not None and delivered < length:
            warn(f"predict gave {delivered} of {length} samples: the rest were filtered out or skipped.")

    return _with_advice(batches(), system)


def _first(batch: dict[str, Any], count: int) -> dict[str, Any]:
    return {key: value[:count] if isinstance(value, list) or np.ndim(value) else value for key, value in batch.items()}


def _with_advice(batches: Iterator[dict[str, Any]], system: System) -> Iterator[dict[str, Any]]:
    try:
        yield from batches
    except MissingKeyError as error:
        add_context(error, "predict runs in infer mode. Give an op that needs labels mode='!infer'.")
        raise
    finally:
        if system._loop is None:
            system.pipeline.close()
