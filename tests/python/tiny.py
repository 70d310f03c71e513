"""Tiny random checkpoints, saved by transformers."""

import json

import tokenizers
import torch
import transformers

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "vocab_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "llama3": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "file_size": "50KB"},
    "mistral": {"family": "Mistral", "sliding_window": 4, "dtype": torch.bfloat16},
    "mistral-alternating": {
        "family": "Mistral",
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": {
        "family": "Qwen2",
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "Qwen3", "head_dim": 16},
}


def save_checkpoint(
    folder, family="Llama", dtype=torch.float32, file_size="1GB", seed=0, **options
):
    config = getattr(transformers, f"{family}Config")(**SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    random = torch.Generator().manual_seed(seed)
    # transformers would leave biases at zero and norms at one, which hides mistakes in them.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2, generator=random)
    model.to(dtype).save_pretrained(folder, max_shard_size=file_size)
    return folder


def save_tokenizer(folder, first=0, **settings):
    """Its tokens are words: w0, w1 and so on, from the word `first`, which is also the unknown."""
    words = {f"w{first + index}": index for index in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, f"w{first}"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
    wrapped.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
