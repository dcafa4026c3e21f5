"""Say what to install when a feature's library is absent."""

from importlib.util import find_spec


def require_extra(package: str, extra: str, purpose: str, kind: type[Exception] = ModuleNotFoundError) -> None:
    if find_spec(package) is None:
        raise kind(
            f"{purpose} needs {package}. Install it with `pip install {package}`, or install fepipe with its extra: "
            f'`pip install ".[{extra}]"` in a clone.'
        )
