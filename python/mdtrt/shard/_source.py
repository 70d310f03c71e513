"""The model that is to be split, and all that is known about its tensors."""

import collections
import dataclasses
import math

import onnx_ir as ir
import sympy

from mdtrt.onnx._graphs import free_values, subgraphs
from mdtrt.shard._declared import forget_inner_shapes, name_input_lengths
from mdtrt.shard._inference import Inference
from mdtrt.shard._lengths import Length, Sizes, length, symbol
from mdtrt.shard._operators import RANDOM, kind
from mdtrt.shard._prepare import prepare
from mdtrt.shard._shape_values import as_expression

Dims = tuple[Length, ...]


@dataclasses.dataclass(frozen=True)
class Origin:
    """The first axis that has some dynamic length. Inputs come before node 0."""

    value: ir.Value
    axis: int
    order: int


class Source:
    """Takes over `model`, whose shapes it replaces."""

    def __init__(self, model: ir.Model, strict_shapes: bool) -> None:
        prepare(model)
        self.model, self.graph, self.opset = model, model.graph, model.opset_imports[""]
        self.declared = {x: x.shape for x in (*self.graph.inputs, *self.graph.outputs)}
        self.length_names = name_input_lengths(self.graph)
        self._public_names = {length(symbol(x)): name for x, name in self.length_names.items()}
        inside = forget_inner_shapes(self.graph)
        self._inference = Inference(model, strict_shapes)
        for value, shape in inside.items():
            value.shape = shape
        self.equal_lengths = self._inference.equal
        self.nodes: list[ir.Node] = list(self.graph)
        everywhere = (x for node in self.graph.all_nodes() for x in (*node.inputs, *node.outputs))
        self.names = {x.name for x in (*everywhere, *self.declared) if x is not None}
        self.order = {node: index for index, node in enumerate(self.nodes)}
        self.weights: set[ir.Value] = set(self.graph.initializers.values())
        self.constants = set(self.weights)  # And what is computed from them alone.
        self.captured = {node: found for node in self.nodes if (found := _captured(node))}
        self.readers: dict[ir.Value, list[tuple[ir.Node, int]]] = collections.defaultdict(list)
        self.origins: dict[Length, Origin] = {}
        self._dims: dict[ir.Value, Dims] = {}
        for value in (*self.graph.inputs, *self.weights):
            self._note(value, -1)
        for index, node in enumerate(self.nodes):
            self._visit(node, index)

    def dims(self, value: ir.Value) -> Dims:
        """The lengths of a value for which `has_shape` holds."""
        return self._dims[value]

    def has_shape(self, value: ir.Value) -> bool:
        return value in self._dims

    def public(self, dim: Length) -> int | str | None:
        """A length as ONNX declares one: fixed, named as in the inputs, or unknown."""
        if dim.fixed is not None:
            return dim.fixed
        return self._public_names.get(dim)

    def expressions(self, value: ir.Value | None) -> list[sympy.Expr] | None:
        """The entries of a shape, a list of axes or the like, if they can be told."""
        dims = self._inference.values.get(value)
        return None if dims is None else list(map(as_expression, dims))

    def integers(self, value: ir.Value | None) -> list[int] | None:
        dims = self._inference.values.get(value)
        return dims if dims is not None and all(isinstance(x, int) for x in dims) else None

    def elements(self, value: ir.Value, sizes: Sizes) -> int:
        return math.prod(dim.estimate(sizes) for dim in self._dims.get(value, ()))

    def bytes(self, value: ir.Value, sizes: Sizes) -> float:
        is_numeric = value.dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
        return float(self.elements(value, sizes) * (value.dtype.itemsize if is_numeric else 4))

    def terms(self, dim: Length) -> list[list[Length]] | None:
        """A length as a sum of products of simpler ones, if it is one."""
        if len(dim.factors) == 1 and dim.count == 1 and next(iter(dim.factors))[1] == 1:
            whole = dim.expression
            return [[length(term)] for term in whole.args] if whole.is_Add else None
        if not dim.is_integer:
            return None
        factors = sorted(dim.factors, key=str)
        return [[length(int(dim.count)), *(length(x) for x, n in factors for _ in range(n))]]

    def known_after(self, dim: Length) -> float:
        """The number of the node after which a rank can compute this length."""
        if dim.fixed is not None:
            return -1
        terms = self.terms(dim)
        by_terms = max(self.known_after(x) for term in terms for x in term) if terms else math.inf
        return min(by_terms, self.origins[dim].order if dim in self.origins else math.inf)

    def _visit(self, node: ir.Node, index: int) -> None:
        if kind(node) == "CastLike" and (dtype := node.inputs[1].dtype) is not None:
            node.op_type = "Cast"  # Which does not need its second input gathered.
            node.attributes.add(ir.AttrInt64("to", dtype))
            node.resize_inputs(1)
        for position, value in enumerate(node.inputs):
            if value is not None:
                self.readers[value].append((node, position))
        read = [x for x in (*node.inputs, *self.captured.get(node, ())) if x is not None]
        is_constant = kind(node) not in RANDOM and all(x in self.constants for x in read)
        for value in node.outputs:
            self._note(value, index)
            if is_constant or value.const_value is not None:
                self.constants.add(value)

    def _note(self, value: ir.Value, order: int) -> None:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return
        self._inference.name_anonymous_dims(value)
        dims = self._dims[value] = tuple(length(as_expression(dim)) for dim in value.shape)
        for axis, dim in enumerate(dims):
            if dim.fixed is None:
                self.origins.setdefault(dim, Origin(value, axis, order))


def _captured(node: ir.Node) -> list[ir.Value]:
    """The values of the node's own graph that its branches or its body read."""
    return [x for graph in subgraphs(node) for x in free_values(graph) if x.graph is node.graph]
