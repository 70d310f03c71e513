"""Plugins as ONNX nodes, and nodes as plugins. The library knows their fields and defaults."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from mdtrt._error import Error
from mdtrt._plugin import FieldValue, Plugin
from mdtrt._schema import operations
from mdtrt.onnx._graphs import all_nodes

DOMAIN = "mdtrt"

_FOR_THE_PARSER: dict[str, FieldValue] = {"plugin_namespace": DOMAIN, "plugin_version": "1"}
_FIELD_TYPES = tuple(ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "STRING"))


def make_node(
    operation: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    name: str,
    world_size: int,
    **fields: FieldValue,
) -> onnx.NodeProto:
    """A node for the plugin `operation`, with its defaults written out.

    The library checks the fields now, since TensorRT's parser would drop a misspelt one.
    """
    if not name:
        raise Error("give the node a name that is equal on all ranks; its tag is made from it")
    _check_no_gap(name, "" in inputs)
    written = _FOR_THE_PARSER | Plugin(operation, {"world_size": world_size, **fields}, name).fields
    node = onnx.helper.make_node(operation, inputs, outputs, name, domain=DOMAIN)
    for key, value in written.items():
        kind = onnx.AttributeProto.INTS if isinstance(value, list) else None  # It may be empty.
        node.attribute.append(onnx.helper.make_attribute(key, value, attr_type=kind))
    return node


def plugin_node(
    operation: str, inputs: Sequence[ir.Value], *, name: str, world_size: int, **fields: FieldValue
) -> ir.Node:
    """`make_node` for onnx-ir. Its outputs are named NAME/0, NAME/1 and so on."""
    plugin = Plugin(operation, {"world_size": world_size, **fields}, name)
    outputs = [ir.Value(name=f"{name}/{index}") for index in range(plugin.output_count)]
    node = ir.Node(DOMAIN, operation, inputs, outputs=outputs, name=name)
    set_fields(node, _FOR_THE_PARSER | plugin.fields)
    return node


def become_plugin(node: ir.Node, operation: str, fields: Mapping[str, FieldValue]) -> None:
    """Turns someone else's collective into ours, in place."""
    node.name, node.domain, node.op_type = layer_name(node), DOMAIN, operation
    node.attributes.clear()
    set_fields(node, _FOR_THE_PARSER | Plugin(operation, fields, node.name).fields)
    _check_no_gap(node.name, None in node.inputs)


def is_plugin(node: ir.Node | onnx.NodeProto) -> bool:
    """Whether TensorRT's parser would look for the node among our plugins."""
    if isinstance(node, onnx.NodeProto):
        namespaces = (it.s for it in node.attribute if it.name == "plugin_namespace")
        return node.domain == DOMAIN or DOMAIN.encode() in namespaces
    namespace = node.attributes.get("plugin_namespace")
    return node.domain == DOMAIN or (namespace is not None and namespace.value == DOMAIN)


def plugins(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Our nodes in program order, also those inside branches and loops."""
    return [node for node in all_nodes(nodes) if node.domain == DOMAIN]


def adopt_plugins(model: ir.Model) -> None:
    """Puts every plugin in our domain, declares that, and names the plugin if nobody has."""
    for node in filter(is_plugin, all_nodes(model.graph)):
        node.domain, node.name = DOMAIN, layer_name(node)
        model.opset_imports.setdefault(DOMAIN, 1)
    for function in model.functions.values():
        if node := next(filter(is_plugin, all_nodes(function)), None):
            raise Error(
                f"{layer_name(node)} is in the function {function.name}, which cannot be inlined; "
                "give the function the model's opsets"
            )


def layer_name(node: ir.Node) -> str:
    """The node's name as TensorRT's parser gives it, so that default tags agree."""
    return str(node.name or f"node_of_{node.outputs[0].name if node.outputs else ''}")


def node_fields(node: ir.Node) -> dict[str, Any]:
    fields = {}
    for name, attribute in node.attributes.items():
        if attribute.type not in _FIELD_TYPES:
            raise Error(
                f"{layer_name(node)}: `{name}` is {attribute.type.name}; "
                "use INT, INTS, FLOAT or STRING"
            )
        if name not in _FOR_THE_PARSER:
            is_list = attribute.type == ir.AttributeType.INTS
            fields[name] = list(attribute.value) if is_list else attribute.value
    return fields


def field(node: ir.Node, name: str) -> Any:
    """One field of a node that has them all, as `plugin_node` and `complete` leave it."""
    return node.attributes[name].value


def set_fields(node: ir.Node, fields: Mapping[str, FieldValue]) -> None:
    kinds = {int: ir.AttrInt64, float: ir.AttrFloat32, str: ir.AttrString}
    for name, value in fields.items():
        node.attributes[name] = kinds.get(type(value), ir.AttrInt64s)(name, value)


def make_plugin(node: ir.Node) -> Plugin:
    """Has the library check the node's fields, and counts its inputs and outputs."""
    name, given = layer_name(node), node_fields(node)
    _check_no_gap(name, None in node.inputs)
    plugin = Plugin(node.op_type, given, name)
    wanted = operations()[node.op_type].inputs
    fewest = sum(bool(not it.optional or given.get(it.flag or "")) for it in wanted)
    if not fewest <= len(node.inputs) - given.get("has_after", 0) <= len(wanted):
        raise Error(f"{name}: {len(node.inputs)} inputs do not fit this {node.op_type}'s fields")
    if not 1 <= len(node.outputs) <= plugin.output_count:
        raise Error(f"{name}: it has {len(node.outputs)} outputs, not {plugin.output_count}")
    return plugin


def complete(node: ir.Node) -> None:
    """Checks a node that someone else made, and writes out its defaults and all its outputs."""
    plugin = make_plugin(node)
    set_fields(node, {k: v for k, v in _FOR_THE_PARSER.items() if k not in node.attributes})
    set_fields(node, plugin.fields)
    node.resize_outputs(plugin.output_count)


def results(node: ir.Node) -> Sequence[ir.Value]:
    """A plugin's outputs without its token."""
    return list(node.outputs[: len(node.outputs) - field(node, "has_token")])


def _check_no_gap(name: str, has_gap: bool) -> None:
    if has_gap:
        raise Error(f"{name}: leave an absent input out; TensorRT cannot parse an empty name")
