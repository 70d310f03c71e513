"""torch's collectives when they run eagerly: counts them, and reroutes those that must meet ours.

torch.compile runs a function uncompiled when it gives up on it, as at its recompile limit, and
each rank does that alone. The other ranks are in compiled code and so in our ops. Therefore a
collective inside such a function takes the route that the pass would have given it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from mdtrt._error import Error
from mdtrt.torch import _watchdog
from mdtrt.torch._equivalents import THEIRS, Equivalent, equivalent
from mdtrt.torch._flatten import is_along_first_axis
from mdtrt.torch._graph import filled_in
from mdtrt.torch._internals import (
    finished_work,
    intercept,
    live_groups,
    reduce_op_name,
    schema_of,
)
from mdtrt.torch._ops import OPS
from mdtrt.torch._tensors import trace

# All that a collective which the pass may replace comes down to, if torch runs it.
_COUNTED = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_"),
)
# What Dynamo makes of dist.all_reduce, all_gather_into_tensor and reduce_scatter_tensor.
_FUNCTIONAL = {
    "allreduce_": "_c10d_functional::all_reduce",
    "_allgather_base_": "_c10d_functional::all_gather_into_tensor",
    "_reduce_scatter_base_": "_c10d_functional::reduce_scatter_tensor",
}

is_rerouting = False


def connect() -> None:
    for name in _COUNTED:
        op = getattr(torch.ops.c10d, name).default
        names = [argument.name for argument in schema_of(op).arguments]
        intercept(op, functools.partial(_on_in_place, op, name, names))
    for name in THEIRS:
        namespace, _, short = name.partition("::")
        if namespace != "tensorrt" and hasattr(getattr(torch.ops, namespace), short):
            op = getattr(getattr(torch.ops, namespace), short).default
            intercept(op, functools.partial(_on_functional, op, name))


def _on_functional(
    op: Any, name: str, stock: Callable[[], Any], args: Any, _: str, is_uncompiled: bool
) -> Any:
    ours = _ours(name, filled_in(op, args, {})) if is_uncompiled else None
    if ours is None:
        return stock()
    return [_run(ours, x) for x in args[0]] if isinstance(args[0], list) else _run(ours, args[0])


def _on_in_place(
    op: Any,
    name: str,
    names: list[str],
    stock: Callable[[], Any],
    args: Any,
    device: str,
    is_uncompiled: bool,
) -> Any:
    group = dist.ProcessGroup.unbox(args[names.index("process_group")])
    if group.size() == 1:
        return stock()
    if is_uncompiled and name in _FUNCTIONAL:
        given = dict(zip(names, filled_in(op, args, {}), strict=True))
        if _run_in_place(_FUNCTIONAL[name], given, group):
            return args[0], finished_work()

    pending = _Pending()
    _watchdog.note_theirs(group, pending)
    result = stock()
    if device == "cpu":  # Asking a GPU's work from another thread could spoil a capture.
        pending.work = result[-1] if isinstance(result, tuple) else result
    return result


def _run_in_place(name: str, given: dict[str, Any], group: dist.ProcessGroup) -> bool:
    """Runs a call of torch.distributed's through us, if the pass would have."""
    if given["async_op"] or len(given.get("tensors", ())) > 1:
        return False
    tensors = given.get("tensors") or [given["output_tensor"], given["input_tensor"]]
    options: list[Any] = [reduce_op_name(given["reduce_op"])] if "reduce_op" in given else []
    options += [] if "tensors" in given else [group.size()]
    if ours := _ours(name, [tensors[-1], *options, group]):
        with torch.no_grad():
            tensors[0].copy_(_run(ours, tensors[-1]).view(tensors[0].shape))
    return ours is not None


class _Pending:
    """Whether a call of torch's may be unfinished. It lets go of the work, which holds tensors."""

    work: Any = None
    is_over = False

    def __call__(self) -> bool:
        if self.work is not None and dist.Work.unbox(self.work).is_completed():
            self.work, self.is_over = None, True
        return not self.is_over


def _ours(name: str, arguments: Sequence[Any]) -> Equivalent | None:
    group = arguments[len(THEIRS[name])]
    group = live_groups().get(group) if isinstance(group, str) else group
    # Where no compiled code of a group has used our ops, the backend may be one without the pass.
    if not (is_rerouting and group is not None and _watchdog.has_used_ours(group)):
        return None
    try:
        return equivalent(name, arguments, trusts_splits=False)
    except Error:
        return None


def _run(ours: Equivalent, x: torch.Tensor) -> Any:
    if not is_along_first_axis(ours.fields):
        return ours.op(x, **ours.fields)
    (due,) = trace(OPS[ours.op].bind([x], ours.fields).plugin(), [x], torch.device("meta"))
    return ours.op(x.reshape(-1), **ours.fields).view(due.shape)
