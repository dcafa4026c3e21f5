"""Checks that train for a few steps."""

import numpy as np

from fepipe._core.values import Keys, batch_length, take_rows
from fepipe.debug._check._findings import Findings, found, may_cause
from fepipe.debug._check._fitting import STEPS, diverges, finite_fit, fit
from fepipe.debug._check._heads import Head, every_head, heads_of, require_fresh
from fepipe.debug._check._probe import FullProbe, model_of
from fepipe.debug._check._recording import Recording
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.debug._check._weights import listed
from fepipe.ops._runner import walk
from fepipe.ops.tensorop import TensorOp, UpdateOp

_FEW_SAMPLES, _MOST_STEPS, _ENOUGH_SKILL = 16, 100, 0.3


@register_check(cheap=True)
def models_are_updated(probe: FullProbe) -> Findings:
    ever = {model for model in probe.network.models if model.loss_name}
    others = [node.op for node in walk(probe.nodes) if not isinstance(node.op, UpdateOp)]
    updates_itself = any(op.fe_retain_graph() for op in others if isinstance(op, TensorOp))
    updates_itself = updates_itself or bool(probe.models_held_by_users_ops)
    for model in probe.network.models:
        node = probe.model_node(model)
        if node and model not in ever and model.current_optimizer is not None and not updates_itself:
            # Beside a model that is trained, this one may be a teacher.
            level = "warning" if ever else "error"
            evidence = f"{model.model_name!r} has an optimizer, but no UpdateOp."
            fix = "Add an UpdateOp. If the model is to stay as it is, build it with optimizer_fn=None."
            if not ever or getattr(node.op, "trainable", True):
                yield found("not-updated", evidence, node, level=level, fix=fix)
        if model not in ever:
            continue
        for name in probe.backend.checks.unregistered(model):
            evidence = f"{name!r} is a plain container, so the optimizer never sees the weights in it."
            yield found("not-updated", evidence, node, layer=name, fix="Use nn.ModuleList or nn.ModuleDict.")
    for node in probe.updates:
        optimizer = model_of(node).current_optimizer
        if (held := probe.backend.optimizers.held_by(optimizer)) is None:
            continue
        strays = probe.first_run.gradients.keys() - set(map(id, held))
        if left := [w for w in probe.trained(node) if id(w.live) in strays]:
            evidence = f"{listed(left)} get gradients, but are not among the weights of the {type(optimizer).__name__}."
            yield found("not-updated", evidence, **probe.place_of(left[0]))
    if not ever and not updates_itself and all(m.current_optimizer is None for m in probe.network.models):
        yield found("not-updated", "No model has an optimizer.", fix="Give build an optimizer_fn, and add an UpdateOp.")
    if updates_itself and any(m not in ever and m.current_optimizer is not None for m in probe.network.models):
        raise NotRunError("a model has no UpdateOp, and an op of your own may update it")


def _flat(gradients: dict[int, np.ndarray], order: list[int]) -> np.ndarray:
    return np.concatenate([np.ravel(gradients[number]).astype(np.float64) for number in order])


@register_check
def penalty_leaves_room(probe: FullProbe) -> Findings:
    every = heads_of(probe)
    for key, updates in probe.trained_losses.items():
        heads = [head for head in every if key in head.losses]
        if len(heads) != 1:
            raise NotRunError("the loss is not made from one prediction and its target")
        require_fresh(probe)
        own = finite_fit(probe, key)

        cut_off = heads[0].altering(lambda prediction: prediction * 0 + probe.backend.tensors.detach(prediction))
        rest = probe.run(alter=cut_off).gradients
        order = [id(w.live) for w in probe.trained(*updates) if id(w.live) in rest]
        penalty = _flat(rest, order)
        sizes = np.linalg.norm(penalty), np.linalg.norm(_flat(own.before.gradients, order) - penalty)
        if heads[0].skill(own.after) > _ENOUGH_SKILL / 3 or own.shrinking < 0.5:
            continue
        calls = (run.call_of(heads[0].node) for run in (own.before, own.after))
        before, after = (np.mean(call.output) if call else 0.0 for call in calls)
        change = f"In {STEPS} steps on one batch, the task's loss goes from {before:.3g} to {after:.3g}"
        if sizes[0] > 5 * sizes[1]:
            evidence = f"The penalty's gradient has a norm of {sizes[0]:.3g}, and the task's {sizes[1]:.3g}. {change}."
            yield found("penalty-dominates", evidence, updates[0], key=key)
        elif own.shrinking > 0.8 and not diverges(probe, key):
            yield found("penalty-dominates", f"{change}, while the weights mostly just shrink.", updates[0], key=key)


@register_check
def can_overfit(probe: FullProbe) -> Findings:
    heads = [head for head in every_head(probe) if head.losses and head.varies and head.key not in probe.first_batch]
    heads = [head for head in heads if head.call.batch_keys(head.true_key)]
    if not heads:
        raise NotRunError("no loss op compares a model's own output with targets that differ within a batch")
    for key in dict.fromkeys(head.losses[0] for head in heads if head.losses[0] in probe.trained_losses):
        own = [head for head in heads if key in head.losses]

        def skill(run: Recording, own: list[Head] = own) -> float:
            return max(head.skill(run) for head in own)

        if skill(finite_fit(probe, key).after) > _ENOUGH_SKILL:
            continue
        if not any(weight.trainable for head in own for weight in head.last_weights):
            raise NotRunError("the last layer is not trained, which limits how confident a prediction can get")
        if cause := next((each for each in probe.findings if may_cause(each.code, "cannot-overfit")), None):
            raise NotRunError(f"{cause.code} would explain a failure")
        batch = _few_samples(probe, own[0])
        best = -np.inf
        for rate in (3e-3, 3e-2, 3e-4):
            trial = fit(probe, key, batch, _MOST_STEPS, adam_rate=rate, enough=lambda run: skill(run) > _ENOUGH_SKILL)
            best = max(best, skill(trial.after))
            if best > _ENOUGH_SKILL:
                break
        else:
            evidence = (
                f"After {_MOST_STEPS} steps of Adam on {batch_length(batch)} samples, at three learning rates, the "
                f"predictions have come at most {max(best, 0):.0%} of the way from chance to perfect."
            )
            node = probe.model_node(model_of(probe.trained_losses[key][0]))
            yield found("cannot-overfit", evidence, node, key=own[0].key)


def _few_samples(probe: FullProbe, head: Head) -> Keys:
    """Take a few samples, with as many different targets as there are. A model may need the whole batch."""
    size = batch_length(probe.first_batch)
    if size <= _FEW_SAMPLES or len(head.truth) != size:
        return probe.first_batch
    firsts = np.unique(head.truth.reshape(size, -1), axis=0, return_index=True)[1]
    few = take_rows(probe.first_batch, np.array([*dict.fromkeys([*sorted(firsts), *range(size)])][:_FEW_SAMPLES]))
    try:
        probe.run(few)
    except Exception:
        return probe.first_batch
    return few
