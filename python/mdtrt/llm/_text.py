"""Between text and tokens, through transformers' tokenizer and chat template."""

import os
from pathlib import Path
from typing import Any

import transformers

from mdtrt._error import Error
from mdtrt.llm._checkpoint import Checkpoint, one_line
from mdtrt.llm._folder import CHAT_TEMPLATE, TOKENIZER, Manifest

_VOCABULARIES = (TOKENIZER, "tokenizer.model", "vocab.json", "tekken.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", CHAT_TEMPLATE)
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def read_tokenizer(source: Checkpoint) -> Any:
    """The tokenizer of a checkpoint or of a built folder, with only its default chat template."""
    # Given no vocabulary, transformers makes up an empty one.
    if not any(map(source.file, _VOCABULARIES)):
        raise Error(f"{source.name} has no {TOKENIZER}")
    with source.reading(*_VOCABULARIES, *_SETTINGS):
        options = {"revision": source.revision, "trust_remote_code": False}
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.name, mistral_format=False, **options
        )
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
            raise Error(f"the tokenizer class {type(tokenizer).__name__} is not supported")
        # Qwen's class takes any vocabulary for a BPE's, and then drops the words of another kind.
        if type(tokenizer) is not transformers.PreTrainedTokenizerFast and source.file(TOKENIZER):
            saved = transformers.PreTrainedTokenizerFast.from_pretrained(source.name, **options)
            if type(saved.backend_tokenizer.model) is not type(tokenizer.backend_tokenizer.model):
                tokenizer = saved
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = tokenizer.chat_template.get("default")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Saves it so that `read_tokenizer` gives the same again."""
    tokenizer.save_pretrained(folder)
    # A class builds its pipeline anew from its options, and some are not saved, such as `legacy`.
    reread = read_tokenizer(Checkpoint(str(folder)))
    if reread.backend_tokenizer.to_str() != tokenizer.backend_tokenizer.to_str():
        transformers.PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder)


def encode(tokenizer: Any, manifest: Manifest, prompt: str, chat: bool) -> list[int]:
    """The prompt's tokens. Raises unless the model can take them, and add one."""
    try:
        prompt.encode()
    except UnicodeError:
        raise Error("the prompt is not valid UTF-8") from None
    try:
        encoded = _encode_chat(tokenizer, manifest, prompt) if chat else tokenizer(prompt)
    except Error:
        raise
    except Exception as error:  # A template is a program, and the tokenizer raises Exception.
        step = "chat template" if chat else "tokenizer"
        raise Error(f"the {step} failed on the prompt: {one_line(error)}") from error
    ids: list[int] = encoded["input_ids"]
    if not prompt or not ids:
        raise Error("the prompt is empty; give some text to continue")
    if len(ids) >= manifest.context:
        raise Error(
            f"the prompt has {len(ids)} tokens, but prompt and answer must fit a context of "
            f"{manifest.context}; shorten it, or build with a larger --context"
        )
    if max(ids) >= manifest.vocabulary:
        raise Error(f"the prompt has token {max(ids)}, but the model only {manifest.vocabulary}")
    return ids


def _encode_chat(tokenizer: Any, manifest: Manifest, message: str) -> Any:
    if not tokenizer.chat_template:
        raise Error(f"{manifest.model} has no chat template; leave out --chat")
    if tokenizer.chat_template.startswith("\ufeff"):
        raise Error(
            f"{CHAT_TEMPLATE} starts with a byte order mark, which the model would read as text; "
            "save it as UTF-8 without one, and build again"
        )
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": message}],
        add_generation_prompt=True,
        return_dict=True,
        **manifest.special_tokens,
    )


class Answer:
    """The text of new tokens. Spaces and multi-byte characters depend on the tokens before."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._ids = tokenizer, list(prompt)
        self._prompt = self._decode()
        self._given = 0
        self.text = ""

    def add(self, token: int) -> str:
        """What the token adds to the text, but for a character that the next one may complete."""
        self._ids.append(token)
        whole = self._decode()
        self.text = whole[len(os.path.commonprefix([self._prompt, whole])) :]  # noqa: RUF071
        piece = self.text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(piece)
        return piece

    def rest(self) -> str:
        """What `add` has held back."""
        return self.text[self._given :]

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._ids, skip_special_tokens=True))


def copies_in(folder: Path, checkpoint: Checkpoint, tokenizer: Any) -> list[str]:
    """The tokenizer's files in `folder` that hold just what the checkpoint does."""
    original, template = checkpoint.file(TOKENIZER), getattr(tokenizer, "chat_template", None)
    contents = {
        TOKENIZER: original and original.read_bytes(),
        CHAT_TEMPLATE: template and template.encode(),
    }
    return [
        name
        for name, content in contents.items()
        if (folder / name).is_file() and (folder / name).read_bytes() == content
    ]
