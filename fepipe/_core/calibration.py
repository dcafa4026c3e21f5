"""The scaling-binning calibrator (Kumar, Liang and Ma, 2019), as a table of plain arrays."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from fepipe.errors import DataError, ShapeError

KIND = "calibrator"


def probabilities(scores: np.ndarray, from_logits: bool) -> np.ndarray:
    """Return float64 probabilities, from a softmax of logits, or a sigmoid of one column."""
    from scipy.special import expit, softmax

    scores = scores.astype(np.float64)
    if from_logits:
        return np.asarray(softmax(scores, -1) if scores.shape[-1] > 1 else expit(scores))
    if (outside := (scores < 0) | (scores > 1 + 1e-6)).any():
        raise DataError(f"The score {scores[outside][0]:g} is not a probability. For logits, pass from_logits=True.")
    return scores.clip(max=1)


def equal_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Return the borders between bins that hold equally many values. Equal values stay together."""
    parts = np.array_split(np.sort(values), min(bins, len(values)))
    return np.unique([(lower[-1] + upper[0]) / 2 for lower, upper in pairwise(parts)])


def _log_odds(shares: np.ndarray) -> np.ndarray:
    shares = shares.clip(1e-12, 1 - 1e-12)
    return np.asarray(np.log(shares / (1 - shares)))


def fitted(shares: np.ndarray, hits: np.ndarray, bins: int = 10) -> dict[str, Any]:
    """Fit one class: a line in log odds, and the mean of each bin of its results."""
    from sklearn.linear_model import LogisticRegression

    odds, slope, offset = _log_odds(shares)[:, None], 1.0, 0.0
    if hits.any() and not hits.all():
        line = LogisticRegression(C=1e10).fit(odds, hits)
        slope, offset = line.coef_.item(), line.intercept_.item()
    scaled = probabilities(slope * odds + offset, True)[:, 0]
    edges = equal_edges(scaled, bins)
    places = np.searchsorted(edges, scaled)
    counts, sums = (np.bincount(places, weights, len(edges) + 1) for weights in (None, scaled))
    middles = np.convolve([0, *edges, 1], [0.5, 0.5], "valid")
    return {
        "slope": slope,
        "offset": offset,
        "edges": edges,
        "means": np.divide(sums, counts, middles, where=counts > 0),
    }


def calibrated(table: Mapping[str, Any], scores: np.ndarray) -> np.ndarray:
    classes, axis = table["classes"], table["class_axis"] if scores.ndim > 2 else -1
    columns = scores[..., None] if len(classes) == 1 else np.moveaxis(scores, axis, -1)
    if columns.shape[-1] != len(classes):
        raise ShapeError(f"The calibrator is for {len(classes)} classes, but the scores have the shape {scores.shape}.")
    shares = probabilities(columns, table["from_logits"])
    for column, one in zip(np.moveaxis(shares[None], -1, 0), classes, strict=True):
        scaled = probabilities(one["slope"] * _log_odds(column)[..., None] + one["offset"], True)[..., 0]
        column[:] = np.where(np.isnan(scaled), np.nan, one["means"][np.searchsorted(one["edges"], scaled)])
    return (shares[..., 0] if len(classes) == 1 else np.moveaxis(shares, -1, axis)).astype(np.float32)
