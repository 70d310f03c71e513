"""Lets each all-to-all do the work of the transposes, splits and concats around it."""

import functools
import logging
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from mdtrt._exchanges import Length, Plan, count_copies, plan_exchange
from mdtrt._layouts import Exchange, Reshape, Step, Transpose
from mdtrt.torch._graph import (
    VIEWS,
    aten,
    erase_unread,
    insert,
    is_call,
    is_written_between,
    length,
    op_name,
    value,
)
from mdtrt.torch._internals import is_contiguous_or_false, schema_of
from mdtrt.torch._steps import Link, links_around, shape_of

_log = logging.getLogger("mdtrt")


def fuse_exchanges(graph: Graph) -> None:
    for node in [node for node in graph.nodes if is_call(node, "mdtrt::all_to_all")]:
        links = links_around(node)
        if count_copies([link.step for link in links]) and (reason := _fuse(node, links)):
            _log.info("%s leaves the copies beside it: %s", node.name, reason)


def _fuse(exchange: Node, links: list[Link]) -> str | None:
    """Gives the reason if it does not."""
    tensors = [links[0].source, *(link.result for link in links)]
    if is_written_between(tensors[0], tensors[-1]):
        return "a tensor is written in place meanwhile"

    def can_replace(first: int, last: int) -> bool:
        return is_contiguous_or_false(value(tensors[last])) or not _needs_strides(exchange.graph)

    steps, shapes = [link.step for link in links], list(map(shape_of, tensors))
    plan = plan_exchange(steps, shapes, can_replace, _is_from_attention(tensors[0]))
    if plan is None:
        return "no choice of its axes saves a transpose or a concat"
    source, result = tensors[plan.first], tensors[plan.last]
    new = functools.reduce(functools.partial(_write, exchange, source, plan), plan.steps, source)
    if not is_contiguous_or_false(value(result)):
        _reshape_instead_of_view(result)
    elif not is_contiguous_or_false(value(new)):
        new = insert(exchange, aten.clone.default, new, memory_format=torch.contiguous_format)
    result.replace_all_uses_with(new)
    erase_unread(node for link in links[plan.first : plan.last] for node in link.nodes)
    _log.info("%s takes over %d copies, and ends in %s", exchange.name, plan.absorbed, new.name)
    return None


def _write(exchange: Node, source: Node, plan: Plan, x: Node, step: Step) -> Node:
    def size(recipe: Length) -> Any:
        terms = [length(exchange, source, axis) for axis in recipe.axes]
        terms += [recipe.times] if recipe.times != 1 or not terms else []
        whole = functools.reduce(functools.partial(insert, exchange, operator.mul), terms)
        return insert(exchange, operator.floordiv, whole, recipe.over) if recipe.over > 1 else whole

    if isinstance(step, Reshape):
        return insert(exchange, aten.reshape.default, x, list(map(size, step.shape)))
    if isinstance(step, Transpose):
        return insert(exchange, aten.permute.default, x, list(step.order))
    assert isinstance(step, Exchange)
    fields: dict[str, Any] = {**exchange.kwargs, "axis": step.axis, "concat_axis": step.concat_axis}
    fields["tag"] = plan.tag(fields.get("tag", 0))
    return insert(exchange, exchange.target, x, **fields)


def _is_from_attention(node: Any) -> bool:
    call = node.args[0] if node.target is operator.getitem else node
    return "attention" in op_name(call) or is_call(call, "bmm", "matmul")


def _needs_strides(graph: Graph) -> bool:
    """Whether a program could tell that a tensor's strides have changed, other than by `view`."""
    calls = (node for node in graph.nodes if op_name(node))
    return any(
        "stride" in op_name(it) or it.target is aten.view.dtype or schema_of(it.target).is_mutable
        for it in calls
    )


def _reshape_instead_of_view(changed: Node) -> None:
    """A later view may rest on the old strides."""
    node = changed
    while (node := node.next).op != "output":
        if is_call(node, *VIEWS):
            node.target = aten.reshape.default
