"""Short reports from dumps and logs. Each returns its rows of text.

A dump may stand inside a log, with prefixes, colours, Windows line ends or in UTF-16. A ratio to 0 is `inf`, or 1.0 if
both are 0.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe.debug._diagnostics._format import ROOT, Line, parse_line, read_dump, read_lines
from fepipe.errors import DataError

_WARNING = re.compile(r"The sum of (.+) is not finite")
_OUTPUT = re.compile(r"(.+)\.output((?:\[\d+\])*)")


def grouped(values: Mapping[str, float]) -> dict[str, float]:
    """Add the value of a.b.c to a, a.b and a.b.c, and the total of each of those to its endings, such as *.b.c."""
    totals: dict[str, float] = defaultdict(float)
    for name, value in values.items():
        words = name.split(".")
        for end in range(len(words)):
            totals[".".join(words[: end + 1])] += value
    for prefix, total in list(totals.items()):
        words = prefix.split(".")
        for start in range(1, len(words)):
            totals[".".join(["*", *words[start:]])] += total
    return dict(sorted(totals.items()))


def _begins_a_pass(name: str, earlier: list[str]) -> bool:
    """Tell from the order of the names alone where one step's warnings end, since nothing need stand between them."""
    if not earlier or (_OUTPUT.fullmatch(name) and earlier[-1] and not _OUTPUT.fullmatch(earlier[-1])):
        return True
    # A layer that is used twice is named twice in one pass, so only these names show a new one.
    return bool(name) and name in earlier and (name == earlier[0] or name.startswith(ROOT))


def show_infinite(file: PathLike = "-") -> list[str]:
    """Show the first warning of each bad step in an INF_CHECK log, or each non-finite tensor in a dump.

    Consecutive bad steps are told apart by the order of their names.
    """
    rows: list[str] = []
    this_pass: list[str] = []
    tensors = set()
    for text in read_lines(file):
        if (line := parse_line(text)) is not None:
            if not math.isfinite(line.mean) and line.name not in tensors:
                tensors.add(line.name)
                rows.append(text)
        elif "finite" in text:
            match = _WARNING.search(text)
            name = match[1] if match else ""
            if _begins_a_pass(name, this_pass):
                rows.append(text)
                this_pass.clear()
            this_pass.append(name)
        elif text.strip():
            this_pass.clear()
    return rows


def _latest(file: PathLike, statistic: str) -> list[Line]:
    lines = [line for line in read_dump(file) if line.statistic == statistic]
    latest = {(line.name, line.axis): line for line in lines}
    if len(set(map(repr, lines))) > len(latest):
        warn(f"{file} holds more than one dump. The last figures for each tensor are used.")
    return list(latest.values())


def show_rms(file: PathLike = "-") -> list[str]:
    """Show the root mean square of each layer's output. Each member of a tuple gets a row, such as lstm[1][0]."""
    outputs = ((_OUTPUT.fullmatch(line.name), line) for line in _latest(file, "rms") if line.axis == 0)
    found = {match[1] + match[2]: line.rms for match, line in outputs if match}
    return [f"{name} {rms:.4g}" for name, rms in sorted(found.items())]


def show_eigs(file: PathLike = "-") -> list[str]:
    """Show how far a few directions dominate each axis of each tensor.

    An axis shorter than 4 gets zeros for the eigenvalues that it lacks. For one that the dump shows as percentiles, the
    90th and 80th stand for the second and third largest values.
    """
    rows = []
    norm_of_mean = 0.0
    length = 1
    one_norm = 1e-20
    for line in read_dump(file):
        if line.statistic == "value":
            norm_of_mean = line.norm
        elif line.statistic == "abs" and line.size.isdigit():
            length = int(line.size)
            one_norm = max(length * line.mean, 1e-20)
        elif line.statistic == "eigs" and line.norm == 0:
            rows.append(f"WARN: eigs_norm = 0: {line.text}")
        elif line.statistic == "eigs":
            third, second, first = [0.0, 0.0, *line.body][-3:]
            spread = math.inf if line.norm <= norm_of_mean else line.norm - norm_of_mean
            ratios = {
                "next-next-largest-ratio": third / spread,
                "next-largest-ratio": second / spread,
                "mean_ratio": norm_of_mean / line.norm,
                "2norm/1norm": line.rms * length / one_norm,
                "top_ratio": first / line.norm,
                "rms_over_mean": line.rms / line.mean if line.mean else 0.0,
            }
            figures = ", ".join(f"{name}={ratio:.4g}" for name, ratio in ratios.items())
            rows.append(f"module={line.name}, dim={line.axis}, size={line.size}, norm={line.norm!r}, {figures}")
    return rows


def _of_parameters(lines: list[Line], ending: str) -> dict[str, float]:
    return {line.name.removesuffix(ending): line.mean for line in lines if line.name.endswith(ending) and not line.axis}


def _values(lines: list[Line], file: PathLike) -> dict[str, float]:
    if not (values := _of_parameters(lines, ".param_value")):
        raise DataError(f"{file} holds no parameters. They are recorded with their gradients, so dump a training run.")
    return values


def _magnitudes(file: PathLike) -> dict[str, float]:
    return dict(sorted(_values(_latest(file, "abs"), file).items()))


def _importances(file: PathLike) -> dict[str, float]:
    lines = _latest(file, "abs")
    gradients = _of_parameters(lines, ".param_grad")
    elements: dict[str, int] = defaultdict(lambda: 1)
    for line in lines:
        elements[line.name] *= int(line.size.rpartition(".")[2])
    scores = {
        name: value * gradients.get(name, 0.0) * elements[f"{name}.param_value"]
        for name, value in _values(lines, file).items()
    }
    total = 0.0
    for score in scores.values():  # `sum` rounds differently from one Python to the next, and every digit is printed.
        total += score
    return {key: score / (total or 1.0) for key, score in grouped(scores).items()}


def _ratio(old: float, new: float) -> float:
    if old == 0:
        return 1.0 if new == 0 else new * math.inf
    return new / old


def _one_or_two(
    read: Callable[[PathLike], dict[str, float]], file: PathLike, file2: PathLike | None, style: str
) -> list[str]:
    first = read(file)
    if file2 is None:
        return [f"{key} {value:{style}}" for key, value in first.items()]
    second = read(file2)
    if all(key.startswith("*") for key in first.keys() & second.keys()):
        raise DataError(f"{file} and {file2} have no parameter in common. Compare two dumps of one model.")
    return [f"{key} {old} {second[key]} {_ratio(old, second[key])}" for key, old in first.items() if key in second]


def param_magnitude(file: PathLike, file2: PathLike | None = None) -> list[str]:
    """Show the mean absolute value of each parameter, or how it changed between two dumps."""
    return _one_or_two(_magnitudes, file, file2, "")


def param_importance(file: PathLike, file2: PathLike | None = None) -> list[str]:
    """Show each parameter's and group's share of value x gradient x size, or how it changed between two dumps."""
    return _one_or_two(_importances, file, file2, ".4g")
