"""A sparse tensor as its values and their places, since the dense one may not fit in memory."""

from collections.abc import Mapping
from typing import Any

import torch

from fepipe.backends._protocol import Tensor


def taken_apart(tensor: Tensor) -> tuple[Tensor, dict[str, Any] | None]:
    """Return the values, and what `put_together` needs beside them, which is None for a dense tensor."""
    if tensor.layout is torch.strided:
        return tensor, None
    in_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    # Entries at one place are not summed: that would change the last bits of the steps to come.
    entries = tensor.detach().to_sparse()
    return entries._values(), {
        "indices": entries._indices().numpy(force=True),
        "shape": tuple(tensor.shape),
        "coalesced": entries.is_coalesced(),
        "layout": str(tensor.layout).removeprefix("torch."),
        "block": tuple(tensor.values().shape[1:3]) if in_blocks else None,
    }


def put_together(values: Tensor, places: Mapping[str, Any]) -> Tensor:
    indices = torch.tensor(places["indices"], device=values.device)
    entries = torch.sparse_coo_tensor(
        indices, values, places["shape"], device=values.device, check_invariants=True, is_coalesced=places["coalesced"]
    )
    return entries.to_sparse(layout=getattr(torch, places["layout"]), blocksize=places["block"])
