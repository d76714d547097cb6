"""The transformer: embed, blocks, unembed. Its residual stream is float32; matmuls run in `config.dtype`."""

import flax.linen as nn
import jax.numpy as jnp

from lm_core.mesh import look_up, split_rows
from lm_core.model import Head, Inputs, Mode, Output
from lm_core.parameters import parameter
from moe_lm.block import BlockLayer, Parts
from moe_lm.layers import Layer


class Transformer(Layer):
    layers: tuple[Parts, ...]

    @nn.compact
    def __call__(self, inputs: Inputs, mode: Mode) -> Output:
        config = self.config
        shape, init, axes = (config.vocab_size, config.dim), nn.initializers.normal(config.init_std), (None, "fsdp")
        embedding = parameter(self, "embedding", shape, init, "embedding", axes)
        head = embedding if config.tie_embeddings else parameter(self, "head", shape, init, "head", axes)
        block = nn.remat(BlockLayer, static_argnums=(3,)) if config.remat and mode.training else BlockLayer

        x = split_rows(look_up(embedding, inputs.tokens).astype(jnp.float32))
        for number, parts in enumerate(self.layers):
            x = block(parts.config, parts, name=f"layer_{number}")(x, inputs, mode)
        return Output(self.norm("final_norm", x).astype(config.compute_dtype), Head(head))
