"""The saved folder: its files' names, and its manifest. See docs/llm.md."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mdtrt._error import Error
from mdtrt._staging import STAGE

FORMAT = 2
MANIFEST = "mdtrt.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
DTYPES = ("fp32", "fp16", "bf16")
RANK_COUNTS = range(1, 9)

# The models' inputs and outputs.
TOKENS, CACHE = "input_ids", "cache"
LOGITS, NEW_CACHE = "logits", "new_cache"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What running a folder needs to know. docs/llm.md explains each key."""

    model: str
    model_id: int
    ranks: int
    dtype: str
    vocabulary: int
    context: int
    step_tokens: int
    cache_entry_shape: list[int]
    eos_token_ids: list[int]
    repetition_penalty: float
    tensorrt: str | None
    files: dict[str, str]
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    """Only format 1 has these, since it has no tokenizer_config.json."""

    def save(self, folder: Path) -> None:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        del content["special_tokens"]
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "model": lambda it: isinstance(it, str),
    "model_id": lambda it: type(it) is int,
    "ranks": lambda it: _is_count(it) and it in RANK_COUNTS,
    "dtype": lambda it: it in DTYPES,
    "vocabulary": _is_count,
    "context": _is_count,
    "step_tokens": _is_count,
    "cache_entry_shape": lambda it: type(it) is list and len(it) == 3 and all(map(_is_count, it)),
    "eos_token_ids": lambda it: type(it) is list and all(type(token) is int for token in it),
    "repetition_penalty": lambda it: type(it) in (int, float) and it > 0,
    "tensorrt": lambda it: isinstance(it, str | None),
    "files": lambda it: _is_table(it) and not any("/" in name for name in it),
    "special_tokens": _is_table,
}
# What each format has no key for.
_IMPLIED: dict[int, dict[str, Any]] = {
    1: {"model_id": 0, "repetition_penalty": 1.0, "files": {}},
    2: {"special_tokens": {}},
}


def rank_file(folder: Path, rank: int, extension: str) -> Path:
    return folder / f"rank{rank}.{extension}"


def rank_file_names(ranks: int, engines: bool) -> list[str]:
    extensions = ("onnx", "weights", "plan") if engines else ("onnx", "weights")
    return [rank_file(Path(), rank, it).name for rank in range(ranks) for it in extensions]


def read_manifest(folder: Path) -> Manifest:
    """Raises unless `folder` holds a finished build in a format that this version knows."""
    path = folder / MANIFEST
    if not path.is_file():
        state = "an unfinished build" if (folder / STAGE).is_dir() else f"no {MANIFEST}"
        raise Error(f"{folder} holds {state}; run `python -m mdtrt.llm build` to make it")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] not in _IMPLIED:
            raise Error(
                f"{folder} is in format {content['format']!r}, but this mdtrt reads formats 1 to "
                f"{FORMAT}; upgrade mdtrt, or build into another folder"
            )
        content |= _IMPLIED[content["format"]]
        for key, is_valid in _IS_VALID.items():
            if not is_valid(content[key]):
                raise ValueError(f"{key} cannot be {content[key]!r}")
        return Manifest(**{key: content[key] for key in _IS_VALID})
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path} is damaged ({cause}); build into another folder") from error
