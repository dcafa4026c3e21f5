"""WikiText-103, the raw text of Wikipedia articles (Merity and others, 2016)."""

from fepipe._core.files import PathLike
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[str, str, str]:
    """Return the paths of the training, evaluation and test Parquet files, for `ParquetDataset`. Their key is `text`.

    As in FastEstimator, the training file is the first half of the training set.
    """
    source = SOURCES["wikitext_103"]
    train, evaluation, test = map(str, source.fetch(source.checksums, source.folder(root_dir), mirror))
    return train, evaluation, test
