"""One job exports and saves each rank's program, and another loads and runs it.

torchrun --nproc-per-node 2 examples/torch/save_and_load.py save FOLDER
torchrun --nproc-per-node 2 examples/torch/save_and_load.py load FOLDER
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mdtrt.torch
from common import Block, compare, job, uses_tensorrt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("step", choices=["save", "load"])
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()

with job() as device:
    model = Block().to(device)
    path = arguments.folder / f"rank{dist.get_rank()}.pt2"
    if arguments.step == "load":
        x = torch.randn(5, 64).to(device)
        compare(torch.export.load(path).module()(x), model(x))
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        inputs = (torch.randn(8, 64).to(device),)
        shapes = [{0: torch.export.Dim("rows", max=256)}]
        program = mdtrt.torch.export(model, inputs, dynamic_shapes=shapes)
        path.parent.mkdir(parents=True, exist_ok=True)
        if uses_tensorrt(device):
            import torch_tensorrt

            engine = torch_tensorrt.dynamo.compile(
                program, inputs, min_block_size=1, disable_tf32=True
            )
            torch_tensorrt.save(engine, str(path), inputs=inputs, retrace=False)
        else:
            torch.export.save(program, path)
