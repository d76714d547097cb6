"""Loss-free balancing (Wang et al., 2024): a bias on each expert evens the load, and no gradient has to."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.model import Inputs, Mode
from moe_lm.routers.interface import RouterLayer, Routing, expert_load
from moe_lm.routers.top_k import TopK


@dataclass(frozen=True, kw_only=True)
class LossFree(TopK):
    balance_coefficient: float = 0.0
    """Weight of the balance loss, which the bias replaces."""
    bias_rate: float = 1e-3
    """How far each bias moves after each step: up for an idle expert, down for a busy one."""

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        bias = layer.variable("state", "bias", jnp.zeros, layer.num_experts)
        logits = self.logits(layer, x)
        # The bias decides who is chosen, and leaves the weights alone.
        routing = self.choose(logits, layer.top_k, inputs, ranking=jax.nn.softmax(logits) + bias.value[None, None])
        if mode.training:
            load = expert_load(routing.experts, layer.num_experts, inputs)
            bias.value += self.bias_rate * jnp.sign(1 / layer.num_experts - load)
        return routing
