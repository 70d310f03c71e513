"""`make demo`: splits a small language model over three ranks, and has it answer a question."""

import shlex
import subprocess
import sys
from pathlib import Path

import mdtrt
from mdtrt._signals import run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 3
FOLDER = Path(__file__).resolve().parent.parent / "build" / "demo"
LLM = [sys.executable, "-m", "mdtrt.llm"]


def is_current() -> bool:
    """Whether a build finished after the library and the package last changed."""
    manifest = FOLDER / "mdtrt.json"
    sources = [Path(mdtrt.library_path()), *Path(mdtrt.__file__).parent.rglob("*.py")]
    changed = max(source.stat().st_mtime for source in sources)
    return manifest.is_file() and manifest.stat().st_mtime > changed


def run(*command: str, capture: bool = False) -> str:
    print(f"\n$ {shlex.join(command)}", flush=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE if capture else None, text=True) as child:
        try:
            output, _ = child.communicate()
        finally:
            child.terminate()  # Killed, it could not clean up.
    if child.returncode:
        sys.exit(output or child.returncode)
    return output


def main() -> None:
    if is_current():
        print(f"{FOLDER} is up to date.")
    else:
        run(*LLM, "build", MODEL, "--ranks", str(RANKS), "--out", str(FOLDER))

    command = str(Path(mdtrt.library_path()).with_name("mdtrt"))
    engines = [str(FOLDER / f"rank{rank}.plan") for rank in range(RANKS)]
    print(run(command, "inspect", *engines, capture=True).splitlines()[-1])

    question = "What is tensor parallelism?"
    run(*LLM, "generate", str(FOLDER), "--chat", "--prompt", question, "--max-tokens", "64")


if __name__ == "__main__":
    run_command("demo", main)
