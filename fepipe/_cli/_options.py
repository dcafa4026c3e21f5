"""Arguments that several commands share."""

import argparse
from typing import Any


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be True or False, but is {word!r}")
    return word.lower() == "true"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: $FEPIPE_DEVICE, or a GPU if there is one)")


def add_script(parser: argparse.ArgumentParser) -> None:
    """Give a command the arguments that `Script` reads."""
    parser.add_argument("file", metavar="FILE", help="a Python file")
    parser.add_argument("--hyperparameters", metavar="JSON", help="a file of arguments for the script's function")
    add_device(parser)
    parser.set_defaults(script_options=[])
    parser.epilog = (
        "Any other --name value is passed to the script's function, as a Python literal if it is one and the "
        "parameter is not annotated as str or Path. It overrides the JSON file. Set FEPIPE_TRACEBACK=1 to see "
        "fepipe's own frames in its errors."
    )


def add_run(parser: argparse.ArgumentParser, warmup: bool = True) -> None:
    """Give a command a script, and the options for running its Estimator."""
    add_script(parser)
    switch: dict[str, Any] = {"type": _truth, "nargs": "?", "const": True, "metavar": "True|False"}
    if warmup:
        parser.add_argument("--warmup", help="first try one batch of each configuration (default: True)", **switch)
    parser.add_argument("--eager", help="run TensorFlow op by op, for print and debuggers (default: False)", **switch)
    parser.add_argument("--summary", metavar="NAME", help="a name for the run")
    parser.add_argument(
        "--nproc", type=_count, metavar="N", help="train in N processes (ranks), which share each batch (default: 1)"
    )
    parser.add_argument(
        "--fsdp", help="with --nproc, split a large torch model over the processes (default: False)", **switch
    )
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
