"""The Estimator class."""

from collections.abc import Iterator, Sequence

from fepipe._core import checks
from fepipe._core.forwarded import Forwarded
from fepipe._core.hooks import EXTRA_TRACES, own_steps
from fepipe._core.keys import Names, parse_keys, require_known_ds_ids, to_list
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._estimator._by_steps import require_an_end, require_run_by_steps
from fepipe._estimator._loop import Loop, explaining_failures
from fepipe._estimator._predict import predict
from fepipe._estimator._replicated._choice import choose_strategy
from fepipe._estimator._summary import Summary
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace, declared_traces
from fepipe._estimator._trained import load_trained
from fepipe._estimator._truths import look_ahead
from fepipe._estimator._warmup import warm_up, warn_of_unread_keys
from fepipe._network._network import Network
from fepipe._network._runner import NetworkRunner, require_usable_optimizers
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import built
from fepipe.errors import ConfigError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.schedule import Scheduler, _items_ever


class Estimator:
    """The training loop: it runs a Network on a Pipeline's batches, and tells the Traces.

    Losses and `monitor_names` are logged: the batch's value in training, and otherwise the mean over all samples, also
    as `key|name` for each named dataset. A terminal gets a progress bar, and a file gets plain lines. A key that is
    written and never read gives a warning.

    A run fails as soon as its loss shows that the weights are no longer finite: at that step on a CPU, and at the next
    logging step on a GPU or with several ranks, so that no other step waits. The weights themselves are checked after
    each epoch, and at logging steps that are 100 or more apart. A NaN eval loss fails the run at once.

    With `max_steps` or `eval_every`, a step is an optimizer update, however many batches are accumulated into it.
    Otherwise a step is a batch. In a run by updates:

    - `global_step`, `log_steps`, schedules, savers and the history all count updates, and `patience` counts
      evaluations. A step's logged loss is the mean over its batches.
    - An evaluation comes between two training batches, and leaves training's data, random numbers and metrics as they
      were. A Trace of your own that reports on whole epochs in both modes would mix them, so make one for each mode.
    - A RestoreWizard saves after each evaluation. With a larger `max_steps`, a finished run continues.

    Args:
        epochs: how many epochs `fit` runs.
        train_steps_per_epoch: cut each training dataset's epoch short, or go round it again, to this many batches.
        eval_steps_per_epoch: cut each evaluation dataset's pass short to this many batches. It never goes round again.
        traces: Traces and Schedulers of them.
        log_steps: print at the first training step and at each multiple. 0 prints only once an epoch; None never.
        eval_log_steps: the eval steps that print their progress. By default: the first, each third, and the last.
        monitor_names: keys to log beside the losses: the batch's value in training, and otherwise the mean.
        max_steps: end after this many optimizer updates, or after `epochs` if that comes first. The last is evaluated.
        eval_every: evaluate after every n-th update instead of after each epoch.
    """

    monitor_names = Forwarded[set[str]]("system")

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        epochs: int | None = None,
        train_steps_per_epoch: int | None = None,
        eval_steps_per_epoch: int | None = None,
        traces: object = None,
        log_steps: int | None = 100,
        eval_log_steps: Sequence[int] = (),
        monitor_names: Names = None,
        *,
        max_steps: int | None = None,
        eval_every: int | None = None,
    ) -> None:
        if epochs is None and max_steps is None:
            raise ConfigError("Say how long to train, with epochs or max_steps.")
        for name, given, kind in (("pipeline", pipeline, Pipeline), ("network", network, Network)):
            if not isinstance(given, kind):
                raise ConfigError(f"{name} must be a fepipe.{kind.__name__}, but is {type(given).__name__}.")
        self.system = System(
            pipeline,
            network,
            declared_traces(traces),
            _optional("epochs", epochs, 1),
            _optional("train_steps_per_epoch", train_steps_per_epoch, 1),
            _optional("eval_steps_per_epoch", eval_steps_per_epoch, 1),
            _optional("log_steps", log_steps, 0),
            [checks.whole_number("Each of eval_log_steps", step, -1) for step in to_list(eval_log_steps)],
            _optional("max_steps", max_steps, 1),
            _optional("eval_every", eval_every, 1),
        )
        # Calls of `predict` share their graphs, until a `fit` or `test` comes between.
        self._predictor = NetworkRunner(network)
        self.monitor_names = set(parse_keys(monitor_names))
        self._require_known_ds_ids()

    @property
    def pipeline(self) -> Pipeline:
        """The Pipeline that it was given."""
        return self.system.pipeline

    @property
    def network(self) -> Network:
        """The Network that it was given."""
        return self.system.network

    @property
    def traces(self) -> list[Trace | Scheduler[Trace]]:
        """The Traces and their Schedulers. Change the list, or set it, between runs."""
        return self.system.traces

    @traces.setter
    def traces(self, traces: object) -> None:
        self.system.traces = declared_traces(traces)

    def fit(self, summary: str | None = None, warmup: bool = True, eager: bool = False) -> Summary | None:
        """Train, and evaluate after each epoch.

        A second call restarts the counters and shuffles anew, and continues from the present weights and optimizer.

        Args:
            summary: a name for the run. With one, the run's Summary is returned.
            warmup: first try one batch of every mode, dataset and scheduled change, to find wrong keys and shapes.
                It changes nothing, and fires no Trace. It briefly holds a copy of all the weights, frozen ones too.
            eager: on TensorFlow, run op by op instead of as a graph, so that `print` and a debugger work.
        """
        with own_steps(self):
            return self._fit(summary, warmup, eager)

    def _fit(self, summary: str | None, warmup: bool, eager: bool) -> Summary | None:
        system = self.system
        epochs = system.foreseen_epochs
        modes = [mode for mode in ("train", "eval") if any(self.pipeline.get_ds_ids(epoch, mode) for epoch in epochs)]
        if not modes:
            raise ConfigError("fit needs train_data or eval_data in some epoch. With test_data alone, call test().")
        self._prepare()
        require_usable_optimizers(self.network)
        if system.is_by_steps:
            require_run_by_steps(system, modes)
        require_an_end(system)
        system.begin_fit(summary)
        if checks.flag("warmup", warmup):
            with explaining_failures([*_items_ever(system.traces), *system.automatic_traces]):
                warm_up(system, system.monitored_keys(), modes, epochs)
        warn_of_unread_keys(system, system.monitored_keys())
        try:
            Loop(system, checks.flag("eager", eager)).run()
        finally:
            for model in self.network.models:
                built(model).trained |= bool(system.global_step)
        return system.summary if system.summary else None

    def test(self, summary: str | None = None, eager: bool = False, *, restore: bool | None = None) -> Summary | None:
        """Go once through the test data, as the epoch that `fit` ended on. The results join `fit`'s Summary.

        Before any `fit`, it loads the weights and the state of ops from a RestoreWizard's folder: those that the run
        ended with, or else the latest checkpoint's. It writes nothing there, so the run may still be going.

        - A model that is as `build` made it, or has the weights that the run began with, gets the saved weights.
        - A model that has been through `fit`, or has other weights from `load_model` or `weights_path`, keeps them.
        - For a model that was changed in any other way, an error asks for `restore`.
        - With no checkpoint, an untrained model raises an error if its saver has left a file. Load that file.

        Args:
            restore: True or False overrides these rules. Pass False if `model_fn` itself loads the weights to test.
        """
        system = self.system
        self._prepare()
        load_trained(system, restore, same_data=True)
        epoch = system.latest_epoch
        if not self.pipeline.get_ds_ids(epoch, "test"):
            raise ConfigError(f"test needs test_data, and the Pipeline has none in epoch {epoch}.")
        with preserved(OpStates(ops_in(self.pipeline.ops))):
            look_ahead(system, "test", epoch)
        system.begin_call(("test",), range(epoch, epoch + 1))
        system.summary.name = summary or system.summary.name
        system.summary.history.pop("test", None)
        Loop(system, checks.flag("eager", eager)).run()
        return system.summary if system.summary else None

    def predict(
        self,
        data: object,
        *,
        outputs: Names = None,
        batch_size: int | None = None,
        ds_id: str = "",
        eager: bool = False,
        restore: bool | None = None,
    ) -> Iterator[Keys]:
        """Run the Pipeline's and the Network's ops in "infer" mode, and yield NumPy batches in the data's order.

        Batches are made as they are asked for, with no gradients, and no Trace runs. Give ops that need labels
        `mode="!infer"`.

        Args:
            data: anything that a Pipeline takes as a dataset, or a dict of columns.
            outputs: the keys to yield. By default, the batch's own and all that the Network writes. The key
                "sample_index" holds each row's place in the data.
            batch_size: overrides the Pipeline's. Where that takes ready batches from loaders, the default is 32.
            ds_id: also run the ops that are meant for this named dataset.
            restore: as for `test`.
        """
        if data is None:
            raise ConfigError("predict needs data: a dataset, a DataFrame, a loader, or a dict of columns.")
        load_trained(self.system, restore, same_data=False)
        size = _optional("batch_size", batch_size, 1)
        return predict(self.system, data, parse_keys(outputs) or None, size, ds_id, eager, self._predictor)

    def _prepare(self) -> None:
        if self.system.is_running:
            raise ConfigError("This Estimator is already running. Inside a Trace, use network.transform instead.")
        self.traces = self.traces
        self.system.automatic_traces = [trace for make in EXTRA_TRACES for trace in make()]
        self._require_known_ds_ids()
        self.system.strategy = choose_strategy(self.system)
        self._predictor = NetworkRunner(self.network)

    def _require_known_ds_ids(self) -> None:
        declared = _items_ever([*self.network.ops, *self.network.postprocessing, *self.network.slicers, *self.traces])
        require_known_ds_ids(declared, self.pipeline.opener.ds_ids())


def _optional(name: str, value: int | None, minimum: int) -> int | None:
    return None if value is None else checks.whole_number(name, value, minimum)
