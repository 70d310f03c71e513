"""A Hugging Face model with tp_plan="auto", as one ONNX file for each rank.

torchrun --nproc-per-node 3 examples/torch/to_onnx.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import mdtrt.torch
from common import compare, job

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()

with job() as device:
    whole: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, tp_plan="auto"
    )
    tokens = torch.randint(whole.config.vocab_size, (1, 8))
    inputs = {"input_ids": tokens.to(device), "use_cache": False}
    program = mdtrt.torch.export(model, (), inputs)
    compare(program.module()(**inputs).logits, whole(tokens).logits.to(device))

    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / f"rank{dist.get_rank()}.onnx"
    torch.onnx.export(program, f=path, custom_translation_table=mdtrt.torch.onnx_translations())
