"""Published models through the command, with engines.

The slow tests export them into MDTRT_TEST_EXPORTS, if that is set, and reuse what is there.
"""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from mdtrt._files import command_path
from sharded import assert_close, collectives, original_outputs, run_ranks
from support import python, run
from test_shard_embeddings import FEEDS, minilm

# How many attentions and MLPs each has.
BLOCKS = {
    "minilm": (6, 6),
    "bert": (12, 12),
    "vit": (12, 12),
    "dinov2": (12, 12),
    "gpt2": (6, 6),
    "whisper-encoder": (4, 4),
    "whisper-decoder": (8, 4),
    "t5": (18, 12),
    "llama": (30, 30),
}


def published(name, tmp_path_factory):
    if name == "minilm":
        return minilm(), FEEDS
    from exports import export

    path = Path(
        os.environ.get("MDTRT_TEST_EXPORTS") or tmp_path_factory.getbasetemp(), f"{name}.onnx"
    )
    if not path.with_suffix(".npz").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        export(name, path, published=True, dynamo=True)
    return path, dict(np.load(path.with_suffix(".npz")))


def split(path, feeds, ranks, mode, folder):
    """Runs the command, compares on other inputs than its own, and gives the ranks' graphs."""
    options = ["--ranks", ranks, "--mode", mode, "--out", folder]
    print(python("-m", "mdtrt.shard", path, *options, timeout=3600).stdout)
    run(command_path(), "inspect", *(folder / f"rank{rank}.plan" for rank in range(ranks)))
    files, expected = (
        [folder / f"rank{r}.onnx" for r in range(ranks)],
        original_outputs(path, feeds),
    )
    for outputs in run_ranks(files, feeds):
        assert_close(outputs, expected)
    models = [onnx.load(file, load_external_data=False) for file in files]
    for file in folder.glob("rank*"):
        file.unlink()  # Together the tests would fill a disk.
    return models


def block_weights(model):
    """The elements of the GEMMs' weights, but for an output layer's and a pooler's."""
    sizes = {x.name: x.dims for x in model.graph.initializer}
    read = {x.input[1] for x in model.graph.node if x.op_type in ("MatMul", "Gemm")} & sizes.keys()
    return sum(int(np.prod(sizes[name])) for name in read if max(sizes[name]) < 4000)


def cases(names, in_ci=None):
    slow = pytest.mark.slow
    pairs = [(name, ranks) for name in names for ranks in (2, 3, 4)]
    return [pytest.param(*pair, marks=() if pair == in_ci else slow) for pair in pairs]


@pytest.mark.parametrize(("name", "ranks"), cases(BLOCKS, in_ci=("minilm", 2)))
def test_tensor_mode(name, ranks, tmp_path, tmp_path_factory):
    path, feeds = published(name, tmp_path_factory)
    models = split(path, feeds, ranks, "tensor", tmp_path)
    copies = sum(map(block_weights, models)) / block_weights(
        onnx.load(path, load_external_data=False)
    )
    assert (ranks - copies) / (ranks - 1) >= 0.95
    sums = [x for x in models[0].graph.node if x.op_type.startswith("AllReduce")]
    of_blocks = [x for x in sums if not re.match("embedding|conv", x.name)]
    assert len(of_blocks) == sum(BLOCKS[name])
    assert all(x.op_type.endswith("Norm") for x in of_blocks)


@pytest.mark.parametrize(("name", "ranks"), cases(["vit", "dinov2", "whisper-encoder"]))
def test_sequence_mode(name, ranks, tmp_path, tmp_path_factory):
    models = split(*published(name, tmp_path_factory), ranks, "sequence", tmp_path)
    assert +collectives(models[0]) == {"AllToAll": 4 * BLOCKS[name][0], "AllGather": 1}


@pytest.mark.parametrize(("name", "ranks"), cases(["flux", "wan"]))
def test_tiny_diffusion_models_in_sequence_mode(name, ranks, tmp_path, tmp_path_factory):
    models = split(*published(name, tmp_path_factory), ranks, "sequence", tmp_path)
    assert +collectives(models[0]) == {"AllToAll": 16, "AllGather": 1}
