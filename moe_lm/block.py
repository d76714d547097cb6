"""A block: attention, then the experts, each added to the residual stream."""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn

from lm_core.dropout import Dropout
from lm_core.mesh import split_rows
from lm_core.model import Inputs, Mode
from lm_core.settings import Part
from lm_core.statistics import expose
from moe_lm.attention.interface import Attention, AttentionLayer
from moe_lm.experts.interface import Expert
from moe_lm.experts.layer import MixtureOfExperts
from moe_lm.layers import Layer, Stream
from moe_lm.routers.interface import Router
from moe_lm.sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class Block(Part):
    """The pre-norm block. A subclass's fields are its settings, under `model.block`."""

    def forward(self, layer: "BlockLayer", x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        dropout = Dropout(layer.config.dropout, mode.training)
        x = split_rows(x + dropout(layer.attention(layer.norm("attention_norm", x), inputs, mode)))
        return x + dropout(layer.experts(layer.norm("experts_norm", x), inputs, mode))


class Parts(NamedTuple):
    """What one layer is made of."""

    config: Sizes
    block: Block
    attention: Attention
    router: Router
    expert: Expert


class BlockLayer(Layer):
    parts: Parts

    @nn.compact
    def __call__(self, x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        x = split_rows(self.parts.block.forward(self, x, inputs, mode))
        expose("hidden", x)
        return x

    def attention(self, x: Stream, inputs: Inputs, mode: Mode, name: str = "attention") -> Stream:
        return AttentionLayer(self.config, self.parts.attention, name=name)(x, inputs, mode)

    def experts(self, x: Stream, inputs: Inputs, mode: Mode, name: str = "experts") -> Stream:
        return MixtureOfExperts(self.config, self.parts.router, self.parts.expert, name=name)(x, inputs, mode)
