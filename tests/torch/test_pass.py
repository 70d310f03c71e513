"""The pass on one rank, where an all-reduce changes nothing: what it fuses and what it leaves."""

import pytest
import torch
import torch.distributed as dist
from torch._decomp import get_decompositions
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm

import mdtrt.torch
from ranks import calls_in, logged, plugin_calls
from samples import (
    exported,
    fp8_by_model_optimizer,
    nvfp4_by_model_optimizer,
    ours,
    reduced,
)

H = 32
FUSED, PLAIN = {"mdtrt::all_reduce_rms_norm": 1}, {"mdtrt::all_reduce": 1}
THEIRS = {"_c10d_functional::all_reduce": 1, "_c10d_functional::wait_tensor": 1}
FP8 = torch.float8_e4m3fn
NORMS = {
    "torch": lambda: torch.nn.RMSNorm(H, 0.1),
    "torch without weight or epsilon": lambda: torch.nn.RMSNorm(H, elementwise_affine=False),
    "llama": lambda: LlamaRMSNorm(H, 0.1),
    "qwen": lambda: Qwen2RMSNorm(H, 0.1),
    "gemma": lambda: GemmaRMSNorm(H, 0.1),
}


@pytest.fixture(autouse=True, scope="module")
def one_rank(job_environment):
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    with torch.no_grad():
        yield
    dist.destroy_process_group()


def make_norm(name="llama", dtype=torch.float32):
    norm = NORMS[name]().to(dtype)
    for weight in norm.parameters():
        weight.normal_()
    return norm


def check(function, inputs, due, decompositions=None, tolerance=1e-5):
    """The pass leaves exactly the calls `due`, and the same results."""
    module = mdtrt.torch.fuse(make_fx(function, decompositions)(*(x.clone() for x in inputs)))
    module.graph.lint()
    assert calls_in(module.graph) == due
    results = [run(*(x.clone() for x in inputs)) for run in (module, function)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_each_norm_is_fused_whole_and_decomposed(name, dtype):
    norm, tolerance = make_norm(name, dtype), 1e-5 if dtype == torch.float32 else 0.04
    x, residual, bias = torch.randn(2, 3, H).to(dtype), *torch.randn(2, 2, 3, H).to(dtype)

    def forward(norm, x, residual):
        residual = reduced(x) + residual
        return residual * 2, norm(residual)

    program = mdtrt.torch.fuse(exported(forward, [norm], (x, residual)))
    assert calls_in(program.graph) == FUSED
    longer = torch.randn(2, 5, 3, H).to(dtype)
    results = program.module()(*longer), forward(norm, *longer)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)

    def other_way_round(x, residual, bias):
        return norm(residual + (bias + reduced(x.view(6, H))).view(2, 3, H))

    decomposed = get_decompositions([torch.ops.aten._fused_rms_norm])
    check(other_way_round, (x, residual, bias[0, 0]), FUSED, decomposed, tolerance)


def test_the_norm_of_cuda_graphs_is_fused_unless_its_statistic_is_read():
    def forward(x, residual, weight):
        return torch.ops.aten._fused_rms_norm(reduced(x) + residual, [H], weight, 0.1)

    inputs = (*torch.randn(2, 3, H), torch.randn(H))
    check(lambda *inputs: forward(*inputs)[0], inputs, FUSED)
    check(forward, inputs, PLAIN)


def spelled_out(x, residual, weight, op="sum", axis=-1, power=2, alpha=1):
    total = reduced(x, op)
    r = torch.add(total, residual, alpha=alpha)
    variance = r.pow(power).mean(axis, keepdim=True)
    normed = r / (variance + 0.1).sqrt()
    return normed * weight, total, variance, normed


def written_meanwhile(x, residual, weight):
    total = reduced(x)
    x.zero_()
    return torch.rms_norm(total + residual, [H], weight, 0.1)


NEAR_MISSES = {
    "the sum is read": lambda *xs: spelled_out(*xs)[:2],
    "the variance is read": lambda *xs: spelled_out(*xs)[::2],
    "a maximum": lambda *xs: spelled_out(*xs, op="max")[0],
    "another axis": lambda *xs: spelled_out(*xs, axis=0)[0],
    "another power": lambda *xs: spelled_out(*xs, power=4)[0],
    "a scaled residual": lambda *xs: spelled_out(*xs, alpha=2)[0],
    "a broadcast residual": lambda x, r, w: spelled_out(x, r[:1], w)[0],
    "two axes": lambda x, r, w: torch.rms_norm(reduced(x) + r, [3, H], None, 0.1),
    "the input is overwritten": written_meanwhile,
}


def test_what_the_near_misses_depart_from_is_fused():
    check(lambda *xs: spelled_out(*xs)[0], (*torch.randn(2, 3, H), torch.randn(H)), FUSED)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_plain_all_reduce(name):
    inputs = (*torch.randn(2, 3, H), torch.randn(H))
    check(NEAR_MISSES[name], inputs, PLAIN)


@pytest.mark.parametrize(
    "function", [lambda *xs: spelled_out(*xs)[::3], lambda x, r, _: spelled_out(x, r, x)[0]]
)
def test_a_weight_that_cannot_be_taken_follows_the_fused_norm(function):
    check(function, (*torch.randn(2, 3, H), torch.randn(H)), FUSED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adaptive_layer_norm_is_fused_whole_and_decomposed(dtype):
    def forward(x, residual, gate, scale, shift):
        residual = residual + gate * reduced(x)
        return torch.layer_norm(residual, [H], eps=0.1) * (1 + scale) + shift, residual

    inputs = (*torch.randn(2, 2, 3, H).to(dtype), *torch.randn(3, 2, 1, H).to(dtype))
    for decompositions in (None, get_decompositions([torch.ops.aten.native_layer_norm])):
        tolerance = 1e-5 if dtype == torch.float32 else 0.04
        module = check(
            forward, inputs, {"mdtrt::all_reduce_layer_norm": 1}, decompositions, tolerance
        )
        assert not [node for node in module.graph.nodes if node.name.startswith(("add", "mul"))]


def test_a_layer_norm_takes_its_cast_to_fp8():
    def forward(x, residual, weight):
        y = torch.layer_norm(reduced(x) + residual, [H], weight, weight, 0.1)
        return (y / 0.25).to(FP8).float()

    random = torch.Generator().manual_seed(0)
    inputs = (*torch.randn(2, 3, H, generator=random), torch.randn(H, generator=random))
    assert quants(check(forward, inputs, {"mdtrt::all_reduce_layer_norm": 1})) == ["fp8"]


def test_a_gemm_stays_if_its_plugin_lacks_the_gate_or_the_modulation():
    def forward(x, w, modulation):
        gated = torch.rms_norm(x + modulation * reduced(x @ w.t()), [H], None, 0.1)
        return torch.rms_norm(x + reduced(gated @ w.t()), [H], None, 0.1) * modulation

    inputs = (torch.randn(2, 3, H), torch.randn(H, H), torch.randn(2, 1, H))
    module = mdtrt.torch.fuse(make_fx(forward)(*inputs), fuse_gemms=True)
    assert calls_in(module.graph) == {"mdtrt::all_reduce_rms_norm": 2}
    torch.testing.assert_close(module(*inputs), forward(*inputs), rtol=1e-4, atol=1e-4)


def test_a_type_that_the_plugins_lack_stays_with_torch():
    check(lambda x: reduced(x) + 1, [torch.randn(3).double()], THEIRS)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="`config` came with torch 2.16")
def test_a_collective_with_a_config_stays_with_torch():
    def reduced_with(config):
        ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        return lambda x: ops.wait_tensor(ops.all_reduce(x, "sum", name, config)) + 1

    check(reduced_with({}), [torch.randn(3)], PLAIN)
    check(reduced_with({"min_ctas": 1}), [torch.randn(3)], THEIRS)


def quants(module):
    return [node.kwargs["quant"] for node in module.graph.nodes if "quant" in node.kwargs]


@pytest.mark.parametrize(
    ("quantize", "due"),
    [
        (lambda y, scale: (y.float() / scale).clamp(-448, 448).to(FP8), "fp8"),
        (lambda y, scale: (y * (1 / scale)).clamp_min(-448).clamp_max(448).to(FP8), "fp8"),
        (lambda y, _: (y / 0.25).to(FP8), "fp8"),
        (lambda y, scale: (y / scale).clamp(-2, 2).to(FP8), "none"),
        (lambda y, scale: (y / scale).to(FP8).float() + y, "none"),
    ],
)
def test_a_cast_to_fp8_is_fused(quantize, due):
    norm, random = make_norm(), torch.Generator().manual_seed(0)
    inputs = (*torch.randn(2, 3, H, generator=random), torch.tensor(0.25))
    norm.weight.normal_(generator=random)
    module = check(lambda x, r, s: quantize(norm(reduced(x) + r), s).float(), inputs, FUSED)
    assert quants(module) == [due]


@pytest.mark.parametrize(
    ("quantize", "due", "scale", "error"),
    [
        (fp8_by_model_optimizer, "fp8", 8 / 448, 0.04),
        (nvfp4_by_model_optimizer, "nvfp4", 8 / 448 / 6, 0.15),
    ],
)
def test_model_optimizers_quantizers_are_fused(quantize, due, scale, error):
    norm, (x, r), amax = make_norm("torch"), torch.randn(2, 64, H), torch.tensor(8.0)
    norm.weight.uniform_(-1, 1)
    module = make_fx(lambda x, r, amax: quantize(norm(reduced(x) + r), amax))(x, r, amax)
    assert quants(mdtrt.torch.fuse(module)) == [due]

    scale, options = torch.tensor(scale), {"world_size": 1, "epsilon": 0.1, "quant": due}
    q, _, *blocks = ours.all_reduce_rms_norm(x, r, norm.weight, None, scale, **options)
    result = module(x, r, amax)
    torch.testing.assert_close(result, ours.dequantize(q, scale, *(blocks or [None]), x.dtype))
    assert 0 < (result - norm(x + r)).norm() < error * result.norm()


def test_a_sum_is_not_moved_past_another_collective():
    def forward(x, residual, weight, needs_second=False):
        first, second = reduced(x), reduced(x + 1, "max")
        residual = second * 2 if needs_second else residual * 2
        return torch.rms_norm(first + residual, [H], weight, 0.1), second

    def order(module):
        return [n.kwargs.get("reduce_op") for n in module.graph.nodes if "group" in n.kwargs]

    inputs = (*torch.randn(2, 3, H), torch.randn(H))
    assert order(check(lambda *xs: forward(*xs), inputs, FUSED | PLAIN)) == [None, "max"]
    module = check(lambda *xs: forward(*xs, True), inputs, {"mdtrt::all_reduce": 2})
    assert order(module) == ["sum", "max"]


@pytest.mark.parametrize(
    ("function", "due"),
    [
        (lambda *xs: spelled_out(*xs)[0], "are fused into all_reduce_rms_norm"),
        (
            NEAR_MISSES["the variance is read"],
            "plain all-reduce: output reads the inner value mean",
        ),
        (written_meanwhile, "plain all-reduce: a tensor is written in place"),
        (lambda x, *_: reduced(x), "plain all-reduce: it is no sum that a residual"),
        (lambda x, *_: reduced(x.double()), "stays with torch: mdtrt does not take torch.float64"),
        (lambda x, *_: (dist.all_reduce(x), x)[1], "no plugin stands for c10d::allreduce_"),
    ],
)
def test_the_log_says_what_was_done_and_why(function, due):
    with logged("info") as lines:
        mdtrt.torch.fuse(make_fx(function)(*torch.randn(2, 3, H), torch.randn(H)))
    assert sum(due in line for line in lines) == 1, lines


def test_norms_can_be_left_unfused():
    module = make_fx(lambda *xs: spelled_out(*xs)[0])(*torch.randn(2, 3, H), torch.randn(H))
    assert calls_in(mdtrt.torch.fuse(module, fuse_norms=False).graph) == PLAIN


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (2, 1, 3), (1,) * 9])
def test_a_result_has_its_shape_again_after_the_flat_call(shape):
    check(lambda x: reduced(x) + 1, [torch.randn(shape)], PLAIN if len(shape) < 9 else THEIRS)


def test_an_exported_program_keeps_its_values_without_sequences_and_nonzero():
    def forward(x):
        y = x.clone()
        y[x[:, 0] > 0, :] = 2
        first, second = torch.cat([y, reduced(x)]).split(x.shape[0])
        return second - 3 * first

    program, x = mdtrt.torch.fuse(exported(forward, [], (torch.ones(4, 3),))), torch.randn(9, 3)
    assert not [
        node for node in program.graph.nodes if node.name.startswith(("split", "index_put"))
    ]
    torch.testing.assert_close(program.module()(x), forward(x))


def test_no_tracer_runs_a_collective_of_constants():
    def forward(x):
        return x + ours.all_reduce(torch.tensor(1.0), world_size=1, reduce_op="sum")

    with plugin_calls() as calls:
        graphs = [make_fx(forward, tracing_mode="fake")(torch.ones(2)).graph]
        graphs.append(mdtrt.torch.fuse(exported(forward, [], (torch.ones(2),))).graph)
    assert not calls and [calls_in(graph) for graph in graphs] == [PLAIN, PLAIN]


def test_inductor_fuses_with_dynamic_shapes_and_the_import_can_be_undone():
    norm, seen = make_norm(), []

    def calls(rows):
        x, residual = torch.randn(2, rows, H)
        with plugin_calls() as counts:
            torch.testing.assert_close(compiled(x, residual), norm(x + residual))
        return counts

    compiled = torch.compile(lambda x, r: norm(reduced(x) + r), dynamic=True, fullgraph=True)
    mdtrt.torch.disable()
    assert config.post_grad_custom_pre_pass is None
    with config.patch(post_grad_custom_pre_pass=seen.append):
        mdtrt.torch.enable()
        mdtrt.torch.enable()
        assert calls(3) == calls(7) == {"AllReduceRmsNorm": 1}
        assert len(seen) == 1  # The user's pass ran, and one graph served both sizes.
        norm.variance_epsilon = 5.0
        assert calls(3) == {"AllReduceRmsNorm": 1}

        mdtrt.torch.disable()
        assert config.post_grad_custom_pre_pass == seen.append
    mdtrt.torch.enable()


def test_inductor_keeps_a_collective_that_nothing_reads():
    def forward(x):
        ours.reduce_to_root(x, world_size=1, reduce_op="sum")
        return x @ x

    with plugin_calls() as calls:
        torch.compile(forward, fullgraph=True)(torch.ones(16, 16))
    assert calls == {"ReduceToRoot": 1}


def test_a_recv_needs_no_tensor_and_takes_dynamic_lengths_from_one():
    pair = {"world_size": 2, "root": 1}

    def forward(x):
        fixed = ours.recv(**pair, dtype="bool", shape=[2, 3])
        ours.send(fixed, world_size=2)
        return (
            fixed,
            ours.recv(x, **pair, dtype="uint8", shape=[-1, 7]),
            ours.recv(x, **pair, dtype="fp16"),
        )

    program = mdtrt.torch.fuse(exported(forward, [], (torch.ones(4, 3),)))
    assert calls_in(program.graph) == {"mdtrt::recv": 3, "mdtrt::send": 1}
    x = next(iter(program.graph.nodes)).meta["val"]
    results = (node.meta["val"] for node in program.graph.output_node().args[0])
    due = [(torch.bool, (2, 3)), (torch.uint8, (x.shape[0], 7)), (torch.half, ())]
    assert [(y.dtype, y.shape) for y in results] == due
    assert ours.recv(torch.ones(1, device="meta"), **pair, dtype="fp32").device.type == "meta"


def test_inductor_fuses_an_adaptive_layer_norm():
    def forward(x, residual, modulation):
        gate, scale, shift = modulation[:, None].chunk(3, -1)
        residual = residual + gate * reduced(x)
        return torch.layer_norm(residual, [H]) * (1 + scale) + shift, residual

    compiled = torch.compile(forward, dynamic=True, fullgraph=True)
    for batch in (2, 5):
        inputs = (*torch.randn(2, batch, 3, H), torch.randn(batch, 3 * H))
        with plugin_calls() as calls:
            torch.testing.assert_close(compiled(*inputs), forward(*inputs))
        assert calls == {"AllReduceLayerNorm": 1}


def test_aot_inductor_keeps_torchs_collectives():
    graph = make_fx(lambda x: reduced(x) + 1)(torch.ones(2)).graph
    with torch._inductor.virtualized.V.set_aot_compilation(True):
        config.post_grad_custom_pre_pass(graph)
    assert calls_in(graph) == THEIRS


def test_bad_arguments_are_named():
    x = torch.ones(3)
    with pytest.raises(TypeError, match="not Linear; export it first"):
        mdtrt.torch.fuse(torch.nn.Linear(1, 1))
    with pytest.raises(mdtrt.Error, match=r"torch\.float64; cast it"):
        ours.all_gather(x.double(), world_size=1)
    with pytest.raises(mdtrt.Error, match="`reduce_op`"):
        ours.all_reduce(x, world_size=1, reduce_op="mean")
    with pytest.raises(mdtrt.Error, match="world_size 2, but the job has 1"):
        ours.all_gather(x, world_size=2)
    with pytest.raises(mdtrt.Error, match="does not divide"):
        ours.reduce_scatter(x.to("meta"), world_size=2, reduce_op="sum")
