"""Torch-TensorRT's converters for our ops. Import it only once Torch-TensorRT has been."""

import dataclasses
import itertools
from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node
from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor, set_layer_name

from mdtrt._network import add_plugin, create_plugin
from mdtrt.torch._dequantize import DEQUANTIZE
from mdtrt.torch._graph import value
from mdtrt.torch._ops import OPS
from mdtrt.torch._ordering import ORDER_AFTER
from mdtrt.torch._torch_tensorrt_internals import dynamo_tensorrt_converter, tensorrt_type

_numbers = itertools.count()


@dataclasses.dataclass
class _Network:
    """What we keep while one network is made."""

    number: int = dataclasses.field(default_factory=_numbers.__next__)
    token: Any = None
    # The bindings do not tie a plugin's life to its network's.
    plugins: list[Any] = dataclasses.field(default_factory=list)

    @staticmethod
    def of(context: Any) -> "_Network":
        network: _Network = vars(context).get("mdtrt") or _Network()
        context.mdtrt = network
        return network


def takes_plugins(*_: object) -> bool:
    """TensorRT-RTX's networks do not, so there our ops run between its engines."""
    return hasattr(trt.INetworkDefinition, "add_plugin_v3")


def _takes_call(node: Node, *_: object) -> bool:
    """TensorRT gives no plugin a uint8 tensor."""
    types = (getattr(value(it), "dtype", None) for it in (node, *node.all_input_nodes))
    return takes_plugins() and torch.uint8 not in types


def _takes_tie(node: Node, *_: object) -> bool:
    return takes_plugins() and not node.args[2]


def register() -> None:
    converters: dict[Any, Any] = dict.fromkeys(OPS, _add_plugin)
    for op, converter in (converters | {DEQUANTIZE: _dequantize, ORDER_AFTER: _tie}).items():
        validator = _takes_tie if op is ORDER_AFTER else _takes_call
        options = {"capability_validator": validator, "supports_dynamic_shapes": True}
        dynamo_tensorrt_converter(op, **options)(converter)


def _add_plugin(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    call, network = OPS[target].bind(args, kwargs), _Network.of(context)
    after = [] if network.token is None else [network.token]
    fields = call.fields | {"has_after": len(after), "has_token": 1}
    tensors = [
        get_trt_tensor(context, x, f"{name}_{role}", min_rank=0) for role, x in call.inputs.items()
    ]
    # Layers of equal name and fields count as contexts of one engine, and get channels of their
    # own. A rank that compiles a function again would then no longer meet those that do not.
    plugin = create_plugin(trt, call.operation.plugin, f"{name}#{network.number}", fields)
    network.plugins.append(plugin)
    layer = add_plugin(context.net, plugin, tensors + after, name)
    set_layer_name(layer, target, name)
    *outputs, network.token = map(layer.get_output, range(layer.num_outputs))
    return outputs if call.operation.returns_list else [*outputs, network.token][0]


def _tie(context: Any, target: Any, args: Any, _: Any, name: str) -> Any:
    """x minus the last token, which holds 0. Adding it would turn -0.0 into 0.0."""
    x, token = get_trt_tensor(context, args[0], f"{name}_x", min_rank=0), _Network.of(context).token
    if token is None:  # The earlier collective has run before this engine.
        layer = context.net.add_identity(x)
    else:
        zero = context.net.add_shuffle(context.net.add_cast(token, x.dtype).get_output(0))
        zero.reshape_dims = (1,) * len(x.shape)
        layer = context.net.add_elementwise(x, zero.get_output(0), trt.ElementWiseOperation.SUB)
    set_layer_name(layer, target, name)
    return layer.get_output(0)


def _dequantize(context: Any, target: Any, args: Any, _: Any, name: str) -> Any:
    q, scale, block_scales, dtype = args
    output_type = tensorrt_type(dtype, trt.DataType)
    result = get_trt_tensor(context, scale, f"{name}_scale")
    # Block scales are themselves quantised, so they come first and scale the data.
    for index, data in enumerate([q] if block_scales is None else [block_scales, q]):
        layer = context.net.add_dequantize(data, result, output_type)
        if block_scales is not None:
            layer.axis = len(data.shape) - 1
        set_layer_name(layer, target, f"{name}_{index}")
        result = layer.get_output(0)
    return result
