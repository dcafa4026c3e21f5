"""Which rank of which job this process is, as its launcher's environment says."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fepipe._core.seeds import fresh_seed
from fepipe.errors import ConfigError

# Set by `fepipe train --nproc`: the job's folder, and a seed for what the script draws before it trains.
JOB_FOLDER = "FEPIPE_JOB_FOLDER"
_JOB_SEED = "FEPIPE_JOB_SEED"
# A rank's own children, such as data workers, inherit its environment and are no ranks.
_is_alone = ContextVar("is_alone", default=False)
_OWNER = "FEPIPE_RANK_PROCESS"
# Set by `--fsdp`.
SHARDING = "FEPIPE_FSDP"


@dataclass(frozen=True)
class Rank:
    """`local` is its number among the ranks of its machine, which chooses its GPU."""

    number: int = 0
    count: int = 1
    local: int = 0

    def own_rows(self, count: int) -> slice:
        """Return this rank's part of a sharded tensor's first axis. The last ranks may get fewer rows, or none."""
        size = -(-count // self.count)
        return slice(min(self.number * size, count), min((self.number + 1) * size, count))

    def own_gpu(self, visible: int) -> int:
        """Another launcher may show each rank only its own GPU. `--nproc` shows them all."""
        if self.local >= visible and (visible > 1 or JOB_FOLDER in os.environ):
            raise ConfigError(
                f"Each rank needs a GPU of its own, and this machine has only {visible}. Start fewer ranks, or use "
                "--device cpu."
            )
        return self.local % visible


def _from_tf_config(text: str) -> Rank:
    try:
        config = json.loads(text)
        roles = config.get("cluster", {})
        task = config.get("task", {})
        chiefs = roles.get("chief", [])
        addresses = [*chiefs, *roles.get("worker", [])]
        if len(addresses) < 2 or task.get("type") not in ("chief", "worker"):
            return Rank()
        number = int(task["index"]) + (len(chiefs) if task["type"] == "worker" else 0)
        hosts = [address.rpartition(":")[0] for address in addresses]
        return Rank(number, len(addresses), hosts[:number].count(hosts[number]))
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        example = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
        raise ConfigError(f"TF_CONFIG must look like {example}, but is {text!r} ({error}).") from None


def _from_torch() -> Rank:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        number, count = distributed.get_rank(), distributed.get_world_size()
    elif "RANK" in os.environ and ("MASTER_ADDR" in os.environ or JOB_FOLDER in os.environ):
        number, count = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
    else:
        return Rank()
    return Rank(number, count, int(os.environ.get("LOCAL_RANK", number)))


@contextmanager
def as_one_process() -> Iterator[None]:
    """Within the block, this process is no rank of any job."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def this_rank() -> Rank:
    if _is_alone.get():
        return Rank()
    rank = _from_torch()
    if rank.count == 1 and (text := os.environ.get("TF_CONFIG")):
        rank = _from_tf_config(text)
    if rank.count == 1:
        return rank
    if not os.environ.get(_OWNER):
        os.environ[_OWNER] = str(os.getpid())
    return rank if os.environ[_OWNER] == str(os.getpid()) else Rank()


def shards_models() -> bool:
    return bool(os.environ.get(SHARDING)) and this_rank().count > 1


def new_job() -> dict[str, str]:
    """Return the environment that all ranks of a new job share.

    It frees them from the rank of another job that may have started this one. They would otherwise take themselves
    for its children, and each launch the job again.
    """
    return {_JOB_SEED: str(fresh_seed()), _OWNER: "", SHARDING: ""}


def job_name() -> str:
    """Return text that is the same on every rank of this job."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster")
    return os.environ.get(_JOB_SEED) or os.environ.get("TORCHELASTIC_RUN_ID") or repr(cluster)
