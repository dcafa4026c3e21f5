import errno
import functools
import json
import multiprocessing
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import resume_kit
from kit import blobs, classifier, mlp, state_of
from resume_kit import At, make, result

import fepipe as fe
from fepipe.datasets import GeneratorDataset
from fepipe.errors import CheckpointError, FepipeWarning
from fepipe.ops.tensorop import LambdaOp
from fepipe.traces import EarlyStopping, RestoreWizard

RELEASED = Path(__file__).parent / "format-1"


class CrashError(Exception):
    pass


def crash(trace):
    raise CrashError


def crashed(backend, folder, after, **settings):
    with pytest.raises(CrashError):
        make(backend, folder, [At(after, crash)], **settings).fit()


@functools.cache
def unbroken(backend):
    return result(make(backend, None))


def in_new_process(backend, folder, **options):
    command = [sys.executable, resume_kit.__file__, backend, str(folder), json.dumps(options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(backend, tmp_path):
    # An epoch has 11 training batches and 4 of evaluation, so the second kill falls in evaluation.
    kills = [
        {"action": "kill in save", "after": 5},
        {"action": "kill", "after": 9, "workers": 2},
        {"action": "kill soon", "after": 7, "delay": 0.013},
    ]
    for options in kills:
        assert in_new_process(backend, tmp_path, **options).returncode == -signal.SIGKILL
    last = in_new_process(backend, tmp_path, workers=1)
    assert last.returncode == 0, last.stderr
    assert "resuming after step" in last.stdout
    assert json.loads(last.stdout.partition("RESULT")[2]) == unbroken(backend)
    assert [path.name.partition("-")[0] for path in sorted(tmp_path.iterdir())] == [
        ".lock",
        "after",
        *["checkpoint"] * 2,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "after", "step"), [(signal.SIGTERM, 13, 11), (signal.SIGINT, 19, 15)])
def test_a_signal_finishes_the_step_saves_and_exits_non_zero(tmp_path, number, after, step):
    stopped = in_new_process("torch", tmp_path, action="signal", signal=number, after=after)
    assert stopped.returncode in (128 + number, -number)
    assert f"saved step {step} to" in stopped.stdout
    assert result(make("torch", tmp_path)) == unbroken("torch")


@pytest.mark.parametrize("after", [*range(1, 18), 30, 31, 45])
@pytest.mark.slow
def test_resuming_after_any_batch(tmp_path, after):
    with pytest.raises(KeyboardInterrupt):
        make(
            "torch", tmp_path, [At(after, lambda _: signal.raise_signal(signal.SIGINT))], wizard={"frequency": 9}
        ).fit()
    assert result(make("torch", tmp_path)) == unbroken("torch")


def test_resuming_from_the_end_of_an_epoch(backend, tmp_path):
    crashed(backend, tmp_path, 33, wizard={"frequency": 2})
    assert result(make(backend, tmp_path, wizard={"frequency": 2})) == unbroken(backend)


def test_more_epochs_go_on_from_a_finished_run_and_no_more_do_nothing(tmp_path, capsys):
    make("torch", tmp_path, epochs=2).fit()
    assert result(make("torch", tmp_path)) == unbroken("torch")
    assert result(make("torch", tmp_path, [At(1, crash)])) == unbroken("torch")
    assert "this run has already ended" in capsys.readouterr().out


def test_a_script_that_calls_fit_twice(tmp_path):
    def script(folder, traces=()):
        estimator = make("torch", folder, traces, epochs=1)
        estimator.fit()
        return result(estimator)

    with pytest.raises(CrashError):
        script(tmp_path, [At(20, crash)])
    assert script(tmp_path) == script(None)


def test_calling_fit_again_after_an_interruption_resumes(tmp_path):
    estimator = make("torch", tmp_path, [At(20, crash)])
    with pytest.raises(CrashError):
        estimator.fit()
    assert result(estimator) == unbroken("torch")


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    def run(*traces):
        return result(make("torch", tmp_path, [EarlyStopping("ce", min_delta=99, patience=1), *traces]))

    first = run()
    assert list(first[0]["eval"]["epoch"].values()) == [1, 2]
    assert run(At(1, crash)) == first


@pytest.mark.slow
def test_a_chosen_seed_is_restored_and_skipped_samples_are_not_loaded(tmp_path):
    script = f"""
import sys, numpy as np, fepipe as fe
from fepipe.traces import RestoreWizard, Trace
class Numbers:
    def __len__(self): return 12
    def __getitem__(self, index):
        print("load", index)
        return {{"x": index}}
class Stop(Trace):
    def on_batch_end(self, data): self.system.stop_training = self.system.global_step == 2
traces = [Stop(), RestoreWizard({str(tmp_path)!r})]
fe.Estimator(fe.Pipeline(Numbers(), batch_size=2), fe.Network([]), 1, traces=traces).fit(warmup=False)
"""
    runs = [
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True) for _ in range(2)
    ]
    first, second = (
        [int(line.split()[1]) for line in run.stdout.splitlines() if line.startswith("load")] for run in runs
    )
    assert (len(first), sorted(first + second)) == (4, list(range(12)))


@pytest.mark.slow
def test_a_keras_model_that_is_built_on_its_first_call(tmp_path):
    import keras

    def run(folder, traces=()):
        fe.enable_deterministic(0)
        layers = keras.layers
        model = fe.build(lambda: keras.Sequential([layers.Dense(6), layers.Dropout(0.3), layers.Dense(3)]), "adam")
        traces = [*traces, RestoreWizard(folder, every_steps=1)]
        fe.Estimator(fe.Pipeline(blobs(), batch_size=8), classifier(model), 1, traces=traces).fit(warmup=False)
        return state_of(model)

    with pytest.raises(CrashError):
        run(tmp_path / "a", [At(3, crash)])
    np.testing.assert_equal(run(tmp_path / "a"), run(tmp_path / "b"))


def test_a_generator_that_a_tensor_op_holds(backend, tmp_path):
    def run(folder, traces=(), warmup=True):
        if backend == "torch":
            import torch

            own = torch.Generator().manual_seed(4)
            noise = LambdaOp(lambda x: x + torch.randn(4, generator=own), "x", "x")
        else:
            import tensorflow as tf

            own = tf.random.Generator.from_seed(4)
            noise = LambdaOp(lambda x: x + own.normal([4]), "x", "x")
        network = fe.Network([noise, *classifier(fe.build(lambda: mlp(backend), "sgd")).ops])
        traces = [*traces, RestoreWizard(folder, every_steps=1)]
        fe.Estimator(fe.Pipeline(blobs(), batch_size=8, seed=0), network, 1, traces=traces).fit(warmup=warmup)
        return state_of(network.models[0])

    with pytest.raises(CrashError):
        run(tmp_path / "a", [At(3, crash)])
    np.testing.assert_equal(run(tmp_path / "a"), run(tmp_path / "b", warmup=False))


class TestRefusals:
    def test_an_unseeded_split(self, tmp_path):
        def part(seed):
            return blobs(60).split(0.5, seed=seed)

        crashed("torch", tmp_path, 3, data=part(1))
        with pytest.raises(
            CheckpointError, match="train_data holds other samples than it did, as happens after a split"
        ):
            make("torch", tmp_path, data=part(2)).fit()
        with pytest.warns(FepipeWarning, match="will not equal an unbroken one: train_data holds other samples"):
            make("torch", tmp_path, data=part(2), wizard={"allow_changed_data": True}).fit()

    @pytest.mark.slow_on_tensorflow
    def test_a_changed_model_or_seed(self, backend, tmp_path):
        crashed(backend, tmp_path, 3)
        with pytest.raises(
            CheckpointError, match=r"does not fit 'm'. The model has changed: .* was \(.*8.*\) and is \(.*9"
        ):
            make(backend, tmp_path, sizes=(4, 9, 3)).fit()
        with pytest.raises(CheckpointError, match="The seed has changed: it was 1 and is 7"):
            make(backend, tmp_path, seed=7).fit()

    def test_a_second_run_in_one_folder(self, tmp_path):
        with pytest.raises(CheckpointError, match="Another run is using"):
            make("torch", tmp_path, [At(2, lambda _: make("torch", tmp_path).fit())]).fit()

    def test_a_forked_child_does_not_keep_the_folder(self, tmp_path):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
        make("torch", tmp_path, [At(2, lambda _: child.start())], epochs=1).fit()
        try:
            make("torch", tmp_path, epochs=1).fit()
        finally:
            child.kill()

    def test_a_file_system_without_locks(self, tmp_path, monkeypatch):
        def flock(file, operation):
            raise OSError(errno.ENOSYS, "no locks here")

        monkeypatch.setattr("fcntl.flock", flock)
        with pytest.warns(FepipeWarning, match="cannot be locked .* nothing keeps a second run"):
            make("torch", tmp_path, epochs=1).fit()

    def test_a_newer_format(self, tmp_path, monkeypatch):
        with monkeypatch.context() as later_release:
            later_release.setattr("fepipe._core.store.FORMAT_VERSION", 4)
            crashed("torch", tmp_path, 3)
        with pytest.raises(CheckpointError, match=r"format version 4, and this fepipe reads up to 3\. Upgrade"):
            make("torch", tmp_path).fit()


class TestWhatCannotBeReplayedIsNamed:
    def resume(self, tmp_path, data, ops=()):
        for traces in ([At(2, lambda trace: setattr(trace.system, "stop_training", True))], []):
            network = classifier(fe.build(lambda: mlp("tensorflow"), "sgd"))
            traces = [*traces, RestoreWizard(tmp_path)]
            fe.Estimator(fe.Pipeline(data(), batch_size=8), fe.Network([*ops, *network.ops]), 1, traces=traces).fit()

    def test_a_generator(self, tmp_path):
        with pytest.warns(FepipeWarning, match="train_data is a generator"):
            self.resume(tmp_path, lambda: GeneratorDataset((blobs()[n % 40] for n in range(999)), 40))

    def test_tf_random(self, tmp_path):
        import tensorflow as tf

        with pytest.warns(FepipeWarning, match="tf.random cannot be restored"):
            self.resume(tmp_path, blobs, [LambdaOp(lambda x: x + tf.random.normal([4]), "x", "x")])


class TestDamage:
    @pytest.mark.parametrize("place", [0.0, 0.02, 0.5, 0.999, "cut"])
    @pytest.mark.slow
    def test_the_checkpoint_before_a_damaged_one_is_used(self, tmp_path, place):
        crashed("torch", tmp_path, 9)
        latest = max(tmp_path.glob("*.safetensors"))
        content = bytearray(latest.read_bytes())
        if place == "cut":
            del content[-10:]
        else:
            content[int(place * len(content))] ^= 1
        latest.write_bytes(content)
        with pytest.warns(FepipeWarning, match=f"{latest.name} is damaged.* checkpoint-000007.safetensors, is used"):
            assert result(make("torch", tmp_path)) == unbroken("torch")

    def test_with_none_whole_it_does_not_start_afresh(self, tmp_path):
        crashed("torch", tmp_path, 9)
        for path in tmp_path.glob("*.safetensors"):
            path.write_bytes(b"")
        with pytest.raises(CheckpointError, match="No checkpoint there is intact"):
            make("torch", tmp_path).fit()

    def test_fastestimators_checkpoints_are_named_and_left_alone(self, tmp_path):
        (tmp_path / "A").mkdir()
        (tmp_path / "key.txt").write_text("A")
        with pytest.raises(CheckpointError, match=r"FastEstimator's checkpoints.*another directory"):
            make("torch", tmp_path).fit()
        assert (tmp_path / "key.txt").read_text() == "A" and (tmp_path / "A").is_dir()

    def test_a_write_that_fails_halfway_leaves_the_last_one_whole(self, tmp_path, monkeypatch):
        monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut such a file short too.
        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        estimator = make(
            "torch", tmp_path, [At(6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1])))]
        )
        estimator.system.log_steps = None
        try:
            with pytest.raises(CheckpointError, match="Cannot write the checkpoint"):
                estimator.fit()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert sorted(path.name for path in tmp_path.iterdir()) == [
            ".lock",
            *(f"checkpoint-00000{n}.safetensors" for n in (4, 5)),
        ]
        assert result(make("torch", tmp_path))[1] == unbroken("torch")[1]


def test_a_checkpoint_of_the_first_format_still_opens(backend, tmp_path, capsys):
    shutil.copy(RELEASED / f"{backend}.safetensors", tmp_path / "checkpoint-000001.safetensors")
    history, weights = result(make(backend, tmp_path))
    assert "resuming after step 15 of epoch 2" in capsys.readouterr().out
    assert history["train"]["tally"] == unbroken(backend)[0]["train"]["tally"]
    for resumed, expected in zip(weights, unbroken(backend)[1], strict=True):
        np.testing.assert_allclose(resumed, expected, atol=0.05)
