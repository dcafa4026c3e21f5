"""Checks of single features and targets: one that gives the answer away, and values that cannot be meant."""

from collections.abc import Iterator

import numpy as np

from fepipe._core.blame import counted
from fepipe._core.values import is_floats, leaves
from fepipe._pipeline._passes import SamplePass
from fepipe._pipeline._sources import is_sequential
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import heads_of
from fepipe.debug._check._labels import (
    CLEAR,
    association,
    class_column,
    feature_rows,
    input_keys,
    ranks,
    read_keys,
    truth_column,
)
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import Recording, rms
from fepipe.debug._check._registry import NotRunError, register_check

_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_FEATURES, _TAIL = 64, 1024, 2048, 20


def _feature_name(key: str, shape: tuple[int, ...], number: int) -> str:
    place = ", ".join(map(str, np.unravel_index(number, shape))) if np.prod(shape) > 1 else ""
    return f"{key}[:, {place}]" if place else repr(key)


def _unexplained(features: np.ndarray, truth: np.ndarray, are_classes: bool) -> np.ndarray:
    """The share of each feature's variance that its class, or a monotone function of the target, leaves open."""
    if are_classes:
        members = truth[:, None] == np.unique(truth)
        rest = features - members @ (members.T @ features / members.sum(0)[:, None])
        return np.asarray(rest.var(0) / features.var(0))
    own, others = (each - each.mean(0) for each in (ranks(truth[:, None]), ranks(features)))
    return np.asarray(1 - (own * others).mean(0) ** 2 / (own.var() * others.var(0)))


def _leaks(features: np.ndarray, truth: np.ndarray, are_classes: bool) -> np.ndarray | None:
    """Mark the features that give the target away."""
    open_shares = _unexplained(features, truth, are_classes)
    # The past of a smooth series comes close too, but by degrees.
    leaks = open_shares <= max(100 * open_shares.min(), 1e-12)
    if leaks.mean() > (0.9 if are_classes else 0.5):
        return None
    if open_shares[leaks].max() > (1e-3 if open_shares[~leaks].min() > 0.02 else 1e-9):
        return None
    targets = truth[:, None] == np.unique(truth) if are_classes else ranks(truth[:, None])
    if are_classes:
        means = (targets.T @ features[:, leaks] / targets.sum(0)[:, None]) / features[:, leaks].std(0)
        if (np.abs(means[:, None] - means).max(-1) < 0.1).sum() > len(means):  # Some classes look alike.
            return None
    elif len(np.unique(truth)) < len(truth) / 2 and open_shares[~leaks].min() < 0.3:  # It may be periodic.
        return None
    elif any(np.array_equal(np.float32(column), np.float32(truth)) for column in features[:, leaks].T):
        return leaks
    # Where the other features say nothing of the target, the task is simply to read this one.
    return leaks if association(feature_rows([features[:, ~leaks]]), targets.astype(np.float64)) >= CLEAR else None


@register_check
def no_feature_is_the_target(probe: FullProbe) -> Findings:
    heads = heads_of(probe)
    columns = {key: probe.column(key) for key in input_keys(probe)}
    tables = {k: c for k, c in columns.items() if is_floats(c) and c.ndim <= 3 and 0 < c[0].size <= _MOST_FEATURES}
    if not tables:
        return
    if len(set(map(len, tables.values()))) > 1:
        raise NotRunError("the inputs have different numbers of rows")
    names = [(key, number) for key, column in tables.items() for number in range(column[0].size)]
    features = np.hstack([column[:_MOST_SAMPLES].reshape(-1, column[0].size) for column in tables.values()])
    for head in heads:
        classes, truths = class_column(probe, head), truth_column(probe, head)
        if truths is None or (classes is None and truths.shape[1] > 1) or len(truths) < len(features):
            continue
        truth = (truths[:, 0] if classes is None else classes)[: len(features)]
        kept = head.is_scored(truth) & np.isfinite(truth) & np.isfinite(features).all(1)
        truth, rows = truth[kept], features[kept].astype(np.float64)
        kinds = len(np.unique(truth))
        are_classes = classes is not None or kinds <= 10
        if len(truth) < max(_FEWEST_SAMPLES, 5 * kinds * are_classes):
            raise NotRunError(f"it needs {_FEWEST_SAMPLES} samples, and 5 for each class")
        varying = np.flatnonzero(np.ptp(rows, axis=0))
        if kinds > 1 and len(varying) > 1 and (leaks := _leaks(rows[:, varying], truth, are_classes)) is not None:
            guilty = [names[number] for number in varying[leaks]]
            listed = ", ".join(_feature_name(key, tables[key].shape[1:], number) for key, number in guilty[:5])
            how = "has one value for each class of" if are_classes else "rises or falls in step with"
            evidence = f"In {len(truth):,} samples, {listed} {how} {head.true_key!r}. No other feature comes close."
            yield found("target-leak", evidence, probe.first_run.model_inputs()[0][0].node, key=guilty[0][0])


def _far_out(values: np.ndarray) -> np.ndarray:
    """Return the places of the values that lie beyond a gap which not even this column's own tail would leave."""
    distances = np.nan_to_num(np.abs(values - np.nanmedian(values)), posinf=0)
    order = np.argsort(-distances)
    logs = np.log(distances[order][distances[order] > 0])
    for count in range(min(len(values) // 5, len(logs) - _TAIL - 1), 0, -1):
        gap = logs[count - 1] - logs[count]
        if gap > np.log(20) and logs[count - 1] > np.log(5):
            # Hill's estimate. In such a tail, count times the gap is exponential with this mean.
            heaviness = np.mean(logs[count : count + _TAIL] - logs[count + _TAIL])
            if count * gap > 14 * heaviness:
                return np.sort(order[:count])
    return order[:0]


def _sizes(probe: FullProbe, run: Recording) -> np.ndarray:
    outputs = [value for call in run.calls if call.runs_model for value in leaves(call.outputs) if is_floats(value)]
    parts = outputs, [run.values[key] for key in probe.trained_losses], run.gradients.values()
    return np.array([sum(map(rms, part)) for part in parts])


def _places(probe: FullProbe, numbers: np.ndarray, key: str) -> Iterator[tuple[int, int]]:
    """Yield the batch and the row of samples that are counted through all batches."""
    starts = np.cumsum([0, *(len(batch[key]) for batch in probe.batches())])
    for number in numbers:
        batch = int(starts.searchsorted(number, "right")) - 1
        yield batch, int(number - starts[batch])


def _sample_name(probe: FullProbe, batch: int, row: int) -> str:
    loaded = probe.loaded_batches("train")[batch]
    has_indices = isinstance(loaded.source, SamplePass) and not is_sequential(loaded.source.reader.dataset)
    if has_indices and len(refs := loaded.refs()) == loaded.size > row:
        return f"sample {refs[row].index}"
    return f"row {row} of batch {batch + 1}"


def _disturbs(probe: FullProbe, key: str, number: int, far: np.ndarray, usual: float) -> bool:
    """The model or the loss may know the value for a marker, and leave it out."""
    places = list(_places(probe, far, key))
    for place in list(dict.fromkeys(batch for batch, _ in places))[:3]:
        batch = probe.batches()[place]
        mended = batch[key].copy()
        mended.reshape(len(mended), -1)[[row for own, row in places if own == place], number] = usual
        if (_sizes(probe, probe.run(batch)) > 2 * _sizes(probe, probe.run(batch | {key: mended}))).any():
            return True
    return False


@register_check
def no_extreme_values(probe: FullProbe) -> Findings:
    for key in read_keys(probe):
        if not is_floats(column := probe.column(key)) or not 0 < column[0].size <= _MOST_FEATURES:
            continue
        if len(column) < _FEWEST_SAMPLES:
            raise NotRunError(f"it needs {_FEWEST_SAMPLES} samples")
        table = column.reshape(len(column), -1).astype(np.float64)
        ranges = np.nan_to_num(np.nanmax(table, 0) - np.nanmin(table, 0))
        odd = ((number, _far_out(table[:, number])) for number in np.argsort(-ranges)[:64] if ranges[number] > 5)
        for number, far in [(number, far) for number, far in odd if far.size][:3]:
            values, rest = table[:, number], np.delete(table[:, number], far)
            if _disturbs(probe, key, number, far, np.nanmedian(rest)):
                places = zip(_places(probe, far, key), values[far[:5]], strict=False)
                listed = ", ".join(f"{value:.6g} in {_sample_name(probe, *place)}" for place, value in places)
                evidence = (
                    f"{_feature_name(key, column.shape[1:], number)} lies between {np.nanmin(rest):.3g} and "
                    f"{np.nanmax(rest):.3g}, except in {counted(len(far), 'sample')} of the {len(values):,} that were "
                    f"read: it is {listed}."
                )
                yield found("extreme-values", evidence, key=key)
                break
