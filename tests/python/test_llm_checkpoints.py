"""A checkpoint gives the tokens that it gives in transformers, or is refused by name."""

import json

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import mdtrt
from mdtrt.llm._build import build
from mdtrt.llm._checkpoint import Checkpoint
from mdtrt.llm._folder import read_manifest
from mdtrt.llm._job import Job
from mdtrt.llm._rank import _decode
from mdtrt.llm._runners import evaluator_step
from mdtrt.llm._text import Answer, encode, read_tokenizer
from support import SMOLLM, on_threads
from tiny import LLAMA3_ROPE, edit_json, save_checkpoint, save_tokenizer

PROMPT, COUNT = [5, 17, 99, 3, 42, 8], 24
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path / "checkpoint")


def built(checkpoint, context=None):
    out = checkpoint.with_name("built")
    build(str(checkpoint), 2, out, "fp32", context, engines=False)
    return out


def ours(checkpoint, context=None):
    out = built(checkpoint, context)
    manifest, job = read_manifest(out), Job(str(out), "cpu", "cpu", PROMPT, COUNT)
    return on_threads(
        2, lambda rank: list(_decode(evaluator_step(out, rank, manifest, "cpu"), job, manifest))
    )[0]


def theirs(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = torch.tensor([PROMPT])
    options = {"max_new_tokens": COUNT, "do_sample": False, "return_dict_in_generate": False}
    return model.generate(ids, attention_mask=ids >= 0, **options)[0, len(PROMPT) :].tolist()


def refusal(checkpoint):
    with pytest.raises(mdtrt.Error) as raised:
        built(checkpoint)
    assert not checkpoint.with_name("built").exists()
    return str(raised.value)


def edit_weights(folder, change):
    weights = change(load_file(folder / "model.safetensors"))
    copies = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "copies"),
    [
        (lambda it: it, 2),
        (lambda it: it | {HEAD: it[EMBEDDINGS]}, 1),
        (lambda it: it | {HEAD: None}, 1),
        (lambda it: it | {EMBEDDINGS: None}, 1),
        (lambda it: {name.removeprefix("model."): it[name] for name in it.keys() - {HEAD}}, 1),
        (lambda it: {f"model.{name}": it[name] for name in it}, 2),
    ],
    ids=["own-head", "equal-head", "no-head", "no-embeddings", "base-model", "wrapped"],
)
def test_tied_embeddings(folder, change, copies):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, change)
    assert ours(folder) == theirs(folder)
    assert 1 + (HEAD.encode() in (folder.parent / "built/rank0.onnx").read_bytes()) == copies


def test_a_head_that_transformers_would_make_up_is_refused(folder):
    edit_weights(folder, lambda it: it | {HEAD: None})
    assert f"lacks the weight {HEAD}" in refusal(folder)


@pytest.mark.parametrize("winner", ["single", "named", "index"])
def test_which_files_hold_the_weights(folder, winner):
    single = (folder / "model.safetensors").read_bytes()
    before = theirs(folder)
    save_checkpoint(folder, file_size="50KB", seed=1)
    (folder / "model.safetensors").write_bytes(single)
    index = folder / "model.safetensors.index.json"
    if winner == "named":
        edit_json(folder / "config.json", transformers_weights=index.name)
    if winner == "index":  # It lists the right files, but not for the right tensors.
        (folder / "model.safetensors").unlink()
        places = json.loads(index.read_text())["weight_map"]
        edit_json(index, weight_map=dict(zip(places, reversed(places.values()), strict=True)))
    assert ours(folder) == theirs(folder)
    assert (theirs(folder) == before) == (winner == "single")


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": None},
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["Qwen2ForCausalLM"], "hidden_act": "swish"},
        {"model_type": "mistral", "sliding_window": 4},
        {"model_type": "ministral", "architectures": ["MinistralForCausalLM"], "sliding_window": 4},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 50.0},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}},
        {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 8},
        {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 4.0, "high_freq_factor": 1.0}},
        {"rope_interleaved": True, "dual_chunk_attention_config": {"chunk_size": 4}},
        {"auto_map": {"AutoConfig": "mine.Config"}, "sliding_window": 64},
    ],
    ids=str,
)
def test_config_options(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert ours(folder) == theirs(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma' is not supported"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "model_type = 'mine'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "'yarn' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"attention_chunk_size": 8}, "attention_chunk_size = 8"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"intermediate_size": 99}, "gate_proj.weight has the shape"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
    ids=str,
)
def test_refused_config_options(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


def test_an_adapter_is_not_left_out_in_silence(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in refusal(folder)


@pytest.mark.parametrize("penalty", [0.7, 1.5])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_repetition_penalty(folder, file, penalty):
    plain = theirs(folder)
    edit_json(folder / file, repetition_penalty=penalty)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert ours(folder) == theirs(folder) != plain


def test_a_generation_config_replaces_the_options_of_the_config(folder):
    plain = theirs(folder)
    edit_json(folder / "config.json", eos_token_id=plain[0], repetition_penalty=2.0, num_beams=2)
    assert ours(folder) == theirs(folder) == plain
    edit_json(folder / "generation_config.json", eos_token_id=[100, plain[3]])
    assert ours(folder) == theirs(folder) == plain[: plain.index(plain[3]) + 1]


def test_generation_options_that_leave_greedy_text_alone(folder):
    options = {"do_sample": True, "temperature": 5.0, "top_k": 3, "top_p": 0.1, "min_p": 0.5}
    options |= {"max_length": 8, "max_new_tokens": 2, "pad_token_id": 5, "length_penalty": 3.0}
    options |= {"num_beams": 1, "min_length": 1, "no_repeat_ngram_size": 0, "suppress_tokens": []}
    options |= {"renormalize_logits": True, "prompt_lookup_num_tokens": 3, "my_own_key": 1}
    (folder / "generation_config.json").write_text(json.dumps(options))
    assert ours(folder) == theirs(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "bad_words_ids": [[3]],
        "begin_suppress_tokens": [3],
        "cache_implementation": "quantized",
        "dola_layers": "low",
        "encoder_no_repeat_ngram_size": 1,
        "encoder_repetition_penalty": 2.0,
        "eos_token_id": "</s>",
        "exponential_decay_length_penalty": [1, 2.0],
        "force_words_ids": [[3]],
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 0,
        "guidance_scale": 0.0,
        "max_time": 0.1,
        "min_length": 20,
        "min_new_tokens": 5,
        "no_repeat_ngram_size": 2,
        "num_beams": 2,
        "penalty_alpha": 0.5,
        "repetition_penalty": -1.0,
        "sequence_bias": [[[3], 9.0]],
        "stop_strings": ["w3"],
        "suppress_tokens": [0],
        "token_healing": True,
        "watermarking_config": {"bias": 2.0},
    }.items(),
    ids=str,
)
def test_refused_generation_options(folder, name, value):
    (folder / "generation_config.json").write_text(json.dumps({name: value}))
    assert name in refusal(folder)


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "tokenizer_config"])
def test_json_as_editors_save_it(folder, name):
    """transformers would pass over a generation config that it cannot read."""
    path = save_tokenizer(folder) / f"{name}.json"
    text = path.read_text()
    spoilt = [text.encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    for content in [*spoilt, f"// mine\n{text}".encode(), text[:-9].encode(), b"", b"[1]"]:
        path.write_bytes(content)
        assert str(path) in refusal(folder)
    path.write_text(text, newline="\r\n")
    assert ours(folder) == theirs(folder)


def encoded(checkpoint, text, chat):
    """The tokens from a folder built from the checkpoint, and those from transformers."""
    out = built(checkpoint)
    found = encode(read_tokenizer(Checkpoint(str(out))), read_manifest(out), text, chat)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    message = [{"role": "user", "content": text}]
    due = (
        tokenizer.apply_chat_template(message, add_generation_prompt=True)
        if chat
        else tokenizer(text)
    )
    return found, due["input_ids"]


TAGS = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %} w4"
NAMED = [{"name": "tool_use", "template": "w1"}, {"name": "default", "template": "w2"}]
TOKENS = "{{ bos_token }} {{ image_token }} {{ messages[0].content }}"


@pytest.mark.parametrize(
    ("files", "chat", "expected"),
    [
        ({"chat_template.jinja": TAGS}, True, [5, 0, 4]),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, True, [2]),
        ({"tokenizer_config.json": {"extra_special_tokens": ["w7"]}}, False, [5, 6, 7]),
        (
            {
                "special_tokens_map.json": {"bos_token": {"content": "w1"}},
                "tokenizer_config.json": {"extra_special_tokens": {"image_token": "w9"}},
                "chat_template.jinja": TOKENS,
            },
            True,
            [1, 9, 5, 0],
        ),
        (
            {"tokenizer_config.json": {"eos_token": "w7", "split_special_tokens": True}},
            False,
            [5, 0],
        ),
    ],
    ids=["tags", "named-templates", "added-token", "special-tokens", "split-special-tokens"],
)
def test_the_prompts_tokens(folder, files, chat, expected):
    save_tokenizer(folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert encoded(folder, "w5 w6w7", chat) == (expected, expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", {"legacy": True}), ("Llama", {"legacy": False}), ("Qwen2", {})],
    ids=str,
)
def test_a_tokenizer_class_overrides_the_saved_pipeline(tmp_path, family, options):
    folder = save_checkpoint(tmp_path / "checkpoint", family)
    vocabulary = {token: index for index, token in enumerate(["<unk>", *"ab▁Ġ", "ab", "▁ab"])}
    saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("▁", "ab")]))
    saved.add_special_tokens(["<s>"])
    saved.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": f"{family}Tokenizer", **options}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    found, due = encoded(folder, "<s>ab ab", chat=False)
    assert found == due != saved.encode("<s>ab ab").ids


def test_a_qwen_keeps_a_tokenizer_of_another_kind(tmp_path):
    folder = save_tokenizer(save_checkpoint(tmp_path / "checkpoint", "Qwen2"))
    assert encoded(folder, "w5 w6", chat=False)[0] == [5, 6]


def test_a_template_with_a_byte_order_mark_is_refused(folder):
    (save_tokenizer(folder) / "chat_template.jinja").write_text(TAGS, "utf-8-sig")
    with pytest.raises(mdtrt.Error, match="starts with a byte order mark"):
        encoded(folder, "w5", chat=True)


@pytest.mark.parametrize("cut", [None, -1])
def test_streamed_text_is_what_transformers_decodes(cut):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer(" naïve<|im_start|> 蒸気 🚂")["input_ids"][:cut]
    answer = Answer(tokenizer, tokenizer("Say é")["input_ids"])
    streamed = "".join(map(answer.add, ids))
    assert "\ufffd" not in streamed
    assert streamed + answer.rest() == answer.text
    assert answer.text == tokenizer.decode(ids, skip_special_tokens=True)
