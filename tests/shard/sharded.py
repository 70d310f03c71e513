"""Running the ranks' models, and comparing them with onnxruntime's run of the original."""

import collections
import json

import numpy as np
import onnx
import onnxruntime

import mdtrt.onnx
from support import on_threads


def original_outputs(model, feeds):
    """By onnxruntime alone, which rewrites nothing."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def run_ranks(models, feeds, device="cpu"):
    """Each rank's outputs. `feeds` is one dictionary for all, or a list with each rank's."""

    def work(rank):
        evaluator = mdtrt.onnx.Evaluator(models[rank], device)
        try:
            return evaluator.run(feeds[rank] if isinstance(feeds, list) else feeds)
        except Exception as error:
            evaluator.world.abort(f"rank {rank}: {error}")
            raise

    return on_threads(len(models), work, "host" if device == "cpu" else "gpu")


def assert_close(found, expected, tolerance=1e-4, least_scale=0):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(theirs).max(initial=least_scale)
        assert np.abs(ours - theirs).max(initial=0) <= tolerance * scale


def assert_matches(models, original, feeds, **options):
    expected = original_outputs(original, feeds)
    for outputs in run_ranks(models, feeds):
        assert_close(outputs, expected, **options)


def split_and_compare(model, feeds, ranks, mode="tensor", **options):
    models = mdtrt.onnx.shard(model, ranks, mode)
    assert_matches(models, model, feeds, **options)
    return models


def collectives(model):
    """How many of each kind the model has. A fused sum also counts as a `sum`."""
    counts = collections.Counter(x.op_type for x in model.graph.node if x.domain == "mdtrt")
    counts["sum"] = sum(count for name, count in counts.items() if name.startswith("AllReduce"))
    return counts


def matrix_elements(model, least=65):
    """The elements of all weights with two axes or more."""
    sizes = (int(np.prod(x.dims)) for x in model.graph.initializer if len(x.dims) > 1)
    return sum(size for size in sizes if size >= least)


def split_ends(model):
    """The inputs and outputs that stay split, each with its `axis` and `indices`."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    return json.loads(entries.get("mdtrt.split", "{}"))
