"""Symbolic shapes near a reshape, where ONNX's own inference gives up on dynamic lengths."""

import contextlib
import math
from collections.abc import Callable

import onnx_ir as ir
import sympy

from mdtrt._layouts import Shape, ratio
from mdtrt.onnx._editor import Editor
from mdtrt.onnx._graphs import attributes, is_op
from mdtrt.onnx._nodes import DOMAIN, field

_ARITHMETIC: dict[str, Callable[[sympy.Expr, sympy.Expr], sympy.Expr]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: sympy.floor(ratio(a, b)),
}


class Unknown(Exception):
    """A shape or an operand cannot be told."""


# What reading a node that is not valid may raise too. Whoever runs that node reports it.
UNREADABLE = (Unknown, LookupError, TypeError, ValueError)


class Lengths:
    """A length that cannot be told gets a symbol of its own."""

    def __init__(self, graph: Editor) -> None:
        self._graph = graph
        self._shapes: dict[ir.Value, Shape] = {}

    def shape(self, value: ir.Value) -> Shape:
        if value not in self._shapes:
            self._shapes[value] = self._find_shape(value)
        return self._shapes[value]

    def integers(self, value: ir.Value | None) -> list[sympy.Expr]:
        """The elements of a tensor that holds lengths."""
        if (array := self._graph.constant(value)) is not None:
            if array.dtype.kind != "i" or array.ndim > 1:
                raise Unknown
            return [sympy.Integer(number) for number in array.reshape(-1).tolist()]
        node = value.producer() if value else None
        if node is None or node.domain or len(self._graph.types[value].shape or ()) > 1:
            raise Unknown
        kind, options = node.op_type, attributes(node)
        if kind == "Shape":
            return list(self.shape(node.inputs[0]))[options.get("start") : options.get("end")]
        first = self.integers(node.inputs[0])
        is_wide = options.get("to") in (ir.DataType.INT32, ir.DataType.INT64)
        if kind in ("Identity", "Reshape", "Squeeze", "Unsqueeze") or (kind == "Cast" and is_wide):
            return first
        if kind == "Concat":
            return [length for part in node.inputs for length in self.integers(part)]
        if kind == "Gather":
            return [first[index] for index in self.numbers(node, 1)]
        if kind == "Slice":
            return first[self.bounds(node)[1]]
        if kind in _ARITHMETIC:
            (a,), (b,) = first, self.integers(node.inputs[1])
            if a.is_nonnegative and b.is_nonnegative and b != 0:
                return [_ARITHMETIC[kind](a, b)]
        raise Unknown

    def numbers(self, node: ir.Node, index: int, name: str = "") -> list[int]:
        """A fixed operand, which older opsets have as the attribute `name`."""
        if name in node.attributes:
            return list(node.attributes[name].value)
        return [int(number) for number in self.integers(node.inputs[index])]

    def bounds(self, node: ir.Node) -> tuple[int, slice]:
        """The axis and the range of a Slice along one axis with step 1."""
        given = [self.numbers(node, i) if it else None for i, it in enumerate(node.inputs[1:], 1)]
        starts, ends, axes, steps = [*given, None, None][:4]
        if not starts or not ends or len(starts) != 1 or steps not in (None, [1]):
            raise Unknown
        return (axes or [0])[0], slice(starts[0], ends[0])

    def _find_shape(self, value: ir.Value) -> Shape:
        inferred, derived = self._graph.types[value].shape, None
        if inferred is None or not all(isinstance(dim, int) for dim in inferred):
            with contextlib.suppress(*UNREADABLE):
                derived = self._derive(value)
        if inferred is None:
            if derived is None:
                raise Unknown
            return tuple(derived)

        def length(axis: int) -> sympy.Expr:
            if isinstance(dim := inferred[axis], int):
                return sympy.Integer(dim)
            if derived is not None and len(derived) == len(inferred):
                return derived[axis]
            return (sympy.Symbol if dim else sympy.Dummy)(dim, integer=True, positive=True)

        return tuple(map(length, range(len(inferred))))

    def _derive(self, value: ir.Value) -> list[sympy.Expr]:
        if (node := value.producer()) is None:
            raise Unknown
        if is_op(node, "Reshape"):
            return self._reshaped(node)
        is_exchange = (node.domain, node.op_type) == (DOMAIN, "AllToAll") and value.index() == 0
        kinds = ("Concat", "Flatten", "Gather", "Identity", "Slice", "Split", "Transpose")
        if not is_exchange and not is_op(node, *kinds, "Squeeze", "Unsqueeze"):
            raise Unknown
        shape, options = list(self.shape(node.inputs[0])), attributes(node)
        kind, axis = node.op_type, options.get("axis", int(node.op_type == "Flatten"))
        if is_exchange:
            shape[axis] = ratio(shape[axis], sympy.Integer(count := len(field(node, "group"))))
            shape[field(node, "concat_axis")] *= count
        elif kind == "Transpose":
            shape = [shape[axis] for axis in options["perm"]] if "perm" in options else shape[::-1]
        elif kind == "Flatten":
            shape = [sympy.Mul(*shape[:axis]), sympy.Mul(*shape[axis:])]
        elif kind == "Squeeze":
            gone = {axis % len(shape) for axis in self.numbers(node, 1, "axes")}
            shape = [length for axis, length in enumerate(shape) if axis not in gone]
        elif kind == "Unsqueeze":
            added = self.numbers(node, 1, "axes")
            for axis in sorted([axis % (len(shape) + len(added)) for axis in added]):
                shape.insert(axis, sympy.Integer(1))
        elif kind == "Concat":
            shape[axis] = sum(self.shape(part)[axis] for part in node.inputs)
        elif kind == "Split":
            shape[axis] = self._split(node, value.index(), shape, axis)
        elif kind == "Slice":
            axis, bounds = self.bounds(node)
            shape[axis] = sympy.Integer(len(range(int(shape[axis]))[bounds]))
        elif kind == "Gather":
            axis %= len(shape)
            shape[axis : axis + 1] = self.shape(node.inputs[1])
        return shape

    def _reshaped(self, node: ir.Node) -> list[sympy.Expr]:
        shape = self.integers(node.inputs[1])
        if not attributes(node).get("allowzero"):
            shape = [self.shape(node.inputs[0])[i] if n == 0 else n for i, n in enumerate(shape)]
        if -1 in shape:
            total = sympy.Mul(*self.shape(node.inputs[0]))
            shape[shape.index(-1)] = ratio(total, -math.prod(shape))
        return shape

    def _split(self, node: ir.Node, index: int, shape: list[sympy.Expr], axis: int) -> sympy.Expr:
        if "split" in node.attributes or any(node.inputs[1:]):
            given = node.attributes.get("split")
            return (
                sympy.Integer(given.value[index]) if given else self.integers(node.inputs[1])[index]
            )
        length = ratio(shape[axis], sympy.Integer(len(node.outputs)))
        # The last piece may be shorter, but not if they are all joined along another axis.
        joins = (it for it in node.outputs[0].consumers() if is_op(it, "Concat"))
        axes = {
            attributes(it)["axis"] % len(shape) for it in joins if {*it.inputs} == {*node.outputs}
        }
        if not length.is_integer and not axes - {axis % len(shape)}:
            raise Unknown
        return length
