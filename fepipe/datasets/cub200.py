"""Caltech-UCSD Birds 200, in the edition of 2010 (Welinder and others)."""

from pathlib import Path

from fepipe._core.files import PathLike
from fepipe.datasets._folders import LabeledDirDataset
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._file_table import FileTable
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> NumpyDataset:
    """Return 6,033 samples, with a `label` from 0 to 199 in the order of the class folders' names.

    `image` and `annotation` are paths within the dataset's `parent_path`. The second holds the mask `seg`.
    """
    source = SOURCES["cub200"]
    folder = source.folder(root_dir)
    images = source.unpack("images", ["images.tgz"], folder, mirror)
    source.unpack("annotations-mat", ["annotations.tgz"], folder, mirror)
    files = LabeledDirDataset(images, file_extension=".jpg")
    names = [Path(path).relative_to(images) for path in files["x"]]
    annotations = [f"annotations-mat/{name.with_suffix('.mat')}" for name in names]
    return FileTable(
        folder, {"image": [f"images/{x}" for x in names], "annotation": annotations}, {"label": files["y"]}
    )
