"""The chain of tokens: the real builder keeps its order, and it changes no value."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import mdtrt
from mdtrt._tensorrt import import_tensorrt
from mdtrt.onnx import Evaluator, make_node
from support import make_model, on_threads
from test_rewrite import CONSTANTS, FEEDS, SUM, fields, parse, rewritten


def schedule(model):
    """Our layers as the builder orders them, when it may use auxiliary streams."""
    mdtrt.load()
    trt, lines = import_tensorrt(), []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            lines.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    assert parser.parse(model.SerializeToString()), parser.get_error(0)
    config.profiling_verbosity, config.max_aux_streams = trt.ProfilingVerbosity.DETAILED, 4
    assert builder.build_serialized_network(network, config), lines[-5:]
    layers = re.findall(r"^Name: (.*), LayerType: custom_layer", "\n".join(lines), re.MULTILINE)
    return re.findall(r"\b([ABC])_myl", " ".join(layers))


def two_collectives(rank, last):
    """A and B are independent. `last` reads them, which is what the builder orders them by."""
    common = {"world_size": 2, "rank": rank, "reduce_op": "sum"}
    nodes = [
        make_node("AllReduce", ["x"], ["a"], name="A", **common),
        make_node("AllReduce", ["res"], ["b"], name="B", **common),
        onnx.helper.make_node("Sub", last, ["y"]),
    ]
    model = make_model(nodes, FEEDS, [])
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", 1, [3, 8]))
    return model


def test_the_builder_orders_two_ranks_differently_until_they_are_chained():
    models = [two_collectives(0, "ab"), two_collectives(1, "ba")]
    assert sorted(map(schedule, models)) == [["A", "B"], ["B", "A"]]
    for model in rewritten(models)[0]:
        assert schedule(model) == ["A", "B"]
        assert [value.name for value in model.graph.output] == ["y"]


@pytest.mark.parametrize(("last", "kept", "outputs"), [("bb", "B", 1), ("aa", "A", 2)])
def test_the_builder_drops_an_unread_collective_until_it_is_chained(last, kept, outputs):
    model = two_collectives(0, last)
    model.graph.node[2].op_type = "Mul"
    assert schedule(model) == [kept]
    chained, _ = rewritten(model)
    assert (schedule(chained), len(chained.graph.output)) == (["A", "B"], outputs)


def branches(then, otherwise="q = Neg(x)"):
    return f"""If(c) <then_branch = t () => (float[3,8] p) {{ {then} }},
                      else_branch = e () => (float[3,8] q) {{ {otherwise} }}> """


def loop(body):
    return f"""Loop(three, yes, x) <body = l (int64 i, bool go, float[3,8] v) =>
        (bool on, float[3,8] next, float[3,8] row)
        {{ on = Identity(go)  row = Neg(v)  {body} }}> """


def scan(body):
    return f"""Scan(w, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = s (float[8] v, float[8] u) => (float[8] next, float[8] row)
        {{ row = Mul(v, u)  {body} }}> """


A, B, C = (f"[{name}] {{}} = {SUM}({{}}) ".format for name in "ABC")
THREE = "three = Constant<value = int64 {3}>()  yes = Constant<value = bool {1}>() "
# The body, and whether it needs a token as an output.
PROGRAMS = {
    "only its shape is read": (A("a", "x") + "s = Shape(a)  y = Reshape(res, s)", True),
    "only its type is read": (A("a", "x") + "y = CastLike(res, a)", True),
    "read in one branch": (A("a", "x") + "y = " + branches("p = Neg(a)"), True),
    "read in both": (A("a", "x") + "y = " + branches("p = Neg(a)", "q = Abs(a)"), False),
    "in a branch": ("y = " + branches(A("p", "x")), False),
    "unread in a branch": ("y = " + branches(A("p", "x") + B("unread", "res")), True),
    "in an unread If": ("z = " + branches(A("p", "x")) + "y = Neg(x)", True),
    "unread before an If": (A("a", "res") + "y = " + branches(B("p", "x")), True),
    "around an If": (A("a", "x") + "z = " + branches(B("p", "res")) + C("y", "z"), False),
    "in a loop": (
        THREE + "z, rows = " + loop(A("next", "v")) + "y = ReduceSum<keepdims=0>(rows, first)",
        True,
    ),
    "loop-invariant": (THREE + "y, rows = " + loop(A("a", "res") + "next = Add(v, a)"), False),
    "around a loop": (
        THREE + A("a", "x") + "z, rows = " + loop("next = " + branches(B("p", "v")))
        + "m = ReduceMax<keepdims=0>(rows, first)  k = Add(m, z) " + C("y", "k"),
        False,
    ),
    "in a scan": (
        "z, rows = " + scan(A("a", "u") + "next = Add(v, a)") + "k = Transpose(rows) "
        + B("y", "k"),
        False,
    ),
}  # fmt: skip


def program(name):
    return parse(PROGRAMS[name][0], "float[3,8] x, float[3,8] res, bool c", "float[3,8] y")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_chain_changes_no_value_and_a_second_rewrite_changes_nothing(name):
    models, _ = rewritten([program(name)] * 2)
    onnx.checker.check_model(models[0])
    assert [it.name for it in models[0].graph.output[1:]] == ["mdtrt_token"] * PROGRAMS[name][1]
    assert rewritten(models)[0] == models

    # Both ranks have the same data, so each sum doubles its input.
    alone = re.sub(re.escape(SUM) + r"\((\w+)\)", r"Add(\1, \1)", PROGRAMS[name][0])
    whole = parse(alone, "float[3,8] x, float[3,8] res, bool c", "float[3,8] y")
    session = onnxruntime.InferenceSession(whole.SerializeToString())
    cases = [FEEDS | {"c": np.array(c)} for c in (True, False)]
    for outputs in on_threads(2, lambda rank: list(map(Evaluator(models[rank]).run, cases))):
        for feeds, (y, *_) in zip(cases, outputs, strict=True):
            np.testing.assert_allclose(y, session.run(None, feeds)[0], rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("unread in a branch", "AB"),
        ("around an If", "ABC"),
        ("in a loop", "A"),
        ("around a loop", "ABC"),
        ("in a scan", "AB"),
    ],
)
def test_the_builder_keeps_the_order_through_branches_and_loops(name, order):
    assert schedule(rewritten(program(name), rank=0)[0]) == list(order)


def test_a_chained_model_can_still_be_fused():
    model = parse(f"p = MatMul(x, m8)  s = {SUM}(p)  q = MatMul(res, m8)  y = {SUM}(q)")
    models, _ = rewritten(rewritten([model, model])[0], fuse_gemms=True)
    first, second = (node for node in models[0].graph.node if node.op_type == "GemmAllReduce")
    assert second.input[2] == first.output[1]
    for (y,) in on_threads(2, lambda rank: Evaluator(models[rank]).run(FEEDS)):
        np.testing.assert_allclose(y, 2 * FEEDS["res"] @ CONSTANTS["m8"], rtol=1e-5, atol=1e-6)


def test_a_chain_made_by_hand_is_completed_and_its_outputs_stay():
    common = {"world_size": 2, "reduce_op": "sum"}
    nodes = [
        make_node("AllReduce", ["x", "t"], ["b"], name="B", has_after=1, **common),
        make_node("AllReduce", ["x"], ["a", "t"], name="A", has_token=1, **common),
        make_node("AllReduce", ["x"], ["c"], name="C", **common),
    ]
    result, _ = rewritten(make_model(nodes, FEEDS, ["t", "c"]))
    a, b, c = result.graph.node
    assert (a.name, b.input[1], c.input[1]) == ("A", a.output[1], b.output[1])
    assert [fields(node)["has_token"] for node in (a, b, c)] == [1, 1, 0]
    assert [value.name for value in result.graph.output] == ["t", "c"]
