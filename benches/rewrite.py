"""Shows that rewriting takes linear time and little memory: python benches/rewrite.py

It prints the CPU time for 1,000 and 10,000 collectives in several kinds of model, and fails if
ten times the collectives take over twelve times as long. It writes 6 GiB of temporary files.
"""

import gc
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mdtrt.onnx import rewrite

SMALL, LARGE, LIMIT, REPEATS = 1_000, 10_000, 12, 2


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.outputs: list[str] = []
        self._count = 0

    def op(self, op_type: str, *inputs: str, **options: object) -> str:
        self._count += 1
        node = helper.make_node(op_type, inputs, [f"t{self._count}"])
        node.attribute.extend(helper.make_attribute(*option) for option in options.items())
        self.nodes.append(node)
        return f"t{self._count}"

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
        return name

    def sum(self, x: str) -> str:
        options = {"collective_operation": "all_reduce", "reduce_op": "sum", "nb_rank": 2}
        return self.op("DistCollective", x, **options)


def block(graph: Graph, x: str) -> str:
    """A GEMM, a sum, a bias, the residual, and a norm that is spelled out."""
    op = graph.op
    r = op("Add", op("Add", graph.sum(op("MatMul", x, graph.weight(8, 8))), graph.weight(8)), x)
    root = op("Sqrt", op("Add", op("ReduceMean", op("Mul", r, r), axes=[-1]), "epsilon"))
    return op("Mul", op("Div", r, root), graph.weight(8))


def unread(graph: Graph, x: str) -> str:
    graph.sum(x)
    return x


def returned(graph: Graph, x: str) -> str:
    graph.outputs.append(y := block(graph, x))
    return y


def branch(graph: Graph, x: str) -> str:
    def body(result: str) -> onnx.GraphProto:
        return helper.make_graph([graph.nodes.pop()], "body", [], [describe(result)])

    then, otherwise = body(graph.sum(x)), body(graph.op("Neg", x))
    return graph.op("If", "condition", then_branch=then, else_branch=otherwise)


def describe(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", 8])


def make_model(layer: Callable[[Graph, str], str], count: int) -> onnx.ModelProto:
    graph, x = Graph(), "x"
    for _ in range(count):
        x = layer(graph, x)
    inputs = [describe("x"), helper.make_tensor_value_info("condition", TensorProto.BOOL, [])]
    outputs = list(map(describe, [*graph.outputs, graph.op("Identity", x)]))
    weights = [*graph.weights, numpy_helper.from_array(np.array(1e-6, np.float32), "epsilon")]
    return helper.make_model(
        helper.make_graph(graph.nodes, "bench", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", 17)],
    )


def seconds(model: onnx.ModelProto) -> float:
    gc.collect()
    start = time.process_time()
    rewrite(model, rank=0, fuse_gemms=True, report=len)
    return time.process_time() - start


def peak_megabytes() -> int:
    """Of the command, on a model with 24 external weights of 256 MiB."""
    model, size = make_model(block, 1), 2**28
    for index in range(24):
        place = {"location": "weights", "offset": str(index * size), "length": str(size)}
        model.graph.initializer.add(
            name=f"large{index}",
            data_type=TensorProto.UINT8,
            dims=[size],
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": value} for key, value in place.items()],
        )
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "weights").open("wb") as file:
            file.truncate(24 * size)
        onnx.save(model, Path(folder, "in0.onnx"))
        onnx.save(make_model(block, 1), Path(folder, "in1.onnx"))
        command = [sys.executable, "-m", "mdtrt.onnx", "in{rank}.onnx", "out{rank}.onnx"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024


def main() -> int:
    print(f"Peak memory for 6 GiB of weights: {peak_megabytes()} MiB")
    kinds = {"fused": block, "each an output": returned, "unread": unread, "each in an If": branch}
    print(f"{'collectives':<16}{SMALL:>10,}{LARGE:>10,}{'ratio':>8}")
    ratios = []
    for name, layer in kinds.items():
        model = make_model(layer, SMALL)
        before = [seconds(model) for _ in range(REPEATS)]
        large = seconds(make_model(layer, LARGE))
        small = np.mean([*before, *(seconds(model) for _ in range(REPEATS))])
        ratios.append(large / small)
        print(f"{name:<16}{small:>8.2f} s{large:>8.2f} s{ratios[-1]:>8.1f}", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
