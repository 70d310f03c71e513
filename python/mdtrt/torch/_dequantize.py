"""torch.ops.mdtrt.dequantize, which reads the fused norm's quantised results."""

import torch

from mdtrt._error import Error

NVFP4_BLOCK = 16


def _dequantize(
    q: torch.Tensor, scale: torch.Tensor, block_scales: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Reads the fused norm's FP8 or NVFP4. In an engine it is TensorRT's own Dequantize."""
    due = torch.float8_e4m3fn if block_scales is None else torch.float4_e2m1fn_x2
    if q.dtype != due:
        how = "without" if block_scales is None else "with"
        raise Error(f"dequantize {how} block scales takes {due}, not {q.dtype}")
    scale = scale.reshape(())
    if block_scales is None:
        return (q.float() * scale).to(dtype).contiguous()
    pairs = q.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).float()
    # E2M1 counts 0, 0.5, 1, 1.5, 2, then 3, 4, then 6. A table would need a copy to the GPU.
    steps = codes % 8
    values = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))
    values = torch.where(codes >= 8, -values, values).unflatten(-1, (-1, NVFP4_BLOCK))
    return (values * (block_scales.float() * scale)[..., None]).flatten(-2).to(dtype).contiguous()


torch.library.custom_op("mdtrt::dequantize", _dequantize, mutates_args=()).register_fake(
    _dequantize
)
DEQUANTIZE = torch.ops.mdtrt.dequantize.default
