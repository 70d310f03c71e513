"""The build command: a checkpoint to a folder of ONNX models and engines."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from tqdm import tqdm

from mdtrt._engines import EngineBuilder, inspect_engines
from mdtrt._error import Error
from mdtrt._staging import RECORD, STAGE, staged_folder
from mdtrt.llm._architecture import read_architecture
from mdtrt.llm._checkpoint import Checkpoint
from mdtrt.llm._decoder import Decoder, cache_entry_shape
from mdtrt.llm._decoding import read_decoding
from mdtrt.llm._folder import (
    CACHE,
    MANIFEST,
    TOKENIZER,
    TOKENS,
    Manifest,
    rank_file,
    rank_file_names,
    read_manifest,
)
from mdtrt.llm._graph import Graph
from mdtrt.llm._identity import digests
from mdtrt.llm._shard import Shard
from mdtrt.llm._text import copies_in, read_tokenizer, save_tokenizer
from mdtrt.llm._weights import Weights
from mdtrt.onnx._nodes import field, plugins
from mdtrt.onnx._rewrite import finish

_STEP_TOKENS = 256  # Prompts go in pieces, which bounds the memory of the attention scores.


def build(
    model: str, ranks: int, out: Path, dtype: str, context: int | None, engines: bool
) -> None:
    checkpoint = Checkpoint(model)
    config = checkpoint.config()
    architecture = read_architecture(config, context)
    eos_token_ids, repetition_penalty = read_decoding(checkpoint.generation_config())
    tokenizer = _tokenizer(checkpoint, out)
    unrecorded = _unrecorded_files(out, checkpoint, tokenizer)
    builder = EngineBuilder() if engines else None
    weights = Weights(checkpoint, config)
    shards = [Shard(weights, architecture, dtype, rank, ranks) for rank in range(ranks)]

    names = [*rank_file_names(ranks, engines), MANIFEST]
    with staged_folder(out, names, unrecorded=unrecorded) as stage:
        folder = stage.path
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
        for shard in shards:
            _write_model(folder, shard)
        manifest = Manifest(
            model=checkpoint.name,
            model_id=_chain_and_stamp(folder, ranks),
            ranks=ranks,
            dtype=dtype,
            vocabulary=architecture.vocabulary,
            context=architecture.context,
            step_tokens=min(architecture.context, _STEP_TOKENS),
            cache_entry_shape=cache_entry_shape(shards[0]),
            eos_token_ids=eos_token_ids,
            repetition_penalty=repetition_penalty,
            tensorrt=builder.version if builder else None,
            files={},
        )
        if builder:
            _build_engines(builder, folder, manifest)
        dataclasses.replace(manifest, files=digests(folder.iterdir())).save(folder)
    _say(f"Built {out}")


def _tokenizer(checkpoint: Checkpoint, out: Path) -> Any:
    """None unless there is one to save: the models and engines are of use without it."""
    try:
        return read_tokenizer(checkpoint)
    except Error as error:
        if checkpoint.file(TOKENIZER):
            raise
        kept = f"will use the {TOKENIZER}" if (out / TOKENIZER).exists() else "needs one"
        _say(f"No tokenizer is saved: {error}; `generate` {kept} in {out}")
        return None


def _unrecorded_files(out: Path, checkpoint: Checkpoint, tokenizer: Any) -> list[str]:
    """Our files in an earlier build with no record of them. Raises if `out` is not a build."""
    if (out / MANIFEST).exists():
        earlier = read_manifest(out)
        if earlier.files:  # A copy, made without the hidden record.
            listed = [] if (out / RECORD).exists() else [out / name for name in earlier.files]
            found = digests(filter(Path.is_file, listed))
            return [MANIFEST, *dict(found.items() & earlier.files.items())]
        # Format 1 does not say who put a tokenizer there, but one that is a copy is not lost.
        names = rank_file_names(earlier.ranks, engines=bool(earlier.tensorrt))
        return [MANIFEST, *names, *copies_in(out, checkpoint, tokenizer)]
    present = {path.name for path in out.iterdir()} if out.is_dir() else set()
    if present and not present & {RECORD, STAGE}:
        raise Error(f"{out} holds files that mdtrt.llm did not write; choose another --out")
    return []


def _write_model(folder: Path, shard: Shard) -> None:
    path = rank_file(folder, shard.rank, "onnx")
    _say(f"[{shard.rank + 1}/{shard.ranks}] Writing {path.name}")
    with (
        rank_file(folder, shard.rank, "weights").open("wb") as weights,
        tqdm(total=len(shard.model.windows), unit="layer", leave=False, disable=None) as progress,
    ):
        graph = Graph(weights)
        Decoder(graph, shard).write(progress.update)
    onnx.save(graph.model(), path)


def _chain_and_stamp(folder: Path, ranks: int) -> int:
    """Gives the plugins' `model` field, which follows from every rank's nodes and weights."""
    paths = [rank_file(folder, rank, "onnx") for rank in range(ranks)]
    models = [ir.load(path) for path in paths]
    finish(models, report=lambda _: None)
    for model, path in zip(models, paths, strict=True):
        ir.save(model, path)  # The weights stay where they are.
    return int(field(plugins(models[0].graph)[0], "model"))


def _build_engines(builder: EngineBuilder, folder: Path, manifest: Manifest) -> None:
    pasts = (0, manifest.context // 2, manifest.context - 1)
    shapes = {
        TOKENS: [[1], [1], [manifest.step_tokens]],
        CACHE: [[past, *manifest.cache_entry_shape] for past in pasts],
    }
    plans = [rank_file(folder, rank, "plan") for rank in range(manifest.ranks)]
    for rank, plan in enumerate(plans):
        _say(f"[{rank + 1}/{len(plans)}] Building {plan.name} ({builder.version})")
        builder.build(rank_file(folder, rank, "onnx"), plan, shapes)
    inspect_engines(plans)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
