"""A step that runs on each slice of its batch in turn."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fepipe._core.blame import add_context, did_you_mean, quoted
from fepipe._core.keys import title
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.values import Keys, batch_length, map_leaves
from fepipe._instrument._events import Subscriber
from fepipe.backends._conversion import to_number, to_numpy
from fepipe.backends._protocol import Tensor
from fepipe.errors import ConfigError, MissingKeyError, ShapeError
from fepipe.ops._op import Op
from fepipe.ops.tensorop._plan import StepPlan, own_batch
from fepipe.ops.tensorop._step import Step, StepResult, dry_run
from fepipe.slicers._base import MeanUnslicer, Slicer, like


def in_levels(slicers: Sequence[Slicer]) -> list[list[Slicer]]:
    """Group the slicers that cut in step. A new level begins where a key is cut again."""
    levels: list[list[Slicer]] = [[]]
    for slicer in slicers:
        if any(set(slicer.inputs) & set(other.inputs) for other in levels[-1]):
            levels.append([])
        for other in levels[-1]:
            if twice := set(slicer.outputs) & set(other.outputs):
                raise ConfigError(f"{title(other)} and {title(slicer)} both join {quoted(twice)}. Remove it from one.")
        levels[-1].append(slicer)
    return levels


def cut(slicers: Sequence[Slicer], batch: Mapping[str, Any], convert: Callable[[Any], Any]) -> list[Keys]:
    """Return the sliced keys of each slice. A key may be absent, as a label is in inference."""
    columns: dict[str, Sequence[Tensor]] = {}
    for slicer in slicers:
        if keys := [key for key in slicer.inputs if key in batch]:
            slices = slicer.slice_batches(tuple(convert(batch[key]) for key in keys))
            columns.update(zip(keys, zip(*slices, strict=True), strict=True))
    counts = {key: len(column) for key, column in columns.items()}
    if not counts:
        raise MissingKeyError(f"{title(slicers[0])} finds nothing to slice. The batch has {quoted(batch)}.")
    if len(set(counts.values())) > 1:
        raise ShapeError(f"All slicers must make equally many slices, but they make {counts}.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def require_keys(slicers: Sequence[Slicer], ops: Iterable[Op]) -> None:
    """Refuse slicers that, in every mode, would cut nothing or join a key that nothing gives."""
    if slicers and not any(slicer.inputs for slicer in slicers):
        raise ConfigError(f"{title(slicers[0])} has nothing to join. Add a slicer that slices a key.")
    known = {key for op in ops for key in (*op.inputs, *op.outputs)} | {key for x in slicers for key in x.inputs}
    for slicer in slicers:
        for key in set(slicer.outputs) - known:
            raise ConfigError(f"{title(slicer)} joins {key!r}, which no op writes.{did_you_mean(key, known)}")


def refuse_unjoined(keys: Collection[str]) -> None:
    if keys:
        raise ConfigError(
            f"Each slice has its own {quoted(keys)}, which something reads after the step. Name it in a slicer's "
            "unslice, or average it with a MeanUnslicer."
        )


class SlicedStep(Step):
    """Outputs leave the device slice by slice, so that it never holds more than one."""

    def __init__(self, plan: StepPlan, wanted: Collection[str] | None, *others: Any) -> None:
        super().__init__(plan, wanted, *others)
        self._wanted = wanted
        self._levels = cast(SlicedPlan, plan).levels
        self._plan_of_slice = copy.copy(plan)
        self._plan_of_slice.step_type = None

    def __call__(
        self, batch: Mapping[str, Any], epoch: int, step: int, size: int, subscriber: Subscriber | None = None
    ) -> StepResult:
        if any(op.guard_limits is not None for op in self.plan.update_ops) and not self.options.is_dry_run:
            raise ConfigError("SpikeTrace judges one update a batch, but each slice makes one. Use only one of them.")
        self._has_failed = False
        with preserved(Attributes(self, "plan")):
            self.plan = self._plan_of_slice  # A step that explains its error runs its slice again.
            return self._through(self._levels, batch, (epoch, step, size), subscriber)

    def _on_slice(
        self, batch: Mapping[str, Any], place: tuple[int, int, int], subscriber: Subscriber | None
    ) -> StepResult:
        # Slices share memory, and an op may write in place.
        inputs = own_batch({key: batch[key] for key in self.plan.inputs}, self.plan.backend)
        if self._has_failed:  # The weights stay as the failed slice found them, so that it can be replayed.
            with dry_run(self.plan, wanted=self._wanted) as held:
                result = replace(held(inputs, *place), updated=False)
        else:
            result = super().__call__(inputs, *place, subscriber)
        self._has_failed |= not bool(result.finite)
        return replace(result, outputs={key: self.plan.for_reading(value) for key, value in result.outputs.items()})

    def _through(
        self,
        levels: Sequence[Sequence[Slicer]],
        batch: Mapping[str, Any],
        place: tuple[int, int, int],
        subscriber: Subscriber | None,
    ) -> StepResult:
        if not levels:
            return self._on_slice(batch, place, subscriber)
        epoch, step, size = place
        slices = cut(levels[0], batch, self.plan.for_reading)
        in_step = self.plan.update_ops or self._strategy.is_sharded
        if in_step and len(set(map(int, counts := self._strategy.gather(len(slices))))) > 1:
            raise ShapeError(f"Each slice makes an update on all ranks, but they have {counts} slices. Pad the data.")
        results: list[StepResult] = []
        for number, piece in enumerate(slices, 1):
            try:
                own = epoch, step, size and batch_length(piece)
                result = self._through(levels[1:], {**batch, **piece}, own, subscriber)
            except Exception as error:
                add_context(error, f"It happened on slice {number} of {len(slices)}.")
                raise
            if not result.finite:
                result.sliced = map_leaves(to_numpy, piece) | result.sliced
            results.append(replace(result, updates=(), inner={}) if results else result)
        sizes = [math.prod(np.shape(next(iter(piece.values())))) for piece in slices]
        outputs, weights = self._joined(levels[0], results, sizes)
        updated = any(result.updated for result in results) and not self._has_failed
        told = next((result for result in results if not result.finite), results[0])
        return replace(told, outputs=outputs, weight=size, loss_weights=weights, updated=updated)

    def _joined(self, slicers: Sequence[Slicer], results: Sequence[StepResult], sizes: list[int]) -> tuple[Keys, Keys]:
        outputs, totals = {}, {}
        for key, first in results[0].outputs.items():
            parts = [result.outputs[key] for result in results]
            slicer = next((each for each in slicers if key in each.outputs), None)
            weights = np.array(sizes, float)
            if key in results[0].loss_weights:
                weights = to_number([result.loss_weights[key] for result in results]).astype(float)
                totals[key] = self.plan.for_reading(np.float32(weights.sum()))
            if tuple(getattr(first, "shape", (0,))) == () and (slicer is None or type(slicer) is MeanUnslicer):
                numbers = to_number(parts)
                mean = numbers @ weights / (weights.sum() or 1)
                outputs[key] = like(first, np.asarray(mean, np.promote_types(numbers.dtype, np.float32)))
            elif slicer is not None:
                outputs[key] = slicer.unslice_batches(parts, key)
        refuse_unjoined(results[0].outputs.keys() - outputs.keys() if self._wanted is not None else ())
        return outputs, totals


class SlicedPlan(StepPlan):
    """A plan whose batch is cut first."""

    def __init__(self, slicers: Sequence[Slicer], *plan: Any) -> None:
        super().__init__(*plan)
        self.levels = in_levels(slicers)
        self.step_type = SlicedStep
