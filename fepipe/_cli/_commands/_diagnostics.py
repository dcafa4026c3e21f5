"""Make short reports from tensor statistics, INF_CHECK logs and checkpoints.

`DUMP_DIAGNOSTICS=1 python train.py > dump.txt` makes a dump, and `INF_CHECK=1 python train.py 2> run.log` a log.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from fepipe.debug._diagnostics import _reports as reports
from fepipe.debug._diagnostics._checkpoints import compare_epochs
from fepipe.debug._diagnostics._format import write_text


def configure(parser: ArgumentParser) -> None:
    choices = parser.add_subparsers(title="reports", metavar="REPORT", required=True)

    def add(report: Callable[..., list[str]], *arguments: str) -> ArgumentParser:
        about = report.__doc__ or ""
        command = choices.add_parser(report.__name__, help=about.partition("\n")[0], description=about)
        command.add_argument("-o", "--output-file", metavar="PATH", help="write here (default: standard output)")
        command.set_defaults(report=report, arguments=arguments)
        return command

    for show in (reports.show_infinite, reports.show_rms, reports.show_eigs):
        add(show, "file").add_argument("file", nargs="?", default="-", help="a dump or log (default: standard input)")
    for measure in (reports.param_importance, reports.param_magnitude):
        command = add(measure, "file", "file2")
        command.add_argument("file", help="a dump, or - for standard input")
        command.add_argument("file2", nargs="?", help="a later dump to compare it with")
    command = add(compare_epochs, "checkpoint1", "checkpoint2", "summarize")
    command.add_argument("checkpoint1", help="the earlier file")
    command.add_argument("checkpoint2", help="the later file")
    command.add_argument("--summarize", action="store_true", help="add the mean difference of each group of weights")


def execute(args: Namespace) -> None:
    rows = args.report(*(getattr(args, name) for name in args.arguments))
    write_text("".join(f"{row}\n" for row in rows), args.output_file)
