"""The calls on either side of an all-to-all that only rearrange its tensor."""

import dataclasses
import operator
from typing import Any

import sympy
from torch.fx import Node

from mdtrt._layouts import MOST_LINKS, Exchange, Rejoin, Reshape, Shape, Step, Transpose
from mdtrt.torch._graph import (
    VIEWS,
    arguments,
    copied_from,
    is_call,
    is_tensor,
    readers,
    same,
    value,
)
from mdtrt.torch._internals import expression_of
from mdtrt.torch._ops import call_of

_RESHAPES = (*VIEWS, "contiguous", "expand", "flatten", "squeeze", "unflatten", "unsqueeze")
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unbind")
_JOINS = ("cat", "concat", "stack")


@dataclasses.dataclass(frozen=True)
class Link:
    step: Step
    source: Node
    result: Node
    nodes: list[Node]


def links_around(exchange: Node) -> list[Link]:
    """In order, with the exchange's own. Only its next link reads a tensor between two."""
    call = call_of(exchange)
    fields: dict[str, Any] = call.fields
    x, axis = call.inputs["x"], fields["axis"]
    axes = (it % value(x).dim() for it in (axis, fields.get("concat_axis", axis)))
    links = [Link(Exchange(len(fields["group"]), *axes), x, exchange, [exchange])]
    for _ in range(MOST_LINKS):
        first = links[0]
        if {*_data_readers(first.source)} <= {*first.nodes} and (link := _link_to(first.source)):
            links.insert(0, link)
        last = links[-1].result
        if (link := _link_from(last)) and {*readers(last)} <= {*link.nodes}:
            links.append(link)
    return links


def shape_of(tensor: Node) -> Shape:
    lengths = value(tensor).shape
    return tuple(sympy.Integer(n) if isinstance(n, int) else expression_of(n) for n in lengths)


def _data_readers(node: Node) -> list[Node]:
    """A tensor before the exchange may stay for its lengths alone."""
    return [it for it in readers(node) if not is_call(it, "sym_size", "sym_numel")]


def _link_from(source: Node) -> Link | None:
    node = source
    for _ in range(MOST_LINKS):
        if not (later := readers(node)):
            break
        if (link := _link_to(node := later[0])) and link.source is source:
            return link
    return None


def _link_to(node: Node) -> Link | None:
    if not is_tensor(node):
        return None
    if source := _reshaped_from(node):
        return Link(Reshape(), source, node, [node])
    if is_call(node, *_JOINS):
        return _rejoined(node)
    order = list(range(value(node).dim()))
    if is_call(node, "permute"):
        order = [order[axis] for axis in arguments(node)[1]]
    elif is_call(node, "transpose", "t") and order:
        a, b = arguments(node)[1:] or (0, -1)
        order[a], order[b] = order[b], order[a]
    else:
        return None
    return Link(Transpose(tuple(order)), arguments(node)[0], node, [node])


def _reshaped_from(node: Node) -> Node | None:
    source: Any = node.args[0] if is_call(node, *_RESHAPES) else copied_from(node)
    if not is_tensor(source) or value(source).dtype != value(node).dtype:
        return None
    grows = is_call(node, "expand") and not same(value(source).numel(), value(node).numel())
    return None if grows else source


def _rejoined(join: Node) -> Link | None:
    """A concat of all the equal pieces of one tensor, in their order."""
    pieces, concat_axis = arguments(join)
    nodes, cuts = [], set()
    for index, piece in enumerate(pieces):
        if not is_tensor(piece) or not same(value(piece).shape, value(pieces[0]).shape):
            return None
        while source := _reshaped_from(piece):
            nodes.append(piece)
            piece = source
        cuts.add(_cut(piece, index, len(pieces)))
        nodes += [piece, piece.args[0]] if piece.target is operator.getitem else [piece]
    cut = cuts.pop()
    if cuts or not cut or not all({*readers(node)} <= {*nodes, join} for node in nodes):
        return None
    step = Rejoin(len(pieces), cut[1], concat_axis % value(join).dim())
    return Link(step, cut[0], join, [*nodes, join])


def _cut(piece: Any, index: int, count: int) -> tuple[Node, int] | None:
    """The tensor and the axis of which `piece` is number `index` among `count` equal ones."""
    if piece.target is operator.getitem and is_call(split := piece.args[0], *_SPLITS):
        x, *_, axis = arguments(split)
        size, parts = value(x).shape[axis], value(split)
        fits = (piece.args[1], len(parts)) == (index, count)
        fits = fits and (is_call(split, "unbind") or same(value(piece).shape[axis] * count, size))
    elif is_call(piece, "select"):
        x, axis, place = arguments(piece)
        fits = same(value(x).shape[axis], count) and same(value(place), index)
    elif is_call(piece, "slice"):
        x, axis, start, _, step = arguments(piece)
        size = value(piece).shape[axis]
        fits = same(size * count, value(x).shape[axis]) and same(value(step), 1)
        fits = fits and same(value(start or 0), index * size)
    else:
        return None
    return (x, axis % value(x).dim()) if fits else None
