"""Every strategy worth considering: splits spread from weights or from attention, by the rules."""

import collections
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from mdtrt.shard._layers import Layer
from mdtrt.shard._lengths import ONE
from mdtrt.shard._operators import ELEMENTWISE, RESHAPES, kind
from mdtrt.shard._options import Options
from mdtrt.shard._placement import (
    PARTIAL,
    WHOLE,
    Divided,
    Placement,
    Split,
    Strategy,
    Tokens,
    operands,
    strategy,
)
from mdtrt.shard._rules import Rules
from mdtrt.shard._source import Source

_MOST_PLACEMENTS = 12  # For one tensor. Long chains of joins could otherwise multiply them.
_MOST_IN_COMMON = 1 / 3  # Of an axis, as for one key/value head that is packed with four queries.
_STEPS_FROM_SOFTMAX = 6

Seed = tuple[ir.Value, Placement]


def find_candidates(
    source: Source, layers: Mapping[ir.Node, Layer], options: Options
) -> dict[ir.Node, list[Strategy]]:
    """Each node's strategies, of which the first leaves everything whole."""
    rules, found = Rules(source), {node: [strategy(node, {})] for node in source.nodes}
    seen: dict[ir.Value, set[Placement]] = collections.defaultdict(set)
    queue: collections.deque[Seed] = collections.deque()

    def offer(value: ir.Value | None, placement: Placement) -> None:
        if value is None or placement is WHOLE or placement in seen[value]:
            return
        if fits(source, value, placement) and len(seen[value]) < _MOST_PLACEMENTS:
            seen[value].add(placement)
            queue.append((value, placement))

    by_weights = options.mode == "tensor"
    for seed in _weight_axes(source, layers) if by_weights else attention_axes(source, layers):
        offer(*seed)
    while queue:
        value, placement = queue.popleft()
        places = list(source.readers.get(value, ()))
        if (producer := value.producer()) is not None:
            places.append((producer, len(producer.inputs) + value.index()))
        for node, position in places:
            for new in rules.follow(node, position, placement):
                is_known = any(new.operands == old.operands for old in found[node])
                if is_known or not _is_allowed(node, new, source, layers.get(node), options):
                    continue
                found[node].append(new)
                for index, (x, wanted) in enumerate(zip(operands(node), new.operands, strict=True)):
                    if wanted is not PARTIAL or index >= len(node.inputs):
                        offer(x, wanted)
    return _without_repeating_much(found)


def _without_repeating_much(found: dict[ir.Node, list[Strategy]]) -> dict[ir.Node, list[Strategy]]:
    """Every rank may compute a small piece for itself, but the pieces must not add up."""
    common: dict[Seed, set[int]] = collections.defaultdict(set)
    for node, strategies in found.items():
        for x in strategies:
            if x.common is not None:
                common[node.inputs[0], x.inputs[0]].update(x.common.tolist())

    def is_small(node: ir.Node, x: Strategy) -> bool:
        return len(common[node.inputs[0], x.inputs[0]]) <= x.units * _MOST_IN_COMMON

    return {
        node: [x for x in strategies if x.common is None or is_small(node, x)]
        for node, strategies in found.items()
    }


def fits(source: Source, value: ir.Value, placement: Placement) -> bool:
    if not isinstance(placement, Divided):
        return True
    return source.has_shape(value) and placement.fits(source.dims(value)[placement.axis])


def _is_allowed(
    node: ir.Node, new: Strategy, source: Source, layer: Layer | None, options: Options
) -> bool:
    if new.sums and (new.units < options.ranks or options.mode == "sequence"):
        return False
    splits_weights = layer and layer.weight is not None and new.inputs[layer.weight] is not WHOLE
    if splits_weights and (options.mode == "sequence" or new.units < options.ranks):
        return False
    for x, placement in zip(node.outputs, new.outputs, strict=True):
        if x.name and not fits(source, x, placement):
            return False
    for placement in new.operands:
        if isinstance(placement, Divided):
            needed = (placement.inner, *(placement.parts if isinstance(placement, Tokens) else ()))
            if any(source.known_after(dim) >= source.order[node] for dim in needed):
                return False
    return True


def _weight_axes(source: Source, layers: Mapping[ir.Node, Layer]) -> Iterator[Seed]:
    for node, layer in layers.items():
        if layer.weight is not None:
            weight = node.inputs[layer.weight]
            for axis, dim in enumerate(source.dims(weight)):
                yield weight, Split(axis, int(dim.count))


def attention_axes(source: Source, layers: Mapping[ir.Node, Layer]) -> Iterator[Seed]:
    """The tokens and the heads of every attention."""
    for node in source.nodes:
        if kind(node) == "Attention" and all(map(source.has_shape, node.inputs[:3])):
            for x in (*node.inputs[:3], node.outputs[0]):
                dims = source.dims(x)
                heads = 1 if len(dims) == 4 else 2
                yield x, Tokens(len(dims) - 2, (dims[-2],))
                yield x, Split(heads, int(dims[heads].count))
        elif kind(node) == "Softmax" and source.has_shape(scores := node.inputs[0]):
            dims = source.dims(scores)
            if len(dims) < 2 or not _weighs_values(node.outputs[0], source, layers):
                continue
            for axis in range(len(dims) > 3, len(dims)):  # Not the batch, if it has its own axis.
                if axis >= len(dims) - 2 and dims[axis] != ONE:
                    yield scores, Tokens(axis, (dims[axis],))
                elif axis < len(dims) - 2:
                    yield scores, Split(axis, int(dims[axis].count))


def _weighs_values(result: ir.Value, source: Source, layers: Mapping[ir.Node, Layer]) -> bool:
    """Whether a softmax's result goes on to a GEMM of two activations."""
    values = {result}
    for _ in range(_STEPS_FROM_SOFTMAX):
        readers = {node for x in values for node, _ in source.readers.get(x, ())}
        if any(node in layers and layers[node].weight is None for node in readers):
            return True
        passing = ELEMENTWISE | RESHAPES | {"Transpose", "QuantizeLinear", "DequantizeLinear"}
        values = {node.outputs[0] for node in readers if kind(node) in passing | {"Slice"}}
    return False
