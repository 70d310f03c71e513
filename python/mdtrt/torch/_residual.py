"""Recognises r = residual + [gate *] (all_reduce(x) + [bias]), backwards from r."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from mdtrt.torch._graph import VIEWS, arguments, is_call, is_tensor, same, value
from mdtrt.torch._match import Match, Ways, is_number, operands, parameter, uncast, widened_from


def summed(found: Match, r: Node) -> Iterator[Match]:
    dtype, shape = value(r).dtype, value(r).shape
    found, add = uncast(found.and_(new_residual=r), r)  # Some models gate and add in fp32.
    for total, addend in operands(add, "add"):
        residual = addend if add is r else widened_from(addend, dtype)
        if total is addend or not _has_shape(total, shape) or not _fits(residual, r, shape):
            continue
        for gated, biased in _gate(found.and_(add, residual=residual), total):
            for done, node in _bias(gated, biased):
                is_sum = is_call(node, "mdtrt::all_reduce") and node.kwargs["reduce_op"] == "sum"
                is_apart = {node, *done.inner}.isdisjoint(done.operands().values())
                if is_sum and value(node).dtype == dtype and is_apart:
                    yield done.and_(node, all_reduce=node)


def _gate(found: Match, node: Node) -> Ways:
    r = found.new_residual
    yield found, node
    found, node = uncast(found, node)
    for total, factor in operands(node, "mul"):
        if _has_shape(total, value(r).shape) and (gate := parameter(factor, r)):
            yield found.and_(node, gate=gate), total


def _bias(found: Match, node: Node) -> Ways:
    r, (found, node) = found.new_residual, _source(found, node)
    yield found, node
    row, shape = value(r).shape[-1:], value(node).shape
    for total, bias in operands(node, "add"):
        if (
            len(shape) > 1
            and same(shape[-1:], row)
            and _fits(bias, r, row)
            and _fits(total, r, shape)
        ):
            yield _source(found.and_(node, bias=bias), total)


def _source(found: Match, node: Any) -> tuple[Match, Node]:
    """Looks behind all that keeps the values and their order."""
    found, node = uncast(found, node)
    sources = [a for name in ("div", "mul") for a, b in operands(node, name) if is_number(b, 1)]
    if is_call(node, *VIEWS) or (is_call(node, "dropout") and not all(arguments(node)[1:])):
        sources = [node.args[0]]
    if sources and is_tensor(sources[0]) and value(sources[0]).dtype == value(node).dtype:
        return _source(found.and_(node), sources[0])
    return found, node


def _has_shape(node: Any, shape: Any) -> bool:
    return is_tensor(node) and same(value(node).shape, shape)


def _fits(node: Any, r: Node, shape: Any) -> bool:
    return _has_shape(node, shape) and value(node).dtype == value(r).dtype
