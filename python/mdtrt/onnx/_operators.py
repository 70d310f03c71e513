"""Running one standard node, when onnxruntime has refused the part of the model that holds it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from mdtrt._dtypes import NUMPY_TYPES
from mdtrt.onnx._session import Session

Kernel = Callable[[Sequence[Any]], list[Any]]

_SETTLED_OPSET = 21
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NARROW_ARRAYS = (NUMPY_TYPES["fp16"], NUMPY_TYPES["bf16"])


def find_kernel(
    model: onnx.ModelProto, values: Sequence[Any], threads: int
) -> tuple[Kernel, list[Any]]:
    """The best way to run a model of one node, and its results for `values`.

    If there is none, this raises what onnxruntime did.
    """
    _lower_opset(model)
    refusals = []
    for make in _candidates(model, threads):
        try:
            kernel = make()
            return kernel, kernel(values)  # Some kernels refuse a type or a shape only now.
        except Exception as error:  # Neither library has a base class of its own.
            refusals.append(error)
    raise refusals[0]


def _candidates(model: onnx.ModelProto, threads: int) -> Iterator[Callable[[], Kernel]]:
    def session(it: onnx.ModelProto) -> Kernel:
        return Session(it, {}, threads)

    yield lambda: session(model)
    if any(value.type.tensor_type.elem_type in _NARROW for value in model.graph.input):
        yield lambda: _in_fp32(model, session)
        yield lambda: _in_fp32(model, _reference)  # In 16 bits, its sums are badly wrong.
    yield lambda: _reference(model)


def _lower_opset(model: onnx.ModelProto) -> None:
    """onnxruntime refuses an opset that is newer than it, even for a node that has not changed."""
    node = model.graph.node[0]
    for opset in model.opset_import:
        if opset.domain == node.domain and not model.functions:
            with contextlib.suppress(onnx.defs.SchemaError):
                schema = onnx.defs.get_schema(node.op_type, opset.version, node.domain)
                opset.version = max(schema.since_version, min(opset.version, _SETTLED_OPSET))


def _in_fp32(model: onnx.ModelProto, make: Callable[[onnx.ModelProto], Kernel]) -> Kernel:
    """Computes in fp32 from 16-bit inputs, and rounds once."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    elements = {
        it.name: it.type.tensor_type.elem_type for it in (*inferred.output, *inferred.value_info)
    }
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    for tensor in (value.type.tensor_type for value in wide.graph.input):
        if tensor.elem_type in _NARROW:
            narrow, tensor.elem_type = tensor.elem_type, TensorProto.FLOAT
    dtypes = [
        helper.tensor_dtype_to_np_dtype(elements.get(it.name) or narrow)
        for it in model.graph.output
    ]
    kernel = make(wide)

    def run(values: Sequence[Any]) -> list[Any]:
        results = kernel([x.astype(np.float32) if _has(x, *_NARROW_ARRAYS) else x for x in values])
        if any(isinstance(y, list) for y in results):
            raise TypeError("a sequence would keep the wider type")
        with np.errstate(over="ignore"):
            pairs = zip(results, dtypes, strict=True)
            return [y.astype(to, copy=False) if _has(y, np.float32) else y for y, to in pairs]

    return run


def _has(value: object, *dtypes: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in dtypes


def _reference(model: onnx.ModelProto) -> Kernel:
    from onnx.reference import ReferenceEvaluator  # It is slow to import, and seldom needed.

    evaluator = ReferenceEvaluator(model)
    names = [value.name for value in model.graph.input]

    def run(values: Sequence[Any]) -> list[Any]:
        with np.errstate(over="ignore", invalid="ignore"):
            results: Any = evaluator.run(None, dict(zip(names, values, strict=True)))
        return [np.asarray(y) if isinstance(y, np.generic) else y for y in results]

    return run
