"""QuantizeLinear and DequantizeLinear, whose scales are split with their tensor."""

from collections.abc import Iterator

import onnx_ir as ir

from mdtrt.shard._lengths import ONE, product
from mdtrt.shard._operators import attribute, optional_input
from mdtrt.shard._placement import Divided, Split, Strategy, runs, strategy
from mdtrt.shard._rules._links import Link, by_label, except_for, links, rank, rule
from mdtrt.shard._source import Source

_OPERATORS = [
    f"{prefix}{name}"
    for prefix in ("", "com.microsoft.", "trt.TRT_FP8")
    for name in ("QuantizeLinear", "DequantizeLinear")
]


@links(*_OPERATORS)
def _scaled(node: ir.Node, source: Source) -> list[Link]:
    if product(source.dims(node.inputs[1])) == ONE:
        return except_for(node, source, ())
    axes = range(rank(source, node.inputs[0]))
    axis, first = attribute(node, "axis", 1) % len(axes), len(node.inputs)
    if attribute(node, "block_size", 0):
        return except_for(node, source, [axis], range(first))
    return by_label(node, source, {1: [axis], 2: [axis]} | {0: axes, first: axes})


@rule(*_OPERATORS)
def _blocks(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    size, dims = attribute(node, "block_size", 0), source.dims(node.inputs[0])
    if not size or not isinstance(at, Split) or at.axis != attribute(node, "axis", 1) % len(dims):
        return
    count, blocks = dims[at.axis].fixed, source.dims(node.inputs[1])[at.axis].fixed
    if count and blocks and blocks > 1:
        data = [0, len(node.inputs)]
        scales = [1, 2] if optional_input(node, 2) is not None else [1]
        placements = dict.fromkeys(data, Split(at.axis, count))
        placements |= dict.fromkeys(scales, Split(at.axis, blocks))
        yield strategy(node, placements, blocks, dict.fromkeys(data, runs(count, size, blocks)))
