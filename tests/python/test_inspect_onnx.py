"""`mdtrt inspect` and `mdtrt trtexec` read ONNX files as TensorRT's parser does."""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from mdtrt._files import command_path
from mdtrt._staging import staged_folder
from mdtrt.onnx import rewrite
from support import ROOT, build_engine, run

HEAD = '<ir_version: 10, opset_import: ["": 21, "mdtrt": 1, "local": 1]>'
OURS = 'plugin_namespace="mdtrt", world_size=2'

EVERYWHERE = f"""
{HEAD}
graph (float[4, 8] x, bool c) => (float[4, 8] y) {{
    [named] a = mdtrt.AllReduce<world_size=2, reduce_op="MAX", group=[1, 0], rank=1>(x)
    b = AllToAll<{OURS}, axis=1>(a)
    d = If(c) <
        then_branch = t () => (float[4, 8] e) {{ [inner] e = mdtrt.Broadcast<{OURS}, root=1>(b) }},
        else_branch = f () => (float[4, 8] g) {{ g = Neg(b) }}
    >
    y = local.Reduce<how="prod">(d)
}}
{HEAD.replace("ir_version: 10", 'domain: "local"')}
Reduce <how, lane: int = 3> (x) => (y) {{
    [called] y = mdtrt.AllReduce<{OURS}, reduce_op: string = @how, channel: int = @lane>(x)
}}
{HEAD.replace("ir_version: 10", 'domain: "local"')}
Unused (x) => (y) {{ [never] y = mdtrt.AllGather<{OURS}>(x) }}
"""


def parse(*nodes):
    body = "\n".join(nodes)
    return onnx.parser.parse_model(f"{HEAD} g (float[4, 8] x) => (float[4, 8] y) {{ {body} }}")


def save(model, path):
    onnx.save(model, path)
    return path


def collectives(path):
    listing = json.loads(run(command_path(), "inspect", "--json", path).stdout)
    return {it["layer"]: it for it in listing["engines"][0]["collectives"]}


def problems(*paths):
    return run(command_path(), "inspect", *paths, status=1).stderr


def test_a_model_shows_what_its_engine_holds(tmp_path):
    model = save(onnx.parser.parse_model(EVERYWHERE), tmp_path / "model.onnx")
    found = collectives(model)
    assert list(found) == ["named", "node_of_b", "inner", "called"]
    assert found == collectives(build_engine(model))
    assert found == collectives(shutil.copy(model, tmp_path / "model.pb"))


def test_weights_are_not_loaded(tmp_path):
    model = save(parse(f"y = mdtrt.Broadcast<{OURS}>(x)"), tmp_path / "large.onnx")

    def header(field, size):
        groups = [size >> shift & 127 for shift in range(0, 35, 7)]
        return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])

    # Protobuf merges this second graph into the first. Its initializer's raw_data is a hole.
    size = 1 << 30
    with model.open("ab") as file:
        file.write(header(7, size + 12) + header(5, size + 6) + header(9, size))
        file.truncate(file.tell() + size)
    script = 'ulimit -d 50000; exec "$0" inspect "$1"'
    assert "1 collective" in run("sh", "-c", script, command_path(), model).stdout


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (f"AllGather<{OURS}, axes=1>", 'AllGather "node_of_y": unknown field "axes"'),
        ("AllReduce<world_size=2>", "field `reduce_op` is missing"),
        (f"AllGather<{OURS}, tag=1099511627776>", "field `tag` is 1099511627776"),
        (f"AllGather<{OURS}, axis=[0.5]>", "`axis` has a type that no field has"),
        (f'AllGather<{OURS}, plugin_version="2">', "`plugin_version` is wrong"),
        (f"Sum<{OURS}>", 'unknown operation "Sum"'),
    ],
)
def test_a_bad_node_is_named(node, expected, tmp_path):
    assert expected in problems(save(parse(f"y = mdtrt.{node}(x)"), tmp_path / "model.onnx"))


def test_a_file_that_is_no_model_gets_a_message(tmp_path):
    path, model = tmp_path / "model.onnx", onnx.parser.parse_model(EVERYWHERE)
    whole = model.SerializeToString()
    for content in [b"", whole[:100], b"version https://git-lfs.github.com/spec/v1\n"]:
        path.write_bytes(content)
        assert "it is not a whole ONNX model" in problems(path)
    model.functions[0].node[0].domain, model.functions[0].node[0].op_type = "local", "Reduce"
    assert "call each other without end" in problems(save(model, path))


def test_a_folder_of_models_is_held_to_its_record(tmp_path):
    source = ROOT / "tests" / "python" / "format2"
    names = [path.name for path in source.iterdir()]
    with staged_folder(tmp_path, names) as stage:
        for name in names:
            shutil.copy(source / name, stage.path)
    assert run(command_path(), "inspect", tmp_path).stdout.endswith("The 2 models fit together.\n")
    weights = tmp_path / "rank1.weights"
    (np.fromfile(weights, np.uint8) ^ 1).tofile(weights)
    assert problems(tmp_path).startswith(f"mdtrt: {weights} has changed since mdtrt wrote it")
    weights.unlink()
    assert problems(tmp_path).startswith(f"mdtrt: {weights} is missing")


def test_trtexec_keeps_to_one_stream_unless_the_collectives_are_chained(tmp_path):
    def node(name, inputs, *flags):
        outputs = f"{name}, {name}_token" if "has_token=1" in flags else name
        return f"{outputs} = mdtrt.Broadcast<{', '.join([OURS, *flags])}>({inputs})"

    token, after = "has_token=1", "has_after=1"
    independent = [node("a", "x"), node("b", "x"), "y = Add(a, b)"]
    models = [
        rewrite([parse(*independent)] * 2)[0],
        parse(node("y", "x")),
        parse(*independent),
        parse(
            node("a", "x", token), node("b", "x, a_token", after), node("y", "b, a_token", after)
        ),
        onnx.parser.parse_model(EVERYWHERE),
    ]
    for rank, model in enumerate(models):
        save(model, tmp_path / f"{rank}.onnx")
    (tmp_path / "trtexec").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "trtexec").chmod(0o755)
    command = [command_path(), "trtexec", "-n", str(len(models)), "--", "--onnx={rank}.onnx"]
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    lines = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
    assert ["--maxAuxStreams=0" in line for line in sorted(lines)] == [False] * 2 + [True] * 3
