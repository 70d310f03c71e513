"""Several ranks: the pass keeps what each collective means, and process groups bind worlds."""

import gc
import json
import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.fx.experimental.proxy_tensor import make_fx

import mdtrt.torch
from mdtrt.torch import _groups, _meeting
from ranks import calls_in, on_ranks, plugin_calls
from samples import ours
from support import needs_gpu


def check_pass(function, x, count, modes=("real", "symbolic")):
    """The pass keeps the results, and makes `count` calls: all that there are, unless it is 0."""
    for mode in modes:
        module = mdtrt.torch.fuse(make_fx(function, tracing_mode=mode)(x))
        with plugin_calls() as calls:
            torch.testing.assert_close(module(x), function(x))
        left = calls_in(module.graph)
        assert calls.total() == count, left
        assert all(name.startswith("mdtrt::") == bool(count) for name in left), left


def compare_with_gloo():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.group.WORLD
    outer = dist.new_group([0, 2])
    x = torch.arange(1.0, 13).view(6, 2) * (rank + 1)

    def every(x):
        name = world.group_name
        return [
            *(collectives.all_reduce(x, op, world) for op in ("sum", "product", "min", "max")),
            collectives.all_gather_tensor(x, 1, world),
            collectives.reduce_scatter_tensor(x, "max", 0, world),
            collectives.all_to_all_single(x, None, None, world),
            collectives.broadcast(x, 2, world),
            *collectives.all_reduce_coalesced([x, x + 1], "sum", name),
        ]

    def in_subgroup(x):
        return collectives.all_reduce(x, "max", outer), collectives.broadcast(x, 1, outer)

    def uneven(x):
        return collectives.all_to_all_single(x, [rank + 1] * 3, [1, 2, 3], world)

    check_pass(every, x, 10)
    if rank != 1:
        check_pass(in_subgroup, x, 2)
    check_pass(uneven, x, 0, modes=["real"])
    dist.destroy_process_group()


def test_each_collective_keeps_its_op_and_group_and_uneven_splits_stay():
    on_ranks(3, compare_with_gloo)


def compare_rooted_with_gloo():
    dist.init_process_group("gloo")
    rank, outer = dist.get_rank(), dist.new_group([0, 2])

    def rooted(x):
        return [
            collectives.reduce(x, 1, "max", outer),
            collectives.gather(x, 1, outer),
            collectives.scatter(x, 1, outer),
        ]

    if rank != 1:
        check_pass(rooted, torch.arange(1.0, 13).view(6, 2) * (rank + 1), 3)
    dist.destroy_process_group()


@pytest.mark.skipif(not hasattr(collectives, "gather"), reason="this torch has no such collectives")
def test_collectives_with_a_root_keep_it():
    on_ranks(3, compare_rooted_with_gloo)


def sum_beside_nccl():
    rank = int(os.environ["RANK"])
    # So that NCCL accepts ranks that share a GPU.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    x = torch.arange(1000.0, device="cuda") * (rank + 1)
    expected = x.clone()
    dist.all_reduce(expected)
    assert torch.equal(ours.all_reduce(x, world_size=2, reduce_op="sum"), expected)
    dist.destroy_process_group()
    assert torch.equal(ours.all_reduce(x, world_size=2, reduce_op="sum"), expected)
    mdtrt.check()


@needs_gpu
def test_the_default_group_may_use_nccl():
    on_ranks(2, sum_beside_nccl, start="spawn")


def members(size):
    """The job's ranks that are bound now, by an eager op."""
    return ours.all_gather(torch.tensor([int(os.environ["RANK"])]), world_size=size).tolist()


def engine(size=2):
    """A plugin as an engine's context holds it: made once, in no world. It also lists ranks."""
    plugin = mdtrt.Plugin("AllGather", {"world_size": size})

    def run():
        tensors = torch.tensor([int(os.environ["RANK"])]), torch.zeros(size, dtype=torch.int64)
        given, due = (mdtrt.Tensor("int64", tuple(x.shape), x.data_ptr()) for x in tensors)
        plugin.enqueue([given], [due])
        return tensors[1].tolist()

    return run


def bind_and_rebind():
    run = engine()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert members(3) == [0, 1, 2]
    pairs = {ranks: dist.new_group(list(ranks)) for ranks in [(0, 1), (0, 2), (1, 2)]}
    mine = {ranks: group for ranks, group in pairs.items() if rank in ranks}
    for group in mine.values():
        worlds = _groups.binding_of(group).worlds
        worlds["gpu"] = worlds["host"]  # The world of engines, for a machine with no GPU.

    # Ranks move between their groups at different times, and come back to each.
    for ranks, group in [*mine.items()] * 2:
        with mdtrt.torch.process_group(group):
            assert members(2) == run() == list(ranks)
    (first, outer), (second, inner) = mine.items()
    with mdtrt.torch.process_group(outer):
        with pytest.raises(KeyError), mdtrt.torch.process_group(inner):
            assert _groups.current().ranks == list(second)
            raise KeyError
        assert _groups.current().ranks == list(first)
    assert members(3) == [0, 1, 2]
    with pytest.raises(mdtrt.Error, match="world_size 2, but the job has 3"):
        run()

    stranger = next(group for ranks, group in pairs.items() if rank not in ranks)
    for wrong, text in [("0", "not str"), (None, "not NoneType"), (stranger, "not int; new_group")]:
        with pytest.raises(TypeError, match=text), mdtrt.torch.process_group(wrong):
            pass

    with mdtrt.torch.process_group(outer):
        dist.barrier()
        dist.destroy_process_group()
        del pairs, mine, group, inner
        gc.collect()
        if rank in (0, 1):
            assert run() == [0, 1]
    assert members(3) == [0, 1, 2]
    mdtrt.check()


def test_groups_bind_engines_and_ops_and_may_be_destroyed_first():
    on_ranks(3, bind_and_rebind)


def meet_as_if_on_several_machines():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert members(3) == [0, 1, 2]
    hosts = ours.all_gather(torch.tensor([len(_meeting._served)]), world_size=3)
    assert hosts.sum() == 2  # One directory for each kind of memory.
    for absent in range(3):  # Whoever hosts, one pair meets without it.
        if rank != absent:
            pair = [other for other in range(3) if other != absent]
            met = ours.all_gather(torch.tensor([rank]), world_size=3, group=pair)
            assert met.tolist() == pair
    dist.barrier()


def test_a_job_that_spans_machines_meets_on_a_free_port():
    # torchrun says that each rank has a machine of its own, and the store is not at "localhost".
    on_ranks(3, meet_as_if_on_several_machines, LOCAL_WORLD_SIZE=1, MASTER_ADDR="127.0.0.2")


def meet_in_an_attempt(attempt: str, order: list[int]) -> None:
    """The ranks come in `order`. If it leaves one out, that has died and the attempt ends."""
    rank, address = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    if rank not in order:
        return
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # Machines count apart.
    store = dist.TCPStore(address, int(os.environ["MASTER_PORT"]))
    store.wait([f"{attempt}/{earlier}" for earlier in order[: order.index(rank)]])
    world = _meeting.make_world(dist.ProcessGroup(store, rank, 3), "host")
    store.set(f"{attempt}/{rank}", store.get("mdtrt/host"))
    store.wait([f"{attempt}/{other}" for other in order])
    assert len({store.get(f"{attempt}/{other}") for other in order}) == 1
    assert len(_meeting._served) == (rank == order[0] and os.environ["LOCAL_WORLD_SIZE"] == "1")
    if len(order) == 3:
        with world:
            assert engine(3)() == [0, 1, 2]
    store.set(f"{attempt}/done{rank}", "")
    store.wait([f"{attempt}/done{other}" for other in order])


def test_restarted_ranks_meet_anew_though_torchrun_keeps_its_store() -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.2", "MASTER_PORT": store.port, "LOCAL_WORLD_SIZE": 1}
    on_ranks(3, meet_in_an_attempt, "one machine", [0], **job | {"LOCAL_WORLD_SIZE": 3})
    on_ranks(3, meet_in_an_attempt, "machines joined", [0, 1], **job)
    on_ranks(3, meet_in_an_attempt, "the rank that died is first", [2, 0, 1], **job)
    host, port = json.loads(store.get("mdtrt/host"))[0].split(":")
    with socket.create_server((host, int(port))):
        on_ranks(3, meet_in_an_attempt, "the old port is taken", [1, 2, 0], **job)


def with_no_group():
    assert members(2) == [0, 1]


def test_with_no_process_group_the_launcher_gives_the_ranks():
    on_ranks(2, with_no_group)
