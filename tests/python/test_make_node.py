"""`make_node` writes what it always has, since users' models and their tags depend on it."""

import pytest
from onnx import helper

from mdtrt.onnx import make_node

COMMON = {
    "plugin_namespace": b"mdtrt",
    "plugin_version": b"1",
    "world_size": 3,
    "group": [0, 1, 2],
    "rank": -1,
    "tag": 0x4BF43926,  # CRC-32's check value, that of "123456789", without its top bit.
    "channel": 0,
}
SUM, EPSILON = {"reduce_op": "sum"}, {"epsilon": 0.25}
NORM = {"weight_offset": 0.0, "has_bias": 0, "quant": b"none"}
GEMM = {"output_type": b"auto", "has_bias": 0}


@pytest.mark.parametrize(
    ("operation", "given", "defaults"),
    [
        ("AllReduce", SUM, {}),
        ("AllGather", {}, {"axis": 0}),
        ("ReduceScatter", SUM, {"axis": 0}),
        ("AllToAll", {}, {"axis": 0}),
        ("Broadcast", {}, {"root": 0}),
        ("ReduceToRoot", SUM, {"root": 0}),
        ("GatherToRoot", {"group": [2, 0], "axis": -1}, {"root": 2}),
        ("ScatterFromRoot", {"rank": 1, "tag": 7, "channel": 2, "root": 1}, {"axis": 0}),
        ("AllReduceRmsNorm", EPSILON, NORM),
        ("AllReduceRmsNorm", EPSILON | {"has_bias": 1, "quant": "fp8"}, NORM),
        ("GemmAllReduce", {}, GEMM),
        ("GemmAllReduceRmsNorm", EPSILON | {"output_type": "fp32"}, GEMM | NORM),
    ],
)
def test_the_fields_and_their_defaults(operation, given, defaults):
    node = make_node(operation, ["x"], ["y"], name="123456789", world_size=3, **given)
    assert (node.domain, node.op_type, node.name) == ("mdtrt", operation, "123456789")
    assert (node.input, node.output) == (["x"], ["y"])
    written = {field.name: field for field in node.attribute}
    for name, value in (COMMON | defaults | given).items():
        assert written.pop(name) == helper.make_attribute(name, value)
    # Fields that came later must leave the meaning as it was.
    assert {name: field.i for name, field in written.items()} == dict.fromkeys(written, 0)
