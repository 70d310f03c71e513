"""Why a part of a model stayed whole, in words."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mdtrt.shard._candidates import attention_axes
from mdtrt.shard._layers import Layer
from mdtrt.shard._operators import kind
from mdtrt.shard._options import Options
from mdtrt.shard._placement import Strategy, operands
from mdtrt.shard._plan import Plan, reads
from mdtrt.shard._rules import has_rule


class Reasons:
    def __init__(
        self,
        plan: Plan,
        layers: Mapping[ir.Node, Layer],
        candidates: Mapping[ir.Node, Sequence[Strategy]],
        options: Options,
    ) -> None:
        self._plan, self._source, self._layers = plan, plan.source, layers
        self._candidates, self._options = candidates, options

    def for_nothing(self) -> str:
        source, layers = self._source, self._layers
        if shapeless := [x.name for x in source.graph.inputs if not source.has_shape(x)]:
            return f"the input {shapeless[0]} declares no shape; give it one, with dynamic lengths"
        if self._options.mode == "sequence" and not any(attention_axes(source, layers)):
            return (
                "sequence mode needs an attention whose shapes can be inferred, and the model has "
                "none; try tensor mode"
            )
        weighted = [node for node, layer in layers.items() if layer.size]
        if self._options.mode == "tensor" and not weighted:
            found = "the model has no MatMul, Gemm, Einsum, Conv or Gather with weights"
            largest = max(source.weights, key=lambda x: (x.const_value.size, x.name), default=None)
            if largest is None or len(largest.shape) < 2:
                return found
            return f"{found}; {largest.name} stays whole, because {self.for_weight(largest)}"
        node = max(weighted or layers, key=lambda node: layers[node].size + layers[node].work)
        return f"the largest layer, {describe(node)}, stays whole because {self.for_node(node)}"

    def for_node(self, node: ir.Node) -> str:
        source = self._source
        values = (x for x in operands(node) if x is not None and x.name)
        if (unknown := next((x for x in values if not source.has_shape(x)), None)) is not None:
            return f"no shape can be inferred for {self._first_without_shape(unknown)}"
        if not has_rule(node):
            return f"{kind(node)} has no rule"
        if node not in self._layers:
            return f"{kind(node)} runs on whole tensors"
        if len(self._candidates[node]) > 1:
            layer = self._layers[node]
            is_minor = not layer.is_large or self._options.mode == "sequence"
            return (
                "it is too small to repay a collective"
                if is_minor
                else "no collective can carry its result"
            )
        if self._options.mode == "sequence":
            return "it does not run along the tokens"
        return (
            "it has no weights"
            if self._layers[node].weight is None
            else "its axes are shorter than the number of ranks"
        )

    def for_weight(self, weight: ir.Value) -> str:
        value = weight
        while (reader := self._whole_reader(value)) and reader.outputs[0] in self._source.constants:
            value = reader.outputs[0]
        if reader is None:
            is_inside = any(value in found for found in self._source.captured.values())
            return "a branch or a loop reads it" if is_inside else "it is split only at run time"
        return self.for_node(reader)

    def for_gather(self, value: ir.Value) -> str | None:
        """Why a split tensor is gathered, unless that is just where the model ends."""
        have, strategies = self._plan.placement(value), self._plan.strategies
        for node, position in reads(self._source, value):
            if strategies[node].inputs[position] != have:
                if not has_rule(node):
                    return f"{kind(node)} has no rule"
                return f"{describe(node)} needs it whole"
        return None if value.is_graph_output() else "a branch or a loop reads it"

    def _whole_reader(self, value: ir.Value) -> ir.Node | None:
        readers = [node for node, _ in reads(self._source, value)]
        whole = (node for node in readers if self._plan.strategies[node].is_whole)
        return next(whole, None)

    def _first_without_shape(self, value: ir.Value) -> str:
        while (node := value.producer()) is not None:
            earlier = [x for x in node.inputs if x is not None and not self._source.has_shape(x)]
            if not earlier:
                return f"the result of {describe(node)}"
            value = earlier[0]
        return f"the input {value.name}"


def describe(node: ir.Node) -> str:
    return f"{node.name} ({kind(node)})"
