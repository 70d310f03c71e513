"""`mdtrt.onnx`: every plugin through the Evaluator, and its errors."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import mdtrt
from mdtrt._cuda import has_gpu
from mdtrt._tensorrt import import_tensorrt
from mdtrt.onnx import Evaluator, make_node
from mdtrt.onnx._files import load
from mdtrt.onnx._nodes import make_plugin
from support import make_model, on_threads

X = np.arange(16).reshape(2, 2, 4)  # Each rank's input.
ZEROS = np.zeros((2, 4))
ONES = {"x": np.ones(3, np.float32)}
COLLECTIVES = {
    "AllReduce": ({"reduce_op": "sum"}, [X[0] + X[1]] * 2),
    "AllGather": ({"group": [1, 0]}, [np.vstack(X[::-1])] * 2),
    "ReduceScatter": ({"reduce_op": "max", "axis": -1}, np.hsplit(X[1], 2)),
    "AllToAll": ({}, X.swapaxes(0, 1)),
    "Broadcast": ({"root": 1}, [X[1]] * 2),
    "ReduceToRoot": ({"reduce_op": "min"}, [X[0], ZEROS]),
    "GatherToRoot": ({"axis": 1}, [np.hstack(X), np.hstack([ZEROS, ZEROS])]),
    "ScatterFromRoot": ({"group": [1, 0]}, np.vsplit(X[1], 2)[::-1]),
}


def evaluate(operation, feeds, outputs=("y",), **fields):
    """Runs one node on a rank for each of `feeds`."""

    def work(rank):
        common = {"name": "layer", "world_size": len(feeds), "rank": rank}
        node = make_node(operation, list(feeds[rank]), outputs, **common, **fields)
        return Evaluator(make_model([node], feeds[rank], outputs)).run(feeds[rank])

    return on_threads(len(feeds), work)


def lone_sum(source="x", result="y"):
    return make_node("AllReduce", [source], [result], name="sum", world_size=1, reduce_op="sum")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
@pytest.mark.parametrize("operation", COLLECTIVES)
def test_collectives(operation, dtype):
    fields, expected = COLLECTIVES[operation]
    feeds = [{"x": np.asfortranarray(x.astype(dtype))} for x in X]
    for (result,), wanted in zip(evaluate(operation, feeds, **fields), expected, strict=True):
        np.testing.assert_array_equal(result, wanted.astype(dtype), strict=True)


@pytest.mark.parametrize("quant", ["fp8", "nvfp4"])
def test_quantised_outputs_come_back_as_ml_dtypes(quant):
    # The norm of a row of ones is its weight, here of values that FP4 holds exactly.
    weight = np.resize(np.float32([6, -0.5, 1.5, 0, -4]), 32)
    half = np.full((3, 32), 0.5, np.float32)
    feeds = {"x": half, "residual": half, "weight": weight, "scale": np.float32([1])}
    outputs = ["y", "sum", "scales"][: 3 if quant == "nvfp4" else 2]
    [[y, residual, *scales]] = evaluate(
        "AllReduceRmsNorm", [feeds], outputs, epsilon=0.0, quant=quant
    )
    assert y.dtype == (ml_dtypes.float8_e4m3fn if quant == "fp8" else ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(y.astype(np.float32), np.tile(weight, (3, 1)))
    np.testing.assert_array_equal(residual, 2 * half)
    for scale in scales:
        np.testing.assert_array_equal(scale, np.ones((3, 2), ml_dtypes.float8_e4m3fn), strict=True)


def test_a_collective_that_one_rank_does_not_read_still_runs():
    def work(rank):
        node = make_node("Broadcast", ["x"], ["y"], name="layer", world_size=2, rank=rank)
        feeds = {"x": np.float32([5 - rank])}
        return Evaluator(make_model([node], feeds, ["y" if rank else "x"])).run(feeds)

    assert on_threads(2, work) == [[5], [5]]


@pytest.mark.parametrize(
    ("operation", "fields"),
    [(operation, fields) for operation, (fields, _) in COLLECTIVES.items()]
    + [("AllReduceRmsNorm", {"epsilon": 1e-5})],
)
def test_make_node_writes_every_field_with_the_librarys_default(operation, fields):
    node = make_node(operation, ["x"], ["y"], name="layer", world_size=2, **fields)
    written = {
        a.name: helper.get_attribute_value(a) for a in node.attribute if "plugin" not in a.name
    }
    written = {k: v.decode() if isinstance(v, bytes) else v for k, v in written.items()}
    plugin = mdtrt.Plugin(operation, {"world_size": 2} | fields, "layer")
    assert mdtrt.Plugin(operation, written, "layer").state == plugin.state
    with pytest.raises(mdtrt.Error) as caught:
        make_node(operation, ["x"], ["y"], name="layer", world_size=2, misspelt=1)
    all_fields = str(caught.value).split("use only ")[1].split(", ")
    assert {a.name for a in node.attribute} == {*all_fields, "plugin_namespace", "plugin_version"}


def test_an_unnamed_node_gets_the_name_that_tensorrt_gives_it():
    mdtrt.load()
    trt = import_tensorrt()
    node = helper.make_node(
        "AllReduce", ["x"], ["y"], plugin_namespace="mdtrt", world_size=1, reduce_op="sum"
    )
    model = make_model([node], ONES, [])
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3]))
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    assert make_plugin(load(model).graph[0]).state in bytes(engine)
    np.testing.assert_array_equal(Evaluator(model).run(ONES)[0], ONES["x"])


def test_external_weights_are_read_from_a_path_and_refused_in_a_proto(tmp_path):
    weight = onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "w")
    model = make_model([lone_sum("w")], {}, ["y"], [weight])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert Evaluator(tmp_path / "m.onnx").run({})[0].tolist() == [1, 2, 3]
    with pytest.raises(mdtrt.Error, match="pass its path"):
        Evaluator(onnx.load(tmp_path / "m.onnx", load_external_data=False))


def test_stock_operators_sum_bf16_in_fp32():
    feeds = {"x": np.ones(4096, ml_dtypes.bfloat16)}
    model = make_model([helper.make_node("ReduceMean", ["x"], ["y"])], feeds, ["y"])
    np.testing.assert_array_equal(Evaluator(model).run(feeds)[0], feeds["x"][:1], strict=True)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "no value was given for the input x"),
        (ONES | {"z": ONES["x"]}, "no input z"),
        ({"x": [1.0, 1.0, 1.0]}, "must be a NumPy array"),
        ({"x": np.ones(3)}, "must be float32, not float64"),
        ({"x": np.ones(4, np.float32)}, r"shape \[3\], not \[4\]"),
    ],
)
def test_bad_feeds_are_named(feeds, message):
    with pytest.raises(mdtrt.Error, match=message):
        Evaluator(make_model([lone_sum()], ONES, ["y"])).run(feeds)


def test_bad_models_and_devices_are_named(tmp_path):
    model = make_model([lone_sum()], ONES, ["y"])
    with pytest.raises(mdtrt.Error, match="cannot read the ONNX model"):
        Evaluator(tmp_path / "absent.onnx")
    with pytest.raises(mdtrt.Error, match="'cpu' or 'cuda'"):
        Evaluator(model, "gpu")
    with mdtrt.World(memory="gpu"), pytest.raises(mdtrt.Error, match="memory='host'"):
        Evaluator(model)


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_cuda_without_a_gpu_says_so():
    with pytest.raises(mdtrt.Error, match="no usable GPU"):
        Evaluator(make_model([lone_sum()], ONES, ["y"]), "cuda")
