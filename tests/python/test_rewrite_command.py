"""python -m mdtrt.onnx, on what Polygraphy's sharder writes."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from mdtrt._files import command_path
from mdtrt.onnx import Evaluator, rewrite
from support import ROOT, build_engine, on_threads, python, run
from test_rewrite import ADD, NORM, operations, parse

HIDDEN, WIDTH = 8, 32


def mlp(n, x):
    return f"""
        g{n} = MatMul({x}, gate{n})  s{n} = Sigmoid(g{n})  a{n} = Mul(g{n}, s{n})
        u{n} = MatMul({x}, up{n})  h{n} = Mul(a{n}, u{n})  d{n} = MatMul(h{n}, down{n})
    """


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A folder with two Llama MLPs, one norm of each spelling, whole and split over two ranks."""
    body = f"""
        {mlp(0, "x")}  r0 = Add(x, d0)  sq = Pow(r0, two)  m = ReduceMean(sq, last)
        v = Add(m, eps)  root = Sqrt(v)  unit = Div(r0, root)  n0 = Mul(w, unit)
        {mlp(1, "n0")}  r1 = Add(r0, d1)  y = RMSNormalization(r1, w)
    """
    model = parse(body, "float[3,8] x", "float[3,8] y")
    random = np.random.default_rng(0)
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    for name, shape in ((f"{k}{n}", shape) for n in range(2) for k, shape in shapes.items()):
        weight = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    folder = tmp_path_factory.mktemp("sharded")
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "whole.onnx")
    options = ["--one-shot", "--parallelism", "TP", "--nb-rank", 2, "-o", folder / "m.onnx"]
    storage = ["--save-external-data", "--external-data-size-threshold", 0]
    polygraphy = Path(sys.executable).with_name("polygraphy")
    python(polygraphy, "multi-device", "shard", folder / "whole.onnx", *options, *storage)
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_polygraphys_shards_give_the_unsharded_result_and_build(sharded, tmp_path):
    before = contents(sharded)
    models = [tmp_path / f"rank{rank}.onnx" for rank in range(2)]
    patterns = [sharded / "m_tp2_rank{rank}.onnx", tmp_path / "rank{rank}.onnx"]
    report = python("-m", "mdtrt.onnx", *patterns).stdout
    for rank, model in enumerate(models):
        assert f"rank {rank}: 2 collectives: 2 converted from DistCollective, 2 fused" in report
        onnx.checker.check_model(model)
    assert contents(sharded) == before
    assert sorted(contents(tmp_path)) == [f"rank{r}.onnx{e}" for r in "01" for e in ("", ".data")]

    feeds = {"x": np.random.default_rng(1).normal(size=(3, HIDDEN)).astype(np.float32)}
    expected = Evaluator(sharded / "whole.onnx").run(feeds)
    for outputs in on_threads(2, lambda r: Evaluator(models[r]).run(feeds)):
        np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-6)

    found = json.loads(run(command_path(), "inspect", "--json", *map(build_engine, models)).stdout)
    layers = [layer for engine in found["engines"] for layer in engine["collectives"]]
    assert [layer["operation"] for layer in layers] == ["AllReduceRmsNorm"] * 4
    assert [layer["rank"] for layer in layers] == [0, 0, 1, 1]
    assert {layer["model"] for layer in layers} == {int(report.split()[-1])}


def test_a_rank_outside_the_group_is_refused(sharded, tmp_path):
    files = [sharded / "m_tp2_rank0.onnx", tmp_path / "out.onnx"]
    assert "not in the group" in python("-m", "mdtrt.onnx", "--rank", 2, *files, status=1).stderr
    assert contents(tmp_path) == {}


def test_the_trtexec_example_up_to_its_first_use_of_trtexec(tmp_path: Path) -> None:
    script = ROOT / "examples" / "trtexec" / "run.sh"
    start, found, _ = script.read_text().partition("\nmdtrt trtexec")
    assert found
    folders = [Path(command_path()).parent, Path(sys.executable).parent, os.environ["PATH"]]
    path = os.pathsep.join(map(str, folders))
    run("sh", "-c", start, script, 2, cwd=tmp_path, env=os.environ | {"PATH": path})

    models = [onnx.load(tmp_path / f"rank{rank}.onnx") for rank in range(2)]
    assert [operations(model).count("AllReduceRmsNorm") for model in models] == [1, 1]
    feeds = {"x": np.random.default_rng(1).normal(size=(8, 1024)).astype(np.float32)}
    expected = Evaluator(tmp_path / "block.onnx").run(feeds)
    for outputs in on_threads(2, lambda rank: Evaluator(models[rank]).run(feeds)):
        np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-5)


def test_a_path_gives_a_model_that_holds_its_weights(sharded):
    model = rewrite(sharded / "m_tp2_rank0.onnx")
    assert operations(model).count("AllReduceRmsNorm") == 2
    assert all(tensor.raw_data for tensor in model.graph.initializer)


def test_the_input_is_never_overwritten(sharded, tmp_path):
    before = contents(sharded)
    source = sharded / "m_tp2_rank0.onnx"
    renamed = tmp_path / "renamed.onnx"
    renamed.write_bytes(source.read_bytes())
    (tmp_path / "m_tp2_rank0.onnx.data").write_bytes(before["m_tp2_rank0.onnx.data"])
    for model, output in [(source, source), (renamed, tmp_path / source.name)]:
        assert "part of the input" in python("-m", "mdtrt.onnx", model, output, status=1).stderr
    assert contents(sharded) == before


def test_missing_weights_leave_an_earlier_output_alone(sharded, tmp_path):
    (tmp_path / "in.onnx").write_bytes((sharded / "m_tp2_rank0.onnx").read_bytes())
    (tmp_path / "out.onnx").write_text("earlier")
    before = contents(tmp_path)
    result = python("-m", "mdtrt.onnx", tmp_path / "in.onnx", tmp_path / "out.onnx", status=1)
    assert "m_tp2_rank0.onnx.data" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    model = parse(ADD + NORM)
    size = 2**30 + 8
    with (tmp_path / "weights").open("wb") as file:
        for name in "ab":
            tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8)
            tensor.dims.append(size)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": size}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.seek(size - 1, 1)
            file.write(name.encode())
    onnx.save(model, tmp_path / "in.onnx")
    files = [tmp_path / "in.onnx", tmp_path / "out.onnx"]
    assert "1 fused" in python("-m", "mdtrt.onnx", *files).stdout
    weights = rewrite(tmp_path / "out.onnx").graph.initializer[-2:]
    assert [tensor.raw_data[size - 2 :] for tensor in weights] == [b"\0a", b"\0b"]
    (tmp_path / "out.onnx.data").unlink()
