"""Routing by meaning, learned: a document's tokens choose from one small pool of experts (after EMO, 2026)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.errors import require
from lm_core.mesh import top_k
from lm_core.model import Inputs, Mode
from moe_lm.routers.interface import RouterLayer, Routing, sum_so_far
from moe_lm.routers.top_k import TopK


@dataclass(frozen=True, kw_only=True)
class DocumentPool(TopK):
    """The pool is the experts that the document has favoured so far.

    EMO picks it from the whole document, which looks ahead. Here training uses the prefix too, as inference must.
    """

    pool_size: int = 3
    """Experts in a document's pool."""

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        require(
            layer.top_k <= self.pool_size <= layer.num_experts,
            f"model.router.pool_size={self.pool_size} must be from model.top_k to model.num_experts.",
        )
        logits = self.logits(layer, x)
        _, pool = top_k(sum_so_far(layer, "favour", jax.nn.softmax(logits), inputs, mode), self.pool_size)
        in_pool = jax.nn.one_hot(pool, layer.num_experts, dtype=bool).any(axis=-2)
        return self.choose(logits, layer.top_k, inputs, ranking=jnp.where(in_pool, logits, -jnp.inf))
