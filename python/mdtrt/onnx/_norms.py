"""Recognising an RMSNorm or a LayerNorm over the last axis, as one node or spelled out."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from mdtrt.onnx._broadcasts import is_parameter
from mdtrt.onnx._constants import filled_with
from mdtrt.onnx._editor import Editor, NoMatch
from mdtrt.onnx._graphs import attributes, is_op, other_input
from mdtrt.onnx._lengths import UNREADABLE, Lengths

_NODES = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


@dataclasses.dataclass(frozen=True)
class Norm:
    output: ir.Value
    epsilon: float
    is_centred: bool  # A LayerNorm is the RMSNorm of its input less the mean.
    weight: ir.Value | None = None
    weight_offset: float = 0.0
    shift: ir.Value | None = None


def find_norm(graph: Editor, tensor: ir.Value, collective: ir.Node) -> Norm:
    """The norm of `tensor`, in its type, with parameters that `collective` can read."""
    return _Search(graph, tensor, collective).find()


class _Search:
    def __init__(self, graph: Editor, tensor: ir.Value, collective: ir.Node) -> None:
        self._graph, self._tensor, self._collective = graph, tensor, collective
        self._type = graph.types[tensor].element
        self._shape = graph.types[tensor].shape or ()
        self._inputs = self._casts(tensor)
        self._obstacle = f"no RMSNorm or LayerNorm reads {tensor.name}"

    def find(self) -> Norm:
        cores = [*self._single_nodes(), *self._spelled_out(self._inputs, is_centred=False)]
        cores += self._spelled_out(self._centred(), is_centred=True)
        for norm in (norm for core in cores for norm in self._modulated(core)):
            for output in self._casts(norm.output):
                if self._graph.types[output].element == self._type:
                    return dataclasses.replace(norm, output=output)
            self._obstacle = f"the norm's result {norm.output.name} has another type than its input"
        raise NoMatch(self._obstacle)

    def _single_nodes(self) -> Iterator[Norm]:
        graph = self._graph
        for x, node in self._readers(self._inputs, *_NODES):
            options, y = attributes(node), node.outputs[0]
            if node.inputs[0] != x or not self._is_last_axis([options.get("axis", -1)]):
                continue
            is_centred, epsilon = node.op_type == _NODES[0], options.get("epsilon", 1e-5)
            weight, shift = node.inputs[1], next(iter(node.inputs[2:]), None)
            misfits = [it for it in (weight, shift) if it and not self._is_parameter(it)]
            if any(it.uses() or it.is_graph_output() for it in node.outputs[1:]):
                self._obstacle = f"the statistics of the norm that makes {y.name} are read too"
            elif options.get("stash_type") == TensorProto.DOUBLE:
                self._obstacle = f"the norm that makes {y.name} works in fp64"
            elif misfits:
                self._obstacle = (
                    f"the norm's {misfits[0].name} is not one row of a type that fits, "
                    "or is not ready before the sum"
                )
            elif self._is_epsilon(epsilon) and (is_centred or shift is None):
                # ONNX Runtime's node has no schema here, so nothing was inferred for it.
                if not graph.types[y].element:
                    element = graph.types[weight].element
                    graph.types[y] = dataclasses.replace(graph.types[x], element=element)
                yield Norm(y, epsilon, is_centred, *self._with_offset(weight), shift)

    def _centred(self) -> list[ir.Value]:
        """The input less its mean, which some models compute twice."""
        means = [copy for mean in self._means(self._inputs) for copy in self._casts(mean)]
        nodes = (node for mean, node in self._readers(means, "Sub") if node.inputs[1] is mean)
        differences = (node.outputs[0] for node in nodes if node.inputs[0] in self._inputs)
        return [copy for difference in differences for copy in self._casts(difference)]

    def _spelled_out(self, inputs: list[ir.Value], is_centred: bool) -> Iterator[Norm]:
        multiplied = (node for _, node in self._readers(inputs, "Mul"))
        squares = [node.outputs[0] for node in multiplied if set(node.inputs) <= set(inputs)]
        means = self._means(squares + self._powers(inputs, 2))
        for mean, add in self._readers([copy for it in means for copy in self._casts(it)], "Add"):
            epsilon = self._scalar(other_input(add, mean))
            if self._is_epsilon(epsilon):
                for normalised in self._divided_by_root(inputs, add.outputs[0]):
                    yield Norm(normalised, epsilon or 0.0, is_centred)

    def _means(self, tensors: list[ir.Value]) -> Iterator[ir.Value]:
        for x, node in self._readers(tensors, "ReduceMean", "ReduceSum"):
            options, result = attributes(node), node.outputs[0]
            axes = self._graph.constant(node.inputs[1]) if node.inputs[1:] else options.get("axes")
            if node.inputs[0] is not x or not self._is_last_axis(
                np.ravel(np.asarray(axes)).tolist()
            ):
                continue
            kept = [result] if options.get("keepdims", 1) else self._unsqueezed(result)
            if node.op_type == "ReduceMean":
                yield from kept
                continue
            for _, divided in self._readers(kept, "Div"):
                count = self._scalar(divided.inputs[1])
                if count is not None and count == self._shape[-1]:
                    yield divided.outputs[0]

    def _unsqueezed(self, reduced: ir.Value) -> list[ir.Value]:
        """Copies of `reduced` that have the last axis again, with length 1."""
        lengths, add, found = Lengths(self._graph), self._tensor.producer(), []
        with contextlib.suppress(*UNREADABLE):
            # Inference often loses the rows' lengths, but the tensors that were added have them.
            wholes = [self._tensor, *add.inputs[: 2 * is_op(add, "Add")]]
            rows = [lengths.shape(reduced), *(lengths.shape(it)[:-1] for it in wholes)]
            dues = [(*shape, 1) for shape in rows]
            nodes = self._graph.readers(reduced, "Reshape", "Unsqueeze")
            found += [it.outputs[0] for it in nodes if lengths.shape(it.outputs[0]) in dues]
            for _, node in self._readers(found, "Expand"):
                if tuple(lengths.integers(node.inputs[1])) in dues:
                    found.append(node.outputs[0])
        return found

    def _divided_by_root(self, inputs: list[ir.Value], variance: ir.Value) -> Iterator[ir.Value]:
        roots = [node.outputs[0] for _, node in self._readers([variance], "Sqrt")]
        roots += self._powers([variance], 0.5)
        inverses = [node.outputs[0] for _, node in self._readers(roots, "Reciprocal")]
        inverses += self._powers([variance], -0.5)
        for root, node in self._readers(roots, "Div"):
            if node.inputs[1] == root and node.inputs[0] in inputs:
                yield node.outputs[0]
            elif node.inputs[1] == root and self._scalar(node.inputs[0]) == 1:
                inverses.append(node.outputs[0])
        for inverse, node in self._readers(inverses, "Mul"):
            if other_input(node, inverse) in inputs:
                yield node.outputs[0]

    def _modulated(self, norm: Norm) -> Iterator[Norm]:
        """`norm` with and without the weight and the shift that follow it, best first."""
        longer = [(x, it) for x, step in self._next_steps(norm) for it in self._modulated(step)]
        # A value with another reader would have to be computed once more.
        is_alone = self._graph.is_read_once
        yield from (it for x, it in longer if is_alone(x) and is_alone(norm.output))
        yield norm
        yield from (it for _, it in longer)

    def _next_steps(self, norm: Norm) -> Iterator[tuple[ir.Value, Norm]]:
        # A node must have a weight, so exporters give ones and zeros to a norm without any.
        for x, node in self._readers(self._casts(norm.output), "Mul", "Add"):
            operand = other_input(node, x)
            if not self._is_parameter(operand) or (norm.shift and filled_with(norm.shift) != 0):
                continue
            if node.op_type == "Add":
                if norm.is_centred:
                    yield x, dataclasses.replace(norm, output=node.outputs[0], shift=operand)
            elif not norm.weight or filled_with(norm.weight) == 1 - norm.weight_offset:
                weighted = self._with_offset(operand)
                yield x, Norm(node.outputs[0], norm.epsilon, norm.is_centred, *weighted)

    def _with_offset(self, weight: ir.Value) -> tuple[ir.Value, float]:
        if is_op(add := weight.producer(), "Add") and len(add.inputs) == 2:
            for term, number in (add.inputs, add.inputs[::-1]):
                offset = self._scalar(number)
                if offset is not None and np.isfinite(offset) and self._is_parameter(term):
                    return term, offset
        return weight, 0.0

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
        fits = value is not None and value.size == 1 and value.ndim <= len(self._shape)
        return float(value.item()) if value is not None and fits else None

    def _is_epsilon(self, epsilon: float | None) -> bool:
        if epsilon is None or not 0 <= epsilon <= np.finfo(np.float32).max:
            self._obstacle = "the norm's epsilon is not one constant, 0 or more"
            return False
        return True

    def _is_last_axis(self, axes: list[int]) -> bool:
        if axes not in ([-1], [len(self._shape) - 1]):
            self._obstacle = f"the norm is over the axes {axes}, not the last alone"
            return False
        return True

    def _is_parameter(self, tensor: ir.Value) -> bool:
        graph = self._graph
        return (
            graph.types[tensor].element in (self._type, TensorProto.FLOAT)
            and is_parameter(graph, tensor, of=self._tensor)
            and graph.is_ready(tensor, self._collective)
        )
