"""`mdtrt inspect` on engines from the real builder."""

import numpy as np
import onnx
from onnx import helper

from mdtrt._files import command_path
from mdtrt.onnx import make_node, rewrite
from support import build_engine, make_model, run
from test_rewrite_stamps import shard


def test_a_collective_that_the_builder_dropped_on_one_rank_is_named(tmp_path):
    def build(rank, outputs):
        common = {"world_size": 2, "rank": rank}
        nodes = [
            make_node("AllReduce", ["x"], ["sum"], name="sum", reduce_op="sum", **common),
            make_node("GatherToRoot", ["x"], ["all"], name="collect", **common),
        ]
        model = make_model(nodes, {"x": np.zeros((2, 8), np.float32)}, [])
        model.graph.output.extend(helper.make_tensor_value_info(it, 1, None) for it in outputs)
        path = tmp_path / f"{rank}-{len(outputs)}.onnx"
        onnx.save(model, path)
        return build_engine(path)

    root, kept, dropped = build(0, ["sum", "all"]), build(1, ["sum", "all"]), build(1, ["sum"])
    run(command_path(), "inspect", root, kept)
    problems = run(command_path(), "inspect", root, dropped, status=1).stderr
    assert f'rank 1 ({dropped}) lacks GatherToRoot "collect"' in problems
    assert "AllReduce" not in problems


def test_engines_of_two_builds_do_not_fit(tmp_path):
    def build(scale):
        paths = [tmp_path / f"{scale}-{rank}.onnx" for rank in range(2)]
        for model, path in zip(rewrite([shard(), shard(scale)]), paths, strict=True):
            onnx.save(model, path)
        return list(map(build_engine, paths))

    first, second = build(2), build(3)
    run(command_path(), "inspect", *first)
    assert "model" in run(command_path(), "inspect", first[0], second[1], status=1).stderr
