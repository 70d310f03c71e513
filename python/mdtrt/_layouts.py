"""Following a tensor's indices through reshapes, transposes, splits and concats.

An index along an axis is a number whose digits are *factors*. These steps only regroup and reorder
the factors, and cut one in two when a new axis begins inside it. Lengths may be symbolic.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

# The copies that a matcher follows on each side of an all-to-all.
MOST_LINKS = 16

Shape = tuple[sympy.Expr, ...]


@dataclasses.dataclass(frozen=True)
class Reshape:
    """Any step that keeps the elements' order. Only the steps of a plan say their `shape`."""

    shape: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Transpose:
    order: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Rejoin:
    """Splits `axis` evenly, reshapes the pieces alike, and joins them along `concat_axis`."""

    count: int
    axis: int
    concat_axis: int


@dataclasses.dataclass(frozen=True)
class Exchange(Rejoin):
    """An all-to-all: the pieces that are joined come from the `count` members."""


Step = Reshape | Transpose | Rejoin


class Untraceable(Exception):
    """A step mixes factors, as a reshape from [2, 3] to [3, 2] does."""


@dataclasses.dataclass(eq=False)
class Factor:
    length: sympy.Expr
    parts: tuple["Factor", ...] = ()  # Set when it is cut, so that earlier layouts see the cut.


Layout = list[list[Factor]]  # Each axis's factors, the slowest first.


def finest(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for it in factors for leaf in (finest(it.parts) if it.parts else [it])]


def flat(layout: Layout) -> list[Factor]:
    return finest(factor for axis in layout for factor in axis)


def shape_of(layout: Layout) -> Shape:
    return tuple(sympy.Mul(*(factor.length for factor in axis)) for axis in layout)


@functools.lru_cache(maxsize=4096)
def ratio(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    quotient = a / b
    return sympy.cancel(quotient) if quotient.has(sympy.Add) else quotient


def are_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(ratio(x, y) == 1 for x, y in zip(a, b, strict=True))


def with_exact_divisions(steps: Sequence[Step], shapes: Sequence[Shape]) -> list[Shape]:
    """A reshape from [n] to [2, n // 2] proves that 2 divides n, since it keeps the elements."""
    exact: dict[sympy.Expr, sympy.Expr] = {}
    for step, *pair in zip(steps, shapes, shapes[1:], strict=False):
        totals = [sympy.Mul(*shape).xreplace(exact) for shape in pair]
        for rounded, other in (totals, totals[::-1]) if isinstance(step, Reshape) else ():
            terms = sympy.Mul.make_args(rounded)
            floors = {it: it.args[0] for it in terms if isinstance(it, sympy.floor)}
            if floors and ratio(rounded.xreplace(floors), other) == 1:
                exact |= floors
    return [tuple(length.xreplace(exact) for length in shape) for shape in shapes]


class Tracer:
    """Follows one tensor. `lengths` are known to be integers, as those of other tensors are."""

    def __init__(self, shape: Shape, lengths: Iterable[sympy.Expr]) -> None:
        self.source: Layout = [[] if length == 1 else [Factor(length)] for length in shape]
        self.layout = self.source
        self._integers = {length for length in lengths if not length.is_integer}
        # Set by an exchange: which member a piece goes to, which it came from, and what it holds.
        self.receiver: list[Factor] = []
        self.sender: list[Factor] = []
        self.piece: list[Factor] = []

    def take(self, step: Step, shape: Shape) -> None:
        """`shape` is that of the step's result."""
        if isinstance(step, Reshape):
            self.layout = self._grouped(flat(self.layout), shape)
        elif isinstance(step, Transpose):
            self.layout = [self.layout[axis] for axis in step.order]
        else:
            self._rejoin(step, shape)

    def _rejoin(self, step: Rejoin, shape: Shape) -> None:
        count, layout = sympy.Integer(step.count), list(self.layout)
        rest = ratio(shape_of(layout)[step.axis], count)
        self._integers.add(rest)
        which, layout[step.axis] = self._grouped(finest(layout[step.axis]), (count, rest))
        if isinstance(step, Exchange):
            self.receiver, self.sender, self.piece = which, [Factor(count)], flat(layout)
            which = self.sender
        lengths = list(shape)
        lengths[step.concat_axis] = ratio(shape[step.concat_axis], count)
        self._integers.add(lengths[step.concat_axis])
        self.layout = self._grouped(flat(layout), tuple(lengths))
        self.layout[step.concat_axis][:0] = which

    def _grouped(self, factors: list[Factor], shape: Shape) -> Layout:
        pending, layout = factors[::-1], list[list[Factor]]()
        for length in shape:
            layout.append([])
            while length != 1 and pending:
                factor = pending.pop()
                if not self._is_integer(ratio(length, factor.length)):
                    if not self._is_integer(inner := ratio(factor.length, length)):
                        raise Untraceable
                    factor.parts = Factor(length), Factor(inner)
                    factor, later = factor.parts
                    pending.append(later)
                layout[-1].append(factor)
                length = ratio(length, factor.length)
            if length != 1:
                raise Untraceable
        if pending:
            raise Untraceable
        return layout

    def _is_integer(self, length: sympy.Expr) -> bool:
        return bool(length.is_integer) or any(ratio(length, n).is_integer for n in self._integers)
