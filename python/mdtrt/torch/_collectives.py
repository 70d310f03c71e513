"""Replaces torch's functional collectives, and Torch-TensorRT's, with ours."""

import logging
import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from mdtrt._error import Error
from mdtrt.torch._equivalents import THEIRS, equivalent
from mdtrt.torch._graph import arguments, erase_unread, insert, is_call, op_name
from mdtrt.torch._ops import OPS

_log = logging.getLogger("mdtrt")

WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::wait_tensors")
_LOCAL = (*WAITS, "_c10d_functional::_wrap_tensor_autograd")
_FAMILIES = ("_c10d_functional", "c10d", "symm_mem::", "tensorrt::fused_nccl")


def is_theirs(node: Node) -> bool:
    name = op_name(node)
    return name in THEIRS or (name.startswith(_FAMILIES) and name not in _LOCAL)


def communicates(node: Node) -> bool:
    """Whether `node` is a collective of anyone's, or calls a subgraph that holds one."""
    if node.target in OPS or is_theirs(node):
        return True
    root = node.graph.owning_module
    names = [source.target for source in node.all_input_nodes if source.op == "get_attr"]
    held = [operator.attrgetter(name)(root) for name in names] if not op_name(node) else []
    bodies = (it.graph for it in held if isinstance(it, GraphModule))
    return any(communicates(inner) for body in bodies for inner in body.nodes)


def replace_collectives(graph: Graph, *, trusts_splits: bool) -> None:
    added: set[Node] = set()
    for node in filter(is_theirs, list(graph.nodes)):
        try:
            results = _replace(node, trusts_splits)
        except Error as reason:
            _log.info("%s stays with torch: %s", node.name, reason)
        else:
            added.update(results)
            _log.info("%s (%s) becomes mdtrt's", node.name, op_name(node))
    _drop_waits(graph, added)


def _replace(node: Node, trusts_splits: bool) -> list[Node]:
    if op_name(node) not in THEIRS:
        raise Error(f"no plugin stands for {op_name(node)}")
    ours = equivalent(op_name(node), arguments(node), trusts_splits=trusts_splits)
    tensors = arguments(node)[0]
    is_list = isinstance(tensors, list | tuple)
    if is_list and not _is_unpacked(node):
        raise Error("its list of results is used whole")

    results: list[Node] = []
    try:
        for x in tensors if is_list else [tensors]:
            results.append(insert(node, ours.op, x, **ours.fields))
    except Error:
        erase_unread(results)
        raise
    _substitute(node, results if is_list else results[0])
    return results


def _drop_waits(graph: Graph, added: set[Node]) -> None:
    """Our results are ready in the order of the stream."""
    for node in list(graph.nodes):
        is_wait = is_call(node, WAITS[0]) or (is_call(node, WAITS[1]) and _is_unpacked(node))
        if is_wait and added.issuperset(node.all_input_nodes):
            _substitute(node, arguments(node)[0])


def _is_unpacked(node: Node) -> bool:
    return all(user.target is operator.getitem for user in node.users)


def _substitute(node: Node, results: Any) -> None:
    """Erases `node`. Its readers get `results`: a node, or a list of them if it is unpacked."""
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    else:
        for item in list(node.users):
            _substitute(item, results[item.args[1]])
    node.graph.erase_node(node)
