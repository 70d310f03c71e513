"""BERT and DiT under tensor parallelism: every sum is fused, in PyTorch and in ONNX."""

import collections
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import parallel

import mdtrt.torch
from mdtrt._files import command_path
from mdtrt.onnx import Evaluator, rewrite
from ranks import calls_in, on_ranks
from samples import to_onnx
from support import build_engine, run

LAYERS = 2


def bert():
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=LAYERS, **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False)
    columns = [*(f"attention.self.{it}" for it in ("query", "key", "value")), "intermediate.dense"]
    rows = ["attention.output.dense", "output.dense"]
    return model, model.encoder.layer, columns, rows, {"input_ids": torch.randint(50, (3, 7))}


def dit():
    import diffusers

    sizes = {"num_attention_heads": 4, "attention_head_dim": 8, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(num_layers=LAYERS, num_embeds_ada_norm=10, **sizes)
    columns = ["attn1.to_q", "attn1.to_k", "attn1.to_v", "ff.net.0.proj"]
    inputs = {
        "hidden_states": torch.randn(3, 4, 8, 8),
        "timestep": torch.tensor([1, 5, 9]),
        "class_labels": torch.tensor([2, 0, 7]),
    }
    return model, model.transformer_blocks, columns, ["attn1.to_out.0", "ff.net.2"], inputs


def check(make, folder):
    dist.init_process_group("gloo")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model, blocks, columns, rows, tensors = make()
    for parameter in model.eval().parameters():
        parameter.normal_(std=0.2)  # Norms start as ones, and biases as zeros.
    inputs, mesh = tensors | {"return_dict": False}, dist.init_device_mesh("cpu", (2,))
    expected = copy.deepcopy(model)(**inputs)[0]
    plan = {name: parallel.ColwiseParallel() for name in columns}
    plan |= {name: parallel.RowwiseParallel() for name in rows}
    for block in blocks:
        parallel.parallelize_module(block, mesh, plan)
        if hasattr(block, "attn1"):
            block.attn1.heads //= 2

    program = mdtrt.torch.export(model, (), inputs)
    assert calls_in(program.graph) == {"mdtrt::all_reduce_layer_norm": 2 * LAYERS}, calls_in(
        program.graph
    )
    torch.testing.assert_close(program.module()(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
    path = folder / f"rank{dist.get_rank()}.onnx"
    to_onnx(mdtrt.torch.export(model, (), inputs, fuse_norms=False), path)
    fused = rewrite(path)
    counts = collections.Counter(node.op_type for node in fused.graph.node if node.domain)
    assert counts == {"AllReduceLayerNorm": 2 * LAYERS}, counts
    shifted = [it.i for node in fused.graph.node for it in node.attribute if it.name == "has_shift"]
    assert shifted == [1] * 2 * LAYERS, shifted
    path.write_bytes(fused.SerializeToString())
    result = Evaluator(path).run({name: x.numpy() for name, x in tensors.items()})[0]
    torch.testing.assert_close(torch.from_numpy(result), expected, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, dit])
def test_every_sum_is_fused(make, tmp_path):
    on_ranks(2, check, make, tmp_path)
    plans = [build_engine(tmp_path / f"rank{rank}.onnx") for rank in range(2)]
    assert "AllReduceLayerNorm" in run(command_path(), "inspect", *plans).stdout
