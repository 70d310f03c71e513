"""Lets each sum take over the linear layer that feeds it."""

import logging
from typing import Any

from torch.fx import Graph, Node

from mdtrt.torch._graph import (
    FLOATS,
    VIEWS,
    aliases,
    arguments,
    aten,
    erase_unread,
    insert,
    is_call,
    is_row,
    is_written_between,
    readers,
    same,
    value,
)
from mdtrt.torch._operations import OPERATIONS, Operation
from mdtrt.torch._ops import OPS, call_of, op_of

_log = logging.getLogger("mdtrt")


def fuse_gemms(graph: Graph) -> None:
    for node in list(graph.nodes):
        operation = node.target in OPS and OPERATIONS.get(f"Gemm{OPS[node.target].plugin}")
        is_sum = node.kwargs.get("reduce_op", "sum") == "sum"
        if operation and is_sum and (reason := _fuse(node, operation)):
            _log.info("%s leaves its GEMM to the compiler: %s", node.name, reason)


def _fuse(total: Node, operation: Operation) -> str | None:
    """Gives the reason if it does not."""
    rest = dict(call_of(total).inputs)
    x = rest.pop("x")
    if "gate" in rest or ("weight" in rest and not is_row(rest["weight"])):
        return f"{operation.plugin} takes no gate, and one weight for the whole batch"
    path = _sources(x)
    if not (factors := _factors(path[-1])):
        return "it is not fed by a linear layer of floats with no bias"
    if x in rest.values() or any(len(readers(node)) > 1 for node in path):
        return "the GEMM's result has another reader"
    a, w = factors
    view = next((node for node in path if is_call(node, *VIEWS)), None)
    hidden, depth = value(w).shape
    keeps_rows = value(x).dim() > 0 and same(value(x).shape[-1], hidden)
    if not keeps_rows or (view and not isinstance(depth, int)):
        return "the GEMM's result is reshaped"
    if is_written_between(path[-1], total):
        return "a tensor is written in place after the GEMM"
    if view:
        a = insert(total, aten.reshape.default, a, [*arguments(view)[1][:-1], depth])
    inputs = operation.arguments(rest | {"a": a, "w": w})
    fused = insert(total, op_of(operation), *inputs, **operation.keywords(total.kwargs))
    total.replace_all_uses_with(fused)
    erase_unread([total])
    _log.info("%s and the GEMM %s are fused into %s", total.name, path[-1].name, fused.name)
    return None


def _sources(node: Any) -> list[Node]:
    """`node`, and then each tensor that it only repeats or reshapes."""
    path = list(aliases(node))
    is_view = is_call(path[-1], *VIEWS) and isinstance(arguments(path[-1])[1], list | tuple)
    return path + _sources(path[-1].args[0]) if is_view else path


def _factors(gemm: Node) -> tuple[Node, Node] | None:
    """a and w, if the graph has w as `[H, K]`. Transposing it here would copy it at every call."""
    if is_call(gemm, "linear") and arguments(gemm)[2] is None:
        a, w = arguments(gemm)[:2]
    elif is_call(gemm, "mm", "matmul") and _is_transposition(gemm.args[1]):
        a, transposed = arguments(gemm)[:2]
        w = transposed.args[0]
    else:
        return None
    types = {value(node).dtype for node in (a, w, gemm)}
    is_plain = len(types) == 1 and types <= set(FLOATS)
    return (a, w) if is_plain and value(w).dim() == 2 and value(w).is_contiguous() else None


def _is_transposition(node: Any) -> bool:
    if is_call(node, "permute"):
        return [axis % 2 for axis in node.args[1]] == [1, 0]
    if is_call(node, "transpose"):
        return bool(node.args[1] % 2 != node.args[2] % 2)
    return is_call(node, "t", "numpy_T")
