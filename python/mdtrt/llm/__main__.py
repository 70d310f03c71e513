"""python -m mdtrt.llm: the command line."""

import argparse
import io
import os
import sys
from pathlib import Path

from mdtrt._error import Error
from mdtrt._signals import run_as_process, run_command
from mdtrt.llm._folder import DTYPES, RANK_COUNTS


def main() -> None:
    run_command("mdtrt.llm", _run)


def _run() -> None:
    arguments = vars(_parser().parse_args())
    try:
        # Imported late, so that --help and the advice below need none of the extra's packages.
        if arguments.pop("command") == "build":
            from mdtrt.llm._build import build

            build(**arguments)
        else:
            from mdtrt.llm._generate import generate

            generate(**arguments)
    except ImportError as error:
        raise Error(f"{error}; install mdtrt with its `llm` extra", "environment") from error


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mdtrt.llm", description="Split a language model over GPUs, and run it."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("build", help="turn a checkpoint into an engine a rank").add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, or a checkpoint's folder")
    add("--ranks", type=int, choices=RANK_COUNTS, required=True, metavar="N", help="1 to 8")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or an earlier build")
    add("--dtype", choices=DTYPES, default="fp32", help="default: fp32")
    add(
        "--context",
        type=_positive,
        metavar="TOKENS",
        help="room for prompt and answer together (default: the model's, up to 4096)",
    )
    add("--no-engines", dest="engines", action="store_false", help="write only the ONNX models")

    add = commands.add_parser("generate", help="start the ranks and continue a text").add_argument
    add("folder", type=Path, metavar="DIR", help="what `build` wrote")
    add("--prompt", required=True, metavar="TEXT")
    add("--max-tokens", type=_positive, default=128, metavar="K", help="default: 128")
    add("--chat", action="store_true", help="send TEXT as a user's message in the chat template")
    add("--json", dest="as_json", action="store_true", help="print one JSON object, not text")
    return parser


def _main_in_own_process() -> None:
    # Only the ranks may need torch, but transformers would spend seconds on importing it here.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may lack a character of the answer.
    run_as_process(main)


if __name__ == "__main__":
    _main_in_own_process()
