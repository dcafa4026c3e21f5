"""Flips and quarter turns."""

from fepipe._core.draws import Draws
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Size, Window


class HorizontalFlip(GeometricOp):
    """Mirror left and right. It always applies; wrap it in `Sometimes` for a chance."""

    _kind = Kind.INDEX_MAP

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        return Window(size, flip_columns=True)
