"""A new torch or Torch-TensorRT is checked in one file each."""

import ast
from pathlib import Path

import mdtrt

PACKAGE = Path(mdtrt.__file__).with_name("torch")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if not (isinstance(node.value, ast.Name) and node.value.id == "self"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                if not path.startswith("mdtrt") and any(map(is_private, path.split("."))):
                    yield path


def test_private_names_are_used_only_in_the_files_for_them():
    found = {
        path.name: [*private_names(ast.parse(path.read_text()))] for path in PACKAGE.glob("*.py")
    }
    assert found.pop("_internals.py") and found.pop("_torch_tensorrt_internals.py")
    assert {name: uses for name, uses in found.items() if uses} == {}
