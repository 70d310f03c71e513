"""An AllToAll and the transposes, splits and concats around it as one AllToAll."""

import functools

import numpy as np
import onnx_ir as ir

from mdtrt._exchanges import Length, count_copies, plan_exchange
from mdtrt._layouts import Exchange, Reshape, Step, Transpose
from mdtrt.onnx._editor import Editor, Fusion, NoMatch, NothingToFuse
from mdtrt.onnx._graphs import is_op, subgraphs
from mdtrt.onnx._lengths import UNREADABLE, Lengths
from mdtrt.onnx._nodes import DOMAIN, node_fields
from mdtrt.onnx._steps import Link, links_around
from mdtrt.onnx._types import TensorType


def match_exchange(graph: Editor, exchange: ir.Node) -> Fusion:
    """An AllToAll with the axes that leave the fewest copies beside it, or NoMatch."""
    lengths = Lengths(graph)
    try:
        links = links_around(graph, lengths, exchange)
        values = [links[0].source, *(link.result for link in links)]
        shapes = list(map(lengths.shape, values))
    except (*UNREADABLE, ZeroDivisionError):
        raise NoMatch(f"the shape of {exchange.inputs[0].name} cannot be inferred") from None
    steps = [link.step for link in links]
    if not count_copies(steps):
        raise NothingToFuse

    def can_replace(first: int, last: int) -> bool:
        return _shapes_stay_within(graph, links[first:last])

    plan = plan_exchange(steps, shapes, can_replace, _is_from_attention(graph, values[0]))
    if plan is None:
        raise NoMatch("no choice of its axes saves a transpose or a concat")
    middle, step = next(it for it in enumerate(plan.steps) if isinstance(it[1], Exchange))
    assert isinstance(step, Exchange)
    fields, source = node_fields(exchange), values[plan.first]
    write = _Writer(graph, exchange, source).write
    return Fusion(
        f"{plan.absorbed} of the copies between {source.name} and {values[plan.last].name}",
        "AllToAll",
        fields
        | {"axis": step.axis, "concat_axis": step.concat_axis, "tag": plan.tag(fields["tag"])},
        [lambda: functools.reduce(write, plan.steps[:middle], source)],
        [values[plan.last]],
        finish=lambda y: functools.reduce(write, plan.steps[middle + 1 :], y),
    )


def _is_from_attention(graph: Editor, value: ir.Value) -> bool:
    node = value.producer()
    return is_op(node, "Attention") or (
        is_op(node, "MatMul") and not graph.is_fixed(node.inputs[1])
    )


def _shapes_stay_within(graph: Editor, links: list[Link]) -> bool:
    """Whether only these links need the shapes of their tensors after the exchange."""
    middle = next(index for index, link in enumerate(links) if isinstance(link.step, Exchange))
    inside = {node for link in links for node in link.nodes}
    gone = [x for link in links[middle:] for node in link.nodes for x in node.outputs]
    pending = [x for x in gone if x is not links[-1].result]
    pending = [y for x in pending for it in x.consumers() if is_op(it, "Shape") for y in it.outputs]
    while pending:
        readers = [node for node in pending[-1].consumers() if node not in inside]
        if graph.is_output(pending.pop()) or any(
            it.domain == DOMAIN or subgraphs(it) for it in readers
        ):
            return False
        inside.update(readers)
        pending += [value for node in readers for value in node.outputs]
    return True


class _Writer:
    """Adds a plan's reshapes and transposes, whose lengths come from `source`."""

    def __init__(self, graph: Editor, exchange: ir.Node, source: ir.Value) -> None:
        self._graph, self._exchange, self._source = graph, exchange, source

    def write(self, x: ir.Value, step: Step) -> ir.Value:
        if isinstance(step, Transpose):
            y = self._node("Transpose", x, perm=list(step.order))
        else:
            assert isinstance(step, Reshape)
            if any(length.axes for length in step.shape):
                shape = self._node("Concat", *map(self._length, step.shape), axis=0)
            else:
                shape = self._numbers(*(length.times for length in step.shape))
            y = self._node(
                "Reshape", x, shape, **{"allowzero": 1} if self._graph.opset >= 14 else {}
            )
        self._graph.types[y] = TensorType(self._graph.types[self._source].element)
        return y

    def _length(self, length: Length) -> ir.Value:
        terms = [self._node("Gather", self._shape, self._numbers(axis)) for axis in length.axes]
        terms += [self._numbers(length.times)] if length.times != 1 or not terms else []
        result = functools.reduce(lambda a, b: self._node("Mul", a, b), terms)
        return result if length.over == 1 else self._node("Div", result, self._numbers(length.over))

    @functools.cached_property
    def _shape(self) -> ir.Value:
        return self._node("Shape", self._source)

    def _numbers(self, *numbers: int) -> ir.Value:
        return self._graph.add_constant(
            f"{self._exchange.name}/lengths", np.array(numbers, np.int64)
        )

    def _node(self, op_type: str, *inputs: ir.Value, **options: object) -> ir.Value:
        name = f"{self._exchange.name}/{op_type}"
        return self._graph.add_node(self._exchange, op_type, list(inputs), name, **options)
