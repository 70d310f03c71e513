"""`mdtrt doctor` finds the libraries that the Python package would."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_loading import BUILDER, CHECKOUT

COMMAND = CHECKOUT / "target/release/mdtrt"
# As the `mdtrt` that pip installs does.
THROUGH_PYTHON = [sys.executable, "-c", "from mdtrt._command import main; main()"]


def doctor(command, *folders, **variables):
    """Each topic's line, in an environment that has not been activated."""
    path = os.pathsep.join(map(str, [*folders, "/usr/bin", "/bin"]))
    modules = os.pathsep.join(map(str, [CHECKOUT / "python", *variables.pop("modules", [])]))
    environment = {"PATH": path, "PYTHONPATH": modules, "CUDA_VISIBLE_DEVICES": "", **variables}
    output = subprocess.check_output([*command, "doctor"], env=environment, text=True, timeout=300)
    return dict(line.split(maxsplit=1) for line in output.splitlines())


def wheel_file(package, name):
    files = importlib.metadata.files(package) or []
    return next(Path(file.locate()).resolve() for file in files if file.name.startswith(name))


@pytest.mark.parametrize("command", [THROUGH_PYTHON, [COMMAND]], ids=["package", "program"])
def test_the_wheels_of_the_packages_python_are_found(command):
    loaded = f"import {BUILDER}; print({BUILDER}.__version__, open('/proc/self/maps').read())"
    version, maps = subprocess.check_output([sys.executable, "-c", loaded], text=True).split(" ", 1)
    # Only the program itself needs PATH to lead it to that Python.
    lines = doctor(command, *[Path(sys.executable).parent] * (command == [COMMAND]))
    number, file = lines["TensorRT"].split(", ")[0].split(" ", 1)
    assert version.startswith(number) and file.strip("()") in maps
    for topic, package, name in [
        ("NCCL", "nvidia-nccl-cu13", "libnccl.so"),
        ("cuBLASLt", "nvidia-cublas", "libcublasLt.so"),
    ]:
        number, file = lines[topic].split(" ", 1)
        assert Path(file.strip("()")).is_file(), lines[topic]
        if "site-packages" in file:  # The system's copy comes first, if there is one.
            assert Path(file.strip("()")).resolve() == wheel_file(package, name)
            assert importlib.metadata.version(package).startswith(number)


def test_a_tensorrt_that_python_cannot_import_is_named(tmp_path):
    (tmp_path / "tensorrt.py").write_text("print('noise'); raise ImportError('it lacks a file')")
    lines = doctor(THROUGH_PYTHON, modules=[tmp_path])
    assert lines["Python"].startswith(
        f"PROBLEM: {sys.executable}: tensorrt is installed but broken"
    )


def test_no_python_is_no_problem():
    lines = doctor([COMMAND], MDTRT_PYTHON="/bin/false")
    assert lines["Python"].startswith("none") and lines["all-reduce"].startswith("verified")
