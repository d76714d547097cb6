"""A router of your own, in one file: top-k with noise on the logits while training (Shazeer et al., 2017).

python train.py --config=examples/noisy_router.py --config.model.router.noise=0.5
"""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

import octavo
from lm_core.model import Inputs, Mode
from moe_lm.routers import RouterLayer, Routing, TopK


@dataclass(frozen=True, kw_only=True)
class Noisy(TopK):
    noise: float = 1.0
    """Standard deviation of the noise."""

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        logits = self.logits(layer, x)
        if mode.training:
            logits += self.noise * jax.random.normal(layer.make_rng("router"), logits.shape)
        return self.choose(logits, layer.top_k, inputs, ranking=logits)


def get_config() -> octavo.Config:
    return octavo.load_config("moe", {"model.router": Noisy()})
