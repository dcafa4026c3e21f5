"""The tutorial notebook runs in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tutorial.ipynb"


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_it_is_kept_without_outputs():
    assert outputs_of(nbformat.read(NOTEBOOK, as_version=4)) == []


@pytest.mark.slow
def test_it_trains_with_its_own_ops_in_workers(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.chdir(tmp_path)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    # A relative name, since the path of a socket may have only about 100 characters.
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    NotebookClient(notebook, km=kernel, timeout=300).execute(cleanup_kc=True)

    outputs = outputs_of(notebook)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "FepipeWarning" not in printed
    assert "2 worker processes" in printed
    assert "Bit-identical: True" in printed
    assert float(re.findall(r"accuracy: ([\d.]+);", printed)[-1]) > 0.7
    assert re.search(r"doubts: \d+;", printed)
    assert re.search(r"NaN first appears in .*LambdaOp.*index 412", printed, re.DOTALL)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
