"""The sparse feed-forward layer: y = sum over a token's k experts i of weight_i * SwiGLU_i(x)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.model import Inputs, Mode, Statistics
from moe_lm.config import TransformerConfig
from moe_lm.experts.exchange import EXPERT_AXES, run_experts
from moe_lm.experts.swiglu import Experts, swiglu
from moe_lm.kernels import expert_kernel
from moe_lm.layers import sharded_normal
from moe_lm.routers import RouterLayer, expert_load


class MixtureOfExperts(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode
    ) -> tuple[Float[Array, "batch length dim"], Float[Array, ""], Statistics]:
        """The layer's output, the router's loss, and statistics."""
        config, experts = self.config, self.experts()
        if config.num_experts == 1:
            return swiglu(x.astype(config.compute_dtype), experts), jnp.zeros(()), {}

        router = RouterLayer(config.router, config.num_experts, config.top_k, config.init_std, name="router")
        routing = router(x, inputs, mode)
        self.sow("routes", "routing", routing)  # Kept only for a caller that makes "routes" mutable.
        choices = jnp.where(inputs.is_real[:, :, None], routing.experts, -1)
        y = run_experts(x.astype(config.compute_dtype), choices, routing.weights, experts, expert_kernel(config))
        load = expert_load(routing.experts, config.num_experts, inputs)
        return y, routing.loss, {**routing.statistics, "experts/load": load}

    def experts(self) -> Experts:
        config = self.config
        stack, axes = ((config.num_experts,), EXPERT_AXES) if config.num_experts > 1 else ((), EXPERT_AXES[1:])
        init = sharded_normal(config.init_std, *axes)
        return Experts(
            gate=self.param("gate", init, (*stack, config.expert_dim, config.dim)),
            up=self.param("up", init, (*stack, config.expert_dim, config.dim)),
            down=self.param("down", init, (*stack, config.dim, config.expert_dim)),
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
