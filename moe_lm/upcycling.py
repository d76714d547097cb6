"""Starting from another transformer's weights, and upcycling a dense one (Komatsuzaki et al., 2022)."""

import jax.numpy as jnp

from lm_core.errors import require
from lm_core.model import Variables
from moe_lm.config import TransformerConfig

INHERITED = (
    *("vocab_size", "dim", "num_layers", "num_heads", "num_kv_heads", "head_size", "expert_dim"),
    *("rope_base", "norm_epsilon", "tie_embeddings"),
)
"""What gives the weights their meaning. Some of these can differ without changing any shape."""


def require_same_architecture(config: TransformerConfig, parent: TransformerConfig) -> None:
    names = INHERITED if parent.num_experts == 1 else (*INHERITED, "num_experts")
    flags = [
        f"--config.model.{name.replace('head_size', 'head_dim')}={getattr(parent, name)}"
        for name in names
        if getattr(config, name) != getattr(parent, name)
    ]
    require(not flags, f"init_from does not fit this model. To match its settings, pass {' '.join(flags)}")


def upcycle(config: TransformerConfig, dense: Variables, fresh: Variables) -> Variables:
    """Every expert is a copy of the dense block, and the routers are new.

    A token's weights add up to 1, so the model starts as the dense one wherever its tokens go.
    """
    params = dict(dense["params"])
    for name in (f"layer_{layer}" for layer in range(config.num_layers)):
        copies = {
            matrix: jnp.broadcast_to(weight, (config.num_experts, *weight.shape))
            for matrix, weight in params[name]["experts"].items()
        }
        params[name] = {**params[name], "experts": {**fresh["params"][name]["experts"], **copies}}
    return {"params": params}
