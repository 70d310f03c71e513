"""The shapes that a file declares, and how much of them shape inference may start from."""

import math
import re

import onnx_ir as ir
import sympy

from mdtrt.onnx._graphs import all_graphs
from mdtrt.shard._lengths import symbol

_SUM_OF_PRODUCTS = re.compile(r"\w+( ?[+*] ?\w+)+")


def name_input_lengths(graph: ir.Graph) -> dict[str, str]:
    """Gives the inputs' dynamic lengths plain symbols, and returns the name that each replaces.

    A name may be any text. One such as `2*half` or `past + tokens` is read as a formula.
    """
    inputs = [x for x in graph.inputs if x.shape is not None]
    given = {str(dim) for x in inputs for dim in x.shape}
    plain: dict[str, str] = {}

    def factor(word: str) -> sympy.Expr:
        return symbol(plain.setdefault(word, f"n{len(plain)}"))

    def formula(name: str) -> sympy.Expr:
        terms = [[word.strip() for word in term.split("*")] for term in name.split("+")]
        names = {word for term in terms for word in term if not word.isdecimal()}
        if _SUM_OF_PRODUCTS.fullmatch(name) and names and (len(terms) == 1 or names <= given):
            return sum(math.prod(factor(x) if x in names else int(x) for x in t) for t in terms)
        return factor(name)

    def renamed(x: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
        if isinstance(dim, int) and dim >= 0:
            return dim
        is_named = not isinstance(dim, int) and dim.value not in (None, "", "?", "-1")
        return ir.SymbolicDim(formula(str(dim)) if is_named else factor(f"{x.name}.{axis}"))

    for x in inputs:
        x.shape = ir.Shape([renamed(x, axis, dim) for axis, dim in enumerate(x.shape)])
    return {short: name for name, short in plain.items()}


def forget_inner_shapes(graph: ir.Graph) -> dict[ir.Value, ir.Shape | None]:
    """Clears the shapes of all results, and returns those of branches and loops, to put back.

    They are often stale: making an input dynamic does not update them. Where nothing else can tell,
    in a loop's inputs and after an operator that is not ONNX's, the fixed lengths stay.
    """
    inside: dict[ir.Value, ir.Shape | None] = {}
    for each in all_graphs(graph):
        results = [x for node in each for x in node.outputs]
        if each is not graph:
            inside |= {x: x.shape for x in (*each.inputs, *results)}
        for x in results if each is graph else (*each.inputs, *results):
            is_foreign = x.producer() is None or x.producer().domain
            fixed = [dim if isinstance(dim, int) else None for dim in x.shape or ()]
            x.shape = ir.Shape(fixed) if is_foreign and x.shape is not None else None
        for x in each.initializers.values():
            x.shape, x.dtype = ir.Shape(x.const_value.shape), x.const_value.dtype
    return inside
