"""Copies around an all-to-all. NumPy runs each chain of steps, which gives the right values."""

import math

import numpy as np
import pytest
from onnx import helper, numpy_helper

import mdtrt
from mdtrt.onnx import Evaluator, make_node, rewrite
from support import make_model, on_threads

COPIES = {"Transpose", "Split", "Slice", "Concat"}


class Chain:
    """Builds a model, and computes each rank's tensor beside it. `x` holds distinct numbers."""

    def __init__(self, shape, ranks=2, dynamic=()):
        self.x = np.arange(ranks * math.prod(shape), dtype=np.int32).reshape(ranks, *shape)
        self.y, self.ranks, self._dynamic = list(self.x), ranks, dynamic
        self.nodes, self._constants, self.last = [], [], "x"

    def node(self, op_type, *inputs, count=1, **options):
        outputs = [f"t{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(
            helper.make_node(op_type, list(map(self._name, inputs)), outputs, **options)
        )
        return outputs if count > 1 else outputs[0]

    def _name(self, given):
        if isinstance(given, str):
            return given
        self._constants.append(numpy_helper.from_array(np.int64(given), f"c{len(self._constants)}"))
        return self._constants[-1].name

    def length(self, axis, of=None):
        return self.node("Shape", of or self.last, start=axis, end=axis + 1)

    def reshape(self, *shape, symbolic=None):
        target = self.node("Concat", *symbolic, axis=0) if symbolic else shape
        self.last, self.y = (
            self.node("Reshape", self.last, target),
            [y.reshape(shape) for y in self.y],
        )
        return self

    def transpose(self, *order):
        self.last = self.node("Transpose", self.last, perm=order)
        self.y = [y.transpose(order) for y in self.y]
        return self

    def rejoin(self, count, axis, concat_axis, order=None, sliced=False, stacked=False):
        size, order = self.y[0].shape[axis] // count, order or range(count)
        if sliced:
            pieces = [
                self.node("Slice", self.last, [i * size], [(i + 1) * size], [axis])
                for i in range(count)
            ]
        else:
            pieces = self.node("Split", self.last, count=count, axis=axis, num_outputs=count)
        if stacked:
            pieces = [self.node("Unsqueeze", piece, [concat_axis]) for piece in pieces]
        self.last = self.node("Concat", *(pieces[i] for i in order), axis=concat_axis)
        join = np.stack if stacked else np.concatenate
        self.y = [join([np.split(y, count, axis)[i] for i in order], concat_axis) for y in self.y]
        return self

    def exchange(self, axis=0, concat_axis=0):
        name, fields = f"e{len(self.nodes)}", {"axis": axis, "concat_axis": concat_axis}
        name = "exchange" if all(node.domain != "mdtrt" for node in self.nodes) else name
        self.nodes.append(
            make_node("AllToAll", [self.last], [name], name=name, world_size=self.ranks, **fields)
        )
        pieces = [np.split(y, self.ranks, axis) for y in self.y]
        self.last, self.y = (
            name,
            [np.concatenate(got, concat_axis) for got in zip(*pieces, strict=True)],
        )
        return self

    def model(self, *more_outputs):
        model = make_model(
            self.nodes, {"x": self.x[0]}, [self.last, *more_outputs], self._constants
        )
        for axis in self._dynamic:
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
        return model

    def copies_left(self, *more_outputs):
        """Rewrites and runs the model, and gives the nodes that still copy its data."""
        models = rewrite([self.model(*more_outputs)] * self.ranks, report=lambda _: None)
        assert rewrite(models, report=lambda _: None) == models
        results = on_threads(self.ranks, lambda r: Evaluator(models[r]).run({"x": self.x[r]})[0])
        for got, wanted in zip(results, self.y, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
        data, copies = {"x"}, []
        for node in models[0].graph.node:
            if node.input[0] in data and node.op_type != "Shape":
                data.update(node.output)
                copies += [node.op_type] * (node.op_type in COPIES)
        self.result = models[0]
        return copies


def ulysses(batch=3, **options):
    """Tokens for heads as diffusers trades them: [B, S/2, 4, 7] becomes [B, S, 2, 7]."""
    chain = Chain((batch, 5, 4, 7), **options).reshape(batch, 5, 2, 2, 7).transpose(2, 1, 0, 3, 4)
    return chain.reshape(-1).exchange().reshape(10, batch, 2, 7).transpose(1, 0, 2, 3)


@pytest.mark.parametrize("batch", [1, 3])
def test_ulysses_and_its_way_back_become_two_nodes(batch):
    chain = ulysses(batch).reshape(batch, 2, 5, 2, 7).transpose(1, 3, 0, 2, 4).exchange()
    assert chain.reshape(4, batch, 5, 7).transpose(1, 2, 0, 3).copies_left() == []
    chain = ulysses(batch)
    assert chain.copies_left() == []
    (node,) = chain.result.graph.node
    assert {it.name: it.i for it in node.attribute if "axis" in it.name} == {
        "axis": 2,
        "concat_axis": 1,
    }


@pytest.mark.parametrize("options", [{}, {"sliced": True}, {"stacked": True}])
def test_splits_and_concats_are_absorbed(options):
    chain = (
        Chain((2, 4, 9), ranks=3).rejoin(3, 2, 0, **options).exchange().rejoin(3, 0, 1, **options)
    )
    assert chain.copies_left() == []


def test_dynamic_lengths_are_followed_through_the_shapes_that_hold_them():
    chain = Chain((3, 10, 2, 7), dynamic=[0, 1])
    batch, tokens = chain.length(0), chain.node("Div", chain.length(1), [2])
    chain.reshape(3, 2, 5, 2, 7, symbolic=[batch, [2], tokens, [2, 7]]).transpose(1, 3, 0, 2, 4)
    shape = chain.node("Shape", chain.last)
    chain.reshape(-1).exchange().reshape(2, 2, 3, 5, 7, symbolic=[shape])
    chain.reshape(4, 3, 5, 7, symbolic=[[-1], chain.length(2), chain.length(3), [7]])
    chain.transpose(1, 2, 0, 3).reshape(15, 28, symbolic=[[-1, 28]])
    assert chain.copies_left() == []


def test_a_dynamic_axis_that_is_split_and_joined():
    chain = Chain((3, 4, 6), dynamic=[0, 1, 2]).rejoin(2, 2, 0).exchange().rejoin(2, 0, 1)
    assert chain.copies_left() == []


def test_the_transpose_of_attention_itself_stays_or_is_made_anew():
    assert ulysses().transpose(0, 2, 1, 3).copies_left() == ["Transpose"]
    merged = Chain((3, 5, 2, 2, 7)).transpose(2, 1, 0, 3, 4).exchange().reshape(10, 3, 2, 7)
    assert merged.transpose(1, 2, 0, 3).copies_left() == ["Transpose"]
    assert merged.result.graph.node[0].op_type == "AllToAll"


def test_what_others_need_stays():
    chain = ulysses()
    assert chain.copies_left("exchange") == ["Transpose"] * 2
    shape = chain.node("Shape", "exchange")
    assert chain.copies_left(shape) == ["Transpose"] * 2
    assert Chain((4, 6)).exchange().rejoin(2, 0, 1, order=[1, 0]).copies_left() == [
        "Split",
        "Concat",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_random_steps_keep_their_result_and_leave_at_most_as_many_copies(seed):
    random, absorbed = np.random.default_rng(seed), 0

    def rearrange(chain):
        for kind in random.integers(3, size=random.integers(4)):
            shape = chain.y[0].shape
            axis, other = map(int, random.integers(len(shape), size=2))
            if kind == 0:
                chain.transpose(*map(int, random.permutation(len(shape))))
            elif kind == 1 and shape[axis] % 2 == 0:
                chain.rejoin(2, axis, other, stacked=len(shape) < 4 and seed % 2)
            else:
                chain.reshape(*some_shape())

    def some_shape():
        cuts = np.sort(random.integers(6, size=random.integers(1, 4)))
        return [int(part.prod()) for part in np.split(random.permutation([2, 2, 2, 3, 3]), cuts)]

    for _ in range(12):
        chain, ranks = Chain(some_shape(), ranks=2 + seed // 2), 2 + seed // 2
        rearrange(chain)
        shape = chain.y[0].shape
        axis = random.choice([axis for axis, length in enumerate(shape) if length % ranks == 0])
        rearrange(chain.exchange(int(axis), int(random.integers(len(shape)))))
        saved = sum(node.op_type in COPIES for node in chain.nodes) - len(chain.copies_left())
        assert saved >= 0
        absorbed += saved
    assert absorbed >= 6


def test_ranks_that_order_their_pieces_differently_never_give_a_result():
    """Rank 0 transposes what it sends and receives, so rank 1 is due transposed pieces."""
    turned = Chain((2, 3, 3)).transpose(0, 2, 1).exchange().transpose(0, 2, 1)
    plain = Chain((2, 3, 3)).exchange()
    together = rewrite([turned.model(), plain.model()], report=lambda _: None)
    assert [node.op_type for node in together[0].graph.node].count("Transpose") == 2
    apart = [
        rewrite(it.model(), rank=r, report=lambda _: None) for r, it in enumerate([turned, plain])
    ]
    assert len(apart[0].graph.node) == 1
    with pytest.raises(mdtrt.Error, match="tag"):
        on_threads(2, lambda rank: Evaluator(apart[rank]).run({"x": plain.x[rank]}))
