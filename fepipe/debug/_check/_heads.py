"""Find the ops that compare a prediction with a target, and learn by experiment what each expects and gets."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fepipe._core.values import Keys, is_floats, leaves
from fepipe.backends._protocol import Tensor
from fepipe.debug._check._inner_losses import inner_calls
from fepipe.debug._check._kinds import SIGMOID, SOFTMAX, LossKind, as_shares, kind_of
from fepipe.debug._check._probe import FullProbe, Weight
from fepipe.debug._check._reading import shared
from fepipe.debug._check._recording import (
    RESHAPING,
    Alteration,
    Event,
    InnerLoss,
    OpCall,
    Recording,
    is_numbers,
    same,
    with_leaf,
)
from fepipe.debug._check._registry import NotRunError
from fepipe.ops.tensorop import UpdateOp
from fepipe.ops.tensorop._plan import models_of

# On fewer, as with a batch of one, every gradient points the same way.
_FEWEST_ROWS = 16
# Beyond this many values, as with the logits of a language model, a part stands for the whole.
_MANY = 2**20


class Part(NamedTuple):
    """One array among an op's inputs: its key, and its number among the values in that key's dicts and tuples."""

    key: str
    number: int = 0

    def of(self, values: Keys) -> Any:
        return leaves(values[self.key])[self.number]

    def holding(self, values: Keys, new: object) -> Keys:
        return {self.key: with_leaf(values[self.key], self.number, new)}


def _drawn(rng: np.random.Generator, weight: Weight) -> np.ndarray:
    return np.resize(rng.normal(size=min(int(np.prod(weight.shape)), _MANY + 7)).astype(np.float32), weight.shape)


@dataclass(frozen=True)
class Reach:
    """The limits of a prediction, whatever the weights, the least and most seen, and predictions made near them."""

    low: float
    high: float
    seen: tuple[float, float]
    examples: list[np.ndarray]

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"

    def sums_to_one(self, axis: int, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> bool:
        return all(np.allclose(convert(example).sum(axis), 1, atol=0.03) for example in self.examples)


class Head:
    """An op, or a loss within one, that compares what a model has predicted with what it has not.

    Attributes:
        axis: that of the classes, or None for a prediction with no such axis.
    """

    def __init__(self, probe: FullProbe, call: OpCall, predicted: Part, true: Part, axis: int | None) -> None:
        self._probe = probe
        self._predicted, self._true = predicted, true
        self.call = call
        self.node = call.node
        self.key, self.true_key = predicted.key, true.key
        self.prediction: np.ndarray = predicted.of(call.inputs)
        self.truth: np.ndarray = true.of(call.inputs)
        self.axis = axis
        self._precise = np.float64 if self.prediction.size < _MANY else np.float32

    def prediction_in(self, run: Recording) -> np.ndarray | None:
        call = run.call_of(self.node)
        return None if call is None else self._predicted.of(call.inputs)

    def altering(self, change: Callable[[Tensor], Tensor]) -> Alteration:
        """Change the prediction on its way into the loss."""
        return self.node, lambda store: store.update(self._predicted.holding(store, change(self._predicted.of(store))))

    def predicting(self, values: np.ndarray) -> Alteration:
        return self._probe.replacing(self.node, self.key, values, self._predicted.number)

    def as_rows(self, values: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return values.reshape(-1, 1).astype(self._precise)
        return np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis]).astype(self._precise, copy=False)

    def from_rows(self, rows: np.ndarray) -> np.ndarray:
        like = self.prediction if self.axis is None else np.moveaxis(self.prediction, self.axis, -1)
        values = rows.reshape(like.shape).astype(like.dtype)
        return values if self.axis is None else np.ascontiguousarray(np.moveaxis(values, -1, self.axis))

    @property
    def is_sparse(self) -> bool:
        """Whether the target holds the numbers of classes."""
        return self.truth.size != self.prediction.size and bool((self.truth == np.round(self.truth)).all())

    @cached_property
    def _ignored(self) -> list[float]:
        """The label that takes a place out of the loss."""
        live = self._live if self.is_sparse else self.from_rows(self._live_values).astype(bool)
        if live.size != self.truth.size or live.all() or not live.any():
            return []
        live = live.reshape(self.truth.shape)
        values, counts = np.unique(self.truth[~live], return_counts=True)
        label = values[counts.argmax()]
        if label in self.truth[live] or (not self.is_sparse and 0 <= label <= 1):
            return []
        try:  # Its places may all be left out for another reason.
            alone = self.gradient(self.prediction, np.full_like(self.truth, label))
        except Exception:
            return [label]
        return [] if np.nan_to_num(alone).any() else [label]

    def is_scored(self, truths: np.ndarray) -> np.ndarray:
        """Mark the targets that the loss does not ignore. The first batch may lack the label that an op declares."""
        declared = getattr(self.node.op, "ignore_label", None)
        scored = np.isin(truths, self._ignored if declared is None else [declared], invert=True)
        return scored & (truths >= 0) if self.is_sparse else scored

    @cached_property
    def shift(self) -> int:
        """By how many positions the op itself moves a sequence's labels, to judge by the classes that it favours."""
        if not self.is_sparse or self.truth.ndim != 2 or self.call.inner or True not in self._gradients:
            return 0
        favoured = self._gradients[True][1][: self.truth.size].argmin(1)
        hits = {n: np.mean((np.roll(self.truth, -n, 1).ravel() == favoured)[self._live]) for n in (0, 1, 2, -1)}
        return next((n for n, share in hits.items() if share > 0.99), 0)

    @property
    def labels(self) -> np.ndarray:
        """The targets, each at the place whose prediction it scores."""
        return np.roll(self.truth, -self.shift, 1) if self.shift else self.truth

    @cached_property
    def targets(self) -> np.ndarray | None:
        """The target in the rows and columns of the prediction, or None if it cannot be put so. Ignored ones are 0."""
        if self.truth.size == self.prediction.size:
            return self.as_rows(np.where(self.is_scored(self.truth), self.truth, 0).reshape(self.prediction.shape))
        if self.axis is None or not self.is_sparse:
            return None
        hits = self.labels.reshape(-1, 1) == np.arange(self.prediction.shape[self.axis])
        return np.array(hits & self.is_scored(self.labels).reshape(-1, 1), self._precise)

    def _given(self, prediction: np.ndarray, truth: np.ndarray | None) -> Keys:
        changes = self._predicted.holding(self.call.inputs, prediction)
        return changes if truth is None else changes | self._true.holding(self.call.inputs, truth)

    def loss(self, prediction: np.ndarray, truth: np.ndarray | None = None) -> float:
        return float(np.mean(self._probe.rerun(self.call, self._given(prediction, truth))))

    def gradient(self, prediction: np.ndarray, truth: np.ndarray | None = None) -> np.ndarray:
        return self._probe.rerun(self.call, self._given(prediction, truth), *self._predicted)

    @property
    def _shape_of_rows(self) -> tuple[int, int]:
        columns = 1 if self.axis is None else self.prediction.shape[self.axis]
        return self.prediction.size // columns, columns

    def _measured(self, draw: Callable[[tuple[int, ...]], np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the rows of drawn predictions and of their gradients, or None if the op refuses them."""
        count, columns = self._shape_of_rows
        few = min(count, max(_MANY // columns, _FEWEST_ROWS))
        parts = (draw((few, columns)).astype(self._precise) for _ in range(-(-_FEWEST_ROWS // count)))
        drawn = [np.resize(part, (count, columns)) for part in parts]
        try:
            return np.vstack(drawn), np.vstack([self.as_rows(self.gradient(self.from_rows(rows))) for rows in drawn])
        except Exception:
            return None

    @cached_property
    def _gradients(self) -> dict[bool, tuple[np.ndarray, np.ndarray]]:
        """Predictions and their gradients, by whether they are probabilities."""
        rng = np.random.default_rng(0)
        tries = {
            True: self._measured(lambda shape: as_shares(rng.uniform(0.1, 0.9, shape))),
            False: self._measured(lambda shape: rng.normal(0, 3, shape)),
        }
        return {are_shares: measured for are_shares, measured in tries.items() if measured is not None}

    @cached_property
    def _has_a_pole(self) -> bool:
        """Whether the gradient soars as a probability nears 0. On mild ones, many losses look like a logarithm."""
        rng = np.random.default_rng(0)
        sharp = self._measured(lambda shape: as_shares(rng.choice((0.01, 0.99), shape)))
        return sharp is not None and np.abs(sharp[1]).max() > 3 * np.abs(self._gradients[True][1]).max()

    @property
    def is_flat(self) -> bool:
        """Whether no prediction changes the loss."""
        return bool(self._gradients) and all(np.abs(gradient).max() < 1e-7 for _, gradient in self._gradients.values())

    @cached_property
    def _live_values(self) -> np.ndarray:
        """In rows, the values of the prediction that get a gradient."""
        count = self._shape_of_rows[0]
        each = [gradient[:count] != 0 for _, gradient in self._gradients.values()]
        return np.asarray(np.any(each, axis=0)) if each else np.ones(self._shape_of_rows, bool)

    @cached_property
    def _live(self) -> np.ndarray:
        return np.asarray(self._live_values.any(1))

    def samples_with_a_gradient(self) -> np.ndarray:
        """Within a framework's loss, only a weight or an ignored label leaves a sample out, and that is meant."""
        counted = self.from_rows(self._live_values).reshape(len(self.prediction), -1).any(1)
        return np.asarray(counted | (self.call.inner is not None))

    @cached_property
    def kind(self) -> LossKind | None:
        if self.targets is None:
            return None
        count, columns = self._shape_of_rows
        rows = np.flatnonzero(np.tile(self._live, -(-_FEWEST_ROWS // count)))
        rows = rows[:: max(len(rows) // max(_MANY // 16 // columns, _FEWEST_ROWS), 1)]
        targets = self.targets[rows % count].astype(np.float64)
        if not self.is_sparse:
            scored = self.as_rows(self.is_scored(self.truth).reshape(self.prediction.shape))
            targets[scored[rows % count] == 0] = np.nan
        tried = {shares: (p[rows], g[rows]) for shares, (p, g) in self._gradients.items()}
        kind = kind_of(tried, targets, True)
        if kind is not None and kind.takes == "probabilities" and not self._has_a_pole:
            kind = kind_of(tried, targets, False)
        # A focal loss has a gradient of its own.
        return SIGMOID if kind is None and getattr(self.node.op, "from_logits", None) is True else kind

    @property
    def takes(self) -> str | None:
        return None if self.kind is None else self.kind.takes

    def perfect(self, takes: str | None = None, smoothing: float = 0.0) -> np.ndarray:
        targets: Any = self.targets
        takes = takes or self.takes
        if takes not in ("logits", "probabilities", "log-probabilities"):
            return self.from_rows(targets)
        if smoothing:
            classes = targets.shape[1] if self.kind and self.kind.one_class else 2
            targets = targets * (1 - smoothing) + smoothing / classes
        shares = np.clip(targets, 1e-4 / max(targets.shape[1] / 100, 1), 1 - 1e-4)
        if takes == "logits" and self.kind is not SOFTMAX:
            shares = shares / (1 - shares)
        return self.from_rows(shares if takes == "probabilities" else np.log(shares))

    def undecided(self, columns: int) -> np.ndarray:
        return np.full_like(self.prediction, 0 if self.takes == "logits" else 1 / max(columns, 2))

    @property
    def varies(self) -> bool:
        """Whether the samples' targets differ, as a GAN's do not."""
        return self.targets is not None and len(self.truth) > 1 and bool((self.truth != self.truth[:1]).any())

    def skill(self, run: Recording) -> float:
        """How far a run's predictions are on the way from other samples' predictions, 0, to perfect ones, 1."""
        twin = Head(self._probe, run.call_of(self.node) or self.call, self._predicted, self._true, self.axis)
        twin.kind, twin.shift, twin._ignored = self.kind, self.shift, self._ignored
        shifts = range(1, min(len(twin.prediction), 4 if twin.prediction.size < _MANY else 2))
        chance = np.mean([twin.loss(np.roll(twin.prediction, shift, 0)) for shift in shifts])
        # A loss that smooths its labels punishes a prediction that is too sure.
        gap = chance - min(twin.loss(twin.perfect(smoothing=smoothing)) for smoothing in (0, 0.2))
        return float((chance - twin.loss(twin.prediction)) / gap) if gap > 0 else 0.0

    @cached_property
    def losses(self) -> list[str]:
        """The trained losses that it is a part of."""
        run, op = self._probe.first_run, self.node.op
        own = run.call_of(op.outer) if isinstance(op, InnerLoss) else self.call
        updates = (call for call in run.calls if isinstance(call.node.op, UpdateOp))
        keys = [call.node.op.inputs[0] for call in updates if own in call.upstream]
        if own is self.call or all(same(run.values[key], self.call.output) for key in keys):
            return keys
        # A model may compute a loss that nothing trains on.
        other = self._probe.run(alter=self.altering(lambda prediction: prediction * 0.5 + 0.01))
        return [key for key in keys if other.loss(key) != run.loss(key)]

    def _predicted_with(self, weights: dict[Weight, np.ndarray]) -> np.ndarray:
        with self._probe.with_weights(weights):
            prediction = self.prediction_in(self._probe.run(until=self.node))
        return self.prediction if prediction is None or prediction.shape != self.prediction.shape else prediction

    @cached_property
    def last_weights(self) -> list[Weight]:
        """Those of the last layer that the prediction depends on, then any that the layers around it hold."""
        probe = self._probe
        rng = np.random.default_rng(0)
        models = models_of([call.node.op for call in self.call.upstream])
        around: list[Weight] = []
        for name in dict.fromkeys(reversed(probe.first_run.layers)):
            own = [weight for weight in probe.weights if weight.layer == name and weight.model in models]
            if len(probe.backend.models.layers(probe.layers[name])) > 1:
                around += own
            elif own:
                changed = self._predicted_with({w: _drawn(rng, w) for w in own})
                if not np.array_equal(changed, self.prediction) or np.ptp(changed) == 0:
                    return own + around
        return around

    @cached_property
    def reach(self) -> Reach:
        """Drive the last weights far out, twice. A limit that both tries end at is a bound."""
        if not (weights := self.last_weights):
            raise NotRunError(f"no layer with weights was found behind {self.key!r}")
        rng = np.random.default_rng(0)
        tries = []
        for scale in (3e2, 1e4):
            drawn = {weight: scale * _drawn(rng, weight) for weight in weights}
            mirrored = {w: -value if w.layer == weights[0].layer else value for w, value in drawn.items()}
            tries.append(np.stack([self._predicted_with(drawn), self._predicted_with(mirrored)]))

        def bound(extreme: Callable[[np.ndarray], np.floating], otherwise: float) -> float:
            first, second = (float(extreme(each)) for each in tries)
            # A limit that follows the input, as where a model corrects or masks that, is met by one sample alone.
            meeting = (np.abs(tries[1] - second) < 1e-4).reshape(2, len(self.prediction), -1).any((0, 2))
            is_limit = abs(first - second) < 1e-4 and meeting.sum() >= min(len(meeting), 2)
            return round(second, 4) + 0.0 if is_limit else otherwise

        examples = [self.prediction, *(each for each in tries[0] if np.isfinite(each).all())]
        extremes = [pick(each) for each in (self.prediction, *tries) for pick in (np.nanmin, np.nanmax)]
        seen = float(np.nanmin(extremes)), float(np.nanmax(extremes))
        return Reach(bound(np.min, -np.inf), bound(np.max, np.inf), seen, examples)

    def shares_one(self, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> bool:
        """Tell whether the scored rows sum to 1. Far-out weights may break that, so they only settle a flat start."""
        examples = self.reach.examples if np.ptp(self.prediction) < 0.1 else [self.prediction]
        totals = (convert(self.as_rows(example)[self._live]).sum(1) for example in examples)
        return all(np.mean(np.abs(total - 1) < 0.03) > 0.5 for total in totals)

    def events_before(self) -> list[Event]:
        """List the primitives on the way to it that change values."""
        events = self._probe.first_run.events[: self.call.inner.events if self.call.inner else None]
        return [event for event in events if event.call in self.call.upstream and event.name not in RESHAPING]

    @property
    def truths_place(self) -> dict[str, Any]:
        return {"node": self.node, "key": self.true_key, "loss": self.node}

    @property
    def place(self) -> dict[str, Any]:
        """Where the prediction got its final form."""
        shaping = [event for event in self.events_before() if np.prod(event.shape) == self.prediction.size]
        return (shaping[-1].place if shaping else {"node": self.node}) | {"key": self.key, "loss": self.node}


def _class_axes(probe: FullProbe, shape: tuple[int, ...], truth: np.ndarray) -> list[int | None]:
    """List the axes that may hold the classes, the likeliest first."""
    if len(shape) < 2:
        return [None]
    axes = list(dict.fromkeys([probe.backend.tensors.channel_axis, -1, 1] if len(shape) > 3 else [-1, 1]))
    axes = axes[:1] if len(shape) == 2 else axes
    if truth.size == np.prod(shape):
        return [*axes] if len(shape) > 3 or truth.ndim == len(shape) or shape[-1] == 1 else [None]
    plain = tuple(size for size in truth.shape if size != 1)
    fitting = [axis for axis in axes if tuple(n for n in np.delete(shape, axis) if n != 1) == plain]
    return [*(fitting or [axis for axis in axes if truth.size * shape[axis] == np.prod(shape)])] or [None]


def _readings(probe: FullProbe, call: OpCall, key: str) -> Iterator[Head]:
    """Yield each way in which the op may compare a part of this input with one of its others."""
    parts = (Part(name, n) for name, value in call.inputs.items() for n in range(len(leaves(value))))
    arrays = {part: values for part in parts if is_numbers(values := part.of(call.inputs)) and values.ndim}
    for (predicted, prediction), (true, truth) in itertools.product(arrays.items(), repeat=2):
        fits = truth.size and prediction.size and prediction.size % truth.size == 0
        if predicted.key == key != true.key and is_floats(prediction) and fits:
            yield from (
                Head(probe, call, predicted, true, axis) for axis in _class_axes(probe, prediction.shape, truth)
            )


def _candidate(probe: FullProbe, call: OpCall) -> Head | None:
    learned = call.learned_keys()
    if call.runs_model or len(learned) != 1 or not is_floats(call.output):
        return None
    if len(call.outputs) > 1 and call.output.ndim and not call.outputs.keys().isdisjoint(call.inputs):
        return None
    readings = list(itertools.islice(_readings(probe, call, learned[0]), 6))
    if len(leaves(call.inputs[learned[0]])) > 1:  # Only its gradient tells which of several outputs an op scores.
        return next((head for head in readings if head.kind), None)
    return next((head for head in readings if head.kind), readings[0] if readings else None)


def _heads_in(probe: FullProbe, call: OpCall) -> list[Head]:
    """Take the op as a whole where it is a known loss. Else the losses that it calls show what is really compared."""
    whole = _candidate(probe, call)
    if whole is not None and whole.kind and not whole.shift:
        return [whole]
    inner = [head for each in inner_calls(probe, call) if (head := _candidate(probe, each))] if call.is_learned else []
    return inner or ([] if whole is None else [whole])


@shared
def every_head(probe: FullProbe) -> list[Head]:
    calls = probe.first_run.calls
    if not all(np.isfinite(probe.first_run.values.get(key, 0)).all() for key in probe.network.get_loss_keys()):
        # Predictions that are finite may still be of a kind that the loss cannot take.
        made = (value for call in calls if call.runs_model for value in call.outputs.values() if is_floats(value))
        if any(np.isnan(value).any() for value in made):
            raise NotRunError("a step is not finite")
    feeding = {earlier for call in calls if call.runs_model for earlier in call.upstream}
    heads = [head for call in calls if call not in feeding or call.losses for head in _heads_in(probe, call)]
    # What masks a prediction comes before the real loss, and what weighs a loss after it.
    heads = [head for head in heads if head.kind or not any(head.call in o.call.upstream and o.kind for o in heads)]
    return [head for head in heads if not any(other.call in head.call.upstream for other in heads)]


def heads_of(probe: FullProbe) -> list[Head]:
    """Return those that something trains on."""
    if heads := [head for head in every_head(probe) if head.losses]:
        return heads
    raise NotRunError("no loss compares one prediction with a target")


def require_known_kinds(probe: FullProbe) -> None:
    """Call this last in a check that passes over the losses that it does not know."""
    if unknown := [head for head in heads_of(probe) if head.kind is None]:
        raise NotRunError(f"the loss on {unknown[0].key!r} is not of a kind that fepipe recognises")


@shared
def is_fresh(probe: FullProbe) -> bool:
    """Tell whether the models have yet to learn: their predictions suit other samples as well as their own."""
    heads = [head for head in every_head(probe) if head.losses and head.varies]
    return not probe.system.is_running and not any(head.skill(probe.first_run) > 0.3 for head in heads)


def require_fresh(probe: FullProbe) -> None:
    if not is_fresh(probe):
        raise NotRunError("the model has been trained")
