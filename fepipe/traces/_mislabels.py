"""The Trace that looks for wrong labels. It keeps six numbers for each sample, and a user's dataset's file names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import add_context, warn
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.keys import Names, runs_on, title
from fepipe._core.labels import checked_ignore_label
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace
from fepipe._estimator._warmup import distinct_epochs
from fepipe._estimator._wiring import active_traces
from fepipe._network._network import NetworkPlan
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._request import Request
from fepipe.backends import to_number
from fepipe.backends._registry import framework_tensors
from fepipe.debug._labels._margins import ByDataset, Margins, as_state, from_state, pooled, visits_table
from fepipe.debug._labels._ranking import Ranking
from fepipe.display._output import in_notebook
from fepipe.errors import ConfigError, DataError
from fepipe.ops._runner import walk
from fepipe.ops.tensorop import CutMixBatch, MixUpBatch
from fepipe.traces._class_scores import ClassScores
from fepipe.traces._csv_logger import csv_line
from fepipe.traces._metric import ignored_by_losses, said_by_losses
from fepipe.traces._own_files import OwnFiles, make_folder

# Batches wait until there are so many of them, or of their scores: NumPy then pays off, and a GPU is seldom waited for.
_MOST_BATCHES, _MOST_SCORES = 16, 2**21
_COLUMNS = ("ds_id", "index", "file", "row", "given_label", "likely_label", "margin", "visits")


def _kept(data: Data, key: str) -> Any:
    """Copy a value where it is. TensorFlow's tensors cannot change."""
    value = data[key] if key in data.read_written() else data.read_on_device(key)
    if isinstance(value, np.ndarray) or not framework_tensors(value):
        return np.array(value)
    return value.clone() if hasattr(value, "clone") else value


class MislabelTrace(Trace):
    """Rank the training samples by how likely their labels are to be wrong. Training is left as it is.

    At its end `fit` prints the ten most suspect samples, writes the whole ranking to a CSV file, and draws the worst.
    After an error or Ctrl-C nothing is written, and `ranking` has the steps so far.

    A sample's margin is its label's logit less the highest other logit. Its mean over the run is low where the rest of
    the data teaches the model another class (the area under the margin of Pleiss et al., 2020). Hard and ambiguous
    samples rank high too, so read from the top until the labels look right.

    - Named, interleaved, mixed and sharded datasets are ranked together, and several processes pool their samples. A
      resumed run gives the same ranking as an unbroken one. Each call of `fit` starts afresh.
    - A skipped step or a prediction that is not finite does not count. Margins rise during training, so a sample that
      was read only early, as with weighted sampling or short epochs, ranks too high.
    - Each row needs an index. A loader, stream, generator, `BatchDataset` or `Pack` raises an error, and so does a
      Scheduler of several datasets under one name.
    - Each sample needs one fixed label. Soft labels, a label for each token or pixel, and a label that changes raise an
      error. With `MixUpBatch` or `CutMixBatch`, schedule the Trace for epochs that do not mix.

    Args:
        true_key: one label for each sample: a class number, or a row that is one-hot or smoothed.
        pred_key: logits or probabilities, with a column for each class, or one for two classes.
        path: the CSV file that `fit` ends by writing, or None for no file. The grid goes beside it, as a PNG. An
            earlier run's files move into the folder "earlier". Text that a spreadsheet would run as a formula gets a
            leading apostrophe.
        show: how many of the worst samples the grid has. 0 is for no grid.
        class_names: for the file and the pictures: a list by label, or a LabeledDirDataset's `mapping`.
        from_logits: by default as the loss of the same prediction says, or else as its values show.
        ignore_label: samples with this label are not ranked. By default, that of the loss.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        ds_id: Names = None,
        *,
        path: PathLike | None = "mislabels.csv",
        show: int = 24,
        class_names: Sequence[str] | Mapping[str, int] | None = None,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__((true_key, pred_key), None, "train", ds_id)
        self.true_key, self.pred_key = true_key, pred_key
        self.path = None if path is None else path_argument("path", path)
        if self.path is not None and (self.path.suffix.lower() != ".csv" or self.path.is_dir()):
            raise ConfigError(f"path must name a file that ends in .csv, or be None, but is {path!r}.")
        self.show = checks.whole_number("show", show, 0)
        if isinstance(class_names, Mapping) and set(class_names.values()) == set(range(len(class_names))):
            class_names = sorted(class_names, key=class_names.__getitem__)
        if not isinstance(class_names, list | tuple | np.ndarray | None):
            raise ConfigError(f"class_names must be a list in the order of the labels, but is {class_names!r:.60}.")
        self.class_names = None if class_names is None else list(map(str, class_names))
        self.from_logits = None if from_logits is None else checks.flag("from_logits", from_logits)
        self.ignore_label = checked_ignore_label(ignore_label)
        self._files = OwnFiles()
        self._scores: ClassScores | None = None
        # The margins of the epochs that have ended, and those of this one on this rank.
        self._settled: ByDataset = {}
        self._fresh: ByDataset = {}
        self._waiting: list[tuple[str, np.ndarray, Any, Any]] = []
        self._ranking: Ranking | None = None

    @property
    def ranking(self) -> Ranking:
        """The samples of the latest `fit` so far, from most suspect down."""
        if not hasattr(self, "system"):
            raise ConfigError(f"{title(self)} has not run. Add it to an Estimator's traces, and call fit().")
        if self._ranking is None:
            self._score_waiting()
            margins = pooled([self._settled, self._fresh])
            self._ranking = Ranking(self.system.pipeline, margins, self.true_key, self.class_names)
        return self._ranking

    def _reading(self, system: System) -> ClassScores:
        logits, ignored = self.from_logits, self.ignore_label
        return ClassScores(
            self.true_key,
            self.pred_key,
            said_by_losses(self, system, self.pred_key, "from_logits") if logits is None else logits,
            ignored_by_losses(self, system, self.pred_key, self.true_key) if ignored is None else ignored,
            self.class_names,
        )

    def _refuse_mixing(self, plan: NetworkPlan) -> None:
        mixers: dict[str, Any] = {}
        for op in (node.op for node in walk(plan.every_node)):
            earlier = next((mixers[key] for key in op.inputs if key in mixers), None)
            if mixer := (op if isinstance(op, MixUpBatch | CutMixBatch) else earlier):
                mixers |= dict.fromkeys(op.outputs, mixer)
        for key in filter(mixers.__contains__, self.inputs):
            raise ConfigError(
                f"{title(mixers[key])} blends samples into {key!r}, so {title(self)} cannot judge any one label. "
                "Look for wrong labels in a run without it, or schedule the two for different epochs."
            )

    def _require_judgeable(self, system: System) -> None:
        opener = system.pipeline.opener
        seen: dict[str, object] = {}
        for epoch in distinct_epochs(system, "train", system.foreseen_epochs):
            names = opener.get_ds_ids(epoch, "train") if self in active_traces(system, "train", epoch) else []
            for name in (name for name in names if runs_on(self, name)):
                source = opener.source(Request("train", epoch, name))
                data = f"train_data[{name!r}]" if name else "train_data"
                if sources.is_loader(source) or sources.is_sequential(source):
                    raise ConfigError(
                        f"{title(self)} follows samples by their index, and those of {data}, a "
                        f"{type(source).__name__}, have none. Give the Pipeline a dataset with __len__ and "
                        "__getitem__, such as the one inside a DataLoader."
                    )
                if seen.setdefault(name, source) is not source:
                    raise ConfigError(
                        f"{data} is another dataset in epoch {epoch}, where an index means another sample, so "
                        f"{title(self)} would mix them up. Schedule each dataset under a name of its own."
                    )
                self._refuse_mixing(NetworkPlan(system.network, "train", epoch, name))

    def on_warm_up(self, system: System, values: Mapping[str, Any]) -> None:
        self._require_judgeable(system)
        if values.keys() >= set(self.inputs):
            try:
                self._reading(system).read(*(to_number(values[key]) for key in (self.true_key, self.pred_key)))
            except DataError as error:
                add_context(error, f"Raised in {title(self)}.")
                raise

    def on_begin(self, data: Data) -> None:
        self._require_judgeable(self.system)
        self._scores = self._reading(self.system)
        self.load_state_dict({"settled": {}, "fresh": {}})
        if self.path is not None and self.system.rank == 0:
            others = (trace for trace in self.system.traces if isinstance(trace, MislabelTrace) and trace is not self)
            for other in (other for other in others if other.path == self.path):
                raise ConfigError(f"{title(self)} and {title(other)} both write {self.path}. Give each its own path.")
            make_folder(self.path.parent)

    def on_batch_end(self, data: Data) -> None:
        batch: Any = self.system.phase.batch
        if self.system.step_dropped:
            return
        source, positions = batch.source, batch.positions
        has_shared_item = len(positions) > 1 and positions[0] == positions[-1]
        if source.is_unbatched or batch.packed is not None or len(positions) != batch.size or has_shared_item:
            raise ConfigError(
                f"{title(self)} needs each row of a batch to be one item of the dataset, with an index of its own. "
                "Give the Pipeline single samples and a batch_size, and no op that packs or adds rows."
            )
        ds_id, indices = source.order.ds_id, source.order.indices(positions)
        if ds_id not in self._fresh:
            self._fresh[ds_id] = Margins(self.system.epoch_idx)
        if batch.files is not None and not source.reader.is_columnar:
            named = zip(indices.tolist(), batch.files, strict=True)
            self._fresh[ds_id].files.update((index, str(file)) for index, file in named if file)
        y_true, y_pred = _kept(data, self.true_key), _kept(data, self.pred_key)
        self._waiting.append((ds_id, indices, y_true, y_pred))
        self._ranking = None
        # The first batch is read at once, since it may have to show whether the predictions are logits.
        most = min(_MOST_BATCHES, _MOST_SCORES // (batch.size * max(y_pred.shape or [1]) or 1))
        if len(self._waiting) >= most or self.system.batch_idx == 1:
            self._score_waiting()

    def _score_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        groups = defaultdict(list)
        for ds_id, indices, *values in waiting:
            y_true, y_pred = map(to_number, values)
            if y_true.shape[:1] != indices.shape or y_pred.shape[:1] != indices.shape:
                raise DataError(
                    f"{title(self)} needs a row for each of the batch's {len(indices)} samples, but {self.true_key!r} "
                    f"has the shape {y_true.shape} and {self.pred_key!r} {y_pred.shape}."
                )
            groups[ds_id, y_true.shape[1:], y_pred.shape[1:]].append((indices, y_true, y_pred))
        for (ds_id, *_), batches in groups.items():
            indices, y_true, y_pred = map(np.concatenate, zip(*batches, strict=True))
            try:
                scored, labels, logits = self._scores.read(y_true, y_pred)  # type: ignore[union-attr]
            except DataError as error:
                for row in getattr(error, "rows", ())[:1]:
                    add_context(error, f"It is the label of sample {indices[row]}{f' of {ds_id!r}' if ds_id else ''}.")
                raise
            self._fresh[ds_id].add(visits_table(indices[scored], labels, logits))

    def on_epoch_end(self, data: Data) -> None:
        self._score_waiting()
        # The ranks have just pooled what is fresh, so what is settled is the same on all.
        self._settled, self._fresh, self._ranking = pooled([self._settled, self._fresh]), {}, None

    def on_end(self, data: Data) -> None:
        system = self.system
        if system.failure is not None:
            return
        self._score_waiting()
        fresh = map(from_state, system.gather(as_state(self._fresh)))  # The run may have stopped within an epoch.
        self._settled, self._fresh, self._ranking = pooled([self._settled, *fresh]), {}, None
        if not self._settled or system.rank:
            return
        if not len(self.ranking):
            warn(f"{title(self)} has nothing to rank: every label is ignored, or no prediction is finite.")
            return
        if system.verbose:
            print(self.ranking, flush=True)
        if self.path is not None:
            self._write(self.path)
        if self.show and in_notebook():
            self.ranking.show(count=self.show)

    def _write(self, path: Path) -> None:
        ranking = self.ranking
        self._files.begin(self.system)
        with self._files.writing(path), replacing(path) as temporary, temporary.open("wb") as file:
            file.write(csv_line([*_COLUMNS, *(("given_name", "likely_name") if self.class_names else ())]))
            for each in ranking:
                names = map(ranking.name_of, (each.given_label, each.likely_label)) if self.class_names else ()
                file.write(csv_line([*(getattr(each, column) for column in _COLUMNS), *names]))
        if self.system.verbose:
            print(f"Saved {path}", flush=True)
        if self.show:
            with self._files.writing(picture := path.with_suffix(".png")):
                ranking.show(picture, count=self.show, verbose=self.system.verbose)

    def state_dict(self) -> StateDict:
        self._score_waiting()
        logits = self._scores and self._scores.from_logits
        return {"settled": as_state(self._settled), "fresh": as_state(self._fresh), "from_logits": logits}

    def merge_states(self, own: StateDict, states: Sequence[StateDict]) -> StateDict:
        return own | {"fresh": as_state(pooled(from_state(state["fresh"]) for state in states))}

    def load_state_dict(self, state: StateDict) -> None:
        self._settled, self._fresh = from_state(state["settled"]), from_state(state["fresh"])
        self._waiting, self._ranking = [], None
        if self._scores is not None and self._scores.from_logits is None:
            self._scores.from_logits = state.get("from_logits")
