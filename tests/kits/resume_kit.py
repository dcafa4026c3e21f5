"""A run with everything that makes resuming hard. As a script: resume_kit.py BACKEND FOLDER [SETTINGS AS JSON]."""

import json
import os
import signal
import sys
import threading

import numpy as np
from kit import blobs, classifier, mlp, state_of

import fepipe as fe
from fepipe.ops.numpyop import LambdaOp, RemoveIf
from fepipe.schedule import EpochScheduler
from fepipe.traces import Accuracy, LRScheduler, RestoreWizard, Trace


class Tally(Trace):
    """Its figure is right only if its state survives in the middle of an epoch."""

    def __init__(self):
        super().__init__("id", "tally")

    def on_epoch_begin(self, data):
        self.total = 0

    def on_batch_end(self, data):
        self.total = (self.total * 31 + int(fe.backends.to_number(data["id"]).sum())) % 10007

    def on_epoch_end(self, data):
        data["tally"] = self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class At(Trace):
    """Calls a function after the n-th batch that this process runs, in any mode."""

    def __init__(self, count, function):
        super().__init__()
        self.left, self.function = count, function

    def on_batch_end(self, data):
        self.left -= 1
        if self.left == 0:
            self.function(self)


def _torchs_own_rmsprop(weights):
    """The checkpoint of the first format has these settings."""
    return sys.modules["torch"].optim.RMSprop(weights)


def make(backend, folder, traces=(), epochs=3, data=None, sizes=(4, 8, 3), wizard=None, **pipeline):
    fe.enable_deterministic(1)
    optimizers = EpochScheduler({1: "adam", 3: _torchs_own_rmsprop if backend == "torch" else "rmsprop"})
    model = fe.build(lambda: mlp(backend, sizes, norm=True, dropout=0.3), optimizers, model_name="m")
    ops = [
        LambdaOp(lambda x: x + np.random.normal(size=4).astype("float32"), "x", "x", mode="train"),
        RemoveIf(lambda id: id == 5, inputs="id", mode="train"),
    ]
    train = data or {"a": blobs(27), "b": blobs(14, seed=1)}
    traces = [Tally(), Accuracy("y", "p"), LRScheduler(model, lambda step: 0.02 / step**0.5), *traces]
    traces += [RestoreWizard(folder, **wizard or {"every_steps": 1})] if folder else []
    pipeline = fe.Pipeline(train, blobs(13, seed=2), batch_size=4, ops=ops, **{"num_process": 0} | pipeline)
    return fe.Estimator(pipeline, classifier(model, merge_grad=3), epochs, traces=traces, log_steps=2)


def result(estimator):
    history = estimator.fit("run").history
    timeless = {
        mode: {key: dict(values) for key, values in keys.items() if "sec" not in key} for mode, keys in history.items()
    }
    return json.loads(json.dumps([timeless, [array.tolist() for array in state_of(estimator.network.models[0])]]))


def _arm(settings):
    def send(number=signal.SIGKILL):
        os.kill(os.getpid(), number)

    def kill_in_save(trace):
        os.fsync = lambda descriptor: send()

    actions = {
        "kill": lambda trace: send(),
        "kill soon": lambda trace: threading.Timer(settings["delay"], send).start(),
        "kill in save": kill_in_save,
        "signal": lambda trace: send(settings["signal"]),
    }
    return [At(settings["after"], actions[settings["action"]])] if "action" in settings else []


if __name__ == "__main__":
    options = json.loads(sys.argv[3])
    try:
        outcome = result(make(sys.argv[1], sys.argv[2], _arm(options), num_process=options.get("workers", 0)))
    except KeyboardInterrupt:  # Python 3.11 forgets this status when torch imports tabulate at exit.
        sys.exit(128 + signal.SIGINT)
    print("RESULT", json.dumps(outcome))
