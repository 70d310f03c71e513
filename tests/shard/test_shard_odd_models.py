"""Models that could mislead the sharder, and those that it must refuse."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import mdtrt
import mdtrt.onnx
from drawing import Drawing
from sharded import (
    assert_matches,
    collectives,
    run_ranks,
    split_and_compare,
)
from small_models import start


@pytest.mark.parametrize("mode", ["tensor", "sequence"])
def test_a_split_whose_sizes_are_an_input(mode):
    g, x = start()
    sizes = g.input("sizes", [2], np.array([10, 38]))
    pieces = g.Split(g.linear(g.attention(x, 24, 4, 6), 24, 48), sizes, axis=2, outputs=2)
    split_and_compare(g.model(*map(g.Relu, pieces)), g.feeds, 2, mode)


def test_a_dynamic_length_that_turns_out_to_be_1_is_broadcast():
    g, x = start()
    shift = g.input("shift", ["batch", "rows", 24], batch=2, rows=1)
    model = g.model(g.attention(g.Add(shift, x), 24, 4, 6))
    models = split_and_compare(model, g.feeds, 2, "sequence")
    assert_matches(models, model, {"x": g.feeds["shift"], "shift": g.feeds["x"]})


def test_layers_are_split_before_and_after_a_loop_and_a_branch():
    g, x = start()
    info, node = onnx.helper.make_tensor_value_info, onnx.helper.make_node
    step, shape = g.mlp(x, 24, 48), ["batch", "tokens", 24]
    ends = [info("i", TensorProto.INT64, []), info("go", TensorProto.BOOL, [])]
    ends += [info("more", TensorProto.BOOL, []), *(info(n, TensorProto.FLOAT, shape) for n in "ab")]
    nodes = [node("Identity", ["go"], ["more"]), node("Add", ["a", step], ["b"])]
    body = onnx.helper.make_graph(nodes, "body", [*ends[:2], ends[3]], [ends[2], ends[4]])
    looped = g.Loop(3, True, x, body=body)
    branches = {
        name: onnx.helper.make_graph(
            [node(operator, [looped], [name])], name, [], [info(name, TensorProto.FLOAT, None)]
        )
        for name, operator in (("then_branch", "Flatten"), ("else_branch", "Identity"))
    }
    chosen = g.If(g.Equal(g.Gather(g.Shape(x), 2), 1), **branches)
    assert collectives(split_and_compare(g.model(g.mlp(chosen, 24, 48)), g.feeds, 2)[0])["sum"] == 2


def test_all_ranks_draw_the_same_random_numbers():
    g, x = start()
    noisy = g.Add(x, g.RandomNormalLike(x))
    first, second = run_ranks(mdtrt.onnx.shard(g.model(noisy, g.mlp(noisy, 24, 48)), 2), g.feeds)
    np.testing.assert_array_equal(first[0], second[0])


def test_stale_shapes_in_the_file_are_ignored():
    g = Drawing()
    model = g.model(g.attention(g.input("x", [1, 5, 24]), 24, 4, 6))
    stale = onnx.shape_inference.infer_shapes(model)
    stale.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "tokens (any)"
    stale.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.input[0].CopyFrom(stale.graph.input[0])
    assert_matches(mdtrt.onnx.shard(stale, 2, "sequence"), model, {"x": g.normal(1, 9, 24)})


def test_the_ranks_have_the_originals_inputs_and_outputs_and_one_stamp():
    g, x = start()
    g.input("unused", [3])
    model = onnx.shape_inference.infer_shapes(g.model(g.mlp(x, 24, 48)))
    model.graph.output.append(model.graph.input[0])
    before = model.SerializeToString()
    models = split_and_compare(model, g.feeds, 2)
    assert model.SerializeToString() == before
    assert all(
        (x.graph.input, x.graph.output) == (model.graph.input, model.graph.output) for x in models
    )

    def field(model, name):
        (node,) = (node for node in model.graph.node if node.domain == "mdtrt")
        return onnx.helper.get_node_attr_value(node, name)

    assert [field(x, "rank") for x in models] == [0, 1]
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(g.matrix(24, 48), "w0"))
    retrained = mdtrt.onnx.shard(model, 2)
    assert field(models[0], "model") == field(models[1], "model") != field(retrained[1], "model")


def refused(name):
    g, x = start(10 if name == "opset" else 18)
    if name == "no weights":
        return g.model(g.Relu(x)), {}
    if name == "recurrent":
        return g.model(g.RNN(x, g.normal(1, 8, 24), g.normal(1, 8, 8), hidden_size=8)), {}
    if name == "training":
        x = g.Dropout(x, 0.5, True)
    model = g.model(g.mlp(x, 24, 48))
    if name == "split":
        return mdtrt.onnx.shard(model, 2)[0], {}
    options = {"ranks": {"ranks": 1}, "mode": {"mode": "pipeline"}, "kept": {"keep_split": ["y*"]}}
    return model, (options | {"sequence": {"mode": "sequence"}, "many": {"ranks": 64}}).get(
        name, {}
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("opset", "has opset 10, and the sharder needs 11"),
        ("no weights", "nothing could be split: the model has no MatMul"),
        ("recurrent", "because RNN has no rule"),
        ("sequence", "nothing could be split: sequence mode needs an attention"),
        ("many", "nothing could be split: .* shorter than the number of ranks"),
        ("training", "is in training mode"),
        ("split", "is already split"),
        ("ranks", "ranks must be an integer from 2"),
        ("mode", "mode must be 'tensor' or 'sequence'"),
        ("kept", r"no input or output matches 'y\*'"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(name, message):
    model, options = refused(name)
    with pytest.raises(mdtrt.Error, match=message):
        mdtrt.onnx.shard(model, **{"ranks": 2} | options)
