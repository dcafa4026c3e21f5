"""Search for the best hyperparameters.

A search calls your function with each setting. The function trains, and returns a number or a dict of numbers.

| Class | Tries | Use it for |
|---|---|---|
| GridSearch | every combination | a few values of a few parameters |
| GoldenSection | a narrowing range | one parameter with a single best value |
| OptunaSearch | what Optuna suggests | many parameters, and ending bad trials early |

A trial whose result is NaN or infinite is never the best. An exception ends the search. To continue after a run that
diverges, catch its error and return `math.nan`, even where other trials return a dict.
"""

from fepipe.search._optuna import OptunaSearch, PruningTrace
from fepipe.search._plots import (
    visualize_cartesian,
    visualize_heatmap,
    visualize_parallel_coordinates,
    visualize_search,
)
from fepipe.search._search import Search
from fepipe.search._strategies import GoldenSection, GridSearch

__all__ = [
    "GoldenSection",
    "GridSearch",
    "OptunaSearch",
    "PruningTrace",
    "Search",
    "visualize_cartesian",
    "visualize_heatmap",
    "visualize_parallel_coordinates",
    "visualize_search",
]
