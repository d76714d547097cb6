"""Attention with a sigmoid gate on its output (Qiu et al., 2025). It logs each layer's largest logit.

python train.py --config=examples/gated_attention.py --config.model.attention.gate_bias=2
"""

from dataclasses import dataclass

import jax

import octavo
from lm_core.model import Inputs, Mode
from moe_lm import Stream
from moe_lm.attention import Attention, AttentionLayer, rotate


@dataclass(frozen=True, kw_only=True)
class Gated(Attention):
    gate_bias: float = 0.0
    """Added before the sigmoid. Higher starts the gate more open."""

    def attend(self, layer: AttentionLayer, x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        queries, keys, values = self.project(layer, x)
        queries, keys = (rotate(heads, inputs.positions, layer.config.rope_base) for heads in (queries, keys))
        octavo.log_statistic("attention/max_logit", layer.logits(queries, keys, inputs), reduce="max", per_layer=True)
        mixed = layer.mix(queries, keys, values, inputs, mode).reshape(*x.shape[:2], -1)
        gate = jax.nn.sigmoid(layer.linear("gate", x, mixed.shape[-1]) + self.gate_bias)
        return layer.linear("output", gate * mixed, layer.config.dim)


def get_config() -> octavo.Config:
    return octavo.load_config("moe", {"model.attention": Gated()})
