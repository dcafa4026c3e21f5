"""The op that marks how much of a Pipeline's work is done only once."""

from pathlib import Path

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._core.keys import Names
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._base import NumpyOp


class Cache(NumpyOp):
    """Keep each sample as the ops before this one leave it, and skip those ops when the sample comes again.

    Those ops must not be random. A kept sample is made anew when one of them, the sample's own values, or a file
    that they read has changed. Samples past the budget are simply made each time.

    Args:
        directory: keep samples in this folder, where later runs find them, instead of in memory.
        max_bytes: the budget. The default is a third of the memory, or of the disk space, that is free.
    """

    _pure = True
    _batched = True
    _nests = False

    def __init__(
        self,
        *,
        directory: PathLike | None = None,
        max_bytes: int | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(None, None, mode, ds_id)
        self.directory = None if directory is None else Path(directory).expanduser()
        if self.directory is not None and self.directory.is_file():
            raise ConfigError(f"Cache needs a folder, but {self.directory} is a file.")
        self.max_bytes = None if max_bytes is None else int(checks.number("max_bytes", max_bytes, 1, 2**63))
