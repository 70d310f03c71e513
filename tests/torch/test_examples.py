"""Each example runs, checks its own results, and does its collectives with our plugins."""

import collections
import os
import runpy
import sys
from unittest import mock

import onnx
import pytest
import torch

import mdtrt.torch
from mdtrt._files import command_path
from mdtrt.onnx import rewrite
from mdtrt.torch._graph import is_call
from ranks import EXAMPLES, on_ranks, plugin_calls
from samples import to_onnx
from support import build_engine
from support import run as run_command
from tiny import save_checkpoint


def run(example, arguments, fused_calls, others=()):
    # Inductor runs every pass, but calls ATen's kernels and so spares the tests a C++ compiler.
    torch._inductor.config.fallback_by_default = True
    sys.argv = [example, *map(str, arguments)]
    with plugin_calls() as calls:
        made = runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    assert calls == collections.Counter(AllReduceRmsNorm=fused_calls, **dict(others))
    return made


def on_cpus(count: int, *arguments: object) -> None:
    """With GPUs the examples would choose Torch-TensorRT, whose engines make no eager calls."""
    on_ranks(count, run, *arguments, CUDA_VISIBLE_DEVICES="")


def test_mlp():
    on_cpus(2, "mlp.py", [], 1)


def test_a_saved_program_runs_in_a_new_job(tmp_path):
    on_cpus(2, "save_and_load.py", ["save", tmp_path], 0)
    on_cpus(2, "save_and_load.py", ["load", tmp_path], 1)


def test_subgroups():
    on_cpus(4, "subgroups.py", [], 2)


@pytest.mark.slow
def test_to_onnx(tmp_path):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    on_cpus(2, "to_onnx.py", [tmp_path, tmp_path / "out"], 2, {"AllReduce": 1, "AllGather": 1})
    plans = [build_engine(tmp_path / "out" / f"rank{rank}.onnx") for rank in range(2)]
    assert "AllReduceRmsNorm" in run_command(command_path(), "inspect", *plans).stdout


def run_ulysses(model, exchanges, folder):
    """The example, and then the same with the copies left for the ONNX rewriter."""
    calls = {"AllToAll": exchanges, "AllGather": 1}
    with mock.patch.object(torch.distributed, "destroy_process_group"):
        made = run("ulysses.py", [model, folder], 0, calls)
    rank, inputs = torch.distributed.get_rank(), made["inputs"]
    plain = mdtrt.torch.export(made["model"], (), inputs, fuse_exchanges=False)
    to_onnx(plain, folder / f"plain{rank}.onnx")
    onnx.save(rewrite(folder / f"plain{rank}.onnx"), path := folder / f"rewritten{rank}.onnx")
    made["compare"](made["evaluate"](path, made["tensors"])[0], made["expected"])
    if rank == 0:
        to_onnx(whole := mdtrt.torch.export(made["whole"], (), inputs), folder / "whole.onnx")
        assert permutes(made["program"]) == permutes(whole) == permutes(plain) - 2 * exchanges
    torch.distributed.barrier()


def permutes(program):
    return sum(is_call(node, "permute", "transpose", "t") for node in program.graph.nodes)


def transposes(model):
    return sum(node.op_type == "Transpose" for node in model.graph.node)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "exchanges"), [("flux", 8), ("wan", 4)])
def test_ulysses_transposes_no_more_than_the_whole_model(model, exchanges, tmp_path):
    on_ranks(2, run_ulysses, model, exchanges, tmp_path, CUDA_VISIBLE_DEVICES="")
    whole, plain, rewritten = (
        transposes(onnx.load(tmp_path / f"{it}.onnx")) for it in ("whole", "plain0", "rewritten0")
    )
    assert rewritten <= whole < plain
    # The exporter adds some for Wan's rotary embedding, which the rewriter merges with others.
    assert transposes(rewrite(tmp_path / "rank0.onnx")) <= whole
    for stem in ("rank", "rewritten"):
        plans = [build_engine(tmp_path / f"{stem}{rank}.onnx") for rank in range(2)]
        listing = run_command(command_path(), "inspect", *plans).stdout
        assert listing.count("AllToAll") == len(plans) * exchanges


def run_stage(folder):
    rank = int(os.environ["RANK"])
    run("pipeline.py", [folder], 0, {"Send": 3 * (rank < 2), "Recv": 3 * (rank > 0)})


@pytest.mark.slow
def test_pipeline(tmp_path):
    on_ranks(3, run_stage, tmp_path, CUDA_VISIBLE_DEVICES="")
    plans = [build_engine(tmp_path / f"rank{rank}.onnx") for rank in range(3)]
    listing = run_command(command_path(), "inspect", *plans).stdout
    assert listing.count("Send") == listing.count("Recv") == 2, listing


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Mixtral"])
def test_hugging_face(family, tmp_path):
    save_checkpoint(tmp_path, family, num_hidden_layers=1, head_dim=8)
    on_cpus(2, "hugging_face.py", [tmp_path], 2)
