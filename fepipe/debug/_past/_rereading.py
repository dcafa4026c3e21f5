"""Read one dataset's training batches of one epoch again, from any of them on, and leave the source as it was."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

from fepipe._core.generators import private_generators
from fepipe._core.keys import title
from fepipe._core.values import is_a
from fepipe._estimator._route import Leg, Route, checksums
from fepipe._estimator._system import System
from fepipe._estimator._wiring import Wiring
from fepipe._pipeline._epochs import parts
from fepipe._pipeline._iterator import BatchIterator, IteratorState
from fepipe._pipeline._loader_pass import holds_stream
from fepipe._pipeline._opening import Opener
from fepipe._pipeline._passes import SamplePass
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import is_loader, is_sequential
from fepipe._pipeline._visits import LoadedBatch
from fepipe.errors import ConfigError, DataError
from fepipe.ops._runner import ops_in
from fepipe.ops.numpyop._base import is_pure

# One batch, as the parts that the ranks have of it.
Parts = list[LoadedBatch]


def _why_not_replayable(source: object, ranks: int) -> str | None:
    if is_sequential(source) or holds_stream(source) or isinstance(source, Iterator):
        return "is a stream or a generator, which cannot go back"
    if is_a(source, "keras", "PyDataset") and not source.on_epoch_end.__module__.startswith("keras"):  # type: ignore[attr-defined]
        return "changes itself in on_epoch_end"
    if not is_loader(source):
        return None
    if not hasattr(source, "sampler"):
        return f"is a {type(source).__name__}, whose order and random numbers are its own"
    if getattr(source, "persistent_workers", False):
        return "has persistent_workers, whose random state is their own"
    if any(private_generators(part, depth=2) for part in parts(source)):
        return "holds a random generator, which has moved on"
    return "is a loader, of which each rank had its own" if ranks > 1 else None


def _may_drop(source: object) -> bool:
    if not isinstance(source, SamplePass):
        return False
    plan = source.plan
    are_built_in = all(is_pure(node.op) for node in (*plan.on_samples, *plan.on_batches))
    return plan.is_pooled or source.reader.job.skip_errors or not are_built_in


class Rereading:
    """The batches of a Leg's dataset and epoch, which are numbered from 0."""

    def __init__(self, system: System, opener: Opener, fit: int, leg: Leg, route: Route) -> None:
        self.leg = leg
        self._opener, self._route = opener, route
        self._system, self._fit = system, fit
        self._ranks = leg.share[1] if leg.share else 1

    def wiring(self) -> Wiring:
        return Wiring(self._system, self._system.monitored_keys(), "train", self.leg.epoch, self.leg.ds_id)

    def _requests(self) -> list[Request]:
        leg, ranks = self.leg, self._ranks
        name = f"train_data[{leg.ds_id!r}]" if leg.ds_id else "train_data"
        if leg.ds_id not in self._opener.get_ds_ids(leg.epoch, "train"):
            raise ConfigError(f"The run had {name} in epoch {leg.epoch}, and this Pipeline has not.")
        how = {"keep": self.wiring().keep, "steps": self._system.train_steps_per_epoch}
        how |= dict.fromkeys(("peek", "inline", "quiet", "uncached"), True)
        requests = [
            Request("train", leg.epoch, leg.ds_id, self._fit, share=(rank, ranks) if ranks > 1 else None, **how)  # type: ignore[arg-type]
            for rank in range(ranks)
        ]
        if reason := _why_not_replayable(self._opener.source(requests[0]), ranks):
            raise ConfigError(f"The batches cannot be made again: {name} {reason}. Copy them in a Trace as they come.")
        for op in ops_in(self._opener.ops):
            if op.state_dict():
                raise ConfigError(f"The batches cannot be made again: the state of {title(op)} has moved on.")
        return requests

    def known_length(self) -> int | None:
        """Return the number of batches if no sample can be dropped, so that each batch has its place beforehand."""
        with self._opener.peek(self._requests()[0]) as iterator:
            source = iterator.source
            if any(map(_may_drop, source.source_passes())):
                return None
            # A user's dataset may turn out to give whole batches, each of which has one position.
            if source.knows_steps() or (len(source.source_passes()) == 1 and len(set(next(iterator).positions)) > 1):
                return source.steps()
        return None

    def _nearest_start(self, number: int) -> tuple[int, IteratorState | None]:
        if number and self.known_length() is not None:
            return number, BatchIterator.for_other_ranks({"cursor": None}, number)
        before = self.leg.first - self.leg.skipped
        marks = self._route.bookmarks if self._ranks == 1 else {}
        at = max((at for at in marks if before < at <= before + number), default=None)
        return (0, None) if at is None else (at - before, marks[at])

    def batches(self, number: int) -> Generator[Parts, None, None]:
        """Yield this batch and those after it."""
        passed, state = self._nearest_start(number)
        with ExitStack() as stack:
            iterators = [stack.enter_context(self._opener.peek(request)) for request in self._requests()]
            for iterator in iterators if state is not None else ():
                iterator.load_state_dict(state or {})
            found = (each for each in itertools.zip_longest(*iterators) if any(part and part.size for part in each))
            yield from map(list, itertools.islice(found, number - passed, None))

    def require_same_first_batch(self) -> None:
        leg = self.leg
        if not leg.checksums:
            return
        with closing(self.batches(leg.skipped)) as batches:
            first = next(batches, None)
        own = first and first[leg.share[0] if leg.share else 0]
        now = checksums(own.data) if own else dict.fromkeys(leg.checksums)
        if keys := [key for key, mark in leg.checksums.items() if now.get(key, mark) != mark]:
            raise DataError(
                f"The Pipeline no longer gives what the run had: {keys[0]!r} differs in batch {leg.skipped + 1} of "
                f"epoch {leg.epoch}. The data, an op or the batch size has changed, or an op or the dataset depends "
                "on something other than the seed, such as a count of its calls."
            )
