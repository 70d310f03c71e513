"""Ends the wait when one rank runs a collective through torch and another through us.

All members of a process group make the same calls in the same order. Each counts those that took
either route, and one that has stood still for a while tells the others through the group's store.
A rank that is merely late is behind on both routes. One that is behind on one route and ahead on
the other can never meet us.
"""

import atexit
import contextlib
import dataclasses
import json
import logging
import random
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mdtrt._error import Error
from mdtrt.torch import _groups
from mdtrt.torch._internals import is_simulated, live_groups
from mdtrt.torch._meeting import innermost

_log = logging.getLogger("mdtrt")
_PERIOD_SECONDS = 1.0
_PEERS_ASKED = 8  # In a period, so that a large group does not flood its store.
_TAGS = 64  # A plugin is kept for each.
_CAUSES = (
    "Code that is compiled on one rank and not on another does this, as do all-to-all splits that "
    "are even on one rank only. Compile it alike on all ranks, or after mdtrt.torch.disable()"
)


class Position(NamedTuple):
    ours: int = 0
    theirs: int = 0
    order: int = 0  # The sum of `theirs` at each call of ours, which a swap of two calls changes.

    def contradicts(self, other: "Position") -> bool:
        """Whether this rank has run a call through us that `other` ran through torch."""
        if (self.ours, self.theirs) == (other.ours, other.theirs):
            return self.order != other.order
        return self.ours > other.ours and self.theirs < other.theirs


@dataclasses.dataclass
class _Progress:
    position: Position = dataclasses.field(default_factory=Position)
    theirs_at_last_of_ours: int = 0
    may_wait: Callable[[], bool] = lambda: False
    binding: _groups.Binding | None = None
    store: dist.Store | None = None
    last_seen: Position | None = None
    heard: dict[int, bytes] = dataclasses.field(default_factory=dict)


_progress: weakref.WeakKeyDictionary[dist.ProcessGroup, _Progress] = weakref.WeakKeyDictionary()
_group_of: weakref.WeakValueDictionary[Any, dist.ProcessGroup] = weakref.WeakValueDictionary()
_lock, _stop = threading.Lock(), threading.Event()
_thread: threading.Thread | None = None


def has_used_ours(group: dist.ProcessGroup) -> bool:
    return group in _progress and _progress[group].position.ours > 0


def lose_count() -> None:
    """Calls now run where Python cannot see them, so that the counts prove nothing any more."""
    _stop.set()


def note_theirs(group: dist.ProcessGroup, may_wait: Callable[[], bool]) -> None:
    progress = _begin(group)
    ours, theirs, order = progress.position
    progress.position, progress.may_wait = Position(ours, theirs + 1, order), may_wait


def note_ours(binding: _groups.Binding, fields: Mapping[str, Any]) -> _Progress:
    """Counts a call that is only queued, so that the rank may wait for it at any time after."""
    group = _group_for(binding, fields)
    progress = _Progress() if group is None else _begin(group)
    ours, theirs, order = progress.position
    progress.position, progress.binding = Position(ours + 1, theirs, order + theirs), binding
    progress.may_wait = lambda: True
    return progress


@contextlib.contextmanager
def waiting_in_ours(binding: _groups.Binding, fields: Mapping[str, Any]) -> Iterator[int]:
    """Counts a call on the CPU. Its tag tells how many of torch's came since the last of ours."""
    progress = note_ours(binding, fields)
    since = progress.position.theirs - progress.theirs_at_last_of_ours
    progress.theirs_at_last_of_ours = progress.position.theirs
    try:
        yield since % _TAGS
    except Error as error:
        if error.kind != "group_failed" or "tag" not in str(error):
            raise
        hint = "If the tags differ, the ranks ran different collectives through torch"
        raise Error(f"{error}. {hint}. {_CAUSES}", error.kind) from None
    finally:
        progress.may_wait = lambda: False


def _group_for(binding: _groups.Binding, fields: Mapping[str, Any]) -> dist.ProcessGroup | None:
    """The group of torch's that the pass made `fields` for."""
    due = {name: fields[name] for name in ("world_size", "channel")} | {"group": [*fields["group"]]}
    key = (binding, repr(due))
    if (group := _group_of.get(key)) is None:
        groups = live_groups().values()
        if group := next((it for it in groups if _groups.fields_for(it) == due), None):
            _group_of[key] = group
    return group


def _begin(group: dist.ProcessGroup) -> _Progress:
    global _thread
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        lose_count()
    with _lock:
        # A forked child has none of its parent's threads.
        if not _stop.is_set() and not (_thread and _thread.is_alive()):
            _thread = threading.Thread(target=_watch, name="mdtrt-watchdog", daemon=True)
            _thread.start()
        return _progress.get(group) or _progress.setdefault(group, _Progress())


def _watch() -> None:
    while not _stop.wait(_PERIOD_SECONDS):
        _look_at_all()  # In a call of its own, so that no group is held meanwhile.


def _look_at_all() -> None:
    for group in live_groups().values():
        progress = _progress.get(group)
        try:
            if progress and group.size() > 1 and not is_simulated(group):
                _look(group, progress)
        except (RuntimeError, KeyError) as error:  # The group or its store has gone.
            _log.debug("mdtrt stops watching a process group: %s", error)
            if progress:
                progress.may_wait = lambda: False


def _look(group: dist.ProcessGroup, progress: _Progress) -> None:
    position, before, progress.last_seen = progress.position, progress.last_seen, progress.position
    if position != before or not progress.may_wait():
        return
    store = progress.store = progress.store or _own_connection(group.get_group_store())
    # A store can outlive its ranks, so only a record that changes is known to be a live rank's.
    store.set(f"mdtrt/routes/{group.rank()}", json.dumps([*position, secrets.token_hex(4)]))
    if progress.binding is None:
        return
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    for peer in random.SystemRandom().sample(peers, min(len(peers), _PEERS_ASKED)):
        if not store.check([key := f"mdtrt/routes/{peer}"]):
            continue
        record = store.get(key)
        is_live = progress.heard.setdefault(peer, record) != record
        progress.heard[peer] = record
        if is_live and position.contradicts(Position(*json.loads(record)[:-1])):
            ranks = dist.get_process_group_ranks(group)
            reason = (
                f"rank {ranks[peer]} ran a collective of process group {group.group_name!r} "
                f"through torch, and rank {ranks[group.rank()]} ran it through mdtrt, so they "
                f"cannot meet. {_CAUSES}"
            )
            for world in progress.binding.worlds.values():
                world.abort(reason)
            progress.binding = None
            return


def _own_connection(store: dist.Store) -> dist.Store:
    """A client serves one thread at a time, and a rank may wait in it, as NCCL does."""
    return store.clone() if isinstance(innermost(store), dist.TCPStore) else store


@atexit.register
def _end() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    _stop.set()
    if _thread:
        _thread.join(_PERIOD_SECONDS)
