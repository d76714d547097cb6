"""Causal grouped-query attention: the layer, its rotary embedding and its kernels."""

from moe_lm.attention.layer import Attention

__all__ = ["Attention"]
