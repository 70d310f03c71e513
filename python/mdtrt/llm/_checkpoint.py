"""A Hugging Face checkpoint: where its files are, and its configs as transformers reads them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from mdtrt._error import Error

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"


class Checkpoint:
    """A folder, or a model on the Hub. Each file is fetched when it is first needed."""

    def __init__(self, model: str) -> None:
        self._local = bool(model) and Path(model).is_dir()
        self.name = str(Path(model).resolve()) if self._local else model
        if not self._local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise Error(f"{model} is neither a folder nor the name of a Hugging Face model")
        self._files: dict[str, Path | None] = {}
        self.revision: str | None = None

    def file(self, name: str) -> Path | None:
        """Where the checkpoint's file is, or None if it has none of that name."""
        if name not in self._files:
            path = Path(self.name, name) if self._local else self._fetch(name)
            if path and path.is_symlink() and not path.exists():
                raise Error(f"{path} is a link to a missing file; copy the model with `cp -L`")
            self._files[name] = path if path and path.is_file() else None
        return self._files[name]

    def config(self) -> Any:
        """Its `model_type` decides what the model is. `architectures` is only a label."""
        found = self.file(_CONFIG)
        if self.file("adapter_config.json"):
            raise Error(
                f"{self.name} has an adapter_config.json, which is not supported; "
                "merge the adapter into its model first, with peft's merge_and_unload()"
            )
        if not found:
            raise Error(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint")
        with self.reading(_CONFIG):
            # First, because transformers would ask to run the code that comes with other types.
            if (kind := self._config_dict().get("model_type")) not in MODEL_TYPES:
                raise Error(
                    f"config.json's model_type = {kind!r} is not supported; "
                    f"these are: {', '.join(MODEL_TYPES)}"
                )
            return transformers.AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )

    def generation_config(self) -> Any:
        """The file of that name replaces all of config.json's options; the two are not merged."""
        if not self.file(_GENERATION_CONFIG):
            with self.reading(_CONFIG):
                return transformers.GenerationConfig.from_model_config(self._config_dict())
        with self.reading(_GENERATION_CONFIG):
            return transformers.GenerationConfig.from_pretrained(self.name, revision=self.revision)

    @contextlib.contextmanager
    def reading(self, *names: str) -> Iterator[None]:
        """Turns what transformers raises on these files into a message."""
        try:
            yield
        except Error:
            raise
        except Exception as error:  # It raises every kind, and seldom names the file.
            paths = [path for path in map(self.file, names) if path]
            for path in paths:
                _check_syntax(path)
            raise Error(
                f"transformers cannot read {', '.join(path.name for path in paths)} "
                f"in {self.name}: {one_line(error)}"
            ) from error

    def _config_dict(self) -> dict[str, Any]:
        found = transformers.PreTrainedConfig.get_config_dict(self.name, revision=self.revision)
        return dict(found[0])

    def _fetch(self, name: str) -> Path | None:
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            # Offline, a file that the cache lacks can only be taken to be absent.
            offline = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            absent = isinstance(error, huggingface_hub.errors.EntryNotFoundError)
            if absent and (self.revision or not offline):
                return None
            raise Error(
                f"{self.name} is not a folder, and fetching its {name} from the Hub failed: {error}"
            ) from error
        self.revision = self.revision or path.parent.name  # All files from one commit.
        return path


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _check_syntax(path: Path) -> None:
    if path.suffix not in (".json", ".jinja"):
        return
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise Error(f"{path} does not hold a JSON object")
    except ValueError as error:
        raise Error(
            f"transformers cannot read {path}: {error}. "
            "It takes only UTF-8 with no byte order mark, and JSON with no comments or extra commas"
        ) from error
