"""Reading a rank's ONNX model, as `build` wrote it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from mdtrt._error import Error

DOMAIN = "mdtrt"


def read_graph(path: Path) -> onnx.GraphProto:
    """The weights stay in their file."""
    with reading(path):
        return onnx.load(path, load_external_data=False).graph


def plugin_fields(node: onnx.NodeProto) -> dict[str, Any]:
    values = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
        if name not in ("plugin_namespace", "plugin_version")
    }


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot read the ONNX model {path}: {error}") from error
