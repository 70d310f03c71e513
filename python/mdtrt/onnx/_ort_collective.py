"""ONNX Runtime's collectives as our plugins. They always span the whole job."""

import onnx_ir as ir

from mdtrt._error import Error
from mdtrt._plugin import FieldValue
from mdtrt.onnx._graphs import Names, replace_outputs, take_over
from mdtrt.onnx._nodes import become_plugin, layer_name, node_fields
from mdtrt.onnx._types import TensorType

DOMAIN = "com.microsoft"
OP_TYPES = ("AllReduce", "AllGather", "AllToAll")


def ranks_needed(node: ir.Node) -> int:
    """The size of the job, or 0 if the node does not say."""
    size = node_fields(node).get("group_size", 0)
    if not isinstance(size, int) or size < 0:
        raise Error(f"{layer_name(node)}: set `group_size` to the number of ranks")
    return size


def separate(node: ir.Node) -> list[ir.Node]:
    """A node for each of the tensors that this one takes."""
    name = node.name = layer_name(node)
    if not node.inputs or len(node.inputs) != len(node.outputs):
        raise Error(f"{name}: ONNX Runtime's {node.op_type} has one output for each input")
    options, added = list(node.attributes.values()), []
    for index, (x, y) in enumerate(zip(node.inputs[1:], node.outputs[1:], strict=True), 1):
        added.append(ir.Node(DOMAIN, node.op_type, [x], options, name=f"{name}/{index}"))
        take_over(y, added[-1].outputs[0])
        if y.is_graph_output():
            replace_outputs([node.graph], {y: added[-1].outputs[0]})
    node.resize_inputs(1)
    node.resize_outputs(1)
    node.graph.insert_after(node, added)
    return [node, *added]


def convert(node: ir.Node, world_size: int) -> None:
    """Turns a node with one input into our plugin, in place."""
    if (size := ranks_needed(node)) not in (0, world_size):
        raise Error(
            f"{node.name}: `group_size` is {size}, but the model has {world_size} ranks; "
            "make them agree"
        )
    fields: dict[str, FieldValue] = {"world_size": world_size}
    if node.op_type == "AllReduce":
        fields["reduce_op"] = "sum"
    elif node.op_type == "AllGather":
        fields["axis"] = node_fields(node).get("axis", 1)  # The default in its schema.
    become_plugin(node, node.op_type, fields)


def flatten(node: ir.Node, x: TensorType, world_size: int, names: Names) -> None:
    """Its AllToAll cuts the flat data, which is axis 0 only if that divides by the ranks."""
    if x.shape and (
        len(x.shape) == 1 or (isinstance(x.shape[0], int) and not x.shape[0] % world_size)
    ):
        return

    def make(op_type: str, inputs: list[ir.Value], **options: object) -> ir.Node:
        name = names.new(f"{node.name}/{op_type}")
        return ir.node(op_type, inputs, options, outputs=[ir.Value(name=name)], name=name)

    source, result = node.inputs[0], node.outputs[0]
    length = make("Constant", [], value=ir.tensor([-1], ir.DataType.INT64))
    flat, shape = make("Reshape", [source, length.outputs[0]]), make("Shape", [source])
    node.graph.insert_before(node, [length, flat, shape])
    node.replace_input_with(0, flat.outputs[0])
    restored = make("Reshape", [None, shape.outputs[0]])

    take_over(result, restored.outputs[0])
    if result.is_graph_output():
        replace_outputs([node.graph], {result: restored.outputs[0]})
    result.name, result.shape = names.new(f"{node.name}/flat"), None
    restored.replace_input_with(0, result)
    node.graph.insert_after(node, restored)
