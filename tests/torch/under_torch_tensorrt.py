"""Tests that test_torch_tensorrt.py runs with a real Torch-TensorRT, TensorRT-RTX and no GPU.

What is not real: torch's answers about the GPU and its CUDA version, and the networks' calls that
add a plugin layer, which TensorRT-RTX and the lean runtime lack.
"""

import contextlib
import ctypes
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorrt_lean_bindings as lean
import tensorrt_rtx
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

import mdtrt
from ranks import calls_in, logged, on_ranks, plugin_calls
from support import tensorrt_headers

sys.modules["tensorrt"] = tensorrt_rtx  # Even beside the full product. 2.15 has no wheel for RTX.
sys.modules["tensorrt.plugin"] = None  # Broken in the RTX wheels.
os.environ["TRTLLM_PLUGINS_PATH"] = mdtrt.library_path()
assert not [it for it in lean.get_plugin_registry().all_creators if it.name == "AllGather"]
mock.patch("torch.cuda.get_device_capability", lambda *_: (8, 9)).start()
mock.patch("torch.cuda.current_device", lambda: 0).start()
with mock.patch("torch.version.cuda", "12.8"):
    import torch_tensorrt
    import tensorrt as trt  # isort: skip
    from torch_tensorrt.dynamo import CompilationSettings, lowering, partitioning
    from torch_tensorrt.dynamo._engine_cache import BaseEngineCache
    from torch_tensorrt.dynamo.backend import backends
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS, TRTInterpreter
    from torch_tensorrt.dynamo.conversion.impl import nccl_ops
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import ATEN_POST_LOWERING_PASSES
    from torch_tensorrt.dynamo.runtime import TorchTensorRTModule

    import mdtrt.torch
    from common import Block
    from mdtrt.torch import _groups, _ops
    from mdtrt.torch._operations import OPERATIONS
    from samples import Function, every_op, exported, ours, reduced, three_norms

RELEASE = tuple(map(int, torch_tensorrt.__version__.split(".")[:2]))
TYPES = {"fp32": trt.float32, "fp16": trt.float16, "bf16": trt.bfloat16}
TYPES |= {"int32": trt.int32, "fp8": trt.DataType.FP8, "fp4": trt.DataType.FP4}


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with torch.no_grad():
        yield
    dist.destroy_process_group()


@pytest.fixture
def layers(two_ranks):
    """The fields of each plugin that is added to a network."""
    added = []

    def add_plugin_v3(network, inputs, shape_inputs, plugin):
        """Takes what the bindings take, and gives inputs of the network as the layer's outputs."""
        assert all(isinstance(x, trt.ITensor) for x in [*inputs, *shape_inputs])
        assert isinstance(plugin, trt.IPluginV3)
        build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
        name, *pairs = build.metadata_string.replace(", ", ",").split()
        fields = {
            key: text if text.isalnum() and not text.isdigit() else json.loads(text)
            for key, text in (pair.split("=") for pair in pairs)
        }
        names = {dtype: name for name, dtype in TYPES.items()}
        given = [mdtrt.Tensor(names[x.dtype], tuple(x.shape)) for x in inputs]
        outputs = [
            network.add_input(f"plugin{len(added)}_{index}", TYPES[y.dtype], y.shape)
            for index, y in enumerate(mdtrt.Plugin(name, fields).describe_outputs(given))
        ]
        added.append({"plugin": name, "inputs": inputs, "outputs": outputs} | fields)
        kind = SimpleNamespace(name="PLUGIN_V3")
        return SimpleNamespace(type=kind, num_outputs=len(outputs), get_output=outputs.__getitem__)

    with mock.patch.object(trt.INetworkDefinition, "add_plugin_v3", add_plugin_v3, create=True):
        yield added


def lower(program):
    """The steps of torch_tensorrt.dynamo.compile up to its partitioner."""
    settings = CompilationSettings(min_block_size=1)
    program = lowering.pre_export_lowering(program, settings)
    module = program.run_decompositions(lowering.get_decompositions()).module()
    module = lowering.post_lowering(module, settings)
    DYNAMO_CONVERTERS.set_compilation_settings(settings)
    return module, settings


def nodes_left_to_torch(split):
    parts = [split, *(child for name, child in split.named_children() if "_run_on_gpu" in name)]
    return [str(n.target) for it in parts for n in it.graph.nodes if hasattr(n.target, "_schema")]


def convert(program):
    return make_network(*lower(program))


def make_network(module, settings):
    """Partitions, and converts the one engine that must result."""
    DYNAMO_CONVERTERS.set_compilation_settings(settings)
    split, _ = partitioning.fast_partition(module, min_block_size=1)
    assert nodes_left_to_torch(split) == []
    (engine,) = [child for name, child in split.named_children() if "_run_on_acc" in name]
    inputs = partitioning.construct_submodule_inputs(engine)
    interpreter = TRTInterpreter(engine, inputs, compilation_settings=settings)
    interpreter._construct_trt_network_def()
    return interpreter


def test_the_pass_fuses_inside_the_lowering_and_the_converters_make_plugins(layers):
    convert(three_norms()[0])
    assert [layer["plugin"] for layer in layers] == ["AllReduceRmsNorm"] * 3 + ["AllGather"]
    assert [layer["quant"] for layer in layers[:3]] == ["none", "fp8", "nvfp4"]
    assert layers[0]["epsilon"] == pytest.approx(1e-6) and layers[0]["group"] == [0, 1]


def test_torch_compile_fuses_a_dtensor_model(layers):
    def compile_module(module, _inputs, settings, **_):
        make_network(module, settings)
        engine = torch.fx.Graph()
        for node in module.graph.find_nodes(op="placeholder"):  # Later torches pass the mesh too.
            engine.placeholder(node.name)
        engine.output([engine.call_function(torch.zeros, (8, 64))])
        return torch.fx.GraphModule({}, engine)

    model, plan = Block(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, DeviceMesh("cpu", [0, 1]), plan, src_data_rank=None)
    options = {"use_distributed_mode_trace": True, "pass_through_build_failures": True}
    with mock.patch.object(backends, "compile_module", compile_module):
        torch.compile(model, backend="torch_tensorrt", options=options)(torch.ones(8, 64))
    assert [layer["plugin"] for layer in layers] == ["AllReduceRmsNorm"]
    # It must meet a rank that runs the same code eagerly.
    assert (layers[0]["rank"], layers[0].get("model", 0)) == (-1, 0)


def test_every_op_has_a_converter(layers):
    module, inputs, calls = every_op()
    convert(torch.export.export(module, inputs))
    assert [layer["plugin"] for layer in layers] == list(OPERATIONS)
    for layer, (_, _, kwargs) in zip(layers, calls, strict=True):
        assert {key: layer[key] for key in kwargs} == {
            k: pytest.approx(v) for k, v in kwargs.items()
        }


def test_a_recv_with_no_input_keeps_its_place(layers):
    def forward(x):
        ours.send(x, world_size=2)
        return ours.recv(world_size=2, root=1, dtype="fp32", shape=[4, 2]) + x

    convert(exported(forward, [], (torch.ones(2),)))
    send, recv = layers
    assert (send["plugin"], recv["plugin"], recv["inputs"]) == ("Send", "Recv", send["outputs"])


def test_bytes_stay_out_of_the_engine(layers):
    gather = Function(lambda x: ours.all_gather((x + 1).to(torch.uint8), world_size=2))
    module, _ = lower(torch.export.export(gather, (torch.ones(2),)))
    split, _ = partitioning.fast_partition(module, min_block_size=1)
    assert "mdtrt.all_gather.default" in nodes_left_to_torch(split)


def test_where_networks_take_no_plugins_our_ops_stay_in_torch(two_ranks):
    module, _ = lower(exported(lambda x: reduced(x + 1), [], (torch.ones(4, 2),)))
    split, _ = partitioning.fast_partition(module, min_block_size=1)
    assert nodes_left_to_torch(split) == ["mdtrt.all_reduce.default"]


@pytest.fixture
def disabled():
    mdtrt.torch.disable()
    yield
    mdtrt.torch.enable()


def of_constants(collective):
    """The graph that lowering leaves. No call may run meanwhile."""
    module = Function(lambda x: x + collective(torch.zeros(4, 2) + 1))
    with plugin_calls() as calls:
        graph = lower(torch.export.export(module, (torch.ones(4, 2),)))[0].graph
    assert not calls and calls_in(graph) == {"mdtrt::broadcast": 1}
    return graph


def test_a_collective_of_constants_does_not_run_while_compiling(two_ranks):
    graph = of_constants(lambda x: collectives.broadcast(x, 0, dist.group.WORLD))
    (broadcast,) = graph.find_nodes(op="call_function", target=ours.broadcast.default)
    assert broadcast.args[0].op == "get_attr"  # Other constants are still folded.


def test_nor_does_it_after_disable(two_ranks, disabled):
    of_constants(lambda x: ours.broadcast(x, world_size=2))


def independent_and_unread(x):
    first = ours.all_reduce(x, world_size=2, reduce_op="max")
    second = ours.broadcast(x, world_size=2)
    ours.gather_to_root(x, world_size=2)
    return second * 2 + first


def is_computed_from(network, tensor, source):
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    reached = {source.name}
    for layer in layers:
        inputs = filter(None, map(layer.get_input, range(layer.num_inputs)))
        if reached & {x.name for x in inputs}:
            reached |= {layer.get_output(index).name for index in range(layer.num_outputs)}
    return tensor.name in reached


def test_plugins_are_chained_and_an_unread_one_feeds_the_result(layers, disabled):
    interpreter = convert(exported(independent_and_unread, [], (torch.ones(4, 2),)))
    assert [layer["plugin"] for layer in layers] == ["AllReduce", "Broadcast", "GatherToRoot"]
    assert [layer.get("has_after", 0) for layer in layers] == [0, 1, 1]
    for earlier, later in itertools.pairwise(layers):
        assert later["inputs"][-1] is earlier["outputs"][-1]
    network = interpreter.ctx.net
    assert network.num_outputs == 1
    assert is_computed_from(network, network.get_output(0), layers[-1]["outputs"][-1])


@pytest.mark.parametrize("partition", [partitioning.fast_partition, partitioning.global_partition])
@pytest.mark.parametrize("returns", [True, False])
def test_partitions_keep_collectives_in_order(layers, partition, returns):
    """The first sum waits for an op that stays in torch, and the second would not."""

    def forward(x):
        first = ours.all_reduce(x.lgamma(), world_size=2, reduce_op="max")
        second = ours.broadcast(x + 1, world_size=2)
        ours.gather_to_root(x, world_size=2)
        return (second + 1, first + 1) if returns else ()

    x = torch.ones(4, 2)
    split, _ = partition(lower(torch.export.export(Function(forward), (x,)))[0], min_block_size=1)
    assert any("_run_on_acc" in name for name, _ in split.named_children())
    with mock.patch.object(_ops, "_run", side_effect=lambda call: [x.clone()]) as run:
        split(x)
    plugins = [call.args[0].operation.plugin for call in run.call_args_list]
    assert plugins == ["AllReduce", "Broadcast", "GatherToRoot"]


@pytest.mark.parametrize(
    ("options", "due"), [({"model_id": 7}, (0, 7)), ({"any_rank": True}, (-1, 0))]
)
def test_an_engine_of_an_exported_program_saves_its_rank_and_model(layers, options, due):
    mdtrt.torch.enable(**options)
    try:
        convert(exported(reduced, [], (torch.ones(4, 2),)))
    finally:
        mdtrt.torch.enable()
    assert [(layer["rank"], layer.get("model", 0)) for layer in layers] == [due]


def test_the_engine_cache_tells_our_fields_apart(two_ranks):
    def key(**changes):
        fields = {"world_size": 4, "reduce_op": "sum", "group": [0, 1]} | changes
        module = make_fx(lambda x: ours.all_reduce(x, **fields), tracing_mode="fake")(torch.ones(2))
        return BaseEngineCache.get_hash(module, [], CompilationSettings())

    changes = [{}, {"reduce_op": "max"}, {"group": [2, 3]}, {"rank": 1}, {"model": 5}]
    assert len({key(**it) for it in changes * 2}) == len(changes)


def run_a_refused_engine():
    """The engine stands in for one whose plugin fails, and whose status is dropped."""
    engine = TorchTensorRTModule.__new__(TorchTensorRTModule)
    torch.nn.Module.__init__(engine)
    with mock.patch.object(TorchTensorRTModule, "forward", lambda _, x: x):
        assert engine(5) == 5
        with mdtrt.World(memory="host", rank=0, size=2, rendezvous=f"alone {os.getpid()}"):
            plugin = mdtrt.Plugin("AllReduce", {"world_size": 2, "reduce_op": "sum"})
        x, y = ([mdtrt.Tensor("fp32", (2,), it.data_ptr(), it)] for it in torch.ones(2, 2))
        with contextlib.suppress(mdtrt.Error):
            plugin.enqueue(x, y)
        with pytest.raises(mdtrt.Error, match="rank 1"):
            engine(5)


def test_an_engine_raises_once_a_call_has_failed():
    on_ranks(1, run_a_refused_engine, start="fork", MDTRT_CONNECT_TIMEOUT=0.1)


def test_the_import_can_be_undone(two_ranks):
    passes = list(ATEN_POST_LOWERING_PASSES.passes)
    mdtrt.torch.disable()
    try:
        assert ATEN_POST_LOWERING_PASSES.passes == passes[1:]
        module, _ = lower(exported(reduced, [], (torch.ones(4, 2),)))
        assert not any("mdtrt" in name for name in calls_in(module.graph))
    finally:
        mdtrt.torch.enable()
    mdtrt.torch.enable()
    assert ATEN_POST_LOWERING_PASSES.passes == passes


@pytest.mark.skipif(RELEASE < (2, 12), reason="distributed_context came with 2.12")
def test_its_distributed_context_selects_our_group(two_ranks):
    context, alone = torch_tensorrt.distributed.distributed_context, dist.new_group([0])
    with context(alone):
        with context(dist.group.WORLD):
            assert _groups.current().ranks is None
        assert _groups.current().ranks == [0]
        assert torch_tensorrt.distributed._distributed.get_active_group() is alone
    assert _groups.current().ranks is None


@pytest.mark.skipif(RELEASE < (2, 13), reason="these ops came with 2.13")
def test_its_own_ops_become_ours(layers):
    theirs, group = torch.ops.tensorrt, dist.group.WORLD.group_name

    def forward(x):
        x = theirs.fused_nccl_all_gather(x, 2, group)
        x = theirs.fused_nccl_reduce_scatter(x, "min", 2, group)
        x = theirs.fused_nccl_all_reduce(x, "max", group)
        x = theirs.fused_nccl_all_to_all(x, None, None, group)
        return theirs.fused_nccl_gather(theirs.fused_nccl_scatter(x, 1, group), 0, group)

    module = mdtrt.torch.fuse(make_fx(forward, tracing_mode="fake")(torch.ones(4, 2)))
    assert all(name.startswith("mdtrt::") for name in calls_in(module.graph))
    convert(torch.export.export(Function(forward), (torch.ones(4, 2),)))
    assert [(it["plugin"], it.get("reduce_op", it.get("root"))) for it in layers] == [
        ("AllGather", None),
        ("ReduceScatter", "min"),
        ("AllReduce", "max"),
        ("AllToAll", None),
        ("ScatterFromRoot", 1),
        ("GatherToRoot", 0),
    ]


# ---- The stock fallback ----

stock_fallback = pytest.mark.skipif(RELEASE > (2, 11), reason="later releases do not use it")


@stock_fallback
@pytest.mark.parametrize(
    ("op", "members", "dropped"),
    [("sum", [0, 1], None), ("max", [0, 1], "reduce op"), ("sum", [0], "group")],
)
def test_it_is_denied_what_it_would_get_wrong(two_ranks, disabled, op, members, dropped):
    group = dist.new_group(members)
    module = Function(lambda x: collectives.reduce_scatter_tensor(x, op, 0, group) + 1)
    module, _ = lower(torch.export.export(module, (torch.ones(4, 2),)))
    (node,) = (node for node in module.graph.nodes if "fused_nccl" in str(node.target))
    with logged("info") as lines:
        assert (node in DYNAMO_CONVERTERS) == (dropped is None)
    assert [line.rpartition("drops its ")[2] for line in lines] == ([dropped] if dropped else [])


def legacy_creator(name):
    return lean.get_plugin_registry().get_plugin_creator(name, "1", "tensorrt_llm")


def legacy_plugin(name, **fields):
    kinds = {np.int8: lean.PluginFieldType.INT8, np.int32: lean.PluginFieldType.INT32}
    given = [lean.PluginField(key, it, kinds[it.dtype.type]) for key, it in fields.items()]
    return legacy_creator(name).create_plugin("allreduce", lean.PluginFieldCollection(given))


def from_the_stock_converter(converter):
    made = []

    def add_plugin_v2(inputs, plugin):
        assert isinstance(plugin, lean.IPluginV2)
        made.append(plugin)
        return mock.Mock()

    context = SimpleNamespace(net=SimpleNamespace(add_plugin_v2=add_plugin_v2))
    with mock.patch.object(nccl_ops, "trt", lean):
        converter(context, "target", None, "layer", ["x"])
    (plugin,) = made
    return plugin


def run_legacy_plugins(driver):
    def pointer(bound):  # pybind11 keeps it right after Python's own header.
        return ctypes.c_void_p.from_address(id(bound) + object().__sizeof__())

    def run(plugin, as_builder=False):
        output, number = np.zeros(18, np.float16), ctypes.c_int64
        addresses = (ctypes.c_void_p(array.ctypes.data) for array in (parts[rank], output))
        creator = legacy_creator(plugin.plugin_type)
        arguments = (as_builder, int(lean.float16), number(6), *addresses)
        length = driver.run_v2(pointer(creator), pointer(plugin), *arguments)
        assert length > 0
        return output[:length]

    rank, parts = int(os.environ["RANK"]), np.arange(18, dtype=np.float16).reshape(3, 6)
    zero, byte = np.zeros(1, np.int32), np.zeros(1, np.int8)
    as_in_2_12 = {"type_id": zero, "strategy": byte, "config": byte, "counter": zero}
    with mdtrt.World(memory="host"):
        gather = from_the_stock_converter(nccl_ops.nccl_gather)
        scatter = from_the_stock_converter(nccl_ops.nccl_reduce_scatter)
        reduce = legacy_plugin("AllReduce", group=np.arange(3, dtype=np.int32), **as_in_2_12)
        if rank == 0:  # A builder runs alone.
            assert np.isnan(run(reduce, as_builder=True)).all()
        np.testing.assert_array_equal(run(gather), parts.ravel())
        np.testing.assert_array_equal(run(scatter), parts.sum(0).reshape(3, 2)[rank])
        np.testing.assert_array_equal(run(reduce), parts.sum(0))

        # With our import a refused call lets its engine run on, so that NaN reaches the outputs.
        refused = legacy_plugin("AllReduce", group=np.arange(4, dtype=np.int32), **as_in_2_12)
        assert np.isnan(run(refused)).all()
        with pytest.raises(mdtrt.Error, match="world_size 4"):
            mdtrt.check()


@stock_fallback
def test_its_loader_and_converters_get_v2_plugins_that_work_across_ranks(tmp_path):
    assert torch_tensorrt.ENABLED_FEATURES.trtllm_for_nccl
    headers = tensorrt_headers()
    # The headers of TensorRT 10's generation, which are not those that the shim was built with.
    flags = ["-shared", "-fPIC", "-w", f"-I{headers}", f"-I{headers / 'TRT-RTX-1.4'}"]
    source = Path(__file__).with_name("run_v2.cpp")
    subprocess.run(["c++", "-std=c++17", *flags, source, "-o", tmp_path / "v2.so"], check=True)
    driver = ctypes.CDLL(str(tmp_path / "v2.so"))
    driver.run_v2.restype = ctypes.c_int64
    on_ranks(3, run_legacy_plugins, driver, start="fork")


@stock_fallback
def test_what_the_v2_creators_refuse():
    library, pair = ctypes.CDLL(mdtrt.library_path()), np.arange(2, dtype=np.int32)
    library.initTrtLlmPlugins.restype = ctypes.c_bool
    library.mdtrt_last_error.restype = ctypes.c_char_p
    assert library.initTrtLlmPlugins(None, b"tensorrt_llm")
    assert not library.initTrtLlmPlugins(None, b"other")
    assert legacy_plugin("AllReduce", type_id=pair[:1]) is None
    assert b"`group` must list" in library.mdtrt_last_error()
    assert legacy_plugin("AllReduce", group=pair, fusion_op=np.ones(1, np.int8)) is None
    assert b"AllReduceRmsNorm" in library.mdtrt_last_error()
