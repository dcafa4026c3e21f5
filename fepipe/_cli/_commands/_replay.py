"""Run a failed step again from its capsule file, with the script's present code.

The exit status is 1 if the step still fails, and 0 if it is now clean.
"""

from argparse import ArgumentParser, Namespace

from fepipe._cli._options import add_script
from fepipe._cli._script import Script
from fepipe.debug import replay


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("capsule", metavar="CAPSULE", help="a file that NaNTrace or SpikeTrace left in its save_dir")
    add_script(parser)
    parser.add_argument("--pdb", action="store_true", help="open the debugger in the op or layer that fails")
    parser.set_defaults(switches=("--pdb",))


def execute(args: Namespace) -> int:
    result = replay(args.capsule, Script(args).estimator(), debugger=args.pdb)
    print(result)
    return 0 if result.clean else 1
