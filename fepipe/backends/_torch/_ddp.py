"""Exchange gradients during the backward pass, through DistributedDataParallel.

The wrapper holds a model's trainable weights and is called on the loss, so ops may call the model in any way, and a
dry run stays on its own rank. A hook weighs each bucket by this rank's samples or tokens, where DDP would take a mean.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fepipe._core.weighted import Weighted
from fepipe.backends._collectives import Collectives
from fepipe.backends._protocol import Tensor
from fepipe.backends._strategy import BackwardPass, safe_divisor
from fepipe.backends._torch._internals import has_hooks, makes_sparse_gradients, of_torch
from fepipe.backends._torch._shortcuts import backward
from fepipe.backends._torch._transfers import CPU, moved

_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def can_run(asked: BackwardPass) -> bool:
    """DDP takes dense, real gradients on one device. A user's hook would be called for a weight that has none."""
    weights = asked.weights
    is_plain = all(
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.layout is torch.strided
        and any(weight.is_contiguous(memory_format=layout) for layout in _LAYOUTS)
        and not has_hooks(weight)
        for weight in weights
    )
    if not is_plain or len({weight.device for weight in weights}) > 1:
        return False
    if weights[0].is_cpu and "cpu:" not in distributed.get_backend_config():
        return False
    has_sparse_layer = any(getattr(layer, "sparse", False) is True for layer in asked.model.modules())
    return not has_sparse_layer and not makes_sparse_gradients(asked.loss)


class _Tie(torch.autograd.Function):
    """Lead the backward pass to weights that it may not reach, with no gradient, so that every bucket fills."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        context.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * context.count


class _Holder(nn.Module):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def _on_bucket(exchange: "DDPExchange", bucket: distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return exchange.send(bucket)


class DDPExchange:
    def __init__(self, weights: Sequence[Tensor], collectives: Collectives) -> None:
        self._weights = list(weights)
        self._collectives = collectives
        self._device = weights[0].device
        self._asked: BackwardPass | None = None
        self._wrapper = DistributedDataParallel(_Holder(weights), init_sync=False)
        self._wrapper.register_comm_hook(weakref.proxy(self), _on_bucket)
        # DDP lays its buckets out by its first backward pass. These fix that, so that a resumed run adds up alike.
        for _ in range(2):
            loss = torch.zeros((), device=self._device)
            for weight in weights:
                loss = _Tie.apply(loss, weight)
            self._gradients_of(loss, False)

    def close(self) -> None:
        of_torch(self._wrapper, "_remove_autograd_hooks")()

    def _gradients_of(self, loss: Tensor, retain: bool) -> list[Tensor | None]:
        for weight in self._weights:
            weight.grad = None
        backward(self._wrapper(loss), self._weights, retain)
        gradients = [weight.grad for weight in self._weights]
        for weight in self._weights:
            weight.grad = None
        return gradients

    def backward(
        self, asked: BackwardPass, earlier: Weighted[dict[int, Tensor]] | None
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        self._asked = asked
        self._earlier = earlier
        self._own: dict[int, Tensor | None] = {}
        self._reached: set[int] = set(self._earlier.total if self._earlier else ())
        self._sent: list[tuple[Any, Tensor, Tensor, torch.futures.Future[Tensor]]] = []
        self._failure: Exception | None = None
        loss = asked.loss if asked.scale is None else asked.loss.to(asked.scale) * asked.scale
        try:
            gradients = self._gradients_of(_Tie.apply(loss, *self._weights), asked.retain)
            if self._failure is not None:
                raise self._failure
            means = [each if is_there else None for each, is_there in zip(gradients, self._are_there, strict=True)]
            return means if self._earlier is None else [self._own[id(each)] for each in self._weights], means
        finally:
            self._asked = self._earlier = None
            self._own, self._sent = {}, []

    def send(self, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
        buffer = bucket.buffer()
        result = torch.futures.Future[Tensor](devices=None if buffer.is_cpu else [buffer.device])
        if (asked := self._asked) is None:
            result.set_result(buffer)
            return result
        weights = bucket.parameters()
        self._reached.update(id(weight) for weight in weights if weight.grad is not None)
        flat = self._weighted(buffer.float() if buffer.itemsize < 4 else buffer, weights, asked)
        posted = self._collectives.take_posted() if bucket.is_last() else None
        if bucket.is_last():  # The notes travel with it, which saves a round trip.
            notes = [*(id(weight) in self._reached for weight in self._weights), self._total_weight(asked)]
            notes += [] if posted is None else posted.ravel().tolist()
            flat = torch.cat([flat, moved(torch.tensor(notes, dtype=flat.dtype, device=CPU), flat.device)])
        self._sent.append((distributed.all_reduce(flat, async_op=True), flat, buffer, result))
        if bucket.is_last():
            self._receive(asked, flat[len(buffer) :])
        return result

    def _own_weight(self, asked: BackwardPass) -> float:
        return self._collectives.own_samples if asked.count is None else float(asked.count)

    def _total_weight(self, asked: BackwardPass) -> float:
        return self._own_weight(asked) + (float(self._earlier.weight) if self._earlier else 0)

    def _weighted(self, flat: Tensor, weights: Sequence[Tensor], asked: BackwardPass) -> Tensor:
        """A weight of 0 also clears what is not finite."""
        if asked.scale is not None:
            flat.div_(asked.scale)
        is_by_share = asked.count is None and self._earlier is None
        factor = self._collectives.share if is_by_share else self._own_weight(asked)
        if not factor:
            flat.zero_()
        if self._earlier is None:
            return flat.mul_(factor)
        self._add_earlier(flat, weights, factor, self._earlier, asked.scale)
        return flat

    def _add_earlier(
        self, flat: Tensor, weights: Sequence[Tensor], factor: float, earlier: Weighted[Any], scale: Tensor | None
    ) -> None:
        for weight, piece in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            own, weight.grad = weight.grad, None  # DDP would write over it.
            self._own[id(weight)] = own if own is None or scale is None else own / scale
            gradient = piece.as_strided(weight.shape, weight.stride())
            if (total := earlier.total.get(id(weight))) is None:
                gradient.mul_(factor)
            else:
                torch.add(total, gradient, alpha=factor, out=gradient)

    def _receive(self, asked: BackwardPass, notes: Tensor) -> None:
        count = len(self._weights)
        try:
            self._collectives.waiting_for(lambda: [work.wait() for work, *_ in self._sent])
            sums = notes.numpy(force=True)
            self._are_there = sums[:count] > 0
            if len(sums) > count + 1:
                self._collectives.deliver(sums[count + 1 :])
        except Exception as error:  # On its way through the engine it would lose its type.
            self._failure = error
        is_divided = asked.count is not None or self._earlier is not None
        divisor = safe_divisor(notes[count]) if is_divided else None
        for _, flat, buffer, result in self._sent:
            mean = flat[: len(buffer)]
            result.set_result((mean if divisor is None else mean.div_(divisor)).to(buffer.dtype))
