"""Runs the files that were written, with the ranks as threads, and compares with the original."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt._world import World
from mdtrt.onnx import _rewrite
from mdtrt.onnx._files import load
from mdtrt.onnx._program import Context, Program
from mdtrt.shard._inputs import make_inputs
from mdtrt.shard._rank import SPLIT_KEY
from mdtrt.shard._split import Sharding
from mdtrt.shard._widen import widen, widened

Arrays = Mapping[str, Any]

_TOLERANCE = 1e-4
_QUANTISED_TOLERANCE = 5e-2  # Another order of summing moves some values to the next step.
_REMEDY = "give real inputs with --inputs FILE.npz, or skip the check with --no-check"


class Check:
    """Runs the original at once, so that inputs which it refuses cost no more work."""

    def __init__(self, original: Path, sharding: Sharding, given: Arrays | None) -> None:
        source = sharding.source
        self._is_native = sharding.options.dist_collective and sharding.plan.communicates
        self._is_given = given is not None
        quantises = (x for x in source.nodes if x.op_type.endswith("QuantizeLinear"))
        is_quantised = any(x.inputs[0] not in source.constants for x in quantises)
        self.tolerance = _QUANTISED_TOLERANCE if is_quantised else _TOLERANCE
        runner, failures = _Runner(load(original)), []
        made_up = (make_inputs(source, sizes) for sizes in sharding.profile.examples)
        for inputs in made_up if given is None else [given]:
            self._inputs = inputs
            try:
                self._expected = runner.run(inputs)
                break
            except Error as error:
                failures.append(error)
        else:
            raise Error(f"the original does not run on {self._these}: {failures[0]}; {_REMEDY}")
        for name, values in self._expected.items():
            if any(x.dtype.kind == "f" and x.size and np.isnan(x).all() for x in _tensors(values)):
                raise Error(f"the original's {name} is all NaN on {self._these}; {_REMEDY}")

    def run(self, paths: Sequence[Path]) -> float:
        """The largest error, as a share of its output's scale."""
        models = [load(path) for path in paths]
        if self._is_native:
            _rewrite.rewrite_together(models, _rewrite.Options(report=lambda _: None))
        worst = 0.0
        for rank, outputs in enumerate(self._run_ranks(models)):
            for name, expected in _shares(self._expected, models[rank]).items():
                error = max(map(_error, _tensors(outputs[name]), _tensors(expected)), default=0)
                if not error <= self.tolerance:
                    raise Error(
                        f"the check failed: on {self._these}, rank {rank}'s {name} differs from "
                        f"the original's by {error:.2g} of its scale, where {self.tolerance:g} is "
                        "allowed. A model that draws random numbers or magnifies rounding does "
                        f"that; {_REMEDY}"
                    )
                worst = max(worst, error)
        return worst

    @property
    def _these(self) -> str:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in self._inputs.items())
        return f"the {'given' if self._is_given else 'generated'} inputs ({shapes})"

    def _run_ranks(self, models: Sequence[ir.Model]) -> list[Arrays]:
        world = World(memory="host", threads=True)
        with world:
            runners = [_Runner(model) for model in models]
        results: dict[int, Arrays] = {}
        failures: list[tuple[int, Exception]] = []

        def work(rank: int) -> None:
            try:
                results[rank] = runners[rank].run(_shares(self._inputs, models[rank]))
            except Exception as error:
                failures.append((rank, error))
                world.abort(f"rank {rank} failed")  # The others would wait for it.

        threads = [threading.Thread(target=work, args=[r], daemon=True) for r in range(len(models))]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.1)  # A signal that another thread took does not end an endless wait.
        for rank, error in failures[:1]:
            if isinstance(error, Error):
                raise Error(f"the check failed: rank {rank} does not run: {error}") from error
            raise error
        return [results[rank] for rank in range(len(models))]


class _Runner:
    def __init__(self, model: ir.Model) -> None:
        widen(model)
        self._graph, self._context = model.graph, Context(model, None, optimise=False)
        self._program = Program(model.graph, self._context)

    def run(self, inputs: Arrays) -> Arrays:
        weights = self._context.weights
        feeds = [
            widened(inputs[x.name]) if x.name in inputs else weights[x] for x in self._graph.inputs
        ]
        outputs = self._program.run(weights, feeds)
        return {x.name: y for x, y in zip(self._graph.outputs, outputs, strict=True)}


def _shares(arrays: Arrays, model: ir.Model) -> Arrays:
    """What a rank has of inputs or outputs, of which some may stay split."""
    split = json.loads(model.metadata_props.get(SPLIT_KEY, "{}"))
    return {name: x.take(**split[name]) if name in split else x for name, x in arrays.items()}


def _tensors(output: Any) -> list[Array]:
    """An output may also be a sequence, or an empty optional."""
    return [] if output is None else output if isinstance(output, list) else [np.asarray(output)]


def _error(found: Array, expected: Array) -> float:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return np.inf
    is_quantised = expected.dtype.itemsize == 1 and expected.dtype != bool
    if is_quantised:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    elif expected.dtype.kind != "f":
        return 0.0 if np.array_equal(found, expected) else np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(found[finite] - expected[finite]).max(initial=0)
    return float(difference / (np.abs(expected[finite]).max(initial=0) or 1))
