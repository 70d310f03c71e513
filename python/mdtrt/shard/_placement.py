"""How the ranks hold a tensor, and the ways in which they can run a node."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from mdtrt.shard._lengths import ONE, Length, length, total

if TYPE_CHECKING:
    from mdtrt.shard._site import Site

Indices = NDArray[np.int64]


class Unsplit(enum.Enum):
    WHOLE = "every rank has the tensor"
    PARTIAL = "the tensor is the sum of what the ranks have"


WHOLE, PARTIAL = Unsplit.WHOLE, Unsplit.PARTIAL


@dataclasses.dataclass(frozen=True)
class Split:
    """The axis is [outer, count, inner], and each rank has some of the `count` indices, in order.

    `count` takes in all that is fixed, so only a dynamic axis has an outer or an inner factor.
    Which rank has which index is decided after planning. Ranks may overlap.
    """

    axis: int
    count: int
    inner: Length = ONE

    @property
    def span(self) -> Length:
        return length(self.count)

    def on(self, axis: int) -> "Split":
        return Split(axis, self.count, self.inner)

    def fits(self, dim: Length) -> bool:
        return dim.count == self.count > 1 and (dim / self.inner).is_integer


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The axis is [outer, the parts joined, inner], and each rank has an equal run of each part.

    Parts may be dynamic. One that N does not divide is padded with its last token, so nothing may
    sum over this axis.
    """

    axis: int
    parts: tuple[Length, ...]
    inner: Length = ONE

    @functools.cached_property
    def span(self) -> Length:
        return total(self.parts)

    def on(self, axis: int) -> "Tokens":
        return Tokens(axis, self.parts, self.inner)

    def fits(self, dim: Length) -> bool:
        span = self.span
        return span.count > 0 and span != ONE and (dim / (span * self.inner)).is_integer


Divided = Split | Tokens
Placement = Unsplit | Divided


def outer(placement: Divided, dim: Length) -> Length:
    return dim / (placement.span * placement.inner)


@dataclasses.dataclass(frozen=True)
class UnitMap:
    """For each index of a split operand, the unit of the node's work that it belongs to, or -1.

    With a `group` above 1, an index serves that many units, from the one given.
    """

    units: Indices
    group: int = 1


Write = Callable[["Site"], Sequence[ir.Value | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    """A way to run a node with no communication.

    Operands are numbered through the inputs and then the outputs. If some are `Split`, the work has
    `units` independent units, such as heads, and a rank may do any of them.

    Attributes:
        maps: for the operands whose indices are not simply the units.
        common: indices of the first input that every rank needs, for outputs that are whole.
        write: writes a rank's nodes, if a copy of the original will not do.
    """

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    units: int = 0
    maps: Mapping[int, UnitMap] = dataclasses.field(default_factory=dict)
    common: Indices | None = None
    write: Write | None = None

    @property
    def operands(self) -> tuple[Placement, ...]:
        return self.inputs + self.outputs

    @property
    def is_whole(self) -> bool:
        return all(placement is WHOLE for placement in self.operands)

    @property
    def sums(self) -> bool:
        """Whether each unit must be done by exactly one rank."""
        return self.units > 0 and PARTIAL in self.outputs


def strategy(
    node: ir.Node,
    placements: Mapping[int, Placement],
    units: int = 0,
    maps: Mapping[int, UnitMap] | None = None,
    *,
    common: Indices | None = None,
    write: Write | None = None,
) -> Strategy:
    """The strategy in which the operands that `placements` leaves out are whole."""
    first = len(node.inputs)
    given = tuple(placements.get(index, WHOLE) for index in range(first + len(node.outputs)))
    return Strategy(given[:first], given[first:], units, maps or {}, common, write)


def operands(node: ir.Node) -> tuple[ir.Value | None, ...]:
    return (*node.inputs, *node.outputs)


def runs(count: int, step: int, units: int, group: int = 1) -> UnitMap:
    """Runs of `step` indices belong to the units in turn."""
    return UnitMap(np.arange(count, dtype=np.int64) // step % units * group, group)
