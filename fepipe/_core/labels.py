"""The one check that labels are class numbers, and the one error for a label that is out of range."""

import numpy as np

from fepipe._core import checks
from fepipe.errors import ConfigError, LabelError

_USUAL_MARKS = (-100, -1, 255)


def checked_ignore_label(label: int | None) -> int | None:
    return None if label is None else checks.whole_number("ignore_label", label, -np.inf)


def require_mark(ignore_label: int | None) -> None:
    """Raise unless the label can be told from a real truth among shares."""
    if ignore_label in (0, 1):
        raise ConfigError(
            f"ignore_label={ignore_label} cannot mark a place in a one-hot or binary target, where 0 and 1 mean no and "
            "yes. Give the loss class numbers, or mark those places with another label, such as -100."
        )


def label_error(labels: np.ndarray, wrong: np.ndarray, rule: str, may_ignore: bool = False) -> LabelError:
    """Name the first label that `wrong` marks. The error keeps the guilty `rows`."""
    labels, wrong = np.atleast_1d(labels, wrong)
    first = labels[wrong][0]
    if may_ignore and first in _USUAL_MARKS:
        rule += f" If it marks what is not to be scored, pass ignore_label={first:g}."
    error = LabelError(f"The label {first:{'g' if labels.dtype.kind == 'f' else ''}} is out of range: {rule}")
    error.rows = np.unique(np.nonzero(wrong)[0]).tolist()  # type: ignore[attr-defined]
    return error


def require_labels(labels: np.ndarray, classes: int, because: str, may_ignore: bool = False) -> None:
    """Raise unless every label is a whole number from 0 to `classes` - 1. `may_ignore` offers `ignore_label`."""
    wrong = ~((labels >= 0) & (labels < classes))
    if labels.dtype.kind == "f":
        wrong |= labels != np.floor(labels)
    if wrong.any():
        raise label_error(
            labels,
            wrong,
            f"{because}, so labels must be whole numbers from 0 to {classes - 1}. "
            "Number the classes from 0, or raise the number of classes.",
            may_ignore,
        )
