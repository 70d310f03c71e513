"""`make demo-gpu`: a model split over three ranks and run in CUDA graphs, against transformers."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile

import transformers

from mdtrt._cuda import has_gpu
from mdtrt._signals import run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the steam engine begins"
RANKS, TOKENS = 3, 32
TRANSPORTS = ("peer", "shm")


def llm(*arguments: str, **settings: str) -> str | None:
    """What `python -m mdtrt.llm` prints, or None if it fails."""
    command = [sys.executable, "-m", "mdtrt.llm", *arguments]
    print("\n$", *map("=".join, settings.items()), shlex.join(command), flush=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as process:
        try:
            output = process.communicate()[0].decode()
        finally:
            process.terminate()  # Killed, it could not stop its ranks.
    return None if process.returncode else output


def greedy_tokens(model: str) -> list[int]:
    """From transformers: unsharded, in fp32, on the CPU."""
    prompt = transformers.AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")
    whole = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    output = whole.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
    tokens: list[int] = output[0, prompt.input_ids.shape[1] :].tolist()
    return tokens


def check(folder: str, transport: str, expected: list[int]) -> list[str]:
    """Generates on one transport, and gives all that is not as it should be."""
    question = ["--prompt", PROMPT, "--max-tokens", str(TOKENS), "--json"]
    output = llm("generate", folder, *question, MDTRT_TRANSPORT=transport)
    if output is None:
        return ["generate failed; its log is above"]
    print(output, end="", flush=True)
    result = json.loads(output)
    due = {
        "runner": "torch",
        "transport": transport,
        "token_ids": expected,
        "graph_captures": 1,
        "graph_replays": len(expected) - 1,  # The first token comes from the prompt's step.
    }
    return [f"{key} is {result[key]}, not {due[key]}" for key in due if result[key] != due[key]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the Hub, or a folder")
    model = parser.parse_args().model
    if not has_gpu():
        sys.exit("there is no usable GPU; `mdtrt doctor` says why, and `make demo` needs none")

    with tempfile.TemporaryDirectory(prefix="mdtrt-demo-") as folder:
        # With engines, a TensorRT that can run them would be chosen instead of torch.
        if llm("build", model, "--ranks", str(RANKS), "--out", folder, "--no-engines") is None:
            return 1
        expected = greedy_tokens(model)
        faults = {transport: check(folder, transport, expected) for transport in TRANSPORTS}

    print()
    success = f"transformers' {len(expected)} tokens, from {len(expected) - 1} CUDA graph replays"
    for transport, found in faults.items():
        print(f"{transport}:", f"FAILED: {'; '.join(found)}" if found else f"ok: {success}")
    return int(any(faults.values()))


if __name__ == "__main__":
    run_command("demo_gpu", main)
