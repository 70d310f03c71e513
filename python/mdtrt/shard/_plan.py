"""A plan: each node's strategy, and the collectives that follow from those."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from mdtrt.shard._costs import is_exchange
from mdtrt.shard._operators import kind
from mdtrt.shard._placement import WHOLE, Divided, Placement, Split, Strategy
from mdtrt.shard._source import Source


@dataclasses.dataclass(frozen=True)
class Route:
    """What happens to a tensor that is not whole where it is made."""

    made_whole: bool = False  # By a sum or a gather.
    exchanges: tuple[Divided, ...] = ()


def reads(source: Source, value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that read a value's elements, and as which input."""
    return (place for place in source.readers.get(value, ()) if kind(place[0]) != "Shape")


def needed_whole(source: Source, kept: Collection[ir.Value]) -> set[ir.Value]:
    """The values that leave the model whole, or that a branch or a loop reads."""
    inside = {x for values in source.captured.values() for x in values}
    return inside | (set(source.graph.outputs) - set(kept))


class Plan:
    def __init__(
        self,
        source: Source,
        strategies: Mapping[ir.Node, Strategy],
        split_inputs: Mapping[ir.Value, Placement],
        kept: Collection[ir.Value],
    ) -> None:
        self.source, self.strategies, self.kept = source, strategies, kept
        self.placements = {x: at for x, at in split_inputs.items() if at is not WHOLE}
        for node, strategy in strategies.items():
            made = zip(node.outputs, strategy.outputs, strict=True)
            self.placements |= {x: at for x, at in made if at is not WHOLE and x.name}
        self._whole = needed_whole(source, kept)
        self.routes = {value: self._route(value) for value in self.placements}

    def placement(self, value: ir.Value) -> Placement:
        return self.placements.get(value, WHOLE)

    @property
    def communicates(self) -> bool:
        return any(route.made_whole or route.exchanges for route in self.routes.values())

    def regions(self) -> list[list[ir.Node]]:
        """The groups of nodes between which split tensors and partial sums pass as they are."""
        parents = {node: node for node, x in self.strategies.items() if not x.is_whole}

        def root(node: ir.Node) -> ir.Node:
            while parents[node] is not node:
                parents[node] = parents[parents[node]]
                node = parents[node]
            return node

        for value, have in self.placements.items():
            joined = [
                node
                for node, position in reads(self.source, value)
                if self.strategies[node].inputs[position] == have
            ]
            joined += [value.producer()] if value.producer() is not None else []
            for node in joined[1:]:
                parents[root(node)] = root(joined[0])
        regions = collections.defaultdict(list)
        for node in parents:
            regions[root(node)].append(node)
        return list(regions.values())

    def _route(self, value: ir.Value) -> Route:
        have = self.placements[value]
        wants = [self.strategies[node].inputs[index] for node, index in reads(self.source, value)]
        others = [want for want in dict.fromkeys(wants) if want != have]
        is_output = value in self.kept and value.is_graph_output()
        if value in self._whole or (is_output and not can_stay(self.source, value, have)):
            return Route(made_whole=True)
        if not all(is_exchange(self.source, value, have, want) for want in others):
            return Route(made_whole=True)
        return Route(exchanges=tuple(want for want in others if isinstance(want, Divided)))


def can_stay(source: Source, value: ir.Value, placement: Placement) -> bool:
    """Whether an input or an output of the model may have this placement."""
    return isinstance(placement, Split) and source.dims(value)[placement.axis].fixed is not None
