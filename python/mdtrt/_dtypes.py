"""The library's tensor types in NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing

Array = numpy.typing.NDArray[Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp4": np.dtype(ml_dtypes.float4_e2m1fn),
    "bool": np.dtype(np.bool_),
    "uint8": np.dtype(np.uint8),
    "int8": np.dtype(np.int8),
    "int32": np.dtype(np.int32),
    "int64": np.dtype(np.int64),
}
