"""Changing a tensor's placement. Collectives take equal shares, so uneven ones are padded."""

import numpy as np
import onnx_ir as ir

from mdtrt.shard._builder import Builder, Integers
from mdtrt.shard._collectives import Plugins
from mdtrt.shard._dealing import Mask
from mdtrt.shard._layout import Layout, Local
from mdtrt.shard._placement import Divided, Indices, Split, Tokens
from mdtrt.shard._source import Source


class Moves:
    """A mask says what every rank has of a `Split`. `Tokens` need none."""

    def __init__(
        self,
        source: Source,
        build: Builder,
        layout: Layout,
        collectives: Plugins,
        rank: int,
        ranks: int,
    ) -> None:
        self._source, self._build, self._layout = source, build, layout
        self._collectives, self._rank, self._ranks = collectives, rank, ranks

    def share_of(self, original: ir.Value, x: ir.Value, at: Divided, indices: Indices) -> ir.Value:
        """This rank's share of a whole tensor."""
        layout, build = self._layout, self._build
        own = indices if isinstance(at, Split) else layout.tokens_of(at, self._rank)
        if not at.fits(self._source.dims(original)[at.axis]):  # Its length may turn out to be 1.
            last = build.subtract(build.size(x, at.axis), 1)
            return build.take(x, at.axis, build.minimum(own, last))
        span = layout.span(at)
        return layout.pick(x, at, own, layout.outer(original, x, at, span), span)

    def narrow(self, local: Local, indices: Indices) -> ir.Value:
        """Some of the indices that the rank has."""
        at = local.placement
        if not isinstance(at, Split) or len(indices) == len(local.indices):
            return local.value
        return self._reorder(local, at, np.searchsorted(local.indices, indices))

    def gather(self, name: str, local: Local, have: Divided, held: Mask | None) -> ir.Value:
        dimensions = len(self._source.dims(local.original))
        x = self._collectives.gather(name, self._padded(local, held), dimensions, have.axis)
        return self._in_order(x, local, have, held)

    def exchange(self, name: str, local: Local, have: Divided, want: Divided, mask: Mask) -> Local:
        """Trades tokens for heads, or heads for tokens. `mask` is that of the heads."""
        layout, build, original = self._layout, self._build, local.original
        held = mask if isinstance(have, Split) else None
        x, span = self._padded(local, held), layout.span(want)
        before = layout.outer(original, x, want, span)
        if isinstance(want, Tokens):
            shares = [layout.tokens_of(want, rank) for rank in range(self._ranks)]
        else:
            shares = [_pad(np.flatnonzero(row), _width(mask)) for row in mask]
        if not _is_in_order(build.join(shares), before, span):
            wanted = build.join([layout.spread(want, share, before, span) for share in shares])
            x = build.take(x, want.axis, wanted)

        dimensions = len(self._source.dims(original))
        x = self._collectives.exchange(name, x, dimensions, want.axis, have.axis)
        x = self._in_order(x, local, have, held)
        if isinstance(want, Tokens):
            return Local(original, x, want)
        own = np.flatnonzero(mask[self._rank])
        if len(own) < _width(mask):
            x = layout.pick(x, want, np.arange(len(own)), before, _width(mask))
        return Local(original, x, want, own)

    def _padded(self, local: Local, held: Mask | None) -> ir.Value:
        at, count = local.placement, len(local.indices)
        if held is None or not isinstance(at, Split) or count == _width(held):
            return local.value
        return self._reorder(local, at, _pad(np.arange(count), _width(held)))

    def _reorder(self, local: Local, at: Split, places: Indices) -> ir.Value:
        count = len(local.indices)
        before = self._layout.outer(local.original, local.value, at, count)
        return self._layout.pick(local.value, at, places, before, count)

    def _in_order(self, x: ir.Value, local: Local, have: Divided, held: Mask | None) -> ir.Value:
        """The whole axis, from all ranks' padded shares one after another."""
        layout, build = self._layout, self._build
        count = layout.count(have, local.indices)
        before = layout.outer(local.original, local.value, have, count)
        width = count if held is None else _width(held)
        stride = build.multiply(before, width)
        if isinstance(have, Tokens):
            places = layout.places_of_tokens(have, stride)
        else:
            assert held is not None
            owners = held.argmax(axis=0)
            within = held.cumsum(axis=1)[owners, np.arange(have.count)] - 1
            places = build.add(build.multiply(owners, stride), within)
        if _is_in_order(places, before, build.multiply(width, self._ranks)):
            return x
        if (
            isinstance(have, Tokens)
            and len(have.parts) == 1
            and isinstance(before, int)
            and before == 1
        ):
            return layout.run_of(x, have, 0, layout.span(have))  # All the padding is at the end.
        return layout.pick(x, have, places, before, width)


def _width(mask: Mask) -> int:
    return int(mask.sum(axis=1).max())


def _pad(indices: Indices, width: int) -> Indices:
    return np.pad(indices, (0, width - len(indices)), mode="edge")


def _is_in_order(places: Integers, before: Integers, count: Integers) -> bool:
    if isinstance(places, np.ndarray) and isinstance(count, int) and isinstance(before, int):
        return before == 1 and np.array_equal(places, np.arange(count))
    return False
