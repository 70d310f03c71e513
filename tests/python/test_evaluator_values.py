"""The Evaluator gives onnxruntime's values, and runs the types that onnxruntime lacks."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import mdtrt
from mdtrt.onnx import Evaluator, make_node
from support import make_model, on_threads

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
APPEND = "p = SequenceInsert(q, s)  y = ConcatFromSequence<axis=0>(p)"
LONE_SUM = 'mdtrt.AllReduce<world_size=1, reduce_op="sum">'


def parse(opset, body, inputs="float[n,4] x", functions=""):
    opsets = f'"": {opset}, "mdtrt": 1, "com.microsoft": 1, "local": 1'
    text = f"<ir_version: 9, opset_import: [{opsets}]> g ({inputs}) => (y) {{{body}}} {functions}"
    return onnx.parser.parse_model(text)


def in_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


# SUM is a collective for us and an Identity for onnxruntime, so values cross between sessions.
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "s = SUM(x)  y = ReduceSum<axes=[-1]>(s)"),
        (11, "u = Unsqueeze<axes=[0]>(x)  s = SUM(u)  y = Softmax(s)"),
        (13, "s = SUM(x)  y = ReduceMean<axes=[0], keepdims=0>(s)"),
        (17, "m = ReduceMean<keepdims=0>(x)  s = SUM(m)  y = Mul(x, s)"),
        (17, "s = SUM(x)  y = com.microsoft.FastGelu(s)"),
        (17, "s = local.F(x)  y = local.F(s)"),
        (17, "q = SplitToSequence(x)  s = SUM(x) " + APPEND),
        (17, "q = SequenceEmpty()  s = SUM(x) " + APPEND),
        (17, "o = Optional(x)  s = SUM(x)  g = OptionalGetElement(o)  y = Add(g, s)"),
        (17, "t = Cast<to=8>(x)  s = SUM(x)  f = Cast<to=1>(t)  y = Add(f, s)"),
        (17, "h = Cast<to=16>(x)  s = SUM(h)  y = Cast<to=1>(s)"),
        (19, "h = Cast<to=17>(x)  s = SUM(x)  f = Cast<to=1>(h)  y = Add(f, s)"),
        (17, """q = SplitToSequence(x)  p = SequenceMap<body = b (float[1,4] u) => (float[1,4] v)
                { w = SUM(u)  v = Neg(w) }>(q)  y = ConcatFromSequence<axis=1>(p)"""),
        (17, """zero = Constant<value = int64 {0}>()  y = Loop(zero, "") <body = b (int64 i, bool c)
                => (bool d, float[3,4] v) { d = Identity(c)  v = SUM(x) }>"""),
        (17, """on = Constant<value = bool {1}>()  two = Constant<value = int64 {2}>()
                z, y = Loop("", on, x) <body = b (int64 i, bool c, float[3,4] u)
                => (bool d, float[3,4] v, float[3,4] w)
                { d = Less(i, two)  w = SUM(u)  v = Exp(w) }>"""),
    ],
)  # fmt: skip
def test_values_are_onnxruntimes(opset, body):
    function = f'<domain: "local", opset_import: ["": {opset}, "mdtrt": 1]> F (a) => (b) '
    function += "{ c = SUM(a)  b = Sin(c) }"
    ours, theirs = (
        parse(opset, body.replace("SUM", op), "float[3,4] x", function.replace("SUM", op))
        for op in (LONE_SUM, "Identity")
    )
    evaluator = Evaluator(ours)
    for feeds in ({"x": X}, {"x": X[::-1] / 3}):
        np.testing.assert_array_equal(
            evaluator.run(feeds), in_onnxruntime(theirs, feeds), strict=True
        )


def test_a_function_may_have_an_older_opset_than_the_model():
    function = '<domain: "local", opset_import: ["": 17]> F (a) => (b) { b = Sin(a) }'
    model = parse(18, "y = local.F(x)", functions=function)
    np.testing.assert_array_equal(Evaluator(model).run({"x": X}), in_onnxruntime(model, {"x": X}))


def test_the_published_minilm_gives_onnxruntimes_bits():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.int64([[101, 7592, 2088, 102, 0], [101, 2023, 2003, 2009, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    expected = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_array_equal(Evaluator(path).run(feeds), expected, strict=True)


def test_collectives_run_in_the_models_order_unless_a_chain_says_otherwise():
    def work(rank):
        common = {"world_size": 2, "rank": rank, "reduce_op": "sum"}
        first = make_node("AllReduce", ["x"], ["a", "t"], name="A", has_token=1, **common)
        inputs = ["z", "t"][: 1 + rank]
        second = make_node("AllReduce", inputs, ["b"], name="B", has_after=rank, **common)
        feeds = {"x": X, "z": X * X}
        nodes = [second, first] if rank else [first, second]
        return Evaluator(make_model(nodes, feeds, "ab")).run(feeds)

    np.testing.assert_array_equal(on_threads(2, work), [[2 * X, 2 * X * X]] * 2)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.int4, np.int8]
)
@pytest.mark.parametrize("scale", [np.float32(0.5), ml_dtypes.bfloat16(0.5)])
def test_quantised_weights(tmp_path, dtype, scale, external):
    weight = np.resize(np.float32([6, -1, 3, 0, -4]), (301, 301))
    model = parse(23, "w = DequantizeLinear(q, s)  y = MatMul(x, w)", "x")
    model.graph.input[0].CopyFrom(
        make_model([], {"x": np.ones((1, 301), scale.dtype)}, []).graph.input[0]
    )
    tensors = {"q": weight.astype(dtype), "s": np.asarray(scale)}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in tensors.items())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    (y,) = Evaluator(tmp_path / "m.onnx").run({"x": np.ones((1, 301), scale.dtype)})
    np.testing.assert_array_equal(y, (weight.sum(0)[None] / 2).astype(scale.dtype), strict=True)


@pytest.mark.parametrize("opset", [20, onnx.defs.onnx_opset_version()])
def test_bf16_is_computed_in_fp32_and_rounded_once_also_in_a_branch(opset):
    body = """y = If(c) <then_branch = t () => (p) { u = Transpose(x)  p = MatMul(x, u) },
                         else_branch = e () => (q) { q = Identity(x) }>"""
    x = np.resize(X, (2, 4097)).astype(ml_dtypes.bfloat16)
    (y,) = Evaluator(parse(opset, body, "bfloat16[2,k] x, bool c")).run({"x": x, "c": np.True_})
    wide = x.astype(np.float64)
    np.testing.assert_array_equal(y, (wide @ wide.T).astype(x.dtype), strict=True)


def test_a_node_that_fails_is_named_and_later_runs_are_not_affected():
    evaluator = Evaluator(parse(17, "u = Neg(x)  [pick] y = Gather(u, i)", "float[n,4] x, int64 i"))
    with pytest.raises(mdtrt.Error, match=r"cannot run the Gather pick: .*out of data bounds"):
        evaluator.run({"x": X, "i": np.int64(3)})
    np.testing.assert_array_equal(evaluator.run({"x": X, "i": np.int64(2)}), [-X[2]])
    with pytest.raises(mdtrt.Error, match="cannot run the Unheard node_of_y"):
        Evaluator(parse(17, "y = Unheard(x)")).run({"x": X})


def test_a_weight_may_be_replaced_for_one_run_and_an_output_is_the_callers_own():
    inputs = {"w": X}
    node = helper.make_node("Neg", ["w"], ["y"])
    evaluator = Evaluator(make_model([node], inputs, "yw", [numpy_helper.from_array(X, "w")]))
    np.testing.assert_array_equal(evaluator.run({"w": 2 * X}), [-2 * X, 2 * X])
    evaluator.run({})[1][:] = 0
    np.testing.assert_array_equal(evaluator.run({}), [-X, X])
