"""Two switches that act after every primitive: raise where a value stops being finite, and wait for the GPU."""

import linecache
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from fepipe._core.blame import warn
from fepipe._core.keys import to_list
from fepipe._core.users_code import users_line
from fepipe._instrument._events import Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe.backends._hooks import Primitive
from fepipe.backends._on_import import within_each_framework
from fepipe.backends._protocol import Backend
from fepipe.backends._registry import get_backend
from fepipe.debug._looks import tensor_facts
from fepipe.errors import ConfigError, NonFiniteError

_UNINITIALISED = frozenset({"empty", "resize", "resize_as", "set"})
# Given an infinity as a plain number, these can make a NaN of it, as in 0 * -inf. Others only store the number.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow"})
# Their gradient formulas divide by zero or take its log, and may then mask that element out.
_SELF_MENDING = frozenset({"norm", "std", "std_mean", "pow", "xlogy", "dist", "euclidean_dist", "logsumexp", "atan2"})


@dataclass
class _Checker(Subscriber):
    needs_eager = True
    _backend: Backend
    _ignore: Sequence[str]
    # An error that waits until it is known whether the gradient formula masks the value out.
    _held: tuple[Primitive, NonFiniteError] | None = None
    _warned: bool = False

    def site(self) -> str | None:
        return users_line()

    def on_primitive(self, call: Primitive) -> None:
        if not self._backend.tensors.has_value(None):
            self._warn_of_graph()
            return
        if self._held is not None and (not call.backward or call.name != self._held[0].name):
            self.raise_held()
        outputs = [tensor_facts(tensor) for _, tensor in call.outputs]
        bad = next((facts for facts in outputs if facts.nan), None) or next((f for f in outputs if f.inf), None)
        if (bad is None and self._held is None) or call.name in _UNINITIALISED or call.name in self._ignore:
            return
        inputs = [tensor_facts(tensor) for _, tensor in call.inputs]
        if bad is None:
            if outputs and any(facts.nan or facts.inf for facts in inputs):
                self._held = None
            return
        if bad.nan:
            given = any(facts.nan for facts in inputs) or (call.constant and call.name not in _ARITHMETIC)
        else:
            given = any(facts.nan or facts.inf for facts in inputs) or call.constant
        if given:
            return
        maker = f"The gradient of {call.name}" if call.backward else call.name
        lines = [f"{maker} made {'NaN' if bad.nan else 'an infinity'}"]
        if source := call.site or users_line():
            file, _, number = source.rpartition(":")
            lines = [f"{lines[0]} at {source}", f"    {linecache.getline(file, int(number)).strip()}"]
        lines += [*(f"  input   {facts}" for facts in inputs), f"  output  {bad}"]
        lines.append(f"If that is meant, pass ignore={call.name!r} to checked().")
        self._held = self._held or (call, NonFiniteError("\n".join(line for line in lines if line.strip())))
        if not (call.backward and call.name in _SELF_MENDING):
            self.raise_held()

    def raise_held(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            raise held[1]

    def _warn_of_graph(self) -> None:
        if not self._warned and not self._backend.hooks.only_shapes():
            self._warned = True
            warn("checked() cannot see into a graph that is being traced. Run it eagerly, as with fit(eager=True).")


@dataclass
class _Waiter(Subscriber):
    needs_eager = True
    _backend: Backend

    def on_primitive(self, call: Primitive) -> None:
        if self._backend.tensors.has_value(None):
            self._backend.devices.synchronize()


@contextmanager
def checked(*, ignore: str | Sequence[str] = ()) -> Iterator[None]:
    """Find the line that makes a NaN or an infinity: within `with checked():`, it raises NonFiniteError.

    It examines each primitive, which is a single tensor operation such as `exp`. A fault in the backward pass is given
    with the line of the forward primitive, which torch knows for the latest 65,536. It keeps no tensor alive, so the
    block may hold a whole run.

    - A value that is only handed on passes: a mask written as `-inf`, `torch.empty`, or a NaN that was in the data,
      which `NaNDetector` finds. A NaN made from a mask, as in `0 * -inf`, raises. So does a loss scaler's overflow.
    - The gradients of `norm`, `std`, `pow` and a few others divide by zero, and may then mask the result. If they do
      not, the error comes at the next other primitive, which may be the optimizer's, or at the end of the block.

    Args:
        ignore: primitives that may make such values, named as in the error, such as "log" for `log(mask)`.
    """
    names = to_list(ignore)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"ignore takes the names of primitives, such as 'log', but is {ignore!r}.")

    @contextmanager
    def checking(framework: str) -> Iterator[None]:
        backend = get_backend(framework)
        checker = _Checker(backend, names)
        with Instrumentation(backend).subscribe(checker):
            yield
        checker.raise_held()

    with within_each_framework(checking):
        yield


@contextmanager
def synchronous_kernels() -> Iterator[None]:
    """Wait for the GPU after each tensor operation, so that a kernel's error is raised at the line that launched it.

    Unlike CUDA_LAUNCH_BLOCKING=1, it can be turned on after the GPU is in use. With no GPU it does nothing.
    """

    def waiting(framework: str) -> AbstractContextManager[object]:
        backend = get_backend(framework)
        return Instrumentation(backend).subscribe(_Waiter(backend)) if backend.devices.gpu_count() else nullcontext()

    with within_each_framework(waiting):
        yield
