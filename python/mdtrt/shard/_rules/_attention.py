"""The Attention and RotaryEmbedding operators, by heads and by tokens."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mdtrt.shard._lengths import ONE
from mdtrt.shard._operators import attribute, optional_input
from mdtrt.shard._placement import Divided, Split, Strategy, operands, runs, strategy
from mdtrt.shard._rules._links import Link, by_label, links, rank, rule
from mdtrt.shard._site import Site
from mdtrt.shard._source import Source

_Q, _K, _V, _MASK, _PAST_K, _PAST_V = range(6)
_BLIND_TO_POSITION = {
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
}


@links("Attention")
def _queries(node: ir.Node, source: Source) -> list[Link]:
    others = (x for name, x in node.attributes.items() if name not in _BLIND_TO_POSITION)
    if any(x.value for x in others) or any(x.name for x in node.outputs[1:]):
        return []
    return by_label(node, source, dict.fromkeys((_Q, _MASK, len(node.inputs)), ("query", None)))


@rule("Attention")
def _heads(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    values, first = operands(node), len(node.inputs)
    heads, groups = _head_counts(node, source)
    if not isinstance(at, Split) or heads < 2 or not groups:
        return
    mask = [_MASK] if first > _MASK else []
    inputs = [index for index in (_K, _V, _PAST_K, _PAST_V) if index < first]
    by_group = [*inputs, first + 1, first + 2] if groups > 1 else []
    placements, maps = {}, {}
    for index in (_Q, *mask, first, first + 3, *by_group):
        value = values[index] if index < len(values) else None
        if value is None or not value.name:
            continue
        dims = source.dims(value)
        axis = len(dims) - 3 if index in mask else 1 if len(dims) == 4 else 2
        if index in mask and (axis < 0 or dims[axis] == ONE):
            continue
        count = heads if index in mask else dims[axis].fixed
        if not count:
            return
        units = groups if index in by_group else heads
        placements[index] = Split(axis, count)
        maps[index] = runs(count, count // units, units, heads // units)
    if placements.get(position) == at:
        yield strategy(node, placements, heads, maps, write=_write_heads)


def _head_counts(node: ir.Node, source: Source) -> tuple[int, int]:
    if rank(source, node.inputs[_Q]) == 3:
        return attribute(node, "q_num_heads", 0), attribute(node, "kv_num_heads", 0)
    heads, groups = (source.dims(x)[1].fixed or 0 for x in node.inputs[:2])
    return heads, groups


def _write_heads(site: Site) -> Sequence[ir.Value | None]:
    first, heads = len(site.node.inputs), site.own_units
    group = site.strategy.maps[_K].group if site.is_divided(_K) else site.units
    _, starts, served, counts = np.unique(
        heads // group, return_index=True, return_inverse=True, return_counts=True
    )
    # The operator needs groups of one size. A rank with uneven ones gives each head its own copy.
    is_even = len(set(counts)) == 1
    inputs = list(site.inputs)
    for index in () if is_even else (_K, _V, _PAST_K, _PAST_V):
        if index < first and inputs[index] is not None:
            size = len(site.indices(index)) // len(counts)
            chosen = (served[:, None] * size + np.arange(size)).reshape(-1)
            inputs[index] = site.build.take(inputs[index], site.axis(index), chosen)
    numbers = {"q_num_heads": len(heads), "kv_num_heads": len(counts) if is_even else len(heads)}
    given = {name: count for name, count in numbers.items() if name in site.node.attributes}
    outputs = list(site.copy(inputs, **given))
    for index in () if is_even else (1, 2):
        if index < len(outputs) and site.is_divided(first + index):
            outputs[index] = site.build.take(outputs[index], 1, starts)
    return outputs


@links("RotaryEmbedding")
def _rotary(node: ir.Node, source: Source) -> list[Link]:
    is_split_up = rank(source, node.inputs[0]) == 4
    x: list[Hashable] = ["batch", *["head"] * is_split_up, "token", None]
    labels: dict[int, Sequence[Hashable]] = {0: x, len(node.inputs): x}
    if optional_input(node, 3) is None:
        labels |= dict.fromkeys((1, 2), ("batch", "token", None))
    else:
        labels[3] = ("batch", "token")
    return [
        Link(link.axes, write=_write_rotary) if is_split_up and link.axes.get(0) == 1 else link
        for link in by_label(node, source, labels)
    ]


@rule("RotaryEmbedding")
def _rotary_heads(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    heads, dims = attribute(node, "num_heads", 0), source.dims(node.inputs[0])
    both = (0, len(node.inputs))
    if len(dims) == 3 and heads > 1 and position in both and at == Split(2, dims[2].fixed or 0):
        count = dims[2].fixed or 0
        maps = dict.fromkeys(both, runs(count, count // heads, heads))
        yield strategy(node, dict.fromkeys(both, at), heads, maps, write=_write_rotary)


def _write_rotary(site: Site) -> Sequence[ir.Value | None]:
    has_count = attribute(site.node, "num_heads", 0) and site.units
    return site.copy(num_heads=len(site.own_units)) if has_count else site.copy()
