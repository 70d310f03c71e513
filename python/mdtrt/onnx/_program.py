"""A graph as steps: our nodes run in the library, and the parts between them in onnxruntime."""

import contextlib
import functools
import itertools
import os
from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from mdtrt._cuda import Gpu
from mdtrt._error import Error
from mdtrt.onnx import _control_flow
from mdtrt.onnx._arrays import run_plugin
from mdtrt.onnx._graphs import free_values, is_op, reads
from mdtrt.onnx._nodes import DOMAIN, layer_name, make_plugin, plugins
from mdtrt.onnx._operators import Kernel, find_kernel
from mdtrt.onnx._session import Session
from mdtrt.onnx._types import onnx_types
from mdtrt.onnx._weights import read_weights

Values = MutableMapping[ir.Value, Any]

_IR_VERSION = 10  # onnxruntime refuses a newer one than it knows, whatever the model holds.
_MOST_THREADS = 512  # Each session has its own.


class Context:
    """What all the steps of one model share.

    Some of onnxruntime's fusions round to int8. `optimise=False` turns them all off.
    """

    def __init__(self, model: ir.Model, gpu: Gpu | None, optimise: bool = True) -> None:
        self.optimise = optimise
        self.model, self.gpu, self.weights = model, gpu, read_weights(model)
        self.kernels: dict[bytes, Kernel] = {}
        limit = os.environ.get("OMP_NUM_THREADS", "")
        cores = int(limit) if limit.isdecimal() else len(os.sched_getaffinity(0))
        self.parts = len(plugins(model.graph)) + 1
        self.threads = max(1, min(cores, 16, _MOST_THREADS // self.parts))
        self._empty = onnx.ModelProto(
            ir_version=_IR_VERSION,
            opset_import=[
                helper.make_opsetid(*it) for it in ({"": 18} | model.opset_imports).items()
            ],
            functions=map(ir.serde.serialize_function, model.functions.values()),
        )

    @functools.cached_property
    def _types(self) -> dict[ir.Value, onnx.TypeProto]:
        return onnx_types(self.model, strict=False)

    def type_of(self, value: ir.Value) -> onnx.TypeProto:
        return self._types.get(value) or ir.serde.serialize_value(value).type

    def describe(self, name: str, value: ir.Value, data: Any) -> onnx.ValueInfoProto:
        """An input of a session, by what it holds now, which needs no inference for a tensor."""
        is_optional = is_op(value.producer(), "Optional") or isinstance(value.type, ir.OptionalType)
        sample = data[0] if isinstance(data, list) and data else data
        if is_optional or not isinstance(sample, np.ndarray):
            return helper.make_value_info(name, self.type_of(value))
        found = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(sample.dtype), None)
        return helper.make_value_info(
            name, found if sample is data else helper.make_sequence_type_proto(found)
        )

    def make_model(
        self,
        nodes: Iterable[onnx.NodeProto],
        inputs: Iterable[onnx.ValueInfoProto],
        outputs: Iterable[str],
    ) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        model.graph.name = "part"
        model.graph.node.extend(nodes)
        model.graph.input.extend(inputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model


class _Step(Protocol):
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    def run(self, values: Values) -> Sequence[Any]: ...


class _Steps:
    """Runs steps in order, and lets go of each result after its last reader."""

    def __init__(self, steps: list[_Step], results: Iterable[ir.Value]) -> None:
        self._steps, self._results = steps, list(results)
        made = {value: step for step in steps for value in step.outputs}
        last = made | {value: step for step in steps for value in step.inputs if value in made}
        self._done: dict[_Step, list[ir.Value]] = {step: [] for step in steps}
        for value in last.keys() - self._results:
            self._done[last[value]].append(value)

    def run(self, values: Values) -> list[Any]:
        for step in self._steps:
            values.update(zip(step.outputs, step.run(values), strict=False))
            for value in self._done[step]:
                del values[value]
        return [values[value] for value in self._results]


class Program:
    """One graph. Its collectives run in its order, whether their results are read or not."""

    def __init__(self, graph: ir.Graph, context: Context) -> None:
        self._inputs = list(graph.inputs)
        nodes = (it for it in graph if not (it.outputs and it.outputs[0] in context.weights))
        runs = [(k, list(v)) for k, v in itertools.groupby(nodes, lambda it: bool(plugins([it])))]
        steps: list[_Step] = []
        wanted = set(graph.outputs)
        for communicates, run in reversed(runs):
            if communicates:
                steps += [_step(node, context) for node in reversed(run)]
            elif outputs := [value for node in run for value in node.outputs if value in wanted]:
                steps.append(_Part(run, outputs, context))
            else:
                continue
            wanted.update(free_values(run))
        self._steps = _Steps(steps[::-1], graph.outputs)

    def run(self, outer: Values, inputs: Sequence[Any]) -> list[Any]:
        return self._steps.run(_scope(dict(zip(self._inputs, inputs, strict=True)), outer))


def _scope(own: Values, outer: Values) -> Values:
    return ChainMap(own, *(outer.maps if isinstance(outer, ChainMap) else [outer]))


def _step(node: ir.Node, context: Context) -> _Step:
    if node.domain == DOMAIN:
        return _Collective(node, context)
    if is_op(node, *_control_flow.OPERATORS):
        return _ControlFlow(node, context)
    if plugins([node]):
        raise Error(f"{layer_name(node)}: collectives inside a {node.op_type} cannot be run")
    return _Operator(node, context)


class _Collective:
    def __init__(self, node: ir.Node, context: Context) -> None:
        self.inputs, self.outputs = list(node.inputs), list(node.outputs)
        self._plugin, self._gpu = make_plugin(node), context.gpu

    def run(self, values: Values) -> Sequence[Any]:
        return run_plugin(self._plugin, [values[value] for value in self.inputs], self._gpu)


class _ControlFlow:
    def __init__(self, node: ir.Node, context: Context) -> None:
        self.inputs, self.outputs = reads(node), list(node.outputs)
        self._node, self._type_of = node, context.type_of
        bodies = (it for it in node.attributes.values() if it.type == ir.AttributeType.GRAPH)
        self._bodies = {body.name: Program(body.value, context) for body in bodies}

    def run(self, values: Values) -> Sequence[Any]:
        node = self._node
        inputs = [None if value is None else values[value] for value in node.inputs]
        bodies = {name: functools.partial(it.run, values) for name, it in self._bodies.items()}
        try:
            return _control_flow.OPERATORS[node.op_type](node, inputs, bodies, self._type_of)
        except (KeyError, IndexError, ValueError) as error:
            raise _failure(node, error) from error


class _Part:
    """Standard nodes in one session, so that onnxruntime treats them as it would in any model."""

    def __init__(self, nodes: list[ir.Node], outputs: list[ir.Value], context: Context) -> None:
        self.inputs, self.outputs = free_values(nodes), outputs
        self._nodes, self._context = nodes, context
        self._fed = [it for it in self.inputs if it.is_graph_input() or it not in context.weights]
        self._session: Session | None = None
        self._one_by_one: _Steps | None = None

    def run(self, values: Values) -> Sequence[Any]:
        if self._one_by_one is None:
            fed = [values[value] for value in self._fed]
            # The node at fault says why below, unless there is another way to run it.
            with contextlib.suppress(Exception):
                self._session = self._session or self._open(fed)
                return self._session(fed)
        steps = self._one_by_one or _Steps(
            [_step(node, self._context) for node in self._nodes], self.outputs
        )
        results = steps.run(_scope({}, values))
        self._session, self._one_by_one = None, steps
        return results

    def _open(self, fed: list[Any]) -> Session:
        context = self._context

        def describe(value: ir.Value, data: Any) -> onnx.ValueInfoProto:
            # Declared shapes decide which fusions onnxruntime makes, and so the last bits.
            if value.is_graph_input() and value.graph is context.model.graph and value.type:
                declared: onnx.ValueInfoProto = ir.serde.serialize_value(value)
                return declared
            return context.describe(value.name, value, data)

        nodes = map(ir.serde.serialize_node, self._nodes)
        inputs, outputs = map(describe, self._fed, fed), (value.name for value in self.outputs)
        weights = {it.name: context.weights[it] for it in set(self.inputs).difference(self._fed)}
        # A whole model gets onnxruntime's very bits. For ranks on one machine, memory counts more.
        model = context.make_model(nodes, inputs, outputs)
        return Session(
            model, weights, context.threads, pack=context.parts == 1, optimise=context.optimise
        )


class _Operator:
    """One standard node. Those that are alike share a kernel, since a model has thousands."""

    def __init__(self, node: ir.Node, context: Context) -> None:
        self.inputs, self.outputs = reads(node), [value for value in node.outputs if value.name]
        self._node, self._context = node, context
        self._key = b""

    def run(self, values: Values) -> Sequence[Any]:
        inputs, context = [values[value] for value in self.inputs], self._context
        self._key = self._key or self._as_model(inputs).SerializeToString()
        if kernel := context.kernels.get(self._key):
            with contextlib.suppress(Exception):  # Another may take these values.
                return kernel(inputs)
        try:
            kernel, results = find_kernel(self._as_model(inputs), inputs, context.threads)
        except Exception as error:
            raise _failure(self._node, error) from error
        context.kernels.setdefault(self._key, kernel)
        return results

    def _as_model(self, inputs: list[Any]) -> onnx.ModelProto:
        node = ir.serde.serialize_node(self._node)
        for label in ("name", "doc_string", "metadata_props"):
            node.ClearField(label)
        names = [value.name for value in self.inputs]  # Those that its subgraphs read must stay.
        places = [place for place, name in enumerate(node.input) if name]
        for index, place in enumerate(places):
            node.input[place] = names[index] = f"mdtrt_input_{index}"
        node.output[:] = [name and f"mdtrt_output_{i}" for i, name in enumerate(node.output)]
        described = map(self._context.describe, names, self.inputs, inputs)
        return self._context.make_model([node], described, filter(None, node.output))


def _failure(node: ir.Node, error: Exception) -> Error:
    return Error(f"cannot run the {node.op_type} {layer_name(node)}: {str(error).strip()}")
