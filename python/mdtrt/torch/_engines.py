"""What Torch-TensorRT needs from us around its engines. Import it only once that has been."""

import hashlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import GraphModule, Node

from mdtrt._capi import check, library
from mdtrt.torch import _groups, _watchdog
from mdtrt.torch import _torch_tensorrt_internals as internals
from mdtrt.torch._graph import graph_modules
from mdtrt.torch._internals import live_groups
from mdtrt.torch._ops import OPS, call_of

_log = logging.getLogger("mdtrt")
_REDUCTIONS = ("all_reduce", "reduce_scatter")


def connect() -> None:
    # It drops an engine's status, so a run that stopped early would return old memory.
    library().mdtrt_continue_after_errors(1)
    internals.around_engine_runs(_run_and_check)
    internals.on_engine_built(_remember_calls)
    internals.extend_cache_key(_cache_key)
    internals.restrict_collective_converters(_keeps_its_meaning)
    internals.distributed_state(_FollowedState.like)


class _Running(threading.local):
    is_in_module = False


_running = _Running()


def _run_and_check(module: Any, run: Callable[[], Any]) -> Any:
    """A refused call raises here, and a failure on the GPU at the next run."""
    if torch.compiler.is_compiling() or (module is None and _running.is_in_module):
        return run()
    if (calls := getattr(module, "mdtrt_calls", None)) is None:
        _watchdog.lose_count()
    for fields in calls or []:
        _watchdog.note_ours(_groups.current(), fields)
    outer, _running.is_in_module = _running.is_in_module, True
    try:
        results = run()
    finally:
        _running.is_in_module = outer
    check()
    return results


def _remember_calls(engine: Any, module: GraphModule) -> None:
    if len(graph_modules(module)) == 1:  # Else the calls depend on the branches that are taken.
        calls = (call_of(node) for node in module.graph.nodes if node.target in OPS)
        engine.mdtrt_calls = [call.fields for call in calls if call.from_torch]


def _cache_key(root: GraphModule) -> str:
    """Before 2.15 its key holds no arguments, and a refit replaces no field of a plugin's."""
    nodes = [node for module in graph_modules(root) for node in module.graph.nodes]
    places = {node: f"%{index}" for index, node in enumerate(nodes)}
    calls = [
        torch.fx.map_arg((node.args, sorted(node.kwargs.items())), places.__getitem__)
        for node in nodes
        if node.target in OPS
    ]
    return hashlib.sha256(repr(calls).encode()).hexdigest()[:16] if calls else ""


def _keeps_its_meaning(node: Node, is_native: bool) -> bool:
    """Its converters run every collective on the whole job, and its fallback's only sum."""
    name, group = node.target.__name__, node.args[-1]
    group = live_groups().get(group) if isinstance(group, str) else group
    # The native ones run on the communicator of whichever group is bound.
    due = _groups.current().group if is_native else dist.group.WORLD
    members = dist.get_process_group_ranks
    if group is None or due is None or members(group) != members(due):
        dropped = "group"
    elif not is_native and any(it in name for it in _REDUCTIONS) and node.args[1] != "sum":
        dropped = "reduce op"
    else:
        return True
    _log.info("%s stays with torch: Torch-TensorRT's converter drops its %s", node.name, dropped)
    return False


class _FollowedState(threading.local):
    """What `distributed_context` writes its group to, however the user has imported it."""

    pg = None
    outer: _groups.Binding | None = None

    @classmethod
    def like(cls, before: dict[str, Any]) -> "_FollowedState":
        state = cls()
        for name, content in before.items():
            setattr(state, name, content)
        return state

    def __setattr__(self, name: str, content: Any) -> None:
        if name == "pg" and content is not None:
            replaced = _groups.choose(_groups.binding_of(content))
            if self.pg is None:
                self.outer = replaced
        elif name == "pg" and self.pg is not None:
            _groups.choose(self.outer)
        super().__setattr__(name, content)
