"""Which nodes TensorRT's builder is sure to keep."""

from collections.abc import Iterable

import onnx_ir as ir

from mdtrt.onnx._graphs import is_op, subgraphs

# The inputs whose values count. The builder knows shapes and types without running anything.
_VALUE_INPUTS = {
    "CastLike": 1,
    "EyeLike": 0,
    "RandomNormalLike": 0,
    "RandomUniformLike": 0,
    "Shape": 0,
    "Size": 0,
}


def needed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose values the outputs of a sorted graph need. In doubt, one is left out."""
    needed: set[ir.Node] = set()
    _trace(graph, graph.outputs, needed)
    return needed


def _trace(graph: ir.Graph, outputs: Iterable[ir.Value], needed: set[ir.Node]) -> set[ir.Value]:
    live = set(outputs)
    for node in reversed(graph):
        if live.isdisjoint(node.outputs):
            continue
        needed.add(node)
        places = [place for place, value in enumerate(node.outputs) if value in live]
        if is_op(node, "If", "Loop", "Scan") and (bodies := subgraphs(node)):
            skip = is_op(node, "Loop")  # Its body gives the condition first.
            results = [[it for p in places for it in b.outputs[skip + p :][:1]] for b in bodies]
            # The builder may know the condition, so only what both branches read counts.
            inside = set.intersection(*map(_trace, bodies, results, [needed] * len(bodies)))
            passed = zip(node.inputs, bodies[0].inputs, strict=False)
            live |= inside | {outer for outer, inner in passed if inner in inside}
            if is_op(node, "If"):
                live.update(node.inputs)
        else:
            live.update(node.inputs[: None if node.domain else _VALUE_INPUTS.get(node.op_type)])
    return live
