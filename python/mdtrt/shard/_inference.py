"""Symbolic shape inference: onnx-shape-inference's rules, one node at a time, with corrections.

Running the nodes here lets one failure cost one shape, and lets each correction reach what follows.
"""

import contextlib
from collections.abc import Sequence

import onnx_ir as ir
import sympy
from onnx_shape_inference import ShapeInferenceContext, registry

from mdtrt.onnx._graphs import subgraphs
from mdtrt.shard._operators import ELEMENTWISE, attribute, kind, optional_input
from mdtrt.shard._shape_values import Dim, ShapeValues, as_dim, as_expression, small_constant


class Inference(ShapeInferenceContext):  # type: ignore[misc]
    """Sets the shapes of a model's values.

    With `strict`, two of the inputs' dynamic lengths that meet in a broadcast are not taken to be
    equal, since either may be 1. That matters only if such an axis is to be split.
    """

    def __init__(self, model: ir.Model, strict: bool) -> None:
        super().__init__(model.opset_imports, policy="override")
        self.values = ShapeValues(model.opset_imports[""])
        self.equal: set[tuple[sympy.Expr, sympy.Expr]] = set()  # What valid inputs must satisfy.
        self._strict = strict
        registry.collect()
        self._infer_graph(model.graph)

    def get_symbolic_value(self, value: ir.Value) -> list[Dim] | None:
        return self.values.get(value)

    def set_symbolic_value(self, value: ir.Value, data: list[Dim]) -> None:
        self.values.set(value, data)

    def _infer_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs(node):
                self._infer_body(inner)
            for x in filter(None, node.inputs):
                self.name_anonymous_dims(x)
            version = self.get_opset_version(node.domain)
            rule = registry.get(node.domain, node.op_type, version=version)
            # A node that the library cannot read keeps an unknown shape, and so stays whole.
            with contextlib.suppress(Exception):
                if rule:
                    rule(self, node)
                self._correct(node)
                self.values.compute(node)

    def _infer_body(self, graph: ir.Graph) -> None:
        known, self.equal = self.equal, set()
        self._infer_graph(graph)
        self.equal = known  # A branch may never run.

    def _correct(self, node: ir.Node) -> None:
        operator, result = kind(node), node.outputs[0]
        if operator == "If" and (condition := small_constant(node.inputs[0])) is not None:
            branch = attribute(node, "then_branch" if condition.all() else "else_branch")
            for output, inner in zip(node.outputs, branch.outputs, strict=True):
                output.shape = inner.shape
        if operator in ("ConstantOfShape", "Expand") and result.shape is None:
            target = node.inputs[-1]
            dims = self.values.get(target) if operator == "ConstantOfShape" else None
            result.shape = ir.Shape(
                dims or [self.new_symbolic_dim() for _ in range(target.shape[0])]
            )
        if operator == "GroupNormalization":
            result.type, result.shape = node.inputs[0].type, node.inputs[0].shape
        if operator == "Squeeze" and result.shape is not None and self._has_open_rank(node):
            result.shape = None
        if result.shape is None:
            return
        if operator in ELEMENTWISE:
            shapes = (list(x.shape) for x in node.inputs if x is not None)
            self._broadcast(node, sorted(shapes, key=_size, reverse=True))
        elif operator == "Expand" and (target := self.values.get(node.inputs[1])):
            self._broadcast(node, [target, list(node.inputs[0].shape)])
        elif operator == "Slice":
            self._slice(node)
        elif operator == "Split" and optional_input(node, 1) is not None:
            self._split(node)
        elif operator == "Pad":
            self._pad(node)
        elif operator == "Reshape":
            self._cancel(result)
            self._width_from_reader(result)
            before, after = (map(as_expression, x.shape) for x in (node.inputs[0], result))
            self._must_equal(as_dim(sympy.Mul(*before)), as_dim(sympy.Mul(*after)))
        elif operator == "MatMul":
            a, b = (x.shape for x in node.inputs)
            self._must_equal(a[-1], b[max(len(b) - 2, 0)])
        elif operator == "Conv":
            x, w = (x.shape for x in node.inputs[:2])
            self._must_equal(x[1], w[1] * attribute(node, "group", 1))
        elif operator == "Concat":
            joined = attribute(node, "axis") % len(result.shape)
            for axis in set(range(len(result.shape))) - {joined}:
                for x in node.inputs:
                    self._must_equal(x.shape[axis], result.shape[axis])

    def _broadcast(self, node: ir.Node, shapes: list[list[Dim]]) -> None:
        """The library takes the first of two dynamic lengths. The larger operand's says more."""
        dims = list(node.outputs[0].shape)
        for axis in range(-len(dims), 0):
            met = list(dict.fromkeys(s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1))
            for other in met[1:]:
                self._must_equal(met[0], other)
            if len(met) < 2 or isinstance(dims[axis], int):
                continue
            known = [x for x in map(as_expression, met) if not self._is_invented(x)]
            if self._strict and axis > -len(dims) and len({_names(x) for x in known}) > 1:
                dims[axis] = as_dim(sympy.Max(*known))
            else:
                dims[axis] = as_dim(min(known, key=sympy.count_ops)) if known else met[0]
        for output in node.outputs:
            output.shape = ir.Shape(dims)

    def _slice(self, node: ir.Node) -> None:
        """The library loses other axes to dynamic bounds, and takes fixed ones to be in range."""
        given = [self.values.get(x) for x in [*node.inputs[1:], None, None][:4]]
        count = node.inputs[1].shape[0]
        unknown: list[Dim | None] = [None] * count
        before, found = list(node.inputs[0].shape), list(node.outputs[0].shape)
        present = [x is not None for x in [*node.inputs[3:], None, None][:2]]
        axes = given[2] if present[0] else range(count)
        if axes is None:
            node.outputs[0].shape = ir.Shape([self.new_symbolic_dim() for _ in before])
            return
        steps = (given[3] or unknown) if present[1] else [1] * count
        dims = list(before)
        bounds = zip(axes, given[0] or unknown, given[1] or unknown, steps, strict=True)
        for axis, start, end, step in bounds:
            if all(isinstance(x, int) for x in (before[axis], start, end, step)):
                is_exact = isinstance(found[axis], int)
                dims[axis] = found[axis] if is_exact else len(range(before[axis])[start:end:step])
            elif step == 1 and start is not None and end is not None:
                dims[axis] = self._sliced(before[axis], start, end)
            else:
                dims[axis] = self.new_symbolic_dim()
        node.outputs[0].shape = ir.Shape(dims)

    def _sliced(self, dim: Dim, start: Dim, end: Dim) -> Dim:
        first, last = (position(as_expression(x), as_expression(dim)) for x in (start, end))
        if first is None or last is None:
            return self.new_symbolic_dim()
        extent = last - first
        return as_dim(extent if extent.is_nonnegative else sympy.Max(0, extent))

    def _has_open_rank(self, squeeze: ir.Node) -> bool:
        """With no axes named, Squeeze also drops a dynamic axis when that is 1."""
        if (axes := optional_input(squeeze, 1)) is not None:
            return axes.const_value is None
        return not attribute(squeeze, "axes") and not squeeze.inputs[0].shape.is_static()

    def _split(self, node: ir.Node) -> None:
        """The library takes sizes that are not constant to be equal."""
        if node.inputs[1].const_value is None:
            sizes = self.values.get(node.inputs[1]) or [None] * len(node.outputs)
            for output, size in zip(node.outputs, sizes, strict=True):
                dims = list(node.inputs[0].shape)
                dims[attribute(node, "axis", 0)] = self.new_symbolic_dim() if size is None else size
                output.shape, output.const_value = ir.Shape(dims), None

    def _pad(self, node: ir.Node) -> None:
        """The library loses every axis to dynamic padding, and ignores `axes` unless constant."""
        dims, pads = list(node.inputs[0].shape), self.values.get(node.inputs[1])
        named = optional_input(node, 3)
        axes = range(len(dims)) if named is None else self.values.get(named)
        if pads is None or axes is None:
            dims = [self.new_symbolic_dim() for _ in dims]
        else:
            for n, axis in enumerate(axes):
                terms = (dims[axis], pads[n], pads[n + len(axes)])
                dims[axis] = as_dim(sympy.Add(*map(as_expression, terms)))
        node.outputs[0].shape = ir.Shape(dims)

    def _cancel(self, value: ir.Value) -> None:
        """For a -1, the library leaves such quotients as floor((96a + 96b) / (16a + 16b))."""

        if value.shape.is_static():
            return

        def cancelled(quotient: sympy.Expr) -> sympy.Expr:
            return sympy.floor(sympy.factor_terms(quotient))

        exact = (as_expression(dim).replace(sympy.floor, cancelled) for dim in value.shape)
        value.shape = ir.Shape(map(as_dim, exact))

    def _width_from_reader(self, value: ir.Value) -> None:
        """A -1 hides the width if the other lengths cannot be told, but a matrix then gives it."""
        for node, index in value.uses():
            matrix = node.inputs[1].shape if kind(node) == "MatMul" and index == 0 else None
            if matrix is not None and len(matrix) == 2 and isinstance(matrix[0], int):
                self._must_equal(value.shape[-1], matrix[0])
                value.shape = ir.Shape([*value.shape[:-1], matrix[0]])

    def _must_equal(self, a: Dim, b: Dim) -> None:
        pair = as_expression(a), as_expression(b)
        if a != b and not any(map(self._is_invented, pair)):
            self.equal.add(pair)

    def _is_invented(self, expression: sympy.Expr) -> bool:
        return any(map(self.is_generated_symbol, _names(expression)))


def position(bound: sympy.Expr, dim: sympy.Expr) -> sympy.Expr | None:
    """Where a bound of a slice with step 1 falls on an axis, if its sign can be told."""
    if bound.is_Integer and abs(bound) >= 2**31 - 1:
        return dim if bound > 0 else sympy.Integer(0)
    if bound.is_nonnegative:
        return sympy.Min(bound, dim)
    return sympy.Max(0, dim + bound) if bound.is_negative else None


def _names(expression: sympy.Expr) -> frozenset[str]:
    return frozenset(x.name for x in expression.free_symbols)


def _size(shape: Sequence[Dim]) -> tuple[int, int]:
    return sum(dim != 1 for dim in shape), len(shape)
