"""Find a stock dataset's files in a folder, and fetch those that are missing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fepipe._core.files import PathLike, cache_folder
from fepipe.datasets._paths import absolute_path
from fepipe.errors import ConfigError, DownloadError


@dataclass(frozen=True)
class Source:
    """Where a stock dataset is published, with the SHA-256 of each file."""

    name: str
    url: str
    checksums: Mapping[str, str]

    def folder(self, root_dir: PathLike | None) -> Path:
        if root_dir is None:
            return cache_folder() / "datasets" / self.name
        folder = Path(absolute_path(f"{self.name}.load_data", root_dir))
        if folder.is_file():
            raise ConfigError(f"root_dir must be a folder, but {folder} is a file. Name the folder that holds it.")
        return folder

    def fetch(self, names: list[str], folder: Path, mirror: str | None) -> None:
        """Download files into a folder. Each appears only when it is whole and its checksum is right."""
        import pooch

        if mirror is not None and not (isinstance(mirror, str) and mirror.startswith(("http://", "https://"))):
            raise ConfigError(f"mirror must be an http(s) URL, but is {mirror!r}. Name a local folder as root_dir.")
        base = (mirror or self.url).rstrip("/")
        for number, name in enumerate(names):
            try:
                downloader = pooch.HTTPDownloader(timeout=30)
                pooch.retrieve(f"{base}/{name}", f"sha256:{self.checksums[name]}", name, folder, downloader=downloader)
            except (OSError, ValueError) as error:
                wanted = "".join(f"\n  {base}/{left}  (SHA-256 {self.checksums[left]})" for left in names[number:])
                raise DownloadError(
                    f"{name} of {self.name} could not be downloaded: {error}\nFetch{wanted}\ninto {folder}. Or pass "
                    "root_dir= for a folder that has the data, or mirror= for another server."
                ) from error
