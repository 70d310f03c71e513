"""What the steps of a pattern share: the match so far, and ways to read a node."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from mdtrt.torch._graph import FLOATS, arguments, copied_from, is_call, is_tensor, same, value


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
    is_centred: bool = False  # A LayerNorm is the RMSNorm of its input less the mean.
    shift: Any = None
    weight: Any = None
    weight_offset: float = 0.0
    epsilon: Any = None
    new_residual: Any = None
    residual: Any = None
    gate: Any = None
    bias: Any = None
    all_reduce: Any = None

    def and_(self, *inner: Node, **found: Any) -> "Match":
        return dataclasses.replace(self, inner=self.inner + inner, **found)

    def operands(self) -> dict[str, Any]:
        """The fused op's inputs that the graph already has, by name."""
        names = ("residual", "weight", "shift", "bias", "gate")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


# Each step yields every way to read a node, with the node that it leads back to.
Ways = Iterator[tuple[Match, Any]]


def uncast(found: Match, node: Any) -> tuple[Match, Any]:
    while (source := copied_from(node)) and value(source).dtype in FLOATS:
        found, node = found.and_(node), source
    return found, node


def unpacked(found: Match, node: Any, index: int) -> tuple[Match, Any]:
    """The call of which `node` is result number `index`, or else `node`."""
    if isinstance(node, Node) and node.target is operator.getitem and node.args[1] == index:
        return found.and_(node), node.args[0]
    return found, node


def operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The two operands of a plain `name`, both ways round if it commutes."""
    if not is_call(node, name):
        return []
    a, b, *options = arguments(node)
    if any(option not in (1, None) for option in options):  # alpha, or a rounding mode.
        return []
    return [(a, b)] if name in ("div", "pow", "sub") else [(a, b), (b, a)]


def is_number(node: object, *among: float) -> bool:
    return isinstance(node, int | float) and (not among or node in among)


def widened_from(node: Any, dtype: torch.dtype) -> Any:
    """The tensor of `dtype` or fp32 that `node` repeats exactly."""
    source = copied_from(node)
    is_exact = source and value(node).dtype in (torch.float32, value(source).dtype)
    fits = is_exact and value(source).dtype in (dtype, torch.float32)
    return widened_from(source, dtype) if fits else node


def parameter(node: Any, of: Node) -> Any:
    """`node` as a weight, a shift or a gate: a row, or `[B, 1, H]` if `of` is `[B, S, H]`."""
    whole = value(of)
    node = widened_from(node, whole.dtype)
    if not is_tensor(node) or value(node).dtype not in (whole.dtype, torch.float32):
        return None
    *leading, length = value(node).shape or [0]
    if len(leading) + 1 == whole.dim() > 2 and same(leading[0], whole.shape[0]):
        leading = leading[1:]
    fits = whole.dim() and all(same(n, 1) for n in leading) and same(length, whole.shape[-1])
    return node if fits else None
