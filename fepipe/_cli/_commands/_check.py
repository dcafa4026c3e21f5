"""Take trial steps with a script's Estimator, and find bugs that raise no error.

The exit status is 1 if a finding is an error, and 0 if there are only warnings.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout

from fepipe._cli._options import add_script
from fepipe._cli._quiet import redirected
from fepipe._cli._script import Script


def configure(parser: ArgumentParser) -> None:
    add_script(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and all else on stderr")
    parser.set_defaults(switches=("--json",))
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="hide these findings; repeat it, or use commas"
    )
    parser.add_argument("--epoch", type=int, default=1, help="the epoch whose data and ops to use (default: 1)")
    parser.add_argument("--report", metavar="FILE.html", help="also write the HTML report")


def execute(args: Namespace) -> int:
    from fepipe.debug import check, report

    codes = [code.strip() for entry in args.ignore for code in entry.split(",")]
    with ExitStack() as stack:
        if args.json:
            sys.stdout.flush()
            stack.enter_context(redirected(1, 2))
            stack.enter_context(redirect_stdout(sys.stderr))
        estimator = Script(args).estimator()
        stack.callback(estimator.pipeline.close)
        result = check(estimator, epoch=args.epoch, ignore=codes)
        if args.report:
            report(estimator, args.report)
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    return 0 if result.ok else 1
