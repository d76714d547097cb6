"""Embed the last few tokens, concatenate them, and predict the next through a hidden layer."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.backend.precision import matmul
from lm_core.dropout import Dropout
from lm_core.errors import require
from lm_core.model import Head, Inputs, Mode, ModelConfig, Output
from lm_core.parameters import Role, declare, parameter
from lm_core.statistics import expose


@dataclass(frozen=True, kw_only=True)
class MLPConfig(ModelConfig):
    context: int = 5
    """Tokens that a prediction sees."""
    embed_dim: int = 10
    """Size of a token's embedding."""
    hidden_dim: int = 200
    """Width of each hidden layer."""
    num_layers: int = 1
    """Hidden layers."""
    activation: Literal["tanh", "relu", "gelu", "silu"] = "tanh"
    """Nonlinearity of the hidden layers."""
    dropout: float = 0.0
    """Share of hidden units dropped in training."""
    direct: bool = False
    """Whether the head also sees the embeddings themselves: the 2003 paper's direct connections."""
    initialisation: Literal["fan_in", "normal"] = "fan_in"
    """"fan_in" keeps activations near unit variance. "normal" draws every weight and bias from N(0, 1)."""

    def validate(self) -> None:
        self.require_positive("context", "embed_dim", "hidden_dim", "num_layers")
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and below 1, not {self.dropout}.")

    @property
    def lookback(self) -> int:
        return self.context - 1

    def build(self) -> "MLP":
        return MLP(self)


class MLP(nn.Module):
    config: MLPConfig

    @nn.compact
    def __call__(self, inputs: Inputs, mode: Mode) -> Output:
        config = self.config
        shape = config.vocab_size, config.embed_dim
        embedding = parameter(self, "embedding", shape, nn.initializers.normal(1.0), "embedding")
        contexts = gather_contexts(self, inputs, mode, config.lookback)
        x = embedded = embedding[contexts].reshape(*contexts.shape[:2], -1).astype(config.compute_dtype)
        for layer in range(config.num_layers):
            weight, bias = Affine(config, config.hidden_dim, "matrix", name=f"hidden_{layer}")(x.shape[-1])
            x = getattr(nn, config.activation)(matmul(x, weight, jnp.float32) + bias[None, None]).astype(x.dtype)
            x = Dropout(config.dropout, mode.training)(x)
            expose("hidden", x)
        if config.direct:
            x = jnp.concatenate([x, embedded], axis=-1)
        head = Head(*Affine(config, len(embedding), "head", name="head")(x.shape[-1]))
        return Output(x, head)


def gather_contexts(
    module: nn.Module, inputs: Inputs, mode: Mode, lookback: int
) -> Int[Array, "batch predictions context"]:
    """The tokens behind each prediction. Near a document's start, its start token fills the gap."""
    tokens = inputs.tokens
    if mode.decode_length:
        past = module.variable("cache", "tokens", jnp.zeros, (len(tokens), lookback), tokens.dtype)
        tokens = jnp.concatenate([past.value, tokens], axis=1)
        past.value = tokens[:, tokens.shape[1] - lookback :]
    predictions = tokens.shape[1] - lookback
    positions = inputs.positions[:, -predictions:]
    context = [tokens[:, lookback:]]
    for distance in range(1, lookback + 1):
        earlier = tokens[:, lookback - distance : -distance]
        context.insert(0, jnp.where(distance <= positions, earlier, context[0]))
    return jnp.stack(context, axis=-1)


class Affine(nn.Module):
    """The weight and bias of a layer."""

    config: MLPConfig
    outputs: int
    role: Role

    @nn.compact
    def __call__(self, inputs: int) -> tuple[Float[Array, "outputs inputs"], Float[Array, " outputs"]]:
        declare(self, self.role)
        weight_std, bias_std = (1.0, 1.0) if self.config.initialisation == "normal" else (inputs**-0.5, 0.0)
        weight = self.param("weight", nn.initializers.normal(weight_std), (self.outputs, inputs))
        return weight, self.param("bias", nn.initializers.normal(bias_std), (self.outputs,))
