"""The field `model`, by which ranks notice that their files do not belong together."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from mdtrt._error import Error
from mdtrt.onnx._files import is_out_of_reach, stored_tensors
from mdtrt.onnx._fuse import calls
from mdtrt.onnx._graphs import all_graphs
from mdtrt.onnx._nodes import DOMAIN, field, plugins, set_fields

_HELD_APART = (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR)


def check_one_build(models: Sequence[ir.Model]) -> None:
    """A new stamp must not hide that the old ones differ."""
    for call in calls(models):
        first, *others = call
        for rank in others:
            if field(call[rank], "model") != field(call[first], "model"):
                raise Error(
                    f"{call[rank].name}: ranks {first} and {rank} are from different builds, "
                    "by their field `model`; give the files of one build"
                )


def stamp_together(models: Sequence[ir.Model], name: str | None) -> int:
    """Stamps all ranks' models with a number made from all that they hold."""
    digest = _Digest(name)
    for model in models:
        digest.add(sorted(model.opset_imports.items()))
        roots = [model.graph, *(function.graph for function in model.functions.values())]
        for graph in (graph for root in roots for graph in all_graphs(root)):
            _add_structure(digest, graph)
        for tensor, _ in stored_tensors(model):
            _add_tensor(digest, tensor)
    number = digest.number()
    for node in (node for model in models for node in plugins(model.graph)):
        set_fields(node, {"model": number})
    return number


def stamp_alone(model: ir.Model, name: str | None) -> bool:
    """Stamps one rank's model, and says whether any number had to be derived.

    All that the members of a group are sure to share is which collectives it has.
    """
    groups: dict[tuple[int, ...], list[ir.Node]] = defaultdict(list)
    for node in plugins(model.graph):
        groups[tuple(field(node, "group"))].append(node)
    derived = False
    for nodes in groups.values():
        number = _Digest(name or sorted({field(node, "tag") for node in nodes})).number()
        for node in nodes:
            if name or not field(node, "model"):
                set_fields(node, {"model": number})
                derived = not name
    return derived


class _Digest:
    """Also a file, so that weights stream through it."""

    def __init__(self, first: object) -> None:
        self._hash = hashlib.sha256()
        self.add(first)

    def write(self, data: bytes) -> None:
        self._hash.update(data)

    def add(self, *items: object) -> None:
        self.write(ascii(items).encode())

    def number(self) -> int:
        """From 1 to 2^31 - 1, since 0 means no stamp."""
        return int.from_bytes(self._hash.digest()[:8], "little") % (2**31 - 1) + 1


def _add_structure(digest: _Digest, graph: ir.Graph) -> None:
    digest.add([(it.name, str(it.type), str(it.shape)) for it in graph.inputs])
    digest.add([it.name for it in graph.outputs], list(graph.initializers))
    for node in graph:
        options = [
            (name, None if it.type in _HELD_APART else it.value)
            for name, it in sorted(node.attributes.items())
            if (node.domain, name) != (DOMAIN, "model")
        ]
        operands = [[it and it.name for it in side] for side in (node.inputs, node.outputs)]
        digest.add(node.domain, node.op_type, operands, options)


def _add_tensor(digest: _Digest, tensor: ir.TensorProtocol) -> None:
    if is_out_of_reach(tensor):
        raise Error("the model's weights are in other files; pass its path instead")
    digest.add(int(tensor.dtype), tensor.shape.numpy())
    if tensor.dtype == ir.DataType.STRING:
        digest.add(list(tensor.string_data()))
    else:
        tensor.tofile(digest)
