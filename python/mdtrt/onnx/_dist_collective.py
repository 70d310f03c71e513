"""TensorRT's DistCollective nodes as our plugins."""

import onnx_ir as ir

from mdtrt._error import Error
from mdtrt._plugin import FieldValue
from mdtrt.onnx._nodes import become_plugin, layer_name, node_fields

OP_TYPE = "DistCollective"

# TensorRT's name, then our plugin and the attributes that it takes over. Both use axis 0.
_OPERATIONS = {
    "all_reduce": ("AllReduce", "reduce_op"),
    "all_gather": ("AllGather",),
    "reduce_scatter": ("ReduceScatter", "reduce_op"),
    "all_to_all": ("AllToAll",),
    "broadcast": ("Broadcast", "root"),
    "reduce": ("ReduceToRoot", "reduce_op", "root"),
    "gather": ("GatherToRoot", "root"),
    "scatter": ("ScatterFromRoot", "root"),
}


def ranks_needed(node: ir.Node) -> int:
    """The smallest world that the node can run in."""
    count, group = _members(node)
    return max([count, *(rank + 1 for rank in group)])


def convert(node: ir.Node, world_size: int) -> None:
    """Turns the node into our plugin, in place."""
    name, given = layer_name(node), node_fields(node)
    kind = str(given.get("collective_operation", "")).lower()
    if kind not in _OPERATIONS:
        raise Error(f"{name}: `collective_operation` is {kind!r}; use {', '.join(_OPERATIONS)}")
    operation, *taken = _OPERATIONS[kind]
    if missing := [field for field in taken if field not in given]:
        raise Error(f"{name}: {kind} needs the attribute `{missing[0]}`")
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        raise Error(f"{name}: a {OP_TYPE} has one input and one output")
    count, group = _members(node)
    if not group and count != world_size:
        raise Error(
            f"{name}: `nb_rank` is {count}, but the model has {world_size} ranks; "
            "list the ranks that take part in `groups`"
        )
    fields: dict[str, FieldValue] = {field: given[field] for field in taken} | {"group": group}
    become_plugin(node, operation, fields | {"world_size": world_size})


def _members(node: ir.Node) -> tuple[int, list[int]]:
    name, given = layer_name(node), node_fields(node)
    count, group = given.get("nb_rank"), given.get("groups", [])
    if not isinstance(count, int) or count < 1:
        raise Error(f"{name}: set `nb_rank` to the number of ranks (Polygraphy's --nb-rank)")
    if not isinstance(group, list):
        raise Error(f"{name}: `groups` must be a list of ranks")
    if (size := given.get("group_size", 0)) not in (0, len(group) or count):
        raise Error(
            f"{name}: `group_size` is {size!r}, but `nb_rank` is {count} and `groups` is {group}; "
            "make them agree"
        )
    return count, group
