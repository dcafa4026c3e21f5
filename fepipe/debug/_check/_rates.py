"""Checks of the Estimator's own optimizer: its steps must lead downhill, and far enough in the time that it has."""

import numpy as np

from fepipe._core.values import is_floats, leaves
from fepipe.backends import get_lr
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._fitting import (
    STEPS,
    Fit,
    affordable_steps,
    diverges,
    finite_fit,
    fit,
    is_pretrained,
    own_fit,
    rate_may_rise,
)
from fepipe.debug._check._heads import every_head, is_fresh, require_fresh
from fepipe.debug._check._probe import FullProbe, model_of
from fepipe.debug._check._recording import Recording, rms
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.ops._runner import Node

_TELLING = ("momentum", "beta_1", "eps", "epsilon", "weight_decay", "maximize")
_CLIPPING = ("clip_norm", "clip_value", "clipnorm", "global_clipnorm", "clipvalue")
_SHORTEST_PLAN, _USUAL_PLAN = 100, 3000
# How far a step moves a weight at the lowest rates that fine-tuning uses, and a rate below all in use.
_TUNING_STEP, _LOWEST_RATE = 5e-7, 5e-8


def _settings(probe: FullProbe, update: Node) -> list[tuple[str, object]]:
    held = probe.backend.optimizers.settings(model_of(update).current_optimizer)
    return [*((name, value) for (_, name), value in held.items()), *vars(update.op).items()]


def _described(probe: FullProbe, update: Node) -> str:
    """Name the optimizer, with the settings that decide how far it gets."""
    model = model_of(update)
    told = {name: value for name, value in _settings(probe, update) if name in (*_TELLING, *_CLIPPING) and value}
    details = ", ".join(f"{name}={value}" for name, value in told.items())
    title = f"{type(model.current_optimizer).__name__} with a learning rate of {get_lr(model):.3g}"
    return f"{title} ({details})" if details else title


@register_check
def rate_is_not_too_high(probe: FullProbe) -> Findings:
    for key, updates in probe.trained_losses.items():
        own = own_fit(probe, key)
        if not own.losses:
            raise NotRunError("a step is not finite")
        momenta = [value for name, value in _settings(probe, updates[0]) if name in ("momentum", "beta_1")]
        if any(isinstance(value, int | float) and value >= 1 for value in momenta):
            evidence = f"{_described(probe, updates[0])} has a momentum of 1 or more, so old gradients never fade."
            yield found("rate-too-high", evidence, updates[0], key=key, fix="Keep the momentum below 1, as with 0.9.")
        elif gentle := diverges(probe, key):
            peak = "is no longer finite" if own.failure else f"rises to {max(*own.losses, own.end):.3g}"
            evidence = (
                f"On one batch at learning rate {get_lr(model_of(updates[0])):.3g}, the loss starts at "
                f"{own.start:.3g} and {peak} within {STEPS} steps. At a far lower one it falls to {gentle.end:.3g}."
            )
            yield found("rate-too-high", evidence, updates[0], key=key)
        elif own.failure is None and _rewrites_a_layer(own):
            yield from _collapse(probe, key, updates[0])
        if own.failure is not None:
            yield own.failure


def _rewrites_a_layer(own: Fit) -> bool:
    matrices = (pair for weight, pair in own.weights.items() if len(weight.shape) > 1)
    return any(rms(new - old) > rms(old) > 0 for old, new in matrices)


def _spread(run: Recording) -> float:
    """How much the last model's outputs differ from sample to sample."""
    last = [call for call in run.calls if call.runs_model][-1:]
    outputs = [value for call in last for value in leaves(call.outputs) if is_floats(value) and value.ndim > 0]
    return max((rms(value - value.mean(0)) for value in outputs), default=0.0)


def _damage(probe: FullProbe, own: Fit, gentle: Fit) -> str | None:
    if _spread(own.after) < 0.02 * _spread(gentle.after):
        return "the model gives every sample the same output"
    with probe.with_weights({weight: new for weight, (_, new) in own.weights.items()}):
        after = probe.run(primitives=True)
    for old, new in zip(probe.first_run.events, after.events, strict=False):
        if old.firing is not None and new.firing is not None and new.firing.mean() < 0.2 * old.firing.mean():
            return f"{1 - new.firing.mean():.0%} of the units of {new.layer!r} now stay at 0"
        if new.saturated > 0.9 > 2 * old.saturated:
            return f"{new.saturated:.0%} of the values of a {new.name} in {new.layer!r} are saturated"
    return None


def _late_loss(trial: Fit) -> float:
    return float(np.mean(trial.losses[-max(len(trial.losses) // 4, 1) :])) if trial.failure is None else np.inf


def _collapse(probe: FullProbe, key: str, update: Node) -> Findings:
    """Steps that are too long may still fit one batch, so this takes the batches in turn."""
    heads = [head for head in every_head(probe) if key in head.losses and head.varies]
    if not heads and len(probe.trained_losses) > 1:  # A GAN's loss is not meant to fall.
        return

    def learns(run: Recording) -> bool:
        return any(head.skill(run) > 0.6 for head in heads)

    steps, others = min(affordable_steps(probe), 3 * STEPS), probe.batches()[1:]
    own = fit(probe, key, steps=steps, others=others, enough=learns)
    if own.failure is not None or learns(own.after):
        return
    for factor in (1e-1, 1e-2):
        gentle = fit(probe, key, steps=steps, others=others, factor=factor)
        late, better = _late_loss(own), _late_loss(gentle)
        if better < late - 0.2 * abs(late) and gentle.fall > 0.1 and (damage := _damage(probe, own, gentle)):
            evidence = (
                f"After {steps} steps of {_described(probe, update)}, {damage}, and the loss stands at {late:.3g}. "
                f"With a learning rate {1 / factor:.0f} times lower it falls to {better:.3g}."
            )
            yield found("rate-too-high", evidence, update, key=key)
            return


def _climbs(probe: FullProbe, key: str, own: Fit) -> bool:
    """A reward may be meant to rise, so the predictions must get worse too."""
    heads = [head for head in every_head(probe) if key in head.losses and head.kind and head.varies]
    if not heads or own.end <= own.start:
        return False
    gentle = own_fit(probe, key, 1e-2)
    if gentle.failure is not None or gentle.cosine(lambda _, gradient: gradient) < 0.1:
        return False
    return all(head.skill(gentle.after) < head.skill(gentle.before) for head in heads)


def _planned_steps(probe: FullProbe) -> int | None:
    """One pass, or a few steps, is how a run is tried out, and all that is known of another's loop."""
    is_planned = probe.system.max_steps or len(probe.system.foreseen_epochs) > 1
    return probe.planned_steps if is_planned and probe.planned_steps >= _SHORTEST_PLAN else None


def _promised_fall(trial: Fit, steps: int) -> float:
    """The fall in so many steps at this pace. Weights that only shrink gain nothing from more of them."""
    return max(trial.fall, 0) * (1 if trial.shrinking > 0.8 else steps / len(trial.losses))


def _step_length(own: Fit) -> float:
    return max(rms(new - old) for old, new in own.weights.values()) / STEPS


@register_check
def rate_is_not_too_low(probe: FullProbe) -> Findings:
    for key, (update, *_) in probe.trained_losses.items():
        if _climbs(probe, key, own_fit(probe, key)):
            evidence = f"{_described(probe, update)} climbs the gradient, so the loss rises even with tiny steps."
            fix = "Leave out maximize=True, and check the sign of the learning rate."
            yield found("rate-too-low", evidence, update, key=key, fix=fix, level="error", is_root=True)
            continue
        if get_lr(model_of(update)) >= _LOWEST_RATE:
            require_fresh(probe)
        yield from _stall(probe, key, update)


def _stall(probe: FullProbe, key: str, update: Node) -> Findings:
    own = finite_fit(probe, key)
    plan = _planned_steps(probe) if is_fresh(probe) and not is_pretrained(probe) else None
    planned = plan or max(probe.planned_steps, _USUAL_PLAN)
    if _promised_fall(own, planned) > 0.2 or diverges(probe, key):
        return
    # Weights that go a good part of their own size may leave a plateau, whatever the first pace.
    goes_far = _is_tuning(own, update) if plan is None else _step_length(own) * planned > 0.015
    if own.shrinking <= 0.8 and (own.fall < -1e-3 or goes_far):
        return
    if rate_may_rise(probe, model_of(update)):
        raise NotRunError("the learning rate is scheduled")
    # A slow start may gather speed, so a small model gets as much of its real run as can be afforded.
    steps = min(planned, affordable_steps(probe))
    others = probe.batches()[1:] if steps > 2 * STEPS else []
    own = fit(probe, key, steps=steps, others=others) if others else own
    if own.failure is not None or (promised := _promised_fall(own, planned)) > 0.05:
        return
    start, goal = own.start, max(8 * promised, 0.05)
    for rate in (1e-3, 3e-2):

        def is_there(run: Recording) -> bool:
            return start - run.loss(key) > max(goal, 0.3) * abs(start)

        faster = fit(probe, key, steps=len(own.losses), others=others, adam_rate=rate, enough=is_there, clipped=False)
        if faster.fall > goal:
            evidence = (
                f"{_described(probe, update)} lowers the loss by {max(own.fall, 0):.3%} in {len(own.losses)} steps, "
                f"or about {promised:.1%} in {planned:,} steps. Plain Adam with a learning rate of {rate} lowers it "
                f"by {faster.fall:.0%} in {len(faster.losses)} steps."
            )
            if own.shrinking > 0.8:
                yield found("penalty-dominates", f"{evidence} The weights mostly just shrink.", update, key=key)
            else:
                yield found("rate-too-low", evidence, update, key=key)
            return


def _is_tuning(own: Fit, update: Node) -> bool:
    """Slow steps are usual for a model that may be pretrained, as long as they do move it."""
    return get_lr(model_of(update)) >= _LOWEST_RATE and _step_length(own) >= _TUNING_STEP
