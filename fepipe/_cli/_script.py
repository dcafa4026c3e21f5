"""Load a user's script, and call its functions with arguments from the command line."""

import argparse
import ast
import importlib.machinery
import inspect
import json
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from fepipe import compat
from fepipe._core.blame import did_you_mean, quoted
from fepipe._estimator._estimator import Estimator
from fepipe.backends._registry import naming_missing_framework
from fepipe.errors import ConfigError

T = TypeVar("T")


class Script:
    """A Python file, imported with its folder on the import path, and the keyword arguments for its functions."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.path = args.file
        self._stored = _read_hyperparameters(args.hyperparameters) if args.hyperparameters else {}
        self._options = args.script_options
        self._module = _load(Path(self.path).expanduser().absolute())

    def defines(self, name: str) -> bool:
        return callable(getattr(self._module, name, None))

    def estimator(self) -> Estimator:
        return self.make("get_estimator", Estimator)

    def make(self, name: str, kind: type[T]) -> T:
        made = self.call(name)
        if not isinstance(made, kind):
            raise ConfigError(f"{name} in {self.path} must return a fepipe.{kind.__name__}, but returned {made!r:.80}.")
        return made

    def call(self, name: str, **more: object) -> object:
        if not self.defines(name):
            functions = {key: value for key, value in vars(self._module).items() if inspect.isfunction(value)}
            own = [key for key, function in functions.items() if function.__module__ == self._module.__name__]
            hint = f"If it does not use fepipe, run `fepipe watch {self.path}`."
            raise ConfigError(f"{self.path} must define a function {name}. Its functions: {quoted(own)}. {hint}")
        function = getattr(self._module, name)
        parameters = inspect.signature(function).parameters
        arguments = self._stored | dict(_read_option(option, parameters) for option in self._options) | more
        _check_arguments(f"{name} in {self.path}", parameters.values(), arguments)
        with naming_missing_framework():
            return function(**arguments)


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
    with naming_missing_framework():
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _check_arguments(title: str, parameters: Collection[inspect.Parameter], arguments: Collection[str]) -> None:
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in arguments:
        if name not in named and not takes_any:
            hint = did_you_mean(name, named)
            raise ConfigError(f"{title} has no argument {name!r}. It takes: {quoted(named)}.{hint}")
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in arguments]:
        raise ConfigError(f"{title} needs {' '.join(f'--{name} VALUE' for name in missing)}.")


def _annotated(parameter: inspect.Parameter | None) -> set[str]:
    """Name the types that an annotation allows, but for None. It may be text, so it is read as text."""
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    annotation = parameter.annotation
    written = annotation.__name__ if type(annotation) is type else str(annotation)
    return {word.rpartition(".")[2] for word in re.findall(r"[\w.]+", written)} - {"None", "Optional", "Union"}


def _read_option(option: str, parameters: Mapping[str, inspect.Parameter]) -> tuple[str, object]:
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


def _read_hyperparameters(path: str) -> dict[str, object]:
    try:
        arguments = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the hyperparameters in {path} as JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ConfigError(f'{path} must hold an object such as {{"epochs": 2}}, but holds {arguments!r:.60}.')
    return arguments
