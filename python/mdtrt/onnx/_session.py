"""An onnxruntime session on NumPy arrays, also of the types that only ml_dtypes has."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from mdtrt._dtypes import Array

_INLINE_BYTES = 1 << 16
_FATAL_ONLY = 4
_CPU = ["CPUExecutionProvider"]
_NUMPYS_OWN = {"bool", "string", "float", "float16", "double"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class Session:
    """Runs `model`, to which it adds `weights` as initializers.

    With `pack`, it keeps a second copy of the GEMMs' weights, as onnxruntime does by default.
    Without `optimise`, it runs the nodes as they are written.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, Array],
        threads: int,
        *,
        pack: bool = False,
        optimise: bool = True,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # Its exceptions say the same.
        # A model has many sessions, and a machine many ranks, so an idle one must hold nothing.
        options.intra_op_num_threads, options.enable_cpu_mem_arena = threads, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", str(int(not pack)))
        # The last level only widens fp16 weights, and crashes onnxruntime 1.32 on some graphs.
        levels = onnxruntime.GraphOptimizationLevel
        level = levels.ORT_ENABLE_LAYOUT if optimise else levels.ORT_DISABLE_ALL
        options.graph_optimization_level = level
        self._large = {}  # They bypass protobuf, which cannot take 2 GB.
        for name, array in weights.items():
            if array.nbytes <= _INLINE_BYTES or array.dtype == object:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            self._large[name] = _to_ort(array)
            options.add_initializer(name, self._large[name])  # Or it would keep a copy.
            model.graph.initializer.add(
                name=name,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                dims=array.shape,
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
            )
        if self._large:
            options.add_external_initializers(list(self._large), list(self._large.values()))
        self._inputs = [value.name for value in model.graph.input]
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, _CPU, enable_fallback=False
        )
        elements = (
            it.type.partition("tensor(")[2].rstrip(")") for it in self._session.get_outputs()
        )
        self._gives_numpy = all(not it or it in _NUMPYS_OWN for it in elements)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(self._inputs, values, strict=True))
        if self._gives_numpy:
            given = {k: _to_ort(v) if _needs_ml_dtypes(v) else v for k, v in feeds.items()}
            return list(self._session.run(None, {k: v for k, v in given.items() if v is not None}))
        given = {name: _to_ort(value) for name, value in feeds.items()}
        return list(map(_from_ort, self._session.run_with_ort_values(None, given)))


def _needs_ml_dtypes(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_needs_ml_dtypes, value))
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _to_ort(array: Array) -> Any:
    array = np.require(array, requirements=["C", "A"])
    if not _needs_ml_dtypes(array):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    if ir.DataType(element).bitwidth >= 8:
        bits = array.view(f"u{array.itemsize}")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)
    packed = numpy_helper.from_array(array).raw_data
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), element)
    if len(packed) != value.tensor_size_in_bytes():
        raise TypeError(f"onnxruntime does not pack {array.dtype} as ONNX does")
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def _from_ort(value: Any) -> Array:
    element, size = ir.DataType(value.element_type()), value.tensor_size_in_bytes()
    if element == ir.DataType.STRING:
        return np.array(value.numpy())
    data = np.empty(size, np.uint8)
    ctypes.memmove(data.ctypes.data, value.data_ptr(), size)
    return from_bytes(data, element, value.shape())


def from_bytes(data: Array, element: ir.DataType, shape: Sequence[int]) -> Array:
    """A view of the bytes, but for the types that ONNX packs and NumPy does not."""
    if element.bitwidth >= 8:
        view: Array = data.view(element.numpy()).reshape(shape)
        return view
    packed = onnx.TensorProto(data_type=element, dims=shape, raw_data=data.tobytes())
    return numpy_helper.to_array(packed)
