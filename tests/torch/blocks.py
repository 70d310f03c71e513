"""The modules that the torch pass and the ONNX rewriter must fuse alike, on 2 ranks."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.tensor  # Defines shard_dim_alltoall.
from torch.distributed import _functional_collectives as collectives
from torch.nn.functional import dropout, layer_norm, rms_norm

from samples import reduced

B, S, H = 3, 10, 16
LAYER, RMS, PLAIN = "AllReduceLayerNorm", "AllReduceRmsNorm", "AllReduce"


@dataclasses.dataclass(frozen=True)
class Example:
    """`forward` takes a `Block`, x and r of [B, S, H], and m of [B, 3 * H]."""

    forward: Callable
    plugins: str  # Each call, with its flags or its axes.
    copies: int = 0  # The transposes and concats that stay.
    dtype: torch.dtype = torch.float32


class Block(torch.nn.Module):
    def __init__(self, example):
        super().__init__()
        self.example = example
        self.w, self.shift, self.bias, self.scale = (
            torch.nn.Parameter(row.to(example.dtype)) for row in torch.randn(4, H)
        )

    def forward(self, x, r, m):
        return self.example.forward(self, x, r, m)


def norm(x, *parameters):
    return layer_norm(x, [H], *parameters, eps=0.1)


def modulation(m):
    return m[:, None, :H], m[:, None, H : 2 * H], m[:, None, 2 * H :]


def pre_norm(p, x, r, _):
    r = r + dropout(reduced(x) + p.bias, 0.5, training=False)
    return norm(r, p.w, p.shift).relu() + r


def by_hand(p, x, r, _):
    r = reduced(x) + r
    mean = r.mean(-1, keepdim=True)
    variance = (r - mean).pow(2).mean(-1, keepdim=True)
    return p.w * ((r - mean) / torch.sqrt(variance + 0.1)) + p.shift


def with_var(p, x, r, _, unbiased=False):
    r = reduced(x) + r
    variance = r.var(-1, unbiased=unbiased, keepdim=True)
    return (r - r.mean(-1, keepdim=True)) * torch.rsqrt(variance + 0.1) * p.w


def with_var_mean(p, x, r, _):
    r = reduced(x) + r
    variance, mean = torch.var_mean(r, -1, correction=0, keepdim=True)
    return (r - mean) * torch.rsqrt(variance + 0.1) * p.w + p.shift


def adaptive(p, x, r, m):
    r = r + modulation(m)[0] * ((reduced(x) + p.bias) / 1.0)
    _, scale, shift = modulation(m.tanh())
    return norm(r) * (1 + scale) + shift, r


def adaptive_in_fp32(_, x, r, m):
    gate, scale, shift = modulation(m.float())
    r = (r.float() + reduced(x) * gate).type_as(r)
    return (norm(r.float()) * (1 + scale) + shift).type_as(r), r


def two_streams(p, x, r, _):
    image, text = reduced(x), reduced(x * 2)
    return norm(r + image, p.w), rms_norm(r * 2 + text, [H], p.w, 0.1)


def exchanged(x):
    flat = collectives.all_to_all_single(x.flatten(), None, None, dist.group.WORLD)
    return flat.reshape(x.shape)


def tokens_for_heads(x):
    batch, tokens, _ = x.shape
    x = x.reshape(batch, tokens, 2, 2, H // 4).permute(2, 1, 0, 3, 4).contiguous()
    return exchanged(x).flatten(0, 1).permute(1, 0, 2, 3).contiguous()


def ulysses(_, x, r, m):
    batch, tokens, _ = x.shape
    y = tokens_for_heads(x).cumsum(1)
    y = y.reshape(batch, 2, tokens, 2, H // 4).permute(1, 3, 0, 2, 4).contiguous()
    return exchanged(y).flatten(0, 1).permute(1, 2, 0, 3).contiguous().flatten(2)


def shard_dim_alltoall(x):
    return torch.ops._dtensor.shard_dim_alltoall(x, 1, 2, dist.group.WORLD.group_name)


def strided(_, x, r, m):
    y = exchanged(x.transpose(0, 2).contiguous()).transpose(0, 2)
    return (y * 2).transpose(0, 2).view(-1)


EXAMPLES = {
    "pre-norm": Example(pre_norm, f"{LAYER} bias shift"),
    "post-norm": Example(lambda p, x, r, _: norm(reduced(x) + r, p.w, p.shift), f"{LAYER} shift"),
    "no parameters": Example(lambda _, x, r, m: norm(r + reduced(x)), LAYER),
    "by hand": Example(by_hand, f"{LAYER} shift"),
    "with var": Example(with_var, LAYER),
    "with var_mean": Example(with_var_mean, f"{LAYER} shift"),
    "layer scale": Example(
        lambda p, x, r, _: norm((reduced(x) + p.bias) * p.scale + r, p.w, p.shift),
        f"{LAYER} bias gate shift",
    ),
    "adaptive": Example(adaptive, f"{LAYER} bias gate shift weight_offset"),
    "adaptive in fp32": Example(
        adaptive_in_fp32, f"{LAYER} gate shift weight_offset", dtype=torch.float16
    ),
    "gated RMSNorm": Example(
        lambda p, x, r, m: rms_norm(r + modulation(m)[0] * reduced(x), [H], p.w, 0.1), f"{RMS} gate"
    ),
    "adaptive RMSNorm": Example(
        lambda _, x, r, m: rms_norm(r + reduced(x), [H], None, 0.1) * (1 + modulation(m)[1]),
        f"{RMS} weight_offset",
    ),
    "two streams": Example(two_streams, f"{LAYER}, {RMS}"),
    "a scale for each token": Example(lambda _, x, r, m: norm(r + reduced(x)) * r, LAYER),
    "a gate for each token": Example(lambda _, x, r, m: norm(r + reduced(x) * r), PLAIN),
    "the unbiased variance": Example(lambda *inputs: with_var(*inputs, unbiased=True), PLAIN),
    "Ulysses": Example(ulysses, "AllToAll, AllToAll"),
    "Ulysses before attention": Example(
        lambda _, x, r, m: tokens_for_heads(x).transpose(1, 2).cumsum(2), "AllToAll", copies=1
    ),
    "DTensor": Example(lambda _, x, r, m: shard_dim_alltoall(x), "AllToAll"),
    "DTensor between transposes": Example(
        lambda _, x, r, m: shard_dim_alltoall(x.transpose(0, 1)).transpose(0, 1), "AllToAll"
    ),
    "chunks": Example(
        lambda _, x, r, m: torch.cat(exchanged(torch.stack(x.chunk(2, 2))).unbind(), 1), "AllToAll"
    ),
    "a view of the transposed result": Example(strided, "AllToAll", copies=1),
    "a mask": Example(lambda _, x, r, m: tokens_for_heads(x > 0).float(), "AllToAll"),
    "bytes": Example(
        lambda _, x, r, m: shard_dim_alltoall((x.abs() * 9).to(torch.uint8)).float(), "AllToAll"
    ),
}
