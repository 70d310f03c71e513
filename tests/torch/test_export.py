"""mdtrt.torch.export of models with DTensor parameters, in a live job."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mdtrt.torch
from mdtrt._files import command_path
from mdtrt.onnx import Evaluator
from mdtrt.torch import _identity
from ranks import calls_in, on_ranks
from samples import to_onnx
from support import build_engine, run
from tiny import save_checkpoint

DYNAMIC = torch.export.Dim.DYNAMIC


def export_llama(folder):
    dist.init_process_group("gloo")
    load = transformers.AutoModelForCausalLM.from_pretrained
    whole, model = load(folder / "llama"), load(folder / "llama", tp_plan="auto")
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
    inputs = {"input_ids": torch.ones(2, 5, dtype=torch.int64), "use_cache": False}
    shapes = {"input_ids": {0: DYNAMIC, 1: DYNAMIC}, "use_cache": None}
    program = mdtrt.torch.export(model, (), inputs, dynamic_shapes=shapes)
    assert calls_in(program.graph)["mdtrt::all_reduce_rms_norm"] == 2
    assert all(name.startswith("mdtrt::") for name in calls_in(program.graph))
    to_onnx(program, path := folder / f"rank{dist.get_rank()}.onnx")

    tokens = torch.randint(101, (3, 7), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        due = whole(tokens).logits
        torch.testing.assert_close(model(tokens).logits, due, rtol=1e-4, atol=1e-4)
    result = program.module()(input_ids=tokens, use_cache=False).logits
    torch.testing.assert_close(result, due, rtol=1e-4, atol=1e-4)
    (logits,) = Evaluator(path).run({"input_ids": tokens.numpy()})
    np.testing.assert_allclose(logits, due, rtol=1e-4, atol=1e-4)
    dist.barrier()


def test_a_llama_with_tp_plan_auto_becomes_engines_and_keeps_its_logits(tmp_path):
    save_checkpoint(tmp_path / "llama", num_hidden_layers=1)  # Its 101 tokens split unevenly.
    on_ranks(2, export_llama, tmp_path, CUDA_VISIBLE_DEVICES="")
    plans = [build_engine(tmp_path / f"rank{rank}.onnx") for rank in range(2)]
    assert run(command_path(), "inspect", *plans).stdout.count("AllReduceRmsNorm") >= 2


def sharded_mlp(mesh, seed, last=RowwiseParallel):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))
    x = torch.randn(4, 4)
    due = model(x)
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": last()}), x, due


def model_of(program):
    (number,) = {node.kwargs["model"] for node in program.graph.nodes if "model" in node.kwargs}
    return number


def from_all_ranks(item):
    dist.all_gather_object(items := [None] * dist.get_world_size(), item)
    return items


def export_mlps(folder):
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    _identity._WAIT_SECONDS = 60

    # A DTensor result is whole, the model stays as it was, and shards keep their names.
    by_rows = {"output_layouts": Shard(0), "use_local_output": False}
    model, x, due = sharded_mlp(mesh, 0, lambda: RowwiseParallel(**by_rows))
    program = mdtrt.torch.export(model, (x,))
    torch.testing.assert_close([program.module()(x), model(x).full_tensor()], [due, due])
    shards = {name: it.to_local() for name, it in model.state_dict().items()}
    torch.testing.assert_close(dict(program.state_dict), shards)
    with pytest.raises(mdtrt.Error, match="takes no DTensor"):
        mdtrt.torch.export(model, (model(x),))

    # The number follows from the weights, and is the same on all ranks.
    builds = [sharded_mlp(mesh, seed) for seed in (1, 2, 1)]
    programs = [mdtrt.torch.export(model, (x,)) for model, x, _ in builds]
    first, second, again = numbers = [model_of(program) for program in programs]
    assert first == again != second and from_all_ranks(numbers) == [numbers] * 2
    torch.export.save(programs[0], folder / f"rank{rank}.pt2")

    # Ranks may build in turn, and one may write a build again alone.
    _identity._WAIT_SECONDS = 0.1
    model, x, due = sharded_mlp(mesh, 3)
    for turn in (0, 1, 0):
        program = mdtrt.torch.export(model, (x,)) if rank == turn else program
        dist.barrier()
    torch.testing.assert_close(program.module()(x), due)

    _, x, due = builds[0]
    torch.testing.assert_close(torch.export.load(folder / f"rank{rank}.pt2").module()(x), due)
    with pytest.raises(mdtrt.Error, match="rank"):
        torch.export.load(folder / f"rank{1 - rank}.pt2").module()(x)
    with pytest.raises(mdtrt.Error, match="model"):
        programs[rank].module()(x)
    dist.barrier()


def test_shards_of_another_rank_or_build_are_refused(tmp_path):
    on_ranks(2, export_mlps, tmp_path)
