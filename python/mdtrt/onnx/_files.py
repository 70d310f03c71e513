"""Models as onnx-ir objects, whose weights stay in their files until they are needed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from mdtrt._error import Error
from mdtrt.onnx._graphs import all_graphs, sort_nodes
from mdtrt.onnx._loading import Source, inline_functions, open_model, reading
from mdtrt.onnx._nodes import adopt_plugins

_ALIGNMENT = 4096


def load(source: Source, *, inline: bool | Callable[[onnx.ModelProto], bool] = True) -> ir.Model:
    """A private copy of the model: sorted, dense, and with its functions inlined if asked."""
    proto = open_model(source)
    if proto.functions and (inline(proto) if callable(inline) else inline):
        inline_functions(proto)
    with reading(source):
        try:
            model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            raise ValueError(_root_cause(error)) from error
        model.meta["files"] = set()  # Those that its weights come from.
        for tensor, replace in stored_tensors(model):
            _check_tensor(tensor)
            if isinstance(tensor, ir.ExternalTensor) and not isinstance(source, onnx.ModelProto):
                located = _located(tensor, Path(source))
                model.meta["files"].add(Path(located.path))
                replace(in_memory(located) if is_small(located) else located)
    adopt_plugins(model)
    sort_nodes(model.graph)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with its weights in it, but for those whose folder is not known."""
    with _replacing(model, lambda it: in_memory(it) if _is_in_a_file(it) else it):
        return _serialize(model)


def write(model: ir.Model, path: Path, data: Path | None = None) -> None:
    """Writes all but the small weights to `data`, by default PATH.data, one at a time."""
    data = data or data_file(path)
    with data.open("wb") as file:

        def store(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if is_small(tensor) or tensor.dtype == ir.DataType.STRING:
                return in_memory(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            tensor.tofile(file)
            return _external(tensor, data.name, offset, file.tell() - offset)

        with _replacing(model, store):
            proto = _serialize(model)
    onnx.save(proto, path)


def data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def is_small(tensor: ir.TensorProtocol) -> bool:
    """Whether it may be a shape, a list of axes or a scalar, whose value matters to a pattern."""
    return bool(tensor.size <= 64)


def is_out_of_reach(tensor: ir.TensorProtocol) -> bool:
    """A ModelProto does not say in which folder its external weights are."""
    return isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir


def in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    proto = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    proto.raw_data = tensor.tobytes()
    tensor.release()  # Each mapping holds a file descriptor.
    return ir.serde.TensorProtoTensor(proto)


def stored_tensors(
    model: ir.Model,
) -> Iterator[tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]]:
    """Every initializer and tensor attribute, with a function that replaces it."""
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in (graph for root in roots for graph in all_graphs(root)):
        for value in graph.initializers.values():
            yield value.const_value, _initializer_setter(value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.value, _attribute_setter(node, name)


def _initializer_setter(value: ir.Value) -> Callable[[ir.TensorProtocol], None]:
    return lambda tensor: setattr(value, "const_value", tensor)


def _attribute_setter(node: ir.Node, name: str) -> Callable[[ir.TensorProtocol], None]:
    return lambda tensor: node.attributes.update({name: ir.AttrTensor(name, tensor)})


@contextlib.contextmanager
def _replacing(
    model: ir.Model, convert: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for tensor, replace in stored_tensors(model):
            if (converted := convert(tensor)) is not tensor:
                replace(converted)
                restore.callback(replace, tensor)
        yield


def _serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise Error(f"the model is not valid ONNX: {_root_cause(error)}") from error
    return proto


def _root_cause(error: BaseException) -> str:
    return _root_cause(error.__cause__) if error.__cause__ else str(error)


def _is_in_a_file(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and bool(tensor.base_dir)


def _check_tensor(tensor: ir.TensorProtocol) -> None:
    if tensor.dtype == ir.DataType.UNDEFINED or any(length < 0 for length in tensor.shape):
        raise ValueError(f"the tensor {tensor.name} has no type, or a negative length")
    if isinstance(tensor, ir.serde.TensorProtoTensor) and not tensor.raw.HasField("raw_data"):
        onnx.numpy_helper.to_array(tensor.raw)  # It raises if the values are in the wrong field.


def _located(tensor: ir.ExternalTensor, model: Path) -> ir.ExternalTensor:
    """Checks the tensor's file now, so that nothing is written from a model with a part missing."""
    named = model.parent / tensor.location
    file = Path(os.path.realpath(named))
    # In Hugging Face's cache, the model and its weights are links into one other folder.
    folders = [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(f"its weights' file {named} is outside its folder; copy it there")
    if not file.is_file():
        raise ValueError(f"its weights' file {named} is missing")
    offset, status = tensor.offset or 0, file.stat()
    if status.st_nlink > 1:  # onnx and onnx-ir refuse these.
        raise ValueError(f"its weights' file {named} has hard links; replace it with a copy")
    if tensor.length not in (None, 0, tensor.nbytes) or offset + tensor.nbytes > status.st_size:
        raise ValueError(f"{named} does not hold the {tensor.nbytes} bytes of {tensor.name}")
    return _external(tensor, file.name, offset, tensor.nbytes, file.parent)


def _external(
    like: ir.TensorProtocol, location: str, offset: int, length: int, folder: Path | str = ""
) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location, offset, length, like.dtype, shape=like.shape, name=like.name, base_dir=folder
    )
