"""The `torch` runner gives transformers' logits. On the CPU it runs all but the capture."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mdtrt
from mdtrt.llm import _generate
from mdtrt.llm._build import build
from mdtrt.llm._folder import read_manifest
from mdtrt.llm._torch_runner import TorchStep
from support import needs_gpu, python, reference_logits
from tiny import VARIANTS, save_checkpoint

RANKS = 3
SAVED = Path(__file__).with_name("format1")
LONG = np.random.default_rng(0).integers(101, size=300).tolist()


@dataclasses.dataclass(frozen=True)
class Case:
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str = "fp32"
    tolerance: float = 1e-4
    pieces: tuple[list[int], ...] = ([100, 0, 47, 48, 63, 64, 5], [96], [31], [32, 15], [80])
    captures: int = 1


CASES = {name: Case(options) for name, options in VARIANTS.items()} | {
    "fp16": Case(dtype="fp16", tolerance=0.03),
    "bf16": Case(dtype="bf16", tolerance=0.25),
    "whole-context": Case(pieces=([7], [99], LONG[:60], [3], [50])),
    "two-buckets": Case(
        {"max_position_embeddings": 300},
        pieces=(LONG[:255], [1], [2], [3], LONG[258:290], [4]),
        captures=2,
    ),
    "long-prompt-and-window": Case(
        {"family": "Mistral", "sliding_window": 100, "max_position_embeddings": 600},
        pieces=(LONG[:256], LONG[256:], [5], [6]),
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("models")
    for name, case in CASES.items():
        checkpoint = save_checkpoint(root / "checkpoints" / name, **case.options)
        build(str(checkpoint), RANKS, root / name, case.dtype, context=None, engines=False)
    plan = {str(root / name): case.pieces for name, case in CASES.items()}
    (root / "plan.json").write_text(json.dumps(plan))
    return root


@pytest.fixture(
    scope="module",
    params=["host", *(pytest.param(name, marks=needs_gpu) for name in ("peer", "shm"))],
)
def transport(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def results(transport: str, models: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One job runs every case, because starting torch takes longer than all of them."""
    folder = tmp_path_factory.mktemp(transport)
    device = "cpu" if transport == "host" else "cuda"
    settings = {"MDTRT_TIMEOUT": "120", "MDTRT_CONNECT_TIMEOUT": "120", "OMP_NUM_THREADS": "1"}
    settings |= {"MDTRT_TRANSPORT": transport} if device == "cuda" else {}
    script = Path(__file__).with_name("torch_runner_rank.py")
    arguments = [script, device, "{rank}", models / "plan.json", folder]
    python(*arguments, ranks=RANKS, env=os.environ | settings)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_logits(name: str, transport: str, models: Path, results: Path) -> None:
    case = CASES[name]
    reports = [json.loads((results / f"{rank}.json").read_text())[name] for rank in range(RANKS)]
    expected = reference_logits(models / "checkpoints" / name, case.pieces)
    logits = np.array(reports[0]["logits"], np.float32)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=case.tolerance, strict=True)
    assert reports == [reports[0]] * RANKS

    on_gpu = transport != "host"
    assert reports[0]["how"] == {
        "transport": transport,
        "graph_captures": case.captures if on_gpu else 0,
        "graph_replays": sum(len(piece) == 1 for piece in case.pieces) if on_gpu else 0,
    }


def test_a_decoding_step_raises_once_a_rank_has_died(results: Path) -> None:
    for rank in range(1, RANKS):
        assert (results / f"{rank}.error").read_text().startswith("group_failed: ")


def test_generate_runs_a_folder_saved_in_format_1(
    monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setattr(_generate, "_choose_runner", lambda *_: ("torch", ""))
    _generate.generate(SAVED, "b c d", max_tokens=128, chat=True, as_json=True)
    result = json.loads(capfd.readouterr().out)
    assert result["token_ids"] == [11, 14, 3, 11, 11, 8, 18, 14, 3, 11, 11]
    counts = result["graph_captures"], result["graph_replays"]
    assert counts == ((0, 0) if result["transport"] == "host" else (1, 10))


class Recorder(TorchDispatchMode):
    """Keeps what a CUDA graph would fix: each call, with its shapes and numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any]] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        fixed = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.size, args)
        self.calls.append((str(op), fixed))
        return op(*args, **kwargs or {})


def test_decoding_steps_make_the_same_calls_and_read_nothing_on_the_host(tmp_path: Path) -> None:
    checkpoint = save_checkpoint(tmp_path / "checkpoint", **VARIANTS["qwen2"])
    build(str(checkpoint), 1, tmp_path / "built", "fp16", context=None, engines=False)
    with mdtrt.World(memory="host", threads=True):
        step = TorchStep(tmp_path / "built", 0, read_manifest(tmp_path / "built"), "cpu")
    recordings = []
    for token in (5, 6):
        step([token])
        with Recorder() as recorder:
            step._replay()
        recordings.append(recorder.calls)
    assert recordings[0] == recordings[1]
    names = {name.split(".")[1] for name, _ in recordings[0]}
    assert "index_copy_" in names
    assert not names & {"_local_scalar_dense", "nonzero", "lift_fresh"}


def test_a_foreign_operator_is_named(tmp_path: Path) -> None:
    folder = shutil.copytree(SAVED, tmp_path / "edited")
    model = onnx.load(folder / "rank0.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    onnx.save(model, folder / "rank0.onnx")
    with (
        mdtrt.World(memory="host", threads=True),
        pytest.raises(mdtrt.Error, match=r"rank0\.onnx has a Tanh node"),
    ):
        TorchStep(folder, 0, read_manifest(folder), "cpu")


@pytest.mark.parametrize(
    ("fake_torch", "runner", "cause"),
    [
        ("from unittest.mock import Mock; ones = Mock()", "torch", "(the folder has no engines)"),
        ("raise ModuleNotFoundError('no torch')", "cuda", "ModuleNotFoundError: no torch"),
        ("def ones(*_, device): raise RuntimeError('old driver')", "cuda", "old driver"),
        ("import os; os._exit(3)", "cuda", "status 3"),
    ],
    ids=["usable", "missing", "unusable", "silent"],
)
def test_torch_is_chosen_if_it_can_use_the_gpu(
    fake_torch: str, runner: str, cause: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "torch.py").write_text(fake_torch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(_generate, "has_gpu", lambda: True)
    chosen, reason = _generate._choose_runner(SAVED, read_manifest(SAVED))
    assert chosen == runner and cause in reason and "\n" not in reason
    assert ("`pip install torch`" in reason) == (runner == "cuda")
