"""Adafactor (Shazeer and Stern, 2018), which keeps a row and a column of second moments for each matrix.

python train.py --config=examples/adafactor.py --config.optimizer.decay_exponent=0.7
"""

from dataclasses import dataclass

import optax
from jaxtyping import PyTree

import octavo
from lm_core.parameters import Role


@dataclass(frozen=True, kw_only=True)
class Adafactor(octavo.OptimizerConfig):
    decay_exponent: float = 0.8
    """The second moments decay by 1 - step ** -decay_exponent."""

    def direction(self, roles: PyTree[Role]) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_factored_rms(decay_rate=self.decay_exponent, min_dim_size_to_factor=16),
            optax.clip_by_block_rms(1.0),
        )


def get_config() -> octavo.Config:
    return octavo.load_config("moe", {"optimizer": Adafactor(learning_rate=3e-3, warmup=0.02, weight_decay=0.1)})
