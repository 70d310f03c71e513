"""What a plan costs, in bytes that a rank sends, or their worth."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from mdtrt.shard._candidates import fits
from mdtrt.shard._layers import Layer
from mdtrt.shard._lengths import Sizes
from mdtrt.shard._operators import FLOATS, kind
from mdtrt.shard._options import Options
from mdtrt.shard._placement import PARTIAL, WHOLE, Divided, Placement, Strategy, Tokens
from mdtrt.shard._rules._linear import VIEWS
from mdtrt.shard._source import Source

CALL = float(1 << 20)  # A link moves about this much in the time that an empty call takes.
_SUM = 1.5  # It sends twice what a gather does, but takes in the residual and the norm.
_UNSPLIT = 10  # A layer that matters is split even if that takes this many gathers of its result.
_TIE = 1e-6  # Weighs the bytes of all other nodes, only to choose among equal plans.
_MOST_AXES = 8
_MOVABLE = (*FLOATS, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def is_exchange(source: Source, value: ir.Value, have: Placement, want: Placement) -> bool:
    """Whether an all-to-all turns one placement into the other."""
    if not isinstance(have, Divided) or not isinstance(want, Divided) or type(have) is type(want):
        return False
    return have.axis != want.axis and fits(source, value, want)


class Costs:
    def __init__(
        self, source: Source, layers: Mapping[ir.Node, Layer], options: Options, sizes: Sizes
    ) -> None:
        self._source, self._layers, self._options, self._sizes = source, layers, options, sizes
        self._known_bytes: dict[ir.Value, float] = {}
        read = (node.inputs[0] for node, layer in layers.items() if layer.weight)
        self._activation = max(map(self.bytes, read), default=0.0)

    def bytes(self, value: ir.Value) -> float:
        if value not in self._known_bytes:
            self._known_bytes[value] = self._source.bytes(value, self._sizes)
        return self._known_bytes[value]

    def of_strategy(self, node: ir.Node, strategy: Strategy) -> float:
        size, ranks = sum(map(self.bytes, node.outputs)), self._options.ranks
        if strategy.units:
            share = math.ceil(strategy.units / ranks) / strategy.units * 1.01
        elif PARTIAL in strategy.outputs:
            # A sum waits for a reshape, to be next to the norm. It comes before a bias, to fuse it.
            share = 0.5 if kind(node) in VIEWS else 2
        else:
            share = 1 if strategy.is_whole else 1 / ranks
        cost = _TIE * size * share + (0 if strategy.common is None else CALL / 100)
        return cost + (self._of_layer(node, strategy) if node in self._layers else 0)

    def of_change(self, value: ir.Value, have: Placement, want: Placement) -> float:
        size = self.bytes(value)
        if have == want:
            return 0
        if want is PARTIAL:  # The first rank adds a constant, and the others add zeros.
            is_bias = value in self._source.constants and self._source.has_shape(value)
            is_fixed = is_bias and all(dim.fixed for dim in self._source.dims(value))
            return 0 if have is WHOLE and is_fixed else math.inf
        if value in self._source.weights:  # It is cut when it is written.
            return 0
        if have is WHOLE:  # What is computed from weights should be cut there too.
            return _TIE * size * (100 if value in self._source.constants else 1 / 4)
        if value.dtype not in (FLOATS if have is PARTIAL else _MOVABLE):
            return math.inf
        if len(value.shape or ()) > _MOST_AXES:
            return math.inf
        if have is PARTIAL:
            return CALL + _SUM * size
        if is_exchange(self._source, value, have, want):
            # The further out the tokens' axis is, the longer are the runs that are copied.
            depth = sum(x.axis + len(x.parts) for x in (have, want) if isinstance(x, Tokens))
            return CALL + size / self._options.ranks + 10 * _TIE * size * depth
        if self._options.mode == "sequence":  # Ulysses, even where a gather of few keys costs less.
            return 3 * (CALL + max(size, self._activation))
        return CALL + size

    def _of_layer(self, node: ir.Node, strategy: Strategy) -> float:
        """The price of leaving a layer whole."""
        layer, result = self._layers[node], CALL + self.bytes(node.outputs[0])
        is_attention = layer.weight is None and _is_deep(node)
        if self._options.mode == "sequence":
            return _UNSPLIT * result * (strategy.is_whole and (layer.is_busy or is_attention))
        if layer.weight is None:  # More than it takes to gather keys and values for a whole cache.
            is_whole = is_attention and not strategy.units
            return 3 * (CALL + self.bytes(node.inputs[1])) if is_whole else 0
        is_whole = strategy.inputs[layer.weight] is WHOLE
        return _UNSPLIT * result * (is_whole and (layer.is_large or layer.is_busy))


def _is_deep(node: ir.Node) -> bool:
    """Not an outer product, such as the one that makes rotary angles."""
    shape = node.inputs[0].shape
    return len(node.inputs) > 1 and (kind(node) != "MatMul" or not shape or shape[-1] != 1)
