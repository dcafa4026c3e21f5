"""A dataset whose samples come in order, from another library's stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from fepipe._core import checks
from fepipe._core.values import is_a
from fepipe.datasets._base import Dataset
from fepipe.errors import ConfigError


class StreamDataset(Dataset):
    """Samples from anything that can be iterated again and again, such as a generator function.

    A torch or Hugging Face `IterableDataset`, or a WebDataset pipeline, goes straight into a Pipeline. Wrap it in this
    only to change a setting. For an iterator that can be read only once, use `GeneratorDataset`.

    - An epoch is one round through the stream. With `train_steps_per_epoch`, each continues where the last one ended.
    - An endless stream needs `max_steps`, and `eval_steps_per_epoch` for evaluation. `scan` never ends on one. The
      number of batches is not known beforehand, so a schedule that needs it needs `max_steps` too.
    - The stream's `set_epoch` is called before each round of training, counting from 0. The global random generators
      follow the Pipeline's `seed`. Those that the stream holds run on.
    - The stream is read in the calling thread, and only the ops run in workers. Move slow decoding into an op, or put
      the stream in a DataLoader with workers.
    - A sample's index is its place in the round, before shuffling. It cannot be fetched again, so `inspect` needs a
      dict, and NaNTrace cannot find the NumpyOp that made a NaN.
    - A resumed run uses the stream's `state_dict` and `load_state_dict`, or else reads up to its place again.

    With several processes (ranks), these compare their first 64 samples:

    | The samples are | Result |
    |---|---|
    | the same | Each rank runs the ops on every sample and keeps its own rows, so the run equals that of one process. |
    | different | Each takes its share of `batch_size` from its own stream. The parts may be uneven, but not empty. |
    | reordered, or new at each reading | An error. Seed the shuffling, or pass `split_by_rank=True`. |

    Take care: a long stream that each rank shuffles with its own fixed seed looks split, and each then trains on all of
    it. A split stream resumes in mid-round only on as many ranks as before.

    Args:
        stream: an iterable of samples, or a function that returns one, such as a generator function.
        shuffle_buffer: training shuffles this many samples at a time; 0 keeps the stream's order. The default is 1,024,
            or fewer if they would take more than 64 MiB.
        split_by_rank: whether each rank's stream holds only that rank's share, as after
            `split_dataset_by_node`. By default the comparison above decides.
    """

    items_come_in_turn = True
    is_stream = True

    def __init__(
        self,
        stream: Iterable[object] | Callable[[], Iterable[object]],
        *,
        shuffle_buffer: int | None = None,
        split_by_rank: bool | None = None,
    ) -> None:
        if isinstance(stream, Iterator) and not is_a(stream, "", "IterableDataset"):
            raise ConfigError(
                f"A {type(stream).__name__} can be read only once, and each epoch needs it anew. Pass the function "
                "that makes it, or use GeneratorDataset."
            )
        if isinstance(stream, str | bytes | Mapping | type) or not (isinstance(stream, Iterable) or callable(stream)):
            raise ConfigError(f"StreamDataset needs an iterable of samples or a function, but got {stream!r:.60}.")
        # Under this name, a Pipeline finds what takes `set_epoch`.
        self.dataset = stream
        self.shuffle_buffer = (
            None if shuffle_buffer is None else checks.whole_number("shuffle_buffer", shuffle_buffer, 0)
        )
        self.split_by_rank = checks.one_of("split_by_rank", split_by_rank, (None, True, False))

    def __iter__(self) -> Iterator[object]:
        return iter(self.dataset if isinstance(self.dataset, Iterable) else self.dataset())


def as_stream(source: object) -> object:
    return StreamDataset(source) if is_a(source, "", "IterableDataset") else source  # type: ignore[arg-type]
