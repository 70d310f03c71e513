"""Puts the fused op in the place of each pattern."""

import logging
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from mdtrt.torch._collectives import communicates
from mdtrt.torch._dequantize import DEQUANTIZE
from mdtrt.torch._graph import (
    as_constant,
    aten,
    between,
    erase_unread,
    insert,
    is_call,
    is_written_between,
    lengths,
    same,
    value,
)
from mdtrt.torch._internals import is_erased, to_copy
from mdtrt.torch._match import Match, Quantizer
from mdtrt.torch._operations import OPERATIONS
from mdtrt.torch._ops import op_of
from mdtrt.torch._patterns import matches, objection

_log = logging.getLogger("mdtrt")


def fuse_norms(graph: Graph) -> None:
    sums = [node for node in graph.nodes if is_call(node, "mdtrt::all_reduce")]
    reasons: dict[Node, str] = {}
    # From the end, so that the longest form of each pattern is met first.
    for node in reversed(list(graph.nodes) if sums else []):
        for found in () if is_erased(node) else matches(node):
            if reason := objection(found) or _obstacle(found):
                reasons.setdefault(found.all_reduce, reason)
            else:
                _fuse(found)
                break
    for node in sums:
        if not is_erased(node):
            reason = reasons.get(node, "it is no sum that a residual and a known norm follow")
            _log.info("%s stays a plain all-reduce: %s", node.name, reason)


def _place(found: Match) -> Node:
    """The fused op runs where the residual is added, but before any later collective."""
    passed = filter(communicates, between(found.all_reduce, found.new_residual))
    place: Node = next(passed, found.new_residual)
    return place


def _obstacle(found: Match) -> str | None:
    """Why the fused op cannot run in its place."""
    if _late_inputs(found) is None:
        if (place := _place(found)) is not found.new_residual:
            return f"fusing would move it past the collective {place.name}"
        return "the norm's weight, shift or scale is not ready when the residual is added"
    if is_written_between(found.all_reduce, found.result, found.inner):
        return "a tensor is written in place before the norm ends"
    epsilon = as_constant(found.epsilon)
    if epsilon is None or not 0 <= epsilon < torch.finfo(torch.float32).max:
        return "the norm's epsilon is not a constant of 0 or more"
    return None


def _fuse(found: Match) -> None:
    operation = OPERATIONS["AllReduceLayerNorm" if found.is_centred else "AllReduceRmsNorm"]
    place, quantizer, inputs = _place(found), found.quantizer, found.operands()
    for node in _late_inputs(found) or []:
        place.prepend(node)

    x = found.all_reduce.args[0]
    if not same(value(x).shape, value(found.residual).shape):
        x = insert(place, aten.reshape.default, x, lengths(place, found.residual))
    weight = found.weight or _filled(place, x, [int(value(x).shape[-1])], 1.0)
    scale = quantizer and _scale(place, x, quantizer)
    inputs |= {"x": x, "weight": weight, "scale": scale}
    fields = operation.keywords(found.all_reduce.kwargs)
    fields |= {"epsilon": as_constant(found.epsilon), "weight_offset": found.weight_offset}
    fields["quant"] = quantizer.kind if quantizer else "none"
    fused = insert(place, op_of(operation), *operation.arguments(inputs), **fields)

    y, new_residual, *blocks = (
        insert(place, operator.getitem, fused, index) for index in range(len(value(fused)))
    )
    if quantizer and quantizer.dequantizes:
        block_scales = blocks[0] if blocks else None
        y = insert(place, DEQUANTIZE, y, scale, block_scales, value(found.result).dtype)
    found.result.replace_all_uses_with(y)
    found.new_residual.replace_all_uses_with(new_residual)
    erase_unread([*found.inner, found.new_residual])
    names = found.all_reduce.name, found.result.name, fused.name
    _log.info("%s and the norm that ends in %s are fused into %s", *names)


def _late_inputs(found: Match) -> list[Node] | None:
    """The nodes that must move ahead of the fused op, or None if they cannot."""
    inputs: list[Any] = [*found.operands().values(), found.quantizer and found.quantizer.factor]
    place = _place(found)
    late, pending = set(), [node for node in inputs if isinstance(node, Node)]
    while pending:
        node = pending.pop()
        if node in found.inner or node is place:
            return None
        if node > place and node not in late:
            if node.is_impure() or communicates(node):
                return None
            late.add(node)
            pending += node.all_input_nodes
    return sorted(late)


def _scale(place: Node, x: Node, quantizer: Quantizer) -> Node:
    scale = quantizer.factor
    if not isinstance(scale, Node):
        scale = _filled(place, x, [1], scale)
    if value(scale).dtype != torch.float32 or value(scale).device != value(x).device:
        options = {"dtype": torch.float32, "device": value(x).device}
        scale = insert(place, to_copy, scale, **options)
    if quantizer.inverted:
        scale = insert(place, aten.reciprocal.default, scale)
    if quantizer.divisor != 1:
        scale = insert(place, aten.div.Tensor, scale, quantizer.divisor)
        # A layer that calibration never reached has amax 0.
        scale = insert(place, aten.clamp.default, scale, torch.finfo(torch.float32).tiny)
    return scale


def _filled(place: Node, beside: Node, shape: list[int], number: float) -> Node:
    options = {"dtype": torch.float32, "device": value(beside).device}
    return insert(place, aten.full.default, shape, float(number), **options)
