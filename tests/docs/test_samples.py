"""The samples of the README, of every page under docs/, and of the docstrings, run.

A page, or a source file, gets a process and a folder of its own, and its blocks run from the top:

- `python` blocks share one namespace, which starts empty. A FepipeWarning fails the page.
- A `python` block whose first line is `# NAME.py` is saved under that name instead. Those of docs/index.md are there
  for every page, so a sample may begin with `from train import get_estimator`.
- In a `console` block, each line after a `$ ` runs in a shell. Blocks of `sh` and of other languages do not run.
- The lines below a command, or in a `text` block right below a `python` block, must be printed. Only their words are
  compared, since figures vary. If one begins with `SomeError: `, the sample must fail; otherwise it must succeed.
- `<!-- not run: REASON -->` above a block leaves it out. Its Python must still compile.

No sample may use the network. The page's own process is refused it; what that process starts is not watched.
"""

import multiprocessing
import re
import runpy
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted((ROOT / "fepipe").rglob("*.py"))]
WITH_SAMPLES = [page for page in PAGES if re.search("```(python|console)", page.read_text())]
PATIENCE_SECONDS = 600


@pytest.fixture
def outcome_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The pages' processes are forks of one that has paid for the slow imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "sklearn.datasets", "fepipe.traces"])

    def run(page):
        log = tmp_path / "failure.log"
        runner = str(Path(__file__).with_name("run_samples.py"))
        process = context.Process(target=runpy.run_path, args=(runner, {"PAGE": page, "LOG": log}, "__main__"))
        process.start()
        process.join(PATIENCE_SECONDS)
        process.kill()
        return process.exitcode, log.read_text()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_samples_run(page, outcome_of):
    status, told = outcome_of(page)
    if status != 0:
        pytest.fail(f"{told}\nThe exit status is {status}.", pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n\n```python\nx / 0\n```\n", "ZeroDivisionError"),
        ("```python\nprint('loss: 1')\n```\n\n```text\naccuracy: 1\n```\n", "does not print 'accuracy: 1'"),
        ("```python\nprint('KeyError: x')\n```\n\n```text\nKeyError: x\n```\n", "should have failed"),
        ("```python\n# own.py\nraise SystemExit('stop')\n```\n\n```console\n$ python own.py\n```\n", "failed:\nstop"),
        ("<!-- not run: it is a sketch -->\n```python\n1 / 0\n(\n```\n", "SyntaxError"),
        ("```python\nimport socket\nsocket.socket().connect(ADDRESS)\n```\n", "may not use the network"),
    ],
)
def test_a_wrong_sample_is_noticed(text, complaint, outcome_of, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        (page := tmp_path / "page.md").write_text(text.replace("ADDRESS", str(server.getsockname())))
        status, told = outcome_of(page)
    assert status == 1
    assert complaint in told


def test_the_readme_shows_the_findings_that_the_manual_has_checked():
    (findings,) = re.findall(r"```text\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert all(line in (ROOT / "docs" / "watch.md").read_text() for line in findings.splitlines())


@pytest.mark.slow
def test_the_readme_example_learns(backend, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    exec(code.replace("architectures.torch", f"architectures.{backend}"), {})
    assert float(re.findall(r"accuracy: ([\d.]+);", capsys.readouterr().out)[-1]) > 0.5
