"""Torch-TensorRT needs a TensorRT of its own, so its tests run in another process."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from ranks import ROOT, on_ranks, python_path
from support import run

BETWEEN = [pytest.param(release, marks=pytest.mark.slow) for release in ["2.12", "2.13", "2.14"]]


@pytest.mark.parametrize("release", ["2.11", *BETWEEN, "2.15"])
def test_the_real_release_with_no_gpu(release):
    folders = [ROOT / "build" / f"torch-tensorrt{release}", ROOT / "build" / "lean10.16"]
    assert all(map(Path.exists, folders)), "`make test-python` or `make test-slow` installs these"
    run(
        *[sys.executable, "-m", "pytest", Path(__file__).with_name("under_torch_tensorrt.py")],
        env=os.environ | {"PYTHONPATH": python_path(*folders)},
        timeout=900,
    )


def compile_and_run():
    import torch_tensorrt

    from common import Block, compare, job
    from ranks import plugin_calls

    with job() as device:
        model, x = Block().to(device), torch.randn(8, 64).to(device)
        expected = model(x)
        model.shard(torch.distributed.group.WORLD)
        options = {"min_block_size": 1, "require_full_compilation": True, "disable_tf32": True}
        engine = torch_tensorrt.dynamo.compile(torch.export.export(model, (x,)), [x], **options)
        with plugin_calls() as eager_calls:
            compare(engine(x), expected)
        assert not eager_calls


@pytest.mark.skipif(
    torch.cuda.device_count() < 2
    or not all(map(importlib.util.find_spec, ["tensorrt", "torch_tensorrt"])),
    reason="running Torch-TensorRT's engines needs it, the full TensorRT and two GPUs",
)
def test_a_full_compile():
    on_ranks(2, compile_and_run, start="spawn")
