"""Keep the ranks' calls of a sharded model's blocks in step.

FSDP2 pairs each rank's gathers by their order alone. Ranks that called different blocks would wait for ever, or get a
mixture of two blocks' weights.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from fepipe._core.values import leaves
from fepipe.backends._protocol import Model
from fepipe.backends._shared import map_within
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._internals import base_of
from fepipe.errors import ConfigError

_USE_BY_CALLING = (
    "With --fsdp a member of a ModuleList or Sequential has its weights only while it is being called. Make a layer "
    "whose weights are used elsewhere an attribute of the model itself, or run with --nproc alone."
)


def _is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and base_of(value) is not None


def traceable_output(name: str, layer: nn.Module, inputs: object, output: object) -> object:
    """FSDP2 gathers for the backward pass in a hook on the output. Writing to a view in place would drop that hook."""
    if not torch.is_grad_enabled():
        return output
    found = leaves(output)
    is_opaque = not any(torch.is_tensor(leaf) or is_dataclass(leaf) for leaf in found)
    if is_opaque and any(weight.requires_grad for weight in layer.parameters()):
        raise ConfigError(
            f"--fsdp follows the backward pass by what a layer returns, and {name} returns a {type(output).__name__} "
            "in which it finds no tensor. Return tensors, or tuples, lists, dicts or dataclasses of them."
        )
    return map_within(lambda x: x.clone() if _is_view(x) else x, output) if any(map(_is_view, found)) else output


class BlockCalls:
    def __init__(self, model: Model, blocks: Mapping[str, Any]) -> None:
        self._model = model
        self._names, self._blocks = list(blocks), list(blocks.values())
        self._is_running = False
        self._has_recorded = False
        disabled: Any = torch.compiler.disable
        for number, block in enumerate(self._blocks):
            block.register_forward_pre_hook(partial(disabled(self._take_turn), number), prepend=True)
        model.register_forward_pre_hook(disabled(self._meet), prepend=True)

    def _meet(self, *_: object) -> None:
        if not self._is_running:
            shards.meet()

    def _take_turn(self, own: int, *_: object) -> None:
        """Where no backward pass follows, a rank helps to gather what only others need, as in generating longer."""
        if not self._is_running:
            return
        self._has_recorded |= own < len(self._blocks) and torch.is_grad_enabled()
        while len(set(wanted := (told := shards.told(own, self._has_recorded))[0])) > 1:
            if any(told[1]):
                doing = [f"calls {self._names[n]!r}" if n < len(self._names) else "has finished" for n in wanted]
                other = next(rank for rank, each in enumerate(wanted) if each != wanted[0])
                raise ConfigError(
                    f"With --fsdp all ranks must train the same blocks in the same order, but rank 0 {doing[0]} while "
                    f"rank {other} {doing[other]}. Turn off what skips layers, such as LayerDrop, or use --nproc alone."
                )
            if (first := min(wanted)) == own:
                return
            self._blocks[first].unshard()
            self._blocks[first].reshard()

    @contextmanager
    def _keeping_own_weights(self, keeps: bool) -> Iterator[None]:
        """A method may call the model any number of times, so what is in no block is gathered once for them all."""
        self._model.set_reshard_after_forward(not keeps, recurse=False)
        try:
            yield
        finally:
            self._model.set_reshard_after_forward(True, recurse=False)
            self._model.reshard()

    def run(self, is_method: bool, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self._is_running:
            return function(*args, **kwargs)
        shards.meet()
        self._is_running, self._has_recorded = True, not is_method and torch.is_grad_enabled()
        try:
            with shards.explaining(_USE_BY_CALLING), self._keeping_own_weights(is_method):
                result = function(*args, **kwargs)
            self._take_turn(len(self._blocks))
        except Exception:  # It may be tried again, with other dtypes.
            getattr(self._model, "reset_iter_state", bool)()
            raise
        finally:
            self._is_running = False
        return result
