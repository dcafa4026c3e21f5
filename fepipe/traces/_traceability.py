"""The Trace that records what a run was made of."""

import hashlib
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fepipe._core.digest import digest
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Declaration, to_list
from fepipe._estimator._data import Data
from fepipe._estimator._provenance import describe_data
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever
from fepipe.traces._report import ReportTrace
from fepipe.traces._tracker import Tracker, run_settings


def _code(script: Path) -> dict[str, object]:
    facts: dict[str, object] = {"Python": platform.python_version(), "system": platform.platform()}
    if script.is_file():
        facts |= {"script": script, "its SHA-256": hashlib.sha256(script.read_bytes()).hexdigest()}
    command = ["git", "describe", "--always", "--long", "--abbrev=40", "--dirty= with uncommitted changes"]
    with suppress(OSError, subprocess.SubprocessError):
        folder = script.parent if script.is_file() else None
        facts["commit"] = subprocess.run(
            command, cwd=folder, capture_output=True, check=True, text=True, timeout=10
        ).stdout.strip()
    return facts


def _packages() -> dict[str, object]:
    names = sorted(name for name in [*sys.modules] if "." not in name and name not in sys.stdlib_module_names)
    versions = {name: getattr(sys.modules[name], "__dict__", {}).get("__version__") for name in names}
    return {name: version for name, version in versions.items() if isinstance(version, str) and name[0] != "_"}


def _arguments(parts: Iterable[object]) -> dict[str, object]:
    facts: dict[str, object] = {}
    for number, part in enumerate(parts, 1):
        # A tracker's address or config may hold a password.
        given = part.given_arguments() if isinstance(part, Declaration) and not isinstance(part, Tracker) else {}
        shown = (f"{name}={value!r}" for name, value in given.items() if value not in (None, "..."))
        facts[f"{number}. {type(part).__name__}"] = ", ".join(shown)
    return facts


class Traceability(ReportTrace):
    """Write the run's report as `traceability.html`, with a section on what the run was made of.

    It has the checksum and Git commit of the script that makes this Trace, the settings, each op's and Trace's
    arguments, fingerprints of the data and the weights, and the versions of the imported packages. Text that was given
    to your own classes is left out.

    Args:
        save_path: the folder.
        extra_objects: further ops, Traces, Pipelines or Networks to list. Any other object is listed by its class.

    Attributes:
        facts: what it noted as the run began, by title and name.
    """

    def __init__(self, save_path: PathLike, extra_objects: object = None) -> None:
        super().__init__(path_argument("save_path", save_path) / "traceability.html")
        self._extra = [part for each in to_list(extra_objects) for part in (each, *ops_in(getattr(each, "ops", ())))]
        self._script = Path(self.declared_at.rpartition(":")[0]).absolute()
        self.facts: dict[str, dict[str, object]] = {}

    def on_begin(self, data: Data) -> None:
        system, network = self.system, self.system.network
        if system.mode == "test" and self.facts:
            return
        settings = {name: value for name, value in run_settings(system).items() if not name.startswith("ops/")}
        facts: dict[str, dict[str, object]] = {
            "Code": _code(self._script),
            "Settings": settings,
            "Data": {
                name: f"{found['length'] or 'an unknown number of'} samples, fingerprint {digest(found)}"
                for name, found in describe_data(system.pipeline).items()
            },
            "Pipeline": _arguments(ops_in(system.pipeline.ops)),
            "Network": _arguments(ops_in([*network.slicers, *network.ops, *network.postprocessing])),
            "Traces": _arguments(_items_ever(system.traces)),
            "Other objects": _arguments(self._extra),
            "Packages": _packages(),
        }
        self.facts = {title: found for title, found in facts.items() if found}
