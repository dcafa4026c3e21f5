import os
import subprocess
import sys

import device_ranks
import numpy as np
import pytest
from device_kit import DEVICE, ON_CUDA
from network_kit import assert_close

pytestmark = pytest.mark.slow


def launch(folder, count, engine, *more):
    shared = {"WORLD_SIZE": str(count), "FEPIPE_JOB_FOLDER": str(folder)}
    shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, device_ranks.__file__, engine, folder, *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": str(n)}, **pipes) for n in range(count)]
    try:
        return [(rank.communicate(timeout=200)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("count", "engine"), [(1, "own"), (1, "bare"), (2, "gloo")])
def test_ranks_give_the_weights_and_metrics_of_one_process(count, engine, tmp_path):
    for rank, (printed, status) in enumerate(launch(tmp_path, count, engine)):
        assert status == 0, printed
        assert f"{DEVICE.type}:{'nccl' if ON_CUDA and engine != 'gloo' else 'gloo'}" in printed
        assert_close(list(np.load(tmp_path / f"{rank}.npz").values()), device_ranks.trained())


def test_a_rank_that_fails_exits_without_waiting_for_the_others(tmp_path):
    ((printed, status),) = launch(tmp_path, 1, "own", "fails")
    assert status == 1
    assert "ZeroDivisionError" in printed
    assert "closed" not in printed
