"""What the examples share: a job, a compiler, and a block to split over ranks."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives

import mdtrt.torch
from mdtrt.onnx import Evaluator


@contextlib.contextmanager
def job() -> Iterator[torch.device]:
    """Joins the job, with a GPU for each rank if there are enough, and else on the CPU."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)  # Every rank makes the same model, and keeps its part.
    with torch.no_grad():
        yield device
    dist.destroy_process_group()


def uses_tensorrt(device: torch.device) -> bool:
    return device.type == "cuda" and "torch_tensorrt" in sys.modules


def compiled(model: nn.Module, device: torch.device) -> Any:
    """`model` under Torch-TensorRT where that can run, and else under Inductor."""
    if not uses_tensorrt(device):
        return torch.compile(model, fullgraph=True)
    options = {
        "use_distributed_mode_trace": True,
        "min_block_size": 1,
        "pass_through_build_failures": True,
        "disable_tf32": True,  # Only so that the comparison below can be strict.
    }
    return torch.compile(model, backend="torch_tensorrt", options=options)


def compare(result: torch.Tensor, expected: torch.Tensor) -> None:
    if result.is_cuda:
        torch.cuda.synchronize()
    mdtrt.check()
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    # One write, since torchrun's ranks share stdout.
    sys.stdout.write(f"rank {dist.get_rank()} matches the unsharded model\n")


def evaluate(path: Path, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Runs this rank's ONNX file on the CPU, with no TensorRT."""
    feeds = {name: x.cpu().numpy() for name, x in inputs.items()}
    return list(map(torch.from_numpy, _evaluator(path).run(feeds)))


_evaluator = functools.cache(Evaluator)


class Block(nn.Module):
    """An MLP, its residual and the next norm."""

    def __init__(self, width: int = 64, hidden: int = 192) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.group: Any = None

    def forward(self, x: torch.Tensor) -> Any:
        y = self.down(self.up(x).relu())
        if self.group:
            y = collectives.all_reduce(y, "sum", self.group)
        return self.norm(x + y)

    def shard(self, group: Any) -> None:
        """Splits the block by hand, with no DTensor."""
        rank, size = group.rank(), group.size()
        self.up.weight = nn.Parameter(self.up.weight.chunk(size, 0)[rank].clone())
        self.down.weight = nn.Parameter(self.down.weight.chunk(size, 1)[rank].clone())
        self.group = group.group_name
