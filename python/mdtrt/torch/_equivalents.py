"""Which of our ops does the work of each collective of torch's or Torch-TensorRT's.

Ranks must decide alike, so a decision rests only on what torch needs to be equal on all of them.
The splits of an all-to-all are the one exception.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from mdtrt._capi import MAX_DIMS
from mdtrt._error import Error
from mdtrt._plugin import Plugin, Tensor
from mdtrt.torch import _groups
from mdtrt.torch._graph import same, value
from mdtrt.torch._operations import OPERATIONS
from mdtrt.torch._ops import op_of
from mdtrt.torch._tensors import type_name

# Our plugin, and what the arguments between the tensor and the group are.
_ALL_REDUCE = ("AllReduce", "reduce_op")
_ALL_GATHER = ("AllGather", "size")
_REDUCE_SCATTER = ("ReduceScatter", "reduce_op", "size")
_ALL_TO_ALL = ("AllToAll", "output_splits", "input_splits")
THEIRS = {
    "_c10d_functional::all_reduce": _ALL_REDUCE,
    "_c10d_functional::all_reduce_coalesced": _ALL_REDUCE,
    "_c10d_functional::all_gather_into_tensor": _ALL_GATHER,
    "_c10d_functional::all_gather_into_tensor_coalesced": _ALL_GATHER,
    "_c10d_functional::reduce_scatter_tensor": _REDUCE_SCATTER,
    "_c10d_functional::reduce_scatter_tensor_coalesced": _REDUCE_SCATTER,
    "_c10d_functional::all_to_all_single": _ALL_TO_ALL,
    "_c10d_functional::broadcast": ("Broadcast", "root"),
    "_c10d_functional::reduce": ("ReduceToRoot", "root", "reduce_op"),
    "_c10d_functional::gather": ("GatherToRoot", "root"),
    "_c10d_functional::scatter": ("ScatterFromRoot", "root"),
    "_dtensor::shard_dim_alltoall": ("AllToAll", "concat_axis", "axis"),
    "tensorrt::fused_nccl_all_reduce": _ALL_REDUCE,
    "tensorrt::fused_nccl_all_gather": _ALL_GATHER,
    "tensorrt::fused_nccl_reduce_scatter": _REDUCE_SCATTER,
    "tensorrt::fused_nccl_all_to_all": _ALL_TO_ALL,
    "tensorrt::fused_nccl_scatter": ("ScatterFromRoot", "root"),
    "tensorrt::fused_nccl_gather": ("GatherToRoot", "root"),
}


@dataclasses.dataclass(frozen=True)
class Equivalent:
    op: Any
    fields: dict[str, Any]


def equivalent(name: str, arguments: Sequence[Any], *, trusts_splits: bool) -> Equivalent:
    """For a call of `name`, whose tensors may be nodes. Raises the reason if there is none."""
    plugin, *meanings = THEIRS[name]
    tensors, *rest = arguments
    given, (group, *options) = dict(zip(meanings, rest, strict=False)), rest[len(meanings) :]
    if any(options):
        raise Error(f"it has options for torch's backend: {options}")
    if (fields := _groups.fields_for(group)) is None:
        raise Error(f"its group {group!r} is unknown, or reaches outside the bound group")
    if "input_splits" in given:
        _check_splits([*(given["input_splits"] or []), *(given["output_splits"] or [])])
        if not trusts_splits:
            raise Error("its splits are even here, but may be uneven on another rank")
    if "reduce_op" in given:
        fields["reduce_op"] = {"product": "prod"}.get(given["reduce_op"], given["reduce_op"])
    if "root" in given:
        if given["root"] not in range(len(fields["group"])):
            raise Error(f"its root {given['root']} is no position in its group")
        fields["root"] = fields["group"][given["root"]]
    fields |= {name: given[name] for name in ("axis", "concat_axis") if name in given}
    for x in map(value, tensors if isinstance(tensors, list | tuple) else [tensors]):
        if not isinstance(x, torch.Tensor):
            raise Error("its input has no traced shape")
        if x.device.type not in ("cpu", "cuda", "meta") or x.layout != torch.strided:
            raise Error(f"its input is a {x.layout} tensor on {x.device.type}")
        if x.dim() > MAX_DIMS or (x.dim() == 0 and "size" in given):
            raise Error(f"its input has {x.dim()} axes")
        _check_type(plugin, fields.get("reduce_op"), x.dtype)
    fields["from_torch"] = True
    return Equivalent(op_of(OPERATIONS[plugin]), fields)


def _check_splits(splits: list[Any]) -> None:
    if not all(same(value(split), value(splits[0])) for split in splits):
        raise Error("its splits are uneven")


@functools.cache
def _check_type(plugin: str, reduce_op: str | None, dtype: torch.dtype) -> None:
    fields: dict[str, Any] = {"world_size": 1} | ({"reduce_op": reduce_op} if reduce_op else {})
    Plugin(plugin, fields).describe_outputs([Tensor(type_name(dtype), (2,))])
