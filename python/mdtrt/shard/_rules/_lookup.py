"""Reading and writing by index: an embedding's lookup, or fixed pieces of an axis."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._operators import attribute
from mdtrt.shard._placement import Divided, Split, Strategy, strategy
from mdtrt.shard._rules._links import Link, by_label, links, rank, rule
from mdtrt.shard._site import Site
from mdtrt.shard._source import Source


@links("Gather")
def _gather(node: ir.Node, source: Source) -> Iterator[Link]:
    table = list(range(rank(source, node.inputs[0])))
    indices = [-1 - axis for axis in range(rank(source, node.inputs[1]))]
    axis = attribute(node, "axis", 0) % len(table)
    result = [*table[:axis], *indices, *table[axis + 1 :]]
    yield from by_label(node, source, {0: table, 1: indices, 2: result})
    if axis == 0 and node.inputs[0] in source.constants:
        yield Link({0: 0}, [2], _write_own_rows)


def _write_own_rows(site: Site) -> Sequence[ir.Value | None]:
    """Looks up the rows that this rank has, and gives zeros for the others."""
    (table, indices), own, build = site.inputs, site.indices(0), site.build
    # Tables, unlike arithmetic, treat negative and wrong indices just as the original does.
    row, is_own = np.zeros(site.units, np.int32), np.zeros(site.units, bool)
    row[own], is_own[own] = np.arange(len(own)), True
    rows = build.op("Gather", table, build.op("Gather", row, indices))
    keep = build.op("Gather", is_own.reshape(-1, *[1] * (len(site.dims(0)) - 1)), indices)
    return [build.op("Where", keep, rows, np.zeros((), site.node.outputs[0].dtype.numpy()))]


@rule("Gather")
def _fixed(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    dims, chosen = source.dims(node.inputs[0]), source.integers(node.inputs[1])
    is_along = position == 0 and at.axis == attribute(node, "axis", 0) % len(dims)
    if is_along and chosen and isinstance(at, Split) and dims[at.axis].fixed:
        wanted = np.array(chosen, np.int64).reshape(list(node.inputs[1].shape)) % at.count

        def write(site: Site) -> Sequence[ir.Value | None]:
            local = np.asarray(np.searchsorted(site.indices(0), wanted), np.int64)
            return site.copy([site.inputs[0], site.build.constant(local)])

        yield strategy(node, {0: at}, at.count, common=np.unique(wanted), write=write)


@links("GatherND", "ScatterND")
def _slabs(node: ir.Node, source: Source) -> list[Link]:
    """The indices name the first axes, and leave the last ones alone."""
    depth = source.dims(node.inputs[1])[-1].fixed
    if depth is None:
        return []
    last = range(depth + attribute(node, "batch_dims", 0), rank(source, node.inputs[0]))
    return by_label(node, source, dict.fromkeys({*range(len(node.inputs) + 1)} - {1}, last))


@links("GatherElements", "ScatterElements")
def _elements(node: ir.Node, source: Source) -> Iterator[Link]:
    shapes = [source.dims(x) for x in node.inputs]
    for axis, dim in enumerate(shapes[0]):
        is_beside = axis != attribute(node, "axis", 0) % len(shapes[0])
        if is_beside and all(dims[axis] == dim for dims in shapes):
            yield Link(dict.fromkeys(range(len(shapes) + 1), axis))
