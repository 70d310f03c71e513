"""TensorRT gives no plugin a uint8 tensor, so such data travels as fp16, which holds it exactly."""

from collections.abc import Callable

import onnx_ir as ir

from mdtrt.onnx import _graphs
from mdtrt.onnx._nodes import plugins, results, set_fields

_BYTE, _HALF = ir.DataType.UINT8, ir.DataType.FLOAT16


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
            cast = _cast(node.inputs[index], _HALF, names.new(f"{node.name}/widened"))
            node.graph.insert_before(node, cast)
            node.replace_input_with(index, cast.outputs[0])
        for y in outputs:
            cast = _cast(None, _BYTE, names.new(f"{node.name}/narrowed"))
            _graphs.take_over(y, cast.outputs[0])
            node.graph.insert_after(node, cast)
            _graphs.replace_outputs([node.graph], {y: cast.outputs[0]})
            y.name, y.type = names.new(f"{node.name}/wide"), ir.TensorType(_HALF)
            cast.replace_input_with(0, y)
            if "dtype" in node.attributes:
                set_fields(node, {"dtype": "fp16"})
        report(f"{node.name}: uint8 is cast to fp16 and back, since TensorRT gives a plugin none")


def _cast(x: ir.Value | None, to: ir.DataType, name: str) -> ir.Node:
    return ir.node("Cast", [x], {"to": int(to)}, outputs=[ir.Value(name=name)], name=name)
