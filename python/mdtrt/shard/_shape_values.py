"""The contents of small tensors that shapes are computed from, where shape inference stops."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy
from onnx.reference import ReferenceEvaluator

from mdtrt.shard._lengths import parse
from mdtrt.shard._operators import RANDOM, attribute, kind

Dim: TypeAlias = int | ir.SymbolicDim

_SMALL = 64
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


class ShapeValues:
    """Scalars and short vectors of integers, whose entries may be dynamic lengths."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._dims: dict[ir.Value, list[Dim]] = {}

    def get(self, value: ir.Value | None) -> list[Dim] | None:
        if value is None or value in self._dims:
            return self._dims.get(value)
        if _is_vector(value) and (array := small_constant(value)) is not None:
            return list(array.reshape(-1).tolist())
        return None

    def set(self, value: ir.Value, dims: list[Dim]) -> None:
        # The library would carry integers through casts to float, and then divide them as integers.
        if not _is_vector(value) or math.prod(value.shape) != len(dims):
            return
        dims = [x if isinstance(x, int) else as_dim(as_expression(x)) for x in dims]
        if all(isinstance(x, int) for x in dims):
            array = np.array(dims, value.dtype.numpy()).reshape(value.shape.numpy())
            value.const_value = ir.tensor(array)
        else:
            self._dims[value] = dims

    def compute(self, node: ir.Node) -> None:
        """Finds the contents of the node's result, if the library has not."""
        result, operator = node.outputs[0], kind(node)
        if result.const_value is not None or not _is_small(result) or operator in RANDOM:
            return
        arrays = {x.name: small_constant(x) for x in node.inputs if x is not None}
        if arrays and all(array is not None for array in arrays.values()):
            self._fold(node, arrays)
        elif operator in _SYMBOLIC:
            given = [self.get(x) for x in node.inputs]
            if operator == "Where" and (condition := small_constant(node.inputs[0])) is not None:
                given[0] = condition.astype(int).reshape(-1).tolist()
            if all(given) and not attribute(node, "fmod", 0):
                columns = np.broadcast_arrays(*(_expressions(x or []) for x in given))
                self._store(result, [_SYMBOLIC[operator](*x) for x in zip(*columns, strict=True)])

    def _fold(self, node: ir.Node, arrays: dict[str, Any]) -> None:
        if len(node.outputs) == 1 and kind(node) not in ("If", "Loop", "Scan"):
            proto = ir.serde.serialize_node(node)
            with np.errstate(all="ignore"):
                (array,) = ReferenceEvaluator(proto, opsets={"": self._opset}).run(None, arrays)
            result = node.outputs[0]
            result.const_value = ir.tensor(np.asarray(array, result.dtype.numpy()))

    def _store(self, result: ir.Value, entries: list[sympy.Expr | bool | None]) -> None:
        if any(entry is None for entry in entries):
            return
        if result.dtype == ir.DataType.BOOL:
            result.const_value = ir.tensor(np.array(entries, bool).reshape(result.shape.numpy()))
        else:
            self.set(result, list(map(as_dim, entries)))


def small_constant(value: ir.Value) -> np.ndarray | None:
    return value.const_value.numpy() if value.const_value is not None and _is_small(value) else None


def as_expression(dim: Dim) -> sympy.Expr:
    return sympy.Integer(dim) if isinstance(dim, int) else parse(dim.value)


def as_dim(expression: sympy.Expr) -> Dim:
    return int(expression) if expression.is_Integer else ir.SymbolicDim(expression)


def _expressions(dims: list[Dim]) -> np.ndarray:
    return np.array(list(map(as_expression, dims)), object)


def _is_small(value: ir.Value) -> bool:
    shape = value.shape
    return shape is not None and shape.is_static() and math.prod(shape) <= _SMALL


def _is_vector(value: ir.Value) -> bool:
    return value.dtype in _INTEGERS and _is_small(value) and len(value.shape) <= 1


def _equal(a: sympy.Expr, b: sympy.Expr) -> bool | None:
    if a == b:
        return True
    # A length may be 0, though its symbol is declared positive.
    is_decided = (a - b).is_Integer or (a.is_negative and b.is_nonnegative)
    return False if is_decided or (b.is_negative and a.is_nonnegative) else None


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Where": lambda condition, a, b: a if condition else b,
    "Div": lambda a, b: sympy.floor(a / b) if a.is_nonnegative and b.is_positive else None,
    "Mod": lambda a, b: sympy.Mod(a, b) if b.is_positive else None,
}
