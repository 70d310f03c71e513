"""The bound process group: the processes that logical ranks stand for."""

import contextlib
import logging
import threading
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, get_args

import torch.distributed as dist

from mdtrt._error import Error
from mdtrt._plugin import Plugin
from mdtrt._world import Memory, World, set_default
from mdtrt.torch._internals import is_simulated, live_groups, on_default_group
from mdtrt.torch._meeting import make_world
from mdtrt.torch._operations import Call

_log = logging.getLogger("mdtrt")


class Binding:
    """One group's worlds. It keeps nothing of torch's, so either may be destroyed first."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.ranks: list[int] | None = None  # The group's ranks in the job; None for all of them.
        self.failure: Exception | None = None
        self._group = None if group is None else weakref.ref(group)
        self.worlds: dict[Memory, World] = {}
        self._plugins = threading.local()  # A plugin serves one thread at a time.
        if group is None:
            return
        if group is not dist.group.WORLD:
            self.ranks = dist.get_process_group_ranks(group)
        if is_simulated(group):
            self.failure = Error("a `fake` or `threaded` process group serves only for tracing")
            return
        try:
            self.worlds = {memory: make_world(group, memory) for memory in get_args(Memory)}
        except RuntimeError as error:  # Torch's own use of the group must go on.
            self.failure = Error(f"mdtrt cannot run on this process group: {error}", "environment")
            _log.warning(self.failure)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """torch's group, until it is destroyed."""
        group = self._group() if self._group else None
        return group if group in live_groups().values() else None

    def plugin(self, memory: Memory, call: Call) -> Plugin:
        made, key = vars(self._plugins), repr((memory, call.operation.plugin, call.fields))
        if key not in made:
            if self.failure:
                raise self.failure
            if memory not in self.worlds:  # With no process group, the launcher gives the ranks.
                self.worlds.setdefault(memory, World(memory=memory))
            with self.worlds[memory]:
                made[key] = call.plugin()
        plugin: Plugin = made[key]
        return plugin


_bindings: weakref.WeakKeyDictionary[dist.ProcessGroup, Binding] = weakref.WeakKeyDictionary()
_launcher = Binding(None)
_default = _launcher
_chosen: Binding | None = None


def current() -> Binding:
    return _chosen or _default


@contextlib.contextmanager
def process_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Inside the block, on every thread, logical rank i of engines and ops is `group`'s rank i."""
    outer = choose(binding_of(group))
    try:
        yield
    finally:
        choose(outer)


def binding_of(group: object) -> Binding:
    if not isinstance(group, dist.ProcessGroup):
        hint = ""
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            hint = "; new_group gives this to the ranks that are not in the group"
        elif hasattr(group, "get_group"):
            hint = "; pass its get_group()"
        raise TypeError(f"expected a ProcessGroup, not {type(group).__name__}{hint}")
    if group not in _bindings:
        if group not in live_groups().values():
            raise Error("the process group was destroyed before mdtrt first used it")
        _bindings[group] = Binding(group)
    return _bindings[group]


def choose(binding: Binding | None) -> Binding | None:
    """Binds a group, or with None the default one, and gives the choice that it replaces."""
    global _chosen
    outer, _chosen = _chosen, binding
    set_default(None if current() is _launcher else current().worlds.get("gpu"))
    return outer


def fields_for(group: object) -> dict[str, Any] | None:
    """`world_size`, `group` and `channel` for torch's group or its name, within the bound one."""
    group = live_groups().get(group) if isinstance(group, str) else group
    if not isinstance(group, dist.ProcessGroup):
        return None
    bound = current().ranks or list(range(dist.get_world_size()))
    positions = {rank: position for position, rank in enumerate(bound)}
    members = dist.get_process_group_ranks(group)
    if not positions.keys() >= set(members):
        return None
    # torch orders calls only within a group, so groups over the same ranks may not share a channel.
    # A group's name is the same on all its members.
    channel = 0 if group is current().group else zlib.crc32(group.group_name.encode()) >> 1 or 1
    return {"world_size": len(bound), "group": [positions[n] for n in members], "channel": channel}


def fingerprint() -> str:
    """All that `fields_for` depends on, for caches."""
    return repr([(name, fields_for(name)) for name in live_groups()])


def follow_default_group() -> None:
    """Binds the default group now and whenever it is made, since engines call no Python of ours."""
    on_default_group(_bind_default)
    _bind_default(dist.group.WORLD)


def _bind_default(group: dist.ProcessGroup | None) -> None:
    global _default
    if group is not None:  # A destroyed group's ranks stay bound, so its engines still run.
        _default = _bindings[group] = _bindings.get(group) or Binding(group)
        choose(_chosen)
