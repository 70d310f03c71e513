import functools

import pytest

from mdtrt.onnx import _evaluator


@pytest.fixture(autouse=True)
def bounded_waits(monkeypatch):
    """A rank that fails must not leave the others waiting for the default half hour."""
    monkeypatch.setenv("MDTRT_TIMEOUT", "120")
    monkeypatch.setenv("MDTRT_CONNECT_TIMEOUT", "120")


@pytest.fixture(autouse=True)
def nodes_run_as_written(monkeypatch):
    """onnxruntime would fuse a quantised weight into its GEMM, and round the other operand."""
    exact = functools.partial(_evaluator.Context, optimise=False)
    monkeypatch.setattr(_evaluator, "Context", exact)
