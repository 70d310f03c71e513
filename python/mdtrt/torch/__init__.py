"""mdtrt for PyTorch: `torch.ops.mdtrt.*`, and their use by Inductor and Torch-TensorRT."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install mdtrt with its `torch` extra") from error

from mdtrt.torch import _eager, _groups, _inductor, _torch_tensorrt
from mdtrt.torch._export import export
from mdtrt.torch._groups import process_group
from mdtrt.torch._identity import Identity
from mdtrt.torch._onnx import onnx_translations
from mdtrt.torch._pass import Options, fuse

__all__ = ["disable", "enable", "export", "fuse", "onnx_translations", "process_group"]


def enable(
    *,
    fuse_norms: bool = True,
    fuse_gemms: bool = False,
    fuse_exchanges: bool = True,
    any_rank: bool = False,
    model_id: int | None = None,
) -> None:
    """Adds the pass to Inductor and Torch-TensorRT, beside any of the user's. The import does.

    The arguments are those of `fuse`. `any_rank` and `model_id` are for the engines that
    Torch-TensorRT builds from an exported program.
    """
    options = Options(fuse_norms, fuse_gemms, fuse_exchanges)
    identity = Identity(any_rank, model_id)
    _inductor.add_pass(options)
    _torch_tensorrt.add_pass(options, identity)
    _eager.is_rerouting = True


def disable() -> None:
    """Takes the pass out again. The ops, their converters and what was compiled keep working."""
    _inductor.remove_pass()
    _torch_tensorrt.remove_pass()
    _eager.is_rerouting = False


_groups.follow_default_group()
_eager.connect()
_torch_tensorrt.connect()
enable()
