"""Whatever the graph, the ranks give onnxruntime's results."""

import pytest

import mdtrt
import mdtrt.onnx
from random_graphs import RandomModel
from sharded import assert_close, original_outputs, run_ranks


def try_seed(seed, mode):
    """Whether there was anything to split."""
    drawn, is_native = RandomModel(seed), seed % 5 == 0
    try:
        models = mdtrt.onnx.shard(drawn.model, 2 + seed % 3, mode, dist_collective=is_native)
    except mdtrt.Error as error:
        if str(error).startswith("nothing could be split"):
            return False
        raise
    if is_native:
        models = mdtrt.onnx.rewrite(models, report=lambda _: None)
    for feeds in drawn.feeds:
        expected = original_outputs(drawn.model, feeds)
        for outputs in run_ranks(models, feeds):
            assert_close(outputs[: len(expected)], expected, least_scale=1)
    return True


@pytest.mark.parametrize("mode", ["tensor", "sequence"])
@pytest.mark.parametrize(
    "seeds", [range(16), pytest.param(range(16, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_graphs_match_onnxruntime(seeds, mode):
    split = 0
    for seed in seeds:
        try:
            split += try_seed(seed, mode)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails") from error
    assert split > len(seeds) / 2
