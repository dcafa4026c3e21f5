"""DDP and FSDP2 against one process, which the twin tests hold to torch's own loop and to the Trainer."""

import functools
import shutil
import tempfile
from contextlib import chdir

import engine_jobs
import numpy as np
import pytest
import torch
from cluster_kit import FEPIPE, assert_close, new_host, results

pytestmark = pytest.mark.slow

JOBS = engine_jobs.__file__
SAME = ["gpt2", "clipped", "routed", "large", "batch_norm", "thawed", "best", "kept_best", "nan", "nan_gradient"]
SAME += ["in_place", "generating", "loaded"]
ROUNDED = {"float16": 5e-3, "bfloat16": 3e-2}
REFUSED = {
    "spikes": "needs whole models",
    "scalar": "Give it the shape (1,)",
    "pruned": "has a gradient hook",
    "skipping": "must train the same blocks in the same order, but rank 0",
    "borrowing": "only while it is being called",
    "opaque": "returns a Normal",
    "two_dtypes": "torch.bfloat16 and torch.float32",
    "built_twice": "also in another model",
    "adafactor": "This optimizer cannot work on the shards",
    "l2": "Use weight_decay instead",
    "penalty": "uses a model's weights outside a call",
    "inner_layer": "has intermediate_layers",
    "histograms": "Leave weight_histogram_freq out",
    "monitored": "Leave '0:weights' out",
}
OTHERS = {"ddp": ["pruned"], "fsdp": ["reported", *REFUSED]}
# The second batch of an update has been accumulated by then.
KILL_AT = 9


@functools.cache
def alone(name):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return engine_jobs.outcome(name, "alone")


def run(host, tag, names, *more, ranks=2, status=0):
    words = ["--nproc", ranks, *(["--fsdp"] if "fsdp" in tag else []), "--tag", tag, "--names", "+".join(names)]
    return host.run(*FEPIPE, "run", JOBS, *words, *more, status=status)


class Job:
    """It runs every definition, and then one that is killed."""

    def __init__(self, host, engine):
        self.host, self.engine, self.folder = host, engine, host.folder
        run(host, engine, [*SAME, *ROUNDED, *OTHERS[engine]])
        run(host, f"killed-{engine}", ["gpt2"], "--kill_at", KILL_AT, status=137)

    def __getitem__(self, name):
        return results(self.folder, f"{self.engine}-{name}", 2)

    def killed_run(self, tag):
        shutil.copytree(self.folder / f"killed-{self.engine}-gpt2", self.folder / f"{tag}-gpt2")
        return self.folder / f"{tag}-gpt2" / "run"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with new_host(tmp_path_factory.mktemp("engines")) as host:
        yield functools.cache(functools.partial(Job, host))


@pytest.fixture(params=["ddp", "fsdp"])
def job(request, jobs):
    return jobs(request.param)


@pytest.mark.parametrize("name", [*SAME, *ROUNDED])
def test_two_ranks_end_as_one_process(job, name):
    for result in job[name]:
        assert_close(result["weights"], alone(name)["weights"], ROUNDED.get(name, 1e-5))
        assert_close(result["eval"], alone(name)["eval"], ROUNDED.get(name, 1e-5))


@pytest.mark.parametrize(("name", "stage"), [("nan", "dataset"), ("nan_gradient", "backward")])
def test_a_nan_is_held_back_and_its_rank_and_sample_are_named(job, name, stage):
    first, second = (result["reports"] for result in job[name])
    assert first == second
    assert [report[:3] for report in first] == [report[:3] for report in alone(name)["reports"]]
    assert [(report[0], report[2]) for report in first] == [(stage, [17])] * 2
    assert job[name][0]["causes"] == alone(name)["causes"]
    assert all(report[3] in (0, 1) for report in first)


def test_ddp_runs_once_an_update(jobs):
    job = jobs("ddp")
    # Two more passes lay the buckets out.
    assert job["clipped"][0]["ddp_passes"] == 10 + 2
    assert job["large"][0]["ddp_passes"] == 5 + 2


def test_what_ddp_cannot_run_gets_the_flat_sum(jobs):
    for result in jobs("ddp")["pruned"]:
        assert result["ddp_passes"] == 0
        assert_close(result["weights"], alone("pruned")["weights"])


def test_each_rank_holds_half_of_the_weights(jobs):
    held = [result["held"] for result in jobs("fsdp")["gpt2"]]
    assert sum(held) == alone("gpt2")["held"]
    assert max(held) < 0.51 * sum(held)


def test_the_saved_model_is_one_ordinary_file(job):
    model = engine_jobs.tiny_gpt2()
    model.load_state_dict(torch.load(job.folder / f"{job.engine}-gpt2" / "gpt_epoch_2.pt"))
    assert_close({name: value.numpy() for name, value in model.state_dict().items()}, alone("gpt2")["weights"])


def test_a_killed_job_goes_on_to_the_same_bits(job):
    folder = job.killed_run(tag := f"again-{job.engine}")
    output, _ = run(job.host, tag, ["gpt2"])
    assert f"resuming after step {KILL_AT - 1}" in output
    for name, values in results(job.folder, f"{tag}-gpt2", 2)[0]["weights"].items():
        np.testing.assert_array_equal(values, job["gpt2"][0]["weights"][name])
    # Those of two checkpoints, and of the weights that the run ended with.
    assert len(list(folder.glob("shard-*"))) == (6 if job.engine == "fsdp" else 0)


@pytest.mark.parametrize("before", ["ddp", "fsdp"])
def test_a_checkpoint_goes_on_sharded_over_three_ranks(jobs, before):
    job = jobs(before)
    job.killed_run(tag := f"three-fsdp-after-{before}")
    output, _ = run(job.host, tag, ["gpt2"], ranks=3)
    assert f"resuming after step {KILL_AT - 1}" in output
    assert_close(results(job.folder, f"{tag}-gpt2", 3)[2]["weights"], alone("gpt2")["weights"])


@pytest.mark.parametrize(("damage", "step"), [(None, KILL_AT - 1), ("missing", KILL_AT - 2), ("cut", KILL_AT - 2)])
def test_a_sharded_checkpoint_goes_on_in_one_process(jobs, damage, step, capsys):
    job = jobs("fsdp")
    newest = max(job.killed_run(f"one-{damage}").glob("shard-*"), key=lambda file: file.stat().st_mtime_ns)
    if damage == "missing":
        newest.unlink()
    elif damage == "cut":
        newest.write_bytes(newest.read_bytes()[:-9])
    with chdir(job.folder):
        assert_close(engine_jobs.outcome("gpt2", f"one-{damage}")["weights"], alone("gpt2")["weights"])
    assert f"resuming after step {step}" in capsys.readouterr().out


def test_rank_0_writes_the_report_of_a_sharded_run_alone(jobs):
    job = jobs("fsdp")
    page = (job.folder / "fsdp-reported" / "report.html").read_text()
    assert "Model net: 49 parameters" in page
    assert "one rank alone" not in page


@pytest.mark.parametrize(("name", "words"), REFUSED.items())
def test_what_cannot_be_sharded_is_refused(jobs, name, words):
    assert all(words in result["error"] for result in jobs("fsdp")[name])


def test_one_rank_that_calls_a_sharded_model_ends_the_job(jobs):
    _, errors = run(jobs("fsdp").host, "peek-fsdp", ["peek"], status=1)
    assert "code that runs on one rank alone" in errors
    assert "rank 0 of 2 raised the error above" in errors
