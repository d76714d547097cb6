"""Routing by meaning, given: each source of a mixture has experts of its own (DEMix, Gururangan et al., 2021)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.errors import require
from lm_core.model import NO_DOMAIN, Inputs, Mode
from moe_lm.layers import Linear
from moe_lm.routers.interface import RouterLayer, Routing, mean_over_tokens, sum_so_far
from moe_lm.routers.top_k import TopK


@dataclass(frozen=True, kw_only=True)
class ByDomain(TopK):
    """Source d owns every expert e with `e % groups == d % groups`, and its tokens take the top k of those.

    A prompt or a new file has no label. There, a classifier that trains alongside guesses one from the text so far.
    """

    groups: int
    """Groups of experts: the number of sources, or fewer. A group with no source would never train."""

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        require(
            0 < self.groups * layer.top_k <= layer.num_experts,
            f"model.router.groups={self.groups} needs model.top_k experts a group. Raise model.num_experts.",
        )
        label = inputs.domains[:, None] % self.groups
        evidence = jax.nn.log_softmax(Linear(self.groups, layer.init_std, name="domain")(jax.lax.stop_gradient(x)))
        guess = sum_so_far(layer, "evidence", evidence, inputs, mode).argmax(axis=-1)
        group = jnp.where(inputs.domains[:, None] == NO_DOMAIN, guess, label)

        logits = self.logits(layer, x)
        is_own = jnp.arange(layer.num_experts)[None, None] % self.groups == group[..., None]
        routing = self.choose(logits, layer.top_k, inputs, ranking=jnp.where(is_own, logits, -jnp.inf))
        guess_loss = mean_over_tokens(-jnp.sum(evidence * jax.nn.one_hot(label, self.groups), axis=-1), inputs)
        statistics = {**routing.statistics, "router/domain_accuracy": mean_over_tokens(1.0 * (guess == label), inputs)}
        # Small, so that the classifier's gradient does not count towards clipping. Adam undoes the scale.
        return routing._replace(loss=routing.loss + 0.01 * guess_loss, statistics=statistics)
