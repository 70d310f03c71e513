"""Exports one rank of a tensor-parallel model."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from mdtrt._error import Error
from mdtrt.torch._graph import VIEWS, aten, is_call
from mdtrt.torch._internals import (
    AsyncCollectiveTensor,
    below_export,
    pytree,
    share_state,
    state_replaced,
)
from mdtrt.torch._pass import fuse


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    fuse_norms: bool = True,
    fuse_gemms: bool = False,
    fuse_exchanges: bool = True,
    any_rank: bool = False,
    model_id: int | None = None,
) -> ExportedProgram:
    """This rank's fused program of `model`, for inference. `model` is left as it was.

    A DTensor parameter or buffer becomes this rank's shard, under the same name, and a DTensor
    result becomes the whole tensor. The arguments are those of `torch.export.export` and `fuse`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(x, DTensor) for x in pytree.tree_leaves((args, kwargs))):
        raise Error("a program takes no DTensor; pass its to_local(), and wrap it in the model")
    sharded: dict[str, DTensor] = {}
    shards: dict[int, torch.Tensor] = {}  # Tied weights stay one tensor.

    def shard_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        sharded[name], local = tensor, tensor.to_local().detach()
        if isinstance(tensor, torch.nn.Parameter):
            local = torch.nn.Parameter(local, requires_grad=False)
        return shards.setdefault(id(tensor), local)

    with torch.no_grad(), state_replaced(model, shard_of):
        root = _with_local_state(model, sharded) if sharded else model
        program = torch.export.export(
            root, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
        return fuse(
            program,
            fuse_norms=fuse_norms,
            fuse_gemms=fuse_gemms,
            fuse_exchanges=fuse_exchanges,
            any_rank=any_rank,
            model_id=model_id,
        )


def _with_local_state(model: torch.nn.Module, sharded: dict[str, DTensor]) -> torch.nn.Module:
    """`model`, whose state is now plain shards, as a module that torch.export can trace.

    torch.export records a DTensor's ops whole, above the collectives that they come down to. So
    the forward first traces the model further down, and then replays that for torch.export.
    """

    def as_before(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if (old := sharded.get(name)) is None:
            return tensor
        layout = {"shape": old.shape, "stride": old.stride()}
        return DTensor.from_local(tensor, old.device_mesh, old.placements, **layout)

    @functools.wraps(model.forward)  # dynamic_shapes may name its parameters.
    def forward(*args: Any, **kwargs: Any) -> Any:
        named = [model.named_parameters(remove_duplicate=False)]
        named.append(model.named_buffers(remove_duplicate=False))
        given = (args, kwargs, {name: tensor for part in named for name, tensor in part})
        leaves, layout = pytree.tree_flatten(given)
        traced = [
            n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | torch.SymInt)
        ]
        result_layout = []

        def flat_forward(*inputs: Any) -> list[Any]:
            changed = dict(enumerate(leaves)) | dict(zip(traced, inputs, strict=True))
            args, kwargs, state = pytree.tree_unflatten(changed.values(), layout)
            with state_replaced(model, lambda name, _: as_before(name, state[name])):
                results, spec = pytree.tree_flatten(model(*args, **kwargs))
            result_layout.append(spec)
            return [_plain(result) for result in results]

        inputs = [leaves[n] for n in traced]
        with below_export():
            module = make_fx(flat_forward)(*inputs)
        for node in module.graph.nodes:
            # Whether a view is possible depends on strides, which a later decomposition may change.
            if is_call(node, *VIEWS) and node.target is not aten.view.dtype:
                node.target = aten.reshape.default
        module.graph.eliminate_dead_code()
        return pytree.tree_unflatten(torch.fx.Interpreter(module).run(*inputs), result_layout[0])

    root = torch.nn.Module().train(model.training)
    share_state(root, model)
    root.forward = forward
    return root


def _plain(result: Any) -> Any:
    if isinstance(result, DTensor):
        result = result.full_tensor()
    return result.wait() if isinstance(result, AsyncCollectiveTensor) else result
