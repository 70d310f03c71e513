"""The table that says how well a model was split."""

import collections
from collections.abc import Iterator

import onnx_ir as ir

from mdtrt.shard._lengths import Sizes
from mdtrt.shard._placement import PARTIAL, WHOLE, Divided, Split
from mdtrt.shard._plan import reads
from mdtrt.shard._reasons import describe
from mdtrt.shard._split import Sharding

_LISTED = 5


def report(sharding: Sharding, models: list[ir.Model]) -> Iterator[str]:
    source, usual = sharding.source, sharding.profile.usual
    weights = {x: source.bytes(x, usual) for x in source.graph.initializers.values()}
    work = {node: layer.work for node, layer in sharding.layers.items()}
    split_weights = {x: _split_weight(sharding, x) for x in weights}
    split_work = {node: _split_work(sharding, node) for node in work}
    held = max(sum(x.const_value.nbytes for x in m.graph.initializers.values()) for m in models)
    at = f", at {lengths(sharding, usual)}" if usual else ""
    rows = {
        "Weights split": f"{_share(weights, split_weights)} of {size(sum(weights.values()))}; "
        f"the largest rank holds {size(held)}",
        "Arithmetic split": _share(work, split_work),
        "Collectives": _collectives(models[0]),
        "Sent by each rank": f"{size(_bytes_sent(sharding))} in a run{at}",
    }
    if sharding.plan.kept:
        whole = [x.name for x in sharding.plan.kept if sharding.plan.placement(x) is WHOLE]
        count = len(sharding.plan.kept) - len(whole)
        rows["Kept split"] = f"{count} inputs and outputs" + f"; not {', '.join(whole)}" * bool(
            whole
        )
    yield from (f"{name:<19}{text}" for name, text in rows.items())

    reasons = sharding.reasons
    if sharding.options.mode == "tensor":
        left = [x for x in weights if not split_weights[x] and len(x.shape) > 1]
        largest = sorted(left, key=lambda x: -weights[x])[:_LISTED]
        parts = [(size(weights[x]), x.name, reasons.for_weight(x)) for x in largest]
    else:
        left = [node for node in work if work[node] and not split_work[node]]
        largest = sorted(left, key=lambda node: -work[node])[:_LISTED]
        total = sum(work.values())
        parts = [(f"{work[x] / total:.1%}", describe(x), reasons.for_node(x)) for x in largest]
    yield from _listing("The largest parts that stayed whole", parts)

    plan = sharding.plan
    gathers = [x for x, route in plan.routes.items() if route.made_whole]
    gathers = [x for x in gathers if plan.placement(x) is not PARTIAL and reasons.for_gather(x)]
    gathers.sort(key=lambda x: -source.bytes(x, usual))
    parts = [(size(source.bytes(x, usual)), x.name, str(reasons.for_gather(x))) for x in gathers]
    yield from _listing("The largest gathers inside the model", parts[:_LISTED])


def lengths(sharding: Sharding, sizes: Sizes) -> str:
    return ", ".join(f"{name} {sizes[x]}" for x, name in sharding.source.length_names.items())


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def _listing(title: str, rows: list[tuple[str, str, str]]) -> Iterator[str]:
    if rows:
        yield f"{title}:"
    yield from (f"  {amount:>8}  {name}: {reason}" for amount, name, reason in rows)


def _share(amounts: dict[ir.Value, float] | dict[ir.Node, int], split: dict[object, float]) -> str:
    total = sum(amounts.values())
    return f"{sum(amounts[x] * split[x] for x in amounts) / total if total else 0:.1%}"


def _fraction(copies: float, ranks: int) -> float:
    """1 if the ranks together have one copy, and 0 if each has its own."""
    return max(0.0, min(1.0, (ranks - copies) / (ranks - 1)))


def _split_weight(sharding: Sharding, weight: ir.Value) -> float:
    ranks, stored = sharding.options.ranks, {}
    for node, position in reads(sharding.source, weight):
        at = sharding.plan.strategies[node].inputs[position]
        if not isinstance(at, Split) or sharding.options.mode == "sequence":
            return 0.0
        mask = sharding.shares.reads[node, position]
        stored[at, mask.tobytes()] = mask.sum() / at.count
    return _fraction(sum(stored.values()), ranks) if stored else 0.0


def _split_work(sharding: Sharding, node: ir.Node) -> float:
    strategy = sharding.plan.strategies[node]
    if strategy.units:
        return _fraction(sharding.shares.units[node].sum() / strategy.units, sharding.options.ranks)
    return float(any(isinstance(at, Divided) for at in strategy.outputs))


def _bytes_sent(sharding: Sharding) -> float:
    """By a ring, and without padding."""
    plan, ranks, sent = sharding.plan, sharding.options.ranks, 0.0
    for value, route in plan.routes.items():
        times = route.made_whole * (2 if plan.placement(value) is PARTIAL else 1)
        times_whole = (times + len(route.exchanges) / ranks) * (ranks - 1) / ranks
        sent += times_whole * sharding.source.bytes(value, sharding.profile.usual)
    return sent


def _collectives(model: ir.Model) -> str:
    counts = collections.Counter(
        node.op_type if node.domain else node.attributes["collective_operation"].value
        for node in model.graph
        if node.domain == "mdtrt" or node.op_type == "DistCollective"
    )
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"
