"""The runners that need no torch. Each keeps the cache, and turns new tokens into logits."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from mdtrt._capi import check
from mdtrt._cuda import Gpu
from mdtrt._dtypes import NUMPY_TYPES, Array
from mdtrt._engines import require_tensorrt
from mdtrt._error import Error
from mdtrt.llm._folder import CACHE, LOGITS, NEW_CACHE, TOKENS, Manifest, rank_file

Step = Callable[[list[int]], Array]


def evaluator_step(
    folder: Path, rank: int, manifest: Manifest, device: Literal["cpu", "cuda"]
) -> Step:
    """Runs the ONNX model."""
    from mdtrt.onnx import Evaluator  # Ranks that run engines need not load onnx.

    evaluator = Evaluator(rank_file(folder, rank, "onnx"), device)
    cache = np.zeros((manifest.context, *manifest.cache_entry_shape), NUMPY_TYPES[manifest.dtype])
    past = 0

    def step(tokens: list[int]) -> Array:
        nonlocal past
        logits, entries = evaluator.run({TOKENS: np.array(tokens, np.int64), CACHE: cache[:past]})
        cache[past : past + len(tokens)] = entries
        past += len(tokens)
        return logits

    return step


@contextlib.contextmanager
def engine_step(folder: Path, rank: int, manifest: Manifest) -> Iterator[Step]:
    """Runs the engine through Polygraphy's runner, with the cache on the GPU."""
    trt = require_tensorrt()
    _configure_polygraphy(trt.__name__)
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.cuda import DeviceView
    from polygraphy.datatype import DataType

    shape, dtype = manifest.cache_entry_shape, NUMPY_TYPES[manifest.dtype]
    entry_bytes = int(np.prod(shape)) * dtype.itemsize
    view_type = getattr(DataType, dtype.name.upper())
    with _polygraphy_errors(), Gpu() as gpu:
        logger = trt.Logger(trt.Logger.ERROR)
        runtime = trt.Runtime(logger)
        engine = runtime.deserialize_cuda_engine(rank_file(folder, rank, "plan").read_bytes())
        if engine is None:
            raise Error(f"{trt.__name__} {trt.__version__} cannot load the engine", "environment")
        cache = gpu.allocate(manifest.context * entry_bytes)
        past = 0

        def step(tokens: list[int]) -> Array:
            nonlocal past
            feeds = {
                TOKENS: np.array(tokens, np.int64),
                CACHE: DeviceView(cache, (past, *shape), view_type),
            }
            # It synchronises. Its outputs are views of buffers that the next call overwrites.
            outputs = runner.infer(feeds, check_inputs=False, copy_outputs_to_host=False)
            check()
            gpu.copy(cache + past * entry_bytes, outputs[NEW_CACHE].ptr, len(tokens) * entry_bytes)
            past += len(tokens)
            logits = np.empty(outputs[LOGITS].shape, np.float32)
            gpu.download(logits, outputs[LOGITS].ptr)
            return logits

        with TrtRunner(engine) as runner:
            yield step
        gpu.free(cache)


@contextlib.contextmanager
def _polygraphy_errors() -> Iterator[None]:
    from polygraphy.exception import PolygraphyException

    try:
        yield
    except PolygraphyException as error:
        raise Error(f"Polygraphy cannot run the engine: {error}", "environment") from error


def _configure_polygraphy(package: str) -> None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(package == "tensorrt_rtx"))
    # Polygraphy searches this variable for the CUDA runtime, and does not know CUDA 13's wheels.
    try:
        cudart = Path(load_nvidia_dynamic_lib("cudart").abs_path)
    except DynamicLibNotFoundError as error:
        raise Error(
            "the CUDA runtime, libcudart, is not installed; `pip install nvidia-cuda-runtime`, "
            "or `nvidia-cuda-runtime-cu12` for CUDA 12",
            "environment",
        ) from error
    os.environ["LD_LIBRARY_PATH"] = f"{cudart.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
