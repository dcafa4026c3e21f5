"""Metrics for classifiers. They keep three counts for each class, and no predictions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import quoted, warn
from fepipe._core.keys import Names, title
from fepipe._core.labels import require_labels
from fepipe._core.values import Keys
from fepipe.errors import ConfigError, LabelError, printable
from fepipe.traces._decisions import NO_CLASS, check_labels, decide
from fepipe.traces._metric import Metric, Tally, joined

_RATIOS = ("precision", "recall", "f1_score")


class _ClassMetric(Metric):
    """The keyword arguments that all of them take are those of Accuracy."""

    def __init__(
        self,
        *arguments: Any,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
        **unknown: object,
    ) -> None:
        if unknown:
            advice = " ClassificationReport logs macro and weighted averages." if "average" in unknown else ""
            raise ConfigError(f"{type(self).__name__} does not take {quoted(unknown)}.{advice}")
        super().__init__(*arguments, from_logits=from_logits, ignore_label=ignore_label, class_axis=class_axis)

    def _check(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        """Raise for classes that this metric has no place for."""

    def _more_counts(self, truth: np.ndarray, predicted: np.ndarray) -> Tally:
        return {}

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        labels, scores = self._axis.align(y_true, y_pred)
        columns = scores.shape[-1]
        scored = self._scored(labels)
        labels = np.where(scored, labels, 0)
        predicted = np.where(scored, decide(scores, bool(self._logits)), 0)
        check_labels(labels, columns, bool(self._logits))
        self._check(labels, predicted)
        truth, predicted = labels[scored].astype(np.int64), predicted[scored]
        classes = max(truth.max(initial=1), predicted.max(initial=1), columns - 1) + 1
        decided = predicted != NO_CLASS
        is_score = columns == 1 and y_pred.dtype.kind == "f"
        scores = scores[scored] if is_score else np.empty(0)
        return {
            "true": np.bincount(truth, minlength=classes),
            "predicted": np.bincount(predicted[decided], minlength=classes),
            "right": np.bincount(truth[truth == predicted], minlength=classes),
            "one_score": int(is_score),
            "one_column": int(is_score and y_pred.ndim > 1),
            "not_probabilities": int((np.isfinite(scores) & ((scores < 0) | (scores > 1))).sum()),
            **self._more_counts(truth[decided], predicted[decided]),
        }

    def _refuse(self, tally: Tally) -> None:
        if self._logits is None and tally.get("not_probabilities") and not tally["true"][2:].any():
            raise LabelError(
                f"{self.pred_key!r} has one column, with values outside 0 to 1, so it holds no probabilities. "
                "Pass from_logits=True if they are logits, or from_logits=False to have them rounded."
            )

    def _review(self, tally: Tally) -> None:
        total = tally["true"].sum()
        if not total:
            warn(f"{title(self)} has nothing to score: every label is ignore_label, {self._ignored}.")
        if undecided := total - tally["predicted"].sum():
            cause = "NaN or infinite. NaNTrace finds where that begins"
            if tally["one_score"] and not self._logits:
                cause = "NaN, infinite or negative. If they are logits, pass from_logits=True"
            warn(f"{title(self)} counts {undecided} of {total} predictions in {self.pred_key!r} as wrong: {cause}.")
        elif tally["one_score"] and tally["true"][2:].any() and not tally["predicted"][2:].any():
            warn(
                f"{title(self)} found the label {np.flatnonzero(tally['true'])[-1]}, but {self.pred_key!r} has one "
                "column, which tells only 0 from 1. Number two classes 0 and 1, or give each class a column."
            )


def _require_classes(labels: np.ndarray, predicted: np.ndarray, count: int) -> None:
    require_labels(labels, count, f"num_classes is {count}")
    require_labels(predicted.clip(0), count, f"it was predicted, and num_classes is {count}")


def _seen(tally: Tally) -> np.ndarray:
    return np.flatnonzero(tally["true"] + tally["predicted"])


def _counts(tally: Tally, classes: np.ndarray) -> list[np.ndarray]:
    """Return the true, predicted and right counts of these classes, seen or not."""
    return [np.pad(tally[name], (0, classes.max(initial=0)))[classes] for name in ("true", "predicted", "right")]


def _ratio(name: str, tally: Tally, classes: np.ndarray, zero_division: float = 0.0) -> np.ndarray:
    true, predicted, right = _counts(tally, classes)
    whole = {"precision": predicted, "recall": true, "f1_score": (true + predicted) / 2}[name]
    return np.asarray(np.divide(right, whole, out=np.full(len(classes), zero_division), where=whole > 0))


class Accuracy(_ClassMetric):
    """The share of samples, pixels or tokens whose class is right.

    It and the other metrics of classes read their inputs like this, where B is the batch size:

    | Prediction | Target | Read as |
    |---|---|---|
    | `(B, classes)` | `(B,)`, `(B, 1)` or one-hot | the highest column |
    | `(B,)` or `(B, 1)` | `(B,)` or `(B, 1)` | 1 for a probability above 0.5 or a logit above 0; otherwise rounded |
    | pixels or tokens with a class axis | the same without that axis, or one-hot | a class for each pixel or token |
    | integers | the same shape | class numbers |

    A label that is out of range raises a LabelError that names the sample. A prediction that names no class (NaN,
    infinite, or negative in one column) counts as wrong, with a warning.

    Args:
        from_logits: a one-column prediction is a logit. By default, as the loss of the same prediction says. With no
            such loss, you must give it for a column that leaves 0 to 1 against labels of 0 and 1.
        per_ds: also log each named dataset's value, as "accuracy|name".
        ignore_label: a label that is not scored, such as that of padding or of unlabelled pixels. By default, that of
            the loss on the same prediction and target. To score a class that the loss ignores, give a label that never
            occurs.
        class_axis: 1 or -1. By default the first batch settles it: the last axis, or on PyTorch axis 1 if the target's
            shape fits that. If both fit there, you must give it.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        from_logits: bool | None = None,
        output_name: str = "accuracy",
        per_ds: bool = True,
        *,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        reading: dict[str, Any] = {"from_logits": from_logits, "ignore_label": ignore_label, "class_axis": class_axis}
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **reading)

    def _results(self, tally: Tally) -> Keys:
        total = tally["true"].sum()
        return {self.output_name: float(tally["right"].sum() / total) if total else math.nan}


class _Ratio(_ClassMetric):
    _NAME: str

    def __init__(
        self,
        *arguments: Any,
        labels: Sequence[int] | None = None,
        pos_label: int = 1,
        zero_division: float | str = "warn",
        **reading: Any,
    ) -> None:
        super().__init__(*arguments, **reading)
        self.labels = None if labels is None else [checks.whole_number("Each of labels", n, 0) for n in labels]
        self.pos_label = checks.whole_number("pos_label", pos_label, 0, 1)
        if zero_division == zero_division:
            checks.one_of("zero_division", zero_division, ("warn", 0, 1, math.nan))
        self.zero_division = 0.0 if zero_division == "warn" else float(zero_division)

    def _results(self, tally: Tally) -> Keys:
        if not tally["one_column"]:
            classes = np.arange(len(tally["true"])) if self.labels is None else np.array(self.labels, int)
            return {self.output_name: _ratio(self._NAME, tally, classes, self.zero_division)}
        if (largest := _seen(tally).max(initial=0)) > 1:
            raise LabelError(
                f"{self.pred_key!r} has one column, so there are two classes, 0 and 1, but {largest} was "
                f"{'a label' if tally['true'][largest] else 'predicted. For logits, pass from_logits=True'}."
            )
        return {self.output_name: _ratio(self._NAME, tally, np.array([self.pos_label]), self.zero_division).item()}


class Precision(_Ratio):
    """The share of each class's predictions that are right, as an array whose entry k is class k's.

    A one-column prediction gives class 1's value alone. A ratio of 0 to 0 is 0 by default. For one number to stop or
    save by, use the averages of ClassificationReport.

    Args:
        kwargs: `labels`, `pos_label` and `zero_division` as in scikit-learn, and `from_logits`, `ignore_label` and
            `class_axis` as in Accuracy.
    """

    _NAME = "precision"

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "precision",
        per_ds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)


class Recall(_Ratio):
    """The share of each class's samples that are found. Arguments and shape are those of Precision."""

    _NAME = "recall"

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "recall",
        per_ds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)


class F1Score(_Ratio):
    """The harmonic mean of precision and recall. Arguments and shape are those of Precision."""

    _NAME = "f1_score"

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "f1_score",
        per_ds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)


class MCC(_ClassMetric):
    """Matthews correlation, from -1 to 1. `kwargs` are `from_logits`, `ignore_label` and `class_axis`."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "mcc",
        per_ds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)

    def _results(self, tally: Tally) -> Keys:
        # Python's integers, since the square of a count of pixels overflows 64 bits.
        true, predicted, right = (counts.astype(object) for counts in _counts(tally, _seen(tally)))
        total = true.sum()
        undecided = total - predicted.sum()
        spread = (total**2 - (predicted**2).sum() - undecided**2) * (total**2 - (true**2).sum())
        covariance = right.sum() * total - (true * predicted).sum()
        return {self.output_name: covariance / math.sqrt(spread) if spread else 0.0}


class MeanIoU(_ClassMetric):
    """The intersection over union of each class, counted over the whole epoch, and then the mean over classes.

    As in scikit-learn's `jaccard_score`, it covers the classes that were labelled or predicted. `ignore_label` is none
    of them.

    Args:
        num_classes: any class beyond these is an error. By default, there are as many as the prediction has.
        kwargs: `from_logits`, `ignore_label` and `class_axis`, as in Accuracy.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        num_classes: int | None = None,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "mean_iou",
        per_ds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)
        self.num_classes = None if num_classes is None else checks.whole_number("num_classes", num_classes, 2)

    def _check(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        if self.num_classes is not None:
            _require_classes(labels, predicted, self.num_classes)

    def _results(self, tally: Tally) -> Keys:
        classes = np.array([number for number in _seen(tally) if number != self._ignored], int)
        true, predicted, right = _counts(tally, classes)
        return {self.output_name: float(np.mean(right / (true + predicted - right))) if len(classes) else math.nan}


class ConfusionMatrix(_ClassMetric):
    """Counts with a row for each true class and a column for each predicted one.

    A prediction that names no class, such as NaN, is in no cell.

    Args:
        normalize: divide by the sums over "true" classes, "pred" classes or "all", as in scikit-learn.
        kwargs: `from_logits`, `ignore_label` and `class_axis`, as in Accuracy.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        num_classes: int,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "confusion_matrix",
        per_ds: bool = True,
        *,
        normalize: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)
        self.num_classes = checks.whole_number("num_classes", num_classes, 2)
        self.normalize = checks.one_of("normalize", normalize, (None, "true", "pred", "all"))
        self.output_directions = {}

    def _check(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        _require_classes(labels, predicted, self.num_classes)

    def _more_counts(self, truth: np.ndarray, predicted: np.ndarray) -> Tally:
        return {"cells": [truth * self.num_classes + predicted]}

    def _matrix(self, tally: Tally) -> np.ndarray:
        size = self.num_classes
        cells = np.concatenate([np.empty(0, np.int64), *tally.get("cells", ())])
        matrix = np.bincount(cells, minlength=size**2).reshape(size, size)
        if "matrix" in tally:
            matrix += tally["matrix"]
        return matrix

    def _merge(self, first: Tally, second: Tally) -> Tally:
        """Cells wait until they are as many as the matrix has, so that a batch costs no more than its own size."""
        counts = [{name: t[name] for name in t.keys() - {"cells", "matrix"}} for t in (first, second)]
        merged = super()._merge(*counts) | {"cells": joined(first.get("cells", []), second.get("cells", []))}
        if matrices := [tally["matrix"] for tally in (first, second) if "matrix" in tally]:
            merged["matrix"] = sum(matrices[1:], matrices[0])
        if sum(map(len, merged["cells"])) >= self.num_classes**2:
            merged |= {"matrix": self._matrix(merged), "cells": []}
        return merged

    def _results(self, tally: Tally) -> Keys:
        matrix = self._matrix(tally)
        if self.normalize:
            matrix = matrix / matrix.sum({"true": 1, "pred": 0, "all": None}[self.normalize], keepdims=True).clip(1)
        return {self.output_name: matrix}


class ClassificationReport(_ClassMetric):
    """A table of each class's precision, recall, F1 score and support, logged as text.

    The averages are logged as numbers too, from "report_macro_precision" to "report_weighted_f1_score". As in
    scikit-learn, they cover the classes that were labelled or predicted. `ignore_label` is none of them.

    Args:
        class_names: a list in the order of the classes, or a dict from name to class or from class to name.
        kwargs: `from_logits`, `ignore_label` and `class_axis`, as in Accuracy.

    Attributes:
        rows: the latest overall table, as `rows[class name]["recall"]`.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "report",
        per_ds: bool = True,
        *,
        class_names: Sequence[str] | Mapping[Any, Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **kwargs)
        pairs = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
        by_class = (pair[::-1] if isinstance(pair[0], str) else pair for pair in pairs)
        self.class_names = {number: str(name) for number, name in by_class}
        if isinstance(class_names, str) or len(set(self.class_names.values())) < len(class_names):
            raise ConfigError(f"class_names must give each class a name of its own, but is {class_names!r}.")
        self.outputs += [f"{output_name}_{kind}_{name}" for kind in ("macro", "weighted") for name in _RATIOS]
        self.output_directions = dict.fromkeys(self.outputs[1:], "max")
        self.rows: dict[str, dict[str, float]] = {}

    def _rows(self, tally: Tally) -> dict[str, dict[str, float]]:
        classes = np.array([number for number in _seen(tally) if number != self._ignored], int)
        columns = {name: _ratio(name, tally, classes) for name in _RATIOS} | {"support": tally["true"][classes]}
        return {
            self.class_names.get(number, str(number)): {name: column[row].item() for name, column in columns.items()}
            for row, number in enumerate(classes.tolist())
        }

    def _review(self, tally: Tally) -> None:
        super()._review(tally)
        self.rows = self._rows(tally)

    def _results(self, tally: Tally) -> Keys:
        if not (rows := self._rows(tally)):
            return {}
        support = [row["support"] for row in rows.values()]
        lines = [(printable(n), row) for n, row in rows.items()]
        results: Keys = {}
        for kind, weights in (("macro", None), ("weighted", support)):
            means = {name: float(np.average([row[name] for row in rows.values()], None, weights)) for name in _RATIOS}
            results |= {f"{self.output_name}_{kind}_{name}": mean for name, mean in means.items()}
            lines.append((f"{kind} average", means | {"support": sum(support)}))
        width = max(len(name) for name, _ in lines)
        table = [f"{'class':<{width}}" + "".join(f"{name:>11}" for name in (*_RATIOS, "support"))]
        for name, row in lines:
            table.append(f"{name:<{width}}{''.join(f'{row[each]:11.4f}' for each in _RATIOS)}{row['support']:11d}")
        return results | {self.output_name: "\n" + "\n".join(table) + "\n"}
