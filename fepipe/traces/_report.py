"""The Trace that writes a run's report."""

from contextlib import ExitStack

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe.debug._report._page import Report, page_path, shortfall
from fepipe.debug._report._section import first_line
from fepipe.display._output import in_notebook
from fepipe.traces._own_files import OwnFiles, make_folder


class ReportTrace(Trace):
    """Write the run's HTML report at the end of `fit` and `test`, also after an error or Ctrl-C.

    It does nothing during the steps. `fepipe.debug.report` lists what the page holds; after `test` it has the results
    of `fit` too. If the file cannot be written, that error is raised, or added as a note to the run's own.

    If warm-up fails, no Trace has begun, so no page is written. Catch the error and call `report(estimator, path,
    error=error)`.

    Args:
        path: the .html file. An earlier run's file moves into the folder "earlier".
        show: in a notebook, also show the page.
        samples: also put samples of your data into the page, as `report` does.

    Attributes:
        report: the latest Report, or None.
    """

    # The first to join the run's clean-up is the last to leave it, and so sees every Trace's results and errors.
    run_order = TraceOrder.REPORT
    rank_zero_only = True

    def __init__(self, path: PathLike = "report.html", *, show: bool = True, samples: bool = False) -> None:
        super().__init__()
        self.path = page_path(path)
        self.show = checks.flag("show", show)
        self.samples = checks.flag("samples", samples)
        self.report: Report | None = None
        self._files = OwnFiles()

    def on_prepare(self, cleanup: ExitStack) -> None:
        make_folder(self.path.parent)
        cleanup.push(self._finish)

    def _finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        complain = warn if error is None else error.add_note
        try:
            self.report = Report(self.system, error, self.samples)
            self._deliver(self.report)
        except Exception as failure:
            if error is None:
                failure.add_note(f"The run itself has ended well, but ReportTrace could not write {self.path}.")
                raise
            complain(f"Then ReportTrace could not write {self.path}. {first_line(failure)}")
        else:
            if self.report.failures:
                complain(shortfall(self.report))

    def _deliver(self, report: Report) -> None:
        self._files.begin(self.system)
        with self._files.writing(self.path):
            report.save(self.path)
        if self.system.log_steps is not None:
            print(f"Saved {self.path}", flush=True)
        if self.show and in_notebook():
            from IPython.display import display

            display(report)
