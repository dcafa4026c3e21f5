"""Test the Estimator that a file's get_estimator returns."""

from argparse import ArgumentParser, Namespace

from fepipe._cli._options import add_run_options, run_options
from fepipe._cli._script import Script, add_script


def configure(parser: ArgumentParser) -> None:
    add_script(parser)
    add_run_options(parser, warmup=False)


def execute(args: Namespace) -> None:
    Script.from_args(args).estimator().test(**run_options(args))
