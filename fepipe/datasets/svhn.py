"""Street View House Numbers, with a box around each digit (Netzer and others, 2011)."""

from pathlib import Path
from typing import Any

from fepipe._core.extras import require_extra
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._file_table import FileTable
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]

_FIELDS = {"label": "label", "x1": "left", "y1": "top", "width": "width", "height": "height"}


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Return the training and test photographs. It needs the extra `hdf5`.

    `image` is a path within the dataset's `parent_path`. `label`, `x1`, `y1`, `width` and `height` are lists with one
    number for each digit. As in the files, the digit 0 has the label 10.
    """
    require_extra("h5py", "hdf5", "svhn.load_data")
    source = SOURCES["svhn"]
    folder = source.folder(root_dir)
    train, test = (_read(source.unpack(part, [f"{part}.tar.gz"], folder, mirror)) for part in ("train", "test"))
    return train, test


def _read(folder: Path) -> NumpyDataset:
    import h5py

    def numbers(field: Any) -> list[int]:
        # A single digit's number is stored in place, and several are stored as references.
        return [int(file[x][0, 0] if isinstance(x, h5py.Reference) else x) for x in field[:, 0]]

    with reading(folder / "digitStruct.mat"), h5py.File(folder / "digitStruct.mat") as file:
        names = ["".join(map(chr, file[name][:, 0])) for name in file["digitStruct/name"][:, 0]]
        boxes = file["digitStruct/bbox"][:, 0]
        columns = {key: [numbers(file[box][field]) for box in boxes] for key, field in _FIELDS.items()}
    return FileTable(folder.parent, {"image": [f"{folder.name}/{name}" for name in names]}, columns)
