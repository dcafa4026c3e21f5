"""Follow any torch loop, through global hooks where torch has them, and by wrapping a function where it has none."""

import functools
import importlib
import os
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import lr_scheduler

from fepipe._core.users_code import users_line
from fepipe.backends._loops import Backward, Clipping, Fetch, LoopListener, Pass
from fepipe.backends._programs import Call, Value
from fepipe.backends._protocol import Optimizer, Tensor
from fepipe.backends._shared import wrapping_attribute
from fepipe.backends._torch._internals import of_torch
from fepipe.backends._torch._layer_hooks import COMPILE_WARNING
from fepipe.backends._torch._recorder import Postponed, Recorder, tensors_in, unwrapped

_LoaderIterator = of_torch("torch.utils.data.dataloader", "_BaseDataLoaderIter")
_BY_NORM = "_clip_grads_with_norm_"


class TorchFollowing:
    """Every hook does its own work within `_safely`, and leaves the script's call as it is."""

    def __init__(self, listener: LoopListener) -> None:
        self._listener = listener
        self._recorder = Recorder(self._give_up)
        self.names = self._recorder.names
        self._owner = threading.get_ident(), os.getpid()
        self._pauses = 0
        # The outermost layer that is running, how often it has been entered, and what was noted as it began.
        self._layer: nn.Module | None = None
        self._entries = 0
        self._begun: tuple[Call, list[Tensor]] | None = None
        self._postponed: Postponed | None = None
        self._was_listening = False
        self._scaled: tuple[Callable[[], object], Tensor] | None = None
        self._stepping: list[Optimizer] = []
        # For each loader's iterator: the loader, and the indices that it has asked for and not yet given.
        self._iterators: weakref.WeakKeyDictionary[object, tuple[Any, deque[object]]] = weakref.WeakKeyDictionary()

    @property
    def naming(self) -> bool:
        return self._recorder.naming

    @naming.setter
    def naming(self, naming: bool) -> None:
        self._recorder.naming = naming

    def name_now(self) -> None:
        self._recorder.name()

    def latest(self) -> tuple[Value, Tensor] | None:
        self._recorder.catch_up()
        return self._recorder.latest

    @property
    def _is_on(self) -> bool:
        if self._pauses or self._recorder.is_within_function:
            return False
        return self._owner == (threading.get_ident(), os.getpid())

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._recorder.stop_listening()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _unheard(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """As within `paused`, at less cost."""
        self._recorder.stop_listening()
        self._pauses += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._pauses -= 1

    def _safely(self, work: Callable[..., object], *arguments: object) -> Any:
        if not self._is_on:
            return None
        self._pauses += 1
        try:
            return work(*arguments)
        except Exception as error:
            self._give_up(error)
            return None
        finally:
            self._pauses -= 1

    def _give_up(self, error: Exception) -> None:
        self._pauses += 1
        self._listener.on_fault(error)

    @contextmanager
    def installed(self) -> Iterator[None]:
        modules = nn.modules.module
        optimizers = importlib.import_module("torch.optim.optimizer")
        clipping = nn.utils.clip_grad
        wrappers: list[tuple[object, str, Callable[..., object]]] = [
            (torch.Tensor, "backward", self._around_backward),
            (torch.autograd, "backward", self._around_backward),
            (torch.amp.GradScaler, "scale", self._around_scaling),
            (torch.amp.GradScaler, "unscale_", self._around_unscaling),
            (clipping, _BY_NORM, functools.partial(self._around_clipping, "clip_norm", "max_norm")),
            (clipping, "clip_grad_value_", functools.partial(self._around_clipping, "clip_value", "clip_value")),
            (nn.utils, "clip_grad_value_", functools.partial(self._around_clipping, "clip_value", "clip_value")),
            (torch.optim.Optimizer, "__init__", self._around_new_optimizer),
            (lr_scheduler.LRScheduler, "__init__", self._around_new_scheduler),
            (lr_scheduler.SequentialLR, "__init__", self._around_new_scheduler),
            (lr_scheduler.ReduceLROnPlateau, "__init__", self._around_new_scheduler),
            (_LoaderIterator, "__init__", self._around_new_iterator),
            (_LoaderIterator, "_reset", self._around_reset),
            (_LoaderIterator, "_next_index", self._around_indices),
            (_LoaderIterator, "__next__", self._around_fetch),
        ]
        warnings.filterwarnings("ignore", COMPILE_WARNING)
        with ExitStack() as stack:
            stack.callback(self._recorder.close)
            stack.enter_context(modules.register_module_forward_pre_hook(self._before_layer))
            stack.enter_context(modules.register_module_forward_hook(self._after_layer, always_call=True))
            stack.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))
            for owner, name, wrapper in wrappers:
                stack.enter_context(wrapping_attribute(owner, name, wrapper))
            # A script may have kept a wrapped function under a name of its own.
            stack.callback(setattr, self, "_owner", None)
            yield

    # Layers

    def _before_layer(self, layer: nn.Module, args: Sequence[object]) -> None:
        if is_compiling():
            return
        if self._layer is not None:
            self._entries += layer is self._layer
        elif self._is_on and not torch.jit.is_tracing():
            # A global hook is not given the keyword arguments.
            kwargs = sys._getframe(1).f_locals.get("kwargs", {})  # noqa: SLF001
            self._safely(self._begin_layer, layer, args, kwargs)

    def _begin_layer(self, layer: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        recorder, inner = self._recorder, unwrapped(layer)
        self._was_listening = recorder.stop_listening()
        self._postponed = recorder.postponed(inner, args, kwargs)
        self._begun = None if self._postponed else recorder.begin(inner, args, kwargs)
        self._layer, self._entries = layer, 1

    def _after_layer(self, layer: nn.Module, args: Sequence[object], result: object) -> None:
        if not is_compiling() and layer is self._layer:
            self._entries -= 1
            if not self._entries:
                self._safely(self._end_layer, result)

    def _end_layer(self, result: object) -> None:
        recorder, begun, postponed = self._recorder, self._begun, self._postponed
        self._begun = self._postponed = self._layer = None
        if postponed is not None:
            recorder.keep(postponed, result)
            layer, args, kwargs, (source, *_) = postponed
            inputs = [each for each in (*args, *kwargs.values()) if type(each) is torch.Tensor]
            outputs: list[Tensor] = [result] if type(result) is torch.Tensor else tensors_in(result)
        elif begun is not None:
            call, inputs = begun
            layer, source, outputs = call.function, call.source, recorder.end(call, result)
        else:
            return
        records = torch.is_grad_enabled()
        if outputs and recorder.kind_of(layer) == "model":
            self._listener.on_pass(Pass(layer, source, inputs, outputs, recorder.value_of, layer.training, records))
        if self._was_listening or any(output.requires_grad for output in outputs):
            recorder.listen()
        elif not records and begun:  # Nothing would say when to stop listening in a loop that only evaluates.
            recorder.forget(begun[0], outputs)

    # Gradients

    def _around_backward(self, backward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if is_compiling() or not self._is_on:
            return backward(*args, **kwargs)
        event = self._safely(self._begin_backward, args[0] if args else kwargs.get("tensors"))
        result = self._unheard(backward, *args, **kwargs)
        self._safely(self._end_backward, event)
        return result

    def _end_backward(self, event: Backward | None) -> None:
        if event is not None:
            self._listener.after_backward(event)
        self._recorder.grow_older()

    def _begin_backward(self, loss: object) -> Backward | None:
        recorder = self._recorder
        recorder.stop_listening()
        scaled, self._scaled, self._layer = self._scaled, None, None
        event = None
        if isinstance(loss, torch.Tensor):
            is_scaled = scaled is not None and scaled[0]() is loss
            loss = scaled[1] if scaled is not None and is_scaled else loss
            event = Backward(loss, recorder.value_of, users_line(), is_scaled)
            if recorder.naming:
                recorder.name()
            self._listener.before_backward(event)
        recorder.latest = None
        return event

    def _around_scaling(self, scale: Callable[..., object], scaler: object, outputs: object) -> object:
        if not self._is_on:
            return scale(scaler, outputs)
        scaled = self._unheard(scale, scaler, outputs)
        if isinstance(outputs, torch.Tensor) and scaled is not outputs:
            self._scaled = weakref.ref(scaled), outputs
        return scaled

    def _around_unscaling(self, unscale: Callable[..., object], scaler: object, optimizer: Optimizer) -> object:
        self._safely(self._listener.on_unscale, optimizer)
        return unscale(scaler, optimizer)

    def _around_clipping(
        self, argument: str, own_name: str, clip: Callable[..., object], /, parameters: Any, *args: Any, **kwargs: Any
    ) -> object:
        if is_compiling() or not self._is_on:
            return clip(parameters, *args, **kwargs)
        self._recorder.stop_listening()
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit: Any = args[0] if args else kwargs.get(own_name)
        self._safely(lambda: self._listener.on_clipping(Clipping(weights, argument, float(limit), users_line())))
        return clip(weights, *args, **kwargs)

    # Optimizers

    def _around_new_optimizer(self, make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kw: Any) -> None:
        make(optimizer, *args, **kw)
        self._safely(self._listener.on_new_optimizer, optimizer)

    def _around_new_scheduler(self, make: Callable[..., None], scheduler: object, /, *args: Any, **kw: Any) -> None:
        make(scheduler, *args, **kw)
        self._safely(self._listener.on_new_scheduler, scheduler, users_line())

    def _before_step(self, optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_compiling() or not self._is_on:
            return None
        self._recorder.stop_listening()
        # An optimizer may step another, or its own base class.
        caller = sys._getframe(1)  # noqa: SLF001
        if _is_within_itself(caller):
            return None
        self._stepping = [optimizer, id(caller)]
        source = users_line()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._safely(self._listener.before_step, optimizer, source)
            return None

        def heard() -> object:
            loss = closure()
            if self._is_on:
                self._recorder.stop_listening()
            self._safely(self._listener.before_step, optimizer, source)
            return loss

        return ((args[0], heard, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": heard})

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not is_compiling() and self._stepping == [optimizer, id(sys._getframe(1))]:  # noqa: SLF001
            self._stepping = []
            self._safely(self._listener.after_step, optimizer)

    # Loaders

    def _around_new_iterator(self, make: Callable[..., None], iterator: object, loader: object, /, *args: Any) -> None:
        if self._is_on:
            self._recorder.stop_listening()
            self._iterators[iterator] = loader, deque()
        make(iterator, loader, *args)

    def _around_reset(self, reset: Callable[..., None], iterator: object, /, *args: Any, **kwargs: Any) -> None:
        if iterator in self._iterators:
            self._iterators[iterator][1].clear()
        reset(iterator, *args, **kwargs)

    def _around_indices(self, next_index: Callable[..., object], iterator: object) -> object:
        indices = next_index(iterator)
        if (known := self._iterators.get(iterator)) is not None:
            known[1].append(list(indices) if isinstance(indices, list) else indices)
        return indices

    def _around_fetch(self, fetch: Callable[..., object], iterator: object) -> object:
        if (known := self._iterators.get(iterator)) is None:
            return fetch(iterator)
        loader, asked = known
        batch = None
        start = time.perf_counter()
        try:
            batch = self._unheard(fetch, iterator) if self._is_on else fetch(iterator)
        except StopIteration:
            self._safely(self._fetched, loader, None, None, time.perf_counter() - start)
            raise
        except Exception:
            del self._iterators[iterator]  # Which indices it had taken is not known.
            raise
        self._safely(self._fetched, loader, batch, asked.popleft() if asked else None, time.perf_counter() - start)
        return batch

    def _fetched(self, loader: object, batch: object, indices: object, seconds: float) -> None:
        self._layer = self._recorder.latest = None  # Ctrl-C ends a layer without its hook.
        self._recorder.grow_older()
        are_known = getattr(loader, "in_order", True) and isinstance(indices, list) and len(indices) > 0
        numbers: Any = indices if are_known and isinstance(indices[0], (int, Integral)) else None  # type: ignore[index]
        self._listener.on_fetch(Fetch(loader, batch, numbers, seconds))


def _is_within_itself(frame: Any) -> bool:
    code = frame.f_code
    while (frame := frame.f_back) is not None:
        if frame.f_code is code:
            return True
    return False
