"""Record how each tensor is made from the results of a script's models.

The record hangs on the tensors, and goes when they go. Layers count as single calls, so that nothing is in the way
while they run. After the first steps, a record is needed only for a step that goes wrong. So plain calls on small
tensors are just put on a list, from which their records are made on demand.
"""

import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fepipe._core.users_code import users_frames, users_line
from fepipe.backends._programs import Call, Value, keys_of_slots, put_together, taken_apart
from fepipe.backends._protocol import Tensor
from fepipe.backends._torch._internals import base_of, of_torch, writes_to
from fepipe.backends._torch._state import STATE

_modes_on = of_torch(torch.overrides, "_get_current_function_mode_stack")
_count_modes = of_torch(torch, "_C._len_torch_function_stack")
_push_mode = of_torch(torch, "_C._push_on_torch_function_stack")
_pop_mode = of_torch(torch, "_C._pop_torch_function_stack")
_is_any_autocast_on = of_torch(torch, "_C._is_any_autocast_enabled")
_is_tensor = partial(type.__instancecheck__, torch.Tensor)

# A GAN's generator is trained on a pass that lies a few backward passes back.
_AGES_KEPT = 8
# A loop may record gradients and never use them.
_MOST_CALLS_OF_AN_AGE = 1024
# A call that waits for its record keeps its tensors alive.
_MOST_WAITING, _LARGEST_WAITING = 64, 2**18
_UNCHANGING = frozenset({torch.Tensor, int, float, bool, str, type(None)})
_DRAWS = re.compile(r"rand|dropout|normal|uniform|bernoulli|gumbel|multinomial|poisson$|exponential|rrelu|standard_gam")
_LOSSES = re.compile(r"_loss$|cross_entropy|kl_div")
_IN_PLACE = re.compile(r"[^_]_$|^__i(add|sub|mul|truediv|div|pow|and|or)__$|^__setitem__$")
_SPREADING = {nn.DataParallel, nn.parallel.DistributedDataParallel}
_DEVICES = ("cuda", "cpu", "mps")
_HAS_MPS = torch.backends.mps.is_available()


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []
    taken_apart(value, _is_tensor, found)
    return found


def unwrapped(layer: nn.Module) -> nn.Module:
    """Look through the wrappers that compile a model or spread it over devices."""
    if not _SPREADING.isdisjoint(type(layer).__mro__):
        return unwrapped(layer.module)
    return unwrapped(next(layer.children())) if type(layer).__name__ == "OptimizedModule" else layer


@cache
def _traits(name: str) -> tuple[str, bool, bool]:
    """Return a function's kind, whether it may be random, and whether it writes to its first argument."""
    return "loss" if _LOSSES.search(name) else "other", bool(_DRAWS.search(name)), bool(_IN_PLACE.search(name))


def _refitted(call: Call, tensor: Tensor) -> list[int]:
    """The script computed a view's sizes from its batch, and the record has them as numbers."""
    before = (call.inputs or [])[0].shape
    after = call.outputs[0].shape
    if len(before) != tensor.ndim or not after:
        return list(after)
    sizes = list(after)
    shared = 0
    while shared < min(len(before), len(after) - 1) and before[shared] == after[shared]:
        sizes[shared] = tensor.shape[shared]
        shared += 1
    sizes[shared] = -1
    return sizes


def _autocasts() -> list[tuple[str, Any]]:
    return [(each, torch.get_autocast_dtype(each)) for each in filter(torch.is_autocast_enabled, _DEVICES)]


# The script's line, whether gradients are recorded, the autocasts, and the random state.
_Moment = tuple[str | None, bool, Sequence[tuple[str, Any]], object]
# A function or layer, its positional and keyword arguments, and the moment before its call.
Postponed = tuple[Any, Sequence[object], Mapping[str, object], _Moment]


def _now(draws: bool) -> _Moment:
    autocasts = _autocasts() if _is_any_autocast_on() or _HAS_MPS else ()
    return users_line(), torch.is_grad_enabled(), autocasts, STATE.random_state() if draws else None


def _run(records: bool, autocasts: Sequence[tuple[str, Any]], call: Call, function: Any, given: Any) -> list[Tensor]:
    writes = not call.is_layer and _traits(call.name)[2] and call.name != "requires_grad_"
    given = [given[0].clone(), *given[1:]] if writes else given
    args, kwargs = put_together(call.arguments, given)
    if call.name in ("view", "reshape") and given[0].shape != (call.inputs or [])[0].shape:
        function, args, kwargs = torch.reshape, (given[0], _refitted(call, given[0])), {}
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(records and torch.is_grad_enabled()))
        for device, dtype in autocasts:
            stack.enter_context(torch.autocast(device, dtype))
        result = function(*args, **kwargs)
    return tensors_in(args[0] if call.name == "__setitem__" else result)


def _variables() -> Iterator[tuple[str, object]]:
    """Yield the script's variables, the innermost first, then the entries of its dicts and its objects' layers."""
    scopes = [dict(frame.f_locals) for frame in users_frames()]
    variables = [(name, value) for scope in scopes for name, value in scope.items() if not name.startswith("_")]
    yield from (entry for entry in variables if entry[0] != "self")
    for name, value in variables:
        if issubclass(type(value), dict):
            yield from ((key, item) for key, item in list(dict.items(value))[:64] if isinstance(key, str))
        elif name == "self" and isinstance(value, nn.Module):
            yield from (*value.named_modules(), *value.named_parameters())


class _Mode(TorchFunctionMode):
    def __init__(self, record: Callable[..., object]) -> None:
        super().__init__()
        self._record = record

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        return self._record(function, args, kwargs or {})


class Recorder:
    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.naming = True
        self.names: dict[int, str] = {}
        self.latest: tuple[Value, Tensor] | None = None
        self.is_within_function = False
        self._on_fault = on_fault
        self._mode = _Mode(self._on_function)
        self._is_listening = False
        self._count = 0
        self._age = 0
        # By a tensor's id: its Value, the age at which it got that, its count of changes, and a reference to it.
        self._known: dict[int, tuple[Value, int, int, object]] = {}
        self._calls: dict[Call, int] = {}
        self._calls_of_this_age = 0
        self._with_weights: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._waiting: list[tuple[Postponed, object]] = []
        # A graph has been used after a backward pass or a fetch, which the list does not outlast.
        self._looks_back = False

    def listen(self) -> None:
        """Hear of functions from now on, unless the script has a mode of its own, which would take this one off."""
        if self._is_listening:
            return
        if not _count_modes() or all(type(mode).__name__ == "DeviceContext" for mode in _modes_on()):
            self._is_listening = True
            _push_mode(self._mode)

    def stop_listening(self) -> bool:
        """Return whether it was listening."""
        if not self._is_listening or self.is_within_function:
            return False
        self._is_listening = False
        for mode in [_pop_mode() for _ in range(_count_modes())][::-1]:
            if mode is not self._mode:
                _push_mode(mode)
        return True

    def grow_older(self) -> None:
        """Let go of the calls that no living graph needs, and of old ones, as behind a running total of losses."""
        self._waiting = []
        if not self._calls_of_this_age:
            return
        self._age += 1
        self._calls_of_this_age = 0
        needed: set[Call] = set()
        waiting = [value for value, *_ in list(self._known.values()) if value.needs_gradient]
        while waiting:
            if (call := waiting.pop().call) is not None and call not in needed:
                needed.add(call)
                waiting += call.inputs or ()
        for call, age in list(self._calls.items()):
            if call not in needed or self._age - age > _AGES_KEPT:
                self._let_go(call)

    def _let_go(self, call: Call) -> None:
        del self._calls[call]
        call.inputs = call.arguments = call.function = call.random_state = None
        call.outputs = []

    def close(self) -> None:
        self.stop_listening()
        self._known.clear()
        self._calls.clear()
        self._waiting = []
        self.latest = None

    def note(self, tensor: Tensor, value: Value) -> None:
        known, key = self._known, id(tensor)
        changes = 0 if tensor.is_inference() else writes_to(tensor)
        known[key] = value, self._age, changes, weakref.ref(tensor, lambda _: known.pop(key, None))

    def postponed(self, function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Postponed | None:
        """Return what it takes to record a call later, if that can wait. Hand it to `keep`, with the result."""
        if self.naming or self._looks_back or not torch.is_grad_enabled():
            return None
        if not (_UNCHANGING.issuperset(map(type, args)) and _UNCHANGING.issuperset(map(type, kwargs.values()))):
            return None
        is_layer = isinstance(function, nn.Module)
        if is_layer and any(earlier[0] is function for earlier, _ in self._waiting):
            self.catch_up()  # The script may have dropped that pass, whose graph the list would keep.
        return function, args, kwargs, _now(draws=is_layer)

    def keep(self, postponed: Postponed, result: Any) -> None:
        self._waiting.append((postponed, result))
        is_small = type(result) is torch.Tensor and result.numel() <= _LARGEST_WAITING
        if not is_small or len(self._waiting) > _MOST_WAITING:
            self.catch_up()

    def catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for (function, args, kwargs, moment), result in waiting:
            call, tensors = self.begin(function, args, kwargs, moment)
            if call.is_layer or _is_new(result, tensors):
                self.end(call, result)

    def value_of(self, tensor: Tensor, is_written: bool = False) -> Value:
        if self._waiting:
            self.catch_up()
        value, age, changes, _ = self._known.get(id(tensor), (None, 0, 0, None))
        has_graph = tensor.grad_fn is not None
        self._looks_back |= has_graph and value is not None and age != self._age
        if value is not None and (tensor.is_inference() or changes == writes_to(tensor)):
            if value.call is None and not is_written:
                return value
            if value.call is not None and (
                value.needs_gradient if has_graph else value.call.inputs and age == self._age
            ):
                return value
        shape = tuple(tensor.shape)
        if has_graph:  # Something made it that was not heard, such as an autograd.Function.
            return Value(shape, Call(0, None, "", None, None, users_line()))
        if type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter):
            return Value(shape, tensor=tensor, is_weight=True)
        kept = tensor.detach().clone() if is_written else tensor.detach()
        value = Value(shape, tensor=kept, needs_gradient=tensor.requires_grad)
        self.note(tensor, value)
        return value

    def begin(
        self, function: Any, args: object, kwargs: Mapping[str, object], moment: _Moment | None = None
    ) -> tuple[Call, list[Tensor]]:
        """Return the record of a call that is about to be made, and the tensors among its arguments."""
        if self._waiting:
            self.catch_up()
        tensors: list[Tensor] = []
        arguments = taken_apart((args, kwargs), _is_tensor, tensors)
        is_layer = isinstance(function, nn.Module)
        if is_layer:
            name = type(function).__name__
            kind = self.kind_of(function)
            draws, writes = kind != "loss", False
        else:
            name = getattr(function, "__name__", "")
            kind, draws, writes = _traits(name)
        inputs = [self.value_of(tensor, writes and not place) for place, tensor in enumerate(tensors)]
        self._count += 1
        line, records, autocasts, state = moment or _now(draws)
        run = partial(_run, records, autocasts)
        call = Call(self._count, function, name, arguments, inputs, line, kind, is_layer, run, state)
        if self.naming and kind != "other":
            self.name(tensors, call)
        return call, tensors

    def kind_of(self, layer: nn.Module) -> str:
        if layer in self._with_weights:
            return "model"
        if type(layer).__module__ == nn.MSELoss.__module__:
            return "loss"
        if next(layer.parameters(), None) is None:
            return "other"
        self._with_weights.add(layer)
        return "model"

    def end(self, call: Call, result: object) -> list[Tensor]:
        """Return the tensors of the result."""
        tensors: list[Tensor] = []
        frame = taken_apart(result, _is_tensor, tensors)
        keys = keys_of_slots(frame) if call.is_layer and not _is_tensor(result) else {}
        for place, tensor in enumerate(tensors):
            value = Value(tuple(tensor.shape), call, name=keys.get(place), needs_gradient=tensor.requires_grad)
            call.outputs.append(value)
            self.note(tensor, value)
        self._calls[call] = self._age
        self._calls_of_this_age += 1
        if self._calls_of_this_age > _MOST_CALLS_OF_AN_AGE:
            self.grow_older()
        if tensors and (call.kind == "model" or (tensors[0].requires_grad and not tensors[0].ndim)):
            self.latest = call.outputs[0], tensors[0].detach()
        return tensors

    def forget(self, call: Call, results: Sequence[Tensor]) -> None:
        """Count a call's results as coming from outside."""
        if call in self._calls:
            self._let_go(call)
        self.latest = None
        for tensor in results:
            self._known.pop(id(tensor), None)

    def name(self, tensors: Sequence[Tensor] = (), call: Call | None = None) -> None:
        """Give the known tensors and the layers the names that the script has for them now."""
        names: dict[int, str] = {}
        for name, held in _variables():
            if issubclass(type(held), nn.Module):
                self.names.setdefault(id(unwrapped(held)), name)
            elif issubclass(type(held), nn.Parameter):
                self.names.setdefault(id(held), name)
            elif issubclass(type(held), torch.Tensor):
                names.setdefault(id(held), name)
        for key, name in names.items():
            if key in self._known:
                self._known[key][0].name = self._known[key][0].name or name
        if call is None:
            return
        fallbacks = dict(enumerate(_parameter_names(call))) | keys_of_slots(call.arguments)
        for place, (tensor, value) in enumerate(zip(tensors, call.inputs or (), strict=True)):
            if value.call is None:
                value.name = value.name or names.get(id(base_of(tensor))) or fallbacks.get(place)

    def _on_function(self, function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        # Most calls only ask for a shape or a dtype, and are cheaper to make than to record.
        name = getattr(function, "__name__", "")
        _, draws, writes = _traits(name)
        call = self._attempt(self.begin, function, args, kwargs) if writes or draws else None
        self.is_within_function = True
        try:
            result = function(*args, **kwargs)
        finally:
            self.is_within_function = False
        made = args[0] if name == "__setitem__" else result
        if _is_tensor(made) or (isinstance(made, tuple | list) and made and _is_tensor(made[0])):
            self._attempt(self._record, call, function, args, kwargs, made)
        return result

    def _record(self, begun: Any, function: Any, args: Any, kwargs: Mapping[str, object], result: object) -> None:
        if begun is not None:
            if begun[1]:
                self.end(begun[0], result)
        elif postponed := self.postponed(function, args, kwargs):
            self.keep(postponed, result)
        else:
            call, tensors = self.begin(function, args, kwargs)
            if _is_new(result, tensors):
                self.end(call, result)

    def _attempt(self, part: Callable[..., object], *arguments: object) -> object:
        try:
            return part(*arguments)
        except Exception as error:
            self._on_fault(error)
            return None


def _is_new(result: object, inputs: Sequence[Tensor]) -> bool:
    """`to` and `float` return their input where there is nothing to change."""
    return bool(inputs) and result is not inputs[0]


def _parameter_names(call: Call) -> list[str]:
    try:
        parameters = inspect.signature(call.function.forward if call.is_layer else call.function).parameters
    except (TypeError, ValueError):
        return []
    return [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
