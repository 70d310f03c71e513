"""Concat, Split and Slice, which pack and unpack the very axis that is split."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import sympy

from mdtrt.shard._inference import position as bound_position
from mdtrt.shard._lengths import ONE, Length, length, total
from mdtrt.shard._operators import attribute, kind, optional_input
from mdtrt.shard._placement import (
    Divided,
    Indices,
    Placement,
    Split,
    Strategy,
    Tokens,
    UnitMap,
    Write,
    operands,
    strategy,
)
from mdtrt.shard._rules._links import Link, except_for, links, rank, rule
from mdtrt.shard._site import Site
from mdtrt.shard._source import Source

_TO_THE_END = 2**31 - 1


@links("Concat", "Split")
def _beside_the_axis(node: ir.Node, source: Source) -> list[Link]:
    inputs = range(len(node.inputs)) if kind(node) == "Concat" else [0]
    return except_for(node, source, [attribute(node, "axis", 0)], inputs)


@rule("Concat", "Split")
def _along_the_axis(
    node: ir.Node, source: Source, position: int, at: Divided
) -> Iterator[Strategy]:
    axis, values = attribute(node, "axis", 0) % rank(source, node.outputs[0]), operands(node)
    first, joins = len(node.inputs), kind(node) == "Concat"
    joined, pieces = (first, range(first)) if joins else (0, range(first, len(values)))
    if at.axis != axis or position not in (joined, *pieces):
        return
    dims = {index: source.dims(values[index])[axis] for index in (joined, *pieces)}
    if dims[position] != at.span:
        return
    if isinstance(at, Tokens):
        parts = {index: at.parts if index == position else (dims[index],) for index in pieces}
        if position == joined:
            parts = _parts_of_pieces(at.parts, {index: dims[index] for index in pieces}) or parts
        if total(dims[index] for index in pieces) == dims[joined]:
            parts[joined] = tuple(part for index in pieces for part in parts[index])
            placements = {index: Tokens(axis, parts[index]) for index in dims}
            if all(placements[index].fits(dims[index]) for index in dims):
                yield strategy(node, placements, write=None if joins else _write_token_pieces)
        return
    counts = {index: dim.fixed or 0 for index, dim in dims.items()}
    if not all(counts.values()):
        return
    starts = itertools.accumulate((counts[index] for index in pieces), initial=0)
    spans = {i: np.arange(n, n + counts[i]) for i, n in zip(pieces, starts, strict=False)}
    if all(count > 1 for count in counts.values()):
        maps = {index: UnitMap(span) for index, span in spans.items()}
        split = {index: Split(axis, count) for index, count in counts.items()}
        write = _write_concat if joins else _write_pieces(spans)
        yield strategy(node, split, counts[joined], maps, write=write)
    if not joins:
        yield from _with_small_pieces_whole(node, Split(axis, counts[0]), spans)


def _parts_of_pieces(
    parts: Sequence[Length], pieces: dict[int, Length]
) -> dict[int, tuple[Length, ...]]:
    """Deals the parts out to the pieces, if the pieces end where parts do."""
    dealt, rest = {}, tuple(parts)
    for index, dim in pieces.items():
        count = next((n for n in range(1, len(rest) + 1) if total(rest[:n]) == dim), 0)
        if not count:
            return {}
        dealt[index], rest = rest[:count], rest[count:]
    return dealt


def _with_small_pieces_whole(
    node: ir.Node, at: Split, spans: dict[int, Indices]
) -> Iterator[Strategy]:
    largest = max(map(len, spans.values()))
    small = [span for span in spans.values() if len(span) < largest]
    if small and largest > 1:
        maps = {index: UnitMap(span) for index, span in spans.items() if len(span) == largest}
        split = {0: at} | {index: Split(at.axis, largest) for index in maps}
        common, write = np.concatenate(small), _write_pieces(spans)
        yield strategy(node, split, at.count, maps, common=common, write=write)


def _write_concat(site: Site) -> Sequence[ir.Value | None]:
    return site.copy([x for x in site.inputs if x is not None])


def _write_pieces(spans: dict[int, Indices]) -> Write:
    def write(site: Site) -> Sequence[ir.Value | None]:
        held = site.indices(0)
        return [
            site.build.take(site.inputs[0], site.axis(0), np.flatnonzero(np.isin(held, span)))
            for span in spans.values()
        ]

    return write


def _write_token_pieces(site: Site) -> Sequence[ir.Value | None]:
    build, results = site.build, []
    start = build.add(0, 0)
    for index in range(len(site.node.inputs), len(operands(site.node))):
        end = build.add(start, site.count(index))
        results.append(build.slice(site.inputs[0], site.axis(0), start, end))
        start = end
    return results


def _sliced_axes(node: ir.Node, source: Source) -> list[int] | None:
    count, named = node.inputs[1].shape[0], optional_input(node, 3)
    if not isinstance(count, int):
        return None
    axes = list(range(count)) if named is None else source.integers(named)
    return axes and [axis % rank(source, node.inputs[0]) for axis in axes]


@links("Slice")
def _beside_the_slice(node: ir.Node, source: Source) -> list[Link]:
    axes = _sliced_axes(node, source)
    return [] if axes is None else except_for(node, source, axes)


@rule("Slice")
def _slice(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    axes, result = _sliced_axes(node, source) or [], len(node.inputs)
    if at.axis not in axes or position not in (0, result):
        return
    starts, ends = (source.expressions(x) for x in node.inputs[1:3])
    given = optional_input(node, 4)
    steps = [1] * len(axes) if given is None else source.integers(given)
    entry, dim = axes.index(at.axis), source.dims(node.inputs[0])[at.axis]
    if not starts or not ends or not steps or steps[entry] < 1:
        return
    if len(axes) > 1 and node.inputs[1].dtype != ir.DataType.INT64:
        return
    start, end, step = starts[entry], ends[entry], steps[entry]
    if step == 1 and start == 0 and bound_position(end, dim.expression) == dim.expression:
        both: dict[int, Placement] = {0: at, result: at}
        units = at.count if isinstance(at, Split) else 0
        yield strategy(node, both, units, write=lambda site: _finish(site, axes, site.inputs[0]))
    elif isinstance(at, Tokens):
        if position == 0 and step == 1 and dim == at.span:
            yield from _slice_tokens(node, source, at, axes, (start, end))
    elif dim.fixed and start.is_Integer and end.is_Integer:
        yield from _slice_indices(node, Split(at.axis, dim.fixed), axes, slice(start, end, step))


def _slice_indices(node: ir.Node, at: Split, axes: list[int], bounds: slice) -> Iterator[Strategy]:
    def write(site: Site) -> Sequence[ir.Value | None]:
        return _finish(site, axes, site.inputs[0])  # Which arrives with only what the slice keeps.

    chosen = np.arange(at.count, dtype=np.int64)[bounds]
    if len(chosen) > 1:
        units = np.full(at.count, -1)
        units[chosen] = np.arange(len(chosen))
        both = {0: at, len(node.inputs): Split(at.axis, len(chosen))}
        yield strategy(node, both, len(chosen), {0: UnitMap(units)}, write=write)
    if 0 < len(chosen) <= at.count / 2:
        yield strategy(node, {0: at}, at.count, common=chosen, write=write)


def _slice_tokens(
    node: ir.Node, source: Source, at: Tokens, axes: list[int], bounds: Sequence[sympy.Expr]
) -> Iterator[Strategy]:
    edges = list(itertools.accumulate((x.expression for x in at.parts), initial=sympy.Integer(0)))
    start, end = (bound_position(bound, edges[-1]) for bound in bounds)
    if start is None or end is None or not (end - start).is_positive:
        return
    if start not in edges or end not in edges:  # Offer parts that do end there.
        parts = [x for x in (start, end - start, edges[-1] - end) if x != 0]
        if len(at.parts) == 1 and all(x.is_positive for x in parts):
            finer = Tokens(at.axis, tuple(map(length, parts)))
            yield from _slice_tokens(node, source, finer, axes, bounds)
        return
    before = at.parts[: edges.index(start)]
    kept = Tokens(at.axis, at.parts[len(before) : edges.index(end)])

    def write(site: Site) -> Sequence[ir.Value | None]:
        first = site.tokens_per_rank(before)
        last = site.build.add(first, site.tokens_per_rank(kept.parts))
        return _finish(site, axes, site.build.slice(site.inputs[0], at.axis, first, last))

    if kept.span != ONE and kept.span == source.dims(node.outputs[0])[at.axis]:
        yield strategy(node, {0: at, len(node.inputs): kept}, write=write)


def _finish(site: Site, axes: list[int], x: ir.Value | None) -> Sequence[ir.Value | None]:
    """Slices the axes other than the split one."""
    if len(axes) == 1:
        return [x]
    inputs = [x, *site.inputs[1:]]
    for index, neutral in ((1, 0), (2, _TO_THE_END), (4, 1)):
        if index < len(inputs) and inputs[index] is not None:
            entry = axes.index(site.axis(0))
            inputs[index] = site.build.replace(inputs[index], len(axes), entry, neutral)
    return site.copy(inputs)
