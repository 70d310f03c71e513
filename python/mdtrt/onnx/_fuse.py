"""Running the patterns, so that the members of a call fuse alike or not at all."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from mdtrt._schema import operations
from mdtrt.onnx._bytes import widen_bytes
from mdtrt.onnx._editor import Editor, Fusion, NoMatch, NothingToFuse, Pattern
from mdtrt.onnx._fuse_exchange import match_exchange
from mdtrt.onnx._fuse_gemm import match_gemm
from mdtrt.onnx._fuse_norm import match_norm
from mdtrt.onnx._nodes import field, plugins

Report = Callable[[str], object]

_OWN_FIELDS = ("rank", "has_token")


@dataclasses.dataclass(frozen=True)
class Rank:
    """One rank's model, and where to say what happens to it."""

    model: ir.Model
    report: Report


def fuse(ranks: Sequence[Rank], fuse_gemms: bool, trust_declared: bool) -> list[str]:
    """Fuses the unchained models in place, and gives a summary for each."""
    editors = [Editor(rank.model, trust_declared) for rank in ranks]
    # For each operation, its patterns in order of preference.
    patterns: dict[str, list[Pattern]] = {"AllReduce": [match_norm], "AllToAll": [match_exchange]}
    summaries = [f"{count} fused" for count in _run(ranks, editors, patterns)]
    if fuse_gemms:
        patterns = {name: [match_gemm] for name in operations() if f"Gemm{name}" in operations()}
        for index, count in enumerate(_run(ranks, editors, patterns)):
            summaries[index] += f", {count} with their GEMMs"
    for rank, editor in zip(ranks, editors, strict=True):
        widen_bytes(rank.model, editor.element_of, rank.report)
    return summaries


def calls(models: Sequence[ir.Model]) -> list[dict[int, ir.Node]]:
    """The nodes that meet when the models run, each under its model's index."""
    found: dict[Hashable, dict[int, ir.Node]] = defaultdict(dict)
    for index, model in enumerate(models):
        seen: Counter[Hashable] = Counter()
        for node in plugins(model.graph):
            key = _key(node)
            found[key, seen[key]][index] = node
            seen[key] += 1
    return list(found.values())


def _key(node: ir.Node) -> Hashable:
    return tuple(field(node, "group")), field(node, "channel"), field(node, "tag")


def _run(
    ranks: Sequence[Rank], editors: list[Editor], patterns: dict[str, list[Pattern]]
) -> list[int]:
    counts, all_calls = [0] * len(ranks), calls([rank.model for rank in ranks])
    uses = Counter(key for call in all_calls for key in set(map(_key, call.values())))
    for call in all_calls:
        if not any(node.op_type in patterns for node in call.values()):
            continue
        found = {i: _match(editors[i], it, patterns.get(it.op_type, [])) for i, it in call.items()}
        veto = _disagreement(found)
        for index, node in call.items():
            if node.graph is not ranks[index].model.graph and uses[_key(node)] > 1:
                # Ranks that take different branches would meet a fused node with a plain one.
                veto = "it is inside a branch or a loop, and another collective has its tag"
        for index, node in call.items():
            if isinstance(fusion := found[index], NothingToFuse):
                continue
            if isinstance(fusion, NoMatch):
                ranks[index].report(f"{node.name}: not fused: {fusion}")
            elif veto:
                ranks[index].report(f"{node.name}: not fused: {veto}")
            else:
                editors[index].apply(node, fusion)
                ranks[index].report(f"{node.name}: fused with {fusion.description}")
                counts[index] += 1
    for editor in editors:
        editor.tidy()
    return counts


def _match(editor: Editor, node: ir.Node, patterns: list[Pattern]) -> Fusion | NoMatch:
    obstacles = []
    for pattern in patterns:
        try:
            return pattern(editor, node)
        except NothingToFuse as nothing:
            return nothing
        except NoMatch as obstacle:
            obstacles.append(str(obstacle))
    return NoMatch("; ".join(dict.fromkeys(obstacles)) or f"it is a {node.op_type} on this rank")


def _disagreement(found: dict[int, Fusion | NoMatch]) -> str | None:
    shared = []
    for index, fusion in found.items():
        if isinstance(fusion, NoMatch):
            return f"rank {index} cannot fuse it"
        shared.append((fusion.operation, fusion.fields | dict.fromkeys(_OWN_FIELDS)))
        if shared[-1] != shared[0]:
            return f"rank {index} would fuse it with other fields than rank {min(found)}"
    return None
