"""Mixtral (Jiang et al., 2024): a transformer whose feed-forward blocks are sparse mixtures of experts."""

from moe_lm.config import TransformerConfig
from moe_lm.model import Transformer

__all__ = ["Transformer", "TransformerConfig"]
