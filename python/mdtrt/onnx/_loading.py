"""Reading a ModelProto, and giving one spelling to what ONNX can spell in several ways."""

import contextlib
import copy
import os
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
from google.protobuf import json_format, message, text_format
from onnx import external_data_helper, helper, numpy_helper

from mdtrt._error import Error

Source = str | os.PathLike[str] | onnx.ModelProto
Body = onnx.GraphProto | onnx.FunctionProto

_UNREADABLE = (
    OSError,
    ValueError,
    message.DecodeError,
    json_format.Error,
    text_format.Error,
    onnx.parser.ParseError,
    onnx.checker.ValidationError,
)


def open_model(source: Source) -> onnx.ModelProto:
    """A private copy of the model. External weights stay in their files."""
    if isinstance(source, onnx.ModelProto):
        model, folder = copy.deepcopy(source), None
    elif isinstance(source, str | os.PathLike):
        with reading(source):
            model = onnx.load(source, load_external_data=False)
        folder = os.path.dirname(source)  # noqa: PTH120
    else:
        raise Error(f"the model must be a path or a ModelProto, not {type(source).__name__}")
    with reading(source):
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        _check_text(model)
        for owner in (model, *model.functions):
            _drop_default_domain(owner)
        for body in bodies(model.graph, *model.functions):
            _densify(body, folder)
        _check_names(model.graph, [])
    if model.ir_version < 4:  # It had to list its weights as inputs, which now means otherwise.
        model.ir_version, weights = 4, {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
    return model


@contextlib.contextmanager
def reading(source: Source) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        name = "" if isinstance(source, onnx.ModelProto) else f" {source}"
        raise Error(f"cannot read the ONNX model{name}: {error}") from error


def bodies(*roots: Body) -> Iterator[Body]:
    """The graphs or functions, and their branches and loops."""
    for root in roots:
        yield root
        for node in root.node:
            yield from bodies(*_subgraphs(node))


def inline_functions(model: onnx.ModelProto) -> None:
    """Each call of a function becomes nodes with names of their own."""
    functions = {(it.domain, it.name, it.overload): it for it in model.functions}
    for node in (node for body in bodies(model.graph, *model.functions) for node in body.node):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {field.name for field in node.attribute}
            node.attribute.extend(it for it in function.attribute_proto if it.name not in given)
    # The inliner cannot take 2 GB, so it gets the weights' names alone.
    graph = model.graph
    outline = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output),
    )
    outline.graph.initializer.extend(onnx.TensorProto(name=t.name) for t in graph.initializer)
    try:
        inlined = onnx.inliner.inline_local_functions(outline)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise Error(f"the model is not valid ONNX: {error}") from error
    del graph.node[:], model.functions[:], model.opset_import[:]
    graph.node.extend(inlined.graph.node)
    model.functions.extend(inlined.functions)
    model.opset_import.extend(inlined.opset_import)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [field.g for field in node.attribute if field.type == onnx.AttributeProto.GRAPH]


def _check_text(model: onnx.ModelProto) -> None:
    """Protobuf gives bytes for a name that is not UTF-8."""
    names: list[object] = [opset.domain for opset in model.opset_import]
    for body in bodies(model.graph, *model.functions):
        for node in body.node:
            names += (node.name, node.op_type, node.domain, *node.input, *node.output)
            names += (field.name for field in node.attribute)
        if isinstance(body, onnx.GraphProto):
            names += (value.name for value in (*body.input, *body.initializer))
    if broken := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"the name {broken[0]!r} is not UTF-8")


def _drop_default_domain(owner: onnx.ModelProto | onnx.FunctionProto) -> None:
    root = owner.graph if isinstance(owner, onnx.ModelProto) else owner
    for named in (*owner.opset_import, *(node for body in bodies(root) for node in body.node)):
        if named.domain == "ai.onnx":
            named.domain = ""


def _densify(body: Body, folder: str | None) -> None:
    """TensorRT and onnx-ir take no sparse tensors."""
    if isinstance(body, onnx.GraphProto):
        body.initializer.extend(_dense(sparse, folder) for sparse in body.sparse_initializer)
        del body.sparse_initializer[:]
    for node in body.node:
        for field in node.attribute if node.op_type == "Constant" else ():
            if field.name == "sparse_value" and not field.ref_attr_name:
                field.CopyFrom(helper.make_attribute("value", _dense(field.sparse_tensor, folder)))


def _dense(sparse: onnx.SparseTensorProto, folder: str | None) -> onnx.TensorProto:
    name, parts = sparse.values.name, (sparse.values, sparse.indices)
    if folder is None and any(map(external_data_helper.uses_external_data, parts)):
        raise ValueError(f"the sparse tensor {name} is in another file; pass the model's path")
    try:
        values, indices = (numpy_helper.to_array(part, folder or "") for part in parts)
        dense = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[indices] = values
    except (IndexError, KeyError, TypeError, ValueError, MemoryError) as error:
        raise ValueError(f"the sparse tensor {name} cannot be made dense: {error}") from error
    return numpy_helper.from_array(dense, name)


def _check_names(graph: onnx.GraphProto, outer: list[set[str]]) -> None:
    own = {value.name for value in (*graph.input, *graph.initializer)} | {""}
    own.update(name for node in graph.node for name in node.output)
    if "" in (value.name for value in (*graph.initializer, *graph.output)):
        raise ValueError("a weight or an output has no name")
    scopes = [own, *outer]
    read = [name for node in graph.node for name in node.input]
    for name in {*read, *(value.name for value in graph.output)} - own:
        if not any(name in scope for scope in outer):
            raise ValueError(f"{name} is read, but it is no input, weight or result of a node")
    for node in graph.node:
        for subgraph in _subgraphs(node):
            _check_names(subgraph, scopes)
    for index, value in enumerate(graph.output):
        if value.name not in own:  # A branch that returns a tensor from outside.
            name = f"{value.name}/{graph.name}/{index}"
            while any(name in scope for scope in scopes):
                name += "_"
            graph.node.append(helper.make_node("Identity", [value.name], [name]))
            value.name = name
