"""What the commands share: files that appear whole or not at all, and signals that clean up."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from mdtrt import Error
from mdtrt._staging import RECORD, staged_files, staged_folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != RECORD}


def build(folder, files, declared=True, **options):
    with staged_folder(folder, list(files) if declared else [], **options) as stage:
        for name, text in files.items():
            (stage.path / name).write_text(text)
    return stage


def write(*destinations):
    with staged_files(destinations) as paths:
        for path in paths:
            path.write_text("new")


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to("real")
    write(link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert contents(tmp_path) == {"real": "new", "link": "new"}


def test_a_fifo_receives_the_bytes(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe)
    assert os.read(reader, 9) == b"new" and pipe.is_fifo()
    os.close(reader)


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_is_undone(tmp_path, monkeypatch, failing):
    for name in "ab":
        (tmp_path / name).write_text("old")
    calls, replace = iter(range(99)), Path.replace

    def fail_once(source, target):
        if next(calls) == failing:
            raise OSError("no space")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(OSError, match="no space"):
        write(tmp_path / "a", tmp_path / "b")
    assert contents(tmp_path) == {"a": "old", "b": "old"}


def test_a_rebuild_replaces_only_what_we_wrote(tmp_path):
    build(tmp_path, {"kept": "1", "stale": "1", "edited": "1"})
    (tmp_path / "kept").chmod(0o600)
    (tmp_path / "edited").write_text("2")
    (tmp_path / "mine").write_text("mine")
    stage = build(tmp_path, {"kept": "3"})
    assert stage.users_files == {"edited", "mine"}
    assert contents(tmp_path) == {"kept": "3", "edited": "2", "mine": "mine"}
    assert stat.S_IMODE((tmp_path / "kept").stat().st_mode) == 0o600


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, os.mkfifo, lambda p: p.symlink_to("x")])
def test_a_users_file_in_the_way_is_refused(tmp_path, make, declared):
    build(tmp_path, {"a": "1"})
    make(tmp_path / "b")
    before = (tmp_path / "b").lstat()
    with pytest.raises(Error, match=r"did not write.*: b; move"):
        build(tmp_path, {"a": "2", "b": "2"}, declared)
    assert (tmp_path / "a").read_text() == "1" and (tmp_path / "b").lstat() == before
    assert names(tmp_path) == [RECORD, "a", "b"]


def test_a_folder_without_a_record_is_told_which_files_are_ours(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("old")
    build(tmp_path, {"a": "new"}, unrecorded="ab")
    build(tmp_path, {"a": "newer"}, unrecorded="abc")
    assert contents(tmp_path) == {"a": "newer", "c": "old"}


def test_two_builds_cannot_share_a_folder(tmp_path):
    with staged_folder(tmp_path, []), pytest.raises(Error, match="another build"):
        build(tmp_path, {"a": "1"})


SIGNALLED = """
import signal, sys
from pathlib import Path
from mdtrt._signals import run_command
from mdtrt._staging import staged_files, staged_folder

def work():
    with staged_files([Path("file")]) as (file,), staged_folder(Path("a/b"), ["c"]) as stage:
        file.write_text("part")
        (stage.path / "c").write_text("part")
        signal.raise_signal(int(sys.argv[1]))

signal.signal(int(sys.argv[1]), signal.SIG_IGN if sys.argv[2] == "nohup" else signal.SIG_DFL)
work() if sys.argv[2] == "function" else run_command("test", work)
"""


@pytest.mark.parametrize(
    ("number", "way", "status", "left"),
    [
        (signal.SIGTERM, "command", 143, []),
        (signal.SIGHUP, "command", 129, []),
        (signal.SIGINT, "command", 130, []),
        (signal.SIGTERM, "function", -15, []),
        (signal.SIGHUP, "nohup", 0, ["a", "file"]),
    ],
)
def test_a_signal_leaves_no_partial_file(tmp_path, number, way, status, left):
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), way]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr, names(tmp_path)) == (status, b"", left)
