"""Ways to deal a region's work out to the ranks, so that what belongs together stays together.

Indices belong together if a node needs them at once: those of a head, whether packed or
interleaved, or a gate's column and its partner. They are the components of a graph on all units.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from mdtrt.shard._placement import Indices, Split, UnitMap
from mdtrt.shard._plan import Plan

Mask = NDArray[np.bool_]

_ALIGNMENT = 16  # Tensor cores are slow on other widths.
_Port = tuple[ir.Node, UnitMap | None]


def leaves(plan: Plan, value: ir.Value) -> bool:
    """Whether a collective or the caller takes the value, and so needs every index."""
    route = plan.routes.get(value)
    return route is not None and bool(route.made_whole or route.exchanges or value in plan.kept)


def deals(plan: Plan, nodes: Sequence[ir.Node], ranks: int) -> Iterator[dict[ir.Node, Mask]]:
    """For the nodes where the split ends, each rank's units: from the coarsest deal to the finest.

    A finer deal parts what only coarse nodes hold together, such as the heads of one key/value
    group. It balances better, and repeats the work that they share.
    """
    strategies = plan.strategies
    sums = [node for node in nodes if strategies[node].sums]
    ends = sums + [
        node
        for node in reversed(nodes)
        if not strategies[node].sums and any(leaves(plan, x) for x in node.outputs)
    ]
    edges = list(_edges(plan, nodes))
    counts = {strategies[node].units for node in nodes}
    counts |= {_grain(plan, port) for edge in edges for port in edge}
    finest = max((strategies[node].units for node in sums or ends), default=0)
    is_dealt = False
    for grain in sorted(count for count in counts if count <= finest):
        kept = [edge for edge in edges if _holds(plan, edge, grain)]
        labels, roots = _components(plan, nodes, kept)
        deal = _deal_components({node: roots[labels[node]] for node in ends}, roots, ranks)
        if all(deal[node].any(axis=1).all() for node in sums):
            yield deal
            is_dealt = True
    if not is_dealt:
        yield {node: deal_evenly(strategies[node].units, ranks) for node in ends}


def deal_evenly(count: int, ranks: int) -> Mask:
    return np.asarray(_owners(count, ranks) == np.arange(ranks)[:, None])


def _owners(count: int, ranks: int) -> Indices:
    if count % ranks and count >= _ALIGNMENT * ranks * max(ranks, 8):
        return np.arange(count) // (-(-count // (ranks * _ALIGNMENT)) * _ALIGNMENT)
    return np.repeat(np.arange(ranks), count // ranks + (np.arange(ranks) < count % ranks))


def _edges(plan: Plan, nodes: Sequence[ir.Node]) -> Iterator[tuple[_Port, _Port]]:
    """Where a split tensor passes from one node to another."""
    for node in nodes:
        strategy = plan.strategies[node]
        for position, (value, at) in enumerate(zip(node.inputs, strategy.inputs, strict=True)):
            producer = value.producer() if isinstance(at, Split) else None
            if producer is not None and plan.placement(value) == at:
                made = plan.strategies[producer].maps.get(len(producer.inputs) + value.index())
                yield (producer, made), (node, strategy.maps.get(position))


def _holds(plan: Plan, edge: tuple[_Port, _Port], grain: int) -> bool:
    # A slice between a weight's DequantizeLinear and its GEMM would keep TensorRT from fusing them.
    is_weight = edge[0][0].outputs[0] in plan.source.constants
    return is_weight or min(_grain(plan, port) for port in edge) >= grain


def _grain(plan: Plan, port: _Port) -> int:
    node, unit_map = port
    return plan.strategies[node].units // (unit_map.group if unit_map else 1)


def _components(
    plan: Plan, nodes: Sequence[ir.Node], edges: Sequence[tuple[_Port, _Port]]
) -> tuple[dict[ir.Node, Indices], Indices]:
    """A label for each unit of each node, and each label's component."""
    # Most nodes have just the units of one before them, and need no labels of their own.
    alike = {reader: maker for (maker, a), (reader, b) in edges if a is None and b is None}
    labels: dict[ir.Node, Indices] = {}
    count = 0
    for node in nodes:
        if node in alike:
            labels[node] = labels[alike[node]]
        else:
            labels[node] = np.arange(count, count := count + plan.strategies[node].units)
    pairs = [np.empty((2, 0), np.int64)]
    for (maker, a), (reader, b) in edges:
        if a is not None or b is not None or labels[maker] is not labels[reader]:
            used = b.units >= 0 if b else slice(None)
            for offset in range(max(x.group if x else 1 for x in (a, b))):
                ends = [
                    labels[node][x.units + offset % x.group] if x else labels[node]
                    for node, x in ((maker, a), (reader, b))
                ]
                pairs.append(np.stack(ends)[:, used])
    roots = _roots(count, np.concatenate(pairs, axis=1))
    return labels, roots


def _roots(count: int, pairs: Indices) -> Indices:
    roots = np.arange(count)
    while (pairs := pairs[:, pairs[0] != pairs[1]]).size:
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while ((above := roots[roots]) != roots).any():
            roots = above
        pairs = roots[pairs]
    return roots


def _deal_components(
    ends: dict[ir.Node, Indices], roots: Indices, ranks: int
) -> dict[ir.Node, Mask]:
    """Deals those of each size apart, so that a rank gets its share of heads and of columns."""
    sizes, owners = np.bincount(roots), np.full(len(roots), -1)
    for components in ends.values():
        in_order = components[np.sort(np.unique(components, return_index=True)[1])]
        new = in_order[owners[in_order] < 0]
        for size in np.unique(sizes[new]):
            alike = new[sizes[new] == size]
            owners[alike] = _owners(len(alike), ranks)
    return {node: owners[x] == np.arange(ranks)[:, None] for node, x in ends.items()}
