"""Tensors of which each rank holds some rows. Whatever needs the other rows, every rank must call."""

import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from fepipe._core.blame import add_context
from fepipe._core.cluster import Rank, this_rank
from fepipe.backends._collectives import TORCH_DEVICES
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import get_backend
from fepipe.errors import ConfigError

_MESHES: list[Any] = []
# A group of their own keeps these messages from being paired with those of a rank that is doing something else.
_SIDE_GROUPS: list[Any] = []
_PATIENCE_SECONDS = 30


def is_sharded(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def are_in_use() -> bool:
    return bool(_MESHES)


def require_all_ranks() -> None:
    if this_rank().count == 1:
        raise ConfigError(
            "With --fsdp each rank holds only a part of a model, so code that runs on one rank alone can neither call "
            "it nor read its weights. Save them with ModelSaver, and inspect them in a run without --fsdp."
        )


def told(*own: int) -> list[list[int]]:
    """Return every rank's value for each of these numbers."""
    table = torch.zeros(len(own), distributed.get_world_size(), dtype=torch.int32, device="cpu")
    table[:, distributed.get_rank()] = torch.tensor(own, device="cpu")
    distributed.all_reduce(table, group=_SIDE_GROUPS[0])
    return [row.tolist() for row in table]


def meet() -> None:
    """Wait for the others to need the weights too. They may only be slow, so a long wait is no error."""
    require_all_ranks()
    words = (
        f"fepipe: rank {distributed.get_rank()} has waited {_PATIENCE_SECONDS} seconds for the other ranks' weights. "
        "With --fsdp, every rank must call the model, read its weights or call save_model: not one rank alone."
    )
    timer = threading.Timer(_PATIENCE_SECONDS, print, [words], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        told(0)
    finally:
        timer.cancel()


@contextmanager
def explaining(advice: str) -> Iterator[None]:
    """Add advice to the error of a computation that was given a shard for a whole tensor."""
    try:
        yield
    except RuntimeError as error:
        if "/distributed/tensor/" in traceback.extract_tb(error.__traceback__)[-1].filename or "DTensor" in str(error):
            add_context(error, advice)
        raise


def mesh() -> Any:
    if not _MESHES:
        from torch.distributed.device_mesh import init_device_mesh

        _MESHES.append(init_device_mesh(TORCH_DEVICES[0].type, (distributed.get_world_size(),)))  # type: ignore[attr-defined]
        _SIDE_GROUPS.append(distributed.new_group(backend="gloo"))
    return _MESHES[0]


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, in the same memory. Any other tensor is returned as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return what NumPy may see. FSDP2 frees the memory of a gathered weight, which it cannot once NumPy shares it."""
    if not is_sharded(tensor):
        return tensor.detach().clone() if are_in_use() else tensor
    meet()
    return tensor.detach().full_tensor()


def from_local(rows: Tensor, shape: Sequence[int]) -> Tensor:
    module = sys.modules["torch.distributed.tensor"]
    stride = torch.empty(shape, device="meta").stride()
    rows = rows.to(mesh().device_type).contiguous()
    return module.DTensor.from_local(rows, mesh(), [module.Shard(0)], shape=torch.Size(shape), stride=stride)


def sharded_like(value: Any, like: object) -> Any:
    """Cut a whole tensor down to this rank's rows, if it has the shape of a sharded one."""
    if not is_sharded(like) or is_sharded(value) or getattr(value, "shape", None) != like.shape:  # type: ignore[attr-defined]
        return value
    rank = Rank(distributed.get_rank(), distributed.get_world_size())
    return from_local(value[rank.own_rows(len(value))].clone(), value.shape)


def summed(own: Tensor) -> Tensor:
    require_all_ranks()
    return get_backend("torch").cluster.sum_on_device(own)
