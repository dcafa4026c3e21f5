"""Choose the Strategy of a run."""

from fepipe._core.cluster import this_rank
from fepipe._estimator._replicated._data_parallel import DataParallel
from fepipe._estimator._replicated._sharded import Sharded
from fepipe._estimator._replicated._strategy import Replicated
from fepipe._estimator._strategy import Strategy
from fepipe._estimator._system import System
from fepipe.backends._built import built
from fepipe.errors import ConfigError


def choose_strategy(system: System) -> Strategy:
    """Meet the other ranks, if there are any."""
    rank, backend = this_rank(), system.network.backend
    system.rank = rank.number
    system.world_size = rank.count
    if rank.count == 1:
        return Strategy(system)
    if backend is None:
        raise ConfigError("Several ranks need a Network with a model, whose framework connects them.")
    if any(built(model).is_sharded for model in system.network.models):
        return Sharded(system, backend, rank)
    return (DataParallel if backend.name == "torch" else Replicated)(system, backend, rank)
