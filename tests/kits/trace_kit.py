"""Small runs for the tests of Traces."""

import numpy as np
from kit import blobs, classifier, mlp, state_of

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.tensorop import ModelOp
from fepipe.traces import Trace


def small_model(backend, optimizer="adam", **settings):
    return fe.build(lambda: mlp(backend, **{"norm": True} | settings), optimizer, model_name="net")


def small_run(model, traces, epochs=3, log_steps=2, **settings):
    """Three steps an epoch."""
    pipeline = fe.Pipeline(blobs(12), blobs(6, seed=1), blobs(6, seed=2), batch_size=4, num_process=0, seed=0)
    return fe.Estimator(pipeline, classifier(model), epochs, traces=traces, log_steps=log_steps, **settings)


def scoring(traces, data, batch_size=4, backend=None):
    """A test run whose Traces read the columns of `data` as that backend's tensors. Dicts in it are datasets."""
    named = all(isinstance(value, dict) for value in data.values())
    sets = data if named else {"": data}
    ops = []
    if backend:
        sets = {name: {**s, "unused": np.zeros((len(next(iter(s.values()))), 4), "f")} for name, s in sets.items()}
        ops = [ModelOp(fe.build(lambda: mlp(backend, (4, 1)), None), "unused", "ignored")]
    sets = {name: NumpyDataset(columns) for name, columns in sets.items()}
    pipeline = fe.Pipeline(test_data=sets if named else sets[""], batch_size=batch_size, num_process=0)
    history = fe.Estimator(pipeline, fe.Network(ops), 1, traces=traces, log_steps=None).test("run").history["test"]
    return {key: values[0] for key, values in history.items()}


class Script(Trace):
    """Logs a given "score" after each evaluation, and notes the model's state then."""

    def __init__(self, scores, model=None):
        super().__init__(outputs="score", mode="eval", direction="min")
        self.scores, self.model, self.states = scores, model, {}

    def on_epoch_end(self, data):
        data["score"] = self.scores[self.system.epoch_idx - 1]
        if self.model is not None:
            self.states[self.system.epoch_idx] = state_of(self.model)


class At(Trace):
    """Calls `action(system)` at the end of one training step."""

    def __init__(self, step, action):
        super().__init__(mode="train")
        self.step, self.action = step, action

    def on_batch_end(self, data):
        if self.system.global_step == self.step:
            self.action(self.system)


def crash(system):
    raise ZeroDivisionError


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


class AtEnd(Trace):
    """Keeps what other Traces write under these keys at the end of an epoch or of the run."""

    def __init__(self, *keys):
        super().__init__(keys)
        self.kept = {}

    def on_end(self, data):
        self.kept |= {key: data[key] for key in self.inputs if key in data}

    on_epoch_end = on_end

    def curves(self):
        """Lists of Summaries, as {key: {name: {(mode, title): {step: value}}}}."""
        return {
            key: {run.name: {(m, t): v for m, keys in run.history.items() for t, v in keys.items()} for run in runs}
            for key, runs in self.kept.items()
        }
