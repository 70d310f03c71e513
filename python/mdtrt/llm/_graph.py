"""Writing an ONNX model whose weights go straight to a file beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper

from mdtrt._dtypes import NUMPY_TYPES, Array
from mdtrt.llm._models import DOMAIN

_OPSET = 20
_IR_VERSION = 9
_WEIGHT_ALIGNMENT = 64

Operand = str | int | float | list[int]
"""A value's name, or a constant: int64 or fp32."""


class Graph:
    """Nodes in order. `scope` starts the names of new ones, which are the same on every rank."""

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._graph = onnx.GraphProto(name="decoder")
        self._constants: dict[str, str] = {}
        self.scope = "model"

    def input(self, name: str, dtype: str, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: str, shape: Sequence[int | str]) -> None:
        self.add(helper.make_node("Identity", [value], [name], name))
        self._graph.output.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))

    def weight(self, name: str, array: Array) -> str:
        self._weights.write(bytes(-self._weights.tell() % _WEIGHT_ALIGNMENT))
        tensor = self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=Path(self._weights.name).name)
        tensor.external_data.add(key="offset", value=str(self._weights.tell()))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._weights.write(np.ascontiguousarray(array).view(np.uint8).data)
        return name

    def add(self, node: onnx.NodeProto) -> list[str]:
        self._graph.node.append(node)
        return list(node.output)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self._op(kind, operands, 1, attributes)[0]

    def cast(self, value: str, source: str, target: str) -> str:
        return value if source == target else self.op("Cast", value, to=_onnx_type(target))

    def split(self, value: str, sizes: list[int], axis: int) -> list[str]:
        return self._op("Split", [value, sizes], len(sizes), {"axis": axis})

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(DOMAIN, 1)]
        return helper.make_model(
            self._graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="mdtrt.llm"
        )

    def _op(
        self, kind: str, operands: Sequence[Operand], count: int, attributes: dict[str, Any]
    ) -> list[str]:
        name = f"{self.scope}/{kind}_{len(self._graph.node)}"
        inputs = [item if isinstance(item, str) else self._constant(item) for item in operands]
        outputs = [f"{name}:{index}" for index in range(count)]
        return self.add(helper.make_node(kind, inputs, outputs, name, **attributes))

    def _constant(self, value: int | float | list[int]) -> str:
        if repr(value) not in self._constants:
            name = self._constants[repr(value)] = f"constant_{len(self._constants)}"
            array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return self._constants[repr(value)]


def _onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[dtype])
