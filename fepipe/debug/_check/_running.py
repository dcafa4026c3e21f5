"""Run the registered checks on a definition."""

import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.keys import Names, to_list
from fepipe._estimator._state import ops_in
from fepipe._estimator._system import System
from fepipe._estimator._warmup import distinct_epochs, warm_up
from fepipe.backends._registry import adapter

# Importing these fills the registry.
from fepipe.debug._check import (  # noqa: F401
    _alignment,
    _data,
    _dependence,
    _draws,
    _labels,
    _learning,
    _losses,
    _modes,
    _outputs,
    _overlap,
    _preparation,
    _weights,
)
from fepipe.debug._check._attributes import attributes_kept
from fepipe.debug._check._codes import CODES
from fepipe.debug._check._failures import code_of, crashed
from fepipe.debug._check._findings import CheckResult, Finding, folded, found
from fepipe.debug._check._fitting import own_fit, trained_losses
from fepipe.debug._check._probe import Probe
from fepipe.debug._check._registry import CHECKS, NotRunError
from fepipe.errors import ConfigError, FepipeWarning
from fepipe.ops.tensorop._step import looking

# For the HTML report. It is kept beside the Estimator, which a check leaves as it was.
LATEST: weakref.WeakKeyDictionary[System, CheckResult] = weakref.WeakKeyDictionary()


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
def _untouched(system: System) -> Iterator[None]:
    network, backend = system.network, system.network._backend
    ops = ops_in([*system.pipeline.ops, *network.ops, *network.postprocessing])
    layers = [layer for model in network.models for layer in backend.layers(model).values()]  # type: ignore[union-attr]
    # Probes are meant to overflow, and what fepipe warns of, `fit` will say again.
    with warnings.catch_warnings(), np.errstate(all="ignore"), attributes_kept([*ops, *layers]):
        warnings.simplefilter("ignore")
        with looking(backend, network.models, ops, weights=True):
            yield


def _scattered_models(system: System) -> Iterator[Finding]:
    for model in system.network.models:
        places = adapter(system.network._backend, "checks").devices(model)  # type: ignore[arg-type]
        if len(names := {device: name for name, device in reversed(places.items())}) > 1 or "meta" in names:
            where = ", and ".join(f"{name} is on {device}" for device, name in names.items())
            yield found("device-mismatch", f"In {model.model_name!r}, {where}.", layer=next(iter(names.values())))


def run_checks(probes: Sequence[Probe], ignore: Collection[str], cheap: bool = False) -> CheckResult:
    system, result = probes[0]._system, CheckResult()
    findings = list(_scattered_models(system))
    chosen = {name: each for name, each in CHECKS.items() if each.cheap or not cheap}
    guilty: set[str] = set()
    if findings:
        return CheckResult(folded(findings, ignore), skipped=dict.fromkeys(chosen, "the first step fails"))
    with _untouched(system):
        for probe in probes:
            failure = _failure_of(probe)
            findings += [] if failure is None else [crashed(failure)]
            for name, each in chosen.items():
                before = len(findings)
                try:
                    for finding in each.function(probe) or ():
                        findings.append(_checked(finding))
                except NotRunError as reason:
                    result.skipped[name] = str(reason)
                except Exception as error:
                    said = f"it raised {type(error).__name__} ({(str(error).splitlines() or [''])[0][:200]})"
                    result.skipped[name] = said if failure is None else "the first step fails"
                guilty |= {name} if len(findings) > before else set()
        if not cheap and not any(finding.code == "step-failed" for finding in findings):
            findings += _other_configurations(probes[0], result, findings)
    result.findings = folded(findings, ignore)
    result.skipped = {name: reason for name, reason in result.skipped.items() if name not in guilty}
    result.passed = [name for name in chosen if name not in guilty and name not in result.skipped]
    return result


def _checked(finding: Any) -> Finding:
    if not isinstance(finding, Finding):
        raise ConfigError(f"A check must yield Findings, but gave {finding!r:.60}.")
    return finding


def _failure_of(probe: Probe) -> Exception | None:
    """Take the first step of each mode, and the first real update."""
    try:
        probe.batches()
        if probe.network._backend is not None:
            _ = probe._first_run
            for batch in probe.batches("eval")[:1]:
                probe._run(batch, "eval")
            for key in trained_losses(probe) if probe._updates and probe._system._loop is None else ():
                own_fit(probe, key)
    except Exception as error:
        return error
    return None


def _other_configurations(probe: Probe, result: CheckResult, findings: Sequence[Finding]) -> list[Finding]:
    """Warm-up tries the keys and shapes of every epoch and mode, which is all that other epochs get."""
    system = probe._system
    epochs = range(1, system.total_epochs + 1)
    for epoch in distinct_epochs(system, "train", [probe.epoch, *epochs]):
        if epoch != probe.epoch:
            result.skipped[f"epoch {epoch}"] = "its ops or data differ, and `epoch` chooses another"
    modes = [mode for mode in ("train", "eval") if mode in system.pipeline.data]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FepipeWarning)
        try:
            warm_up(system, probe._monitored, modes, epochs)
        except Exception as error:
            return [] if any(finding.code == code_of(error) for finding in findings) else [crashed(error)]
    known = {"step-failed", *(finding.code for finding in findings)}
    said = [each.message for each in caught if isinstance(each.message, FepipeWarning)]
    return [crashed(warning) for warning in said if code_of(warning) not in known]
