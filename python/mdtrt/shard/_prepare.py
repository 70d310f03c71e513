"""Brings a model into the one form that the rest reads, or refuses it."""

import onnx_ir as ir
from onnx_ir.passes import common

from mdtrt._error import Error
from mdtrt.onnx._convert import is_convertible
from mdtrt.onnx._nodes import is_plugin
from mdtrt.shard._operators import RANDOM, kind, optional_input

_OLDEST_OPSET = 11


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
