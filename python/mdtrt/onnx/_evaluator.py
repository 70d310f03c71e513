"""Runs an ONNX model without TensorRT: our nodes in the library, the others in onnxruntime."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from mdtrt._cuda import Gpu
from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt._world import Memory, World, current_world
from mdtrt.onnx._convert import is_convertible
from mdtrt.onnx._files import load
from mdtrt.onnx._graphs import all_nodes
from mdtrt.onnx._loading import Source, reading
from mdtrt.onnx._nodes import layer_name
from mdtrt.onnx._program import Context, Program

_MEMORY: dict[str, Memory] = {"cpu": "host", "cuda": "gpu"}


class Evaluator:
    """Runs one rank's model, for checking it. Only mdtrt's nodes run on `device`.

    It belongs to the current `World`, else to one that takes its ranks from the launcher.
    """

    def __init__(self, model: Source, device: Literal["cpu", "cuda"] = "cpu") -> None:
        if device not in _MEMORY:
            raise Error(f"device must be 'cpu' or 'cuda', not {device!r}")
        self._world = current_world() or _launcher_world(_MEMORY[device])
        if self._world.memory != _MEMORY[device]:
            raise Error(
                f"device {device!r} needs World(memory={_MEMORY[device]!r}), "
                f"but the current world has memory={self._world.memory!r}"
            )
        gpu = Gpu() if device == "cuda" else None
        loaded = load(model)
        if node := next(filter(is_convertible, all_nodes(loaded.graph)), None):
            raise Error(
                f"{layer_name(node)}: this {node.op_type} is not mdtrt's; "
                "convert it with `python -m mdtrt.onnx`"
            )
        with reading(model):
            context = Context(loaded, gpu)
        self._inputs = {value.name: value for value in loaded.graph.inputs}
        self._weights = context.weights
        with self._world:
            self._program = Program(loaded.graph, context)

    @property
    def world(self) -> World:
        """The world that the model's plugins run in."""
        return self._world

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The model's outputs, in its order. Every collective runs, whether it is read or not."""
        required = {name for name, value in self._inputs.items() if not _is_optional(value)}
        if missing := sorted(required - feeds.keys()):
            raise Error(f"no value was given for the input {', '.join(missing)}")
        if unknown := [name for name in feeds if name not in self._inputs]:
            raise Error(f"the model has no input {unknown[0]}; it has {', '.join(self._inputs)}")
        inputs = [
            _checked(value, feeds[name]) if name in feeds else self._weights.get(value)
            for name, value in self._inputs.items()
        ]
        outputs = self._program.run(self._weights, inputs)
        # An output may be a weight, or a view of one, which the caller must not change.
        return [
            y.copy() if isinstance(y, np.ndarray) and not y.flags.writeable else y for y in outputs
        ]


@functools.cache
def _launcher_world(memory: Memory) -> World:
    return World(memory=memory)


def _is_optional(value: ir.Value) -> bool:
    return value.const_value is not None or isinstance(value.type, ir.OptionalType)


def _checked(declared: ir.Value, given: Any) -> Any:
    if not isinstance(declared.type, ir.TensorType):
        return given
    name, dtype = declared.name, declared.dtype.numpy()
    if not isinstance(given, np.ndarray | np.generic):
        raise Error(f"input {name} must be a NumPy array, not {type(given).__name__}")
    array = np.asarray(given, object if given.dtype.kind == "U" and dtype.hasobject else None)
    if array.dtype != dtype:
        raise Error(f"input {name} must be {dtype}, not {array.dtype}")
    dims = [dim if isinstance(dim, int) else -1 for dim in declared.shape or ()]
    fits = len(dims) == array.ndim and all(
        wanted < 0 or wanted == length for wanted, length in zip(dims, array.shape, strict=True)
    )
    if declared.shape is not None and not fits:
        raise Error(f"input {name} must have the shape {dims}, not {list(array.shape)}")
    return array
