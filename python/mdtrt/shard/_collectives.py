"""The collectives of a rank's model: mdtrt's plugins, or TensorRT's own DistCollective."""

import onnx_ir as ir

from mdtrt.onnx._nodes import plugin_node
from mdtrt.shard._builder import Builder


class Plugins:
    """`name` must be equal on all ranks."""

    def __init__(self, build: Builder, ranks: int) -> None:
        self._build, self._ranks = build, ranks
        self.nodes: set[ir.Node] = set()

    def sum(self, name: str, x: ir.Value) -> ir.Value:
        return self._plugin("AllReduce", name, x, reduce_op="sum")

    def broadcast(self, name: str, x: ir.Value) -> ir.Value:
        return self._plugin("Broadcast", name, x, root=0)

    def gather(self, name: str, x: ir.Value, dimensions: int, axis: int) -> ir.Value:
        return self._plugin("AllGather", name, x, axis=axis)

    def exchange(self, name: str, x: ir.Value, dimensions: int, axis: int, joined: int) -> ir.Value:
        return self._plugin("AllToAll", name, x, axis=axis, concat_axis=joined)

    def _plugin(self, operation: str, name: str, x: ir.Value, **fields: int | str) -> ir.Value:
        return self._add(plugin_node(operation, [x], name=name, world_size=self._ranks, **fields))

    def _add(self, node: ir.Node) -> ir.Value:
        node.outputs[0].name = self._build.name(f"{node.name}/result")
        self._build.nodes.append(node)
        self.nodes.add(node)
        return node.outputs[0]


class DistCollectives(Plugins):
    """TensorRT's layer works on axis 0 alone, so others are transposed to the front and back."""

    def sum(self, name: str, x: ir.Value) -> ir.Value:
        return self._layer("all_reduce", name, x, reduce_op="sum")

    def broadcast(self, name: str, x: ir.Value) -> ir.Value:
        return self._layer("broadcast", name, x, root=0)

    def gather(self, name: str, x: ir.Value, dimensions: int, axis: int) -> ir.Value:
        gathered = self._layer("all_gather", name, self._swap(x, dimensions, axis))
        return self._swap(gathered, dimensions, axis)

    def exchange(self, name: str, x: ir.Value, dimensions: int, axis: int, joined: int) -> ir.Value:
        build = self._build
        received = self._layer("all_to_all", name, self._swap(x, dimensions, axis))
        count = {"num_outputs": self._ranks} if build.opset >= 18 else {}
        pieces = build.several("Split", [received], self._ranks, axis=0, **count)
        return self._swap(build.op("Concat", *pieces, axis=joined or axis), dimensions, axis)

    def _swap(self, x: ir.Value, dimensions: int, axis: int) -> ir.Value:
        order = list(range(dimensions))
        order[0], order[axis] = axis, 0
        return self._build.op("Transpose", x, perm=order) if axis else x

    def _layer(self, operation: str, name: str, x: ir.Value, **fields: int | str) -> ir.Value:
        usual = {"reduce_op": "none", "root": -1, "nb_rank": self._ranks}
        attributes = {"collective_operation": operation} | usual | fields
        return self._add(ir.node("DistCollective", [x], attributes, name=name))
