"""The generate command: chooses how to run a folder, starts its ranks, and shows their text."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mdtrt._cuda import has_gpu
from mdtrt._error import Error
from mdtrt._files import command_path
from mdtrt.llm._checkpoint import Checkpoint
from mdtrt.llm._folder import TOKENIZER, Manifest, rank_file, read_manifest
from mdtrt.llm._identity import check_folder
from mdtrt.llm._job import Job, Runner
from mdtrt.llm._text import Answer, encode, read_tokenizer

_RUNNER_NAMES = {
    "tensorrt": "the TensorRT engines",
    "torch": "the ONNX models on the GPU through torch, decoding in CUDA graphs",
    "cuda": "the ONNX models in the Evaluator, with collectives on the GPU",
    "cpu": "the ONNX models in the Evaluator, on the CPU",
}
_TRY_TORCH = "import torch; torch.ones(1, device='cuda').item()"
# What `mdtrt run` puts before each of a rank's lines.
_LABEL = r"(?:\[rank (\d+)\] )"


def generate(folder: Path, prompt: str, max_tokens: int, chat: bool, as_json: bool) -> None:
    manifest = read_manifest(folder)
    check_folder(folder, manifest)
    if not (folder / TOKENIZER).is_file():
        raise Error(f"{folder} has no {TOKENIZER}; copy the model's into it")
    tokenizer = read_tokenizer(Checkpoint(str(folder)))
    prompt_ids = encode(tokenizer, manifest, prompt, chat)
    runner, reason = _choose_runner(folder, manifest)
    room = manifest.context - len(prompt_ids)
    count = min(max_tokens, room)
    job = Job(str(folder.resolve()), runner, "cuda" if has_gpu() else "cpu", prompt_ids, count)

    ids: list[int] = []
    times: list[float] = []
    answer, how = Answer(tokenizer, prompt_ids), {}
    with _ranks(job, manifest.ranks) as lines:
        for message in map(json.loads, lines):
            how = message["how"]
            if not ids:
                _say(
                    f"{manifest.ranks} rank(s) on the {how['transport']} transport run "
                    f"{_RUNNER_NAMES[runner]}{reason}"
                )
            ids.append(message["token"])
            times.append(time.perf_counter())
            piece = "" if ids[-1] in manifest.eos_token_ids else answer.add(ids[-1])
            if not as_json:
                print(piece, end="", flush=True)

    stop = "context" if room < max_tokens else "max_tokens"
    stop = "eos" if ids[-1] in manifest.eos_token_ids else stop
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    seconds = statistics.fmean(gaps) if gaps else None
    result = {"token_ids": ids, "text": answer.text, "stop": stop, "seconds_per_token": seconds}
    print(json.dumps(result | {"runner": runner} | how) if as_json else answer.rest(), flush=True)
    if stop == "context":
        _say(f"stopped at the context of {manifest.context} tokens; `build --context` sets it")
    if seconds:
        _say(f"{len(ids)} tokens, {seconds:.3f} s each after the first")


def _choose_runner(folder: Path, manifest: Manifest) -> tuple[Runner, str]:
    """One choice for all ranks, and why it is not a faster one."""
    if not has_gpu():
        return "cpu", " (there is no GPU)"
    if not (no_engines := _why_not_tensorrt(folder, manifest)):
        return "tensorrt", ""
    if not (no_torch := _why_not_torch()):
        return "torch", f" ({no_engines})"
    return "cuda", f" ({no_engines}. {no_torch})"


def _why_not_tensorrt(folder: Path, manifest: Manifest) -> str | None:
    if not all(rank_file(folder, rank, "plan").is_file() for rank in range(manifest.ranks)):
        return "the folder has no engines"
    # Only trying tells whether TensorRT accepts these engines on these GPUs, and it may crash.
    job = Job(str(folder.resolve()), "tensorrt", "cuda", [], 0)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with _ranks(job, manifest.ranks, log) as lines:
                list(lines)
        except Error as error:
            log.seek(0)
            cause = _cause(log.read()) or str(error)
            if str(manifest.tensorrt).startswith("tensorrt_rtx"):
                cause += "; for a data-centre GPU, `pip install tensorrt` and build again"
            return f"TensorRT cannot run the engines: {cause}"
    return None


def _why_not_torch() -> str | None:
    # A CUDA build may still not suit the driver or the GPU. Trying here would keep a context.
    trial = subprocess.run(
        [sys.executable, "-c", _TRY_TORCH], capture_output=True, text=True, errors="replace"
    )
    if not trial.returncode:
        return None
    cause = _cause(trial.stderr) or f"it ended with status {trial.returncode}"
    return (
        "To run all of the model on the GPU, `pip install torch` in a CUDA build that suits "
        f"the driver; torch cannot use the GPU: {cause}"
    )


def _cause(log: str) -> str:
    """The first error in a log, with TensorRT's if the same process logged one."""
    ours = re.search(rf"^{_LABEL}?mdtrt\.llm: (.*)", log, re.MULTILINE)
    # The last line is the launcher's, which explains a signal but not an exception.
    raised = re.search(rf"^{_LABEL}?([\w.]+(?:Error|Exception)\b.*)", log, re.MULTILINE)
    cause, label = log.strip().rpartition("\n")[2], ""
    if found := ours or raised:
        rank, cause = found.groups()
        if rank:
            cause, label = f"rank {rank}: {cause}", rf"\[rank {rank}\] "
    theirs = re.search(rf"^{label}.*\[TRT\] \[[EF]\] (.*)", log, re.MULTILINE)
    return f"{cause}; TensorRT says: {theirs[1]}" if theirs and theirs[1] not in cause else cause


@contextlib.contextmanager
def _ranks(job: Job, count: int, log: IO[str] | None = None) -> Iterator[Iterator[str]]:
    """Runs the job, giving rank 0's lines. No rank outlives the block."""
    threads = max(1, len(os.sched_getaffinity(0)) // count)
    environment = {"OPENBLAS_NUM_THREADS": str(threads), **os.environ}
    with tempfile.NamedTemporaryFile("w", prefix="mdtrt-job-") as file:
        json.dump(dataclasses.asdict(job), file)
        file.flush()
        rank = [sys.executable, "-m", "mdtrt.llm._rank", file.name, "{rank}"]
        # Not --raw: ranks tend to fail together, and their messages would mix.
        with subprocess.Popen(
            [command_path(), "run", "-n", str(count), "--", *rank],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
        ) as launcher:
            assert launcher.stdout
            try:
                yield (re.sub(f"^{_LABEL}", "", line) for line in launcher.stdout)
                launcher.wait()
            finally:
                launcher.terminate()
                launcher.communicate()  # It ends only once its last lines are read.
    if launcher.returncode:
        raise Error(f"the ranks failed with status {launcher.returncode}; their log is above")


def _say(message: str) -> None:
    print(f"mdtrt.llm: {message}", file=sys.stderr, flush=True)
