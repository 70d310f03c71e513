"""Recognises an RMSNorm or a LayerNorm over the last axis, whole or decomposed."""

from typing import Any

import torch
from torch.fx import Node

from mdtrt.torch._graph import arguments, is_call, is_tensor, named_arguments, same, value
from mdtrt.torch._match import Match, Ways, is_number, operands, parameter, uncast, unpacked


def norm(found: Match, y: Any) -> Ways:
    """y = normalised(r) * weight + shift, leading back to r."""
    found, node = uncast(found, y)
    for weighted, addend in operands(node, "add"):
        for after, r in _weighted(*uncast(found.and_(node), weighted)):
            if after.is_centred and after.shift is None and (shift := parameter(addend, r)):
                yield after.and_(shift=shift), r
    yield from _weighted(found, node)


def _weighted(found: Match, node: Any) -> Ways:
    for normed, weight in operands(node, "mul"):
        for after, r in _normalised(*uncast(found.and_(node), normed)):
            if after.weight is None and after.shift is None:
                yield from _with_parameters(after.and_(weight=weight), r)
    for after, r in _normalised(found, node):
        yield from _with_parameters(after, r)


def _with_parameters(found: Match, r: Any) -> Ways:
    if not is_tensor(r) or (found.shift is not None and not parameter(found.shift, r)):
        return
    found = found.and_(shift=parameter(found.shift, r))
    if found.weight is None:
        yield found, r
    elif weight := parameter(found.weight, r):
        for term, number in operands(weight, "add"):
            if is_number(number) and (term := parameter(term, r)):
                found, weight = found.and_(weight_offset=float(number)), term
        yield found.and_(weight=weight), r


def _normalised(found: Match, node: Any) -> Ways:
    """x / sqrt(mean(x²) + epsilon), or a whole norm, which may bring its own parameters."""
    whole, call = unpacked(found, node, 0)
    if is_call(call, "rms_norm", "_fused_rms_norm"):
        x, shape, weight, epsilon = arguments(call)
        if len(shape) == 1:
            epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
            yield _input(whole.and_(call, weight=weight, epsilon=epsilon), x)
    if is_call(call, "layer_norm", "native_layer_norm"):
        x, shape, weight, shift, epsilon, *_ = arguments(call)
        if len(shape) == 1:
            whole = whole.and_(call, is_centred=True, weight=weight, shift=shift, epsilon=epsilon)
            yield _input(whole, x)
    for name, power in (("mul", -0.5), ("div", 0.5)):
        for x, factor in operands(node, name):
            for rooted, under in _root(found.and_(node), factor, power):
                rooted, under = uncast(rooted, under)
                for variance, epsilon in operands(under, "add") or operands(under, "add_"):
                    yield from _by_its_variance(rooted.and_(under, epsilon=epsilon), x, variance)


def _by_its_variance(found: Match, x: Any, variance: Any) -> Ways:
    for after, r in _maybe_centred(found, x):
        for done, again in _variance(after.and_(is_centred=False), variance):
            if again is r and done.is_centred == after.is_centred:
                yield done, r


def _input(found: Match, node: Any) -> tuple[Match, Any]:
    """Looks behind casts, but not behind the one that gives the residual its type."""
    behind, source = uncast(found, node)
    casts = behind.inner[len(found.inner) :]
    narrow = [it for it in casts if value(it).dtype != torch.float32]
    if narrow and value(source).dtype == torch.float32:
        return found.and_(*casts[: casts.index(narrow[-1])]), narrow[-1]
    return behind, source


def _maybe_centred(found: Match, node: Any) -> Ways:
    """r, or r less its mean."""
    yield _input(found, node)
    found, node = uncast(found, node)
    for x, mean in operands(node, "sub"):
        after, r = _input(found.and_(node, is_centred=True), x)
        for averaged, again in _mean(after, mean):
            done, again = _input(averaged, again)
            if again is r:
                yield done, r


def _variance(found: Match, node: Any) -> Ways:
    """The mean square of r, or of r less its mean."""
    after, call = unpacked(*uncast(found, node), 0)
    if is_call(call, "var", "var_mean") and _is_over_last_axis(call):
        options = named_arguments(call)
        if options.get("unbiased") is False or is_number(options.get("correction"), 0):
            yield _input(after.and_(call, is_centred=True), call.args[0])
    for averaged, square in _mean(found, node):
        after, square = uncast(averaged, square)
        by_power = [x for x, n in operands(square, "pow") if is_number(n, 2)]
        by_itself = [x for x, again in operands(square, "mul")[:1] if x is again]
        for x in [square.args[0]] if is_call(square, "square") else by_power + by_itself:
            yield from _maybe_centred(after.and_(square), x)


def _mean(found: Match, node: Any) -> Ways:
    """Over the last axis."""
    found, node = uncast(found, node)
    after, call = unpacked(found, node, 1)
    if is_call(call, "mean", "var_mean") and _is_over_last_axis(call):
        yield after.and_(call), call.args[0]
    for total, count in operands(node, "div"):
        if is_call(total, "sum") and _is_over_last_axis(total) and is_number(count):
            (x, *_) = total.args
            if same(value(x).shape[-1], count):
                yield found.and_(node, total), x


def _is_over_last_axis(call: Node) -> bool:
    options, last = named_arguments(call), value(call.args[0]).dim() - 1
    return bool(options.get("keepdim")) and list(options.get("dim") or []) in ([-1], [last])


def _root(found: Match, node: Any, power: float) -> Ways:
    """A value to the power 0.5 or -0.5."""
    found, node = uncast(found, node)
    if is_call(node, "sqrt" if power > 0 else "rsqrt"):
        yield found.and_(node), node.args[0]
    for base, exponent in operands(node, "pow"):
        if is_number(exponent, power):
            yield found.and_(node), base
    below = [b for a, b in operands(node, "div") if is_number(a, 1)]
    if is_call(node, "reciprocal"):
        below = [node.args[0]]
    for divisor in below:
        yield from _root(found.and_(node), divisor, -power)
    for a, b in operands(node, "mul"):  # Python's 1 / x is reciprocal(x) * 1.
        if is_number(b, 1):
            yield from _root(found.and_(node), a, power)
