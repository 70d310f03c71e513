"""If, Loop, Scan and SequenceMap, for bodies that onnxruntime cannot run by itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from mdtrt._dtypes import Array
from mdtrt.onnx._graphs import attributes

Bodies = Mapping[str, Callable[[Sequence[Any]], list[Any]]]
TypeOf = Callable[[ir.Value], onnx.TypeProto]


def _if(node: ir.Node, inputs: list[Any], bodies: Bodies, type_of: TypeOf) -> list[Any]:
    return bodies["then_branch" if inputs[0].item() else "else_branch"]([])


def _loop(node: ir.Node, inputs: list[Any], bodies: Bodies, type_of: TypeOf) -> list[Any]:
    body = attributes(node)["body"]
    trips, condition = [*inputs, None, None][:2]
    carried = inputs[2:]
    rows: list[list[Array]] = []
    going = condition is None or condition.item()
    # Some exporters declare these two as vectors of one.
    count_shape, going_shape = ((1,) * len(value.shape or ()) for value in body.inputs[:2])
    while going and (trips is None or len(rows) < trips.item()):
        counters = [np.full(count_shape, len(rows), np.int64), np.full(going_shape, True)]
        condition, *results = bodies["body"]([*counters, *carried])
        going, carried = condition.item(), results[: len(carried)]
        rows.append(results[len(carried) :])
    scanned = enumerate(body.outputs[1 + len(carried) :])
    return carried + [_stack([row[i] for row in rows], 0, it, type_of) for i, it in scanned]


def _scan(node: ir.Node, inputs: list[Any], bodies: Bodies, type_of: TypeOf) -> list[Any]:
    options = attributes(node)

    def layout(side: str, index: int) -> tuple[int, int]:
        axes, directions = (options.get(f"scan_{side}_{it}") for it in ("axes", "directions"))
        return axes[index] if axes else 0, -1 if directions and directions[index] else 1

    states, sequences, rows = inputs[: -options["num_scan_inputs"]], [], []
    for index, x in enumerate(inputs[len(states) :]):
        axis, step = layout("input", index)
        sequences.append(np.moveaxis(x, axis, 0)[::step])
    for slices in zip(*sequences, strict=True):
        results = bodies["body"]([*states, *map(np.asarray, slices)])
        states = results[: len(states)]
        rows.append(results[len(states) :])
    stacked = []
    for index, value in enumerate(options["body"].outputs[len(states) :]):
        axis, step = layout("output", index)
        stacked.append(_stack([row[index] for row in rows[::step]], axis, value, type_of))
    return states + stacked


def _sequence_map(node: ir.Node, inputs: list[Any], bodies: Bodies, type_of: TypeOf) -> list[Any]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [bodies["body"](row) for row in zip(*columns, strict=True)]
    return [[row[index] for row in rows] for index in range(len(node.outputs))]


def _stack(arrays: list[Array], axis: int, value: ir.Value, type_of: TypeOf) -> Array:
    if arrays:
        return np.stack(arrays, axis)
    tensor = type_of(value).tensor_type
    shape = [0, *(dim.dim_value for dim in tensor.shape.dim)]
    return np.moveaxis(np.empty(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)), 0, axis)


OPERATORS = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
