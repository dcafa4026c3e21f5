"""Unpaired photographs of horses and zebras, from CycleGAN (Zhu and others, 2017)."""

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.datasets._batches import BatchDataset
from fepipe.datasets._folders import DirDataset
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(
    batch_size: int, root_dir: PathLike | None = None, *, mirror: str | None = None
) -> tuple[BatchDataset, BatchDataset]:
    """Return training and test batches. Each sample has the paths of a horse, `A`, and of a zebra, `B`."""
    checks.whole_number("batch_size", batch_size)
    source = SOURCES["horse2zebra"]
    folder = source.folder(root_dir)
    found = [place for place in (folder, folder / "images") if (place / "trainA").is_dir()]
    images = found[0] if found else source.unpack("horse2zebra", source.checksums, folder, mirror)
    train, test = (
        BatchDataset([DirDataset(images / f"{part}{side}", side, ".jpg", False) for side in "AB"], batch_size)
        for part in ("train", "test")
    )
    return train, test
