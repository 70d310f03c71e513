"""The field `rank`, by which an engine refuses to run as another rank."""

import re
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from mdtrt._error import Error
from mdtrt.onnx._constants import stored
from mdtrt.onnx._graphs import all_nodes
from mdtrt.onnx._nodes import field, make_plugin, plugins, set_fields

ANY = -1

_IN_A_NAME = re.compile(r"(?<![a-z])rank[-_]?([0-9]+)(?![0-9])", re.IGNORECASE)


def set_rank(model: ir.Model, rank: int) -> None:
    for node in plugins(model.graph):
        if rank != ANY and (saved := field(node, "rank")) not in (ANY, rank):
            raise Error(
                f"{node.name}: this is the model of rank {saved}, not of rank {rank}; "
                f"give rank {rank} its own, or first rewrite it with --rank any"
            )
        set_fields(node, {"rank": rank})
        if rank != ANY and rank not in field(node, "group"):
            make_plugin(node)  # It says so in the library's words.


def saved_rank(model: ir.Model) -> int | None:
    saved = {field(node, "rank") for node in plugins(model.graph)} - {ANY}
    if len(saved) > 1:
        raise Error(f"the model holds nodes of the ranks {sorted(saved)}; a model is one rank's")
    return int(saved.pop()) if saved else None


def rank_in_names(model: ir.Model, paths: Sequence[Path]) -> int | None:
    """The rank that the files' names agree on, as in split_tp2_rank0.onnx, if it can be one."""
    found = {int(number) for path in paths for number in _IN_A_NAME.findall(path.name)}
    if len(found) == 1 and all(found <= set(field(it, "group")) for it in plugins(model.graph)):
        return found.pop()
    return None


def find_shard(model: ir.Model) -> str | None:
    """A matrix of weights that the model reads, and that may thus be one rank's part of one."""
    if all(field(node, "world_size") == 1 for node in plugins(model.graph)):
        return None
    for value in (it for node in all_nodes(model.graph) for it in node.inputs if it is not None):
        tensor = value.const_value if value.is_initializer() else stored(value)
        if tensor is not None and len(tensor.shape) > 1 and tensor.size > 1:
            return str(value.name)
    return None
