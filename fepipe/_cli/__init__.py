"""The `fepipe` command.

Each module of `_commands` is a subcommand. Its docstring is the help, `configure(parser)` adds its arguments, and
`execute(args)` does the work and returns the exit status, or None for 0.
"""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Collection, Sequence

from fepipe._cli import _ranks as ranks
from fepipe._cli._quiet import quieten_tensorflow
from fepipe._cli._ray import launch_on_ray, with_environment
from fepipe._cli._script import Script
from fepipe._core.cluster import SHARDING, job_name, this_rank
from fepipe._core.draws import derive_key
from fepipe._core.files import is_library_file
from fepipe._core.seeds import seed_globally
from fepipe.compat._advice import add_advice
from fepipe.errors import ConfigError, FepipeError

_COMMANDS = ("demo", "watch", "train", "test", "run", "check", "scan", "replay", "diff", "diagnostics", "env")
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


def run(words: list[str]) -> int:
    """Carry a command out, or start the ranks that will."""
    args = _parse(words)
    if getattr(args, "leaves_ranks_alone", False):
        return int(args.execute(args))
    if getattr(args, "device", None):
        os.environ["FEPIPE_DEVICE"] = args.device
    if this_rank().count > 1:
        seed_globally(derive_key(job_name()) % 2**32)
        if getattr(args, "fsdp", None):
            os.environ[SHARDING] = "1"
    elif getattr(args, "ray", None):
        _run_on_ray(words, args)
        return 0
    elif (getattr(args, "nproc", None) or 1) > 1:
        return ranks.launch(words, args.nproc)
    elif getattr(args, "fsdp", None):
        raise ConfigError("--fsdp shards a model over several ranks. Say how many, as in --nproc 2 --fsdp.")
    quieten_tensorflow()
    return args.execute(args) or 0


def _run_on_ray(words: list[str], args: argparse.Namespace) -> None:
    if (args.nproc or 1) < 2:
        raise ConfigError("--ray needs the number of ranks, which is 2 or more, as in --nproc 4.")
    on_cpu = os.environ.get("FEPIPE_DEVICE") == "cpu"
    # Each framework has its own kind of Trainer, and only the script tells which it uses.
    with with_environment(FEPIPE_DEVICE="cpu"):
        backend = Script(args).estimator().network.backend
    launch_on_ray(words, args.nproc, args.ray, "torch" if backend is None else backend.name, on_cpu)


def _described(error: BaseException) -> str:
    """Show only the user's frames for fepipe's own errors, unless $FEPIPE_TRACEBACK is set, and all for any other."""
    add_advice(error)
    summary = traceback.TracebackException.from_exception(error)
    if isinstance(error, FepipeError) and not os.environ.get("FEPIPE_TRACEBACK"):
        link: traceback.TracebackException | None = summary
        while link is not None:
            link.stack[:] = [frame for frame in link.stack if not is_library_file(frame.filename)]
            link = link.__cause__ or link.__context__
    return "".join(summary.format())


def main(argv: Sequence[str] | None = None) -> int:
    launched = ranks.follow_launcher()
    try:
        return run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        status = _INTERRUPTED
        if this_rank().number == 0:
            print("\nInterrupted.", file=sys.stderr)
    except Exception as error:
        status = 1
        sys.stdout.flush()
        if launched:
            ranks.hand_in(error, _described(error))
        else:
            print(_described(error), end="", file=sys.stderr)
    return ranks.leave_at_once(status) if this_rank().count > 1 else status
