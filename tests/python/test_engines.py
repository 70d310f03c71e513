"""Send and Recv in ONNX, and the real builder on LayerNorm, `concat_axis`, bool and uint8."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mdtrt
from mdtrt._dtypes import NUMPY_TYPES
from mdtrt._files import command_path
from mdtrt.onnx import Evaluator, make_node, rewrite
from mdtrt.onnx._files import load
from mdtrt.onnx._types import tensor_types
from support import build_engine, make_model, on_threads, run

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def quiet(models):
    return rewrite(models, report=lambda _: None)


def with_dynamic_rows(model):
    for x in model.graph.input:
        if len(dims := x.type.tensor_type.shape.dim) > 1:
            dims[0].dim_param = "n"
    return model


def listing(models, folder, status=0):
    plans = []
    for rank, model in enumerate(models):
        elements = {value.name: it.element for value, it in tensor_types(load(model)).items()}
        for y in model.graph.output:  # The parser needs their types.
            y.type.tensor_type.elem_type = elements[y.name]
        onnx.save(model, path := folder / f"rank{rank}.onnx")
        plans.append(build_engine(path))
    result = run(command_path(), "inspect", *plans, status=status)
    return result.stdout + result.stderr


def pipeline(shape, dtype="fp32", name="second"):
    """Three stages. The last has no input at all if `shape` is fixed."""
    one, two = {"world_size": 3, "group": [0, 1]}, {"world_size": 3, "group": [1, 2]}
    due, like = {"dtype": "fp32", "shape": shape}, ["x"] * (min(shape, default=0) < 0)
    x = X if shape else np.float32(5)
    middle = [
        make_node("Recv", like, ["a"], name="first", **one, **due),
        helper.make_node("Add", ["a", "a"], ["b"]),
        make_node("Send", ["b"], ["sent"], name="second", **two),
    ]
    last = [make_node("Recv", like, ["y"], name=name, **two, **due | {"dtype": dtype})]
    models = [
        make_model([make_node("Send", ["x"], ["sent"], name="first", **one)], {"x": x}, []),
        make_model(middle, dict.fromkeys(like, x), []),
        make_model(last, dict.fromkeys(like, x), ["y"]),
    ]
    return list(map(with_dynamic_rows, models)) if like else models


@pytest.mark.parametrize(("shape", "x"), [([3, 4], X), ([-1, 4], X[:2]), ([], np.float32(5))])
def test_a_pipeline_is_chained_runs_and_builds(shape, x, tmp_path):
    models = quiet(pipeline(shape))
    assert quiet(models) == models
    assert [[y.name for y in it.graph.output] for it in models] == [["mdtrt_token"]] * 2 + [["y"]]
    assert models[1].graph.node[2].input == ["b", models[1].graph.node[0].output[1]]

    def stage(rank):
        return Evaluator(models[rank]).run({it.name: x for it in models[rank].graph.input})[0]

    np.testing.assert_array_equal(on_threads(3, stage)[2], 2 * x, strict=True)
    text = listing(models, tmp_path)
    assert text.count("Send") == text.count("Recv") == 2, text


def test_ends_that_do_not_pair_are_refused(tmp_path):
    assert "another" in listing(quiet(pipeline([3, 4], name="another")), tmp_path, status=1)
    models = quiet(pipeline([3, 4], dtype="fp16"))
    with pytest.raises(mdtrt.Error, match="fp16"):
        on_threads(3, lambda rank: Evaluator(models[rank]).run({} if rank else {"x": X}))


def test_what_follows_a_recv_is_fused_by_its_inferred_shape():
    nodes = [
        make_node("Recv", ["x"], ["r"], name="in", world_size=2, dtype="fp32", shape=[-1, 4]),
        make_node("AllReduce", ["x"], ["s"], name="sum", world_size=2, reduce_op="sum"),
        helper.make_node("Add", ["s", "r"], ["t"]),
        helper.make_node("LayerNormalization", ["t", "w"], ["y"]),
    ]
    model = with_dynamic_rows(make_model(nodes, {"x": X, "w": X[0]}, ["y"]))
    result = rewrite(model, rank=1, report=lambda _: None)
    assert [node.op_type for node in result.graph.node] == ["Recv", "AllReduceLayerNorm"]


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8])
def test_masks_and_bytes_keep_every_value(dtype, tmp_path):
    x, kind = np.arange(256).reshape(2, 128).astype(dtype), np.dtype(dtype).name

    def model(rank):
        gather = make_node("AllGather", ["x"], ["y"], name="all", world_size=2, rank=rank)
        pair = {"name": "pair", "world_size": 2, "rank": rank}
        if rank == 0:
            return make_model([gather, make_node("Send", ["y"], ["z"], **pair)], {"x": x}, [])
        recv = make_node("Recv", [], ["z"], **pair, dtype=kind, shape=[4, 128])
        return make_model([gather, recv], {"x": x}, ["z"])

    written = [model(0), model(1)]
    for models in (written, quiet(written)):
        results = on_threads(2, lambda rank, models=models: Evaluator(models[rank]).run({"x": x}))
        np.testing.assert_array_equal(results[1][0], np.concatenate([x, x]), strict=True)
    assert quiet(models) == models
    assert "fit together" in listing(models, tmp_path)


def test_the_builder_takes_each_norm_exchange_and_type(tmp_path):
    feeds = {"scale": np.float32([0.5]), "wide": np.ones((3, 1, 32), np.float32)}
    nodes, outputs = [], []

    def add(operation, inputs, count=1, **fields):
        names = [f"y{len(nodes)}_{index}" for index in range(count)]
        nodes.append(make_node(operation, inputs, names, name=names[0], world_size=2, **fields))
        outputs.extend(names)
        return names

    for kind in ("fp32", "fp16", "bf16", "bool", "uint8"):
        feeds |= {kind: np.ones((3, 4, 32), NUMPY_TYPES[kind])}
        add("AllToAll", [kind], axis=2, concat_axis=0)
        add("Recv", [kind], root=1, dtype=kind, shape=[-1, 5])
        add("Send", [kind])
    for operation in ("AllGather", "Broadcast", "GatherToRoot", "ScatterFromRoot"):
        for kind in ("bool", "uint8"):
            add(operation, [kind], **{} if operation == "Broadcast" else {"axis": 1})
    flags = {"epsilon": 1e-5, "has_bias": 1, "has_gate": 1}
    for x in ("fp32", "fp16", "bf16"):
        feeds[row := f"{x}_row"] = feeds[x][0, 0]
        add("AllReduceRmsNorm", [x, x, row, row, "wide"], 2, **flags)
        add("AllReduceLayerNorm", [x, x, "wide", "wide", row, row], 2, has_shift=1, **flags)
    inputs = ["fp16", "fp16", "wide", "wide", "fp16_row", "wide", "scale"]
    q, _ = add("AllReduceLayerNorm", inputs, 2, has_shift=1, quant="fp8", **flags)
    nodes.append(helper.make_node("DequantizeLinear", [q, "half"], ["dequantized"]))
    outputs[outputs.index(q)] = "dequantized"
    half = helper.make_tensor("half", TensorProto.FLOAT, [], [0.5])
    model = with_dynamic_rows(make_model(nodes, feeds, outputs, [half]))
    text = listing([rewrite(model, rank=0, report=lambda _: None)], tmp_path)
    for part, count in [("AllReduceLayerNorm", 4), ("has_gate=1", 7), ("concat_axis=0", 5)]:
        assert text.count(part) == count, text
    assert text.count("Send") == text.count("Recv") == 5, text
