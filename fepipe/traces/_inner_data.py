"""A batch's Data, with keys such as "fc1:output" and "ce:samples" added."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe.debug._sample_losses import SampleLosses
from fepipe.errors import MissingKeyError
from fepipe.ops.tensorop._inner_keys import GRADIENT, OUTPUT, SAMPLES, is_inner, subject_and_kind
from fepipe.ops.tensorop._step import Step, StepResult

_ABSENT = {
    OUTPUT: "the layer was not called in this step",
    GRADIENT: (
        "no UpdateOp's backward pass has reached it in this step: the layer was not called, or the loss does not "
        "depend on it, or nothing trainable comes before its output"
    ),
}


class DataWithInnerKeys(Data):
    """Other Traces do not see the added keys. A value is fetched or computed only when it is read.

    Args:
        trusted: as for SampleLosses.
    """

    def __init__(self, data: Data, system: System, keys: Sequence[str], trusted: set[int]) -> None:
        super().__init__()
        self._written, self._logs = data.read_written(), data.read_logs()
        self._per_instance = data.read_per_instance_logs()
        self._data = data
        self._system = system
        self._keys = keys
        self._trusted = trusted
        self._read: Keys = {}

    def _kept(self) -> Keys:
        return cast(StepResult, self._system.phase.result).inner

    def _has(self, key: str) -> bool:
        return key in self._kept() or subject_and_kind(key)[1] == SAMPLES

    def why_absent(self, key: str) -> str:
        return _ABSENT.get(subject_and_kind(key)[1], "none of the layer's weights is trained in this step")

    def __getitem__(self, key: str) -> Any:
        if not is_inner(key) or key in self._data:
            return self._data[key]
        if key not in self._keys:
            raise MissingKeyError(f"{key!r} is kept only if it is asked for. Add it to MonitorResult's inputs.")
        if not self._has(key):
            raise MissingKeyError(f"There is no {key!r}, since {self.why_absent(key)}. Test for it with `in data`.")
        if key not in self._read:
            system = self._system
            plan = cast(Step, system.phase.step).plan
            subject, kind = subject_and_kind(key)
            losses = SampleLosses(
                plan, self._kept(), system.batch_size, system.epoch_idx, system.progress.step, self._trusted
            )
            is_trained = subject in system.network.get_loss_keys()
            self._read[key] = plan.for_reading(losses.of(subject, is_trained) if kind == SAMPLES else self._kept()[key])
        return self._read[key]

    def __delitem__(self, key: str) -> None:
        del self._data[key]

    def __contains__(self, key: object) -> bool:
        return key in self._data or (key in self._keys and self._has(str(key)))

    def __iter__(self) -> Iterator[str]:
        return iter([*self._data, *filter(self._has, self._keys)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def read_on_device(self, key: str) -> Any:
        return self._data.read_on_device(key)
