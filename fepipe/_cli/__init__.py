"""The `fepipe` command.

Each module of `_commands` is a subcommand. Its docstring is the help, `configure(parser)` adds its arguments, and
`execute(args)` does the work and returns the exit status, or None for 0.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Collection, Sequence

from fepipe._cli._quiet import quieten_tensorflow
from fepipe._cli._reporting import report

_COMMANDS = ("demo", "train", "test", "run", "check", "scan", "replay", "diagnostics", "env")
_INTERRUPTED = 130


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    package = sys.modules["fepipe"]
    parser = argparse.ArgumentParser(prog="fepipe", description=package.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fepipe {package.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"fepipe._cli._commands._{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        command.set_defaults(execute=module.execute)
        module.configure(command)
    return parser, commands.choices


def _paired(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Join `--name value` into one word, since argparse cannot know that an option of the script's takes a value."""
    paired: list[str] = []
    for word in words:
        is_open = paired and paired[-1].startswith("--") and "=" not in paired[-1] and paired[-1] not in switches
        if is_open and not word.startswith("--"):
            paired[-1] += f"={word}"
        else:
            paired.append(word)
    return paired


def _parse(words: list[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    command = commands.get(words[0]) if words else None
    if command is None or command.get_default("script_options") is None or "--help" in words:
        return parser.parse_args(words or ["--help"])
    args, unknown = command.parse_known_args(_paired(words[1:], command.get_default("switches") or ()))
    if stray := [word for word in unknown if not word.startswith("--")]:
        command.error(f"unexpected {stray[0]!r}; give the script's arguments as --name value")
    args.script_options = unknown
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    quieten_tensorflow()
    if getattr(args, "device", None):
        os.environ["FEPIPE_DEVICE"] = args.device
    try:
        return args.execute(args) or 0
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        report(error)
        return 1
