"""Which part of each weight a rank holds.

All ranks get equal shapes. Where a size does not divide, zeros pad it, and add nothing to any sum.
"""

import dataclasses
import math

import numpy as np

from mdtrt._dtypes import NUMPY_TYPES, Array
from mdtrt._error import Error
from mdtrt.llm._architecture import Architecture
from mdtrt.llm._weights import Weights

_GEMM_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Share:
    """A rank's part of an axis of length `whole`: each span in turn, padded to `span_length`."""

    whole: int
    spans: list[range]
    span_length: int

    def __len__(self) -> int:
        return len(self.spans) * self.span_length


class Shard:
    """One rank's view of a checkpoint."""

    def __init__(
        self, weights: Weights, model: Architecture, dtype: str, rank: int, ranks: int
    ) -> None:
        self.weights = weights
        self.model, self.dtype, self.rank, self.ranks = model, dtype, rank, ranks
        self.mlp = _even_share(model.mlp_width, rank, ranks)
        self.vocabulary = _even_share(model.vocabulary, rank, ranks)
        self.queries, self.keys = _head_shares(model, rank, ranks)
        self.kv_heads = len(self.keys.spans)
        self.queries_per_key = self.queries.span_length // model.head_size

    def vector(self, name: str, share: Share | int) -> Array:
        """A share of a vector, or all of one whose length is given."""
        if isinstance(share, int):
            share = Share(share, [range(share)], share)
        return self._read(name, (share.whole,), 0, share)

    def rows(self, name: str, share: Share) -> Array:
        """A share of the outputs of a matrix that reads the hidden state."""
        return self._read(name, (share.whole, self.model.hidden), 0, share)

    def columns(self, name: str, share: Share) -> Array:
        """A share of the inputs of a matrix that writes the hidden state."""
        return self._read(name, (self.model.hidden, share.whole), 1, share)

    def _read(self, name: str, shape: tuple[int, ...], axis: int, share: Share) -> Array:
        result = np.zeros((*shape[:axis], len(share), *shape[axis + 1 :]), NUMPY_TYPES[self.dtype])
        for slot, span in zip(np.split(result, len(share.spans), axis), share.spans, strict=True):
            if span:
                part = self.weights.read(name, shape, axis, span)
                with np.errstate(over="ignore"):
                    slot[tuple(map(slice, part.shape))] = part
        if not np.isfinite(result).all():
            raise Error(
                f"{name} has values that are not finite in {self.dtype}; "
                "they need a wider --dtype, or the checkpoint is damaged"
            )
        return result


def _even_share(whole: int, rank: int, ranks: int) -> Share:
    length = math.ceil(whole / ranks / _GEMM_ALIGNMENT) * _GEMM_ALIGNMENT
    return Share(whole, [range(whole)[rank * length : (rank + 1) * length]], length)


def _head_shares(model: Architecture, rank: int, ranks: int) -> tuple[Share, Share]:
    """The rank's queries, and its keys and values.

    Ranks are dealt *bundles*: one key/value head with some of the query heads that read it. The
    bundle's size is the one that leaves a rank the fewest heads in all.
    """
    group, size = model.heads // model.kv_heads, model.head_size

    def bundles_per_rank(queries: int) -> int:
        return math.ceil(model.kv_heads * math.ceil(group / queries) / ranks)

    queries = min(range(group, 0, -1), key=lambda count: bundles_per_rank(count) * (count + 1))
    bundles = [
        (
            range((head * group + first) * size, (head + 1) * group * size)[: queries * size],
            range(head * size, (head + 1) * size),
        )
        for head in range(model.kv_heads)
        for first in range(0, group, queries)
    ]
    count = bundles_per_rank(queries)
    mine = bundles[rank * count : (rank + 1) * count]
    mine += [(range(0), range(0))] * (count - len(mine))
    return (
        Share(model.heads * size, [span for span, _ in mine], queries * size),
        Share(model.kv_heads * size, [span for _, span in mine], size),
    )
