"""Brings a model into the one form that the rest reads, or refuses it."""

import math
import re

import onnx_ir as ir
from onnx_ir.passes import common

from mdtrt._error import Error
from mdtrt.onnx._convert import is_convertible
from mdtrt.onnx._nodes import is_plugin
from mdtrt.shard._lengths import symbol
from mdtrt.shard._operators import RANDOM, kind, optional_input

_OLDEST_OPSET = 11
_SUM_OF_TERMS = re.compile(r"\w+(\*\w+)?( ?\+ ?\w+(\*\w+)?)*")


def prepare(model: ir.Model) -> None:
    """Leaves named nodes that all lead to an output, and makes every constant an initializer."""
    opset = model.opset_imports.get("", 0)
    if opset < _OLDEST_OPSET:
        raise Error(
            f"the model has opset {opset}, and the sharder needs {_OLDEST_OPSET} or later; "
            "export it again, or convert it with onnx.version_converter"
        )
    _refuse_what_cannot_be_split(model.graph)
    model.opset_imports.pop("mdtrt", None)
    common.RemoveInitializersFromInputsPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)


def forget_shapes(model: ir.Model) -> dict[str, str]:
    """Gives the inputs' dynamic lengths plain symbols, and returns the name that each replaces.

    Declared shapes go, since they are often stale: making an input dynamic does not update them.
    Only those of operators that are not ONNX's own keep what is fixed in them.
    """
    graph = model.graph
    names: dict[str, str] = {}
    declared = [(x, axis, dim) for x in graph.inputs for axis, dim in enumerate(x.shape or ())]
    bare = {str(dim.value) for _, _, dim in declared if isinstance(dim, ir.SymbolicDim)}

    def plain(name: str) -> object:
        return symbol(names.setdefault(name, f"n{len(names)}"))

    def renamed(x: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
        if isinstance(dim, int) and dim >= 0:
            return dim
        name = None if isinstance(dim, int) else dim.value
        if not name or name == "?":
            return ir.SymbolicDim(plain(f"{x.name}.{axis}"))
        terms = [term.strip().split("*") for term in name.split("+")]
        words = [word for term in terms for word in term]
        if len(words) == 1 or not _SUM_OF_TERMS.fullmatch(name) or all(map(str.isdecimal, words)):
            return ir.SymbolicDim(plain(name))
        if "+" in name and not all(word.isdecimal() or word in bare for word in words):
            return ir.SymbolicDim(plain(name))
        factors = ([int(w) if w.isdecimal() else plain(w) for w in term] for term in terms)
        return ir.SymbolicDim(sum(map(math.prod, factors)))

    for x in graph.inputs:
        if x.shape is not None:
            x.shape = ir.Shape([renamed(x, axis, dim) for axis, dim in enumerate(x.shape)])
    for inner in (graph, *graph.subgraphs()):
        for x in inner.initializers.values():
            x.shape, x.dtype = ir.Shape(x.const_value.shape), x.const_value.dtype
        for x in inner.inputs if inner is not graph else ():
            x.shape = None
    for node in graph.all_nodes():
        for x in node.outputs:
            if not node.domain or x.shape is None:
                x.shape = None
            else:
                x.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in x.shape])
    return {plain_name: name for name, plain_name in names.items()}


def _refuse_what_cannot_be_split(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        where = f"{node.name or node.outputs[0].name} ({node.op_type})"
        if is_plugin(node) or is_convertible(node):
            raise Error(
                f"the model is already split: it holds the collective {where}; give the original, "
                "or use `python -m mdtrt.onnx` to fuse this one"
            )
        if kind(node) in RANDOM and node.graph is not graph:
            raise Error(
                f"{where} draws random numbers inside a branch or a loop, so the ranks would "
                "disagree; make them an input of the model"
            )
        if kind(node) == "Dropout" and (training := optional_input(node, 2)) is not None:
            mode = ir.convenience.get_const_tensor(training)
            if mode is None or mode.numpy().any():
                raise Error(f"{where} is in training mode; export the model after `model.eval()`")
