"""Chooses the strategies that split the layers and move the fewest bytes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mdtrt.shard._candidates import find_candidates
from mdtrt.shard._costs import CALL, Costs
from mdtrt.shard._layers import Layer
from mdtrt.shard._lengths import Sizes
from mdtrt.shard._options import Options
from mdtrt.shard._placement import WHOLE, Placement, Strategy
from mdtrt.shard._plan import Plan, can_stay, needed_whole, reads
from mdtrt.shard._solver import Problem
from mdtrt.shard._source import Source

# A variable, and the placement that each of its choices gives to one operand.
_Choice = tuple[int, Sequence[Placement]]


class Planner:
    def __init__(
        self, source: Source, layers: Mapping[ir.Node, Layer], options: Options, sizes: Sizes
    ) -> None:
        self._source, self._layers, self._options = source, layers, options
        self._costs = Costs(source, layers, options, sizes)
        self._kept = options.kept(source.graph)
        self._problem = Problem()
        self.candidates = find_candidates(source, layers, options)
        self._variables = {
            node: self._problem.variable([self._costs.of_strategy(node, x) for x in strategies])
            for node, strategies in self.candidates.items()
        }
        self._whole: _Choice = self._problem.variable([0]), [WHOLE]

    def plan(self) -> Plan:
        source, problem = self._source, self._problem
        inputs = {x: self._kept_input(x) for x in self._kept if x.is_graph_input()}
        whole = needed_whole(source, self._kept)
        for value in source.graph.inputs:
            self._connect(value, inputs.get(value, self._whole), value in whole)
        for value in source.graph.initializers.values():
            self._share_weight(value)
        for node, strategies in self.candidates.items():
            for index, value in enumerate(node.outputs):
                made = self._variables[node], [x.outputs[index] for x in strategies]
                self._connect(value, made, value in whole)
                if value in self._kept:
                    problem.add(made[:1], [self._cost_as_output(value, x) for x in made[1]])

        choices = problem.solve()
        chosen = {node: self.candidates[node][choices[x]] for node, x in self._variables.items()}
        split_inputs = {value: at[choices[x]] for value, (x, at) in inputs.items()}
        plan = Plan(source, chosen, split_inputs, self._kept)
        if self._options.mode == "tensor":
            for region in plan.regions():
                if not self._pays(region, plan):
                    chosen |= {node: self.candidates[node][0] for node in region}
        return Plan(source, chosen, split_inputs, self._kept)

    def _wants(self, value: ir.Value) -> list[_Choice]:
        return [
            (self._variables[node], [x.inputs[position] for x in self.candidates[node]])
            for node, position in reads(self._source, value)
        ]

    def _connect(self, value: ir.Value, made: _Choice, is_needed_whole: bool) -> None:
        wants = self._wants(value) + [self._whole] * is_needed_whole
        if len(wants) > 1 and any(placement is not WHOLE for placement in made[1]):
            # One collective serves all readers, so they read from a variable that stands for it.
            placements = _distinct([WHOLE], made[1], *(want for _, want in wants))
            shared = self._problem.variable([0] * len(placements)), placements
            self._add_change(value, made, shared)
            made = shared
        for want in wants:
            self._add_change(value, made, want)

    def _add_change(self, value: ir.Value, have: _Choice, want: _Choice) -> None:
        if len(have[1]) > 1 or len(want[1]) > 1:
            costs = [[self._costs.of_change(value, a, b) for b in want[1]] for a in have[1]]
            self._problem.add((have[0], want[0]), costs)

    def _share_weight(self, weight: ir.Value) -> None:
        """Tied weights are stored twice unless their readers split them alike."""
        wants = self._wants(weight)
        self._connect(weight, self._whole, False)
        if len(wants) > 1 and len(weight.shape) > 1 and self._options.mode == "tensor":
            placements = _distinct([WHOLE], *(want for _, want in wants))
            stored = self._problem.variable([0] * len(placements))
            price = self._costs.bytes(weight)
            for variable, want in wants:
                costs = [[price * (a != b) for b in want] for a in placements]
                self._problem.add((stored, variable), costs)

    def _kept_input(self, value: ir.Value) -> _Choice:
        wanted = _distinct(*(want for _, want in self._wants(value)))
        splits = [x for x in wanted if can_stay(self._source, value, x)]
        return self._problem.variable([CALL / 2] + [0] * len(splits)), [WHOLE, *splits]

    def _cost_as_output(self, value: ir.Value, have: Placement) -> float:
        if can_stay(self._source, value, have):
            return 0
        return CALL / 2 + self._costs.of_change(value, have, WHOLE)

    def _pays(self, region: list[ir.Node], plan: Plan) -> bool:
        """Whether it has a large layer, or layers that share their collectives."""
        values = [x for node in region for x in node.outputs if x in plan.routes]
        read = (x for node in region for x in node.inputs)
        if any(x in self._kept for x in (*values, *read)):
            return True
        layers = [self._layers[x] for x in region if self._splits(x, plan.strategies[x])]
        collectives = sum(plan.routes[x].made_whole for x in values)
        is_shared = sum(x.is_busy or x.weight is None for x in layers) > collectives
        return is_shared or any(layer.is_large for layer in layers)

    def _splits(self, node: ir.Node, strategy: Strategy) -> bool:
        if node not in self._layers or not strategy.units:
            return False
        weight = self._layers[node].weight
        return weight is None or strategy.inputs[weight] is not WHOLE


def _distinct(*lists: Sequence[Placement]) -> list[Placement]:
    return list(dict.fromkeys(placement for placements in lists for placement in placements))
