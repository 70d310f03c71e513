"""Where a process group's ranks meet, agreed through its store without waiting for anyone."""

import contextlib
import json
import logging
import os
import secrets
import socket

import torch.distributed as dist

from mdtrt._error import Error
from mdtrt._world import Directory, Memory, World

# A subgroup may meet at any time without this rank, and even after its group was destroyed.
_served: list[Directory] = []

_log = logging.getLogger("mdtrt")
_ONE_MACHINE = "torch "  # How a place that is only a name starts.
_PROBE_SECONDS = 10


def make_world(group: dist.ProcessGroup, memory: Memory) -> World:
    """Every rank proposes a place, and the first proposal to reach the store holds."""
    store = group.get_group_store()
    # Anyone who reaches the store can read it, so the user may add a secret that is not there.
    token, private = secrets.token_hex(16), os.environ.get("MDTRT_SECRET", "")
    directory = None
    if host := _store_host(store) if group.size() > 1 else "":
        directory = Directory(_own_host(host), token + private)
    elif host is None:
        # Such a store's file may be shared by machines, unless they cannot even be named.
        with contextlib.suppress(Error):
            directory = Directory(socket.gethostname(), token + private)

    place = directory.address if directory else _ONE_MACHINE + secrets.token_hex(16)
    proposal, key = json.dumps([place, token]), f"mdtrt/{memory}"
    held = store.compare_set(key, "", proposal).decode()
    while _is_of_an_earlier_attempt(held, proposal, store, group.rank()):
        held = store.compare_set(key, held, proposal).decode()
    place, agreed = json.loads(held)
    if directory and agreed == token:
        _served.append(directory)
    rank, size = group.rank(), group.size()
    return World(memory=memory, rank=rank, size=size, rendezvous=place, secret=agreed + private)


def _is_of_an_earlier_attempt(held: str, own: str, store: dist.Store, rank: int) -> bool:
    """torchrun's store outlives the ranks that it restarts, and nothing names the attempt.

    Each machine's TORCHELASTIC_RESTART_COUNT counts only the restarts for its own failures.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False
    place, token = json.loads(held)
    if place.startswith(_ONE_MACHINE):  # A name serves again, unless machines have joined.
        return not json.loads(own)[0].startswith(_ONE_MACHINE)
    process = f"{socket.gethostname()} {os.getpid()}"
    if store.compare_set(f"mdtrt/{token}/{rank}", "", process).decode() != process:
        return True
    # This rank's last process may have died before it came here, so ask the proposer too.
    return held != own and not _is_served(place)


def _is_served(place: str) -> bool:
    host, _, port = place.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _PROBE_SECONDS).close()
    except OSError as error:
        _log.warning("mdtrt cannot reach %s (%s), so it takes the job for restarted", place, error)
        return False
    return True


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _store_host(store: dist.Store) -> str | None:
    """The store's machine: "" if that is the job's only one, and None if the store has no host."""
    if os.environ.get("LOCAL_WORLD_SIZE", "unset") == os.environ.get("WORLD_SIZE"):
        return ""
    if not isinstance(store := innermost(store), dist.TCPStore):
        return None
    return "" if store.host in ("localhost", "127.0.0.1", "::1") else store.host


def _own_host(store_host: str) -> str:
    """How others reach this machine: by its interface that leads to the store."""
    try:
        # Connecting a datagram socket sends nothing, so any port will do.
        family, kind, _, _, address = min(socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own: str = probe.getsockname()[0]
    except OSError as error:
        raise Error(f"cannot find a route to {store_host}: {error}", "environment") from error
    # A machine may resolve its own name to loopback, where the others get its real address.
    return store_host if own == "::1" or own.startswith("127.") else own
