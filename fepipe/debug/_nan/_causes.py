"""From where a non-finite value first appeared, and from how the run was going, to a likely cause and a remedy."""

from collections.abc import Sequence

import numpy as np

from fepipe._core.values import Keys
from fepipe._pipeline._sources import is_loader
from fepipe.backends import get_lr
from fepipe.backends._protocol import Model
from fepipe.debug._looks import values_of
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.ops.tensorop import UpdateOp

Diagnosis = tuple[str, str]

_STEEP = 100.0
_LARGE_WEIGHT = 1e4
_LARGE_INPUT = 50.0
_DOMAIN: dict[str, Diagnosis] = {
    "log": ("log was given zero or a negative number.", "Clip its input from below, or use log_softmax or log1p."),
    "sqrt": ("sqrt was given a negative number.", "Clip its input at a small positive number."),
    "rsqrt": ("rsqrt was given zero or a negative number.", "Add a small epsilon to its input."),
    "div": ("A divisor is zero, or nearly so.", "Add a small epsilon to the divisor, or handle that case separately."),
    "pow": (
        "A negative number was raised to a fraction, or zero to a negative power.",
        "Clip the base, or take its abs.",
    ),
    "acos": ("acos was given a number outside -1 to 1.", "Clip its input to just inside that range."),
    "asin": ("asin was given a number outside -1 to 1.", "Clip its input to just inside that range."),
    "atanh": ("atanh was given a number that is not inside -1 to 1.", "Clip its input to just inside that range."),
    "std": (
        "The spread of a single value is undefined. Is this a batch of one?",
        "Pass correction=0, or use Batch(drop_last=True).",
    ),
    "nll_loss": (
        "It takes the mean of no values: a mask or an ignored label has left none in this batch.",
        "Find out why none is left, as after truncation. If that is meant, divide a sum by a count of at least 1.",
    ),
}
_DOMAIN |= dict.fromkeys(("log2", "log10", "log1p"), _DOMAIN["log"])
_DOMAIN |= dict.fromkeys(("var", "std_mean", "var_mean"), _DOMAIN["std"])


def _rise(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the low point and the latest of recent values, if they have climbed steeply from their usual level."""
    if len(values) < 2:
        return None
    usual = float(np.median(np.abs(values[: max(1, len(values) // 2)])))
    return (usual, values[-1]) if abs(values[-1]) > _STEEP * max(usual, 1e-2) else None


def _divergence(incident: Incident, largest_weight: float, rate: float | None) -> Diagnosis | None:
    rises = {"loss": _rise(incident.losses), "gradient norm": _rise(incident.norms)}
    evidence = [f"the {name} rose from {rise[0]:.3g} to {rise[1]:.3g}" for name, rise in rises.items() if rise]
    if incident.losses and largest_weight > _LARGE_WEIGHT:
        evidence.append(f"the weights reach {largest_weight:.3g}")
    if not evidence:
        return None
    lower = f" from {rate:.3g} to {rate / 10:.3g} or less" if rate else ""
    return (
        f"Training diverged, so the learning rate is probably too high: {', and '.join(evidence)}.",
        f"Lower the learning rate{lower}, warm it up, or clip with UpdateOp(clip_norm=1.0).",
    )


def _scale(batch: Keys, size: int, rows: Sequence[int]) -> tuple[Diagnosis | None, Diagnosis | None]:
    """Return a diagnosis for a few samples far larger than the rest, and one for a key that is large throughout."""
    outlier = unscaled = None
    for key, value in batch.items():
        if not isinstance(value, np.ndarray) or value.shape[:1] != (size,) or not value.size:
            continue
        if value.dtype.kind != "f" and not (value.dtype.kind == "u" and value.ndim > 2):
            continue
        peaks = np.abs(np.nan_to_num(value.reshape(size, -1).astype(np.float64), posinf=0, neginf=0)).max(1)
        guilty = peaks[list(rows)]
        others = np.delete(peaks, rows)
        if len(others) > len(guilty) > 0 and guilty.min() > 20 * max(np.median(others), 1e-3):
            outlier = (
                f"One bad sample: {key!r} reaches {guilty.max():.3g} there, and about "
                f"{np.median(others):.3g} in the others.",
                "Repair or remove the sample, or clip the key in the Pipeline.",
            )
        elif np.median(peaks) > _LARGE_INPUT:
            unscaled = (
                f"The input looks unscaled: {key!r} reaches {peaks.max():.3g}.",
                "Bring it near 1, with Normalize or Minmax, and lower the learning rate if that is not enough.",
            )
    return outlier, unscaled


def _largest_input(report: NaNReport) -> float:
    return max((abs(bound or 0) for facts in report.inputs for bound in (facts.low, facts.high)), default=0)


def _by_primitive(report: NaNReport) -> Diagnosis | None:
    primitive = report.primitive or ""
    inputs = report.inputs
    largest = _largest_input(report)
    is_mean_of_nothing = (
        primitive == "div" and bool(inputs) and not any(facts.shape or facts.high or facts.low for facts in inputs)
    )
    if is_mean_of_nothing or any(0 in (facts.shape or ()) for facts in inputs):
        return _DOMAIN["nll_loss"]
    if report.stage == "backward" and largest < 1e15 and "float16" not in {facts.dtype for facts in inputs}:
        return (
            f"{primitive or 'A function'} has no finite gradient at one of its inputs, as sqrt, norm and log "
            "have none at 0. A `where` or mask that comes after it does not help.",
            "Keep its input away from that point: add a small epsilon, or apply the `where` before it.",
        )
    # A NumpyOp's inputs are whole keys, which need not be what the primitive was given.
    operands = [] if report.stage == "pipeline" else inputs
    if any(facts.nan for facts in operands) or (not inputs and report.stage == "forward"):
        return "A constant, or a value kept from before this step, is not finite.", "Look at where it comes from."
    if any(facts.inf for facts in operands):
        return (
            f"An infinity that was put there on purpose, as by a mask, became NaN in {primitive}. "
            "Is a whole row masked?",
            "Leave at least one entry of each row unmasked, or mask with a large finite number.",
        )
    if primitive in _DOMAIN and largest < 1e15:
        cause, remedy = _DOMAIN[primitive]
        if report.reached.startswith("the gradient"):
            cause += " A later `where` hides that from the loss, but not from the gradient."
        return cause, remedy
    return None


def diagnose(
    report: NaNReport, rerun: Rerun, rows: Sequence[int], model: Model | None = None, meant: bool = False
) -> Diagnosis:
    """`model` is the one whose update is at fault, if that is known. `meant` is as for an Origin."""
    if not report.repeated:
        return (
            f"{report.key!r} was not finite in the batch, but making the samples again does not show why. An op or "
            "the dataset keeps state, is a generator, or has its own random numbers.",
            "Take random numbers from np.random or random, and keep no state from one sample to the next.",
        )
    if report.weight is not None:
        return (
            f"{report.weight!r} of the layer {report.layer!r} was not finite before this step began.",
            "Look at how it is initialised, or at the file that it was loaded from.",
        )
    if meant:
        return (
            f"An infinity that was put there on purpose, as by a mask, went all the way to {report.reached}.",
            "Make sure that the target itself is never masked, or mask with a large finite number.",
        )
    if report.stage == "dataset":
        cause = f"The data is bad: {report.key!r} is not finite as it comes from the dataset."
        if report.reached.startswith("the gradient"):
            cause += " A `where` or pooling hides it from the loss, but not from the gradient."
        if is_loader(rerun.pipeline.opener.source(rerun.incident.request)):
            return cause, "Repair or fill the value in the loader's dataset or transforms."
        return cause, "Repair or fill the value, or drop such samples with RemoveIf. pipeline.scan() lists them all."
    own = None if report.stage == "update" else _by_primitive(report)
    if report.op == "Batch" and report.primitive is None:
        return (
            f"The samples are finite, and batching them makes {report.key!r} non-finite.",
            "Give Batch a finite pad_value, or look at its collate_fn.",
        )
    if report.stage == "pipeline":
        cause, remedy = own or (f"{report.op} turns finite values into non-finite ones.", "Guard that case in the op.")
        return cause, f"{remedy} pipeline.inspect(report.samples[0]) shows the sample after each op."
    weights = (values_of(w) for each in rerun.plan.models for w in rerun.backend.models.weights(each).values())
    largest_weight = max((float(np.abs(w[np.isfinite(w)]).max(initial=0)) for w in weights), default=0)
    trained = [model] if model else [op.model for op in rerun.plan.every_op if isinstance(op, UpdateOp)]
    rate = max((get_lr(each) for each in trained if each.current_optimizer is not None), default=None)
    outlier, unscaled = _scale({key: rerun.incident.batch[key] for key in rerun.plan.inputs}, report.batch_size, rows)
    diverged = _divergence(rerun.incident, largest_weight, rate)
    if diverged and not outlier and not (own and largest_weight < _LARGE_WEIGHT and len(rows) < report.batch_size / 2):
        return (f"{unscaled[0]} {diverged[0]}", unscaled[1]) if unscaled else diverged
    if report.output is not None and report.output.dtype == "float16" and not own:
        hint = outlier or unscaled or ("", "")
        return (
            f"float16 overflowed: it ends at 65504. {hint[0]}".strip(),
            f"Use mixed_precision='bfloat16', or run this layer in float32. {hint[1]}".strip(),
        )
    if report.stage == "update" and not (outlier or unscaled):
        return (
            f"The gradients are finite, but too large for the optimizer at a learning rate of {rate or 0:g}.",
            "Lower the learning rate, look at the optimizer's epsilon, or clip with UpdateOp(clip_norm=1.0).",
        )
    overflow = (
        f"{report.primitive or report.op} overflowed on finite inputs.",
        "Keep its input smaller: clip it, or work with logarithms, as logsumexp and softplus do.",
    )
    undefined = f"{report.primitive or report.op} is undefined for one of its inputs.", "Handle that case separately."
    is_undefined = _largest_input(report) < 10 and report.output and report.output.nan
    return own or outlier or unscaled or (undefined if is_undefined else overflow)
