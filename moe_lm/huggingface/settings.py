"""`config.json`, to and from a `TransformerConfig`."""

from typing import Any

from lm_core.errors import require
from moe_lm.config import TransformerConfig

NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "dim",
    "intermediate_size": "expert_dim",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "sliding_window": "sliding_window",
    "rope_theta": "rope_base",
    "rms_norm_eps": "norm_epsilon",
    "tie_word_embeddings": "tie_embeddings",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "top_k",
}

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
}
_MIXTRAL = _MISTRAL | {
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
DEFAULTS: dict[str, dict[str, Any]] = {"llama": _LLAMA, "mistral": _MISTRAL, "mixtral": _MIXTRAL}
"""The settings of each `model_type`, with what transformers takes when one is left out."""

IMPLEMENTED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "is_causal": (True,)}
"""Any other setting must be off: null, false, zero or empty."""

NO_EFFECT = {
    # Records of where the model came from.
    *("model_type", "architectures", "transformers_version", "dtype", "torch_dtype", "transformers.js_config"),
    *("is_llama_config", "unsloth_version", "unsloth_fixed", "model_name", "max_sequence_length"),
    *("id2label", "label2id", "bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"),
    # How it was trained.
    *("initializer_range", "attention_dropout", "router_jitter_noise", "router_aux_loss_coef", "pretraining_tp"),
    *("gradient_checkpointing", "output_router_logits"),
    # How transformers runs it.
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "attn_implementation", "max_length"),
    "experts_implementation",
}


def read_settings(stored: dict[str, Any]) -> TransformerConfig:
    """Refuses by name whatever would make transformers compute something that we do not."""
    kind = stored.get("model_type")
    require(kind in tuple(DEFAULTS), f"model_type={kind!r} is not implemented. Octavo reads {', '.join(DEFAULTS)}.")
    settings = DEFAULTS[str(kind)] | stored
    # transformers 4 has rope_theta beside rope_scaling, and transformers 5 has it inside rope_parameters.
    for name in ("rope_parameters", "rope_scaling"):
        rope = settings.get(name)
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) == "default":
            settings |= {key: value for key, value in settings.pop(name).items() if key not in ("rope_type", "type")}
    unimplemented = [
        f"{name}={value!r}"
        for name, value in settings.items()
        if not (name in DEFAULTS[str(kind)] or name in NO_EFFECT or name.startswith("_"))
        and (value not in IMPLEMENTED[name] if name in IMPLEMENTED else value)
    ]
    require(
        not unimplemented,
        f"Octavo does not implement {', '.join(unimplemented)}. "
        "If a setting does not change what the model computes, delete it from config.json.",
    )
    ours = {NAMES[name]: settings[name] for name in NAMES.keys() & DEFAULTS[str(kind)].keys()}
    ours["num_kv_heads"] = ours["num_kv_heads"] or ours["num_heads"]
    return TransformerConfig(**{"num_experts": 1, **ours})


def context_length(stored: dict[str, Any]) -> int:
    """The positions that the model was trained for."""
    length = (DEFAULTS[stored["model_type"]] | stored)["max_position_embeddings"]
    require(isinstance(length, int) and length > 0, f"max_position_embeddings must be positive, not {length!r}.")
    return length


def write_settings(config: TransformerConfig, positions: int) -> dict[str, Any]:
    """A dense model is written as Mistral, since Llama has no sliding window."""
    kind = "mixtral" if config.num_experts > 1 else "mistral"
    # transformers' default kernel for experts fails unless rows fill multiples of 16 bytes, which is 8 bfloat16s.
    is_awkward = kind == "mixtral" and (config.dim % 8 or config.expert_dim % 8)
    return {
        **({"experts_implementation": "eager"} if is_awkward else {}),
        "architectures": [f"{kind.title()}ForCausalLM"],
        "model_type": kind,
        **{name: getattr(config, ours) for name, ours in NAMES.items() if name in DEFAULTS[kind]},
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": positions,
        "initializer_range": config.init_std,
        # Both spellings, for transformers 4 and 5.
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
        "torch_dtype": config.compute_dtype.name,
        "dtype": config.compute_dtype.name,
    }
