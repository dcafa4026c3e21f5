"""A dataset that runs ops by itself, for a loader other than a Pipeline."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import MODES, title, to_list
from fepipe._pipeline._sources import FILE, load
from fepipe.datasets._base import Indexable
from fepipe.errors import ConfigError
from fepipe.ops._runner import declared_ops, ops_of_kind, resolve
from fepipe.ops.numpyop._base import NumpyOp, run_alone
from fepipe.ops.numpyop._rows import Rows


class OpDataset:
    """A dataset's samples after the NumpyOps of one mode, as for a DataLoader with a sampler of your own.

    `np.random` seeds the ops. A sample that is filtered out comes as FilteredData. `deep_remainder` has no effect.
    """

    def __init__(
        self,
        dataset: Indexable,
        ops: Sequence[NumpyOp],
        mode: str,
        output_keys: Collection[str] | None = None,
        deep_remainder: bool = True,
    ) -> None:
        self.dataset, self.mode, self.output_keys = dataset, checks.one_of("mode", mode, MODES), to_list(output_keys)
        self._nodes = resolve(declared_ops(ops, NumpyOp, "OpDataset", "Put it in the Network."), "OpDataset", mode, 1)
        for op in (op for op in ops_of_kind(NumpyOp, self._nodes) if not op.op_traits().nests):
            raise ConfigError(f"{title(op)} works only in a Pipeline. Leave it out of the OpDataset.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        samples, is_batch = load(self.dataset, index, 0, None)
        results = []
        for sample in samples:
            del sample[FILE]
            run_alone(self._nodes, rows := Rows.of(sample, int(np.random.randint(2**63, dtype=np.int64))), self.mode)
            results.append(rows.dropped or {key: rows.row()[key] for key in self.output_keys or rows.columns})
        return results if is_batch else results[0]
