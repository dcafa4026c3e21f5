"""What each rank holds of a GPT-2 with Adam, with and without `--fsdp`.

    python benchmarks/sharding.py

It prints the largest of the ranks' figures: the bytes of weights and optimizer state, and the private memory that the
process has gained at its peak, while the model is built and while it trains. Pages of files do not count, since the
system can drop them.
"""

import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

JOBS = (("1 process", ()), ("2, DDP", (2,)), ("2, FSDP", (2, "--fsdp")), ("4, FSDP", (4, "--fsdp")))


def private_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


class Peak(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.before = self.highest = private_bytes()
        self.start()

    def run(self) -> None:
        while not threading.Event().wait(0.005):
            self.highest = max(self.highest, private_bytes())

    def gained(self) -> int:
        return max(self.highest, private_bytes()) - self.before


def fepipe_run() -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    import fepipe as fe
    from fepipe.ops.tensorop import ModelOp, UpdateOp

    config = GPT2Config(vocab_size=2000, n_embd=768, n_layer=12, n_head=12, bos_token_id=0, eos_token_id=0)
    peak = Peak()
    model = fe.build(lambda: GPT2LMHeadModel(config), "adam")
    built = peak.gained()
    ids = np.random.default_rng(0).integers(1, 2000, (12, 8))
    pipeline = fe.Pipeline(fe.datasets.NumpyDataset({"input_ids": ids, "labels": ids}), batch_size=4)
    network = fe.Network([ModelOp(model, ["input_ids", "labels"], "loss"), UpdateOp(model, "loss")])
    estimator = fe.Estimator(pipeline, network, 1, log_steps=None)
    estimator.fit()
    tensors = [*model.parameters(), *(slot for slots in model.optimizer.state.values() for slot in slots.values())]
    held = sum(getattr(each, "to_local", each.detach)().nbytes for each in tensors if torch.is_tensor(each))
    figures = np.max(estimator.system.gather([held, built, peak.gained()]), 0)
    if estimator.system.rank == 0:
        print(json.dumps(figures.tolist()))


if __name__ == "__main__":
    print(f"{'MiB a rank':12}{'weights and Adam':>18}{'peak, building':>18}{'peak, training':>18}")
    for name, words in JOBS:
        command = [sys.executable, "-m", "fepipe", "run", __file__, *map(str, ("--nproc", *words) if words else ())]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        print(
            f"{name:12}" + "".join(f"{size / 2**20:18.0f}" for size in json.loads(output.splitlines()[-1])), flush=True
        )
