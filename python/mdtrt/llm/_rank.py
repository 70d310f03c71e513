"""One rank's process, which `generate` starts. Rank 0 prints each token as a line of JSON."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mdtrt._error import Error
from mdtrt._world import World
from mdtrt.llm._decoding import choose_token
from mdtrt.llm._folder import Manifest, read_manifest
from mdtrt.llm._job import GraphCounts, Job
from mdtrt.llm._runners import Step, engine_step, evaluator_step


def main(job_file: str, rank: int) -> None:
    job = Job(**json.loads(Path(job_file).read_bytes()))
    manifest = read_manifest(Path(job.folder))
    # Polygraphy logs to stdout, which must carry only tokens.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with (
        World(memory="host" if job.device == "cpu" else "gpu") as world,
        _runner(job, rank, manifest) as (step, counts),
    ):
        for token in _decode(step, job, manifest):
            if rank == 0:
                how = {"transport": world.transport, **dataclasses.asdict(counts)}
                message = {"token": token, "how": how}
                print(json.dumps(message), file=report, flush=True)


@contextlib.contextmanager
def _runner(job: Job, rank: int, manifest: Manifest) -> Iterator[tuple[Step, GraphCounts]]:
    folder = Path(job.folder)
    if job.runner == "tensorrt":
        with engine_step(folder, rank, manifest) as step:
            yield step, GraphCounts()
    elif job.runner == "torch":
        from mdtrt.llm._torch_runner import TorchStep  # The other runners need no torch.

        torch_step = TorchStep(folder, rank, manifest, job.device)
        yield torch_step, torch_step.counts
    else:
        yield evaluator_step(folder, rank, manifest, job.device), GraphCounts()


def _decode(step: Step, job: Job, manifest: Manifest) -> Iterator[int]:
    """Every rank gathers the same logits, bit for bit, so all choose and stop alike."""
    tokens, so_far = job.prompt, list(job.prompt)
    for _ in range(job.max_tokens):
        for start in range(0, len(tokens), manifest.step_tokens):
            logits = step(tokens[start : start + manifest.step_tokens])
        if not np.isfinite(logits).all():
            raise Error(f"the model overflowed in {manifest.dtype}; build with another --dtype")
        tokens = [choose_token(logits, so_far, manifest.repetition_penalty)]
        so_far += tokens
        yield tokens[0]
        if tokens[0] in manifest.eos_token_ids:
            return


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A rank has nothing to tidy up.
    try:
        main(sys.argv[1], int(sys.argv[2]))
    except (Error, OSError) as error:
        sys.exit(f"mdtrt.llm: {error}")
    except MemoryError:
        sys.exit("mdtrt.llm: out of memory; build with a smaller --context")
