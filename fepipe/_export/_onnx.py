"""Screen an ONNX graph, and run it. A graph that passes can only compute: it names no file and no library.

That is why both backends export ONNX: `torch.export.load` unpickles, and a SavedModel may read and write files.
"""

import importlib
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fepipe._core.extras import require_extra
from fepipe._core.values import facts_of
from fepipe.errors import DataError, MissingFrameworkError, ShapeError

if TYPE_CHECKING:
    from onnx import ModelProto

_FATAL_ONLY = 4
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")


def library(name: str) -> ModuleType:
    # Unless it finds this when it is imported, onnxruntime reports on its use to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    require_extra(name, "export", "An exported model", MissingFrameworkError)
    return importlib.import_module(name)


def _messages(message: Any) -> Iterator[Any]:
    """Yield every part of a protobuf message, and so also the graphs inside loops and the tensors in attributes."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            for inner in value if isinstance(value, Sequence) else [value] * message.HasField(field.name):
                yield from _messages(inner)


def widen_bfloat16(proto: "ModelProto") -> None:
    """Make the graph compute in float32 where it had bfloat16, for which onnxruntime has few kernels."""
    onnx = library("onnx")
    parts = list(_messages(proto))
    if not any(isinstance(part, onnx.TensorProto) and part.data_type == onnx.TensorProto.BFLOAT16 for part in parts):
        return
    # tf2onnx writes a cast to bfloat16 as one to float16.
    narrow, wide = (onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16), onnx.TensorProto.FLOAT
    for part in parts:
        if isinstance(part, onnx.TensorProto) and part.data_type in narrow:
            part.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(part).astype(np.float32), part.name))
        elif isinstance(part, onnx.TypeProto.Tensor) and part.elem_type in narrow:
            part.elem_type = wide
        elif isinstance(part, onnx.AttributeProto) and part.name in _DTYPE_ATTRIBUTES and part.i in narrow:
            part.i = wide


def serialized(proto: "ModelProto") -> bytes:
    """Leave out the converter's notes, which quote the user's source, and call the first axis "batch"."""
    first_axes = {axis.dim_param for each in proto.graph.input for axis in each.type.tensor_type.shape.dim[:1]}
    for part in _messages(proto):
        for name in {"doc_string", "metadata_props"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(name)
        if getattr(part, "dim_param", "") in first_axes - {""}:
            part.dim_param = "batch"
    return bytes(proto.SerializeToString())


def _screened(content: bytes) -> "ModelProto":
    onnx = library("onnx")
    proto: ModelProto = onnx.ModelProto.FromString(content)
    proto.DiscardUnknownFields()
    if proto.functions:
        raise ValueError("its graph defines operators of its own")
    for part in _messages(proto):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
            raise ValueError(f"the tensor {part.name!r} of its graph is kept in another file")
        if isinstance(part, onnx.NodeProto) and (part.domain or not onnx.defs.has(part.op_type)):
            raise ValueError(f"its graph uses {part.op_type!r}, which is not a standard ONNX operator")
    return proto


class OnnxGraph:
    """A screened graph in onnxruntime, on the CPU."""

    def __init__(self, content: bytes) -> None:
        onnx, runtime = library("onnx"), library("onnxruntime")
        proto = _screened(content)
        self._forms = {}
        for each in proto.graph.input:
            form = each.type.tensor_type
            shape = tuple(axis.dim_value or None for axis in form.shape.dim)
            self._forms[each.name] = onnx.helper.tensor_dtype_to_np_dtype(form.elem_type), shape
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # It would print each error that it also raises.
        # The runtime must read just what was screened: not as its other format, and not for settings that name files.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        self._session = runtime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"], read_config_from_model=0, enable_fallback=0
        )

    def fitted(self, name: str, value: object, title: str) -> np.ndarray:
        """Return a value as that input takes it, where no more than a float's last digits are lost."""
        array = np.asarray(value)
        dtype, shape = self._forms.get(name, (array.dtype, array.shape))
        if array.dtype.kind not in "biuf":
            raise DataError(f"{title} must be an array of numbers, but is {facts_of(value)}.")
        sizes = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(size not in (None, found) for size, found in sizes):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise ShapeError(f"The exported model takes {title} in the shape ({wanted}), but it has {array.shape}.")
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype, copy=False)
        if dtype.kind != "f" and not np.array_equal(cast, array):
            raise DataError(
                f"The exported model takes {title} as {dtype}, which cannot hold {facts_of(array)}. "
                "Convert it, or export with such values as data=."
            )
        return cast

    def run(self, inputs: dict[str, np.ndarray], outputs: Sequence[str]) -> list[np.ndarray]:
        """A converter may have dropped an input that nothing reads."""
        return list(self._session.run(list(outputs), {name: inputs[name] for name in self._forms}))
