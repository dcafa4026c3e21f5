"""The one check that labels are class numbers, and the one error for a label that is out of range."""

import numpy as np

from fepipe.errors import LabelError


def label_error(labels: np.ndarray, wrong: np.ndarray, rule: str) -> LabelError:
    """Name the first label that `wrong` marks. The error keeps the guilty `rows`."""
    labels, wrong = np.atleast_1d(labels, wrong)
    first = labels[wrong][0]
    error = LabelError(f"The label {first:{'g' if labels.dtype.kind == 'f' else ''}} is out of range: {rule}")
    error.rows = np.unique(np.nonzero(wrong)[0]).tolist()  # type: ignore[attr-defined]
    return error


def require_labels(labels: np.ndarray, classes: int, because: str) -> None:
    """Raise unless every label is a whole number from 0 to `classes` - 1."""
    wrong = ~((labels >= 0) & (labels < classes))
    if labels.dtype.kind == "f":
        wrong |= labels != np.floor(labels)
    if wrong.any():
        raise label_error(
            labels,
            wrong,
            f"{because}, so labels must be whole numbers from 0 to {classes - 1}. "
            "Number the classes from 0, or raise the number of classes.",
        )
