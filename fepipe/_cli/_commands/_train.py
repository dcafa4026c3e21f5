"""Train the Estimator that a script's get_estimator returns."""

from argparse import Namespace

from fepipe._cli._options import add_run, run_options
from fepipe._cli._script import Script

configure = add_run


def execute(args: Namespace) -> None:
    Script(args).estimator().fit(**run_options(args))
