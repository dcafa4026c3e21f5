"""Search for the best hyperparameters. A search goes on from where it was stopped, and plots its results."""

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
