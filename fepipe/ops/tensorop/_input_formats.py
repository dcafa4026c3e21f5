"""Choose the dtypes and the memory layout in which a model gets its inputs."""

import itertools
import re
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fepipe._core.cluster import this_rank
from fepipe._core.files import is_library_file
from fepipe._core.values import leaves, map_leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._stateful import AttemptEffects
from fepipe.errors import FepipeError

_NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")
_MOST_DTYPES_TRIED = 64
_MOST_SHAPES_KEPT = 1024
_ABOUT_LAYOUT = re.compile(r"view size|contiguous|stride|memory.format|channels.last", re.IGNORECASE)
_ABOUT_DTYPE = re.compile(
    r"dtype|scalar type|Input type|not implemented for '|result type|used as indices|only applicable to index"
    r"|floating.point|expected to be a \w+ tensor|for attr 'T\w*'|allowed values|type \w+ that does not match",
    re.IGNORECASE,
)

T = TypeVar("T")
Dtypes = Sequence[str | None]
Layout = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class InputFormat:
    """A dtype to cast each input to, and a memory layout to put it in. None leaves it as it is."""

    dtypes: Dtypes
    layout: Layout

    def applied(self, backend: Backend, device: object, data: Tensor) -> object:
        """Return the inputs in this format, and on the device."""
        if hasattr(data, "dtype"):
            return self._one(backend, device, data, self.dtypes[0])
        dtypes = iter(self.dtypes)
        return map_leaves(lambda value: self._one(backend, device, value, next(dtypes)), data)

    def _one(self, backend: Backend, device: object, value: Tensor, dtype: str | None) -> Tensor:
        if dtype is not None:
            value = backend.tensors.cast(value, dtype)
        if not backend.tensors.is_tensor(value):
            return value
        value = backend.devices.to_device(value, device)
        return value if self.layout is None else self.layout(value)


def _shapes(data: Tensor, training: bool) -> Hashable:
    if hasattr(data, "dtype"):
        return training, data.dtype, *data.shape
    return training, *[(x.dtype, *x.shape) if hasattr(x, "dtype") else None for x in leaves(data)]


def _last_line(error: Exception) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def _refuses_layout(error: Exception) -> bool:
    """The layout was fepipe's idea, so a refusal of the user's own counts too."""
    return _ABOUT_LAYOUT.search(f"{error} {_last_line(error).line}") is not None


def _refuses_dtype(error: Exception) -> bool:
    """Only the framework's own refusal counts. What the user's code raises is meant to be seen."""
    last = _last_line(error)
    is_raised_by_hand = (last.line or "").startswith(("raise", "assert")) and not is_library_file(last.filename)
    # Keras adds the dtypes of a layer's arguments to every error.
    said = str(error).partition("Arguments received by")[0]
    return not (isinstance(error, FepipeError) or is_raised_by_hand) and _ABOUT_DTYPE.search(said) is not None


def _ranks(values: Sequence[Tensor]) -> Hashable:
    return tuple((x.dtype, len(x.shape)) if hasattr(x, "dtype") else None for x in values)


class InputFormats:
    """The dtypes are settled by the first batch. The layout depends on the inputs' shapes, and never on timing."""

    def __init__(self, model: Model, channels_last: bool) -> None:
        self._model = model
        self._channels_last = channels_last
        self._dtypes: dict[Hashable, Dtypes] = {}
        self._known: dict[Hashable, InputFormat] = {}
        self._floats: str | None = None

    def follow_model(self) -> None:
        """Forget what was settled, if the model has been cast to another float type since."""
        floats = built(self._model).backend.models.float_dtype(self._model)
        if floats != self._floats:
            self._floats, self._dtypes, self._known = floats, {}, {}

    def known(self, data: Tensor, training: bool) -> InputFormat | None:
        return self._known.get(_shapes(data, training))

    def settle(self, data: Tensor, training: bool, run: Callable[[InputFormat], T]) -> T:
        """Run the model on inputs of new shapes, in the first format that it accepts."""
        values = [data] if hasattr(data, "dtype") else leaves(data)
        shapes, ranks = _shapes(data, training), _ranks(values)
        choices = [self._dtypes[ranks]] if ranks in self._dtypes else self._dtype_choices(values)
        result, accepted = self._first_accepted(choices, self._layout(values), run)
        if len(self._known) >= _MOST_SHAPES_KEPT:
            self._known.clear()
        self._known[shapes] = accepted
        self._dtypes[ranks] = accepted.dtypes
        return result

    def settled(self, data: Tensor) -> InputFormat:
        """Return the dtypes that an earlier call has found for such inputs, whatever their sizes."""
        return InputFormat(self._dtypes[_ranks(leaves(data))], None)

    def _first_accepted(
        self, choices: list[Dtypes], layout: Layout, run: Callable[[InputFormat], T]
    ) -> tuple[T, InputFormat]:
        if len(choices) == 1 and layout is None:
            only = InputFormat(choices[0], None)
            return run(only), only
        restore = AttemptEffects(built(self._model).backend, self._model).snapshot()
        refusals: list[Exception] = []
        while len(refusals) < len(choices):
            attempt = InputFormat(choices[len(refusals)], layout)
            try:
                return run(attempt), attempt
            except Exception as error:
                if _refuses_dtype(error):
                    refusals.append(error)
                elif layout is not None and _refuses_layout(error):
                    layout = None
                else:
                    raise
            restore()
        raise refusals[0]

    def _layout(self, values: Sequence[Tensor]) -> Layout:
        settings = built(self._model)
        has_images = any(settings.backend.tensors.is_tensor(value) and len(value.shape) == 4 for value in values)
        # A rank that tried a layout, and began again, would be out of step with the others.
        is_joint = settings.is_sharded or (settings.sync_batch_norm and this_rank().count > 1)
        wanted = self._channels_last and has_images and not is_joint
        return settings.backend.models.faster_layout(self._model, settings.precision) if wanted else None

    def _dtype_choices(self, values: Sequence[Tensor]) -> list[Dtypes]:
        backend = built(self._model).backend
        floats = backend.models.float_dtype(self._model)
        has_ids = backend.models.has_embedding(self._model)

        def choices(value: Tensor) -> list[str | None]:
            dtype = backend.tensors.dtype(value) if backend.tensors.is_tensor(value) else ""
            if "float" in dtype:
                return [None if dtype == floats else floats]
            if dtype in _NARROW_INTEGERS:
                return ["int64", floats] if has_ids and len(value.shape) < 3 else [floats, "int64"]
            if "int" in dtype:
                return [None, floats] if has_ids or len(value.shape) < 3 or len(values) > 1 else [floats, None]
            return [None, floats] if dtype == "bool" else [None]

        each = list(map(choices, values))
        all_floats = tuple(floats if floats in own else own[0] for own in each)
        return list(dict.fromkeys([*itertools.islice(itertools.product(*each), _MOST_DTYPES_TRIED), all_floats]))
