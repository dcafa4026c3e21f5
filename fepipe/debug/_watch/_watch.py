"""The `watch` block."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fepipe._core import checks
from fepipe._core.cluster import this_rank
from fepipe._core.generators import RandomGenerators
from fepipe._core.hooks import AROUND_OWN_STEPS
from fepipe._core.keys import Names
from fepipe._core.machine import keep_freed_memory
from fepipe._core.stateful import preserved
from fepipe.backends._on_import import within_each_framework
from fepipe.backends._registry import get_backend
from fepipe.debug._check._failures import code_of, crashed
from fepipe.debug._check._running import ignored_codes
from fepipe.debug._watch._estimators import Estimators
from fepipe.debug._watch._evaluation import Evaluation
from fepipe.debug._watch._fits import Fits
from fepipe.debug._watch._non_finite import NonFinite
from fepipe.debug._watch._order import Order
from fepipe.debug._watch._replays import FirstNaN, FirstSteps
from fepipe.debug._watch._result import WatchResult, summary
from fepipe.debug._watch._run import EnoughSteps, WatchedRun
from fepipe.debug._watch._samples import Samples
from fepipe.debug._watch._schedules import Schedules
from fepipe.debug._watch._tape_steps import TapeEvaluation, TapeSteps
from fepipe.debug._watch._tape_tools import TapeLoop
from fepipe.debug._watch._tools import Loop
from fepipe.debug._watch._trials import Trials
from fepipe.debug._watch._weights import Weights
from fepipe.errors import ConfigError

_runs: list[WatchedRun] = []


@contextmanager
def _on_torch(run: WatchedRun) -> Iterator[None]:
    backend = get_backend("torch")
    loop = Loop(run, backend, (NonFinite, Order, Weights, Schedules, Evaluation, Samples, Trials))
    with backend.loops.following(loop) as loop.following:
        run.pauses.append(loop.paused)
        try:
            yield
        finally:
            loop.finish()


@contextmanager
def _on_tensorflow(run: WatchedRun) -> Iterator[None]:
    if (keras := sys.modules.get("keras")) is None or keras.backend.backend() != "tensorflow":
        yield
        return
    loop = TapeLoop(run, (FirstNaN, Fits, TapeSteps, TapeEvaluation, FirstSteps))
    following = importlib.import_module("fepipe.backends._tensorflow._following").TensorflowFollowing(loop)
    with following.installed() as loop.following:
        run.pauses.append(lambda _: loop.following.paused())
        try:
            yield
        finally:
            loop.finish()


_WATCHES = {"torch": _on_torch, "tensorflow": _on_tensorflow}


@contextmanager
def _on_framework(run: WatchedRun, framework: str) -> Iterator[None]:
    with ExitStack() as stack:
        if framework in _WATCHES:
            with preserved(RandomGenerators()):
                run.attempt(f"the watch on {framework}", lambda: stack.enter_context(_WATCHES[framework](run)))
        yield


@contextmanager
def _noting_the_end(run: WatchedRun) -> Iterator[None]:
    try:
        yield
        run.is_complete = True
    except SystemExit as error:
        run.is_complete = not error.code
        run.is_interrupted = isinstance(error.__context__, KeyboardInterrupt)
        raise
    except KeyboardInterrupt:
        run.is_interrupted = True
        raise
    except Exception as error:
        if code_of(error) not in ("step-failed", "non-finite"):
            run.attempt("the reading of the error", lambda own: run.add(crashed(own)), error)
        raise


@contextmanager
def watch(*, steps: int | None = None, ignore: Names = None, seconds: float = 120) -> Iterator[WatchResult]:
    """Diagnose whatever trains within the block: `with watch() as result:`. `fepipe watch` does so for a whole script.

    It works on a plain torch loop, Lightning, Hugging Face's Trainer, Accelerate, Keras `fit`, a GradientTape loop and
    an Estimator. Findings go to stderr as they are made, and a summary as the block ends, also after a crash or Ctrl-C.
    A scheduler is only seen if it is made within the block.

    | When | What it examines |
    |---|---|
    | once, within 32 steps | all that `check` does, on the first weights and the batches so far |
    | the first 64 steps, then 8 of each 72 | the order of `zero_grad`, `backward`, clipping and `step` |
    | every step | the scheduler; the model's mode; the first NaN or infinity; samples that raise the loss 100-fold |
    | each evaluation | the mode; gradients left on; other input scaling or class numbers; samples also trained on |
    | the first epochs | a dataset that changes as it is read |

    `rate-too-low` and `cannot-overfit` wait until step 500 or the end, and are dropped if the run's own loss has
    fallen. A `labels-misaligned` warning waits too, and is dropped if the model does well on new samples.
    `data-leak` compares the model's inputs, so it misses augmented samples. It keeps at most 8,192 of each set.

    A bad sample is named by its index in the dataset where a DataLoader has one, and otherwise by its row in the batch,
    as also when your `collate_fn` sorts or shuffles. Behind a `Subset`, the index is that in the whole dataset.

    Your weights, random generators and order of data stay bit-identical to those of an unwatched run. On torch, the
    checks and the search for a NaN run on a copy of the model, without your hooks. Your `forward` does run again. What
    it prints is hidden, and the plain outer variables that it names are put back, but any other effect, such as writing
    a file, happens again. If a tool fails inside fepipe, the summary says so, and `FEPIPE_TRACEBACK=1` shows why.

    Keras `fit` and tape loops are seen eagerly or within a `tf.function`. The checks run on the model itself, put
    back to its first step, for up to three stages of training. A NaN in a graph is found by running its last steps
    again. A sample is named by its index if it occurs just once in one of the script's arrays. It also finds:

    - in a tape loop: a missing or stray `training=True`, gradients that are None, variables left out, `model.losses`
      never added, and layers made in each step
    - in `fit`: a `validation_split` with other classes than the rest, `trainable` changed without `compile`, and an
      accuracy that does not suit the output

    An Estimator is checked before its first `fit`, and its first NaN is named as by NaNTrace.

    With several processes, the first (rank 0) runs the checks, writes the summary and sets the exit status,
    while the others wait. Each names a NaN in its own samples, and then writes its files with `-rank-N` in their names.

    The checks and the search for a NaN need a step that can be run again. They are skipped, and the summary
    says why, where:

    - the model is sharded, as by FSDP or DeepSpeed, or the step exchanges tensors with other processes
    - there is too little memory for twelve times the weights
    - the model is given objects other than tensors, tuples, lists and dicts
    - an `autograd.Function` is applied outside any layer, or weights are used before the step's first layer is called
    - a second loss is computed after a backward pass, before any layer is called again
    - the copy gives another loss than the script got
    - on TensorFlow, there is `steps_per_execution`, a `tf.function` that fetches its own batches, a gradient penalty or
      a ragged input

    Most checks are also skipped for `checkpoint(use_reentrant=True)`. A step inside `torch.compile` is not seen, but a
    compiled model is. Steps under a `tf.distribute` strategy are not seen, nor are other threads. On a GPU, the host
    waits for the device twice for each backward pass.

    Args:
        steps: end the block after this many steps of the optimizer.
        ignore: the codes of findings to leave out.
        seconds: the longest that the checks may hold the loop up. Those that are left are then skipped.
    """
    most_steps = None if steps is None else checks.whole_number("steps", steps)
    run = WatchedRun(most_steps, ignored_codes(ignore), checks.number("seconds", seconds, 0))
    if _runs:
        raise ConfigError("This code is being watched already. Use either `fepipe watch` or one `watch` block.")
    _runs.append(run)
    keep_freed_memory()  # What the tools allocate could otherwise tip the allocator into page faults at every step.
    AROUND_OWN_STEPS.append(around := Estimators(run).around_own_steps)
    try:
        with within_each_framework(lambda name: _on_framework(run, name), may_draw=True), _noting_the_end(run):
            yield run.result
    except EnoughSteps:
        pass
    finally:
        _runs.clear()
        AROUND_OWN_STEPS.remove(around)
        if not this_rank().number:
            run.say(summary(run.result))
