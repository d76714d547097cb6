"""A z-loss on the output logits, which keeps their normaliser near 1 (Chowdhery et al., 2022).

python train.py --config=examples/z_loss.py --config.losses.0.coefficient=1e-3
"""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float, Int

import octavo


@dataclass(frozen=True, kw_only=True)
class ZLoss(octavo.LossTerm):
    coefficient: float = 1e-4
    """Weight of the squared log-normaliser."""

    def loss(self, logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        return self.coefficient * jax.nn.logsumexp(logits, axis=-1) ** 2


def get_config() -> octavo.Config:
    return octavo.load_config("moe", {"losses": [ZLoss()]})
