"""Find a stock dataset's files in a folder, and fetch and unpack those that are missing."""

import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from fepipe._core.files import PathLike, cache_folder
from fepipe.datasets._paths import absolute_path
from fepipe.errors import ConfigError, DataError, DownloadError

MOST_BYTES = 2**30
REMEDY = "Delete it to download it again."


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Name the file if a parser fails. Parsers of damaged files raise errors of almost any type."""
    try:
        yield
    except (DataError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{origin} cannot be read ({type(error).__name__}: {error}). {REMEDY}") from error


@dataclass(frozen=True)
class Source:
    """Where a stock dataset is published.

    Attributes:
        url: the folder of its files. A file's own address is in `urls`, if it lies elsewhere.
        checksums: each file's SHA-256 or MD5. With None, the file is never downloaded.
        subfolder: its place within a `root_dir` that several datasets share, as FastEstimator names it.
        unpacked: what its archives hold, as names or patterns.
    """

    name: str
    url: str
    checksums: Mapping[str, str | None]
    subfolder: str = ""
    unpacked: Sequence[str] = ()
    urls: Mapping[str, str] | None = None

    def folder(self, root_dir: PathLike | None) -> Path:
        if root_dir is None:
            own, former = cache_folder() / "datasets" / self.name, Path.home() / "fastestimator_data" / self.subfolder
            return former if self.subfolder and former.is_dir() and not own.is_dir() else own
        root = Path(absolute_path(f"{self.name}.load_data", root_dir))
        if root.is_file():
            raise ConfigError(f"root_dir must be a folder, but {root} is a file. Name the folder that holds it.")
        if (root / self.subfolder).is_dir():
            return root / self.subfolder
        if any(any(root.glob(name)) for name in (*self.checksums, *self.unpacked)):
            return root
        return root.parent if root.name in self.unpacked and any(root.glob("*")) else root / self.subfolder

    def fetch(self, names: Iterable[str], folder: Path, mirror: str | None) -> list[Path]:
        """Return these files, and download those that are missing. Each appears only when its checksum is right."""
        if mirror is not None and not (isinstance(mirror, str) and mirror.startswith(("http://", "https://"))):
            raise ConfigError(f"mirror must be an http(s) URL, but is {mirror!r}. Name a local folder as root_dir.")
        paths = [folder / name for name in names]
        base, urls = (mirror.rstrip("/"), {}) if mirror else (self.url, self.urls or {})
        missing = {path.name: urls.get(path.name, f"{base}/{path.name}") for path in paths if not path.is_file()}
        for name, url in list(missing.items()):
            import pooch

            try:
                if not (checksum := self._checksum(name)):
                    raise ValueError("no checksum is known for it, and fepipe downloads nothing that it cannot check.")
                pooch.retrieve(url, checksum, name, folder, downloader=pooch.HTTPDownloader(timeout=30))
            except (OSError, ValueError) as error:
                wanted = "".join(f"\n  {left}: {at}  {self._checksum(left)}".rstrip() for left, at in missing.items())
                raise DownloadError(
                    f"{name} of {self.name} could not be downloaded: {error}\nFetch{wanted}\ninto {folder}. Or pass "
                    f"root_dir= for a folder that has the data{', or mirror= for another server' if checksum else ''}."
                ) from error
            del missing[name]
        return paths

    def _checksum(self, name: str) -> str:
        digest = self.checksums[name]
        return f"{'md5' if len(digest) == 32 else 'sha256'}:{digest}" if digest else ""

    def read(self, names: Sequence[str], folder: Path, mirror: str | None) -> dict[str, bytes]:
        """Return files of the one archive, unpacked or not, each under the words that name it in an error."""
        for paths in ([folder / name for name in names], [folder / Path(name).name for name in names]):
            if all(path.is_file() for path in paths):
                return {str(path): path.read_bytes() for path in paths}
        (archive,) = self.fetch(self.checksums, folder, mirror)
        with reading(archive):
            found = {str(name): file.read() for name, file in _members(archive) if str(name) in names}
        if absent := [name for name in names if name not in found]:
            raise DataError(f"{archive} does not hold {absent[0]}. {REMEDY}")
        return {f"{name} in {archive}": found[name] for name in names}

    def unpack(self, inner: str, archives: Iterable[str], folder: Path, mirror: str | None) -> Path:
        """Return a folder that these archives hold. It appears only when it is whole."""
        if (folder / inner).is_dir():
            return folder / inner
        paths = self.fetch(archives, folder, mirror)
        archive = paths[0]
        try:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
                for archive in paths:
                    for name, file in _members(archive):
                        if name.is_relative_to(inner):
                            Path(partial, name).parent.mkdir(parents=True, exist_ok=True)
                            with Path(partial, name).open("wb") as copy:
                                shutil.copyfileobj(file, copy)
                if not Path(partial, inner).is_dir():
                    raise DataError(f"{archive} does not hold the folder {inner}. {REMEDY}")
                Path(partial, inner).rename(folder / inner)
        except (EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
            raise DataError(f"{archive} is damaged or cut short. {REMEDY}") from error
        except OSError as error:
            if not (folder / inner).is_dir():  # Another rank may have been faster.
                raise DataError(f"{archive} cannot be unpacked into {folder}: {error}") from error
        return folder / inner


def _members(archive: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """Yield an archive's plain files. Links are passed over."""

    def checked(name: str, size: int) -> PurePosixPath:
        if any(part == ".." or PureWindowsPath(part).anchor for part in PureWindowsPath(name).parts):
            raise DataError(f"{archive} has the file {name!r}, which lies outside its folder. {REMEDY}")
        if size > MOST_BYTES:
            raise DataError(f"{archive} has a file above the limit of {MOST_BYTES:,} bytes. {REMEDY}")
        return PurePosixPath(name)

    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((checked(x.filename, x.file_size), zipped.open(x)) for x in zipped.infolist() if not x.is_dir())
    else:
        with tarfile.open(archive) as tar:
            yield from ((checked(x.name, x.size), file) for x in tar if x.isfile() and (file := tar.extractfile(x)))
