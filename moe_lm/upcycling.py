"""Starting from another transformer's weights, and upcycling a dense one (Komatsuzaki et al., 2022)."""

import logging

import jax.numpy as jnp

from lm_core.errors import require
from lm_core.model import Variables
from moe_lm.config import TransformerConfig

log = logging.getLogger(__name__)

INHERITED = (
    *("vocab_size", "dim", "num_layers", "num_heads", "num_kv_heads", "head_size", "expert_dim"),
    *("rope_base", "norm_epsilon", "tie_embeddings"),
)
"""What gives the weights their meaning. Some of these can differ without changing any shape."""
ADDABLE = {"num_experts": 1, "shared_expert_dim": 0}
"""These may differ if the parent has none."""


def require_same_architecture(config: TransformerConfig, parent: TransformerConfig) -> None:
    names = [*INHERITED, *(name for name, none in ADDABLE.items() if getattr(parent, name) != none)]
    flags = [
        f"--config.model.{name.replace('head_size', 'head_dim')}={getattr(parent, name)}"
        for name in names
        if getattr(config, name) != getattr(parent, name)
    ]
    require(not flags, f"init_from does not fit this model. To match its settings, pass {' '.join(flags)}")

    # These are fair to change on purpose.
    if parent.num_experts > 1 and config.top_k != parent.top_k:
        log.warning("model.top_k is %d, and was %d in init_from.", config.top_k, parent.top_k)
    if parent.sliding_window and config.sliding_window != parent.sliding_window:
        log.warning(
            "model.sliding_window is %s, and was %d in init_from.", config.sliding_window, parent.sliding_window
        )


def upcycle(config: TransformerConfig, weights: Variables, fresh: Variables) -> Variables:
    """Gives the parent's `weights` the experts that they lack, without changing what the model computes.

    A dense block is copied into every expert: a token's weights add up to 1, so it does not matter where the new router
    sends it. A new shared expert starts with a zero output.
    """
    params = dict(weights["params"])
    for name in (f"layer_{layer}" for layer in range(config.num_layers)):
        ours, theirs = fresh["params"][name]["experts"], dict(params[name]["experts"])
        if "router" in ours and "router" not in theirs:
            theirs = {matrix: jnp.broadcast_to(weight, ours[matrix].shape) for matrix, weight in theirs.items()}
        silent = {"shared_down": jnp.zeros_like(ours["shared_down"])} if config.shared_expert_dim else {}
        params[name] = {**params[name], "experts": {**ours, **silent, **theirs}}
    return {**weights, "params": params}
