"""Every private name of Torch-TensorRT's that this package uses. Importing it imports that."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch_tensorrt
from torch.fx import GraphModule, Node
from torch_tensorrt.dynamo import _compiler
from torch_tensorrt.dynamo._engine_cache import BaseEngineCache
from torch_tensorrt.dynamo.conversion._ConverterRegistry import (
    DYNAMO_ATEN_CONVERTERS,
    dynamo_tensorrt_converter,
)
from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import ATEN_POST_LOWERING_PASSES

__all__ = ["ATEN_POST_LOWERING_PASSES", "dynamo_tensorrt_converter"]


def tensorrt_type(dtype: torch.dtype, kind: type) -> Any:
    return torch_tensorrt.dtype._from(dtype).to(kind)


def distributed_state(replace: Callable[[dict[str, Any]], object]) -> None:
    """Replaces the object that `distributed_context` writes its group to. It came with 2.12."""
    if importlib.util.find_spec("torch_tensorrt.distributed"):
        module: Any = importlib.import_module("torch_tensorrt.distributed._distributed")
        module._state = replace(vars(module._state))


def extend_cache_key(suffix_of: Callable[[GraphModule], str]) -> None:
    stock = BaseEngineCache.get_hash

    def get_hash(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        return stock(gm, *args, **kwargs) + suffix_of(gm)

    BaseEngineCache.get_hash = staticmethod(get_hash)


def restrict_collective_converters(allows: Callable[[Node, bool], bool]) -> None:
    """Its own converters of collectives take only nodes that `allows(node, is_native)` passes."""

    def restricted(support: Any) -> Any:
        is_native = getattr(support, "requires_native_multidevice", False)

        def validator(node: Node, settings: Any = None) -> bool:
            return allows(node, is_native) and bool(support.capability_validator(node, settings))

        return dataclasses.replace(support, capability_validator=validator)

    for target, supports in DYNAMO_ATEN_CONVERTERS.items():
        if "fused_nccl" in getattr(target, "__name__", ""):
            DYNAMO_ATEN_CONVERTERS[target] = list(map(restricted, supports))


def on_engine_built(listener: Callable[[Any, GraphModule], None]) -> None:
    """Tells `listener` of each engine's module, and the graph that it was made of."""
    stock = _compiler.convert_module

    def convert_module(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        engine = stock(module, *args, **kwargs)
        listener(engine, module)
        return engine

    _compiler.convert_module = convert_module


def around_engine_runs(around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Hands each run to `around(module, run)`. An exported program's engines have no module."""
    package = "torch_tensorrt.dynamo.runtime"
    for prefix in ("", "Python", "CudaGraphs"):
        name = f"{prefix}TorchTensorRTModule"
        if importlib.util.find_spec(path := f"{package}._{name}"):
            # Not `forward`, which TorchScript compiles.
            getattr(importlib.import_module(path), name).__call__ = lambda self, *args, **kwargs: (
                around(self, lambda: torch.nn.Module.__call__(self, *args, **kwargs))
            )
    if hasattr(torch.ops.tensorrt, "execute_engine"):
        op = torch.ops.tensorrt.execute_engine.default
        stock = op._op
        op._op = lambda *args, **kwargs: around(None, lambda: stock(*args, **kwargs))
