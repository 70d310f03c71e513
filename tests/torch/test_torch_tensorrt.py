"""Torch-TensorRT needs a TensorRT of its own, so its tests run in another process."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from ranks import ROOT, on_ranks, python_path
from support import run

TORCH, NEWEST = ".".join(torch.__version__.split(".")[:2]), "2.15"


# Each release is made for the torch of its number. The newest also runs on the pinned one, for CI.
@pytest.mark.parametrize("release", [TORCH, NEWEST] if TORCH == "2.11" else [TORCH])
def test_the_real_release_with_no_gpu(release):
    if Version(release) > Version(NEWEST):
        pytest.skip(f"no Torch-TensorRT for torch {TORCH} is supported")
    folders = [ROOT / "build" / f"torch-tensorrt{release}", ROOT / "build" / "lean10.16"]
    assert all(map(Path.exists, folders)), "`make test-python` or `make test-torch` installs these"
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
