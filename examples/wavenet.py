"""A whole model: the WaveNet of "Makemore Part 5". LayerNorm replaces its BatchNorm, which would mix the rows."""

from dataclasses import dataclass

import flax.linen as nn

import octavo
from lm_core.model import Head, Inputs, Mode, ModelConfig, Output
from lm_core.parameters import parameter
from mlp_lm import gather_contexts


@dataclass(frozen=True, kw_only=True)
class WaveNetConfig(ModelConfig):
    depth: int = 3
    """Each layer fuses neighbours in pairs, so a prediction sees 2 ** depth tokens."""
    dim: int = 128

    @property
    def lookback(self) -> int:
        return 2**self.depth - 1

    def build(self) -> nn.Module:
        return WaveNet(self)


class WaveNet(nn.Module):
    config: WaveNetConfig

    @nn.compact
    def __call__(self, inputs: Inputs, mode: Mode) -> Output:
        vocab_size, dim = self.config.vocab_size or 0, self.config.dim
        x = nn.Embed(vocab_size, 24)(gather_contexts(self, inputs, mode, self.config.lookback))
        for _ in range(self.config.depth):
            pairs = x.reshape(*x.shape[:2], x.shape[2] // 2, -1)
            x = nn.tanh(nn.LayerNorm()(nn.Dense(dim, use_bias=False)(pairs)))
        head = parameter(self, "head", (vocab_size, dim), nn.initializers.normal(0.01), "head")
        return Output(x[:, :, 0], Head(head))


def get_config() -> octavo.Config:
    return octavo.load_config("mlp", {"model": WaveNetConfig()})
