"""`fepipe watch`, in real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[1] / "kits" / "watched"
WATCH = [sys.executable, "-m", "fepipe", "watch"]


def watch(folder, *words):
    return subprocess.run([*WATCH, *map(str, words)], cwd=folder, capture_output=True, text=True, timeout=300)


def test_a_script_runs_as_python_runs_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").write_text("")
    (tmp_path / "code" / "job.py").write_text(
        "import os, sys, beside\n"
        "print(__name__, __file__, sys.argv, sys.path[0], 'torch' in sys.modules)\n"
        "os.chdir('code')\n"
        "{}[sys.argv[1]]\n"
    )
    words = ["code/job.py", "--steps", "3", "--help", "-m", "--", "x"]
    alone = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    watched = watch(tmp_path, "--json", "found.json", *words)
    assert (watched.returncode, watched.stdout) == (1, alone.stdout)
    assert watched.stderr.startswith(alone.stderr + "fepipe: No step of an optimizer was seen.")
    assert json.loads((tmp_path / "found.json").read_text())["steps"] == 0


def test_a_module_gets_its_arguments_and_its_status_is_kept(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint(__name__, sys.argv[1:])\nsys.exit(7)\n")
    done = watch(tmp_path, "--steps", 3, "-m", "job", "--json", "a")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--json', 'a']\n")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["trian.py"], "Did you mean 'train.py'?"),
        (["python", "train.py"], "Leave out the word python."),
        (["--json", "train.py", "train.py"], "Cannot write the findings to train.py"),
        (["--ignore", "data-leek", "train.py"], "Did you mean 'data-leak'?"),
        ([], "Name the script"),
        (["train.ipynb"], "train.ipynb is a notebook"),
    ],
)
def test_a_mistaken_command_is_refused_before_the_script_runs(tmp_path, words, said):
    (tmp_path / "train.py").write_text("print('ran')\n")
    (tmp_path / "train.ipynb").write_text("{}")
    done = watch(tmp_path, *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert said in done.stderr


def test_an_option_after_the_script_is_pointed_out_unless_the_script_knows_it(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint('--steps' in sys.argv)\n")
    done = watch(tmp_path, "job.py", "--steps", 3, "--report=r.html")
    assert (done.returncode, done.stdout) == (0, "True\n")
    assert done.stderr.endswith("fepipe: The script got --report. Options for fepipe go before job.py.\n")


def test_an_error_finding_gives_the_status_1_a_page_and_json(tmp_path):
    done = watch(tmp_path, "--steps", 20, "--json", "f.json", "--report", "f.html", SCRIPTS / "plain.py", "softmax")
    found = json.loads((tmp_path / "f.json").read_text())
    assert (done.returncode, found["ok"], found["steps"]) == (1, False, 20)
    assert [finding["code"] for finding in found["findings"]] == ["double-activation"]
    assert 0 < found["data_wait"] < 1
    assert "error double-activation" in (tmp_path / "f.html").read_text()
    assert done.stderr.splitlines()[-1].startswith("1 error, 0 warnings.")


def test_ctrl_c_ends_in_the_summary_with_the_wait_for_data(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, torch\n"
        "def slowly(rows):\n"
        "    time.sleep(0.2)\n"
        "    return torch.stack(rows)\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for x in torch.utils.data.DataLoader(torch.randn(9000, 2), 4, collate_fn=slowly):\n"
        "    model(x).square().mean().backward()\n"
        "    optimizer.step()\n"
        "    print(flush=True)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background has Ctrl-C switched off.
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*WATCH, "--json", "f.json", "slow.py"], cwd=tmp_path, **pipes, **heeding) as process:
        for _ in range(6):
            process.stdout.readline()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert said.index("error gradients-not-cleared") < said.index("KeyboardInterrupt") < said.index("waiting for data")
    assert json.loads((tmp_path / "f.json").read_text())["data_wait"] > 0


def test_under_torchrun_the_weights_are_the_same_and_a_rank_names_its_sample(tmp_path):
    import torch

    def torchrun(*words):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        words = [*command, "--nproc-per-node=2", *map(str, words)]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)

    script = SCRIPTS / "with_accelerate.py"
    assert torchrun(script, "", "alone.pt").returncode == 0
    healthy = torchrun("-m", "fepipe", "watch", "--json", "f.json", script, "", "watched.pt")
    found = json.loads((tmp_path / "f.json").read_text())
    assert (healthy.returncode, found["findings"], found["dropped"]) == (0, [], {})
    assert "units-differ" in found["passed"]
    assert healthy.stderr.count("Watched 20 steps") == 1
    assert all(map(torch.equal, torch.load(tmp_path / "alone.pt"), torch.load(tmp_path / "watched.pt")))
    broken = torchrun("-m", "fepipe", "watch", script, "nan sample")
    assert broken.returncode == 1
    assert broken.stderr.count("Samples: index 137") == 1
