"""GEMMs and convolutions: split by rows, by columns, by batch, or along what they sum over."""

from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from mdtrt.shard._operators import attribute, kind, optional_input
from mdtrt.shard._placement import Divided, Split, Strategy, operands, runs, strategy
from mdtrt.shard._rules._links import Link, by_label, links, rank, rule
from mdtrt.shard._site import Site
from mdtrt.shard._source import Source

Labels = dict[int, Sequence[Hashable]]


@links("MatMul", "Gemm", "Einsum")
def _gemm(node: ir.Node, source: Source) -> list[Link]:
    has_bias = kind(node) == "Gemm" and optional_input(node, 2) is not None
    return by_label(node, source, labels(node, source), [2] if has_bias else [])


def labels(node: ir.Node, source: Source) -> Labels:
    """The operands' axes, named as in einsum."""
    first = len(node.inputs)
    if kind(node) == "Einsum":
        return _einsum_labels(node, source)
    if kind(node) == "Gemm":
        a = "km" if attribute(node, "transA", 0) else "mk"
        b = "nk" if attribute(node, "transB", 0) else "kn"
        return {0: a, 1: b, 2: "mn", first: "mn"}
    ranks = [rank(source, x) for x in node.inputs]
    batch = list(range(max(ranks) - 2))
    rows, columns = ["m"] * (ranks[0] > 1), ["n"] * (ranks[1] > 1)
    return {0: [*batch, *rows, "k"], 1: [*batch, "k", *columns], 2: [*batch, *rows, *columns]}


def _einsum_labels(node: ir.Node, source: Source) -> Labels:
    left, arrow, right = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(x for x in left if x.isalpha() and left.count(x) == 1)
        right = "..." * ("..." in left) + "".join(once)
    found: Labels = {}
    for position, (term, x) in enumerate(
        zip([*left.split(","), right], operands(node), strict=True)
    ):
        before, _, after = term.partition("...")
        if len(set(before + after)) < len(before + after):
            return {}  # A diagonal.
        found[position] = [*before, *range(len(before + after) - rank(source, x), 0), *after]
    return found


@links("Conv")
def _convolution(node: ir.Node, source: Source) -> Iterator[Link]:
    first = len(node.inputs)
    bias = [2] if optional_input(node, 2) is not None else []
    yield Link({0: 0, first: 0})
    if attribute(node, "group", 1) == 1:
        yield Link({1: 0, first: 1} | dict.fromkeys(bias, 0))
        yield Link({0: 1, 1: 1}, [first, *bias])


@rule("Conv")
def _groups(node: ir.Node, source: Source, position: int, at: Divided) -> Iterator[Strategy]:
    groups, values = attribute(node, "group", 1), operands(node)
    axes = {0: 1, 1: 0} | ({2: 0} if optional_input(node, 2) is not None else {})
    axes[len(node.inputs)] = 1
    counts = {index: source.dims(values[index])[axis].fixed or 0 for index, axis in axes.items()}
    if groups > 1 and isinstance(at, Split) and axes[position] == at.axis and all(counts.values()):
        placements = {index: Split(axes[index], count) for index, count in counts.items()}
        maps = {index: runs(count, count // groups, groups) for index, count in counts.items()}
        yield strategy(node, placements, groups, maps, write=_write_groups)


def _write_groups(site: Site) -> Sequence[ir.Value | None]:
    return site.copy(group=len(site.own_units))
