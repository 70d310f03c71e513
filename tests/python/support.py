"""What several test files share."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import mdtrt
from mdtrt._cuda import has_gpu
from mdtrt._files import command_path
from mdtrt._tensorrt import import_tensorrt

ROOT = Path(__file__).resolve().parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEAM = "The history of the steam engine begins"
needs_gpu = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
TRANSPORTS = {"cpu": "host", "cuda": "peer"}


def run(*command, status=0, timeout=600, **options):
    """Runs a command, and checks its exit status."""
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def python(*arguments, ranks=None, **options):
    """Runs Python, under `mdtrt run` if `ranks` is given."""
    launcher = [command_path(), "run", "-n", ranks, "--"] if ranks else []
    return run(*launcher, sys.executable, *arguments, **options)


def build_and_generate(folder, *build_options, interpreter=sys.executable, **options):
    """What `generate --json` prints for SmolLM2's 32 tokens after STEAM."""
    llm = [interpreter, "-m", "mdtrt.llm"]
    run(*llm, "build", SMOLLM, "--out", folder, *build_options, timeout=3600, **options)
    question = ["--prompt", STEAM, "--max-tokens", 32, "--json"]
    return json.loads(run(*llm, "generate", folder, *question, timeout=3600, **options).stdout)


def tensorrt_headers() -> Path:
    """The headers of each TensorRT release, in the crate that the shim takes its own from."""
    metadata = json.loads(run("cargo", "metadata", "--format-version=1", cwd=ROOT).stdout)
    (crate,) = (package for package in metadata["packages"] if package["name"] == "trtx-sys")
    return Path(crate["manifest_path"]).with_name("TensorRT-Headers")


def build_engine(model: Path) -> Path:
    """Builds an ONNX file into a plan beside it. Dynamic axes take 1 to 8."""
    mdtrt.load()
    trt = import_tensorrt()
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    assert parser.parse_from_file(str(model)), parser.get_error(0)
    profile = builder.create_optimization_profile()
    for x in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(x.name, *([rows if n < 0 else n for n in x.shape] for rows in (1, 4, 8)))
    config.add_optimization_profile(profile)
    plan = model.with_suffix(".plan")
    plan.write_bytes(builder.build_serialized_network(network, config))
    return plan


def on_threads(ranks, work, memory="host"):
    """The results of `work(rank)` in a world of threads."""
    world = mdtrt.World(memory=memory, threads=True)

    def in_world(rank):
        with world:
            return work(rank)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(in_world, range(ranks)))


def make_model(nodes, feeds, outputs, initializers=()):
    """A model whose inputs are like the arrays in `feeds`."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, initializers)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("mdtrt", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def for_rank(model, rank):
    """A copy for one rank of a world of threads, which take their rank from the nodes."""
    copy = onnx.load_from_string(model.SerializeToString())
    for field in (field for node in copy.graph.node for field in node.attribute):
        if field.name == "rank":
            field.i = rank
    return copy


def logits_after_each(step, pieces):
    """Feeds a runner pieces of a text, and gives the logits after each."""
    return np.concatenate([step(piece) for piece in pieces])


def reference_logits(checkpoint, pieces):
    """The same from transformers, unsharded, in fp32."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).float()
    with torch.no_grad():
        logits = model(torch.tensor([[token for piece in pieces for token in piece]])).logits
    return logits[0].numpy()[np.cumsum([len(piece) for piece in pieces]) - 1]
