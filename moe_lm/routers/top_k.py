"""Mixtral's router: a softmax over the k largest outputs of one linear layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.mesh import top_k
from lm_core.model import Inputs, Mode
from moe_lm.layers import Linear
from moe_lm.routers.interface import BALANCE_LOSS, Router, RouterLayer, Routing, balance_loss, mean_over_tokens


@dataclass(frozen=True, kw_only=True)
class TopK(Router):
    balance_coefficient: float = 0.01
    """Weight of the balance loss, which is 1 when a layer's load is even (Fedus et al., 2021)."""
    z_coefficient: float = 0.001
    """Weight of the z-loss, which keeps the logits small (Zoph et al., 2022)."""

    def validate(self) -> None:
        self.require_nonnegative("balance_coefficient", "z_coefficient")

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        logits = self.logits(layer, x)
        return self.choose(logits, layer.top_k, inputs, ranking=logits)

    def logits(self, layer: RouterLayer, x: Float[Array, "batch length dim"]) -> Float[Array, "batch length experts"]:
        return Linear(layer.num_experts, layer.init_std, name="logits")(x)

    def choose(
        self,
        logits: Float[Array, "batch length experts"],
        k: int,
        inputs: Inputs,
        ranking: Float[Array, "batch length experts"],
    ) -> Routing:
        """The k experts that rank highest, weighted by a softmax over their logits."""
        _, experts = top_k(ranking, k)
        log_probabilities = jax.nn.log_softmax(logits)
        chosen = jnp.take_along_axis(log_probabilities, experts, axis=-1)
        # A lone expert's weight is always 1. As p / stop_gradient(p) it still gives the router a gradient.
        weights = jax.nn.softmax(chosen) if k > 1 else jnp.exp(chosen - jax.lax.stop_gradient(chosen))

        probabilities = jnp.exp(log_probabilities)
        balance = balance_loss(experts, probabilities, inputs)
        z_loss = mean_over_tokens(jax.nn.logsumexp(logits, axis=-1) ** 2, inputs)
        entropy = mean_over_tokens(-jnp.sum(probabilities * log_probabilities, axis=-1), inputs)
        return Routing(
            experts,
            weights,
            loss=self.balance_coefficient * balance + self.z_coefficient * z_loss,
            statistics={BALANCE_LOSS: balance, "router/z_loss": z_loss, "router/entropy": entropy},
        )
