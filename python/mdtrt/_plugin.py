"""The plugins without TensorRT, on raw memory."""

import copy
import ctypes
import dataclasses
import functools
import json
import numbers
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mdtrt import _capi
from mdtrt._error import Error
from mdtrt._world import current_world

FieldValue = int | float | str | bytes | Sequence[int]

_TYPE_CODES = {
    "fp32": 0,
    "fp16": 1,
    "int8": 2,
    "int32": 3,
    "bool": 4,
    "uint8": 5,
    "fp8": 6,
    "bf16": 7,
    "int64": 8,
    "fp4": 10,
}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_FIELD_FLOAT64, _FIELD_CHAR, _FIELD_BYTES, _FIELD_INT64 = 2, 6, 8, 10


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A dense row-major tensor at `address`. `owner` is kept alive while a call waits."""

    dtype: str
    shape: tuple[int, ...]
    address: int = 0
    owner: object = dataclasses.field(default=None, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class DimRule:
    """An output's length: `shapes[input][axis] * times // over`, or with no input `times`."""

    input: int | None
    axis: int
    times: int
    over: int


class Plugin:
    """One layer's plugin, made in the current world from its fields or from `{"state": bytes}`."""

    def __init__(self, operation: str, fields: Mapping[str, FieldValue], name: str = "") -> None:
        values = {key: _encode(key, value) for key, value in fields.items()}
        encoded = [
            _capi.Field(_capi.text("a field's name", key), ctypes.addressof(data), code, len(data))
            for key, (code, data) in values.items()
        ]
        handle = ctypes.c_void_p()
        _capi.library().mdtrt_plugin_create(
            _capi.text("operation", operation),
            _capi.text("name", name),
            (_capi.Field * len(encoded))(*encoded),
            len(encoded),
            handle,
        )
        self._adopt(handle)

    def _adopt(self, handle: ctypes.c_void_p) -> None:
        _capi.release_with(self, _capi.library().mdtrt_plugin_destroy, handle)
        world = current_world()
        self._handle = handle
        self._on_host = world is not None and world.memory == "host"
        self._in_use = threading.Lock()

    def _call(self, function: Any, *arguments: object) -> None:
        if not self._in_use.acquire(blocking=False):
            raise Error("the plugin is still in another call; attach() one for each thread")
        try:
            function(self._handle, *arguments)
        finally:
            self._in_use.release()

    def attach(self) -> "Plugin":
        """The same layer for a further context, in the current world, on a channel of its own."""
        handle = ctypes.c_void_p()
        self._call(_capi.library().mdtrt_plugin_attach, handle)
        attached = copy.copy(self)
        attached._adopt(handle)
        return attached

    @property
    def state(self) -> bytes:
        """What an engine would save."""
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        self._call(_capi.library().mdtrt_plugin_state, data, size)
        return ctypes.string_at(data, size.value)

    @property
    def fields(self) -> dict[str, FieldValue]:
        """Every field's value, with defaults filled in."""
        return dict(self._json(_capi.library().mdtrt_plugin_fields))

    def output_dims(self, shapes: Sequence[Sequence[int]]) -> list[list[DimRule]]:
        """How the outputs' shapes follow from the inputs', in which -1 is any length."""
        inputs = _tensors([Tensor("fp32", tuple(shape)) for shape in shapes])
        outputs = self._json(_capi.library().mdtrt_plugin_output_dims, inputs, len(inputs))
        return [[DimRule(**rule) for rule in output] for output in outputs]

    def _json(self, function: Any, *arguments: object) -> Any:
        text = ctypes.c_char_p()
        self._call(function, *arguments, text)
        return json.loads(text.value or b"")

    @property
    def output_count(self) -> int:
        """How many outputs the plugin has."""
        count = ctypes.c_int32()
        self._call(_capi.library().mdtrt_plugin_output_count, count)
        return count.value

    def describe_outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Checks the inputs' types and shapes, and gives the outputs', with no address."""
        outputs = (_capi.Tensor * self.output_count)()
        describe = _capi.library().mdtrt_plugin_describe_outputs
        self._call(describe, _tensors(inputs), len(inputs), outputs, len(outputs))
        return [Tensor(_TYPE_NAMES[t.type], tuple(t.dims[: t.dim_count])) for t in outputs]

    def enqueue(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], stream: int = 0) -> None:
        """Queues the call on `stream`, a cudaStream_t. In host memory, runs it and waits."""

        def run() -> None:
            self._call(
                _capi.library().mdtrt_plugin_enqueue,
                *(_tensors(inputs), len(inputs), _tensors(outputs), len(outputs)),
                _capi.address("stream", stream),
            )

        if self._on_host:
            _capi.interruptibly(run)
        else:
            run()


def _encode(name: str, value: object) -> tuple[int, "ctypes.Array[Any]"]:
    """A field's type code and values, at full width, so that the library judges the true value."""
    what = f"field `{name}`"
    if isinstance(value, bytes):
        return _FIELD_BYTES, ctypes.create_string_buffer(value, len(value))
    if isinstance(value, str):
        return _FIELD_CHAR, ctypes.create_string_buffer(_capi.text(what, value))
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return _FIELD_FLOAT64, (ctypes.c_double * 1)(float(value))
    if isinstance(value, set | frozenset | Mapping):
        raise Error(f"{what} is ordered, so give a list, not a {type(value).__name__}")
    items = value if isinstance(value, Iterable) else [value]
    integers = [_capi.integer(what, item, -(2**63), 2**63 - 1) for item in items]
    return _FIELD_INT64, (ctypes.c_int64 * len(integers))(*integers)


def _tensors(tensors: Sequence[Tensor]) -> "ctypes.Array[_capi.Tensor]":
    encoded = (_capi.Tensor * len(tensors))()
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise Error(f"a plugin takes mdtrt.Tensor, not {type(tensor).__name__}")
        encoded[index] = _description(tensor.dtype, *tensor.shape)
        encoded[index].data = _capi.address("a tensor's address", tensor.address)
    return encoded


@functools.lru_cache(maxsize=256, typed=True)  # Encoding costs more than a small collective.
def _description(dtype: str, *shape: int) -> _capi.Tensor:
    if dtype not in _TYPE_CODES:
        raise Error(f"type {dtype} is not one of {', '.join(_TYPE_CODES)}")
    count = _capi.integer("the number of axes", len(shape), 0, _capi.MAX_DIMS)
    dims = tuple(_capi.integer("an axis's length", length, -1, 2**63 - 1) for length in shape)
    return _capi.Tensor(None, _TYPE_CODES[dtype], count, dims)
