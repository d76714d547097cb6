"""The sparse feed-forward layer: y = sum over a token's k experts i of weight_i * SwiGLU_i(x)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.model import Inputs, Mode, Statistics
from moe_lm.config import TransformerConfig
from moe_lm.experts.swiglu import Experts, swiglu
from moe_lm.kernels.choice import expert_kernel
from moe_lm.kernels.exchange import SPLITS, run_experts
from moe_lm.kernels.few import has_few_choices, run_one_by_one
from moe_lm.layers import sharded_normal
from moe_lm.routers import RouterLayer, expert_load


class MixtureOfExperts(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode
    ) -> tuple[Float[Array, "batch length dim"], Float[Array, ""], Statistics]:
        """The layer's output, the router's loss, and statistics."""
        config, narrow = self.config, x.astype(self.config.compute_dtype)
        if config.num_experts == 1:
            return swiglu(narrow, self.experts(config.expert_dim)), jnp.zeros(()), {}

        router = RouterLayer(config.router, config.num_experts, config.top_k, config.init_std, name="router")
        routing = router(x, inputs, mode)
        self.sow("routes", "routing", routing)  # Kept only for a caller that makes "routes" mutable.
        choices = jnp.where(inputs.is_real[:, :, None], routing.experts, -1)
        y = self.mix(narrow, choices, routing.weights)
        if config.shared_expert_dim:
            y += swiglu(narrow, self.experts(config.shared_expert_dim, prefix="shared_"))
        # A router may train more experts than inference uses. A collapse shows only in the first few.
        load = expert_load(routing.experts[..., : config.experts_per_token(Mode())], config.num_experts, inputs)
        return y, routing.loss, {**routing.statistics, "experts/load": load}

    def mix(
        self,
        x: Float[Array, "batch length dim"],
        choices: Int[Array, "batch length k"],
        weights: Float[Array, "batch length k"],
    ) -> Float[Array, "batch length dim"]:
        experts = self.experts(self.config.expert_dim, self.config.num_experts)
        if has_few_choices(choices, self.config.num_experts):
            return run_one_by_one(x, choices, weights, experts)
        return run_experts(x, choices, weights, experts, expert_kernel(self.config))

    def experts(self, hidden: int, *stack: int, prefix: str = "") -> Experts:
        """The weights of one expert, or of a stack of that many."""
        dim, init_std = self.config.dim, self.config.init_std
        shapes = (*stack, hidden, dim), (*stack, hidden, dim), (*stack, dim, hidden)
        return Experts._make(
            self.param(prefix + name, sharded_normal(init_std, *split[-len(shape) :]), shape)
            for name, shape, split in zip(Experts._fields, shapes, SPLITS, strict=True)
        )


def summarize_layers(layers: list[Statistics]) -> Statistics:
    """Means over the layers; the load stays `[layers, experts]`, beside its extremes as multiples of an even share."""
    stacked = {name: jnp.stack([layer[name] for layer in layers]) for name in layers[0]}
    summary = {name: values.mean(axis=0) for name, values in stacked.items()}
    if (load := stacked.get("experts/load")) is not None:
        relative = load * load.shape[1]
        summary |= {"experts/load": load, "experts/max_load": relative.max(), "experts/min_load": relative.min()}
        summary["experts/dead"] = jnp.sum(load == 0, dtype=jnp.float32)
    return summary
