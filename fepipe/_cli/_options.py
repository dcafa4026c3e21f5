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
    parser.add_argument("--nproc", type=_count, metavar="N", help="run as N ranks, which share each batch (default: 1)")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the ranks on a Ray cluster: its address, auto, or local for a new one"
    )


def _count(word: str) -> int:
    if not word.isdigit() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, but is {word!r}")
    return int(word)


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return those arguments of `fit` and `test` that were given."""
    given = {name: getattr(args, name, None) for name in ("summary", "warmup", "eager")}
    return {name: value for name, value in given.items() if value is not None}
