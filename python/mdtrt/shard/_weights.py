"""A rank's share of a weight, which is read only when it is written, a block at a time."""

import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from mdtrt.shard._placement import Indices

_BLOCK_BYTES = 1 << 26


class WeightShare(ir.LazyTensor):  # type: ignore[misc]
    def __init__(self, name: str, whole: ir.TensorProtocol, axis: int, indices: Indices) -> None:
        shape = list(whole.shape)
        shape[axis] = len(indices)
        super().__init__(self._read, whole.dtype, ir.Shape(shape), name=name)
        self._whole, self._axis, self._indices = whole, axis, indices

    def tofile(self, file: BinaryIO) -> None:
        if self.dtype.bitwidth < 8:  # A block might end within a byte.
            file.write(self.tobytes())
        else:
            for block in self._blocks():
                file.write(block.reshape(-1).view(np.uint8).data)

    def _read(self) -> ir.Tensor:
        return ir.Tensor(np.concatenate(list(self._blocks())), self.dtype, name=self.name)

    def _blocks(self) -> Iterator[np.ndarray]:
        whole, rows = self._whole, self.shape[0]
        step = rows
        if isinstance(whole, ir.ExternalTensor) and whole.dtype.bitwidth >= 8:
            step = max(1, _BLOCK_BYTES // max(1, math.ceil(whole.nbytes / whole.shape[0])))
        for start in range(0, rows, step):
            if self._axis == 0:
                block = whole.numpy().take(self._indices[start : start + step], 0)
            else:
                block = whole.numpy()[start : start + step].take(self._indices, self._axis)
            if isinstance(whole, ir.ExternalTensor):
                whole.release()  # Pages of a mapped file count as memory until it is closed.
            yield block
