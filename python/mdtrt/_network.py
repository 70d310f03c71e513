"""Our plugins as layers of a TensorRT network that is built by hand."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from mdtrt._capi import library
from mdtrt._error import Error
from mdtrt._plugin import _TYPE_NAMES, FieldValue, Plugin, Tensor
from mdtrt._tensorrt import import_tensorrt, load

_TOKEN = "mdtrt_token"
_OF_THE_NETWORK = ("world_size", "rank", "model")


@dataclasses.dataclass
class _Chain:
    """Our layers in one network. It holds none of its objects, which would keep it alive."""

    # The bindings do not tie a plugin's life to its network's.
    plugins: dict[str, Any] = dataclasses.field(default_factory=dict)
    shared: dict[str, FieldValue] = dataclasses.field(default_factory=dict)
    last: int | None = None  # The last layer's index in the network.


_chains: weakref.WeakKeyDictionary[Any, _Chain] = weakref.WeakKeyDictionary()


def add_layer(
    network: Any,
    operation: str,
    inputs: Sequence[Any],
    *,
    name: str,
    world_size: int,
    **fields: FieldValue,
) -> Any:
    """Adds the plugin `operation` to `network`, after those added before, and gives its layer.

    `name` must be equal on all ranks. `rank` and `model`, once given, hold for the later layers.
    The last layer's token is the network's output `mdtrt_token`, unless you give `has_token`.
    """
    trt = _tensorrt_for(network)
    chain = _chains.setdefault(network, _Chain())
    if not name or name in chain.plugins:
        raise Error(f"give the layer a name of its own that is equal on all ranks, not {name!r}")
    if not isinstance(inputs, Sequence) or not all(isinstance(x, trt.ITensor) for x in inputs):
        raise Error(f"{name}: give the inputs as a list of ITensors, and leave absent ones out")
    earlier = None if chain.last is None else _last_output(network.get_layer(chain.last))
    after = [] if earlier is None or "has_after" in fields else [earlier]
    given: dict[str, FieldValue] = {"has_after": len(after), "has_token": 1, **chain.shared}
    given |= {"world_size": world_size, **fields}
    checked = Plugin(operation, given, name)
    if differing := [key for key, value in chain.shared.items() if given[key] != value]:
        raise Error(
            f"{name}: `{differing[0]}` is {given[differing[0]]!r}, but an earlier layer's is "
            f"{chain.shared[differing[0]]!r}; a network is one rank's shard of one model"
        )
    _check_inputs(checked, [*inputs, *after])

    plugin = create_plugin(trt, operation, name, checked.fields)
    layer = add_plugin(network, plugin, [*inputs, *after], name)
    layer.name, chain.plugins[name] = name, plugin
    chain.shared = {key: given[key] for key in _OF_THE_NETWORK if key in given}
    if earlier is not None and earlier.name == _TOKEN:
        earlier.name = f"{_TOKEN}_{len(chain.plugins) - 1}"
        if after:
            network.unmark_output(earlier)
    chain.last = network.num_layers - 1
    if "has_token" not in fields:  # The builder deletes a layer that no output needs.
        _last_output(layer).name = _TOKEN
        network.mark_output(_last_output(layer))
    return layer


def create_plugin(trt: Any, operation: str, name: str, fields: Mapping[str, FieldValue]) -> Any:
    """The plugin from `trt`'s registry. It must outlive the building of its network."""
    import numpy as np  # `import mdtrt` stays light.

    def encoded(field: FieldValue) -> tuple[Any, Any]:
        if isinstance(field, str):
            return np.frombuffer(field.encode(), np.int8), trt.PluginFieldType.CHAR
        if isinstance(field, float):
            return np.array([field], np.float32), trt.PluginFieldType.FLOAT32
        return np.array(field, np.int32, ndmin=1), trt.PluginFieldType.INT32

    creator = trt.get_plugin_registry().get_creator(operation, "1", "mdtrt")
    if creator is None:
        raise Error("TensorRT no longer has mdtrt's plugins; call mdtrt.load()", "environment")
    arrays = {key: encoded(field) for key, field in fields.items()}
    given = [trt.PluginField(key, *array) for key, array in arrays.items()]
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(given), trt.TensorRTPhase.BUILD)
    if plugin is None:
        raise Error(library().mdtrt_last_error().decode(errors="replace"))
    return plugin


def add_plugin(network: Any, plugin: Any, inputs: list[Any], name: str) -> Any:
    layer = network.add_plugin_v3(inputs, [], plugin)
    if layer is None:
        raise Error(f"TensorRT refused the layer {name}; its log says why")
    return layer


def _tensorrt_for(network: Any) -> Any:
    if not hasattr(network, "add_plugin_v3"):
        raise Error(
            f"this {type(network).__name__} has no add_plugin_v3. TensorRT-RTX takes plugins only "
            "from ONNX, so there write the model with mdtrt.onnx.make_node"
        )
    load()
    if not (trt := import_tensorrt()):
        raise Error("TensorRT is not installed; `pip install tensorrt`", "environment")
    return trt


def _check_inputs(plugin: Plugin, inputs: list[Any]) -> None:
    """TensorRT would find these faults only while building, and not say their cause."""
    try:
        shapes = [tuple(x.shape) for x in inputs]
    except ValueError:  # An earlier layer is at fault, and TensorRT has said so.
        return
    types = (_TYPE_NAMES.get(int(x.dtype), x.dtype.name) for x in inputs)
    plugin.describe_outputs(list(map(Tensor, types, shapes)))


def _last_output(layer: Any) -> Any:
    return layer.get_output(layer.num_outputs - 1)
