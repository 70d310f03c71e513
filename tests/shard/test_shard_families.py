"""Tiny random models of many families, as torch's two exporters write them."""

import numpy as np
import onnx
import pytest
import torch

from exports import export
from sharded import collectives, matrix_elements, split_and_compare

slow = pytest.mark.slow

# The sums of each: one for an attention and one for an MLP, unless they are side by side.
SUMS = {"falcon": 2, "gpt_neox": 2, "t5": 10, "whisper-decoder": 6, "whisper-encoder": 4}
TRACED = ["bert", "bloom", "falcon", "gpt2", "gpt_neox", "llama", "phi3", "t5", "vit"]
OTHERS = ["dinov2", "mpnet", "qwen3", "swin", "whisper-encoder"]


def exported(family, folder, **options):
    path = export(family, folder / "model.onnx", **options)
    return onnx.load(path), dict(np.load(path.with_suffix(".npz")))


def gemm_sums(model):
    """Those after a GEMM, and not after a convolution or an embedding."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def source(node):
        if node.op_type in ("MatMul", "Gemm", "Conv", "Where"):
            return node.op_type
        return source(next(makers[name] for name in node.input if name in makers))

    sums = (node for node in model.graph.node if node.op_type.startswith("AllReduce"))
    return sum(source(node) in ("MatMul", "Gemm") for node in sums)


@pytest.mark.parametrize(
    ("family", "dynamo"),
    [(name, False) for name in TRACED]
    + [pytest.param(name, False, marks=slow) for name in OTHERS]
    + [pytest.param(name, True, marks=slow) for name in (*TRACED, *OTHERS, "whisper-decoder")],
)
def test_tensor_mode(family, dynamo, tmp_path):
    model, feeds = exported(family, tmp_path, dynamo=dynamo)
    models = split_and_compare(model, feeds, 4)
    assert gemm_sums(models[0]) == SUMS.get(family, 4)
    assert max(map(matrix_elements, models)) < 0.5 * matrix_elements(model)


@pytest.mark.parametrize(
    ("family", "dynamo", "attentions"),
    [
        ("llama", False, 2),
        ("vit", False, 2),
        ("flux", True, 4),
        pytest.param("wan", True, 4, marks=slow),
        pytest.param("whisper-decoder", True, 4, marks=slow),
    ],
)
def test_sequence_mode(family, dynamo, attentions, tmp_path):
    model, feeds = exported(family, tmp_path, dynamo=dynamo)
    models = split_and_compare(model, feeds, 4, "sequence")
    assert +collectives(models[0]) == {"AllToAll": 4 * attentions, "AllGather": 1}
    assert min(map(matrix_elements, models)) >= matrix_elements(model)


@slow
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_diffusion_models_in_tensor_mode(family, tmp_path):
    model, feeds = exported(family, tmp_path, dynamo=True)
    models = split_and_compare(model, feeds, 2)
    assert max(map(matrix_elements, models)) < 0.55 * matrix_elements(model)


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.filterwarnings("ignore")
def test_torchs_own_layer_which_puts_the_batch_after_the_tokens(opset, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(48, 6, 100)).eval()
    x, path = torch.randn(7, 3, 48), tmp_path / "model.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": {1: "batch"}}, "opset_version": opset}
    torch.onnx.export(layer, (x,), path, dynamo=False, **options)
    model, feeds = onnx.load(path), {"x": x[:, :2].numpy()}
    assert collectives(split_and_compare(model, feeds, 4)[0])["sum"] == 2
    assert collectives(split_and_compare(model, feeds, 4, "sequence")[0])["AllGather"] == 1
