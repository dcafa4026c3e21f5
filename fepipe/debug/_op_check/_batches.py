"""The tests for a TensorOp alone: its gradient, and that it keeps the samples of a batch apart."""

from dataclasses import replace

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, batch_length, is_floats, leaves, take_rows
from fepipe.debug._check._recording import is_numbers, same
from fepipe.debug._gradient_check import GradientCheck, check_gradients
from fepipe.debug._op_check._trial import Outcome, Trial, described, failed, not_applicable, passed
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._update import UpdateOp

_MOST_ROWS = 3


def has_the_right_gradient(trial: Trial) -> Outcome:
    op, backend = trial.op, trial.backend
    if not isinstance(op, TensorOp):
        return not_applicable("a NumpyOp has none")
    if backend is None:
        return not_applicable("arrays have none; give tensors, or backend='torch' or 'tensorflow'")
    if owner := trial.declaring("stops_gradients"):
        return not_applicable(f"{type(owner).__name__} stops gradients on purpose, as its stops_gradients says")
    if any(isinstance(each, UpdateOp) for each in trial.every_op):
        return not_applicable("an UpdateOp takes it")
    if trial.gradient_error:
        return failed(
            f"taking its gradient raises {trial.gradient_error.rstrip('.')}. Compute with tensors, not NumPy. If its "
            "inputs never need a gradient, set stops_gradients = True on the op."
        )

    def compare(**tolerances: float) -> GradientCheck:
        inputs = [trial.sample[key] for key in dict.fromkeys(op.inputs)]
        settings: Keys = {"training": trial.mode == "train", "backend": backend.name, "max_elements": 16, **tolerances}
        with preserved(OpStates(trial.every_op)):
            return check_gradients(op, *inputs, **settings)

    try:
        result = compare()
        if not result and result.note:  # It rounds to float32 within, so only a coarse test is fair.
            result = compare(eps=1e-2, rtol=2e-2, atol=1e-3)
    except Exception as error:
        return not_applicable(f"it cannot be compared in float64 ({described(error)})")
    if result:
        return passed(f"it agrees with finite differences at {result.checked} of {result.total} elements")
    return failed(
        f"the gradient of {result.output!r}{list(result.output_index) or ''} by {result.input!r}"
        f"{list(result.index) or ''} is {result.analytic:.6g}, but finite differences give {result.numerical:.6g}. "
        "If it detaches on purpose, set stops_gradients = True on the op."
    )


def _leak(trial: Trial, key: str, whole: list[Keys], size: int) -> str | None:
    """A sample must come out the same when the batch holds nothing but copies of it."""
    for row in range(min(size, _MOST_ROWS)):
        for one, two in zip(whole, trial.tensor_runs(take_rows(trial.sample, np.full(size, row))), strict=True):
            for first, second in zip(leaves(one[key]), leaves(two[key]), strict=False):
                has_rows = is_numbers(first) and first.shape[:1] == (size,) and first.shape == np.shape(second)
                if has_rows and not same(first[row], second[row]):
                    gap = np.nanmax(np.abs(first[row].astype(float) - second[row]))
                    return f"row {row} of {key!r} changes by up to {gap:.3g} when the other rows of the batch change"
    return None


def _unevenness(trial: Trial, key: str, size: int) -> str | None:
    """Try batches of copies of two samples. In a sum, or a mean with any weights, three of them tell the fourth."""
    for row in range(min(size - 1, _MOST_ROWS)):
        batches = (take_rows(trial.sample, row + (np.arange(size) < count)) for count in (0, 1, size - 1, size))
        none, one, most, every = (float(trial.tensor_runs(batch)[0][key]) for batch in batches)
        weighted = (size - 1) ** 2 * (one - none)
        expected = none + (weighted * (every - none) / (every - one + weighted) if every - one + weighted else 0)
        slack = (1e-3 + 1e-6 * size) * max(map(abs, (none, one, most, every))) + 1e-7
        if abs(most - expected) > slack or one < min(none, every) - slack or one > max(none, every) + slack:
            return (
                f"{key!r} is not a mean or sum over the samples: it is {none:.4g} for copies of row {row}, {every:.4g} "
                f"for copies of row {row + 1}, and {one:.4g} and {most:.4g} with one of the other row among them"
            )
    return None


def keeps_samples_apart(trial: Trial) -> Outcome:
    if not isinstance(trial.op, TensorOp):
        return not_applicable("a NumpyOp sees one sample at a time")
    if owner := trial.declaring("mixes_samples"):
        return not_applicable(f"{type(owner).__name__} mixes them on purpose, as its mixes_samples says")
    inputs = {key: trial.sample[key] for key in trial.op.inputs}
    size = batch_length(trial.sample)
    first, *others = (take_rows(trial.sample, np.array([row])) for row in range(max(1, min(size, _MOST_ROWS))))
    if size < 3 or all(same(leaves(first[key])[0], leaves(each[key])[0]) for each in others for key in inputs):
        return not_applicable("it needs a batch of at least 3 different samples")
    if not trial.repeats:
        return not_applicable("it needs an op that can be replayed")
    has_model = bool(trial.op.get_fe_models())
    trial = replace(trial, mode="eval") if has_model else trial  # Batch norm mixes them in training.
    whole = trial.tensor_runs(trial.sample)
    tested = []
    for key in (key for key in trial.op.outputs if key in whole[0]):
        value = whole[0][key]
        if any(np.shape(leaf)[:1] == (size,) for leaf in leaves(value)):
            fault = _leak(trial, key, whole, size)
        elif isinstance(value, np.floating) or (is_floats(value) and not value.ndim):
            fault = _unevenness(replace(trial, draws=1), key, size)
        else:
            continue
        if fault:
            return failed(f"{fault}. Check the axes and broadcasts, or set mixes_samples = True on the op.")
        tested.append(key)
    if not tested:
        return not_applicable("no output is a loss, or has a row for each sample")
    return passed(f"in {quoted(tested)}, no sample depends on another" + (", in eval mode" if has_model else ""))
