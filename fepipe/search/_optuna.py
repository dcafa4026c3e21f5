"""The bridge to Optuna."""

import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from fepipe._core import checks
from fepipe._core.draws import derive_key
from fepipe._core.extras import require_extra
from fepipe._core.keys import title
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe.errors import ConfigError
from fepipe.search._record import Trial, as_json, settings_of, text_of
from fepipe.search._search import Search, score
from fepipe.search._strategies import choices_of, named_parameters
from fepipe.traces._best import BestWatcher


def _optuna() -> ModuleType:
    require_extra("optuna", "optuna", "A search with Optuna")
    return importlib.import_module("optuna")


class OptunaSearch(Search):
    """Let Optuna choose each trial's parameters. It needs the extra `optuna`.

    A resumed search chooses as an unbroken one would. Trials run one after another. To run them side by side, make an
    Optuna study of your own with a shared storage, and use PruningTrace in its objective.

    ```python
    from optuna.distributions import FloatDistribution

    from fepipe.search import OptunaSearch


    def loss(lr, width):
        return abs(lr - 1e-3) + 1 / width  # train here, and return the result


    params = {"lr": FloatDistribution(1e-5, 1e-1, log=True), "width": [32, 64]}
    OptunaSearch(loss, params, n_trials=3, best_mode="min").fit(save_dir="search")
    ```

    Args:
        eval_fn: if it has a `trial`, that is Optuna's. Add `PruningTrace(trial, "accuracy")` to end bad trials early.
        params: for each parameter, a list of choices or one of `optuna.distributions`.
        n_trials: how many in all, with those that were saved.
        sampler: makes a sampler when called with `seed=`, as its class does. Each trial has its own. By default, TPE.
        pruner: one of `optuna.pruners`. By default, Optuna's.

    Attributes:
        study: Optuna's, after `fit`. It has a list's choices as JSON text.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        params: Mapping[str, object],
        n_trials: int,
        best_mode: str,
        optimize_field: str | None = None,
        name: str = "optuna_search",
        *,
        sampler: Callable[..., object] | None = None,
        pruner: object = None,
        seed: int = 0,
    ) -> None:
        super().__init__(eval_fn, name)
        kinds = _optuna().distributions
        self._space: dict[str, Any] = dict(named_parameters(params))
        self._choices: dict[str, dict[str, object]] = {}
        for key, values in self._space.items():
            if isinstance(values, tuple):
                raise ConfigError(f"params[{key!r}] may be a range or choices. Give a FloatDistribution, or a list.")
            if not isinstance(values, kinds.BaseDistribution):
                self._choices[key] = choices_of(key, values)
                self._space[key] = kinds.CategoricalDistribution(list(self._choices[key]))
        self._require_arguments(params, "trial")
        self.n_trials = checks.whole_number("n_trials", n_trials)
        self.best_mode = checks.one_of("best_mode", best_mode, ("min", "max"))
        self.optimize_field = optimize_field
        self._sampler = checks.function("sampler, given as its class,", sampler or _optuna().samplers.TPESampler)
        self._pruner = pruner
        self.seed = checks.whole_number("seed", seed, 0)
        self.study: Any = None

    def _identity(self) -> dict[str, object]:
        as_json([list(choices.values()) for choices in self._choices.values()])  # It refuses what has no name.
        space = {key: _optuna().distributions.distribution_to_json(each) for key, each in self._space.items()}
        return super()._identity() | {"params": space, "seed": self.seed, "best_mode": self.best_mode}

    def _fit(self) -> None:
        optuna = _optuna()
        direction = {"min": "minimize", "max": "maximize"}[str(self.best_mode)]
        self.study = study = optuna.create_study(study_name=self.name, direction=direction, pruner=self._pruner)
        for number in range(max(self.n_trials, len(self.search_summary))):
            study.sampler = self._sampler(seed=int(derive_key(self.seed, "search", number)) % 2**32)
            saved = self.search_summary[number] if number < len(self.search_summary) else None
            if saved is not None:
                study.enqueue_trial({k: text_of(v) if k in self._choices else v for k, v in settings_of(saved).items()})
            trial = study.ask(self._space)
            settings = {k: self._choices[k][v] if k in self._choices else v for k, v in trial.params.items()}
            ended = self._try(trial, settings) if saved is None else _replayed(trial, saved)
            ended["param"] |= settings
            if ended["pruned"]:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            elif math.isfinite(value := score(ended["result"], self.optimize_field)):
                study.tell(trial, value)
            else:  # The sampler would learn nothing from a failed trial, and go there again.
                study.tell(trial, math.inf if self.best_mode == "min" else -math.inf)

    def _try(self, trial: Any, settings: dict[str, object]) -> Trial:
        try:
            result, pruned = self._call(settings, trial=trial), False
        except _optuna().TrialPruned:
            result, pruned = {}, True
        if drawn := trial.params.keys() - settings.keys():
            raise ConfigError(
                f"eval_fn asks its trial for {sorted(drawn)}, which would not be saved. Put it in params."
            )
        reports = list(self.study.get_trials(deepcopy=False)[-1].intermediate_values.items())
        return self._record(settings, result, reports=reports, pruned=pruned)


def _replayed(trial: Any, saved: Trial) -> Trial:
    for step, value in saved["reports"]:
        trial.report(value, step)
        trial.should_prune()  # Some pruners note here how far a trial has come.
    return saved


class PruningTrace(BestWatcher):
    """Report a metric to an Optuna trial after each evaluation, and end a run that the study's pruner gives up.

    The run stops as with EarlyStopping, and `fit` then raises `optuna.TrialPruned`, which an OptunaSearch and Optuna's
    own `optimize` both catch. Trials are compared at the same epoch, or in a run by steps at the same step.

    Args:
        monitor: a key that is better in the study's direction.
        compare: "min" or "max". By default, the direction that the loss or metric declares.
    """

    _ARGUMENT = "compare"

    def __init__(self, trial: Any, monitor: str, compare: str | None = None, mode: str = "eval") -> None:
        super().__init__(monitor, compare, None, checks.one_of("mode", mode, ("train", "eval")))
        if not hasattr(trial, "should_prune"):
            raise ConfigError(f"PruningTrace needs Optuna's trial, but got {trial!r}. Give eval_fn a `trial` argument.")
        self._trial = trial

    def _reset(self) -> None:
        super()._reset()
        self._reports: list[tuple[int, float]] = []
        self._is_pruned = False

    def on_prepare(self, cleanup: ExitStack) -> None:
        super().on_prepare(cleanup)
        study = getattr(self._trial, "study", None)
        if study is not None and study.direction.name[:3].lower() != self._direction:
            raise ConfigError(
                f"{title(self)} follows {self._key!r}, which is best at its {self._direction}, but the study is to "
                f"{study.direction.name.lower()}. It would prune the best trials. Follow the metric that you return."
            )

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        step = system.progress.step if system.is_by_steps else system.epoch_idx
        self._report(step, system.strategy.from_rank_zero(lambda: self._value(data)))

    def _report(self, step: int, value: float) -> None:
        self._reports.append((step, value))
        self._trial.report(value, step)
        if self.system.strategy.from_rank_zero(lambda: bool(self._trial.should_prune())):
            self._is_pruned = self.system.stop_training = True

    def on_end(self, data: Data) -> None:
        if self._is_pruned and self.system.failure is None:
            raise _optuna().TrialPruned(f"{self._key} was {self._reports[-1][1]:.4g} at {self._reports[-1][0]}.")

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"reports": self._reports}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        for step, value in state["reports"][len(self._reports) :]:
            self._report(step, value)
