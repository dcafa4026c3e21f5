"""Make the modules of `fastestimator` out of the table of names, as they are imported."""

import importlib.abc
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from fepipe._core.hooks import WORKER_SETUP
from fepipe.compat._advice import show_advice_for_uncaught_errors
from fepipe.compat._lacking import explain_lack
from fepipe.compat._names import MODULES, ROOT, VERSION, members
from fepipe.errors import ConfigError, FepipeError


class MissingNameError(FepipeError, AttributeError):
    """FastEstimator has this name, or a script thinks so, and fepipe has not."""


class MissingModuleError(FepipeError, ModuleNotFoundError):
    """The same, in an import."""


def _look_up(module: str, name: str) -> object:
    """Find a name on first use, so that no framework is imported before the script asks for it."""
    if name in MODULES[module]:
        source, _, attribute = MODULES[module][name].partition(":")
        return getattr(importlib.import_module(source), attribute)
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    raise MissingNameError(explain_lack(module, name))


class _Finder(importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != ROOT:
            return None
        if name not in MODULES:
            # `from a import b` hides the AttributeError, but then tries `a.b` as a module, if `a` is a package.
            # It would hide this error too if it had a `name`.
            parent, _, last = name.rpartition(".")
            raise MissingModuleError(explain_lack(parent, last))
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """Fill a plain module, the only kind that cloudpickle can send to a worker."""
        name = module.__name__
        vars(module).update(
            __getattr__=partial(_look_up, name), __dir__=partial(members, name), __all__=list(MODULES[name])
        )
        if name == ROOT:
            vars(module)["__version__"] = VERSION


_FINDER = _Finder()


def install() -> None:
    """Make `import fastestimator` give fepipe, here and in the Pipeline's workers. A second call does nothing.

    Call it before the first import of `fastestimator`, which it replaces if that is installed. From then on, an
    uncaught error that comes from an idiom of TensorFlow 2.15 also says what to change.
    """
    if _FINDER in sys.meta_path:
        return
    if sys.modules.get(ROOT) is not None:
        raise ConfigError(
            "FastEstimator itself has already been imported. Call fepipe.compat.install() before the first import "
            "of fastestimator; in a notebook, restart the kernel."
        )
    sys.meta_path.insert(0, _FINDER)
    WORKER_SETUP.append(install)
    show_advice_for_uncaught_errors()
