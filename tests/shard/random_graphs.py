"""Random models: GEMMs and attention among operators with a rule and without, on dynamic shapes."""

import dataclasses
import math
import random

import numpy as np
from onnx import TensorProto, helper

from drawing import Drawing

WIDTHS = (6, 8, 12, 18, 24, 36)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Each axis is a tuple of factors: numbers, and the names of dynamic lengths."""

    name: str
    axes: tuple

    def fixed(self, axis):
        factors = self.axes[axis]
        return math.prod(factors) if all(isinstance(x, int) for x in factors) else None

    def changed(self, name, axis=None, *factors):
        axes = list(self.axes)
        if axis is not None:
            axes[axis] = factors
        return Tensor(name, tuple(axes))


class RandomModel:
    """`model`, and `feeds` at two sets of sizes."""

    def __init__(self, seed):
        self.choice, self.random = (source := random.Random(seed)).choice, source
        self.g = g = Drawing(self.choice([11, 13, 17, 18, 21]), seed)
        shape = [self.choice([1, 2, "b"]), self.choice([5, 8, "s", "s"]), self.choice(WIDTHS)]
        self.pool = [Tensor(g.input("x", shape, b=2, s=7), tuple((dim,) for dim in shape))]
        second = g.normal(*({"b": 3, "s": self.choice([1, 2, 6])}.get(x, x) for x in shape))
        self.feeds = [g.feeds, {"x": second}]
        steps = [self.linear] * 4 + [self.attention] * 3 + [self.fold, self.unfold, self.binary] * 2
        steps += [self.unary, self.transpose, self.along, self.reduce, self.concat, self.split]
        steps += [self.slice, self.pick, self.expand, self.length, self.branch, self.convolve]
        for number in range(source.randint(5, 22)):
            x = self.pool[-1] if source.random() < 0.75 else self.choice(self.pool)
            step = self.attention if number == 1 else self.choice(steps)
            if (y := step(x)) is not None:
                self.pool.append(y)
        outputs = [self.pool[-1], *source.sample(self.pool[1:], min(2, len(self.pool) - 1))]
        self.model = g.model(*dict.fromkeys(x.name for x in outputs))

    def axis(self, x):
        return self.random.randrange(len(x.axes))

    def reshape(self, x, axes):
        """Spells the target in one of the ways that exporters do."""
        g, y, entries = self.g, Tensor("", tuple(axes)), []
        inferred = self.choice([None, self.random.randrange(len(axes))])
        for axis, factors in enumerate(axes):
            is_same = axis < len(x.axes) and x.axes[axis] == factors
            if axis == inferred:
                entries.append([-1])
            elif is_same and self.random.random() < 0.3:
                entries.append([0])
            else:
                entries.append(self.size(factors, x))
        if all(isinstance(entry, list) for entry in entries):
            return Tensor(g.Reshape(x.name, [entry[0] for entry in entries]), y.axes)
        return Tensor(g.Reshape(x.name, g.Concat(*entries, axis=0)), y.axes)

    def size(self, factors, near):
        g, size = self.g, [math.prod(x for x in factors if isinstance(x, int))]
        for name in (x for x in factors if isinstance(x, str)):
            x = next(x for x in (near, *self.pool) if (name,) in x.axes)
            size = g.Mul(g.Gather(g.Shape(x.name), [x.axes.index((name,))]), size)
        return size

    def linear(self, x, width=None):
        g, rows, width = self.g, x.fixed(-1), width or self.choice(WIDTHS)
        if not rows:
            return None
        w, form = g.matrix(rows, width), self.random.randrange(5)
        if form == 0 and len(x.axes) == 2:
            y = g.Gemm(x.name, w.T, g.normal(width), transB=1, alpha=0.5, beta=2.0)
        elif form == 1 and g.opset >= 12:
            y = g.Einsum(x.name, w.T, equation="...i,oi->...o")
        elif form == 2 and g.opset >= 13:
            scales = g.random.uniform(0.01, 0.02, width) / rows**0.5
            stored = g.random.integers(-100, 100, (width, rows), np.int8)
            y = g.MatMul(x.name, g.Transpose(g.DequantizeLinear(stored, scales, axis=0)))
        else:
            y = g.linear(x.name, rows, width) if form == 3 else g.MatMul(x.name, w)
        return x.changed(y, -1, width)

    def attention(self, x):
        if len(x.axes) != 3 or not x.fixed(2):
            return None
        g, size = self.g, self.choice([2, 4])
        groups, repeats = self.choice([(1, 4), (2, 1), (2, 3), (3, 1), (3, 2), (5, 1), (6, 1)])
        heads, (batch, tokens, _) = groups * repeats, x.axes
        counts = [heads, groups, groups]
        if self.random.random() < 0.5:
            packed = self.linear(x, sum(counts) * size)
            flat = self.pieces(packed, 2, [count * size for count in counts])
        else:
            flat = [self.linear(x, count * size) for count in counts]
        q, k, v = (
            self.permute(self.reshape(y, [batch, tokens, (count,), (size,)]), [0, 2, 1, 3])
            for y, count in zip(flat, counts, strict=True)
        )
        if repeats > 1:
            k, v = (self.repeat_heads(y, repeats) for y in (k, v))
        if self.random.random() < 0.3:
            q, k, v = (self.reshape(y, [(*batch, heads), tokens, (size,)]) for y in (q, k, v))
        last = len(q.axes) - 1
        turned = self.permute(k, [*range(last - 1), last, last - 1])
        scores = g.MatMul(g.Tanh(q.name), turned.name)
        if last == 3 and self.random.random() < 0.5:
            scores = g.Add(scores, g.normal(heads, 1, 1))
        mixed = q.changed(g.MatMul(g.Softmax(scores, axis=last), v.name))
        mixed = self.permute(self.reshape(mixed, [batch, (heads,), tokens, (size,)]), [0, 2, 1, 3])
        y = self.linear(self.reshape(mixed, [batch, tokens, (heads * size,)]), x.fixed(2))
        return x.changed(g.Add(y.name, x.name))

    def repeat_heads(self, x, times):
        g, (batch, heads, tokens, size) = self.g, x.axes
        wide = g.Expand(g.with_axes("Unsqueeze", x.name, [2], 13), [1, 1, times, 1, 1])
        repeated = Tensor(wide, (batch, heads, (times,), tokens, size))
        return self.reshape(repeated, [batch, (*heads, times), tokens, size])

    def fold(self, x):
        if len(x.axes) < 3:
            return None
        axis = self.random.randrange(len(x.axes) - 1)
        joined = x.axes[axis] + x.axes[axis + 1]
        return self.reshape(x, [*x.axes[:axis], joined, *x.axes[axis + 2 :]])

    def unfold(self, x):
        axis = self.axis(x)
        factors = list(x.axes[axis])
        if count := x.fixed(axis):
            first = self.choice([n for n in range(1, count + 1) if count % n == 0])
            factors = [first, count // first]
        if len(x.axes) > 4 or len(factors) < 2:
            return None
        self.random.shuffle(factors)
        parts = (tuple(factors[:1]), tuple(factors[1:]))
        return self.reshape(x, [*x.axes[:axis], *parts, *x.axes[axis + 1 :]])

    def unary(self, x):
        return x.changed(getattr(self.g, self.choice(["Tanh", "Neg", "Relu", "Identity"]))(x.name))

    def binary(self, x):
        other = self.choice([y for y in self.pool if y.axes == x.axes]).name
        if self.random.random() < 0.4:
            shape = [self.choice([1, x.fixed(axis) or 1]) for axis in range(len(x.axes))]
            other = self.g.normal(*shape[self.axis(x) :])
        operator = self.choice(["Add", "Add", "Sub", "Mul", "Max"])
        other = self.g.Tanh(other) if operator == "Mul" else other
        return x.changed(getattr(self.g, operator)(*self.random.sample([x.name, other], 2)))

    def permute(self, x, order):
        return Tensor(self.g.Transpose(x.name, perm=order), tuple(x.axes[axis] for axis in order))

    def transpose(self, x):
        return self.permute(x, self.random.sample(range(len(x.axes)), len(x.axes)))

    def along(self, x):
        g, axis, form = self.g, self.axis(x), self.random.randrange(4)
        if form == 0 and g.opset >= 17 and x.fixed(-1):
            return x.changed(g.LayerNormalization(x.name, g.normal(x.fixed(-1)), epsilon=0.1))
        if form == 1 and x.fixed(axis):
            pads = np.zeros((2, len(x.axes)), np.int64)
            pads[:, axis] = 1
            return x.changed(g.Pad(x.name, pads.reshape(-1)), axis, x.fixed(axis) + 2)
        return x.changed(g.CumSum(x.name, axis) if form == 2 else g.Softmax(x.name, axis=axis))

    def reduce(self, x):
        operator, since = self.choice([("ReduceMean", 18), ("ReduceSum", 13), ("ReduceMax", 18)])
        axis, keep = self.axis(x), len(x.axes) < 3 or self.random.random() < 0.7
        y = self.g.with_axes(operator, x.name, [axis - len(x.axes)], since, keepdims=keep)
        if keep:
            return x.changed(self.g.Sub(x.name, y))
        return Tensor(y, x.axes[:axis] + x.axes[axis + 1 :])

    def concat(self, x):
        axis = self.axis(x)

        def beside(y):
            return len(y.axes), y.axes[:axis], y.axes[axis + 1 :]

        y = self.choice([y for y in self.pool if beside(y) == beside(x)])
        name = self.g.Concat(x.name, y.name, axis=axis)
        is_fixed = x.fixed(axis) and y.fixed(axis)
        return x.changed(name, axis, x.fixed(axis) + y.fixed(axis) if is_fixed else name)

    def pieces(self, x, axis, sizes):
        g, options = self.g, {"axis": axis, "outputs": len(sizes)}
        if self.random.random() < 0.3:
            ends = np.cumsum([0, *sizes])
            names = [g.Slice(x.name, ends[[n]], ends[[n + 1]], [axis]) for n in range(len(sizes))]
        elif g.opset >= 13:
            names = g.Split(x.name, sizes, **options)
        else:
            names = g.Split(x.name, split=sizes, **options)
        return [x.changed(name, axis, size) for name, size in zip(names, sizes, strict=True)]

    def split(self, x):
        if (count := x.fixed(axis := self.axis(x)) or 0) < 2:
            return None
        first = self.choice([count // 2, self.random.randrange(1, count)])
        a, b = self.pieces(x, axis, [first, count - first])
        self.pool.append(a)
        return a.changed(self.g.Mul(self.g.Tanh(a.name), b.name)) if a.axes == b.axes else b

    def slice(self, x):
        axes, y, bounds = self.random.sample(range(len(x.axes)), self.choice([1, 2])), x, []
        for axis in axes:
            count = x.fixed(axis) or 0
            start, end, step = self.choice([(1, 99, 1), (0, -1, 2), (-3, 99, 1), (-1, -99, -1)])
            kept = len(range(count)[start:end:step])
            bounds.append((start, end, axis, step) if kept else (0, 2**63 - 1, axis, 1))
            y = y.changed("", axis, kept) if kept else y
        return y.changed(self.g.Slice(x.name, *map(list, zip(*bounds, strict=True))))

    def pick(self, x):
        if not (count := x.fixed(axis := self.axis(x))):
            return None
        chosen = self.g.random.integers(-count, count, self.choice([1, 2, 7]))
        if len(x.axes) > 2 and self.random.random() < 0.5:
            name = self.g.Gather(x.name, chosen[0], axis=axis)
            return Tensor(name, x.axes[:axis] + x.axes[axis + 1 :])
        return x.changed(self.g.Gather(x.name, chosen, axis=axis), axis, len(chosen))

    def expand(self, x):
        g, axis = self.g, self.axis(x)
        if self.random.random() < 0.3 and x.fixed(axis):
            repeats = [1 + (n == axis) for n in range(len(x.axes))]
            return x.changed(g.Tile(x.name, repeats), axis, 2 * x.fixed(axis))
        largest = g.with_axes("ReduceMax", x.name, [axis], 18)
        return x.changed(g.Sub(x.name, g.Expand(largest, g.Shape(x.name))))

    def length(self, x):
        g = self.g
        size = g.Cast(g.Gather(g.Shape(x.name), self.axis(x)), to=TensorProto.FLOAT)
        return x.changed(g.Add(x.name, g.Sin(size)))

    def branch(self, x):
        def body(operator):
            name = f"{x.name}_{operator}_{len(self.g.nodes)}"
            result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            return helper.make_graph(
                [helper.make_node(operator, [x.name], [name])], name, [], [result]
            )

        is_long = self.g.Greater(self.g.Size("x"), 150)
        return x.changed(self.g.If(is_long, then_branch=body("Sin"), else_branch=body("Cos")))

    def convolve(self, x):
        if len(x.axes) != 3 or not (channels := x.fixed(1)):
            return None
        groups = self.choice([n for n in (1, 1, 2, 3, channels) if channels % n == 0])
        width = groups * self.choice([1, 2, 5])
        w = self.g.normal(width, channels // groups, 3) / np.float32(channels)
        y = self.g.Conv(x.name, w, self.g.normal(width), group=groups, pads=[1, 1])
        return x.changed(y, 1, width)
