"""ChestX-ray14 of the NIH Clinical Center (Wang and others, 2017)."""

from fepipe._core.files import PathLike
from fepipe.datasets._folders import DirDataset
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> DirDataset:
    """Return the paths of 112,120 images as `x`, without labels. It takes 45 GB, and as much to unpack."""
    source = SOURCES["nih_chestxray"]
    images = source.unpack("images", source.checksums, source.folder(root_dir), mirror)
    return DirDataset(images, file_extension=".png", recursive_search=False)
