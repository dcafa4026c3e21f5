"""Judge a trained model by cases, and report the verdicts."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.keys import parse_keys, to_list
from fepipe._core.stateful import StateDict
from fepipe._core.values import facts_of, map_leaves
from fepipe._estimator._data import Data
from fepipe._estimator._trace import TraceOrder
from fepipe.backends._conversion import to_number, to_numpy
from fepipe.debug._report._page import Report
from fepipe.errors import ConfigError, DataError
from fepipe.traces._report import ReportTrace


class TestCase:
    """One requirement of a TestReport, such as `TestCase("Accuracy is above 90%", lambda accuracy: accuracy > 0.9)`.

    Args:
        criteria: its parameters name keys, whose values it gets as NumPy arrays or numbers. It returns True to pass.
        aggregate: judge the epoch's figures once. With False it judges each batch, and returns a bool for each sample.
        fail_threshold: how many samples may fail.
    """

    __test__ = False  # Pytest would collect it from a module that imports it.

    def __init__(
        self, description: str, criteria: Callable[..., object], aggregate: bool = True, fail_threshold: int = 0
    ) -> None:
        self.description = str(description)
        self.criteria = checks.function("criteria", criteria)
        self.criteria_inputs = [
            name for name, p in inspect.signature(criteria).parameters.items() if p.default is p.empty
        ]
        self.aggregate = checks.flag("aggregate", aggregate)
        self.fail_threshold = checks.whole_number("fail_threshold", fail_threshold, 0)
        if aggregate and fail_threshold:
            raise ConfigError("fail_threshold counts samples, so it needs aggregate=False.")

    def passes(self, values: Mapping[str, object], count: int) -> np.ndarray:
        """Return `count` verdicts."""
        verdicts = to_number(self.criteria(**{key: map_leaves(to_numpy, values[key]) for key in self.criteria_inputs}))
        if verdicts.dtype != bool or verdicts.size != count:
            due = "one bool" if self.aggregate else f"a bool for each of the batch's {count} samples"
            raise DataError(f"The criteria of {self.description!r} must return {due}, but gave {facts_of(verdicts)}.")
        return verdicts.ravel()


class TestReport(ReportTrace):
    """Judge the cases during `test`, and write the run's report as `test_report.html`, with `test_report.json`.

    A case that fails raises nothing: it is counted in the log's "tests_failed", and `passed` is False. Both
    files list its failing samples.

    Args:
        save_path: the folder.
        data_id: the key that names a failing sample. By default, its index in its dataset does.

    Attributes:
        results: a dict for each case, as in the JSON file, or None until a test has ended.
    """

    __test__ = False
    run_order = TraceOrder.OUTPUT
    rank_zero_only = False

    def __init__(
        self,
        test_cases: TestCase | Sequence[TestCase],
        save_path: PathLike,
        test_title: str | None = None,
        data_id: str | None = None,
    ) -> None:
        super().__init__(path_argument("save_path", save_path) / "test_report.html")
        self._cases: list[TestCase] = to_list(test_cases)
        if not self._cases or not all(isinstance(case, TestCase) for case in self._cases):
            raise ConfigError(f"test_cases must be a TestCase or a list of them, but is {test_cases!r}.")
        self.test_title, self.data_id = test_title, data_id
        self.inputs = parse_keys({*to_list(data_id), *(key for case in self._cases for key in case.criteria_inputs)})
        self.outputs, self.mode = ["tests_failed"], {"test"}
        self._reset()

    @property
    def passed(self) -> bool:
        """Whether the latest test got to its end, and every case passed."""
        return self.results is not None and all(case["passed"] for case in self.results)

    def _reset(self) -> None:
        self.results: list[dict[str, Any]] | None = None
        self._samples = 0
        self._failed: list[list[Any]] = [[] for _ in self._cases]

    def on_prepare(self, cleanup: ExitStack) -> None:
        self._reset()
        if self.system.rank == 0:
            super().on_prepare(cleanup)

    def on_epoch_begin(self, data: Data) -> None:
        self._reset()  # A checkpoint may have brought back the counts of an earlier test.

    def _ids(self, data: Data) -> list[object]:
        if self.data_id is None:
            return [f"{ref.ds_id}/{ref.index}" if ref.ds_id else ref.index for ref in self.system.samples]
        return list(to_number(data[self.data_id]).ravel().tolist())

    def on_batch_end(self, data: Data) -> None:
        count, ids = self.system.batch_size, self._ids(data)
        self._samples += count
        for case, failed in zip(self._cases, self._failed, strict=True):
            if not case.aggregate:
                if len(ids) != count:
                    raise DataError(
                        f"A batch has {count} samples and {len(ids)} ids. Give data_id a key with one each."
                    )
                failed += [ids[row] for row in np.flatnonzero(~case.passes(data, count))]

    def on_epoch_end(self, data: Data) -> None:
        results = []
        for case, failed in zip(self._cases, self._failed, strict=True):
            result: dict[str, Any] = {"description": case.description}
            if case.aggregate:
                result |= {"test_type": "aggregate", "passed": case.passes(data, 1).item()}
                result["inputs"] = {key: to_number(data[key]).tolist() for key in case.criteria_inputs}
            else:
                result |= {"test_type": "per-instance", "passed": len(failed) <= case.fail_threshold}
                result |= {"samples": self._samples, "fail_threshold": case.fail_threshold}
                result |= {"fail_number": len(failed), "fail_id": failed}
            results.append(result)
        self.results = results
        data.write_with_log("tests_failed", sum(not case["passed"] for case in results))

    def _deliver(self, report: Report) -> None:
        super()._deliver(report)
        content = {"title": self.test_title or self.system.summary.name, "passed": self.passed, "tests": self.results}
        with self._files.writing(path := self.path.with_suffix(".json")), replacing(path) as temporary:
            temporary.write_text(json.dumps(content, indent=1, default=str))

    def state_dict(self) -> StateDict:
        return {"samples": self._samples, "failed": self._failed}

    def merge_states(self, own: StateDict, states: Sequence[StateDict]) -> StateDict:
        failed = [[each for state in states for each in state["failed"][case]] for case in range(len(self._cases))]
        return {"samples": sum(state["samples"] for state in states), "failed": failed}

    def load_state_dict(self, state: StateDict) -> None:
        self._samples, self._failed = state["samples"], state["failed"]
