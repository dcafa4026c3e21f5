"""The small functions and types that FastEstimator's scripts import."""

import copy
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from fepipe._core import keys
from fepipe._core.machine import usable_cores
from fepipe._core.values import batch_length
from fepipe.backends._registry import framework_tensors, get_backend, is_model
from fepipe.errors import DownloadError
from fepipe.ops._op import Op, State
from fepipe.ops._runner import lone_node
from fepipe.ops.numpyop import FilteredData, NumpyOp
from fepipe.schedule import _items_at_epoch, _items_ever

_DRIVE = "https://drive.google.com/uc?export=download&confirm=t&id="


def to_list(data: object) -> list[Any]:
    """Return None as no items, a list, tuple or set as its items, and anything else as one item."""
    return keys.to_list(data)


def to_set(data: object) -> set[Any]:
    """Like `to_list`, as a set. A dict's keys count as items too."""
    return set(data if isinstance(data, KeysView) else keys.to_list(data))


def cpu_count(limit: int | None = None) -> int:
    """Return the number of cores that this process may use, up to a limit."""
    return min(usable_cores(), limit or usable_cores())


def get_num_devices() -> int:
    """Return 1: a process trains on one device. Scripts multiply their batch size by this."""
    return 1


def get_num_gpus() -> int:
    """Return the number of GPUs that TensorFlow sees if it alone is imported, and otherwise PyTorch."""
    return get_backend("torch" if "torch" in sys.modules or "keras" not in sys.modules else "tf").devices.gpu_count()


def get_device() -> Any:
    """Return the torch device that `build` puts models on."""
    return get_backend("torch").devices.device(os.environ.get("FEPIPE_DEVICE") or None)


def get_batch_size(data: Mapping[str, object]) -> int:
    """Return the number of samples in a batch."""
    return batch_length(data)


def get_current_items(
    items: Iterable[Any], run_modes: keys.Names = None, epoch: int | None = None, ds_id: keys.Names = None
) -> list[Any]:
    """Resolve Schedulers, and keep what runs in any of the modes and on any of the datasets. None means all."""
    modes, names = to_set(run_modes), to_set(ds_id)

    def applies(item: object) -> bool:
        return not isinstance(item, keys.Declaration) or (
            (not modes or any(keys.runs_in(item, mode) for mode in modes))
            and (not names or any(keys.runs_on(item, name) for name in names))
        )

    return list(filter(applies, _items_ever(items) if epoch is None else _items_at_epoch(items, epoch)))


def get_inputs_by_op(op: Op, store: Mapping[str, object], copy_on_write: bool = False) -> Any:
    """Return what the op's `forward` takes. With `copy_on_write`, read-only arrays come as copies."""
    values = [store[key] for key in op.inputs]
    if copy_on_write:
        values = [copy.copy(v) if isinstance(v, np.ndarray) and not v.flags.writeable else v for v in values]
    return lone_node(op).argument(values)


def write_outputs_by_op(op: Op, store: MutableMapping[str, object], outputs: object) -> None:
    """Store what the op's `forward` returned under its output keys."""
    store.update(zip(op.outputs, lone_node(op).results(outputs), strict=True))


def forward_numpyop(
    ops: Sequence[NumpyOp],
    data: MutableMapping[str, object],
    state: State,
    batched: str | None = None,
    shared: bool = True,
) -> FilteredData | None:
    """Run ops on a sample, or with `batched` on a batch of arrays, in place. `shared` has no effect."""
    for op in ops:
        returned = (op.forward_batch if batched else op.forward)(get_inputs_by_op(op, data, True), state)
        if isinstance(returned, FilteredData):
            return returned
        write_outputs_by_op(op, data, returned)
        for key in op.removed_keys():
            del data[key]
    return None


@contextmanager
def Suppressor(allow_pyprint: bool = False, show_if_exception: bool = False) -> Iterator[None]:
    """Silence what Python prints in a block, unless `allow_pyprint`. `show_if_exception` prints it after an error."""
    held = io.StringIO()
    try:
        with redirect_stdout(sys.stdout if allow_pyprint else held), redirect_stderr(held):
            yield
    except Exception:
        print(held.getvalue() if show_if_exception else "", end="")
        raise


def bar_custom(current: float, total: float, width: int = 80) -> str:
    """Describe how far a download has come, for the package wget."""
    return (f"{current / 1e6:.2f}" + (f" / {total / 1e6:.2f} MB" if total > 0 else " MB"))[: width - 1]


def callback_progress(blocks: int, block_size: int, total_size: int, bar_function: Callable[..., str]) -> None:
    """Print that over the last one."""
    done = min(blocks * block_size, total_size) if total_size > 0 else blocks * block_size
    print(f"\r{bar_function(done, total_size, 80)}", end="", flush=True)


def download_file_from_google_drive(file_id: str, destination: str, max_retries: int = 3) -> None:
    """Fetch a public file, unless it is there already. It has no checksum, but appears only when it is whole."""
    import pooch

    if os.path.exists(destination):
        return
    folder, name = os.path.split(os.path.abspath(destination))
    pooch.create(folder, "", registry={name: None}, urls={name: _DRIVE + file_id}, retry_if_failed=max_retries).fetch(
        name
    )
    with open(destination, "rb") as file:
        is_page = file.read(14).lower() == b"<!doctype html"
    if is_page and not name.endswith((".html", ".htm")):
        os.remove(destination)
        raise DownloadError(f"Google Drive gave a web page for {file_id}. Fetch the file by hand, as {destination}.")


class _Recognised(type):
    """A type for annotations and `isinstance` that needs no framework to be imported."""

    recognises: Callable[[object], bool]

    def __instancecheck__(cls, value: object) -> bool:
        return cls.recognises(value)


class Tensor(metaclass=_Recognised):
    """A tensor of either framework."""

    recognises = staticmethod(lambda value: framework_tensors(value) is not None)


class Array(metaclass=_Recognised):
    """A tensor or a NumPy array."""

    recognises = staticmethod(lambda value: isinstance(value, np.ndarray | Tensor))


class Model(metaclass=_Recognised):
    """A torch Module or a Keras model."""

    recognises = staticmethod(is_model)
