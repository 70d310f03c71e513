"""The weights that transformers would load from a checkpoint, read a slice at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from mdtrt._dtypes import Array
from mdtrt._error import Error
from mdtrt.llm._checkpoint import Checkpoint

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_PREFIX = "model."
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_COMPARED_ROWS = 4096


class Weights:
    """A model's tensors, by the names that its class for causal language modelling gives them."""

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._checkpoint = checkpoint.name
        self._places: dict[str, tuple[Path, str]] = {}
        # An index only lists the files. What each holds, they say themselves.
        for path in _files(checkpoint, getattr(config, "transformers_weights", None)):
            with _opened(path) as file:
                self._places |= {_full_name(key): (path, key) for key in file.keys()}  # noqa: SIM118
        self.tied = bool(config.tie_word_embeddings) and self._tie(
            (config.vocab_size, config.hidden_size)
        )

    def read(self, name: str, shape: tuple[int, ...], axis: int, span: range) -> Array:
        """The indices `span` along `axis` of a tensor that must have `shape`."""
        if name not in self._places:
            raise Error(f"{self._checkpoint} lacks the weight {name}, which config.json implies")
        path, key = self._places[name]
        # Opened each time: pages stay resident for as long as the file stays mapped.
        with _opened(path) as file:
            tensor = file.get_slice(key)
            dtype, found = tensor.get_dtype(), tuple(tensor.get_shape())
            if dtype not in _FLOAT_TYPES:
                raise Error(f"{name} is {dtype}; supported are {', '.join(_FLOAT_TYPES)}")
            if found != shape:
                raise Error(f"{name} has the shape {found}, but config.json implies {shape}")
            part: Array = tensor[(slice(None),) * axis + (slice(span.start, span.stop),)]
            return part

    def _tie(self, shape: tuple[int, int]) -> bool:
        """Either tensor stands for both, unless both are there and differ."""
        if HEAD not in self._places:
            return True
        if self._places.setdefault(EMBEDDINGS, self._places[HEAD]) == self._places[HEAD]:
            return True
        rows = range(shape[0])
        spans = (rows[start : start + _COMPARED_ROWS] for start in rows[::_COMPARED_ROWS])
        return all(
            np.array_equal(self.read(EMBEDDINGS, shape, 0, span), self.read(HEAD, shape, 0, span))
            for span in spans
        )


def _files(checkpoint: Checkpoint, named: object) -> list[Path]:
    """The file that config.json names, else the single file, else those of the index."""
    names = [str(named)] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise Error(f"config.json's transformers_weights = {name!r} is not supported")
        if not (path := checkpoint.file(name)):
            continue
        if path.suffix != ".json":
            return [path]
        with checkpoint.reading(name):
            files, _ = get_checkpoint_shard_files(
                checkpoint.name, str(path), revision=checkpoint.revision
            )
        return list(map(Path, files))
    raise Error(f"{checkpoint.name} has no {' or '.join(names)}; only safetensors are read")


def _full_name(key: str) -> str:
    """A model saved without its head lacks the prefix, and one saved in a wrapper has it twice."""
    name = key.removeprefix(_PREFIX)
    return name if name == HEAD or name.startswith(_PREFIX) else _PREFIX + name


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise Error(f"cannot read weights from {path}: {error}; download it again") from error
