"""Drawn models that several test files use."""

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from drawing import Drawing


def start(opset=18, width=24):
    g = Drawing(opset)
    return g, g.input("x", ["batch", "tokens", width], batch=2, tokens=7)


def attention_node(dimensions, groups):
    """Nine query heads, with a mask for each, rotary positions and a cache."""
    g, x = start(23)
    mask = g.input("mask", [1, 9, "tokens", "total"], tokens=7, total=12)
    past = [g.input(f"past_{n}", ["batch", groups, "past", 4], batch=2, past=5) for n in "kv"]
    positions = g.input("positions", ["batch", "tokens"], np.arange(14).reshape(2, 7))
    counts = (9, groups, groups)
    q, k, v = (g.linear(x, 24, count * 4) for count in counts)
    if dimensions == 4:
        q, k, v = (g.heads(y, count, 4) for y, count in zip((q, k, v), counts, strict=True))
    angles = g.normal(14, 2)
    q, k = (
        g.RotaryEmbedding(y, np.cos(angles), np.sin(angles), positions, num_heads=count)
        for y, count in ((q, 9), (k, groups))
    )
    numbers = {"q_num_heads": 9, "kv_num_heads": groups} if dimensions == 3 else {}
    y, *present = g.Attention(q, k, v, mask, *past, outputs=3, **numbers)
    y = y if dimensions == 3 else g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 36])
    return g.model(g.linear(y, 36, 24), *present), g.feeds


def quantised(g, rows, columns, scheme):
    values = g.random.integers(-7, 8, (rows, columns))
    if scheme == "int4 blocks":
        scales = g.random.uniform(0.02, 0.04, (-(-rows // 16), columns))
        return g.DequantizeLinear(values.astype(ml_dtypes.int4), scales, axis=0, block_size=16)
    if scheme == "fp8":
        return g.DequantizeLinear(values.astype(ml_dtypes.float8_e4m3fn), 0.03)
    scales, zeros = (
        g.random.uniform(0.02, 0.04, columns),
        g.random.integers(-3, 3, columns, np.int8),
    )
    if scheme == "int8 channels":
        return g.DequantizeLinear(values.astype(np.int8), scales, zeros, axis=1)
    stored = g.QuantizeLinear(g.matrix(rows, columns), scales, zeros, axis=1)
    return g.DequantizeLinear(stored, scales, zeros, axis=1)


def quantised_mlp(scheme):
    g, x = start(21, width=32)
    inner = g.Relu(g.MatMul(x, quantised(g, 32, 112, scheme)))
    if scheme == "trained":
        inner = g.DequantizeLinear(g.QuantizeLinear(inner, 0.05, np.int8(0)), 0.05, np.int8(0))
    return g.model(g.MatMul(inner, quantised(g, 112, 32, scheme))), g.feeds


def narrowed(model, element):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    for x in model.graph.initializer:
        if x.data_type == TensorProto.FLOAT:
            x.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(x).astype(dtype), x.name)
            )
    model.graph.input[0].type.tensor_type.elem_type = element
    return model
