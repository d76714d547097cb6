"""The sparse feed-forward layer: y = sum over a token's k experts i of weight_i * expert_i(x)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.model import Inputs, Mode
from lm_core.parameters import Declaration, parameter
from lm_core.statistics import add_loss, expose, log_statistics
from moe_lm.experts.interface import Expert
from moe_lm.kernels.choice import mix_experts
from moe_lm.kernels.exchange import splits
from moe_lm.kernels.experts import Experts
from moe_lm.layers import Layer, Stream
from moe_lm.routers.interface import Router, RouterLayer, expert_load


class MixtureOfExperts(Layer):
    router: Router
    expert: Expert

    @nn.compact
    def __call__(self, x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        config, operand = self.config, x.astype(self.config.compute_dtype)
        if config.num_experts == 1:
            return self.weights(config.expert_dim)(operand)

        routing = self.router_layer(name="router")(x, inputs, mode)
        y = self.mix(operand, jnp.where(inputs.is_real[:, :, None], routing.experts, -1), routing.weights)
        if config.shared_expert_dim:
            y += self.weights(config.shared_expert_dim, prefix="shared_")(operand)

        add_loss("router", routing.loss)
        log_statistics(routing.statistics)
        expose("routes", (routing.experts, routing.weights))
        # A router may train more experts than inference uses. A collapse shows only in the first few.
        first_choices = routing.experts[..., : self.experts_per_token(Mode())]
        expose("load", expert_load(first_choices, config.num_experts, inputs))
        return y

    def mix(self, x: Stream, choices: Int[Array, "batch length k"], weights: Float[Array, "batch length k"]) -> Stream:
        config = self.config
        shares = (self.experts_per_token(Mode(training)) / config.num_experts for training in (False, True))
        experts = self.weights(config.expert_dim, config.num_experts, role=Declaration("expert", *shares))
        return mix_experts(config, x, choices, weights, experts)

    def router_layer(self, **linen_options: Any) -> RouterLayer:
        return RouterLayer(
            self.router, self.config.num_experts, self.config.top_k, self.config.init_std, **linen_options
        )

    def experts_per_token(self, mode: Mode) -> int:
        return self.router.experts_per_token(self.config.num_experts, self.config.top_k, mode)

    def weights(self, hidden: int, *stack: int, role: Declaration | None = None, prefix: str = "") -> Experts:
        """Of one expert, or of a stack of that many."""
        dim, init, names = self.config.dim, nn.initializers.normal(self.config.init_std), self.expert.matrices
        shapes = [(*stack, hidden, dim)] * (len(names) - 1) + [(*stack, dim, hidden)]
        matrices = [
            parameter(self, prefix + name, shape, init, role or "matrix", tuple(split)[-len(shape) :])
            for name, shape, split in zip(names, shapes, splits(len(names)), strict=True)
        ]
        return Experts.of(self.expert, matrices)
