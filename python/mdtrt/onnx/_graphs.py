"""Walking and editing onnx-ir graphs, with their branches and loops."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from mdtrt._error import Error

_GRAPH = ir.AttributeType.GRAPH


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    options = node.attributes.data.values()  # Several times as fast as through the wrapper.
    return [it.value for it in options if it.type is _GRAPH]


def all_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes in order, each followed by those inside it."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph)


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(inner for node in all_nodes(graph) for inner in subgraphs(node))]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and whatever its branches or body take from outside."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values()}
        values += [value for value in free_values(graph) if value not in own]
    return values


def free_values(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """What the nodes read and do not make."""
    inside = dict.fromkeys(nodes)
    read = dict.fromkeys(value for node in inside for value in reads(node))
    return [value for value in read if value.producer() not in inside]


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether it is a standard node of one of these types."""
    return node is not None and node.op_type in op_types and not node.domain


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    """The second operand of a binary node that reads `value`."""
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def sort_nodes(graph: ir.Graph) -> None:
    """Puts producers before their readers, and otherwise keeps the order."""
    seen: set[ir.Node | None] = {None}
    for node in all_nodes(graph):
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            break
        seen.add(node)
    else:
        return
    try:
        graph.sort()
    except ValueError:
        raise Error("the graph has a cycle; export the model again") from None


def detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def remove_nodes(nodes: Iterable[ir.Node]) -> None:
    """Each removal from a graph looks at all its outputs, so do them together."""
    by_graph: dict[ir.Graph, list[ir.Node]] = {}
    for node in nodes:
        detach(node)
        by_graph.setdefault(node.graph, []).append(node)
    for graph, gone in by_graph.items():
        graph.remove(gone)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, annotations and readers of `old`. See also `replace_outputs`."""
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    for reader, index in old.uses():
        reader.replace_input_with(index, new)


def replace_outputs(graphs: Iterable[ir.Graph], successors: dict[ir.Value, ir.Value]) -> None:
    for graph in graphs:
        for index, value in enumerate(graph.outputs):
            if value in successors:
                graph.outputs[index] = successors[value]


class Names:
    """Gives names that no tensor or node of the graph has."""

    def __init__(self, graph: ir.Graph) -> None:
        self._used: set[str] = set()
        self._counters: dict[str, Iterator[int]] = {}
        for it in all_graphs(graph):
            self._used.update(it.initializers, (value.name for value in it.inputs))
            self._used.update(named.name for node in it for named in (node, *node.outputs))

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._used:
            name = f"{wanted}_{next(self._counters.setdefault(wanted, itertools.count(1)))}"
        self._used.add(name)
        return name
