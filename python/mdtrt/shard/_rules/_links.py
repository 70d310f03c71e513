"""The two ways to state a rule: as axes that run side by side, or as a function."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from mdtrt.shard._lengths import ONE
from mdtrt.shard._placement import (
    PARTIAL,
    Divided,
    Placement,
    Split,
    Strategy,
    Write,
    operands,
    strategy,
)
from mdtrt.shard._source import Source


@dataclasses.dataclass(frozen=True)
class Link:
    """An axis of some operands, along which the node's work is independent.

    The other operands are whole, except those in `partial`: the output of a node that sums over
    the axis, and whatever is added to it.
    """

    axes: Mapping[int, int]
    partial: Sequence[int] = ()
    write: Write | None = None

    def follow(
        self, node: ir.Node, source: Source, position: int, placement: Divided
    ) -> Iterator[Strategy]:
        if self.axes.get(position) != placement.axis:
            return
        if self.partial and not isinstance(placement, Split):
            return
        values = operands(node)
        is_plain = source.dims(values[position])[placement.axis] == placement.span
        placements: dict[int, Placement] = dict.fromkeys(self.partial, PARTIAL)
        for index, axis in self.axes.items():
            dim = source.dims(values[index])[axis]
            # An input's length that cannot be told is the same or 1, and is looked up at run time.
            is_open = is_plain and index < len(node.inputs) and dim.fixed is None
            if not placement.fits(dim) and not is_open:
                return
            placements[index] = placement.on(axis)
        units = placement.count if isinstance(placement, Split) else 0
        yield strategy(node, placements, units, write=self.write)


Links = Callable[[ir.Node, Source], Iterable[Link]]
Rule = Callable[[ir.Node, Source, int, Divided], Iterable[Strategy]]
LINKS: dict[str, Links] = {}
RULES: dict[str, Rule] = {}

_Function = TypeVar("_Function")


def links(*operators: str) -> Callable[[Links], Links]:
    return _register(LINKS, operators)


def rule(*operators: str) -> Callable[[Rule], Rule]:
    return _register(RULES, operators)


def _register(
    table: dict[str, _Function], operators: Sequence[str]
) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        table.update(dict.fromkeys(operators, function))
        return function

    return add


def by_label(
    node: ir.Node,
    source: Source,
    labels: Mapping[int, Sequence[Hashable]],
    added: Sequence[int] | None = None,
) -> list[Link]:
    """Links the axes that have one label, as in einsum, but None links nothing.

    Labels are aligned with the last axes, and an input's axis of length 1 is broadcast. A label
    that no output has is summed over if `added` is given, and those inputs are added to the sum.
    """
    first, values = len(node.inputs), operands(node)
    found: dict[Hashable, dict[int, int]] = {}
    for position, names in labels.items():
        value = values[position]
        dims = source.dims(value) if value is not None and value.name else ()
        for axis, name in zip(reversed(range(len(dims))), reversed(names), strict=False):
            if name is not None and (position >= first or dims[axis] != ONE):
                found.setdefault(name, {})[position] = axis
    return [
        Link(axes) if max(axes) >= first else Link(axes, (first, *(added or ())))
        for axes in found.values()
        if max(axes) >= first or added is not None
    ]


def along(node: ir.Node, source: Source, axes: Iterable[int], inputs: Iterable[int]) -> list[Link]:
    """Links these axes of the outputs with the matching ones of these inputs."""
    chosen, first = set(axes), len(node.inputs)
    names = [axis if axis in chosen else None for axis in range(rank(source, node.outputs[0]))]
    positions = [*(x for x in inputs if x < first), *range(first, first + len(node.outputs))]
    return by_label(node, source, dict.fromkeys(positions, names))


def except_for(
    node: ir.Node, source: Source, axes: Iterable[int], inputs: Iterable[int] = (0,)
) -> list[Link]:
    count = rank(source, node.outputs[0])
    return along(node, source, set(range(count)) - {axis % count for axis in axes}, inputs)


def rank(source: Source, value: ir.Value) -> int:
    return len(source.dims(value))
