"""A 16-bit model in fp32, where rounding is too small to hide a wrong split."""

import numpy as np
import onnx_ir as ir

from mdtrt._dtypes import Array
from mdtrt.onnx._files import stored_tensors
from mdtrt.onnx._graphs import all_graphs, all_nodes

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_NAMING_A_TYPE = ("to", "dtype", "output_dtype", "precision", "softmax_precision", "stash_type")


def widen(model: ir.Model) -> None:
    for tensor, replace in stored_tensors(model):
        if tensor.dtype in _NARROW:
            replace(ir.Tensor(widened(tensor.numpy()), name=tensor.name))
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()
    for node in all_nodes(model.graph):
        for name in _NAMING_A_TYPE:
            if name in node.attributes and node.attributes[name].value in _NARROW:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    for graph in all_graphs(model.graph):
        made = (x for node in graph for x in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            if value.dtype in _NARROW:
                value.dtype = ir.DataType.FLOAT


def widened(array: Array) -> Array:
    is_narrow = any(array.dtype == dtype.numpy() for dtype in _NARROW)
    return array.astype(np.float32) if is_narrow else array
