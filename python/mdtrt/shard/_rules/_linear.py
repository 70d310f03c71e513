"""Operators that are linear in some inputs, so that the sum of a partial result can wait."""

from collections.abc import Iterator

import onnx_ir as ir

from mdtrt.shard._operators import FLOATS, RESHAPES, kind
from mdtrt.shard._placement import PARTIAL, Strategy, strategy
from mdtrt.shard._source import Source

VIEWS = RESHAPES | {"Identity", "Transpose"}
_IN_THE_FIRST = VIEWS | {"Div", "Gather", "Neg", "ReduceMean", "ReduceSum", "Slice", "Split"}
_IN_ALL_TOGETHER = {"Add", "Concat", "Sub", "Sum"}
_IN_EITHER = {"MatMul", "Mul"}


def keep_partial(node: ir.Node, source: Source, position: int) -> Iterator[Strategy]:
    operator, first = kind(node), len(node.inputs)
    if position >= first or node.outputs[0].dtype not in FLOATS:
        return
    outputs = range(first, first + len(node.outputs))
    if operator in _IN_ALL_TOGETHER:
        yield strategy(node, dict.fromkeys([*range(first), *outputs], PARTIAL))
    elif operator in _IN_EITHER or (operator in _IN_THE_FIRST and position == 0):
        yield strategy(node, dict.fromkeys([position, *outputs], PARTIAL))
