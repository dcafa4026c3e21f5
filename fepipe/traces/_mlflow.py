"""The log as a run of MLflow."""

import os
import re
import time
import zlib
from collections.abc import Mapping

from fepipe._core.keys import Names
from fepipe.traces._tracker import Outcome, Row, Tracker

_IDENTITY_TAG = "fepipe.run"
_LONGEST_NAME = 200
_LONGEST_SETTING = 6000


def _accepted(key: str) -> str:
    """Return a name that MLflow takes on every system. One that has lost characters is told apart by a checksum."""
    name = re.sub(r"\((\w+)\)", r"_\1", key).replace("|", ".")
    parts = (re.sub(r"[^\w.\- ]|^\.|[. ]$", "_", part) or "_" for part in name[:_LONGEST_NAME].split("/"))
    safe = "/".join(parts)
    return safe if safe == name else f"{safe}-{zlib.crc32(key.encode(errors='backslashreplace')):08x}"


class MLflow(Tracker):
    """Send the log and the run's settings to MLflow. It needs the extra `mlflow`.

    - It sends what CSVLogger writes, as "<mode>/<key>". MLflow takes no "|" or brackets in a name, so "accuracy|a"
      becomes "accuracy.a" and "memory(MiB)" becomes "memory_MiB".
    - A vector of up to 100 numbers gives a curve for each, as "recall/0". Text and larger arrays are artifacts, named
      "<name>/step-<n>.txt".
    - The settings are those that the run began with: its length, batch size, seed, optimizers and the arguments of its
      ops. Text that was given to an op of your own is left out.
    - Each call of `fit` is one tracked run. A resumed run continues it. So does `test`, also in a new process that
      takes its weights from a RestoreWizard. The steps between the checkpoint and a crash are there twice.
    - The run's status is FAILED after an error, and KILLED after Ctrl-C or a handled SIGTERM.
    - The client reports usage to its makers unless you set `MLFLOW_DISABLE_TELEMETRY=true`.

    Args:
        experiment: its name. It is made if need be. By default, MLFLOW_EXPERIMENT_NAME or else "Default".
        name: the run's name. By default, the one given to `fit`.
        tracking_uri: by default MLflow's own, from MLFLOW_TRACKING_URI or else "sqlite:///mlflow.db".
        config: further settings to record.
        monitor_names: send only these keys.

    Attributes:
        run_id: that of the latest tracked run, or None.
    """

    _LIBRARY = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        name: str | None = None,
        *,
        tracking_uri: str | None = None,
        config: Mapping[str, object] | None = None,
        monitor_names: Names = None,
        mode: Names = None,
    ) -> None:
        super().__init__(name, config, monitor_names, mode)
        self.experiment = experiment
        self.tracking_uri = tracking_uri
        self.run_id: str | None = None

    def _experiment_id(self) -> str:
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return str(self._client.create_experiment(name) if found is None else found.experiment_id)

    def _open(self, identity: str, name: str | None, settings: Mapping[str, object]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        # A client of its own leaves the script's active run alone.
        self._client = client = MlflowClient(self.tracking_uri)
        experiment = self._experiment_id()
        earlier = client.search_runs([experiment], f"tags.`{_IDENTITY_TAG}` = '{identity}'")
        run = earlier[0] if earlier else client.create_run(experiment, tags={_IDENTITY_TAG: identity}, run_name=name)
        self.run_id = self._run_id = run.info.run_id
        self._is_open = True
        client.update_run(self._run_id, status="RUNNING")
        params = [Param(_accepted(key), str(value)[:_LONGEST_SETTING]) for key, value in settings.items()]
        client.log_batch(self._run_id, params=[param for param in params if param.key not in run.data.params])

    def _send(self, row: Row, step: int) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = []
        for key, value in row.items():
            if isinstance(value, str):
                self._client.log_text(self._run_id, value, f"{_accepted(key)}/step-{step}.txt")
            else:
                metrics.append(Metric(_accepted(key), value, now, step))
        self._client.log_batch(self._run_id, metrics)

    def _close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run_id, outcome.upper())
