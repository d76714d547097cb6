"""The transformer. Its residual stream is float32; matmuls run in `config.dtype`."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm_core.dropout import Dropout
from lm_core.mesh import look_up, split_rows
from lm_core.model import Head, Inputs, Mode, Output, Statistics
from moe_lm.attention.layer import Attention
from moe_lm.config import TransformerConfig
from moe_lm.experts.layer import MixtureOfExperts, summarize_layers
from moe_lm.layers import RMSNorm, sharded_normal


class Block(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode
    ) -> tuple[Float[Array, "batch length dim"], Float[Array, ""], Statistics]:
        config = self.config
        dropout = Dropout(config.dropout, mode.training)

        normed = RMSNorm(config.norm_epsilon, name="attention_norm")(x)
        x = split_rows(x + dropout(Attention(config, name="attention")(normed, inputs, mode)))

        normed = RMSNorm(config.norm_epsilon, name="experts_norm")(x)
        mixed, router_loss, statistics = MixtureOfExperts(config, name="experts")(normed, inputs, mode)
        return split_rows(x + dropout(mixed)), router_loss, statistics


class Transformer(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(self, inputs: Inputs, mode: Mode) -> Output:
        config = self.config
        table = sharded_normal(config.init_std, None, "fsdp"), (config.vocab_size, config.dim)
        embedding = self.param("embedding", *table)
        head = embedding if config.tie_embeddings else self.param("head", *table)
        block = nn.remat(Block, static_argnums=(3,)) if config.remat and mode.training else Block

        x = split_rows(look_up(embedding, inputs.tokens).astype(jnp.float32))
        router_losses, statistics = [], []
        for layer in range(config.num_layers):
            x, router_loss, layer_statistics = block(config, name=f"layer_{layer}")(x, inputs, mode)
            router_losses.append(router_loss)
            statistics.append(layer_statistics)
        features = RMSNorm(config.norm_epsilon, name="final_norm")(x).astype(config.compute_dtype)
        return Output(features, Head(head), jnp.stack(router_losses).mean(), summarize_layers(statistics))
