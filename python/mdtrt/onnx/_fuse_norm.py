"""AllReduce, a bias, a gate, the residual's Add and a norm as one plugin."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from mdtrt.onnx._editor import Editor, Fusion, NoMatch
from mdtrt.onnx._graphs import attributes, is_op
from mdtrt.onnx._nodes import node_fields
from mdtrt.onnx._norms import find_norm
from mdtrt.onnx._residual import find_residual
from mdtrt.onnx._types import TensorType


def match_norm(graph: Editor, reduce: ir.Node) -> Fusion:
    """What follows an AllReduce as an AllReduceRmsNorm or an AllReduceLayerNorm, or NoMatch."""
    fields = fields_of_sum(reduce)
    residual = find_residual(graph, reduce)
    norm = find_norm(graph, residual.new, reduce)
    weight = norm.weight or _ones(graph, f"{reduce.name}/weight", like=residual.new)
    optional = {"shift": norm.shift, "bias": residual.bias, "gate": residual.gate}
    given = {name: value for name, value in optional.items() if value is not None}
    fields |= {"epsilon": norm.epsilon, "weight_offset": norm.weight_offset}
    before = "".join(f"a {name}, " for name in given if name != "shift")
    return Fusion(
        f"{before}the residual and the norm that makes {norm.output.name}",
        "AllReduceLayerNorm" if norm.is_centred else "AllReduceRmsNorm",
        fields | {f"has_{name}": 1 for name in given},
        [_reshaped(graph, reduce, residual.reshapes), residual.old, weight, *given.values()],
        [norm.output, residual.new],
    )


def fields_of_sum(reduce: ir.Node) -> dict[str, Any]:
    """A collective's fields without `reduce_op`, if it sums."""
    fields = node_fields(reduce)
    if (operation := fields.pop("reduce_op", "sum")) != "sum":
        raise NoMatch(f"it takes the {operation}, and only sums are fused")
    return fields


def _reshaped(graph: Editor, reduce: ir.Node, reshapes: list[ir.Node]) -> Callable[[], ir.Value]:
    """The sum's input, reshaped as its result was."""

    def make() -> ir.Value:
        x = reduce.inputs[0]
        if reshapes and is_op(x.producer(), "Reshape"):
            source, shape = x.producer().inputs[0], graph.types[reshapes[-1].outputs[0]].shape
            if shape and None not in shape and graph.types[source].shape == shape:
                return source
        for node in reshapes:
            inputs, element = [x, node.inputs[1]], graph.types[x].element
            x = graph.add_node(reduce, "Reshape", inputs, f"{reduce.name}/x", **attributes(node))
            graph.types[x] = TensorType(element, graph.types[node.outputs[0]].shape)
        return x

    return make


def _ones(graph: Editor, name: str, like: ir.Value) -> Callable[[], ir.Value]:
    known = graph.types[like]
    width = known.shape[-1] if known.shape else None
    if not isinstance(width, int):
        raise NoMatch("the norm has no weight, and its width is not fixed")
    dtype = helper.tensor_dtype_to_np_dtype(known.element)
    return lambda: graph.add_constant(name, np.ones(width, dtype))
