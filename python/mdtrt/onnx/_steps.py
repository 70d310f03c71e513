"""The nodes on either side of an all-to-all that only rearrange its tensor."""

import dataclasses

import onnx_ir as ir

from mdtrt._layouts import MOST_LINKS, Exchange, Rejoin, Reshape, Step, Transpose, are_equal, ratio
from mdtrt.onnx._editor import Editor
from mdtrt.onnx._graphs import attributes, is_op
from mdtrt.onnx._lengths import UNREADABLE, Lengths, Unknown
from mdtrt.onnx._nodes import field

_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_CUTS = ("Gather", "Slice", "Split")


@dataclasses.dataclass(frozen=True)
class Link:
    step: Step
    source: ir.Value
    result: ir.Value
    nodes: list[ir.Node]


def links_around(graph: Editor, lengths: Lengths, exchange: ir.Node) -> list[Link]:
    """In order, with the exchange's own. Only its next link reads a tensor between two."""
    finder, x = _Finder(graph, lengths, exchange.graph), exchange.inputs[0]
    axes = (field(exchange, name) % len(lengths.shape(x)) for name in ("axis", "concat_axis"))
    step = Exchange(len(field(exchange, "group")), *axes)
    links = [Link(step, x, exchange.outputs[0], [exchange])]
    for _ in range(MOST_LINKS):
        if finder.is_only_reader(links[0]) and (link := finder.link_to(links[0].source)):
            links.insert(0, link)
        if (link := finder.link_from(links[-1].result)) and finder.is_only_reader(link):
            links.append(link)
    return links


def data_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_op(node, "Shape")]


class _Finder:
    def __init__(self, graph: Editor, lengths: Lengths, scope: ir.Graph) -> None:
        self._graph, self._lengths, self._scope = graph, lengths, scope

    def is_only_reader(self, link: Link) -> bool:
        return self._stays_within(link.source, link.nodes)

    def link_from(self, source: ir.Value) -> Link | None:
        value = source
        while readers := data_readers(value):
            if not is_op(readers[0], *_RESHAPES, *_CUTS, "Concat", "Transpose"):
                break
            if (link := self.link_to(value := readers[0].outputs[0])) and link.source is source:
                return link
            if is_op(readers[0], "Concat", "Transpose"):
                break
        return None

    def link_to(self, result: ir.Value) -> Link | None:
        node = result.producer()
        if not is_op(node, *_RESHAPES, "Concat", "Transpose") or node.graph is not self._scope:
            return None
        try:
            rank = len(self._lengths.shape(result))
            if node.op_type == "Concat":
                return self._rejoined(node, rank)
            self._lengths.shape(source := node.inputs[0])
        except UNREADABLE:
            return None
        if node.op_type != "Transpose":
            return Link(Reshape(), source, result, [node])
        order = tuple(attributes(node).get("perm", reversed(range(rank))))
        is_valid = sorted(order) == list(range(rank))
        return Link(Transpose(order), source, result, [node]) if is_valid else None

    def _rejoined(self, concat: ir.Node, rank: int) -> Link | None:
        """A Concat of all the equal pieces of one tensor, in their order."""
        shape, nodes, cuts = self._lengths.shape, [], []
        for index, piece in enumerate(concat.inputs):
            if not are_equal(shape(piece), shape(concat.inputs[0])):
                return None
            while is_op(piece.producer(), *_RESHAPES):
                nodes.append(piece.producer())
                piece = nodes[-1].inputs[0]
            cuts.append(self._cut(piece, index, len(concat.inputs)))
            nodes.append(piece.producer())
        inner = (value for node in nodes for value in node.outputs)
        if len(set(cuts)) != 1 or not all(self._stays_within(x, [*nodes, concat]) for x in inner):
            return None
        (source, axis), concat_axis = cuts[0], attributes(concat)["axis"] % rank
        step = Rejoin(len(concat.inputs), axis, concat_axis)
        return Link(step, source, concat.outputs[0], [*nodes, concat])

    def _cut(self, piece: ir.Value, index: int, count: int) -> tuple[ir.Value, int]:
        """The tensor and the axis of which `piece` is number `index` among `count` equal ones."""
        lengths = self._lengths
        if not is_op(node := piece.producer(), *_CUTS) or node.graph is not self._scope:
            raise Unknown
        whole, axis = lengths.shape(node.inputs[0]), attributes(node).get("axis", 0)
        if node.op_type == "Split":
            fits = (piece.index(), len(node.outputs)) == (index, count)
            fits = fits and ratio(whole[axis], lengths.shape(piece)[axis]) == count
        elif node.op_type == "Gather":
            fits = whole[axis] == count and lengths.numbers(node, 1) == [index]
        else:
            axis, bounds = lengths.bounds(node)
            size, remainder = divmod(int(whole[axis]), count)
            taken = range(int(whole[axis]))[bounds]
            fits = not remainder and taken == range(index * size, (index + 1) * size)
        if not fits:
            raise Unknown
        return node.inputs[0], axis % len(whole)

    def _stays_within(self, value: ir.Value, nodes: list[ir.Node]) -> bool:
        return not self._graph.is_output(value) and {*data_readers(value)} <= {*nodes}
