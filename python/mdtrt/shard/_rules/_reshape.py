"""Reshapes. They keep the flat index, so a split follows the digits of that index.

An axis, or a factor of one, is the digit `index // low % (high / low)` of the flat index. Where
the digits of two axes overlap, splitting one by the shared digit splits the other.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from mdtrt.shard._lengths import Length, product
from mdtrt.shard._operators import RESHAPES, attribute, kind
from mdtrt.shard._placement import Divided, Split, Strategy, Tokens, UnitMap, runs, strategy
from mdtrt.shard._rules._links import rule
from mdtrt.shard._site import Site
from mdtrt.shard._source import Dims, Source


@dataclasses.dataclass(frozen=True)
class _Match:
    """The placement on the far side, and the maps of the near and the far side to shared units."""

    placement: Divided
    units: int = 0
    maps: tuple[UnitMap | None, UnitMap | None] = (None, None)


@rule(*RESHAPES)
def _reshape(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    result = len(node.inputs)
    # With no axes named, Squeeze would also drop a rank's single head.
    if position not in (0, result) or (kind(node) == "Squeeze" and _squeezes_all(node)):
        return
    before, after = source.dims(node.inputs[0]), source.dims(node.outputs[0])
    near, far, other = (before, after, result) if position == 0 else (after, before, 0)
    for match in _matches(near, far, at):
        placements = {position: at, other: match.placement}
        maps = {i: x for i, x in zip((position, other), match.maps, strict=True) if x is not None}
        if kind(node) != "Reshape":
            yield strategy(node, placements, match.units, maps)
        elif not _may_copy_wrongly(node, source, placements[0].axis, placements[result].axis):
            yield strategy(node, placements, match.units, maps, write=_write)


def _squeezes_all(node: ir.Node) -> bool:
    return not attribute(node, "axes") and all(x is None for x in node.inputs[1:])


def _may_copy_wrongly(node: ir.Node, source: Source, old: int, new: int) -> bool:
    """A 0 in the target copies the input's length, which on a split axis is the rank's own."""
    before, after = source.dims(node.inputs[0]), source.dims(node.outputs[0])
    target = source.expressions(node.inputs[1])
    return old != new and any(
        before[axis] == after[axis]
        and after[axis].fixed is None
        and (not target or target[axis] == 0)
        for axis in (old, new)
        if axis < min(len(before), len(after))
    )


@functools.lru_cache(maxsize=1024)
def _matches(near: Dims, far: Dims, at: Divided) -> list[_Match]:
    if any(dim.count <= 0 or not dim.is_integer for dim in (*near, *far)):
        return []
    low = product(near[at.axis + 1 :]) * at.inner
    found = []
    for axis, dim in enumerate(far):
        # Lengths that cannot be told may lie on either side of the axis, so count from both ends.
        for stride in (product(far[axis + 1 :]), product(near) / product(far[: axis + 1])):
            if stride.is_integer and (match := _overlap(at, low, axis, dim, stride)):
                found.append(match)
                break
    return found


def _overlap(at: Divided, low: Length, axis: int, dim: Length, stride: Length) -> _Match | None:
    if isinstance(at, Tokens):
        tokens = Tokens(axis, at.parts, low / stride)
        return _Match(tokens) if tokens.inner.is_integer and tokens.fits(dim) else None
    shared_low, shared_high = low.lcm(stride), (low * at.span).gcd(stride * dim)
    units, near_step = (shared_high / shared_low).fixed, (shared_low / low).fixed
    if not units or units == 1 or not near_step:
        return None
    inner = shared_low / stride
    split = Split(axis, int(dim.count), inner.dynamic_part)
    near, far = (
        None if count == units else runs(count, step, units)
        for count, step in ((at.count, near_step), (split.count, int(inner.count)))
    )
    return _Match(split, units, (near, far))


def _write(site: Site) -> Sequence[ir.Value | None]:
    (x, target), build, dims = site.inputs, site.build, site.dims(2)
    old, new = site.axis(0), site.axis(2)
    target = build.replace(target, len(dims), new, site.local_size(2, build.entry(target, new)))
    if old != new and old < len(dims) and (fixed := dims[old].fixed):
        target = build.replace(target, len(dims), old, fixed)
    return site.copy([x, target])
