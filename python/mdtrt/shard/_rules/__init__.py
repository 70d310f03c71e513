"""For each operator, the ways to run it when one of its operands is split or a partial sum."""

from collections.abc import Iterator

import onnx_ir as ir

from mdtrt.shard._operators import kind
from mdtrt.shard._placement import PARTIAL, Divided, Placement, Strategy, operands
from mdtrt.shard._rules import (  # noqa: F401  Importing them registers their rules.
    _attention,
    _axes,
    _gemms,
    _lookup,
    _pieces,
    _quantise,
    _reshape,
)
from mdtrt.shard._rules._linear import keep_partial
from mdtrt.shard._rules._links import LINKS, RULES, Link
from mdtrt.shard._source import Source


class Rules:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._links: dict[ir.Node, list[Link]] = {}

    def follow(self, node: ir.Node, position: int, placement: Placement) -> Iterator[Strategy]:
        """The strategies in which the operand at `position` has this placement, or one like it."""
        source, operator = self._source, kind(node)
        if not all(x is None or not x.name or source.has_shape(x) for x in operands(node)):
            return
        if placement is PARTIAL:
            yield from keep_partial(node, source, position)
        elif isinstance(placement, Divided):
            if node not in self._links:
                self._links[node] = list(LINKS[operator](node, source)) if operator in LINKS else []
            for link in self._links[node]:
                yield from link.follow(node, source, position, placement)
            if operator in RULES:
                yield from RULES[operator](node, source, position, placement)


def has_rule(node: ir.Node) -> bool:
    return kind(node) in LINKS or kind(node) in RULES
