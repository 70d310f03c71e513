"""Ordering a rank's collectives with tokens, since TensorRT's builder reorders and deletes them."""

import numpy as np
import onnx_ir as ir

from mdtrt._error import Error
from mdtrt.onnx import _graphs
from mdtrt.onnx._fuse import Report
from mdtrt.onnx._graphs import is_op, subgraphs
from mdtrt.onnx._liveness import needed_nodes
from mdtrt.onnx._nodes import DOMAIN, field, layer_name, plugins, results, set_fields

# Names that start so are ours, which lets a second rewrite take the chain apart.
TOKEN = "mdtrt_token"


def chain(model: ir.Model, report: Report) -> None:
    """Chains an unchained model in its nodes' order, and sorts it."""
    graph = model.graph
    builder = _Chain(graph)
    _graphs.sort_nodes(graph)  # A fused node may stand before the producers of its inputs.
    needed = needed_nodes(graph)
    for node in (node for node in plugins(graph) if node not in needed and results(node)):
        report(
            f"{node.name}: no output needs {node.outputs[0].name} on every run, "
            "so the chain keeps it alive"
        )
    is_kept = builder.is_kept(graph, needed)
    token = builder.link(graph, None, wants_token=not is_kept)
    if token is not None and not is_kept:
        token = token if _is_ours(token) else builder.copy(graph, token)
        token.name = builder.output_name
        graph.outputs.append(token)
        report(f"the chain's last token is now the output {token.name}")
    _graphs.sort_nodes(graph)


def unchain(model: ir.Model) -> None:
    """Removes every `after`, and the tokens that nothing else reads. The model must be sorted."""
    graph = model.graph
    helpers: list[ir.Node] = []
    _remove_our_outputs(graph)
    for node in plugins(graph):
        if field(node, "has_after"):
            node.resize_inputs(len(node.inputs) - 1)
            set_fields(node, {"has_after": 0})
    _unlink(graph, helpers)
    _graphs.remove_nodes(helpers)


def _unlink(graph: ir.Graph, helpers: list[ir.Node]) -> None:
    for node in reversed(graph):
        ours = [i for i, it in enumerate(node.outputs) if _is_ours(it) and _is_unread(it)]
        if node.domain == DOMAIN:
            # A Send has no other output, and so keeps its token.
            if field(node, "has_token") and results(node) and _is_unread(node.outputs[-1]):
                node.resize_outputs(len(node.outputs) - 1)
                set_fields(node, {"has_token": 0})
        elif ours and is_op(node, "Constant", "Identity"):
            _graphs.detach(node)
            helpers.append(node)
        elif ours and (is_op(node, "If") or _carries_our_token(node, ours[0])):
            _remove_output(node, ours[0])
            for body in subgraphs(node):
                _remove_our_outputs(body)
                if not is_op(node, "If"):
                    index = ours[0] + 2 * is_op(node, "Loop")
                    body.inputs.pop(index)
                    _set_inputs(node, [*node.inputs[:index], *node.inputs[index + 1 :]])
        for body in subgraphs(node):
            _unlink(body, helpers)


class _Chain:
    def __init__(self, graph: ir.Graph) -> None:
        self._names = _graphs.Names(graph)
        self.output_name = self._names.new(TOKEN)
        self._steps: dict[ir.Graph, list[ir.Node]] = {}  # Collectives, and nodes that hold some.
        self._find_steps(graph)

    def is_kept(self, graph: ir.Graph, needed: set[ir.Node]) -> bool:
        """Whether the real outputs need the last collective, whichever branches are taken."""
        for node in reversed(self._steps[graph]):
            if node.domain == DOMAIN:
                return node in needed
            if not all(self.is_kept(body, needed) for body in subgraphs(node)):
                return False
        return True

    def link(self, graph: ir.Graph, token: ir.Value | None, wants_token: bool) -> ir.Value | None:
        """Chains the graph's collectives after `token`, and gives the last one's if asked."""
        steps = self._steps[graph]
        for node in steps:
            gives_token = wants_token or node is not steps[-1]
            if node.domain == DOMAIN:
                token = self._link_plugin(node, token, gives_token)
            elif is_op(node, "If"):
                token = self._link_branches(node, token, gives_token)
            elif is_op(node, "Loop", "Scan"):
                token = self._link_loop(node, token)
            else:
                raise Error(
                    f"{layer_name(node)}: collectives inside a {node.op_type} cannot be ordered; "
                    "use an If, a Loop or a Scan"
                )
        return token

    def copy(self, graph: ir.Graph, token: ir.Value | None) -> ir.Value:
        graph.append(node := self._helper(token))
        return node.outputs[0]

    def _find_steps(self, graph: ir.Graph) -> bool:
        self._steps[graph] = []
        for node in graph:
            inside = [self._find_steps(body) for body in subgraphs(node)]
            if node.domain == DOMAIN or any(inside):
                self._steps[graph].append(node)
        return bool(self._steps[graph])

    def _link_plugin(self, node: ir.Node, token: ir.Value | None, gives: bool) -> ir.Value | None:
        if token is not None:
            _set_inputs(node, [*node.inputs, token])
            set_fields(node, {"has_after": 1})
        if gives and not field(node, "has_token"):
            self._add_output(node, len(node.outputs))
            set_fields(node, {"has_token": 1})
        return node.outputs[-1] if gives else None

    def _link_branches(self, node: ir.Node, token: ir.Value | None, gives: bool) -> ir.Value | None:
        for branch in subgraphs(node):
            last = self.link(branch, token, gives)
            if gives:
                self._return(branch, last, len(branch.outputs))
        return self._add_output(node, len(node.outputs)) if gives else None

    def _link_loop(self, node: ir.Node, token: ir.Value | None) -> ir.Value:
        """A carried token also orders the iterations, and keeps a collective in its loop."""
        body, is_loop = subgraphs(node)[0], is_op(node, "Loop")
        scanned = 0 if is_loop else _graphs.attributes(node).get("num_scan_inputs")
        if not isinstance(scanned, int) or not 0 <= scanned <= len(body.inputs) - 2 * is_loop:
            raise Error(f"the model is not valid ONNX: {layer_name(node)} does not fit its body")
        index = len(body.inputs) - scanned
        if token is None:
            node.graph.insert_before(node, first := self._helper(None))
            token = first.outputs[0]
        inputs = [*node.inputs, *[None] * (len(body.inputs) - len(node.inputs))]
        _set_inputs(node, [*inputs[:index], token, *inputs[index:]])
        body.inputs.insert(index, carried := self._as_token(ir.Value()))
        self._return(body, self.link(body, carried, wants_token=True), index - is_loop)
        return self._add_output(node, index - 2 * is_loop)

    def _return(self, graph: ir.Graph, token: ir.Value | None, index: int) -> None:
        if token is None or token.graph is not graph or not _is_ours(token):
            token = self.copy(graph, token)
        graph.outputs.insert(index, token)

    def _helper(self, token: ir.Value | None) -> ir.Node:
        outputs = [self._as_token(ir.Value())]
        if token is not None:
            return ir.node("Identity", [token], outputs=outputs, name=outputs[0].name)
        zero = {"value": ir.tensor(np.zeros(1, np.int32))}
        return ir.node("Constant", [], zero, outputs=outputs, name=outputs[0].name)

    def _add_output(self, node: ir.Node, index: int) -> ir.Value:
        count = len(node.outputs)
        node.resize_outputs(max(count, index) + 1)
        for omitted in node.outputs[count:index]:
            omitted.name = self._names.new(f"{layer_name(node)}/unread")
        for place in reversed(range(index, count)):
            _move(node.outputs[place], node.outputs[place + 1])
        return self._as_token(node.outputs[index])

    def _as_token(self, value: ir.Value) -> ir.Value:
        value.name, value.doc_string = self._names.new(TOKEN), None
        value.type, value.shape = ir.TensorType(ir.DataType.INT32), ir.Shape([1])
        value.metadata_props.clear()
        return value


def _is_ours(value: ir.Value) -> bool:
    return bool(value.name.startswith(TOKEN))


def _carries_our_token(node: ir.Node, output: int) -> bool:
    index = output + 2 * is_op(node, "Loop")
    carried = [value for body in subgraphs(node) for value in body.inputs[index:][:1]]
    return is_op(node, "Loop", "Scan") and any(map(_is_ours, carried))


def _is_unread(value: ir.Value) -> bool:
    return not value.is_graph_output() and not value.uses()


def _remove_our_outputs(graph: ir.Graph) -> None:
    for index in reversed(range(len(graph.outputs))):
        if _is_ours(graph.outputs[index]):
            graph.outputs.pop(index)  # With `del`, the value would still think itself an output.


def _set_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:
            node.replace_input_with(index, value)


def _remove_output(node: ir.Node, index: int) -> None:
    for place in range(index, len(node.outputs) - 1):
        _move(node.outputs[place + 1], node.outputs[place])
    node.resize_outputs(len(node.outputs) - 1)


def _move(old: ir.Value, new: ir.Value) -> None:
    _graphs.take_over(old, new)
    if old.is_graph_output():
        _graphs.replace_outputs([old.graph], {old: new})
