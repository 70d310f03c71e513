"""Where a rank's share of a split axis lies, in lengths and indices that may be dynamic."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._builder import Builder, Integers, is_run
from mdtrt.shard._lengths import Length
from mdtrt.shard._placement import Divided, Indices, Placement, Split, Tokens, outer
from mdtrt.shard._source import Source


@dataclasses.dataclass(frozen=True)
class Local:
    """What one rank has of `original`. For a `Split`, it has `indices`."""

    original: ir.Value
    value: ir.Value
    placement: Placement
    indices: Indices = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))


class Layout:
    def __init__(
        self, source: Source, build: Builder, ranks: int, made: Mapping[ir.Value, Local]
    ) -> None:
        self._source, self._build, self._ranks, self._made = source, build, ranks, made
        self._lengths: dict[Length, Integers] = {}

    def length(self, dim: Length) -> Integers:
        """A length in the original model."""
        if dim.fixed is not None:
            return dim.fixed
        if dim not in self._lengths:
            source, build = self._source, self._build
            origin = source.origins.get(dim)
            if origin and origin.order == source.known_after(dim):
                self._lengths[dim] = self.whole_size(self._made[origin.value], origin.axis)
            else:
                terms = (map(self.length, term) for term in source.terms(dim) or ())
                products = (functools.reduce(build.multiply, term) for term in terms)
                self._lengths[dim] = functools.reduce(build.add, products)
        return self._lengths[dim]

    def whole_size(self, local: Local, axis: int) -> Integers:
        """The length that an axis has in the original model."""
        at, build, dim = local.placement, self._build, self._source.dims(local.original)[axis]
        if dim.fixed is not None:
            return dim.fixed
        if not isinstance(at, Divided) or at.axis != axis:
            return build.size(local.value, axis)
        before = self.outer(local.original, local.value, at, self.count(at, local.indices))
        return build.multiply(build.multiply(before, self.span(at)), self.length(at.inner))

    def span(self, at: Divided) -> Integers:
        if isinstance(at, Split):
            return at.count
        return functools.reduce(self._build.add, map(self.length, at.parts))

    def count(self, at: Divided, indices: Indices) -> Integers:
        """How much of the span this rank has."""
        return len(indices) if isinstance(at, Split) else self.tokens_per_rank(at.parts)

    def tokens_per_rank(self, parts: Sequence[Length]) -> Integers:
        none: Integers = 0
        return functools.reduce(self._build.add, map(self._run, parts), none)

    def outer(self, original: ir.Value, x: ir.Value, at: Divided, count: Integers) -> Integers:
        """The factor before the split one, of which `x` has `count`."""
        build, fixed = self._build, outer(at, self._source.dims(original)[at.axis]).fixed
        if fixed is not None:
            return fixed
        return build.divide(build.size(x, at.axis), build.multiply(count, self.length(at.inner)))

    def tokens_of(self, at: Tokens, rank: int) -> Integers:
        """The rank's tokens, with the last of a part again where it has no more."""
        build, lists = self._build, []
        start: Integers = 0
        for part in at.parts:
            size, run = self.length(part), self._run(part)
            own = build.add(build.arange(run), build.multiply(rank, run))
            lists.append(build.add(build.minimum(own, build.subtract(size, 1)), start))
            start = build.add(start, size)
        return build.join(lists)

    def places_of_tokens(self, at: Tokens, stride: Integers) -> Integers:
        """Where each token is when the ranks' shares lie `stride` apart."""
        build, lists = self._build, []
        start: Integers = 0
        for part in at.parts:
            tokens, run = build.arange(self.length(part)), self._run(part)
            # An empty part has no tokens to divide, but a divisor of 0 would still be refused.
            owners = build.divide(tokens, build.add(run, build.subtract(1, build.minimum(run, 1))))
            gaps = build.multiply(owners, build.subtract(stride, run))
            lists.append(build.add(build.add(tokens, gaps), start))
            start = build.add(start, run)
        return build.join(lists)

    def spread(self, at: Divided, chosen: Integers, before: Integers, period: Integers) -> Integers:
        """Indices into a factor, as indices into an axis that is [before, period, inner]."""
        build, inner = self._build, self.length(at.inner)
        if not _is_one(before):
            chosen = build.sums_of_pairs(build.multiply(build.arange(before), period), chosen)
        if not _is_one(inner):
            chosen = build.sums_of_pairs(build.multiply(chosen, inner), build.arange(inner))
        return chosen

    def pick(
        self, x: ir.Value, at: Divided, chosen: Integers, before: Integers, period: Integers
    ) -> ir.Value:
        if _is_one(before) and isinstance(chosen, np.ndarray) and is_run(chosen):
            return self.run_of(x, at, int(chosen[0]), int(chosen[-1]) + 1)
        return self._build.take(x, at.axis, self.spread(at, chosen, before, period))

    def run_of(self, x: ir.Value, at: Divided, start: Integers, end: Integers) -> ir.Value:
        bounds = (self._build.multiply(bound, self.length(at.inner)) for bound in (start, end))
        return self._build.slice(x, at.axis, *bounds)

    def _run(self, part: Length) -> Integers:
        return self._build.divide(self._build.add(self.length(part), self._ranks - 1), self._ranks)


def _is_one(x: Integers) -> bool:
    return isinstance(x, int) and x == 1
