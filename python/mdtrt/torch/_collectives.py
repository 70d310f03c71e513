"""Replaces torch's functional collectives, and Torch-TensorRT's, with ours."""

import collections
import logging
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from mdtrt._error import Error
from mdtrt.torch import _groups
from mdtrt.torch._graph import arguments, erase_unread, insert, is_call, is_tensor, same, value

_log = logging.getLogger("mdtrt")

# Our op, and what the arguments between the tensor and the group's name are.
_ALL_REDUCE = ("all_reduce", "reduce_op")
_ALL_GATHER = ("all_gather", "size")
_REDUCE_SCATTER = ("reduce_scatter", "reduce_op", "size")
_ALL_TO_ALL = ("all_to_all", "output_splits", "input_splits")
_THEIRS = {
    "_c10d_functional::all_reduce": _ALL_REDUCE,
    "_c10d_functional::all_reduce_coalesced": _ALL_REDUCE,
    "_c10d_functional::all_gather_into_tensor": _ALL_GATHER,
    "_c10d_functional::all_gather_into_tensor_coalesced": _ALL_GATHER,
    "_c10d_functional::reduce_scatter_tensor": _REDUCE_SCATTER,
    "_c10d_functional::reduce_scatter_tensor_coalesced": _REDUCE_SCATTER,
    "_c10d_functional::all_to_all_single": _ALL_TO_ALL,
    "_c10d_functional::broadcast": ("broadcast", "root"),
    "_c10d_functional::reduce": ("reduce_to_root", "root", "reduce_op"),
    "_c10d_functional::gather": ("gather_to_root", "root"),
    "_c10d_functional::scatter": ("scatter_from_root", "root"),
    "tensorrt::fused_nccl_all_reduce": _ALL_REDUCE,
    "tensorrt::fused_nccl_all_gather": _ALL_GATHER,
    "tensorrt::fused_nccl_reduce_scatter": _REDUCE_SCATTER,
    "tensorrt::fused_nccl_all_to_all": _ALL_TO_ALL,
    "tensorrt::fused_nccl_scatter": ("scatter_from_root", "root"),
    "tensorrt::fused_nccl_gather": ("gather_to_root", "root"),
}


def replace_collectives(graph: Graph) -> None:
    added: set[Node] = set()
    for node in list(graph.nodes):
        if is_call(node, *_THEIRS):
            try:
                added.update(_replace(node))
            except Error as reason:
                _log.info("%s stays with torch: %s", node.name, reason)
    _drop_waits(graph, added)
    _tag_unordered(graph, added)


def _replace(node: Node) -> list[Node]:
    name, *meanings = _THEIRS[node.target._schema.name]
    tensors, *rest = arguments(node)
    group_name, *options = rest[len(meanings) :]
    if any(options):
        raise Error(f"it has options for torch's backend: {options}")
    fields = _fields(dict(zip(meanings, rest, strict=False)), group_name)
    is_list = isinstance(tensors, list | tuple)
    if is_list and not _is_unpacked(node):
        raise Error("its list of results is used whole")
    inputs = tensors if is_list else [tensors]
    if not all(map(is_tensor, inputs)):
        raise Error("its input has no traced shape")

    ours: list[Node] = []
    try:
        for x in inputs:
            ours.append(insert(node, getattr(torch.ops.mdtrt, name).default, x, **fields))
    except Error:
        erase_unread(ours)
        raise
    _substitute(node, ours if is_list else ours[0])
    return ours


def _drop_waits(graph: Graph, added: set[Node]) -> None:
    """Our results are ready in the order of the stream."""
    for node in list(graph.nodes):
        is_wait = is_call(node, "_c10d_functional::wait_tensor") or (
            is_call(node, "_c10d_functional::wait_tensors") and _is_unpacked(node)
        )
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


def _fields(given: dict[str, Any], group_name: object) -> dict[str, Any]:
    found = _groups.logical_group(group_name)
    if found is None:
        raise Error(f"its group {group_name!r} is unknown, or reaches outside the bound group")
    world_size, group = found
    fields: dict[str, Any] = {"world_size": world_size}
    if "reduce_op" in given:
        fields["reduce_op"] = {"product": "prod"}.get(given["reduce_op"], given["reduce_op"])
    if "root" in given:
        if given["root"] not in range(len(group)):
            raise Error(f"its root {given['root']} is no position in its group")
        fields["root"] = group[given["root"]]
    splits = [value(n) for side in ("output", "input") for n in given.get(f"{side}_splits") or []]
    if not all(same(split, splits[0]) for split in splits):
        raise Error("its splits are uneven")
    return fields | {"group": group}


def _tag_unordered(graph: Graph, added: set[Node]) -> None:
    """Numbers the collectives whose order a compiler may change, so that ranks notice if it does.

    The others keep tag 0, which lets ranks cut one chain into different graphs.
    """
    needs: dict[Node, int] = {}  # A bit for each collective that the node depends on.
    earlier: dict[str, int] = collections.defaultdict(int)  # The same for each group so far.
    for index, node in enumerate(graph.nodes):
        needs[node] = 0
        for source in node.all_input_nodes:
            needs[node] |= needs[source]
        if node in added:
            members = repr(sorted(node.kwargs["group"]))
            if earlier[members] & ~needs[node]:
                node.update_kwarg("tag", earlier[members].bit_count())
            earlier[members] |= 1 << index
            needs[node] |= 1 << index
