import contextlib
import dataclasses
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
from pipeline_kit import (
    PREAMBLE,
    bits,
    column,
    epoch,
    images,
    is_running,
    numbers,
    output_of,
    pid_op,
    script,
    users_draws,
)

import fepipe as fe
from fepipe._core.machine import usable_cores
from fepipe.datasets import CSVDataset
from fepipe.errors import ConfigError, DataError, FepipeWarning, WorkerError
from fepipe.ops import numpyop as ops
from fepipe.schedule import EpochScheduler

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core never pays for workers")


def children():
    return {int(pid) for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = children()
    yield
    assert children() <= before


@pytest.fixture
def make():
    made = []

    def make(chain, data=None, **options):
        options = {"batch_size": 3, "num_process": 2, "seed": 0} | options
        made.append(fe.Pipeline(numbers() if data is None else data, ops=chain, **options))
        return made[-1]

    yield make
    for pipeline in made:
        pipeline.close()


def on_sample(number, action):
    return ops.LambdaOp(lambda id: action() if id == number else None, "id")


def test_a_killed_worker_is_replaced_and_its_samples_are_made_again(make, tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    chain = [*users_draws(), on_sample(7, die_once)]
    with pytest.warns(FepipeWarning, match=r"Worker \d .* was killed .* in LambdaOp .* sample 7 .* makes its samples"):
        batches = epoch(make(chain))
    assert bits(batches) == bits(epoch(make(chain, num_process=0)))


def test_workers_that_are_killed_between_epochs_are_replaced(make):
    pipeline = make(pid_op())
    for pid in set(column(epoch(pipeline), "pid")):
        os.kill(pid, signal.SIGKILL)
    with pytest.warns(FepipeWarning, match="was killed"):
        assert sorted(column(epoch(pipeline, epoch=2))) == list(range(12))


def test_a_sample_that_keeps_killing_workers_is_named_or_skipped(make):
    chain = [on_sample(7, lambda: os.kill(os.getpid(), signal.SIGSEGV))]
    with pytest.warns(FepipeWarning), pytest.raises(WorkerError, match=r"(?s)SIGSEGV in LambdaOp.*sample 7.*<lambda>"):
        epoch(make(chain))
    skipping = make(chain, on_error="skip")
    with pytest.warns(FepipeWarning):
        assert sorted(column(epoch(skipping))) == [number for number in range(12) if number != 7]
    assert [(failure.sample.index, failure.op) for failure in skipping.skipped] == [(7, "LambdaOp")]


def test_a_stalled_worker_is_reported_with_its_sample_op_and_stack(make):
    def wait_for_ever():
        time.sleep(600)

    before = children()
    with pytest.raises(
        WorkerError, match=r"(?s)Worker 1.*no progress.*LambdaOp.*sample 7.*timeout.*test_workers.py.* in wait_for_ever"
    ):
        epoch(make(on_sample(7, wait_for_ever), worker_timeout=2, num_process=1))
    assert children() == before


class TwoPartError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


def test_an_exception_in_a_worker_reads_as_it_does_without_workers(make):
    def fail():
        raise TwoPartError("shelf", "empty")

    seen = []
    for count in (0, 2):
        batches = []
        with pytest.raises(TwoPartError) as caught, make(on_sample(7, fail), num_process=count)("train") as loader:
            batches.extend(loader)
        innermost = traceback.extract_tb(caught.tb)[-1].name
        seen.append((str(caught.value), caught.value.__notes__, innermost, bits(batches)))
    assert seen[0] == seen[1]
    assert "sample 7" in seen[0][1][1] and seen[0][2] == "fail"


def test_local_classes_errors_and_warnings_come_back_as_themselves(make):
    @dataclasses.dataclass
    class Tag:
        number: int

    class LocalError(Exception):
        pass

    class Tagger(ops.NumpyOp):
        def forward(self, data, state):
            if data == 3:
                raise LocalError("no tag")
            if data == 4:
                warnings.warn("from an op", RuntimeWarning, stacklevel=1)
            return Tag(int(data))

    pipeline = make(Tagger("id", "tag"), on_error="skip")
    with pytest.warns(FepipeWarning, match="Tagger: LocalError: no tag"), pytest.warns(RuntimeWarning, match="an op"):
        batches = epoch(pipeline, shuffle=False)
    assert [tag for batch in batches for tag in batch["tag"]] == [Tag(n) for n in range(12) if n != 3]


def test_a_built_in_ops_warning_points_at_the_users_own_line(make):
    data = [{"x": np.zeros((40, 40, 3), np.uint8), "boxes": [[5, 5, 0, 9]]}] * 6
    with pytest.warns(FepipeWarning, match="a box with no area") as caught:
        list(make(ops.Resize(8, 8, image_in="x", bbox_in="boxes", bbox_params="coco"), data)("train"))
    assert {warning.filename for warning in caught} == {__file__}


def test_samples_with_different_keys_batch_alike_however_many_share_a_task(make):
    data = [{"id": number, "extra": number} if number // 2 % 2 else {"id": number} for number in range(200)]
    alone, together = (epoch(make([], data, batch_size=2, num_process=count), shuffle=False) for count in (0, 1))
    assert bits(alone) == bits(together) and ["extra" in batch for batch in alone[:2]] == [False, True]
    with pytest.raises(DataError, match="'extra' is missing in sample 0 "):
        epoch(make([], data, num_process=0), shuffle=False)


def test_an_op_with_a_lock_is_named_with_the_remedy(make):
    class Locked(ops.NumpyOp):
        def __init__(self):
            super().__init__("id", "id")
            self.lock = threading.Lock()

    with pytest.raises(
        ConfigError, match=r"Locked \(pipeline op 2, declared at .*test_workers.py.*lock.*num_process=0"
    ):
        epoch(make([pid_op(), Locked()]))


def test_workers_last_across_epochs_and_see_a_changed_op(make):
    factor = [1]
    pipeline = make([pid_op(), ops.LambdaOp(lambda id: id * factor[0], "id", "id")])
    first = epoch(pipeline, shuffle=False)
    factor[0] = 10
    second = epoch(pipeline, epoch=2, shuffle=False)
    assert column(second) == [10 * number for number in column(first)]
    assert len(pids := set(column(first + second, "pid"))) == 2 and os.getpid() not in pids


def test_workers_end_with_their_pipeline():
    pipeline = fe.Pipeline(numbers(), batch_size=3, ops=pid_op(), num_process=2)
    pids = set(column(epoch(pipeline), "pid"))
    assert all(map(is_running, pids))
    del pipeline
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("count", [None, 2])
def test_an_open_loader_survives_looks_and_close(make, count):
    pipeline = make(ops.Rotate(image_in="x"), images(400, (48, 48, 3)), num_process=count, batch_size=50)
    expected, batches = epoch(pipeline), []
    with pipeline("train") as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            pipeline.close() if step == 2 else pipeline.get_results()
    assert bits(batches) == bits(expected)


def test_workers_resize_with_few_threads_after_the_parent_has_used_many(make):
    cv2.resize(np.zeros((2000, 2000, 3), np.uint8), (3000, 3000))
    chain = [ops.Resize(300, 300, image_in="x"), ops.LambdaOp(lambda: cv2.getNumThreads(), outputs="threads")]
    assert column(epoch(make(chain, images())), "threads") == [max(1, usable_cores() // 2)] * 12


@pytest.mark.parametrize("count", [0, None, 2])
def test_a_kept_batch_never_changes_and_holds_no_file_open(make, count):
    pipeline = make(ops.Sometimes(ops.InvertImg("x", "x")), images(40, (128, 128, 3)), num_process=count, batch_size=4)
    kept, descriptors = [], []
    gc.collect()  # Or files that earlier tests have dropped are counted at first.
    for number in range(1, 9):
        with pipeline("train", number) as loader:
            for step, batch in enumerate(itertools.islice(loader, 3 if number % 2 else None)):
                kept += [(batch["x"][1:, ::2], batch["x"][1:, ::2].copy())] * (step % 3 == 0)
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert max(descriptors) <= descriptors[1] + 4


def test_memory_over_all_processes_levels_off(make, tmp_path):
    (tmp_path / "paths.csv").write_text("x,y\n" + "".join(f"pictures/{n:07}.jpg,{n % 9}\n" for n in range(100_000)))
    pipeline = make(ops.Onehot("y", "y", 9), CSVDataset(tmp_path / "paths.csv"), batch_size=500)
    megabytes, others = [], children()
    for number in range(1, 7):
        with pipeline("train", number) as loader:
            assert sum(len(batch["x"]) for batch in loader) == 100_000
        reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (os.getpid(), *children() - others)]
        # Anonymous and shared memory only: the share of the libraries moves with whatever else the machine runs.
        fields = [line.split() for report in reports for line in report.splitlines()]
        megabytes.append(sum(int(field[1]) for field in fields if field[0] in ("Pss_Anon:", "Pss_Shmem:")) / 1024)
    assert megabytes[1] > 30 and megabytes[-1] < megabytes[1] + 15


def test_a_mapped_array_stays_mapped_in_workers(make, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(10_000.0))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")[100:]
    is_mapped = ops.LambdaOp(lambda: "table.npy" in Path("/proc/self/maps").read_text(), outputs="mapped")
    batches = epoch(make([ops.LambdaOp(lambda id: table[id], "id", "x"), is_mapped], num_process=1), shuffle=False)
    assert column(batches, "x") == list(range(100, 112)) and all(column(batches, "mapped"))


def slow(number):
    time.sleep(0.005)
    return number + np.random.rand()


class Counting(ops.NumpyOp):
    calls = 0

    def forward(self, data, state):
        self.calls += 1
        time.sleep(0.005)


@needs_two_cores
def test_slow_python_ops_move_to_workers_until_a_stateful_one_is_scheduled(make, monkeypatch):
    counting = Counting()
    chain = [ops.LambdaOp(slow, "id", "x"), EpochScheduler({1: None, 50: counting})]
    pipeline = make(chain, numbers(240), num_process=None, batch_size=8)
    others = children()
    for number in range(1, 40):
        batches = epoch(pipeline, epoch=number)
        if "worker processes, because" in pipeline.explain(verbose=False):
            break
    assert children() - others and number < 39
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert bits(batches) == bits(epoch(make(chain, numbers(240), num_process=0, batch_size=8), epoch=number))
    monkeypatch.undo()
    with pytest.warns(FepipeWarning, match="changes its own state"):
        epoch(pipeline, epoch=50)
    assert counting.calls == 240


def test_quick_python_ops_stay_in_the_calling_thread(make):
    assert set(column(epoch(make(pid_op(), num_process=None)), "pid")) == {os.getpid()}


NO_GUARD = """
print("started", flush=True)
class Oops(Exception): pass
class Twice(NumpyOp):
    def forward(self, data, state):
        if data == 0:
            raise Oops("zero")
        return 2 * data
pipeline = fe.Pipeline(numbers, batch_size=4, ops=[Twice("id", "id"), LambdaOp(lambda x: x + 1, "id", "id")],
                       num_process=2, on_error="skip")
print(sum(int(batch["id"].sum()) for batch in pipeline("train")), pipeline.skipped[0].error)
"""


def test_scripts_need_no_main_guard_and_may_come_from_stdin(tmp_path):
    assert output_of(script(tmp_path, NO_GUARD)) == "started\n143 Oops: zero"
    assert output_of([sys.executable, "-"], input=PREAMBLE + NO_GUARD) == "started\n143 Oops: zero"


def test_a_tiny_shared_memory_mount_is_enough(tmp_path):
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    body = """
        large = LambdaOp(lambda: np.ones(2**20, "uint8"), outputs="x")
        print(sum(int(b["x"].sum()) for b in fe.Pipeline(numbers, batch_size=4, ops=large, num_process=2)("train")))
    """
    assert output_of([*mounted, *script(tmp_path, body)]) == str(12 * 2**20)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, ending):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hold_the_gil():
            os.write(1, b"%d\\n" % os.getpid())
            sum(range(10**12))
        list(fe.Pipeline(numbers, batch_size=1, ops=LambdaOp(hold_the_gil), num_process=2)("train"))
    """
    with subprocess.Popen(script(tmp_path, body), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        try:
            parent.send_signal(ending)
            errors = parent.communicate(timeout=60)[1]  # The pipes close once the workers have gone too.
        except subprocess.TimeoutExpired:
            for pid in (parent.pid, *pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
    assert parent.returncode == -ending
    assert errors.count(b"Traceback") == (ending == signal.SIGINT)
