"""Starting from another transformer's weights, and upcycling a dense one (Komatsuzaki et al., 2022)."""

import logging

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from lm_core.errors import require
from lm_core.model import Variables
from moe_lm.sizes import Sizes

log = logging.getLogger(__name__)

INHERITED = (
    *("vocab_size", "dim", "num_layers", "num_heads", "num_kv_heads", "head_size", "expert_dim"),
    *("rope_base", "norm_epsilon", "tie_embeddings"),
)
"""What gives the weights their meaning. Some of these can differ without changing any shape."""
ADDABLE = {"num_experts": 1, "shared_expert_dim": 0}
"""These may differ if the parent has none."""


def require_same_architecture(config: Sizes, parent: Sizes) -> None:
    names = [*INHERITED, *(name for name, none in ADDABLE.items() if getattr(parent, name) != none)]
    flags = [
        f"--config.model.{name.replace('head_size', 'head_dim')}={getattr(parent, name)}"
        for name in names
        if getattr(config, name) != getattr(parent, name)
    ]
    require(not flags, f"init_from does not fit this model. To match its settings, pass {' '.join(flags)}")

    # These are fair to change on purpose.
    for part in ("block", "attention", "expert", "overrides"):
        if (ours := getattr(config, part, None)) != (theirs := getattr(parent, part, None)):
            log.warning("model.%s is %s, and was %s in init_from.", part, ours, theirs)
    if parent.num_experts > 1 and config.top_k != parent.top_k:
        log.warning("model.top_k is %d, and was %d in init_from.", config.top_k, parent.top_k)
    if parent.sliding_window and config.sliding_window != parent.sliding_window:
        log.warning(
            "model.sliding_window is %s, and was %d in init_from.", config.sliding_window, parent.sliding_window
        )


def upcycle(config: Sizes, weights: Variables, fresh: Variables) -> Variables:
    """Gives the parent's `weights` the experts that they lack, without changing what the model computes.

    A dense block is copied into every expert: a token's weights add up to 1, so it does not matter where the new router
    sends it. A new shared expert starts with a zero output.
    """
    theirs, ours = flatten_dict(weights["params"]), flatten_dict(fresh["params"])
    stacks, routers = config.declared.paths("expert"), config.declared.paths("router")
    for path in stacks:
        if path in theirs and theirs[path].shape == ours[path].shape[1:]:
            theirs[path] = jnp.broadcast_to(theirs[path], ours[path].shape)
    routed = {path[: path.index("router")] for path in theirs if "router" in path}
    added = {path: ours[path] for path in routers if "router" in path and path[: path.index("router")] not in routed}
    added |= {
        path: jnp.zeros_like(weight) if path[-1] == "shared_down" else weight
        for path, weight in ours.items()
        if path[-1].startswith("shared_")
    }
    return {**weights, "params": unflatten_dict(added | theirs)}
