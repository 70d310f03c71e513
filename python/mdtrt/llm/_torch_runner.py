"""The `torch` runner: the model and its cache on the GPU, and decoding by CUDA graph replays."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import torch

from mdtrt._capi import check
from mdtrt._cuda import local_rank
from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt.llm._folder import Manifest, rank_file
from mdtrt.llm._job import GraphCounts
from mdtrt.llm._torch_model import TORCH_TYPES, TorchModel

_SMALLEST_BUCKET = 256


class TorchStep:
    """Turns new tokens into logits. On the CPU, which is for tests, it calls what it would capture.

    A graph's shapes are fixed, so it reads a whole bucket of the cache and masks the unused part.
    Buckets double, which bounds both that waste and the number of captures.
    """

    def __init__(
        self, folder: Path, rank: int, manifest: Manifest, device: Literal["cpu", "cuda"]
    ) -> None:
        self.counts = GraphCounts()
        self._device = _take_gpu() if device == "cuda" else torch.device("cpu")
        with _memory_errors():
            self._model = TorchModel(rank_file(folder, rank, "onnx"), self._device)
            # Masked entries are still multiplied by zero, so they must be finite.
            self._cache = torch.zeros(
                (manifest.context, *manifest.cache_entry_shape),
                dtype=TORCH_TYPES[manifest.dtype],
                device=self._device,
            )
            # All that changes between replays is in these two.
            self._token = torch.zeros(1, dtype=torch.int64, device=self._device)
            self._position = torch.zeros_like(self._token)
        self._past = self._bucket = 0
        self._replay: Callable[[], torch.Tensor] | None = None

    def __call__(self, tokens: list[int]) -> Array:
        with _memory_errors():
            self._position.fill_(self._past)
            if len(tokens) == 1:
                logits = self._decode(tokens[0])
            else:
                logits = self._forward(torch.tensor(tokens, device=self._device), self._past)
        result: Array = logits.cpu().numpy()  # It synchronises.
        check()  # A replay reports no errors.
        self._past += len(tokens)
        return result

    def _decode(self, token: int) -> torch.Tensor:
        self._token.fill_(token)
        if self._replay is None or self._past > self._bucket:
            self._replay = None  # Frees the smaller graph's memory first.
            self._bucket = max(_SMALLEST_BUCKET, 1 << self._past.bit_length())
            forward = functools.partial(self._forward, self._token, self._bucket)
            self._replay = self._capture(forward) if self._device.type == "cuda" else forward
        return self._replay()

    def _forward(self, tokens: torch.Tensor, length: int) -> torch.Tensor:
        """Queues a step that reads the cache's first `length` entries. Repeating it is harmless."""
        cache = self._cache[:length]
        positions = self._position + torch.arange(len(tokens), device=self._device)
        slots = torch.arange(len(cache), device=self._device)
        # The causal mask hides unused entries once they lie in the future.
        cached = slots.masked_fill(slots >= self._position, len(self._cache))
        logits, entries = self._model.run(tokens, cache, positions, torch.cat([cached, positions]))
        self._cache.index_copy_(0, positions, entries)
        return logits

    def _capture(self, forward: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        forward()  # cuBLAS cannot set itself up under capture.
        graph = torch.cuda.CUDAGraph()
        # The default mode would let a CUDA call on one of NCCL's threads spoil the capture.
        with torch.cuda.graph(
            graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
        ):
            logits = forward()
        counts = self.counts
        counts.graph_captures += 1

        def replay() -> torch.Tensor:
            graph.replay()
            counts.graph_replays += 1
            return logits

        return replay


def _take_gpu() -> torch.device:
    """Makes this rank's GPU current, with one stream for all its work."""
    device = torch.device("cuda", local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    # No TF32, which some containers turn on, and GEMMs summed in fp32.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return device


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise Error(
            "the model does not fit in the GPU's free memory; build with a 16-bit --dtype, "
            "a smaller --context, or more --ranks on more GPUs",
            "environment",
        ) from error
