"""The command's work: split, write, check and build, into a folder that changes only at the end."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mdtrt._engines import EngineBuilder, inspect_engines
from mdtrt._error import Error
from mdtrt._staging import staged_folder
from mdtrt.onnx._files import data_file, write
from mdtrt.shard._check import Check
from mdtrt.shard._inputs import read_inputs
from mdtrt.shard._options import Options
from mdtrt.shard._placement import Split
from mdtrt.shard._report import lengths, report
from mdtrt.shard._sizes import Range
from mdtrt.shard._split import Sharding, read_source


def run(
    model: Path,
    out: Path,
    options: Options,
    *,
    engines: bool,
    check: bool,
    inputs: Path | None,
    ranges: Mapping[str, Range],
) -> None:
    files = [Path(f"rank{rank}.onnx") for rank in range(options.ranks)]
    plans = [file.with_suffix(".plan") for file in files] if engines else []
    names = [file.name for file in (*map(data_file, files), *plans, *files)]
    builder = EngineBuilder() if engines else None
    with staged_folder(out, names) as stage:
        _say(f"Reading {model}")
        source = read_source(model, options)
        given = read_inputs(inputs, source) if inputs else None
        _say(
            f"Planning {len(source.nodes)} nodes over {options.ranks} ranks, in {options.mode} mode"
        )
        sharding = Sharding(source, options, ranges, {k: x.shape for k, x in (given or {}).items()})
        if check:
            _say("Running the original")
        checker = Check(model, sharding, given) if check else None
        models = sharding.models()
        for rank, file in enumerate(files):
            _say(f"[{rank + 1}/{options.ranks}] Writing {file}")
            write(models[rank], stage.path / file)
        lines = list(report(sharding, models))
        verdict = "skipped"
        if checker:
            _say("Checking the ranks against the original")
            error = checker.run([stage.path / file for file in files])
            verdict = f"passed: off by {error:.0e} of the scale; {checker.tolerance:.0e} is allowed"
        for rank, plan in enumerate(plans):
            assert builder
            _say(f"[{rank + 1}/{options.ranks}] Building {plan} ({builder.version})")
            _build(builder, sharding, rank, stage.path / files[rank], stage.path / plan)
        if plans and sharding.plan.communicates and not options.dist_collective:
            inspect_engines(stage.path / plan for plan in plans)
    print(f"{'Check':<19}{verdict}", *lines, *_next_steps(sharding, out, engines), sep="\n")


def _build(builder: EngineBuilder, sharding: Sharding, rank: int, model: Path, plan: Path) -> None:
    try:
        builder.build(model, plan, _shapes(sharding, rank))
    except Error as error:
        profile = sharding.profile
        hint = "--no-engines writes only the ONNX models"
        if profile.most:
            hint += (
                f". The engine was to take from {lengths(sharding, profile.least)} to "
                f"{lengths(sharding, profile.most)}; change that with --length NAME=MIN:OPT:MAX"
            )
        raise Error(f"{error}; {hint}", error.kind) from error


def _shapes(sharding: Sharding, rank: int) -> dict[str, list[list[int]]]:
    """The least, the usual and the largest shape of each of a rank's dynamic inputs."""
    source, profile, shapes = sharding.source, sharding.profile, {}
    for x in filter(source.has_shape, source.graph.inputs):
        dims = source.dims(x)
        if any(dim.fixed is None for dim in dims):
            bounds = (profile.least, profile.usual, profile.most)
            shapes[x.name] = [[dim.estimate(sizes) for dim in dims] for sizes in bounds]
            if isinstance(at := sharding.plan.placement(x), Split):
                for shape in shapes[x.name]:
                    shape[at.axis] = int(sharding.shares.held[x][rank].sum())
    return shapes


def _next_steps(sharding: Sharding, out: Path, engines: bool) -> Iterator[str]:
    options, profile = sharding.options, sharding.profile
    if engines and profile.most:
        names = sharding.source.length_names
        spans = (f"{name} {profile.least[x]} to {profile.most[x]}" for x, name in names.items())
        yield f"The engines take {', '.join(spans)}."
    if options.dist_collective:
        yield f"Wrote {out}. To run it, give each rank's execution context an NCCL communicator."
        return
    shapes = [_shapes(sharding, rank) for rank in range(options.ranks)]
    flag, suffix = ("--loadEngine", "plan") if engines else ("--onnx", "onnx")
    words = [
        "mdtrt",
        "trtexec",
        "-n",
        str(options.ranks),
        "--",
        f"{flag}={out}/rank{{rank}}.{suffix}",
    ]
    if shapes[0] and all(own == shapes[0] for own in shapes):
        words.append("--shapes=" + ",".join(_for_trtexec(*item) for item in shapes[0].items()))
    yield f"Wrote {out}. To {'run' if engines else 'build and run'} the engines:"
    yield f"  {shlex.join(words)}"


def _for_trtexec(name: str, bounds: Sequence[Sequence[int]]) -> str:
    quoted = f"'{name}'" if ":" in name else name
    return f"{quoted}:{'x'.join(map(str, bounds[1]))}"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
