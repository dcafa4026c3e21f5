"""Load a user's script, and call its functions with arguments from the command line."""

import argparse
import ast
import importlib.machinery
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

from fepipe import compat
from fepipe._cli._options import add_device
from fepipe._core.blame import did_you_mean, quoted
from fepipe._estimator._estimator import Estimator
from fepipe.backends._registry import missing_framework
from fepipe.errors import ConfigError

T = TypeVar("T")


def add_script(parser: argparse.ArgumentParser) -> None:
    """Give a command the arguments that `Script.from_args` reads."""
    parser.add_argument("file", metavar="FILE", help="a Python file")
    parser.add_argument("--hyperparameters", metavar="JSON", help="a file of arguments for the script's function")
    add_device(parser)
    parser.set_defaults(script_options=[])
    parser.epilog = (
        "Any other --name value is passed to the script's function, as a Python literal if it is one and the "
        "parameter is not annotated as str or Path. It overrides the JSON file. Set FEPIPE_TRACEBACK=1 to see "
        "fepipe's own frames in its errors."
    )


class Script:
    """A Python file, imported with its folder on the import path, and the keyword arguments for its functions."""

    def __init__(self, path: str, arguments: dict[str, Any], options: Sequence[str] = ()) -> None:
        self.path, self.arguments, self._options = path, arguments, options
        self._module = _load(Path(path).expanduser().absolute())

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        stored = _read_hyperparameters(args.hyperparameters) if args.hyperparameters else {}
        return cls(args.file, stored, args.script_options)

    def defines(self, name: str) -> bool:
        return callable(getattr(self._module, name, None))

    def estimator(self) -> Estimator:
        return self.make("get_estimator", Estimator)

    def make(self, name: str, kind: type[T]) -> T:
        made = self.call(name)
        if not isinstance(made, kind):
            raise ConfigError(f"{name} in {self.path} must return a fepipe.{kind.__name__}, but returned {made!r:.80}.")
        return made

    def call(self, name: str, **more: Any) -> Any:
        if not self.defines(name):
            own = [
                key
                for key, value in vars(self._module).items()
                if inspect.isfunction(value) and value.__module__ == self._module.__name__
            ]
            raise ConfigError(f"{self.path} must define a function {name}. Its functions: {quoted(own)}.")
        function = getattr(self._module, name)
        parameters = inspect.signature(function).parameters
        arguments = self.arguments | dict(_read_option(option, parameters) for option in self._options) | more
        _check_arguments(f"{name} in {self.path}", function, arguments)
        with _naming_a_missing_framework():
            return function(**arguments)


@contextmanager
def _naming_a_missing_framework() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (clearer := missing_framework(error)) is None:
            raise
        raise clearer.with_traceback(error.__traceback__) from None


def _load(path: Path) -> ModuleType:
    import cloudpickle

    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py")]
        raise ConfigError(f"There is no file {path}.{did_you_mean(path.name, nearby)}")
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "__fepipe_script__"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__loader__ = str(path), loader
    sys.path.insert(0, str(path.parent))
    compat.install()
    # As with `python FILE`, workers get the script's classes without running it again.
    cloudpickle.register_pickle_by_value(module)
    with _naming_a_missing_framework():
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _check_arguments(title: str, function: Any, arguments: dict[str, Any]) -> None:
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in arguments:
            if name not in named:
                raise ConfigError(
                    f"{title} has no argument {name!r}. It takes: {quoted(named)}.{did_you_mean(name, named)}"
                )
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in arguments]:
        raise ConfigError(f"{title} needs {' '.join(f'--{name} VALUE' for name in missing)}.")


def _annotated(parameter: inspect.Parameter | None) -> set[str]:
    """Name the types that an annotation allows, but for None. It may be text, so it is read as text."""
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    annotation = parameter.annotation
    written = annotation.__name__ if type(annotation) is type else str(annotation)
    return {word.rpartition(".")[2] for word in re.findall(r"[\w.]+", written)} - {"None", "Optional", "Union"}


def _read_option(option: str, parameters: Mapping[str, inspect.Parameter]) -> tuple[str, Any]:
    flag, has_value, text = option.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    parameter = parameters.get(name)
    kinds = _annotated(parameter) or ({"bool"} if parameter and type(parameter.default) is bool else set())
    # As text, "false" would count as true.
    literal = text.capitalize() if text.lower() in ("true", "false") else text
    try:
        value = ast.literal_eval(literal) if has_value else True
    except (ValueError, SyntaxError, TypeError):
        value = text
    # Python reads the folder 2024_01 as the number 202401.
    is_name = type(value) is int and "_" in text and text != f"{value:_}"
    is_text = bool(has_value and kinds and kinds <= {"str", "Path"}) and not isinstance(value, str | None)
    if kinds == {"bool"} and text.lower() in ("no", "n", "off"):
        raise ConfigError(f"{flag} is True or False, and the text {text!r} would count as True. Write {flag} False.")
    return name, text if is_name or is_text else value


def _read_hyperparameters(path: str) -> dict[str, Any]:
    try:
        arguments = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the hyperparameters in {path} as JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ConfigError(f'{path} must hold an object such as {{"epochs": 2}}, but holds {arguments!r:.60}.')
    return arguments
