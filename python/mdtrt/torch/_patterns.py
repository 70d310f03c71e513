"""Recognises all-reduce + [bias] + residual + norm + [quantise], backwards from its result.

A further norm is one more step in `_NORMS`, which names its plugin in the match.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from mdtrt.torch._dequantize import NVFP4_BLOCK
from mdtrt.torch._graph import (
    FLOATS,
    VIEWS,
    aliases,
    arguments,
    copied_from,
    is_call,
    is_tensor,
    readers,
    same,
    value,
)
from mdtrt.torch._internals import is_contiguous_or_false

FP8_MAX = 448.0
_FP4_MAX = 6.0


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """The scale is `factor`, or if `inverted` its reciprocal, over `divisor`."""

    kind: str
    factor: Any
    inverted: bool = False
    divisor: float = 1.0
    dequantizes: bool = False


@dataclasses.dataclass(frozen=True)
class Match:
    """What has been recognised so far. `inner` are the values that fusing takes away."""

    result: Node
    inner: tuple[Node, ...] = ()
    quantizer: Quantizer | None = None
    plugin: str = ""
    weight: Any = None
    weight_offset: float = 0.0
    epsilon: Any = None
    new_residual: Any = None
    residual: Any = None
    bias: Any = None
    view: Any = None
    all_reduce: Any = None

    def and_(self, *inner: Node, **found: Any) -> "Match":
        return dataclasses.replace(self, inner=self.inner + inner, **found)


# Each step yields every way to read a node, with the node that it leads back to.
Ways = Iterator[tuple[Match, Any]]


def matches(result: Node) -> Iterator[Match]:
    """Each reading of a pattern that ends in `result`."""
    if is_tensor(result):
        for after_quantizer, y in _quantizer(Match(result), result):
            for norm in _NORMS:
                for after_norm, r in norm(after_quantizer, y):
                    yield from _sum(after_norm, r)


def objection(found: Match) -> str | None:
    """Why the fused op cannot stand for what was found."""
    inner = set(found.inner)
    # Copies of the new residual may stay for their other readers.
    for node in sorted(inner - {found.result}):
        if found.new_residual not in aliases(node) and (others := set(readers(node)) - inner):
            return f"{min(others).name} reads the inner value {node.name}"
    return None if _types_fit(found) else "the norm changes the type, shape or layout"


def _types_fit(found: Match) -> bool:
    dtype = value(found.new_residual).dtype
    outputs = [value(found.result), value(found.new_residual)]
    tensors = [value(node) for node in found.inner if node is not found.result and is_tensor(node)]
    is_quantized = found.quantizer and not found.quantizer.dequantizes
    return (
        (is_quantized or outputs[0].dtype == dtype)
        and same(outputs[0].shape, outputs[1].shape)
        and all(map(is_contiguous_or_false, outputs))
        and all(tensor.dtype in (dtype, torch.float32) for tensor in tensors)
    )


def _uncast(found: Match, node: Any) -> tuple[Match, Any]:
    while (source := copied_from(node)) and value(source).dtype in FLOATS:
        found, node = found.and_(node), source
    return found, node


def _operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The two operands of a plain `name`, both ways round if it commutes."""
    if not is_call(node, name):
        return []
    a, b, *options = arguments(node)
    if any(option not in (1, None) for option in options):  # alpha, or a rounding mode.
        return []
    return [(a, b)] if name in ("div", "pow") else [(a, b), (b, a)]


def _is_number(node: object, *among: float) -> bool:
    return isinstance(node, int | float) and (not among or node in among)


def _is_single(node: object) -> bool:
    return _is_number(node) or (is_tensor(node) and same(value(node).numel(), 1))


def _quantizer(found: Match, node: Node) -> Ways:
    if is_call(node, "tensorrt::quantize_op", "tensorrt::dynamic_block_quantize_op"):
        yield from _model_optimizer(found.and_(node), node)
    elif value(node).dtype != torch.float8_e4m3fn:
        yield found, node
    elif source := copied_from(node):
        found, scaled = _uncast(found.and_(node), source)
        while is_call(scaled, "clamp", "clamp_min", "clamp_max"):
            x, *bounds = arguments(scaled)
            due = [-FP8_MAX, FP8_MAX][is_call(scaled, "clamp_max") :]
            if any(it not in (None, limit) for it, limit in zip(bounds, due, strict=False)):
                return
            found, scaled = _uncast(found.and_(scaled), x)
        for name in ("div", "mul"):
            for y, factor in _operands(scaled, name):
                if _is_single(factor):
                    yield found.and_(scaled, quantizer=Quantizer("fp8", factor, name == "mul")), y


def _model_optimizer(found: Match, node: Node) -> Ways:
    """NVIDIA's Model Optimizer writes a quantise and its dequantise as one op."""
    if is_call(node, "tensorrt::quantize_op"):
        y, amax, *form = arguments(node)
        kind, divisor, fits = "fp8", FP8_MAX, form[:2] == [8, 4]
    else:
        y, block, amax, *form = arguments(node)
        kind, divisor = "nvfp4", FP8_MAX * _FP4_MAX
        fits = [block, *form] == [NVFP4_BLOCK, 4, 2, 8, 4]
        fits = fits and same(value(y).shape[-1] % NVFP4_BLOCK, 0)
    if fits and _is_single(amax):
        yield found.and_(quantizer=Quantizer(kind, amax, divisor=divisor, dequantizes=True)), y


def _rms_norm(found: Match, y: Any) -> Ways:
    found, node = _uncast(found.and_(plugin="AllReduceRmsNorm"), y)
    for normed, weight in _operands(node, "mul"):
        for after, r in _unweighted(*_uncast(found.and_(node), normed)):
            if after.weight is None:
                yield from ((it, r) for it in _weight(after, weight, r))
    for after, r in _unweighted(found, node):
        if after.weight is not None:
            yield from ((it, r) for it in _weight(after, after.weight, r))
        elif not _is_weighted_later(found.result):
            yield after, r


_NORMS = (_rms_norm,)


def _is_weighted_later(node: Node) -> bool:
    later = readers(node)
    return any(is_call(n, "mul") or (copied_from(n) and _is_weighted_later(n)) for n in later)


def _weight(found: Match, weight: Any, r: Node) -> Iterator[Match]:
    def widened_from(node: Any) -> Any:
        source = copied_from(node)
        is_exact = source and value(node).dtype in (torch.float32, value(source).dtype)
        return widened_from(source) if is_exact and value(source).dtype in types else node

    types = (value(r).dtype, torch.float32)
    weight, offset = widened_from(weight), 0.0
    for term, number in _operands(weight, "add"):
        if _is_number(number):
            weight, offset = widened_from(term), float(number)
    if is_tensor(weight) and value(weight).dtype in types:
        *leading, length = value(weight).shape or [0]
        if all(same(n, 1) for n in leading) and same(length, value(r).shape[-1]):
            yield found.and_(weight=weight, weight_offset=offset)


def _unweighted(found: Match, node: Any) -> Ways:
    """x / sqrt(mean(x²) + epsilon), or a whole norm, which may bring its own weight."""
    if isinstance(node, Node) and node.target is operator.getitem and node.args[1] == 0:
        found, node = found.and_(node), node.args[0]
    if is_call(node, "rms_norm", "_fused_rms_norm"):
        x, shape, weight, epsilon = arguments(node)
        if len(shape) == 1:
            epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
            yield _uncast(found.and_(node, weight=weight, epsilon=epsilon), x)
    for name, power in (("mul", -0.5), ("div", 0.5)):
        for x, factor in _operands(node, name):
            after, r = _uncast(found.and_(node), x)
            for rooted, variance in _root(after, factor, power):
                for done, squared in _mean_square(rooted, variance):
                    done, again = _uncast(done, squared)
                    if again is r:
                        yield done, r


def _root(found: Match, node: Any, power: float) -> Ways:
    """A value to the power 0.5 or -0.5."""
    found, node = _uncast(found, node)
    if is_call(node, "sqrt" if power > 0 else "rsqrt"):
        yield found.and_(node), node.args[0]
    for base, exponent in _operands(node, "pow"):
        if _is_number(exponent, power):
            yield found.and_(node), base
    below = [b for a, b in _operands(node, "div") if _is_number(a, 1)]
    if is_call(node, "reciprocal"):
        below = [node.args[0]]
    for divisor in below:
        yield from _root(found.and_(node), divisor, -power)
    for a, b in _operands(node, "mul"):  # Python's 1 / x is reciprocal(x) * 1.
        if _is_number(b, 1):
            yield from _root(found.and_(node), a, power)


def _mean_square(found: Match, node: Any) -> Ways:
    """mean(x²) over the last axis, plus epsilon."""
    found, node = _uncast(found, node)
    for mean, epsilon in _operands(node, "add") or _operands(node, "add_"):
        after, mean = _uncast(found.and_(node, epsilon=epsilon), mean)
        if not is_call(mean, "mean") or len(arguments(mean)) != 4:
            continue
        square, axes, keeps_axis, _ = arguments(mean)
        if keeps_axis and list(axes or []) in ([-1], [value(square).dim() - 1]):
            after, square = _uncast(after.and_(mean), square)
            by_power = [x for x, n in _operands(square, "pow") if _is_number(n, 2)]
            by_itself = [x for x, again in _operands(square, "mul")[:1] if x is again]
            for x in [square.args[0]] if is_call(square, "square") else by_power + by_itself:
                yield after.and_(mean, square), x


def _sum(found: Match, r: Any) -> Iterator[Match]:
    """r = (all_reduce(x) + [bias]) + residual."""
    if not is_tensor(r):
        return

    def fits(node: Any, shape: Any) -> bool:
        if not is_tensor(node) or value(node).dtype != value(r).dtype:
            return False
        return same(value(node).shape, shape)

    for total, residual in _operands(r, "add"):
        if total is residual or not (
            fits(total, value(r).shape) and fits(residual, value(r).shape)
        ):
            continue
        after, total = _unview(found.and_(r, new_residual=r, residual=residual), total)
        ways = [(after, total)] + [
            _unview(after.and_(total, bias=bias), unbiased)
            for unbiased, bias in _operands(total, "add")
            if fits(bias, value(r).shape[-1:]) and fits(unbiased, value(total).shape)
            if value(total).dim() > 1
        ]
        for done, node in ways:
            is_sum = is_call(node, "mdtrt::all_reduce") and node.kwargs["reduce_op"] == "sum"
            if is_sum and not {done.residual, done.bias} & {node, *done.inner}:
                yield done.and_(node, all_reduce=node)


def _unview(found: Match, node: Node) -> tuple[Match, Node]:
    """Looks behind copies, and views that keep the last axis."""
    *copies, node = aliases(node)
    found = found.and_(*copies)
    source: Any = node.args[0] if is_call(node, *VIEWS) else None
    keeps_type = is_tensor(source) and value(source).dtype == value(node).dtype
    if keeps_type and same(value(source).shape[-1:], value(node).shape[-1:]):
        return _unview(found.and_(node, view=found.view or node), source)
    return found, node
