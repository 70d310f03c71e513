"""Writes one rank's model from a plan."""

import json
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.onnx._graphs import all_nodes, attributes, detach, reads
from mdtrt.shard._builder import Builder
from mdtrt.shard._collectives import DistCollectives, Plugins
from mdtrt.shard._layout import Layout, Local
from mdtrt.shard._moves import Moves
from mdtrt.shard._operators import RANDOM, kind
from mdtrt.shard._options import Options
from mdtrt.shard._placement import PARTIAL, WHOLE, Divided, Indices, Placement, Split, Tokens
from mdtrt.shard._plan import Plan, can_stay
from mdtrt.shard._shares import Shares, not_empty
from mdtrt.shard._site import Site
from mdtrt.shard._weights import WeightShare

SPLIT_KEY = "mdtrt.split"  # In the model's metadata: the inputs and outputs that stay split.

_NO_INDICES: Indices = np.empty(0, np.int64)


class RankWriter:
    def __init__(self, plan: Plan, shares: Shares, options: Options, rank: int) -> None:
        self._plan, self._shares, self._options, self._rank = plan, shares, options, rank
        self._source = source = plan.source
        self._build = build = Builder(source.opset, source.names)
        self._made: dict[ir.Value, Local] = {}
        self._whole: dict[ir.Value, ir.Value] = {}
        self._received: dict[tuple[ir.Value, Placement], Local] = {}
        self._weights: dict[tuple[ir.Value, int, bytes], ir.Value] = {}
        self._layout = Layout(source, build, options.ranks, self._made)
        kind_of_collective = DistCollectives if options.dist_collective else Plugins
        self._collectives = kind_of_collective(build, options.ranks)
        self._moves = Moves(source, build, self._layout, self._collectives, rank, options.ranks)

    def write(self) -> ir.Model:
        source, graph = self._source, self._source.graph
        inputs = [ir.Value(name=x.name, type=x.type) for x in graph.inputs]
        for original, value in zip(graph.inputs, inputs, strict=True):
            self._define(original, value)
        for weight in graph.initializers.values():
            self._define(weight, self._build.initializer(weight.name, weight.const_value))
        for node in source.nodes:
            for original, value in zip(node.outputs, self._write_node(node), strict=True):
                if original.name:
                    self._define(original, value)
        outputs = {x: self._output(x) for x in dict.fromkeys(graph.outputs)}
        ends = dict(zip(graph.inputs, inputs, strict=True)) | outputs
        self._restore_names(ends)
        model = self._model(inputs, [outputs[x] for x in graph.outputs])
        self._declare(model, ends)
        return model

    def _write_node(self, node: ir.Node) -> Sequence[ir.Value | None]:
        if kind(node) == "Shape":
            return [self._shape(node)]
        strategy, shares, rank = self._plan.strategies[node], self._shares, self._rank
        masks = {n: shares.reads.get((node, n)) for n in range(len(node.inputs))}
        masks |= {n: shares.held.get(x) for n, x in enumerate(node.outputs, len(node.inputs))}
        held = {n: np.flatnonzero(mask[rank]) for n, mask in masks.items() if mask is not None}
        inputs = [
            None if x is None else self._read(x, want, held.get(position, _NO_INDICES))
            for position, (x, want) in enumerate(zip(node.inputs, strategy.inputs, strict=True))
        ]
        units = np.flatnonzero(shares.units[node][rank]) if strategy.units else _NO_INDICES
        site = Site(node, strategy, self._source, self._build, self._layout, inputs, held, units)
        results = strategy.write(site) if strategy.write else site.copy()
        if node in self._source.captured:
            self._recapture(self._build.nodes[-1])
        if kind(node) in RANDOM:  # Every rank must go on with the same numbers.
            self._annotate(Local(node.outputs[0], results[0], WHOLE))
            return [self._collectives.broadcast(f"{node.outputs[0].name}/broadcast", results[0])]
        return results

    def _shape(self, node: ir.Node) -> ir.Value:
        """The original's shape, which the nodes that read it expect."""
        local, build = self._made[node.inputs[0]], self._build
        bounds = attributes(node)
        if not isinstance(local.placement, Divided):
            return build.op("Shape", self._whole.get(local.original, local.value), **bounds)
        dimensions = len(self._source.dims(local.original))
        axes = range(dimensions)[bounds.get("start") : bounds.get("end")]
        sizes = build.join([self._layout.whole_size(local, x) for x in axes] or [_NO_INDICES])
        return sizes if isinstance(sizes, ir.Value) else build.constant(sizes)

    def _recapture(self, node: ir.Node) -> None:
        for inner in all_nodes([node]):
            for position, x in enumerate(inner.inputs):
                if x in self._whole:
                    inner.replace_input_with(position, self._whole[x])

    def _define(self, original: ir.Value, value: ir.Value) -> None:
        """Records a new tensor, and runs its collectives: at once, so that all ranks agree."""
        have, held = self._plan.placement(original), self._shares.held.get(original)
        own = _NO_INDICES if held is None else np.flatnonzero(held[self._rank])
        local = self._made[original] = Local(original, value, have, own)
        self._annotate(local)
        if have is WHOLE:
            self._whole[original] = value
            return
        route = self._plan.routes[original]
        if route.made_whole:
            if isinstance(have, Divided):
                whole = self._moves.gather(f"{original.name}/gather", local, have, held)
            else:
                whole = self._collectives.sum(f"{original.name}/sum", value)
            self._whole[original] = whole
            self._annotate(Local(original, whole, WHOLE))
        for number, want in enumerate(route.exchanges):
            mask = (
                not_empty(self._shares.needed[original, want]) if isinstance(want, Split) else held
            )
            assert mask is not None and isinstance(have, Divided)
            name = f"{original.name}/exchange{number or ''}"
            self._received[original, want] = self._moves.exchange(name, local, have, want, mask)
            self._annotate(self._received[original, want])

    def _read(self, original: ir.Value, want: Placement, indices: Indices) -> ir.Value | None:
        if isinstance(want, Split) and not len(indices):
            return None
        made = self._made[original]
        if local := made if made.placement == want else self._received.get((original, want)):
            return self._moves.narrow(local, indices)
        whole = self._whole[original]
        if want is PARTIAL and self._rank:
            shape = [dim.fixed or 0 for dim in self._source.dims(original)]
            return self._build.constant(np.zeros(shape, original.dtype.numpy()))
        if not isinstance(want, Divided):
            return whole
        if original in self._source.weights and self._options.mode == "tensor":
            return self._weight_share(original, want.axis, indices)
        return self._moves.share_of(original, whole, want, indices)

    def _weight_share(self, weight: ir.Value, axis: int, indices: Indices) -> ir.Value:
        key = weight, axis, indices.tobytes()
        if key not in self._weights:
            name = self._build.name(f"{weight.name}/share")
            tensor = WeightShare(name, weight.const_value, axis, indices)
            self._weights[key] = self._build.initializer(name, tensor)
        return self._weights[key]

    def _annotate(self, local: Local) -> None:
        """Gives later passes the shapes that were found here."""
        source, at, value = self._source, local.placement, local.value
        if value.const_value is not None:
            return
        value.type = local.original.type
        if source.has_shape(local.original):
            dims = [source.public(dim) for dim in source.dims(local.original)]
            if isinstance(at, Tokens):
                dims[at.axis] = None
            elif isinstance(at, Split):
                dims[at.axis] = len(local.indices) if dims[at.axis] == at.count else None
            value.shape = ir.Shape(dims)

    def _stays_split(self, original: ir.Value) -> bool:
        at = self._plan.placement(original)
        return original in self._plan.kept and can_stay(self._source, original, at)

    def _output(self, original: ir.Value) -> ir.Value:
        value = self._made[original].value if self._stays_split(original) else self._whole[original]
        if original.producer() is None:
            return value
        (copy,) = self._build.several("Identity", [value], 1)  # Two outputs may be one tensor here.
        copy.type, copy.shape = value.type, value.shape
        return copy

    def _restore_names(self, ends: dict[ir.Value, ir.Value]) -> None:
        for original, local in self._made.items():
            if original not in ends and local.value.name == f"{original.name}/local":
                local.value.name = original.name
        for original, value in ends.items():
            value.name = original.name

    def _model(self, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
        """Leaves out what this rank does not need, except collectives: the others wait for them."""
        live, nodes = set(outputs), []
        for node in reversed(self._build.nodes):
            if node in self._collectives.nodes or not live.isdisjoint(node.outputs):
                live.update(reads(node))
                nodes.append(node)
            else:
                detach(node)
        original = self._source.model
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=reversed(nodes),
            initializers=[x for x in self._build.initializers if x in live],
            opset_imports=dict(original.opset_imports),
            name=original.graph.name or "model",
        )
        return ir.Model(
            graph,
            ir_version=original.ir_version,
            producer_name="mdtrt.shard",
            metadata_props=dict(original.metadata_props),
        )

    def _declare(self, model: ir.Model, ends: dict[ir.Value, ir.Value]) -> None:
        """Gives the inputs and outputs the original's shapes, and says which are not whole."""
        split = {}
        for original, value in ends.items():
            declared, local = self._source.declared[original], self._made[original]
            if declared is not None:
                value.shape = ir.Shape(declared)
            if self._stays_split(original) and isinstance(local.placement, Split):
                axis = local.placement.axis
                value.shape = ir.Shape(
                    [*value.shape[:axis], len(local.indices), *value.shape[axis + 1 :]]
                )
                split[original.name] = {"axis": axis, "indices": local.indices.tolist()}
        if split:
            model.metadata_props[SPLIT_KEY] = json.dumps(split)
