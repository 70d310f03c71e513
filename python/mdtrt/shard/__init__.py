"""Splits an ordinary ONNX model over several GPUs: python -m mdtrt.shard, or mdtrt.onnx.shard."""
