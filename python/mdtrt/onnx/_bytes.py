"""TensorRT gives no plugin a uint8 tensor, so such data travels as fp16, which holds it exactly."""

from collections.abc import Callable

import onnx_ir as ir

from mdtrt.onnx import _graphs
from mdtrt.onnx._nodes import DOMAIN, plugins, results, set_fields

_BYTE, _HALF = ir.DataType.UINT8, ir.DataType.FLOAT16
_WIDER = [ir.DataType[name] for name in ("FLOAT", "FLOAT16", "BFLOAT16", "INT32", "INT64")]


def widen_bytes(
    model: ir.Model, element_of: Callable[[ir.Value], int | None], report: Callable[[str], object]
) -> None:
    """Puts casts around each plugin of an unchained model that takes or gives uint8."""
    found = []
    for node in plugins(model.graph):
        inputs = [index for index, x in enumerate(node.inputs) if element_of(x) == _BYTE]
        outputs = [y for y in results(node) if element_of(y) == _BYTE]
        found += [(node, inputs, outputs)] if inputs or outputs else []
    if not found:
        return
    names = _graphs.Names(model.graph)
    for node, inputs, outputs in found:
        for index in inputs:
            if (x := node.inputs[index]).dtype != _HALF:  # An earlier plugin's is wide already.
                cast = _cast(x, _HALF, names.new(f"{node.name}/widened"))
                node.graph.insert_before(node, cast)
                node.replace_input_with(index, cast.outputs[0])
        for y in outputs:
            _widen_result(node, y, names)
        report(f"{node.name}: its uint8 travels as fp16, since TensorRT gives a plugin none")


def _widen_result(node: ir.Node, y: ir.Value, names: _graphs.Names) -> None:
    """TensorRT has uint8 only in a network's inputs and outputs, so cast back only where needed."""
    if y.is_graph_output() or not all(map(_takes_either, y.consumers())):
        cast = _cast(None, _BYTE, names.new(f"{node.name}/narrowed"))
        readers = [use for use in y.uses() if _takes_either(use.node)]
        _graphs.take_over(y, cast.outputs[0])
        node.graph.insert_after(node, cast)
        _graphs.replace_outputs([node.graph], {y: cast.outputs[0]})
        y.name = names.new(f"{node.name}/wide")
        for reader, index in [*readers, (cast, 0)]:
            reader.replace_input_with(index, y)
    y.type = ir.TensorType(_HALF)
    if "dtype" in node.attributes:
        set_fields(node, {"dtype": "fp16"})


def _takes_either(node: ir.Node) -> bool:
    is_exact_cast = _graphs.is_op(node, "Cast") and _graphs.attributes(node).get("to") in _WIDER
    return is_exact_cast or node.domain == DOMAIN or _graphs.is_op(node, "Shape")


def _cast(x: ir.Value | None, to: ir.DataType, name: str) -> ir.Node:
    return ir.node("Cast", [x], {"to": int(to)}, outputs=[ir.Value(name=name)], name=name)
