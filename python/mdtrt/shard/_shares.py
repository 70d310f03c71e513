"""Which rank holds which indices of each split tensor.

The work is dealt out where a split ends, in a sum or a collective. What a rank needs then passes
backwards through the nodes, down to the weights. Any deal is right: a poor one only repeats work.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._dealing import Mask, deal_evenly, deals, leaves
from mdtrt.shard._layers import Layer
from mdtrt.shard._placement import Split, Strategy, UnitMap
from mdtrt.shard._plan import Plan


@dataclasses.dataclass
class Shares:
    """Masks with a row for each rank.

    Attributes:
        units: the units of a node that a rank does.
        reads: the indices of a node's input that it takes.
        held: the indices of a tensor that it makes, or is given.
        needed: the indices of a tensor that its nodes take in one placement, all together.
    """

    units: dict[ir.Node, Mask] = dataclasses.field(default_factory=dict)
    reads: dict[tuple[ir.Node, int], Mask] = dataclasses.field(default_factory=dict)
    held: dict[ir.Value, Mask] = dataclasses.field(default_factory=dict)
    needed: dict[tuple[ir.Value, Split], Mask] = dataclasses.field(default_factory=dict)

    def need(self, key: tuple[ir.Value, Split], mask: Mask) -> None:
        self.needed[key] = self.needed[key] | mask if key in self.needed else mask

    def update(self, other: "Shares") -> None:
        self.units |= other.units
        self.reads |= other.reads
        self.held |= other.held
        for key, mask in other.needed.items():
            self.need(key, mask)


def share_out(plan: Plan, layers: Mapping[ir.Node, Layer], ranks: int) -> Shares:
    shares = Shares()
    for region in plan.regions():
        nodes = [node for node in region if plan.strategies[node].units]
        best, least = Shares(), np.inf
        for deal in deals(plan, nodes, ranks):
            tried = _pass_backwards(plan, nodes, deal, ranks)
            loads = np.zeros(ranks)
            for node in nodes:
                cost = layers[node].work + layers[node].size if node in layers else 1
                loads += cost * tried.units[node].mean(axis=1)
            # The slowest rank sets the pace, and repeated work takes memory.
            if (score := loads.max() + loads.mean()) < least * 0.99:
                best, least = tried, score
            if all((mask.sum(axis=0) == 1).all() for mask in tried.units.values()) and (
                loads.max() < 1.02 * loads.mean()
            ):
                break
        shares.update(best)
    for value in plan.source.graph.inputs:
        if isinstance(at := plan.placement(value), Split):
            need = shares.needed.get((value, at), np.zeros((ranks, at.count), bool))
            shares.held[value] = not_empty(_covering(need, deal_evenly(at.count, ranks)))
    return shares


def not_empty(mask: Mask) -> Mask:
    """A rank that needs nothing takes the first index, since engines want no empty tensors."""
    idle = ~mask.any(axis=1)
    if idle.any():
        mask = mask.copy()
        mask[idle, 0] = True
    return mask


def _pass_backwards(
    plan: Plan, nodes: Sequence[ir.Node], deal: Mapping[ir.Node, Mask], ranks: int
) -> Shares:
    shares = Shares()
    for node in reversed(nodes):
        strategy = plan.strategies[node]
        split = [
            (value, at, strategy.maps.get(position))
            for position, (value, at) in enumerate(
                zip(node.outputs, strategy.outputs, strict=True), len(node.inputs)
            )
            if isinstance(at, Split) and value.name
        ]
        units = deal[node] if strategy.sums else np.zeros((ranks, strategy.units), bool)
        for value, at, unit_map in split:
            need = shares.needed.get((value, at), np.zeros((ranks, at.count), bool))
            if leaves(plan, value):
                need = _covering(need, _indices(deal[node], unit_map))
            units = units | _units(not_empty(need), unit_map, units)
        shares.units[node] = units
        shares.held |= {value: _indices(units, unit_map) for value, _, unit_map in split}
        _read_inputs(node, strategy, units, shares)
    return shares


def _read_inputs(node: ir.Node, strategy: Strategy, units: Mask, shares: Shares) -> None:
    for position, at in enumerate(strategy.inputs):
        if isinstance(at, Split):
            mask = _indices(units, strategy.maps.get(position))
            if strategy.common is not None:
                mask = mask | np.isin(np.arange(at.count), strategy.common)
            shares.reads[node, position] = mask
            shares.need((node.inputs[position], at), mask)


def _covering(need: Mask, deal: Mask) -> Mask:
    return need | (deal & ~need.any(axis=0))


def _indices(units: Mask, unit_map: UnitMap | None) -> Mask:
    if unit_map is None:
        return units
    served = (units[:, unit_map.units + offset] for offset in range(unit_map.group))
    return np.asarray(np.logical_or.reduce(list(served)) & (unit_map.units >= 0))


def _units(need: Mask, unit_map: UnitMap | None, done: Mask) -> Mask:
    """The units that give the indices in `need`, as far as those in `done` do not."""
    if unit_map is None:
        return need
    units = np.zeros_like(done)
    rank, index = np.nonzero(need & ~_indices(done, unit_map))
    units[rank, unit_map.units[index]] = True
    return units
