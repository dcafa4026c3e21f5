"""Where samples come from. Any other object with `__len__` and `__getitem__` is a dataset too.

| Your data | Use |
|---|---|
| arrays, lists or a DataFrame | `NumpyDataset`, `PickleDataset` |
| a CSV file | `CSVDataset` |
| a folder of files | `DirDataset`, `LabeledDirDataset`, `SiameseDirDataset` |
| images with boxes, masks or keypoints | `COCODataset`, `YOLODataset` |
| shards, which may be larger than memory | `ParquetDataset`, `JSONLDataset`, `TarDataset` |
| a stream or a generator | `StreamDataset`, `GeneratorDataset` |
| several datasets | `CombinedDataset`, `MixedDataset`, `BatchDataset`, `InterleaveDataset` |
| one dataset, sampled in another way | `WeightedDataset`, `ExtendDataset`, `kfold` |
| a well-known one, such as `mnist` | the `load_data()` of that module |

## Rules for shards

These hold for `ParquetDataset`, `JSONLDataset` and `TarDataset`. Parquet, Zstandard and URLs need the extra `shards`.

| `paths` | Shards |
|---|---|
| `"data/train"` | the format's files in that folder and below, in natural order: `9` before `10` |
| `"data/train-*.parquet"` | what the glob matches, with any ending |
| `"train-{000..127}.tar"`, `"{en,fr}.jsonl"` | each of these names; all must exist |
| `"s3://bucket/train"` | the same at any URL that fsspec reads, with credentials from its configuration |
| a list of these | each in turn |

Hidden files and markers such as `_SUCCESS` are left out. A folder that mixes splits, as with `train-0.parquet` beside
`test-0.parquet`, needs a glob. A remote shard of more than 16 MiB needs a server with range requests. A failed read is
tried three more times. Passwords and signatures in a URL are masked in `shards`, messages and checkpoints.

A block is the least that can be read alone: a Parquet row group, 256 KiB of plain JSONL or tar, or a whole compressed
shard. Training shuffles the blocks, reads up to 32 side by side, and shuffles their rows within `window_bytes`. Each
row comes once an epoch. The order depends on the data, the window, the seed and the epoch, and never on workers, batch
size or the number of processes.

- Shuffle sorted data when you write it. From 1,000 compressed shards of one class each, a batch gets at most about 32
  classes.
- Memory use is about one window, the batches that are prepared ahead, and each open block's buffers: about 1 MiB for
  JSONL and tar, or 10 with xz. Where blocks are costly, as few as 8 are open.
- Indexing and resuming read a block from its start. Weighted, Combined and Batch datasets raise an error for data
  that is larger than its window: use `MixedDataset`.
- `split` leaves the rows in their files and in their order, so a pass over a random part reads nearly every block.
  `stratify=` and `data["y"]` read every shard. For large data, evaluate on shards of their own.
- Several processes share the reading only in shuffled training. In evaluation each reads all the bytes, and runs the
  ops on its own rows.
- A shard that is cut off, or whose keys or types differ from the others', raises an error when the dataset is made. A
  bad line or image fails when it is read: `Pipeline.scan` lists it, and `on_error="skip"` drops it.
- A run does not resume on a shard that has changed, and names it. The folder may be moved or copied.
"""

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
