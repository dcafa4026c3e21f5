"""The Pipeline class."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from fepipe._core import checks, seeds
from fepipe._core.forwarded import Forwarded
from fepipe._core.generators import RandomGenerators
from fepipe._core.keys import Names, parse_keys
from fepipe._core.seeds import SampleRef
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._pipeline import _benchmark, _explaining, _scan
from fepipe._pipeline._batching import run_one
from fepipe._pipeline._executors import Executors
from fepipe._pipeline._failures import Failure
from fepipe._pipeline._inspection import Inspection, Inspector
from fepipe._pipeline._loader import Loader
from fepipe._pipeline._opening import Opener
from fepipe._pipeline._passes import SamplePass
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import named_sources
from fepipe._pipeline._work import Job
from fepipe.backends._conversion import TARGET_TYPES, to_tensor
from fepipe.errors import ConfigError
from fepipe.ops._runner import declared_ops
from fepipe.ops.numpyop._base import NumpyOp, require_sample
from fepipe.ops.numpyop._fusion import fuse_always, fuse_when_it_pays
from fepipe.ops.numpyop._rows import FilteredData, Rows

_FUSERS = {None: fuse_when_it_pays, True: fuse_always, False: None}


class Pipeline:
    """Datasets, and the NumpyOps that turn their samples into batches.

    To see what it makes, call `get_results`, `transform` or `inspect`. `scan` checks all the data, and `benchmark` and
    `explain` show where the time goes. None of these changes what a later run gets.

    Args:
        train_data: a dataset (anything with `__len__` and `__getitem__` whose items are dicts), a DataFrame, an
            IterableDataset, a loader of ready batches, or a Scheduler of these. An item that is a list of dicts is one
            batch, whatever `batch_size` says. The datasets of a dict run one after another, and ops choose among them
            with `ds_id`. A dataset's `set_epoch` is called before each training epoch, counting from 0, and a Keras
            `PyDataset` gets its `on_epoch_begin` and `on_epoch_end`.
        eval_data: the same, for evaluation after each epoch.
        test_data: the same, for `Estimator.test`.
        batch_size: a number or a Scheduler. With None, the dataset's items are taken to be batches already.
        ops: NumpyOps and Schedulers of them. They cannot run on a loader's batches.
        num_process: 0 runs everything in the calling thread, where `print` and `breakpoint()` work. N uses N worker
            processes. None runs built-in ops on threads, and your own code in the calling thread until it proves slow
            enough for workers. All give bit-identical batches.
        seed: the random seed of the order and of every op. It defaults to that of `enable_deterministic`, or else is
            chosen at random.
        keys: names for the values of a dataset or loader that gives tuples.
        on_error: "raise" stops at a sample that fails, and names the op, its line, the sample and its files. "skip"
            drops the sample, and lists it in a warning and in `skipped`. A mistake such as a wrong key always stops.
        max_errors: the most samples to skip in one epoch. The default is a quarter of them, from 10 to 1,000.
        fuse: True always fuses neighbouring ops, False never does, and None does once a job is large enough to pay
            for loading the kernel. The values are the same.
        reuse_buffers: False gives every batch fresh memory. A batch that you keep never changes, either way.
        worker_timeout: the seconds that a worker may spend on one op for one sample, or None for no limit. Past
            it, the error shows the sample and the worker's stack.

    ## Loaders

    A DataLoader, a `tf.data.Dataset` or any iterable of batches gives the batches that it gives in a plain loop.

    - `set_epoch` of the loader, its samplers and its datasets is called before each round of training.
      `persistent_workers` are restarted in each epoch if the dataset has it, since the call would not reach them.
    - The global generators, which `shuffle=True` uses, follow `seed`. A generator that the loader holds runs on from
      epoch to epoch, and is saved in checkpoints. `tf.data` keeps its own randomness.
    - With `train_steps_per_epoch`, a loader with a sampler starts afresh in each epoch. Any other, or one over a
      stream, continues where the last epoch ended.
    - In a mean, a batch counts by its number of samples. A DataLoader's `batch_size` tells that. For other loaders it
      is the length that most of the batch's values have.

    ## Evaluation sees each sample once

    | Setting | In training | In eval, test and `predict` |
    |---|---|---|
    | a filter with `replacement=True` | takes further samples | gives fewer |
    | `WeightedDataset`, `MixedDataset`, `InterleaveDataset`, `BatchDataset` | may repeat or leave out | each once |
    | `Batch(drop_last=True)` | drops a short batch | keeps it |
    | steps per epoch, `ExtendDataset` | cut the epoch short, or go round again | only cut it short |
    | a `DistributedSampler` in several processes | repeats samples to fill up | the repeats are left out |

    A DataLoader's own `drop_last=True` holds in every mode, and a warning counts the samples that go unscored.

    ## Workers

    Workers need Linux or macOS. They are fresh interpreters that need no `__main__` guard and no room in `/dev/shm`.
    They end with `close()`, with the Pipeline, after an error, or when the parent is killed.

    - A worker that dies is replaced, and its samples are made again. A sample that keeps killing workers fails.
    - Ops and datasets must pickle, as lambdas and local classes do. Open a lock, file or connection on first use, and
      leave it out in `__getstate__`.
    - Each worker changes its own copy of an op. With `num_process=None`, an op that is seen to change itself stays in
      the calling thread, with a warning.
    - Generators, streams, and any dataset before a `Cache`, are read in the calling thread. Put slow loading in an op.
    - Leaving a loop early loses the samples that were fetched ahead from a generator. Use `steps_per_epoch` instead.
    """

    data = Forwarded[dict[str, dict[str, Any]]]("opener")
    batch_size = Forwarded[Any]("opener")
    ops = Forwarded[list[Any]]("opener")
    num_process = Forwarded[int | None]("opener")

    def __init__(
        self,
        train_data: object = None,
        eval_data: object = None,
        test_data: object = None,
        batch_size: object = None,
        ops: object = None,
        num_process: int | None = None,
        *,
        seed: int | None = None,
        keys: Names = None,
        on_error: str = "raise",
        max_errors: int | None = None,
        fuse: bool | None = None,
        reuse_buffers: bool = True,
        worker_timeout: float | None = 300.0,
    ) -> None:
        given = {"train": train_data, "eval": eval_data, "test": test_data}
        data = {mode: named_sources(f"{mode}_data", source) for mode, source in given.items()}
        names = None if keys is None else parse_keys(keys)
        if names and len(set(names)) < len(names):
            raise ConfigError(f"keys must give each value a name of its own, but is {keys!r}.")
        timeout = None if worker_timeout is None else checks.number("worker_timeout", worker_timeout, 0.01)
        self.opener = Opener(
            data={mode: named for mode, named in data.items() if named},
            batch_size=batch_size,
            ops=declared_ops(ops, NumpyOp, "a Pipeline", "Move it to the Network, or take it from fepipe.ops.numpyop."),
            num_process=None if num_process is None else checks.whole_number("num_process", num_process, 0),
            fixed_seed=seeds.deterministic_seed() if seed is None else checks.whole_number("seed", seed, 0),
            keys=names,
            skips_errors=checks.one_of("on_error", on_error, ("raise", "skip")) == "skip",
            max_errors=None if max_errors is None else checks.whole_number("max_errors", max_errors, 0),
            fuser=_FUSERS[checks.one_of("fuse", fuse, _FUSERS)],
            executors=Executors(timeout, reuse_buffers),
        )
        self.opener.validate()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), opener=copy.copy(self.opener))
        return twin

    @property
    def seed(self) -> int:
        """The random seed of the order of the data and of every op."""
        return self.opener.seed

    def get_modes(self, epoch: int | None = None) -> set[str]:
        """Return the modes that have data in this epoch, or in any."""
        return self.opener.get_modes(epoch)

    def get_ds_ids(self, epoch: int, mode: str) -> list[str]:
        """Return the names of the mode's datasets in this epoch. An unnamed one is ""."""
        return self.opener.get_ds_ids(epoch, mode)

    def close(self) -> None:
        """End the workers and threads now. They start again when needed, and end by themselves with the Pipeline."""
        self.opener.executors.close()

    @property
    def skipped(self) -> list[Failure]:
        """The samples that `on_error="skip"` has dropped so far, each once, with `.sample`, `.op` and `.error`."""
        return list(self.opener.skipped.values())

    def __call__(
        self,
        mode: str,
        epoch: int = 1,
        ds_id: str = "",
        shuffle: bool | None = None,
        steps_per_epoch: int | None = None,
        output_keys: Names = None,
    ) -> Loader:
        """Open one epoch of batches: `with pipeline("train") as loader: for batch in loader: ...`.

        Args:
            ds_id: one of the named datasets. By default, all of them follow one another.
            shuffle: by default, only the training data is shuffled.
            steps_per_epoch: cut the epoch short, or in training go round the data again, to give this many batches.
            output_keys: keep only these keys.
        """
        steps = None if steps_per_epoch is None else checks.whole_number("steps_per_epoch", steps_per_epoch)
        checks.one_of("shuffle", shuffle, (None, True, False))
        keep = parse_keys(output_keys) or None
        request = Request(mode, epoch, shuffle=shuffle, steps=steps, keep=keep, required=keep or ())
        names = self.opener.selected(mode, epoch, ds_id)
        return Loader([self.opener.open(replace(request, ds_id=name)) for name in names], self.close)

    def get_results(
        self, mode: str = "train", epoch: int = 1, ds_id: str = "", num_steps: int = 1, shuffle: bool = False
    ) -> Any:
        """Return the first batches, as NumPy arrays: one dict if there is one batch, and otherwise a list."""
        steps = checks.whole_number("num_steps", num_steps)
        checks.one_of("shuffle", shuffle, (None, True, False))
        batches: list[Keys] = []
        for name in self.opener.selected(mode, epoch, ds_id):
            if len(batches) < steps:
                request = Request(mode, epoch, name, shuffle=shuffle, limit=steps - len(batches))
                with self.opener.peek(request) as iterator:
                    batches += [batch.data for batch in iterator]
        return batches[0] if len(batches) == 1 else batches

    def transform(
        self,
        data: Mapping[str, object],
        mode: str,
        epoch: int = 1,
        ds_id: str = "",
        target_type: str = "np",
        *,
        seed: int | None = None,
    ) -> Any:
        """Run the ops on one sample, in the calling thread, and return it as a batch of one.

        Args:
            data: the sample. It is left as it is.
            target_type: "np", "torch", or "tensorflow" ("tf" for short).
            seed: makes the random choices repeat. Without it, they differ in each call.

        Returns:
            A dict in which every value has a leading axis of 1, or FilteredData if an op dropped the sample.
        """
        checks.one_of("target_type", target_type, TARGET_TYPES)
        batch = run_one(self.opener.bare_plan(mode, epoch, ds_id), Rows.of(require_sample(data), seeds.loose_key(seed)))
        return batch if isinstance(batch, FilteredData) or target_type == "np" else to_tensor(batch, target_type)

    def inspect(
        self,
        sample: Mapping[str, object] | int | SampleRef = 0,
        mode: str = "train",
        epoch: int = 1,
        ds_id: str = "",
        *,
        seed: int | None = None,
        verbose: bool = True,
    ) -> Inspection:
        """Print each key's shape, dtype and range after every op. `.show()` on the result draws the images.

        Args:
            sample: a dict, an index into the mode's dataset, or a SampleRef, which replays a sample as a run made it.
            seed: makes the random choices for a dict repeat.
            verbose: print the table, also when an op fails.
        """
        checks.flag("verbose", verbose)
        inspector = Inspector()
        if isinstance(sample, Integral):
            sample = SampleRef(mode, self.opener.first_label(mode, epoch, ds_id), 0, epoch, int(sample), int(sample))
        if isinstance(sample, SampleRef):
            plan, rows = self.opener.revisit(sample)
        else:
            plan = self.opener.bare_plan(mode, epoch, ds_id)
            rows = Rows.of(require_sample(sample), seeds.loose_key(seed))
        inspector.record("input", rows, [])
        try:
            run_one(plan, rows, inspector)
        finally:
            if verbose:
                print(inspector.inspection)
        return inspector.inspection

    def scan(self, mode: Names = None, epoch: int = 1, *, verbose: bool = True) -> _scan.ScanReport:
        """Run every sample through the ops once, and report failures, NaNs, odd shapes and class counts.

        Args:
            mode: the modes to go through; by default all that have data.
            verbose: show a progress bar and print the report.
        """
        checks.flag("verbose", verbose)
        found = []
        for each in parse_keys(mode) or [each for each in self.data if each in self.get_modes(epoch)] or ["train"]:
            for name in self.opener.selected(each, epoch, ""):
                request = Request(each, epoch, name, shuffle=False, peek=True, skip_errors=True)
                # Importing Rich, for the progress bar, draws from `random`.
                with self.opener.peeking(request), preserved(RandomGenerators()):
                    source = self.opener.open(request)
                    found += [_scan.scan(inner, verbose) for inner in source.source_passes()]
        report = _scan.ScanReport(found)
        if verbose:
            print(report)
        return report

    def benchmark(
        self,
        mode: str = "train",
        epoch: int = 1,
        ds_id: str | None = None,
        num_steps: int = 1000,
        log_interval: int = 100,
        detailed: bool = True,
    ) -> _benchmark.BenchmarkResult:
        """Print and return the speed over up to `num_steps` batches, and with `detailed` each op's share of time."""
        limit = checks.whole_number("num_steps", num_steps)
        checks.whole_number("log_interval", log_interval or 0, 0)
        checks.flag("detailed", detailed)
        totals, unfused = [], []
        with ExitStack() as stack:
            for name in self.opener.selected(mode, epoch, ds_id or ""):
                request = Request(mode, epoch, name, limit=limit, peek=True)
                stack.enter_context(self.opener.peeking(request))
                label = f"mode: {mode}; ds_id: {name}" if name else f"mode: {mode}"
                totals.append(_benchmark.time_pass(self.opener.open(request), label, log_interval))
                if detailed:
                    unfused.append(self.opener.open(replace(request, limit=min(limit, 100), plain=True, quiet=True)))
            steps, samples, seconds = zip(*totals, strict=True)
            result = _benchmark.BenchmarkResult(sum(steps), sum(samples), sum(seconds), _benchmark.op_times(unfused))
        print(result)
        return result

    def explain(self, mode: str = "train", epoch: int = 1, ds_id: str = "", *, verbose: bool = True) -> str:
        """Print and return which ops are fused, where each part runs, and why."""
        checks.flag("verbose", verbose)
        if self.data:
            names = self.opener.selected(mode, epoch, ds_id)
            sections = [text for name in names for text in self._explain_data(Request(mode, epoch, name, peek=True))]
        else:
            plan = self.opener.bare_plan(mode, epoch, ds_id)
            sections = [self._explain_job(plan, Job(plan.recipe, None, None, False, self.opener.fuser), epoch, ds_id)]
        if verbose:
            print("\n\n".join(sections))
        return "\n\n".join(sections)

    def _explain_data(self, request: Request) -> Iterator[str]:
        with self.opener.peeking(request):
            opened = self.opener.open(request)
        for source in opened.source_passes():
            if isinstance(source, SamplePass):
                yield self._explain_job(source.plan, source.reader.job, request.epoch, source.order.ds_id)
            else:
                yield f"{request.mode} {request.ds_id}".strip() + ": a loader's ready batches bypass the ops."

    def _explain_job(self, plan: Plan, job: Job, epoch: int, ds_id: str) -> str:
        executors = self.opener.executors
        record = executors.record((plan.mode, ds_id), job)
        text = _explaining.explain(plan, job, self.num_process, executors.helpers, record)
        return f"{plan.mode} {ds_id}".strip() + f", epoch {epoch}:\n{text}"
