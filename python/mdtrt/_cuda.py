"""The little of the CUDA driver that running a model needs, through cuda-bindings."""

import os
from typing import TYPE_CHECKING, Any

from mdtrt._capi import release_with
from mdtrt._error import Error

if TYPE_CHECKING:  # The process that only starts the ranks need not load NumPy.
    from mdtrt._dtypes import Array

_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def has_gpu() -> bool:
    """Whether this process can use a GPU."""
    try:
        return _device_count() > 0
    except Error:
        return False


class Gpu:
    """This rank's GPU, and a stream on it. Use it inside `with`, which makes it current."""

    def __init__(self) -> None:
        device = _call("cuDeviceGet", local_rank() % _device_count())
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        with self:
            non_blocking = 1
            self.stream = int(_call("cuStreamCreate", non_blocking))
        release_with(self, _call, "cuStreamDestroy", self.stream)

    def __enter__(self) -> "Gpu":
        _call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", max(size, 1)))

    def free(self, address: int) -> None:
        _call("cuMemFree", address)

    def upload(self, address: int, array: "Array") -> None:
        self._copy("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes)

    def download(self, array: "Array", address: int) -> None:
        self._copy("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._copy("cuMemcpyDtoDAsync", destination, source, size)

    def synchronize(self) -> None:
        _call("cuStreamSynchronize", self.stream)

    def _copy(self, function: str, destination: int, source: int, size: int) -> None:
        if size:
            _call(function, destination, source, size, self.stream)
            self.synchronize()


def local_rank() -> int:
    """This process's place among its machine's ranks, as the launcher says."""
    for name in _LOCAL_RANK_VARIABLES:
        if value := os.environ.get(name):
            if not value.isdecimal():
                raise Error(f"{name} must be a rank, not {value!r}", "environment")
            return int(value)
    return 0


def _device_count() -> int:
    try:
        _call("cuInit", 0)
    except ImportError as error:
        raise Error("using the GPU needs `pip install cuda-bindings`", "environment") from error
    except RuntimeError as error:
        raise Error(f"there is no usable GPU: {error}", "environment") from error
    return int(_call("cuDeviceGetCount"))


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"{function} failed with {status.name}", "environment")
    return results[0] if results else None
