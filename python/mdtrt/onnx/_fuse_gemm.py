"""A MatMul or Gemm and the sum that reads it as one GemmAllReduce or GemmAllReduceRmsNorm."""

import onnx_ir as ir

from mdtrt._schema import operations
from mdtrt.onnx._broadcasts import is_row
from mdtrt.onnx._editor import Editor, Fusion, NoMatch
from mdtrt.onnx._fuse_norm import fields_of_sum
from mdtrt.onnx._graphs import attributes, is_op
from mdtrt.onnx._nodes import results
from mdtrt.onnx._residual import check_float


def match_gemm(graph: Editor, reduce: ir.Node) -> Fusion:
    """A sum and the GEMM that it reads as one plugin, or NoMatch."""
    operation, fields = f"Gemm{reduce.op_type}", fields_of_sum(reduce)
    for name in fields.keys() - {field.name for field in operations()[operation].fields}:
        if fields.pop(name):
            raise NoMatch(f"{operation} has no field `{name}`")
    x, *rest = reduce.inputs
    if rest[1:] and not is_row(graph, rest[1], of=x):
        raise NoMatch(f"{operation} takes one weight for the whole batch")
    gemm = x.producer()
    if not is_op(gemm, "MatMul", "Gemm") or len(operands := list(filter(None, gemm.inputs))) < 2:
        raise NoMatch(f"{x.name} does not come from a MatMul or a Gemm")
    graph.only_reader(x)
    if x in rest:
        raise NoMatch(f"{x.name} is added to itself")
    (a, w, *addends), options = operands, attributes(gemm)
    if addends or options.get("transA") or options.get("alpha", 1) != 1:
        raise NoMatch(f"the Gemm that makes {x.name} has C, transA or alpha")
    if len(graph.types[w].shape or ()) != 2 or not graph.is_fixed(w):
        raise NoMatch(f"{w.name} is not a matrix of weights")
    check_float(graph, w)

    def transposed() -> ir.Value:
        """The builder folds this, so the weights need not be read here."""
        return graph.add_node(reduce, "Transpose", [w], f"{reduce.name}/w", perm=[1, 0])

    inputs = [a, w if options.get("transB") else transposed, *rest]
    description = f"the {gemm.op_type} that made {x.name}"
    return Fusion(description, operation, fields, inputs, results(reduce))
