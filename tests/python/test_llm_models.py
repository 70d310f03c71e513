"""Sharded models give transformers' logits."""

import re
from unittest import mock

import numpy as np
import onnx
import pytest

from mdtrt._engines import EngineBuilder, require_tensorrt
from mdtrt.llm._build import _build_engines, build
from mdtrt.llm._folder import read_manifest
from mdtrt.llm._runners import evaluator_step
from support import logits_after_each, on_threads, reference_logits
from tiny import VARIANTS, save_checkpoint

PIECES = [[100, 0, 47, 48, 63, 64, 5], [96, 31, 32], [15], [80]]


def check(checkpoint, folder, ranks, dtype="fp32", engines=False, tolerance=1e-4):
    build(str(checkpoint), ranks, folder, dtype, context=None, engines=engines)
    manifest = read_manifest(folder)
    results = on_threads(
        ranks, lambda rank: logits_after_each(evaluator_step(folder, rank, manifest, "cpu"), PIECES)
    )
    for logits in results:
        np.testing.assert_array_equal(logits, results[0], strict=True)
    expected = reference_logits(checkpoint, PIECES)
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture(variant, ranks, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", **VARIANTS[variant])
    check(checkpoint, tmp_path / "built", ranks, engines=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (7, 1), (5, 5)])
def test_every_rank_count(heads, kv_heads, tmp_path):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 1}
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "Qwen2", head_dim=8, **sizes)
    for ranks in range(1, 9):
        check(checkpoint, tmp_path / "built", ranks)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.03), ("bf16", 0.25)])
def test_16_bit_types(dtype, tolerance, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint")
    check(checkpoint, tmp_path / "built", 2, dtype, engines=True, tolerance=tolerance)


def test_the_builder_schedules_a_chain_of_collectives_in_order(tmp_path):
    folder = tmp_path / "built"
    build(str(save_checkpoint(tmp_path / "checkpoint")), 2, folder, "fp32", None, engines=False)
    trt, lines = require_tensorrt(), []

    class Log(trt.ILogger):
        def log(self, _, message):
            lines.extend(message.splitlines())

    log, builder = Log(), EngineBuilder()
    logging = trt.Builder(log)

    def detailed_config():
        config = logging.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        return config

    builder._builder = mock.Mock(wraps=logging, create_builder_config=detailed_config)
    _build_engines(builder, folder, read_manifest(folder))
    expected = []
    for rank in range(2):
        graph = onnx.load(folder / f"rank{rank}.onnx", load_external_data=False).graph
        nodes = [node for node in graph.node if node.domain == "mdtrt"]
        assert len(nodes) == 6
        assert [node.input[-1] for node in nodes[1:]] == [node.output[-1] for node in nodes[:-1]]
        expected += [("0", node.name) for node in nodes]
    pattern = r"LayerType: custom_layer,.* StreamId: (\d+), Metadata: \[ONNX Layer: ([^]]+)"
    assert re.findall(pattern, "\n".join(lines)) == expected
