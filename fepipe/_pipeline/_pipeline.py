"""The Pipeline class."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from fepipe._core import checks, seeds
from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.keys import MODES, Names, parse_keys, require_known_ds_ids
from fepipe._core.seeds import SampleRef
from fepipe._pipeline import _scan, _speed
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._batching import run_one
from fepipe._pipeline._caching import CacheView, Shelf, new_shelf
from fepipe._pipeline._executors import Dispatcher, Executors, Record
from fepipe._pipeline._failures import Failure, SkipList
from fepipe._pipeline._feed import Reader
from fepipe._pipeline._inspection import Inspection, Inspector
from fepipe._pipeline._loader import Loader
from fepipe._pipeline._other_passes import InterleavedPass, LoaderPass
from fepipe._pipeline._passes import Pass, SamplePass
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._visits import Delivery, Order
from fepipe._pipeline._work import Job
from fepipe.backends import to_tensor
from fepipe.datasets import ExtendDataset, InterleaveDataset
from fepipe.errors import ConfigError
from fepipe.ops._runner import declared_ops
from fepipe.ops.numpyop._base import NumpyOp, require_sample
from fepipe.ops.numpyop._fusion import fuse_always, fuse_when_it_pays
from fepipe.ops.numpyop._rows import FilteredData, Rows
from fepipe.schedule import _at_epoch, _items_ever

_FUSERS = {None: fuse_when_it_pays, True: fuse_always, False: None}


class Pipeline:
    """Datasets, and the NumpyOps that turn their samples into batches.

    Args:
        train_data: a dataset (anything with `__len__` and `__getitem__`), a DataFrame, a loader of ready batches
            such as a DataLoader or `tf.data.Dataset`, a Scheduler of these, or a dict that names several.
        eval_data: the same, for evaluation after each epoch.
        test_data: the same, for `Estimator.test`.
        batch_size: a number or a Scheduler. With None, the dataset's items are taken to be batches already.
        ops: NumpyOps and Schedulers of them. A loader's batches bypass them.
        num_process: 0 runs everything in the calling thread, where `print` and `breakpoint()` work. N uses N worker
            processes. None picks threads or processes. All give the same batches.
        seed: fixes the order and every random draw. It defaults to that of `enable_deterministic`, or else is chosen.
        keys: names for the values of a dataset or loader that gives tuples.
        on_error: "raise" stops at a sample that fails. "skip" drops it, and lists it in a warning and in `skipped`.
        max_errors: the most samples to skip in one epoch. The default is a quarter of them, from 10 to 1,000.
        fuse: True always fuses neighbouring ops, False never does, and None does once a job is large enough to pay
            for loading the kernel. The values are the same.
        reuse_buffers: False gives every batch fresh memory.
        worker_timeout: the seconds that a worker may spend on one op for one sample, or None for no limit.
    """

    def __init__(
        self,
        train_data: Any = None,
        eval_data: Any = None,
        test_data: Any = None,
        batch_size: Any = None,
        ops: Any = None,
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
        self.data = {
            mode: named for mode, data in given.items() if (named := sources.named_sources(f"{mode}_data", data))
        }
        self.batch_size = batch_size
        self.ops = declared_ops(
            ops, NumpyOp, "a Pipeline", "Move it to the Network, or take it from fepipe.ops.numpyop."
        )
        self.num_process = None if num_process is None else checks.whole_number("num_process", num_process, 0)
        self._seed = seeds.deterministic_seed() if seed is None else checks.whole_number("seed", seed, 0)
        self._seed_was_chosen = False
        self._keys = None if keys is None else parse_keys(keys)
        self._skips_errors = checks.one_of("on_error", on_error, ("raise", "skip")) == "skip"
        self._max_errors = None if max_errors is None else checks.whole_number("max_errors", max_errors, 0)
        self._fuser = _FUSERS[checks.one_of("fuse", fuse, _FUSERS)]
        timeout = None if worker_timeout is None else checks.number("worker_timeout", worker_timeout, 0.01)
        self._executors = Executors(timeout, reuse_buffers)
        self._skipped: dict[tuple[str, str, int], Failure] = {}
        self._shelves: dict[NumpyOp, Shelf] = {}
        self._peeked: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._validate()

    def _validate(self) -> None:
        for size in _items_ever(self.batch_size):
            checks.whole_number("batch_size", size)
        every_source = _items_ever([source for named in self.data.values() for source in named.values()])
        if (
            every_source
            and all(map(sources.is_loader, every_source))
            and (self.ops or self.batch_size or self.num_process)
        ):
            raise ConfigError(
                f"A {type(every_source[0]).__name__} gives ready batches, so ops, batch_size and num_process would "
                "do nothing. Leave them out, or pass the dataset inside it."
            )
        if every_source:
            inner = [name for source in every_source for name in sources.member_names(source)]
            require_known_ds_ids(_items_ever(self.ops), [*self._ds_ids(), *inner])
        sources.require_equal_labels(
            {
                f"{mode}_data" + f"[{name!r}]" * bool(name): s
                for mode, named in self.data.items()
                for name, s in named.items()
            }
        )

    @property
    def seed(self) -> int:
        """The seed behind the order of the data and every draw."""
        if self._seed is None:
            self._seed = seeds.deterministic_seed()
        if self._seed is None:
            self._seed, self._seed_was_chosen = seeds.fresh_seed(), True
        return self._seed

    @property
    def skipped(self) -> list[Failure]:
        """The samples that `on_error="skip"` has dropped so far, each once, with `.sample`, `.op` and `.error`."""
        return list(self._skipped.values())

    def get_modes(self, epoch: int | None = None) -> set[str]:
        """Return the modes that have data in this epoch, or in any."""
        return {mode for mode in self.data if epoch is None or self.get_ds_ids(epoch, mode)}

    def get_ds_ids(self, epoch: int, mode: str) -> list[str]:
        """Return the names of the mode's datasets in this epoch. An unnamed one is ""."""
        return [name for name, source in self.data.get(mode, {}).items() if _at_epoch(source, epoch) is not None]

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
            steps_per_epoch: cut the epoch short, or go round the data again, to give this many batches.
            output_keys: keep only these keys.
        """
        steps = None if steps_per_epoch is None else checks.whole_number("steps_per_epoch", steps_per_epoch)
        keep = parse_keys(output_keys) or None
        request = Request(mode, epoch, shuffle=shuffle, steps=steps, keep=keep, required=keep or ())
        return Loader(self._open_all(request, ds_id), self.close)

    def get_results(
        self, mode: str = "train", epoch: int = 1, ds_id: str = "", num_steps: int = 1, shuffle: bool = False
    ) -> Any:
        """Return the first batches, as NumPy arrays: one dict if there is one batch, and otherwise a list."""
        steps = checks.whole_number("num_steps", num_steps)
        batches: list[dict[str, Any]] = []
        for name in self._selected(mode, epoch, ds_id):
            if len(batches) < steps:
                with self._peek(Request(mode, epoch, name, shuffle=shuffle, limit=steps - len(batches))) as deliveries:
                    batches += [delivery.data for delivery in deliveries]
        return batches[0] if len(batches) == 1 else batches

    def transform(
        self,
        data: Mapping[str, Any],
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
            target_type: "np", "torch" or "tf".
            seed: makes the random draws repeat. Without it, each call draws afresh.

        Returns:
            A dict in which every value has a leading axis of 1, or FilteredData if an op dropped the sample.
        """
        checks.one_of("target_type", target_type, ("np", "torch", "tf"))
        batch = run_one(self._bare_plan(mode, epoch, ds_id), Rows.of(require_sample(data), seeds.loose_stream(seed)))
        return batch if isinstance(batch, FilteredData) or target_type == "np" else to_tensor(batch, target_type)

    def inspect(
        self,
        sample: Mapping[str, Any] | int | SampleRef = 0,
        mode: str = "train",
        epoch: int = 1,
        ds_id: str = "",
        *,
        seed: int | None = None,
        verbose: bool = True,
    ) -> Inspection:
        """Print each key's shape, dtype and range after every op. `.show()` on the result draws the images.

        Args:
            sample: a dict, an index into the mode's dataset, or a SampleRef, which repeats that visit's very draws.
            seed: makes the draws for a dict repeat.
            verbose: print the table, also when an op fails.
        """
        inspector = Inspector()
        if isinstance(sample, Integral):
            name = self._selected(mode, epoch, ds_id)[0]
            sample = SampleRef(mode, name, 0, epoch, int(sample), int(sample))
        if isinstance(sample, SampleRef):
            plan, rows = self._revisit(sample)
        else:
            plan, rows = self._bare_plan(mode, epoch, ds_id), Rows.of(require_sample(sample), seeds.loose_stream(seed))
        inspector.record("input", rows, [])
        try:
            run_one(plan, rows, inspector)
        finally:
            if verbose:
                print(inspector.inspection)
        return inspector.inspection

    def scan(self, mode: Names = None, epoch: int = 1, *, verbose: bool = True) -> _scan.ScanReport:
        """Run every sample through the ops once, and report failures, non-finite values, odd forms and class counts.

        Args:
            mode: the modes to go through; by default all that have data.
            verbose: show a progress bar and print the report.
        """
        found = []
        for each in parse_keys(mode) or [each for each in self.data if each in self.get_modes(epoch)] or ["train"]:
            for name in self._selected(each, epoch, ""):
                request = Request(each, epoch, name, shuffle=False, peek=True, skip_errors=True)
                with self._looking(request):
                    source = self._open(request)
                    found += [_scan.scan(inner, verbose) for inner in getattr(source, "passes", [source])]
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
    ) -> _speed.BenchmarkResult:
        """Print and return the rate over up to `num_steps` batches, and with `detailed` each op's share of the time."""
        limit, totals, unfused = checks.whole_number("num_steps", num_steps), [], []
        with ExitStack() as stack:
            for name in self._selected(mode, epoch, ds_id or ""):
                request = Request(mode, epoch, name, limit=limit, peek=True)
                stack.enter_context(self._looking(request))
                label = f"mode: {mode}" + f"; ds_id: {name}" * bool(name)
                totals.append(_speed.time_pass(self._open(request), label, log_interval))
                if detailed:
                    unfused.append(self._open(Request(mode, epoch, name, limit=min(limit, 100), peek=True, plain=True)))
            steps, samples, seconds = zip(*totals, strict=True)
            result = _speed.BenchmarkResult(sum(steps), sum(samples), sum(seconds), _speed.op_times(unfused))
        print(result)
        return result

    def explain(self, mode: str = "train", epoch: int = 1, ds_id: str = "", *, verbose: bool = True) -> str:
        """Print and return which ops are fused, where each part runs, and why."""
        sections = []
        for name in self._selected(mode, epoch, ds_id) if self.data else [ds_id]:
            opened = self._open(Request(mode, epoch, name)) if self.data else None
            for source in getattr(opened, "passes", [opened]):
                if isinstance(source, LoaderPass):
                    sections.append(f"{mode} {name}".strip() + ": a loader's ready batches bypass the ops.")
                    continue
                plan = self._bare_plan(mode, epoch, name) if source is None else source.plan
                job = Job(plan.recipe, None, None, False, self._fuser) if source is None else source.reader.job
                label = name if source is None else source.order.ds_id
                record = self._executors.records.get((mode, label), Record())
                text = _speed.explain(plan, job, self.num_process, self._executors.helpers, record)
                sections.append(f"{mode} {label}".strip() + f", epoch {epoch}:\n{text}")
        if verbose:
            print("\n\n".join(sections))
        return "\n\n".join(sections)

    def close(self) -> None:
        """End the workers and threads now. They start again when needed, and end by themselves with the Pipeline."""
        self._executors.close()

    def _ds_ids(self) -> list[str]:
        return [name for named in self.data.values() for name in named]

    def _selected(self, mode: str, epoch: int, ds_id: str) -> list[str]:
        names = self.get_ds_ids(checks.whole_number("epoch", epoch), checks.one_of("mode", mode, MODES))
        if not names:
            raise ConfigError(
                f"This Pipeline has no {mode} data{f' in epoch {epoch}' if mode in self.data else ''}. "
                f"Modes with data: {quoted(self.get_modes(epoch))}."
            )
        if ds_id and ds_id not in names:
            known = [name for name in names if name]
            raise ConfigError(
                f"There is no {mode} dataset with ds_id={ds_id!r}. Named ones: {quoted(known)}."
                f"{did_you_mean(ds_id, known)}"
            )
        return [ds_id] if ds_id else names

    def _bare_plan(self, mode: str, epoch: int, ds_id: str) -> Plan:
        checks.one_of("mode", mode, MODES)
        inner = [
            n
            for named in self.data.values()
            for s in _items_ever(list(named.values()))
            for n in sources.member_names(s)
        ]
        known = [name for name in (*self._ds_ids(), *inner) if name]
        if ds_id and self.data and ds_id not in known:
            raise ConfigError(
                f"There is no ds_id={ds_id!r}. Named datasets: {quoted(known)}.{did_you_mean(ds_id, known)}"
            )
        only = list(self.data.get(mode, ()))
        return Plan(
            self.ops, 1, mode, checks.whole_number("epoch", epoch), [ds_id or (only[0] if len(only) == 1 else "")]
        )

    def _source(self, request: Request) -> Any:
        return _at_epoch(self.data[request.mode][request.ds_id], request.epoch)

    def _open_all(self, request: Request, ds_id: str) -> list[Pass]:
        return [self._open(replace(request, ds_id=name)) for name in self._selected(request.mode, request.epoch, ds_id)]

    def _open(self, request: Request) -> Pass:
        source = self._source(request)
        if sources.is_loader(source):
            order = Order(self.seed, request.mode, request.ds_id, request.fit, request.epoch, 2**62, False)
            return LoaderPass(source, order, self._keys, request, self._peeked[id(source)])
        if not isinstance(source, InterleaveDataset):
            return self._open_samples(request, source, request.ds_id, [request.ds_id])
        turns = Counter(source.pattern[step % len(source.pattern)] for step in range(request.steps or 0))
        passes = [
            self._open_samples(
                replace(
                    request, steps=turns[number] or None, limit=request.limit and request.limit + len(source.pattern)
                ),
                member,
                sources.member_id(request.ds_id, name, number),
                [request.ds_id, name],
            )
            for number, (member, name) in enumerate(zip(source.datasets, source.names, strict=True))
        ]
        return InterleavedPass(passes, source.pattern, request.steps, request.limit)

    def _open_samples(self, request: Request, dataset: Any, label: str, ds_ids: Sequence[str]) -> SamplePass:
        visits = dataset.spoof_length if isinstance(dataset, ExtendDataset) else None
        dataset = dataset.dataset if isinstance(dataset, ExtendDataset) else dataset
        length = sources.require_samples(f"{request.mode}_data", dataset)
        shuffle = request.mode == "train" if request.shuffle is None else request.shuffle
        order = Order(self.seed, request.mode, label, request.fit, request.epoch, length, shuffle)
        plan = Plan(self.ops, self.batch_size, request.mode, request.epoch, ds_ids, request.keep)
        skips_errors = self._skips_errors or request.skip_errors
        job = Job(plan.recipe, dataset, self._keys, skips_errors, None if request.plain else self._fuser)
        cache = None
        if plan.cached_nodes and not request.uncached:
            cache = CacheView(
                plan, self._shelves.get(plan.cache) or self._shelves.setdefault(plan.cache, new_shelf(plan.cache))
            )
        num_process = 0 if request.plain or request.inline else self.num_process
        dispatch = partial(Dispatcher, self._executors, num_process, (request.mode, label))
        most_errors = min(max(length // 4, 10), 1000) if self._max_errors is None else self._max_errors
        skips = SkipList(most_errors, self._skipped, quiet=request.quiet)
        return SamplePass(plan, Reader(dataset, order, job, cache), dispatch, skips, visits or length, request)

    @contextmanager
    def _looking(self, request: Request) -> Iterator[None]:
        """Put back what is taken from a one-shot source, and leave no worker behind after an error."""
        with sources.peeking(self._source(request)):
            try:
                yield
            except BaseException:
                self.close()
                raise

    @contextmanager
    def _peek(self, request: Request) -> Iterator[Iterator[Delivery]]:
        request = replace(request, peek=True, inline=request.inline or self.num_process is None)
        with self._looking(request), closing(self._open(request).deliveries()) as deliveries:
            yield deliveries

    def _look_through(self, mode: str, epoch: int, ds_id: str) -> Iterator[dict[str, Any]]:
        with self._peek(Request(mode, epoch, self._selected(mode, epoch, ds_id)[0], shuffle=False)) as deliveries:
            yield from (delivery.data for delivery in deliveries)

    def _revisit(self, ref: SampleRef) -> tuple[Plan, Rows]:
        """Load a visit's sample again, with the stream that it had."""
        for name in self._selected(ref.mode, ref.epoch, ""):
            request = Request(ref.mode, ref.epoch, name, ref.fit, peek=True, plain=True, uncached=True)
            opened = self._open(request)
            for source in getattr(opened, "passes", [opened]):
                if isinstance(source, SamplePass) and source.order.ds_id == ref.ds_id:
                    with self._looking(request):
                        return source.plan, source.reader.visit(ref)
        raise ConfigError(f"There is no dataset to take {ref} from. A loader's batches bypass the ops.")
