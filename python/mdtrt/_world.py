"""Worlds: which processes or threads an engine's logical ranks are."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Literal

from mdtrt import _capi
from mdtrt._error import Error

Memory = Literal["gpu", "host"]

_MEMORY_CODES = {"gpu": 0, "host": 1}
_RANK_FROM_LAUNCHER = -1
_RANK_FROM_ENGINE = -2


class World:
    """Binds logical ranks to processes or threads.

    Execution contexts, plugins and evaluators that a thread makes inside `with world:` belong to
    the world, and keep it after the block ends.

    Args:
        memory: where tensors are.
        rank, size: the caller's place in the job. Without them, the launcher says.
        threads: the ranks are threads of this process, each running as its plugins' `rank` field.
        members: to use part of the job, the job's rank for each logical rank.
        rendezvous, secret: as MDTRT_RENDEZVOUS and MDTRT_SECRET.
    """

    def __init__(
        self,
        *,
        memory: Memory = "gpu",
        rank: int | None = None,
        size: int | None = None,
        threads: bool = False,
        members: Sequence[int] | None = None,
        rendezvous: str | None = None,
        secret: str | None = None,
    ) -> None:
        self._memory = memory
        self._handle = ctypes.c_void_p()
        config = _config(memory, rank, size, threads, members, rendezvous, secret)
        _capi.library().mdtrt_world_create(config, self._handle)
        _capi.release_with(self, _capi.library().mdtrt_world_destroy, self._handle)

    def __enter__(self) -> "World":
        _capi.library().mdtrt_world_set_current(self._handle)
        _entered.worlds.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.worlds.pop()
        previous = current_world()
        _capi.library().mdtrt_world_set_current(previous._handle if previous else None)

    @property
    def memory(self) -> Memory:
        """Where the world's tensors are."""
        return self._memory

    @property
    def transport(self) -> str | None:
        """The transport of the group that met last, or None before any has."""
        name: bytes = _capi.library().mdtrt_world_transport(self._handle)
        return name.decode() or None

    def rebind(
        self,
        *,
        rank: int | None = None,
        size: int | None = None,
        threads: bool = False,
        members: Sequence[int] | None = None,
        rendezvous: str | None = None,
        secret: str | None = None,
    ) -> None:
        """Points the world at other ranks and forgets its failures. Synchronise first."""
        config = _config(self._memory, rank, size, threads, members, rendezvous, secret)
        _capi.library().mdtrt_world_rebind(self._handle, config)

    def abort(self, reason: str) -> None:
        """Fails every group with `reason`, and ends their waits. Any thread may call this."""
        _capi.library().mdtrt_world_abort(self._handle, _capi.text("reason", reason))

    def connect(self, *, rank: int | None = None, stream: int = 0) -> None:
        """Meets the other ranks now, for every context or those of one logical `rank`."""
        chosen = -1 if rank is None else _count("rank", rank)
        stream = _capi.address("stream", stream)

        def meet() -> None:
            _capi.library().mdtrt_world_connect(self._handle, chosen, stream)

        if self._memory == "host":
            _capi.interruptibly(meet)
        else:
            meet()  # A default stream means this thread's CUDA context.


class _Entered(threading.local):
    def __init__(self) -> None:
        self.worlds: list[World] = []


_entered = _Entered()


def current_world() -> World | None:
    """The world of this thread's innermost `with` block."""
    return _entered.worlds[-1] if _entered.worlds else None


def set_default(world: World | None) -> None:
    """Makes contexts that were given no world run in `world`, or again in the launcher's."""
    _capi.library().mdtrt_world_set_default(world._handle if world else None)


class Directory:
    """Serves a rendezvous on a free port of `host`, which is this machine, while it lives."""

    def __init__(self, host: str, secret: str) -> None:
        handle, port = ctypes.c_void_p(), ctypes.c_int32()
        address, key = _capi.text("host", f"{host}:0"), _capi.text("secret", secret)
        _capi.library().mdtrt_directory_create(address, key, port, handle)
        _capi.release_with(self, _capi.library().mdtrt_directory_destroy, handle)
        self.address = f"{host}:{port.value}"


def _count(what: str, value: int) -> int:
    return _capi.integer(what, value, 0, 2**31 - 1)


def _config(
    memory: Memory,
    rank: int | None,
    size: int | None,
    threads: bool,
    members: Sequence[int] | None,
    rendezvous: str | None,
    secret: str | None,
) -> _capi.WorldConfig:
    if memory not in _MEMORY_CODES:
        raise Error(f"memory must be 'gpu' or 'host', not {memory!r}")
    config = _capi.WorldConfig(ctypes.sizeof(_capi.WorldConfig), _MEMORY_CODES[memory])
    if rank is None and size is None:
        config.rank = _RANK_FROM_ENGINE if threads else _RANK_FROM_LAUNCHER
    elif threads:
        raise Error("a world of threads takes its ranks from the plugins; leave out rank and size")
    elif rank is None or size is None:
        raise Error("give both rank and size, or neither to ask the launcher")
    else:
        config.rank, config.size = _count("rank", rank), _count("size", size)
    if members is not None:
        ranks = [_count("a member", member) for member in members]
        if not ranks:
            raise Error("members is empty; leave it out to use the whole job")
        config.member_count, config.members = len(ranks), (ctypes.c_int32 * len(ranks))(*ranks)
    if rendezvous is not None:
        config.rendezvous = _capi.text("rendezvous", rendezvous)
    if secret is not None:
        config.secret = _capi.text("secret", secret)
    return config
