"""The split MiniLM gives its known embeddings.

MDTRT_TEST_SHARDS may name a folder that holds Xenova/all-MiniLM-L6-v2, already split.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, TRANSPORTS, python

# "This is an example sentence" and "Each sentence is converted", with padding.
IDS = np.array([[101, 2023, 2003, 2019, 2742, 6251, 102], [101, 2169, 6251, 2003, 4991, 102, 0]])
FEEDS = {"input_ids": IDS, "attention_mask": np.sign(IDS), "token_type_ids": 0 * IDS}
# From the original in onnxruntime: every 64th value of each embedding, and their similarity.
EXPECTED = [
    [0.067657, 0.141205, 0.028001, -0.031554, -0.043186, -0.0168],
    [0.086439, 0.076274, -0.039165, 0.044705, -0.095298, -0.079966],
]
SIMILARITY = 0.404559
RANK = """
import sys, numpy, mdtrt.onnx
model, device, feeds, result = sys.argv[1:]
evaluator = mdtrt.onnx.Evaluator(model, device)
(states,) = evaluator.run(dict(numpy.load(feeds)))
numpy.savez(result, states=states, transport=evaluator.world.transport)
"""


def minilm():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


# The CPU's collectives are also run on this model by test_shard_published.py.
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *DEVICES[1:]])
def test_every_rank_gives_the_embeddings(device, tmp_path):
    if not (folder := os.environ.get("MDTRT_TEST_SHARDS")):
        folder = tmp_path / "shards"
        python("-m", "mdtrt.shard", minilm(), "--ranks", 2, "--out", folder, "--no-engines")
    ranks = len(list(Path(folder).glob("rank*.onnx")))
    assert ranks > 1
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    model = Path(folder, "rank{rank}.onnx").resolve()
    python(
        "-c",
        RANK,
        model,
        device,
        tmp_path / "feeds.npz",
        tmp_path / "result{rank}.npz",
        ranks=ranks,
    )
    for rank in range(ranks):
        result = np.load(tmp_path / f"result{rank}.npz")
        assert result["transport"] == os.environ.get("MDTRT_TRANSPORT", TRANSPORTS[device])
        pooled = (result["states"] * FEEDS["attention_mask"][..., None]).sum(axis=1)
        embeddings = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        np.testing.assert_allclose(embeddings[:, ::64], EXPECTED, atol=1e-5, rtol=0)
        assert embeddings[0] @ embeddings[1] == pytest.approx(SIMILARITY, abs=1e-5)
