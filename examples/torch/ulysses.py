"""A diffusion transformer from diffusers, split by its tokens, as one ONNX file for each rank.

torchrun --nproc-per-node 2 examples/torch/ulysses.py flux FOLDER

The models are tiny and random, so nothing is downloaded.
"""

import argparse
import copy
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

import mdtrt.torch
from common import compare, evaluate, job


def flux() -> tuple[Any, dict[str, Any]]:
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    return model, {
        "hidden_states": torch.randn(2, 24, 4),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(24, 3),
        "txt_ids": torch.randn(8, 3),
    }


def wan() -> tuple[Any, dict[str, Any]]:
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=32,
        num_layers=1,
        rope_max_seq_len=32,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 2, 8, 8),
        "timestep": torch.rand(2),
        "encoder_hidden_states": torch.randn(2, 12, 16),
    }


MODELS = {"flux": flux, "wan": wan}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()

with job() as device:
    whole, tensors = MODELS[arguments.model]()
    whole = whole.eval().to(device)
    inputs = {name: x.to(device) for name, x in tensors.items()} | {"return_dict": False}
    (expected,) = whole(**inputs)

    size = dist.get_world_size()
    mesh = dist.init_device_mesh(device.type, (1, size), mesh_dim_names=("ring", "ulysses"))
    model = copy.deepcopy(whole)
    config = diffusers.ContextParallelConfig(ulysses_degree=size, mesh=mesh)
    # diffusers divides by the number of GPUs, which may be 0 here.
    with mock.patch("torch.accelerator.device_count", lambda: torch.cuda.device_count() or 1):
        model.enable_parallelism(config=config)
    program = mdtrt.torch.export(model, (), inputs)
    compare(program.module()(**inputs)[0], expected)

    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / f"rank{dist.get_rank()}.onnx"
    torch.onnx.export(program, f=path, custom_translation_table=mdtrt.torch.onnx_translations())
    compare(evaluate(path, tensors)[0], expected.cpu())
