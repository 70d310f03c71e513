"""Recognises all-reduce + [bias] + [gate] + residual + norm + [quantise], from its result."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from mdtrt.torch._dequantize import NVFP4_BLOCK
from mdtrt.torch._graph import (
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
from mdtrt.torch._match import Match, Quantizer, Ways, is_number, operands, uncast
from mdtrt.torch._norms import norm
from mdtrt.torch._residual import summed

FP8_MAX = 448.0
_FP4_MAX = 6.0


def matches(result: Node) -> Iterator[Match]:
    """Each reading of a pattern that ends in `result`."""
    if is_tensor(result):
        for after_quantizer, y in _quantizer(Match(result), result):
            for after_norm, r in norm(after_quantizer, y):
                yield from summed(after_norm, r)


def objection(found: Match) -> str | None:
    """Why the fused op cannot stand for what was found."""
    inner = set(found.inner)
    # Copies of the new residual may stay for their other readers.
    for node in sorted(inner - {found.result, found.new_residual}):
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


def _is_single(node: object) -> bool:
    return is_number(node) or (is_tensor(node) and same(value(node).numel(), 1))


def _quantizer(found: Match, node: Node) -> Ways:
    if is_call(node, "tensorrt::quantize_op", "tensorrt::dynamic_block_quantize_op"):
        yield from _model_optimizer(found.and_(node), node)
    elif value(node).dtype != torch.float8_e4m3fn:
        yield found, node
    elif source := copied_from(node):
        found, scaled = uncast(found.and_(node), source)
        while is_call(scaled, "clamp", "clamp_min", "clamp_max"):
            x, *bounds = arguments(scaled)
            due = [-FP8_MAX, FP8_MAX][is_call(scaled, "clamp_max") :]
            if any(it not in (None, limit) for it, limit in zip(bounds, due, strict=False)):
                return
            found, scaled = uncast(found.and_(scaled), x)
        for name in ("div", "mul"):
            for y, factor in operands(scaled, name):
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
