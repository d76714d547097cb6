"""Experts of two matrices with a squared ReLU between them (So et al., 2021), after a dense first layer.

python train.py --config=examples/relu_squared.py --config.model.overrides.0.expert_dim=512
"""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

import octavo
from moe_lm.experts import Expert


@dataclass(frozen=True, kw_only=True)
class ReluSquared(Expert):
    def activate(self, up: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        return jax.nn.relu(up) ** 2


def get_config() -> octavo.Config:
    dense_first = octavo.Override(layers=(0,), num_experts=1, expert_dim=384)
    # Two matrices of 192 units are as large as SwiGLU's three of 128.
    changes = {"model.expert": ReluSquared(), "model.expert_dim": 192, "model.overrides": [dense_first]}
    return octavo.load_config("moe", changes)
