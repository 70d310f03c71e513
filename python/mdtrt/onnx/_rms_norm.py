"""Recognising an RMSNorm over the last axis, as one node or as exporters spell it out."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from mdtrt.onnx._editor import Editor, NoMatch
from mdtrt.onnx._graphs import attributes, other_input


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    output: ir.Value  # It has the input's type.
    epsilon: float
    weight: ir.Value | None


def find_rms_norm(graph: Editor, tensor: ir.Value, collective: ir.Node) -> RmsNorm:
    """The norm of `tensor`, whose shape must be known, with a weight that `collective` can read."""
    return _Search(graph, tensor, collective).find()


def is_row(graph: Editor, tensor: ir.Value, of: ir.Value) -> bool:
    """Whether `tensor` has one value for each place on the last axis of `of`."""
    shape, whole = graph.types[tensor].shape, graph.types[of].shape
    if not shape or not whole or len(shape) > len(whole) or whole[-1] not in (shape[-1], None):
        return False
    return all(dim == 1 for dim in shape[:-1]) and (shape[-1] != 1 or whole[-1] == 1)


class _Search:
    def __init__(self, graph: Editor, tensor: ir.Value, collective: ir.Node) -> None:
        self._graph, self._tensor, self._collective = graph, tensor, collective
        self._type = graph.types[tensor].element
        self._rank = len(graph.types[tensor].shape or ())
        self._inputs = self._casts(tensor)
        self._obstacle = f"no RMSNorm reads {tensor.name}"

    def find(self) -> RmsNorm:
        for norm in (*self._single_nodes(), *self._spelled_out()):
            for output in self._casts(norm.output):
                if self._graph.types[output].element == self._type:
                    return dataclasses.replace(norm, output=output)
            self._obstacle = f"the norm's result {norm.output.name} has another type than its input"
        raise NoMatch(self._obstacle)

    def _single_nodes(self) -> Iterator[RmsNorm]:
        for x, node in self._readers(
            self._inputs, "RMSNormalization", "SimplifiedLayerNormalization"
        ):
            options, y, weight = attributes(node), node.outputs[0], node.inputs[1]
            if node.inputs[0] != x or not self._is_last_axis([options.get("axis", -1)]):
                continue
            if (
                any(it.name for it in node.outputs[1:])
                or options.get("stash_type") == TensorProto.DOUBLE
            ):
                self._obstacle = f"the norm that makes {y.name} has more outputs, or works in fp64"
            elif not self._is_weight(weight):
                self._obstacle = (
                    f"the norm's weight {weight.name} is not one row of a type that fits, "
                    "or is not ready before the sum"
                )
            else:
                # ONNX Runtime's node has no schema here, so nothing was inferred for it.
                if not self._graph.types[y].element:
                    element = self._graph.types[weight].element
                    self._graph.types[y] = dataclasses.replace(
                        self._graph.types[x], element=element
                    )
                yield RmsNorm(y, options.get("epsilon", 1e-5), weight)

    def _spelled_out(self) -> Iterator[RmsNorm]:
        for mean in self._mean_squares():
            for _, add in self._readers([mean], "Add"):
                epsilon = self._scalar(other_input(add, mean))
                if epsilon is None or not 0 <= epsilon <= np.finfo(np.float32).max:
                    self._obstacle = "the norm's epsilon is not one constant, 0 or more"
                    continue
                for normalised in self._divided_by_root(add.outputs[0]):
                    for x, scaled in self._readers(self._casts(normalised), "Mul"):
                        if self._is_weight(weight := other_input(scaled, x)):
                            yield RmsNorm(scaled.outputs[0], epsilon, weight)
                    yield RmsNorm(normalised, epsilon, None)

    def _mean_squares(self) -> Iterator[ir.Value]:
        multiplied = (n for _, n in self._readers(self._inputs, "Mul"))
        squares = [n.outputs[0] for n in multiplied if set(n.inputs) <= set(self._inputs)]
        for _, mean in self._readers(squares + self._powers(self._inputs, 2), "ReduceMean"):
            options = attributes(mean)
            axes = self._graph.constant(mean.inputs[1]) if mean.inputs[1:] else options.get("axes")
            if self._is_last_axis(np.ravel(np.asarray(axes)).tolist()) and options.get(
                "keepdims", 1
            ):
                yield mean.outputs[0]

    def _divided_by_root(self, variance: ir.Value) -> Iterator[ir.Value]:
        roots = [node.outputs[0] for _, node in self._readers([variance], "Sqrt")]
        roots += self._powers([variance], 0.5)
        inverses = [node.outputs[0] for _, node in self._readers(roots, "Reciprocal")]
        inverses += self._powers([variance], -0.5)
        for root, node in self._readers(roots, "Div"):
            if node.inputs[1] == root and node.inputs[0] in self._inputs:
                yield node.outputs[0]
            elif node.inputs[1] == root and self._scalar(node.inputs[0]) == 1:
                inverses.append(node.outputs[0])
        for inverse, node in self._readers(inverses, "Mul"):
            if other_input(node, inverse) in self._inputs:
                yield node.outputs[0]

    def _casts(self, tensor: ir.Value) -> list[ir.Value]:
        """`tensor` and its copies in fp32 or the input's type, which lose nothing that y keeps."""
        copies = [tensor]
        for copy in copies:
            for node in self._graph.readers(copy, "Cast", "Identity"):
                if attributes(node).get("to", self._type) in (self._type, TensorProto.FLOAT):
                    copies.append(node.outputs[0])
        return copies

    def _readers(self, tensors: list[ir.Value], *op_types: str) -> list[tuple[ir.Value, ir.Node]]:
        return [(x, node) for x in tensors for node in self._graph.readers(x, *op_types)]

    def _powers(self, bases: list[ir.Value], exponent: float) -> list[ir.Value]:
        nodes = (node for x, node in self._readers(bases, "Pow") if node.inputs[0] == x)
        return [node.outputs[0] for node in nodes if self._scalar(node.inputs[1]) == exponent]

    def _scalar(self, tensor: ir.Value) -> float | None:
        value = self._graph.constant(tensor)
        fits = value is not None and value.size == 1 and value.ndim <= self._rank
        return float(value.item()) if value is not None and fits else None

    def _is_last_axis(self, axes: list[int]) -> bool:
        if axes not in ([-1], [self._rank - 1]):
            self._obstacle = f"the norm is over the axes {axes}, not the last alone"
            return False
        return True

    def _is_weight(self, tensor: ir.Value) -> bool:
        graph = self._graph
        return (
            graph.types[tensor].element in (self._type, TensorProto.FLOAT)
            and is_row(graph, tensor, of=self._tensor)
            and graph.is_ready(tensor, self._collective)
        )
