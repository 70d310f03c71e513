"""Which operands a fused norm can take, by how they broadcast against its input."""

import onnx_ir as ir

from mdtrt.onnx._editor import Editor
from mdtrt.onnx._types import Dim


def is_row(graph: Editor, tensor: ir.Value, of: ir.Value) -> bool:
    """Whether `tensor` has one value for each place on the last axis of `of`."""
    shape = graph.types[tensor].shape or ()
    return _has_width(graph, tensor, of) and all(dim == 1 for dim in shape[:-1])


def is_parameter(graph: Editor, tensor: ir.Value, of: ir.Value) -> bool:
    """Whether `tensor` is a row, or `[B, 1, H]` where `of` is `[B, S, H]`."""
    shape, whole = graph.types[tensor].shape or (), graph.types[of].shape or ()
    if len(shape) != len(whole) or len(shape) < 3 or shape[0] == 1:
        return is_row(graph, tensor, of)
    return (
        _has_width(graph, tensor, of)
        and all(dim == 1 for dim in shape[1:-1])
        and not may_broadcast(shape[0], whole[0])
    )


def may_broadcast(a: Dim, b: Dim) -> bool:
    """Exported reshapes hide most lengths. The plugin checks those when it runs."""
    return a != b and (1 in (a, b) or None not in (a, b))


def _has_width(graph: Editor, tensor: ir.Value, of: ir.Value) -> bool:
    shape, whole = graph.types[tensor].shape, graph.types[of].shape
    if not shape or not whole or len(shape) > len(whole) or whole[-1] not in (shape[-1], None):
        return False
    return shape[-1] != 1 or whole[-1] == 1
