"""A router of your own, in one file: top-k with noise on the logits while training (Shazeer et al., 2017).

python train.py --config=examples/noisy_router.py --config.model.router.noise=0.5
"""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

import octavo
from lm_core.mesh import top_k
from lm_core.model import Inputs, Mode
from moe_lm.layers import Linear
from moe_lm.routers import Router, RouterLayer, Routing, expert_load, mean_over_tokens


@dataclass(frozen=True, kw_only=True)
class Noisy(Router):
    noise: float = 1.0
    """Standard deviation of the noise."""

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        logits = Linear(layer.num_experts, layer.init_std)(x)
        if mode.training:
            logits += self.noise * jax.random.normal(layer.make_rng("router"), logits.shape)
        chosen, experts = top_k(logits, layer.top_k)

        load = expert_load(experts, layer.num_experts, inputs)
        balance = layer.num_experts * (load * mean_over_tokens(jax.nn.softmax(logits), inputs)).sum()
        return Routing(experts, jax.nn.softmax(chosen), 0.01 * balance, {"router/balance_loss": balance})


def get_config() -> octavo.Config:
    return octavo.load_config("moe", {"model.router": Noisy()})
