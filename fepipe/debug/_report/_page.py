"""Put the sections together, and write the page."""

import html
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import fepipe
from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import preserved
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._system import System
from fepipe.debug._report import _graphs, _history, _jumps, _labels, _records, _results, _samples
from fepipe.debug._report._section import Block, FinishedRun, NotCollectedError, first_line
from fepipe.errors import ConfigError

# A section yields blocks. It is left out if it yields none, and listed as missing if it raises NotCollectedError.
SECTIONS: dict[str, Callable[[FinishedRun], Iterable[Block]]] = {
    "Error": _results.error,
    "Tests": _records.tests,
    "Findings": _results.findings,
    "NaN incidents": _results.incidents,
    "Spikes": _jumps.spikes,
    "Difference": _jumps.difference,
    "Curves": _history.curves,
    "Labels": _labels.suspects,
    "Profile": _results.profile,
    "Layers": _results.layers,
    "Memory": _results.memory,
    "Samples": _samples.batches,
    "Graph": _graphs.graphs,
    "Provenance": _records.provenance,
}


def page_path(path: PathLike) -> Path:
    checked = path_argument("path", path)
    if checked.suffix.lower() not in (".html", ".htm") or checked.is_dir():
        found = "a folder" if checked.is_dir() else "not named like a page"
        raise ConfigError(f"Cannot save a report as {checked}, which is {found}. Name a file that ends in .html.")
    return checked


def _facts(system: System) -> dict[str, str]:
    backend = system.network.backend
    devices = f", {system.num_devices} GPU" if system.num_devices else ""
    logged = system.summary.history.get("train")
    seconds = list(logged.get("total_time(sec)", {}).values()) if logged else []
    facts = {
        "started": time.strftime("%Y-%m-%d %H:%M", time.strptime(system.experiment_time, "%Y%m%d-%H%M%S")),
        "epoch": f"{system.epoch_idx} of {system.total_epochs}" if system.total_epochs else str(system.epoch_idx),
        "steps": f"{system.progress.step:,}" + (f" of {system.max_steps:,}" if system.max_steps else ""),
        "training time": f"{seconds[-1]:,.1f} s" if seconds else "",
        "backend": "" if backend is None else backend.name + devices,
        "seed": str(system.pipeline.seed),
    }
    return {name: value for name, value in facts.items() if value}


def render_page(**values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        # A value with an `__html__` method would get past autoescape.
        finalize=lambda value: str.__str__(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda value: type(value).__name__
    # A file's name may hold surrogates, which UTF-8 cannot.
    return environment.get_template("page.html").render(values).encode(errors="backslashreplace").decode()


class Report:
    """A page about a run. `html` is its text, `save` writes it, and a notebook shows it.

    Attributes:
        sections: the titles of the sections that it has.
        missing: how to get each of the others, by title.
        failures: the error of each part that could not be made. The page shows them too.
        path: where it was last saved, or None.
    """

    def __init__(self, system: System, error: BaseException | None, samples: bool = False) -> None:
        run = FinishedRun(system, error, samples)
        sections = {}
        self.missing: dict[str, str] = {}
        self.path: Path | None = None
        # Importing a library may draw from `random`.
        with preserved(RandomGenerators()):
            for title, make in SECTIONS.items():
                try:
                    if blocks := run.attempt(f"The {title} section", make):
                        sections[title] = blocks
                except NotCollectedError as advice:
                    self.missing[title] = str(advice)
            values = {
                "title": system.summary.name or "Run report",
                "outcome": error and ("interrupted" if isinstance(error, KeyboardInterrupt) else "failed"),
                "facts": _facts(system),
                "sections": sections,
                "missing": self.missing,
                "version": fepipe.__version__,
            }
            self.html = render_page(**values, links=True)
            # Within a frame, a link to a section would load the notebook itself.
            self._framed = render_page(**values, links=False)
        self.sections = list(sections)
        # The errors' tracebacks would keep batches and models alive.
        self.failures = {part: first_line(failure) for part, failure in run.failures.items()}

    def __repr__(self) -> str:
        place = f"in {self.path}" if self.path else "not saved; .save('report.html') writes it"
        lines = [f"Report with {', '.join(self.sections)}: {place}"]
        return "\n".join([*lines, *(f"No {title}: {advice}" for title, advice in self.missing.items())])

    def _repr_html_(self) -> str:
        style = "width:100%;height:720px;border:1px solid #ccc;resize:vertical"
        return f'<iframe sandbox title="fepipe report" style="{style}" srcdoc="{html.escape(self._framed)}"></iframe>'

    def save(self, path: PathLike) -> Path:
        """Write a file whose name ends in .html."""
        path = page_path(path)
        with replacing(path) as temporary:
            temporary.write_text(self.html, encoding="utf-8")
        self.path = path
        return path


def shortfall(made: Report) -> str:
    lines = (f"The report is incomplete. {part} could not be made. {why}" for part, why in made.failures.items())
    return "\n".join(lines)


def report(
    estimator: Estimator, path: PathLike | None = None, *, error: BaseException | None = None, samples: bool = False
) -> Report:
    """Make one HTML page about the Estimator's latest run, which opens in any browser with no network.

    | Section | Needs |
    |---|---|
    | Curves, Graph | nothing; the Estimator's `log_steps` sets the curves' detail |
    | Error | `error` |
    | Findings, Difference | an earlier `check` or a CheckTrace; an earlier `diff` |
    | NaN incidents, Spikes, Labels | NaNTrace, SpikeTrace, MislabelTrace |
    | Profile, Layers, Memory | ProfileTrace, DiagnosticsTrace, MemoryTrace |
    | Tests, Provenance | TestReport, Traceability |
    | Samples | `samples=True` |

    It loads a batch from each dataset and takes a trial step in each mode, which changes nothing. After an error other
    than a NonFiniteError or a SpikeError no dataset or op runs again, so the samples and the graph's shapes are left
    out. A section that fails shows the failure in its place, and gives a warning.

    The page has no script, and its Content-Security-Policy forbids scripts and all loading. By default it holds no
    sample of your data, and names samples by index. It always holds the names of keys, classes and datasets, and paths
    and lines of your source. It also quotes errors and findings, which may include a value such as a label.

    Args:
        path: the .html file to write. Without one, `.save` the result or show it in a notebook.
        error: the exception that ended the run, to be shown first.
        samples: also show your data: a batch of each dataset, the samples behind a NaN with their files and
            values, and text or arrays that the run has logged.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"report needs the Estimator that has run, but got {type(estimator).__name__}.")
    if not isinstance(error, BaseException | None):
        raise ConfigError(f"error must be the exception that ended the run, but is {error!r:.60}.")
    path = None if path is None else page_path(path)
    made = Report(estimator.system, error, checks.flag("samples", samples))
    if path is not None:
        made.save(path)
    if made.failures:
        warn(shortfall(made))
    return made
