"""Rewrites what torch's parallel layers use and TensorRT cannot take from ONNX."""

import operator

import torch
from torch.fx import Graph, Node

from mdtrt.torch._graph import arguments, aten, erase_unread, insert, is_call, same, value


def use_static_forms(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.split.Tensor:
            _split_as_slices(node)
        elif is_call(node, "index_put"):
            _masked_write_as_where(node)


def _split_as_slices(split: Node) -> None:
    """A gather along an inner axis splits and joins, which a symbolic size makes a sequence."""
    x, size, axis = arguments(split)
    if isinstance(size, Node) and all(user.target is operator.getitem for user in split.users):
        for piece in list(split.users):
            index = piece.args[1] % len(value(split))
            bounds = (n and insert(piece, operator.mul, size, n) for n in (index, index + 1))
            piece.replace_all_uses_with(insert(piece, aten.slice.Tensor, x, axis, *bounds))
        erase_unread([split, *split.users])


def _masked_write_as_where(write: Node) -> None:
    """An embedding split by vocabulary does `x[mask] = 0`, which would become a NonZero."""
    x, (mask, *others), number, accumulates = arguments(write)
    if accumulates or any(others) or mask is None or value(mask).dtype != torch.bool:
        return
    is_scalar = value(number).dim() == 0 and value(number).dtype == value(x).dtype
    if is_scalar and value(mask).device == value(x).device:
        for _ in range(value(x).dim() - value(mask).dim()):
            mask = insert(write, aten.unsqueeze.default, mask, -1)
        result = insert(write, aten.where.self, mask, number, x)
        if same(value(result).stride(), value(write).stride()):  # Later views may need them.
            write.replace_all_uses_with(result)
        erase_unread([write, result])
