"""The families of losses, and how a measured gradient tells which one a loss belongs to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

_SMOOTHINGS = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)


def _total(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows.sum(-1, keepdims=True))


def as_shares(rows: np.ndarray) -> np.ndarray:
    return rows / _total(rows) if rows.shape[1] > 1 else rows


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / _total(powers))


@dataclass(frozen=True)
class LossKind:
    """A family of losses, known by the direction of its gradient.

    Attributes:
        takes: "logits", "probabilities", "log-probabilities" or "values".
        one_class: each row has one right class.
    """

    takes: str
    one_class: bool
    gradient: Callable[[np.ndarray, np.ndarray], np.ndarray]


SOFTMAX = LossKind("logits", True, lambda p, t: _softmax(p) * _total(t) - t)
SIGMOID = LossKind("logits", False, lambda p, t: 1 / (1 + np.exp(-p)) - t)
NORMALISING = LossKind("probabilities", True, lambda p, t: _total(t) / _total(p) - t / p)
_LINEAR = LossKind("log-probabilities", True, lambda p, t: -t)
# It is known only so that it is not taken for a cross-entropy.
_POISSON = LossKind("probabilities", False, lambda p, t: 1 - t / p)
_KINDS = (
    SOFTMAX,
    SIGMOID,
    NORMALISING,
    _LINEAR,
    LossKind("probabilities", True, lambda p, t: -t / p),
    LossKind("probabilities", False, lambda p, t: (p - t) / (p * (1 - p))),
    LossKind("values", False, lambda p, t: p - t),
    LossKind("values", False, lambda p, t: np.sign(p - t)),
    LossKind("values", False, lambda p, t: np.clip(p - t, -1, 1)),
)


def _agreement(measured: np.ndarray, expected: np.ndarray) -> float:
    """The cosine, row by row where rows have several columns, so that class weights and masks do not matter."""
    if measured.shape[1] == 1:
        measured, expected = measured.T, expected.T
    norms = np.linalg.norm(measured, axis=1) * np.linalg.norm(expected, axis=1)
    live = norms > 0
    return float(np.nan_to_num(np.mean((measured * expected).sum(1)[live] / norms[live]))) if live.any() else 0.0


def _expected(kind: LossKind, rows: np.ndarray, measured: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the kind's gradient, with the smoothing and the weights of yes and no that suit the measured one best."""
    scored, targets = ~np.isnan(targets), np.nan_to_num(targets)
    uniform = 1 / (targets.shape[1] if kind.one_class else 2)
    tries = []
    for smoothing in _SMOOTHINGS[:1] if kind.takes == "values" else _SMOOTHINGS:
        gradient = np.where(scored, kind.gradient(rows, targets * (1 - smoothing) + smoothing * uniform), 0.0)
        tries.append(gradient)
        if not kind.one_class and kind.takes != "values" and not smoothing and np.isin(targets, (0, 1)).all():
            no, yes = (np.abs(measured[targets == n]).sum() / np.abs(gradient[targets == n]).sum() for n in (0, 1))
            weighted = gradient * np.where(targets == 1, yes, no)
            # Two free factors make many losses look alike, so this one has to fit all but exactly.
            if no > 0 and yes > 0 and _agreement(measured, weighted) > 0.9999:
                tries.append(weighted)
    return max(tries, key=lambda expected: _agreement(measured, expected))


def _bends_as_a_softmax(gradients: Mapping[bool, tuple[np.ndarray, np.ndarray]]) -> bool:
    """The difference of two gradients is free of the target, and so of any weighting of a smoothed one."""
    if len(gradients) < 2:
        return False
    (first, by_first), (second, by_second) = gradients.values()
    return _agreement(by_first - by_second, _softmax(first) - _softmax(second)) > 0.999


def kind_of(
    gradients: Mapping[bool, tuple[np.ndarray, np.ndarray]], targets: np.ndarray, has_pole: bool
) -> LossKind | None:
    """Return the kind whose gradient is the measured one.

    Args:
        gradients: rows of predictions and of their gradients, by whether the predictions are probabilities.
        targets: the target of each row, with NaN where it is not scored.
        has_pole: it may be a logarithm of probabilities.
    """
    pairs = {}
    for kind in (*_KINDS, _POISSON) if (targets > 1).any() else _KINDS:
        on_shares = kind.takes == "probabilities"
        if (tried := gradients.get(on_shares)) is not None and (has_pole or not on_shares):
            pairs[kind] = tried[1], _expected(kind, *tried, targets)
    # Far from the target, a Dice or cosine loss points the same way. Only this one is a straight line.
    if len(gradients) == 2 and not np.allclose(gradients[True][1], gradients[False][1], rtol=1e-2, atol=0):
        del pairs[_LINEAR]
    scores = {kind: _agreement(*pair) for kind, pair in pairs.items()}
    if max(scores.values(), default=0) <= 0.98:
        return SOFTMAX if scores.get(SOFTMAX, 0) > 0.6 and _bends_as_a_softmax(gradients) else None
    # In a row of one right class, two kinds point the same way, and only their lengths tell them apart.
    near = [kind for kind, score in scores.items() if score > max(scores.values()) - 1e-3]
    best = max(near, key=lambda kind: _agreement(*(each.reshape(-1, 1) for each in pairs[kind])))
    return None if best is _POISSON else best
