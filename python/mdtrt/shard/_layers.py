"""The nodes that hold a model's weights and do its arithmetic, and which are worth splitting."""

import collections
import dataclasses
import statistics

import onnx_ir as ir

from mdtrt.shard._lengths import Sizes
from mdtrt.shard._operators import GEMMS, attribute, kind
from mdtrt.shard._rules._gemms import labels
from mdtrt.shard._source import Source

_LARGE_SHARE = 0.02  # Of all weights, for all the layers of one size together.
_LEAST_SIZE = 1 / 3  # Of the median GEMM's weights. A single key/value head has less.
_LARGE_ALONE = 0.05  # Of all weights.
_ALWAYS_LARGE = 1 << 24
_LEAST_WORK = 1 / 8  # Of the GEMMs' upper quartile. Routers and low-rank adapters have less.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A GEMM, a convolution, an Attention node or an embedding.

    Attributes:
        weight: the position of the input that holds the weights, if one does.
        work: multiplications in a run.
        is_large: its weights repay a collective of its own.
        is_busy: its arithmetic is not small beside the other layers'.
    """

    weight: int | None
    size: int
    work: int
    is_large: bool = False
    is_busy: bool = False


def find_layers(source: Source, sizes: Sizes) -> dict[ir.Node, Layer]:
    found = {}
    for node in source.nodes:
        if (
            kind(node) in GEMMS | {"Attention", "Gather"}
            and node.outputs[0] not in source.constants
        ):
            weight = _weight(node, source)
            size = 0 if weight is None else source.elements(node.inputs[weight], sizes)
            if size or kind(node) != "Gather":
                found[node] = Layer(weight, size, _work(node, source, sizes))

    together: collections.Counter[int] = collections.Counter()
    for layer in found.values():
        together[layer.size] += layer.size
    gemms = [layer for layer in found.values() if layer.size and layer.work]
    works = sorted(layer.work for layer in gemms) or [1]
    least_work = works[len(works) * 3 // 4] * _LEAST_WORK
    usual_size = statistics.median_low([x.size for x in gemms if x.work >= least_work] or [1])
    least_size = min(usual_size * _LEAST_SIZE, together.total() * _LARGE_ALONE)
    enough = min(together.total() * _LARGE_SHARE, _ALWAYS_LARGE)
    return {
        node: dataclasses.replace(
            layer,
            is_large=layer.size >= least_size and together[layer.size] >= enough,
            is_busy=layer.work >= least_work,
        )
        for node, layer in found.items()
    }


def _weight(node: ir.Node, source: Source) -> int | None:
    count = {"Attention": 0, "Gather": 1, "Einsum": len(node.inputs)}.get(kind(node), 2)
    for position, x in enumerate(node.inputs[:count]):
        if x in source.constants and source.has_shape(x) and len(source.dims(x)) > 1:
            return position
    return None


def _work(node: ir.Node, source: Source, sizes: Sizes) -> int:
    values = [x for x in (*node.inputs, node.outputs[0]) if x is not None]
    if kind(node) == "Gather" or not all(map(source.has_shape, values)):
        return 0
    results = source.elements(node.outputs[0], sizes)
    second = [dim.estimate(sizes) for dim in source.dims(values[1])]
    if kind(node) == "Conv":
        return results * source.elements(values[1], sizes) // max(second[0], 1)
    if kind(node) == "Attention":
        return 2 * results * second[-2]
    if kind(node) == "Gemm":
        return results * second[bool(attribute(node, "transB", 0))]
    named = labels(node, source)
    summed = {
        name: dim.estimate(sizes)
        for position, x in enumerate(node.inputs)
        for name, dim in zip(reversed(named.get(position, ())), source.dims(x)[::-1], strict=False)
        if name not in named[len(node.inputs)]
    }
    for size in summed.values():
        results *= size
    return results
