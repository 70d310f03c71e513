"""Choosing an all-to-all's axes so that it does the work of the copies around it.

The ONNX rewriter and the torch pass both describe their steps here, so they absorb the same ones.
"""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

import sympy

from mdtrt._capi import MAX_DIMS
from mdtrt._layouts import (
    Exchange,
    Factor,
    Layout,
    Reshape,
    Shape,
    Step,
    Tracer,
    Transpose,
    Untraceable,
    are_equal,
    finest,
    flat,
    ratio,
    shape_of,
    with_exact_divisions,
)


@dataclasses.dataclass(frozen=True)
class Length:
    """The product of these axes' lengths in a plan's first tensor, `times` and `over` numbers."""

    axes: tuple[int, ...]
    times: int
    over: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """`steps` make tensor number `last` from tensor number `first`. Reshapes hold `Length`s."""

    first: int
    last: int
    steps: list[Step]
    absorbed: int  # How many copies fewer there are.
    reordering: tuple[tuple[int, str], ...]  # How the order within a piece changes, if it does.

    def tag(self, old: int) -> int:
        """A member that orders its pieces otherwise must be refused, though its shapes may fit."""
        return zlib.crc32(repr((old, self.reordering)).encode()) >> 1 if self.reordering else old


def plan_exchange(
    steps: Sequence[Step],
    shapes: Sequence[Shape],
    can_replace: Callable[[int, int], bool],
    transposes_first: bool,
) -> Plan | None:
    """The plan that leaves the fewest copies, if that is fewer than now.

    Step i makes tensor i + 1 from tensor i, and one step is an `Exchange`. `transposes_first` says
    on which side of it a transpose goes, if one is still needed.
    """
    middle = next(index for index, step in enumerate(steps) if isinstance(step, Exchange))
    if any(length == 0 for shape in shapes for length in shape):
        return None
    shapes, plans = with_exact_divisions(steps, shapes), []
    for first in range(middle + 1):
        tracer = Tracer(shapes[first], itertools.chain(*shapes))
        with contextlib.suppress(Untraceable):
            for last in range(first + 1, len(steps) + 1):
                tracer.take(steps[last - 1], shapes[last])
                if last <= middle or not (copies := count_copies(steps[first:last])):
                    continue
                with contextlib.suppress(Untraceable):
                    writer = _Writer(tracer, transposes_first)
                    fewer = copies - count_copies(writer.steps)
                    if fewer > 0 and can_replace(first, last):
                        plans.append(Plan(first, last, writer.steps, fewer, writer.reordering))

    def cost(plan: Plan) -> tuple[int, ...]:
        # A transpose that stays is best left as it is, since compilers fuse those of attention.
        return -plan.absorbed, count_copies(plan.steps), len(plan.steps) + plan.first - plan.last

    return min(plans, key=cost, default=None)


def count_copies(steps: Sequence[Step]) -> int:
    return sum(not isinstance(step, Reshape | Exchange) for step in steps)


class _Writer:
    """Writes the fewest steps that lead from a tracer's source to where it is now."""

    def __init__(self, tracer: Tracer, transposes_first: bool) -> None:
        self._source, self._layout = shape_of(tracer.source), list(map(finest, tracer.source))
        self.steps: list[Step] = []
        before, after = flat(tracer.source), flat(tracer.layout)
        receiver, sender = finest(tracer.receiver), finest(tracer.sender)
        if not _is_run(receiver, before) or not _is_run(sender, after):
            raise Untraceable
        piece = _without(after, sender) if transposes_first else _without(before, receiver)
        if piece != _without(before, receiver):
            self._transpose(_inserted(piece, receiver, like=before))
        self._exchange(receiver, sender, _inserted(piece, sender, like=after), tracer.layout)
        if flat(self._layout) != after:
            self._transpose(after)
        self._reshape(tracer.layout)

        sent = finest(tracer.piece)
        runs = list(_runs(piece, sent)) if piece != sent else []
        starts = sorted(sent.index(run[0]) for run in runs)
        self.reordering = tuple(
            (starts.index(sent.index(run[0])), str(length if length.is_number else "dynamic"))
            for run, length in zip(runs, shape_of(runs), strict=True)
        )

    def _exchange(
        self, receiver: list[Factor], sender: list[Factor], order: list[Factor], goal: Layout
    ) -> None:
        """Leaves the factors in `order`, and if it can in the shape of `goal`."""
        count = int(shape_of([sender])[0])

        def ways() -> Iterator[tuple[Exchange, Layout]]:
            for axis, concat_axis in itertools.product(range(len(self._layout)), repeat=2):
                layout = list(self._layout)
                if layout[axis][: len(receiver)] == receiver:
                    layout[axis] = layout[axis][len(receiver) :]
                    layout[concat_axis] = sender + layout[concat_axis]
                    if flat(layout) == order:
                        yield Exchange(count, axis, concat_axis), layout

        if len(self._layout) > MAX_DIMS or not any(ways()):
            piece = _without(order, sender)
            split, joined = flat(self._layout).index(receiver[0]), order.index(sender[0])
            low, high = sorted([split, joined])
            view = [piece[:low], piece[low:high], piece[high:]]
            view[1 if split <= joined else 2][:0] = receiver
            self._reshape(view)
        step, self._layout = max(ways(), key=lambda it: are_equal(shape_of(it[1]), shape_of(goal)))
        self.steps.append(step)

    def _transpose(self, order: list[Factor]) -> None:
        self._reshape([run for axis in self._layout for run in list(_runs(axis, order)) or [[]]])
        if len(self._layout) > MAX_DIMS:
            raise Untraceable
        places = [-1]  # An axis of length 1 stays behind the one before it.
        for axis in self._layout:
            places.append(order.index(axis[0]) if axis else places[-1])
        axes = tuple(sorted(range(len(self._layout)), key=lambda axis: places[axis + 1]))
        self.steps.append(Transpose(axes))
        self._layout = [self._layout[axis] for axis in axes]

    def _reshape(self, layout: Layout) -> None:
        if not are_equal(shape_of(layout), shape_of(self._layout)):
            self.steps.append(Reshape(tuple(map(self._length, shape_of(layout)))))
        self._layout = layout

    def _length(self, wanted: sympy.Expr) -> Length:
        dynamic = [axis for axis, length in enumerate(self._source) if not length.is_number]
        for count in range(len(dynamic) + 1):
            for axes in itertools.combinations(dynamic, count):
                rest = ratio(wanted, sympy.Mul(*(self._source[axis] for axis in axes)))
                if rest.is_Rational:
                    return Length(axes, rest.p, rest.q)
        raise Untraceable


def _runs(factors: list[Factor], order: list[Factor]) -> Iterator[list[Factor]]:
    """The longest stretches of `factors` that `order` has too."""
    groups = itertools.groupby(enumerate(factors), lambda it: order.index(it[1]) - it[0])
    return ([factor for _, factor in group] for _, group in groups)


def _is_run(factors: list[Factor], order: list[Factor]) -> bool:
    return len(list(_runs(factors, order))) == 1


def _without(factors: list[Factor], gone: list[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor not in gone]


def _inserted(factors: list[Factor], new: list[Factor], like: list[Factor]) -> list[Factor]:
    """`factors`, with `new` before the one that follows it in `like`."""
    following = like[like.index(new[-1]) + 1 :]
    place = factors.index(following[0]) if following else len(factors)
    return [*factors[:place], *new, *factors[place:]]
