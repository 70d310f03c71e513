"""Seeded random programs that differ between ranks give the same with the import as without it."""

import contextlib
import io
import random
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ranks import on_ranks, plugin_calls

RANKS, WIDTH = 3, 4
GROUPS = {"world": [0, 1, 2], "twin": [0, 1, 2], "outer": [0, 2], "upper": [1, 2]}


def statements(seed, rank):
    """One rank's program, as lines of Python. Every step leaves a [6, WIDTH] tensor in v{step}.

    All ranks draw the same collectives, and each draws its own ways to write and to read them.
    """
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    lines, values, results = [], ["v0", "v1"], ["v0"]
    for step in range(2, 8):
        group, x = shared.choice(list(GROUPS)), own.choice(values)
        kind, op = shared.choice(list(STEPS)), shared.choice(["sum", "max", "min"])
        size, root = len(GROUPS[group]), shared.randrange(len(GROUPS[group]))
        if kind in ("uneven shards", "uneven splits"):
            group, size = "world", RANKS
        if rank not in GROUPS[group]:
            continue
        words = {"x": x, "g": group, "op": repr(op), "size": size, "root": root}
        words["view"] = own.choice(["(6, 4)", "(24,)", "(2, 3, 4)"])
        words["other"] = own.choice(values)
        for line in STEPS[kind]:
            lines.append(line.format(y=f"v{step}", **words))
            if own.random() < 0.12:
                lines.append(own.choice(["print('logging')", "torch._dynamo.graph_break()"]))
        if own.random() < 0.75:  # Else nothing reads it on this rank.
            values.append(f"v{step}")
            results.insert(own.randrange(len(results) + 1), f"v{step}")
    return [*lines, f"return [{', '.join(f'{name} + 1' for name in results)}]"]


STEPS = {
    "reduce": ["{y} = wait(fc.all_reduce({x}.reshape{view}, {op}, {g})).view(6, 4)"],
    "in place": ["{y} = {x} * 2", "dist.all_reduce({y}, group={g})"],
    "gather": ["{y} = wait(fc.all_gather_tensor({x} + 1, 0, {g}))[-9:-3].clone()"],
    "scatter": ["{y} = wait(fc.reduce_scatter_tensor({x}, {op}, 0, {g})).repeat({size}, 1)"],
    "broadcast": ["{y} = wait(fc.broadcast({x}.reshape{view}, {root}, {g})).view(6, 4)"],
    "constant": ["{y} = wait(fc.all_reduce(torch.full((6, 4), rank + 1.0), {op}, {g}))"],
    "double": ["{y} = wait(fc.all_reduce({x}.double(), {op}, {g})).float()"],
    "exchange": ["{y} = wait(fc.all_to_all_single({x}, None, None, {g}))"],
    "uneven splits": [
        "splits = [[2, 2, 2], [2, 1, 3], [2, 3, 1]][rank]",
        "{y} = wait(fc.all_to_all_single({x}, splits, splits, {g}))",
    ],
    "uneven shards": [
        "rows = DTensor.from_local({x}[: 3 - 2 * (rank == 2)], mesh, [Shard(0)], **SEVEN_ROWS)",
        "{y} = rows.full_tensor()[1:] * 1",
    ],
    "norm": [
        "total = wait(fc.all_reduce({x}.reshape{view}, 'sum', {g})).view(6, 4)",
        "residual = total + weight * rank + {other}",
        "{y} = torch.rms_norm(residual, [4], weight, 0.5)",
    ],
}
STEPS["another norm"] = STEPS["norm"]


def run_programs(seeds, folder, with_import):
    if with_import:
        import mdtrt.torch  # noqa: F401
    torch._inductor.config.fallback_by_default = True  # Spares the tests a C++ compiler.
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    names = {name: dist.new_group(members) for name, members in GROUPS.items() if name != "world"}
    names |= {"world": dist.group.WORLD, "mesh": DeviceMesh.from_group(dist.group.WORLD, "cpu")}
    names |= {"torch": torch, "dist": dist, "fc": collectives, "wait": collectives.wait_tensor}
    names |= {"DTensor": DTensor, "Shard": Shard, "rank": rank}
    names["SEVEN_ROWS"] = {"shape": torch.Size([7, WIDTH]), "stride": (WIDTH, 1)}
    torch.manual_seed(rank)
    results = {}
    with plugin_calls() if with_import else contextlib.nullcontext({}) as calls, torch.no_grad():
        for seed in seeds:
            lines = statements(seed, rank)
            exec("\n    ".join(["def program(v0, v1, weight):", *lines]), names)
            inputs = [*torch.randn(2, 6, WIDTH), torch.randn(WIDTH)]
            program = names["program"]
            if with_import:
                torch._dynamo.reset()
                program = torch.compile(program)
            with contextlib.redirect_stdout(io.StringIO()):
                results[seed] = [y.clone() for y in program(*inputs)]
    assert bool(calls) == ("mdtrt.torch" in sys.modules) == with_import
    torch.save(results, folder / f"{with_import}{rank}.pt")
    dist.barrier()


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 30), marks=pytest.mark.slow)], ids=str
)
def test_the_import_changes_no_result(seeds, tmp_path):
    for with_import in (False, True):
        on_ranks(RANKS, run_programs, seeds, tmp_path, with_import)
    for rank in range(RANKS):
        due, got = (torch.load(tmp_path / f"{it}{rank}.pt") for it in (False, True))
        for seed in seeds:
            source = "\n".join(statements(seed, rank))
            torch.testing.assert_close(
                got[seed], due[seed], msg=lambda text, source=source: f"{text}\n{source}"
            )
