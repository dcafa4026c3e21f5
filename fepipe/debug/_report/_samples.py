"""Samples, as a table with a row for each key."""

import io
from collections.abc import Iterator

import numpy as np

from fepipe._core.stateful import preserved
from fepipe._core.values import batch_length, facts_of, map_leaves
from fepipe._pipeline._sources import is_loader
from fepipe.backends._conversion import to_numpy
from fepipe.datasets._base import is_stream
from fepipe.debug._listing import TextTable, printable
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._report._section import Block, FinishedRun, NotCollectedError, Paragraph, Picture, dataset_name
from fepipe.debug._spikes._report import SpikeReport
from fepipe.debug._walkthrough import Walkthrough, visible
from fepipe.display._contents import read_image, read_text, to_unit_range
from fepipe.errors import DataError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._op_states import OpStates

_MOST_SAMPLES = 8
_MOST_DATASETS = 12
_LONGEST_TEXT = 120
# In pixels. A narrower table of numbers is more likely boxes or keypoints than an image.
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 192
_MAGENTA = (1.0, 0.0, 1.0)
_COLOURS = "In an image, NaN and infinity are magenta."


def _thumbnail(image: np.ndarray) -> bytes:
    from PIL import Image

    unit = np.atleast_3d(to_unit_range(image))
    broken = ~np.isfinite(unit).all(2)
    pixels = np.where(broken[..., None], _MAGENTA, unit[..., :3])
    picture = Image.fromarray((255 * pixels).round().astype(np.uint8))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "png")
    return file.getvalue()


def _cell(key: str, value: object) -> Picture | str:
    try:
        image = read_image(value)
    except DataError:
        image = None
    if image is None or min(image.shape[:2]) < _SHORTEST_SIDE:
        return printable(" ".join(read_text(value).split()), _LONGEST_TEXT)
    return Picture(_thumbnail(image), "png", key)


def _batch(run: FinishedRun, mode: str, ds_id: str) -> Iterator[Block]:
    batch = visible(Walkthrough(run.system, None, mode, run.epoch, ds_id).batch or {})
    batch = map_leaves(to_numpy, batch)
    size = batch_length(batch)
    shown = min(size, _MOST_SAMPLES)
    rows, notes = [], []
    for key, value in batch.items():
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.shape[:1] == (size,)):
            rows.append([key, *(_cell(key, sample) for sample in value[:shown])])
        facts = facts_of(value)
        notes.append(f"{key}: {facts.dtype if facts.shape is None else facts}")
    yield TextTable(f"{dataset_name(mode, ds_id)}: {shown} of a batch of {size}", [], rows, notes=notes)


def batches(run: FinishedRun) -> Iterator[Block]:
    if not run.samples:
        raise NotCollectedError("Pass samples=True to put samples of your data into the page.")
    if not run.may_run_again:
        raise NotCollectedError(
            "The data is not loaded again after an error. fepipe.debug.report(estimator, path, samples=True) loads it."
        )
    yield Paragraph(f"As the Pipeline hands them to the Network. {_COLOURS}", "muted")
    for mode, ds_id in run.datasets[:_MOST_DATASETS]:
        yield from run.attempt(f"The batch of {dataset_name(mode, ds_id)}", _batch, mode, ds_id)
    if len(run.datasets) > _MOST_DATASETS:
        yield Paragraph(f"{len(run.datasets) - _MOST_DATASETS} more datasets are not shown.", "muted")


def guilty_samples(run: FinishedRun, report: NaNReport | SpikeReport) -> Iterator[Block]:
    """Show an incident's samples after the Pipeline's ops, with the random choices that they had."""
    pipeline = run.system.pipeline
    refs = report.samples[:_MOST_SAMPLES]
    has_no_index = any(is_loader(source) or is_stream(source) for source in pipeline.opener.every_source())
    if not refs or not run.samples or not run.may_run_again or has_no_index:
        return
    with preserved(OpStates(ops_in(pipeline.ops))):
        stages = [pipeline.inspect(ref, verbose=False).stages for ref in refs]
    samples = [[stage for stage in each if not stage.batched][-1].values for each in stages]
    rows = [[key, *(_cell(key, sample.get(key, "")) for sample in samples)] for key in samples[0]]
    header = ["", *(f"index {ref.index}" for ref in refs)]
    notes = [_COLOURS] if isinstance(report, NaNReport) else []
    yield TextTable("The samples that cause it, after the Pipeline's ops", header, rows, notes=notes)
