"""The one check that labels are class numbers."""

import numpy as np

from fepipe.errors import LabelError


def require_labels(labels: np.ndarray, classes: int, because: str) -> None:
    """Raise unless every label is a whole number from 0 to `classes` - 1. The error keeps the guilty `rows`."""
    wrong = ~((labels >= 0) & (labels < classes))
    if labels.dtype.kind == "f":
        wrong |= labels != np.floor(labels)
    if wrong.any():
        error = LabelError(
            f"The label {labels[wrong].flat[0]} is out of range: {because}, so labels must be whole numbers from 0 "
            f"to {classes - 1}. Number the classes from 0, or raise the number of classes."
        )
        error.rows = np.unique(np.nonzero(np.atleast_1d(wrong))[0]).tolist()  # type: ignore[attr-defined]
        raise error
