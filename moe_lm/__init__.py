"""Mixtral (Jiang et al., 2024): a transformer whose feed-forward blocks are sparse mixtures of experts."""

from moe_lm.block import Block, BlockLayer
from moe_lm.config import Override, TransformerConfig
from moe_lm.layers import Stream
from moe_lm.model import Transformer

__all__ = ["Block", "BlockLayer", "Override", "Stream", "Transformer", "TransformerConfig"]
