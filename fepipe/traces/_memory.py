"""The Trace that watches memory."""

from fepipe._estimator._data import Data
from fepipe._estimator._progress import Every
from fepipe._estimator._trace import Trace
from fepipe._pipeline._caching import MemoryCacheStore
from fepipe.debug._memory._holders import Named
from fepipe.debug._memory._leaks import Leak, LeakFinder
from fepipe.debug._memory._usage import MemoryUsage, memory_usage
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever


class MemoryTrace(Trace):
    """Log the memory in use, warn when it grows steadily, and name the variable that probably holds it.

    At each logging step it logs "memory(MiB)", and for each GPU its allocated, reserved and peak memory. Growth is
    found as by `fepipe.debug.LeakFinder`, which does the same in any loop. The search begins at the Traces, ops, models
    and datasets. What a `Cache` op keeps is not counted, and workers and evaluation steps are not watched.

    Args:
        every: read the memory once in this many training steps. A verdict takes at least 14 readings.
        min_growth_mib: a smaller rise is passed over.

    Attributes:
        history: the figures at each logging step of the latest `fit`, by step.
    """

    def __init__(self, every: int = 10, min_growth_mib: float = 32) -> None:
        super().__init__(mode="train")
        self._settings = every, min_growth_mib
        self._finder = LeakFinder(*self._settings)
        self._readings = Every(self._finder.every, "step")
        self.history: dict[int, MemoryUsage] = {}

    @property
    def leaks(self) -> list[Leak]:
        """One Leak for each warning of the latest `fit`."""
        return self._finder.leaks

    def on_begin(self, data: Data) -> None:
        self._finder = LeakFinder(*self._settings)
        self.history = {}
        pipeline, network = self.system.pipeline, self.system.network
        ops = ops_in([*pipeline.ops, *network.ops, *network.postprocessing])
        parts = [*_items_ever(self.system.traces), *ops, *pipeline.opener.every_source()]
        kinds = [type(part).__name__ for part in parts]
        self._roots: list[Named] = [(model.model_name, model) for model in network.models]
        for place, (kind, part) in enumerate(zip(kinds, parts, strict=True), 1):
            if part is not self:
                self._roots.append((f"{kind}#{kinds[:place].count(kind)}" if kinds.count(kind) > 1 else kind, part))

    def on_batch_end(self, data: Data) -> None:
        if self._readings.is_due(self.system.progress):
            stores = self.system.pipeline.opener.cache_stores.values()
            cached = sum(store.used for store in stores if isinstance(store, MemoryCacheStore))
            self._finder.read(self.system.progress.step, self._roots, cached)
        if self.system.is_logging_step:
            usage = self.history[self.system.progress.step] = memory_usage()
            figures: dict[str, int | None] = {"memory": usage.resident}
            for device in usage.devices:
                name = device.name.lower().replace(":", "")
                figures |= {f"{name}_{kind}": getattr(device, kind) for kind in ("allocated", "reserved", "peak")}
            for key, size in figures.items():
                if size is not None:
                    data.write_with_log(f"{key}(MiB)", round(size / 2**20, 1))
