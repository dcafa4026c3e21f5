"""The `check` function, which runs the registered checks."""

import importlib
import textwrap
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted, warn
from fepipe._core.hooks import own_steps
from fepipe._core.keys import Names, to_list
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._system import System
from fepipe._estimator._warmup import distinct_epochs, warm_up
from fepipe.backends._protocol import Model, Optimizer
from fepipe.backends._registry import is_model
from fepipe.backends._stateful import OptimizerEffects, RunningModels
from fepipe.debug._check._attributes import UsersAttributes
from fepipe.debug._check._codes import CODES
from fepipe.debug._check._failures import code_of, crashed, crashed_on
from fepipe.debug._check._findings import CheckResult, Finding, Findings, folded, found
from fepipe.debug._check._fitting import own_fit
from fepipe.debug._check._own_loop import as_estimator
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._registry import CHECKS, NotRunError
from fepipe.errors import ConfigError, FepipeWarning
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._op_states import OpStates

# These modules register fepipe's own checks, which run in this order.
_OF_DATA = "data images annotations alignment batches draws labels features"
_MODULES = f"{_OF_DATA} weights rates learning losses terms sequences modes outputs preparation"
for _name in _MODULES.split():
    importlib.import_module(f"{__package__}._{_name}")

# For the HTML report. It is kept beside the Estimator, which a check leaves as it was.
LATEST: weakref.WeakKeyDictionary[System, CheckResult] = weakref.WeakKeyDictionary()


def check(
    subject: Estimator | Model,
    loss: object = None,
    optimizer: Optimizer = None,
    batches: object = None,
    *,
    eval_batches: object = None,
    epoch: int = 1,
    ignore: Names = None,
    clip_norm: float | None = None,
) -> CheckResult:
    """Take trial steps of your training, and find the bugs that raise no error. Print the result to read it.

    Call `check(estimator)`, or give it the parts of your own loop. A compiled Keras model needs only
    `check(model, batches=(x, y))`. The reference's page "Check codes" explains each finding.

    ```python
    import torch

    from fepipe.debug import check

    x = torch.randn(256, 8)
    batches = list(zip(x.split(32), (x[:, 0] > 0).long().split(32)))
    model = torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.Softmax(1))
    result = check(model, torch.nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters()), batches)
    print(result.ok, result.findings[0].code)
    ```

    ```text
    False double-activation
    ```

    It reads about 2,000 samples of each mode, and for leaks as many as it can in 2 seconds. It steps through the first
    batch, those with the extreme sizes and ids, one with a NaN, and one as short as the epoch's last.

    Weights, optimizers and random state are left as they were, no Trace runs, and nothing is saved. Three things cannot
    be put back: batches that are read from an iterator, the shuffle of a `tf.data.Dataset`, which moves on by one pass,
    and lazy layers, which stay built, with untrained weights.

    Args:
        subject: an Estimator, or a torch or Keras model. A compiled Keras model's outputs are each judged with their
            own loss.
        loss: called as in its framework: with (prediction, target) on torch, and (target, prediction) on Keras. A torch
            model that returns its own "loss" needs none.
        optimizer: the one that your loop steps.
        batches: an iterable of (inputs, target), such as a DataLoader or a tf.data.Dataset, or one pair of arrays.
            Inputs may be a list or a dict. On Keras, a third value is the sample weights. If a whole batch is a dict,
            the model gets the entries that it names, and the loss gets "labels" or else the rest.
        eval_batches: the same, for evaluation.
        epoch: the epoch whose ops and data to try, where they are scheduled.
        ignore: the codes of findings to leave out.
        clip_norm: the norm that your loop clips its gradients to, so that the trial steps do the same.
    """
    codes = ignored_codes(ignore)
    if isinstance(subject, Estimator):
        if any(part is not None for part in (loss, optimizer, batches, eval_batches, clip_norm)):
            raise ConfigError("An Estimator brings its own loss, optimizer and data. Call check(estimator).")
        result = LATEST[subject.system] = _check(subject, epoch, codes)
        return result
    if not is_model(subject):
        raise ConfigError(f"check takes an Estimator, or a torch or Keras model, but got {type(subject).__name__}.")
    with as_estimator(subject, loss, optimizer, batches, eval_batches, clip_norm) as estimator:
        return _check(estimator, epoch, codes)


def _check(estimator: Estimator, epoch: int, ignore: list[str]) -> CheckResult:
    if not (names := estimator.pipeline.get_ds_ids(checks.whole_number("epoch", epoch), "train")):
        raise ConfigError(f"check needs train_data, and the Pipeline has none in epoch {epoch}.")
    return run_checks([FullProbe(estimator.system, epoch, name) for name in names], ignore)


def ignored_codes(ignore: Names) -> list[str]:
    codes = to_list(ignore)
    has_own_checks = any(not str(each.function.__module__).startswith("fepipe.") for each in CHECKS.values())
    for code in codes:
        if not isinstance(code, str) or (code not in CODES and not has_own_checks):
            raise ConfigError(
                f"There is no code {code!r} to ignore.{did_you_mean(code, CODES)} Codes: {quoted(CODES)}."
            )
    return codes


@contextmanager
def _while_checking(probes: Sequence[FullProbe]) -> Iterator[None]:
    network, backend = probes[0].network, probes[0].backend
    ops = ops_in([*probes[0].pipeline.ops, *network.ops, *network.postprocessing])
    layers = [layer for model in network.models for layer in backend.models.layers(model).values()]
    held = {model for probe in probes for model in probe.models_held_by_users_ops if model.current_optimizer}
    parts = UsersAttributes([*ops, *layers]), OpStates(ops), RunningModels(backend, network.models, weights=True)
    optimizers = [OptimizerEffects(backend, model, model.current_optimizer) for model in held]
    # Probes are meant to overflow, and to give ops what they would warn of.
    no_warnings = warnings.catch_warnings(action="ignore")
    with no_warnings, np.errstate(all="ignore"), backend.hooks.refusing_as_on_cpu(), preserved(*parts, *optimizers):
        yield


def _scattered_models(probe: FullProbe) -> Findings:
    for model in probe.network.models:
        places = probe.backend.checks.devices(model)
        names = {device: name for name, device in reversed(places.items())}
        if len(names) > 1 or "meta" in names:
            where = ", and ".join(f"{name} is on {device}" for device, name in names.items())
            yield found("device-mismatch", f"In {model.model_name!r}, {where}.", layer=next(iter(names.values())))


def run_checks(probes: Sequence[FullProbe], ignore: Collection[str], cheap: bool = False) -> CheckResult:
    if not probes[0].network.models:
        raise ConfigError("check needs a model, and the Network has none. pipeline.inspect() shows the data alone.")
    # The costliest check comes last, since the others' findings may make it needless.
    names = sorted((name for name, each in CHECKS.items() if each.cheap or not cheap), key="can-overfit".__eq__)
    if findings := list(_scattered_models(probes[0])):
        return CheckResult(folded(findings, ignore), skipped=dict.fromkeys(names, "the first step fails"))
    result = CheckResult()
    guilty = set()
    said: list[FepipeWarning] = []
    with own_steps(), _while_checking(probes):
        for probe in probes:
            with _noting(said):
                failures = _first_failures(probe)
            findings += failures
            for name in names:
                probe.findings = [finding for finding in findings if finding.code not in ignore]
                own, reason = _run_one(name, probe, bool(failures))
                findings += own
                if own:
                    guilty.add(name)
                elif reason is not None:
                    result.skipped[name] = reason
        if not cheap and not any(finding.code == "step-failed" for finding in findings):
            with _noting(said):
                findings += _other_configurations(probes[0], result, findings)
    if not cheap:
        findings = _with_warnings(findings, said)
    result.findings = folded(findings, ignore)
    result.skipped = {name: reason for name, reason in result.skipped.items() if name not in guilty}
    result.passed = [name for name in names if name not in guilty and name not in result.skipped]
    return result


def _run_one(name: str, probe: FullProbe, step_fails: bool) -> tuple[list[Finding], str | None]:
    """Return a check's findings, and the reason if it did not come to its end."""
    findings = []
    try:
        given = CHECKS[name].function(probe)
        if isinstance(given, Finding):
            given = [given]
        for finding in given or ():
            if not isinstance(finding, Finding):
                raise ConfigError(f"A check must yield Findings, but gave {finding!r:.60}.")
            findings.append(finding)
    except NotRunError as reason:
        return findings, str(reason)
    except Exception as error:
        said = textwrap.shorten(str(error), 200, placeholder=" ...")
        return findings, "the first step fails" if step_fails else f"it raised {type(error).__name__} ({said})"
    return findings, None


def _first_failures(probe: FullProbe) -> list[Finding]:
    """Read the data, and take the first training step and the first real updates."""
    batch: Keys = {}
    try:
        for mode in ("train", "eval"):
            probe.batches(mode)
        batch = probe.first_batch
        probe.first_run  # noqa: B018
        if not probe.system.is_running:
            for key in probe.trained_losses:
                own_fit(probe, key)
    except NotRunError:
        pass
    except Exception as error:
        return [crashed_on(batch, error)]
    return []


def _other_configurations(probe: FullProbe, result: CheckResult, findings: Sequence[Finding]) -> list[Finding]:
    """Warm-up tries the keys and shapes of every epoch and mode, which is all that other epochs get."""
    system = probe.system
    epochs = system.foreseen_epochs
    reason = f"its ops or data differ from those of epoch {probe.epoch}; check it with --epoch or epoch="
    for epoch in distinct_epochs(system, "train", [probe.epoch, *epochs]):
        if epoch != probe.epoch:
            result.skipped[f"epoch {epoch}"] = reason
    modes = [mode for mode in ("train", "eval") if mode in system.pipeline.data]
    try:
        warm_up(system, probe.monitored, modes, epochs)
    except Exception as error:
        said_before = any(each.code == code_of(error) or str(error)[:40] in each.evidence for each in findings)
        return [] if said_before else [crashed(error)]
    return []


@contextmanager
def _noting(said: list[FepipeWarning]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FepipeWarning)
        yield
    said += (each.message for each in caught if isinstance(each.message, FepipeWarning))


def _with_warnings(findings: list[Finding], said: Sequence[FepipeWarning]) -> list[Finding]:
    """Make findings of the warnings that have a code, and pass the others on, since some are given only once."""
    for warning in {str(warning): warning for warning in said}.values():
        code = code_of(warning)
        twin = next((finding for finding in findings if finding.code == code), None)
        if code == "step-failed":
            warn(str(warning))
        elif twin is None:
            findings.append(crashed(warning))
        elif "declared at" in str(warning):  # It names the op, where a check has seen only the effect.
            findings[findings.index(twin)] = replace(twin, evidence=f"{twin.evidence}\n{warning}")
    return findings
