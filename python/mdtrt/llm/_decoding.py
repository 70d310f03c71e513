"""Greedy decoding: which options of a generation config apply to it, and choosing a token."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdtrt._dtypes import Array
from mdtrt._error import Error

_APPLIED = {"eos_token_id", "repetition_penalty"}
# None of these can change what generate(do_sample=False, max_new_tokens=K) gives in transformers.
_WITHOUT_EFFECT = {
    "sampling": "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff "
    "num_return_sequences",
    "beam search": "early_stopping length_penalty num_beam_groups diversity_penalty low_memory",
    "--max-tokens": "max_length max_new_tokens",
    "batches and encoders": "pad_token_id bos_token_id decoder_start_token_id",
    "speed": "use_cache cache_config max_cache_len compile_config disable_compile "
    "prefill_chunk_size continuous_batching_config",
    "drafts, which the model verifies": "num_assistant_tokens num_assistant_tokens_schedule "
    "assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind "
    "prompt_lookup_num_tokens max_matching_ngram_size",
    "the order of finite logits stays": "renormalize_logits remove_invalid_values",
    "reports": "output_attentions output_hidden_states output_scores output_logits "
    "return_dict_in_generate transformers_version _from_model_config",
}
# The values that turn an option off. Any other option must be unset, also a future one.
_OFF: dict[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "cache_implementation": (
        *("dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window", "paged"),
        *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "min_length": (0, 1),  # It counts the prompt.
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "use_mtp": (False,),
}


def read_decoding(config: Any) -> tuple[list[int], float]:
    """A GenerationConfig's end-of-text tokens and repetition penalty. Refuses what else matters."""
    allowed = _APPLIED.union(*map(str.split, _WITHOUT_EFFECT.values()))
    # A fresh config has all of transformers' options. It ignores a checkpoint's own keys too.
    refused = [
        f"{name} = {value!r}"
        for name in sorted(type(config)().to_dict().keys() - allowed)
        if (value := getattr(config, name)) not in (None, *_OFF.get(name, ()))
    ]
    if refused:
        raise Error(
            f"the generation config's {', '.join(refused)} would change the text, and is not "
            "supported; to do without, remove it from a copy of the checkpoint's "
            "generation_config.json, or from config.json if there is none"
        )

    penalty = 1 if config.repetition_penalty is None else config.repetition_penalty
    if not isinstance(penalty, int | float) or not 0 < penalty < math.inf:
        raise Error(f"repetition_penalty must be a positive number, not {penalty!r}")
    ids = config.eos_token_id
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(type(token) is int for token in ids):
        raise Error(f"eos_token_id must be an integer or a list of them, not {ids!r}")
    return ids, float(penalty)


def choose_token(logits: Array, so_far: Sequence[int], repetition_penalty: float) -> int:
    """The likeliest token, once those of the prompt and the answer have been penalised."""
    scores = logits.reshape(-1).copy()
    repeats, penalty = scores[so_far], np.float32(repetition_penalty)
    scores[so_far] = np.where(repeats < 0, repeats * penalty, repeats / penalty)
    return int(scores.argmax())
