"""The test that an op stays finite on blank and extreme inputs."""

import traceback
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from fepipe._core.blame import counted
from fepipe._core.files import is_library_file
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, facts_of, is_floats, leaves
from fepipe.backends._stateful import RunningModels
from fepipe.debug._check._recording import is_numbers
from fepipe.debug._gradient_check import run_op
from fepipe.debug._looks import is_float, values_of
from fepipe.debug._op_check._trial import Outcome, Trial, described, failed, not_applicable, passed
from fepipe.errors import FepipeError
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import models_of, own_batch
from fepipe.ops.tensorop._update import UpdateOp


def _extremes_of(values: np.ndarray, is_labels: bool) -> dict[str, np.ndarray]:
    """Stay within what the sample suggests: shares remain from 0 to 1, and what is not negative remains so."""
    found = {"all 0": np.zeros_like(values)}
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    is_pixels = values.dtype in (np.uint8, np.uint16) and values.ndim >= 2
    if is_labels or not (is_floats(values) or is_pixels):
        return found
    is_share = finite.min() >= 0 and finite.max() <= 1
    top = np.iinfo(values.dtype).max if is_pixels else 1 if is_share else np.abs(finite).max()
    found[f"all {top:g}"] = np.full_like(values, top)
    found[f"only 0 and {top:g}"] = (np.indices(values.shape).sum(0) % 2 * top).astype(values.dtype)
    if not is_pixels:
        factors = (1e-20,) if is_share or values.dtype == np.float16 else (1e-20, 1e3)
        found |= {f"times {factor:g}": finite * values.dtype.type(factor) for factor in factors}
    return found


def _variants(trial: Trial, masks: Collection[str], boxes: Collection[str]) -> Iterator[tuple[str, Keys]]:
    given = {key: trial.sample[key] for key in trial.op.inputs}
    arrays = {key: np.asarray(x) for key, x in given.items() if isinstance(x, np.ndarray | np.generic | float)}
    extremes = {
        key: _extremes_of(values, key in masks)
        for key, values in arrays.items()
        if is_numbers(values) and values.size and key not in boxes
    }
    for key, found in extremes.items():
        yield from ((f"{key!r} {name}", {key: values}) for name, values in found.items())
    if len(extremes) > 1:
        yield "every input all 0", {key: found["all 0"] for key, found in extremes.items()}
    yield from ((f"{key!r} empty", {key: given[key][:0]}) for key in boxes if key in given and np.ndim(given[key]) == 2)


def _is_refusal(error: Exception) -> bool:
    """An op may refuse an input in words of its own."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_own = not is_library_file(last.filename) and (last.line or "").startswith(("raise ", "assert "))
    return is_own or isinstance(error, FepipeError)


def _flaw(value: object) -> str | None:
    facts = (facts_of(leaf) for leaf in leaves(value) if isinstance(leaf, np.ndarray | np.floating | float))
    return next((str(each) for each in facts if each.nan or each.inf), None)


def _gradient_flaw(trial: Trial, batch: Keys) -> str | None:
    backend = trial.backend
    if not isinstance(trial.op, TensorOp) or backend is None or any(isinstance(x, UpdateOp) for x in trial.every_op):
        return None
    tensors = backend.tensors
    models = models_of([trial.op])
    device = backend.devices.device_of(models[0]) if models else None
    own = own_batch({key: batch[key] for key in trial.op.inputs}, backend)
    inputs = {key: backend.devices.to_device(value, device) for key, value in own.items()}
    sources = {key: value for key, value in inputs.items() if is_float(value)}
    with preserved(OpStates(trial.every_op), RunningModels(backend, models)), backend.autodiff.recording(True) as tape:
        for source in sources.values():
            tensors.watch(source, tape)
        inputs |= {key: backend.autodiff.copy(source) for key, source in sources.items()}
        outputs = run_op(trial.op, backend, trial.mode == "train", inputs, tape)
        targets = [(key, leaf) for key in outputs for leaf in leaves(outputs[key]) if is_float(leaf)]
        for name, target in targets if sources else ():
            if getattr(target, "requires_grad", True):
                gradients = tensors.gradients(target, list(sources.values()), tape, False, True)
                for key, gradient in zip(sources, gradients, strict=True):
                    if flaw := _flaw(values_of(gradient)):
                        return f"the gradient of {name!r} by {key!r} is {flaw}"
    return None


def gradient_error(trial: Trial) -> str | None:
    """Return what the op raises only once its gradient is taken, as a call of `.numpy()` does."""
    try:
        _gradient_flaw(trial, trial.sample)
    except Exception as error:
        return described(error)
    return None


def _fault(trial: Trial, sample: Keys) -> str | None:
    with warnings.catch_warnings(record=True) as caught, np.errstate(invalid="warn"):
        warnings.simplefilter("always")
        results = trial.runs(sample)
    for result in filter(None, results):
        for key in trial.op.outputs:
            if flaw := _flaw(result.get(key)):
                return f"{key!r} is {flaw}"
    for entry in caught:
        if "invalid value encountered in cast" in str(entry.message):
            return f"a NaN or an infinity is cast to integers at {entry.filename}:{entry.lineno}"
    return None if trial.gradient_error else _gradient_flaw(trial, sample)


def stays_finite(trial: Trial, masks: Collection[str], boxes: Collection[str]) -> Outcome:
    if models_of([trial.op]):  # A model is slow, and its dropout takes no other branch.
        trial = replace(trial, draws=min(trial.draws, 2))
    flawed = {key: value for key in trial.op.inputs if _flaw(value := trial.sample[key]) and is_floats(value)}
    sample = trial.sample | {key: np.nan_to_num(value, posinf=0, neginf=0) for key, value in flawed.items()}
    if fault := _fault(trial, sample):
        return failed(f"on the sample itself, {fault}.")
    tried, refused = 0, 0
    for name, changes in _variants(trial, masks, boxes):
        tried += 1
        try:
            fault = _fault(trial, sample | changes)
        except Exception as error:
            refused += 1
            fault = None if _is_refusal(error) else f"it raises {described(error).rstrip('.')}"
        if fault:
            return failed(f"with {name}, {fault}.")
    if not tried:
        return not_applicable("none of its inputs is an array of numbers")
    if refused == tried:
        return not_applicable("it refuses every blank and extreme input with an error of its own")
    return passed(
        f"on {counted(tried - refused, 'blank or extreme input')}" + (f"; it refuses {refused}" if refused else "")
    )
