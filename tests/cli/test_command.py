import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from kit import mlp

import fepipe as fe
from fepipe._cli import main

ROOT = Path(__file__).parents[2]
TRAINING = """
import fepipe as fe
from kit import blobs, classifier, mlp

def get_estimator(modes=("train", "test"), epochs=1):
    pipeline = fe.Pipeline(**{f"{mode}_data": blobs(8) for mode in modes}, batch_size=4, num_process=0)
    return fe.Estimator(pipeline, classifier(fe.build(lambda: mlp("torch"), "sgd")), epochs)
"""
DATA = """
import numpy as np
import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import NumpyOp
print("loaded")

class Divide(NumpyOp):
    def forward(self, data, state):
        return np.float32(data or "nan")

def get_pipeline(first=1, key="x", workers=0):
    data = NumpyDataset({"x": np.arange(first, 9)})
    return fe.Pipeline(data, batch_size=2, ops=[Divide(key, "x")], num_process=workers)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Run the command in this process on a script with the given source, and give its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FEPIPE_DEVICE", "")

    def run(source, *words):
        Path("job.py").write_text(source)
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        sys.modules.pop("job", None)
        return status, "".join(capfd.readouterr())

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["train", "job.py", "--epochs", "3"], ["Finish: step: 6"]),
        (["test", "job.py"], ["Test: step: 0"]),
        (["run", "job.py", "--warmup", "False"], ["Finish: step: 2", "Test: step: 2"]),
        (["run", "job.py", "--modes", "['train']"], ["Finish: step: 2"]),
        (["run", "job.py", "--modes", "['test']"], ["Test: step: 0"]),
    ],
)
def test_each_command_runs_its_modes(command, words, expected):
    status, output = command(TRAINING, *words)
    assert (status, re.findall(r"(?:Finish|Test): step: \d+", output)) == (0, expected)


def test_testing_weights_that_were_never_loaded_or_trained_says_so(command):
    note = "fepipe loaded no weights into 'model"
    assert note in command(TRAINING, "test", "job.py")[1]
    assert note not in command(TRAINING, "run", "job.py")[1]
    path = fe.backends.save_model(fe.build(lambda: mlp("torch"), None), ".")
    status, output = command(TRAINING.replace('"sgd"', f'"sgd", {str(path)!r}'), "test", "job.py")
    assert status == 0 and note not in output


def test_options_reach_fit(command, monkeypatch):
    calls = []
    monkeypatch.setattr(fe.Estimator, "fit", lambda self, **options: calls.append(options))
    command(TRAINING, "train", "job.py", "--warmup", "False", "--eager", "--summary", "name")
    assert calls == [{"summary": "name", "warmup": False, "eager": True}]


@pytest.mark.parametrize("function", ["fepipe_run", "fastestimator_run"])
def test_other_options_become_arguments_and_override_the_json_file(command, function):
    Path("sibling_of_job.py").write_text("from json import dumps")
    Path("h.json").write_text('{"lr": 1, "kept": "yes"}')
    source = f"from sibling_of_job import dumps\ndef {function}(**arguments): print(dumps(arguments))"
    words = ["--lr", "-1e-3", "job.py", "--hyperparameters", "h.json", "--batch-size=8", "--sizes", "[1, 2]"]
    words += ["--path", "/my data/a=b", "--off", "false", "--id", "007", "--dev", "None", "--flag"]
    status, output = command(source, "run", *words)
    assert status == 0
    assert json.loads(output) == {
        **{"lr": -0.001, "kept": "yes", "batch_size": 8, "sizes": [1, 2]},
        **{"path": "/my data/a=b", "off": False, "id": "007", "dev": None, "flag": True},
    }


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("", ["train", "jbo.py"], "no file .*jbo.py. Did you mean 'job.py'"),
        ("def other(): pass", ["train", "job.py"], "must define a function get_estimator. Its functions: 'other'"),
        ("", ["check", "job.py"], "If it does not use fepipe, run `fepipe watch "),
        ("", ["scan", "job.py"], "get_pipeline or get_estimator"),
        ("def get_estimator(): pass", ["test", "job.py"], "must return a fepipe.Estimator, but returned None"),
        ("def get_estimator(folder): pass", ["train", "job.py"], "needs --folder VALUE"),
        ("def get_estimator(:", ["train", "job.py"], "SyntaxError"),
        (TRAINING, ["train", "job.py", "--epoch", "2"], "no argument 'epoch'.*Did you mean 'epochs'"),
        (TRAINING, ["train", "job.py", "2"], "unexpected '2'"),
        (TRAINING, ["train", "job.py", "--eager", "yes"], "True or False"),
        (TRAINING, ["train", "job.py", "--hyperparameters", "job.py"], "job.py as JSON"),
        (TRAINING, ["train", "job.py", "--device", "cuda:99"], "ConfigError.*cuda:99"),
        ("", ["trian"], "invalid choice"),
    ],
)
def test_mistakes_fail_with_a_reason(command, source, words, message):
    status, output = command(source, *words)
    assert status != 0
    assert re.search(message, output)


def test_its_own_errors_show_only_the_users_frames(command, monkeypatch):
    status, output = command(TRAINING, "train", "job.py", "--epochs", "0")
    assert status == 1
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', output) == [("job.py", "7")]
    assert "epochs must be a whole number" in output
    monkeypatch.setenv("FEPIPE_TRACEBACK", "1")
    assert "checks.py" in command(TRAINING, "train", "job.py", "--epochs", "0")[1]


def test_other_errors_keep_their_traceback(command):
    status, output = command("import json\ndef fepipe_run(): json.loads('?')", "run", "job.py")
    assert status == 1
    assert all(part in output for part in ("job.py", "decoder.py", "JSONDecodeError"))


def test_scan_fails_when_the_data_has_a_problem(command):
    assert command(DATA, "scan", "job.py")[0] == 0
    status, output = command(DATA, "scan", "job.py", "--first", "0")
    assert status == 1
    assert "'x' is not finite in 1 sample" in output
    status, output = command(TRAINING, "scan", "job.py", "--mode", "test")
    assert (status, "test data: 8 samples" in output, "train data" in output) == (0, True, False)


@pytest.mark.slow
def test_workers_get_the_scripts_classes_without_running_it_again(command):
    status, output = command(DATA, "scan", "job.py", "--workers", "1")
    assert (status, output.count("loaded"), "No problem" in output) == (0, 1, True)


def test_env_and_version(command):
    import keras
    import torch

    assert command("", "--version") == (0, f"fepipe {fe.__version__}\n")
    status, output = command("", "env")
    assert status == 0
    assert f"PyTorch {torch.__version__}" in output
    assert f"Keras {keras.__version__}" in output
    assert len(re.findall(r"^  (no GPU: \w|cuda:0|gpu:0|mps)", output, re.MULTILINE)) == 2


def start(*words, **options):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *words], env=environment | {"OMP_NUM_THREADS": "1"}, **pipes, **options)


@pytest.mark.slow
def test_the_demo_learns_the_digits(command, backend, monkeypatch):
    monkeypatch.setattr("fepipe._core.seeds._deterministic_seed", None)
    status, output = command("", "demo", "--backend", backend, "--epochs", "4")
    assert status == 0
    assert float(re.search(r"360 held-out digits: ([0-9.]+)%", output)[1]) > 85


@pytest.mark.slow
def test_tensorflows_notices_are_dropped_but_not_its_last_words(tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import os\nos.write(2, b'I0000 00:00:1 port.cc:153] a notice\\nF0000 no AVX\\n')\nos._exit(3)"
    )
    (tmp_path / "job.py").write_text("import tensorflow")
    process = start("-m", "fepipe", "run", "job.py", cwd=tmp_path)
    assert (process.communicate()[1], process.returncode) == ("F0000 no AVX\n", 3)


@pytest.mark.slow
def test_without_a_framework_it_says_what_to_install(tmp_path):
    (tmp_path / "job.py").write_text("import torch")
    code = (
        "import sys; sys.modules.update(torch=None, tensorflow=None, keras=None); from fepipe._cli import main;"
        "print([main(words.split()) for words in ('demo', 'demo --backend tensorflow', 'run job.py', 'env')])"
    )
    output, errors = start("-c", code, cwd=tmp_path).communicate()
    assert output.endswith("[1, 1, 1, 0]\n")
    assert re.findall(r"MissingFrameworkError.*?`pip install (\w+)`", errors) == ["torch", "tensorflow", "torch"]
    assert "TensorFlow is not installed" in output


@pytest.mark.slow
def test_ctrl_c_exits_non_zero(tmp_path):
    (tmp_path / "job.py").write_text(
        "import signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def fepipe_run(): print('ready', flush=True); time.sleep(60)"
    )
    process = start("-m", "fepipe", "run", "job.py", cwd=tmp_path)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1].strip(), process.returncode) == ("Interrupted.", 130)


def test_every_dependency_that_make_installs_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("torch", "tensorflow", "dev"))
    wanted = {re.match(r"[\w.-]+", line)[0].lower() for lines in (project["dependencies"], *extras) for line in lines}
    pins = re.findall(r"^([\w.-]+)==[^+\s]+$", (ROOT / "constraints.txt").read_text().lower(), re.MULTILINE)
    assert wanted - set(pins) == set()


def test_digits_with_underscores_are_a_number_only_in_thousands(command):
    source = "def fepipe_run(**arguments): print(arguments)"
    _, output = command(source, "run", "job.py", "--folder", "2024_01", "--steps", "10_000")
    assert output.strip() == "{'folder': '2024_01', 'steps': 10000}"


def test_an_annotation_decides_how_an_option_is_read(command):
    source = """
from pathlib import Path
from typing import Optional
def fepipe_run(tag: str, out: Path | None, run: "Optional[str]", sizes: list[str], rate="auto", shuffle=True):
    print([tag, out, run, sizes, rate])
"""
    words = ["run", "job.py", "--tag", "1.10", "--out", "2024", "--run", "1e3", "--sizes", "['a']", "--rate", "1e-3"]
    assert command(source, *words) == (0, "['1.10', '2024', '1e3', ['a'], 0.001]\n")
    status, output = command(source, *words, "--shuffle", "no")
    assert status == 1 and "'no' would count as True. Write --shuffle False" in output
