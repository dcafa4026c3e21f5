"""Omniglot, handwritten characters of 50 alphabets (Lake, Salakhutdinov and Tenenbaum, 2015)."""

from fepipe._core.files import PathLike
from fepipe.datasets._folders import SiameseDirDataset
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(
    root_dir: PathLike | None = None, *, mirror: str | None = None
) -> tuple[SiameseDirDataset, SiameseDirDataset]:
    """Return pairs of paths from the 30 background alphabets, and from the 20 evaluation alphabets."""
    source = SOURCES["omniglot"]
    folder = source.folder(root_dir)
    train, evaluation = (SiameseDirDataset(source.unpack(x, [f"{x}.zip"], folder, mirror)) for x in source.unpacked)
    return train, evaluation
