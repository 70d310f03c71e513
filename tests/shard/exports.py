"""Models of transformers and diffusers as ONNX files: published ones, and tiny random ones."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

PUBLISHED = {
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "gpt2": "distilbert/distilgpt2",
    "whisper-encoder": "openai/whisper-tiny",
    "whisper-decoder": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SMALL = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
    "intermediate_size": 100,
}
_TEXT = _SMALL | {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_IMAGE = _SMALL | {"image_size": 32, "patch_size": 8}
_WHISPER = {"d_model": 48, "vocab_size": 101, "max_source_positions": 25, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 6, "ffn_dim": 100}.items()
}
TINY = {
    "bert": ("bert", _TEXT),
    "vit": ("vit", _IMAGE),
    "dinov2": ("dinov2", _IMAGE),
    "gpt2": ("gpt2", _TEXT),
    "whisper-encoder": ("whisper", _WHISPER),
    "whisper-decoder": ("whisper", _WHISPER),
    "t5": (
        "t5",
        {"d_model": 48, "d_kv": 8, "d_ff": 100, "num_layers": 2, "num_heads": 6, "vocab_size": 101},
    ),
    "llama": ("llama", _TEXT | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "gpt_neox": ("gpt_neox", _TEXT),  # Q, K and V are interleaved by head.
    "phi3": ("phi3", _TEXT | {"num_key_value_heads": 3}),  # Packed QKV, and gate and up.
    "bloom": ("bloom", _TEXT),  # Heads are folded into the batch, with a bias for each.
    "falcon": ("falcon", _TEXT),  # One key/value head, and attention beside the MLP.
    "qwen3": ("qwen3", _TEXT | {"num_key_value_heads": 2, "head_dim": 8}),
    "mpnet": ("mpnet", _TEXT),
    "swin": (
        "swin",
        {"image_size": 32, "embed_dim": 24, "depths": [2], "num_heads": [3], "window_size": 4},
    ),
}
_CAUSAL = {"gpt2", "llama", "gpt_neox", "phi3", "bloom", "falcon", "qwen3"}


@dataclasses.dataclass
class Call:
    """A module, how to call it, example inputs, and the names of their dynamic axes."""

    module: torch.nn.Module
    forward: object
    inputs: dict
    dynamic: dict = dataclasses.field(default_factory=dict)
    outputs: tuple = ("output",)


class _Wrapper(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.model, self.call = call.module, call.forward

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def export(family, path: Path, *, published=False, dynamo=False, opset=18, dtype=torch.float32):
    """Writes the model, and example inputs beside it as an .npz file."""
    torch.manual_seed(0)
    call = _DIFFUSERS[family]() if family in _DIFFUSERS else _transformer(family, published)
    wrapper = _Wrapper(call).to(dtype).eval()
    inputs = {n: x.to(dtype) if x.is_floating_point() else x for n, x in call.inputs.items()}
    if dynamo:
        axes = [dict(call.dynamic.get(name, {})) for name in inputs]
        options = {"dynamic_shapes": (tuple(axes),) if call.dynamic else None, "verbose": False}
    else:
        options = {"dynamic_axes": call.dynamic}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            wrapper,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(call.outputs),
            dynamo=dynamo,
            opset_version=opset,
            **options,
        )
    np.savez(path.with_suffix(".npz"), **{name: x.numpy() for name, x in call.inputs.items()})
    return path


def _transformer(family, published):
    auto = transformers.AutoModelForCausalLM if family in _CAUSAL else transformers.AutoModel
    if family == "t5":
        auto = transformers.AutoModelForSeq2SeqLM
    if family == "whisper-decoder":
        auto = transformers.AutoModelForSpeechSeq2Seq
    if published:
        model = auto.from_pretrained(PUBLISHED[family]).float()
    else:
        kind, settings = TINY[family]
        model = _randomised(auto.from_config(transformers.AutoConfig.for_model(kind, **settings)))
    config = model.config
    if family in ("vit", "dinov2", "swin"):
        side = 224 if published else 32
        pixels = {"pixels": torch.randn(2, 3, side, side)}
        return Call(model, lambda m, x: m(x).last_hidden_state, pixels, {"pixels": {0: "batch"}})
    if family == "whisper-encoder":
        audio = {"audio": torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
        return Call(model.encoder, lambda m, x: m(x).last_hidden_state, audio)
    ids, text = torch.randint(3, config.vocab_size, (2, 7)), {0: "batch", 1: "tokens"}
    if family == "whisper-decoder":
        heard = torch.randn(2, config.max_source_positions, config.d_model)
        return Call(
            model,
            lambda m, x, y: m(decoder_input_ids=x, encoder_outputs=(y,), use_cache=False).logits,
            {"ids": ids, "heard": heard},
            {"ids": text, "heard": {0: "batch"}},
        )
    if family == "gpt2":
        return _with_cache(model, ids)
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    inputs, dynamic = {"ids": ids, "mask": mask}, {"ids": text, "mask": text}
    if family == "t5":
        return Call(
            model,
            lambda m, x, y, z: m(x, y, decoder_input_ids=z, use_cache=False).logits,
            inputs | {"answer": ids[:, :5].clone()},
            dynamic | {"answer": {0: "batch", 1: "answer_tokens"}},
        )
    options = {"use_cache": False} if family in _CAUSAL else {}
    return Call(model, lambda m, x, y: m(x, attention_mask=y, **options)[0], inputs, dynamic)


def _with_cache(model, ids):
    config = model.config
    heads = config.num_attention_heads
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in "kv"]
    past = {f"past.{name}": torch.randn(2, heads, 5, config.hidden_size // heads) for name in names}

    def forward(model, ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    dynamic = {"ids": {0: "batch", 1: "tokens"}} | {name: {0: "batch", 2: "past"} for name in past}
    outputs = ("logits", *(f"present.{name}" for name in names))
    return Call(model, forward, {"ids": ids} | past, dynamic, outputs)


def _randomised(model):
    """Fresh biases are zero and fresh weights tiny, which would hide a wrong slice."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def _flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=6,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    inputs = {
        "hidden_states": torch.randn(1, 25, 4),
        "encoder_hidden_states": torch.randn(1, 7, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(25, 3) * 5,
        "txt_ids": torch.rand(7, 3) * 5,
    }
    return Call(_randomised(model), lambda m, *xs: m(*xs).sample, inputs)


def _wan():
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_attention_heads=6,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=100,
        num_layers=2,
        rope_max_seq_len=32,
    )
    inputs = {
        "video": torch.randn(1, 4, 2, 10, 10),
        "timestep": torch.rand(1),
        "text": torch.randn(1, 7, 16),
    }
    return Call(_randomised(model), lambda m, *xs: m(*xs).sample, inputs)


_DIFFUSERS = {"flux": _flux, "wan": _wan}
