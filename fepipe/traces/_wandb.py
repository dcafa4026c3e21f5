"""The log as a run of Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from fepipe._core.keys import Names
from fepipe.errors import ConfigError
from fepipe.traces._tracker import Outcome, Row, Tracker

# The client's own step must rise with each row, and a resumed run goes back to its checkpoint.
_STEP = "global_step"
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
_OWN_OPTIONS = ("project", "name", "config", "id", "resume", "reinit")


class WandB(Tracker):
    """Send the log and the run's settings to Weights & Biases. It needs the extra `wandb`.

    It sends the same as the Trace MLflow, and resumes in the same way. These things differ:

    - Names stay as they are, and are plotted over "global_step". Text and arrays of over 100 numbers are sent as text.
    - The run's exit code is 1 after an error, and 255 after Ctrl-C or a handled SIGTERM.
    - Offline, each call leaves a folder of its own under the same run id, for `wandb sync`.
    - The client reports errors to its makers unless you set `WANDB_ERROR_REPORTING=false`.

    Args:
        project: by default the client's own, as from WANDB_PROJECT.
        name: the run's name. By default, the one given to `fit`.
        config: further settings to record.
        options: further arguments for `wandb.init`, such as `{"entity": "team", "mode": "offline"}`.
        monitor_names: send only these keys.

    Attributes:
        run: the client's latest Run, through which another Trace can log pictures, or None.
    """

    _LIBRARY = "wandb"

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        config: Mapping[str, object] | None = None,
        options: Mapping[str, object] | None = None,
        monitor_names: Names = None,
        mode: Names = None,
    ) -> None:
        if mode in ("online", "offline", "disabled"):
            raise ConfigError(
                f"mode says where a Trace runs. For the client's mode, pass options={{'mode': {mode!r}}}."
            )
        super().__init__(name, config, monitor_names, mode)
        self.project = project
        self.options: dict[str, Any] = dict(options or {})
        if taken := [option for option in _OWN_OPTIONS if option in self.options]:
            raise ConfigError(f"WandB gives wandb.init its {', '.join(taken)} itself. Leave that out of options.")
        self.run: Any = None

    def _open(self, identity: str, name: str | None, settings: Mapping[str, object]) -> None:
        import wandb

        # "create_new" leaves the script's own active run alone.
        self.run = wandb.init(
            project=self.project, name=name, id=identity, resume="allow", reinit="create_new", **self.options
        )
        self._is_open = True
        self.run.config.setdefaults(dict(settings))
        self.run.define_metric("*", step_metric=_STEP)

    def _send(self, row: Row, step: int) -> None:
        self.run.log(row | {_STEP: step})

    def _close(self, outcome: Outcome) -> None:
        self.run.finish(exit_code=_EXIT_CODES[outcome])
