"""A rank's ONNX model as torch calls and plugins, in a form that a CUDA graph can capture."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from mdtrt._error import Error
from mdtrt._plugin import Plugin, Tensor
from mdtrt.llm._folder import CACHE, LOGITS, NEW_CACHE, TOKENS
from mdtrt.llm._models import DOMAIN, plugin_fields, read_graph, reading

TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,  # The tokens that chain the collectives.
}
_TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}
_ONNX_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
    onnx.TensorProto.INT64: torch.int64,
}

# Only as _decoder.py uses them. None may read a tensor on the host, which capture forbids.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": lambda x, to: x.to(_ONNX_TYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Equal": torch.eq,
    "Gather": operator.getitem,
    "Gemm": lambda x, w, bias=None, transB=0: torch.nn.functional.linear(
        x, w if transB else w.T, bias
    ),
    "Greater": torch.gt,
    "Identity": lambda x: x,
    "Less": torch.lt,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Or": torch.logical_or,
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "Reshape": lambda x, shape: x.reshape([n or x.shape[axis] for axis, n in enumerate(shape)]),
    "Sigmoid": torch.sigmoid,
    "Slice": lambda x, starts, ends, axes: x.narrow(axes[0], starts[0], ends[0] - starts[0]),
    "Softmax": lambda x, axis: x.softmax(axis),
    "Split": lambda x, sizes, axis: x.split(sizes, axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
    "Where": torch.where,
}
# Their operands after the first are shapes or axes, which torch takes as lists.
_TAKE_LISTS = {"ReduceMean", "Reshape", "Slice", "Split", "Unsqueeze"}


@dataclasses.dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    last_reads: set[str]


class TorchModel:
    """The model's weights on `device`, and its plugins in the current world.

    The model derives positions from the cache's length, which would give each step new shapes.
    Here the caller gives them, in place of the two Range nodes, so the cache may be padded.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        graph = read_graph(path)
        self._ranges = [node.output[0] for node in graph.node if node.op_type == "Range"]
        if len(self._ranges) != 2:
            raise _not_ours(path, f"{len(self._ranges)} Range nodes")
        constants = {tensor.name: tensor for tensor in graph.initializer}

        self._calls: list[_Call] = []
        needed = {LOGITS, NEW_CACHE}
        for node in reversed(graph.node):
            if node.op_type == "Range" or needed.isdisjoint(node.output):
                continue
            inputs = list(node.input)
            if node.domain == DOMAIN:
                plugin = Plugin(node.op_type, plugin_fields(node), node.name)
                function: Callable[..., Any] = functools.partial(_enqueue, plugin)
            elif node.op_type in _OPERATORS:
                lists = inputs[1:] if node.op_type in _TAKE_LISTS else []
                inputs = inputs[: len(inputs) - len(lists)]
                function = _bind(node, [constants[name] for name in lists])
            else:
                raise _not_ours(path, f"a {node.op_type} node")
            self._calls.append(_Call(function, inputs, list(node.output), set(inputs) - needed))
            needed.update(inputs)
        self._calls.reverse()

        with reading(path):
            self._weights = {
                name: _load(tensor, path.parent, device)
                for name, tensor in constants.items()
                if name in needed
            }

    def run(
        self, tokens: torch.Tensor, cache: torch.Tensor, positions: torch.Tensor, seen: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Queues a step on the current stream, and gives the logits and the new cache entries.

        `positions` are those of the tokens. `seen` has those of the cache's entries, then the same.
        """
        values = self._weights | {TOKENS: tokens, CACHE: cache}
        values.update(zip(self._ranges, (positions, seen), strict=True))
        for call in self._calls:
            results = call.function(*(values[name] for name in call.inputs))
            results = [results] if isinstance(results, torch.Tensor) else results
            values.update(zip(call.outputs, results, strict=True))
            for name in call.last_reads:  # Or every layer's attention scores would pile up.
                del values[name]
        return values[LOGITS], values[NEW_CACHE]


def _bind(node: onnx.NodeProto, constants: list[onnx.TensorProto]) -> Callable[..., Any]:
    function = _OPERATORS[node.op_type]
    lists = [numpy_helper.to_array(constant).tolist() for constant in constants]
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    return lambda *tensors: function(*tensors, *lists, **attributes)


def _enqueue(plugin: Plugin, *tensors: torch.Tensor) -> list[torch.Tensor]:
    first = tensors[0]
    inputs = [_describe(tensor.contiguous()) for tensor in tensors]
    due = plugin.describe_outputs(inputs)
    outputs = [first.new_empty(output.shape, dtype=TORCH_TYPES[output.dtype]) for output in due]
    stream = torch.cuda.current_stream().cuda_stream if first.is_cuda else 0
    plugin.enqueue(inputs, list(map(_describe, outputs)), stream)
    return outputs


def _describe(tensor: torch.Tensor) -> Tensor:
    return Tensor(_TYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr(), tensor)


def _load(tensor: onnx.TensorProto, folder: Path, device: torch.device) -> torch.Tensor:
    detached = onnx.TensorProto()  # Reading leaves the bytes in the message.
    detached.CopyFrom(tensor)
    array = numpy_helper.to_array(detached, str(folder))
    raw = torch.tensor(array.reshape(-1).view(np.uint8), device=device)  # torch refuses ml_dtypes.
    return raw.view(_ONNX_TYPES[tensor.data_type]).reshape(array.shape)


def _not_ours(path: Path, what: str) -> Error:
    return Error(f"{path} has {what}, so `build` did not write it; build the folder again")
