"""Data sources. Any other object with `__len__` and `__getitem__` is a dataset too."""

from types import ModuleType
from typing import TYPE_CHECKING

from fepipe._core.lazy import on_first_use
from fepipe.datasets._stock._modules import add_modules

if TYPE_CHECKING:
    from fepipe.datasets._batches import BatchDataset
    from fepipe.datasets._csv._dataset import CSVDataset
    from fepipe.datasets._detection._coco import COCODataset
    from fepipe.datasets._detection._yolo import YOLODataset
    from fepipe.datasets._folders import DirDataset, LabeledDirDataset, SiameseDirDataset
    from fepipe.datasets._folds import kfold
    from fepipe.datasets._generator import GeneratorDataset
    from fepipe.datasets._memory import NumpyDataset, PickleDataset
    from fepipe.datasets._mixed import MixedDataset
    from fepipe.datasets._shards._dataset import JSONLDataset, ParquetDataset, TarDataset
    from fepipe.datasets._streams import StreamDataset
    from fepipe.datasets._weighted import WeightedDataset
    from fepipe.datasets._wrappers import CombinedDataset, ExtendDataset, InterleaveDataset

    # The modules that `add_modules` makes.
    cifair10 = cifair100 = cifar100 = cub200 = em_3d = horse2zebra = imdb_review = mitmovie_ner = ModuleType("")
    montgomery = nih_chestxray = omniglot = penn_treebank = svhn = svhn_cropped = tednmt = wikitext_103 = ModuleType("")

__getattr__, __dir__ = on_first_use()

__all__ = [
    "BatchDataset",
    "COCODataset",
    "CSVDataset",
    "CombinedDataset",
    "DirDataset",
    "ExtendDataset",
    "GeneratorDataset",
    "InterleaveDataset",
    "JSONLDataset",
    "LabeledDirDataset",
    "MixedDataset",
    "NumpyDataset",
    "ParquetDataset",
    "PickleDataset",
    "SiameseDirDataset",
    "StreamDataset",
    "TarDataset",
    "WeightedDataset",
    "YOLODataset",
    "cifair10",
    "cifair100",
    "cifar10",
    "cifar100",
    "cub200",
    "digits",
    "em_3d",
    "fashion_mnist",
    "horse2zebra",
    "imdb_review",
    "kfold",
    "mitmovie_ner",
    "mnist",
    "montgomery",
    "mscoco",
    "nih_chestxray",
    "omniglot",
    "penn_treebank",
    "svhn",
    "svhn_cropped",
    "tednmt",
    "wikitext_103",
]

add_modules()
