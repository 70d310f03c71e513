"""The pass in Torch-TensorRT's lowering, where that is installed."""

import importlib
import importlib.util
import logging
import sys
from typing import Any

from torch.fx import GraphModule

from mdtrt._tensorrt import load
from mdtrt.torch._identity import Identity, weights_of
from mdtrt.torch._internals import is_in_torch_compile
from mdtrt.torch._ordering import take_back_extra_result, tie_collectives
from mdtrt.torch._pass import Options, rewrite_module

_log = logging.getLogger("mdtrt")
_manager: Any = None
_options, _identity = Options(), Identity()


def connect() -> None:
    """Registers the plugins and the converters, and all else that outlasts `disable`."""
    global _manager
    if not (sys.modules.get("torch_tensorrt") or importlib.util.find_spec("torch_tensorrt")):
        return
    try:
        importlib.import_module("torch_tensorrt.dynamo")
    except Exception as error:  # It raises many kinds, and needs a GPU even to be imported.
        _log.warning("mdtrt goes on without Torch-TensorRT, which cannot be imported: %r", error)
        return
    from mdtrt.torch import _converters, _engines, _torch_tensorrt_internals

    load()
    _converters.register()
    _engines.connect()
    _manager = _torch_tensorrt_internals.ATEN_POST_LOWERING_PASSES
    _manager.add_pass_with_index(keep_mdtrt_calls, 0)
    _manager.add_pass_with_index(finish_mdtrt_calls, len(_manager.passes))


def use_mdtrt(module: GraphModule, settings: Any) -> GraphModule:
    rewrite_module(module, _options)
    return module


def keep_mdtrt_calls(root: GraphModule, settings: Any) -> GraphModule:
    # What torch.compile builds is no file, and must meet ranks that run the same code eagerly.
    if not is_in_torch_compile():
        _identity.write_to(root, weights_of(root))
    tie_collectives(root.graph)
    root.recompile()
    return root


def finish_mdtrt_calls(root: GraphModule, settings: Any) -> GraphModule:
    take_back_extra_result(root.graph)
    root.recompile()
    return root


def add_pass(options: Options, identity: Identity) -> None:
    global _options, _identity
    _options, _identity = options, identity
    # First, since the stock passes rewrite both the collectives and the norms.
    if _manager and use_mdtrt not in _manager.passes:
        _manager.add_pass_with_index(use_mdtrt, 0)


def remove_pass() -> None:
    if _manager and use_mdtrt in _manager.passes:
        _manager.remove_pass_with_index(_manager.passes.index(use_mdtrt))
