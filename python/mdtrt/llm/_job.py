"""What `generate` and the ranks that it starts tell each other."""

import dataclasses
from typing import Literal

Runner = Literal["tensorrt", "torch", "cuda", "cpu"]


@dataclasses.dataclass(frozen=True)
class Job:
    """What every rank is asked to do. With no tokens to make, it only loads its model."""

    folder: str
    runner: Runner
    device: Literal["cpu", "cuda"]
    prompt: list[int]
    max_tokens: int


@dataclasses.dataclass
class GraphCounts:
    """How often a rank has captured a CUDA graph, and replayed one."""

    graph_captures: int = 0
    graph_replays: int = 0
