"""Checks of the stored samples, and of what the ops do to them on their way to the models."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fepipe._core.values import Keys, batch_length, is_floats, leaves, looks_like_path
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import is_numbers
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.debug._check._samples import (
    changes_by_op,
    feeding,
    follow,
    origins,
    random_keys,
    sample_pass,
    spread_samples,
    stored_samples,
)

_SECONDS, _FILE_HEAD = 2.0, 2**16


def _content(value: object) -> bytes:
    """A file counts by what is in it, since a copy in another folder leaks as much."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, str | os.PathLike) and looks_like_path(value) and os.path.isfile(value):
        with open(value, "rb") as file:
            return file.read(_FILE_HEAD) + str(os.path.getsize(value)).encode()
    return repr(value).encode()


def _fingerprints(values: Keys, count: int, keys: list[str]) -> Iterator[bytes]:
    if columns := [values[key] for key in keys if key in values]:
        for row in range(count):
            parts = (_content(leaf) for column in columns for leaf in leaves(column[row]))
            yield hashlib.blake2b(b"".join(parts), digest_size=12).digest()


def _of_mode(probe: FullProbe, mode: str) -> list[bytes]:
    try:
        source = sample_pass(probe, mode)
    except NotRunError:
        return [mark for b in probe.batches(mode) for mark in _fingerprints(b, batch_length(b), probe.source_keys)]
    keys = sorted(origins([*source.plan.on_samples, *source.plan.on_batches], probe.source_keys))
    chunks = stored_samples(probe, mode, np.arange(source.order.length), _SECONDS)
    return [mark for rows in chunks for mark in _fingerprints(rows.columns, len(rows), keys)]


def _is_continuous(probe: FullProbe) -> bool:
    """Tell whether some stored feature takes a new value in nearly every distinct sample."""
    try:
        samples = next(stored_samples(probe, "train", np.arange(min(sample_pass(probe, "train").order.length, 256)), 0))
    except NotRunError:
        return False
    for key in origins(sample_pass(probe, "train").plan.on_samples, probe.source_keys) & samples.columns.keys():
        values = [samples.columns[key][row] for row in range(len(samples))]
        if all(is_floats(value) and value.shape == values[0].shape for value in values):
            rows = np.unique(np.reshape(values, (len(values), -1))[:, :1024], axis=0)
            if len(rows) >= 24 and max(len(np.unique(column)) for column in rows.T) > 0.9 * len(rows):
                return True
    return False


@register_check
def no_overlap(probe: FullProbe) -> Findings:
    modes = [mode for mode in ("eval", "test") if probe.has_data(mode)]
    if not modes:
        raise NotRunError("there is no evaluation data")
    train = Counter(_of_mode(probe, "train"))
    # Where inputs take few values, samples repeat by nature, and as much within the training data.
    repeats = sum(count for count in train.values() if count > 1) / max(train.total(), 1)
    natural = 0.0 if _is_continuous(probe) else repeats
    for mode in modes:
        if not train or not (marks := _of_mode(probe, mode)):
            raise NotRunError("the models' inputs are not among the stored keys")
        shared = [index for index, mark in enumerate(marks) if mark in train]
        share = len(shared) / len(marks)
        margin = 0.01 + 4 * np.sqrt(natural * (1 - natural) / len(marks))
        if len({marks[index] for index in shared}) >= 3 and share > natural + margin:
            evidence = (
                f"{len(shared):,} of {len(marks):,} {mode} samples ({share:.0%}) are among the {train.total():,} "
                f"training samples that were read, of which {repeats:.0%} repeat. "
                f"The first: {', '.join(map(str, shared[:5]))}."
            )
            level = "error" if share > natural + 0.1 else "warning"
            yield found("data-leak", evidence, key=next(iter(probe.source_keys), None), level=level)


def _as_numbers(value: object) -> object:
    """Number the words of a text, so that its variety can be compared with that of its ids."""
    words = value.split() if isinstance(value, str) else value
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return np.unique(words, return_inverse=True)[1]
    return value


def _variety(value: object) -> int:
    return len(np.unique(value)) if is_numbers(value) and value.size >= 5 else 0


def _is_ruined(before: object, after: object) -> bool:
    before = _as_numbers(before)
    if not _variety(after) or _variety(before) < 4:
        return False
    counts = (np.unique(np.asarray(values), return_counts=True)[1] for values in (before, after))
    old_share, new_share = (each.max() / each.sum() for each in counts)  # Those of the commonest value.
    return _variety(after) == 1 or (_variety(after) <= 3 and new_share > max(0.8, old_share + 0.25))


@register_check
def ops_keep_the_data(probe: FullProbe) -> Findings:
    for mode in filter(probe.has_data, ("train", "eval")):
        for node, changes in changes_by_op(probe, mode).items():
            for given, key in zip(node.op.inputs, node.op.outputs, strict=False):
                if key not in feeding(probe, mode) or key not in changes[0].after:
                    continue
                ruined = [change for change in changes if _is_ruined(change.before[given], change.after[key])]
                if len(ruined) >= max(2, 0.25 * len(changes)):
                    before, after = _as_numbers(ruined[0].before[given]), ruined[0].after[key]
                    evidence = (
                        f"It leaves {len(ruined)} of {len(changes)} samples almost constant. One had "
                        f"{_variety(before)} different values before it, and {_variety(after)} after."
                    )
                    yield found("data-ruined", evidence, node, key=key)


@register_check
def evaluation_repeats(probe: FullProbe) -> Findings:
    for node, changes in changes_by_op(probe, "eval").items():
        # A new key of random numbers is a generator's noise, rather than an augmentation.
        if keys := [key for key in random_keys(changes) if node.op.inputs and key in feeding(probe, "eval")]:
            evidence = "The same evaluation sample comes out differently each time it is read."
            yield found("random-evaluation", evidence, node, key=keys[0])


@register_check
def same_ops_in_evaluation(probe: FullProbe) -> Findings:
    """Leave the random ops out, and send one sample down both ways."""
    nodes = {mode: sample_pass(probe, mode).plan.on_samples for mode in ("train", "eval")}
    followed = [changes for mode in nodes for changes in changes_by_op(probe, mode).values()]
    drawing = {changes[0].node.op for changes in followed if random_keys(changes)}
    nodes = {
        mode: [node for node in own if node.op not in drawing and not node.children] for mode, own in nodes.items()
    }
    lone = {node.op for node in nodes["train"]} ^ {node.op for node in nodes["eval"]}
    if not lone:
        return
    samples = spread_samples(probe, "train")
    if samples[0].keys() != spread_samples(probe, "eval")[0].keys():
        raise NotRunError("training and evaluation samples have different keys")
    differing = Counter[str]()
    for sample in samples:
        try:
            paths = [follow(own, mode, sample, 0) for mode, own in nodes.items()]
        except Exception as error:
            raise NotRunError("an op needs the result of a random one") from error
        ends = [changes[-1].after if changes else sample for changes in paths]
        differing.update(key for key in probe.source_keys if _differ(*(np.asarray(end.get(key)) for end in ends)))
    culprit = next(node for own in nodes.values() for node in own if node.op in lone)
    for key in (key for key, count in differing.items() if count >= 0.75 * len(samples)):
        # An op that crops or pads is part of an augmentation.
        if all(changes[0].keeps_shapes() for changes in followed if changes[0].node.op in lone):
            evidence = f"With no random op, one sample still gives different {key!r} in training and in evaluation."
            yield found("preprocessing-mismatch", evidence, culprit, key=key)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    if not is_numbers(first) or first.shape != second.shape:
        return False
    return bool(np.abs(first.astype(float) - second).mean() > 0.1 * max(first.std(), second.std()))


@register_check
def same_scale_in_evaluation(probe: FullProbe) -> Findings:
    if not probe.batches("eval"):
        raise NotRunError("there is no evaluation data")

    def seen(mode: str) -> dict[tuple[object, str], np.ndarray]:
        values: dict[tuple[object, str], list[np.ndarray]] = {}
        for batch in probe.batches(mode)[:4]:
            for call, key in probe.run(batch, mode).model_inputs():
                values.setdefault((call.node.op, key), []).append(call.inputs[key].ravel().astype(np.float64))
        return {name: np.concatenate(parts) for name, parts in values.items()}

    train, evaluation = seen("train"), seen("eval")
    for call, key in probe.first_run.model_inputs():
        pair = [each.get((call.node.op, key), np.zeros(0)) for each in (train, evaluation)]
        if min(each.size for each in pair) < 64 or not all(np.isfinite(each).all() for each in pair):
            continue
        if all((each == np.round(each)).all() for each in pair):  # Ids and masks have no scale.
            continue
        means, spreads = [each.mean() for each in pair], [np.abs(each - each.mean()).mean() for each in pair]
        if max(spreads) > 2.5 * min(spreads) or abs(means[0] - means[1]) > 1.5 * max(spreads):
            evidence = (
                f"The model gets {key!r} as {means[0]:.3g} ± {pair[0].std():.3g} in training, and as "
                f"{means[1]:.3g} ± {pair[1].std():.3g} in evaluation."
            )
            yield found("preprocessing-mismatch", evidence, call.node, key=key)
