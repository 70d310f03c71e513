"""Operators that work along some axes and leave the others alone."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._lengths import ONE
from mdtrt.shard._operators import ELEMENTWISE, attribute, kind, optional_input
from mdtrt.shard._rules._links import Link, along, by_label, except_for, links, rank
from mdtrt.shard._site import Site
from mdtrt.shard._source import Source

REDUCTIONS = [
    f"Reduce{name}"
    for name in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
]


@links(*ELEMENTWISE)
def _elementwise(node: ir.Node, source: Source) -> list[Link]:
    return except_for(node, source, (), range(len(node.inputs)))


@links("Transpose")
def _transpose(node: ir.Node, source: Source) -> list[Link]:
    axes = range(rank(source, node.inputs[0]))
    return by_label(node, source, {0: axes, 1: attribute(node, "perm", axes[::-1])})


@links("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: ir.Node, source: Source) -> list[Link]:
    if source.opset >= 13:
        return except_for(node, source, [attribute(node, "axis", -1)])
    before = attribute(node, "axis", 1) % rank(source, node.inputs[0])  # The rest is flattened.
    return along(node, source, range(before), [0])


@links("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _norm(node: ir.Node, source: Source) -> list[Link]:
    before = attribute(node, "axis", -1) % rank(source, node.inputs[0])
    return along(node, source, range(before), range(3))


@links("LpNormalization", "TopK")
def _one_axis(node: ir.Node, source: Source) -> list[Link]:
    return except_for(node, source, [attribute(node, "axis", -1)])


@links("CumSum")
def _running_sum(node: ir.Node, source: Source) -> list[Link]:
    axes = source.integers(node.inputs[1])
    return except_for(node, source, axes) if axes else []


@links("Trilu")
def _triangle(node: ir.Node, source: Source) -> list[Link]:
    return except_for(node, source, [-2, -1])


@links("Tile")
def _tile(node: ir.Node, source: Source) -> list[Link]:
    """Repeats of a fixed axis are an outer factor, as when heads are folded into the batch."""
    pairs = enumerate(zip(source.dims(node.inputs[0]), source.dims(node.outputs[0]), strict=True))
    kept = [axis for axis, (old, new) in pairs if old != ONE and (old == new or old.fixed)]
    return along(node, source, kept, [0])


@links("Pad")
def _pad(node: ir.Node, source: Source) -> list[Link]:
    pads, named = source.expressions(node.inputs[1]), optional_input(node, 3)
    axes = range(rank(source, node.inputs[0])) if named is None else source.integers(named)
    if pads is None or axes is None:
        return []
    padded = [axis for n, axis in enumerate(axes) if pads[n] != 0 or pads[n + len(axes)] != 0]
    return except_for(node, source, padded)


@links("TensorScatter")
def _cache_update(node: ir.Node, source: Source) -> list[Link]:
    return except_for(node, source, [0, attribute(node, "axis", -2)], [0, 1])


@links("BatchNormalization", "InstanceNormalization")
def _channel_norm(node: ir.Node, source: Source) -> list[Link]:
    if len(node.outputs) > 1 or attribute(node, "training_mode", 0):
        return []
    first = len(node.inputs)
    return [Link({0: 0, first: 0}), Link({0: 1, first: 1} | dict.fromkeys(range(1, first), 0))]


@links("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _pool(node: ir.Node, source: Source) -> list[Link]:
    return along(node, source, [0, 1], [0]) if len(node.outputs) == 1 else []


@links("Expand")
def _expand(node: ir.Node, source: Source) -> Iterator[Link]:
    for link in except_for(node, source, ()):
        if isinstance(node.inputs[1].shape[0], int):
            yield dataclasses.replace(link, write=_write_expand)


def _write_expand(site: Site) -> Sequence[ir.Value | None]:
    x, target = site.inputs
    count = site.node.inputs[1].shape[0]
    entry = site.axis(2) - len(site.dims(2)) + count
    if entry >= 0:
        is_repeated = not site.is_divided(0)
        size = site.local_size(2, site.build.entry(target, entry)) if is_repeated else 1
        target = site.build.replace(target, count, entry, size)
    return site.copy([x, target])


@links(*REDUCTIONS, "ArgMax", "ArgMin")
def _reduce(node: ir.Node, source: Source) -> Iterator[Link]:
    dims = source.dims(node.inputs[0])
    axes = attribute(node, "axes") or source.integers(optional_input(node, 1))
    if kind(node).startswith("Arg"):
        axes = [attribute(node, "axis", 0)]
    reduced = {axis % len(dims) for axis in axes or range(len(dims))}
    kept = [axis for axis in range(len(dims)) if axis not in reduced]
    first = len(node.inputs)
    for position, axis in enumerate(kept):
        yield Link({0: axis, first: axis if attribute(node, "keepdims", 1) else position})
    if axes and kind(node) in ("ReduceSum", "ReduceSumSquare", "ReduceMean"):
        write = _write_mean if kind(node) == "ReduceMean" else None
        yield from (Link({0: axis}, [first], write) for axis in reduced if dims[axis] != ONE)


def _write_mean(site: Site) -> Sequence[ir.Value | None]:
    (mean,) = site.copy()
    share = np.array(len(site.indices(0)) / site.units, site.node.outputs[0].dtype.numpy())
    return [site.build.op("Mul", mean, share)]
