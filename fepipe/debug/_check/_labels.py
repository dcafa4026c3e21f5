"""Checks of the labels: their balance, their order, and whether they follow the inputs."""

import numpy as np

from fepipe._pipeline._sources import is_loader, is_sequential
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import Head, every_head, heads_of
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import rms
from fepipe.debug._check._registry import NotRunError, register_check

_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_FEATURES = 200, 1024, 4096
# An association of this many standard deviations is no accident.
CLEAR = 4


def truth_column(probe: FullProbe, head: Head, mode: str = "train") -> np.ndarray | None:
    """The batch's column that a head's target comes from, if that is one label or a few numbers for each sample."""
    keys = head.call.batch_keys(head.true_key)
    column = probe.column(keys.pop(), mode) if len(keys) == 1 else None
    return None if column is None or column.ndim > 2 else column.reshape(len(column), -1)


def class_column(probe: FullProbe, head: Head, mode: str = "train") -> np.ndarray | None:
    truths = truth_column(probe, head, mode)
    if truths is None or head.takes in (None, "values") or head.true_key not in probe.first_batch:
        return None
    if truths.shape[1] == 1:
        return truths[:, 0].astype(np.int64) if (truths == np.round(truths)).all() else None
    if not (head.kind and head.kind.one_class and head.prediction.ndim == 2):
        return None
    return np.where(head.is_scored(truths[:, 0]), truths.argmax(1), truths[:, 0]).astype(np.int64)


@register_check
def class_balance(probe: FullProbe) -> Findings:
    for head in heads_of(probe):
        if (labels := class_column(probe, head)) is None:
            continue
        sizes = np.cumsum([loaded.size for loaded in probe.loaded_batches("train")])
        batches = [batch[head.is_scored(batch)] for batch in np.split(labels, sizes[:-1])]
        if len(labels := np.concatenate(batches)) < 64:
            raise NotRunError("it needs 64 samples")
        names, counts = np.unique(labels, return_counts=True)
        shares = counts / len(labels)
        keeps_order = is_loader(probe.source()) or is_sequential(probe.source())
        pure = [len(set(batch)) == 1 for batch in batches]
        scored_in_a_batch = sizes[0] * len(labels) / sizes[-1]
        by_chance = float((shares**scored_in_a_batch).sum())
        if scored_in_a_batch >= 4 and np.mean(pure) >= 0.3 and by_chance < 0.01 and sum(pure) > 1:
            evidence = f"{sum(pure)} of the first {len(pure)} batches hold only one class"
            yield found("sorted-by-label", f"{evidence}, out of {len(names)} classes.", **head.truths_place)
        elif len(names) == 1 and keeps_order:
            evidence = f"The first {len(labels):,} samples are all of class {names[0]}."
            yield found("sorted-by-label", evidence, **head.truths_place)
        elif shares.max() > 0.985 and len(labels) >= _FEWEST_SAMPLES and not _weighs_classes(head):
            evidence = f"{shares.max():.1%} of {len(labels):,} samples are of class {names[shares.argmax()]}."
            yield found("skewed-classes", evidence, **head.truths_place)


def _weighs_classes(head: Head) -> bool:
    """Tell whether two wrong answers, for two classes, cost clearly different amounts."""
    if head.targets is None or head.truth.size != len(head.truth):
        return bool(getattr(head.node.op, "class_weights", None))
    undecided = head.undecided(head.targets.shape[1])
    costs = [abs(head.loss(undecided, np.full_like(head.truth, label))) for label in (0, 1)]
    return max(costs) > 2 * min(costs)


def ranks(columns: np.ndarray) -> np.ndarray:
    """Rank each column's values. Equal ones share the mean of their ranks."""
    pairs = zip(np.sort(columns, axis=0).T, columns.T, strict=True)
    return np.stack([(order.searchsorted(own) + order.searchsorted(own, "right")) / 2 for order, own in pairs], 1)


def read_keys(probe: FullProbe) -> list[str]:
    """The batch's keys that any op of the Network reads."""
    return sorted({name for call in probe.first_run.calls for key in call.inputs for name in call.batch_keys(key)})


def input_keys(probe: FullProbe) -> list[str]:
    """A model that computes its own loss is given the target too, which is no input in this sense."""
    truths = {key for head in every_head(probe) for key in head.call.batch_keys(head.true_key)}
    return [key for key in probe.source_keys if key not in truths]


def feature_rows(columns: list[np.ndarray]) -> np.ndarray:
    parts = []
    for column in (column[:_MOST_SAMPLES].reshape(len(column[:_MOST_SAMPLES]), -1) for column in columns):
        if column.dtype.kind == "i" and column.min() >= 0:  # They may be ids, which only count by their presence.
            bags = np.zeros((len(column), min(int(column.max()) + 1, _MOST_FEATURES)), np.float32)
            np.add.at(bags, (np.arange(len(column))[:, None], column % _MOST_FEATURES), 1)
            parts.append(bags)
        stride = -(-column.shape[1] // _MOST_FEATURES)
        parts.append(np.nan_to_num(column[:, ::stride].astype(np.float32), posinf=0, neginf=0))
    features = np.concatenate(parts, axis=1)
    features -= features.mean(0)
    features /= features.std(0) + 1e-12
    return features.clip(-4, 4)


def association(features: np.ndarray, truths: np.ndarray) -> float:
    """By how many standard deviations similar samples have more similar targets than chance would give them."""
    truths = truths[: len(features)] - truths[: len(features)].mean(0)
    alike, linear = truths @ truths.T, features @ features.T
    distances = np.add.outer(np.diag(linear), np.diag(linear)) - 2 * linear
    np.fill_diagonal(distances, np.inf)
    near = (distances <= np.partition(distances, 9, axis=1)[:, 9:10]).astype(np.float32)
    scores = []
    np.fill_diagonal(alike, 0)
    for kernel in (linear, linear**2, near + near.T):
        kernel = kernel.astype(np.float64)
        np.fill_diagonal(kernel, 0)
        kernel = kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()
        np.fill_diagonal(kernel, 0)
        scores.append((kernel * alike).sum() / (np.sqrt(2 * (kernel**2).sum()) * rms(alike) + 1e-30))
    return float(max(scores))


def _unrelated(head: Head, scores: dict[str, tuple[float, int]]) -> Findings:
    """`scores` has each mode's association and its number of samples, with which it grows."""
    for mode, (score, count) in scores.items():
        expected = [other * min(1, count / n) for other, n in scores.values() if other >= CLEAR]
        if score < CLEAR and (not expected or expected[0] > 4 * CLEAR):
            evidence = (
                f"Among {min(count, _MOST_SAMPLES):,} {mode} samples, similar inputs have no more similar labels than "
                f"by chance (z = {score:.1f})"
            ) + (", while they clearly do in the other data." if expected else ". A hard task can look the same.")
            level = "error" if expected else "warning"
            yield found("labels-misaligned", evidence, head.node, key=head.true_key, level=level)
            return


@register_check
def labels_follow_inputs(probe: FullProbe) -> Findings:
    if any(finding.code == "labels-misaligned" for finding in probe.findings):
        raise NotRunError("labels-misaligned would explain a failure")
    judged = False
    keys = input_keys(probe) or probe.source_keys
    for head in heads_of(probe):
        scores = {}
        for mode in ("train", "eval"):
            columns = [column for key in keys if (column := probe.column(key, mode)) is not None]
            labels, truths = class_column(probe, head, mode), truth_column(probe, head, mode)
            if truths is None or len(columns) < len(keys) or set(map(len, columns)) != {len(truths)}:
                continue
            # A sample that is scored in part, as a padded sequence is, does not compare with the others.
            if not (whole := head.is_scored(truths).all(1)).all():
                truths, columns = truths[whole], [column[whole] for column in columns]
            # Quantities go by their ranks, or a few extreme ones would drown the rest.
            truths = ranks(truths) if labels is None else labels[whole, None] == np.unique(labels[whole])
            fewest = max(_FEWEST_SAMPLES if mode == "train" else _FEWEST_SAMPLES // 2, 10 * truths.shape[1])
            if len(truths) >= fewest and truths.std():
                scores[mode] = association(feature_rows(columns), np.nan_to_num(truths.astype(np.float64))), len(truths)
        if "train" in scores:
            judged = True
            yield from _unrelated(head, scores)
    if not judged:
        raise NotRunError(f"it needs {_FEWEST_SAMPLES} samples of one shape, with one label each")
