"""Sums over the ranks of a job, on torch.distributed: Gloo on the CPU, and NCCL on GPUs."""

import atexit
import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from fepipe._core.cluster import JOB_FOLDER, Rank
from fepipe.backends._protocol import Model, Tensor
from fepipe.errors import ConfigError, RankError

FAILURES = RuntimeError
seed_kept = nullcontext


def _name_of_this_attempt(store: Any, rank: Rank) -> str:
    """torchrun's store outlives a restart, with the dead ranks' addresses, and machines count restarts differently.

    So rank 0 makes a name up, and answers each rank's latest request for it until all have had it.
    """
    own = uuid.uuid4().hex
    if rank.number:
        store.set(f"request of {rank.number}", own)
        name = store.get(f"answer to {own}").decode()
        store.set(f"{rank.number} knows {name}", "yes")
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, rank.count):
        while not store.check([f"{other} knows {own}"]):
            if time.monotonic() > deadline:
                raise RankError(f"Rank {other} has not joined the job within {store.timeout}.")
            store.set(f"answer to {store.get(f'request of {other}').decode()}", own)
            time.sleep(0.002)
    return own


def join(rank: Rank) -> None:
    if distributed.is_initialized():
        return
    if JOB_FOLDER not in os.environ and "MASTER_ADDR" not in os.environ:
        raise ConfigError("TF_CONFIG describes a cluster, but the model is a torch one. Start it with torchrun.")
    on_gpus = torch.cuda.is_available() and os.environ.get("FEPIPE_DEVICE") != "cpu"
    if on_gpus:
        torch.cuda.set_device(rank.own_gpu(torch.cuda.device_count()))
    if JOB_FOLDER in os.environ:  # Meeting in a file opens no port beside Gloo's own.
        store = distributed.FileStore(str(Path(os.environ[JOB_FOLDER], "rendezvous")), rank.count)
    else:
        store = next(distributed.rendezvous("env://", rank.number, rank.count))[0]
        store = distributed.PrefixStore(_name_of_this_attempt(store, rank), store)
    engine = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(engine, store=store, rank=rank.number, world_size=rank.count)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def reason_for(error: Exception) -> str:
    """Leave out the place in the engine's source, and its advice."""
    return re.sub(r"^\[.*?\] |This is typically.*", "", str(error).strip().partition("\n")[0]).strip()


def sum_on_device(flat: Tensor) -> Tensor:
    distributed.all_reduce(flat)
    return flat


def sum_on_host(array: np.ndarray) -> np.ndarray:
    # A group that the user or Ray has made may have NCCL alone.
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    return sum_on_device(torch.from_numpy(array).to(device)).cpu().numpy()


def outside_graph(function: Callable[[Any], Any], value: Any, like: Any) -> Any:
    return function(value)


def flattened(weights: Sequence[Any], gradients: Sequence[Tensor | None], notes: list[int], samples: Any) -> Tensor:
    dtype = torch.float64 if any(weight.dtype is torch.float64 for weight in weights) else torch.float32
    dense = (torch.zeros_like(w) if g is None else g.to_dense() for w, g in zip(weights, gradients, strict=True))
    ending = torch.tensor(
        [*notes, *([] if samples is None else [float(samples)])], dtype=dtype, device=weights[0].device
    )
    return torch.cat([*(gradient.reshape(-1) for gradient in dense), ending])


def prepared(flat: Tensor, share: float, riders: np.ndarray | None, first_rider: int) -> Tensor:
    """Weigh this rank's values, and put the riders in. A share of 0 also clears what is not finite."""
    flat = flat.mul_(share) if share else flat.zero_()
    if riders is not None:
        flat[first_rider:][: riders.size] = torch.from_numpy(riders.ravel())
    return flat


def split(flat: Tensor, weights: Sequence[Any]) -> Sequence[Tensor]:
    sizes = [weight.numel() for weight in weights]
    return flat.split_with_sizes([*sizes, len(flat) - sum(sizes)])


def shaped_like(flat: Tensor, weight: Any, own_gradient: Tensor | None) -> Tensor:
    gradient = flat.view_as(weight).to(weight.dtype)
    return gradient.to_sparse(1) if own_gradient is not None and own_gradient.is_sparse else gradient


def draw_apart(models: Sequence[Model], seed: int) -> None:
    """Give this rank its own dropout masks and noise."""
    torch.manual_seed(seed)
