"""The Montgomery County chest X-rays, with a mask of each lung (Jaeger and others, 2014)."""

from pathlib import Path

from fepipe._core.files import PathLike
from fepipe.datasets._folders import DirDataset
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._file_table import FileTable
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> NumpyDataset:
    """Return 138 samples. `image`, `mask_left` and `mask_right` are paths within the dataset's `parent_path`."""
    source = SOURCES["montgomery"]
    folder = source.unpack("MontgomerySet", source.checksums, source.folder(root_dir), mirror)
    names = [Path(path).name for path in DirDataset(folder / "CXR_png", "x", ".png", recursive_search=False)["x"]]
    places = {"image": "CXR_png", "mask_left": "ManualMask/leftMask", "mask_right": "ManualMask/rightMask"}
    return FileTable(folder.parent, {key: [f"{folder.name}/{at}/{x}" for x in names] for key, at in places.items()}, {})
