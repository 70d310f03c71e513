"""The torch pass and the ONNX rewriter fuse the same examples, and keep what torch computes."""

import pytest
import torch
import torch.distributed as dist

import mdtrt.torch
from blocks import EXAMPLES, B, Block, H, S
from mdtrt.onnx import Evaluator, rewrite
from mdtrt.torch._graph import is_call
from mdtrt.torch._internals import pytree
from mdtrt.torch._ops import OPS, call_of
from ranks import on_ranks
from samples import to_onnx

FLAGS = ("has_bias", "has_gate", "has_shift", "weight_offset")


def described(calls):
    return [
        " ".join([name, *(flag.removeprefix("has_") for flag in FLAGS if fields.get(flag))])
        for name, fields in calls
    ]


def in_torch(program):
    calls = [call_of(node) for node in program.graph.nodes if node.target in OPS]
    copies = sum(is_call(it, "permute", "transpose", "cat", "stack") for it in program.graph.nodes)
    return described((call.operation.plugin, call.fields) for call in calls), copies


def in_onnx(model):
    calls = [
        (node.op_type, {it.name: it.i or it.f for it in node.attribute})
        for node in model.graph.node
        if node.domain == "mdtrt"
    ]
    lengths = {it.name for it in model.graph.initializer}
    copies = 0
    for node in model.graph.node:
        if node.op_type == "Shape" or lengths.issuperset(node.input):
            lengths.update(node.output)
        else:
            copies += node.op_type in ("Transpose", "Concat")
    return described(calls), copies


class AllExamples(torch.nn.Module):
    """An export costs seconds whatever it holds. Each example has inputs of its own."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(map(Block, EXAMPLES.values()))

    def forward(self, inputs):
        return {
            name: block(*inputs[name]) for name, block in zip(EXAMPLES, self.blocks, strict=True)
        }


def draw(batch, tokens):
    shapes = [(batch, tokens, H), (batch, tokens, H), (batch, 3 * H)]
    return {
        name: [torch.randn(shape).to(it.dtype) for shape in shapes] for name, it in EXAMPLES.items()
    }


def assert_as_listed(calls, copies):
    due = [(name, call) for name, it in EXAMPLES.items() for call in it.plugins.split(", ")]
    assert not (wrong := [it for it in zip(due, calls, strict=True) if it[0][1] != it[1]]), wrong
    assert copies == sum(it.copies for it in EXAMPLES.values()), copies


def assert_close(results, expected):
    for (path, wanted), got in zip(pytree.tree_leaves_with_path(expected), results, strict=True):
        tolerance = 1e-5 if wanted.dtype == torch.float32 else 8e-3
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance, msg=f"{path}: {{}}".format
        )


def check(folder, dynamic):
    dist.init_process_group("gloo")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    module = AllExamples().eval()
    torch.manual_seed(1 + dist.get_rank())
    batch, tokens = torch.export.Dim("batch", min=2), torch.export.Dim("tokens", min=2)
    shapes = {name: [{0: batch, 1: tokens}, {0: batch, 1: tokens}, {0: batch}] for name in EXAMPLES}
    exported = torch.export.export(
        module, (draw(B, S),), dynamic_shapes=(shapes,) if dynamic else None
    )
    inputs = draw(B + 2 * dynamic, S + 4 * dynamic)
    expected = module(inputs)

    fused = mdtrt.torch.fuse(exported, model_id=1)
    assert_as_listed(*in_torch(fused))
    assert_close(pytree.tree_leaves(fused.module()(inputs)), expected)

    plain = mdtrt.torch.fuse(exported, fuse_norms=False, fuse_exchanges=False, model_id=1)
    to_onnx(plain, path := folder / f"rank{dist.get_rank()}.onnx")
    model = rewrite(path)
    assert_as_listed(*in_onnx(model))
    feeds = {
        it.name: x.numpy()
        for it, x in zip(model.graph.input, pytree.tree_leaves(inputs), strict=True)
    }
    assert_close(map(torch.from_numpy, Evaluator(model).run(feeds)), expected)
    dist.destroy_process_group()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_both_fuse_the_examples_and_keep_their_results(dynamic, tmp_path):
    on_ranks(2, check, tmp_path, dynamic)
