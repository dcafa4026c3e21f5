"""`watch` on scripts that were not written for fepipe. The same script without it is the oracle."""

import contextlib
import gc
import os
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from fepipe.debug import Finding, register_check, watch
from fepipe.debug._check._registry import CHECKS
from fepipe.debug._watch._order import Order
from fepipe.errors import ConfigError

SCRIPTS = Path(__file__).parents[2] / "kits" / "watched"


@pytest.fixture
def run(monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        return [each.numpy().tobytes() for each in runpy.run_path(str(SCRIPTS / script), run_name="__main__")["result"]]

    return run


def line_of(finding):
    file, _, number = finding.source.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1]


UNUSUAL = ["gan", "gradient_penalty", "vae", "teacher", "head_alone", "temperature", "own_gradient", "side_effects"]
UNUSUAL += ["time_first", "lbfgs", "scaler", "compiled", "folds", "by_hand", "enclosed", "distilled", "contrastive"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "argument"),
    [(name, "") for name in ("plain.py", "with_lightning.py", "with_trainer.py", "with_accelerate.py")]
    + [("unusual.py", name) for name in UNUSUAL],
)
def test_a_healthy_script_gives_the_same_bits_and_output_and_no_finding(run, capsys, script, argument):
    alone = run(script, argument)
    lines = capsys.readouterr().out.count("\n")
    with watch() as result:
        watched = run(script, argument)
    assert watched == alone
    assert capsys.readouterr().out.count("\n") == lines
    assert (result.findings, result.dropped) == ([], {})
    assert result.steps >= 10
    assert ("units-differ" in result.passed) == (argument != "own_gradient")
    assert argument or set(result.skipped.values()) <= {"no evaluation was seen"} or script == "with_trainer.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "bug", "code", "line"),
    [
        ("plain.py", "softmax", "double-activation", "# softmax"),
        ("plain.py", "softmax outside", "double-activation", "# softmax outside"),
        ("plain.py", "leak", "data-leak", "for x, y in test"),
        ("plain.py", "eval scale", "preprocessing-mismatch", "for x, y in test"),
        ("plain.py", "renumbered", "labels-misaligned", "for x, y in test"),
        ("plain.py", "changed in place", "dataset-changes", "outputs = model"),
        ("plain.py", "huge sample", "extreme-values", "loss.backward()"),
        ("plain.py", "no eval mode", "train-mode-in-eval", "for x, y in test"),
        ("plain.py", "stays in eval", "eval-mode-in-training", "outputs = model"),
        ("plain.py", "plain list", "not-updated", "outputs = model"),
        ("plain.py", "new head", "not-updated", "outputs = model"),
        ("plain.py", "layer in forward", "weights-remade", "outputs = model"),
        ("plain.py", "low rate", "rate-too-low", "optimizer.step()"),
        ("plain.py", "new optimizer", "optimizer-remade", "optimizer.step()"),
        ("plain.py", "no zero_grad", "gradients-not-cleared", "optimizer.step()"),
        ("plain.py", "zero_grad late", "gradients-discarded", "optimizer.step()"),
        ("plain.py", "lost batches", "gradients-discarded", "loss.backward()"),
        ("plain.py", "no backward", "not-updated", "optimizer.step()"),
        ("plain.py", "no step", "not-updated", "loss.backward()"),
        ("plain.py", "detached", "no-gradient", "loss.backward()"),
        ("plain.py", "kept graph", "kept-graph", "loss.backward()"),
        ("plain.py", "clip first", "clipping-misplaced", "# clip first"),
        ("plain.py", "schedule by batch", "schedule-misused", "StepLR"),
        ("plain.py", "plateau direction", "schedule-misused", "ReduceLROnPlateau"),
        ("plain.py", "schedule never", "schedule-misused", "StepLR"),
        ("unusual.py", "clipped_while_scaled", "clipping-misplaced", "clip_grad_norm_"),
        ("with_lightning.py", "relu on logits", "relu-before-logits", "# relu on logits"),
        ("with_lightning.py", "schedule by epoch", "schedule-misused", "OneCycleLR"),
        ("with_accelerate.py", "broadcast", "broadcast", "# broadcast"),
        ("with_trainer.py", "shifted twice", "labels-shifted-twice", "Trainer("),
    ],
)
def test_a_planted_fault_is_named_with_its_line(run, script, bug, code, line):
    with watch() as result:
        run(script, bug)
    [finding] = [each for each in result.findings if (bug, each.code) != ("new optimizer", "schedule-misused")]
    assert finding.code == code
    assert line in line_of(finding)
    assert bug != "schedule by epoch" or "'interval'" in finding.fix
    assert not any(word in str(result) for word in ("ModelOp", "UpdateOp", "LambdaOp", "Pipeline"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "index", "line", "place"),
    [
        ("plain.py", ["nan sample"], 137, "outputs = model", "key 'images'"),
        ("plain.py", ["nan sample", "workers"], 137, "outputs = model", "key 'images'"),
        ("plain.py", ["log of zero"], 201, "# log of zero", "layer 'model'"),
        ("plain.py", ["sqrt at zero"], 201, "# sqrt at zero", "layer 'model'"),
        ("with_lightning.py", ["nan sample"], 137, "self.encoder", "key 'images'"),
        ("with_accelerate.py", ["nan sample"], 137, "loss =", "key 'price'"),
        ("with_trainer.py", ["nan embedding"], 137, "Trainer(", "layer 'transformer.h.0.ln_1'"),
    ],
)
def test_a_nan_is_led_back_to_its_sample_in_a_shuffled_dataset(run, script, arguments, index, line, place):
    alone = run(script, *arguments)
    with watch() as result:
        assert run(script, *arguments) == alone
    [finding] = result.findings
    assert (finding.code, finding.place) == ("non-finite", place)
    assert f"Samples: index {index} of the dataset." in finding.evidence
    assert line in line_of(finding)


def small_loop(steps=12, each_step=lambda loss: None, data=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        x = torch.randn(16, 4) if data is None else data(step)
        loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2] + 0.3 * torch.randn(16, 1))
        each_step(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.weight.tolist()


@pytest.mark.parametrize(
    ("splits", "leaks"),
    [([(192, 256)], True), ([(192, 256), (256, 320)], False), ([(256, 320)], False), ([(0, 256)], False)],
)
def test_a_split_within_the_training_data_is_a_leak_unless_new_samples_are_evaluated_too(splits, leaks):
    torch.manual_seed(0)
    samples = [(x, x[:1]) for x in torch.randn(320, 8)]
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loaders = [torch.utils.data.DataLoader(samples[start:end], 16) for start, end in splits]
    with watch(seconds=0) as result:
        for x, y in torch.utils.data.DataLoader(samples[:256], 32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            for loader in loaders:
                for x, _ in loader:
                    model.eval()(x)
    assert [(each.code, each.level) for each in result.findings] == [("data-leak", "warning")] * leaks


def test_one_step_of_a_warm_up_is_not_too_slow_and_what_is_found_is_not_listed_as_skipped():
    class Dropping(nn.Linear):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.3))

    torch.manual_seed(0)
    model, x = Dropping(16, 2), torch.randn(64, 16)
    with watch(steps=1) as result:
        optimizer = torch.optim.Adam(model.parameters())
        torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6)
        nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
    assert [each.code for each in result.findings] == ["train-mode-in-eval"]
    assert "train-mode-in-eval" not in result.skipped
    assert "eval-with-gradients" in result.skipped


def test_steps_ends_the_block_and_every_hook_comes_off():
    before = torch.Tensor.backward, torch.optim.Optimizer.__init__, nn.utils.clip_grad_value_
    losses = []
    with watch(steps=5, seconds=0) as result:
        small_loop(100, lambda loss: losses.append(loss.item()))
    assert result.steps == len(losses) == 5
    assert [loss for _, loss in next(iter(result.losses.values()))] == losses
    assert result.skipped["units-differ"] == "the time limit for the checks was reached"
    assert before == (torch.Tensor.backward, torch.optim.Optimizer.__init__, nn.utils.clip_grad_value_)
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_tool_that_fails_is_dropped_and_the_script_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(Order, "after_step", lambda *_: 1 / 0)
    with watch(seconds=0) as result:
        assert small_loop() == small_loop()
    assert list(result.dropped) == ["the watch on the loop's order"]
    assert "Dropped the watch on the loop's order, which failed inside fepipe" in capsys.readouterr().err
    assert result.ok


def test_a_script_that_stops_at_its_nan_is_told_of_the_row():
    def data(step):
        x = torch.randn(16, 4)
        x[3, 2] = float("inf") if step == 6 else 0
        return x

    def refuse(loss):
        assert loss.isfinite()

    with pytest.raises(AssertionError), watch(seconds=0) as result:
        small_loop(each_step=refuse, data=data)
    [finding] = result.findings
    assert "in step 7. Samples: row 3 of the batch." in finding.evidence


def test_faults_that_begin_late_in_a_run_are_found_with_their_sample():
    torch.manual_seed(0)
    x = torch.randn(1200, 4)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch(seconds=0) as result:
        for epoch in range(3):
            x[777] = float("nan") if epoch == 2 else 0
            for batch in torch.utils.data.DataLoader(x, 8, shuffle=True):
                if not epoch:
                    optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    assert {each.code for each in result.findings} == {"gradients-not-cleared", "non-finite"}
    assert "Samples: index 777 of the dataset" in " ".join(each.evidence for each in result.findings)


@pytest.mark.parametrize("way", ["plain", "in place", "drawn", "dict", "large", "rival", "in the gradient"])
def test_a_late_nan_is_searched_however_the_step_is_written(way):
    """Late in a run, a step's record is made only once it is needed."""
    torch.manual_seed(0)
    x, y = torch.randn(640, 4), torch.rand(640, 1) + 1
    model, rival = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)), nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *rival.parameters()], 1e-4)
    with watch(seconds=0) as result:
        for epoch in range(2):
            y[77] = 1 - epoch
            for batch, truth in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8, shuffle=True):
                optimizer.zero_grad()
                scores = model(batch).float()
                if way == "in place":
                    scores = scores.clone().mul_(2)
                elif way == "drawn":
                    scores = scores + torch.randn_like(scores)
                elif way == "dict":
                    scores = nn.Identity()({"scores": scores})["scores"]
                elif way == "large":
                    scores = scores.expand(-1, 2**16).mean(1, True)
                elif way == "rival":
                    rival(scores.detach()).mean().backward()
                    scores = rival(scores)
                errors = scores.exp() * truth
                losses = errors.sqrt() if way == "in the gradient" else errors.log()  # starts here
                losses.mean().backward()
                optimizer.step()
    [finding] = [each for each in result.findings if each.code == "non-finite"]
    assert "Samples: index 77 of the dataset" in finding.evidence
    assert "# starts here" in line_of(finding)
    assert not result.dropped


class Nested(nn.Linear):
    def forward(self, x, depth=2, error=None):
        if error and not depth:
            raise error
        return super().forward(self(x, depth - 1, error) if depth else x)


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_a_late_pass_leaves_no_hook_on_a_model_that_calls_itself_or_raises(error):
    torch.manual_seed(0)
    x = torch.randn(400, 4)
    model = Nested(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch(seconds=0) as result:
        for epoch in range(3):
            x[77] = float("nan") if epoch == 2 else 0
            for batch in torch.utils.data.DataLoader(x, 8):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            with contextlib.suppress(ValueError, KeyboardInterrupt):
                model(x[:8], error=error)
    assert "Samples: index 77 of the dataset" in " ".join(each.evidence for each in result.findings)
    assert not result.dropped
    assert not any(hooks for name, hooks in vars(model).items() if "hooks" in name)
    assert not any(hooks for name, hooks in vars(nn.modules.module).items() if name.startswith("_global_forward"))


def test_a_late_pass_that_the_script_drops_is_not_kept():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch(seconds=0):
        for _ in range(40):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        passes = [weakref.ref(model(torch.randn(8, 4))) for _ in range(10)]
        assert not any(each() is not None for each in passes[:-1])


def test_no_old_batch_is_kept_even_behind_a_running_total():
    storages, total = [], torch.zeros(())

    def data(step):
        x = torch.randn(16, 4)
        storages.append(weakref.ref(x.untyped_storage()))
        return x

    def add(loss):
        nonlocal total
        total = total + loss.detach()

    gc.disable()
    try:
        with watch(seconds=0):
            small_loop(80, add, data)
            assert sum(each() is not None for each in storages) <= 2
    finally:
        gc.enable()


def test_a_users_own_check_runs_and_a_code_can_be_ignored():
    @register_check
    def sixteen(probe):
        yield Finding("own", f"{len(probe.batches()[0]['x'])} samples")

    try:
        with watch() as result:
            small_loop()
        with watch(ignore="own") as quiet:
            small_loop()
    finally:
        del CHECKS["sixteen"]
    assert ([each.evidence for each in result.findings], quiet.findings) == (["16 samples"], [])


def test_a_block_with_no_training_says_so_and_blocks_do_not_nest(capsys):
    with watch() as result, pytest.raises(ConfigError, match="watched already"), watch():
        pass
    assert not result.passed
    assert "No step of an optimizer was seen." in capsys.readouterr().err


def by_label(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: int(sample[1])))


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ("shuffled again", "Samples: index 70 of the dataset."),
        ("subset", "Samples: index 70 of the dataset (index 20 of its Subset)."),
        ("sorted", "Samples: row "),
    ],
)
def test_a_sample_that_has_moved_is_not_named_by_the_index_of_another(how, named):
    torch.manual_seed(0)
    points = torch.randn(96, 8)
    points[70, 3] = float("nan")
    data = torch.utils.data.TensorDataset(points, torch.arange(96) % 3)
    data = torch.utils.data.Subset(data, range(50, 96)) if how == "subset" else data
    model = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(seconds=0.001) as result:
        for x, y in torch.utils.data.DataLoader(data, 16, collate_fn=by_label if how == "sorted" else None):
            order = torch.arange(len(x)).roll(1 if how == "shuffled again" else 0)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[order]), y[order]).backward()
            optimizer.step()
    assert named in next(each.evidence for each in result.findings if each.code == "non-finite")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_not_followed():
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), 0.1)
    with watch() as result:
        if not (child := os.fork()):
            try:
                optimizer.step()
            finally:
                os._exit(result.steps)
        optimizer.step()
    assert (result.steps, os.waitpid(child, 0)[1]) == (1, 0)
