"""What `python -m mdtrt.llm` refuses, how it treats folders, and that old folders still run."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from mdtrt.llm import _generate
from mdtrt.llm.__main__ import main
from mdtrt.llm._folder import read_manifest, staging
from tiny import save_checkpoint

SAVED = Path(__file__).with_name("format1")


@pytest.fixture
def llm(monkeypatch, capfd):
    """Runs the command, checks its exit status, and gives its output."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mdtrt.llm", *map(str, arguments)])
        capfd.readouterr()
        found = main()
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


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_saved_in_format_1_still_runs(llm):
    """The tokens are transformers' for the tiny random model that was saved. Never rebuild it."""
    output = llm("generate", SAVED, "--prompt", "b c d", "--chat", "--json")
    result = json.loads(output.out)
    assert result["token_ids"] == [11, 14, 3, 11, 11, 8, 18, 14, 3, 11, 11]
    assert result["stop"] == "context"
    assert "stopped at the context of 16 tokens" in output.err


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
FAULTY_RANK = """
import signal, sys
from unittest import mock
import cuda.pathfinder
from mdtrt.llm import _runners
from polygraphy.exception import PolygraphyException

def refuse(_):
    trt.Logger().log(trt.Logger.ERROR, "built for another GPU")

print("a warning comes first", file=sys.stderr)
trt = _runners.require_tensorrt()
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


@pytest.mark.parametrize("cause", FAULTS)
def test_the_reason_for_not_using_tensorrt_is_the_cause(
    cause: str, saved: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for rank in range(2):
        (saved / f"rank{rank}.plan").touch()
    (tmp_path / "sitecustomize.py").write_text(FAULTY_RANK + FAULTS[cause])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(_generate, "has_gpu", lambda: True)
    monkeypatch.setattr(_generate, "_why_not_torch", lambda: None)
    runner, reason = _generate._choose_runner(saved, read_manifest(saved))
    assert runner == "torch" and cause in reason
    assert "Traceback" not in reason and "warning" not in reason


def test_a_newer_format_is_neither_run_nor_overwritten(llm, build, saved):
    edit(saved / "mdtrt.json", format=2)
    assert "is in format 2" in llm("generate", saved, "--prompt", "a", status=1).err
    assert "is in format 2" in build(status=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size must be"),
        ({"intermediate_size": 99}, "gate_proj.weight has the shape"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
)
def test_a_refused_model_leaves_the_earlier_build(build, checkpoint, saved, changes, message):
    edit(checkpoint / "config.json", **changes)
    assert message in build(status=1)
    assert contents(saved) == contents(SAVED)


def test_a_context_beyond_the_models_is_refused(build):
    assert "64 positions" in build("--context", 65, status=1)


def test_a_foreign_folder_is_left_alone(build, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "rank0.onnx").write_text("mine")
    assert "did not write" in build(status=1)
    assert contents(tmp_path / "out") == {"rank0.onnx": b"mine"}


def test_a_rebuild_replaces_only_its_own_files(build, saved):
    (saved / "notes.txt").write_text("mine")
    build(ranks=1)
    assert contents(saved).keys() == {"mdtrt.json", "notes.txt", "rank0.onnx", "rank0.weights"}


def test_a_build_cut_short_never_looks_complete_and_can_be_repeated(llm, build, saved, monkeypatch):
    rename = Path.rename

    def interrupt(source, target):
        if source.name == "rank1.onnx":
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt)
        build(status=130)
    assert "unfinished build" in llm("generate", saved, "--prompt", "a", status=1).err
    build()
    assert json.loads((saved / "mdtrt.json").read_text())["vocabulary"] == 101


def test_two_builds_cannot_share_a_folder(build, saved):
    with staging(saved):
        assert "another build" in build(status=1)
