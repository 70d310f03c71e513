"""A folder never mixes two builds, a rebuild loses nothing, and a signal leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import mdtrt
from mdtrt._files import command_path
from mdtrt._staging import STAGE, staged_folder
from mdtrt.llm._build import build
from mdtrt.llm._folder import read_manifest
from mdtrt.llm._generate import generate
from mdtrt.llm._identity import check_folder
from mdtrt.llm._runners import evaluator_step
from support import on_threads, run
from tiny import edit_json, save_checkpoint, save_tokenizer

FORMAT_1 = Path(__file__).with_name("format1")


def make(checkpoint, out, ranks=2, dtype="fp32", context=None, engines=False):
    build(str(checkpoint), ranks, out, dtype, context, engines)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """Two models of the same shapes, with engines."""
    root = tmp_path_factory.mktemp("builds")
    for seed, name in enumerate("ab"):
        checkpoint = save_checkpoint(root / f"{name}-checkpoint", seed=seed, num_hidden_layers=1)
        save_tokenizer(checkpoint, first=seed, bos_token=f"w{seed + 1}", chat_template=f"w{seed}")
        make(checkpoint, root / name, engines=True)
    return root


@pytest.fixture
def folder(builds, tmp_path):
    return shutil.copytree(builds / "a", tmp_path / "out")


@pytest.fixture
def checkpoint(builds, tmp_path):
    return shutil.copytree(builds / "a-checkpoint", tmp_path / "checkpoint")


def test_any_one_file_from_another_build_is_refused(builds, folder):
    names = [*read_manifest(folder).files, "mdtrt.json"]
    assert len(names) == 10
    for name in names:
        shutil.copy(builds / "b" / name, folder)
        with pytest.raises(mdtrt.Error, match="from another build") as raised:
            generate(folder, "w1", 1, chat=False, as_json=True)
        assert name in str(raised.value)
        shutil.copy(builds / "a" / name, folder)
    check_folder(folder, read_manifest(folder))


@pytest.mark.parametrize("extension", ["onnx", "weights", "plan"])
def test_another_ranks_file_is_refused(folder, extension):
    shutil.copy(folder / f"rank0.{extension}", folder / f"rank1.{extension}")
    with pytest.raises(mdtrt.Error, match=f"rank1.{extension}"):
        check_folder(folder, read_manifest(folder))


def test_a_manifest_of_format_1_does_not_switch_the_check_off(folder):
    shutil.copy(FORMAT_1 / "mdtrt.json", folder)
    for plan in folder.glob("*.plan"):
        plan.unlink()
    with pytest.raises(mdtrt.Error, match="from another build"):
        check_folder(folder, read_manifest(folder))


def test_engines_built_later_are_taken_if_they_are_this_models(builds, checkpoint, tmp_path):
    folder = make(checkpoint, tmp_path / "out")
    shutil.copy(builds / "a/rank1.plan", folder)
    check_folder(folder, read_manifest(folder))
    shutil.copy(builds / "b/rank1.plan", folder)
    with pytest.raises(mdtrt.Error, match=r"rank1\.plan is from another build"):
        check_folder(folder, read_manifest(folder))


def test_inspect_refuses_the_engines_of_two_builds(builds):
    def inspect(second, status):
        files = builds / "a" / "rank0.plan", builds / second / "rank1.plan"
        return run(command_path(), "inspect", *files, status=status).stderr

    inspect("a", 0)
    assert str(read_manifest(builds / "b").model_id) in inspect("b", 1)


def test_ranks_of_two_builds_refuse_each_other(builds):
    def first_step(rank):
        folder = builds / "ab"[rank]
        step = evaluator_step(folder, rank, read_manifest(folder), "cpu")
        with pytest.raises(mdtrt.Error, match="model"):
            step([1])

    on_threads(2, first_step)


def test_the_model_number_follows_content_and_options_but_not_the_place(builds, checkpoint):
    def number(**options):
        return read_manifest(make(checkpoint, checkpoint.with_name("out"), **options)).model_id

    numbers = [number(), number(ranks=3), number(dtype="fp16"), number(context=32)]
    assert numbers[0] == read_manifest(builds / "a").model_id
    edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    assert len({*numbers, number(), read_manifest(builds / "b").model_id}) == 6


def test_a_foreign_folder_is_left_alone(checkpoint):
    before = contents(checkpoint)
    with pytest.raises(mdtrt.Error, match="did not write"):
        make(checkpoint, checkpoint)
    assert contents(checkpoint) == before


@pytest.mark.parametrize("hidden_files", [True, False])
def test_a_rebuild_replaces_only_its_own_files(checkpoint, folder, hidden_files):
    mine = {"notes.txt": b"mine", "rank5.onnx": b"mine", "rank1.plan": b"built again"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    if not hidden_files:
        (folder / ".mdtrt-files").unlink()
    after = contents(make(checkpoint, folder, ranks=1))
    assert after.keys() == {*mine, *read_manifest(folder).files, "mdtrt.json", ".mdtrt-files"}
    assert mine.items() <= after.items()


@pytest.mark.parametrize("earlier", ["format 1", "format 2"])
def test_a_rebuild_keeps_a_tokenizer_that_the_user_added(earlier, tmp_path):
    checkpoint, folder = save_checkpoint(tmp_path / "checkpoint"), tmp_path / "out"
    shutil.copytree(FORMAT_1, folder) if earlier == "format 1" else make(checkpoint, folder)
    mine = {"tokenizer.json": b"mine", "chat_template.jinja": b"mine too"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    before = contents(make(checkpoint, folder))
    assert mine.items() <= before.items()

    with pytest.raises(mdtrt.Error, match=r"tokenizer\.json; move them away"):
        make(save_tokenizer(checkpoint), folder)
    assert contents(folder) == before


def test_format_1_is_rebuilt_from_a_checkpoint_with_its_tokenizer(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint")
    for name in ("tokenizer.json", "chat_template.jinja"):
        shutil.copy(FORMAT_1 / name, checkpoint)
    folder = make(checkpoint, shutil.copytree(FORMAT_1, tmp_path / "out"), ranks=1)
    assert contents(folder).keys() == {*read_manifest(folder).files, "mdtrt.json", ".mdtrt-files"}
    assert "tokenizer.json" in read_manifest(folder).files


def test_a_build_that_fails_leaves_the_earlier_one(checkpoint, folder):
    before = contents(folder)
    edit_json(checkpoint / "config.json", num_hidden_layers=2)
    with pytest.raises(mdtrt.Error, match=r"model\.layers\.1"):
        make(checkpoint, folder)
    assert contents(folder) == before


def test_a_killed_build_never_looks_complete_and_can_be_repeated(checkpoint, folder):
    (folder / "mdtrt.json").unlink()
    (folder / STAGE).mkdir()
    with pytest.raises(mdtrt.Error, match="unfinished build"):
        read_manifest(folder)
    assert read_manifest(make(checkpoint, folder, ranks=1)).ranks == 1


def test_two_builds_cannot_share_a_folder(checkpoint, folder):
    with staged_folder(folder, []), pytest.raises(mdtrt.Error, match="another build"):
        make(checkpoint, folder)


def signal_when(ready, number, *arguments, **options):
    """Sends a signal to the command alone, and checks that none of its processes stays."""
    command = [sys.executable, "-m", "mdtrt.llm", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        parent, deadline = psutil.Process(process.pid), time.monotonic() + 300
        while not ready(parent):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        children = parent.children(recursive=True)
        process.send_signal(number)
        process.wait(120)
        assert not [child for child in children if child.is_running()]
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_engines_are_built(checkpoint, folder, number):
    def building(_):
        return any(folder.glob(f"{STAGE}/*/rank0.plan"))

    before = contents(folder)
    signal_when(building, number, "build", checkpoint, "--ranks", 8, "--out", folder)
    assert contents(folder) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_ranks_run(checkpoint, tmp_path, number):
    def running(parent):
        return len(parent.children(recursive=True)) >= 3

    edit_json(checkpoint / "config.json", max_position_embeddings=30000)
    folder = make(checkpoint, tmp_path / "out", context=30000)
    (temporary := tmp_path / "temporary").mkdir()
    question = ["--prompt", "w1", "--max-tokens", 29000, "--json"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    signal_when(running, number, "generate", folder, *question, env=environment)
    assert not list(temporary.glob("mdtrt*"))


@pytest.mark.parametrize(
    "changes",
    [{"ranks": "2"}, {"ranks": 0}, {"dtype": "fp8"}, {"eos_token_ids": 2}, {"files": None}],
    ids=str,
)
def test_a_damaged_manifest_names_its_key(folder, changes):
    edit_json(folder / "mdtrt.json", **changes)
    with pytest.raises(mdtrt.Error, match=rf"is damaged \({next(iter(changes))} cannot be"):
        read_manifest(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_windows_saves_it(folder, encoding):
    path, before = folder / "mdtrt.json", read_manifest(folder)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert read_manifest(folder) == before
