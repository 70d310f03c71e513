"""Our ops as the ONNX nodes that TensorRT's parser turns into plugins."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from mdtrt._error import Error
from mdtrt.torch._dequantize import DEQUANTIZE, NVFP4_BLOCK
from mdtrt.torch._identity import Identity, weights_of
from mdtrt.torch._internals import after_onnx_translation, onnx_recorder
from mdtrt.torch._operations import Operation
from mdtrt.torch._ops import OPS

_log = logging.getLogger("mdtrt")
_MARK = "mdtrt.torch"  # A node's `meta` holds its fields as given, and the user's Identity.


def onnx_translations(
    *, any_rank: bool = False, model_id: int | None = None
) -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` for `torch.onnx.export`.

    The arguments are those of `fuse`, for calls that it has not seen.
    """
    identity = Identity(any_rank, model_id)
    _join_exporter()
    table = {op: _translation(operation, identity) for op, operation in OPS.items()}
    return table | {DEQUANTIZE: _dequantize}


@functools.cache
def _join_exporter() -> None:
    after_onnx_translation(_finish)


def _translation(operation: Operation, identity: Identity) -> Callable[..., Any]:
    from mdtrt.onnx._nodes import plugin_node

    def translate(*args: Any, **kwargs: Any) -> Any:
        call = operation.bind(args, kwargs)
        fields: dict[str, Any] = call.fields
        node = plugin_node(operation.plugin, [*call.inputs.values()], name=operation.name, **fields)
        node.version, node.meta[_MARK] = 1, (fields, identity)
        onnx_recorder().nodes.append(node)
        return list(node.outputs) if operation.returns_list else node.outputs[0]

    return translate


def _finish(model: Any, program: ExportedProgram) -> None:
    """What needs the whole model: its number, and one chain through all its collectives."""
    from onnx_ir.passes.common import InlinePass

    from mdtrt.onnx._bytes import widen_bytes
    from mdtrt.onnx._chain import chain
    from mdtrt.onnx._nodes import adopt_plugins, set_fields

    def ours(*graphs: Any) -> list[Any]:
        return [node for graph in graphs for node in graph.all_nodes() if _MARK in node.meta]

    if not (nodes := ours(model.graph, *model.functions.values())):
        return
    calls, (identity, *_) = zip(*(node.meta[_MARK] for node in nodes), strict=True)
    for node, fields in zip(nodes, identity.missing(calls, weights_of(program)), strict=True):
        set_fields(node, fields)
    if ours(*model.functions.values()):  # The branches of torch.cond.
        InlinePass()(model)
    adopt_plugins(model)
    widen_bytes(model, lambda value: value.dtype, _log.info)
    chain(model, _log.info)


def _dequantize(q: Any, scale: Any, block_scales: Any, dtype: int) -> Any:
    import onnx_ir

    def add(operation: str, *inputs: Any, **attributes: Any) -> Any:
        onnx_recorder().nodes.append(node := onnx_ir.node(operation, inputs, attributes))
        return node.outputs[0]

    opset = onnx_recorder().opset.version
    if opset < (needed := 19 if block_scales is None else 23):
        raise Error(f"this quantised norm needs opset_version={needed} or later, not {opset}")
    scale = add("Squeeze", scale) if len(scale.shape) else scale
    if block_scales is None:
        result = add("DequantizeLinear", q, scale)
    else:
        scales = add("DequantizeLinear", block_scales, scale)
        result = add("DequantizeLinear", q, scales, axis=-1, block_size=NVFP4_BLOCK)
    return add("Cast", result, to=int(dtype))
