"""A stock dataset whose samples name files."""

from pathlib import Path
from typing import Any

from fepipe.datasets._memory import NumpyDataset
from fepipe.errors import DataError


class FileTable(NumpyDataset):
    """Columns of paths within `parent_path`, and columns of other values."""

    def __init__(self, folder: Path, paths: dict[str, list[str]], others: dict[str, Any]) -> None:
        if absent := [name for names in paths.values() for name in names if not (folder / name).is_file()]:
            raise DataError(f"{folder} lacks {len(absent)} file(s), such as {absent[0]}. Unpack the data again.")
        super().__init__(paths | others)
        self.parent_path = str(folder)
