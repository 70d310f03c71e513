"""The types and shapes of a model's tensors, inferred through our plugins too."""

import atexit
import contextvars
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from mdtrt._dtypes import NUMPY_TYPES
from mdtrt._error import Error
from mdtrt._plugin import DimRule, Tensor
from mdtrt.onnx._files import is_small
from mdtrt.onnx._graphs import all_nodes, free_values, subgraphs
from mdtrt.onnx._nodes import DOMAIN, make_plugin

# A length, the name that the model's inputs give it, or None if it is unknown.
Dim = int | str | None

_ELEMENTS = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in NUMPY_TYPES.items()}
_TYPE_NAMES: dict[int, str] = {element: name for name, element in _ELEMENTS.items()}
_MOST_AXES = 8

# ONNX asks us about the nodes of this domain. It is private, so users' checkers are not affected.
_PROXY_DOMAIN = "mdtrt.inference"
_inference: contextvars.ContextVar["_Inference"] = contextvars.ContextVar("inference")

# ONNX copies all the types that it knows for each branch, which would take quadratic time.
_BRANCHES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class TensorType:
    element: int = TensorProto.UNDEFINED
    shape: tuple[Dim, ...] | None = None


def tensor_types(
    model: ir.Model, *, strict: bool = True, trust_declared: bool = False
) -> dict[ir.Value, TensorType]:
    """Other sharders leave the unsharded shapes behind, so declared ones count only on request."""
    named = {dim for x in model.graph.inputs for dim in _read(_input_type(x)).shape or ()}

    @functools.cache
    def read(serialized: bytes) -> TensorType:
        found = _read(onnx.TypeProto.FromString(serialized))
        dims = (dim if isinstance(dim, int) or dim in named else None for dim in found.shape or ())
        return TensorType(found.element, None if found.shape is None else tuple(dims))

    types = onnx_types(model, strict)
    for node in all_nodes(model.graph) if trust_declared else ():
        declared = (it for it in node.outputs if it.type is not None and it.shape is not None)
        types.update((value, ir.serde.serialize_value(value).type) for value in declared)
    return {value: read(it.SerializeToString()) for value, it in types.items()}


def onnx_types(model: ir.Model, strict: bool) -> dict[ir.Value, onnx.TypeProto]:
    """As ONNX states them, sequences and optionals too. The model must be sorted.

    With `strict`, a plugin that refuses its inputs is an error.
    """
    inference = _Inference(model)
    token = _inference.set(inference)
    try:
        for nodes in _batches(model.graph):
            inference.run(nodes)
    finally:
        _inference.reset(token)
    if strict and inference.refusals:
        raise inference.refusals[0]
    return inference.types


def _plugin_outputs(node: ir.Node, inputs: Sequence[TensorType]) -> list[TensorType]:
    """What the library says of a plugin's outputs. It raises if the inputs are known, and wrong."""
    plugin, inputs = make_plugin(node), list(inputs)
    if node.attributes.get_int("has_after"):
        inputs[-1] = TensorType(TensorProto.INT32, (1,))
    if not all(it.element for it in inputs):
        return []
    shapes = [(None,) * _MOST_AXES if it.shape is None else it.shape for it in inputs]
    lengths = [tuple(dim if isinstance(dim, int) else -1 for dim in shape) for shape in shapes]
    dtypes = [_TYPE_NAMES.get(it.element) or ir.DataType(it.element).name.lower() for it in inputs]
    try:
        described = plugin.describe_outputs(list(map(Tensor, dtypes, lengths)))
    except Error as error:
        if any(it.shape is None for it in inputs):
            return []
        if node.name in str(error):
            raise
        raise Error(f"{node.name}: {error}") from error

    def output(tensor: Tensor, rules: Sequence[DimRule]) -> TensorType:
        if any(it.input is not None and inputs[it.input].shape is None for it in rules):
            return TensorType(_ELEMENTS[tensor.dtype])
        dims: list[Dim] = [length if length >= 0 else None for length in tensor.shape]
        for axis, rule in enumerate(rules):
            if dims[axis] is None and rule.input is not None and rule.times == rule.over:
                dims[axis] = shapes[rule.input][rule.axis]
        return TensorType(_ELEMENTS[tensor.dtype], tuple(dims))

    return list(map(output, described, plugin.output_dims(lengths)))


class _Inference:
    """Gives ONNX outlines without the weights, since it cannot take a model over 2 GB."""

    def __init__(self, model: ir.Model) -> None:
        self.types = {x: _input_type(x) for x in model.graph.inputs}
        self._opsets = {"": 18, _PROXY_DOMAIN: 1} | model.opset_imports
        self._functions = list(map(ir.serde.serialize_function, model.functions.values()))
        self._plugins: list[ir.Node] = []
        self.refusals: list[Error] = []

    def run(self, nodes: list[ir.Node]) -> None:
        outline = onnx.ModelProto(ir_version=10, functions=self._functions)
        for value in free_values(nodes):
            if value.is_initializer() and not value.is_graph_input():
                self._write_initializer(value, outline.graph)
            else:
                outline.graph.input.add(name=value.name, type=self.types.get(value))
        self._write_nodes(nodes, outline.graph)
        outline.opset_import.extend(helper.make_opsetid(*it) for it in self._opsets.items())
        try:
            inferred = onnx.shape_inference.infer_shapes(outline, data_prop=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Error(f"the model is not valid ONNX: {error}") from error
        self._collect(nodes, [], inferred.graph)

    def answer(self, context: Any) -> None:
        node = self._plugins[context.get_attribute("index").i]
        inputs = [_read(context.get_input_type(index)) for index in range(len(node.inputs))]
        try:
            outputs = _plugin_outputs(node, inputs)
        except Error as refusal:
            self.refusals.append(refusal)
            return
        for index, it in enumerate(outputs[: len(node.outputs)]):
            context.set_output_type(index, helper.make_tensor_type_proto(it.element, it.shape))

    def _write_initializer(self, value: ir.Value, graph: onnx.GraphProto) -> None:
        tensor = value.const_value
        graph.initializer.append(_outline_of(tensor))
        graph.initializer[-1].name = value.name
        self.types[value] = helper.make_tensor_type_proto(tensor.dtype, tensor.shape.numpy())

    def _write_nodes(self, nodes: Iterable[ir.Node], graph: onnx.GraphProto) -> None:
        for node in nodes:
            proto = graph.node.add(
                op_type=node.op_type,
                domain=node.domain,
                overload=node.overload or None,
                input=["" if value is None else value.name for value in node.inputs],
                output=[value.name for value in node.outputs],
            )
            if node.domain == DOMAIN:
                proto.op_type, proto.domain = "Proxy", _PROXY_DOMAIN
                proto.attribute.add(name="index", type="INT", i=len(self._plugins))
                self._plugins.append(node)
                continue
            self._opsets.setdefault(node.domain, 1)
            for attribute in node.attributes.values():
                self._write_attribute(attribute, proto)
            if not _has_schema(node.op_type, node.domain):
                declared = (value for value in node.outputs if value.type is not None)
                graph.value_info.extend(map(ir.serde.serialize_value, declared))

    def _write_attribute(self, attribute: ir.Attr, node: onnx.NodeProto) -> None:
        if attribute.type == ir.AttributeType.TENSOR:
            node.attribute.add(name=attribute.name, type="TENSOR", t=_outline_of(attribute.value))
        elif attribute.type == ir.AttributeType.GRAPH:
            graph, proto = attribute.value, node.attribute.add(name=attribute.name, type="GRAPH").g
            proto.input.extend(map(ir.serde.serialize_value, graph.inputs))
            proto.output.extend(onnx.ValueInfoProto(name=value.name) for value in graph.outputs)
            for value in graph.initializers.values():
                self._write_initializer(value, proto)
            self._write_nodes(graph, proto)
        elif attribute.type != ir.AttributeType.UNDEFINED:
            node.attribute.append(ir.serde.serialize_attribute(attribute))

    def _collect(
        self, nodes: Iterable[ir.Node], inputs: Iterable[ir.Value], graph: onnx.GraphProto
    ) -> None:
        listed = (*graph.input, *graph.output, *graph.value_info)
        found = {it.name: it.type for it in listed if it.type.WhichOneof("value")}
        self.types.update((value, found[value.name]) for value in inputs if value.name in found)
        for node, proto in zip(nodes, graph.node, strict=True):
            self.types.update((it, found[it.name]) for it in node.outputs if it.name in found)
            if bodies := subgraphs(node):
                outlines = (it.g for it in proto.attribute if it.HasField("g"))
                for body, outline in zip(bodies, outlines, strict=True):
                    self._collect(body, body.inputs, outline)


def _input_type(value: ir.Value) -> onnx.TypeProto:
    """A length with no name is as free as one with a name of its own, so it gets one."""
    declared: onnx.TypeProto = ir.serde.serialize_value(value).type
    for axis, length in enumerate(_read(declared).shape or ()):
        if length is None:
            declared.tensor_type.shape.dim[axis].dim_param = f"{value.name}[{axis}]"
    return declared


def _batches(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    nodes, branches = [], 0
    for node in graph:
        nodes.append(node)
        if (branches := branches + len(subgraphs(node))) >= _BRANCHES_AT_ONCE:
            yield nodes
            nodes, branches = [], 0
    yield nodes


def _outline_of(tensor: ir.TensorProtocol) -> TensorProto:
    if is_small(tensor) and not isinstance(tensor, ir.ExternalTensor):
        whole: TensorProto = ir.serde.serialize_tensor(tensor)
        return whole
    dims = tensor.shape.numpy()
    return TensorProto(data_type=tensor.dtype, dims=dims, data_location=TensorProto.EXTERNAL)


def _read(proto: onnx.TypeProto | None) -> TensorType:
    def read(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        known = dim.HasField("dim_value") and dim.dim_value >= 0
        return dim.dim_value if known else dim.dim_param or None

    tensor = (proto or onnx.TypeProto()).tensor_type
    shape = tuple(map(read, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorType(tensor.elem_type, shape)


@functools.cache
def _has_schema(op_type: str, domain: str) -> bool:
    return onnx.defs.has(op_type, domain)


def _make_proxy() -> onnx.defs.OpSchema:
    def any_number(name: str) -> onnx.defs.OpSchema.FormalParameter:
        variadic = onnx.defs.OpSchema.FormalParameterOption.Variadic
        return onnx.defs.OpSchema.FormalParameter(
            name, "T", param_option=variadic, is_homogeneous=False, min_arity=0
        )

    schema = onnx.defs.OpSchema(
        "Proxy",
        _PROXY_DOMAIN,
        1,
        inputs=[any_number("inputs")],
        outputs=[any_number("outputs")],
        type_constraints=[("T", ["tensor(float)"], "")],
    )
    schema.set_type_and_shape_inference_function(lambda context: _inference.get().answer(context))
    return schema


onnx.defs.register_schema(_make_proxy())
# ONNX would otherwise release our function after Python has gone.
atexit.register(onnx.defs.deregister_schema, "Proxy", 1, _PROXY_DOMAIN)
