"""A fast feedforward tree (Belcak and Wattenhofer, 2023): the experts are the leaves of a binary tree of sigmoids."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.errors import require
from lm_core.mesh import top_k
from lm_core.model import Inputs, Mode
from moe_lm.layers import Linear
from moe_lm.routers.interface import BALANCE_LOSS, Router, RouterLayer, Routing, balance_loss, mean_over_tokens


@dataclass(frozen=True, kw_only=True)
class Tree(Router):
    """Training mixes all leaves by the probability of their paths. Inference follows one path, whatever `top_k` is."""

    hardening_coefficient: float = 0.1
    """Weight of the nodes' entropy. It pushes each to decide, so that one leaf comes to stand for the mixture."""
    balance_coefficient: float = 0.1
    """Weight of the balance loss. Without it, the cheapest way to decide is to send every token to one leaf."""

    def validate(self) -> None:
        self.require_nonnegative("hardening_coefficient", "balance_coefficient")

    def experts_per_token(self, num_experts: int, top_k: int, mode: Mode) -> int:
        return num_experts if mode.training else 1

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        leaves = layer.num_experts
        require(leaves.bit_count() == 1, f"A tree needs model.num_experts to be a power of two, not {leaves}.")
        nodes = Linear(leaves - 1, layer.init_std, name="nodes")(x)
        right = jax.nn.sigmoid(nodes)
        soft, hard = _leaf_probabilities(right), _leaf_probabilities((nodes > 0).astype(jnp.float32))
        weights, experts = top_k(soft if mode.training else hard, self.experts_per_token(leaves, 1, mode))

        entropy = mean_over_tokens((jax.nn.softplus(nodes) - nodes * right).mean(axis=-1), inputs)
        balance = balance_loss(hard.argmax(axis=-1, keepdims=True), soft, inputs)
        return Routing(
            experts,
            weights,
            loss=self.hardening_coefficient * entropy + self.balance_coefficient * balance,
            statistics={BALANCE_LOSS: balance, "router/entropy": entropy},
        )


def _leaf_probabilities(right: Float[Array, "batch length nodes"]) -> Float[Array, "batch length leaves"]:
    """From each node's probability of going right. Nodes are numbered level by level, from the root."""
    reached = jnp.ones_like(right[..., :1])
    while (width := reached.shape[-1]) <= right.shape[-1]:
        level = right[..., width - 1 : 2 * width - 1]
        reached = jnp.stack([reached * (1 - level), reached * level], axis=-1).reshape(*right.shape[:-1], -1)
    return reached
