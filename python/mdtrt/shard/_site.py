"""What a rule sees when it writes one rank's version of a node."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._builder import Builder, Integers
from mdtrt.shard._layout import Layout
from mdtrt.shard._lengths import Length
from mdtrt.shard._placement import Divided, Indices, Strategy, operands, outer
from mdtrt.shard._source import Dims, Source


@dataclasses.dataclass(frozen=True)
class Site:
    """Operands go by position, as in `Strategy`.

    Attributes:
        inputs: the rank's share of each. One of which it has nothing is None.
        held: the indices that it has of each `Split` operand.
        own_units: the units of the work that it does.
    """

    node: ir.Node
    strategy: Strategy
    source: Source
    build: Builder
    layout: Layout
    inputs: Sequence[ir.Value | None]
    held: dict[int, Indices]
    own_units: Indices

    @property
    def units(self) -> int:
        return self.strategy.units

    def is_divided(self, position: int) -> bool:
        return isinstance(self.strategy.operands[position], Divided)

    def axis(self, position: int) -> int:
        return self._placement(position).axis

    def dims(self, position: int) -> Dims:
        return self.source.dims(operands(self.node)[position])

    def indices(self, position: int) -> Indices:
        return self.held.get(position, np.empty(0, np.int64))

    def count(self, position: int) -> Integers:
        return self.layout.count(self._placement(position), self.indices(position))

    def tokens_per_rank(self, parts: Sequence[Length]) -> Integers:
        return self.layout.tokens_per_rank(parts)

    def local_size(self, position: int, asked: Integers) -> Integers:
        """The rank's length of the split axis, for which the original target has `asked`."""
        at, build, count = self._placement(position), self.build, self.count(position)
        if (before := outer(at, self.dims(position)[at.axis]).fixed) is not None:
            return build.multiply(build.multiply(count, before), self.layout.length(at.inner))
        if isinstance(asked, int) and asked <= 0:  # Such a 0 or -1 holds for the share too.
            return asked
        scaled = build.multiply(build.divide(asked, self.layout.span(at)), count)
        return build.op("Where", build.op("Greater", asked, 0), scaled, asked)

    def copy(
        self, inputs: Sequence[ir.Value | None] | None = None, **changed: int
    ) -> Sequence[ir.Value]:
        """Writes the original node, with other inputs or attributes if those are given."""
        node = self.node
        attributes = dict(node.attributes) | {k: ir.AttrInt64(k, v) for k, v in changed.items()}
        attributes |= {
            name: ir.AttrGraph(name, x.as_graph().clone(allow_outer_scope_values=True))
            for name, x in node.attributes.items()
            if x.type == ir.AttributeType.GRAPH
        }
        outputs = [
            ir.Value(name=x.name and self.build.name(f"{x.name}/local")) for x in node.outputs
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            self.inputs if inputs is None else inputs,
            attributes.values(),
            outputs=outputs,
            name=node.name,
        )
        self.build.nodes.append(copy)
        return outputs

    def _placement(self, position: int) -> Divided:
        at = self.strategy.operands[position]
        assert isinstance(at, Divided)
        return at
