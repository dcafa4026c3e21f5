"""Run any training script unchanged, and say what is wrong with it.

fepipe's options come first, and all that follows the script is the script's. The exit status is the script's own if it
failed, else 1 if a finding is an error, else 0.
"""

import json
import os
import runpy
import sys
import traceback
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from fepipe._core.blame import did_you_mean
from fepipe._core.cluster import this_rank
from fepipe._core.files import PACKAGE_FOLDER, replacing
from fepipe.errors import ConfigError

_INTERRUPTED = 130
_OPTIONS = ("--steps", "--report", "--json", "--ignore", "--seconds")


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT.py | -m MODULE) [ITS ARGUMENTS]"
    parser.add_argument("--steps", type=int, metavar="N", help="stop after this many steps of the optimizer")
    parser.add_argument("--report", metavar="FILE.html", help="write the findings and the losses as a page")
    parser.add_argument("--json", metavar="FILE", help="write the findings as JSON")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="hide these findings; repeat it, or use commas"
    )
    parser.add_argument(
        "--seconds", type=float, default=120, help="the longest that the checks may take (default: 120)"
    )
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=REMAINDER, help="the script and its arguments")
    parser.set_defaults(leaves_ranks_alone=True)


def _output(name: str | None) -> Path | None:
    """The script may change the working folder. Rank 0 writes the file that was named, and others one beside it."""
    if name is None:
        return None
    path = Path(name).expanduser().absolute()
    if path.is_dir() or path.suffix == ".py":
        raise ConfigError(f"Cannot write the findings to {name}. Name a file for them, and then the script.")
    rank = this_rank().number
    return path.with_stem(f"{path.stem}-rank-{rank}") if rank else path


def _require_script(name: str) -> None:
    if not os.path.isfile(name):
        nearby = [file.name for file in Path(name).parent.glob("*.py")]
        hint = " Leave out the word python." if name.startswith("python") else did_you_mean(Path(name).name, nearby)
        raise ConfigError(f"There is no file {name}.{hint}")
    if name.endswith(".ipynb"):
        raise ConfigError(f"{name} is a notebook. In it, train inside `with fepipe.debug.watch():`.")


def _late_options(script: str, *arguments: str) -> list[str]:
    """List fepipe's options that went to a script which does not mention them."""
    source = Path(script).read_bytes()
    given = {word.partition("=")[0] for word in arguments}
    return [option for option in _OPTIONS if option in given and option.encode() not in source]


def _run_as_main(words: list[str], is_module: bool) -> None:
    sys.argv = list(words)
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        return
    # runpy would change sys.argv, and empty the module before the script's exit handlers run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path = os.path.abspath(words[0])
    main.__loader__ = loader = SourceFileLoader("__main__", path)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _show(error: BaseException) -> None:
    """Print the traceback that Python would have."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith((PACKAGE_FOLDER, "<frozen runpy")):
        frames = frames.tb_next
    with suppress(ValueError):
        sys.stdout.flush()
    if sys.excepthook is sys.__excepthook__:
        traceback.print_exception(type(error), error, frames)
    else:
        sys.excepthook(type(error), error, frames)


def _status_of(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 0 if error is None else _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def execute(args: Namespace) -> int:
    from fepipe.debug._report._page import page_path
    from fepipe.debug._watch._page import write_page
    from fepipe.debug._watch._watch import watch

    is_module = args.module is not None
    if not (words := [*(args.module or ()), *args.script]):
        raise ConfigError("Name the script to run, as in `fepipe watch train.py --epochs 1`.")
    if not is_module:
        _require_script(words[0])
    late = [] if is_module else _late_options(*words)
    report, listing = _output(args.report and str(page_path(args.report))), _output(args.json)
    codes = [code.strip() for entry in args.ignore for code in entry.split(",")]
    process = os.getpid()
    result = failure = None
    try:
        with watch(steps=args.steps, ignore=codes, seconds=args.seconds) as result:
            try:
                _run_as_main(words, is_module)
            except SystemExit as error:
                if not isinstance(error.code, int | None):
                    print(error.code, file=sys.stderr)
                raise
            except (Exception, KeyboardInterrupt) as error:
                _show(error)
                raise
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if result is None:
            raise
        failure = error if _status_of(error) else None
    is_first = not this_rank().number
    if os.getpid() == process and (is_first or result.findings):
        if listing is not None:
            with replacing(listing) as temporary:
                temporary.write_text(json.dumps(result.to_dict(), indent=2) + "\n", encoding="utf-8")
        if report is not None:
            write_page(report, words[0], result, failure)
        if late and _status_of(failure) in (0, _INTERRUPTED):
            note = f"The script got {', '.join(late)}. Options for fepipe go before {words[0]}."
            with suppress(OSError, ValueError):  # The script may have closed the stream.
                print(f"fepipe: {note}", file=sys.stderr)
    # A launcher ends the whole job when one rank fails, perhaps while the first is still saving.
    return _status_of(failure) or int(is_first and not result.ok)
