"""Sums over the ranks of a job, on torch.distributed: Gloo on the CPU, and NCCL on GPUs."""

import atexit
import os
import re
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import distributed

from fepipe._core.cluster import JOB_FOLDER, Rank
from fepipe.backends._cluster import Cluster, Exchange
from fepipe.backends._collectives import TORCH_DEVICES, Collectives
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._strategy import BackwardPass
from fepipe.backends._torch import _ddp as ddp
from fepipe.backends._torch._joined_norms import batch_norms_joined
from fepipe.backends._torch._transfers import CPU, is_cuda, moved
from fepipe.errors import ConfigError, RankError


def _name_of_this_attempt(store: distributed.Store, rank: Rank) -> str:
    """torchrun's store outlives a restart, with the dead ranks' addresses, and machines count restarts differently.

    So rank 0 makes a name up, and answers each rank's latest request for it until all have had it.
    """
    own = uuid.uuid4().hex
    if rank.number:
        store.set(f"request of {rank.number}", own)
        name: str = store.get(f"answer to {own}").decode()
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


def _own_gpu() -> torch.device | None:
    return next(filter(is_cuda, TORCH_DEVICES), None)


def _leave() -> None:
    # NCCL closes a group together with the other ranks, which after a failure are waiting for this one elsewhere.
    if distributed.is_initialized() and not hasattr(sys, "last_value"):
        distributed.destroy_process_group()


class TorchCluster(Cluster):
    failures = (RuntimeError,)
    can_compile = True
    batch_norms_joined = staticmethod(batch_norms_joined)

    def join(self, rank: Rank) -> None:
        on_gpus = _own_gpu() is not None
        if on_gpus:
            torch.cuda.set_device(_own_gpu())
        if distributed.is_initialized():
            return
        if JOB_FOLDER not in os.environ and "MASTER_ADDR" not in os.environ:
            raise ConfigError("TF_CONFIG describes a cluster, but the model is a torch one. Start it with torchrun.")
        if on_gpus:
            rank.own_gpu(torch.cuda.device_count())  # It refuses ranks that would share one.
        if JOB_FOLDER in os.environ:  # Meeting in a file opens no port beside Gloo's own.
            store = distributed.FileStore(str(Path(os.environ[JOB_FOLDER], "rendezvous")), rank.count)
        else:
            store = next(distributed.rendezvous("env://", rank.number, rank.count))[0]
            store = distributed.PrefixStore(_name_of_this_attempt(store, rank), store)
        engine = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        distributed.init_process_group(engine, store=store, rank=rank.number, world_size=rank.count)
        atexit.register(_leave)

    def abandon(self) -> None:
        if _own_gpu() is not None:
            atexit.unregister(_leave)

    def is_lost_touch(self, error: Exception) -> bool:
        return isinstance(error, distributed.DistError) or "gloo/transport" in str(error)

    def reason_for(self, error: Exception) -> str:
        """Leave out the place in the engine's source, and its advice."""
        return re.sub(r"^\[.*?\] |This is typically.*", "", str(error).strip().partition("\n")[0]).strip()

    def sum_on_device(self, flat: Tensor) -> Tensor:
        if flat.is_cpu and "cpu:" not in distributed.get_backend_config():
            # A group that the user or Ray has made may have NCCL alone.
            return self.sum_on_device(flat.to(_own_gpu() or "cuda")).to(CPU)
        distributed.all_reduce(flat)
        return flat

    def sum_on_host(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(self.sum_on_device(torch.from_numpy(array)).numpy())

    def flattened(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], notes: list[int], samples: Tensor | None
    ) -> Tensor:
        dtype = torch.float64 if any(weight.dtype is torch.float64 for weight in weights) else torch.float32
        dense = (torch.zeros_like(w) if g is None else g.to_dense() for w, g in zip(weights, gradients, strict=True))
        ending = torch.tensor([*notes, *([] if samples is None else [float(samples)])], dtype=dtype, device=CPU)
        return torch.cat([*(gradient.reshape(-1) for gradient in dense), moved(ending, weights[0].device)])

    def prepared(self, flat: Tensor, weight: float, flags: np.ndarray | None, first_flag: int) -> Tensor:
        flat = flat.mul_(weight) if weight else flat.zero_()
        if flags is not None:
            flat[first_flag:][: flags.size] = moved(torch.from_numpy(flags.ravel()), flat.device)
        return flat

    def split(self, flat: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        sizes = [weight.numel() for weight in weights]
        return tuple(flat.split_with_sizes([*sizes, len(flat) - sum(sizes)]))

    def shaped_like(self, flat: Tensor, weight: Tensor, own_gradient: Tensor | None) -> Tensor:
        gradient = flat.view_as(weight).to(weight.dtype)
        return gradient.to_sparse(1) if own_gradient is not None and own_gradient.is_sparse else gradient

    def exchange(self, asked: BackwardPass, collectives: Collectives) -> Exchange | None:
        if not collectives.table(ddp.can_run(asked)).all():
            return None
        return collectives.waiting_for(ddp.DDPExchange, asked.weights, collectives)

    def draw_apart(self, models: Sequence[Model], seed: int) -> None:
        torch.manual_seed(seed)


PART: Cluster = TorchCluster()
