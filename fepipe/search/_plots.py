"""Pictures of a search."""

import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._core.keys import Names, to_list
from fepipe.display._output import present
from fepipe.errors import ConfigError, DataError
from fepipe.search._record import as_json, read, settings_of
from fepipe.search._search import Search, has_diverged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_TICKS = 12
_TAG: Any = {"va": "center", "size": 8, "bbox": {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}}


def _label(value: object) -> str:
    return (f"{value:.4g}" if isinstance(value, float) else str(value)[-24:]).replace("$", r"\$")


class _Scale:
    """Where one key's values lie along an axis. Numbers that span two decades go by their logarithm."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
        keys: list[Any] = [float(value) if self.is_numeric else str(value) for value in values]
        self.levels = sorted(set(filter(math.isfinite, keys))) if self.is_numeric else list(dict.fromkeys(keys))
        ranks = {level: rank for rank, level in enumerate(self.levels)}
        self.ranks = np.array([ranks.get(key, np.nan) for key in keys])
        self.is_log = self.is_numeric and len(self.levels) > 1 and 0 < 100 * self.levels[0] <= self.levels[-1]
        self.places = np.where(np.isnan(self.ranks), np.nan, keys) if self.is_numeric else self.ranks

    def ticks(self) -> tuple[np.ndarray, list[str]]:
        if self.is_numeric and len(self.levels) > _MOST_TICKS:
            marks = (np.geomspace if self.is_log else np.linspace)(self.levels[0], self.levels[-1], 5)
            return marks, [f"{mark:.3g}" for mark in marks]
        return np.array(self.levels if self.is_numeric else range(len(self.levels))), list(map(_label, self.levels))

    def shares(self, places: np.ndarray) -> np.ndarray:
        low, high = (np.fmin.reduce(self.places), np.fmax.reduce(self.places))
        if self.is_log:
            places, low, high = np.log(places), np.log(low), np.log(high)
        return np.asarray((places - low) / (high - low) if high > low else places * 0 + 0.5)


class _Table:
    """The trials that were not pruned. A parameter that never changes is left out."""

    def __init__(self, search: Search | PathLike, title: str | None, ignore_keys: Names) -> None:
        state = vars(search) if isinstance(search, Search) else read(Path(search).expanduser())
        trials = as_json([trial for trial in state["search_summary"] if not trial.get("pruned")], strict=False)
        params, results = ([settings_of(trial) for trial in trials], [trial["result"] for trial in trials])
        results = [{} if has_diverged(result) else result for result in results]
        self.params, self.results = (
            {key: _Scale([row.get(key, math.nan) for row in rows]) for key in {k: 0 for row in rows for k in row}}
            for rows in (params, results)
        )
        ignored = [
            checks.one_of("ignore_keys", key, ["search_idx", *self.params, *self.results])
            for key in to_list(ignore_keys)
        ]
        kept = {key: scale for key, scale in self.params.items() if key not in ignored}
        self.params = {key: scale for key, scale in kept.items() if len(scale.levels) > 1} or kept
        self.results = {key: scale for key, scale in self.results.items() if key not in ignored and scale.is_numeric}
        if not self.params or not self.results:
            raise DataError("There is nothing to plot: no trial has both a parameter and a number as its result.")
        self.field = (
            state.get("optimize_field") if state.get("optimize_field") in self.results else next(iter(self.results))
        )
        self._best_mode = state.get("best_mode")
        left_out = len(state["search_summary"]) - len(trials)
        self.title = (title or state.get("name", "")) + (f" ({left_out} pruned trials not shown)" if left_out else "")

    def colours_of(self, key: str | None) -> str:
        """The best trials are bright."""
        return "viridis_r" if key == self.field and self._best_mode == "min" else "viridis"

    def panels(self, figure: "Figure", count: int, width: float = 5.0) -> list["Axes"]:
        columns, rows = min(count, 3), math.ceil(count / 3)
        figure.set(size_inches=(width * columns, 4.0 * rows), layout_engine="constrained")
        figure.suptitle(self.title, parse_math=False)
        return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]

    def is_grid(self, least_filled: float = 0) -> bool:
        """Tell whether there are two parameters, and at most one trial for each pair of their values."""
        pairs = list(zip(*(scale.ranks for scale in self.params.values()), strict=True))
        cells = math.prod(len(scale.levels) for scale in self.params.values())
        return len(self.params) == 2 and len(set(pairs)) == len(pairs) >= least_filled * cells


def visualize_cartesian(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Names = None,
    groups: Sequence[Sequence[str]] | None = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Plot each result against the one parameter. Each of `groups` shares a panel. A red line marks a NaN."""
    table = _Table(search, title, ignore_keys)
    if len(table.params) != 1:
        raise ConfigError(f"This plot takes one parameter, but there are {list(table.params)}. Pass ignore_keys.")
    [(name, across)] = table.params.items()
    panels = [[checks.one_of("groups", key, table.results) for key in to_list(group)] for group in groups or ()]
    panels += [[key] for key in table.results if not any(key in group for group in panels)]

    def draw(figure: "Figure") -> None:
        order = np.argsort(across.places)
        for axes, keys in zip(table.panels(figure, len(panels)), panels, strict=True):
            for key in keys:
                axes.plot(across.places[order], table.results[key].places[order], "o-" if across.is_numeric else "o")
            for place in across.places[np.isnan([table.results[key].places for key in keys]).any(0)]:
                axes.axvline(place, color="red", linewidth=1)
            axes.set(xlabel=name, ylabel=", ".join(keys), xscale="log" if across.is_log else "linear")
            if not across.is_numeric:
                axes.set_xticks(*across.ticks(), rotation=20)
            if len(keys) > 1:
                axes.legend(keys)
            axes.grid(alpha=0.3)

    present(draw, save_path, verbose)


def visualize_heatmap(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Names = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Colour a table of the two parameters by each result. A cell with no finite result is blank."""
    table = _Table(search, title, ignore_keys)
    if not table.is_grid():
        raise ConfigError(f"A heat map takes two parameters and one trial a cell, but there are {list(table.params)}.")
    (x_name, across), (y_name, down) = table.params.items()

    def draw(figure: "Figure") -> None:
        for axes, (key, result) in zip(table.panels(figure, len(table.results)), table.results.items(), strict=True):
            cells = np.full((len(down.levels), len(across.levels)), np.nan)
            cells[down.ranks.astype(int), across.ranks.astype(int)] = result.places
            figure.colorbar(axes.imshow(cells, table.colours_of(key), aspect="auto", origin="lower"), label=key)
            for axis, scale in ((axes.xaxis, across), (axes.yaxis, down)):
                every = math.ceil(len(scale.levels) / _MOST_TICKS)
                axis.set_ticks(range(len(scale.levels))[::every], list(map(_label, scale.levels))[::every])
            axes.set(xlabel=x_name, ylabel=y_name)
            for (row, column), value in np.ndenumerate(cells) if max(cells.shape) <= 6 else ():
                axes.text(column, row, "" if np.isnan(value) else _label(value), ha="center", **_TAG)

    present(draw, save_path, verbose)


def visualize_parallel_coordinates(
    search: Search | PathLike,
    color_by: str | None = None,
    title: str | None = None,
    ignore_keys: Names = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Draw each trial as a line across its parameters and results. `color_by` is one of those keys."""
    table = _Table(search, title, ignore_keys)
    scales = [*table.params.items(), *table.results.items()]
    key = checks.one_of("color_by", color_by or table.field, dict(scales))

    def draw(figure: "Figure") -> None:
        from matplotlib import colormaps

        [axes] = table.panels(figure, 1, 1.9 * len(scales) + 1)
        colours = colormaps[table.colours_of(key)].with_extremes(bad="red")
        shades = dict(scales)[key].shares(dict(scales)[key].places)
        for line, shade in zip(np.transpose([each.shares(each.places) for _, each in scales]), shades, strict=True):
            axes.plot(line, color=colours(shade), alpha=0.8)
        for place, (_, scale) in enumerate(scales):
            axes.axvline(place, color="black", linewidth=0.8)
            marks, labels = scale.ticks()
            last = -1.0
            for height, label in zip(scale.shares(marks), labels, strict=True):
                if height - last > 0.05:
                    axes.text(place + 0.03, last := height, label, **_TAG)
        axes.set_xticks(range(len(scales)), [f"{name} (colour)" if name == key else name for name, _ in scales])
        axes.set(yticks=[], frame_on=False, xlim=(-0.2, len(scales) - 0.6))

    present(draw, save_path, verbose)


def visualize_search(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Names = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
    **kwargs: Any,
) -> None:
    """Plot a search, or its .json file: curves for one parameter, heat maps for a grid of two, or else lines.

    The file can be plotted while the search is still running.

    Args:
        kwargs: `groups` for the curves, or `color_by` for the lines.
    """
    table = _Table(search, title, ignore_keys)
    options = {checks.one_of("An option", name, ("groups", "color_by")): value for name, value in kwargs.items()}
    if len(table.params) == 1:
        visualize_cartesian(search, title, ignore_keys, options.get("groups"), save_path, verbose)
    elif table.is_grid(least_filled=0.5):
        visualize_heatmap(search, title, ignore_keys, save_path, verbose)
    else:
        visualize_parallel_coordinates(search, options.get("color_by"), title, ignore_keys, save_path, verbose)
