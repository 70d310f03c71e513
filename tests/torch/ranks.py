"""Starts jobs. Importing torch costs more than most tests, so ranks are forked after one import."""

import collections
import contextlib
import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import mdtrt

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "torch"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MDTRT_CONNECT_TIMEOUT": "300",
    "MDTRT_TIMEOUT": "300",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Spares Inductor its slow trials of the C++ compiler.
}
_PRELOAD = [
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "pytest",
]
# Those imports look for GPUs, and a fork cannot use a driver that has started, even with none.
_WITHOUT_CUDA = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def python_path(*first):
    folders = [*first, Path(mdtrt.__file__).parents[1], EXAMPLES, ROOT / "tests" / "python"]
    return os.pathsep.join(map(str, [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]))


def on_ranks(count, work, *arguments, start="forkserver", **variables):
    """Calls `work(*arguments)` in `count` processes that have torchrun's variables.

    Ranks that need a GPU must be started with "spawn".
    """
    context = multiprocessing.get_context(start)
    if start == "forkserver":
        forkserver.set_forkserver_preload(_PRELOAD)
        with mock.patch.dict(os.environ, _WITHOUT_CUDA):
            forkserver.ensure_running()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": count}
    shared |= {"LOCAL_WORLD_SIZE": count, "TORCHELASTIC_USE_AGENT_STORE": True} | variables
    ranks = [
        context.Process(target=_rank, args=({"RANK": n, "LOCAL_RANK": n} | shared, work, arguments))
        for n in range(count)
    ]
    deadline = time.monotonic() + 600
    try:
        for rank in ranks:
            rank.start()
        while (running := [rank.sentinel for rank in ranks if rank.exitcode is None]) and not any(
            rank.exitcode for rank in ranks
        ):
            assert wait(running, deadline - time.monotonic()), "the job hangs"
        assert [rank.exitcode for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _rank(variables, work, arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    sys.path.insert(0, str(EXAMPLES))
    work(*arguments)


@contextlib.contextmanager
def plugin_calls():
    """Counts the calls of each op as it runs, so that a test notices if torch does the work."""
    from mdtrt.torch import _ops

    counts, run = collections.Counter(), _ops._run

    def counted(call):
        counts[call.operation.plugin] += 1
        return run(call)

    with mock.patch.object(_ops, "_run", counted):
        yield counts


@contextlib.contextmanager
def logged(level: str) -> Iterator[list[str]]:
    """What mdtrt's logger is given at `level`. pytest's own capture of logs is off."""
    messages: list[str] = []
    with mock.patch.object(
        logging.getLogger("mdtrt"), level, lambda text, *values: messages.append(text % values)
    ):
        yield messages


def calls_in(graph):
    """How often `graph` calls each op that is not ATen's."""
    names = (node.target.name() for node in graph.nodes if hasattr(node.target, "_schema"))
    return collections.Counter(name for name in names if not name.startswith(("aten", "prims")))
