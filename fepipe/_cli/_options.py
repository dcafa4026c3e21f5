"""Arguments that several commands share."""

import argparse
from typing import Any


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be True or False, but is {word!r}")
    return word.lower() == "true"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: $FEPIPE_DEVICE, or a GPU if there is one)")


def add_run_options(parser: argparse.ArgumentParser, warmup: bool = True) -> None:
    switch: dict[str, Any] = {"type": _truth, "nargs": "?", "const": True, "metavar": "True|False"}
    if warmup:
        parser.add_argument("--warmup", help="first try one batch of each configuration (default: True)", **switch)
    parser.add_argument("--eager", help="run TensorFlow op by op, for print and debuggers (default: False)", **switch)
    parser.add_argument("--summary", metavar="NAME", help="a name for the run")


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return those arguments of `fit` and `test` that were given."""
    given = {name: getattr(args, name, None) for name in ("summary", "warmup", "eager")}
    return {name: value for name, value in given.items() if value is not None}
