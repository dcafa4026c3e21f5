"""The memory that each op allocates."""

import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fepipe._core.values import leaves
from fepipe._instrument._events import OpEvent, Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe.backends._hooks import Primitive
from fepipe.backends._protocol import Backend, Tensor
from fepipe.debug._listing import Tabular, TextTable, in_units
from fepipe.debug._looks import keys_at
from fepipe.debug._memory._usage import Ledger, block_of
from fepipe.debug._walkthrough import Walkthrough
from fepipe.errors import ConfigError
from fepipe.ops.tensorop._step import try_batch


@dataclass
class OpMemory:
    """One op's figures, in bytes.

    Attributes:
        place: "Pipeline", where they are for one sample, or "Network", where they are for one batch.
        allocated: for a NumpyOp, the most that it held at once. For a TensorOp, the sum of the float tensors that it
            made, whether or not they were freed again; an UpdateOp's are those of the backward pass.
        outputs: what is behind its outputs.
    """

    place: str
    name: str
    allocated: int = 0
    outputs: int = 0


@dataclass(repr=False)
class Allocations(Tabular):
    """What `allocations` found. `ops` holds an OpMemory for each op, in the order in which they ran."""

    ops: list[OpMemory]

    def tables(self) -> list[TextTable]:
        kinds = {"Pipeline": ("one sample", "most at once"), "Network": ("one batch", "allocated in all")}
        return [
            TextTable(f"{place}, for {unit}", ["op", figure, "outputs"], rows, [1, 2])
            for place, (unit, figure) in kinds.items()
            if (rows := [[o.name, in_units(o.allocated), in_units(o.outputs)] for o in self.ops if o.place == place])
        ]


class _Meter(Subscriber):
    """Charges the outermost running op, from primitives or else from Python's allocator."""

    def __init__(self, place: str, backend: Backend | None = None, weights: Sequence[Tensor] = ()) -> None:
        self.ops: list[OpMemory] = []
        self._place = place
        self._backend = backend
        self._ledger = Ledger()
        self._running: OpMemory | None = None
        self._weights = [block_of(weight) for weight in weights]
        self._ledger.claim(weights)
        self._ledger.claim(block.owner for block in self._weights if block and hasattr(block.owner, "shape"))

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        if event.node is None or self._running is not None:
            yield
            return
        self._running = op = OpMemory(self._place, event.activity.name)
        with self._traced(op) if self._backend is None else Instrumentation(self._backend).subscribe(self):
            yield
        self._running = None
        op.outputs = Ledger().claim(leaves(keys_at(event, event.node.op.outputs)))
        self.ops.append(op)

    @staticmethod
    @contextmanager
    def _traced(op: OpMemory) -> Iterator[None]:
        with ExitStack() as stack:
            if not tracemalloc.is_tracing():
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            yield
            op.allocated = tracemalloc.get_traced_memory()[1] - before

    def on_primitive(self, call: Primitive) -> None:
        given = {identity for identity, _ in call.inputs}
        self._ledger.claim(tensor for _, tensor in call.inputs)
        if self._running is not None:
            self._running.allocated += self._ledger.claim(x for identity, x in call.outputs if identity not in given)


def allocations(
    subject: object, data: object = None, *, mode: str = "train", epoch: int = 1, ds_id: str = ""
) -> Allocations:
    """Return the memory that each op allocates, in a dry run that changes nothing. Print the result.

    A NumpyOp's is what `tracemalloc` sees. A kernel's private workspace is not seen, and the optimizer does not run.
    `ModelProfiler` gives the memory of each layer.

    Args:
        subject: an Estimator, a Pipeline or a Network.
        data: for a Network, a batch or a Pipeline. For a Pipeline, a sample to use in place of its own data.
    """
    walkthrough = Walkthrough(subject, data, mode, epoch, ds_id)
    if walkthrough.batch is None and walkthrough.sample is None:
        raise ConfigError("allocations needs data to run the ops on. Pass a batch or a sample as its second argument.")
    on_samples = _Meter("Pipeline")
    walkthrough.through_pipeline(on_samples)
    step = walkthrough.step_plan()
    if step is None:
        if walkthrough.network is not None:
            raise ConfigError("The Network reads keys that only a run provides. Pass it with a batch that has them.")
        return Allocations(on_samples.ops)
    # A first step may make weights, and try several layouts.
    try_batch(step, walkthrough.batch or {}, epoch, warmup=True)
    weights = [w for model in step.models for w in step.backend.models.weights(model).values()] if step.backend else []
    on_batches = _Meter("Network", step.backend, weights)
    try_batch(step, walkthrough.batch or {}, epoch, on_batches, warmup=True)
    return Allocations(on_samples.ops + on_batches.ops)
