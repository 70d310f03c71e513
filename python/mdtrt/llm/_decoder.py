"""One rank's step of decoding, as an ONNX graph. docs/llm.md gives its inputs and outputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mdtrt.llm._folder import CACHE, LOGITS, NEW_CACHE, TOKENS
from mdtrt.llm._graph import Graph
from mdtrt.llm._shard import Shard, Share
from mdtrt.llm._weights import EMBEDDINGS, HEAD
from mdtrt.onnx import make_node

_MASKED = -1e30


def cache_entry_shape(shard: Shard) -> list[int]:
    """What the cache holds for one token: each layer's keys, then its values."""
    return [2 * len(shard.model.windows), shard.kv_heads, shard.model.head_size]


class Decoder:
    """Adds a shard's nodes and weights to a graph."""

    def __init__(self, graph: Graph, shard: Shard) -> None:
        self._graph, self._op = graph, graph.op
        self._shard, self._model = shard, shard.model
        self._new_entries: list[str] = []
        graph.input(TOKENS, "int64", ["tokens"])
        graph.input(CACHE, shard.dtype, ["past", *cache_entry_shape(shard)])

        past, count = (self._op("Gather", self._op("Shape", name), 0) for name in (CACHE, TOKENS))
        end = self._op("Add", past, count)
        positions, seen = self._op("Range", past, end, 1), self._op("Range", 0, end, 1)
        self._key_rope = self._rope_tables(positions)
        # Scaling the queries, and not the scores, keeps the scores within fp16.
        scale = self._model.head_size**-0.5
        self._query_rope = [self._op("Mul", table, scale) for table in self._key_rope]
        distances = self._op("Sub", self._op("Unsqueeze", positions, [1]), seen)
        windows = dict.fromkeys(self._model.windows)
        self._masks = {window: self._mask(distances, window) for window in windows}

    def write(self, layer_done: Callable[[], object]) -> None:
        graph, shard, model = self._graph, self._shard, self._model
        layers = [f"model.layers.{layer}" for layer in range(len(model.windows))]
        # Each all-reduce is fused with the norm after it, which for an MLP is the next layer's.
        input_norms = [f"{layer}.input_layernorm" for layer in layers] + ["model.norm"]

        embeddings = self._vocabulary_rows(EMBEDDINGS)
        residual = self._embed(embeddings)
        hidden = self._narrow(self._rms_norm(self._widen(residual), input_norms[0], model.hidden))
        for index, layer in enumerate(layers):
            graph.scope = f"{layer}.self_attn"
            hidden, residual = self._project_sum_and_norm(
                self._attention(hidden, index),
                residual,
                ("o_proj", shard.queries, model.output_bias),
                f"{layer}.post_attention_layernorm",
            )
            graph.scope = f"{layer}.mlp"
            hidden, residual = self._project_sum_and_norm(
                self._mlp(hidden),
                residual,
                ("down_proj", shard.mlp, model.mlp_bias),
                input_norms[index + 1],
            )
            layer_done()

        graph.scope = "lm_head"
        head = embeddings if shard.weights.tied else self._vocabulary_rows(HEAD)
        graph.output(LOGITS, self._logits(hidden, head), "fp32", [1, model.vocabulary])
        entries = self._op("Concat", *self._new_entries, axis=1)
        graph.output(NEW_CACHE, entries, shard.dtype, ["tokens", *cache_entry_shape(shard)])

    def _embed(self, table: str) -> str:
        """Each rank looks up the tokens in its share of the vocabulary; others give zeros."""
        length = len(self._shard.vocabulary)
        wanted = self._op("Sub", TOKENS, self._shard.rank * length)
        rows = self._op("Min", self._op("Max", wanted, 0), length - 1)
        mine = self._op("Unsqueeze", self._op("Equal", wanted, rows), [1])
        zeroed = self._op(
            "Mul",
            self._op("Gather", table, rows),
            self._graph.cast(mine, "bool", self._shard.dtype),
        )
        return self._collective("AllReduce", "model.embed_tokens", [zeroed], reduce_op="sum")[0]

    def _attention(self, hidden: str, layer: int) -> str:
        shard, size = self._shard, self._model.head_size
        projections = {"q_proj": shard.queries, "k_proj": shard.keys, "v_proj": shard.keys}
        queries, keys, values = self._project(hidden, projections, self._model.qkv_bias)
        queries = self._op("Reshape", queries, [0, shard.kv_heads, shard.queries_per_key, size])
        keys, values = (
            self._op("Reshape", x, [0, 1, shard.kv_heads, size]) for x in (keys, values)
        )
        queries = self._rotate(queries, "q_norm", self._query_rope)
        keys = self._with_past(self._rotate(keys, "k_norm", self._key_rope), 2 * layer)
        values = self._with_past(values, 2 * layer + 1)

        # The batch axes are the key/value head, then the queries that share it.
        scores = self._op(
            "MatMul",
            self._op("Transpose", queries, perm=[1, 2, 0, 3]),
            self._op("Transpose", keys, perm=[2, 1, 3, 0]),
        )
        scores = self._op("Add", self._widen(scores), self._masks[self._model.windows[layer]])
        weights = self._narrow(self._op("Softmax", scores, axis=-1))
        mixed = self._op("MatMul", weights, self._op("Transpose", values, perm=[2, 1, 0, 3]))
        mixed = self._op("Transpose", mixed, perm=[2, 0, 1, 3])
        return self._op("Reshape", mixed, [0, len(shard.queries)])

    def _with_past(self, new: str, slot: int) -> str:
        """All keys or values so far, as [positions, 1, key/value heads, head size]."""
        self._new_entries.append(new)
        past = self._op("Slice", CACHE, [slot], [slot + 1], [1])
        return self._op("Concat", past, new, axis=0)

    def _rotate(self, heads: str, norm: str, rope: list[str]) -> str:
        """Applies Qwen3's norm and the rotary embedding, in fp32."""
        size, heads = self._model.head_size, self._widen(heads)
        if self._model.qk_norm:
            heads = self._rms_norm(heads, f"{self._graph.scope}.{norm}", size)
        first, second = self._graph.split(heads, [size // 2] * 2, axis=-1)
        swapped = self._op("Concat", second, first, axis=-1)
        terms = self._op("Mul", heads, rope[0]), self._op("Mul", swapped, rope[1])
        return self._narrow(self._op("Add", *terms))

    def _mlp(self, hidden: str) -> str:
        projections = {"gate_proj": self._shard.mlp, "up_proj": self._shard.mlp}
        gate, up = map(self._widen, self._project(hidden, projections, self._model.mlp_bias))
        activated = self._op("Mul", gate, self._op("Sigmoid", gate))
        return self._narrow(self._op("Mul", activated, up))

    def _logits(self, hidden: str, head: str) -> str:
        last = self._op("Gather", hidden, [-1])
        mine = self._widen(self._op("Gemm", last, head, transB=1))
        (padded,) = self._collective("AllGather", "lm_head", [mine], axis=1)
        return self._op("Slice", padded, [0], [self._model.vocabulary], [1])

    def _project(self, hidden: str, projections: dict[str, Share], has_bias: bool) -> list[str]:
        """Several projections of the hidden state, by one GEMM."""
        scope, operands = self._graph.scope, [hidden]
        readers = {"weight": self._shard.rows} | ({"bias": self._shard.vector} if has_bias else {})
        for kind, read in readers.items():
            parts = [read(f"{scope}.{name}.{kind}", share) for name, share in projections.items()]
            name = f"{scope}.{'+'.join(projections)}.{kind}"
            operands.append(self._graph.weight(name, np.concatenate(parts)))
        sizes = [len(share) for share in projections.values()]
        return self._graph.split(self._op("Gemm", *operands, transB=1), sizes, axis=1)

    def _project_sum_and_norm(
        self, value: str, residual: str, projection: tuple[str, Share, bool], norm: str
    ) -> list[str]:
        """Ends an attention or MLP block, giving the next block's input and the new residual."""
        name, share, has_bias = projection
        name = f"{self._graph.scope}.{name}"
        weight = self._graph.weight(f"{name}.weight", self._shard.columns(f"{name}.weight", share))
        vectors = [f"{norm}.weight", f"{name}.bias"] if has_bias else [f"{norm}.weight"]
        inputs = [self._op("Gemm", value, weight, transB=1), residual]
        # The plugin adds a rank's own bias after the sum, so each rank holds all of it.
        inputs += [
            self._graph.weight(v, self._shard.vector(v, self._model.hidden)) for v in vectors
        ]
        fields = {"epsilon": self._model.epsilon, "has_bias": int(has_bias)}
        return self._collective("AllReduceRmsNorm", name, inputs, output_count=2, **fields)

    def _collective(
        self, operation: str, scope: str, inputs: list[str], output_count: int = 1, **fields: Any
    ) -> list[str]:
        name = f"{scope}/{operation}"
        outputs = [f"{name}:{index}" for index in range(output_count)]
        node = make_node(
            operation, inputs, outputs, name=name, world_size=self._shard.ranks, **fields
        )
        return self._graph.add(node)

    def _rms_norm(self, value: str, module: str, length: int) -> str:
        """A norm with no all-reduce before it, in fp32."""
        name = f"{module}.weight"
        weight = self._graph.weight(name, self._shard.vector(name, length).astype(np.float32))
        mean_square = self._op("ReduceMean", self._op("Mul", value, value), [-1])
        root = self._op("Sqrt", self._op("Add", mean_square, self._model.epsilon))
        return self._op("Mul", self._op("Div", value, root), weight)

    def _rope_tables(self, positions: str) -> list[str]:
        """What multiplies a head, and what multiplies it with its halves swapped."""
        model = self._model
        angles = np.outer(np.arange(model.context), model.rope_frequencies)[:, None, None, :]
        cos, sin = (
            self._op("Gather", self._graph.weight(name, table.astype(np.float32)), positions)
            for name, table in [("rope.cos", np.cos(angles)), ("rope.sin", np.sin(angles))]
        )
        halves = [(cos, cos), (self._op("Neg", sin), sin)]
        return [self._op("Concat", *pair, axis=-1) for pair in halves]

    def _mask(self, distances: str, window: int | None) -> str:
        """What to add to the scores, given how far each position lies behind each new token."""
        hidden = self._op("Less", distances, 0)
        if window:
            hidden = self._op("Or", hidden, self._op("Greater", distances, window - 1))
        return self._op("Where", hidden, _MASKED, 0.0)

    def _vocabulary_rows(self, name: str) -> str:
        return self._graph.weight(name, self._shard.rows(name, self._shard.vocabulary))

    def _widen(self, value: str) -> str:
        return self._graph.cast(value, self._shard.dtype, "fp32")

    def _narrow(self, value: str) -> str:
        return self._graph.cast(value, "fp32", self._shard.dtype)
