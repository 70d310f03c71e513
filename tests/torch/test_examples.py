"""Each example runs, checks its own results, and does its collectives with our plugins."""

import collections
import runpy
import sys

import pytest
import torch

from mdtrt._files import command_path
from ranks import EXAMPLES, on_ranks, plugin_calls
from support import build_engine
from support import run as run_command
from tiny import save_checkpoint


def run(example, arguments, fused_calls, others=()):
    # Inductor runs every pass, but calls ATen's kernels and so spares the tests a C++ compiler.
    torch._inductor.config.fallback_by_default = True
    sys.argv = [example, *map(str, arguments)]
    with plugin_calls() as calls:
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    assert calls == collections.Counter(AllReduceRmsNorm=fused_calls, **dict(others))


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


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Mixtral"])
def test_hugging_face(family, tmp_path):
    save_checkpoint(tmp_path, family, num_hidden_layers=1, head_dim=8)
    on_cpus(2, "hugging_face.py", [tmp_path], 2)
