"""Ranks that take different routes through a correct program: they meet, or are told why not."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

import mdtrt.torch
from mdtrt.torch import _watchdog
from ranks import calls_in, on_ranks, plugin_calls
from samples import ours, reduced


def total(x, group):
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


def fused(function, *inputs, **options):
    module = make_fx(lambda *xs: function(*xs), tracing_mode="fake")(*inputs)
    return mdtrt.torch.fuse(module, **options)


def twin_groups_on_threads(rank):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    sums = [fused(lambda x, group=group: total(x, group), torch.ones(2)) for group in groups]
    results = {}

    def work(index):
        time.sleep(0.3 * (index != rank))  # The ranks start with different groups.
        results[index] = sums[index](torch.full((2,), 100.0**index)).tolist()

    threads = [threading.Thread(target=work, args=[index]) for index in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert results == {0: [2, 2], 1: [200, 200]}


def one_rank_reaches_the_recompile_limit(rank):
    def function(x, weight):
        gram, gathered = x.T @ x, torch.empty(6, 3)
        dist.all_reduce(gram)
        dist.all_gather_into_tensor(gathered, gram + rank)
        return gathered, torch.rms_norm(reduced(gram) + weight.diag(), [3], weight, 0.1)

    compiled, weight = torch.compile(function, dynamic=False), torch.tensor([1.0, 2.0, 3.0])
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in (4, 4 + rank):
            x = torch.arange(rows * 3.0).view(rows, 3)
            with plugin_calls() as calls:
                results = compiled(x, weight)
            last = "AllReduceRmsNorm" if rows == 4 else "AllReduce"  # Only compiled code fuses.
            assert sorted(calls.elements()) == ["AllGather", "AllReduce", last]
            with plugin_calls() as calls:
                torch.testing.assert_close(results, function(x, weight))
            assert not calls  # Code that nobody asked to compile stays with torch.


def one_rank_fuses_and_each_has_its_own_terms(rank):
    def block(a, w, residual, weight, bias):
        gemm = torch.nn.functional.linear(a, w)
        summed = reduced(gemm.view([(6, 8), (2, 3, 8)][rank])).view(residual.shape)
        y = torch.rms_norm(summed + bias + residual, [8], weight, 0.1 + rank)
        return (y, summed * 1) if rank else (y,)

    torch.manual_seed(rank)
    inputs = [torch.randn(shape) for shape in [(6, 5), (8, 5), (3, 2, 8), (8,), (8,)]]
    module = fused(block, *inputs, fuse_gemms=True)
    due = ["mdtrt::gemm_all_reduce_rms_norm", "mdtrt::gemm_all_reduce"][rank]
    assert calls_in(module.graph) == {due: 1}
    torch.testing.assert_close(module(*inputs), block(*inputs))


def compiled_ops_keep_their_order(rank):
    def function(x):
        first = ours.all_reduce(x, world_size=2, reduce_op="sum")
        theirs = reduced(x.double())
        second = ours.all_reduce(x * 100, world_size=2, reduce_op="sum")
        return (first + 1, theirs, second + 1) if rank else (second + 1, theirs, first + 1)

    mdtrt.torch.disable()
    results = torch.compile(function, fullgraph=True)(torch.ones(2))
    mdtrt.torch.enable()
    assert [y[0].item() for y in results] == ([3, 2, 201] if rank else [201, 2, 3])


def a_late_rank_is_waited_for(rank):
    module = fused(reduced, torch.ones(2))
    if rank:  # Sends and receives are not collectives, and the ranks make different ones.
        dist.send(torch.ones(1), 0)
        time.sleep(10 * _watchdog._PERIOD_SECONDS)
    else:
        dist.recv(torch.ones(1), 1)
    assert module(torch.ones(2)).tolist() == [2, 2]
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank else None
    time.sleep(10 * _watchdog._PERIOD_SECONDS)
    (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()
    assert module(torch.ones(2)).tolist() == [2, 2]


def resharding(rank):
    whole, name = torch.arange(48.0).view(2, 4, 6), dist.group.WORLD.group_name
    for old, new in [(1, 2), (2, 0), (0, 1)]:
        x = whole.chunk(2, old)[rank].clone()
        module = fused(
            lambda x, old=old, new=new: torch.ops._dtensor.shard_dim_alltoall(x, old, new, name), x
        )
        assert calls_in(module.graph) == {"mdtrt::all_to_all": 1}
        torch.testing.assert_close(module(x), whole.chunk(2, new)[rank])


def meet():
    torch._inductor.config.fallback_by_default = True  # Spares the tests a C++ compiler.
    _watchdog._PERIOD_SECONDS = 0.05
    dist.init_process_group("gloo")
    with torch.no_grad():
        for scenario in (
            twin_groups_on_threads,
            one_rank_reaches_the_recompile_limit,
            one_rank_fuses_and_each_has_its_own_terms,
            compiled_ops_keep_their_order,
            a_late_rank_is_waited_for,
            resharding,
        ):
            scenario(dist.get_rank())
    dist.barrier()


def test_ranks_that_differ_meet():
    on_ranks(2, meet)


def cannot_meet(how):
    _watchdog._PERIOD_SECONDS = 0.05
    dist.init_process_group("gloo")
    rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()
    splits = [[1, 1], [1, 3]][rank]
    x = torch.ones(sum(splits) if how == "splits" else 2)

    def exchange(x):
        return collectives.all_to_all_single(x, splits, splits, dist.group.WORLD)

    module = fused(exchange if how == "splits" else reduced, x)
    if how == "eager later":
        module(x)
    if rank == 0:
        with pytest.raises(mdtrt.Error, match="through torch"):
            module(x)
        with pytest.raises(mdtrt.Error):
            mdtrt.check()
        store.set("told", "")
    elif how == "splits":
        threading.Thread(target=exchange, args=[x], daemon=True).start()
    else:
        dist.all_reduce(x.clone(), async_op=True)
    if rank == 1 and how == "swapped":  # Its second sum would meet rank 0's first.
        with pytest.raises(mdtrt.Error, match="through torch"):
            module(x)
    store.wait(["told"])
    os._exit(0)  # torch would wait for its own collective.


@pytest.mark.parametrize("how", ["splits", "eager", "eager later", "swapped"])
def test_ranks_that_cannot_meet_are_told_why(how):
    # The library's own limits give another message, so only the watchdog can pass this.
    on_ranks(2, cannot_meet, how, MDTRT_TIMEOUT=30, MDTRT_CONNECT_TIMEOUT=30)


def dry_run():
    torch._inductor.config.fallback_by_default = True
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with plugin_calls() as calls:
        assert torch.compile(reduced)(torch.ones(2)).shape == (2,)
    assert not calls


def test_compiled_code_still_runs_on_the_fake_backend():
    on_ranks(1, dry_run)
