"""AllReduce, a bias, the residual's Add and an RMSNorm as one AllReduceRmsNorm."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper

from mdtrt.onnx._editor import Editor, Fusion, NoMatch
from mdtrt.onnx._graphs import is_op, other_input
from mdtrt.onnx._nodes import node_fields
from mdtrt.onnx._rms_norm import find_rms_norm, is_row
from mdtrt.onnx._types import Dim

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def match_norm(graph: Editor, reduce: ir.Node) -> Fusion:
    """What follows an AllReduce as one plugin, or NoMatch."""
    fields = fields_of_sum(reduce)
    biases, residual, new_residual = find_residual(graph, reduce)
    norm = find_rms_norm(graph, new_residual, reduce)
    weight = norm.weight or _ones(graph, f"{reduce.name}/weight", like=new_residual)
    return Fusion(
        f"{'a bias, ' * len(biases)}the residual and the norm that makes {norm.output.name}",
        "AllReduceRmsNorm",
        fields | {"epsilon": norm.epsilon, "has_bias": len(biases)},
        [reduce.inputs[0], residual, weight, *biases],
        [norm.output, new_residual],
    )


def find_residual(graph: Editor, reduce: ir.Node) -> tuple[list[ir.Value], ir.Value, ir.Value]:
    """The bias that follows a sum, if any, then the residual and the new residual."""
    x, total = reduce.inputs[0], reduce.outputs[0]
    add, biases = _next_add(graph, total), []
    addend = other_input(add, total)
    if is_row(graph, addend, of=x) and graph.is_fixed(addend) and addend is not total:
        total, biases = add.outputs[0], [addend]
        add = _next_add(graph, total)
    residual = other_input(add, total)
    if residual is total:
        raise NoMatch(f"{total.name} is added to itself")
    for value in (*biases, residual):
        if not graph.is_ready(value, reduce):
            raise NoMatch(f"{value.name} needs a later collective")
    _check_operands(graph, x, residual)
    return biases, residual, add.outputs[0]


def fields_of_sum(reduce: ir.Node) -> dict[str, Any]:
    """A collective's fields without `reduce_op`, if it sums."""
    fields = node_fields(reduce)
    if (operation := fields.pop("reduce_op", "sum")) != "sum":
        raise NoMatch(f"it takes the {operation}, and only sums are fused")
    return fields


def check_float(graph: Editor, value: ir.Value) -> None:
    if graph.types[value].element not in _FLOATS:
        raise NoMatch(f"{value.name} is not fp32, fp16 or bf16")


def _next_add(graph: Editor, value: ir.Value) -> ir.Node:
    if not is_op(node := graph.only_reader(value), "Add"):
        raise NoMatch(f"{value.name} goes to {node.op_type}, not to a residual's Add")
    return node


def _check_operands(graph: Editor, x: ir.Value, residual: ir.Value) -> None:
    ours, theirs = graph.types[x].shape, graph.types[residual].shape
    if ours is None or theirs is None:
        raise NoMatch(f"the shape of {(x if ours is None else residual).name} cannot be inferred")
    check_float(graph, x)
    if not ours or len(ours) != len(theirs) or any(map(_may_broadcast, ours, theirs)):
        raise NoMatch(f"the residual has the shape {list(theirs)}, and the sum {list(ours)}")


def _may_broadcast(a: Dim, b: Dim) -> bool:
    """Exported reshapes hide most lengths. The plugin checks those when it runs."""
    return a != b and (1 in (a, b) or None not in (a, b))


def _ones(graph: Editor, name: str, like: ir.Value) -> Callable[[], ir.Value]:
    known = graph.types[like]
    width = known.shape[-1] if known.shape else None
    if not isinstance(width, int):
        raise NoMatch("the norm has no weight, and its width is not fixed")
    dtype = helper.tensor_dtype_to_np_dtype(known.element)
    return lambda: graph.add_constant(name, np.ones(width, dtype))
