"""A short way to write ONNX models with random weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Drawing:
    """`g.MatMul(x, w)` adds a node. An input that is not a name becomes an initializer."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}

    def __getattr__(self, operator):
        def add(*inputs, outputs=None, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            results = [f"t{len(self.nodes)}_{index}" for index in range(outputs or 1)]
            self.nodes.append(helper.make_node(operator, names, results, **attributes))
            return results if outputs else results[0]

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def input(self, name, shape, example=None, **sizes):
        if example is None:
            example = self.normal(*(sizes.get(dim, dim) for dim in shape))
        self.feeds[name] = example
        element = helper.np_dtype_to_tensor_dtype(example.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def matrix(self, rows, columns):
        return self.normal(rows, columns) / np.float32(rows**0.5)

    def linear(self, x, rows, columns):
        return self.Add(self.MatMul(x, self.matrix(rows, columns)), self.normal(columns))

    def mlp(self, x, width, inner):
        return self.linear(self.Tanh(self.linear(x, width, inner)), inner, width)

    def heads(self, x, count, size):
        return self.Transpose(self.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def attend(self, q, k, v, bias=None):
        """From three tensors [batch, heads, tokens, size] to [batch, tokens, width]."""
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), 0.3)
        scores = scores if bias is None else self.Add(scores, bias)
        mixed = self.MatMul(self.Softmax(scores, axis=3), v)
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def attention(self, x, width, count, size, other=None, bias=None):
        sources = (x, other or x, other or x)
        q, k, v = (self.heads(self.linear(y, width, count * size), count, size) for y in sources)
        return self.linear(self.attend(q, k, v, bias), count * size, width)

    def with_axes(self, operator, x, axes, since, **attributes):
        """For the operators whose `axes` became an input in opset `since`."""
        add = getattr(self, operator)
        return (
            add(x, axes, **attributes) if self.opset >= since else add(x, axes=axes, **attributes)
        )

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "drawing", self.inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
