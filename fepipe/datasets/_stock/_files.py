"""The stock datasets whose samples name files. Each public function is the `load_data` of its name."""

from pathlib import Path
from typing import Any

from fepipe._core import checks
from fepipe._core.extras import require_extra
from fepipe._core.files import PathLike
from fepipe.datasets._batches import BatchDataset
from fepipe.datasets._folders import DirDataset, LabeledDirDataset, SiameseDirDataset
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError


class FileTable(NumpyDataset):
    """Columns of paths within `parent_path`, and columns of other values."""

    def __init__(self, folder: Path, paths: dict[str, list[str]], others: dict[str, Any]) -> None:
        if absent := [name for names in paths.values() for name in names if not (folder / name).is_file()]:
            raise DataError(f"{folder} lacks {len(absent)} file(s), such as {absent[0]}. Unpack the data again.")
        super().__init__(paths | others)
        self.parent_path = str(folder)


def cub200(root_dir: PathLike | None = None, *, mirror: str | None = None) -> NumpyDataset:
    """Return the 2010 edition's 6,033 birds, with a `label` from 0 to 199 in the order of the class folders' names.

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


def horse2zebra(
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


def montgomery(root_dir: PathLike | None = None, *, mirror: str | None = None) -> NumpyDataset:
    """Return 138 X-rays. `image`, `mask_left` and `mask_right` are paths within the dataset's `parent_path`."""
    source = SOURCES["montgomery"]
    folder = source.unpack("MontgomerySet", source.checksums, source.folder(root_dir), mirror)
    names = [Path(path).name for path in DirDataset(folder / "CXR_png", "x", ".png", recursive_search=False)["x"]]
    places = {"image": "CXR_png", "mask_left": "ManualMask/leftMask", "mask_right": "ManualMask/rightMask"}
    return FileTable(folder.parent, {key: [f"{folder.name}/{at}/{x}" for x in names] for key, at in places.items()}, {})


def nih_chestxray(root_dir: PathLike | None = None, *, mirror: str | None = None) -> DirDataset:
    """Return the paths of 112,120 images as `x`, without labels. It takes 45 GB, and as much to unpack."""
    source = SOURCES["nih_chestxray"]
    images = source.unpack("images", source.checksums, source.folder(root_dir), mirror)
    return DirDataset(images, file_extension=".png", recursive_search=False)


def omniglot(
    root_dir: PathLike | None = None, *, mirror: str | None = None
) -> tuple[SiameseDirDataset, SiameseDirDataset]:
    """Return pairs of paths from the 30 background alphabets, and from the 20 evaluation alphabets."""
    source = SOURCES["omniglot"]
    folder = source.folder(root_dir)
    train, evaluation = (SiameseDirDataset(source.unpack(x, [f"{x}.zip"], folder, mirror)) for x in source.unpacked)
    return train, evaluation


_SVHN_FIELDS = {"label": "label", "x1": "left", "y1": "top", "width": "width", "height": "height"}


def svhn(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Return the training and test photographs. It needs the extra `hdf5`.

    `image` is a path within the dataset's `parent_path`. `label`, `x1`, `y1`, `width` and `height` are lists with one
    number for each digit. As in the files, the digit 0 has the label 10.
    """
    require_extra("h5py", "hdf5", "svhn.load_data")
    source = SOURCES["svhn"]
    folder = source.folder(root_dir)
    train, test = (source.unpack(part, [f"{part}.tar.gz"], folder, mirror) for part in ("train", "test"))
    return _house_numbers(train), _house_numbers(test)


def _house_numbers(folder: Path) -> NumpyDataset:
    import h5py

    def numbers(field: Any) -> list[int]:
        # A single digit's number is stored in place, and several are stored as references.
        return [int(file[x][0, 0] if isinstance(x, h5py.Reference) else x) for x in field[:, 0]]

    with reading(folder / "digitStruct.mat"), h5py.File(folder / "digitStruct.mat") as file:
        names = ["".join(map(chr, file[name][:, 0])) for name in file["digitStruct/name"][:, 0]]
        boxes = file["digitStruct/bbox"][:, 0]
        columns = {key: [numbers(file[box][field]) for box in boxes] for key, field in _SVHN_FIELDS.items()}
    return FileTable(folder.parent, {"image": [f"{folder.name}/{name}" for name in names]}, columns)
