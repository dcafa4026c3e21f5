"""The check of the inputs' scale, as they reach the models."""

import numpy as np

from fepipe._core.values import is_floats
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._fitting import fit, own_fit
from fepipe.debug._check._heads import is_fresh
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import WEIGHTED, Event, rms
from fepipe.debug._check._registry import NotRunError, register_check

_FEWEST_SAMPLES = 8


def _by_feature(probe: FullProbe, values: np.ndarray, first: Event) -> np.ndarray:
    """Return a view with the axes (sample, ..., feature), where a convolution's features are its channels."""
    is_conv = "conv" in first.name and values.ndim > 2
    return np.moveaxis(values, probe.backend.tensors.channel_axis, -1) if is_conv else values


def _oddity(key: str, values: np.ndarray, first: Event, are_floats: bool) -> tuple[str, bool] | None:
    """Say what is unusual about the scale, and whether it is gross."""
    size, rows = rms(values), values.reshape(-1, values.shape[-1])
    sizes, spreads = np.sqrt(np.square(rows).mean(0)), rows.std(0)
    if size > 20 and first.input_rms > 20:
        return f"{key!r} reaches the first layer with an RMS of {size:.3g}", True
    if not are_floats or not (spreads > 0).any():
        return None
    if 0 < (reach := np.ptp(values, axis=0).max()) < 0.1 and len(values) >= _FEWEST_SAMPLES:
        return f"The values of {key!r} differ from sample to sample by no more than {reach:.2g}", reach < 0.03
    if first.input_rms < 0.3 * size:  # The model scales them itself.
        return None
    loudest, faintest = sizes.argmax(), np.where(spreads > 0, spreads, np.inf).argmin()
    if sizes[loudest] > max(50, 10 * np.median(sizes)):
        feature = f"Feature {loudest} of {key!r} is {rows[:, loudest].mean():.3g} ± {spreads[loudest]:.3g}"
        return f"{feature}, and the median feature has an RMS of {np.median(sizes):.3g}", False
    if size > max(2, 5 * rms(spreads)):
        return f"{key!r} lies {size:.3g} from 0, and varies by only {rms(spreads):.3g}", False
    if sizes[faintest] < 1e-3 * np.median(sizes) or spreads.max() > max(10, 1000 * spreads[faintest]):
        return (
            f"The features of {key!r} have standard deviations from {spreads[faintest]:.3g} to {spreads.max():.3g}",
            False,
        )
    return None


@register_check
def input_scale(probe: FullProbe) -> Findings:
    run = probe.first_run
    for call, key in run.model_inputs():
        first = next((event for event in run.events_of(call) if event.name in WEIGHTED), None)
        given, is_stored = call.inputs[key], call.makers[key] is None
        values = probe.column(key) if is_stored and len(given.shape) > 1 and len(given) < 32 else None
        values = (given if values is None else values[:32]).astype(np.float64)
        if first is None or values.ndim < 2 or len(values) < 2 or not np.isfinite(values).all():
            continue
        events = run.events_of(call)
        before = [event for event in events[: events.index(first)] if np.prod(event.shape) == given.size]
        if before and 0 < 100 * before[-1].rms < rms(given) < 3:
            evidence = f"{key!r} is scaled already, to an RMS of {rms(given):.2g}, and the model scales it again, to "
            fix = "Scale it once: either before the model or in it."
            yield found("inputs-unscaled", f"{evidence}{before[-1].rms:.2g}.", **before[-1].place, key=key, fix=fix)
            continue
        values = _by_feature(probe, values, first)
        if (oddity := _oddity(key, values, first, is_floats(given))) is None:
            continue
        evidence, is_gross = oddity
        if is_stored and (gain := _gain_from_standardising(probe, key, values, first)):
            yield found("inputs-unscaled", f"{evidence}. {gain}", **first.place, key=key)
        elif is_gross and not is_stored and is_fresh(probe):
            yield found("inputs-unscaled", f"{evidence}.", **first.place, key=key)


def _gain_from_standardising(probe: FullProbe, key: str, values: np.ndarray, first: Event) -> str | None:
    """Return None if it makes no difference, as where a normalising layer follows the first."""
    rows = values.reshape(-1, values.shape[-1])
    standard = probe.first_batch[key].astype(np.float32)
    features = _by_feature(probe, standard, first)
    features[...] = (features - rows.mean(0)) / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
    loss = next(iter(probe.trained_losses))
    own = own_fit(probe, loss)
    try:
        other = fit(probe, loss, probe.first_batch | {key: standard})
    except Exception as error:
        raise NotRunError(f"the step does not take {key!r} standardised") from error
    if abs(own.start) > 2 * abs(other.start):
        return f"If it is standardised, the first loss is {other.start:.3g} instead of {own.start:.3g}."
    if not is_fresh(probe):  # It may have been trained on such inputs.
        return None
    if other.fall > 0.02 and (own.fall < other.fall / 3 or own.end - other.end > 0.3 * abs(other.start)):
        return f"If it is standardised, a short fit brings the loss to {other.end:.3g} instead of {own.end:.3g}."
    return None
