"""Writing one rank's nodes. Arithmetic on lengths and indices is done now wherever it can be."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from mdtrt.shard._placement import Indices

# A length, or a list of indices: known now, or an int64 vector that the model computes.
Integers: TypeAlias = int | Indices | ir.Value


class Builder:
    def __init__(self, opset: int, taken_names: Iterable[str]) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._taken = set(taken_names)
        self._numbers = itertools.count()
        self._made: dict[object, ir.Value] = {}

    def name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        kind, shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape)
        self.initializers.append(ir.Value(name=name, type=kind, shape=shape, const_value=tensor))
        return self.initializers[-1]

    def constant(self, value: int | np.ndarray) -> ir.Value:
        array = np.array([value], np.int64) if isinstance(value, int) else value
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            name = self._new_name("constant")
            self._made[key] = self.initializer(name, ir.Tensor(array, name=name))
        return self._made[key]

    def op(self, op_type: str, *inputs: int | np.ndarray | ir.Value, **attributes: Any) -> ir.Value:
        """The result of a standard operator. Asking again gives the same one."""
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        key = op_type, *values, repr(attributes)
        if key not in self._made:
            (self._made[key],) = self.several(op_type, values, 1, **attributes)
        return self._made[key]

    def several(
        self, op_type: str, inputs: Sequence[ir.Value], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=self._new_name(op_type)) for _ in range(count)]
        self.nodes.append(
            ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)
        )
        return outputs

    def add(self, a: Integers, b: Integers) -> Integers:
        return b if _is(a, 0) else a if _is(b, 0) else self._binary("Add", np.add, a, b)

    def subtract(self, a: Integers, b: Integers) -> Integers:
        return a if _is(b, 0) else self._binary("Sub", np.subtract, a, b)

    def multiply(self, a: Integers, b: Integers) -> Integers:
        if _is(a, 0) or _is(b, 1):
            return a
        return b if _is(a, 1) else self._binary("Mul", np.multiply, a, b)

    def divide(self, a: Integers, b: Integers) -> Integers:
        return a if _is(b, 1) else self._binary("Div", np.floor_divide, a, b)

    def minimum(self, a: Integers, b: Integers) -> Integers:
        if isinstance(a, ir.Value) or isinstance(b, ir.Value):
            return self.op(
                "Where", self.op("Less", a, b), a, b
            )  # Min takes no integers in opset 11.
        return self._binary("Min", np.minimum, a, b)

    def arange(self, count: Integers) -> Integers:
        if isinstance(count, int):
            return np.arange(count, dtype=np.int64)
        start, step = (np.array(x, np.int64) for x in (0, 1))
        return self.op("Range", start, self.op("Squeeze", count), step)

    def join(self, vectors: Sequence[Integers]) -> Integers:
        if not any(isinstance(x, ir.Value) for x in vectors):
            return np.concatenate([np.atleast_1d(x) for x in vectors])
        return vectors[0] if len(vectors) == 1 else self.op("Concat", *vectors, axis=0)

    def sums_of_pairs(self, a: Integers, b: Integers) -> Integers:
        """a[0] + b[0], a[0] + b[1] and so on."""
        if not isinstance(a, ir.Value) and not isinstance(b, ir.Value):
            return np.add.outer(a, b).reshape(-1)
        return self.op("Reshape", self.op("Add", self.op("Flatten", a, axis=1), b), -1)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), axis)

    def entry(self, vector: ir.Value, index: int) -> Integers:
        if vector.const_value is not None:
            return int(vector.const_value.numpy()[index])
        return self.op("Gather", vector, index)

    def replace(self, vector: ir.Value, count: int, index: int, entry: Integers) -> ir.Value:
        """A vector of `count` entries, with one changed."""
        entries = [entry if n == index else self.entry(vector, n) for n in range(count)]
        joined = self.join(entries)
        return joined if isinstance(joined, ir.Value) else self.constant(joined)

    def slice(self, x: ir.Value, axis: int, start: Integers, end: Integers) -> ir.Value:
        return self.op("Slice", x, start, end, axis)

    def take(self, x: ir.Value, axis: int, indices: Integers) -> ir.Value:
        if isinstance(indices, np.ndarray) and is_run(indices):
            return self.slice(x, axis, int(indices[0]), int(indices[-1]) + 1)
        return self.op("Gather", x, indices, axis=axis)

    def _binary(self, op_type: str, now: Callable[..., Any], a: Integers, b: Integers) -> Integers:
        if isinstance(a, ir.Value) or isinstance(b, ir.Value):
            return self.op(op_type, a, b)
        return int(now(a, b)) if isinstance(a, int) and isinstance(b, int) else now(a, b)

    def _new_name(self, what: str) -> str:
        return self.name(f"shard/{what}_{next(self._numbers)}")


def is_run(indices: Indices) -> bool:
    return len(indices) > 0 and bool((np.diff(indices) == 1).all())


def _is(x: Integers, number: int) -> bool:
    return isinstance(x, int) and x == number
