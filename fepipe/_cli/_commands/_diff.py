"""Find the first value that differs between two runs, or record one run for later.

Each run is a Python file with a get_estimator, or a recording. Name one file twice to find what makes it differ from
run to run. The exit status is 0 if they are the same but for rounding, and 1 if not.
"""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from fepipe._cli._options import add_script
from fepipe._cli._script import Script
from fepipe.errors import ConfigError


def configure(parser: ArgumentParser) -> None:
    add_script(parser)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="the file to compare it with")
    parser.add_argument("--steps", type=int, default=5, help="how many steps to compare (default: 5)")
    parser.add_argument("--record", metavar="RECORDING", help="write the run of FILE here, and compare nothing")


def _recorded(args: Namespace, file: str, target: Path) -> Path | None:
    """A process of its own keeps one script's imports, seeds and settings from the other."""
    if Path(file).suffix != ".py":
        return Path(file)
    options = [*args.script_options, *(["--hyperparameters", args.hyperparameters] if args.hyperparameters else [])]
    command = [sys.executable, "-m", "fepipe", "diff", file, f"--steps={args.steps}", f"--record={target}", *options]
    return None if subprocess.run(command, check=False).returncode else target


def execute(args: Namespace) -> int:
    from fepipe.debug import diff, record

    if (args.other is None) == (args.record is None):
        raise ConfigError("Give either a second file to compare with, or --record and a name for the recording.")
    if args.record is not None:
        if Path(args.record).suffix == ".py":
            raise ConfigError(f"--record would overwrite the script {args.record}. Name a file such as run.recording.")
        with redirect_stdout(sys.stderr):
            record(Script(args).estimator(), args.record, steps=args.steps)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        first = _recorded(args, args.file, Path(folder, "a"))
        second = first and _recorded(args, args.other, Path(folder, "b"))
        if first is None or second is None:
            return 2
        result = diff(first, second, steps=args.steps)
    print(result)
    return 0 if result.same else 1
