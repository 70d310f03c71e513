"""Recognising what lies between a sum and its norm: a bias, a gate and the residual's Add."""

import dataclasses

import onnx_ir as ir
from onnx import TensorProto

from mdtrt.onnx._broadcasts import is_parameter, is_row, may_broadcast
from mdtrt.onnx._editor import Editor, NoMatch
from mdtrt.onnx._graphs import attributes, is_op, other_input

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclasses.dataclass(frozen=True)
class Residual:
    """new = old + gate * (the sum + bias), with the sum in the shape that `reshapes` give it."""

    reshapes: list[ir.Node]
    bias: ir.Value | None
    gate: ir.Value | None
    old: ir.Value
    new: ir.Value


def find_residual(graph: Editor, reduce: ir.Node) -> Residual:
    """What follows the sum, or NoMatch."""
    return _Walk(graph, reduce).find()


def check_float(graph: Editor, value: ir.Value) -> None:
    if graph.types[value].element not in _FLOATS:
        raise NoMatch(f"{value.name} is not fp32, fp16 or bf16")


class _Walk:
    """Follows the sum forwards. Fusing takes away each value on the way."""

    def __init__(self, graph: Editor, reduce: ir.Node) -> None:
        self._graph, self._reduce, self._total = graph, reduce, reduce.outputs[0]
        self._type = graph.types[reduce.inputs[0]].element
        self._reshapes: list[ir.Node] = []

    def find(self) -> Residual:
        graph, bias, gate = self._graph, None, None
        node = self._next(reshapes=True)
        if is_op(node, "Add") and self._is_bias(addend := other_input(node, self._total)):
            bias, self._total = addend, node.outputs[0]
            node = self._next(reshapes=True)
        if is_op(node, "Mul"):
            gate = other_input(node, self._total)
            if gate is self._total or not is_parameter(graph, gate, of=self._total):
                raise NoMatch(f"{gate.name} multiplies the sum, and is not [H] or [B, 1, H]")
            self._total = node.outputs[0]
            node = self._next(reshapes=False)
        if not is_op(node, "Add"):
            raise NoMatch(f"{self._total.name} goes to {node.op_type}, not to a residual's Add")
        old, new = other_input(node, self._total), node.outputs[0]
        if old is self._total:
            raise NoMatch(f"{old.name} is added to itself")
        for value in filter(None, (bias, gate, old)):
            if not graph.is_ready(value, self._reduce):
                raise NoMatch(f"{value.name} needs a later collective")
        self._check_shapes(old, bias)
        if graph.types[self._total].element != self._type:
            old, new = self._narrowed(old, new)
        return Residual(self._reshapes, bias, gate, old, new)

    def _next(self, reshapes: bool) -> ir.Node:
        """The next node that computes something."""
        while True:
            node = self._graph.only_reader(self._total)
            if reshapes and is_op(node, "Reshape") and self._can_move(node):
                self._reshapes.append(node)
            elif not self._keeps_values(node):
                return node
            self._total = node.outputs[0]

    def _can_move(self, reshape: ir.Node) -> bool:
        target = reshape.inputs[-1]
        return target is not None and self._graph.is_ready(target, self._reduce)

    def _keeps_values(self, node: ir.Node) -> bool:
        if is_op(node, "Mul") or (is_op(node, "Div") and node.inputs[0] is self._total):
            factor = self._graph.constant(other_input(node, self._total))
            return factor is not None and factor.size == 1 and factor.ndim < 2 and factor == 1
        to = attributes(node).get("to", self._type)
        return is_op(node, "Cast", "Identity") and to in (self._type, TensorProto.FLOAT)

    def _is_bias(self, addend: ir.Value) -> bool:
        graph = self._graph
        fits = graph.types[addend].element == self._type and is_row(graph, addend, of=self._total)
        return fits and graph.is_fixed(addend) and addend is not self._total

    def _check_shapes(self, old: ir.Value, bias: ir.Value | None) -> None:
        graph = self._graph
        x = self._reshapes[-1].outputs[0] if self._reshapes else self._reduce.inputs[0]
        ours, theirs = graph.types[x].shape, graph.types[old].shape
        if ours is None or theirs is None:
            raise NoMatch(f"the shape of {(x if ours is None else old).name} cannot be inferred")
        check_float(graph, self._reduce.inputs[0])
        if not ours or len(ours) != len(theirs) or any(map(may_broadcast, ours, theirs)):
            raise NoMatch(f"the residual has the shape {list(theirs)}, and the sum {list(ours)}")
        if bias and not is_row(graph, bias, of=x):
            raise NoMatch(f"the sum's last axis changes after {bias.name} is added")

    def _narrowed(self, old: ir.Value, new: ir.Value) -> tuple[ir.Value, ir.Value]:
        """For a model that adds in fp32, and keeps the residual in the sum's type."""
        graph, widening = self._graph, old.producer()
        source = next(iter(widening.inputs), None) if is_op(widening, "Cast") else None
        if source is not None and graph.types[source].element == self._type:
            narrowing = graph.only_reader(new)
            if is_op(narrowing, "Cast") and attributes(narrowing).get("to") == self._type:
                return source, narrowing.outputs[0]
        raise NoMatch(f"the residual {old.name} is kept in fp32, and the sum is not")
