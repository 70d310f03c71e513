"""What `python -m mdtrt.llm` refuses, and that saved folders still run."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from mdtrt.llm import _generate
from mdtrt.llm.__main__ import main
from mdtrt.llm._folder import read_manifest
from support import python
from tiny import edit_json, save_checkpoint, save_tokenizer

SAVED = Path(__file__).with_name("format1")


@pytest.fixture
def llm(monkeypatch, capfd):
    """Runs the command, checks its exit status, and gives its output."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mdtrt.llm", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        found = ending.value.code or 0
        if isinstance(found, str):  # As Python treats it.
            print(found, file=sys.stderr)
            found = 1
        output = capfd.readouterr()
        assert found == status, output
        return output

    return run


@pytest.fixture
def checkpoint(tmp_path):
    return save_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def build(llm, checkpoint, tmp_path):
    def run(*options, ranks=2, status=0):
        options += ("--ranks", ranks, "--no-engines", "--out", tmp_path / "out")
        return llm("build", checkpoint, *options, status=status).err

    return run


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "out")


def test_a_folder_saved_in_format_1_still_runs(llm):
    """The tokens are transformers' for the tiny random model that was saved. Never rebuild it."""
    output = llm("generate", SAVED, "--prompt", "b c d", "--chat", "--json")
    result = json.loads(output.out)
    assert result["token_ids"] == [11, 14, 3, 11, 11, 8, 18, 14, 3, 11, 11]
    assert result["stop"] == "context"
    assert "stopped at the context of 16 tokens" in output.err


def test_a_folder_saved_in_format_2_still_runs(llm):
    """The same, for a model with a repetition penalty and an end-of-text token."""
    output = llm("generate", SAVED.with_name("format2"), "--prompt", "w3 w4", "--chat", "--json")
    result = json.loads(output.out)
    assert (result["token_ids"], result["text"], result["stop"]) == (
        [19, 6, 14, 11],
        " w19 w6 w14",
        "eos",
    )


def test_neither_command_needs_torch(checkpoint, tmp_path):
    import transformers

    save_tokenizer(checkpoint, chat_template="w1 {{ messages[0].content }}")
    edit_json(checkpoint / "generation_config.json", repetition_penalty=1.5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    due = model.generate(**tokenizer("w1 w5", return_tensors="pt"), max_new_tokens=12)[0, 2:]

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    hidden = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(paths)}}
    llm, out = ["-m", "mdtrt.llm"], tmp_path / "out"
    first = python(*llm, "build", checkpoint, "--ranks", 2, "--no-engines", "--out", out, **hidden)
    second = python(*llm, "generate", out, "--prompt", "w5", "--chat", "--max-tokens", 12, **hidden)
    assert second.stdout == f" {tokenizer.decode(due)}\n"
    assert "PyTorch" not in first.stderr + second.stderr


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{% if %}", "{{ 1 // 0 }}", "{{ messages + 1 }}"]
)
def test_a_template_that_fails_gives_a_message(llm, saved, template):
    (saved / "chat_template.jinja").write_text(template)
    output = llm("generate", saved, "--prompt", "a", "--chat", status=1)
    assert "the chat template failed" in output.err


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("", "is empty"), ("a " * 16, "has 16 tokens"), ("\udcff", "not valid UTF-8")],
)
def test_bad_prompts(llm, prompt, message):
    output = llm("generate", SAVED, "--prompt", prompt, "--json", status=1)
    assert message in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("mdtrt.json", "holds no mdtrt.json"),
        ("tokenizer.json", "has no tokenizer.json"),
        ("chat_template.jinja", "no chat template"),
        ("rank1.weights", "rank1.weights"),
    ],
)
def test_a_missing_file_is_named(llm, saved, file, message):
    (saved / file).unlink()
    assert message in llm("generate", saved, "--prompt", "a", "--chat", status=1).err


# The ranks' GPU and TensorRT runtime are mocks, so each fault is the same on every machine.
# The ranks fail together and write a character at a time, which mixes lines on a shared stream.
FAULTY_RANK = """
import os, pathlib, signal, sys, time
from unittest import mock
import cuda.pathfinder
from mdtrt.llm import _runners
from polygraphy.exception import PolygraphyException

def refuse(_):
    trt.Logger().log(trt.Logger.ERROR, f"built for another GPU than {os.environ['RANK']}")

def write_slowly(text):
    for byte in text.encode():
        os.write(2, bytes([byte]))
        time.sleep(0.001)

trt = _runners.require_tensorrt()
here = pathlib.Path(__file__).parent
(here / f"ready{os.environ['RANK']}").touch()
while len(list(here.glob("ready?"))) < 2:
    time.sleep(0.001)
sys.stderr = mock.Mock(write=write_slowly)
print("a warning comes first", file=sys.stderr)
_runners.Gpu, trt.Runtime = mock.MagicMock(), mock.Mock()
load = trt.Runtime().deserialize_cuda_engine
"""
FAULTS = {
    "cannot load the engine; TensorRT says: built for another GPU": "load.side_effect = refuse",
    "Polygraphy cannot run the engine: no context": (
        "load.side_effect = PolygraphyException('no context')"
    ),
    "`pip install nvidia-cuda-runtime`": (
        "cuda.pathfinder.load_nvidia_dynamic_lib = "
        "mock.Mock(side_effect=cuda.pathfinder.DynamicLibNotFoundError)"
    ),
    "KeyError: 'a crash'": "load.side_effect = KeyError('a crash')",
    "SIGKILL": "load.side_effect = lambda _: signal.raise_signal(signal.SIGKILL)",
}


@pytest.fixture
def reason_after(saved, tmp_path, monkeypatch):
    """Why `generate` passes over the engines of ranks that have a fault."""

    def choose(fault):
        for rank in range(2):
            (saved / f"rank{rank}.plan").touch()
        (tmp_path / "sitecustomize.py").write_text(FAULTY_RANK + fault)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(_generate, "has_gpu", lambda: True)
        monkeypatch.setattr(_generate, "_why_not_torch", lambda: None)
        runner, reason = _generate._choose_runner(saved, read_manifest(saved))
        assert runner == "torch"
        return reason

    return choose


@pytest.mark.parametrize("cause", FAULTS)
def test_the_reason_for_not_using_tensorrt_is_the_cause(cause, reason_after):
    reason = reason_after(FAULTS[cause])
    assert cause in reason
    assert "Traceback" not in reason and "warning" not in reason


def test_the_reason_does_not_join_the_errors_of_two_ranks(reason_after):
    # TensorRT's message comes first from rank 0, and ours first from rank 1.
    reason = reason_after("""
def refuse_in_turn(plan):
    is_first = os.environ["RANK"] == "0"
    time.sleep(0 if is_first else 0.2)
    refuse(plan)
    time.sleep(0.7 if is_first else 0)

load.side_effect = refuse_in_turn
""")
    assert re.search(r"rank (\d): .*TensorRT says: built for another GPU than \1", reason)


LEAVE_EARLY = """
import os, sys, time
from mdtrt.llm._generate import Job, _ranks

os.environ["PYTHONPATH"] = sys.argv[1]
with _ranks(Job("", "cpu", "cpu", [], 0), 2) as lines:
    print(next(lines), end="")
    time.sleep(1)  # The pipes fill, as they do behind a pager.
    sys.exit()
"""


def test_ranks_whose_output_is_no_longer_read_stop_quietly(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("while True: print('token' * 20)")
    result = python("-c", LEAVE_EARLY, tmp_path, timeout=60)
    assert result.stdout == "token" * 20 + "\n"
    assert "[rank" not in result.stderr


def test_a_newer_format_is_neither_run_nor_overwritten(llm, build, saved):
    edit_json(saved / "mdtrt.json", format=3)
    assert "is in format 3" in llm("generate", saved, "--prompt", "a", status=1).err
    assert "is in format 3" in build(status=1)


def test_a_context_beyond_the_models_is_refused(build):
    assert "64 positions" in build("--context", 65, status=1)
