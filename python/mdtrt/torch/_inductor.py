"""The pass in torch.compile's default backend."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph

from mdtrt.torch import _groups
from mdtrt.torch._internals import (
    CustomGraphPass,
    dynamic_floats,
    get_hash_for_files,
    is_in_aot_inductor,
)
from mdtrt.torch._internals import inductor_config as config
from mdtrt.torch._pass import Options, rewrite

_log = logging.getLogger("mdtrt")
_SOURCES = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))


class _Pass(CustomGraphPass):
    """Inductor has one slot, so this runs what the user had put there, and then ours."""

    def __init__(self, users: Any, options: Options) -> None:
        self.users, self.options = users, options

    def __call__(self, graph: Graph) -> None:
        for users in self._users_passes():
            users(graph)
        if reason := _reason_to_keep_out():
            _log.info("torch's collectives stay with torch: %s", reason)
        else:
            rewrite(graph, self.options)

    def uuid(self) -> Any:
        """Inductor's caches outlive the job, and must not serve one with other groups."""
        theirs = [getattr(users, "uuid", lambda: None)() for users in self._users_passes()]
        # The pass may guard on a float, and the caches keep only guards on integers.
        if None in theirs or (dynamic_floats() and torch.distributed.is_initialized()):
            return None
        settings = _groups.fingerprint(), repr(self.options), _reason_to_keep_out()
        return get_hash_for_files(_SOURCES), settings, theirs

    def _users_passes(self) -> list[Any]:
        if isinstance(self.users, list | tuple):
            return list(self.users)
        return [self.users] if self.users else []


def _reason_to_keep_out() -> str:
    if is_in_aot_inductor():
        return "AOTInductor's packages run where mdtrt may be absent; give it a fused program"
    return str(_groups.current().failure or "")


def add_pass(options: Options) -> None:
    remove_pass()
    # torch's all-to-all serves as well here, and it is right whatever the other ranks' splits are.
    # Nor may an exchange take over copies, which a rank with a graph break would still make.
    options = dataclasses.replace(options, trusts_splits=False, fuse_exchanges=False)
    config.post_grad_custom_pre_pass = _Pass(config.post_grad_custom_pre_pass, options)


def remove_pass() -> None:
    if isinstance(ours := config.post_grad_custom_pre_pass, _Pass):
        config.post_grad_custom_pre_pass = ours.users
