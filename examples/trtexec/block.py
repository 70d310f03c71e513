"""Writes block.onnx: one unsharded Llama MLP with its residual and norm, and random weights."""

import numpy as np
import onnx
import onnx.parser

TOKENS, HIDDEN, WIDTH = 8, 1024, 3360  # The width divides by every rank count up to 8.

model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["": 23]>
    block (float[{TOKENS}, {HIDDEN}] x) => (float[{TOKENS}, {HIDDEN}] y) {{
        gated = MatMul(x, gate)
        sigmoid = Sigmoid(gated)
        silu = Mul(gated, sigmoid)
        widened = MatMul(x, up)
        hidden = Mul(silu, widened)
        narrowed = MatMul(hidden, down)
        residual = Add(x, narrowed)
        y = RMSNormalization(residual, weight)
    }}
""")
for node in model.graph.node:
    node.name = f"make_{node.output[0]}"

random = np.random.default_rng(0)
shapes = {"gate": [HIDDEN, WIDTH], "up": [HIDDEN, WIDTH], "down": [WIDTH, HIDDEN]}
weights = {name: random.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
for name, values in (weights | {"weight": np.ones(HIDDEN)}).items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
onnx.save(model, "block.onnx")
