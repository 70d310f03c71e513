"""Inputs for the check: the user's, or made up to suit the model."""

import zipfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt.shard._lengths import Sizes
from mdtrt.shard._operators import RESHAPES, attribute, kind
from mdtrt.shard._source import Source


def read_inputs(path: Path, source: Source) -> dict[str, Array]:
    """The arrays of an .npz file, each in its input's type."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(
            f"cannot read {path}: {error}; write it with numpy.savez(path, NAME=array, ...)"
        ) from error
    inputs = {x.name: x for x in source.graph.inputs}
    if arrays.keys() != inputs.keys():
        raise Error(
            f"{path} holds {', '.join(arrays) or 'nothing'}, but the model's inputs are "
            f"{', '.join(inputs)}; write it with numpy.savez(path, NAME=array, ...)"
        )
    return {name: _converted(path, source, x, arrays[name]) for name, x in inputs.items()}


def _converted(path: Path, source: Source, x: ir.Value, array: Array) -> Array:
    dtype = x.dtype.numpy()
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
        array = array.view(dtype)  # An .npz file forgets that its numbers are bf16 or fp8.
    is_number = array.dtype.kind in "biuf"
    if array.dtype != dtype and not (
        is_number and (x.dtype.is_floating_point() or np.array_equal(array.astype(dtype), array))
    ):
        raise Error(f"{x.name} in {path} is {array.dtype}, but the model takes {dtype}")
    if source.has_shape(x):
        fixed = [dim.fixed for dim in source.dims(x)]
        pairs = zip(fixed, array.shape, strict=False)
        if len(fixed) != array.ndim or any(want not in (None, have) for want, have in pairs):
            raise Error(
                f"{x.name} in {path} has the shape {list(array.shape)}, but the model takes "
                f"{source.declared[x]}"
            )
    return array.astype(dtype)


def make_inputs(source: Source, sizes: Sizes) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {x.name: _make(source, x, sizes, random) for x in source.graph.inputs}


def _make(source: Source, x: ir.Value, sizes: Sizes, random: np.random.Generator) -> Array:
    if not source.has_shape(x) or x.dtype == ir.DataType.STRING:
        raise Error(f"no example can be made up for the input {x.name}; give --inputs")
    shape, dtype = [dim.estimate(sizes) for dim in source.dims(x)], x.dtype.numpy()
    if x.dtype.is_floating_point():
        return np.asarray(random.standard_normal(shape), dtype)
    if rows := _rows_looked_up(source, x):
        most = 2 if x.dtype == ir.DataType.BOOL else int(np.iinfo(dtype).max)
        return np.asarray(random.integers(0, min(rows, most), shape), dtype)
    mask = np.ones(shape, dtype)
    if len(shape) > 1 and mask.size and shape[-1] > 3:
        mask[-1, ..., -2:] = 0  # Padding at the end of the last sequence.
    return mask


def _rows_looked_up(source: Source, x: ir.Value) -> int | None:
    """The fewest rows of the tables that the input is an index into."""
    counts, values = [], [x]
    while values:
        for node, position in source.readers.get(values.pop(), ()):
            table = node.inputs[0]
            if kind(node) in RESHAPES | {"Cast", "Identity", "Slice"} and position == 0:
                values.append(node.outputs[0])
            elif kind(node) == "Gather" and position == 1 and source.has_shape(table):
                counts.append(source.dims(table)[attribute(node, "axis", 0)].fixed or 1)
    return min(counts, default=None)
