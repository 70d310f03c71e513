"""mdtrt's plugins in ONNX models."""

from mdtrt.onnx._evaluator import Evaluator
from mdtrt.onnx._nodes import make_node
from mdtrt.onnx._rewrite import rewrite
from mdtrt.shard._api import shard

__all__ = ["Evaluator", "make_node", "rewrite", "shard"]
