"""Mixtral's router: a softmax over the k largest outputs of one linear layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.model import Inputs, Mode
from moe_lm.layers import Linear
from moe_lm.routers.interface import Router, RouterLayer, Routing, expert_load, mean_over_tokens


@dataclass(frozen=True, kw_only=True)
class TopK(Router):
    balance_coefficient: float = 0.01
    """Weight of the balance loss, which is 1 when a layer's load is even (Fedus et al., 2021)."""
    z_coefficient: float = 0.001
    """Weight of the z-loss, which keeps the logits small (Zoph et al., 2022)."""

    def validate(self) -> None:
        self.require_nonnegative("balance_coefficient", "z_coefficient")

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        logits = Linear(layer.num_experts, layer.init_std, name="logits")(x)
        probabilities = jax.nn.softmax(logits)
        chosen, experts = jax.lax.top_k(probabilities, layer.top_k)
        total = chosen.sum(axis=-1, keepdims=True)
        # A lone expert's weight is always 1. Holding the divisor still leaves the router a gradient.
        weights = chosen / (total if layer.top_k > 1 else jax.lax.stop_gradient(total))

        load = expert_load(experts, layer.num_experts, inputs)
        balance_loss = layer.num_experts * jnp.sum(load * mean_over_tokens(probabilities, inputs))
        z_loss = mean_over_tokens(jax.nn.logsumexp(logits, axis=-1) ** 2, inputs)
        entropy = mean_over_tokens(-jnp.sum(probabilities * jax.nn.log_softmax(logits), axis=-1), inputs)
        return Routing(
            experts,
            weights,
            loss=self.balance_coefficient * balance_loss + self.z_coefficient * z_loss,
            statistics={"router/balance_loss": balance_loss, "router/z_loss": z_loss, "router/entropy": entropy},
        )
