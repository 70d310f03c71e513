"""Where the command's models go, without harm to its inputs or to the user's other files."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from mdtrt._error import Error
from mdtrt._staging import is_stream, staged_files, writable_file
from mdtrt.onnx._files import data_file, stored_tensors, to_proto, write
from mdtrt.onnx._loading import bodies, open_model

_MOST_INLINE_BYTES = 2**31 - 2**27  # Protobuf's limit, less room for the graph.


def check_destinations(
    models: Sequence[ir.Model], sources: Sequence[Path], destinations: Sequence[Path]
) -> list[Path | None]:
    """Gives the file for each model's weights, or None if they go into the model."""
    data = list(map(_data_destination, models, destinations))
    inputs = [*sources, *(file for model in models for file in model.meta["files"])]
    written = [*destinations, *filter(None, data)]
    for file in written:
        if file.is_file() and any(map(file.samefile, inputs)):
            raise Error(f"{file} is part of the input model; choose another name for the output")
    files = [os.path.realpath(file) for file in written if not is_stream(file)]
    if len(set(files)) < len(files):
        raise Error("two of the outputs are one file; give each rank a file of its own")
    for destination, weights in zip(destinations, data, strict=True):
        if weights and os.path.lexists(weights) and not _holds_weights_of(weights, destination):
            raise Error(
                f"{weights} is in the way, and is not the weights of an earlier "
                f"{destination.name}; move it, or choose another name for the output"
            )
    return data


def save(
    models: Sequence[ir.Model], destinations: Sequence[Path], data: Sequence[Path | None]
) -> None:
    """Nothing is replaced until all is written."""
    files = [*filter(None, data), *destinations]
    with staged_files(files) as paths:
        weights, staged = iter(paths), paths[-len(models) :]
        for model, path, file in zip(models, staged, data, strict=True):
            if file:
                write(model, path, next(weights))
            else:
                onnx.save(to_proto(model), path)


def _data_destination(model: ir.Model, destination: Path) -> Path | None:
    tensors = [tensor for tensor, _ in stored_tensors(model)]
    sizes = (tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)
    fits = sum(sizes) <= _MOST_INLINE_BYTES
    if is_stream(destination):
        if not fits:
            raise Error(f"{destination} cannot take a model over 2 GB; name a plain file")
        return None
    target = writable_file(destination)
    if fits and not any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
        return None
    if target.parent != Path(os.path.realpath(destination.parent)):
        raise Error(
            f"{destination} is a link into another folder, and the weights cannot lie beside both; "
            f"name {target} itself"
        )
    return data_file(destination.with_name(target.name))


def _holds_weights_of(data: Path, model: Path) -> bool:
    if data.is_symlink() or not data.is_file() or not model.is_file():
        return False
    try:
        proto = open_model(model)
    except Error:
        return False
    tensors: list[onnx.TensorProto] = []
    for body in bodies(proto.graph, *proto.functions):
        tensors += getattr(body, "initializer", ())
        tensors += (field.t for node in body.node for field in node.attribute)
    places = {it.value for t in tensors for it in t.external_data if it.key == "location"}
    return data.name in map(os.path.normpath, places)
