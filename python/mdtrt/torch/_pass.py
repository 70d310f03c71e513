"""The graph pass."""

import dataclasses
from typing import TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from mdtrt.torch import _exchanges, _fusion, _gemms
from mdtrt.torch._collectives import replace_collectives
from mdtrt.torch._flatten import flatten_calls
from mdtrt.torch._graph import graph_modules
from mdtrt.torch._identity import Identity, weights_of
from mdtrt.torch._internals import following_signature
from mdtrt.torch._static_forms import use_static_forms

Program = TypeVar("Program", GraphModule, ExportedProgram)


@dataclasses.dataclass(frozen=True)
class Options:
    fuse_norms: bool = True
    fuse_gemms: bool = False
    fuse_exchanges: bool = True
    # Whether an all-to-all whose splits are even here is taken to be even on all ranks.
    trusts_splits: bool = True


def rewrite(graph: Graph, options: Options) -> None:
    replace_collectives(graph, trusts_splits=options.trusts_splits)
    if options.fuse_norms:
        _fusion.fuse_norms(graph)
    if options.fuse_gemms:
        _gemms.fuse_gemms(graph)
    if options.fuse_exchanges:
        _exchanges.fuse_exchanges(graph)
    flatten_calls(graph)


def rewrite_module(root: GraphModule, options: Options) -> None:
    for module in graph_modules(root):
        rewrite(module.graph, options)
        module.recompile()


def fuse(
    program: Program,
    *,
    fuse_norms: bool = True,
    fuse_gemms: bool = False,
    fuse_exchanges: bool = True,
    any_rank: bool = False,
    model_id: int | None = None,
) -> Program:
    """Gives `program` our collectives, fused where they can be.

    A GraphModule of ATen ops is changed in place. An ExportedProgram is copied, sharing weights,
    and saves this rank and its model's number.

    Args:
        fuse_norms: a sum takes over the residual and the norm that follow it.
        fuse_gemms: a sum takes over the linear layer that feeds it.
        fuse_exchanges: an all-to-all takes over the transposes, splits and concats around it.
        any_rank: the program holds no shard, so any rank may run it.
        model_id: the number that all shards of this model save. By default the ranks agree on one.
    """
    options = Options(fuse_norms, fuse_gemms, fuse_exchanges)
    identity = Identity(any_rank, model_id)
    if isinstance(program, ExportedProgram):
        copy = program.run_decompositions({})
        with following_signature(copy):
            for module in graph_modules(copy.graph_module):
                use_static_forms(module.graph)
            rewrite_module(copy.graph_module, options)
        identity.write_to(copy.graph_module, weights_of(copy))
        return copy
    if not isinstance(program, GraphModule):
        hint = "; export it first" if isinstance(program, torch.nn.Module) else ""
        kind = type(program).__name__
        raise TypeError(f"expected an ExportedProgram or a GraphModule, not {kind}{hint}")
    rewrite_module(program, options)
    if identity != Identity():
        identity.write_to(program, weights_of(program))
    return program
