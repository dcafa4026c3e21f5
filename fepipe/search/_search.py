"""The Search base class."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import add_context, did_you_mean, quoted
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.values import map_leaves
from fepipe._network._build import same_default_names
from fepipe.backends._conversion import to_numpy
from fepipe.errors import CheckpointError, ConfigError, DataError
from fepipe.search._record import FORMAT, INDEX, Trial, as_json, read, settings_of, text_of


def _plain(value: object) -> object:
    value = to_numpy(value)
    return value.tolist() if hasattr(value, "tolist") else value


def has_diverged(result: Mapping[str, Any]) -> bool:
    """A lone NaN or infinity stands for all the figures that other trials return."""
    return list(result) == ["value"] and isinstance(result["value"], float) and not math.isfinite(result["value"])


def score(result: Mapping[str, Any], field: str | None) -> float:
    if has_diverged(result):
        return math.nan
    if field is None and len(result) != 1:
        raise ConfigError(f"eval_fn returns {quoted(result)}. Say which to optimize, with optimize_field=.")
    field = next(iter(result)) if field is None else field
    if field not in result:
        raise ConfigError(f"eval_fn returns {quoted(result)}, and no {field!r}.{did_you_mean(field, result)}")
    if not isinstance(result[field], Real):
        raise DataError(f"{field!r} must be one number to be compared, but eval_fn returned {result[field]!r:.80}.")
    return float(result[field])


def cost(value: float, best_mode: str | None) -> float:
    """Lower is better, and what is not finite is worst."""
    return math.inf if not math.isfinite(value) else -value if best_mode == "max" else value


class Search:
    """The base of all searches. For one of your own, subclass it with a `_fit` that calls `evaluate`.

    To resume, `_fit` runs again and gets the saved results.

    Args:
        eval_fn: takes the parameters by name, and returns a number or a dict. If it has a `search_idx`, that is the
            trial's number from 1. A trial that was cut short gets the same number and settings again, so a
            `RestoreWizard(f"search/{search_idx}")` resumes within the trial.
        name: that of its file, less ".json".
    """

    def __init__(self, eval_fn: Callable[..., Any], name: str = "search") -> None:
        self.eval_fn = checks.function("eval_fn", eval_fn)
        if not isinstance(name, str) or not name or Path(name).name != name:
            raise ConfigError(f"name must be that of a file, with no folder, but is {name!r}.")
        self.name = name
        self.best_mode: str | None = None
        self.optimize_field: str | None = None
        self._begin_with([])
        self._folder: Path | None = None
        self._signature = inspect.signature(eval_fn)

    @property
    def search_idx(self) -> int:
        """The number of the latest trial that has ended."""
        return len(self.search_summary)

    def _begin_with(self, trials: list[Trial]) -> None:
        self.search_summary = trials
        self._known = {text_of(settings_of(trial)): trial for trial in trials}

    def _given(self, **offered: object) -> dict[str, object]:
        return {name: value for name, value in offered.items() if name in self._signature.parameters}

    def _require_arguments(self, names: Iterable[str], *supplied: str) -> None:
        try:
            self._signature.bind(**dict.fromkeys(names), **self._given(**dict.fromkeys((INDEX, *supplied))))
        except TypeError as error:
            raise ConfigError(
                f"eval_fn{self._signature} does not fit the parameters {quoted(names)}: {error}."
            ) from None

    def _identity(self) -> dict[str, object]:
        """Return what a file must share with this search."""
        function = getattr(self.eval_fn, "func", self.eval_fn)
        return {"kind": type(self).__name__, "eval_fn": getattr(function, "__name__", type(function).__name__)}

    def _could_try(self, settings: Mapping[str, object]) -> bool:
        return True

    def _fit(self) -> None:
        raise NotImplementedError

    def process_results(self, result: object) -> dict[str, Any]:
        """Return a result as a dict of plain values. A lone number becomes {"value": number}."""
        if result is None:
            raise DataError("eval_fn returned None. Return the number to optimize, or a dict of numbers.")
        return dict(map_leaves(_plain, result if isinstance(result, Mapping) else {"value": result}))

    def evaluate(self, **kwargs: Any) -> dict[str, Any]:
        """Return the result for these parameters. `eval_fn` runs only if they are new."""
        trial = self._known.get(text_of(kwargs)) or self._record(kwargs, self._call(kwargs))
        trial["param"] |= kwargs  # A saved tuple comes back as a list, and a function as its name.
        return dict(trial["result"])

    def _call(self, settings: Mapping[str, object], **offered: object) -> dict[str, Any]:
        number = self.search_idx + 1
        try:
            with same_default_names():
                return self.process_results(self.eval_fn(**settings, **self._given(search_idx=number, **offered)))
        except Exception as error:
            add_context(error, f"It happened in trial {number} of {self.name}, with {settings}.")
            raise

    def _record(self, settings: Mapping[str, object], result: dict[str, Any], **notes: object) -> Trial:
        number = self.search_idx + 1
        self.search_summary.append(trial := {"param": {**settings, INDEX: number}, "result": result, **notes})
        self._known[text_of(settings)] = trial
        if self._folder is not None:
            self._write(self._file_in(self._folder))
        print(f"Trial {number}: {settings} -> {'pruned' if notes.get('pruned') else result}", flush=True)
        if self.optimize_field is not None and not notes.get("pruned"):
            score(result, self.optimize_field)  # A misspelt field is refused now, and not after the last trial.
        return trial

    def fit(self, save_dir: PathLike | None = None) -> None:
        """Run the search. With `save_dir`, each trial is saved as it ends, and saved trials are not run again.

        Between runs you may add values to a grid, or raise `max_iter` or `n_trials`. The file of a search with another
        kind, function name, parameters or range raises an error. Changes to the code of `eval_fn` are not noticed: if
        they change its results, use another folder or name.
        """
        from filelock import FileLock, Timeout

        self._folder = None if save_dir is None else path_argument("save_dir", save_dir)
        self._begin_with([])
        with ExitStack() as stack:
            if self._folder is not None:
                try:
                    stack.enter_context(FileLock(self._folder / f".{self.name}.lock", timeout=0))
                except Timeout:
                    raise ConfigError(f"Another process is running {self.name} in {self._folder}.") from None
                self.load(self._folder, not_exist_ok=True)
                self.save(self._folder)
            self._fit()

    def get_search_summary(self) -> list[Trial]:
        """List the trials in their order, each as {"param": ..., "result": ...}."""
        return list(self.search_summary)

    def get_best_results(self, best_mode: str | None = None, optimize_field: str | None = None) -> Trial:
        """Return the best trial. One that was pruned, or whose result is not finite, is never best."""
        mode = checks.one_of("best_mode", best_mode or self.best_mode, ("min", "max"))
        ended = [trial for trial in self.search_summary if not trial.get("pruned")]
        costs = [cost(score(trial["result"], optimize_field or self.optimize_field), mode) for trial in ended]
        if min(costs, default=math.inf) == math.inf:
            raise DataError(f"Of the {len(self.search_summary)} trials of {self.name}, none has a finite result.")
        return ended[costs.index(min(costs))]

    def _file_in(self, folder: PathLike) -> Path:
        return path_argument("The folder", folder) / f"{self.name}.json"

    def _own_trials(self, path: Path) -> list[Trial]:
        state, identity = read(path), as_json(self._identity())
        saved = state.get("identity", identity)
        changes = [
            f"its {key} is {saved.get(key)!r}, not {own!r}" for key, own in identity.items() if saved.get(key) != own
        ]
        trials: list[Trial] = state["search_summary"]
        changes += [f"it has tried {each}" for each in map(settings_of, trials) if not self._could_try(each)]
        if changes:
            raise CheckpointError(f"{path} belongs to another search: {changes[0]}. Choose another folder or name.")
        return trials

    def save(self, save_dir: PathLike) -> None:
        """Write `<name>.json`. A file of another search, or with trials that this one lacks, is not replaced."""
        if (path := self._file_in(save_dir)).exists():
            own = {text_of(trial) for trial in self.search_summary}
            if not own.issuperset(map(text_of, self._own_trials(path))):
                raise CheckpointError(f"{path} has trials that this search lacks. Choose another folder or name.")
        self._write(path)

    def _write(self, path: Path) -> None:
        state = {name: getattr(self, name) for name in ("name", "best_mode", "optimize_field", "search_summary")}
        text = json.dumps(as_json({"format": FORMAT, "identity": self._identity(), **state}), indent=1)
        with replacing(path) as temporary:
            temporary.write_text(text)

    def load(self, load_dir: PathLike, not_exist_ok: bool = False) -> None:
        """Take the trials of `<name>.json` in place of the present ones."""
        path = self._file_in(load_dir)
        self._begin_with([] if not_exist_ok and not path.exists() else self._own_trials(path))
