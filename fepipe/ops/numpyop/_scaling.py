"""Ops that bring values to another range, encoding or dtype."""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._core.labels import checked_ignore_label, require_labels, require_mark
from fepipe._core.values import facts_of
from fepipe._images.levels import FLOAT32, full_scale
from fepipe.errors import ConfigError, DataError, LabelError, ShapeError
from fepipe.ops._common import NormalizeBase
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._collate import as_array
from fepipe.ops.numpyop._stack import Column, Fuser, Stack
from fepipe.ops.numpyop._steps import Linear, Pointwise, Regroup

# Reading values breaks a fused run, so each op stops once it knows their scale. A flag on it would alter its digest.
_KNOW_THE_SCALE: "WeakSet[Normalize]" = WeakSet()


class Minmax(UnivariateOp):
    """Scale each sample so that its smallest value is `new_min` and its largest `new_max`. Gives float32.

    Args:
        epsilon: the least that a sample's spread is taken to be, so that a flat sample gives `new_min`.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        epsilon: float = 1e-7,
        new_min: float = 0.0,
        new_max: float = 1.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.epsilon = checks.number("epsilon", epsilon, 0)
        self.new_min, self.new_max = checks.number_range("(new_min, new_max)", (new_min, new_max))

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        values = stack.array().reshape(len(stack), -1)
        if not values.size:
            raise DataError(f"Minmax needs at least one value, but the sample has shape {stack.shape}.")
        # Wide types are shifted before they are narrowed, or a large offset would swallow a small spread.
        exact = np.result_type(values.dtype, FLOAT32)
        low = values.min(1, keepdims=True).astype(exact)
        spread = np.maximum(values.max(1, keepdims=True) - low, self.epsilon)
        scaled: np.ndarray = np.subtract(values, low, dtype=exact)
        scaled /= spread
        if (self.new_min, self.new_max) != (0, 1):
            scaled = scaled * (self.new_max - self.new_min) + self.new_min
        return scaled.astype(FLOAT32, copy=False).reshape(len(stack), *stack.shape)


class Normalize(NormalizeBase, UnivariateOp):
    """Compute `(x - mean * max_pixel_value) / (std * max_pixel_value)` as float32.

    `mean` and `std` are numbers, or hold one number for each channel, which is the last axis.

    Args:
        max_pixel_value: the value of white. By default it is 65535 for uint16 and 255 for other dtypes, and floats that
            seem to be scaled already raise an error.
    """

    _kind = Kind.POINTWISE

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        max_pixel_value: float | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._set_statistics(mean, std, max_pixel_value)

    def _channels_last_inputs(self) -> Sequence[str]:
        return self.inputs if max(np.size(self.mean), np.size(self.std)) > 1 else ()

    def _require_unscaled(self, values: np.ndarray) -> None:
        """Whole values below 2 may be dark pixels or a mask, so they settle nothing."""
        if (np.abs(values) >= 2).any():
            _KNOW_THE_SCALE.add(self)
        elif (values % 1 > 0).any():
            self._report_scaled(values)
            _KNOW_THE_SCALE.add(self)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if stack.dtype.kind == "f" and self.max_pixel_value >= 255 and self not in _KNOW_THE_SCALE:
            self._require_unscaled(stack.array())
        white = full_scale(stack.dtype) if stack.dtype == np.uint16 and not self._is_told else self.max_pixel_value
        centre, spread = (np.ravel(term) * white for term in (self.mean, self.std))
        step = Pointwise(Linear(centre, 1 / spread), FLOAT32)
        count = max(len(centre), len(spread))
        if count in (1, stack.channels):
            return stack.then(step)
        if stack.shape[1:] == (count,):  # Rows of features, not a grey image.
            return stack.then(Regroup((1, *stack.shape))).then(step).then(Regroup(stack.shape))
        raise ShapeError(
            f"Normalize has a mean and std for {count} channels, but the sample has shape {stack.shape}. Channels are "
            "the last axis: normalise before ChannelTranspose, and give one number each for a grey image."
        )


class ToFloat(UnivariateOp):
    """Divide by `max_value`, which by default is the dtype's largest value, or 1 for floats. Gives float32."""

    _kind = Kind.POINTWISE

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, max_value: float | None = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.max_value = None if max_value is None else checks.number("max_value", max_value, 1e-30)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if self.max_value is None and stack.dtype.kind in "iu" and stack.dtype.itemsize == 8:
            raise DataError(f"ToFloat cannot tell the range of {stack.dtype} data. Give it, as in max_value=255.")
        white = self.max_value or full_scale(stack.dtype)
        is_unit = stack.dtype.kind == "u" and white >= full_scale(stack.dtype)
        return stack.then(Pointwise(Linear(scale=1 / white), FLOAT32, is_unit=is_unit))


class FromFloat(UnivariateOp):
    """Multiply floats by `max_value`, which by default is the largest value of `dtype`, and cast them to it.

    Fractions are cut off, and values past the range of `dtype` stop at its ends. It undoes ToFloat exactly.
    """

    _kind = Kind.POINTWISE

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        max_value: float | None = None,
        dtype: DTypeLike = "uint16",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.dtype = _dtype_named(dtype)
        if self.dtype.kind not in "iuf":
            raise ConfigError(f"dtype must be an integer or float type, but is {dtype!r}.")
        if max_value is None and self.dtype.kind in "iu" and self.dtype.itemsize == 8:
            raise ConfigError(f"FromFloat cannot tell the range of {self.dtype} data. Give it, as in max_value=255.")
        self.max_value = full_scale(self.dtype) if max_value is None else checks.number("max_value", max_value, 1e-30)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if stack.dtype.kind != "f":
            raise DataError(f"FromFloat needs floats, but got {stack.dtype}. To cast alone, use ToArray(dtype=...).")
        if self.dtype.kind == "f":
            return stack.then(Pointwise(Linear(scale=self.max_value), self.dtype))
        # A value that float32 holds just below a whole number must not lose a level when its fraction is cut off.
        scale = self.max_value * (1 + 2**-22) if self.max_value < 2**20 else self.max_value
        low, high = float(np.iinfo(self.dtype).min), float(np.iinfo(self.dtype).max)
        if self.dtype.itemsize <= 2:
            return stack.then(Pointwise(Linear(scale=scale, low=low, high=high), self.dtype))
        high = float(np.nextafter(high, 0)) if self.dtype.itemsize == 8 else high
        return stack.then(Pointwise(lambda x: (x * np.float64(scale)).clip(low, high), self.dtype))


class Binarize(UnivariateOp):
    """Compute `x >= threshold` as float32."""

    _kind = Kind.POINTWISE

    def __init__(
        self, threshold: float, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None
    ) -> None:
        self.threshold = checks.number("threshold, which is the first argument,", threshold)
        super().__init__(inputs, outputs, mode, ds_id)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        return stack.then(Pointwise(lambda x: x >= self.threshold, FLOAT32))


class Onehot(UnivariateOp):
    """Encode integer labels as float32. One label gives (num_classes,), and an array gains a last axis.

    Args:
        label_smoothing: the share that is spread evenly over all classes.
        ignore_label: a label that is not scored. It fills its whole row, which a loss with the same `ignore_label`
            leaves out and any other refuses. A row of zeros would read as a real "none of these".
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        num_classes: int,
        label_smoothing: float = 0.0,
        mode: Names = None,
        ds_id: Names = None,
        *,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)
        self.ignore_label = checked_ignore_label(ignore_label)
        require_mark(self.ignore_label)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if stack.dtype.kind not in "biu":
            raise LabelError(f"Onehot needs integer labels, but got {stack.dtype}. Cast them to int first.")
        labels = stack.array().reshape(-1).astype(np.intp, copy=False)
        ignored = None if self.ignore_label is None else labels == self.ignore_label
        labels = labels if ignored is None else np.where(ignored, 0, labels)
        require_labels(labels, self.num_classes, f"num_classes is {self.num_classes}", may_ignore=True)
        off = self.label_smoothing / self.num_classes
        encoded = np.full((len(labels), self.num_classes), off, np.float32)
        encoded[np.arange(len(labels)), labels] = 1 - self.label_smoothing + off
        if ignored is not None:
            encoded[ignored] = self.ignore_label
        return encoded.reshape(len(stack), *(() if len(labels) == len(stack) else stack.shape), self.num_classes)


class ToArray(UnivariateOp):
    """Turn lists, tensors, pictures or text into arrays, and cast them to `dtype`.

    An integer dtype cuts off fractions. A value that the dtype cannot hold is an error.
    """

    _kind = Kind.POINTWISE

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.dtype = None if dtype is None else _dtype_named(dtype)

    def _run(self, columns: list[Column], draws: Draws, fuser: Fuser | None) -> Sequence[Column]:
        numeric = all(as_array(item) is not None for column in columns if isinstance(column, list) for item in column)
        if numeric and (self.dtype is None or self.dtype.kind in "biuf"):
            return super()._run(columns, draws, fuser)
        return [[self._array(item) for item in column] for column in columns]

    def _array(self, value: object) -> np.ndarray:
        try:
            return np.array(value, self.dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"ToArray cannot convert {facts_of(value)}: {error}") from error

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if self.dtype is None or self.dtype == stack.dtype:
            return stack
        if self.dtype.kind != "b" and not np.can_cast(stack.dtype, self.dtype):
            _require_fit(stack.array(), self.dtype)
        return stack.then(Pointwise(Linear() if self.dtype == FLOAT32 else np.asarray, self.dtype))


def _require_fit(values: np.ndarray, dtype: np.dtype) -> None:
    if values.dtype.kind == "c":
        raise DataError(f"ToArray cannot cast complex values to {dtype}. Take their real part or their size first.")
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            unfit = values[np.isinf(values.astype(dtype)) & np.isfinite(values)][:1].tolist()
    else:
        ends = [values.min().item(), values.max().item()] if values.size else []
        unfit = [end for end in ends if not np.iinfo(dtype).min - 1 < end < np.iinfo(dtype).max + 1]
    if unfit:
        raise DataError(
            f"ToArray got {unfit[0]}, which {dtype} cannot hold. Give a wider dtype, or clip the values first."
        )


def _dtype_named(dtype: DTypeLike) -> np.dtype:
    try:
        return np.dtype(dtype)
    except TypeError:
        raise ConfigError(f"dtype must be a NumPy dtype such as 'float32', but is {dtype!r}.") from None
