"""A model in stages, one on each rank, as PyTorch programs and as ONNX files.

torchrun --nproc-per-node 3 examples/torch/pipeline.py FOLDER
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import mdtrt.torch
from common import Block, compare, evaluate, job

WIDTH = 64


class Stage(nn.Module):  # type: ignore[misc]
    """The first stage embeds the tokens. The others take only the lengths from them."""

    def __init__(self, layers: nn.Module, rank: int, size: int) -> None:
        super().__init__()
        self.layers, self.rank, self.size = layers, rank, size

    def forward(self, tokens: torch.Tensor) -> Any:
        x, ops, rank = tokens, torch.ops.mdtrt, self.rank
        if rank > 0:
            due = {"dtype": "fp32", "shape": [-1, -2, WIDTH]}
            x = ops.recv(tokens, world_size=self.size, group=[rank - 1, rank], **due)
        x = self.layers(x)
        if rank + 1 < self.size:
            return ops.send(x, world_size=self.size, group=[rank, rank + 1])
        return x


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()

with job() as device:
    rank, size = dist.get_rank(), dist.get_world_size()
    first = nn.Sequential(nn.Embedding(100, WIDTH), Block(WIDTH))
    whole = nn.Sequential(first, *(Block(WIDTH) for _ in range(size - 1))).eval().to(device)
    batches = [torch.randint(100, shape).to(device) for shape in [(2, 5), (3, 8), (4, 2)]]

    lengths = {"tokens": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}}
    stage = Stage(whole[rank], rank, size).eval()
    program = mdtrt.torch.export(stage, (batches[0],), dynamic_shapes=lengths)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / f"rank{rank}.onnx"
    torch.onnx.export(program, f=path, custom_translation_table=mdtrt.torch.onnx_translations())

    # Each stage goes on to the next batch while the later ones work on this one.
    results = list(map(program.module(), batches))
    results += [evaluate(path, {"tokens": tokens})[0].to(device) for tokens in batches]
    if rank + 1 == size:
        for result, tokens in zip(results, batches * 2, strict=True):
            compare(result, whole(tokens))
