"""Run the ranks of a job as the workers of Ray Train."""

import importlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fepipe._cli._ranks import loopback
from fepipe._core.cluster import new_job
from fepipe._core.extras import require_extra
from fepipe.errors import ConfigError, RankError

# Without these, a new Ray asks a public address for this machine's own, reports its use, and looks for a cloud.
_STAYING_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Ray would show each printed line twice, and with no dashboard complain once a second that it cannot ask that.
_QUIETER = {"RAY_TRAIN_ENABLE_PRINT_PATCH": "0", "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily"}
_NO_CLOUD = "provider: {type: local}\n"


@contextmanager
def with_environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _as_rank(config: dict[str, Any]) -> None:
    from fepipe._cli import run
    from fepipe.backends._collectives import join_with_tensorflow

    os.chdir(config["folder"])
    os.environ.update(config["environment"])
    join_with_tensorflow()
    run(config["words"])


@contextmanager
def _connected(ray: Any, address: str, ranks: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address != "local":
            ray.init(address=address)
        else:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="fepipe-ray-"))
            Path(home, "ray_bootstrap_config.yaml").write_text(_NO_CLOUD)
            stack.enter_context(with_environment(HOME=home, GLOO_SOCKET_IFNAME=loopback()))
            cores = max(ranks, os.cpu_count() or 1)
            ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=cores)
        yield


def launch_on_ray(words: Sequence[str], ranks: int, address: str, backend: str, on_cpu: bool) -> None:
    """Run the command `fepipe WORDS` as each rank, in this folder, which every node must have."""
    environment = new_job() | ({"HOME": str(Path.home())} if address == "local" else {})
    config = {"words": list(words), "folder": os.getcwd(), "environment": environment}
    os.environ.update(_QUIETER | dict(os.environ) | (_STAYING_LOCAL if address == "local" else {}))
    require_extra("ray", "ray", "--ray", ConfigError)
    ray, train = importlib.import_module("ray"), importlib.import_module("ray.train")
    module, name = ("torch", "TorchTrainer") if backend == "torch" else ("tensorflow", "TensorflowTrainer")
    with _connected(ray, address, ranks), tempfile.TemporaryDirectory(prefix=".fepipe-ray-", dir=".") as storage:
        on_gpus = not on_cpu and ray.cluster_resources().get("GPU", 0) > 0
        trainer = getattr(importlib.import_module(f"ray.train.{module}"), name)(
            _as_rank,
            train_loop_config=config,
            scaling_config=train.ScalingConfig(num_workers=ranks, use_gpu=on_gpus),
            run_config=train.RunConfig(storage_path=os.path.abspath(storage)),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            raise RankError(f"The job has failed on Ray. {error}") from None
