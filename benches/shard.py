"""How the sharder's time grows with a model's depth, and its memory with a model's size.

python benches/shard.py [--folder DIR] [--gigabytes 6]

Both run the command without the check and the engines. The folder needs twice the model's size.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MOST_TIME_RATIO, MOST_MEMORY = 12, 2e9
VOCABULARY, HEAD = 32000, 64


class Transformer:
    """An encoder with dynamic shapes, whose weights go straight to a file."""

    def __init__(self, path: Path, layers: int, width: int) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._width, self._data = width, path.with_suffix(".data")
        self._data.write_bytes(b"")
        x = self._node("Gather", self._weight(VOCABULARY, width), "ids")
        for _ in range(layers):
            x = self._node("Add", x, self._attention(self._norm(x)))
            inner = self._node("Gelu", self._linear(self._norm(x), width, 4 * width))
            x = self._node("Add", x, self._linear(inner, 4 * width, width))
        inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "tokens"])]
        outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", "tokens", width])]
        graph = helper.make_graph(self._nodes, "transformer", inputs, outputs, self._weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)

    def _attention(self, x: str) -> str:
        node, width = self._node, self._width

        def heads(order: list[int]) -> str:
            y = self._linear(x, width, width)
            target = node("Concat", node("Shape", y, end=2), self._integers(-1, HEAD), axis=0)
            return node("Transpose", node("Reshape", y, target), perm=order)

        scores = node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        mixed = node("MatMul", node("Softmax", scores), heads([0, 2, 1, 3]))
        joined = node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), node("Shape", x))
        return self._linear(joined, width, width)

    def _linear(self, x: str, rows: int, columns: int) -> str:
        y = self._node("MatMul", x, self._weight(rows, columns))
        return self._node("Add", y, self._weight(columns))

    def _norm(self, x: str) -> str:
        return self._node("LayerNormalization", x, *(self._weight(self._width) for _ in range(2)))

    def _node(self, operator: str, *inputs: str, **attributes: int | list[int]) -> str:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(operator, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def _integers(self, *values: int) -> str:
        self._weights.append(numpy_helper.from_array(np.array(values), f"w{len(self._weights)}"))
        return self._weights[-1].name

    def _weight(self, *shape: int) -> str:
        tensor = TensorProto(name=f"w{len(self._weights)}", data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        with self._data.open("ab") as file:
            place = {"location": self._data.name, "offset": file.tell()}
            np.full(shape, 0.01, np.float32).tofile(file)
        tensor.external_data.extend(
            onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()
        )
        self._weights.append(tensor)
        return tensor.name


# A process starts with its parent's peak as its own, so the command reports what /proc says.
_MEASURED = """
import atexit, time
from mdtrt.shard.__main__ import main
start = time.process_time()
def report():
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(time.process_time() - start, int(peak.split()[1]) * 1024)
atexit.register(report)
main()
"""


def measure(folder: Path, layers: int, width: int, mode: str) -> tuple[float, int, int]:
    """CPU seconds after the imports, the peak of resident memory, and the weights' bytes."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        model = Path(name) / "model.onnx"
        Transformer(model, layers, width)
        options = ["--ranks", "2", "--mode", mode, "--no-check", "--no-engines"]
        command = [sys.executable, "-c", _MEASURED, str(model), "--out", f"{name}/out", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        seconds, peak = result.stdout.split()[-2:]
        return float(seconds), int(peak), model.with_suffix(".data").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--gigabytes", type=float, default=6, help="0 skips the large model")
    given, is_met = parser.parse_args(), True
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for mode in ("tensor", "sequence"):
        few, many = (measure(given.folder, layers, 256, mode)[0] for layers in (24, 240))
        is_met &= many <= MOST_TIME_RATIO * few
        print(f"{mode}: 24 layers {few:.1f} s, 240 layers {many:.1f} s: {many / few:.1f} times")
    if given.gigabytes:
        width = 4096
        layers = math.ceil((given.gigabytes * 1e9 / 4 - VOCABULARY * width) / (12 * width**2))
        seconds, peak, size = measure(given.folder, max(layers, 1), width, "tensor")
        is_met &= peak < MOST_MEMORY
        print(f"{size / 1e9:.1f} GB of weights: {peak / 1e9:.2f} GB of memory, {seconds:.0f} s")
    sys.exit(None if is_met else "a limit was exceeded")


if __name__ == "__main__":
    main()
