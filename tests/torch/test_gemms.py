"""Fusing linear layers into their sums, on one rank."""

import pytest
import torch
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import linear, rms_norm

import mdtrt.torch
from ranks import calls_in
from samples import exported, reduced
from test_pass import one_rank  # noqa: F401

A, W, RESIDUAL, ROW = torch.randn(2, 3, 5), torch.randn(8, 5), torch.randn(2, 3, 8), torch.randn(8)


def fused(function, fuse_gemms=True):
    """The calls that the pass leaves, which must give the same results."""
    traced = make_fx(function)(A.clone(), W, RESIDUAL, ROW)
    module = mdtrt.torch.fuse(traced, fuse_gemms=fuse_gemms)
    module.graph.lint()
    torch.testing.assert_close(*(run(A.clone(), W, RESIDUAL, ROW) for run in (module, function)))
    return list(calls_in(module.graph)), str(module.graph).count("aten.mm")


def block(a, w, residual, row):
    return rms_norm(reduced(linear(a, w)) + row + residual, [8], row, 0.1)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda a, w, *_: reduced(linear(a, w)), "all_reduce"),
        (lambda a, w, *_: reduced(a[0] @ w.T), "all_reduce"),
        (block, "all_reduce_rms_norm"),
    ],
)
def test_gemms_are_fused_on_request(function, name):
    assert fused(function, fuse_gemms=False) == ([f"mdtrt::{name}"], 1)
    assert fused(function) == ([f"mdtrt::gemm_{name}"], 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, w, _, row: reduced(linear(a, w, row)),
        lambda a, w, *_: reduced(gemm := linear(a, w)) + gemm,
        lambda a, w, *_: reduced(a @ w.T.contiguous()),
        lambda a, w, *_: reduced(linear(a, w).view(3, 16)),
        lambda a, w, *_: reduced((linear(a, w), a.zero_())[0]),
    ],
)
def test_other_gemms_are_left(function):
    assert fused(function)[0] == ["mdtrt::all_reduce"]


def test_an_exported_gemm_keeps_its_dynamic_batch():
    def forward(layer, a):
        return reduced(layer(a))

    layer, longer = torch.nn.Linear(5, 8, bias=False), torch.randn(7, 3, 5)
    program = mdtrt.torch.fuse(exported(forward, [layer], (A,)), fuse_gemms=True)
    assert calls_in(program.graph) == {"mdtrt::gemm_all_reduce": 1}
    torch.testing.assert_close(program.module()(longer), layer(longer))


def test_enable_tells_inductors_pass_and_its_cache():
    keys = []
    for fuse_gemms, name in [(True, "gemm_all_reduce_rms_norm"), (False, "all_reduce_rms_norm")]:
        mdtrt.torch.enable(fuse_gemms=fuse_gemms)
        graph = make_fx(block)(A, W, RESIDUAL, ROW).graph
        config.post_grad_custom_pre_pass(graph)
        assert calls_in(graph) == {f"mdtrt::{name}": 1}
        keys.append(config.post_grad_custom_pre_pass.uuid())
    assert keys[0] != keys[1]
