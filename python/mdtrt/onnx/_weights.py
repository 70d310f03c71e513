"""A model's weights as NumPy arrays, each in memory once."""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt.onnx._constants import stored
from mdtrt.onnx._files import is_out_of_reach, stored_tensors
from mdtrt.onnx._graphs import all_graphs, is_op
from mdtrt.onnx._session import from_bytes


def read_weights(model: ir.Model) -> dict[ir.Value, Array]:
    """The values of all initializers and Constants. Files are mapped, and not read."""

    @functools.cache
    def mapped(path: str) -> Array:
        return np.asarray(np.memmap(Path(path), np.uint8, "r"))

    for tensor, replace in stored_tensors(model):
        if is_out_of_reach(tensor):
            raise Error("the model's weights are in other files; pass its path instead")
        if isinstance(tensor, ir.ExternalTensor):
            data = mapped(tensor.path)[tensor.offset :][: tensor.nbytes]
            array = from_bytes(data, tensor.dtype, tensor.shape.numpy())
            replace(ir.Tensor(array, tensor.dtype, name=tensor.name))
        elif tensor.dtype != ir.DataType.STRING:  # This lets go of the ModelProto.
            replace(ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name))

    tensors: dict[ir.Value, ir.TensorProtocol | None] = {}
    for graph in all_graphs(model.graph):
        tensors |= {value: value.const_value for value in graph.initializers.values()}
        constants = (it for node in graph if is_op(node, "Constant") for it in node.outputs)
        tensors |= {value: stored(value) for value in constants}
    return {value: _array(tensor) for value, tensor in tensors.items() if tensor is not None}


def _array(tensor: ir.TensorProtocol) -> Array:
    array: Array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    view = array.view()
    view.flags.writeable = False
    return view
