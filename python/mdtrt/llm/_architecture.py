"""What transformers' config says about a model, and which models are refused."""

import dataclasses
import math
from typing import Any

import numpy as np

from mdtrt._dtypes import Array
from mdtrt._error import Error

_DEFAULT_CONTEXT = 4096
# Options that transformers acts on, and the values that the decoder computes. All may be unset.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "kv_sharing_modes": (),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    # `dynamic` departs from the default only beyond the model's positions, where no context goes.
    "rope_type": ("default", "dynamic", "linear", "llama3"),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A decoder of the Llama family."""

    hidden: int
    mlp_width: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    rope_frequencies: Array
    windows: list[int | None]
    """For each layer, how many positions a token sees, if not all."""


def read_architecture(pretrained: Any, context: int | None) -> Architecture:
    """Takes a PreTrainedConfig, and raises on anything that would otherwise give wrong text."""
    if pretrained.is_heterogeneous:
        raise Error("config.json's per_layer_config is not supported")
    pretrained.standardize_rope_params()  # As a model does, which can change them.
    config, family = pretrained.to_dict(), pretrained.model_type
    rope = config["rope_parameters"]
    if "rope_type" not in rope:
        raise Error("config.json's rope_parameters for each type of layer is not supported")
    for key, supported in _SUPPORTED.items():
        if (value := (config | rope).get(key)) not in (None, *supported):
            choices = f"; these are: {', '.join(map(repr, supported))}" if supported else ""
            raise Error(f"config.json's {key} = {value!r} is not supported{choices}")

    positions = _count(config, "max_position_embeddings")
    context = context or min(positions, _DEFAULT_CONTEXT)
    if not 2 <= context <= positions:
        raise Error(f"--context must be from 2 to this model's {positions} positions")
    hidden, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    head_size = _count(config, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise Error(f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    if head_size % 2:
        raise Error(f"head_dim {head_size} is odd, which rotary embeddings do not allow")
    llama, qwen3 = family == "llama", family == "qwen3"
    attention_bias = (llama or qwen3) and bool(config.get("attention_bias"))
    return Architecture(
        hidden=hidden,
        mlp_width=_count(config, "intermediate_size"),
        vocabulary=_count(config, "vocab_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        epsilon=_number(config, "rms_norm_eps"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=llama and bool(config.get("mlp_bias")),
        qk_norm=qwen3,
        rope_frequencies=_rope_frequencies(rope, head_size),
        windows=_windows(family, config, context),
    )


def _rope_frequencies(rope: dict[str, Any], head_size: int) -> Array:
    frequencies: Array = _number(rope, "rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= _number(rope, "factor")
    elif rope["rope_type"] == "llama3":
        # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
        turns = frequencies * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        stretch = 1 / _number(rope, "factor")
        blend = np.interp(turns, (low, high), (stretch, 1))
        frequencies *= np.where(turns < low, stretch, blend if low < high else 1)
    return frequencies


def _windows(family: str, config: dict[str, Any], context: int) -> list[int | None]:
    layers = _count(config, "num_hidden_layers")
    # Where a model has no mask for these, transformers' cache still drops what lies beyond them.
    for key in ["attention_chunk_size", *(["sliding_window"] if family == "llama" else [])]:
        if config.get(key) is not None and (limit := _count(config, key)) < context:
            raise Error(
                f"config.json's {key} = {limit} is not supported in a {family} model "
                f"with a longer context; build with --context {limit}"
            )
    if family == "llama":
        return [None] * layers
    window = None if config["sliding_window"] is None else _count(config, "sliding_window")
    if family == "mistral":
        return [window] * layers
    windows = {"full_attention": None, **({"sliding_attention": window} if window else {})}
    if len(kinds := config["layer_types"]) != layers or set(kinds) - windows.keys():
        raise Error(f"config.json's layer_types = {kinds!r} is not supported")
    return [windows[kind] for kind in kinds]


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise Error(f"config.json's {key} must be a positive integer, not {value!r}")
    return value


def _number(config: dict[str, Any], key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not value > 0:
        raise Error(f"config.json's {key} must be a positive number, not {value!r}")
    return float(value)
