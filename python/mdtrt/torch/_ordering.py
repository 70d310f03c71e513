"""Ties a graph's collectives together for Torch-TensorRT.

Its partitioner follows only data, and it deletes any node that nothing reads.
"""

import operator
from typing import Any

import torch
from torch.fx import CodeGen, Graph, Node

from mdtrt.torch._collectives import WAITS, communicates
from mdtrt.torch._graph import FLOATS, between, insert, is_call, is_tensor, op_name, value
from mdtrt.torch._internals import codegen_of
from mdtrt.torch._ops import OPS

_EXTRA = "mdtrt_extra_result"
_ENGINE_TYPES = (*FLOATS, torch.int32, torch.int64)


def _order_after(x: torch.Tensor, after: torch.Tensor, in_torch: bool) -> torch.Tensor:
    """A copy of `x` that exists only once `after` does. With `in_torch`, no engine takes it."""
    return x.clone()


torch.library.custom_op("mdtrt::order_after", _order_after, mutates_args=()).register_fake(
    _order_after
)
ORDER_AFTER = torch.ops.mdtrt.order_after.default


def tie_collectives(graph: Graph) -> None:
    """Makes each collective need the one before it, and the graph's results need the last."""
    steps = list(filter(communicates, graph.nodes))
    if not any(step.target in OPS for step in steps):
        return
    output = graph.output_node()
    for earlier, later in zip(steps, [*steps[1:], output], strict=True):
        if _needs(later, earlier):
            continue
        after = _result(earlier, later)
        tensors = [x for x in later.all_input_nodes if is_tensor(x)]
        if later is output:  # An input or a constant that is handed on must stay what it is.
            tensors = [x for x in tensors if x.op == "call_function"]
        x = min(tensors, key=lambda x: value(x).dtype not in _ENGINE_TYPES, default=None)
        is_recv = is_call(later, "mdtrt::recv")
        types = {value(x or after).dtype, value(after).dtype}
        fits = (x or is_recv) and earlier.target in OPS and types <= {*_ENGINE_TYPES}
        tie = insert(later, ORDER_AFTER, x or after, after, not fits)
        if x:
            later.replace_input_with(x, tie)
        elif is_recv:  # With no input so far, it reads nothing of `like`.
            later.args = (tie,)
            later.kwargs = {k: v for k, v in later.kwargs.items() if k not in ("like", "device")}
        else:
            output.args, output.meta[_EXTRA] = ((*output.args[0], tie),), codegen_of(graph)
            graph.set_codegen(CodeGen())  # An exported program's own counts the results.


def take_back_extra_result(graph: Graph) -> None:
    """A graph with no result of its own returns its last tie, until no more nodes are deleted."""
    output = graph.output_node()
    if codegen := output.meta.pop(_EXTRA, None):
        graph.set_codegen(codegen)
        *results, tie = output.args[0]
        with graph.inserting_before(output):
            graph.call_function(_keep, (tie,))
        output.args = (tuple(results),)


def _keep(_: torch.Tensor) -> None:
    """A reader that the partitioner does not delete."""


torch.fx.node.has_side_effect(_keep)


def _needs(later: Node, earlier: Node) -> bool:
    reached = {earlier}
    for node in between(earlier, later):
        if not reached.isdisjoint(node.all_input_nodes) and not _reads_only_shapes(node):
            reached.add(node)
    return not reached.isdisjoint(later.all_input_nodes)


def _reads_only_shapes(node: Node) -> bool:
    name = op_name(node).removeprefix("aten::")
    return name.startswith(("sym_", "new_", "_assert")) or name.endswith(("_like", "_as"))


def _result(step: Node, before: Node) -> Node:
    """A tensor that `step` gives."""
    results: Any = value(step)
    if isinstance(results, list | tuple):  # A fused norm's second is never quantised.
        return insert(before, operator.getitem, step, min(1, len(results) - 1))
    waits = (user for user in step.users if is_call(user, *WAITS) and user < before)
    return next(waits, step)
